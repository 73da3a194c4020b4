"""Cuts a lesion's 3D mask with a plane. Only workers call it, and so load SciPy."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dicomnode.imaging import layout
from dicomnode.imaging.model import Stack
from dicomnode.models import PackedMask
from retrieval.geometry import Point, Volume

_MAX_SAMPLES = 256  # along each side of a section
_SMOOTHING_SIGMA = 1.2  # in contour points, which are up to half a voxel apart


def sample_mask(mask: Volume, points_mm: ArrayLike) -> NDArray[np.float32]:
    """Return `mask` interpolated at `points_mm`, shape (..., 3). Its surface is at 0.5."""
    from scipy import ndimage

    indices = np.moveaxis(mask.to_indices(points_mm), -1, 0)
    voxels = mask.voxels.view(np.uint8)
    return np.asarray(
        ndimage.map_coordinates(voxels, indices, np.float32, order=1, mode="grid-constant")
    )


def trace_outline(
    mask: Volume, origin_mm: NDArray[np.float64], axes: NDArray[np.float64]
) -> list[NDArray[np.float64]]:
    """Return the closed contours of `mask` in a plane, each of shape (n, 3), in patient mm.

    The plane passes through `origin_mm`, and the two rows of `axes` are orthonormal vectors in it.
    """
    from skimage.measure import find_contours

    corners_mm = (mask.bounds.corners - origin_mm) @ axes.T
    step_mm = max(mask.spacing.min() / 2, np.ptp(corners_mm, axis=0).max() / _MAX_SAMPLES)
    low_mm, high_mm = corners_mm.min(axis=0) - step_mm, corners_mm.max(axis=0) + step_mm
    shape = np.ceil((high_mm - low_mm) / step_mm).astype(int) + 1

    def convert_to_mm(indices: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.asarray(origin_mm + (low_mm + indices * step_mm) @ axes)

    grid = np.moveaxis(np.indices(tuple(shape), np.float64), 0, -1)
    contours = find_contours(sample_mask(mask, convert_to_mm(grid)), 0.5)
    return [convert_to_mm(_smooth_contour(contour)) for contour in contours]


def trace_slice_contours(stack: Stack, mask: PackedMask) -> list[list[Point]]:
    """Return the closed contours of `mask` on each slice of `stack`, rounded to 0.01 mm."""
    volume, axes = mask.to_volume(), np.reshape(stack.orientation, (2, 3))
    box_depths_mm = volume.bounds.corners @ layout.compute_normal(stack.orientation)
    depths_mm = layout.compute_depths(stack)
    is_crossed = (box_depths_mm.min() <= depths_mm) & (depths_mm <= box_depths_mm.max())
    return [
        list(map(tuple, contour.round(2).tolist()))
        for position_mm in layout.get_positions(stack)[is_crossed]
        for contour in trace_outline(volume, position_mm, axes)
    ]


def _smooth_contour(contour: NDArray[np.float64]) -> NDArray[np.float64]:
    """Round the voxels' corners, which would pass for lobulation. The last point is the first."""
    from scipy import ndimage

    smooth = ndimage.gaussian_filter1d(contour[:-1], _SMOOTHING_SIGMA, axis=0, mode="wrap")
    return np.concatenate([smooth, smooth[:1]])
