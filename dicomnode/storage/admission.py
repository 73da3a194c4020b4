"""Adds a received instance to the catalogue and enqueues its jobs, or quarantines it."""

from collections.abc import Collection
from functools import partial
from math import inf
from typing import Literal

from msgspec.structs import replace
from pydicom import Dataset

from dicomnode.dicom.provenance import is_answer_object
from dicomnode.dicom.sop_classes import ANNOTATION_CLASSES, DOCUMENT_CLASSES, IMAGE_CLASSES
from dicomnode.dicom.values import get_string
from dicomnode.storage import cases, catalogue, conflicts, eviction, patients, retention, tasks
from dicomnode.storage.cases import ASSEMBLED_SERIES, STUDY_CASE_IDS, WAITING_MARKS, add_to_total
from dicomnode.storage.catalogue import INSTANCES, SERIES, STUDIES, Instance, Series, Study
from dicomnode.storage.conflicts import ConflictCause, PatientClaim, QuarantinedInstance
from dicomnode.storage.eviction import EVICTED_INSTANCES, EVICTED_TO
from dicomnode.storage.job_queue import enqueue_job
from dicomnode.storage.patients import PatientIdentity, names_other_patient
from dicomnode.storage.tables import Txn
from dicomnode.storage.triggers import LIVE_SERIES

type AdmissionOutcome = Literal["stored", "repeat", "aside"]
"""repeat: an identical copy is already stored. aside: the instance is quarantined."""

IMPORT_SOURCE = "import"
NON_DIMSE_SOURCES = (IMPORT_SOURCE, "web:", "repair")  # prefixes of `Instance.source`

_MAX_VALUE_LENGTH = 1024  # characters kept in the catalogue; the standard allows 64 for most


def admit_instance(
    txn: Txn, instance: Instance, header: Dataset, *, live: bool = False, quiet_seconds: float = 0
) -> AdmissionOutcome:
    """Catalogue an instance whose file is written, or quarantine it for a worker to compare."""
    retention.unpack_series(txn, instance.series_uid)
    stored = INSTANCES.get(txn, instance.uid)
    is_reinstated = _reinstate_if_expired(txn, instance.uid, quiet_seconds)
    if stored and stored.digest == instance.digest:
        discard_superseded_copies(txn, instance)
        if EVICTED_INSTANCES.has(txn, stored.uid):
            eviction.mark_restored(txn, stored)
            study_uid = stored.study_uid
            enqueue_job(txn, "study", study_uid, delay_seconds=quiet_seconds, triggers_rules=False)
        return "stored" if is_reinstated else "repeat"
    if stored and _replaces_evicted(txn, instance, stored):
        eviction.mark_restored(txn, stored)
        study = STUDIES.require(txn, stored.study_uid)
        if conflicts.disputes_patient(txn, study, instance.uid, get_header_identity(header)):
            patients.replace_patient(txn, study, get_patient_attributes(header))
        restored = replace(instance, source=stored.source)
        catalogue_instance(txn, restored, header, quiet_seconds=quiet_seconds)
        return "stored"
    if stored or find_conflict_cause(txn, instance, header):
        identity, serial = get_header_identity(header), add_to_total(txn, "aside", 1)
        conflicts.put_quarantined(txn, QuarantinedInstance(instance, live, None, identity, serial))
        enqueue_job(txn, "aside", instance.file, live=live)
        return "aside"
    _record_patient_claim(txn, instance, header)
    catalogue_instance(txn, instance, header, live=live, quiet_seconds=quiet_seconds)
    return "stored"


def is_new_instance(txn: Txn, uid: str) -> bool:
    """Return whether `uid` is neither stored nor withdrawn. It may be in a packed series."""
    return not (INSTANCES.has(txn, uid) or catalogue.WITHDRAWN.has(txn, uid))


def admit_siblings(txn: Txn, instances: Collection[Instance]) -> None:
    """Admit new images that differ only in UID, number and pixels from one just stored in `txn`.

    The result is that of `admit_instance` for each, but the totals are written once.
    """
    size_bytes = sum(instance.size for instance in instances)
    for instance in instances:
        INSTANCES.put(txn, instance.uid, instance)
        catalogue.INSTANCES_BY_SERIES.add(txn, instance.series_uid, instance.uid)
    series, study = (
        SERIES.require(txn, instance.series_uid),
        STUDIES.require(txn, instance.study_uid),
    )
    SERIES.put(
        txn, series.uid, replace(series, instance_count=series.instance_count + len(instances))
    )
    instance_count = study.instance_count + len(instances)
    catalogue.put_study(
        txn, replace(study, instance_count=instance_count, size=study.size + size_bytes)
    )
    add_to_total(txn, "bytes", size_bytes)


