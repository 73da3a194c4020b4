"""The one scheduler: runs the tasks of the retry table when they are due, and periodic tasks.

Each lane has two threads, one for new tasks and one for its backlog. So no peer waits for another,
and neither a backlog nor tasks that hang delay new work.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, Protocol, Self

from dicomnode.storage import backlog, tasks
from dicomnode.storage.store import Store, is_served
from dicomnode.storage.tables import Txn
from dicomnode.storage.tasks import LANES, Task, TaskKind, TaskLane
from dicomnode.util.errors import PeerError, is_outage
from dicomnode.util.logs import describe_error

logger = logging.getLogger(__name__)

_MIN_INTERVAL_SECONDS = 0.02  # between checks for due tasks, however many commits there are
_IDLE_SECONDS = 0.5  # between checks for due tasks when nothing is committed
_ERROR_DELAY_SECONDS = 2.0  # after an error that could not be recorded
_PERIODIC_ERROR_DELAY_SECONDS = 10.0
_MAX_STALL_SECONDS = 15.0
_GRACE_SECONDS = 5.0  # at a stop; an interrupted task runs again at the next start


class HasStore(Protocol):
    """The node, which the scheduler passes to each handler."""

    store: Store


type TaskHandler[N = Any] = Callable[[N, Task], None]
"""Removes, postpones or reschedules its task in the transaction that stores the outcome. If it
raises, the scheduler records the failure."""


@dataclass(frozen=True)
class PeriodicTask:
    """Maintenance that needs no durable row, since every start schedules it again."""

    name: str
    run: Callable[[], float]  # returns the seconds until it is due again
    is_needed: Callable[[Txn], object] = lambda _: True


class Scheduler:
    """Runs for as long as its `with` block lasts. One process at a time runs each kind of task.

    A command's scheduler leaves all tasks to a serving node, since a command may be suspended.
    """

    def __init__[N: HasStore](
        self,
        node: N,
        handlers: Mapping[TaskKind, TaskHandler[N]],
        periodic_tasks: Sequence[PeriodicTask] = (),
        *,
        is_server: bool = False,
    ) -> None:
        self._handlers = {kind: partial(handler, node) for kind, handler in handlers.items()}
        self._store, self._periodic_tasks, self._is_server = node.store, periodic_tasks, is_server
        self._locks: dict[TaskKind, IO[bytes]] = {}
        self._running: dict[str, tuple[threading.Thread, str]] = {}  # with its task ID, by slot
        self._periodic_due: dict[str, float] = {}  # on the monotonic clock
        self._stopping = threading.Event()
        self._finished = threading.Event()  # a slot is free, so there is no need to wait for a poll
        self._dispatcher = threading.Thread(target=self._dispatch, name="scheduler")
        self._last_dispatch = time.monotonic()

    def __enter__(self) -> Self:
        self._dispatcher.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._dispatcher.join()

    def describe_fault(self) -> str:
        """Return why due tasks are not being started, or ""."""
        stalled_seconds = time.monotonic() - self._last_dispatch
        if self._dispatcher.is_alive() and stalled_seconds < _MAX_STALL_SECONDS:
            return ""
        return f"the scheduler has been unable to start tasks for {stalled_seconds:.0f} s"

    def _dispatch(self) -> None:
        try:
            while not self._stopping.is_set():
                self._run_guarded(self._dispatch_once)
            deadline = time.monotonic() + _GRACE_SECONDS
            for thread, _ in self._running.copy().values():
                thread.join(max(deadline - time.monotonic(), 0))
        finally:
            for lock in self._locks.values():
                lock.close()

    def _dispatch_once(self) -> None:
        self._finished.clear()
        self._update_locks()
        last_commit = self._get_last_commit()
        # Before the snapshot, which must show all that a finished task has written.
        running = {slot: task_id for slot, (_, task_id) in self._running.copy().items()}
        with self._store.read() as txn:
            lanes = [row for row in LANES.values(txn) if row.task_count and row.kind in self._locks]
            due = [entry for lane in lanes for entry in _select_tasks(txn, lane, running)]
            periodic = [task for task in self._periodic_tasks if self._is_due(txn, task, running)]
        for slot, task in due:
            self._start(slot, task.id, partial(self._run_task, task))
        for periodic_task in periodic:
            self._start(periodic_task.name, "", partial(self._run_periodic_task, periodic_task))
        for lane in lanes:
            if lane.updated > time.time():
                with self._store.write() as txn:
                    tasks.correct_clock_step(txn, lane)
        if self._locks.keys() == self._handlers.keys():  # else another process holds some back
            self._last_dispatch = time.monotonic()
        self._finished.wait(_MIN_INTERVAL_SECONDS)
        self._store.wait_until(
            lambda: self._finished.is_set() or self._get_last_commit() != last_commit, _IDLE_SECONDS
        )

    def _get_last_commit(self) -> int:
        return int(self._store.env.info()["last_txnid"])

    def _update_locks(self) -> None:
        if self._is_server or not is_served(self._store):
            for kind in self._handlers.keys() - self._locks.keys():
                if lock := self._store.try_lock(f"tasks-{kind}"):
                    self._locks[kind] = lock
        elif not self._running:
            while self._locks:
                self._locks.popitem()[1].close()

    def _is_due(self, txn: Txn, task: PeriodicTask, running: Mapping[str, str]) -> bool:
        is_due = self._periodic_due.get(task.name, 0) <= time.monotonic()
        return is_due and task.name not in running and bool(task.is_needed(txn))

    def _start(self, slot: str, task_id: str, run: Callable[[], None]) -> None:
        def run_in_slot() -> None:
            self._run_guarded(run)
            del self._running[slot]
            self._finished.set()
            self._store.notify_waiters()

        thread = threading.Thread(target=run_in_slot, name=slot, daemon=True)
        self._running[slot] = thread, task_id
        try:
            thread.start()
        except RuntimeError:  # the process is out of threads
            del self._running[slot]
            raise

    def _run_task(self, task: Task) -> None:
        if task.state == "expired":  # and nobody has retried it
            with self._store.write() as txn:
                if tasks.get_current_task(txn, task) == task:
                    backlog.dismiss_task(txn, task)
            self._store.audit.record("node", "dismiss", kind=task.kind, study=task.study_uid)
            return
        try:
            self._handlers[task.kind](task)
        except Exception as error:
            if not self._stopping.is_set():
                self._record_error(task, error)

    def _record_error(self, task: Task, error: Exception) -> None:
        message = describe_error(error)
        logger.warning("Task %s (%s) failed: %s", task.id, task.kind, message)
        with self._store.write() as txn:
            tasks.wake_study_tasks(txn, task.study_uid)  # which may be waiting for this one
            if is_outage(error):
                tasks.record_outage(txn, task, message)
                return
            # A requested retry is over even if it failed before the peer was called.
            lane = tasks.get_lane(txn, task.kind, task.peer)
            if isinstance(error, PeerError) or not backlog.is_backing_off(lane):
                tasks.clear_outage(txn, task)
            tasks.record_task_failure(txn, task, message)

    def _run_periodic_task(self, task: PeriodicTask) -> None:
        self._periodic_due[task.name] = time.monotonic() + _PERIODIC_ERROR_DELAY_SECONDS
        self._periodic_due[task.name] = task.run() + time.monotonic()

    def _run_guarded(self, run: Callable[[], None]) -> None:
        try:
            run()
        except Exception as error:
            if not self._stopping.is_set():
                name = threading.current_thread().name
                logger.error("%s failed: %s", name, describe_error(error))
                self._stopping.wait(_ERROR_DELAY_SECONDS)


def _select_tasks(
    txn: Txn, lane: TaskLane, running: Mapping[str, str]
) -> Iterator[tuple[str, Task]]:
    """Yield a due task for each free slot of a lane. During an outage, one attempt at a time."""
    finders = {
        f"{lane.kind} {lane.peer} (backlog)": tasks.find_backlog_task,
        f"{lane.kind} {lane.peer} (new)": tasks.find_new_task,
    }
    if lane.outage and (lane.outage.due > time.time() or not running.keys().isdisjoint(finders)):
        return
    running_ids = set(running.values())
    for slot, find_task in finders.items():
        if slot not in running and (task := find_task(txn, lane, running_ids)):
            running_ids.add(task.id)
            yield slot, task
            if lane.outage:
                return
