"""One pass of the outline network, and its result on the scan's grid."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from retrieval.geometry import Box, Volume
from retrieval.lesion.lung import AERATED_HU, is_in_lung
from retrieval.lesion.outline.patch import Patch, compute_patch_width_mm
from retrieval.lesion.sampling import AIR_HU, METAL_HU, sample_box
from retrieval.metrics import FloatArray
from retrieval.networks import Network

NO_POINTS = np.empty((0, 3))

_MAX_LOGIT = 6.0
_CROP_MARGIN_MM = 3.0
_EDGE_FRACTION, _EDGE_BLUR = 0.4, 0.2  # as fractions of the way from lung to lesion
_EDGE_BIAS = 0.2
_MIN_CONTRAST_HU = 100.0
_MIN_SOFT_TISSUE_HU, _MAX_FAT_HU, _FAT_BLUR_MM = 0.0, -40.0, 0.8
_MIN_KEPT_FRACTION = 0.3
_MIN_ISLAND_FRACTION = 0.15  # of the largest area in the same slice
_STABILITY_THRESHOLDS = (1.5, -1.5)
_EXTENT_PER_DEVIATION = 4.5  # the square root of 20 in an ellipsoid
_FLIPPED_AXES = ((), (-1, -2), (-1, -3), (-2, -3))
_CONNECTIVITY = np.ones((3, 3, 3))


@dataclass(frozen=True, eq=False)
class Prediction:
    """`logits` on the grid of `patch`, and the centres of the lesion's voxels: `points_mm`."""

    patch: Patch
    logits: NDArray[np.float32]
    points_mm: FloatArray

    @classmethod
    def from_logits(cls, patch: Patch, logits: NDArray[np.float32]) -> Self:
        """The lesion has at least the voxel of the highest logit."""
        indices = np.argwhere(logits >= min(0.0, float(logits.max())))
        return cls(patch, logits, Volume(logits, patch.affine).to_mm(indices))

    @property
    def box(self) -> Box:
        return Box.from_points(self.points_mm).padded(self.patch.step_mm / 2)

    @property
    def volume_mm3(self) -> float:
        return len(self.points_mm) * self.patch.step_mm**3

    @property
    def extent_mm(self) -> float:
        """The longest side, from second moments, which depend less on the grid than `box` does."""
        variances = self.points_mm.var(axis=0) + self.patch.step_mm**2 / 12
        return _EXTENT_PER_DEVIATION * float(np.sqrt(variances.max()))

    @property
    def stability(self) -> float:
        """The volume at a strict threshold over that at a lax one: 1 for a sharp edge."""
        strict, lax = (np.count_nonzero(self.logits > x) for x in _STABILITY_THRESHOLDS)
        return int(strict) / max(int(lax), 1)

    def build_centred_patch(self) -> Patch:
        """Return the patch that is centred on the predicted lesion and scaled to it."""
        return Patch(self.points_mm.mean(axis=0), compute_patch_width_mm(self.extent_mm))

    def measure_contrast_hu(self, volume: Volume) -> float:
        """Return the largest difference between a quartile inside the lesion and around it."""
        hu = sample_box(volume, self.patch.box, self.logits.shape, extend=True)
        is_inside = self.logits > 0
        is_shell = ndimage.binary_dilation(is_inside, iterations=2) & ~is_inside
        if not is_shell.any():
            return 0.0
        inside, shell = (np.percentile(hu[part], (25, 50, 75)) for part in (is_inside, is_shell))
        return float(np.abs(inside - shell).max())

    def compute_dice(self, other: Prediction) -> float:
        indices = Volume(other.logits, other.patch.affine).to_indices(self.points_mm)
        logits = ndimage.map_coordinates(other.logits, indices.T, order=1, cval=-_MAX_LOGIT)
        overlap_mm3 = float(np.mean(logits > 0)) * self.volume_mm3
        return 2 * overlap_mm3 / (self.volume_mm3 + other.volume_mm3)

    def add_logits(self, other: Prediction) -> Prediction:
        """Return the sum of two predictions, on the grid of this one."""
        source = Volume(other.logits, other.patch.affine)
        logits = sample_box(source, self.patch.box, self.logits.shape)
        return self.from_logits(self.patch, self.logits + np.nan_to_num(logits, nan=-_MAX_LOGIT))

    def resample_mask(self, volume: Volume) -> Volume:
        """Return the mask on a crop of the grid of `volume`. It has at least one voxel."""
        crop = volume.crop(self.box.padded(_CROP_MARGIN_MM))
        # The crop's (column, row, slice) indices stand in for patient mm.
        to_crop = (np.linalg.inv(crop.affine) @ self.patch.affine)[[2, 1, 0, 3]]
        cells = Box((-0.5, -0.5, -0.5), np.subtract(crop.voxels.shape[::-1], 0.5))
        logits = sample_box(Volume(self.logits, to_crop), cells, crop.voxels.shape)
        logits = np.nan_to_num(logits, nan=-np.inf, copy=False)
        hu = np.nan_to_num(crop.voxels.astype(np.float32), nan=AIR_HU).clip(AIR_HU, METAL_HU)
        is_fat = _find_surrounding_fat(crop, hu, logits > 0)
        if is_fat.any() and not is_in_lung(volume, self.box):
            logits[is_fat] = -_MAX_LOGIT
        else:
            logits += _compute_edge_logits(hu, logits > 0)
        return Volume(_remove_islands(logits >= min(0.0, float(logits.max())), crop), crop.affine)


