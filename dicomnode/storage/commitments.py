"""Storage commitment: the instances that the node has committed to, and the pending reports.

A sender may have deleted its own copy of a committed instance, so a rebuild keeps these tables.
"""

from collections.abc import Sequence
from enum import IntEnum

from msgspec import Struct

from dicomnode.storage import job_queue, tasks
from dicomnode.storage.catalogue import INSTANCES, is_rejected
from dicomnode.storage.conflicts import QUARANTINE
from dicomnode.storage.eviction import EVICTED_INSTANCES
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Table, Txn
from retrieval.paths import exists

_COMPARISON_TIMEOUT_SECONDS = 20  # for a duplicate in another encoding to be recognised

type SopReference = tuple[str, str]
"""A SOP Class UID and a SOP Instance UID."""


class CommitmentRequest(Struct, frozen=True, array_like=True):
    """An acknowledged request whose report has not been delivered to the peer."""

    peer: str
    transaction_uid: str

    @property
    def key(self) -> str:
        return f"{self.transaction_uid} {self.peer}"


# These two are by `CommitmentRequest.key`.
COMMITMENT_REQUESTS = Table(
    "commitment-requests", CommitmentRequest, rebuild="recover", erase="custom"
)
COMMITMENT_REFERENCES = Table(
    "commitment-references", tuple[SopReference, ...], rebuild="recover", erase="custom"
)
# By SOP Instance UID: the last requesting peer.
COMMITTED = Table("promised", str, rebuild="recover", erase="sweep")


def is_committed(txn: Txn, instance_uid: str) -> bool:
    return COMMITTED.has(txn, instance_uid)


def add_commitment_request(
    txn: Txn, request: CommitmentRequest, references: tuple[SopReference, ...], delay_seconds: float
) -> None:
    """Store a request. Its peer is called back after `delay_seconds`, unless it is removed."""
    COMMITMENT_REQUESTS.put(txn, request.key, request)
    COMMITMENT_REFERENCES.put(txn, request.key, references)
    tasks.schedule_task(txn, "commit", request.key, peer=request.peer, delay_seconds=delay_seconds)


def remove_commitment_request(txn: Txn, key: str) -> None:
    COMMITMENT_REQUESTS.delete(txn, key)
    COMMITMENT_REFERENCES.delete(txn, key)
    tasks.remove_task(txn, "commit", key)


class CommitmentFailure(IntEnum):
    """Failure Reason (0008,1197), from PS3.3 C.14.1.1."""

    PROCESSING = 0x0110
    NO_SUCH_OBJECT = 0x0112
    CLASS_CONFLICT = 0x0119


def commit_instances(
    store: Store, peer: str, references: Sequence[SopReference]
) -> dict[SopReference, CommitmentFailure]:
    """Commit to each instance whose file matches its digest, and return the others' failures."""
    from dicomnode.storage.intake import has_valid_file  # loads pydicom, which `status` must not

    uids = {uid for _, uid in references}
    store.spool.try_commit()  # a report may be sent long after its request
    store.wait_until(lambda: not _is_comparison_pending(store, uids), _COMPARISON_TIMEOUT_SECONDS)
    with store.read() as txn:
        stored = [instance for uid in uids if (instance := INSTANCES.get(txn, uid))]
    valid = {instance.uid: instance for instance in stored if has_valid_file(store, instance)}
    failures = {}
    with store.write(notify=False) as txn:
        # The sender's copy of these is not the one that the node serves.
        disputed = {quarantined.instance.uid for quarantined in QUARANTINE.values(txn)}
        for reference in references:
            sop_class_uid, uid = reference
            instance = INSTANCES.get(txn, uid)
            has_file = instance and exists(store.files.get_path(instance.file))
            if not (instance and has_file) or EVICTED_INSTANCES.has(txn, uid):
                failures[reference] = CommitmentFailure.NO_SUCH_OBJECT
            elif instance.sop_class_uid != sop_class_uid:
                failures[reference] = CommitmentFailure.CLASS_CONFLICT
            elif uid in disputed or instance != valid.get(uid) or is_rejected(txn, uid):
                failures[reference] = CommitmentFailure.PROCESSING
            else:
                COMMITTED.put(txn, uid, peer)
    committed = [uid for sop_class, uid in references if (sop_class, uid) not in failures]
    studies = sorted({valid[uid].study_uid for uid in committed})
    store.audit.record(peer, "commit", studies=studies, kept=len(committed), failed=len(failures))
    return failures


def _is_comparison_pending(store: Store, uids: set[str]) -> bool:
    with store.read() as txn:
        files = (row.instance.file for row in QUARANTINE.values(txn) if row.instance.uid in uids)
        return any(job_queue.find_job(txn, "aside", file) for file in files)
