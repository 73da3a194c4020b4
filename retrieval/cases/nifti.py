"""Reads NIfTI images as volumes in LPS patient mm."""

from math import prod
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from numpy.typing import NDArray

from retrieval.errors import InputError, wrap_input_errors
from retrieval.geometry import MAX_VOXELS, Volume

_SUFFIXES = (".nii", ".nii.gz")
_MM_PER_UNIT = {"meter": 1000.0, "micron": 0.001}
_MIN_ABSOLUTE_HU = 20  # every CT exceeds this somewhere; masks and scaled images do not


def is_nifti(path: Path) -> bool:
    return path.name.lower().endswith(_SUFFIXES)


def get_nifti_stem(path: Path) -> str:
    """Return the file's name without `.nii` or `.nii.gz`."""
    return path.name[: path.name.lower().rindex(".nii")]


def read_nifti(path: Path, role: str = "image") -> Volume:
    """Return the NIfTI image at `path`. An InputError calls it the `role`, and omits the path."""
    with wrap_input_errors(f"the {role} is not a readable NIfTI file"):
        image, affine = _open_image(path, role)
        voxels = np.asarray(image.dataobj).reshape(image.shape[:3])
        return Volume((voxels if voxels.dtype == np.int16 else voxels.astype(np.float32)).T, affine)


def read_nifti_grid(path: Path) -> Volume:
    """Return the shape and affine of the image at `path`, with all voxels 0, from its header."""
    with wrap_input_errors("the image is not a readable NIfTI file"):
        image, affine = _open_image(path, "image")
        return Volume(np.broadcast_to(False, image.shape[2::-1]), affine)


def read_nifti_ct(path: Path) -> Volume:
    """Return the CT at `path`. NIfTI states no units, so raise InputError unless it can be HU."""
    volume = read_nifti(path)
    if not (np.abs(volume.voxels) > _MIN_ABSOLUTE_HU).any():
        raise InputError("the image is not in HU: is it a mask, or scaled for a network?")
    return volume


def _open_image(path: Path, role: str) -> tuple[Any, NDArray[np.float64]]:
    """Return the unread image, and the affine from its reversed indices to LPS mm."""
    image: Any = nibabel.load(path)
    if not image.header["sform_code"] and not image.header["qform_code"]:
        raise InputError(f"the {role} has no voxel-to-patient transform: no sform or qform")
    if prod(image.shape[3:]) > 1 or len(image.shape) < 3:
        raise InputError(f"the {role} is not one volume: its shape is {image.shape}")
    if prod(image.shape) > MAX_VOXELS:
        raise InputError(f"the {role} is too large: over {MAX_VOXELS:,} voxels")
    mm_per_unit = _MM_PER_UNIT.get(image.header.get_xyzt_units()[0], 1.0)
    to_lps_mm = np.diag([-mm_per_unit, -mm_per_unit, mm_per_unit, 1])
    return image, to_lps_mm @ image.affine[:, [2, 1, 0, 3]]
