"""Running a stage's network over tiles of the lungs, or over one patch, and decoding its peaks."""

from collections.abc import Iterator
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage

from retrieval.detection.lungs import find_index_bounds
from retrieval.detection.stages import (
    LOG_HALF_WIDTH,
    LOGIT,
    OFFSET,
    OUTPUT_STRIDE,
    SHAPE_MULTIPLE,
    Stage,
)
from retrieval.geometry import Box, Volume, build_grid_affine
from retrieval.lesion.sampling import sample_box
from retrieval.metrics import FloatArray
from retrieval.networks import load_network

_MAX_TILE_SHAPE = np.array([96, 256, 288])  # in network voxels; bounds the memory in use
_HALO_VOXELS = 6
_MAX_PEAKS_PER_TILE = 200
_MAX_HALF_WIDTH_VOXELS = 30
# The order of the axes z, y, x, and those that are flipped first.
_VIEWS = [((0, 1, 2), ()), ((0, 2, 1), (0, 1)), ((0, 1, 2), (0, 1, 2)), ((0, 2, 1), (2,))]


class Candidate(NamedTuple):
    """A peak of a network's output, with its box as x, y, z in patient mm."""

    logit: float
    centre_mm: FloatArray
    half_widths_mm: FloatArray

    @property
    def box(self) -> Box:
        return Box(self.centre_mm - self.half_widths_mm, self.centre_mm + self.half_widths_mm)

    @property
    def width_mm(self) -> float:
        return 2 * float(self.half_widths_mm.max())


def scan_region(ct: Volume, region: Volume, stage: Stage, min_logit: float) -> list[Candidate]:
    """Return the peaks over `min_logit` in and near the true voxels of `region[z, y, x]`."""
    candidates = []
    for tile in _iterate_tiles(region, stage.voxel_mm):
        voxel_counts = np.divide(tile.widths[::-1], stage.voxel_mm) + 2 * _HALO_VOXELS
        shape = SHAPE_MULTIPLE * np.ceil(voxel_counts / SHAPE_MULTIPLE - 1e-6).astype(int)
        patch = _sample_mirrored(ct, tile.centre, shape, stage.voxel_mm)
        outputs = load_network(stage.network_name).run(patch.voxels[None, None])[0]
        logits = outputs[LOGIT]
        cells = np.argwhere((logits > min_logit) & (logits == ndimage.maximum_filter(logits, 3)))
        margins_mm = np.divide(tile.widths, 2) + OUTPUT_STRIDE * stage.voxel_mm
        cells = cells[(np.abs(_locate_cells(patch, cells) - tile.centre) <= margins_mm).all(axis=1)]
        highest = np.argsort(-logits[tuple(cells.T)])[:_MAX_PEAKS_PER_TILE]
        candidates += [_decode_cell(patch, outputs, cell) for cell in cells[highest]]
    return candidates


def iterate_views(ct: Volume, candidate: Candidate, stage: Stage) -> Iterator[Candidate]:
    """Yield the highest peak near `candidate` in each of four mirror images of its patch."""
    voxel_mm = max(stage.voxel_mm, candidate.width_mm / stage.max_width_voxels)
    patch = _sample_mirrored(ct, candidate.centre_mm, np.full(3, stage.patch_size), voxel_mm)
    middle = stage.patch_size // OUTPUT_STRIDE // 2
    cells = np.argwhere(np.ones((4, 4, 4))) + middle - 2
    for order, flipped_axes in _VIEWS:
        affine = patch.affine.copy()
        for axis in flipped_axes:
            affine[:, 3] += affine[:, axis] * (stage.patch_size - 1)
            affine[:, axis] *= -1
        view = Volume(np.flip(patch.voxels, flipped_axes).transpose(order), affine[:, [*order, 3]])
        outputs = load_network(stage.network_name).run(view.voxels[None, None])[0]
        yield _decode_cell(view, outputs, cells[outputs[LOGIT][tuple(cells.T)].argmax()])


def _iterate_tiles(region: Volume, voxel_mm: float) -> Iterator[Box]:
    """Split `region` evenly, and yield the bounds of the true voxels of each part."""
    start, stop = find_index_bounds(region.voxels)
    tile_counts = np.ceil((stop - start) * region.spacing / (_MAX_TILE_SHAPE * voxel_mm))
    spans = [
        pairwise(np.linspace(first, last, int(count) + 1).astype(int))
        for first, last, count in zip(start, stop, tile_counts, strict=True)
    ]
    for bounds in product(*spans):
        tile = region.crop_indices(*np.transpose(bounds))
        if tile.voxels.any():
            yield tile.crop_indices(*find_index_bounds(tile.voxels)).bounds


def _sample_mirrored(
    ct: Volume, centre_mm: ArrayLike, shape: NDArray[np.intp], voxel_mm: float
) -> Volume:
    """Return `shape` voxels `[z, y, x]` around `centre_mm`, with `ct` mirrored at its bounds."""
    counts, bounds = shape[::-1], ct.bounds
    low_mm = centre_mm - counts * voxel_mm / 2
    start = np.clip(np.round((bounds.low - low_mm) / voxel_mm), 0, counts - 1).astype(int)
    stop = np.clip(np.round((bounds.high - low_mm) / voxel_mm), start + 1, counts).astype(int)
    scanned = Box(low_mm + start * voxel_mm, low_mm + stop * voxel_mm)
    hu = sample_box(ct, scanned, (stop - start)[::-1], extend=True)
    affine = build_grid_affine(centre_mm, voxel_mm, shape)
    return Volume(np.pad(hu, np.transpose([start, counts - stop])[::-1], "symmetric"), affine)


def _locate_cells(patch: Volume, cells: NDArray[np.intp]) -> FloatArray:
    return patch.to_mm(OUTPUT_STRIDE * cells + (OUTPUT_STRIDE - 1) / 2)


def _decode_cell(patch: Volume, outputs: NDArray[np.float32], cell: NDArray[np.intp]) -> Candidate:
    values = outputs[:, *cell].astype(np.float64)
    half_widths = np.exp(np.clip(values[LOG_HALF_WIDTH], 0, np.log(_MAX_HALF_WIDTH_VOXELS)))
    offset_mm = patch.affine[:3, :3] @ (np.clip(values[OFFSET], -1, 1) * half_widths)
    half_widths_mm = (half_widths * patch.spacing)[::-1]
    return Candidate(float(values[LOGIT]), _locate_cells(patch, cell) + offset_mm, half_widths_mm)
