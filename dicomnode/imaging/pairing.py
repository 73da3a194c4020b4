"""Selects among a study's stacks: its PET with the matching CT, or the CT for a mark."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import ArrayLike

from dicomnode.imaging import layout
from dicomnode.imaging.model import Diagnostic, Stack
from retrieval.geometry import Box

_MIN_OVERLAP_FRACTION = 0.5  # of the shorter scan's length, for two scans to be of the same region
_COVERAGE_TOLERANCE_MM = 30.0  # lengths that differ by less are the same coverage


@dataclass(frozen=True, slots=True)
class PetCtPair:
    """An attenuation-corrected PET and its CT, in one frame of reference."""

    ct: Stack
    pet: Stack


@dataclass(frozen=True, slots=True)
class _StackCandidate:
    """A stack with the properties that rank it, computed once."""

    stack: Stack
    bounds: Box
    step_mm: float
    penalties: tuple[bool, ...]

    @classmethod
    def from_stack(cls, stack: Stack) -> _StackCandidate:
        penalties = (bool(layout.find_gaps(stack)), *_rank_reconstruction(stack))
        return cls(stack, layout.compute_bounds(stack), layout.compute_step_mm(stack), penalties)


def select_pet_ct(stacks: Sequence[Stack]) -> tuple[PetCtPair | None, tuple[Diagnostic, ...]]:
    """Return the PET-CT among one study's `stacks`, and a diagnostic for each other PET series."""
    pets = [_StackCandidate.from_stack(stack) for stack in stacks if stack.modality == "PT"]
    if not pets:
        return None, ()
    cts = [_StackCandidate.from_stack(stack) for stack in stacks if stack.modality == "CT"]
    lengths_mm = [
        (_compute_overlap_mm(ct.bounds, pet.bounds), ct, pet)
        for ct, pet in product(cts, pets)
        if _is_in_frame(ct.stack, pet.stack.frame_of_reference_uid)
    ]
    corrected = [(mm, ct, pet) for mm, ct, pet in lengths_mm if mm and not pet.stack.doubtful]
    lengths_mm = corrected or lengths_mm
    longest_mm = max((mm for mm, _, _ in lengths_mm), default=0.0)
    min_mm = max(longest_mm - _COVERAGE_TOLERANCE_MM, 0)
    longest = [(ct, pet) for mm, ct, pet in lengths_mm if mm > min_mm]
    best, others = None, {pet.stack.series_uid: pet.stack for pet in pets}
    if longest:
        ct, pet = min(longest, key=lambda pair: _rank_pair(*pair))
        best = PetCtPair(ct.stack, pet.stack)
        del others[pet.stack.series_uid]
    ct_stacks = [ct.stack for ct in cts]
    return best, tuple(_diagnose_unpaired(others[uid], ct_stacks, best) for uid in sorted(others))


def select_ct(stacks: Sequence[Stack], frame_of_reference_uid: str, box: Box) -> Stack | None:
    """Return the best CT in `frame_of_reference_uid` that contains the centre of `box`, if any."""
    cts = (s for s in stacks if s.modality == "CT" and _is_in_frame(s, frame_of_reference_uid))
    candidates = [stack for stack in cts if _contains_points(stack, box.centre)]

    def get_sort_key(stack: Stack) -> tuple[object, ...]:
        return (
            bool(layout.find_gaps_in_box(stack, box)),
            not _contains_points(stack, box.corners),
            *_rank_reconstruction(stack),
            round(layout.compute_step_mm(stack), 2),
            round(max(stack.pixel_spacing), 2),
            stack.series_uid,
            stack.phase,
        )

    return min(candidates, key=get_sort_key, default=None)


def _is_in_frame(stack: Stack, frame_of_reference_uid: str) -> bool:
    return bool(frame_of_reference_uid) and stack.frame_of_reference_uid == frame_of_reference_uid


def _contains_points(stack: Stack, points_mm: ArrayLike) -> bool:
    grid = layout.compute_grid(stack)
    indices = grid.to_indices(points_mm)
    return bool(((indices >= -0.501) & (indices <= np.subtract(grid.voxels.shape, 0.499))).all())


def _compute_overlap_mm(ct: Box, pet: Box) -> float:
    """Return the craniocaudal length that both scans cover; 0 if it is below the minimum."""
    length_mm = min(ct.high[2], pet.high[2]) - max(ct.low[2], pet.low[2])
    is_sufficient = length_mm >= _MIN_OVERLAP_FRACTION * min(ct.widths[2], pet.widths[2])
    return length_mm if is_sufficient and ct.compute_intersection_mm3(pet) else 0.0


def _rank_reconstruction(stack: Stack) -> tuple[bool, bool, bool]:
    """Return a sort key: axial first, then conventional before monoenergetic, then original."""
    return not layout.is_axial(stack.orientation), stack.monoenergetic, stack.derived


def _rank_pair(ct: _StackCandidate, pet: _StackCandidate) -> tuple[object, ...]:
    return (
        pet.penalties,
        ct.penalties,
        # The CT made for attenuation correction has the widest view, and the PET's own step.
        -round(min(ct.bounds.widths[0], 500.0) / 50),
        round(abs(ct.step_mm - pet.step_mm), 1),
        round(max(pet.stack.pixel_spacing), 2),
        round(max(ct.stack.pixel_spacing), 2),
        pet.stack.series_uid,
        -pet.stack.phase,  # the last frame of a dynamic scan is most like a static one
        ct.stack.series_uid,
        ct.stack.phase,
    )


def _diagnose_unpaired(pet: Stack, cts: Sequence[Stack], best: PetCtPair | None) -> Diagnostic:
    if best:
        reason = f"the study's PET is series {best.pet.series_uid}"
        return Diagnostic.for_skipped(pet.series_uid, reason)
    if not cts:
        return Diagnostic(pet.series_uid, "the PET has no CT in its study")
    if not pet.frame_of_reference_uid:
        reason = "FrameOfReferenceUID is missing"
    elif any(_is_in_frame(ct, pet.frame_of_reference_uid) for ct in cts):
        reason = "no CT in its frame of reference covers it"
    else:
        reason = "no CT of the study shares its FrameOfReferenceUID"
    return Diagnostic(pet.series_uid, f"{reason}, so the PET cannot be paired", problem=True)
