"""Resampling a scan of any orientation onto a grid along the patient's axes."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage, sparse

from retrieval.geometry import Box, Volume, build_grid_affine
from retrieval.metrics import FloatArray

type FloatImage = NDArray[np.float32]
type BoolImage = NDArray[np.bool_]

HU_RANGE = (-1000.0, 1500.0)
"""Padding outside the scan circle becomes air, and metal becomes bone."""
SUV_RANGE = (0.0, 1000.0)

_ALIGNMENT_TOLERANCE_MM = 0.25  # a scan within this of the patient's axes counts as aligned


@dataclass(frozen=True, eq=False)
class VoxelGrid:
    """Voxels [z, y, x] around `centre_mm`. Every triple here is in that order."""

    centre_mm: FloatArray
    step_mm: FloatArray
    shape: tuple[int, ...]

    @classmethod
    def from_box(cls, box: Box, step_mm: ArrayLike) -> Self:
        step = np.asarray(step_mm, dtype=np.float64)
        counts = np.maximum(np.rint(box.widths[::-1] / step), 1)
        return cls(np.array(box.centre[::-1]), step, tuple(map(int, counts)))

    def compute_axis_mm(self, axis: int) -> FloatArray:
        """Return where the voxels' centres lie along one axis."""
        steps = np.arange(self.shape[axis]) - (self.shape[axis] - 1) / 2
        return np.asarray(self.centre_mm[axis] + steps * self.step_mm[axis])

    @property
    def affine(self) -> FloatArray:
        return build_grid_affine(self.centre_mm[::-1], self.step_mm, self.shape)

    def subdivide(self, factor: int) -> VoxelGrid:
        """Return the grid with each voxel cut into `factor` by `factor` within its slice."""
        slices, rows, columns = self.shape
        shape = slices, rows * factor, columns * factor
        return VoxelGrid(self.centre_mm, self.step_mm / (1, factor, factor), shape)


def resample(volume: Volume, grid: VoxelGrid, limits: tuple[float, float]) -> FloatImage:
    """Return the mean of `volume` over each voxel of `grid`, with values held to `limits`.

    What is missing or outside the scan takes the lower limit. Slices are converted one at
    a time, so a whole-body scan is never copied.
    """
    volume = _reorient(volume)
    linear = volume.affine[2::-1, :3]
    steps = np.diag(linear)
    if (np.abs(linear - np.diag(steps)) @ volume.voxels.shape).max() < _ALIGNMENT_TOLERANCE_MM:
        starts = volume.affine[2::-1, 3]
        positions = [(grid.compute_axis_mm(axis) - starts[axis]) / steps[axis] for axis in range(3)]
        return _average_windows(volume.voxels, positions, grid.step_mm / steps, limits)
    # Average along the scan's own axes first, or interpolating would skip voxels.
    ratios = np.maximum(grid.step_mm / volume.spacing, 1)
    index_bounds = Box((-0.5,) * 3, np.subtract(volume.voxels.shape[::-1], 0.5))
    native = VoxelGrid.from_box(index_bounds, ratios)
    positions = [native.compute_axis_mm(axis) for axis in range(3)]
    shrunk = _average_windows(volume.voxels, positions, ratios, limits)
    to_shrunk = np.linalg.inv(volume.affine @ native.affine[[2, 1, 0, 3]]) @ grid.affine
    rotated: FloatImage = ndimage.affine_transform(
        shrunk, to_shrunk, output_shape=grid.shape, order=1, mode="grid-constant", cval=limits[0]
    )
    return rotated


def compute_block_means(images: FloatImage | BoolImage, side: int) -> FloatImage:
    """Return the means of `side` by `side` pixels in each slice."""
    pixels = [images[:, row::side, column::side] for row, column in np.ndindex(side, side)]
    return np.asarray(np.mean(pixels, axis=0, dtype=np.float32))


def _reorient(volume: Volume) -> Volume:
    """Return a view whose axes run, as nearly as they can, towards +z, +y and +x."""
    cosines = np.abs(volume.affine[:3, :3] / volume.spacing)
    z = int(cosines[2].argmax())
    y, x = sorted({0, 1, 2} - {z}, key=lambda axis: -cosines[1, axis])
    voxels, affine = volume.voxels.transpose(z, y, x), volume.affine[:, [z, y, x, 3]]
    for axis in range(3):
        if affine[2 - axis, axis] < 0:
            voxels = np.flip(voxels, axis)
            affine[:, 3] += affine[:, axis] * (voxels.shape[axis] - 1)
            affine[:, axis] *= -1
    return Volume(voxels, affine)


def _average_windows(
    voxels: NDArray[Any], positions: list[FloatArray], widths: FloatArray, limits: tuple[float, ...]
) -> FloatImage:
    """Average windows of `widths` voxels, centred at the fractional indices `positions`."""
    windows = map(_compute_windows, positions, widths, voxels.shape, strict=True)
    spans, (by_z, by_y, by_x) = zip(*windows, strict=True)
    voxels, (low, high) = voxels[spans], limits
    rows, columns = sparse.csr_array(by_y), sparse.csr_array(by_x)

    @lru_cache(maxsize=2)  # neighbouring windows share their outermost slices
    def read_offset_slice(index: int) -> FloatImage:
        values: FloatImage = voxels[index].astype(np.float32, order="C")
        values -= low
        values[np.isnan(values)] = 0
        values.clip(0, high - low, out=values)
        return values

    result = np.zeros([len(centres) for centres in positions], dtype=np.float32)
    for plane, weights in zip(result, by_z, strict=True):
        if (used := np.flatnonzero(weights)).size:
            mean = sum(weights[index] * read_offset_slice(index) for index in used.tolist())
            plane[:] = (columns @ (rows @ mean).T).T
    return result + np.float32(low)


def _compute_windows(positions: FloatArray, width: float, count: int) -> tuple[slice, FloatImage]:
    """Return the voxels that the windows touch, and each one's weight in each window.

    A window is at least one voxel wide, which makes it linear interpolation.
    """
    distances = np.abs(positions[:, None] - np.arange(count))
    is_inside = distances.min(axis=1, keepdims=True) <= 0.501
    weights = np.clip((max(width, 1) + 1) / 2 - distances, 0, 1) * is_inside
    weights /= np.maximum(weights.sum(axis=1, keepdims=True), 1e-9)
    used = np.flatnonzero(weights.any(axis=0))
    span = slice(used[0], used[-1] + 1) if used.size else slice(0, 0)
    return span, weights[:, span].astype(np.float32)
