"""Releases series after `keep_hours`: deletes their images, and retains their cases' crops.

It applies to the series that were fetched only to detect or track lesions and, under
`[disk] retention = "cases"`, to all.
"""

import shutil
import time
from dataclasses import dataclass

from dicomnode.imaging.model import Diagnostic
from dicomnode.indexing.worker_tasks import crop_series
from dicomnode.jobs.instance_reader import InstanceReader
from dicomnode.jobs.scheduler import PeriodicTask
from dicomnode.jobs.worker_pool import WorkerPool, WorkerTaskError
from dicomnode.maintenance.eviction import (
    find_retrievable_uids,
    get_series_source,
    has_pending_work,
)
from dicomnode.node import Node
from dicomnode.storage import cases, eviction, eviction_files, retention
from dicomnode.storage.catalogue import SERIES, STUDIES, Instance
from dicomnode.storage.commitments import is_committed
from dicomnode.storage.diagnostics import PROBLEMS, set_diagnostics
from dicomnode.storage.eviction import CACHED_SERIES
from dicomnode.storage.patients import COLLECTION_ISSUER_PREFIX, get_identity
from dicomnode.storage.recovery_copy import MAINTENANCE_LOCK
from dicomnode.storage.retained_files import (
    RetainedFile,
    SeriesRecord,
    encode_retained_file,
    make_retained_name,
)
from dicomnode.storage.tables import Txn
from dicomnode.util.errors import is_outage
from retrieval.errors import ReportableError

MIN_FREE_BYTES = 2 << 30  # below this, the cache is released before `keep_hours`
_MARK_SOURCES = ("reader", "model", "collection")
_OUTAGE_DELAY_SECONDS = 10.0
_MAX_CONFIRMATION_AGE_SECONDS = 5.0  # cropping may wait for a worker
_PROBLEM_OWNER = "retention"


