"""Routes of studies: searching, details, revealing a hit's patient, and labelling."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, Field

from dicomnode.labels import diagnoses
from dicomnode.models import Label
from dicomnode.routing import listing
from dicomnode.search.resolution import get_case_by_id
from dicomnode.storage.case_codes import find_study_by_code
from dicomnode.storage.case_labels import get_label
from dicomnode.storage.catalogue import STUDIES, resolve_study_uid
from dicomnode.storage.screening import may_be_hit
from dicomnode.storage.user_labels import CaseLocator, find_lesion_at
from dicomnode.util.errors import NotFoundError
from dicomnode.web.api import schemas, study_schemas
from dicomnode.web.api.answers import PNG_RESPONSES, SizePx, build_image_response
from dicomnode.web.api.study_schemas import StudyDetail, StudyRow, StudyWithCases, require_study
from dicomnode.web.api.study_search import find_study_uids
from dicomnode.web.context import AdminContext, ReaderContext
from retrieval.errors import InputError

router = APIRouter(tags=["studies"])


class StudySearchParameters(schemas.DateRangeQuery):
    q: schemas.TextParameter = Field(
        "", description="Words of a name or label, the start of an ID, a case code or a date"
    )
    limit: int = Field(50, ge=1, le=1000)
    offset: int = Field(0, ge=0, le=10**9)


class StudyPage(BaseModel):
    studies: list[StudyRow]
    more: bool


class LabelRequest(schemas.RequestModel):
    study: str
    series: str = ""
    box: schemas.BoxCorners | None = Field(None, description="With `series`: a lesion, not a study")
    text: str = Field(description="Empty removes the diagnosis")


class LabelResponse(BaseModel):
    label: Label | None


@router.get("/studies")
def find_studies(
    parameters: Annotated[StudySearchParameters, Query()], context: ReaderContext
) -> StudyPage:
    """List studies, newest first."""
    store, end = context.store, parameters.offset + parameters.limit + 1
    uids = find_study_uids(store, parameters.q, parameters.build_date_keys(), end)
    del uids[: parameters.offset]
    with store.read() as txn:
        stored = filter(None, (STUDIES.get(txn, uid) for uid in uids[: parameters.limit]))
        rows = [study_schemas.create_study_row(txn, study) for study in stored]
    context.audit_action("find", studies=[row.study for row in rows])
    return StudyPage(studies=rows, more=len(uids) > parameters.limit)


@router.get("/studies/{study}", name="study_detail")
def get_study_detail(study: str, context: ReaderContext) -> StudyDetail:
    """Return a study's stacks, lesions and PET-CT. Any series' or object's UID names its study."""
    with context.store.read() as txn:
        study = resolve_study_uid(txn, study) or study
        detail = study_schemas.create_study_detail(txn, require_study(txn, study))
    context.audit_view(study)
    return detail


@router.get("/codes/{code}")
def resolve_case_code(code: str, context: ReaderContext) -> StudyRow:
    """Return the study that a card's case code stands for."""
    with context.store.read() as txn:
        study = STUDIES.get(txn, find_study_by_code(txn, code) or "")
        if study is None:
            raise NotFoundError("unknown case code")
        row = study_schemas.create_study_row(txn, study)
    context.audit_action("resolve", study=study.uid)
    return row


@router.post("/studies/{study}/reveal")
def reveal_identity(study: str, context: ReaderContext) -> StudyWithCases:
    """Return a hit's patient and study attributes and its whole labels. Each call is audited."""
    with context.store.read() as txn:
        stored = require_study(txn, study)
        if not may_be_hit(txn, context.store.exclusions.load(), stored):
            raise InputError("that case has since been excluded from the hits; ask again")
        cases = study_schemas.create_study_cases(txn, stored)
    context.audit_action("reveal", study=study)
    return cases


@router.get(
    "/cases/{case}/picture", name="case_picture", response_class=Response, responses=PNG_RESPONSES
)
def render_case_image(case: int, context: ReaderContext, size: SizePx = 256) -> Response:
    """Render a stored lesion or PET-CT, outlined."""
    with context.store.read() as txn:
        indexed = get_case_by_id(txn, case)
    return build_image_response(context, size, indexed.case)


@router.put("/label", name="set_label")
def put_label(body: LabelRequest, context: AdminContext, identify: bool = True) -> LabelResponse:
    """Set the diagnosis of a lesion or a study, and return its resulting label."""
    with context.store.write() as txn:
        study = require_study(txn, body.study)
        if body.box:
            locator = CaseLocator(study.uid, body.series, schemas.create_box(body.box))
            if (lesion := find_lesion_at(txn, locator)) is None:
                raise NotFoundError("no lesion is marked there")
            diagnoses.assign_diagnosis(txn, lesion, body.text)
            label = get_label(txn, lesion)
        else:
            diagnoses.assign_diagnosis(txn, study, body.text)
            label = study_schemas.get_study_label(txn, study.uid)
    context.audit_action("label", study=study.uid, box=body.box)
    if label and not identify:
        label = study_schemas.redact_label(label, study)
    return LabelResponse(label=label)


@router.get("/studies/{study}/outdated-answers")
def list_outdated_answers(study: str, context: AdminContext) -> list[listing.DeliveryRow]:
    """List the sent, unreplaced answers whose cards show a former diagnosis of this study."""
    with context.store.read() as txn:
        deliveries = diagnoses.list_outdated_answers(txn, [study])
        return [listing.create_outbox_row(txn, delivery) for delivery in deliveries]
