"""The region to search: aerated lung in a whole scan, a part of a chest or a small crop."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from retrieval.geometry import Box, Volume
from retrieval.lesion.sampling import check_box, sample_box
from retrieval.petct.grid import BoolImage, FloatImage, VoxelGrid
from retrieval.petct.lungs import IN_PLANE, segment_trunk

VOXEL_MM = 4.0

_VOXEL_ML = VOXEL_MM**3 / 1000
_AERATED_HU = -400.0
_GAS_HU = -965.0  # room air and bowel gas are darker than this, and so is severe emphysema
_EMPHYSEMA_HU = -990.0
_MIN_EMPHYSEMA_ML = 500.0
_MIN_CORE_ML = 10.0
_MAX_CROP_WIDTH_MM = 130.0
_MAX_TRUNCATED_WIDTH_MM = 260.0  # a narrower field of view can cut the chest wall off a lung
_MAX_THIN_HEIGHT_MM = 20.0
_MARGIN_VOXELS = 12


def compute_lung_distances(ct: Volume) -> Volume | None:
    """Return the distance in mm to aerated lung, as `[z, y, x]` around the lungs.

    Returns None if `ct` shows no lung.
    """
    check_box(ct, ct.bounds)
    grid = VoxelGrid.from_box(ct.bounds, (VOXEL_MM,) * 3)
    half_mm = np.multiply(grid.shape[::-1], VOXEL_MM / 2)
    box = Box(ct.bounds.centre - half_mm, ct.bounds.centre + half_mm)
    is_lung = _find_lung_voxels(sample_box(ct, box, grid.shape))
    if not is_lung.any():
        return None
    start, stop = find_index_bounds(is_lung)
    lungs = Volume(is_lung, grid.affine).crop_indices(
        np.maximum(start - _MARGIN_VOXELS, 0), stop + _MARGIN_VOXELS
    )
    return Volume(ndimage.distance_transform_edt(~lungs.voxels, VOXEL_MM), lungs.affine)


def find_index_bounds(mask: BoolImage) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the start and stop indices of the true voxels of `mask`, which has at least one."""
    (spans,) = ndimage.find_objects(mask.view(np.uint8))
    return np.array([span.start for span in spans]), np.array([span.stop for span in spans])


def _find_lung_voxels(hu: FloatImage) -> BoolImage:
    """`hu` is NaN outside the scan."""
    is_aerated = hu < _AERATED_HU
    height_mm, *widths_mm = np.multiply(hu.shape, VOXEL_MM)
    if max(widths_mm) <= _MAX_CROP_WIDTH_MM:
        return is_aerated  # too little context to tell lung from gas, and cheap to search
    _, in_trunk = segment_trunk(hu >= _AERATED_HU)
    if min(widths_mm) > _MAX_TRUNCATED_WIDTH_MM:
        is_aerated &= in_trunk
    # Erosion separates the lungs from the airways, and from gas under a thin diaphragm.
    structure = IN_PLANE if height_mm <= _MAX_THIN_HEIGHT_MM else None
    labels, _ = ndimage.label(ndimage.binary_erosion(is_aerated, structure, border_value=1))
    volumes_ml = np.bincount(labels.ravel()) * _VOXEL_ML
    is_core = np.zeros_like(is_aerated)
    for label, spans in enumerate(ndimage.find_objects(labels), start=1):
        if volumes_ml[label] < _MIN_CORE_ML:
            continue
        component = labels[spans] == label
        enclosed_ml = np.count_nonzero(component & in_trunk[spans]) * _VOXEL_ML
        is_large_and_enclosed = enclosed_ml > max(_MIN_EMPHYSEMA_ML, 0.9 * volumes_ml[label])
        if np.median(hu[spans][component]) > (_EMPHYSEMA_HU if is_large_and_enclosed else _GAS_HU):
            is_core[spans] |= component
    # The recesses are too thin to have a core.
    return np.asarray(ndimage.binary_dilation(is_core, iterations=6, mask=is_aerated))
