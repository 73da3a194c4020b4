"""Routes of the administration page: status, peers, conflicts, tasks and the outbox."""

import shutil
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice

from fastapi import APIRouter
from pydantic import BaseModel, Field

from dicomnode.maintenance import resolution
from dicomnode.maintenance.status import NodeStatus, dismiss_problems, get_status
from dicomnode.network.peer_check import PeerCheckResult, check_peers
from dicomnode.routing import listing
from dicomnode.routing.delivery import replace_answer
from dicomnode.routing.listing import TaskRow, list_task_rows
from dicomnode.routing.peer_probing import check_reachability, list_callable_peers
from dicomnode.settings import Settings
from dicomnode.storage import job_queue, outbox, tasks
from dicomnode.storage.catalogue import resolve_study_uid
from dicomnode.storage.conflicts import list_conflicts
from dicomnode.storage.peer_states import PEER_STATES, record_peer_check
from dicomnode.storage.tables import Txn
from dicomnode.util.timestamps import format_timestamp
from dicomnode.web.api.schemas import RequestModel, TextParameter
from dicomnode.web.api.study_schemas import ConflictRow, create_conflict_row
from dicomnode.web.context import AdminContext
from retrieval.errors import ReportableError

MAX_LISTED_ROWS = 100  # of each kind

router = APIRouter(prefix="/admin", tags=["administration"])


class PeerRow(BaseModel):
    title: str
    host: str
    port: int | None
    url: str | None
    may: list[str]
    tls: bool
    reachable: bool | None = Field(None, description="At the last call; null before the first")
    checked: str | None = Field(None, description="When that call was, in ISO 8601")
    last_reached: str | None = None
    error: str = Field("", description="Why that call failed")
    is_required: bool = Field(False, description="Rules, fetching or a worklist depend on it")
    has_outage: bool = Field(False, description="Work waits for it, and its last attempt failed")


class ProblemRow(BaseModel):
    text: str
    uid: str = Field("", description="Of the stored object or study that it is about, if any")


class JobRow(BaseModel):
    kind: str
    subject: str
    due: float = Field(description="Seconds since 1970")


class DiskUsage(BaseModel):
    total_bytes: int
    free_bytes: int


class AdminOverview(BaseModel):
    status: NodeStatus
    ae_title: str
    dicom_port: int
    peers: list[PeerRow]
    queue: list[JobRow] = Field(description=f"The first {MAX_LISTED_ROWS}")
    failed: list[JobRow] = Field(description=f"The first {MAX_LISTED_ROWS}")
    outbox: list[listing.DeliveryRow] = Field(description="Those queued, then the latest sent")
    disk: DiskUsage
    health_causes: list[str] = Field(description="Why `/health` is degraded; empty if it is ok")
    problems: list[ProblemRow] = Field(description="Those of `status` that are not conflicts")
    remarks: list[ProblemRow]
    conflicts: list[ConflictRow] = Field(description=f"The first {MAX_LISTED_ROWS}")
    conflict_count: int
    stuck: list[TaskRow] = Field(description=f"The first {MAX_LISTED_ROWS} tasks that have failed")
    stuck_count: int


class DismissRequest(RequestModel):
    uid: TextParameter = Field(description="As in `problems`")


class DismissResponse(BaseModel):
    dismissed: int


class RetryResponse(BaseModel):
    retried: int = Field(description="The failed jobs that are queued again")
    tasks: int = Field(description="All that is due again. Each stays a problem until it succeeds.")


@router.get("", name="overview")
def get_overview(context: AdminContext) -> AdminOverview:
    """Return the node's status, health, peers, conflicts, tasks, queue, outbox and disk usage."""
    store, settings = context.store, context.node.settings
    node_status, health = get_status(store), context.node.health.create_report()
    disk = shutil.disk_usage(store.directory)
    with store.read() as txn:
        open_conflicts = list_conflicts(txn)
        conflict_lines = {conflict.describe() for conflict in open_conflicts}
        problems = (line for line in node_status.problems if line not in conflict_lines)
        return AdminOverview(
            status=node_status,
            ae_title=settings.dicom.ae_title,
            dicom_port=settings.dicom.port,
            peers=_list_peer_rows(txn, settings),
            queue=_list_job_rows(job_queue.JOBS.values(txn)),
            failed=_list_job_rows(job_queue.FAILED_JOBS.values(txn)),
            outbox=listing.list_outbox_rows(txn, max_count=MAX_LISTED_ROWS),
            disk=DiskUsage(total_bytes=disk.total, free_bytes=disk.free),
            health_causes=health.causes,
            problems=[_parse_problem(txn, line) for line in problems],
            remarks=[_parse_problem(txn, line) for line in node_status.passed_over],
            conflicts=list(map(create_conflict_row, open_conflicts[:MAX_LISTED_ROWS])),
            conflict_count=len(open_conflicts),
            stuck=list_task_rows(txn, MAX_LISTED_ROWS, failed_only=True),
            stuck_count=tasks.count_failing_tasks(txn).total(),
        )


