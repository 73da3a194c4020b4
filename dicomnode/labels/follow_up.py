"""Outcomes from follow-up. They confirm no lesion, and yield to any other outcome."""

from collections.abc import Callable, Iterator, Sequence
from datetime import date
from functools import cache, partial

from dicomnode.labels.diagnoses import code_diagnosis
from dicomnode.models import Outcome
from dicomnode.storage.cases import IndexedCase, list_study_lesions
from dicomnode.storage.catalogue import get_study_date
from dicomnode.storage.tables import Txn
from dicomnode.storage.tracks import get_track, list_same_lesions
from dicomnode.storage.user_labels import DIAGNOSES
from dicomnode.tracks.timeline import (
    TrackPoint,
    compare_points,
    list_track_points,
    list_unlinked_searches,
)
from dicomnode.util.grouping import group_by

BENIGN_MONTHS = 24


def iterate_follow_up_outcomes(
    txn: Txn, study_uids: Sequence[str], has_malignant_specimen: bool
) -> Iterator[tuple[IndexedCase, Outcome]]:
    """Yield each lesion of a patient's tracks that have a confirmed lesion and an outcome."""
    if len(study_uids) < 2:
        return

    @cache
    def has_malignancy() -> bool:
        texts = (row.text for uid in study_uids for row in DIAGNOSES.get(txn, uid) or ())
        outcomes = filter(None, (code_diagnosis(txn, text) for text in texts))
        return has_malignant_specimen or any(o.outcome_class == "malignant" for o in outcomes)

    confirmed = (entry for uid in study_uids for entry in list_study_lesions(txn, uid))
    for entry, *_ in group_by(confirmed, partial(get_track, txn)):
        if outcome := _derive_outcome(txn, entry, has_malignancy):
            yield from ((member, outcome) for member in list_same_lesions(txn, entry))


def _derive_outcome(
    txn: Txn, entry: IndexedCase, has_malignancy: Callable[[], bool]
) -> Outcome | None:
    if not (points := list_track_points(txn, entry)):
        return None
    first, last = points[0], points[-1]
    if _has_disappeared(txn, entry, last.date):
        return Outcome("no longer seen", "indeterminate", "follow-up")
    if last.date == first.date or (change := compare_points(first, last)) is None:
        return None
    months = _count_months(first.date, last.date)
    if change.kind == "grew":
        term = f"grew, doubling in {change.doubling_days or 0:.0f} days"
        return Outcome(term, "indeterminate", "follow-up")
    if change.kind == "shrank":
        return Outcome("shrank", "indeterminate", "follow-up")
    if not all((c := compare_points(first, p)) and c.kind == "unchanged" for p in points[1:]):
        return Outcome("varied in size", "indeterminate", "follow-up")
    is_benign = months >= BENIGN_MONTHS and _is_solid_nodule(points) and not has_malignancy()
    term = f"unchanged for {months} month{'s' * (months != 1)}"
    return (
        Outcome(term, "benign" if is_benign else "indeterminate", "follow-up") if months else None
    )


def _has_disappeared(txn: Txn, entry: IndexedCase, last_seen: date) -> bool:
    """The latest later scan that covers its location must show that it is not there."""
    statuses = [
        search.status
        for study, search in list_unlinked_searches(txn, entry)
        if (get_study_date(study) or date.min) > last_seen and search.status != "not covered"
    ]
    return statuses[-1:] == ["not there"]


def _count_months(start: date, end: date) -> int:
    return 12 * (end.year - start.year) + end.month - start.month - (end.day < start.day)


def _is_solid_nodule(points: Sequence[TrackPoint]) -> bool:
    """A lung lesion over 30 mm is a mass, for which stability proves nothing."""
    confirmed = [point.case for point in points if point.case.confirmed]
    return bool(confirmed) and all(
        case.site == "lung"
        and case.measurements
        and case.measurements.density == "solid"
        and case.measurements.long_axis_mm <= 30
        for case in confirmed
    )
