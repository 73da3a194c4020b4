"""Fetches the images that a newly received mark needs before the rules answer it.

Some sites forward the mark alone, so its series is fetched. A viewer may send only the images
that it drew on, and a forwarding rule loses what it sends while the node is down. Where that may
have happened, the archive is queried once for the rest of the series.
"""

import logging
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from dicomnode.annotations.model import MarkTarget
from dicomnode.annotations.targets import find_target_series
from dicomnode.dicom.building import build_dataset
from dicomnode.dicom.values import get_string
from dicomnode.network import client
from dicomnode.network.negotiation import STUDY_FIND
from dicomnode.network.remote_series import ExcludedStudyError, RemoteSeries, is_study_banned
from dicomnode.network.series_fetch import fetch_series
from dicomnode.node import Node
from dicomnode.routing.state_machine import Event, advance_evaluation, advance_fetch
from dicomnode.routing.triggers import list_reachable_sources
from dicomnode.settings import Settings
from dicomnode.storage import cases, catalogue, job_queue, tasks, triggers
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Txn
from dicomnode.storage.triggers import SERIES_FETCHES, PendingRuleEvaluation, PendingSeriesFetch
from dicomnode.util.errors import is_outage
from dicomnode.util.logs import describe_error

logger = logging.getLogger(__name__)

_MAX_RESUMPTIONS = 5  # with a peer that sent a partial series, before the next source


def fetch_missing_series(node: Node, task: tasks.Task) -> None:
    """Make one attempt with the task's peer. After a failure, the task moves to the next source."""
    with node.store.write() as txn:
        if (fetch := _claim_fetch(txn, node.settings, task)) is None:
            return
    error = None
    try:
        _fetch_all_series(node, task.peer, fetch)
    except Exception as raised:
        error = raised
    with node.store.write() as txn:
        if isinstance(error, ExcludedStudyError):
            advance_fetch(txn, task.subject, Event.FETCH_ENDED)
        elif error and is_outage(error):
            tasks.record_outage(txn, task, describe_error(error))
            _move_to_reachable_sources(txn, node.settings, task.peer)
        else:
            _record_attempt(txn, node.settings, task, fetch, error)


def _claim_fetch(txn: Txn, settings: Settings, task: tasks.Task) -> PendingSeriesFetch | None:
    """Return what to fetch now, or reschedule the task and return None."""
    fetch = SERIES_FETCHES.get(txn, task.subject)
    sources = settings.list_fetch_sources(fetch.sender) if fetch else []
    if not sources:
        advance_fetch(txn, task.subject, Event.FETCH_ENDED)
    elif job_queue.find_job(txn, "study", task.subject):  # still arriving, and may need nothing
        tasks.postpone_task(txn, task, "pending")
    elif task.peer not in sources:
        tasks.move_task(txn, task, sources[0])
    else:
        return fetch
    return None


def _fetch_all_series(node: Node, ae_title: str, fetch: PendingSeriesFetch) -> None:
    """Fetch every series of `fetch`, and only then raise the first refusal."""
    if is_study_banned(node.store, fetch.study_uid):
        raise ExcludedStudyError(fetch.study_uid)
    series_uids, unresolved = list(fetch.started_uids), []
    for target in dict.fromkeys(mark.target for mark in fetch.waiting):
        if target.segmentation_uid:  # which is fetched first, and references the images itself
            unresolved.append(MarkTarget(image_uids=(target.segmentation_uid,)))
        elif target.series_uid:
            series_uids.append(target.series_uid)
        else:
            unresolved.append(target)
    if unresolved:
        with client.connect_to_peer(node.settings, ae_title, STUDY_FIND) as connection:
            series_uids += _query_target_series(connection, fetch.study_uid, unresolved)
    if not series_uids:
        raise client.RequestRefusedError(f"{ae_title} does not hold what the mark refers to")
    refusals = []
    for series_uid in dict.fromkeys(series_uids):
        _record_progress(node.store, fetch.study_uid, series_uid, is_complete=False)
        try:
            fetch_series(node, ae_title, fetch.study_uid, series_uid)
        except client.RequestRefusedError as refusal:
            refusals.append(refusal)
        else:
            _record_progress(node.store, fetch.study_uid, series_uid, is_complete=True)
    if refusals:
        raise refusals[0]


def _query_target_series(
    connection: client.PeerConnection, study_uid: str, targets: Sequence[MarkTarget]
) -> list[str]:
    """Return the series of the instances that `targets` reference, or else the study's CTs."""
    build_keys = partial(build_dataset, StudyInstanceUID=study_uid)

    def has_instance(series_uid: str, uid: str) -> bool:
        keys = build_keys(QueryRetrieveLevel="IMAGE", SeriesInstanceUID=series_uid)
        keys.SOPInstanceUID = uid
        return bool(list(connection.send_find(keys)))

    keys = build_keys(QueryRetrieveLevel="SERIES", SeriesInstanceUID="", Modality="")
    rows = connection.send_find(keys)
    modalities = {get_string(row, "SeriesInstanceUID"): get_string(row, "Modality") for row in rows}
    candidates = dict.fromkeys(filter(None, modalities), "")
    series_uids = []
    for target in targets:
        if target.image_uids:
            series_uids += find_target_series(target, candidates, has_instance)
        else:
            series_uids += [uid for uid in candidates if modalities[uid] == "CT"]
    return series_uids


def _record_progress(store: Store, study_uid: str, series_uid: str, is_complete: bool) -> None:
    """Record which series are incomplete, since a partial series may suffice to place a mark."""
    with store.write() as txn:
        if fetch := SERIES_FETCHES.get(txn, study_uid):
            started = set(fetch.started_uids)
            started = started - {series_uid} if is_complete else started | {series_uid}
            fetch = replace(fetch, started_uids=tuple(sorted(started)))
            advance_fetch(txn, study_uid, Event.SERIES_PROGRESSED, fetch)


