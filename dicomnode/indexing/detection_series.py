"""Chooses the stacks that detection runs on, from their headers."""

from collections.abc import Sequence
from math import log

from dicomnode.imaging import layout
from dicomnode.imaging.model import Stack
from dicomnode.imaging.pairing import PetCtPair, select_pet_ct
from retrieval.detection import MAX_SLICE_MM

_MIN_EXTENT_MM = (150.0, 120.0, 60.0)  # along x, y and z: anything smaller is no chest scan
_BEST_STEP_MM = 1.25  # thinner slices are noisier and slower, and find no more
_ROUNDING_MM = 0.1


def list_detection_stacks(stacks: Sequence[Stack]) -> list[Stack]:
    """Return the CTs that the nodule detector can read, the best reconstruction first."""

    def get_sort_key(stack: Stack) -> tuple[object, ...]:
        slice_mm = max(layout.compute_step_mm(stack), stack.thickness_mm)
        return (
            bool(layout.find_gaps(stack)),
            stack.monoenergetic,
            stack.derived,
            round(abs(log(slice_mm / _BEST_STEP_MM)), 1),
            round(max(stack.pixel_spacing), 2),
            stack.series_uid,
            stack.phase,
        )

    return sorted(filter(_is_readable_ct, stacks), key=get_sort_key)


def select_fdg_pair(stacks: Sequence[Stack]) -> PetCtPair | None:
    """Return the study's PET-CT, unless its tracer is known not to be FDG."""
    pair, _ = select_pet_ct(stacks)
    return pair if pair and pair.pet.tracer in ("", "FDG") else None


def list_input_stacks(stacks: Sequence[Stack]) -> list[Stack]:
    """Return every stack that detection may read."""
    pair = select_fdg_pair(stacks)
    return [*list_detection_stacks(stacks), *((pair.ct, pair.pet) if pair else ())]


def _is_readable_ct(stack: Stack) -> bool:
    if stack.modality != "CT" or not layout.is_axial(stack.orientation):
        return False
    if max(layout.compute_step_mm(stack), stack.thickness_mm) > MAX_SLICE_MM + _ROUNDING_MM:
        return False
    widths_mm = layout.compute_bounds(stack).widths
    return all(mm >= min_mm for mm, min_mm in zip(widths_mm, _MIN_EXTENT_MM, strict=True))
