"""Runs the job queue. One process at a time does: the node, or a command while no node runs."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import IO, Self

import lmdb

from dicomnode.imaging.model import Diagnostic
from dicomnode.indexing import (
    annotation_job,
    detection_job,
    quarantine_job,
    report_jobs,
    study_job,
    track_job,
    upgrading,
)
from dicomnode.indexing.context import IndexingListener, JobContext
from dicomnode.indexing.study_input import StoredDescriptors
from dicomnode.jobs.worker_pool import RestoringWorkerPool, WorkerTaskError
from dicomnode.node import Node
from dicomnode.storage import job_queue, reindexing, tasks
from dicomnode.storage.cases import add_to_total, set_undecodable
from dicomnode.storage.diagnostics import set_diagnostics
from dicomnode.storage.job_queue import Job, JobCommit, JobKind
from dicomnode.storage.report_links import enqueue_linking
from dicomnode.storage.tables import Txn
from dicomnode.tracks.planning import list_patient_studies
from dicomnode.util.errors import WorkerLostError
from dicomnode.util.imports import import_shared_packages
from dicomnode.util.logs import describe_error
from retrieval.errors import ReportableError

logger = logging.getLogger(__name__)

JOB_HANDLERS: dict[JobKind, Callable[[JobContext, Job], JobCommit]] = {
    "annotation": annotation_job.run_annotation_job,
    "study": study_job.run_study_job,
    "link": report_jobs.run_link_job,
    "detection": detection_job.run_detection_job,
    "tracking": track_job.run_tracking_job,
    "aside": quarantine_job.run_quarantine_job,
    "discard": quarantine_job.run_discard_job,
}

MAX_ATTEMPTS = 3  # lost workers or system errors, before the job fails or the file is quarantined
_PAUSE_SECONDS = 2.0  # after a system error, such as a full disk or no free file descriptor
_CLOCK_CHECK_SECONDS = 0.5
NICENESS = 10  # so that queries and C-STORE go first
BULK_NICENESS = 19  # of detection and backfill, so that the jobs of a live mark go first
BULK_LOCK = "bulk"  # its holder, such as a cluster backfill, runs the jobs that are not urgent


class Pipeline:
    """Runs queued jobs for as long as its `with` block lasts."""

    def __init__(self, node: Node, listener: IndexingListener) -> None:
        self._node, self._store, self._listener = node, node.store, listener
        self.workers = RestoringWorkerPool(node.store, node.settings.index.workers, NICENESS)
        # Apart from `workers`, so that no mark waits for a detection to end.
        self.detection_workers = RestoringWorkerPool(
            node.store, node.settings.index.workers, BULK_NICENESS
        )
        self._stopping = threading.Event()
        self._claim_lock = threading.Lock()
        self._running_keys: set[str] = set()
        self._crash_files: dict[str, list[str]] = {}  # by job: what each lost worker was reading
        self._detected_descriptors: dict[str, StoredDescriptors] = {}
        self._main_thread = threading.Thread(target=self._run_main_thread, name="pipeline")
        self._startup_error: Exception | None = None
        self._threads: list[threading.Thread] = []
        self._next_clock_check = 0.0
        self._system_error_counts: Counter[str] = Counter()  # by job

    def __enter__(self) -> Self:
        import_shared_packages()
        self._main_thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        """Stop at once. Running jobs stay in the queue."""
        self._stopping.set()
        self._store.notify_waiters()
        self.workers.close()
        self.detection_workers.close()
        self._main_thread.join()

    def raise_startup_error(self) -> None:
        """Raise the error that kept the pipeline from starting, if there was one."""
        if self._startup_error:
            raise self._startup_error

    def describe_fault(self) -> str:
        """Return why jobs are not being run, or ""."""
        is_alive = all(thread.is_alive() for thread in (self._main_thread, *self._threads))
        return "" if is_alive else "an indexing thread has died"

    def _run_main_thread(self) -> None:
        if (lock := self._acquire_lock("pipeline")) is None:
            return
        with lock:
            try:
                self._prepare()
            except Exception as error:
                self._startup_error = error
                return
            settings = self._node.settings
            lanes = [False, True] if settings.detection.enabled else [False]
            loops = [partial(self._run_job_loop, lane) for lane in lanes * settings.index.workers]
            self._run_threads(loops, self._enqueue_outdated_studies)

    def _enqueue_outdated_studies(self) -> None:
        settings = self._node.settings.detection
        while not self._stopping.is_set():
            try:
                return upgrading.enqueue_outdated_studies(self._store, settings, self._stopping)
            except Exception as error:
                self._pause(error)
        return None

    def _acquire_lock(self, name: str) -> IO[bytes] | None:
        """Wait for a lock; None if the pipeline is stopped first."""
        while (lock := self._store.try_lock(name)) is None:
            if self._stopping.wait(0.2):
                break
        return lock

    def _run_threads(
        self, loops: Sequence[Callable[[], None]], meanwhile: Callable[[], None] = lambda: None
    ) -> None:
        threads = [threading.Thread(target=loop, name="job") for loop in loops]
        for thread in threads:
            thread.start()
        self._threads = threads
        meanwhile()
        for thread in threads:
            thread.join()

    def _prepare(self) -> None:
        while not self._stopping.is_set():
            try:
                methods = self._node.settings.index.methods
                reindexing.apply_method_settings(self._store, methods, self._node.adoption_count)
                vocabulary_path = self._node.settings.reports.vocabulary
                report_jobs.apply_vocabulary_setting(self._store, vocabulary_path)
                with self._store.write() as txn:
                    return job_queue.retry_failed_jobs(txn)
            except (OSError, lmdb.ReadersFullError) as error:
                self._pause(error)
        return None

    def _run_job_loop(self, is_for_detection: bool) -> None:
        while not self._stopping.is_set():
            try:
                self._run_next_job(is_for_detection)
            except Exception as error:  # the job stays queued, and the thread must survive
                self._pause(error)

    def _run_next_job(self, is_for_detection: bool) -> None:
        if job := self._wait_for_job(is_for_detection):
            try:
                self._run_job(job)
            finally:
                with self._claim_lock:
                    self._running_keys.remove(job.key)

    def _pause(self, error: Exception) -> None:
        if not self._stopping.is_set():
            logger.error("Indexing is paused for %g s: %s", _PAUSE_SECONDS, describe_error(error))
            self._stopping.wait(_PAUSE_SECONDS)

    def _wait_for_job(self, is_for_detection: bool) -> Job | None:
        claimed = None

        def claim() -> bool:
            nonlocal claimed
            if self._stopping.is_set():
                return True
            with self._claim_lock, self._store.read() as txn:
                find_job = (
                    self._find_next_detection_job if is_for_detection else self._find_next_job
                )
                if claimed := find_job(txn):
                    self._running_keys.add(claimed.key)
                    return True
                is_clock_set_back = self._has_clock_stepped_back(txn)
            if is_clock_set_back:
                with self._store.write() as txn:
                    job_queue.correct_clock_step(txn)
            return False

        self._store.wait_until(claim, float("inf"))
        return claimed

    def _has_clock_stepped_back(self, txn: Txn) -> bool:
        if time.monotonic() < self._next_clock_check:
            return False
        self._next_clock_check = time.monotonic() + _CLOCK_CHECK_SECONDS
        return bool(job_queue.find_postdated_jobs(txn))

    def _find_next_job(self, txn: Txn) -> Job | None:
        job = job_queue.find_next_job(txn, self._running_keys)
        return None if job and not job.urgent and self._store.is_locked(BULK_LOCK) else job

    def _find_next_detection_job(self, txn: Txn) -> Job | None:
        job = job_queue.find_next_detection_job(txn, self._running_keys)
        is_blocked = job and (job_queue.find_next_job(txn, ()) or self._store.is_locked(BULK_LOCK))
        return None if is_blocked else job

    def _run_job(self, job: Job) -> None:
        try:
            workers = self.detection_workers if job.kind == "detection" else self.workers
            context = JobContext(self._node, workers, self._listener, self._detected_descriptors)
            self._commit_job(job, JOB_HANDLERS[job.kind](context, job))
        except WorkerLostError as error:
            if not self._stopping.is_set():
                self._record_worker_loss(job, error)
        except (ReportableError, WorkerTaskError) as error:
            if not self._stopping.is_set():
                self._fail_job(job, str(error))
        except (OSError, lmdb.ReadersFullError) as error:
            self._system_error_counts[job.key] += 1
            if self._system_error_counts[job.key] < MAX_ATTEMPTS or self._stopping.is_set():
                raise
            self._fail_job(job, describe_error(error))  # so that it does not block the queue
        except Exception as error:
            self._fail_job(job, describe_error(error))

    def _commit_job(self, job: Job, commit: JobCommit, error_message: str = "") -> None:
        if job.kind == "study":  # a spooled image of the study makes this result outdated
            self._store.spool.try_commit()
        with self._store.write() as txn:
            if job_queue.finish_job(txn, job, error_message):
                set_diagnostics(txn, job.key, commit(txn))
                if job.kind == "study":
                    reindexing.mark_study_reindexed(self._store, txn, job.subject)
                if job.kind == "detection" or (job.kind == "study" and error_message):
                    enqueue_linking(txn, job.subject)  # mentions wait for either, whatever it finds
            if job.kind in ("study", "tracking"):  # another study's answer may await this prior
                for study in list_patient_studies(txn, job.subject):
                    tasks.wake_study_tasks(txn, study.uid)
            add_to_total(txn, "finished_jobs", 1)
        self._crash_files.pop(job.key, None)
        self._system_error_counts.pop(job.key, None)

    def _record_worker_loss(self, job: Job, error: WorkerLostError) -> None:
        logger.warning("On %s, %s; it is replaced", job.key, error)
        files = self._crash_files.setdefault(job.key, [])
        files.append(error.file)
        if files.count(error.file) < MAX_ATTEMPTS:
            return
        if not error.file:
            self._fail_job(job, f"{error} ({MAX_ATTEMPTS} attempts)")
            return
        message = f"reading it {error.reason} a worker {MAX_ATTEMPTS} times"
        with self._store.write() as txn:  # workers skip the file until its "decode" task is retried
            set_undecodable(txn, error.file, message)
            subject, study_uid = f"{error.file} {job.key}", job_queue.find_job_study(txn, job)
            task = tasks.schedule_task(txn, "decode", subject, study_uid=study_uid)
            tasks.record_task_failure(txn, task, message)
        del self._crash_files[job.key]

    def _fail_job(self, job: Job, error_message: str) -> None:
        logger.error("Could not process %s: %s", job.key, error_message)
        problem = Diagnostic(job.subject, f"could not be processed: {error_message}", problem=True)
        self._commit_job(job, lambda _: [problem], error_message)
