"""Cuts what stays of a series from its images, before they are released. Runs in a worker."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

from dicomnode.imaging import layout, volume
from dicomnode.imaging.model import CoarseVolume, PixelCrop, RetainedPixels, Stack
from dicomnode.imaging.retained import build_coarse_volume, encode_coarse_volume, encode_crop
from dicomnode.jobs.instance_reader import InstanceEvictedError, InstanceReader
from dicomnode.models import Case, LesionCase
from retrieval.errors import InputError
from retrieval.geometry import Box

CROP_MARGIN_MM = 12.0  # around a lesion's box
MIN_CROP_MARGIN_MM = 4.0  # every method reads less
_PETCT_MARGIN_MM = 25.0  # above and below the chest
_PLANE_MM = 700.0  # the margin that covers a whole slice
_CONTEXT_MM = 40.0  # the margin that covers the part of it that a card enlarges
_MIN_AXIAL_COSINE = 0.85  # below this, a card reformats the stack
# Past these sizes, an unconfirmed lesion gets the minimum margin, and then no context either.
_FULL_CROP_BUDGET_BYTES, _CONTEXT_BUDGET_BYTES = 1_900_000, 2_400_000
_MIN_NEW_LENGTH_FRACTION = 0.3  # of a stack without cases, for a coarse volume of its own


def crop_series(
    series_uid: str, study_stacks: Sequence[Stack], cases: Sequence[Case], reader: InstanceReader
) -> RetainedPixels:
    """Return the pixels to retain of one series. `cases` are those of its study, in priority order.

    A corrupt file raises CorruptionError, and a case whose pixels are unreadable InputError.
    """
    cropper, coarse_volumes = _Cropper(reader), {}
    for stack in select_coarse_stacks(study_stacks, cases):
        if stack.series_uid == series_uid and (coarse := _encode_coarse_stack(stack, reader)):
            coarse_volumes[stack.phase] = coarse
    coarse_size = sum(len(plane) for coarse in coarse_volumes.values() for plane in coarse.planes)
    stacks = [stack for stack in study_stacks if stack.series_uid == series_uid]
    lesions = []
    for stack in stacks:
        own_cases = [case for case in cases if _is_on_stack(case, stack)]
        lesions += [(stack, case) for case in own_cases if case.kind == "lesion"]
        if centres := [case.centre for case in own_cases if case.kind != "lesion"]:
            margins_mm = _PLANE_MM, _PLANE_MM, _PETCT_MARGIN_MM
            cropper.add_region(stack, Box.from_points(centres).padded(margins_mm))
    for stack, lesion in lesions:
        cropper.add_region(stack, _get_extent(lesion).padded(MIN_CROP_MARGIN_MM))
    for stack, lesion in lesions:
        if lesion.confirmed or coarse_size + cropper.size < _FULL_CROP_BUDGET_BYTES:
            cropper.add_region(stack, _get_extent(lesion).padded(CROP_MARGIN_MM))
            _add_displayed_plane(cropper, stack, lesion, _PLANE_MM)
        elif coarse_size + cropper.size < _CONTEXT_BUDGET_BYTES:
            _add_displayed_plane(cropper, stack, lesion, _CONTEXT_MM)
    headers = {uid: reader.read_encoded_header(uid) for uid in cropper.crops}
    return RetainedPixels({u: tuple(c) for u, c in cropper.crops.items()}, headers, coarse_volumes)


def _get_extent(lesion: LesionCase) -> Box:
    return Box.from_points([*lesion.box.corners, *lesion.outline_box.corners])


def _add_displayed_plane(
    cropper: _Cropper, stack: Stack, lesion: LesionCase, margin_mm: float
) -> None:
    """Retain the marked or else the central slice, or what a reformat to axial reads."""
    centre, normal = Box(lesion.centre, lesion.centre), layout.compute_normal(stack.orientation)
    if abs(normal[2]) < _MIN_AXIAL_COSINE:
        cropper.add_region(stack, centre.padded((_PLANE_MM, _PLANE_MM, 0)))
    central_index = int(np.abs(layout.compute_depths(stack) - normal @ lesion.centre).argmin())
    for index, stack_slice in enumerate(stack.slices):
        if index == central_index or stack_slice.image == lesion.marked_image:
            cropper.add_region(replace(stack, slices=(stack_slice,)), centre.padded(margin_mm))


def select_coarse_stacks(stacks: Sequence[Stack], cases: Sequence[Case]) -> list[Stack]:
    """Return the CT stacks that have a case, and the longest that cover the rest of the study."""
    selected = [s for s in stacks if s.modality == "CT" and any(_is_on_stack(c, s) for c in cases)]
    others = [s for s in stacks if s.modality == "CT" and len(s.slices) > 1 and s not in selected]

    def list_levels(stack: Stack) -> set[tuple[str, int]]:
        bounds = layout.compute_bounds(stack)
        levels_mm = range(round(bounds.low[2]), round(bounds.high[2]) + 1)
        return {(stack.frame_of_reference_uid, level_mm) for level_mm in levels_mm}

    def get_priority(stack: Stack) -> tuple[bool, bool, int, int]:
        is_axial, length_cm = layout.is_axial(stack.orientation), len(list_levels(stack)) // 10
        return is_axial, not stack.derived, length_cm, len(stack.slices)

    covered = set().union(*map(list_levels, selected))
    for stack in sorted(others, key=get_priority, reverse=True):
        levels = list_levels(stack)
        if len(levels - covered) >= _MIN_NEW_LENGTH_FRACTION * len(levels):
            selected.append(stack)
            covered |= levels
    return selected


def _is_on_stack(case: Case, stack: Stack) -> bool:
    key = stack.series_uid, stack.phase
    is_on_pet = case.kind != "lesion" and key == (case.pet_series_uid, case.pet_phase)
    return is_on_pet or key == (case.series_uid, case.phase)


def _encode_coarse_stack(stack: Stack, reader: InstanceReader) -> CoarseVolume | None:
    """Return None for a stack that cannot be loaded, unless an earlier release has its volume."""
    with suppress(InstanceEvictedError, InputError):
        whole = volume.load_volume(stack, reader.read_image)
        return encode_coarse_volume(build_coarse_volume(whole))
    coarse = reader.read_coarse_volume(stack)
    return encode_coarse_volume(coarse) if coarse else None


@dataclass
class _Cropper:
    reader: InstanceReader
    crops: dict[str, list[PixelCrop]] = field(default_factory=lambda: defaultdict(list))

    @property
    def size(self) -> int:
        return sum(len(crop.data) for crops in self.crops.values() for crop in crops)

    def add_region(self, stack: Stack, box: Box) -> None:
        """Retain the pixels that `load_volume` reads for any part of `box`."""
        open_dataset = lru_cache(maxsize=1)(self.reader.read_image)
        for stack_slice, region in volume.list_read_regions(stack, box):
            image = stack_slice.image
            top, left = (axis.start or 0 for axis in region)
            # What an earlier eviction has deleted stays deleted, and is fetched when it is needed.
            with suppress(InstanceEvictedError):
                dataset = open_dataset(image.sop_instance_uid)
                pixels = volume.read_pixels(stack, stack_slice, dataset, region)
                self._add_crop(image.sop_instance_uid, encode_crop(image, top, left, pixels))

    def _add_crop(self, uid: str, new: PixelCrop) -> None:
        if not any(_contains(crop, new) for crop in self.crops[uid]):
            self.crops[uid] = [*(c for c in self.crops[uid] if not _contains(new, c)), new]


def _contains(outer: PixelCrop, inner: PixelCrop) -> bool:
    offsets = np.array([inner.top - outer.top, inner.left - outer.left])
    slack = np.array([outer.rows - inner.rows, outer.columns - inner.columns])
    return outer.frame == inner.frame and bool(((offsets >= 0) & (offsets <= slack)).all())