def _list_job_rows(jobs: Iterable[job_queue.Job]) -> list[JobRow]:
    first_jobs = islice(jobs, MAX_LISTED_ROWS)
    return [JobRow(kind=job.kind, subject=job.subject, due=job.due) for job in first_jobs]


def _list_peer_rows(txn: Txn, settings: Settings) -> list[PeerRow]:
    """Describe each peer by its latest call, whether that was a probe or an attempt at a task."""
    lanes = [lane for lane in tasks.LANES.values(txn) if lane.task_count]
    rows = []
    for ae_title, peer in settings.peers.items():
        row = PeerRow(title=ae_title, **peer.model_dump(include=set(PeerRow.model_fields)))
        outages = [lane.outage for lane in lanes if lane.peer == ae_title and lane.outage]
        calls = [(outage.updated, outage.error_message) for outage in outages]
        if state := PEER_STATES.get(txn, ae_title):
            calls.append((state.checked, state.error_message))
            row.last_reached = format_timestamp(state.last_reached)
            row.is_required = state.is_required
        if calls:
            seconds, row.error = max(calls)
            row.reachable, row.checked = not row.error, format_timestamp(seconds)
        row.has_outage = bool(outages)
        rows.append(row)
    return rows


def _parse_problem(txn: Txn, line: str) -> ProblemRow:
    uid, _, text = line.partition(": ")
    return ProblemRow(text=text, uid=uid) if resolve_study_uid(txn, uid) else ProblemRow(text=line)


@router.post("/peers/check")
def check_all_peers(context: AdminContext) -> list[PeerCheckResult]:
    """Call each peer, try what the settings ask of it, and record whether it is reachable."""
    node = context.node

    def record_reachability(ae_title: str) -> None:
        with suppress(ReportableError):  # invalid peer settings, which the results name
            error_message = check_reachability(node.settings, ae_title)
            with node.store.write() as txn:
                state = PEER_STATES.get(txn, ae_title)
                record_peer_check(txn, ae_title, bool(state and state.is_required), error_message)
                if not error_message:
                    for lane in [lane for lane in tasks.LANES.values(txn) if lane.peer == ae_title]:
                        tasks.request_lane_retry(txn, lane)

    with ThreadPoolExecutor(16) as pool:
        results = pool.submit(check_peers, node.settings)
        list(pool.map(record_reachability, list_callable_peers(node.settings)))
        return results.result()


@router.post("/conflicts/{conflict}/{decision}")
def decide_conflict(
    conflict: str, decision: resolution.ConflictDecision, context: AdminContext
) -> ConflictRow:
    """Accept the conflicting objects in place of what is stored, or discard them."""
    resolved = resolution.resolve_conflict(context.node, conflict, decision, context.actor)
    return create_conflict_row(resolved)


@router.post("/retry", name="retry")
def retry_all_tasks(context: AdminContext) -> RetryResponse:
    """Queue the failed jobs again, and end the pause of all that waits for a peer."""
    retried = resolution.retry_tasks(context.store, (), context.actor)
    return RetryResponse(retried=sum(task.kind == "job" for task in retried), tasks=len(retried))


@router.post("/tasks/{task}/retry", status_code=204)
def retry_task(task: str, context: AdminContext) -> None:
    """Make one task due now. It stays listed until an attempt succeeds."""
    resolution.retry_tasks(context.store, [task], context.actor)


@router.delete("/tasks/{task}", status_code=204)
def drop_task(task: str, context: AdminContext) -> None:
    """Abandon a task: its answer is not sent, or its series is not fetched."""
    resolution.dismiss_tasks(context.store, [task], context.actor)


@router.post("/problems/dismiss")
def dismiss_study_problems(body: DismissRequest, context: AdminContext) -> DismissResponse:
    """Dismiss the problems of a study, and abandon its tasks that have failed."""
    return DismissResponse(dismissed=dismiss_problems(context.store, body.uid, context.actor))


@router.post("/outbox/{number}/replace", status_code=202)
def replace_sent_answer(number: int, context: AdminContext) -> listing.DeliveryRow:
    """Queue an answer with the same hits, as they are labelled now, in place of an earlier one."""
    with context.store.read() as txn:
        delivery = outbox.get_delivery(txn, number)
    replacement = replace_answer(context.node, delivery, context.actor)
    with context.store.read() as txn:
        current = outbox.DELIVERIES.get(txn, replacement.id) or replacement
        return listing.create_outbox_row(txn, current)
