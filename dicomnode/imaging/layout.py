"""The geometry of a stack in patient coordinates. Needs no pixels, and does not import pydicom.

A slice's *depth* is its distance in mm from the origin, along the stack's normal.
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

from dicomnode.imaging.model import ImageReference, Slice, Stack
from retrieval.errors import InputError
from retrieval.geometry import Box, Volume

type Float64Array = NDArray[np.float64]

_ROUNDING_MM = 0.1  # some scanners write positions to one decimal
_GAP_RATIO = 1.5  # a step this many times its neighbours' has room for another slice
_MAX_STEP_MM = 15.0  # beyond this, even a run of wide steps is not a thicker section
_MIN_STEP_FRACTION = 1 / 8  # of the median step: a few close slices must not multiply the grid


@dataclass(frozen=True, slots=True)
class SliceGap:
    """Slices are missing between `stack.slices[after_index]` and the next one."""

    after_index: int
    missing_count: int
    low_mm: float  # the depths that they would have covered
    high_mm: float


def compute_normal(orientation: tuple[float, ...]) -> Float64Array:
    """Return the unit normal of an ImageOrientationPatient."""
    ax, ay, az, bx, by, bz = orientation
    cross_product = np.array([ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx])
    return np.asarray(cross_product / np.linalg.norm(cross_product))


def is_axial(orientation: tuple[float, ...]) -> bool:
    """Return whether slices are nearer axial than coronal or sagittal, as under any gantry tilt."""
    return bool(np.abs(compute_normal(orientation)).argmax() == 2)


def get_positions(stack: Stack) -> Float64Array:
    """Return the centre of each slice's first pixel in patient mm, shape (slices, 3)."""
    return np.array([stack_slice.position for stack_slice in stack.slices])


def compute_depths(stack: Stack) -> Float64Array:
    """Return each slice's depth in mm, ascending."""
    return get_positions(stack) @ compute_normal(stack.orientation)


def compute_step_mm(stack: Stack) -> float:
    """Return the median distance between slices; for a single slice, its thickness."""
    steps = np.diff(compute_depths(stack))
    return _compute_low_median(steps) if len(steps) else stack.thickness_mm or 1.0


def compute_grid_tolerance(step_mm: float) -> float:
    """Return the fraction of `step_mm` within which a slice counts as lying on the grid."""
    return min(max(_ROUNDING_MM / step_mm, 0.05), 0.25)


def convert_pixels_to_mm(stack: Stack, stack_slice: Slice, points: ArrayLike) -> Float64Array:
    """Convert (column, row) `points`, shape (..., 2), to mm. The first centre is (0.5, 0.5)."""
    row_column = np.asarray(points, dtype=np.float64)[..., ::-1] - 0.5
    return np.asarray(row_column @ _compute_pixel_steps(stack) + stack_slice.position)


def compute_slice_affine(stack: Stack, index: int) -> Float64Array:
    """Return the affine of one stored slice, as a volume one voxel thick."""
    step = compute_normal(stack.orientation) * compute_step_mm(stack)
    return _build_affine(stack, step, stack.slices[index].position)


def compute_grid(stack: Stack) -> Volume:
    """Return the regular grid that the stack is loaded on, as a volume that takes no memory.

    Gantry tilt shears it. Where steps are uneven it takes the finest, so that no slice is lost.
    """
    positions_mm, depths_mm = get_positions(stack), compute_depths(stack)
    if len(depths_mm) == 1:
        count, affine = 1, compute_slice_affine(stack, 0)
    else:
        step_mm = _compute_grid_step_mm(depths_mm)
        count = round((depths_mm[-1] - depths_mm[0]) / step_mm) + 1
        direction = _compute_direction(stack, positions_mm, depths_mm)
        affine = _build_affine(stack, direction * step_mm, positions_mm[0])
    return Volume(np.broadcast_to(np.int8(0), (count, stack.rows, stack.columns)), affine)


def compute_bounds(stack: Stack) -> Box:
    """Return the smallest box around the stack's voxels."""
    return compute_grid(stack).bounds


def find_images_in_box(stack: Stack, box: Box) -> tuple[ImageReference, ...]:
    """Return the images that intersect `box`, the central one first; at least the nearest."""
    low, high = _compute_depth_range(stack, box)
    off_centre = np.abs(compute_depths(stack) - (low + high) / 2).round(3)
    count = max(1, int((off_centre <= (high - low) / 2 + 1e-3).sum()))
    return tuple(stack.slices[i].image for i in np.argsort(off_centre, kind="stable")[:count])