def discard_quarantined(txn: Txn, instance: Instance) -> None:
    conflicts.remove_quarantined(txn, instance)
    enqueue_job(txn, "discard", f"{instance.file} {instance.uid}")


def discard_superseded_copies(txn: Txn, latest: Instance, serial: float = inf) -> None:
    """Discard the quarantined copies that the sender of `latest` sent before `serial`.

    Only copies that await comparison go. Applied late, they would undo a later correction.
    """
    for copy in conflicts.list_quarantined_copies(txn, latest.uid):
        if copy.cause is None and copy.serial < serial and copy.instance.source == latest.source:
            discard_quarantined(txn, copy.instance)


def _reinstate_if_expired(txn: Txn, uid: str, quiet_seconds: float) -> bool:
    """Reinstate an instance that a retention-expiry note withdrew, now that it is stored again."""
    withdrawal = catalogue.WITHDRAWN.get(txn, uid)
    if not (withdrawal and withdrawal.is_expiry):
        return False
    catalogue.REINSTATED.add(txn, uid, note_uid := withdrawal.source_uid)
    catalogue.WITHDRAWN.delete(txn, uid)
    enqueue_job(txn, "annotation", note_uid, delay_seconds=quiet_seconds)  # it enqueues its studies
    return True


def _replaces_evicted(txn: Txn, received: Instance, stored: Instance) -> bool:
    """An archive may return an evicted image in another encoding, or with its own header."""
    return (
        EVICTED_INSTANCES.has(txn, stored.uid)
        and received.source == EVICTED_TO.get(txn, stored.series_uid)
        and (received.study_uid, received.series_uid) == (stored.study_uid, stored.series_uid)
        and received.sop_class_uid == stored.sop_class_uid
    )


def find_conflict_cause(txn: Txn, instance: Instance, header: Dataset) -> ConflictCause | None:
    """Return how a new instance would mix two studies or two patients; None if it would not."""
    series = SERIES.get(txn, instance.series_uid)
    if series and series.study_uid != instance.study_uid:
        return "study"
    study = STUDIES.get(txn, instance.study_uid)
    if study and study.from_images and instance.sop_class_uid in IMAGE_CLASSES:
        patient = get_patient_key(header)
        if names_other_patient(PatientIdentity(*patient), PatientIdentity(*study.patient)):
            merged = patients.resolve_merges(txn, get_header_identity(header))
            return (
                None if patients.are_compatible(merged, patients.get_identity(study)) else "patient"
            )
    return None


def _record_patient_claim(txn: Txn, instance: Instance, header: Dataset) -> None:
    """If a PACS forwards only marks, the next mark is the only evidence of a patient merge."""
    if not (study := STUDIES.get(txn, instance.study_uid)) or is_answer_object(header):
        return
    if not conflicts.disputes_patient(txn, study, instance.uid, get_header_identity(header)):
        return
    if study.from_images and instance.sop_class_uid in ANNOTATION_CLASSES:
        claim = PatientClaim(instance.uid, instance.source, get_patient_attributes(header))
        conflicts.add_patient_claim(txn, study.uid, claim)
    elif instance.sop_class_uid in IMAGE_CLASSES and instance.source.startswith(NON_DIMSE_SOURCES):
        # Images from a peer supersede the report. Imported files may be older than it.
        report = next(catalogue.iterate_study_instances(txn, study.uid))
        claim = PatientClaim(report.uid, report.source, catalogue.select_patient(study.attributes))
        conflicts.add_patient_claim(txn, study.uid, claim)


