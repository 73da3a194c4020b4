"""Separating tumour foci from physiological uptake, by zones derived from the lungs' shape.

Masks are [z, y, x] on voxels of `STEP_MM`, with the midline in the middle of x. No rule
distinguishes left from right, so a mirrored patient has mirrored zones.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from retrieval.petct.grid import BoolImage, FloatImage
from retrieval.petct.lungs import IN_PLANE, STEP_MM, VOXEL_ML, compute_convex_hulls

_NOTCH_MM = 20  # a dent in the lung rounder than this is heart or diaphragm; a sharper one is not
_HEART_RADIUS_MM = 25  # the heart holds a ball of this radius, and a hilum does not
_HEART_SPILL_MM = 12  # uptake seems to reach this far past the heart: blur, beating, breathing
_HEART_HEIGHT = 0.38  # of the way from the diaphragm to the apex; only the ventricles are hot
_MIN_HEART_HEIGHT_MM = 60
_HEART_DEPTHS = 0.62, 0.42  # of the way from front to back, at its base and below the hila
_MAX_DOME_DIFFERENCE_MM = 30  # one half of the diaphragm stands at most this far above the other
_SPINE_DEPTH, _SPINE_HALF_WIDTH_MM = 0.72, 20


@dataclass(frozen=True, eq=False)
class ChestZones:
    cavity: BoolImage
    """Lungs and mediastinum, above the diaphragm."""
    searched: BoolImage
    """The cavity without heart and spine."""
    heart_and_abdomen: BoolImage
    """Where high uptake is physiological."""


def find_zones(lungs: BoolImage) -> ChestZones:
    # The other side shows where the wall is when a mass or a collapse has taken a lung's place.
    hull = compute_convex_hulls(lungs | ndimage.binary_erosion(lungs[..., ::-1], IN_PLANE))
    to_lung_mm = _compute_distance_map_mm(lungs)
    lung_field = hull & (_compute_distance_map_mm(to_lung_mm > _NOTCH_MM) > _NOTCH_MM)
    floors = np.where(lungs.any(axis=0), lungs.argmax(axis=0), len(lungs))
    domes = _find_dome_levels(lungs, floors)
    z, y, x = np.ix_(*map(np.arange, lungs.shape))
    # A mass on the diaphragm hides the floor, but the two sides' floors differ only so much.
    floors = np.minimum(floors, floors[:, ::-1] + _MAX_DOME_DIFFERENCE_MM / STEP_MM[0])
    cavity = lungs | lung_field | (hull & (z >= np.minimum(floors, domes)))

    slices, rows, columns = np.nonzero(hull)
    depth = (y - rows.min()) / np.ptp(rows)
    lateral_mm = np.abs(x - (lungs.shape[2] - 1) / 2) * STEP_MM[2]
    central = lateral_mm < np.ptp(columns) * STEP_MM[2] / 4
    base = domes.mean()
    top = base + max(_HEART_HEIGHT * (slices.max() - base), _MIN_HEART_HEIGHT_MM / STEP_MM[0])
    back = np.interp(z, (base, top), _HEART_DEPTHS)
    mediastinum = hull & central & ~lung_field & (z <= top) & (depth < back)
    radius_mm = min(_HEART_RADIUS_MM, 0.7 * to_lung_mm[mediastinum & cavity].max(initial=0))
    extent_mm = radius_mm + _HEART_SPILL_MM
    core = mediastinum & (to_lung_mm >= radius_mm) & (z <= top - extent_mm / STEP_MM[0])
    core &= depth < back - radius_mm / STEP_MM[1] / np.ptp(rows)
    heart = mediastinum | (_compute_distance_map_mm(core) <= extent_mm)
    spine = (depth > _SPINE_DEPTH) & (lateral_mm < _SPINE_HALF_WIDTH_MM) & ~lungs
    return ChestZones(cavity, cavity & ~heart & ~spine, heart | (~cavity & (z < domes)))


def _compute_distance_map_mm(mask: BoolImage) -> NDArray[np.float64]:
    """Return each voxel's distance to the nearest of the mask."""
    if not mask.any():
        return np.full(mask.shape, np.inf)
    return np.asarray(ndimage.distance_transform_edt(~mask, sampling=STEP_MM))


