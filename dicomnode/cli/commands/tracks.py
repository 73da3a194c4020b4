from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dicomnode.cli.environment import get_local_actor, load_node_settings
from dicomnode.cli.options import ConfigOption, JsonOption
from dicomnode.cli.output import print_json, print_line, print_table
from retrieval.errors import InputError

if TYPE_CHECKING:
    from dicomnode.search.track_summary import TrackSummary
    from dicomnode.storage.cases import IndexedCase
    from dicomnode.storage.store import Store

command = typer.Typer(help="Show or correct a lesion's track through its patient's studies.")

LesionUid = Annotated[str, typer.Argument(metavar="UID", help="As `lesions` lists it.")]


@command.command("show")
def show_track(uid: LesionUid, config: ConfigOption = None, as_json: JsonOption = False) -> None:
    """List a lesion's size in each study, and what the patient's other studies show."""
    from dicomnode.cli.environment import open_node_store

    with open_node_store(config, must_exist=True) as store:
        _print_track(store, uid, as_json)


@command.command("split")
def split_track(uid: LesionUid, config: ConfigOption = None, as_json: JsonOption = False) -> None:
    """Take a lesion out of its track."""
    from dicomnode.search.track_corrections import split_lesion

    def split(store: Store) -> None:
        split_lesion(store, _require_lesion(store, uid).id, get_local_actor())

    _apply_correction(config, uid, split, as_json)


@command.command("join")
def join_tracks(
    uid: LesionUid,
    other_uid: Annotated[str, typer.Argument(metavar="OTHER", help="In another scan.")],
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """State that two lesions are one, or confirm their automatic match."""
    from dicomnode.search.track_corrections import join_lesions

    def join(store: Store) -> None:
        first, second = _require_lesion(store, uid), _require_lesion(store, other_uid)
        join_lesions(store, first.id, second.id, get_local_actor())

    _apply_correction(config, uid, join, as_json)


def _apply_correction(
    config: Path | None, uid: str, correct: Callable[[Store], None], as_json: bool
) -> None:
    """Run `correct`, wait until the outcomes are derived again, and print the track of `uid`."""
    from dicomnode.cli.session import open_indexing_node, wait_with_progress
    from dicomnode.storage.job_queue import find_job

    with open_indexing_node(load_node_settings(config)) as (node, pipeline):
        study_uid = _require_lesion(node.store, uid).case.study_uid
        correct(node.store)
        wait_with_progress(
            node, pipeline, "Linking", lambda txn: find_job(txn, "link", study_uid) is not None
        )
        _print_track(node.store, uid, as_json)


def _require_lesion(store: Store, uid: str) -> IndexedCase:
    from dicomnode.storage.cases import list_cases_by_mark

    with store.read() as txn:
        entries = list_cases_by_mark(txn, uid.strip()) if uid.strip() else []
    if len(entries) != 1:
        count = len(entries) or "no"
        raise InputError(f"{uid!r} names {count} lesions: give a UID from `dicomnode lesions`")
    return entries[0]


def _print_track(store: Store, uid: str, as_json: bool) -> None:
    from dicomnode.search.track_summary import summarise_track

    entry = _require_lesion(store, uid)
    with store.read() as txn:
        track = summarise_track(txn, entry)
    study_uids = [entry.case.study_uid, *(point.study for point in track.points)]
    study_uids += [study.study for study in track.other_studies]
    store.audit.record(get_local_actor(), "track", studies=list(dict.fromkeys(study_uids)))
    if as_json:
        print_json(track.model_dump())
        return
    print_table(("Date", "Size", "Result", "Lesion"), sorted(_list_rows(track)))
    if track.prior:
        print_line(track.prior.text)
    if track.pending:
        print_line("Some of the patient's studies have yet to be searched.")


def _list_rows(track: TrackSummary) -> list[tuple[str, str, str, str]]:
    from dicomnode.rendering.track_wording import AUTOMATIC_MATCH

    rows = []
    for point in track.points:
        notes = point.change_text, AUTOMATIC_MATCH if point.automatic else ""
        rows.append((point.date or "", point.measure, "; ".join(filter(None, notes)), point.uid))
    for study in track.other_studies:
        size, uid = (study.match.measure, study.match.uid) if study.match else ("", "")
        rows.append((study.date or "", size, study.status_text, uid))
    return rows
