"""The annotation job: reads the marks of an SR, SEG, RTSTRUCT, presentation state or KOS."""

from dicomnode.annotations.model import Annotation
from dicomnode.dicom.sop_classes import DOCUMENT_CLASSES, TEXT_REPORT_CLASSES
from dicomnode.imaging.model import Diagnostic
from dicomnode.indexing.context import JobContext
from dicomnode.indexing.report_jobs import prepare_instance_report
from dicomnode.jobs.instance_reader import InstanceReader
from dicomnode.storage.annotation_index import add_annotation
from dicomnode.storage.catalogue import INSTANCES
from dicomnode.storage.job_queue import Job, JobCommit
from dicomnode.storage.report_links import enqueue_linking
from dicomnode.storage.reports import list_report_ids
from dicomnode.storage.tables import Txn
from retrieval.errors import InputError


def run_annotation_job(context: JobContext, job: Job) -> JobCommit:
    with context.node.store.read() as txn:
        if (instance := INSTANCES.get(txn, job.subject)) is None:
            return lambda _: []
        reader = InstanceReader.from_instances(context.node.store, txn, [instance])
    if instance.sop_class_uid in DOCUMENT_CLASSES:
        return prepare_instance_report(context, reader, job.subject)
    annotation = context.workers.call(read_stored_annotation, reader, job.subject)
    is_text = instance.sop_class_uid in TEXT_REPORT_CLASSES and annotation.study_uid
    commit_report = prepare_instance_report(context, reader, job.subject) if is_text else None

    def commit(txn: Txn) -> list[Diagnostic]:
        context.listener.before_annotation_stored(txn, job, annotation)
        add_annotation(txn, annotation, job.live, job.triggers_rules)
        for uid in annotation.rejects:  # a report's rejection changes no study's marks
            if list_report_ids(txn, "instance", uid):
                enqueue_linking(txn, INSTANCES.require(txn, uid).study_uid)
        return [*annotation.notes, *(commit_report(txn) if commit_report else ())]

    return commit


def read_stored_annotation(reader: InstanceReader, uid: str) -> Annotation:
    """Read instance `uid`. One that exceeds a size limit is not parsed, and gives a diagnostic."""
    from dicomnode.annotations.reader import read_annotation  # only workers load it

    try:
        reader.check_limits(uid)
    except InputError as error:
        problem = Diagnostic(uid, f"could not read the object: {error}", problem=True)
        return Annotation(uid, "", notes=(problem,))
    return read_annotation(reader.read_dataset(uid))