def _find_dome_levels(lungs: BoolImage, floors: NDArray[np.intp]) -> NDArray[np.float64]:
    """Return, for each x, the slice at the top of that side's diaphragm.

    Tall columns of lung stand on the diaphragm, and short ones on the heart or a mass. A side
    that ends far above the other has lost its lower lobe, and takes its level from the other.
    """
    levels = []
    for side in np.split(np.arange(lungs.shape[2]), 2):
        heights = lungs[..., side].sum(axis=0)
        tall = heights > max(0.6 * heights.max(), lungs.sum(axis=0).max() / 4)
        levels.append(np.percentile(floors[:, side][tall], 90) + 1 if tall.any() else np.inf)
    highest = min(levels) + _MAX_DOME_DIFFERENCE_MM / STEP_MM[0]
    return np.repeat(np.minimum(levels, highest), lungs.shape[2] // 2)


_MIN_FOCUS_SUV = 2.5  # the usual threshold for a suspicious lesion
_EDGE_FRACTION, _MIN_EDGE_SUV = 0.45, 2.0  # of a region's peak; the blood pool
_MIN_SEARCHED_FRACTION = 0.3  # of a region; the rest may be in the wall or the neck
_AGAINST_LUNG, _WITHIN_LUNG = 0.4, 0.7  # fractions of lung in a region's surroundings
_MAX_FOCUS_ML = 1500
_MAX_REGIONS = 60


@dataclass(frozen=True, eq=False)
class Uptake:
    foci: tuple[BoolImage, ...]
    """The hot regions that stand out in the chest, the most prominent first."""
    elsewhere: BoolImage
    """The hot regions of heart, spine, neck and abdomen, with the blur around them."""
    physiological: BoolImage
    """The part of `elsewhere` that belongs to the heart or the abdomen."""


def classify_uptake(suv: FloatImage, zones: ChestZones, lungs: BoolImage) -> Uptake:
    """Grow a region from each peak, and judge it as a whole by where it lies.

    So the rim of a myocardium or liver that spills into the lung is not taken for a tumour, and
    a tumour that is hottest where it has entered the wall is still one. Away from the lung,
    where vessels and the oesophagus take up tracer too, a peak counts half.
    """
    near = ndimage.maximum_filter(zones.cavity, 13)
    peaks = np.argwhere(near & (suv >= _MIN_FOCUS_SUV) & (suv == ndimage.maximum_filter(suv, 3)))
    peaks = peaks[np.argsort(-suv[*peaks.T], kind="stable")]

    foci: list[tuple[float, BoolImage]] = []
    visited, elsewhere, physiological = (np.zeros_like(near) for _ in range(3))
    for _ in range(_MAX_REGIONS):
        if not len(peaks := peaks[~visited[*peaks.T]]):
            break
        peak = tuple(peaks[0])
        edge_suv = max(_EDGE_FRACTION * suv[peak], _MIN_EDGE_SUV)
        labels, _ = ndimage.label(~visited & (suv >= edge_suv))
        region = labels == labels[peak]
        blurred = _dilate_region(region)
        visited |= blurred
        contact = lungs[blurred & ~region].sum() / max((blurred & ~region).sum(), 1)
        if zones.searched[region].mean() < _MIN_SEARCHED_FRACTION and contact < _WITHIN_LUNG:
            elsewhere |= blurred
            if zones.heart_and_abdomen[region].mean() > 0.5:
                physiological |= blurred
            continue
        prominence = suv[peak] / max(1, 2 - contact / _AGAINST_LUNG)
        if prominence >= _MIN_FOCUS_SUV and region.sum() * VOXEL_ML < _MAX_FOCUS_ML:
            foci.append((prominence, region))
    regions = tuple(region for _, region in sorted(foci, key=lambda f: -f[0]))
    return Uptake(regions, elsewhere, physiological)


def _dilate_region(region: BoolImage) -> BoolImage:
    """Return the region with two more voxels all round."""
    filled = (np.flatnonzero(region.any(axis=across)) for across in ((1, 2), (0, 2), (0, 1)))
    box = tuple(slice(max(indices[0] - 2, 0), indices[-1] + 3) for indices in filled)
    dilated = np.zeros_like(region)
    dilated[box] = ndimage.maximum_filter(region[box], 5)
    return dilated