def find_gaps(stack: Stack) -> tuple[SliceGap, ...]:
    """Return where slices are missing. A section scanned at a wider step is no gap."""
    depths_mm = compute_depths(stack)
    steps = np.diff(depths_mm)
    if len(steps) < 2:
        return ()
    expected = _compute_expected_steps(steps)
    return tuple(
        SliceGap(
            after_index=int(i),
            missing_count=max(1, round(steps[i] / expected[i]) - 1),
            low_mm=float(depths_mm[i] + expected[i] / 2),
            high_mm=float(depths_mm[i + 1] - expected[i] / 2),
        )
        for i in np.flatnonzero(steps > _GAP_RATIO * expected + 1e-3)
    )


def describe_gap(stack: Stack, gap: SliceGap) -> str:
    """Return a message that locates `gap` by the slice positions that a viewer shows."""
    axis = int(np.abs(compute_normal(stack.orientation)).argmax())
    low, high = sorted(stack.slices[gap.after_index + side].position[axis] for side in (0, 1))
    subject = "a slice is" if gap.missing_count == 1 else f"{gap.missing_count} slices are"
    return f"{subject} missing between {'xyz'[axis]} = {low:.1f} and {high:.1f} mm"


def find_gaps_in_box(stack: Stack, box: Box) -> list[SliceGap]:
    """Return the gaps whose missing slices would intersect `box`."""
    low, high = _compute_depth_range(stack, box)
    gaps = find_gaps(stack)
    return [gap for gap in gaps if low < gap.high_mm - 0.01 and high > gap.low_mm + 0.01]


def check_no_gap(stack: Stack, box: Box) -> None:
    """Raise InputError if a missing slice would intersect `box`."""
    if gaps := find_gaps_in_box(stack, box):
        description = describe_gap(stack, gaps[0])
        raise InputError(f"{description}, through the box; send series {stack.series_uid} again")


def _compute_depth_range(stack: Stack, box: Box) -> tuple[float, float]:
    depths_mm = box.corners @ compute_normal(stack.orientation)
    return float(depths_mm.min()), float(depths_mm.max())


def _compute_pixel_steps(stack: Stack) -> Float64Array:
    """Return the mm from one row to the next, and from one column to the next; shape (2, 3)."""
    directions = np.reshape(stack.orientation, (2, 3))[::-1]
    return np.asarray(directions * np.reshape(stack.pixel_spacing, (2, 1)))


def _build_affine(stack: Stack, slice_step: Float64Array, origin: ArrayLike) -> Float64Array:
    affine = np.eye(4)
    affine[:3] = np.column_stack([slice_step, *_compute_pixel_steps(stack), np.asarray(origin)])
    return affine


def _compute_direction(stack: Stack, positions: Float64Array, depths: Float64Array) -> Float64Array:
    """Return how a slice's position changes with each mm of depth."""
    overall = (positions[-1] - positions[0]) / (depths[-1] - depths[0])
    residuals = positions - positions[0] - np.outer(depths - depths[0], overall)
    if np.abs(residuals).max() <= min(stack.pixel_spacing):
        return np.asarray(overall)
    # The field of view was moved part-way. That jump is no tilt.
    directions = np.diff(positions, axis=0) / np.diff(depths)[:, None]
    deviations = np.linalg.norm(directions - np.median(directions, axis=0), axis=1)
    return np.asarray(directions[deviations.argmin()])


def _compute_low_median(values: Float64Array) -> float:
    return float(np.sort(values)[(len(values) - 1) // 2])


def _compute_expected_steps(steps: Float64Array) -> Float64Array:
    """Return what each step would be if no slice were missing."""
    # A morphological opening: it removes wide steps unless three are in a row, or two at an end.
    eroded = sliding_window_view(np.pad(steps, 1, constant_values=np.inf), 3).min(axis=1)
    opened = sliding_window_view(np.pad(eroded, 1), 3).max(axis=1)
    # An isolated narrow step, as where two slabs meet, is not expected of its neighbours.
    ordered = np.sort(steps)
    similar_counts = np.searchsorted(ordered, opened * 1.1) - np.searchsorted(ordered, opened * 0.9)
    is_regular = (similar_counts > 1) & (opened <= _MAX_STEP_MM)
    return np.where(is_regular, opened, _compute_low_median(steps))


def _compute_grid_step_mm(depths_mm: Float64Array) -> float:
    steps = np.diff(depths_mm)
    finest = float(_compute_expected_steps(steps).min())
    finest = float(steps[(steps >= finest) & (steps < 1.25 * finest)].mean())
    finest = max(finest, _compute_low_median(steps) * _MIN_STEP_FRACTION)
    # Positions are rounded when written, so the two ends give the step best.
    offsets = depths_mm - depths_mm[0]
    fitted = float(offsets[-1] / max(1, round(offsets[-1] / finest)))
    max_residual = np.abs(offsets / fitted - np.round(offsets / fitted)).max()
    return fitted if max_residual <= compute_grid_tolerance(fitted) else finest
