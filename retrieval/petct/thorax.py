"""The thorax of a PET-CT on one grid: what every PET-CT method starts from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from retrieval.geometry import Box, Point, Volume, to_point
from retrieval.petct import grid
from retrieval.petct.grid import BoolImage, FloatImage, VoxelGrid, compute_block_means, resample
from retrieval.petct.lungs import IN_PLANE, STEP_MM, Lungs, NoChestError, find_lungs
from retrieval.petct.uptake import classify_uptake, find_zones

PATCH_SIZE = 4
"""Pixels along a patch's side. A pixel is 2 mm wide, and slices are 5 mm apart."""

FOCUS_WIDTH_MM = 64.0
"""The side of the square that is outlined around an origin, and in which its SUVmax is read."""

_MARGIN_MM = 24  # around the lungs: room for a tumour in the wall or above the apex
_MIN_COVERED_FRACTION = 2 / 3  # of the lungs, by the PET
_MIN_PATCHES = 12  # a slice with fewer holds only the tip of a lung


@dataclass(frozen=True, eq=False)
class ThoraxLayout:
    """A thorax's patches [z, y, x], from base to apex, with the midline in the middle of x."""

    z_mm: NDArray[np.float64]
    y_mm: NDArray[np.float64]
    x_mm: NDArray[np.float64]
    """Where the patches' centres lie."""
    inside: BoolImage
    """The patches in lungs, mediastinum or a focus."""
    origins: NDArray[np.intp]
    """Row and column of each slice's hottest patch outside the heart, shape (slices, 2)."""
    origin_suv: FloatImage
    """The mean SUV of those patches."""
    suv_max: FloatImage
    """The highest SUV in the square around each origin, on the nearest PET slice as scanned.

    The hot regions of heart and abdomen are left out.
    """
    key_slice: int
    """The slice with the hottest origin in the main focus, or else with the hottest origin."""
    focus_suv_max: float | None
    """The highest SUV of the main focus, in the PET as scanned; None without a focus."""

    def get_origin_mm(self, index: int) -> Point:
        row, column = self.origins[index]
        return to_point([self.x_mm[column], self.y_mm[row], self.z_mm[index]])


@dataclass(frozen=True, eq=False)
class Thorax:
    layout: ThoraxLayout
    hu: FloatImage
    suv: FloatImage
    """Pixels [z, y, x]. Both are 0 outside lungs, mediastinum and foci."""
    foci: NDArray[np.uint8]
    """Hot regions on voxels of `STEP_MM`, numbered from 1, the main one first."""
    _extracted: dict[object, Any] = field(default_factory=dict, init=False, repr=False)

    def compute_cached[Result](self, extract: Callable[[Thorax], Result]) -> Result:
        """Return `extract(self)`, cached so that several methods share the work."""
        if extract not in self._extracted:
            self._extracted[extract] = extract(self)
        return cast(Result, self._extracted[extract])


def find_thorax(ct: Volume, suv: Volume) -> Thorax:
    """Return the thorax of `ct` in HU and `suv` in SUVbw, or raise `NoChestError`."""
    coarse_lungs = find_lungs(ct)
    _check_pet_coverage(coarse_lungs, suv)
    patches = _build_patch_grid(coarse_lungs)
    voxels, pixels = patches.subdivide(2), patches.subdivide(PATCH_SIZE)
    hu, uptake = resample(ct, pixels, grid.HU_RANGE), resample(suv, pixels, grid.SUV_RANGE)

    lungs = resample(coarse_lungs.mask, voxels, (0, 1)) > 0.499
    zones = find_zones(lungs)
    hot = classify_uptake(compute_block_means(uptake, 2), zones, lungs)
    foci = np.zeros(voxels.shape, dtype=np.uint8)
    for number, region in enumerate(hot.foci, start=1):
        foci[region] = number
    included = zones.cavity | (foci > 0)
    searched = compute_block_means(zones.searched & ~hot.elsewhere, 2) >= 0.75
    searched |= compute_block_means(foci > 0, 2) > 0
    inside = searched | (compute_block_means(included, 2) >= 0.5)

    means = compute_block_means(uptake, PATCH_SIZE) * searched
    usable = (inside.sum(axis=(1, 2)) >= _MIN_PATCHES) | foci.any(axis=(1, 2))
    slices = np.flatnonzero(usable & means.any(axis=(1, 2)))
    if not slices.size:
        raise NoChestError("no chest in the PET: it shows no uptake there")
    origins = _find_hottest_patches(means[slices])
    origin_suv = means[slices, *origins.T]
    z_mm, y_mm, x_mm = map(patches.compute_axis_mm, range(3))
    centres = np.column_stack([x_mm[origins[:, 1]], y_mm[origins[:, 0]], z_mm[slices]])
    on_focus = compute_block_means(foci == 1, 2)[slices, *origins.T] > 0
    excluded = Volume(hot.physiological & (foci == 0), voxels.affine)
    suv_max = np.array([_measure_slice_suv_max(suv, c, excluded) for c in centres], np.float32)
    key_slice = int(np.lexsort((origin_suv, on_focus))[-1])
    main_focus = Volume(foci == 1, voxels.affine)
    focus_suv_max = _measure_region_suv_max(suv, main_focus) if hot.foci else None
    grid_fields = z_mm[slices], y_mm, x_mm, inside[slices]
    layout = ThoraxLayout(*grid_fields, origins, origin_suv, suv_max, key_slice, focus_suv_max)
    # One voxel of rim keeps the lung's edge, whatever the coarse mask cut off.
    mask = ndimage.binary_dilation(included[slices], IN_PLANE).repeat(2, axis=1).repeat(2, axis=2)
    return Thorax(layout, hu[slices] * mask, uptake[slices] * mask, foci[slices])


