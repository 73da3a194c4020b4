"""Resampling a CT to the site network's grid."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from retrieval.errors import InputError
from retrieval.geometry import Box, Volume, build_grid_affine
from retrieval.lesion.sampling import sample_box
from retrieval.sites.classes import UNSCANNED_HU, VOXEL_MM

MAX_VOXEL_COUNT = 32_000_000
"""A scan of 2 m with a field of view of 600 mm has 29 million voxels at 3 mm."""

_BODY_HU = -500.0
_BODY_CELL_MM = (6.0, 6.0, 24.0)
_MAX_UNCROPPED_WIDTH_MM = 300.0
_BLOCK_VOXELS = 4
"""A slab starts on a voxel of the whole scan's coarsest pyramid level."""
_BLOCK_MM = _BLOCK_VOXELS * VOXEL_MM


def resample_for_network(volume: Volume, regions: Sequence[Box]) -> Volume:
    """Return the body in `volume` at `VOXEL_MM`, with axes z, y, x and `UNSCANNED_HU` outside.

    With `regions`, only the slab that covers them is returned. It is a part of the whole scan's
    grid, so a box is sampled at the same points whichever other regions are requested.
    """
    body = _find_body_bounds(volume)
    voxel_counts = np.maximum(np.round(np.divide(body.widths, VOXEL_MM)), 1)
    padding = -voxel_counts % _BLOCK_VOXELS
    low = body.centre - (voxel_counts / 2 + padding // 2) * VOXEL_MM
    high = low + (voxel_counts + padding) * VOXEL_MM
    if regions:
        below_mm = min(region.low[2] for region in regions) - low[2]
        above_mm = high[2] - max(region.high[2] for region in regions)
        low[2] += max(below_mm // _BLOCK_MM, 0) * _BLOCK_MM
        high[2] -= max(above_mm // _BLOCK_MM, 0) * _BLOCK_MM
    shape = np.round((high - low)[::-1] / VOXEL_MM).astype(int)
    if shape.prod() > MAX_VOXEL_COUNT:
        raise InputError(
            f"the scan has {shape.prod()} voxels at {VOXEL_MM:g} mm, over {MAX_VOXEL_COUNT}"
        )
    hu = sample_box(volume, Box(low, high), shape)
    hu[np.isnan(hu)] = UNSCANNED_HU
    return Volume(hu, build_grid_affine((low + high) / 2, VOXEL_MM, shape))


def insert_detail(grid: Volume, detail: Volume, region: Box) -> None:
    """Replace the planes of `grid` within `region` by `detail`, also where that scan has ended."""
    slab = grid.crop(region)
    hu = sample_box(detail, slab.bounds, slab.voxels.shape)
    slab.voxels[:] = np.nan_to_num(hu, nan=UNSCANNED_HU)


def _find_body_bounds(volume: Volume) -> Box:
    """Return the bounds of `volume`, less the air and the table around the body in x and y."""
    bounds = volume.bounds
    if max(bounds.widths[:2]) <= _MAX_UNCROPPED_WIDTH_MM:
        return bounds  # in a crop, lung may reach the edge
    cell_counts = np.ceil(np.divide(bounds.widths, _BODY_CELL_MM))
    is_tissue = sample_box(volume, bounds, cell_counts[::-1]) > _BODY_HU
    rows, columns = np.nonzero(ndimage.binary_erosion(is_tissue, np.ones((1, 3, 3))).any(axis=0))
    if not rows.size:
        return bounds
    start = np.array([columns.min() - 1, rows.min() - 1, 0])
    stop = np.array([columns.max() + 2, rows.max() + 2, cell_counts[2]])
    cell_mm = bounds.widths / cell_counts
    return Box(bounds.low + start * cell_mm, bounds.low + stop * cell_mm)
