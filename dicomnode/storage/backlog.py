"""Operations on tasks of every kind: count, report, retry, dismiss and reconcile."""

import time
from collections.abc import Container, Iterator
from itertools import islice

from dicomnode.storage import commitments, job_queue, outbox, prefetch_requests, tasks, triggers
from dicomnode.storage.cases import UNDECODABLE_FILES
from dicomnode.storage.catalogue import SERIES_BY_STUDY, iterate_study_instances
from dicomnode.storage.commitments import COMMITTED
from dicomnode.storage.contact_gaps import CONTACT_GAPS
from dicomnode.storage.diagnostics import set_diagnostics
from dicomnode.storage.eviction import RESTORE_REQUESTS
from dicomnode.storage.outbox import DELIVERIES, Delivery
from dicomnode.storage.tables import Txn
from dicomnode.storage.tasks import LANES, TASKS, Outage, Task, TaskKind, TaskLane, ensure_task
from dicomnode.storage.tracks import PRIOR_REQUESTS
from dicomnode.storage.triggers import CAPPED_LESIONS, LIVE_MARKS, LIVE_SERIES, RULE_EVALUATIONS

ANSWER_KINDS: tuple[TaskKind, ...] = ("evaluate", "deliver")

_MAX_LISTED_PER_LANE = 200
_OUTAGE_TEMPLATES: dict[TaskKind, str] = {
    "deliver": "answers waiting for {peer}: {count}.",
    "fetch": "marked images cannot be fetched:",
    "commit": "a storage commitment is not reported:",
    "poll": "{peer}: the worklist is not read:",
    "prefetch": "the earlier studies of {count} scheduled patients are not fetched:",
    "catch-up": "{peer} cannot be asked for objects that were made during an outage:",
}
_FAILURE_TEMPLATES: dict[TaskKind, str] = {  # the other kinds are listed as problems of their study
    "deliver": "{study}: answer {number} is not sent to {peer}:",
    "evaluate": "{study}: a rule could not answer:",
    "fetch": "{study}: marked images are not fetched:",
    "commit": "{uid}: a storage commitment is not reported:",
    "poll": "{peer}: the worklist is not read:",
    "prefetch": "{study}: the earlier studies of a scheduled patient are not all in:",
    "priors": "{study}: the patient's earlier CTs are not all in:",
    "catch-up": "{peer}: objects that were made during an outage may be missing:",
}


def count_in_progress(txn: Txn, kinds: Container[TaskKind] = (*ANSWER_KINDS, "fetch")) -> int:
    """Count the tasks that are about to be attempted, and so neither failed nor waiting."""
    lanes = (lane for lane in LANES.values(txn) if lane.kind in kinds)
    return sum(lane.pending_count for lane in lanes if not is_backing_off(lane))


def is_backing_off(lane: TaskLane) -> bool:
    return lane.outage is not None and not lane.outage.is_retry_requested


def iterate_problems(txn: Txn) -> Iterator[str]:
    """Yield a line for each unreachable peer, and for each task whose last attempt failed."""
    for lane in (tasks.get_lane(txn, row.kind, row.peer) for row in LANES.values(txn)):
        # A fetch task leaves the lane of an unreachable peer, to try the next peer.
        if not (lane.task_count or (lane.kind == "fetch" and triggers.SERIES_FETCHES.count(txn))):
            continue
        if lane.outage and (template := _OUTAGE_TEMPLATES.get(lane.kind)):
            prefix = template.format(peer=lane.peer, count=lane.task_count)
            yield f"{prefix} {describe_failure(lane.outage)}"
        elif template := _FAILURE_TEMPLATES.get(lane.kind):
            yield from _iterate_task_problems(txn, lane, template)


def _iterate_task_problems(txn: Txn, lane: TaskLane, template: str) -> Iterator[str]:
    for task in islice(tasks.iterate_lane(txn, lane, failing_only=True), _MAX_LISTED_PER_LANE):
        # The images that a fetch has just brought may be all that the mark needs.
        if task.kind != "fetch" or not job_queue.find_job(txn, "study", task.study_uid):
            prefix = template.format(
                study=task.study_uid or task.kind,
                peer=task.peer,
                number=task.subject.lstrip("0"),
                uid=task.subject.partition(" ")[0],
            )
            yield f"{prefix} {describe_failure(task)}"
    if (unlisted_count := lane.failing_count - _MAX_LISTED_PER_LANE) > 0:
        yield f"{unlisted_count} more {lane.kind} tasks have failed: see `dicomnode tasks list`"


