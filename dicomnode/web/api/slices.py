"""Routes of a stack's slices: raw values for a browser to window and fuse, and growing marks."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, HTTPException, Query, Response
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from dicomnode.imaging import layout
from dicomnode.imaging.model import Stack
from dicomnode.imaging.pairing import select_pet_ct
from dicomnode.jobs.instance_reader import InstanceReader
from dicomnode.rendering import display, wording
from dicomnode.search import resolution
from dicomnode.storage import cases
from dicomnode.storage.eviction import has_failed_recently
from dicomnode.util.errors import NotFoundError, NotReadyError
from dicomnode.web.api import pixels, schemas
from dicomnode.web.api.schemas import BoxCorners, CoordinateMm, RequestModel, TextParameter
from dicomnode.web.context import ReaderContext, RequestContext
from retrieval.errors import InputError
from retrieval.geometry import Box

_RAW_RESPONSES = schemas.describe_binary_response("application/octet-stream")
_SLICE = "/series/{series}/slices/{index}"

ExpectedImageUid = Annotated[
    str, Query(description="The UID expected at that index, which shifts as more slices come")
]

router = APIRouter(tags=["slices"])


class SliceMarkRequest(RequestModel):
    points: list[tuple[float, float]] = Field(
        min_length=1,
        max_length=1000,
        description="Column and row, the first pixel's centre being 0.5, 0.5: a point, a line's "
        "ends, a rectangle's four corners, or an outline",
    )


class GrownBox(BaseModel):
    box: BoxCorners
    measure: str


class PatientMarkRequest(RequestModel):
    to: TextParameter = Field(description="The UID of the image or series that it was drawn on")
    points: list[tuple[CoordinateMm, CoordinateMm, CoordinateMm]] = Field(
        min_length=1,
        max_length=1000,
        description="Patient mm (LPS), in any plane: a point, the ends of one or two axes, a "
        "rectangle's corners, or an outline",
    )


class DisplayPresets(BaseModel):
    windows: list[display.CtWindow]
    suv_top: float
    hot: list[list[int]] = Field(description="RGBA for 256 steps from SUV 0 to `suv_top`")


@router.get(_SLICE, name="slice_values", response_class=Response, responses=_RAW_RESPONSES)
def get_slice_values(
    series: str,
    index: int,
    context: ReaderContext,
    phase: int = 0,
    image: ExpectedImageUid = "",
    preview: Annotated[bool, Query(description="Do not fetch a released series again")] = False,
) -> Response:
    """Return a slice row by row, little-endian: int16 HU for a CT, float32 SUVbw for a PET.

    With `X-Preview: 1` it is of a released series, and may be exact only around its lesions.
    """
    store = context.store
    with store.read() as txn:
        single = _select_slice(cases.get_stack(txn, series, phase), index, image)
        reader = InstanceReader.from_stacks(store, txn, single)
        is_source_down = has_failed_recently(txn, series)
    context.audit_view(single.study_uid)
    load_values = partial(pixels.load_slice_values, single, reader)
    if not (reader.evicted and (preview or is_source_down)):
        with suppress(NotReadyError):
            return _build_array_response(context.workers.call(load_values, False))
    response = _build_array_response(context.workers.call(load_values, True))
    response.headers["X-Preview"] = "1"
    return response


@router.get(_SLICE + "/suv", name="slice_suv", response_class=Response, responses=_RAW_RESPONSES)
def get_slice_suv(
    series: str, index: int, context: ReaderContext, phase: int = 0, image: ExpectedImageUid = ""
) -> Response:
    """Return the PET on a CT slice as float32 SUVbw, in X-Rows by X-Columns cells that tile it."""
    store = context.store
    with store.read() as txn:
        ct = cases.get_stack(txn, series, phase)
        pet = find_paired_pet(ct, cases.list_study_stacks(txn, ct.study_uid))
        if pet is None:
            raise NotFoundError("no PET goes with that series")
        reader = InstanceReader.from_stacks(store, txn, pet)
    context.audit_view(ct.study_uid)
    single = _select_slice(ct, index, image)
    return _build_array_response(context.workers.call(pixels.resample_suv, single, pet, reader))


@router.post(_SLICE + "/grow", name="grow_mark")
def grow_slice_mark(
    series: str,
    index: int,
    mark: SliceMarkRequest,
    context: ReaderContext,
    phase: int = 0,
    image: ExpectedImageUid = "",
) -> GrownBox:
    """Grow a mark on a CT slice into its lesion's box, to search by. Nothing is stored."""
    with context.store.read() as txn:
        stack = cases.get_stack(txn, series, phase)
    if stack.modality != "CT":
        raise InputError("a mark is grown on a CT, and that series is a PET")
    if not all(0 <= x <= stack.columns and 0 <= y <= stack.rows for x, y in mark.points):
        raise InputError("the mark lies outside the image")
    [marked_slice] = _select_slice(stack, index, image).slices
    points_mm = layout.convert_pixels_to_mm(stack, marked_slice, mark.points)
    return _grow_mark(context, stack, points_mm)


