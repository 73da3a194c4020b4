"""Estimates from a few evenly spaced images what a CT series shows. Runs in a worker."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from io import BytesIO
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, dcmread

from dicomnode.imaging import layout
from dicomnode.imaging.model import Stack
from dicomnode.imaging.series import assemble_series
from dicomnode.imaging.volume import read_pixels
from dicomnode.util.errors import wrap_input_errors
from retrieval.errors import InputError

_CELL_MM = 4.0
_LUNG_HU = (-975.0, -300.0)  # as the mean of a cell; air and bowel gas are lower
_MIN_TISSUE_HU = -300.0
_MIN_BODY_PART_FRACTION = 0.1  # of the largest connected tissue
_MIN_LUNG_TO_BODY_RATIO = 0.06  # of their areas


@dataclass(frozen=True)
class SeriesEstimate:
    is_axial: bool  # and made of slices in HU, unlike a scout or a spectral map
    is_derived: bool = False
    step_mm: float = 0.0
    thickness_mm: float = 0.0
    length_mm: float = 0.0
    lung_length_mm: float = 0.0
    has_whole_lung: bool = False  # there is lung, but at neither end


def estimate_series(contents: Sequence[bytes], image_count: int) -> SeriesEstimate | None:
    """`contents` are the files at the centres of equal parts of a series of `image_count` images.

    Returns None if they cannot be read.
    """
    with suppress(InputError), wrap_input_errors("a sample image is unreadable"):
        datasets = [dcmread(BytesIO(content), force=True) for content in contents]
        pairs = [(stack, d) for d in datasets for stack in assemble_series([d]).stacks]
        axial = [(stack, d) for stack, d in pairs if layout.is_axial(stack.orientation)]
        if len(axial) < 2:
            return SeriesEstimate(is_axial=False)
        depths_mm = [layout.compute_depths(stack)[0] for stack, _ in axial]
        length_mm = float(np.ptp(depths_mm)) * len(axial) / (len(axial) - 1)
        has_lung = np.array([_shows_lung(*pair) for pair in axial])[np.argsort(depths_mm)]
        has_whole_lung = bool(has_lung.any() and not has_lung[[0, -1]].any())
        stack = axial[len(axial) // 2][0]
        step_mm, lung_length_mm = length_mm / image_count, float(has_lung.mean()) * length_mm
        sizes_mm = step_mm, stack.thickness_mm, length_mm, lung_length_mm
        return SeriesEstimate(True, stack.derived, *sizes_mm, has_whole_lung)
    return None


def is_skipped_image(content: bytes) -> bool:
    """Return whether indexing would skip the file `content`, without finding a problem in it."""
    with suppress(InputError), wrap_input_errors("a sample image is unreadable"):
        assembly = assemble_series([dcmread(BytesIO(content), force=True, stop_before_pixels=True)])
        return not (assembly.stacks or any(note.problem for note in assembly.notes))
    return False


def _shows_lung(stack: Stack, dataset: Dataset) -> bool:
    return shows_lung(read_pixels(stack, stack.slices[0], dataset), stack.pixel_spacing)


def shows_lung(hu: NDArray[Any], spacing_mm: tuple[float, float]) -> bool:
    """Return whether an axial slice has a large area of lung density with tissue around it."""
    from scipy.ndimage import binary_erosion, binary_opening, label

    factors = np.clip(np.rint(_CELL_MM / np.array(spacing_mm)).astype(int), 1, hu.shape)
    rows, columns = np.array(hu.shape) // factors
    blocks = hu[: rows * factors[0], : columns * factors[1]].reshape(rows, factors[0], columns, -1)
    cells = blocks.mean(axis=(1, 3))
    components, _ = label(binary_opening(cells > _MIN_TISSUE_HU))  # without the table's shell
    sizes = np.bincount(components.ravel(), weights=components.ravel() > 0)
    is_body = (sizes > _MIN_BODY_PART_FRACTION * sizes.max())[components]
    is_lung = (cells > _LUNG_HU[0]) & (cells < _LUNG_HU[1])
    # Tissue on three sides suffices, since the field of view may cut the chest wall.
    side_counts = sum(
        np.rot90(np.logical_or.accumulate(np.rot90(is_body, turns)), -turns).astype(int)
        for turns in range(4)
    )
    count = binary_erosion(is_lung & (side_counts >= 3)).sum()  # which removes edges of gas
    return bool(count > _MIN_LUNG_TO_BODY_RATIO * is_body.sum())
