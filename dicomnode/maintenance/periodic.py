"""The periodic maintenance tasks of a serving node."""

import os
import tempfile
import time
from contextlib import suppress

from dicomnode.imaging.model import Diagnostic
from dicomnode.jobs.scheduler import PeriodicTask
from dicomnode.maintenance.eviction import evict_oldest_series
from dicomnode.node import Node
from dicomnode.storage.answers import delete_answer, list_expired_answers
from dicomnode.storage.cases import TOTALS
from dicomnode.storage.diagnostics import PROBLEMS, set_diagnostics
from dicomnode.storage.disk_usage import SAMPLE_INTERVAL_SECONDS, record_usage_sample
from dicomnode.storage.recovery_copy import (
    MAINTENANCE_LOCK,
    RECOVERY_COPY_FILE,
    try_save_recovery_copy,
)
from dicomnode.storage.store import commit_marker
from dicomnode.storage.tables import Txn
from retrieval.errors import ReportableError
from retrieval.paths import exists

_PROBE_BYTES = 8 << 20  # the size of a few images
_ABANDONED_SECONDS = 3600  # a file this old in `incoming/` was left by a kill
_IDLE_TO_WORK_RATIO = 200  # bounds the share of time spent on the recovery copy
_MIN_COPY_INTERVAL_SECONDS = 60
_EXPIRED_ANSWERS_PER_COMMIT = 100


class PeriodicMaintenance:
    """Each task returns the seconds until it is due again."""

    def __init__(self, node: Node) -> None:
        self._node, self._store = node, node.store
        self._round_start = 0.0  # of the current round of eviction, which visits each series once
        self._copied_commit_id = -1  # the last commit in the recovery copy
        self._is_starting = True

    def list_periodic_tasks(self) -> list[PeriodicTask]:
        disk_guard, spool = self._store.disk_guard, self._store.spool
        return [
            PeriodicTask(
                "spool",
                self._commit_spool,
                lambda _: spool.list_problems() or spool.list_file_names(),
            ),
            PeriodicTask("sweep", self._delete_abandoned_files),
            PeriodicTask("spare", self._save_copy, lambda txn: txn.id() != self._copied_commit_id),
            PeriodicTask("disk probe", self._probe_disk, lambda _: disk_guard.has_write_failed),
            PeriodicTask("disk usage", self._sample_disk_usage),
            PeriodicTask("evict", self._evict_series, self._is_eviction_needed),
            PeriodicTask("expire", self._expire_answers, lambda txn: list_expired_answers(txn, 1)),
        ]

    def _is_eviction_needed(self, txn: Txn) -> bool:
        return bool(self._round_start or self._get_excess_gb(txn) or PROBLEMS.has(txn, "budget"))

    def _get_excess_gb(self, txn: Txn) -> float:
        budget_gb = self._node.settings.disk.budget_gb
        return max((TOTALS.get(txn, "bytes") or 0) / 1e9 - budget_gb, 0) if budget_gb else 0

    def _commit_spool(self) -> float:
        """No thread commits the files of a killed process, or retries a failed commit at start."""
        self._store.spool.try_commit()
        return 2

    def _expire_answers(self) -> float:
        with self._store.write(notify=False) as txn:
            for kos_uid in list_expired_answers(txn, _EXPIRED_ANSWERS_PER_COMMIT):
                delete_answer(txn, kos_uid)
        return 0

    def _sample_disk_usage(self) -> float:
        with suppress(OSError):  # a full disk is reported already
            record_usage_sample(self._store)
        return SAMPLE_INTERVAL_SECONDS

    def _delete_abandoned_files(self) -> float:
        self._store.files.remove_stale_files(_ABANDONED_SECONDS)
        return _ABANDONED_SECONDS

    def _save_copy(self) -> float:
        """After a start the last copy serves for one interval, so no first query is slowed."""
        is_first_call, self._is_starting = self._is_starting, False
        if is_first_call and exists(self._store.directory / RECOVERY_COPY_FILE):
            return _MIN_COPY_INTERVAL_SECONDS
        started, commit_id = time.monotonic(), self._store.env.info()["last_txnid"]
        if try_save_recovery_copy(self._store):
            self._copied_commit_id = commit_id
        return max(_MIN_COPY_INTERVAL_SECONDS, _IDLE_TO_WORK_RATIO * (time.monotonic() - started))

    def _probe_disk(self) -> float:
        """Clear the "disk full" state by a test write, even if nothing more is received."""
        files = self._store.files
        with suppress(OSError), self._store.disk_guard.guard_write(_PROBE_BYTES):
            with tempfile.TemporaryFile(dir=files.incoming_directory) as file:
                file.write(bytes(_PROBE_BYTES))
                file.flush()
                os.fsync(file)
            commit_marker(self._store, "probed")
        return 2

    def _evict_series(self) -> float:
        """Evict one series per call, so that commands can acquire the maintenance lock."""
        disk, reason = self._node.settings.disk, ""
        with self._store.read() as txn:
            excess_gb = self._get_excess_gb(txn)
        self._round_start = self._round_start or time.time()
        reason_if_exhausted = f"the rest is new, needed, promised, or not in {disk.source}"
        if excess_gb and disk.retention == "cases":  # which releases whatever may be evicted
            reason = reason_if_exhausted
        elif excess_gb and disk.source:
            if (lock := self._store.try_lock(MAINTENANCE_LOCK)) is None:
                return 1
            received_before = min(self._round_start, time.time() - disk.keep_hours * 3600)
            with lock:
                try:
                    if evict_oldest_series(self._node, disk.source, received_before):
                        return 0
                    reason = reason_if_exhausted
                except ReportableError as error:
                    reason = str(error)
        message = f"{excess_gb:.3g} GB over [disk] budget_gb, and nothing can be evicted: {reason}"
        diagnostics = (Diagnostic("disk", message, problem=True),) if reason else ()
        with self._store.write() as txn:
            if diagnostics != (PROBLEMS.get(txn, "budget") or ()):
                set_diagnostics(txn, "budget", diagnostics)
        elapsed_seconds, self._round_start = time.time() - self._round_start, 0.0
        return min(max(2, 10 * elapsed_seconds), 600) if reason else 0
