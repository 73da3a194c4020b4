"""The retry table: one row per deferred task, indexed by due time, and the retry policies.

A task contains only its schedule. Its payload is in the table of its kind, under `Task.subject`,
and both are written in one transaction. The tasks of one kind and peer form a lane, whose row
counts them, so nothing here scans tasks that are not due.
"""

import hashlib
import time
from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from dicomnode.storage.peer_states import record_peer_response
from dicomnode.storage.tables import SecondaryIndex, Table, Txn

type TaskKind = Literal[
    "evaluate",
    "fetch",
    "deliver",
    "commit",
    "poll",
    "prefetch",
    "priors",
    "catch-up",
    "restore",
    "job",
    "decode",
]

_MINUTE, _DAY = 60.0, 86_400.0


@dataclass(frozen=True)
class RetryPolicy:
    """Exponential backoff, in seconds. A task that fails after `lifetime_seconds` expires."""

    initial_delay_seconds: float
    max_delay_seconds: float
    lifetime_seconds: float = float("inf")

    def compute_delay_seconds(self, failure_count: int) -> float:
        """Return the delay after the `failure_count`-th consecutive failure, counted from 1."""
        factor = 2.0 ** min(failure_count - 1, 32)
        return min(self.initial_delay_seconds * factor, self.max_delay_seconds)


OUTAGE_POLICY = RetryPolicy(1, 30)
"""For a peer that is unreachable. The short maximum lets the node see its return soon."""

RETRY_POLICIES: dict[TaskKind, RetryPolicy] = {
    "evaluate": RetryPolicy(1, 10 * _MINUTE, 7 * _DAY),
    "fetch": RetryPolicy(1, _DAY, 7 * _DAY),  # each attempt may transfer a whole series
    "deliver": RetryPolicy(1, 10 * _MINUTE, 30 * _DAY),
    "commit": RetryPolicy(1, 10 * _MINUTE, 7 * _DAY),  # a sender with no report keeps its copy
    "poll": OUTAGE_POLICY,
    "prefetch": RetryPolicy(1, 10 * _MINUTE),  # ends when its day leaves the worklist
    "priors": RetryPolicy(1, 10 * _MINUTE, _DAY),
    "catch-up": RetryPolicy(1, 60 * _MINUTE, 7 * _DAY),
    "restore": RetryPolicy(1, 10 * _MINUTE, _DAY),
    "job": RetryPolicy(30, 360 * _MINUTE, 7 * _DAY),  # each attempt may occupy a worker for long
    "decode": RetryPolicy(0, 0, 0),  # a file that crashes the decoder is retried on request only
}

EXPIRED_RETENTION_SECONDS = 30 * _DAY
"""How long an expired task stays listed, and can be retried, before it is dismissed."""


type TaskState = Literal["pending", "waiting", "failed", "expired"]
"""pending: to be attempted. waiting: for other work, or for its next period. failed: backing off.
expired: attempted again only on request."""

NEW_TASK_SECONDS = 60.0
"""A task is new until it has failed, or has been due for this long. The rest is backlog."""

_RECHECK_SECONDS = 600.0  # for a postponed task that nothing wakes
_MIN_POLL_SECONDS = 0.5
_MAX_DUE_TIME = 9_999_999_999.0


class Task(Struct, frozen=True, array_like=True):
    """Times are seconds since 1970."""

    kind: TaskKind
    subject: str
    peer: str
    study_uid: str  # "" if it concerns no single study
    created: float
    due: float
    updated: float
    state: TaskState = "pending"
    failure_count: int = 0
    error_message: str = ""  # of the last failure
    is_postponed: bool = False  # until `wake_study_tasks`

    @property
    def id(self) -> str:
        return compute_task_id(self.kind, self.subject)


class Outage(Struct, frozen=True, array_like=True):
    """Consecutive failures to reach the peer of a lane."""

    failure_count: int
    error_message: str
    updated: float
    is_retry_requested: bool = False

    @property
    def due(self) -> float:
        if self.is_retry_requested or self.updated > time.time():  # or the clock was set back
            return 0
        return self.updated + OUTAGE_POLICY.compute_delay_seconds(self.failure_count)


class TaskLane(Struct, frozen=True, array_like=True):
    """The counters of the tasks of one kind and peer, and that peer's outage."""

    kind: TaskKind
    peer: str
    task_count: int = 0
    pending_count: int = 0
    failing_count: int = 0  # tasks whose last attempt failed, in any state
    updated: float = 0.0  # the latest `Task.updated`
    outage: Outage | None = None

    @property
    def key(self) -> str:
        return f"{self.kind}\t{self.peer}"


TASKS = Table("tasks", Task, rebuild="recover", erase="custom")  # by `Task.id`
LANES = Table("task-lanes", TaskLane, rebuild="clear", erase="custom")  # by `TaskLane.key`
_TASKS_BY_DUE_TIME = SecondaryIndex("due-tasks", rebuild="clear", erase="custom")
_TASKS_BY_STUDY = SecondaryIndex("study-tasks", rebuild="clear", erase="custom")


