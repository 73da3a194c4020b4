"""Splits a mask file into the lesions that it outlines."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from retrieval.cases.nifti import read_nifti
from retrieval.errors import InputError
from retrieval.geometry import Volume, crop_mask

MAX_LESIONS = 500
_MAX_GAP_MM = 3.0  # parts that lie this close are one lesion
_MIN_VOLUME_MM3 = 14.0  # a ball of 3 mm; a smaller part beside a larger one is noise


def read_lesion_masks(path: Path, value: float | None = None) -> list[Volume]:
    """Return each separate lesion in the mask at `path` as a cropped boolean volume, largest first.

    `value` is the voxel value of lesions. Without it, the file must have one value besides 0:
    data sets commonly label an organ 1 and its tumours 2. Raises InputError otherwise.
    """
    labels = read_nifti(path, "mask")
    is_lesion = labels.voxels != 0 if value is None else labels.voxels == value
    if not is_lesion.any():
        raise InputError("the mask is empty" if value is None else f"the mask has no {value:g}")
    values = labels.voxels[is_lesion]
    if values.min() != values.max():
        value_range = f"{values.min():g} to {values.max():g}"
        raise InputError(f"the mask has values from {value_range}: give the lesions' mask_value")
    mask = crop_mask(Volume(is_lesion, labels.affine))
    window = 1 + np.floor(_MAX_GAP_MM / mask.spacing).astype(int)
    dilated = ndimage.maximum_filter(np.pad(mask.voxels, 1), window)[1:-1, 1:-1, 1:-1]
    components, count = ndimage.label(dilated, np.ones((3, 3, 3)))
    if count > MAX_LESIONS:
        raise InputError(f"the mask has {count} separate parts, over the limit of {MAX_LESIONS}")
    components *= mask.voxels
    lesions = []
    for number, slices in enumerate(ndimage.find_objects(components), 1):
        part = _crop(Volume(components, mask.affine), slices)
        lesions.append(Volume(part.voxels == number, part.affine))
    largest, *others = sorted(lesions, key=_compute_volume_mm3, reverse=True)
    return [largest, *(part for part in others if _compute_volume_mm3(part) >= _MIN_VOLUME_MM3)]


def _crop(volume: Volume, slices: tuple[slice, ...]) -> Volume:
    bounds: NDArray[Any] = np.array([(axis.start, axis.stop) for axis in slices])
    return volume.crop_indices(*bounds.T)


def _compute_volume_mm3(mask: Volume) -> float:
    return float(mask.voxels.sum() * abs(np.linalg.det(mask.affine[:3, :3])))
