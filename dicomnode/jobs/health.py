"""Health of a serving node, measured by its progress, so that a stalled node is never "ok"."""

import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import lmdb

from dicomnode.storage import job_queue, tasks
from dicomnode.storage.cases import TOTALS
from dicomnode.storage.peer_states import PEER_STATES
from dicomnode.storage.store import Store
from dicomnode.storage.suspension import defer_suspension
from dicomnode.storage.tables import Txn
from dicomnode.storage.tasks import TaskKind
from dicomnode.util.timestamps import format_timestamp

MIN_FREE_BYTES = 1 << 30  # about one large study
MAX_WRITE_LOCK_SECONDS = 10.0
MAX_STALL_SECONDS = 120.0  # with a job due and none finished; above a first PET-CT with compiling
MAX_LIVE_JOB_SECONDS = 600.0

_SAMPLE_INTERVAL_SECONDS = 1.0
_TASK_FAILURE_MESSAGES: dict[TaskKind, str] = {  # a fetch that fails concerns one study only
    "job": "jobs have failed: {count}",
    "deliver": "answers are stuck in the outbox",
    "evaluate": "rules could not answer: {count}",
    "poll": "a worklist cannot be read",
}

type ComponentCheck = Callable[[], str]
"""Returns why a component of the running node is not working, or ""."""


@dataclass(frozen=True)
class PeerReachability:
    """The result of the last call to a peer. Times are in ISO 8601."""

    title: str
    reachable: bool
    checked: str | None
    last_reached: str | None


@dataclass(frozen=True)
class HealthReport:
    can_store: bool
    causes: list[str]
    oldest_job_seconds: float = 0
    last_arrival: float | None = None  # seconds since 1970
    peers: tuple[PeerReachability, ...] = ()


class HealthMonitor:
    """Samples progress for as long as its `with` block lasts. A report waits for no lock."""

    def __init__(self, store: Store) -> None:
        self.component_checks: list[ComponentCheck] = []
        self._store = store
        self._stopping = threading.Event()
        self._sampler = threading.Thread(target=self._sample_until_stopped, name="health")
        self._started = self._last_progress = time.monotonic()
        self._finished_job_count = 0
        self._write_requested: float | None = None  # while the sampler waits for the write lock

    def __enter__(self) -> Self:
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._sampler.join()

    def create_report(self) -> HealthReport:
        try:
            faults = list(self._iterate_storage_faults())
            with self._store.read() as txn:
                return HealthReport(
                    can_store=not faults,
                    causes=[*faults, *self._iterate_degradations(txn)],
                    oldest_job_seconds=_get_oldest_job_seconds(txn),
                    last_arrival=TOTALS.get(txn, "last_arrival"),
                    peers=tuple(list_peer_reachability(txn)),
                )
        except (lmdb.Error, OSError) as error:
            return HealthReport(False, [f"the catalogue cannot be read: {type(error).__name__}"])

    def _iterate_storage_faults(self) -> Iterator[str]:
        """Yield each reason why the node cannot store instances."""
        if not os.access(self._store.files.incoming_directory, os.W_OK):
            yield "the data directory cannot be written"
        elif self._store.disk_guard.list_problems():
            yield "the disk is full"
        if self._store.spool.has_failed:
            yield from self._store.spool.list_problems()
        yield from self._store.exclusions.list_problems()
        requested = self._write_requested
        if requested and (seconds := time.monotonic() - requested) > MAX_WRITE_LOCK_SECONDS:
            yield f"the catalogue's write lock has been held for {seconds:.0f} s"

    def _iterate_degradations(self, txn: Txn) -> Iterator[str]:
        if 0 < shutil.disk_usage(self._store.directory).free < MIN_FREE_BYTES:
            yield "the disk is nearly full"
        if not self._store.spool.has_failed and self._store.spool.list_problems():
            yield "a file in spool/ cannot be read"
        yield from filter(None, (check() for check in self.component_checks))
        now = time.monotonic()
        # Time before the start does not count: a node that is catching up is making progress.
        live_seconds = min(_get_oldest_job_seconds(txn, [True]), now - self._started)
        if (stalled_seconds := now - self._last_progress) > MAX_STALL_SECONDS:
            yield f"indexing is stalled: no job has finished for {stalled_seconds:.0f} s"
        elif live_seconds > MAX_LIVE_JOB_SECONDS:
            yield f"indexing is behind: a new object has waited for {live_seconds:.0f} s"
        failing_counts = tasks.count_failing_tasks(txn)
        for kind, message in _TASK_FAILURE_MESSAGES.items():
            if failing_counts[kind]:
                yield message.format(count=failing_counts[kind])
        for state in PEER_STATES.values(txn):
            if state.is_required and state.error_message:
                yield f"peer {state.ae_title} is unreachable"

    def _sample_until_stopped(self) -> None:
        while not self._stopping.wait(_SAMPLE_INTERVAL_SECONDS):
            with suppress(lmdb.Error, OSError):  # if it persists, `create_report` reports it
                self._sample_queue()
                self._sample_write_lock()

    def _sample_queue(self) -> None:
        with self._store.read() as txn:
            finished_job_count = TOTALS.get(txn, "finished_jobs") or 0
            is_idle = job_queue.find_next_job(txn, ()) is None
        if is_idle or finished_job_count != self._finished_job_count:
            self._last_progress, self._finished_job_count = time.monotonic(), finished_job_count

    def _sample_write_lock(self) -> None:
        self._write_requested = time.monotonic()
        try:
            with defer_suspension():
                self._store.env.begin(write=True).abort()
        finally:
            self._write_requested = None


def _get_oldest_job_seconds(txn: Txn, urgencies: Iterable[bool] = (True, False)) -> float:
    """Return how long the oldest job has been due; 0 if none is."""
    oldest_jobs = filter(None, (job_queue.find_next_job(txn, (), [urgent]) for urgent in urgencies))
    return round(max((time.time() - job.due for job in oldest_jobs), default=0), 1)


def list_peer_reachability(txn: Txn) -> list[PeerReachability]:
    return [
        PeerReachability(
            state.ae_title,
            not state.error_message,
            format_timestamp(state.checked),
            format_timestamp(state.last_reached),
        )
        for state in PEER_STATES.values(txn)
    ]
