"""Requests a marked study's priors, and lets its rules wait a little for them."""

import time
from collections.abc import Sequence

from dicomnode.settings import Settings
from dicomnode.storage import tasks, tracks
from dicomnode.storage.catalogue import INSTANCES
from dicomnode.storage.store import Store, is_served
from dicomnode.storage.tables import Txn
from dicomnode.storage.tracks import PRIOR_REQUESTS, PriorRequest
from dicomnode.tracks.planning import list_unfinished_jobs

_FETCH_WAIT_SECONDS = 3.0
_TRACKING_WAIT_SECONDS = 15.0  # for scans that are stored


def request_priors(txn: Txn, settings: Settings, study_uid: str, mark_uids: Sequence[str]) -> None:
    """Schedule the "priors" task of a study, for its live annotations `mark_uids`."""
    instance = INSTANCES.get(txn, mark_uids[0])
    sources = settings.list_fetch_sources(instance.source if instance else "")
    peers = tuple(sources) if settings.fetch.priors else ()
    earlier = PRIOR_REQUESTS.get(txn, study_uid)
    trigger_uids = tuple(dict.fromkeys((*(earlier.trigger_uids if earlier else ()), *mark_uids)))
    request = PriorRequest(study_uid, trigger_uids, time.time(), peers)
    tracks.put_prior_request(txn, request)


def should_await_prior(store: Store, txn: Txn, evaluation: tasks.Task) -> bool:
    """Return whether a prior may be moments away. A later one costs a second answer."""
    study_uid, waited_seconds = evaluation.subject, abs(time.time() - evaluation.created)
    request, task = PRIOR_REQUESTS.get(txn, study_uid), tasks.get_task(txn, "priors", study_uid)
    if request and task and not request.is_fetched and waited_seconds < _FETCH_WAIT_SECONDS:
        has_failed = task.failure_count or tasks.get_lane(txn, task.kind, task.peer).outage
        if not has_failed and is_served(store):
            return True
    jobs = list_unfinished_jobs(txn, study_uid)
    # A job in its quiet period waits for more images, at the pace of whoever sends them.
    is_fetching, now = request and not request.is_fetched, time.time()
    local_jobs = [j for j in jobs if j.due <= now or not (is_fetching or j.subject == study_uid)]
    return waited_seconds < _TRACKING_WAIT_SECONDS and bool(local_jobs)
