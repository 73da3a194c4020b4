"""The outbox and the retry table, as rows for the CLI and the web API. Fields are JSON keys."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, islice
from typing import Literal

from dicomnode.labels.diagnoses import shows_outdated_diagnosis
from dicomnode.storage import outbox, tasks
from dicomnode.storage.backlog import describe_failure
from dicomnode.storage.outbox import DELIVERIES, OUTBOX, Delivery
from dicomnode.storage.tables import Txn
from dicomnode.storage.tasks import LANES, Task, TaskKind, TaskState
from dicomnode.util.timestamps import format_timestamp

type DeliveryStatus = Literal["queued", "stuck", "sent", "stopped", "withheld", "shadow"]

_UNFILED_CAUSES = {
    "withheld": "no earlier case is close, so nothing is filed; `dicomnode answer` tries again",
    "shadow": "the rule is in shadow mode, so nothing is filed",
}


@dataclass(frozen=True)
class DeliveryRow:
    id: int
    state: DeliveryStatus  # "stopped": cancelled before the last object was sent
    peer: str
    study: str
    kos: str
    cards: int
    replaces: str
    who: str
    queued: str
    sent: str | None
    cause: str  # why it is stuck, or is not filed
    outdated: bool  # sent with a diagnosis that has since been corrected, and not replaced


def list_outbox_rows(txn: Txn, study_uid: str = "", max_count: int = 100) -> list[DeliveryRow]:
    """Return the answers for `study_uid`; without one, the unsent answers and then the latest."""
    deliveries: Iterable[Delivery]
    if study_uid:
        related = outbox.list_study_deliveries(txn, study_uid)
        deliveries = (delivery for delivery in related if delivery.locator.study_uid == study_uid)
    else:
        unsent = (DELIVERIES.require(txn, item.id) for item in OUTBOX.values(txn))
        latest = DELIVERIES.values(txn, reverse=True)
        deliveries = chain(unsent, (row for row in latest if not OUTBOX.has(txn, row.id)))
    return [create_outbox_row(txn, delivery) for delivery in islice(deliveries, max_count)]


def create_outbox_row(txn: Txn, delivery: Delivery) -> DeliveryRow:
    state: DeliveryStatus = "sent" if delivery.sent else "stopped"
    error_message = ""
    if delivery.unfiled_reason:
        state, error_message = delivery.unfiled_reason, _UNFILED_CAUSES[delivery.unfiled_reason]
    elif task := tasks.get_task(txn, "deliver", delivery.id):
        outage = tasks.get_lane(txn, task.kind, task.peer).outage
        failure = task if task.state == "expired" else outage or task
        if task.state == "waiting":
            error_message = "the study's patient is disputed: see `dicomnode conflicts list`"
        elif failure.failure_count:
            error_message = describe_failure(failure)
        state = "stuck" if error_message else "queued"
    is_outdated = state == "sent" and shows_outdated_diagnosis(txn, delivery)
    return DeliveryRow(
        id=int(delivery.id),
        state=state,
        peer=delivery.peer,
        study=delivery.locator.study_uid,
        kos="" if state == "withheld" else delivery.kos_uid,
        cards=len(delivery.card_uids),
        replaces=delivery.replaces,
        who=delivery.actor,
        queued=format_timestamp(delivery.queued) or "",
        sent=format_timestamp(delivery.sent),
        cause=error_message,
        outdated=is_outdated and not outbox.is_replaced(txn, delivery),
    )


@dataclass(frozen=True)
class TaskRow:
    """Times are in ISO 8601."""

    id: str
    kind: TaskKind
    state: TaskState | Literal["done", "dismissed"]
    peer: str
    study: str
    failures: int  # of the task, or of its peer during an outage
    error: str
    created: str | None
    next_attempt: str | None


def list_task_rows(txn: Txn, max_count: int, *, failed_only: bool = False) -> list[TaskRow]:
    """Return the tasks that have failed or whose peer is down, and then the others."""
    lanes = list(LANES.values(txn))
    failed = (tasks.iterate_lane(txn, lane, failing_only=not lane.outage) for lane in lanes)
    healthy = (tasks.iterate_lane(txn, lane) for lane in lanes if not (lane.outage or failed_only))
    others = (task for task in chain.from_iterable(healthy) if not task.failure_count)
    listed = chain(chain.from_iterable(failed), others)
    return [create_task_row(txn, task) for task in islice(listed, max_count)]


def create_task_row(txn: Txn, task: Task) -> TaskRow:
    outage = tasks.get_lane(txn, task.kind, task.peer).outage if task.state != "expired" else None
    failure = outage or task
    is_scheduled = task.state != "expired" and not task.is_postponed
    return TaskRow(
        id=task.id,
        kind=task.kind,
        state="failed" if outage and not outage.is_retry_requested else task.state,
        peer=task.peer,
        study=task.study_uid,
        failures=failure.failure_count,
        error=failure.error_message,
        created=format_timestamp(task.created),
        next_attempt=format_timestamp(max(task.due, failure.due)) if is_scheduled else None,
    )
