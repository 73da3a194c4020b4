"""Delivers answers from a command, whether or not `serve` is running."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from dicomnode.cli.answers import print_answer, save_answer_objects
from dicomnode.cli.environment import audit_action, get_local_actor
from dicomnode.cli.output import print_json, print_listing
from dicomnode.cli.session import open_indexing_node, wait_with_progress
from dicomnode.indexing.pipeline import Pipeline
from dicomnode.jobs.scheduler import Scheduler
from dicomnode.node import Node
from dicomnode.routing.delivery import reopen_answer, replace_answer
from dicomnode.routing.handlers import COMMAND_HANDLERS
from dicomnode.routing.listing import DeliveryRow, TaskRow, create_outbox_row, create_task_row
from dicomnode.routing.state_machine import Event, advance_delivery, request_answers
from dicomnode.search.summary import summarise_answer
from dicomnode.settings import Settings
from dicomnode.storage import backlog, outbox, tasks
from dicomnode.storage.answers import ANSWERS, describe_disclosure
from dicomnode.storage.outbox import DELIVERIES, OUTBOX, Delivery
from dicomnode.storage.screening import check_hits_eligible
from dicomnode.storage.store import Store, is_served
from dicomnode.storage.tables import Txn
from dicomnode.storage.tasks import Task
from retrieval.errors import InputError, ReportableError


def require_rules(node: Node) -> None:
    if not node.settings.rules:
        raise InputError("the settings hold no [[rules]], so no answer would be sent")


def answer_studies(node: Node, pipeline: Pipeline, study_uids: Iterable[str]) -> None:
    """Apply the rules to `study_uids`, and wait until each answer is sent or stuck."""
    with node.store.write() as txn:
        for uid in study_uids:
            request_answers(txn, uid)
    deliver_answers(node, pipeline)


def deliver_answers(node: Node, pipeline: Pipeline) -> None:
    with node.store.write() as txn:  # an earlier outage says nothing of the peer now
        for lane in [lane for lane in tasks.LANES.values(txn) if lane.kind == "deliver"]:
            tasks.request_lane_retry(txn, lane)
    count_unsent = partial(backlog.count_in_progress, kinds=backlog.ANSWER_KINDS)
    with Scheduler(node, COMMAND_HANDLERS):
        wait_with_progress(node, pipeline, "Sending", count_unsent)


def replace_answers(settings: Settings, answer_numbers: Iterable[int]) -> list[DeliveryRow]:
    """Send a replacement for each of `answer_numbers`, and wait until each is sent or stuck."""
    with open_indexing_node(settings) as (node, pipeline):
        with node.store.read() as txn:
            outdated = [outbox.get_delivery(txn, number) for number in answer_numbers]
        replacements = [replace_answer(node, delivery, get_local_actor()) for delivery in outdated]
        deliver_answers(node, pipeline)
        return _read_current_rows(node.store, replacements)


def resend_answers(settings: Settings, numbers: Iterable[int], *, drop: bool) -> list[DeliveryRow]:
    """Retry all that is stuck and send the answers `numbers` again, or with `drop` cancel those."""
    with open_indexing_node(settings) as (node, pipeline):
        with node.store.write() as txn:
            selected = [outbox.get_delivery(txn, number) for number in numbers]
            for delivery in selected:
                if not drop:
                    reopen_answer(node, txn, delivery)
                elif not advance_delivery(txn, delivery.id, Event.CANCELLED):
                    raise InputError(f"answer {int(delivery.id)} is no longer in the outbox")
            if not drop:
                backlog.retry_failed_tasks(txn)
            reported = selected or [DELIVERIES.require(txn, item.id) for item in OUTBOX.values(txn)]
        for delivery in selected:
            action = "drop" if drop else "resend"
            audit_action(node.store, action, peer=delivery.peer, instance=delivery.kos_uid)
        if not drop:
            deliver_answers(node, pipeline)
        return _read_current_rows(node.store, reported)


def _read_current_rows(store: Store, deliveries: list[Delivery]) -> list[DeliveryRow]:
    with store.read() as txn:
        return [create_outbox_row(txn, DELIVERIES.get(txn, old.id) or old) for old in deliveries]


def wait_for_attempts(node: Node, pipeline: Pipeline, retried: list[Task]) -> list[TaskRow]:
    """Return each task as it is after its next attempt. Some kinds run only in a serving node."""
    is_serving = is_served(node.store)
    unattempted = [task for task in retried if is_serving or task.kind in COMMAND_HANDLERS]

    def get_row(txn: Txn, task: Task) -> TaskRow:
        stored = tasks.TASKS.get(txn, task.id)
        row = create_task_row(txn, stored or task)
        if stored is None or (row.kind == "poll" and row.state == "waiting"):
            return replace(row, state="done", failures=0, error="", next_attempt=None)
        return row

    def count_unattempted(txn: Txn) -> int:
        while unattempted and get_row(txn, unattempted[-1]).state != "pending":
            unattempted.pop()
        return len(unattempted)

    with Scheduler(node, COMMAND_HANDLERS):
        wait_with_progress(node, pipeline, "Retrying", count_unattempted)
    with node.store.read() as txn:
        return [get_row(txn, task) for task in retried]


def show_listed_answer(
    settings: Settings, number: int, output_directory: Path | None, as_json: bool
) -> None:
    """Print the answer that `dicomnode outbox` lists as `number`, and save its objects if asked."""
    with Node(settings) as node:
        with node.store.read() as txn:
            delivery = outbox.get_delivery(txn, number, allow_unfiled=True)
            if delivery.unfiled_reason == "withheld":
                raise InputError(f"answer {number} was withheld, and has no hits to show")
            if (stored := ANSWERS.get(txn, delivery.kos_uid)) is None:
                raise InputError(f"answer {number} has expired, or showed a forgotten case")
            check_hits_eligible(txn, node.store.exclusions.load(), stored.answer)
            summary = summarise_answer(txn, stored.answer)
        audit_action(node.store, "cards", **describe_disclosure(stored.answer))
        if as_json:
            print_json(summary.model_dump())
        else:
            print_answer(stored.answer)
        if output_directory:
            has_measurements = bool(delivery.measurement_kinds)
            save_answer_objects(
                node, stored.answer, output_directory, with_measurements=has_measurements
            )


def print_outbox_rows(rows: list[DeliveryRow], as_json: bool) -> None:
    print_listing(
        rows,
        "answers" if as_json else None,
        ("Answer", "State", "Peer", "Cards", "Queued", "Study", "Why"),
        lambda row: (row.id, row.state, row.peer, row.cards, row.queued, row.study, row.cause),
        "No answers.",
    )


def raise_if_stuck(rows: list[DeliveryRow]) -> None:
    if stuck := [row for row in rows if row.state == "stuck"]:
        raise ReportableError(f"not sent, and kept in the outbox: {stuck[0].cause}")
