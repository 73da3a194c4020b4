"""The outcomes that the node derives for lesions. A user's diagnoses are in `user_labels`."""

from collections.abc import Iterable

from msgspec import Struct

from dicomnode.models import Outcome
from dicomnode.storage.cases import IndexedCase
from dicomnode.storage.stale_cases import mark_study_stale
from dicomnode.storage.tables import Table, Txn


class LesionOutcome(Struct, frozen=True, array_like=True):
    case_id: int
    outcome: Outcome


# By study.
OUTCOMES = Table("outcomes", tuple[LesionOutcome, ...], rebuild="clear", erase="sweep")


def get_derived_outcome(txn: Txn, entry: IndexedCase) -> Outcome | None:
    rows = OUTCOMES.get(txn, entry.case.study_uid) or ()
    return next((row.outcome for row in rows if row.case_id == entry.id), None)


def set_study_outcomes(txn: Txn, study_uid: str, outcomes: Iterable[LesionOutcome]) -> None:
    """Replace the derived outcomes of a study's lesions. Each lesion has at most one."""
    if (rows := tuple(outcomes)) != (OUTCOMES.get(txn, study_uid) or ()):
        OUTCOMES.put_or_delete(txn, study_uid, rows)
        mark_study_stale(txn, study_uid)
