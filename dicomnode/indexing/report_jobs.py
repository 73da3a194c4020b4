"""The pipeline's work on reports: reading DICOM reports, and linking after a change."""

from pathlib import Path

from dicomnode.imaging.model import Diagnostic
from dicomnode.indexing.context import JobContext
from dicomnode.indexing.patient_merges import apply_merges
from dicomnode.jobs.instance_reader import InstanceReader
from dicomnode.labels.label_rows import apply_pending_labels
from dicomnode.labels.linking import link_reports, link_studies
from dicomnode.reports.model import ReportBatch
from dicomnode.storage import report_links, reports
from dicomnode.storage.catalogue import INSTANCES, STUDIES
from dicomnode.storage.job_queue import Job, JobCommit
from dicomnode.storage.reports import StoredReport
from dicomnode.storage.store import Store
from dicomnode.storage.tables import Txn
from dicomnode.tracks.assembly import update_tracks
from retrieval.errors import InputError
from retrieval.index.batches import run_in_batches


def link_study(txn: Txn, study_uid: str) -> None:
    """Apply the merges, label rows and reports that a new or changed study may have awaited.

    Tracks are rebuilt before the rest, since an outcome holds for a whole track.
    """
    apply_merges(txn, study_uid)
    tracked_uids = update_tracks(txn, study_uid)
    apply_pending_labels(txn, study_uid)
    link_studies(txn, [study_uid, *sorted(tracked_uids)])


def run_link_job(context: JobContext, job: Job) -> JobCommit:
    def commit(txn: Txn) -> list[Diagnostic]:
        link_study(txn, job.subject)
        return []

    return commit


def read_stored_report(reader: InstanceReader, uid: str) -> ReportBatch:
    """Read instance `uid`, in a worker. Raises InputError if it is corrupt or over a limit."""
    from dicomnode.reports.dicom_reader import read_dicom_report  # only workers load it

    reader.check_limits(uid)
    return read_dicom_report(reader.read_dataset(uid))


def prepare_instance_report(context: JobContext, reader: InstanceReader, uid: str) -> JobCommit:
    """Read the text SR or document `uid`, and return the commit that stores its report."""
    batch, diagnostics = ReportBatch(), []
    try:
        batch = context.workers.call(read_stored_report, reader, uid)
    except InputError as error:
        diagnostics.append(Diagnostic(uid, f"its text could not be read: {error}", problem=True))

    def commit(txn: Txn) -> list[Diagnostic]:
        instance = INSTANCES.get(txn, uid)
        if not (instance and batch.reports):
            report_links.remove_instance_report(txn, uid)
            return diagnostics
        earlier_ids = reports.list_report_ids(txn, "instance", uid)  # which keep their decisions
        report_id = earlier_ids[0] if earlier_ids else reports.allocate_report_id(txn)
        stored = StoredReport(report_id, batch.reports[0], instance.source, uid)
        report_links.unlink_report(txn, report_id)
        reports.put_report(txn, stored)
        link_reports(txn, [stored])
        return diagnostics

    return commit


def apply_vocabulary_setting(store: Store, extension_path: Path | None) -> None:
    """Store the site's vocabulary. If it or the release's has changed, link every study again."""
    from dicomnode.reports.vocabulary import parse_vocabulary, read_extension

    extension = read_extension(extension_path) if extension_path else ""
    with store.read() as txn:
        is_unchanged = extension == reports.get_vocabulary_extension(txn)
        linked_version = reports.VOCABULARY.get(txn, "version")
    if is_unchanged and linked_version is None:  # no report has been read yet
        return
    if (version := parse_vocabulary(extension).version) != linked_version:
        with store.write() as txn:
            reports.set_vocabulary(txn, "extension", extension)
        study_uids = (study.uid for study in STUDIES.scan_values(store.read))
        run_in_batches(store.write_batch, study_uids, report_links.enqueue_linking)
        with store.write() as txn:
            reports.set_vocabulary(txn, "version", version)
