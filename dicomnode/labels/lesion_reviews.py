"""Reviews: confirming or rejecting detections, and overruling the dismissal of a mark.

Each is a stored mark, so it survives every rebuild. The study job applies it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from dicomnode.storage import cases, job_queue, stored_marks
from dicomnode.storage.cases import IndexedCase
from dicomnode.storage.lesion_analyses import DISMISSED_MARKS, DismissedMark
from dicomnode.storage.store import Store
from dicomnode.storage.stored_marks import MarkEffect, StoredMark, create_stored_mark
from dicomnode.storage.tables import Txn
from dicomnode.util.errors import NotFoundError
from retrieval.errors import InputError

type ReviewDecision = Literal["confirm", "reject"]

_ORIGIN = "review"


@dataclass(frozen=True)
class Review:
    id: str  # for `undo_review`
    study: str
    decision: MarkEffect | Literal["undo"]
    actor: str


def iterate_unreviewed(txn: Txn) -> Iterator[IndexedCase]:
    """Yield the unconfirmed lesions that have no review, highest score first."""
    for case_id in cases.DETECTIONS_BY_SCORE.iterate_range(txn, "0", "2"):
        entry = cases.get_indexed_case(txn, int(case_id))
        marks = stored_marks.list_stored_marks(txn, entry.case.study_uid)
        # A review is stored before the study job applies it.
        if _create_review_mark(entry, "confirm").uid not in (mark.uid for mark in marks):
            yield entry


def list_reviews(txn: Txn, study_uid: str) -> list[Review]:
    marks = stored_marks.list_stored_marks(txn, study_uid)
    return [Review(m.uid, study_uid, m.effect, m.actor) for m in marks if m.origin == _ORIGIN]


def review_lesion(store: Store, lesion_uid: str, decision: ReviewDecision, actor: str) -> Review:
    """Confirm or reject a lesion that nobody drew. This replaces any earlier review of it."""
    with store.write() as txn:
        if len(entries := cases.list_cases_by_mark(txn, lesion_uid)) != 1:
            raise NotFoundError(f"unknown UID: {lesion_uid} is not, or no longer, one lesion")
        mark = _create_review_mark(entries[0], decision)
        review = _store_review(txn, entries[0].case.study_uid, replace(mark, actor=actor))
    store.audit.record(actor, "review", study=review.study, review=review.id, decision=decision)
    return review


def list_dismissed_marks(txn: Txn, study_uid: str) -> list[tuple[str, DismissedMark]]:
    """Return a study's marks that are no lesion, each with the ID for `overrule_dismissal`."""
    marks = DISMISSED_MARKS.get(txn, study_uid) or ()
    return [(_create_overrule_mark(study_uid, mark).uid, mark) for mark in marks]


def overrule_dismissal(
    store: Store, study_uids: Iterable[str], uid: str, actor: str
) -> list[Review]:
    """Make lesions of the dismissed marks that `uid` names: by ID, annotation or study."""
    with store.write() as txn:
        reviews = [
            _store_review(txn, study_uid, replace(_create_overrule_mark(study_uid, m), actor=actor))
            for study_uid in study_uids
            for mark_id, m in list_dismissed_marks(txn, study_uid)
            if uid in (mark_id, study_uid, *m.mark_uids)
        ]
    if not reviews:
        raise NotFoundError(f"{uid} names no mark that was judged to be no lesion")
    for review in reviews:
        store.audit.record(
            actor, "review", study=review.study, review=review.id, decision="overrule"
        )
    return reviews


def undo_review(store: Store, study_uid: str, review_id: str, actor: str) -> Review:
    with store.write() as txn:
        if review_id not in (review.id for review in list_reviews(txn, study_uid)):
            raise NotFoundError(f"unknown review: study {study_uid} has none with ID {review_id}")
        stored_marks.remove_stored_marks(txn, study_uid, [review_id])
        _prioritize_study(txn, study_uid)
    store.audit.record(actor, "review", study=study_uid, review=review_id, decision="undo")
    return Review(review_id, study_uid, "undo", actor)


def _create_review_mark(entry: IndexedCase, effect: MarkEffect) -> StoredMark:
    case, seed = entry.case, entry.seed
    if case.kind != "lesion" or seed is None or (case.confirmed and seed.box is None):
        raise InputError("that lesion was marked, and only a detection can be reviewed")
    if case.source in ("reader", "collection"):
        raise InputError(f"that lesion's source is {case.source}, so it cannot be reviewed")
    location = case.study_uid, case.series_uid, case.phase
    mark = create_stored_mark(*location, seed.points_mm, "detector", effect, _ORIGIN)
    return replace(mark, box=seed.box)


def _create_overrule_mark(study_uid: str, mark: DismissedMark) -> StoredMark:
    location, corners = (study_uid, mark.series_uid, mark.phase), (mark.box.low, mark.box.high)
    overrule = create_stored_mark(*location, corners, "reader", "overrule", _ORIGIN)
    return replace(overrule, box=mark.box)


def _store_review(txn: Txn, study_uid: str, mark: StoredMark) -> Review:
    stored_marks.add_stored_marks(txn, study_uid, [mark])
    _prioritize_study(txn, study_uid)
    return Review(mark.uid, study_uid, mark.effect, mark.actor)


def _prioritize_study(txn: Txn, study_uid: str) -> None:
    if job := job_queue.find_job(txn, "study", study_uid):
        job_queue.prioritize_job(txn, job)