def _check_pet_coverage(lungs: Lungs, suv: Volume) -> None:
    indices = suv.to_indices(lungs.points_mm)
    covered = ((indices >= -0.5) & (indices <= np.subtract(suv.voxels.shape, 0.5))).all(axis=1)
    if (fraction := covered.mean()) < _MIN_COVERED_FRACTION:
        raise NoChestError(f"no chest in the PET: it covers {fraction:.0%} of the lungs in the CT")


def _build_patch_grid(lungs: Lungs) -> VoxelGrid:
    """Return a patch grid anchored to the anatomy, and so independent of the table position."""
    points = lungs.points_mm[:, ::-1]
    step = STEP_MM * (1, 2, 2)
    anchor = np.append(points[:, :2].mean(axis=0), lungs.midline_mm)
    before = np.ceil((anchor - points.min(axis=0) + _MARGIN_MM) / step)
    after = np.ceil((points.max(axis=0) - anchor + _MARGIN_MM) / step)
    before[2] = after[2] = max(before[2], after[2])
    return VoxelGrid(anchor + (after - before) / 2 * step, step, tuple(map(int, before + after)))


def _find_hottest_patches(means: FloatImage) -> NDArray[np.intp]:
    """Return each slice's hottest patch; on a plateau, the one with the hottest surroundings."""
    plateau = means >= means.max(axis=(1, 2), keepdims=True) * (1 - 1e-4)
    smoothed = ndimage.gaussian_filter(means, (0, 2, 2), mode="constant") * plateau
    flat = smoothed.reshape(len(means), -1).argmax(axis=1)
    return np.column_stack(np.unravel_index(flat, means.shape[1:]))


def _measure_slice_suv_max(suv: Volume, centre_mm: NDArray[np.float64], excluded: Volume) -> float:
    """Return the highest SUV around `centre_mm` on its one nearest slice, outside `excluded`."""
    half_width_mm = FOCUS_WIDTH_MM / 2
    nearby = suv.crop(Box(centre_mm, centre_mm).padded(half_width_mm))
    axis = int(np.abs(nearby.affine[2, :3] / nearby.spacing).argmax())  # the one nearest to z
    distances = np.abs(np.arange(nearby.voxels.shape[axis]) - nearby.to_indices(centre_mm)[axis])
    slice_index = int(distances.round(4).argmin())
    indices = np.indices(nearby.voxels.shape).take(slice_index, axis + 1).reshape(3, -1).T
    points_mm = nearby.to_mm(indices)
    is_outlined = (np.abs(points_mm - centre_mm)[:, :2] <= half_width_mm).all(axis=1)
    coordinates = excluded.to_indices(points_mm).T
    is_excluded = ndimage.map_coordinates(excluded.voxels, coordinates, order=0)
    return _finite_max(nearby.voxels[*indices[is_outlined & ~is_excluded].T])


def _measure_region_suv_max(suv: Volume, region: Volume) -> float:
    """Return the highest SUV of the voxels in or next to a region."""
    near = suv.crop(Box.from_points(region.to_mm(np.argwhere(region.voxels))).padded(STEP_MM[0]))
    to_region = np.linalg.inv(region.affine) @ near.affine
    dilated = ndimage.maximum_filter(region.voxels, 3)
    within = ndimage.affine_transform(dilated, to_region, output_shape=near.voxels.shape, order=0)
    return _finite_max(near.voxels[within])


def _finite_max(values: NDArray[Any]) -> float:
    return float(np.max(values, initial=0, where=np.isfinite(values)))
