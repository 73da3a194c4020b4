"""Read a CT on a grid in patient mm, so that nothing later depends on how it was stored."""

from typing import Any

import numpy as np
from numba import njit, types
from numpy.typing import ArrayLike, NDArray

from retrieval.errors import InputError
from retrieval.geometry import Box, Volume

AIR_HU = -1000.0
METAL_HU = 3071.0
MAX_WIDTH_MM = 2500.0

type _Neighbours = tuple[np.uint64, np.uint64, float]


def check_box(volume: Volume, box: Box) -> None:
    """Raise `InputError` if `box` misses `volume` or is wider than `MAX_WIDTH_MM`."""
    if max(box.widths) > MAX_WIDTH_MM:
        raise InputError(f"the box is wider than a patient: over {MAX_WIDTH_MM:.0f} mm")
    volume.crop(box)


def sample_box(volume: Volume, box: Box, shape: ArrayLike, *, extend: bool = False) -> NDArray[Any]:
    """Return float32 HU `[z, y, x]` at the centres of the `shape` equal cells of `box`.

    Indices rise with the patient's axes. Interpolation is linear, after padding values and NaN
    have become `AIR_HU`. Points outside the scan are NaN, or with `extend` repeat its edge.
    """
    check_box(volume, box)
    counts = np.asarray(shape, dtype=np.intp)
    if volume.voxels.dtype not in (np.int16, np.float32):
        crop = volume.crop(box)
        volume = Volume(crop.voxels.astype(np.float32), crop.affine)
    step_mm = np.divide(box.widths, counts[::-1])
    to_indices = np.linalg.inv(volume.affine[:3, :3])
    first = to_indices @ (box.low + step_mm / 2 - volume.affine[:3, 3])
    steps = np.ascontiguousarray((to_indices * step_mm).T[::-1])
    hu = np.empty(counts, dtype=np.float32)
    _interpolate(volume.voxels, first, steps, extend, hu)
    return hu


@njit(cache=True, inline="always")
def _find_neighbours(index: float, size: int) -> _Neighbours:
    """Return the voxels on either side of a fractional `index`, and the second one's weight.

    They are unsigned, so that numba generates no check for negative indices.
    """
    index = min(max(index, 0.0), size - 1.0)
    before = int(index)
    return np.uint64(before), np.uint64(min(before + 1, size - 1)), index - before


@njit(cache=True, inline="always")
def _clamp_hu(value: float) -> float:
    above_air = value if value > AIR_HU else AIR_HU
    return above_air if above_air < METAL_HU else METAL_HU


@njit(cache=True, inline="always")
def _is_outside(index: float, size: int) -> bool:
    tolerance = 1e-6  # a point on the scan's very face is inside, however it was rounded
    return max(-index, index - size + 1) > 0.5 + tolerance


@njit(cache=True, inline="always")
def _blend_voxels(
    voxels: NDArray[Any], slices: _Neighbours, rows: _Neighbours, columns: _Neighbours
) -> float:
    (s0, s1, ds), (r0, r1, dr), (c0, c1, dc) = slices, rows, columns
    total = 0.0
    for plane, weight in ((s0, 1 - ds), (s1, ds)):
        a, b = _clamp_hu(voxels[plane, r0, c0]), _clamp_hu(voxels[plane, r0, c1])
        d, e = _clamp_hu(voxels[plane, r1, c0]), _clamp_hu(voxels[plane, r1, c1])
        total += weight * ((a + dc * (b - a)) * (1 - dr) + (d + dc * (e - d)) * dr)
    return total


# Two fixed signatures serve every layout of the two types that scans come in.
_SIGNATURES = [
    types.void(
        types.Array(kind, 3, "A", readonly=True),
        types.float64[::1],
        types.float64[:, ::1],
        types.boolean,
        types.float32[:, :, ::1],
    )
    for kind in (types.int16, types.float32)
]


@njit(_SIGNATURES, cache=True, nogil=True)
def _interpolate(
    voxels: NDArray[Any], first: NDArray[Any], steps: NDArray[Any], extend: bool, hu: NDArray[Any]
) -> None:
    """Fill `hu[z, y, x]` from the voxel index `first + (z, y, x) @ steps`."""
    slices, rows, columns = voxels.shape
    is_along_row = steps[2, 0] == 0 and steps[2, 1] == 0  # as in any axial scan
    for z in range(hu.shape[0]):
        for y in range(hu.shape[1]):
            first_s = first[0] + z * steps[0, 0] + y * steps[1, 0]
            first_r = first[1] + z * steps[0, 1] + y * steps[1, 1]
            first_c = first[2] + z * steps[0, 2] + y * steps[1, 2]
            for x in range(hu.shape[2]):
                if x == 0 or not is_along_row:
                    s, r = first_s + x * steps[2, 0], first_r + x * steps[2, 1]
                    is_row_outside = _is_outside(s, slices) or _is_outside(r, rows)
                    near_slices, near_rows = _find_neighbours(s, slices), _find_neighbours(r, rows)
                c = first_c + x * steps[2, 2]
                if not extend and (is_row_outside or _is_outside(c, columns)):
                    hu[z, y, x] = np.nan
                else:
                    near_columns = _find_neighbours(c, columns)
                    hu[z, y, x] = _blend_voxels(voxels, near_slices, near_rows, near_columns)
