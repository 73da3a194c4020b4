"""Computes descriptors on a Dask cluster, whose workers run `describe_study` on copied files.

They share no disk with the node and write no index. While a `ClusterPipeline` runs it takes all
bulk jobs, and the node's own pipeline takes only urgent ones.
"""

import pickle
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from dicomnode.indexing.pipeline import BULK_LOCK, MAX_ATTEMPTS, NICENESS, Pipeline
from dicomnode.indexing.study_input import StudyInput
from dicomnode.indexing.worker_tasks import describe_study, detect_study
from dicomnode.jobs.worker_main import capture_outcome
from dicomnode.jobs.worker_pool import RestoringWorkerPool
from dicomnode.node import Node
from dicomnode.routing.triggers import TriggerListener
from dicomnode.settings.sections import is_loopback
from dicomnode.storage import job_queue
from dicomnode.storage.files import make_directory, write_durably
from dicomnode.storage.generations import GENERATIONS
from dicomnode.storage.job_queue import Job
from dicomnode.storage.search_indexes import MethodSpec, get_index_spaces
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Txn
from dicomnode.util.errors import PeerError, WorkerLostError
from dicomnode.util.logs import format_error_location, silence_libraries
from retrieval.detection import DETECTOR_VERSION
from retrieval.errors import InputError, ReportableError
from retrieval.paths import exists

MAX_CONCURRENT_STUDIES = 128
_MAX_CONCURRENT_UPLOADS = 2  # each holds a whole study in memory
_CONNECT_TIMEOUT_SECONDS = 10
_WORKERS_POLL_SECONDS, _RESULT_POLL_SECONDS = 1.0, 0.1
_HINT = "its scheduler and workers need the same release of dicomnode as the node"


@contextmanager
def connect_cluster(address: str, unencrypted: bool) -> Iterator[Any]:
    """Connect to a scheduler. Dask's own configuration names the TLS certificates."""
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError("--scheduler needs Dask: install dicomnode-retrieval[dask]") from error
    try:
        url = urlsplit(address if "://" in address else f"tcp://{address}")
        host, port = url.hostname, url.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise InputError(f"{address!r} is not a scheduler's address, such as tls://dask:8786")
    if url.scheme not in ("tls", "wss") and not is_loopback(host) and not unencrypted:
        raise InputError(
            f"patient data would travel to {host} unencrypted: give a tls:// address, "
            "or --unencrypted on a network that is safe for it"
        )
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, TypeError, ValueError, RuntimeError) as error:
        reason = str(error.__cause__ or error).splitlines()[0]
        raise PeerError(f"no Dask scheduler could be used at {address}: {reason}") from error
    with client:
        yield client