def _remove_islands(mask: NDArray[np.bool_], crop: Volume) -> NDArray[np.bool_]:
    """Return the largest component of `mask`, without parts that are specks in their axial slice.

    Those are vessels beside the lesion, which would lengthen its axes.
    """
    axial_axis = int(np.argmax(np.abs(crop.affine[2, :3]) / crop.spacing))
    for pixels in np.moveaxis(mask, axial_axis, 0):
        labels, component_count = ndimage.label(pixels)
        if component_count > 1:
            areas = np.bincount(labels[pixels])
            pixels &= (areas >= _MIN_ISLAND_FRACTION * areas.max())[labels]
    labels = ndimage.label(mask, _CONNECTIVITY)[0]
    return np.asarray(labels == np.bincount(labels[mask]).argmax())


def _find_surrounding_fat(
    crop: Volume, hu: NDArray[np.float32], is_inside: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """Return the fat and gas that reach into a soft-tissue lesion from outside it.

    Enclosed fat or gas belongs to the lesion, as does all of a lesion that consists of fat.
    """
    if not is_inside.any() or np.percentile(hu[is_inside], 60) < _MIN_SOFT_TISSUE_HU:
        return np.zeros_like(is_inside)
    is_fat = ndimage.gaussian_filter(hu, _FAT_BLUR_MM / crop.spacing) < _MAX_FAT_HU
    is_kept = ndimage.binary_fill_holes(is_inside & ~is_fat)
    # The blur would erase a lesion of a few voxels.
    is_erased = is_kept.sum() < _MIN_KEPT_FRACTION * is_inside.sum()
    return np.zeros_like(is_inside) if is_erased else np.asarray(is_inside & ~is_kept)


def _compute_edge_logits(
    hu: NDArray[np.float32], is_inside: NDArray[np.bool_]
) -> NDArray[np.float32]:
    """Return logits that move an edge against aerated lung to where the scan's own voxels show it.

    A patch is often coarser than the scan. The logits are zero for a lesion outside the lung.
    """
    if is_inside.all() or not is_inside.any():
        return np.zeros_like(hu)
    lung_hu = float(np.percentile(hu[~is_inside], 25))
    if lung_hu > AERATED_HU:
        return np.zeros_like(hu)
    lesion_hu = min(float(np.percentile(hu[is_inside], 75)), 0.0)
    contrast_hu = max(lesion_hu - lung_hu, _MIN_CONTRAST_HU)
    fractions = (hu - lung_hu) / contrast_hu
    return np.asarray(_EDGE_BIAS + np.tanh((fractions - _EDGE_FRACTION) / _EDGE_BLUR), np.float32)


def predict_lesion(
    network: Network,
    volume: Volume,
    patch: Patch,
    clicks_mm: FloatArray = NO_POINTS,
    edge_points_mm: FloatArray = NO_POINTS,
    *,
    average_flips: bool = False,
) -> Prediction | None:
    """Return the lesion at the mark, or without one at the centre; None if there is none.

    `average_flips` averages four orientations of the patch, which is slower and more accurate.
    """
    inputs = patch.build_input(volume, clicks_mm, edge_points_mm)
    outputs = [
        np.flip(network.run(np.flip(inputs, axes)[None])[0], axes)
        for axes in (_FLIPPED_AXES if average_flips else _FLIPPED_AXES[:1])
    ]
    logits = np.clip(np.mean(outputs, axis=0), -_MAX_LOGIT, _MAX_LOGIT)
    indices = np.argwhere(logits > 0)
    points_mm = Volume(logits, patch.affine).to_mm(indices)
    scan_indices = volume.to_indices(points_mm) + 0.5
    is_scanned = ((scan_indices >= 0) & (scan_indices <= volume.voxels.shape)).all(axis=1)
    if not is_scanned.any():
        return None
    # Of several components, keep the one with the most voxels near the mark.
    labels = ndimage.label(logits > 0, _CONNECTIVITY)[0][*indices.T]
    target_mm = clicks_mm[0] if len(clicks_mm) else patch.centre_mm
    distances = np.linalg.norm(points_mm - target_mm, axis=1) / patch.width_mm
    is_kept = labels == np.bincount(labels, is_scanned / (distances + 0.03) ** 4).argmax()
    logits[*indices[~is_kept].T] *= -1
    return Prediction(patch, logits, points_mm[is_kept & is_scanned])
