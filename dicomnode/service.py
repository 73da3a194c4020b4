"""The components that `dicomnode serve` starts in order and stops in reverse order."""

import logging
import resource
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from dicomnode.backfill import prefetch
from dicomnode.backfill.catch_up import run_catch_up
from dicomnode.backfill.priors import run_prior_request
from dicomnode.indexing.pipeline import Pipeline
from dicomnode.indexing.worker_tasks import warm_up_worker
from dicomnode.jobs.scheduler import Scheduler
from dicomnode.maintenance.eviction import restore_evicted_series
from dicomnode.maintenance.periodic import PeriodicMaintenance
from dicomnode.maintenance.retention import SeriesReleaser
from dicomnode.network.mllp import MllpServer
from dicomnode.network.server import DicomServer
from dicomnode.node import Node
from dicomnode.routing import peer_probing
from dicomnode.routing.handlers import SERVER_HANDLERS
from dicomnode.routing.triggers import create_pipeline
from dicomnode.settings import Settings
from dicomnode.storage import backlog
from dicomnode.storage.recovery_copy import try_save_recovery_copy
from dicomnode.storage.store import acquire_presence_lock
from dicomnode.web.server import WebServer
from retrieval.errors import InputError, ReportableError

logger = logging.getLogger(__name__)

_SUPERVISION_INTERVAL_SECONDS = 1.0
_DESCRIPTOR_LIMIT = 8192


@dataclass(frozen=True)
class Service:
    node: Node
    pipeline: Pipeline
    dicom: DicomServer
    web: WebServer
    hl7: MllpServer

    def run_until(self, stop: threading.Event) -> None:
        """Supervise the components until `stop` is set. Raises if one of them has failed."""
        while not stop.wait(_SUPERVISION_INTERVAL_SECONDS):
            self.pipeline.raise_startup_error()
            self.web.raise_if_failed()
            self.node.store.env.reader_check()  # frees the slots of readers that were killed


@contextmanager
def start_service(settings: Settings) -> Iterator[Service]:
    """Run a node within a `with` block. Raises InputError if its data directory is being served."""
    with ExitStack() as stack:
        node = stack.enter_context(Node(settings))
        lock = node.store.try_lock("serve")
        if lock is None:
            raise InputError(f"another node is already serving {settings.data}")
        stack.enter_context(lock)
        stack.enter_context(acquire_presence_lock(node.store))
        _raise_descriptor_limit()
        _resume_tasks(node)
        stack.callback(_save_recovery_copy, node)
        health = stack.enter_context(node.health)
        pipeline = stack.enter_context(create_pipeline(node))
        dicom = stack.enter_context(DicomServer(node))
        hl7 = stack.enter_context(MllpServer(node))
        scheduler = stack.enter_context(create_scheduler(node, pipeline))
        health.component_checks += [pipeline.describe_fault, scheduler.describe_fault]
        web = stack.enter_context(WebServer(node))
        threading.Thread(target=_warm_up, args=(node, pipeline), daemon=True).start()
        yield Service(node, pipeline, dicom, web, hl7)


def create_scheduler(node: Node, pipeline: Pipeline) -> Scheduler:
    """Return the scheduler of a serving node, which runs every kind of task."""
    handlers = SERVER_HANDLERS | prefetch.PREFETCH_HANDLERS
    handlers["restore"] = restore_evicted_series
    handlers["priors"] = run_prior_request
    handlers["catch-up"] = run_catch_up
    periodic_tasks = [
        *PeriodicMaintenance(node).list_periodic_tasks(),
        SeriesReleaser(node, pipeline.workers).create_periodic_task(),
        *peer_probing.create_probes(node),
    ]
    return Scheduler(node, handlers, periodic_tasks, is_server=True)


def _raise_descriptor_limit() -> None:
    """The limits on requests and associations add up to more than the usual soft limit."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft_limit < _DESCRIPTOR_LIMIT:
        limit = _DESCRIPTOR_LIMIT if hard_limit < 0 else min(_DESCRIPTOR_LIMIT, hard_limit)
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard_limit))


def _resume_tasks(node: Node) -> None:
    with suppress(OSError):  # a full disk must not keep the node from starting
        prefetch.schedule_polls(node)
        peer_probing.remove_unlisted_peers(node)
        with node.store.write() as txn:  # the settings may have been corrected
            backlog.retry_failed_tasks(txn, on_start=True)


def _save_recovery_copy(node: Node) -> None:
    with suppress(OSError):
        try_save_recovery_copy(node.store)


def _warm_up(node: Node, pipeline: Pipeline) -> None:
    """Load and compile ahead of time what the first query and the first job would wait for."""
    from dicomnode.search.text_matching import compile_matching
    from retrieval.index import warm_up

    warm_up()
    compile_matching()
    with suppress(ReportableError):  # stopped meanwhile
        node.foreground_workers.call(warm_up_worker, node.settings.index.methods)
        pipeline.workers.call(warm_up_worker, node.settings.index.methods, renders_answers=False)
