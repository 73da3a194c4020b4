"""The study job: passes all stored data of a study to a worker, and stores the resulting cases.

The result depends on what is stored and not on arrival order, so any change to a study (a late
image, a corrected report, a rejection note) runs this one job again.
"""

from dataclasses import replace

from dicomnode.imaging.model import Diagnostic
from dicomnode.indexing.context import JobContext, StudyChange
from dicomnode.indexing.detection_job import schedule_detection
from dicomnode.indexing.report_jobs import link_study
from dicomnode.indexing.study_input import collect_study_input
from dicomnode.indexing.worker_tasks import describe_study
from dicomnode.storage.annotation_index import update_annotation_studies
from dicomnode.storage.calipers import adopt_waiting_calipers
from dicomnode.storage.case_codes import assign_case_code
from dicomnode.storage.cases import get_study_case_ids
from dicomnode.storage.catalogue import STUDIES
from dicomnode.storage.detections import list_detections
from dicomnode.storage.job_queue import Job, JobCommit, enqueue_job
from dicomnode.storage.study_results import store_study_result
from dicomnode.storage.tables import Txn


def run_study_job(context: JobContext, job: Job) -> JobCommit:
    store, study_uid = context.node.store, job.subject
    with store.read() as txn:
        study = collect_study_input(store, context.node.indexes, txn, study_uid)
    if (descriptors := context.detected_descriptors.pop(study_uid, None)) is not None:
        study = replace(
            study, descriptors=study.descriptors | descriptors, are_detections_described=True
        )
    result = context.workers.call(describe_study, study)

    def commit(txn: Txn) -> list[Diagnostic]:
        previous_ids = get_study_case_ids(txn, study_uid)
        indexes = context.node.indexes.open_active(txn)
        diagnostics = store_study_result(txn, indexes, study_uid, result)
        if STUDIES.has(txn, study_uid):
            assign_case_code(store, txn, study_uid)
        update_annotation_studies(txn, study_uid, study.annotations)
        adopt_waiting_calipers(txn, study_uid, study.known_uids)
        schedule_detection(store, txn, context.node.settings.detection, study_uid)
        if list_detections(txn, study_uid) != study.detections:  # they were stored meanwhile
            enqueue_job(txn, "study", study_uid, triggers_rules=False)
        change = StudyChange(study.annotations, previous_ids, diagnostics)
        context.listener.after_study_stored(txn, job, change)
        link_study(txn, study_uid)
        return diagnostics

    return commit
