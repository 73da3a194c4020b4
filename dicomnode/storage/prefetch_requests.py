"""The scheduled patients whose prior studies are to be fetched."""

from collections.abc import Iterable
from datetime import date

from msgspec import Struct

from dicomnode.storage import tasks
from dicomnode.storage.patients import PatientIdentity
from dicomnode.storage.tables import Table, Txn


class PrefetchRequest(Struct, frozen=True, array_like=True):
    """One patient on one day. The row is deleted once their prior studies are fetched."""

    key: str  # the worklist's, the day, and a signature of the patient
    day: date
    patient_id: str
    issuer: str
    birth_date: date | None
    study_uid: str  # of the scheduled study
    sex: str = ""
    is_outside_chest: bool = False  # the scheduled scan is of another part of the trunk

    @property
    def identity(self) -> PatientIdentity:
        birth_date = f"{self.birth_date:%Y%m%d}" if self.birth_date else ""
        return PatientIdentity(self.patient_id, self.issuer, "", birth_date, self.sex)

    @property
    def worklist_key(self) -> str:
        return self.key.partition(" ")[0]


PREFETCH_REQUESTS = Table("prefetch-requests", PrefetchRequest, rebuild="keep", erase="custom")
COMPLETED_PREFETCHES = Table("worklist-prepared", str, rebuild="keep", erase="keep")  # request keys


def sync_requests(
    txn: Txn, key: str, requests: Iterable[PrefetchRequest], today: date, peer: str
) -> None:
    """Add the new `requests` of worklist `key`, and delete those that are cancelled or past."""
    by_key = {request.key: request for request in requests}
    for stored in PREFETCH_REQUESTS.list_by_prefix(txn, key):
        if stored.key not in by_key:
            remove_prefetch(txn, stored.key)
    for completed_key in COMPLETED_PREFETCHES.list_by_prefix(txn, key):
        if completed_key < f"{key} {today}":
            COMPLETED_PREFETCHES.delete(txn, completed_key)
    for subject, request in sorted(by_key.items()):  # the earliest day is due first
        if not (COMPLETED_PREFETCHES.has(txn, subject) or PREFETCH_REQUESTS.has(txn, subject)):
            PREFETCH_REQUESTS.put(txn, subject, request)
            tasks.schedule_task(txn, "prefetch", subject, peer=peer, study_uid=request.study_uid)


def remove_prefetch(txn: Txn, key: str) -> None:
    PREFETCH_REQUESTS.delete(txn, key)
    tasks.remove_task(txn, "prefetch", key)


def complete_prefetch(txn: Txn, key: str) -> None:
    """Remove a request, so that the next poll does not add it again."""
    remove_prefetch(txn, key)
    COMPLETED_PREFETCHES.put(txn, key, key)