def describe_failure(failure: Task | Outage) -> str:
    """Return the last error, the number of attempts, and what happens next."""
    if isinstance(failure, Task) and failure.state == "expired":
        next_attempt = f"expired: retry or dismiss task {failure.id}"
    elif isinstance(failure, Task) and failure.is_postponed:
        next_attempt = "the next waits for other work on the study"
    else:
        next_attempt = f"the next is in {max(failure.due - time.time(), 0):.0f} s"
    return f"{failure.error_message} (attempt {failure.failure_count}; {next_attempt})"


def retry_failed_tasks(txn: Txn, *, on_start: bool = False) -> list[Task]:
    """End every backoff, and return the tasks that had failed or whose peer was down.

    `on_start` leaves out expired tasks, and fetches, of which each may transfer a whole series.
    """
    retried: list[Task] = []
    for lane in list(LANES.values(txn)):
        tasks.request_lane_retry(txn, lane)
        if not (on_start and lane.kind == "fetch"):
            failed = tasks.iterate_lane(txn, lane, failing_only=on_start or not lane.outage)
            retried += (task for task in failed if not (on_start and task.state == "expired"))
    for task in retried:
        if task.failure_count:
            tasks.request_retry(txn, task)
    return retried


def dismiss_task(txn: Txn, task: Task) -> None:
    """Remove `task` and its payload row."""
    tasks.remove_task(txn, task.kind, task.subject)
    match task.kind:
        case "evaluate":
            RULE_EVALUATIONS.delete(txn, task.subject)
        case "fetch":
            triggers.remove_series_fetch(txn, task.subject)
        case "deliver":
            if delivery := DELIVERIES.get(txn, task.subject):
                outbox.close_delivery(txn, delivery, sent=False)
        case "commit":
            commitments.remove_commitment_request(txn, task.subject)
        case "prefetch":
            prefetch_requests.complete_prefetch(txn, task.subject)
        case "priors":
            PRIOR_REQUESTS.delete(txn, task.subject)
        case "catch-up":
            CONTACT_GAPS.delete(txn, task.subject)
        case "restore":
            RESTORE_REQUESTS.delete(txn, task.subject)
        case "decode":  # the next job that needs the file tries to decode it
            UNDECODABLE_FILES.delete(txn, task.subject.partition(" ")[0])
        case "job":
            job_queue.FAILED_JOBS.delete(txn, task.subject)
            set_diagnostics(txn, task.subject, ())


def reconcile_tasks(txn: Txn) -> None:
    """Rebuild the task indexes, and schedule a task for each payload row that has none.

    A repair may take the tables of a corrupt catalogue from copies of different ages.
    """
    tasks.rebuild_task_indexes(txn)
    for task in list(TASKS.values(txn)):
        if task.kind in ("job", "decode", "restore"):  # their rows are derived, and were cleared
            tasks.remove_task(txn, task.kind, task.subject)
    for evaluation in list(RULE_EVALUATIONS.values(txn)):
        ensure_task(txn, "evaluate", evaluation.study_uid, study_uid=evaluation.study_uid)
    for fetch in list(triggers.SERIES_FETCHES.values(txn)):
        ensure_task(txn, "fetch", fetch.study_uid, study_uid=fetch.study_uid)
    for item in list(outbox.OUTBOX.values(txn)):
        if delivery := DELIVERIES.get(txn, item.id):
            ensure_task(txn, "deliver", item.id, delivery.peer, delivery.locator.study_uid)
    for request in list(commitments.COMMITMENT_REQUESTS.values(txn)):
        ensure_task(txn, "commit", request.key, request.peer)
    for prefetch in list(prefetch_requests.PREFETCH_REQUESTS.values(txn)):
        ensure_task(txn, "prefetch", prefetch.key, study_uid=prefetch.study_uid)
    for priors in list(PRIOR_REQUESTS.values(txn)):
        ensure_task(txn, "priors", priors.study_uid, next(iter(priors.peers), ""), priors.study_uid)
    for gap in list(CONTACT_GAPS.values(txn)):
        ensure_task(txn, "catch-up", gap.key, gap.ae_title)


def remove_study_tasks(txn: Txn, study_uid: str) -> list[Delivery]:
    """Remove a study's deferred work, and return the deliveries naming it that peers may hold.

    Call it in the transaction that removes the study, while its instances are still listed. The
    delivery records stay; they contain only UIDs.
    """
    deliveries = outbox.withdraw_study_deliveries(txn, study_uid)
    for instance in iterate_study_instances(txn, study_uid):
        LIVE_MARKS.delete(txn, instance.uid)
        COMMITTED.delete(txn, instance.uid)
    for series_uid in SERIES_BY_STUDY.list_members(txn, study_uid):
        LIVE_SERIES.delete(txn, series_uid)
    for task in tasks.list_study_tasks(txn, study_uid):
        dismiss_task(txn, task)
    CAPPED_LESIONS.delete(txn, study_uid)
    set_diagnostics(txn, f"rules {study_uid}", ())
    return deliveries
