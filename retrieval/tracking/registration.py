"""Registers two CTs of one patient: first as a whole, then ever more closely around a lesion."""

from collections.abc import Iterator

import numpy as np
from skimage.registration import phase_cross_correlation

from retrieval.geometry import Box, Volume
from retrieval.lesion.lung import AERATED_HU
from retrieval.tracking.block_matching import Alignment, Level, refine_alignment, sample_grid

_BODY_WINDOW_HU = (-1000.0, 400.0)
_LUNG_WINDOW_HU = (-1000.0, -100.0)
_TISSUE_WINDOW_HU = (-200.0, 300.0)
_MAX_LUNG_MEDIAN_HU = AERATED_HU - 100
_MIN_OVERLAPS = (0.6, 0.3, 0.1)  # of the largest possible one
_GOOD_AGREEMENT = 0.6


def align_scans(volume: Volume, other: Volume) -> Alignment:
    """Return the affine map from `volume` to `other`. Its agreement is low if no anatomy is shared.

    Voxels of about 5 mm are fine enough for both.
    """
    step_mm = float(np.clip(max(volume.bounds.widths[:2] + other.bounds.widths[:2]) / 30, 1, 12))
    best = None
    for initial in _iterate_translations(volume, other, step_mm):
        alignment = initial
        for search_cells in (5, 3):
            if (region := _intersect(volume.bounds, alignment.pull_back(other).bounds)) is None:
                break
            level = Level(region, step_mm / 2, search_cells, _BODY_WINDOW_HU)
            alignment = refine_alignment(volume, other, alignment, level)
        if best is None or (alignment.agreement or 0) > (best.agreement or 0):
            best = alignment
        if (best.agreement or 0) >= _GOOD_AGREEMENT:
            break
    assert best
    return best


def _iterate_translations(volume: Volume, other: Volume, step_mm: float) -> Iterator[Alignment]:
    """Yield the best translation among those with a large overlap, then with a smaller one."""
    grids = [sample_grid(scan, scan.bounds, step_mm) for scan in (volume, other)]
    shape = np.maximum(grids[0].shape, grids[1].shape)
    padding = [[(0, int(count)) for count in shape - grid.shape] for grid in grids]
    grids = [np.pad(g, pad, constant_values=np.nan) for g, pad in zip(grids, padding, strict=True)]
    masks = [np.isfinite(grid) for grid in grids]
    fixed, moving = (_equalise(grid) for grid in grids)
    shifts = set()
    for overlap in _MIN_OVERLAPS:
        shift, *_ = phase_cross_correlation(
            moving, fixed, reference_mask=masks[1], moving_mask=masks[0], overlap_ratio=overlap
        )
        if tuple(shift) not in shifts:
            shifts.add(tuple(shift))
            matrix = np.eye(4)
            matrix[:3, 3] = np.subtract(other.bounds.low, volume.bounds.low) + shift[::-1] * step_mm
            yield Alignment(matrix)


def _equalise(hu: np.ndarray) -> np.ndarray:
    """Give fat, organs and bone as much weight as the difference between air and tissue."""
    knots_hu, values = (-1000, -200, 100, 400), (0, 1, 2, 3)
    return np.asarray(np.interp(np.nan_to_num(hu, nan=knots_hu[0]), knots_hu, values), np.float32)


def _intersect(box: Box, other: Box) -> Box | None:
    low, high = np.maximum(box.low, other.low), np.minimum(box.high, other.high)
    return Box(low, high) if (low < high).all() else None


def align_region(
    volume: Volume, box: Box, other: Volume, alignment: Alignment, *, is_lung: bool
) -> Alignment:
    """Refine `alignment` by the anatomy within about 6 cm of `box`, allowing for breathing."""
    for margin_mm, step_mm, search_cells in ((60, 5.0, 6), (35, 3.0, 4)):
        level = _create_level(box, margin_mm, step_mm, search_cells, is_lung)
        alignment = refine_alignment(volume, other, alignment, level)
    return alignment


def align_closely(
    volume: Volume, box: Box, other: Volume, alignment: Alignment, *, is_lung: bool
) -> Alignment:
    """Refine `alignment` by the vessels and edges beside `box`, but not by the lesion itself."""
    step_mm = float(np.clip(max(box.widths) / 20, 1.6, 2.5))
    return refine_alignment(volume, other, alignment, _create_level(box, 20, step_mm, 4, is_lung))


def _create_level(
    box: Box, margin_mm: float, step_mm: float, search_cells: int, is_lung: bool
) -> Level:
    region, excluded = box.padded(margin_mm), box.padded(0.15 * max(box.widths) + 3 * step_mm)
    if is_lung:
        return Level(region, step_mm, search_cells, _LUNG_WINDOW_HU, excluded, _MAX_LUNG_MEDIAN_HU)
    return Level(region, step_mm, search_cells, _TISSUE_WINDOW_HU, excluded)
