"""The scheduler's handler for each kind of task."""

from typing import cast

from dicomnode.jobs.scheduler import TaskHandler
from dicomnode.network.client import connect_to_peer
from dicomnode.network.commitment import send_commitment_report
from dicomnode.network.negotiation import COMMITMENT
from dicomnode.node import Node
from dicomnode.routing.delivery import deliver_answer
from dicomnode.routing.evaluation import evaluate_rules
from dicomnode.routing.missing_series import fetch_missing_series
from dicomnode.storage import commitments, job_queue, tasks
from dicomnode.storage.cases import UNDECODABLE_FILES, set_undecodable
from dicomnode.storage.commitments import COMMITMENT_REQUESTS
from dicomnode.storage.tasks import Task, TaskKind


def report_commitment(node: Node, task: Task) -> None:
    """Send a storage commitment result on a new association, as the requester released its own."""
    with node.store.read() as txn:
        request = COMMITMENT_REQUESTS.get(txn, task.subject)
    if request:
        with connect_to_peer(node.settings, request.peer, scp_classes=[COMMITMENT]) as connection:
            send_commitment_report(node, request, connection)
    with node.store.write() as txn:
        tasks.record_response(txn, task)
        if tasks.get_current_task(txn, task):
            commitments.remove_commitment_request(txn, task.subject)


def retry_job(node: Node, task: Task) -> None:
    """Queue a failed job. Its task stays until the job succeeds."""
    with node.store.write() as txn:
        if (job := job_queue.FAILED_JOBS.get(txn, task.subject)) is None:
            tasks.remove_task(txn, task.kind, task.subject)
            return
        if not job_queue.JOBS.has(txn, job.key):
            job_queue.enqueue_job(
                txn, job.kind, job.subject, live=job.live, triggers_rules=job.triggers_rules
            )
        tasks.postpone_task(txn, task, "pending")


def retry_decoding(node: Node, task: Task) -> None:
    """Allow decoding a file again, and queue the job that read it. The task ends with that."""
    file, kind, subject = task.subject.split(" ", 2)
    with node.store.write() as txn:
        if UNDECODABLE_FILES.has(txn, file):
            set_undecodable(txn, file, "")
            job_queue.enqueue_job(txn, cast(job_queue.JobKind, kind), subject)
        if job_queue.JOBS.has(txn, f"{kind} {subject}"):
            tasks.postpone_task(txn, task, "pending")
        else:
            tasks.remove_task(txn, task.kind, task.subject)


COMMAND_HANDLERS: dict[TaskKind, TaskHandler[Node]] = {
    "evaluate": evaluate_rules,
    "deliver": deliver_answer,
    "job": retry_job,
    "decode": retry_decoding,
    "commit": report_commitment,
}
"""The tasks that a command can run while no node is serving."""

SERVER_HANDLERS = COMMAND_HANDLERS.copy()
SERVER_HANDLERS["fetch"] = fetch_missing_series  # a C-MOVE needs the listener