@router.post("/grow", name="grow_mark_in_space")
def grow_patient_mark(mark: PatientMarkRequest, context: ReaderContext) -> GrownBox:
    """Grow a mark into its lesion's box, to search by. Nothing is stored."""
    store, points_mm = context.store, np.array(mark.points)
    timeout_seconds = resolution.INDEXING_TIMEOUT_SECONDS
    resolution.wait_until_indexed(store, mark.to, timeout_seconds, context.app.is_stopping)
    with store.read() as txn:
        stack = resolution.resolve_ct_stack(txn, mark.to, Box.from_points(points_mm))
    return _grow_mark(context, stack, points_mm)


@router.get("/display", name="palette")
def get_display_presets(_: ReaderContext) -> DisplayPresets:
    """Return the windows and PET colours that the node's own images use."""
    windows = [display.SOFT_TISSUE_WINDOW, display.LUNG_WINDOW, display.LIVER_WINDOW]
    windows += [display.BONE_WINDOW, display.BRAIN_WINDOW]
    palette = display.PET_PALETTE.tolist()
    return DisplayPresets(windows=windows, suv_top=display.MAX_DISPLAY_SUV, hot=palette)


def find_paired_pet(ct: Stack, stacks: list[Stack]) -> Stack | None:
    """Return the PET in `stacks` that would be paired with `ct` if the study had no other CT."""
    pets = [stack for stack in stacks if stack.modality == "PT"]
    paired = select_pet_ct([ct, *pets])[0] if pets and ct.modality == "CT" else None
    return paired.pet if paired else None


def _select_slice(stack: Stack, index: int, expected_uid: str) -> Stack:
    """Return a stack of slice `index` alone, which is cheap to pickle for a worker."""
    if not 0 <= index < len(stack.slices):
        raise NotFoundError(f"unknown slice: they run from 0 to {len(stack.slices) - 1}")
    if expected_uid not in ("", stack.slices[index].image.sop_instance_uid):
        raise HTTPException(409, "the series has changed since it was opened")
    return replace(stack, slices=(stack.slices[index],))


def _grow_mark(context: RequestContext, stack: Stack, points_mm: NDArray[np.float64]) -> GrownBox:
    with context.store.read() as txn:
        reader = InstanceReader.from_stacks(context.store, txn, stack)
    context.audit_view(stack.study_uid)
    box = context.workers.call(pixels.grow_lesion_box, stack, reader, points_mm)
    return GrownBox(box=[*box.low, *box.high], measure=wording.format_size(box))


def _build_array_response(values: NDArray[Any]) -> Response:
    rows, columns = values.shape
    headers = {"X-Rows": str(rows), "X-Columns": str(columns), "X-Type": values.dtype.name}
    return Response(values.tobytes(), headers=headers, media_type="application/octet-stream")
