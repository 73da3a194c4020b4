"""The detection job: stores a study's candidates, which its study job then indexes."""

import hashlib
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial

from dicomnode.imaging.model import Diagnostic
from dicomnode.indexing.context import JobContext
from dicomnode.indexing.detection_series import list_input_stacks
from dicomnode.indexing.study_input import collect_study_input
from dicomnode.indexing.voxels import has_evicted_slices
from dicomnode.indexing.worker_tasks import detect_study
from dicomnode.jobs.instance_reader import InstanceReader
from dicomnode.settings.sections import DetectionSettings, WorkingHours
from dicomnode.storage import cases, job_queue
from dicomnode.storage.catalogue import STUDIES
from dicomnode.storage.detections import DETECTIONS, StudyDetections, put_detections
from dicomnode.storage.job_queue import Job, JobCommit
from dicomnode.storage.patients import COLLECTION_ISSUER_PREFIX, get_identity
from dicomnode.storage.report_links import enqueue_linking
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Txn
from dicomnode.storage.tracks import list_track_edits
from dicomnode.tracks.planning import list_patient_studies
from retrieval.detection import DETECTOR_VERSION
from retrieval.errors import InputError


def run_detection_job(context: JobContext, job: Job) -> JobCommit:
    node, study_uid = context.node, job.subject
    store, settings = node.store, node.settings.detection

    def reschedule(txn: Txn) -> list[Diagnostic]:
        schedule_detection(store, txn, settings, study_uid)
        return []

    if not settings.enabled or compute_delay_seconds(settings):
        return reschedule
    with store.read() as txn:
        if not (digest := _find_new_input(store, txn, study_uid)):
            return lambda _: []
        study = collect_study_input(store, node.indexes, txn, study_uid)
        edits = list_track_edits(txn, (s.uid for s in list_patient_studies(txn, study_uid)))
    # A detection that a user has joined or split is kept like one with a label.
    edited = (locator for edit in edits for locator in (edit.first, edit.second))
    study = replace(study, labelled=(*study.labelled, *edited))
    if not all(series.assembly for series in study.series):
        return lambda _: []  # more images have arrived, and their study job enqueues this again
    try:
        result, descriptors = context.workers.call(detect_study, study)
    except InputError as error:  # a repetition would fail too, until the images are sent again
        problem = Diagnostic(study_uid, f"it is not searched for lesions: {error}", problem=True)
        return partial(_report_problem, problem)

    def commit(txn: Txn) -> list[Diagnostic]:
        if not STUDIES.has(txn, study_uid):
            return []
        row = StudyDetections(DETECTOR_VERSION, digest, result.detections, result.series_uid)
        put_detections(txn, study_uid, row, result.analyses)
        if result.detections == study.detections:
            enqueue_linking(txn, study_uid)  # a report's mentions wait for this job
            return []
        context.detected_descriptors[study_uid] = descriptors
        if not job_queue.find_job(txn, "study", study_uid):  # a running one checks for itself
            job_queue.enqueue_job(txn, "study", study_uid, triggers_rules=False)
        return []

    return commit


def _report_problem(problem: Diagnostic, txn: Txn) -> list[Diagnostic]:
    enqueue_linking(txn, problem.uid)
    return [problem]


def schedule_detection(store: Store, txn: Txn, settings: DetectionSettings, study_uid: str) -> None:
    """Enqueue a study's detection job, unless its detections are current or it needs none."""
    if not settings.enabled or job_queue.find_job(txn, "detection", study_uid):
        return
    if _find_new_input(store, txn, study_uid):
        delay_seconds = compute_delay_seconds(settings)
        job_queue.enqueue_job(
            txn, "detection", study_uid, delay_seconds=delay_seconds, triggers_rules=False
        )


def compute_delay_seconds(settings: DetectionSettings) -> float:
    """Return the time until `settings.hours` next allows detection."""
    hours, now = WorkingHours.parse(settings.hours), datetime.now()
    start = now
    while not hours.includes(start):
        start = start.replace(second=0, microsecond=0) + timedelta(minutes=1)
    return (start - now).total_seconds()


def _find_new_input(store: Store, txn: Txn, study_uid: str) -> str:
    """Return a digest of the stacks to detect in; "" if that has been done, or cannot be.

    Evicted images are not fetched for it: a backfill does that, at its own rate.
    """
    study = STUDIES.get(txn, study_uid)
    if study is None or get_identity(study).issuer.startswith(COLLECTION_ISSUER_PREFIX):
        return ""
    stacks = list_input_stacks(cases.list_study_stacks(txn, study_uid))
    digests = (cases.ASSEMBLED_SERIES.require(txn, s.series_uid).input_digest for s in stacks)
    digest = hashlib.sha256(" ".join(sorted(set(digests))).encode()).hexdigest()[:24]
    stored = DETECTIONS.get(txn, study_uid) or StudyDetections("", "")
    if not stacks or (stored.version, stored.input_digest) == (DETECTOR_VERSION, digest):
        return ""
    reader = InstanceReader.from_stacks(store, txn, *stacks)
    evicted = [stack for stack in stacks if has_evicted_slices(stack, reader)]
    used_uids = {stored.series_uid, *(detection.series_uid for detection in stored.detections)}
    is_local = len(evicted) < len(stacks) and used_uids.isdisjoint(s.series_uid for s in evicted)
    return digest if is_local else ""
