"""`/health` and Prometheus `/metrics`. They need no token, and hold no patient data."""

import json
import shutil
from collections.abc import Callable, Iterator
from typing import Literal

import anyio
from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, Field

from dicomnode.jobs.health import PeerReachability
from dicomnode.maintenance.status import get_status_counts
from dicomnode.storage import tasks
from dicomnode.storage.conflicts import list_conflicts
from dicomnode.storage.diagnostics import PROBLEMS
from dicomnode.storage.job_queue import FAILED_JOBS
from dicomnode.util.timestamps import format_timestamp
from dicomnode.web.context import AppState, PublicContext

_HELP_TEXTS = {
    "instances": "Objects stored.",
    "studies": "Studies stored.",
    "lesions": "Lesions that can be found.",
    "detections": "Unconfirmed detections.",
    "petct_studies": "PET-CT studies that can be found.",
    "pending": "Jobs in the queue.",
    "waiting": "Studies with a mark whose images have not come.",
    "reindexing": "Studies yet to be described by a new model or method.",
    "failed_jobs": "Jobs that have failed, and wait for a retry.",
    "problems": "Things that need attention.",
    "disk_free_bytes": "Free space for the data directory.",
    "degraded": "1 if /health says so.",
    "oldest_job_seconds": "How long the oldest due job has waited.",
    "last_arrival_timestamp_seconds": "When an object was last stored.",
    "peer_reachable": "1 if the peer responded last time.",
    "http_responses_total": "HTTP responses, by status.",
}

router = APIRouter(tags=["monitoring"])


class HealthResponse(BaseModel):
    status: Literal["ok", "degraded"]
    causes: list[str]
    oldest_job_seconds: float = Field(description="How long the oldest due job has waited")
    last_arrival: str | None = Field(description="When the last object was stored, in ISO 8601")
    peers: list[PeerReachability]


@router.head("/health", name="health", include_in_schema=False)
@router.get(
    "/health",
    name="health",
    responses={503: {"model": HealthResponse, "description": "It cannot store"}},
)
async def get_health(context: PublicContext, response: Response) -> HealthResponse:
    """Report whether the node is doing all its work."""
    report = await _run_in_own_thread(context.node.health.create_report)
    if not report.can_store:
        response.status_code = 503
    return HealthResponse(
        status="degraded" if report.causes else "ok",
        causes=report.causes,
        oldest_job_seconds=report.oldest_job_seconds,
        last_arrival=format_timestamp(report.last_arrival),
        peers=list(report.peers),
    )


@router.get("/metrics", name="metrics", response_class=PlainTextResponse)
async def get_metrics(context: PublicContext) -> str:
    """Return metrics in Prometheus's text format."""
    return await _run_in_own_thread(lambda: "\n".join(_iterate_metric_lines(context.app)) + "\n")


async def _run_in_own_thread[T](function: Callable[[], T]) -> T:
    """Bypass the thread limit that all other routes share, which slow requests may exhaust."""
    return await anyio.to_thread.run_sync(function, limiter=anyio.CapacityLimiter(1))


def _iterate_metric_lines(app_state: AppState) -> Iterator[str]:
    store, report = app_state.node.store, app_state.node.health.create_report()
    with store.read() as txn:
        counts, failed_job_count = get_status_counts(store, txn), FAILED_JOBS.count(txn)
        failing_counts = tasks.count_failing_tasks(txn)
        problem_count = PROBLEMS.count(txn) + len(list_conflicts(txn))
    problem_count += failing_counts.total() - failing_counts["job"] - failing_counts["decode"]
    values = {
        "failed_jobs": failed_job_count,
        "problems": problem_count + len(store.disk_guard.list_problems()),
        "disk_free_bytes": shutil.disk_usage(store.directory).free,
        "degraded": int(bool(report.causes)),
        "oldest_job_seconds": report.oldest_job_seconds,
        "last_arrival_timestamp_seconds": report.last_arrival or 0,
    }
    status_counts = sorted(app_state.status_counts.copy().items())
    labelled_samples = {
        "peer_reachable": [("peer", peer.title, int(peer.reachable)) for peer in report.peers],
        "http_responses_total": [("code", str(code), count) for code, count in status_counts],
    }
    for name, help_text in _HELP_TEXTS.items():
        yield f"# HELP dicomnode_{name} {help_text}"
        yield f"# TYPE dicomnode_{name} {'counter' if name.endswith('_total') else 'gauge'}"
        if name in labelled_samples:
            for label, text, value in labelled_samples[name]:
                yield f"dicomnode_{name}{{{label}={json.dumps(text)}}} {value}"
        else:  # the first few are fields of the status
            yield f"dicomnode_{name} {values[name] if name in values else getattr(counts, name)}"