def _move_to_reachable_sources(txn: Txn, settings: Settings, peer: str) -> None:
    if len(settings.peers) > 1:
        for task in list(tasks.iterate_due_tasks(txn, tasks.get_lane(txn, "fetch", peer))):
            fetch = SERIES_FETCHES.get(txn, task.subject)
            if fetch and (sources := list_reachable_sources(txn, settings, fetch.sender)):
                tasks.move_task(txn, task, sources[0])


def _record_attempt(
    txn: Txn,
    settings: Settings,
    task: tasks.Task,
    claimed: PendingSeriesFetch,
    error: Exception | None,
) -> None:
    """Record an attempt to which the peer responded. `claimed` is the row from before it."""
    study_uid, peer = task.subject, task.peer
    tasks.record_response(txn, task)
    fetch = SERIES_FETCHES.get(txn, study_uid)
    partial_uids = triggers.list_partial_series(txn, fetch) if fetch else []
    if fetch and (fetch.waiting or partial_uids):  # the study job ends it once complete
        # Only the peer that sent part of a series can confirm that the rest is unavailable.
        instances = (row for uid in partial_uids for row in catalogue.list_instances(txn, uid))
        has_sent_part = any(instance.source == peer for instance in instances)
        is_interrupted = isinstance(error, client.ConnectionLostError)
        event = Event.FETCH_INCOMPLETE if partial_uids else Event.FETCH_REFUSED
        if is_interrupted or (claimed.is_resuming and not has_sent_part):
            event = Event.FETCH_INTERRUPTED
        advance_fetch(txn, study_uid, event)
        message = f"{peer} has sent what it holds, and a mark still waits"
        tasks.record_task_failure(txn, task, describe_error(error) if error else message)
        if not (is_interrupted or has_sent_part) or task.failure_count >= _MAX_RESUMPTIONS:
            sources = settings.list_fetch_sources(fetch.sender)
            tasks.move_task(txn, task, sources[(sources.index(peer) + 1) % len(sources)])
        tasks.wake_study_tasks(txn, study_uid)
    else:
        advance_fetch(txn, study_uid, Event.FETCH_ENDED)
        if claimed.started_uids and settings.rules:  # answers on the partial series may change
            lesions = cases.list_study_lesions(txn, study_uid)
            mark_uids = (uid for lesion in lesions for uid in lesion.mark_uids)
            if live_uids := [uid for uid in mark_uids if triggers.LIVE_MARKS.has(txn, uid)]:
                advance_evaluation(txn, study_uid, Event.SERIES_COMPLETED, live_uids)
    if job := job_queue.find_job(txn, "study", study_uid):
        job_queue.prioritize_job(txn, job)
        if not partial_uids:
            job_queue.end_quiet_period(txn, study_uid)


def find_series_to_check(
    txn: Txn, settings: Settings, evaluation: PendingRuleEvaluation
) -> tuple[str, set[str]]:
    """Return a peer and the series to complete from it before the rules run; "" if none."""
    if not (evaluation.is_checked or SERIES_FETCHES.has(txn, evaluation.study_uid)):
        for uid in evaluation.trigger_uids:
            instance = catalogue.INSTANCES.get(txn, uid)
            peers = list_reachable_sources(txn, settings, instance.source) if instance else []
            if peers and (series_uids := _list_suspect_series(txn, evaluation)):
                return peers[0], series_uids
    return "", set()


def _list_suspect_series(txn: Txn, evaluation: PendingRuleEvaluation) -> set[str]:
    """Return the series in which a lesion reaches an end slice, or a mark is unplaced."""
    study_uid, trigger_uids = evaluation.study_uid, set(evaluation.trigger_uids)
    series_uids = set()
    for lesion in cases.list_study_lesions(txn, study_uid):
        if not trigger_uids.isdisjoint(lesion.mark_uids):
            stacks = cases.list_series_stacks(txn, lesion.case.series_uid)
            end_images = (stack.slices[end].image for stack in stacks for end in (0, -1))
            if any(image in lesion.case.images for image in end_images):
                series_uids.add(lesion.case.series_uid)
    candidates = dict.fromkeys(catalogue.SERIES_BY_STUDY.list_members(txn, study_uid), "")
    has_instance = partial(catalogue.INSTANCES_BY_SERIES.has, txn)
    for uid in trigger_uids:
        is_placed = study_uid in (triggers.LIVE_MARKS.get(txn, uid) or ())
        if not is_placed and (annotation := cases.ANNOTATIONS.get(txn, uid)):
            for target in (mark.target for mark in annotation.marks):
                if target.series_uid or target.image_uids:
                    series_uids.update(find_target_series(target, candidates, has_instance))
    return series_uids & candidates.keys()


def complete_series(node: Node, ae_title: str, study_uid: str, series_uids: set[str]) -> None:
    """Fetch what `ae_title` has beyond the stored part of each series. A failure is only logged."""
    for series_uid in sorted(series_uids):
        try:
            if RemoteSeries(node, ae_title, study_uid, series_uid).may_have_more_instances():
                fetch_series(node, ae_title, study_uid, series_uid)
        except Exception as error:
            logger.warning("Series %s may be incomplete: %s", series_uid, describe_error(error))
    with node.store.write() as txn:
        if job := job_queue.find_job(txn, "study", study_uid):
            job_queue.prioritize_job(txn, job)
            if not job.live:  # else more instances are arriving
                job_queue.end_quiet_period(txn, study_uid)
        advance_evaluation(txn, study_uid, Event.SERIES_CHECKED)