def compute_task_id(kind: TaskKind, subject: str) -> str:
    return hashlib.sha256(f"{kind} {subject}".encode()).hexdigest()[:16]


def get_task(txn: Txn, kind: TaskKind, subject: str) -> Task | None:
    return TASKS.get(txn, compute_task_id(kind, subject))


def get_lane(txn: Txn, kind: TaskKind, peer: str) -> TaskLane:
    """Return a lane. The outage of an empty lane lapses, since no attempt would end it."""
    empty = TaskLane(kind, peer)
    lane = LANES.get(txn, empty.key) or empty
    max_age_seconds = 2 * OUTAGE_POLICY.max_delay_seconds
    is_recent = lane.outage and 0 <= time.time() - lane.outage.updated < max_age_seconds
    return lane if lane.task_count or is_recent else empty


def list_study_tasks(txn: Txn, study_uid: str) -> list[Task]:
    return [TASKS.require(txn, task_id) for task_id in _TASKS_BY_STUDY.list_members(txn, study_uid)]


def schedule_task(
    txn: Txn,
    kind: TaskKind,
    subject: str,
    *,
    peer: str = "",
    study_uid: str = "",
    delay_seconds: float = 0,
    state: TaskState = "pending",
) -> Task:
    """Add a task with no failures. It supersedes any task of that kind and subject."""
    now = time.time()
    return put_task(txn, Task(kind, subject, peer, study_uid, now, now + delay_seconds, now, state))


def ensure_task(
    txn: Txn, kind: TaskKind, subject: str, peer: str = "", study_uid: str = ""
) -> Task:
    """Return the task of `kind` and `subject`, scheduling it if there is none."""
    task = get_task(txn, kind, subject)
    return task or schedule_task(txn, kind, subject, peer=peer, study_uid=study_uid)


def put_task(txn: Txn, task: Task) -> Task:
    """Store a task and maintain the indexes. Returns it as stored."""
    remove_task(txn, task.kind, task.subject)
    task = replace(task, updated=time.time())
    TASKS.put(txn, task.id, task)
    _update_indexes(txn, task, +1)
    return task


def remove_task(txn: Txn, kind: TaskKind, subject: str) -> None:
    if task := get_task(txn, kind, subject):
        TASKS.delete(txn, task.id)
        _update_indexes(txn, task, -1)


def get_current_task(txn: Txn, task: Task) -> Task | None:
    """Return a running task as it is stored now; None if it was removed or superseded."""
    stored = TASKS.get(txn, task.id)
    return stored if stored and stored.created == task.created else None


def move_task(txn: Txn, task: Task, peer: str) -> None:
    """Move a task to the lane of another peer."""
    if stored := get_current_task(txn, task):
        put_task(txn, replace(stored, peer=peer))


def postpone_task(txn: Txn, task: Task, state: TaskState) -> None:
    """Defer a task that depends on other work of its study, until `wake_study_tasks`."""
    if stored := get_current_task(txn, task):
        due = time.time() + _RECHECK_SECONDS
        put_task(txn, replace(stored, state=state, due=due, is_postponed=True))


def poll_task(txn: Txn, task: Task) -> None:
    """Defer a task until `wake_study_tasks`, or for a tenth of its age, to check its deadlines."""
    if stored := get_current_task(txn, task):
        delay_seconds = min(max((time.time() - stored.created) / 10, _MIN_POLL_SECONDS), _MINUTE)
        due = time.time() + delay_seconds
        put_task(txn, replace(stored, state="pending", due=due, is_postponed=True))


def wake_study_tasks(txn: Txn, study_uid: str) -> None:
    """Make the postponed tasks of a study due, so that they test their preconditions again."""
    for task in list_study_tasks(txn, study_uid):
        if task.is_postponed:
            put_task(txn, replace(task, state="pending", due=time.time(), is_postponed=False))


def record_task_failure(txn: Txn, task: Task, error_message: str) -> None:
    """Back `task` off by the retry policy of its kind, or let it expire."""
    if (stored := get_current_task(txn, task)) is None:
        return
    failure_count, now = stored.failure_count + 1, time.time()
    stored = replace(
        stored, failure_count=failure_count, error_message=error_message, is_postponed=False
    )
    if _is_past_lifetime(stored):
        put_task(txn, replace(stored, state="expired", due=now + EXPIRED_RETENTION_SECONDS))
    else:
        delay_seconds = RETRY_POLICIES[task.kind].compute_delay_seconds(failure_count)
        put_task(txn, replace(stored, state="failed", due=now + delay_seconds))


def record_outage(txn: Txn, task: Task, error_message: str) -> None:
    """Back off the whole lane. The failure counts against a task only to let it expire."""
    lane = get_lane(txn, task.kind, task.peer)
    failure_count = lane.outage.failure_count + 1 if lane.outage else 1
    outage = Outage(failure_count, error_message, time.time())
    LANES.put(txn, lane.key, replace(lane, outage=outage))
    if _is_past_lifetime(task):
        record_task_failure(txn, task, error_message)
    elif stored := get_current_task(txn, task):  # the next attempt goes to another task
        put_task(txn, replace(stored, due=time.time()))


