from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dicomnode.cli.environment import get_local_actor, load_node_settings
from dicomnode.cli.options import ConfigOption, JsonOption
from dicomnode.cli.output import print_json, print_line, print_table
from retrieval.errors import InputError

if TYPE_CHECKING:
    from dicomnode.labels.lesion_reviews import Review
    from dicomnode.storage.store import Store

command = typer.Typer(help="Decide whether a detection or a mark is a lesion.")

LesionUid = Annotated[str, typer.Argument(metavar="UID", help="As `lesions` lists it.")]
StudyName = Annotated[
    str, typer.Argument(metavar="STUDY", help="A UID, accession number or case code.")
]


@command.command("confirm")
def confirm_detection(
    uid: LesionUid, config: ConfigOption = None, as_json: JsonOption = False
) -> None:
    """Confirm a detection, so that it can be a hit."""
    from dicomnode.labels.lesion_reviews import review_lesion

    _apply_reviews(config, as_json, lambda s: [review_lesion(s, uid, "confirm", get_local_actor())])


@command.command("reject")
def reject_detection(
    uid: LesionUid, config: ConfigOption = None, as_json: JsonOption = False
) -> None:
    """Remove a detection that is no lesion. A new detector does not bring it back."""
    from dicomnode.labels.lesion_reviews import review_lesion

    _apply_reviews(config, as_json, lambda s: [review_lesion(s, uid, "reject", get_local_actor())])


@command.command("overrule")
def overrule_mark(
    uid: Annotated[str, typer.Argument(help="Of the marks' object, as in `status`, or its study.")],
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Index the marks that were passed over as a normal structure or as air."""
    from dicomnode.labels.lesion_reviews import overrule_dismissal
    from dicomnode.storage.annotation_index import STUDIES_BY_ANNOTATION

    def overrule(store: Store) -> list[Review]:
        with store.read() as txn:
            marked_uids = STUDIES_BY_ANNOTATION.get(txn, uid)
        if marked_uids:
            return overrule_dismissal(store, marked_uids, uid, get_local_actor())
        study_uid = _require_study_uid(store, uid)
        return overrule_dismissal(store, [study_uid], study_uid, get_local_actor())

    uid = uid.strip(" :")
    _apply_reviews(config, as_json, overrule)


@command.command("reviews")
def list_study_reviews(
    study: StudyName, config: ConfigOption = None, as_json: JsonOption = False
) -> None:
    """List a study's confirmations, rejections and overrulings."""
    from dicomnode.cli.environment import open_node_store
    from dicomnode.labels.lesion_reviews import list_reviews

    with open_node_store(config, must_exist=True) as store:
        study_uid = _require_study_uid(store, study)
        with store.read() as txn:
            _print_reviews(list_reviews(txn, study_uid), as_json)


@command.command("undo")
def undo_study_review(
    study: StudyName,
    review: Annotated[str, typer.Argument(metavar="REVIEW", help="As `lesion reviews` lists it.")],
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Undo a confirmation, rejection or overruling."""
    from dicomnode.labels.lesion_reviews import undo_review

    def undo(store: Store) -> list[Review]:
        return [undo_review(store, _require_study_uid(store, study), review, get_local_actor())]

    _apply_reviews(config, as_json, undo)


def _apply_reviews(
    config: Path | None, as_json: bool, change: Callable[[Store], list[Review]]
) -> None:
    """Run `change`, and wait until the studies of its reviews are indexed again."""
    from dicomnode.cli.session import open_indexing_node, wait_with_progress
    from dicomnode.storage.job_queue import find_job
    from dicomnode.storage.tables import Txn

    def count_jobs(txn: Txn) -> int:
        return sum(find_job(txn, "study", review.study) is not None for review in reviews)

    with open_indexing_node(load_node_settings(config)) as (node, pipeline):
        reviews = change(node.store)
        wait_with_progress(node, pipeline, "Indexing", count_jobs)
    _print_reviews(reviews, as_json)


def _require_study_uid(store: Store, name: str) -> str:
    from dicomnode.storage.case_codes import find_study_uid

    with store.read() as txn:
        if (study_uid := find_study_uid(txn, name.strip())) is None:
            raise InputError(f"no stored study has the UID, accession number or case code {name!r}")
    return study_uid


def _print_reviews(reviews: list[Review], as_json: bool) -> None:
    if as_json:
        print_json({"reviews": list(map(asdict, reviews))})
    elif reviews:
        rows = ((review.study, review.id, review.decision, review.actor) for review in reviews)
        print_table(("Study", "Review", "Decision", "By"), rows)
    else:
        print_line("No reviews.")