def catalogue_instance(
    txn: Txn,
    instance: Instance,
    header: Dataset,
    *,
    live: bool = False,
    quiet_seconds: float = 0,
    triggers_rules: bool = True,
) -> None:
    """Catalogue a new instance, or the correction of a stored one, and enqueue its jobs.

    A correction leaves the study's patient unchanged. The study's job waits `quiet_seconds`.
    """
    is_image = instance.sop_class_uid in IMAGE_CLASSES
    retention.unpack_series(txn, instance.series_uid)
    previous = INSTANCES.get(txn, instance.uid)
    series = SERIES.get(txn, instance.series_uid)
    study = STUDIES.get(txn, instance.study_uid) or Study(instance.study_uid, {}, False)
    if series is None or previous:
        instance_count = series.instance_count if series else 0
        attributes = get_attributes(header, catalogue.SERIES_KEYWORDS)
        series = Series(instance.series_uid, study.uid, attributes, instance_count)
        study = _merge_attributes(study, header, is_image, previous is not None)
        eviction.enqueue_for_eviction(txn, series.uid)
    elif is_image and not study.patient[0] and get_string(header, "PatientID"):
        study = _merge_attributes(study, header, is_image, is_correction=False)
    catalogue.put_instance(txn, instance, series, study)
    add_to_total(txn, "bytes", instance.size - (previous.size if previous else 0))
    if is_answer_object(header) and not WAITING_MARKS.has(txn, study.uid):  # no mark refers to it
        return
    if is_image and live:
        LIVE_SERIES.put(txn, series.uid, True)
    enqueue = partial(enqueue_job, txn, triggers_rules=triggers_rules)
    if instance.sop_class_uid in ANNOTATION_CLASSES | DOCUMENT_CLASSES:
        enqueue("annotation", instance.uid, live=live)
    elif is_image or study.from_images or "Rows" in instance.attributes:  # a mark may wait for it
        enqueue("study", study.uid, live=live and is_image, delay_seconds=quiet_seconds)


def mark_repaired(txn: Txn, instance: Instance, quiet_seconds: float) -> None:
    """Invalidate what was derived from a corrupt file that has just been rewritten."""
    stored = INSTANCES.require(txn, instance.uid)
    series, study = SERIES.require(txn, stored.series_uid), STUDIES.require(txn, stored.study_uid)
    catalogue.put_instance(txn, replace(stored, size=instance.size), series, study)
    add_to_total(txn, "bytes", instance.size - stored.size)
    lift_decoder_quarantine(txn, stored)
    if assembled := ASSEMBLED_SERIES.get(txn, series.uid):  # an empty digest matches no files
        ASSEMBLED_SERIES.put(txn, series.uid, replace(assembled, input_digest=""))
    if case_ids := STUDY_CASE_IDS.get(txn, study.uid):
        STUDY_CASE_IDS.put(txn, study.uid, replace(case_ids, petct_digest=""))
    if stored.sop_class_uid in ANNOTATION_CLASSES | DOCUMENT_CLASSES:
        enqueue_job(txn, "annotation", stored.uid)
    enqueue_job(txn, "study", study.uid, delay_seconds=quiet_seconds)


def lift_decoder_quarantine(txn: Txn, instance: Instance) -> None:
    cases.UNDECODABLE_FILES.delete(txn, instance.file)
    for task in tasks.list_study_tasks(txn, instance.study_uid):
        if task.kind == "decode" and task.subject.startswith(instance.file):
            tasks.remove_task(txn, task.kind, task.subject)


def _merge_attributes(study: Study, header: Dataset, is_image: bool, is_correction: bool) -> Study:
    """Return `study` updated from `header`. Images take precedence over other instances."""
    if study.from_images and not is_image:
        return study
    received = get_attributes(header, catalogue.PATIENT_KEYWORDS + catalogue.STUDY_KEYWORDS)
    if is_image and not study.from_images:
        return replace(study, attributes=received, from_images=True)
    if is_correction and study.patient[0]:
        return replace(study, attributes=catalogue.with_patient(received, study.attributes))
    return replace(study, attributes=received if is_correction else received | study.attributes)


def get_attributes(header: Dataset, keywords: tuple[str, ...]) -> catalogue.Attributes:
    return {key: text[:_MAX_VALUE_LENGTH] for key in keywords if (text := get_string(header, key))}


def get_patient_attributes(header: Dataset) -> catalogue.Attributes:
    return get_attributes(header, catalogue.PATIENT_KEYWORDS)


def get_patient_key(header: Dataset) -> tuple[str, str]:
    """Return what `Study.patient` is for a study of this header."""
    return get_string(header, "PatientID"), get_string(header, "IssuerOfPatientID")


def get_header_identity(header: Dataset) -> PatientIdentity:
    return PatientIdentity.from_attributes(get_patient_attributes(header))
