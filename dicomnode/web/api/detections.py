"""Routes that review detections, and overrule the dismissal of a mark."""

from itertools import islice
from typing import Annotated

from fastapi import APIRouter, Query, Response
from msgspec.structs import replace
from pydantic import BaseModel, Field

from dicomnode.labels import lesion_reviews
from dicomnode.labels.lesion_reviews import Review, ReviewDecision
from dicomnode.rendering import wording
from dicomnode.search.resolution import get_case_by_id
from dicomnode.storage.cases import TOTALS, IndexedCase, compute_lesion_uid
from dicomnode.web.api.answers import PNG_RESPONSES, SizePx, build_image_response
from dicomnode.web.api.schemas import RequestModel, TextParameter
from dicomnode.web.context import AdminContext
from retrieval.errors import InputError

MAX_LISTED_DETECTIONS = 200
_STEPS_PER_DEPTH = 3  # so that two steps from the centre are just outside the lesion
_MIN_STEP_MM = 2.0

router = APIRouter(tags=["detections"])


class DetectionRow(BaseModel):
    id: int = Field(description="Of the case")
    uid: str = Field(description="Of the lesion")
    study: str
    score: float | None
    facts: dict[str, str] = Field(description="Size, density, margin, site and source, in words")


class DetectionQueue(BaseModel):
    detections: list[DetectionRow]
    count: int = Field(description="Of all unconfirmed lesions")


class ReviewRequest(RequestModel):
    decision: ReviewDecision


class OverruleRequest(RequestModel):
    mark: TextParameter = Field(description="An `id` in the study's `dismissed_marks`")


@router.get("/detections")
def list_detections(
    context: AdminContext, limit: Annotated[int, Query(ge=1, le=MAX_LISTED_DETECTIONS)] = 20
) -> DetectionQueue:
    """List the unconfirmed lesions that have no review, the likeliest first."""
    with context.store.read() as txn:
        entries = islice(lesion_reviews.iterate_unreviewed(txn), limit)
        rows = list(map(_create_row, entries))
        return DetectionQueue(detections=rows, count=TOTALS.get(txn, "detections") or 0)


@router.get("/detections/{case}/picture", response_class=Response, responses=PNG_RESPONSES)
def render_detection_image(
    case: int,
    context: AdminContext,
    size: SizePx = 256,
    step: Annotated[int, Query(ge=-2, le=2, description="From the centre towards the head")] = 0,
) -> Response:
    """Render a slice through a lesion or just beyond it, which tells a nodule from a vessel."""
    with context.store.read() as txn:
        lesion = get_case_by_id(txn, case).case
    if lesion.kind != "lesion":
        raise InputError(f"case {case} is a PET-CT, and not a lesion")
    (x, y, z), step_mm = lesion.centre, max(lesion.box.widths[2] / _STEPS_PER_DEPTH, _MIN_STEP_MM)
    shifted = replace(lesion, centre=(x, y, z + step * step_mm), marked_image=None)
    return build_image_response(context, size, shifted)


@router.put("/detections/{lesion}/review")
def put_review(lesion: str, body: ReviewRequest, context: AdminContext) -> Review:
    """Confirm or reject the detection with this lesion UID."""
    return lesion_reviews.review_lesion(context.store, lesion, body.decision, context.actor)


@router.post("/studies/{study}/overrule")
def overrule_dismissal(study: str, body: OverruleRequest, context: AdminContext) -> list[Review]:
    """Index a mark that was judged to be no lesion. No rule answers it for that."""
    return lesion_reviews.overrule_dismissal(context.store, [study], body.mark, context.actor)


@router.delete("/studies/{study}/reviews/{review}", status_code=204)
def delete_review(study: str, review: str, context: AdminContext) -> None:
    """Undo a confirmation, a rejection or an overruling."""
    lesion_reviews.undo_review(context.store, study, review, context.actor)


def _create_row(entry: IndexedCase) -> DetectionRow:
    case = entry.case
    score = case.score if case.kind == "lesion" else None
    uid, facts = compute_lesion_uid(entry), wording.list_facts(case)
    return DetectionRow(id=entry.id, uid=uid, study=case.study_uid, score=score, facts=facts)
