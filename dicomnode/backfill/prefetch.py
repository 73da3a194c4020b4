"""Polls Modality Worklist servers, and prefetches each scheduled patient's prior studies once."""

import hashlib
from collections.abc import Iterator
from contextlib import closing
from datetime import date, timedelta
from itertools import product
from operator import attrgetter

from msgspec.structs import replace
from pydicom import Dataset

from dicomnode.backfill.archives import PacsArchive, is_literal_key
from dicomnode.backfill.case_fetcher import CaseFetcher, wait_for_annotation_jobs
from dicomnode.backfill.descriptions import find_body_region
from dicomnode.backfill.listing import iterate_candidate_studies
from dicomnode.backfill.priors import fetch_prior_scans, find_patient_studies
from dicomnode.dicom.building import build_dataset
from dicomnode.dicom.values import get_date, get_items, get_string
from dicomnode.imaging.model import Diagnostic
from dicomnode.indexing.pipeline import NICENESS
from dicomnode.jobs.scheduler import TaskHandler
from dicomnode.jobs.worker_pool import WorkerPool
from dicomnode.network.client import ConnectionLostError, RequestRefusedError, connect_to_peer
from dicomnode.network.negotiation import WORKLIST_FIND
from dicomnode.node import Node
from dicomnode.routing.state_machine import request_answers
from dicomnode.settings import Settings
from dicomnode.settings.sections import WorklistSettings
from dicomnode.storage import job_queue, prefetch_requests, screening, tasks
from dicomnode.storage.admission import get_header_identity
from dicomnode.storage.diagnostics import set_diagnostics
from dicomnode.storage.prefetch_requests import PREFETCH_REQUESTS, PrefetchRequest
from dicomnode.storage.store import Store
from dicomnode.storage.tasks import Task, TaskKind
from dicomnode.util.errors import PeerError

_ANNOTATION_TIMEOUT_SECONDS = 600  # for the pipeline to read a study's marks
_RETURN_KEYWORDS = (
    *("PatientName", "PatientID", "IssuerOfPatientID", "PatientBirthDate", "PatientSex"),
    *("StudyInstanceUID", "RequestedProcedureDescription", "ConfidentialityCode"),
    "ConfidentialityConstraintOnPatientDataDescription",
)


def schedule_polls(node: Node) -> None:
    """Schedule an immediate poll of each configured worklist."""
    with node.store.write() as txn:
        for key, worklist in _get_worklists(node.settings).items():
            if task := tasks.get_task(txn, "poll", key):
                tasks.request_retry(txn, replace(task, peer=worklist.peer))
            else:
                tasks.schedule_task(txn, "poll", key, peer=worklist.peer)


def poll_worklist(node: Node, task: Task) -> None:
    store, key, today = node.store, task.subject, date.today()
    if (worklist := _get_worklists(node.settings).get(key)) is None:
        with store.write() as txn:
            prefetch_requests.sync_requests(txn, key, (), date.max, "")
            set_diagnostics(txn, f"worklist {key}", ())
            tasks.remove_task(txn, task.kind, key)
        return
    items = list(_iterate_scheduled_items(node.settings, worklist, today))
    usable = [(day, item) for day, item in items if is_literal_key(get_string(item, "PatientID"))]
    for _, item in usable:
        if screening.is_confidential(item):  # which the images may not repeat
            screening.exclude_confidential(store.exclusions, get_header_identity(item), "")
    allowed = [(day, item) for day, item in usable if not screening.is_banned(store, item)]
    requests = [_create_request(store, key, day, item) for day, item in allowed]
    remarks = []
    if invalid_count := len(items) - len(usable):
        message = "scheduled scans passed over, as their PatientID is empty or has * ? or \\"
        remarks.append(Diagnostic(worklist.peer, f"{message}: {invalid_count}"))
    with store.write() as txn:
        prefetch_requests.sync_requests(txn, key, requests, today, worklist.fetch_from)
        set_diagnostics(txn, f"worklist {key}", remarks)
        tasks.record_response(txn, task)
        interval_seconds = worklist.every_seconds
        tasks.schedule_task(
            txn, task.kind, key, peer=task.peer, delay_seconds=interval_seconds, state="waiting"
        )


def run_prefetch(node: Node, task: Task) -> None:
    with node.store.read() as txn:
        request = PREFETCH_REQUESTS.get(txn, task.subject)
    worklist = _get_worklists(node.settings).get(request.worklist_key) if request else None
    if request and worklist and task.peer == worklist.fetch_from:
        prefetch_priors(node, worklist, request)
    with node.store.write() as txn:
        if not (request and worklist):
            prefetch_requests.remove_prefetch(txn, task.subject)
        elif task.peer != worklist.fetch_from:
            tasks.move_task(txn, task, worklist.fetch_from)
        else:
            tasks.record_response(txn, task)
            prefetch_requests.complete_prefetch(txn, request.key)


