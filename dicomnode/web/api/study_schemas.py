"""The JSON of a study: its row in a list, its cases and stacks, and their de-identified form."""

from dataclasses import replace
from typing import Literal

from pydantic import BaseModel, Field

from dicomnode.imaging.model import Stack
from dicomnode.labels.lesion_reviews import list_dismissed_marks
from dicomnode.labels.privacy import redact_text, remove_identifiers
from dicomnode.models import Label
from dicomnode.search import browse
from dicomnode.search.methods import list_case_methods
from dicomnode.search.summary import LabelledCase, summarise_case
from dicomnode.storage import cases, job_queue
from dicomnode.storage.case_codes import CODE_BY_STUDY
from dicomnode.storage.case_labels import get_label
from dicomnode.storage.catalogue import SERIES, STUDIES, Study, compute_age_years
from dicomnode.storage.conflicts import CONFLICT_MESSAGES, Conflict, ConflictCause, list_conflicts
from dicomnode.storage.diagnostics import get_diagnostics
from dicomnode.storage.tables import Txn
from dicomnode.storage.user_labels import DIAGNOSES
from dicomnode.util.errors import NotFoundError
from dicomnode.web.api.slices import find_paired_pet
from retrieval.geometry import Point


class StoredCase(LabelledCase):
    id: int
    methods: list[str] = Field(description="The indexed methods that apply, the default first")


class ConflictRow(BaseModel):
    id: str
    study: str
    cause: ConflictCause
    cause_text: str
    object_count: int
    senders: list[str]
    stored_patient_id: str
    claimed_patient_ids: list[str] = Field(description="If any, the study's patient is disputed")


class StudyRow(BaseModel):
    study: str
    attributes: dict[str, str]
    age: int | None = Field(description="In years, at the time of the study")
    case_code: str | None
    lesion_count: int
    has_petct: bool
    labels: list[Label]
    pending: bool = Field(description="It has yet to be indexed")


class StackGeometry(BaseModel):
    series: str
    phase: int
    phases: int = Field(description="How many stacks the series holds")
    modality: Literal["CT", "PT"]
    number: str
    description: str
    rows: int
    columns: int
    orientation: list[float] = Field(description="As ImageOrientationPatient")
    pixel_spacing: tuple[float, float] = Field(description="Between rows, between columns")
    thickness_mm: float
    positions: list[Point] = Field(description="The centre of each slice's first pixel")
    images: list[str] = Field(description="Each slice's SOP Instance UID")
    pet_series: str | None = Field(description="The PET that can be laid over this CT")


class StudyWithCases(StudyRow):
    lesions: list[StoredCase] = Field(description="Largest first")
    petct: StoredCase | None
    diagnosis: str | None = Field(description="Of the whole study")


class DismissedMarkRow(BaseModel):
    id: str = Field(description="For `POST /api/studies/{study}/overrule`")
    reason: str


class StudyDetail(StudyWithCases):
    detections: list[StoredCase] = Field(description="The unconfirmed lesions, largest first")
    dismissed_marks: list[DismissedMarkRow] = Field(description="The marks that are no lesion")
    stacks: list[StackGeometry]
    conflicts: list[ConflictRow]
    problems: list[str]
    remarks: list[str] = Field(description="On the whole study, such as why it is not indexed")


def require_study(txn: Txn, uid: str) -> Study:
    study = STUDIES.get(txn, uid)
    if study is None:
        raise NotFoundError("unknown UID: no such study is stored")
    return study


def get_study_label(txn: Txn, uid: str) -> Label | None:
    texts = (row.text for row in DIAGNOSES.get(txn, uid) or () if row.locator.box is None)
    return next((Label(text, "diagnosis", "study") for text in texts), None)


def create_conflict_row(conflict: Conflict) -> ConflictRow:
    message = CONFLICT_MESSAGES[conflict.cause]
    return ConflictRow(**vars(conflict), cause_text=message, object_count=len(conflict.instances))


def create_study_row(txn: Txn, study: Study) -> StudyRow:
    lesions = cases.list_study_lesions(txn, study.uid)
    labels = [get_study_label(txn, study.uid), *(get_label(txn, lesion) for lesion in lesions)]
    return StudyRow(
        study=study.uid,
        attributes=browse.get_study_attributes(txn, study, {}),
        age=compute_age_years(study),
        case_code=CODE_BY_STUDY.get(txn, study.uid),
        lesion_count=len(lesions),
        has_petct=bool(cases.get_study_case_ids(txn, study.uid).petct),
        labels=list(dict.fromkeys(filter(None, labels))),
        pending=job_queue.find_job(txn, "study", study.uid) is not None,
    )


