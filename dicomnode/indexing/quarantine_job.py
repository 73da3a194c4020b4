"""The quarantine ("aside") job: compares a quarantined instance with the catalogued one.

The same instance in another encoding is a duplicate. A decodable copy replaces an undecodable one.
The same content under a changed header, from a sender that may correct it, is a correction.
Anything else stays quarantined, as a conflict.
"""

from typing import Literal

import numpy as np
from msgspec.structs import replace
from pydicom import Dataset
from pydicom.datadict import keyword_for_tag

from dicomnode.dicom.decoder import decode_pixel_array
from dicomnode.dicom.header import split_file_meta
from dicomnode.dicom.provenance import is_answer_object
from dicomnode.dicom.sop_classes import IMAGE_CLASSES
from dicomnode.dicom.truncation import check_complete_encoding
from dicomnode.dicom.values import ElementKey, get_items, get_strings
from dicomnode.imaging.model import Diagnostic
from dicomnode.indexing.context import JobContext
from dicomnode.jobs.instance_reader import InstanceReader
from dicomnode.node import Node
from dicomnode.settings import Settings
from dicomnode.storage import admission, conflicts, eviction, intake, patients, retention, tasks
from dicomnode.storage.catalogue import (
    INSTANCES,
    PATIENT_KEYWORDS,
    STUDIES,
    Instance,
    Study,
    find_instance,
)
from dicomnode.storage.conflicts import QUARANTINE, QuarantinedInstance, iterate_quarantined
from dicomnode.storage.eviction import EVICTED_TO, mark_restored
from dicomnode.storage.job_queue import Job, JobCommit, enqueue_job
from dicomnode.storage.patients import PatientIdentity, names_other_patient
from dicomnode.storage.report_links import enqueue_linking
from dicomnode.storage.tables import Txn
from retrieval.errors import ReportableError

type CopyDifference = Literal["nothing", "header", "content", "repair"]
"""repair: the stored copy is corrupt, truncated or undecodable, and the new one is not."""

# The content of an instance without pixel data; all other attributes are its header.
_CONTENT_KEYWORDS = {"ContentSequence", "ROIContourSequence", "GraphicAnnotationSequence"}
_CONTENT_KEYWORDS |= {"EncapsulatedDocument", "WaveformSequence"}
# What a PACS changes when it merely compresses or decompresses an object.
_ENCODING_KEYWORDS = {"PixelData", "PlanarConfiguration", "LossyImageCompression"}
_ENCODING_KEYWORDS |= {"DerivationDescription", "DerivationCodeSequence"}
_ENCODING_KEYWORDS |= {"SpecificCharacterSet", "DataSetTrailingPadding"}


def compare_copies(
    stored_reader: InstanceReader, incoming_reader: InstanceReader, uid: str, is_corrupt: bool
) -> CopyDifference:
    """Compare two copies of `uid`, in a worker. `is_corrupt`: the stored one fails its digest."""
    try:
        incoming = incoming_reader.read_dataset(uid)
    except ReportableError:
        return "content"
    try:
        stored = stored_reader.read_dataset(uid)
    except ReportableError:
        stored = None
    if stored is None or is_corrupt or _is_truncated(stored_reader, incoming_reader, uid):
        is_decodable = "PixelData" not in incoming or _try_decode(incoming) is not None
        return "repair" if is_decodable else "content"
    if stored.get("PixelData") != incoming.get("PixelData"):
        stored_pixels, incoming_pixels = _try_decode(stored), _try_decode(incoming)
        if incoming_pixels is None:
            return "content"
        if stored_pixels is None:
            return "repair"
        if not np.array_equal(stored_pixels, incoming_pixels):
            return "content"
    if any(_get_value(stored, key) != _get_value(incoming, key) for key in _CONTENT_KEYWORDS):
        return "content"
    return "nothing" if _get_public_values(stored) == _get_public_values(incoming) else "header"


