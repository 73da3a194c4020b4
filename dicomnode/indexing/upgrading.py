"""Enqueues the studies that another release, or other detection settings, left outdated."""

import threading
from itertools import takewhile

from dicomnode.indexing.detection_job import compute_delay_seconds, schedule_detection
from dicomnode.settings.sections import DetectionSettings
from dicomnode.storage import job_queue
from dicomnode.storage.cases import get_study_case_ids
from dicomnode.storage.catalogue import STUDIES
from dicomnode.storage.detections import DETECTIONS
from dicomnode.storage.lesion_analyses import ANALYSIS_VERSION
from dicomnode.storage.store import META, Store, set_metadata
from dicomnode.storage.tables import Txn
from retrieval.detection import DETECTOR_VERSION
from retrieval.index.batches import run_in_batches

_VERSIONS_KEY = "lesion versions"


def enqueue_outdated_studies(
    store: Store, settings: DetectionSettings, stopping: threading.Event
) -> None:
    """Scan all studies once for each combination of versions. No job triggers a rule."""
    _reschedule_detection_jobs(store, settings)
    versions = f"{ANALYSIS_VERSION} {DETECTOR_VERSION if settings.enabled else ''}"
    with store.read() as txn:
        if META.get(txn, _VERSIONS_KEY) == versions:
            return

    def enqueue_study(txn: Txn, uid: str) -> None:
        ids = get_study_case_ids(txn, uid)
        if job_queue.find_job(txn, "study", uid):
            return
        if (ids.lesions or ids.detections) and ids.analysis_version != ANALYSIS_VERSION:
            job_queue.enqueue_job(txn, "study", uid, triggers_rules=False)
        elif not ((stored := DETECTIONS.get(txn, uid)) and stored.version == DETECTOR_VERSION):
            schedule_detection(store, txn, settings, uid)

    uids = [study.uid for study in STUDIES.scan_values(store.read)]
    run_in_batches(
        store.write_batch, takewhile(lambda _: not stopping.is_set(), uids), enqueue_study
    )
    if not stopping.is_set():
        with store.write() as txn:
            set_metadata(txn, _VERSIONS_KEY, versions)


def _reschedule_detection_jobs(store: Store, settings: DetectionSettings) -> None:
    """Apply `settings` to the queued detection jobs, which may date from other settings."""
    with store.read() as txn:
        jobs = job_queue.JOBS.list_by_prefix(txn, "detection ")
    delay_seconds = compute_delay_seconds(settings)

    def reschedule(txn: Txn, job: job_queue.Job) -> None:
        if job_queue.finish_job(txn, job) and settings.enabled:
            job_queue.enqueue_job(
                txn, job.kind, job.subject, delay_seconds=delay_seconds, triggers_rules=False
            )

    deferred = [job for job in jobs if job.delay_seconds or not settings.enabled]
    run_in_batches(store.write_batch, deferred, reschedule)
