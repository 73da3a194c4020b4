"""The worker process pool. Pixels are decoded in workers, so a decoder crash affects one task."""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from dicomnode.dicom.decoding_threads import (
    DEFAULT_THREAD_COUNT,
    SEVERAL_FILES,
    run_with_decoding_threads,
)
from dicomnode.jobs.instance_reader import InstanceEvictedError
from dicomnode.storage.catalogue import find_instance
from dicomnode.storage.eviction import restore_evicted_instances
from dicomnode.storage.store import Store
from dicomnode.util.errors import NotReadyError, WorkerLostError

STALL_SECONDS = 300  # without a message; well above the first run's JIT compilation
_EXIT_SECONDS = 5  # from a closed connection to the exit status
_THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")


class WorkerTaskError(Exception):
    """An unexpected exception in a worker. The message contains no patient data."""


class _Worker:
    def __init__(self, niceness: int) -> None:
        parent_socket, child_socket = socket.socketpair()
        command = [sys.executable, "-P", "-m", "dicomnode.jobs.worker_main"]
        with child_socket:
            self.process = subprocess.Popen(
                [*command, str(child_socket.fileno()), str(niceness)],
                pass_fds=[child_socket.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=os.environ | dict.fromkeys(_THREAD_COUNT_VARIABLES, "1"),
            )
        self.connection = Connection(parent_socket.detach())

    def call(self, task: object, stall_seconds: float) -> tuple[str, Any]:
        current_file = ""
        try:
            self.connection.send(task)
            while self.connection.poll(stall_seconds):
                kind, value = self.connection.recv()
                if kind != "reading":
                    return kind, value
                current_file = value
        except EOFError, OSError:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(_EXIT_SECONDS)
            if self.process.returncode == -signal.SIGKILL:  # no file can make a decoder do that
                raise WorkerLostError("was killed, probably for lack of memory", "") from None
            raise WorkerLostError("crashed", current_file) from None
        raise WorkerLostError("hung", current_file)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()


class WorkerPool:
    """Up to `size` processes, started when first needed and replaced when lost."""

    def __init__(self, size: int, niceness: int = 0, stall_seconds: float = STALL_SECONDS) -> None:
        self._niceness = niceness
        self._stall_seconds = stall_seconds
        self._slots = threading.Semaphore(size)
        self._lock = threading.Lock()
        self._idle_workers: list[_Worker] = []
        self._all_workers: set[_Worker] = set()
        self._is_closed = False

    def call[**P, T](self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a module-level function in a worker. Its reportable or OS error is raised here."""
        try:
            return self._run_task(DEFAULT_THREAD_COUNT, function, *args, **kwargs)
        except WorkerLostError as error:
            if error.file != SEVERAL_FILES:
                raise
        return self._run_task(1, function, *args, **kwargs)  # so that a crash names its file

    def _run_task[**P, T](
        self, thread_count: int, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        task = run_with_decoding_threads, (thread_count, function, *args), kwargs
        with self._slots:
            worker = self._acquire_worker()
            try:
                kind, value = worker.call(task, self._stall_seconds)
            except BaseException:
                self._discard_worker(worker)
                raise
            with self._lock:
                self._idle_workers.append(worker)
        if kind == "raised":
            raise value
        result: T = value
        return result

    def close(self) -> None:
        """Kill the workers. They write nothing, so nothing is left half done."""
        with self._lock:
            self._is_closed = True
            idle, self._idle_workers = self._idle_workers, []
            for worker in self._all_workers:
                worker.process.kill()
        for worker in idle:
            self._discard_worker(worker)

    def _acquire_worker(self) -> _Worker:
        with self._lock:
            if self._is_closed:
                raise WorkerLostError("was stopped", "")
            while self._idle_workers:
                worker = self._idle_workers.pop()
                if worker.process.poll() is None:
                    return worker
                self._all_workers.discard(worker)
                worker.stop()
            worker = _Worker(self._niceness)
            self._all_workers.add(worker)
            return worker

    def _discard_worker(self, worker: _Worker) -> None:
        with self._lock:
            self._all_workers.discard(worker)
        with suppress(OSError):
            worker.stop()


class RestoringWorkerPool(WorkerPool):
    """Restores an evicted series when a task needs it, and then runs the task again."""

    def __init__(
        self, store: Store, size: int, niceness: int = 0, stall_seconds: float = STALL_SECONDS
    ) -> None:
        super().__init__(size, niceness, stall_seconds)
        self._store = store

    def call[**P, T](self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        restored_uids = set()
        while True:
            try:
                return super().call(function, *args, **kwargs)
            except InstanceEvictedError as error:
                uid, series_uid = error.uid, error.series_uid
            if uid in restored_uids:  # restored in another encoding, and so under another file name
                raise NotReadyError("the images have just been fetched again; ask once more")
            restored_uids.add(uid)
            with self._store.read() as txn:
                instance = find_instance(txn, uid, series_uid)
            if instance:
                restore_evicted_instances(self._store, [instance], lambda: self._is_closed)
