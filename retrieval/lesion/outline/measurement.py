"""The axes, volume and mean density of a lesion's 3D mask."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage
from scipy.spatial import ConvexHull

from retrieval.errors import InputError
from retrieval.geometry import Box, Point, Volume, build_grid_affine, crop_mask, to_point
from retrieval.lesion.sampling import AIR_HU, METAL_HU, sample_box
from retrieval.metrics import FloatArray

_AXIAL_TOLERANCE = 1e-3  # the largest z component of a unit vector in the axial plane


@dataclass(frozen=True, eq=False)
class Outline:
    """A lesion's mask and measurements.

    `mask` has boolean voxels, and is cropped to the lesion. `box` encloses their outer faces.
    Both axes are measured edge to edge on the axial slice of largest area: `long_axis_mm` is the
    longest diameter, between `long_axis_ends_mm`, and `short_axis_mm` the width at right angles.
    """

    box: Box
    mask: Volume
    long_axis_mm: float
    short_axis_mm: float
    volume_mm3: float
    mean_hu: float
    long_axis_ends_mm: tuple[Point, Point]


def measure_mask(volume: Volume, mask: Volume | ArrayLike) -> Outline:
    """Measure the nonzero voxels of `mask` in a CT, without changing them.

    `mask` is a `Volume` on any grid, or an array of the shape of `volume.voxels`. Raises
    `InputError` if it is empty or lies outside `volume`.
    """
    if not isinstance(mask, Volume):
        mask = Volume(mask, volume.affine)
        if mask.voxels.shape != volume.voxels.shape:
            raise InputError(f"mask has shape {mask.voxels.shape}, expected {volume.voxels.shape}")
    mask = crop_mask(mask)
    centres_mm = mask.to_mm(np.argwhere(mask.voxels))
    half_voxel_mm = np.abs(mask.affine[:3, :3]).sum(axis=1) / 2
    start_mm, end_mm, short_axis_mm = _measure_axes(mask)
    return Outline(
        box=Box.from_points(centres_mm).padded(half_voxel_mm),
        mask=mask,
        long_axis_mm=float(np.linalg.norm(end_mm - start_mm)),
        short_axis_mm=short_axis_mm,
        volume_mm3=len(centres_mm) * abs(float(np.linalg.det(mask.affine[:3, :3]))),
        mean_hu=_compute_mean_hu(volume, centres_mm),
        long_axis_ends_mm=(to_point(start_mm), to_point(end_mm)),
    )


def _compute_mean_hu(volume: Volume, points_mm: FloatArray) -> float:
    """Return the mean of the voxels nearest to those of `points_mm` that lie inside `volume`."""
    indices = volume.find_nearest_voxels(points_mm)
    if not len(indices):
        raise InputError("the mask lies outside the scan")
    hu = np.nan_to_num(volume.voxels[*indices.T].astype(np.float64), nan=AIR_HU)
    return float(np.clip(hu, AIR_HU, METAL_HU).mean())


def _measure_axes(mask: Volume) -> tuple[FloatArray, FloatArray, float]:
    """Return the long axis's two ends and the short axis, on the axial slice of largest area."""
    mask = _to_axial_slices(mask)
    areas = mask.voxels.sum(axis=(1, 2))
    candidates = [
        candidate
        for slice_index in np.flatnonzero(areas == areas.max())
        for candidate in _list_longest_diameters(mask, int(slice_index))
    ]

    # Ties are broken in patient coordinates, so that the voxel order has no effect.
    def get_sort_key(candidate: tuple[FloatArray, FloatArray, float]) -> list[Any]:
        start_mm, end_mm, width_mm = candidate
        return list(np.round([np.linalg.norm(end_mm - start_mm), width_mm, *end_mm, *start_mm], 4))

    return max(candidates, key=get_sort_key)


def _list_longest_diameters(
    mask: Volume, slice_index: int
) -> list[tuple[FloatArray, FloatArray, float]]:
    """Return the ends of each longest diameter of a slice, and the width at right angles to it.

    The contour joins the midpoints of the pixel edges, as marching squares does.
    """
    pixels = mask.voxels[slice_index]
    border = np.argwhere(pixels & ~ndimage.binary_erosion(pixels))
    contour = (border[:, None] + [(-0.5, 0), (0.5, 0), (0, -0.5), (0, 0.5)]).reshape(-1, 2)
    hull_mm = mask.to_mm(np.insert(contour[ConvexHull(contour).vertices], 0, slice_index, axis=1))
    lengths_mm = np.linalg.norm(hull_mm[:, None] - hull_mm, axis=-1)
    diameters = []
    for start_mm, end_mm in hull_mm[np.argwhere(lengths_mm > lengths_mm.max() - 1e-6)]:
        normal = np.cross(end_mm - start_mm, (0, 0, 1)) / lengths_mm.max()
        diameters.append((start_mm, end_mm, float(np.ptp(hull_mm @ normal))))
    return diameters


def _to_axial_slices(mask: Volume) -> Volume:
    """Return `mask` with axial planes along its first axis. An oblique grid is resampled."""
    z_components = np.abs(mask.affine[2, :3]) / mask.spacing
    order = np.argsort(-z_components)
    if z_components[order[1]] < _AXIAL_TOLERANCE:
        return Volume(mask.voxels.transpose(order), mask.affine[:, [*order, 3]])
    affine = mask.affine.copy()
    affine[:3, 3] = mask.to_mm((-1, -1, -1))
    padded = Volume(np.pad(mask.voxels, 1).astype(np.float32), affine)
    step_mm = max(mask.spacing.min() / 2, max(mask.bounds.widths) / 128)
    counts = np.ceil(np.divide(mask.bounds.widths, step_mm)).astype(int)
    box = Box(mask.bounds.centre, mask.bounds.centre).padded(counts * step_mm / 2)
    fractions = sample_box(padded, box, counts[::-1], extend=True)
    affine = build_grid_affine(box.centre, step_mm, counts[::-1])
    return Volume(fractions >= fractions.max() / 2, affine)