@dataclass
class SeriesReleaser:
    """Works in rounds, each of which visits once every series that is due at its start."""

    node: Node
    workers: WorkerPool
    _round_start: float = 0.0

    def create_periodic_task(self) -> PeriodicTask:
        return PeriodicTask("release", self._run_step, self._is_needed)

    def release_due_series(self) -> None:
        """Run one whole round."""
        self._run_step()
        while self._round_start:
            self._run_step()

    def _is_needed(self, txn: Txn) -> bool:
        is_open = self._round_start or PROBLEMS.has(txn, _PROBLEM_OWNER)
        return bool(is_open or self._find_due_series(txn, time.time()))

    def _find_due_series(self, txn: Txn, latest: float) -> str | None:
        disk = self.node.settings.disk
        before = min(latest, time.time() - disk.keep_hours * 3600)
        if uid := eviction.find_oldest_cached_series(txn, latest):
            is_old = eviction.RESIDENT_SINCE.require(txn, uid) <= before
            if is_old or shutil.disk_usage(self.node.store.directory).free < MIN_FREE_BYTES:
                return uid
        return eviction.find_oldest_series(txn, before) if disk.retention == "cases" else None

    def _run_step(self) -> float:
        """Release one series. Return the seconds until the next step."""
        store, self._round_start = self.node.store, self._round_start or time.time()
        with store.read() as txn:
            series_uid = self._find_due_series(txn, self._round_start)
        if series_uid is None:
            return self._end_round()
        try:
            self._release_series(series_uid)
        except (ReportableError, WorkerTaskError) as error:
            if is_outage(error):
                return max(self._end_round(str(error)), _OUTAGE_DELAY_SECONDS)
            with store.write() as txn:  # so that it does not block newer series
                _postpone_series(txn, series_uid)
                message = f"its images were not released: {error}"
                _set_series_diagnostic(txn, Diagnostic(series_uid, message, problem=True))
        return 0

    def _end_round(self, outage_message: str = "") -> float:
        message = f"images past [disk] keep_hours cannot be released: {outage_message}"
        problems = (Diagnostic("disk", message, problem=True),) if outage_message else ()
        with self.node.store.read() as txn:
            has_changed = problems != (PROBLEMS.get(txn, _PROBLEM_OWNER) or ())
        if has_changed:
            with self.node.store.write() as txn:
                set_diagnostics(txn, _PROBLEM_OWNER, problems)
        elapsed_seconds = time.time() - self._round_start
        self._round_start = 0.0
        return min(max(2, elapsed_seconds), 600)

    def _release_series(self, series_uid: str) -> None:
        store = self.node.store
        with store.write(notify=False) as txn:
            if (record := self._claim_series(txn, series_uid)) is None:
                return
            study_uid = record.study.uid
            stacks = cases.list_study_stacks(txn, study_uid)
            study_cases = [entry.case for entry in retention.list_study_cases(txn, study_uid)]
            reader = InstanceReader.from_instances(store, txn, record.images)
            resident = _list_releasable_images(txn, record)
        confirmed_uids = set()
        if resident:
            confirmed_uids = find_retrievable_uids(self.node.settings, record.peer, resident[0])
            if confirmed_uids.isdisjoint(image.uid for image in resident):
                with store.write(notify=False) as txn:  # the source may yet receive it
                    _postpone_series(txn, series_uid)
                    message = f"its images are kept, since {record.peer} cannot send them"
                    _set_series_diagnostic(txn, Diagnostic(series_uid, message))
                return
        confirmation_time = time.monotonic()
        pixels = self.workers.call(crop_series, series_uid, stacks, study_cases, reader)
        if resident and time.monotonic() - confirmation_time > _MAX_CONFIRMATION_AGE_SECONDS:
            confirmed_uids = find_retrievable_uids(self.node.settings, record.peer, resident[0])
        content = encode_retained_file(RetainedFile(record, pixels))
        self._commit_release(record, confirmed_uids, content)

    def _claim_series(self, txn: Txn, series_uid: str) -> SeriesRecord | None:
        """Return the series' rows, or dequeue or postpone it and return None."""
        settings = self.node.settings
        series = SERIES.get(txn, series_uid)
        if series is None or _is_collection(txn, series.study_uid):
            eviction.dequeue_from_eviction(txn, series_uid)
            return None
        if has_pending_work(txn, series.study_uid):
            _postpone_series(txn, series_uid)
            return None
        if settings.disk.retention != "cases" and _has_marked_case(txn, series_uid):
            eviction.remove_from_cache(txn, series_uid)
            return None
        peer = get_series_source(txn, settings, series_uid)
        record = retention.create_series_record(txn, series_uid, peer)
        has_evicted_rows = any(eviction.EVICTED_INSTANCES.has(txn, i.uid) for i in record.images)
        if not (has_evicted_rows or _list_releasable_images(txn, record)):
            eviction.dequeue_from_eviction(txn, series_uid)
            return None
        return record

    def _commit_release(self, record: SeriesRecord, uids: set[str], content: bytes) -> None:
        """Delete the images `uids`, unless the series has changed since `record` was read."""
        store, series_uid, study_uid = self.node.store, record.series.uid, record.study.uid
        if (lock := store.try_lock(MAINTENANCE_LOCK)) is None:
            # The confirmation would be stale by the end of a backup, so it is requested again.
            store.wait_until(lambda: not store.is_locked(MAINTENANCE_LOCK), _OUTAGE_DELAY_SECONDS)
            return
        with lock:
            eviction_files.delete_evicted_files(store)
            with store.write() as txn:
                if not self._is_in_scope(txn, series_uid):  # a peer has sent it meanwhile
                    return
                if (current := self._claim_series(txn, series_uid)) != record:
                    if current:
                        _postpone_series(txn, series_uid)
                    return
                releasable = _list_releasable_images(txn, record)  # a commitment may be new
                released_uids = uids & {image.uid for image in releasable}
                store.files.write(make_retained_name(study_uid, series_uid), content)
                retention.release_images(txn, record, released_uids, len(content))
                set_diagnostics(txn, f"release {series_uid}", ())
                if len(released_uids) == len(releasable):
                    eviction.dequeue_from_eviction(txn, series_uid)
                else:
                    _postpone_series(txn, series_uid)
            eviction_files.delete_evicted_files(store)
        count = len(released_uids)
        store.audit.record("node", "evict", study=study_uid, series=series_uid, images=count)

    def _is_in_scope(self, txn: Txn, series_uid: str) -> bool:
        return self.node.settings.disk.retention == "cases" or CACHED_SERIES.has(txn, series_uid)


def _is_collection(txn: Txn, study_uid: str) -> bool:
    return get_identity(STUDIES.require(txn, study_uid)).issuer.startswith(COLLECTION_ISSUER_PREFIX)


def _postpone_series(txn: Txn, series_uid: str) -> None:
    if SERIES.has(txn, series_uid):
        eviction.enqueue_for_eviction(txn, series_uid)


def _set_series_diagnostic(txn: Txn, diagnostic: Diagnostic) -> None:
    if SERIES.has(txn, diagnostic.uid):
        set_diagnostics(txn, f"release {diagnostic.uid}", [diagnostic])


def _list_releasable_images(txn: Txn, record: SeriesRecord) -> list[Instance]:
    resident = (image for image in record.images if not eviction.is_evicted(txn, image))
    return [image for image in resident if not is_committed(txn, image.uid)]


def _has_marked_case(txn: Txn, series_uid: str) -> bool:
    """Return whether the node would have fetched the series even without detection."""
    entries = retention.list_study_cases(txn, SERIES.require(txn, series_uid).study_uid)
    own_cases = (entry.case for entry in entries if series_uid in entry.case.series_uids)
    return any(case.kind != "lesion" or case.source in _MARK_SOURCES for case in own_cases)
