"""Routes of a lesion's track, of splitting and joining it, and of a hit's later scans."""

from fastapi import APIRouter, Response
from pydantic import Field

from dicomnode.models import Answer, Case
from dicomnode.search import track_corrections
from dicomnode.search.answer_objects import RenderInput
from dicomnode.search.resolution import get_case_by_id
from dicomnode.search.track_summary import TrackSummary, summarise_track
from dicomnode.util.errors import NotFoundError
from dicomnode.web.api import pixels
from dicomnode.web.api.answers import PNG_RESPONSES, SizePx, get_hit, require_answer
from dicomnode.web.api.outlines import LesionOutline, create_outline
from dicomnode.web.api.schemas import RequestModel
from dicomnode.web.context import AdminContext, ReaderContext, RequestContext

router = APIRouter(tags=["tracks"])


class JoinRequest(RequestModel):
    case: int = Field(description="The id of the same lesion in another scan of the patient")


@router.get("/cases/{case}/track")
def get_track(case: int, context: ReaderContext, identify: bool = True) -> TrackSummary:
    """Return a lesion in each study of its patient. `identify=false` leaves out every date."""
    with context.store.read() as txn:
        track = summarise_track(txn, get_case_by_id(txn, case))
    for point in track.points:
        context.audit_view(point.study, "track")
    for study in track.other_studies:
        context.audit_view(study.study, "track")
    return track if identify else _remove_dates(track)


@router.post("/cases/{case}/split", status_code=204)
def split_track(case: int, context: AdminContext) -> None:
    """Take a lesion out of its track."""
    track_corrections.split_lesion(context.store, case, context.actor)


@router.post("/cases/{case}/join", status_code=204)
def join_tracks(case: int, body: JoinRequest, context: AdminContext) -> None:
    """State that two lesions are one. If they were matched automatically, that is now reviewed."""
    track_corrections.join_lesions(context.store, case, body.case, context.actor)


@router.get("/cases/{case}/outline")
def get_case_outline(case: int, context: ReaderContext) -> LesionOutline:
    """Return a stored lesion's outline and mark, and its measurements as a sentence."""
    with context.store.read() as txn:
        entry = get_case_by_id(txn, case)
    context.audit_view(entry.case.study_uid)
    return create_outline(context, entry.case)


@router.get(
    "/answers/{answer_kos}/hits/{rank}/scans/{index}/picture",
    response_class=Response,
    responses=PNG_RESPONSES,
)
def render_later_scan(
    answer_kos: str, rank: int, index: int, context: ReaderContext, size: SizePx = 128
) -> Response:
    """Render a hit (`index` 0) or one of its `later_scans` (from 1), all at one scale."""
    answer = require_answer(context.store, answer_kos)
    hit = get_hit(answer, rank)
    scans = [hit.case, *(scan.case for scan in hit.later_scans)]
    return _render_strip_tile(context, answer, scans, index, size)


@router.get(
    "/answers/{answer_kos}/prior/{index}/picture", response_class=Response, responses=PNG_RESPONSES
)
def render_prior_scan(
    answer_kos: str, index: int, context: ReaderContext, size: SizePx = 128
) -> Response:
    """Render the prior (`index` 0) or the query lesion (1), both at one scale."""
    answer = require_answer(context.store, answer_kos)
    if answer.prior is None:
        raise NotFoundError("the answer has no prior")
    return _render_strip_tile(context, answer, [answer.prior.case, answer.query], index, size)


def _render_strip_tile(
    context: RequestContext, answer: Answer, scans: list[Case], index: int, size_px: int
) -> Response:
    if not 0 <= index < len(scans):
        raise NotFoundError(f"unknown index: {index} is not from 0 to {len(scans) - 1}")
    with context.store.read() as txn:
        query, scan = (
            RenderInput.from_case(context.store, txn, case) for case in (answer.query, scans[index])
        )
    context.audit_view(scans[index].study_uid, "picture")
    png = context.workers.call(pixels.render_strip_tile_png, scan, size_px, query, scans)
    return Response(png, media_type="image/png")


def _remove_dates(track: TrackSummary) -> TrackSummary:
    """The prior's text holds dates too, and its values are among the points."""
    undated = {
        name: [row.model_copy(update={"date": None}) for row in getattr(track, name)]
        for name in ("points", "other_studies")
    }
    return track.model_copy(update={**undated, "prior": None})
