"""The tables of format 1 that later formats replace. A migration leaves them empty.

They stay declared so that a repair can still read them from a recovery copy of format 1.
"""

from datetime import date

from msgspec import Struct

from dicomnode.annotations.model import PendingMark
from dicomnode.storage.tables import Table


class BackoffRow(Struct, frozen=True, array_like=True):
    failure_count: int = 0
    due: float = 0.0
    error_message: str = ""


class RuleEvaluationRow(Struct, frozen=True, array_like=True):
    study_uid: str
    causes: tuple[str, ...]
    serial: int
    backoff: BackoffRow = BackoffRow()
    is_checked: bool = False


class SeriesFetchRow(Struct, frozen=True, array_like=True):
    study_uid: str
    waiting: tuple[PendingMark, ...]
    sender: str
    backoff: BackoffRow
    requested_series: tuple[str, ...] = ()
    is_in_progress: bool = False


class OutboxRow(Struct, frozen=True, array_like=True):
    id: str
    peer: str
    is_rendered: bool = False
    acknowledged_count: int = 0
    backoff: BackoffRow = BackoffRow()


class CommitmentRow(Struct, frozen=True, array_like=True):
    peer: str
    transaction_uid: str
    requested: float
    backoff: BackoffRow


class PrefetchRow(Struct, frozen=True, array_like=True):
    key: str
    day: date
    patient_id: str
    issuer: str
    birth_date: date | None
    study_uid: str
    backoff: BackoffRow = BackoffRow()


class PollRow(Struct, frozen=True, array_like=True):
    key: str
    backoff: BackoffRow = BackoffRow()


RULE_EVALUATION_ROWS = Table("questions", RuleEvaluationRow, rebuild="recover", erase="keep")
SERIES_FETCH_ROWS = Table("wants", SeriesFetchRow, rebuild="recover", erase="keep")
OUTBOX_ROWS = Table("parcels", OutboxRow, rebuild="recover", erase="keep")
COMMITMENT_ROWS = Table("commitments", CommitmentRow, rebuild="recover", erase="keep")
PREFETCH_ROWS = Table("worklist-visits", PrefetchRow, rebuild="keep", erase="keep")
POLL_ROWS = Table("worklist-polls", PollRow, rebuild="keep", erase="keep")
DELIVERY_OUTAGES = Table("outages", BackoffRow, rebuild="keep", erase="keep")
FETCH_OUTAGES = Table("fetch-outages", BackoffRow, rebuild="keep", erase="keep")
