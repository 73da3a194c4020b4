"""The tracking job: looks in one study for the confirmed lesions of its patient's other studies."""

from dicomnode.imaging.model import Diagnostic
from dicomnode.indexing.context import JobContext
from dicomnode.indexing.report_jobs import link_study
from dicomnode.indexing.worker_tasks import search_lesions
from dicomnode.jobs.instance_reader import InstanceReader
from dicomnode.storage import cases, tracks
from dicomnode.storage.job_queue import Job, JobCommit
from dicomnode.storage.stored_marks import set_stored_marks
from dicomnode.storage.tables import Txn
from dicomnode.storage.tracks import StudyPairSearches, TrackSearch
from dicomnode.tracks import planning
from dicomnode.tracks.assembly import MARK_ORIGIN, create_track_mark
from dicomnode.util.grouping import group_by


def run_tracking_job(context: JobContext, job: Job) -> JobCommit:
    store, study_uid = context.node.store, job.subject
    with store.read() as txn:
        missing = [
            (search, cases.get_stack(txn, search.source.series_uid, search.source.phase))
            for search in _plan_searches(txn, study_uid)
            if search.result is None
        ]
        targets = planning.list_target_stacks(txn, study_uid)
        stacks = (*targets, *(stack for _, stack in missing))
        reader = InstanceReader.from_stacks(store, txn, *stacks) if missing else None
    results = context.workers.call(search_lesions, missing, targets, reader) if reader else []

    def commit(txn: Txn) -> list[Diagnostic]:
        studies = planning.list_patient_studies(txn, study_uid)
        if studies and not planning.is_awaiting_rebuild(txn, study_uid, studies):
            _store_results(txn, study_uid, {result.key: result for result in results})
            link_study(txn, study_uid)
        return []

    return commit


def _plan_searches(txn: Txn, study_uid: str) -> list[planning.PlannedSearch]:
    return planning.plan_searches(txn, study_uid, planning.list_patient_studies(txn, study_uid))


def _store_results(txn: Txn, study_uid: str, new_results: dict[str, TrackSearch]) -> None:
    """Plan again, so that no result is stored of a lesion that has changed or gone meanwhile."""
    results = [
        (search.source.study_uid, result)
        for search in _plan_searches(txn, study_uid)
        if (result := new_results.get(search.key, search.result))
    ]
    rows = [
        StudyPairSearches(study_uid, group[0][0], tuple(result for _, result in group))
        for group in group_by(results, lambda item: item[0])
    ]
    tracks.set_target_searches(txn, study_uid, rows)
    marks = (create_track_mark(study_uid, result) for _, result in results if result.mark_mm)
    set_stored_marks(txn, study_uid, MARK_ORIGIN, marks)
