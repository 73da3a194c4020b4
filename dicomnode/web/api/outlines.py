"""Routes of the outlines in an answer, for a viewer to draw over its slices."""

from fastapi import APIRouter
from pydantic import BaseModel, Field

from dicomnode.imaging import layout
from dicomnode.imaging.model import Stack
from dicomnode.models import Case, LesionCase
from dicomnode.rendering import track_wording, wording
from dicomnode.rendering.outline import trace_slice_contours
from dicomnode.storage import catalogue
from dicomnode.storage.cases import get_stack
from dicomnode.storage.tables import Txn
from dicomnode.web.api.answers import get_hit, require_answer
from dicomnode.web.context import ReaderContext, RequestContext
from retrieval.geometry import Box, Point

router = APIRouter(tags=["answers"], prefix="/answers/{answer_kos}")


class LesionOutline(BaseModel):
    """Points are patient mm (LPS). Every field is empty for a PET-CT."""

    contours: list[list[Point]] = Field([], description="Closed, each on one slice of the CT")
    mark_lines: list[list[Point]] = Field([], description="The points and polylines as drawn")
    sentence: str = Field("", description="The measurements, for a report")


@router.get("/outline")
def get_query_outline(answer_kos: str, context: ReaderContext) -> LesionOutline:
    """Return the query lesion's outline and mark, and its measurements as a sentence."""
    answer = require_answer(context.store, answer_kos)
    outline = create_outline(context, answer.query)
    if outline.sentence and answer.prior:
        outline.sentence += f" {track_wording.format_answer_comparison(answer)}"
    return outline


@router.get("/hits/{rank}/outline")
def get_hit_outline(answer_kos: str, rank: int, context: ReaderContext) -> LesionOutline:
    """Return the same of a hit."""
    return create_outline(context, get_hit(require_answer(context.store, answer_kos), rank).case)


def create_outline(context: RequestContext, case: Case) -> LesionOutline:
    if case.kind != "lesion":
        return LesionOutline()
    with context.store.read() as txn:
        stack = get_stack(txn, case.series_uid, case.phase)
        sentence = wording.format_measurement_sentence(case, *_get_citation(txn, stack, case))
    mask = case.outline
    contours = context.workers.call(trace_slice_contours, stack, mask) if mask else []
    mark_lines = list(map(list, case.mark_lines))
    return LesionOutline(contours=contours, mark_lines=mark_lines, sentence=sentence)


def _get_citation(txn: Txn, stack: Stack, case: LesionCase) -> tuple[str, str]:
    """Return the Series Number and the number of the image with the long axis; "" if unknown."""
    ends_mm = case.measurements.long_axis_ends_mm if case.measurements else ()
    image = layout.find_images_in_box(stack, Box.from_points(ends_mm or [case.centre]))[0]
    series_number = catalogue.SERIES.require(txn, stack.series_uid).attributes.get("SeriesNumber")
    numbers = {
        instance.uid: instance.attributes.get("InstanceNumber", "")
        for instance in catalogue.list_instances(txn, stack.series_uid)
    }
    return series_number or "", str(image.frame or numbers.get(image.sop_instance_uid, ""))