def _is_truncated(stored_reader: InstanceReader, incoming_reader: InstanceReader, uid: str) -> bool:
    """A file that was cut between two elements is well-formed, and a prefix of the whole one."""
    (meta, encoded), (_, incoming_encoded) = (
        split_file_meta((reader.directory / reader.files[uid]).read_bytes())
        for reader in (stored_reader, incoming_reader)
    )
    try:
        check_complete_encoding(meta, encoded)
    except ReportableError:
        return True
    is_prefix = len(encoded) < len(incoming_encoded) and encoded == incoming_encoded[: len(encoded)]
    return is_prefix and "Rows" not in incoming_reader.read_header(uid)


def _try_decode(dataset: Dataset) -> np.ndarray | None:
    try:
        return decode_pixel_array(dataset)
    except MemoryError:  # which says nothing of the object
        raise
    except Exception:  # decoders fail in many ways
        return None


def _get_public_values(dataset: Dataset) -> dict[int, object]:
    """Leave out private elements, whose VR, and so whose value, an encoding may lose."""
    tags = (tag for tag in dataset.keys() if tag.element and not tag.is_private)  # noqa: SIM118
    compared = (tag for tag in tags if keyword_for_tag(tag) not in _ENCODING_KEYWORDS)
    return {int(tag): _get_value(dataset, tag) for tag in compared}


def _get_value(dataset: Dataset, key: ElementKey) -> object:
    items = [_get_public_values(item) for item in get_items(dataset, key)]
    return items or get_strings(dataset, key)


def run_quarantine_job(context: JobContext, job: Job) -> JobCommit:
    node, workers = context.node, context.workers
    with node.store.read() as txn:
        quarantined = QUARANTINE.get(txn, job.subject)
        if quarantined is None:
            return lambda _: []
        uid = quarantined.instance.uid
        series_uid = quarantined.instance.series_uid
        stored = find_instance(txn, uid, series_uid)
        is_evicted = stored is not None and eviction.is_evicted(txn, stored)
        stored_reader = InstanceReader.from_instances(node.store, txn, [stored] if stored else [])
        incoming_reader = InstanceReader.from_instances(node.store, txn, [quarantined.instance])
    difference, stored_identity = None, None
    if stored:
        is_corrupt = not is_evicted and not intake.has_valid_file(node.store, stored)
        difference = workers.call(compare_copies, stored_reader, incoming_reader, uid, is_corrupt)
        if difference == "header":
            stored_identity = admission.get_header_identity(stored_reader.read_header(uid))
    header = incoming_reader.read_header(uid)

    def commit(txn: Txn) -> list[Diagnostic]:
        retention.unpack_series(txn, stored.series_uid if stored else series_uid)
        if INSTANCES.get(txn, uid) != stored:  # it was compared with what has since been replaced
            enqueue_job(txn, "aside", job.subject, live=job.live)
        elif QUARANTINE.has(txn, job.subject):  # else a user has resolved it meanwhile
            _resolve_quarantined(
                node, txn, quarantined, header, difference, stored_identity, job.triggers_rules
            )
        return []

    return commit


def run_discard_job(context: JobContext, job: Job) -> JobCommit:
    """Delete a file that a duplicate or a correction superseded, unless it was received again."""
    file, uid = job.subject.split(" ", 1)

    def commit(txn: Txn) -> list[Diagnostic]:
        if not intake.is_file_referenced(txn, file, uid):
            context.node.store.files.remove(file)
        return []

    return commit


