"""Which instances arrived live, and the rule evaluations and series fetches pending for them.

Imported, backfilled and fetched instances trigger no rule, even in a study with live ones.
"""

from collections.abc import Iterable

from msgspec import Struct

from dicomnode.annotations.model import PendingMark
from dicomnode.storage import tasks
from dicomnode.storage.catalogue import SERIES
from dicomnode.storage.tables import Table, Txn

ALL_TRIGGERS = "*"  # stands for all marks of a study, and its PET-CT


class PendingRuleEvaluation(Struct, frozen=True, array_like=True):
    """A study to which the rules have yet to be applied."""

    study_uid: str
    trigger_uids: tuple[str, ...]  # of annotations; the study's UID stands for its PET-CT
    serial: int  # changes with every request
    is_checked: bool = False  # the archive has been asked for the rest of its marks' series


class PendingSeriesFetch(Struct, frozen=True, array_like=True):
    """The images that the live marks of a study are missing."""

    study_uid: str
    waiting: tuple[PendingMark, ...]
    sender: str  # of the first such mark
    started_uids: tuple[str, ...] = ()  # series that were requested, and may be incomplete
    is_resuming: bool = False  # the rest of those is expected, so the answers wait for it


# The series of which an image arrived live.
LIVE_SERIES = Table("live-series", bool, rebuild="recover", erase="sweep")
# By live annotation: the studies in which all of its marks are placed.
LIVE_MARKS = Table("live-marks", tuple[str, ...], rebuild="recover", erase="sweep")
RULE_EVALUATIONS = Table(
    "rule-evaluations", PendingRuleEvaluation, rebuild="recover", erase="sweep"
)
# By study: (peer, digest).
CAPPED_LESIONS = Table("capped", tuple[tuple[str, str], ...], rebuild="recover", erase="sweep")
# By study.
SERIES_FETCHES = Table("series-fetches", PendingSeriesFetch, rebuild="recover", erase="sweep")


def put_live_annotation(txn: Txn, uid: str, placed_in: tuple[str, ...]) -> None:
    LIVE_MARKS.put(txn, uid, placed_in)


def set_capped_lesions(txn: Txn, study_uid: str, capped: Iterable[tuple[str, str]]) -> None:
    CAPPED_LESIONS.put_or_delete(txn, study_uid, tuple(sorted(capped)))


def list_partial_series(txn: Txn, fetch: PendingSeriesFetch) -> list[str]:
    """Return the series of `fetch` that are partly stored, and that no sender is forwarding."""
    stored_uids = (uid for uid in fetch.started_uids if SERIES.has(txn, uid))
    return [uid for uid in stored_uids if not LIVE_SERIES.has(txn, uid)]


def is_awaiting_series(txn: Txn, study_uid: str) -> bool:
    """Tell whether a study's answers wait for the rest of a series that is being fetched."""
    fetch = SERIES_FETCHES.get(txn, study_uid)
    return fetch is not None and fetch.is_resuming and bool(list_partial_series(txn, fetch))


def put_series_fetch(txn: Txn, fetch: PendingSeriesFetch) -> None:
    SERIES_FETCHES.put(txn, fetch.study_uid, fetch)


def remove_series_fetch(txn: Txn, study_uid: str) -> None:
    SERIES_FETCHES.delete(txn, study_uid)
    tasks.remove_task(txn, "fetch", study_uid)
    tasks.wake_study_tasks(txn, study_uid)


def schedule_evaluation(
    txn: Txn, study_uid: str, uids: Iterable[str], is_checked: bool, delay_seconds: float = 0
) -> None:
    """Add the triggers `uids` to a study's evaluation, and schedule its task."""
    earlier = pending.trigger_uids if (pending := RULE_EVALUATIONS.get(txn, study_uid)) else ()
    merged = tuple(dict.fromkeys((*earlier, *uids)))
    evaluation = PendingRuleEvaluation(study_uid, merged, txn.id(), is_checked)
    RULE_EVALUATIONS.put(txn, study_uid, evaluation)
    tasks.schedule_task(
        txn, "evaluate", study_uid, study_uid=study_uid, delay_seconds=delay_seconds
    )


def remove_evaluation(txn: Txn, study_uid: str) -> None:
    RULE_EVALUATIONS.delete(txn, study_uid)
    tasks.remove_task(txn, "evaluate", study_uid)
