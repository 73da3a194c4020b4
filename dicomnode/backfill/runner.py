"""Runs a backfill, from listing to answers. Each step is committed, so a kill costs one series."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from copy import replace
from dataclasses import dataclass

from dicomnode.backfill.archives import DirectoryArchive, PacsArchive, StoredDirectoryIndex
from dicomnode.backfill.case_fetcher import CaseFetcher
from dicomnode.backfill.cluster import ClusterPipeline, connect_cluster
from dicomnode.backfill.listing import list_directory_studies, list_pacs_studies
from dicomnode.backfill.throttle import Throttle
from dicomnode.imaging.model import Diagnostic
from dicomnode.indexing.pipeline import NICENESS
from dicomnode.jobs.scheduler import Scheduler
from dicomnode.jobs.worker_pool import WorkerPool
from dicomnode.maintenance.retention import SeriesReleaser
from dicomnode.network.client import ConnectionLostError, RequestRefusedError
from dicomnode.network.negotiation import STUDY_MOVE
from dicomnode.network.series_fetch import detect_retrieve_model
from dicomnode.network.server import DicomServer
from dicomnode.node import Node
from dicomnode.routing.handlers import COMMAND_HANDLERS
from dicomnode.routing.state_machine import request_answers
from dicomnode.routing.triggers import create_pipeline
from dicomnode.settings import Settings
from dicomnode.storage import backlog, job_queue
from dicomnode.storage.backfills import (
    BackfillProgress,
    BackfillRequest,
    BackfillState,
    PendingStudy,
)
from dicomnode.storage.diagnostics import set_diagnostics
from dicomnode.storage.disk_usage import record_usage_sample
from dicomnode.storage.files import RESERVE_BYTES
from dicomnode.storage.store import Store, is_served
from dicomnode.storage.tasks import OUTAGE_POLICY
from dicomnode.util.errors import PeerError
from retrieval.errors import InputError
from retrieval.progress import ProgressCallback, ignore_progress

_MAX_ATTEMPTS = 3  # of one step, while the PACS is reachable but aborts
_MAX_CONCURRENT_ANSWERS = 4  # so that answers to live arrivals are not delayed


@dataclass
class _BackfillRunner:
    store: Store
    state: BackfillState
    archive: PacsArchive | DirectoryArchive
    throttle: Throttle
    report_progress: ProgressCallback
    outage_timeout_seconds: float
    takes_chest_cts: bool

    def list_studies(self) -> None:
        """Record the studies that may contain cases, unless an earlier run has done so."""
        with self.store.write() as txn:
            self.state.set_progress(txn)
            is_listed = self.state.get_progress(txn).is_listed
        if not is_listed:
            self._run_with_retries(self._list_archive)

    def fetch_studies(self, annotation_workers: WorkerPool, should_answer: bool) -> None:
        """A study that cannot be fetched is recorded as a problem, and does not stop the others."""
        hooks = self.throttle.wait, self.throttle.record_work
        while study := self._get_next_study():
            fetcher = CaseFetcher(
                self.store,
                self.archive,
                annotation_workers,
                *hooks,
                takes_chest_cts=self.takes_chest_cts,
            )
            problems = self._fetch_study(fetcher, study)
            with self.store.write() as txn:
                set_diagnostics(txn, f"backfill {study.study_uid}", problems)
                self.state.complete_study(txn, study, fetcher.study_uids if should_answer else ())
                is_taken = not (problems or fetcher.excluded_study_uids)
                skipped = {str(fetcher.skip_cause): 1} if fetcher.skip_cause and is_taken else {}
                self.state.count_studies(txn, fetcher.kinds if is_taken else (), skipped)
                self.state.add_to_counts(
                    txn,
                    instance_count=fetcher.instance_count,
                    failure_count=len(problems),
                    excluded_count=bool(fetcher.excluded_study_uids),
                )

    def wait_for_indexing(self) -> None:
        def count_remaining() -> int:
            with self.store.read() as txn:
                return job_queue.JOBS.count(txn) if job_queue.has_bulk_jobs(txn) else 0

        self._wait_for_stage("Indexing", count_remaining)

    def send_answers(self) -> None:
        """Evaluate the rules for each study, now that all the others are indexed."""
        table = self.state.studies_to_answer

        def count_remaining() -> int:
            with self.store.read() as txn:
                in_progress_count, pending_count = backlog.count_in_progress(txn), table.count(txn)
                uid = next(table.values(txn), None)
            if uid and in_progress_count < _MAX_CONCURRENT_ANSWERS:
                self.throttle.wait()
                with self.store.write() as txn:
                    request_answers(txn, uid)
                    self.state.complete_answer(txn, uid)
            return pending_count + in_progress_count

        self._wait_for_stage("Answering", count_remaining)

    def _list_archive(self) -> None:
        store, state = self.store, self.state
        if isinstance(self.archive, DirectoryArchive):
            self.report_progress("Reading headers", 0, None)
            for count in list_directory_studies(store, state, self.throttle):
                self.report_progress("Reading headers", count, None)
        else:
            self.report_progress("Listing days", 0, None)
            for done, total in list_pacs_studies(store, state, self.archive, self.throttle):
                self.report_progress("Listing days", done, total)
        with store.write() as txn:
            state.set_progress(txn, is_listed=True, study_count=state.pending_studies.count(txn))

    def _get_next_study(self) -> PendingStudy | None:
        table = self.state.pending_studies
        with self.store.read() as txn:
            total, remaining = self.state.get_progress(txn).study_count, table.count(txn)
            study = next(table.values(txn), None)
        self.report_progress("Fetching studies", total - remaining, total)
        return study

    def _fetch_study(self, fetcher: CaseFetcher, study: PendingStudy) -> list[Diagnostic]:
        """Return the problem, if any. Raises if the disk is full, as every study would fail."""
        self.throttle.wait()
        try:
            self._run_with_retries(lambda: fetcher.fetch_study(study))
        except RequestRefusedError as refusal:
            disk_guard = self.store.disk_guard
            if disk_guard.has_write_failed and not disk_guard.has_space_for(RESERVE_BYTES):
                raise InputError("the disk is full: make room, and run this again") from refusal
            message = f"the backfill did not get all of it: {refusal}"
            return [Diagnostic(study.study_uid, message, problem=True)]
        return []

    def _run_with_retries[T](self, step: Callable[[], T]) -> T:
        """Run `step`, waiting for the end of any outage. Repeated aborts count as a refusal."""
        abort_count = 0
        while True:
            try:
                return step()
            except RequestRefusedError:
                raise
            except PeerError as error:
                abort_count += not self._wait_for_pacs()
                if abort_count == _MAX_ATTEMPTS:
                    raise RequestRefusedError(str(error)) from error

    def _wait_for_pacs(self) -> bool:
        """Wait until the PACS is reachable, and return whether it was down."""
        clock, failure_count = self.throttle.clock, 0
        deadline = clock.monotonic() + self.outage_timeout_seconds
        while isinstance(self.archive, PacsArchive):
            try:
                self.archive.check_connection()
                break
            except PeerError as error:
                if clock.monotonic() >= deadline:
                    raise PeerError(f"{error}; run this again to resume") from error
                self.throttle.report_wait(f"waits: {error}")
            failure_count += 1
            clock.sleep(OUTAGE_POLICY.compute_delay_seconds(failure_count))
        return failure_count > 0

    def _wait_for_stage(self, stage: str, count_remaining: Callable[[], int]) -> None:
        total = 0

        def is_done() -> bool:
            nonlocal total
            count = count_remaining()
            total = max(total, count)
            self.report_progress(stage, total - count, total)
            return not count

        self.store.wait_until(is_done, float("inf"))


def run_backfill(
    node: Node,
    request: BackfillRequest,
    throttle: Throttle,
    report_progress: ProgressCallback = ignore_progress,
    *,
    answer: bool = False,
    scheduler: str | None = None,
    unencrypted: bool = False,
) -> BackfillProgress:
    """Run or resume `request`, and return once its studies are indexed.

    It starts the components that `serve` is not running. `scheduler` is the address of a Dask
    cluster. Raises InputError if another backfill is running.
    """
    if answer and not node.settings.rules:
        raise InputError("--answer needs [[rules]] in the settings, to say where answers go")
    with ExitStack() as stack:
        if (lock := node.store.try_lock("backfill")) is None:
            raise InputError(f"another backfill is running on {node.settings.data}")
        stack.enter_context(lock)
        pipelines, max_backlog = [create_pipeline(node)], node.settings.backfill.backlog
        if scheduler is not None:
            client = stack.enter_context(connect_cluster(scheduler, unencrypted))
            cluster = ClusterPipeline(node, client)
            pipelines, max_backlog = [cluster, *pipelines], max_backlog + cluster.width
        for pipeline in pipelines:
            stack.enter_context(pipeline)

        def check_pipelines() -> None:
            for pipeline in pipelines:
                pipeline.raise_startup_error()

        def has_queue_capacity() -> bool:
            check_pipelines()
            with node.store.read() as txn:
                return job_queue.JOBS.count(txn) < max_backlog

        def check_and_report(stage: str, done: int, total: int | None) -> None:
            check_pipelines()
            report_progress(stage, done, total)

        throttle = replace(throttle, has_queue_capacity=has_queue_capacity)
        state, is_pacs = BackfillState(request), request.source in node.settings.peers
        archive: PacsArchive | DirectoryArchive = DirectoryArchive(
            node, StoredDirectoryIndex(node.store, state)
        )
        if is_pacs:
            archive = PacsArchive(node, request.source, throttle.record_work)
        timeout_seconds = 60 * node.settings.backfill.outage_minutes
        runner = _BackfillRunner(
            node.store,
            state,
            archive,
            throttle,
            check_and_report,
            timeout_seconds,
            node.settings.detection.enabled,
        )
        record_usage_sample(node.store)
        releaser = SeriesReleaser(node, pipelines[-1].workers)
        release_task = releaser.create_periodic_task()
        unless_served = replace(
            release_task,
            is_needed=lambda txn: release_task.is_needed(txn) and not is_served(node.store),
        )
        with Scheduler(node, {}, [unless_served]):
            with listen_if_required(node, request.source):
                runner.list_studies()
                runner.fetch_studies(stack.enter_context(closing(WorkerPool(1, NICENESS))), answer)
            runner.wait_for_indexing()
        if answer:
            with Scheduler(node, COMMAND_HANDLERS):
                runner.send_answers()
        SeriesReleaser(node, releaser.workers).release_due_series()
        with node.store.write() as txn:
            return state.finish(txn)


def listen_if_required(node: Node, source: str) -> AbstractContextManager[object]:
    """Return a DICOM server if `source` sends only by C-MOVE, and `serve` is not running."""
    needs_scp = source in node.settings.peers and _requires_c_move(node.settings, source)
    return DicomServer(node) if needs_scp and not is_served(node.store) else nullcontext()


def _requires_c_move(settings: Settings, ae_title: str) -> bool:
    """This first association also fails early if the PACS is down or misconfigured."""
    try:
        return detect_retrieve_model(settings, ae_title) == STUDY_MOVE
    except ConnectionLostError:  # some archives abort the probe for an unknown series
        return settings.peers[ae_title].fetch_by == "move"