def record_response(txn: Txn, task: Task) -> None:
    """Record that the task's peer has responded."""
    record_peer_response(txn, task.peer)
    clear_outage(txn, task)


def clear_outage(txn: Txn, task: Task) -> None:
    if (lane := get_lane(txn, task.kind, task.peer)).outage:
        LANES.put(txn, lane.key, replace(lane, outage=None))


def request_retry(txn: Txn, task: Task) -> None:
    """Make a task due. It stays listed with its last error until an attempt succeeds."""
    now = time.time()
    created = now if task.state == "expired" else task.created
    put_task(txn, replace(task, state="pending", due=now, created=created, is_postponed=False))
    request_lane_retry(txn, get_lane(txn, task.kind, task.peer))


def request_lane_retry(txn: Txn, lane: TaskLane) -> None:
    """End the backoff of an outage. The outage itself ends only when the peer responds."""
    if lane.outage:
        outage = replace(lane.outage, is_retry_requested=True)
        LANES.put(txn, lane.key, replace(lane, outage=outage))


def find_new_task(txn: Txn, lane: TaskLane, running_ids: Container[str]) -> Task | None:
    """Return the new task that has been due longest."""
    now = time.time()
    return next(_scan(txn, lane, False, now - NEW_TASK_SECONDS, now, running_ids), None)


def find_backlog_task(txn: Txn, lane: TaskLane, running_ids: Container[str]) -> Task | None:
    """Return the backlog task that has been due longest."""
    now = time.time()
    overdue = _scan(txn, lane, False, 0, now - NEW_TASK_SECONDS, running_ids)
    failing = _scan(txn, lane, True, 0, now, running_ids)
    return min([*islice(overdue, 1), *islice(failing, 1)], key=lambda task: task.due, default=None)


def iterate_lane(txn: Txn, lane: TaskLane, *, failing_only: bool = False) -> Iterator[Task]:
    """Yield the failing tasks of a lane by due time, and then the others."""
    for is_failing in (True,) if failing_only else (True, False):
        yield from _scan(txn, lane, is_failing, 0, _MAX_DUE_TIME)


def iterate_due_tasks(txn: Txn, lane: TaskLane) -> Iterator[Task]:
    for is_failing in (False, True):
        yield from _scan(txn, lane, is_failing, 0, time.time())


def correct_clock_step(txn: Txn, lane: TaskLane) -> None:
    """Shift the tasks that were scheduled before the clock was set back."""
    now = time.time()
    for task in [task for task in iterate_lane(txn, lane) if task.updated > now]:
        due = task.due - task.updated + now
        put_task(txn, replace(task, due=due, created=min(task.created, now)))
    LANES.put(txn, lane.key, replace(get_lane(txn, lane.kind, lane.peer), updated=time.time()))


def rebuild_task_indexes(txn: Txn) -> None:
    for index in (LANES, _TASKS_BY_DUE_TIME, _TASKS_BY_STUDY):
        index.clear(txn)
    for task in list(TASKS.values(txn)):
        _update_indexes(txn, task, +1)


def count_failing_tasks(txn: Txn) -> Counter[TaskKind]:
    """Count the tasks whose last attempt failed, or whose peer is unreachable."""
    counts: Counter[TaskKind] = Counter()
    for lane in LANES.values(txn):
        counts[lane.kind] += lane.task_count if lane.outage else lane.failing_count
    return counts


def _is_past_lifetime(task: Task) -> bool:
    return time.time() - task.created >= RETRY_POLICIES[task.kind].lifetime_seconds


def _update_indexes(txn: Txn, task: Task, change: Literal[1, -1]) -> None:
    lane = get_lane(txn, task.kind, task.peer)
    update = SecondaryIndex.add if change > 0 else SecondaryIndex.remove
    is_failing = bool(task.failure_count)
    update(_TASKS_BY_DUE_TIME, txn, _make_due_key(lane, is_failing, task.due), task.id)
    if task.study_uid:
        update(_TASKS_BY_STUDY, txn, task.study_uid, task.id)
    lane = replace(
        lane,
        task_count=lane.task_count + change,
        pending_count=lane.pending_count + change * (task.state == "pending"),
        failing_count=lane.failing_count + change * is_failing,
        updated=max(lane.updated, task.updated),
    )
    LANES.put(txn, lane.key, lane)


def _make_due_key(lane: TaskLane, is_failing: bool, due: float) -> str:
    return f"{lane.key}\t{is_failing:d}\t{max(due, 0):017.6f}"


def _scan(
    txn: Txn, lane: TaskLane, is_failing: bool, first: float, last: float, skip: Container[str] = ()
) -> Iterator[Task]:
    """Yield the tasks that are due from time `first` to `last`, but for the IDs in `skip`."""
    start, stop = (_make_due_key(lane, is_failing, due) for due in (first, last))
    task_ids = _TASKS_BY_DUE_TIME.iterate_range(txn, start, stop)
    return (TASKS.require(txn, task_id) for task_id in task_ids if task_id not in skip)