PREFETCH_HANDLERS: dict[TaskKind, TaskHandler] = {"poll": poll_worklist, "prefetch": run_prefetch}


def _get_worklists(settings: Settings) -> dict[str, WorklistSettings]:
    """Return the configured worklists by key, which is a hash of their settings."""
    return {
        hashlib.sha256(worklist.model_dump_json().encode()).hexdigest()[:12]: worklist
        for worklist in settings.worklists
    }


def _iterate_scheduled_items(
    settings: Settings, worklist: WorklistSettings, today: date
) -> Iterator[tuple[date, Dataset]]:
    """Yield each item with its date. One query per day stays within a server's result limit."""
    days = (today + timedelta(offset) for offset in range(worklist.days_ahead + 1))
    with connect_to_peer(settings, worklist.peer, WORKLIST_FIND) as server:
        for day, modality in product(days, worklist.modalities):
            step = build_dataset(Modality=modality, ScheduledProcedureStepStartDate=f"{day:%Y%m%d}")
            keys = build_dataset(**dict.fromkeys(_RETURN_KEYWORDS))
            keys.ScheduledProcedureStepSequence = [step]
            for item in server.send_find(keys, WORKLIST_FIND):
                if _has_matching_step(item, modality, day):
                    yield day, item


def _has_matching_step(item: Dataset, modality: str, day: date) -> bool:
    """Some servers ignore the matching keys, and return their whole list."""
    return any(
        get_string(step, "Modality").upper() in ("", modality)
        and get_date(step, "ScheduledProcedureStepStartDate") in (None, day)
        for step in get_items(item, "ScheduledProcedureStepSequence") or [Dataset()]
    )


def _create_request(store: Store, worklist_key: str, day: date, item: Dataset) -> PrefetchRequest:
    patient = get_string(item, "PatientID"), get_string(item, "IssuerOfPatientID")
    key = f"{worklist_key} {day} {store.sign(ascii(patient).encode()).hex()[:24]}"
    birth_date, study_uid = get_date(item, "PatientBirthDate"), get_string(item, "StudyInstanceUID")
    region = find_body_region(get_string(item, "RequestedProcedureDescription"))
    sex = get_header_identity(item).sex
    return PrefetchRequest(key, day, *patient, birth_date, study_uid, sex, region == "adjacent")


def prefetch_priors(node: Node, worklist: WorklistSettings, request: PrefetchRequest) -> None:
    """Fetch, prioritise and optionally answer the prior studies of the patient in `request`."""
    store, pacs = node.store, PacsArchive(node, worklist.fetch_from)
    own, doubtful_uids = find_patient_studies(store, pacs, request.identity, request.day)
    message = "not prefetched: it may be of a scheduled patient, or of another with that ID"
    with store.write() as txn:
        for uid in doubtful_uids:
            set_diagnostics(txn, f"prefetch {uid}", [Diagnostic(uid, message)])
    # The scheduled study itself will arrive live.
    priors = {uid: study for uid, study in own.items() if uid != request.study_uid}
    failures: list[PeerError] = []
    with closing(WorkerPool(1, NICENESS)) as annotation_workers:
        for prior in sorted(iterate_candidate_studies(priors), key=attrgetter("key")):
            fetcher = CaseFetcher(
                store, pacs, annotation_workers, takes_chest_cts=node.settings.detection.enabled
            )
            try:
                fetcher.fetch_study(prior)
            except ConnectionLostError as error:
                failures.append(error)
                continue
            except RequestRefusedError as error:
                failures.append(error)
            _prioritize_studies(store, fetcher, worklist.answer and bool(node.settings.rules))
    if request.is_outside_chest:  # every chest CT has been fetched above
        fetch_prior_scans(node, pacs, priors, request.day, sites=[""])
    if failures:
        raise failures[0]


def _prioritize_studies(store: Store, fetcher: CaseFetcher, should_answer: bool) -> None:
    """Index the studies before any backfill. Rules are evaluated once all their marks are read."""

    def prioritize_jobs(kind: job_queue.JobKind, uids: set[str]) -> None:
        with store.write() as txn:
            for job in filter(None, (job_queue.find_job(txn, kind, uid) for uid in uids)):
                job_queue.prioritize_job(txn, job)

    prioritize_jobs("annotation", fetcher.annotation_uids)
    if not wait_for_annotation_jobs(store, fetcher.annotation_uids, _ANNOTATION_TIMEOUT_SECONDS):
        raise RequestRefusedError("the marks that were fetched have yet to be read")
    prioritize_jobs("study", fetcher.study_uids)
    if should_answer:
        with store.write() as txn:
            for uid in fetcher.study_uids:
                request_answers(txn, uid)
