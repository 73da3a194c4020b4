"""The durable job queue.

A job is enqueued in the transaction that makes it necessary, and removed in the one that stores
its result, so a crash at any moment only makes it run again.
"""

import time
from collections.abc import Callable, Container, Iterable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from dicomnode.imaging.model import Diagnostic
from dicomnode.storage import tasks
from dicomnode.storage.catalogue import resolve_study_uid
from dicomnode.storage.tables import Table, Txn

type JobKind = Literal["annotation", "study", "detection", "tracking", "link", "aside", "discard"]
"""aside: resolves a quarantined instance. discard: deletes a superseded file.
tracking: looks in a study for the lesions of its patient's other studies.
link: rebuilds the tracks, and links the reports, of a study's patient.
"""

type JobCommit = Callable[[Txn], list[Diagnostic]]
"""Stores a job's result, and returns its diagnostics."""


_DETECTION_PRIORITY = 2


class Job(Struct, frozen=True, array_like=True):
    kind: JobKind
    subject: str  # the UID of an annotation or study, or a file name
    due: float
    live: bool  # caused by an instance that a peer has just sent, so rules may answer it
    urgent: bool  # scheduled before imports, backfills and reindexing
    triggers_rules: bool  # false if the study is unchanged, and only reindexed for a new model
    serial: int  # changes each time the job is enqueued
    delay_seconds: float = 0  # the debounce time; `due` is never further ahead than this

    @property
    def key(self) -> str:
        return f"{self.kind} {self.subject}"

    @property
    def priority(self) -> int:
        """0 is served first: urgent jobs, then bulk jobs, then detection."""
        return _DETECTION_PRIORITY if self.kind == "detection" else int(not self.urgent)

    @property
    def sort_key(self) -> str:
        return f"{self.priority} {self.due:017.6f} {self.key}"


JOBS = Table("jobs", Job, rebuild="recover", erase="sweep")
# Each has a "job" task, which retries it.
FAILED_JOBS = Table("failed-jobs", Job, rebuild="clear", erase="sweep")
_JOBS_BY_DUE_TIME = Table("schedule", Job, rebuild="clear", erase="sweep")


def find_job(txn: Txn, kind: JobKind, subject: str) -> Job | None:
    return JOBS.get(txn, f"{kind} {subject}")


def enqueue_job(
    txn: Txn,
    kind: JobKind,
    subject: str,
    *,
    live: bool = False,
    delay_seconds: float = 0,
    triggers_rules: bool = True,
) -> None:
    """Add a job, or merge this request into the queued one, whose due time never moves earlier."""
    due = time.time() + delay_seconds
    job = Job(kind, subject, due, live, live, triggers_rules, txn.id(), delay_seconds)
    if stored := JOBS.get(txn, job.key):
        job = replace(
            job,
            due=max(due, _clamp_due_time(stored).due),
            delay_seconds=max(delay_seconds, stored.delay_seconds),
            live=live or stored.live,
            urgent=live or stored.urgent,
            triggers_rules=triggers_rules or stored.triggers_rules,
        )
    _put_job(txn, job)


def prioritize_job(txn: Txn, job: Job) -> None:
    """Move `job` ahead of bulk work, because a caller is waiting for its result."""
    _put_job(txn, replace(job, urgent=True))


def end_quiet_period(txn: Txn, study_uid: str) -> None:
    """Make the job of `study_uid` due now, because no more of its instances are expected."""
    if job := find_job(txn, "study", study_uid):
        _put_job(txn, replace(job, due=min(job.due, time.time())))


def find_next_job(
    txn: Txn, running_keys: Container[str], urgencies: Iterable[bool] = (True, False)
) -> Job | None:
    """Return the first job, other than detection, that is due and not in `running_keys`."""
    jobs = (_find_due_job(txn, running_keys, int(not urgent)) for urgent in urgencies)
    return next(filter(None, jobs), None)


def find_next_detection_job(txn: Txn, running_keys: Container[str]) -> Job | None:
    return _find_due_job(txn, running_keys, _DETECTION_PRIORITY)


def _find_due_job(txn: Txn, running_keys: Container[str], priority: int) -> Job | None:
    now = time.time()
    for job in _JOBS_BY_DUE_TIME.values(txn, start=str(priority)):
        if job.priority != priority or job.due > now:
            break
        if job.key not in running_keys:
            return job
    return None


def find_postdated_jobs(txn: Txn) -> list[Job]:
    """Return the jobs that were queued before the clock was set back."""
    now, postdated = time.time(), []
    for priority in range(_DETECTION_PRIORITY + 1):
        for job in _JOBS_BY_DUE_TIME.values(txn, start=f"{priority} {now:017.6f}"):
            # Deferred detection jobs may be many, and run at a time of day whatever the clock did.
            if job.priority != priority or (priority == _DETECTION_PRIORITY and job.delay_seconds):
                break
            if job.due > now + job.delay_seconds:
                postdated.append(job)
    return postdated


def correct_clock_step(txn: Txn) -> None:
    for job in find_postdated_jobs(txn):
        _put_job(txn, _clamp_due_time(job))


def _clamp_due_time(job: Job) -> Job:
    return replace(job, due=min(job.due, time.time() + job.delay_seconds))


def has_bulk_jobs(txn: Txn) -> bool:
    """Return whether any job that is not urgent is queued, other than deferred detection."""
    job = next(_JOBS_BY_DUE_TIME.values(txn, start="1"), None)
    return job is not None and not is_deferred(job)


def is_deferred(job: Job) -> bool:
    """Return whether `job` waits for the hours in which detection is allowed."""
    return job.kind == "detection" and job.delay_seconds > 0 and job.due > time.time()


def count_awaited_jobs(txn: Txn) -> int:
    """Count the queued jobs; 0 once only deferred ones are left."""
    job = next(_JOBS_BY_DUE_TIME.values(txn), None)
    return 0 if job is None or is_deferred(job) else JOBS.count(txn)


def finish_job(txn: Txn, job: Job, error_message: str = "") -> bool:
    """Remove `job`. Return False, leaving it queued, if its subject changed while it ran.

    With an `error_message`, the job has failed and moves to the retry table.
    """
    stored = JOBS.get(txn, job.key)
    if stored is None or stored.serial != job.serial:
        return False
    JOBS.delete(txn, job.key)
    _JOBS_BY_DUE_TIME.delete(txn, stored.sort_key)
    study_uid = find_job_study(txn, job)
    if error_message:
        FAILED_JOBS.put(txn, job.key, job)
        task = tasks.ensure_task(txn, "job", job.key, study_uid=study_uid)
        tasks.record_task_failure(txn, task, error_message)
    else:
        FAILED_JOBS.delete(txn, job.key)
        tasks.remove_task(txn, "job", job.key)
    if study_uid:
        tasks.wake_study_tasks(txn, study_uid)
    return True


def find_job_study(txn: Txn, job: Job) -> str:
    """Return the UID of the study that a job is about; "" for a job about a file."""
    return job.subject if job.kind == "study" else resolve_study_uid(txn, job.subject) or ""


def retry_failed_jobs(txn: Txn) -> None:
    for job in list(FAILED_JOBS.values(txn)):
        enqueue_job(txn, job.kind, job.subject, live=job.live, triggers_rules=job.triggers_rules)


def _put_job(txn: Txn, job: Job) -> None:
    if stored := JOBS.get(txn, job.key):
        _JOBS_BY_DUE_TIME.delete(txn, stored.sort_key)
    JOBS.put(txn, job.key, job)
    _JOBS_BY_DUE_TIME.put(txn, job.sort_key, job)
