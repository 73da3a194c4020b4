"""The site network's input: HU sampled around a point, densely nearby and sparsely far away."""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from retrieval.sites.classes import UNSCANNED_HU, VOXEL_MM

type Pyramid = tuple[NDArray[np.int16], ...]

# Per lattice: the pyramid level that it reads, its point counts and its steps in mm (z, y, x).
_LATTICES = [
    (0, (3, 5, 5), (4.5, 3.0, 3.0)),
    (1, (5, 7, 7), (9.0, 7.5, 7.5)),
    (2, (5, 9, 9), (20.0, 16.0, 16.0)),
    (2, (3, 7, 7), (60.0, 45.0, 45.0)),
]

OFFSETS = np.concatenate(
    [
        (np.indices(counts).reshape(3, -1).T - np.array(counts) // 2) * steps_mm / VOXEL_MM
        for _, counts, steps_mm in _LATTICES
    ]
)
"""The position of each input relative to the point, in voxels along z, y and x."""

_LEVELS = np.concatenate([np.full(np.prod(counts), level) for level, counts, _ in _LATTICES])


def build_pyramid(hu: NDArray[Any]) -> Pyramid:
    """Return `hu`, at 3 mm, and the means of its scanned voxels at 6 and 12 mm."""
    levels = [np.ascontiguousarray(hu, dtype=np.int16)]
    for _ in range(2):
        levels.append(_downsample(levels[-1]))
    return tuple(levels)


def sample_context(
    pyramid: Pyramid, indices: NDArray[Any], transforms: NDArray[Any] | None = None
) -> NDArray[np.int16]:
    """Return the HU at `OFFSETS` from each of the fractional voxel `indices`, shape (n, 3).

    `transforms`, shape (n, 3, 3), deform the offsets for training.
    """
    if transforms is None:
        transforms = np.tile(np.eye(3), (len(indices), 1, 1))
    hu = np.empty((len(indices), len(OFFSETS)), np.int16)
    _gather(pyramid, OFFSETS, _LEVELS, np.ascontiguousarray(indices, np.float64), transforms, hu)
    return hu


@njit(cache=True, nogil=True)
def _downsample(hu: NDArray[np.int16]) -> NDArray[np.int16]:
    shape = (hu.shape[0] + 1) // 2, (hu.shape[1] + 1) // 2, (hu.shape[2] + 1) // 2
    totals, counts = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
    for z in range(hu.shape[0]):
        for y in range(hu.shape[1]):
            for x in range(hu.shape[2]):
                if hu[z, y, x] > UNSCANNED_HU:
                    totals[z // 2, y // 2, x // 2] += hu[z, y, x]
                    counts[z // 2, y // 2, x // 2] += 1
    return np.where(counts > 0, totals / np.maximum(counts, 1), UNSCANNED_HU).astype(np.int16)


@njit(cache=True, nogil=True)
def _gather(
    pyramid: Pyramid,
    offsets: NDArray[Any],
    levels: NDArray[Any],
    indices: NDArray[Any],
    transforms: NDArray[Any],
    hu: NDArray[Any],
) -> None:
    fine, medium, coarse = pyramid
    depth, height, width = fine.shape
    for point in range(len(indices)):
        matrix, corner = transforms[point], indices[point] + 0.5
        for column in range(len(offsets)):
            dz, dy, dx = offsets[column, 0], offsets[column, 1], offsets[column, 2]
            z = corner[0] + matrix[0, 0] * dz + matrix[0, 1] * dy + matrix[0, 2] * dx
            y = corner[1] + matrix[1, 0] * dz + matrix[1, 1] * dy + matrix[1, 2] * dx
            x = corner[2] + matrix[2, 0] * dz + matrix[2, 1] * dy + matrix[2, 2] * dx
            if not (0 <= z < depth and 0 <= y < height and 0 <= x < width):
                hu[point, column] = UNSCANNED_HU
            elif levels[column] == 0:
                hu[point, column] = fine[int(z), int(y), int(x)]
            elif levels[column] == 1:
                hu[point, column] = medium[int(z) >> 1, int(y) >> 1, int(x) >> 1]
            else:
                hu[point, column] = coarse[int(z) >> 2, int(y) >> 2, int(x) >> 2]