def _resolve_quarantined(
    node: Node,
    txn: Txn,
    quarantined: QuarantinedInstance,
    header: Dataset,
    difference: CopyDifference | None,
    stored_identity: PatientIdentity | None,
    triggers_rules: bool,
) -> None:
    """`stored_identity` is that of the stored copy's header, where the two headers differ."""
    incoming = quarantined.instance
    stored = INSTANCES.get(txn, incoming.uid)
    if stored and incoming.source == EVICTED_TO.get(txn, incoming.series_uid):
        incoming = replace(incoming, source=stored.source)  # restored from the archive
    identity, study = admission.get_header_identity(header), STUDIES.get(txn, incoming.study_uid)
    is_repair = difference == "repair"
    if is_repair and study and conflicts.disputes_patient(txn, study, incoming.uid, identity):
        # Replacing a corrupt file gives no right to change the patient.
        difference, stored_identity = "header", patients.get_identity(study)
    if stored:
        cause = _find_conflict(node.settings, stored, incoming, difference)
    else:
        cause = admission.find_conflict_cause(txn, incoming, header)
    if cause:
        conflicts.put_quarantined(txn, replace(quarantined, cause=cause, identity=identity))
    else:
        admission.discard_superseded_copies(txn, quarantined.instance, quarantined.serial)
        if difference == "nothing":
            admission.discard_quarantined(txn, incoming)
        else:
            if study and stored_identity and _corrects_patient(incoming, header, stored_identity):
                correct_patient(txn, study, admission.get_attributes(header, PATIENT_KEYWORDS))
            admitted, actor = replace(quarantined, instance=incoming), quarantined.instance.source
            admit_quarantined(node, txn, admitted, header, actor, triggers_rules)
    tasks.wake_study_tasks(txn, incoming.study_uid)


def _corrects_patient(incoming: Instance, header: Dataset, stored: PatientIdentity) -> bool:
    """Only a change between the two copies counts, since either may predate another's correction.

    A PACS that forwards marks alone corrects the study through them.
    """
    identity = admission.get_header_identity(header)
    if incoming.sop_class_uid in IMAGE_CLASSES:
        return bool(identity.patient_id) and identity != stored
    return not is_answer_object(header) and names_other_patient(identity, stored)


def admit_quarantined(
    node: Node,
    txn: Txn,
    quarantined: QuarantinedInstance,
    header: Dataset,
    actor: str,
    triggers_rules: bool = True,
) -> None:
    """Catalogue a quarantined object, in place of any with its UID in the same series."""
    incoming, quiet_seconds = quarantined.instance, node.settings.dicom.quiet_seconds
    conflicts.remove_quarantined(txn, incoming)
    retention.unpack_series(txn, incoming.series_uid)
    if stored := INSTANCES.get(txn, incoming.uid):
        mark_restored(txn, stored)
        admission.lift_decoder_quarantine(txn, stored)
        enqueue_job(txn, "discard", f"{stored.file} {stored.uid}")
        node.store.audit.record(actor, "correct", study=incoming.study_uid, instance=incoming.uid)
    admission.catalogue_instance(
        txn,
        incoming,
        header,
        live=quarantined.live,
        quiet_seconds=quiet_seconds,
        triggers_rules=triggers_rules,
    )


def correct_patient(txn: Txn, study: Study, attributes: dict[str, str]) -> None:
    """Assign a study to another patient, and compare again the objects that may name them."""
    patients.replace_patient(txn, study, attributes)
    enqueue_linking(txn, study.uid)
    if STUDIES.require(txn, study.uid).patient != study.patient:
        for quarantined in list(iterate_quarantined(txn, study.uid)):
            if quarantined.cause == "patient":
                enqueue_job(txn, "aside", quarantined.instance.file, live=quarantined.live)


def _find_conflict(
    settings: Settings, stored: Instance, incoming: Instance, difference: CopyDifference | None
) -> conflicts.ConflictCause | None:
    if (stored.study_uid, stored.series_uid) != (incoming.study_uid, incoming.series_uid):
        return "series"
    if difference == "content" or stored.sop_class_uid != incoming.sop_class_uid:
        return "content"
    if difference == "header" and not _may_correct(settings, incoming.source, stored.source):
        return "header"
    return None


def _may_correct(settings: Settings, sender: str, first_sender: str) -> bool:
    """A listed peer may correct a header, but a workstation's copy does not overrule an archive's.

    With no peers listed, any DICOM caller may correct what came by import or STOW-RS.
    """
    if sender == first_sender:
        return True
    if sender in settings.peers:
        archives = settings.list_archives()
        return sender in archives or first_sender not in archives
    is_dimse_caller = not settings.peers and not sender.startswith(admission.NON_DIMSE_SOURCES)
    return is_dimse_caller and first_sender.startswith(admission.NON_DIMSE_SOURCES)
