"""The FDG-avid foci in the chest of a PET-CT, measured on the PET's own voxels."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from retrieval.geometry import Box, Volume
from retrieval.petct.lungs import STEP_MM
from retrieval.petct.thorax import Thorax, find_thorax

METABOLIC_FRACTION = 0.4
"""The metabolic volume holds the voxels above this fraction of SUVmax that join the peak."""

_SEARCH_MARGIN_MM = 12.0  # around a focus's coarse region: beyond it, uptake is another structure's


@dataclass(frozen=True)
class Focus:
    """`box` encloses the metabolic volume, in patient mm."""

    box: Box
    suv_max: float
    metabolic_volume_mm3: float


def measure_foci(ct: Volume, suv: Volume) -> list[Focus]:
    """Return the foci of `find_thorax`, the main one first. Raises `NoChestError` as that does."""
    thorax = find_thorax(ct, suv)
    regions = (_list_region_points(thorax, n) for n in range(1, int(thorax.foci.max()) + 1))
    return [_measure_focus(suv, points_mm) for points_mm in regions if len(points_mm)]


def _list_region_points(thorax: Thorax, number: int) -> np.ndarray:
    """Return the centres of a focus's coarse voxels, two of which span a patch in x and y."""
    slices, rows, columns = np.nonzero(thorax.foci == number)
    x_mm = thorax.layout.x_mm[columns // 2] + (columns % 2 - 0.5) * STEP_MM[2]
    y_mm = thorax.layout.y_mm[rows // 2] + (rows % 2 - 0.5) * STEP_MM[1]
    return np.column_stack([x_mm, y_mm, thorax.layout.z_mm[slices]])


def _measure_focus(suv: Volume, region_mm: np.ndarray) -> Focus:
    near = suv.crop(Box.from_points(region_mm).padded(_SEARCH_MARGIN_MM))
    values = np.nan_to_num(near.voxels, posinf=0)
    is_outside = np.ones(values.shape, bool)
    is_outside[*near.find_nearest_voxels(region_mm).T] = False
    distances_mm = ndimage.distance_transform_edt(is_outside, near.spacing)
    peak = np.unravel_index(np.where(distances_mm <= STEP_MM[0], values, 0).argmax(), values.shape)
    is_hot = (values >= METABOLIC_FRACTION * values[peak]) & (distances_mm <= _SEARCH_MARGIN_MM)
    labels, _ = ndimage.label(is_hot)
    centres_mm = near.to_mm(np.argwhere(labels == labels[peak]))
    box = Box.from_points(centres_mm).padded(np.abs(near.affine[:3, :3]).sum(axis=1) / 2)
    voxel_mm3 = abs(float(np.linalg.det(near.affine[:3, :3])))
    return Focus(box, float(values[peak]), len(centres_mm) * voxel_mm3)