class ClusterWorkers(RestoringWorkerPool):
    """Describes studies on the cluster, and runs the small jobs in a local process."""

    def __init__(self, store: Store, client: Any, on_failure: Callable[[str], None]) -> None:
        super().__init__(store, 1, NICENESS)
        self._client, self._on_failure = client, on_failure
        self._uploads = threading.Semaphore(_MAX_CONCURRENT_UPLOADS)

    def call[**P, T](self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """A study that keeps killing workers is described here, to find the file at fault."""
        work: Any = args[0]
        is_costly = function is detect_study or (function is describe_study and work.needs_pixels)
        if is_costly and work.series and not work.reader.evicted:
            for _ in range(MAX_ATTEMPTS):
                if reply := self._try_on_cluster(function, work):
                    kind, value = reply
                    if kind == "raised":
                        raise value
                    result: T = value
                    return result
        return super().call(function, *args, **kwargs)

    def _try_on_cluster(
        self, function: Callable[..., object], work: StudyInput
    ) -> tuple[str, Any] | None:
        """Return None if the worker, and with it the study's files, was lost."""
        from distributed import KilledWorker

        try:
            self._wait_until(self._client.nthreads, _WORKERS_POLL_SECONDS)
            with self._uploads:
                [payload] = self._client.scatter([_serialize_work(work)], hash=False, direct=False)
            future = self._client.submit(_describe_on_worker, function, payload, pure=False)
            self._wait_until(future.done, _RESULT_POLL_SECONDS)
            reply: tuple[str, Any] = future.result()
        except Exception as error:
            if self._client.status != "running" or self._is_closed:
                self._on_failure("the Dask scheduler was lost; run this again to resume")
            elif isinstance(error, (KilledWorker, CancelledError, OSError)):
                return None
            else:
                is_safe = isinstance(error, ReportableError)
                cause = error if is_safe else format_error_location(error)
                self._on_failure(f"the Dask cluster cannot describe studies: {cause}; {_HINT}")
            raise WorkerLostError("was stopped", "") from error
        return reply

    def _wait_until(self, condition: Callable[[], object], poll_seconds: float) -> None:
        """Poll, because Ctrl-C cannot interrupt Dask's own wait from another thread."""
        while not condition():
            if self._is_closed or self._client.status != "running":
                raise CancelledError
            time.sleep(poll_seconds)


class ClusterPipeline(Pipeline):
    def __init__(self, node: Node, client: Any) -> None:
        super().__init__(node, TriggerListener(node.settings))
        self.workers = ClusterWorkers(node.store, client, self._stop_with_error)
        self.detection_workers = self.workers
        self.width = min(max(2 * sum(client.nthreads().values()), 16), MAX_CONCURRENT_STUDIES)

    def _stop_with_error(self, message: str) -> None:
        """The error is no PeerError, which a backfill would take for an outage of its PACS."""
        self._startup_error = self._startup_error or ReportableError(message)
        self._stopping.set()

    def _run_main_thread(self) -> None:
        if lock := self._acquire_lock(BULK_LOCK):
            with lock:
                self._run_threads(
                    [partial(self._run_job_loop, is_for_detection=False)] * self.width
                )

    def _find_next_job(self, txn: Txn) -> Job | None:
        if not GENERATIONS.has(txn, "current"):
            return None
        job = job_queue.find_next_job(txn, self._running_keys, urgencies=(False,))
        return job or job_queue.find_next_detection_job(txn, self._running_keys)


@dataclass(frozen=True)
class _Payload:
    work: StudyInput
    files: dict[str, bytes]
    models: dict[str, dict[str, bytes]]  # by directory name, which is a content hash
    versions: set[str]


def _list_versions(specs: Iterable[MethodSpec]) -> set[str]:
    """Return the versions that a worker must share with the node for descriptors to match."""
    index_names = {name for spec in specs for name in get_index_spaces(spec.load())}
    return {
        f"dicomnode {version('dicomnode-retrieval')}",
        f"detector {DETECTOR_VERSION}",
        *index_names,
    }


def _serialize_work(work: StudyInput) -> bytes:
    files = {}
    for name in work.reader.files.values():
        with suppress(FileNotFoundError):  # the worker reports the missing file
            files[name] = (work.reader.directory / name).read_bytes()
    directories = {spec.model_directory for spec in work.method_specs if spec.model_directory}
    models = {d.name: {path.name: path.read_bytes() for path in d.iterdir()} for d in directories}
    work = replace(work, reader=replace(work.reader, directory=Path()))
    return pickle.dumps(_Payload(work, files, models, _list_versions(work.method_specs)))


def _describe_on_worker(function: Callable[..., object], serialized: bytes) -> tuple[str, object]:
    """Return the study's outcome. Raises only if the worker itself is at fault."""
    from distributed import get_worker

    silence_libraries()
    payload: _Payload = pickle.loads(serialized)
    root = Path(get_worker().local_directory)  # Dask clears it, also after a kill
    for name, models in payload.models.items():
        make_directory(root / name)
        for file, content in models.items():
            if not exists(root / name / file):
                write_durably(root / name / file, content, root)
    specs = tuple(
        replace(spec, model_directory=spec.model_directory and root / spec.model_directory.name)
        for spec in payload.work.method_specs
    )
    if mismatches := sorted(_list_versions(specs) ^ payload.versions):
        raise InputError(f"its release is not the node's ({', '.join(mismatches)})")
    with tempfile.TemporaryDirectory(dir=root) as directory:
        for name, content in payload.files.items():
            Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
            Path(directory, name).write_bytes(content)
        reader = replace(payload.work.reader, directory=Path(directory))
        work = replace(payload.work, reader=reader, method_specs=specs)
        return capture_outcome(function, work)
