"""The voxels around a nodule, resampled on a grid in mm, and a soft segmentation of them."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.special import expit

from retrieval.geometry import Box, Volume
from retrieval.lesion.sampling import check_box, sample_box
from retrieval.units import check_hounsfield_units

type PatchArray = NDArray[Any]

MARGIN_MM = 2.5
"""The surroundings that are read, in the axial plane. Nothing above or below the box is."""

_MIN_STEP_MM = 0.5
_MAX_CELLS = 40
_CELL_SHAPE = np.array([1.0, 1.0, 1.5])
_EDGE_DENSITY = 0.35  # of the way from lung to nodule: readers outline the whole blurred rim


@dataclass(frozen=True, eq=False)
class NodulePatch:
    """`hu[z, y, x]` and the nodule's `mask`, from 0 to 1. `step_mm` is the cell's width in x, y."""

    hu: PatchArray
    mask: PatchArray
    step_mm: float
    box_widths_mm: PatchArray

    @classmethod
    def from_volume(cls, volume: Volume, box: Box) -> Self:
        check_box(volume, box)
        check_hounsfield_units(volume)
        widths = np.maximum(box.widths, 1.0)
        step = max(_MIN_STEP_MM, widths.max() / _MAX_CELLS)
        margins, cell = np.array([MARGIN_MM, MARGIN_MM, 0]), step * _CELL_SHAPE
        # The odd offset keeps round widths from falling on a half, where they could go either way.
        counts = np.maximum(np.floor((widths + 2 * margins) / cell + 0.5137), 3).astype(int)
        grid = Box(box.centre, box.centre).padded(counts * cell / 2)
        crop = _crop_to_voxel_centres(volume, box.padded(margins))
        hu = sample_box(crop, grid, counts[::-1], extend=True)
        radii = np.linalg.norm(_compute_offsets_mm(hu.shape, step) / (widths[::-1] / 2), axis=-1)
        return cls(hu, _segment(hu, radii, step, widths.min()), step, widths)

    @property
    def cell_mm3(self) -> float:
        return float(np.prod(self.step_mm * _CELL_SHAPE))

    @property
    def offsets_mm(self) -> PatchArray:
        """Each cell's z, y and x from the box's centre, shape (z, y, x, 3)."""
        return _compute_offsets_mm(self.hu.shape, self.step_mm)

    def sample_central_planes(self, count: int) -> tuple[PatchArray, PatchArray]:
        """Return HU and mask `[plane, y, x]` of axial planes spread over the nodule's middle."""
        weights = self.mask.sum(axis=(1, 2), dtype=np.float64) ** 3
        edges = np.concatenate([[0], np.cumsum(weights)]) / weights.sum()
        heights = np.interp((np.arange(count) + 0.5) / count, edges, np.arange(len(edges)) - 0.5)
        heights = np.clip(heights, 0, len(weights) - 1)
        fractions = np.maximum(1 - np.abs(heights[:, None] - np.arange(len(weights))), 0)
        return np.tensordot(fractions, self.hu, 1), np.tensordot(fractions, self.mask, 1)


def blur_in_plane(images: PatchArray, sigma_cells: float) -> PatchArray:
    """Smooth within each axial plane."""
    return np.asarray(ndimage.gaussian_filter(images, sigma_cells, axes=(1, 2)))


def _compute_offsets_mm(shape: tuple[int, ...], step_mm: float) -> PatchArray:
    from_centre = np.moveaxis(np.indices(shape), 0, -1) - np.subtract(shape, 1) / 2
    return np.asarray(from_centre * step_mm * _CELL_SHAPE[::-1])


def _crop_to_voxel_centres(volume: Volume, box: Box) -> Volume:
    """Keep the voxels whose centres lie in `box`, which a crop and its whole scan both have."""
    indices = volume.to_indices(box.corners)
    ends = np.ceil(indices.min(axis=0) - 1e-3), np.floor(indices.max(axis=0) + 1e-3)
    # Sorting gives a box that falls between two slices both of them.
    first, last = np.clip(np.sort(ends, axis=0), 0, np.subtract(volume.voxels.shape, 1)).astype(int)
    return volume.crop_indices(first, last + 1)


def _segment(hu: PatchArray, radii: PatchArray, step_mm: float, narrowest_mm: float) -> PatchArray:
    """Keep what is denser than lung and joined to the middle. `radii` is 1 on the box's ellipsoid.

    The chest wall is as dense as a nodule, so there the ellipsoid decides.
    """
    smooth = blur_in_plane(hu, 0.6 / step_mm)
    lung = min(np.percentile(smooth[radii >= min(1, radii.max())], 20), -600)
    solid = min(np.percentile(smooth[radii <= max(0.6, radii.min())], 80), 50)
    density = (smooth - lung) / max(solid - lung, 60)
    mask = expit((density - _EDGE_DENSITY) / 0.06) * expit((1.2 - radii) / 0.06)
    mask += 1e-4 * np.exp(-4 * radii**2)  # a box of plain lung still has a shape

    # Blurring thins vessels away, so that they no longer join the nodule to its neighbours.
    sigmas = narrowest_mm / 12 / step_mm / _CELL_SHAPE[::-1]
    thick = ndimage.gaussian_filter(mask, sigmas, mode="constant")
    components = ndimage.label(thick > thick.max() / 2)[0]
    centrality = np.bincount(components.ravel(), (thick * np.exp(-2 * radii**2)).ravel())
    return np.asarray(mask * ndimage.maximum_filter(components == centrality[1:].argmax() + 1, 5))