def create_study_cases(txn: Txn, study: Study) -> StudyWithCases:
    case_ids, diagnosis = cases.get_study_case_ids(txn, study.uid), get_study_label(txn, study.uid)
    return StudyWithCases(
        **dict(create_study_row(txn, study)),
        lesions=[_create_stored_case(txn, case_id) for case_id in case_ids.lesions],
        petct=_create_stored_case(txn, case_ids.petct[0]) if case_ids.petct else None,
        diagnosis=diagnosis.text if diagnosis else None,
    )


def create_study_detail(txn: Txn, study: Study) -> StudyDetail:
    stacks = cases.list_study_stacks(txn, study.uid)
    notes = get_diagnostics(txn, f"study {study.uid}")
    case_ids = cases.get_study_case_ids(txn, study.uid)
    dismissed = list_dismissed_marks(txn, study.uid)
    geometries = [_create_geometry(txn, stack, stacks) for stack in stacks]
    return StudyDetail(
        **dict(create_study_cases(txn, study)),
        stacks=sorted(geometries, key=lambda s: (s.modality, s.number.zfill(12), s.phase)),
        detections=[_create_stored_case(txn, case_id) for case_id in case_ids.detections],
        dismissed_marks=[DismissedMarkRow(id=uid, reason=mark.reason) for uid, mark in dismissed],
        conflicts=list(map(create_conflict_row, list_conflicts(txn, study.uid))),
        problems=[note.text for note in notes if note.problem],
        remarks=[note.text for note in notes if not note.problem and note.uid == study.uid],
    )


def deidentify_study(detail: StudyDetail, study: Study) -> StudyDetail:
    """Return `detail` with only what a comparison displays."""
    redacted = detail.model_copy(update={"problems": [], "remarks": [], "conflicts": []})
    redacted.attributes = {"PatientSex": study.attributes.get("PatientSex", "")}
    redacted.labels = [redact_label(label, study) for label in detail.labels]
    redacted.diagnosis = detail.diagnosis and redact_text(detail.diagnosis, study)
    redacted.lesions = [deidentify_case(lesion, study) for lesion in detail.lesions]
    redacted.detections = [deidentify_case(lesion, study) for lesion in detail.detections]
    redacted.petct = detail.petct and deidentify_case(detail.petct, study)
    redacted.stacks = [stack.model_copy() for stack in detail.stacks]
    for stack in redacted.stacks:
        stack.description = remove_identifiers(stack.description, study, is_term=True)
    return redacted


def deidentify_case[T: LabelledCase](case: T, study: Study) -> T:
    """Return `case` with its label redacted, and of its patient only the sex."""
    attributes = {"PatientSex": study.attributes.get("PatientSex", "")}
    label = case.label and redact_label(case.label, study)
    return case.model_copy(update={"attributes": attributes, "label": label})


def redact_label(label: Label, study: Study) -> Label:
    return replace(label, text=redact_text(label.text, study))


def _create_stored_case(txn: Txn, case_id: int) -> StoredCase:
    indexed = cases.get_indexed_case(txn, case_id)
    summary = summarise_case(txn, indexed.case)
    label, methods = get_label(txn, indexed), list_case_methods(txn, indexed.case)
    return StoredCase(**dict(summary), id=indexed.id, label=label, methods=methods)


def _create_geometry(txn: Txn, stack: Stack, stacks: list[Stack]) -> StackGeometry:
    series, pet = SERIES.require(txn, stack.series_uid).attributes, find_paired_pet(stack, stacks)
    return StackGeometry(
        series=stack.series_uid,
        phase=stack.phase,
        phases=sum(member.series_uid == stack.series_uid for member in stacks),
        modality="CT" if stack.modality == "CT" else "PT",
        number=series.get("SeriesNumber", ""),
        description=series.get("SeriesDescription", ""),
        rows=stack.rows,
        columns=stack.columns,
        orientation=list(stack.orientation),
        pixel_spacing=stack.pixel_spacing,
        thickness_mm=stack.thickness_mm,
        positions=[member.position for member in stack.slices],
        images=[member.image.sop_instance_uid for member in stack.slices],
        pet_series=pet.series_uid if pet else None,
    )
