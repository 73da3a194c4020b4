"""Site maps: one scan, prepared once for the site network and queried for any number of marks."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.ndimage import map_coordinates
from scipy.special import expit, softmax

from retrieval.errors import InputError
from retrieval.geometry import Box, Volume
from retrieval.lesion.lung import is_in_lung
from retrieval.lesion.sampling import MAX_WIDTH_MM, check_box
from retrieval.networks import Network, load_network
from retrieval.sites.classes import (
    LESION_CHANNEL,
    TISSUES_BY_SITE,
    UNSCANNED_HU,
    VOXEL_MM,
    Tissue,
)
from retrieval.sites.context import build_pyramid, sample_context
from retrieval.sites.grid import insert_detail, resample_for_network
from retrieval.sites.structures import Floats, MarkSamples, find_spanned_structure

CONTEXT_MM = 96.0
"""How far above and below a box the network is given the scan."""
DETAIL_MM, CONTEXT_STEP_MM = 18.0, 12.0
"""Beyond the first distance from a box, the network reads little but means of the second's size."""

MIN_SITE_PROBABILITY = 0.55
MIN_SITE_PROBABILITY_IN_CROP = 0.9
OTHER_TISSUE_WEIGHT = 0.4
"""A box at an organ's edge holds much other tissue, which is weak evidence against the organ."""
MIN_LUNG_PROBABILITY_IF_AERATED = 0.2
MIN_LUNG_PROBABILITY_IF_AERATED_IN_CROP = 0.5
MIN_SIDE_FRACTION = 0.9
MIN_LOBE_FRACTION = 0.8

_MIN_FULL_VIEW_MM = (200.0, 150.0, 30.0)
"""A volume smaller than this along x, y or z is a crop, in which organs are easily confused."""

_SURROUNDING_MARGIN_MM = 6.0
_MAX_CENTRAL_RADIUS_MM = 16.0
_NEIGHBOURS_MM = VOXEL_MM * (np.indices((3, 3, 3)).reshape(3, -1).T - 1)

SIDE_AND_LOBE = {
    Tissue.RIGHT_UPPER_LOBE: ("right", "upper"),
    Tissue.RIGHT_MIDDLE_LOBE: ("right", "middle"),
    Tissue.RIGHT_LOWER_LOBE: ("right", "lower"),
    Tissue.LEFT_UPPER_LOBE: ("left", "upper"),
    Tissue.LEFT_LOWER_LOBE: ("left", "lower"),
    Tissue.RIGHT_KIDNEY: ("right", ""),
    Tissue.LEFT_KIDNEY: ("left", ""),
}


def _build_ball_points(count: int) -> Floats:
    """Return the points of a `count`³ lattice that lie in the unit ball."""
    lattice = np.stack(np.meshgrid(*[np.linspace(-1, 1, count)] * 3), axis=-1).reshape(-1, 3)
    return lattice[np.linalg.norm(lattice, axis=1) < 1]


_BALL = _build_ball_points(8)
_OFF_CENTRE = _BALL[np.linalg.norm(_BALL, axis=1) > 0.8]
_SPHERE = _OFF_CENTRE / np.linalg.norm(_OFF_CENTRE, axis=1, keepdims=True)
_POLES = _SPHERE[:, 2] > 0.8, _SPHERE[:, 2] < -0.8


@dataclass(frozen=True)
class Location:
    """Where a lesion lies. A field is "" when it is uncertain or does not apply."""

    site: str = ""
    """One of `SITES`."""
    side: str = ""
    """"left" or "right", in lung and kidney."""
    lobe: str = ""
    """"upper", "middle" or "lower", in lung."""


class SiteMap:
    """Organ and lesion probabilities of one CT at 3 mm. `compute_site_map` makes one."""

    def __init__(
        self, volume: Volume, grid: Volume, network: Network, detail: Volume | None = None
    ) -> None:
        self._volume = detail or volume
        self._pyramid = build_pyramid(grid.voxels)
        self._grid = Volume(self._pyramid[0], grid.affine)
        self._network = network
        self._is_crop = bool(np.less(volume.bounds.widths, _MIN_FULL_VIEW_MM).any())

    def locate(self, box: Box) -> Location:
        """Return the site, side and lobe of the lesion in `box`."""
        self._check_coverage(box)
        semi_axes = np.maximum(np.divide(box.widths, 2), VOXEL_MM / 2)
        interior = self._compute_mean_probabilities(box.centre + 0.8 * semi_axes * _BALL)
        if self._is_crop:
            location = _choose_location(interior, MIN_SITE_PROBABILITY_IN_CROP)
            probabilities = interior
            min_lung_probability = MIN_LUNG_PROBABILITY_IF_AERATED_IN_CROP
        else:
            # The network may leave a tumour out of its organ, or extend an organ into a neighbour.
            shell = box.centre + (semi_axes + _SURROUNDING_MARGIN_MM) * _SPHERE
            probabilities = (interior + self._compute_mean_probabilities(shell)) / 2
            weighted = probabilities.copy()
            weighted[Tissue.OTHER] *= OTHER_TISSUE_WEIGHT
            weighted /= max(float(weighted.sum()), 1e-9)
            location = _choose_location(weighted, MIN_SITE_PROBABILITY)
            min_lung_probability = MIN_LUNG_PROBABILITY_IF_AERATED
        # The network takes a lesion against the pleura partly for the tissue behind it.
        may_be_lung = probabilities[TISSUES_BY_SITE["lung"]].sum() >= min_lung_probability
        if not location.site and may_be_lung and is_in_lung(self._volume, box):
            return _build_location("lung", probabilities)
        return location

    def find_normal_structure(self, points_mm: ArrayLike) -> str:
        """Return the normal structure that a mark spans from edge to edge, or "" unless sure.

        `points_mm`, shape (n, 3), are a line's two ends, an outline or a box's corners. The result
        is "great vessel", "heart", "liver", "kidney" or "spleen".
        """
        points = np.asarray(points_mm, dtype=np.float64)
        if points.ndim != 2 or points.shape[1] != 3 or not len(points):
            raise InputError(f"points_mm must have shape (n, 3), not {points.shape}")
        box = Box.from_points(points)
        self._check_coverage(box)
        if len(points) == 2:
            radii = points - box.centre
            interior = np.linspace(-0.8, 0.8, 33)[:, None] * radii[0]
        else:
            semi_axes = np.divide(box.widths, 2)
            radii = (np.vstack([np.eye(3), -np.eye(3)]) * semi_axes)[
                np.tile(semi_axes > VOXEL_MM, 2)
            ]
            interior = 0.8 * semi_axes * _BALL
        lengths = np.linalg.norm(radii, axis=1, keepdims=True)
        if self._is_crop or not lengths.any():
            return ""
        inside, lesion_probabilities = self._sample(box.centre + interior)
        beyond, _ = self._sample(box.centre + radii * (1.1 + 4.5 / lengths))
        if len(inside) < len(interior) or not len(beyond):
            return ""
        length_mm = 2 * float(lengths.max())
        central = box.centre + min(length_mm / 4, _MAX_CENTRAL_RADIUS_MM) * _BALL
        sphere = box.centre + (length_mm / 2 + VOXEL_MM) * _SPHERE
        distant = self._grid.to_mm(self._find_scanned_voxels(sphere))
        samples = MarkSamples(
            length_mm,
            inside,
            beyond,
            lesion_probabilities,
            inner_hu=self._sample_mean_hu(box.centre + interior),
            central_hu=self._sample_hu(central),
            distant_probabilities=self._sample(distant)[0],
            distant_hu=self._sample_mean_hu(distant),
            pole_probabilities=np.array(
                [self._compute_mean_probabilities(sphere[is_pole]) for is_pole in _POLES]
            ),
        )
        return find_spanned_structure(samples)

    def _check_coverage(self, box: Box) -> None:
        scan, grid = self._volume.bounds, self._grid.bounds
        if np.less(box.high, scan.low).any() or np.greater(box.low, scan.high).any():
            raise InputError("the box lies outside the scan")
        if box.high[2] < grid.low[2] - VOXEL_MM or box.low[2] > grid.high[2] + VOXEL_MM:
            raise InputError("the box lies outside the site map: pass it to compute_site_map")

    def _find_scanned_voxels(self, points_mm: Floats) -> NDArray[np.intp]:
        indices = self._grid.find_nearest_voxels(points_mm)
        return np.asarray(indices[self._grid.voxels[*indices.T] > UNSCANNED_HU])

    def _sample(self, points_mm: Floats) -> tuple[Floats, Floats]:
        """Return the class and the lesion probabilities at those points that were scanned."""
        indices = self._find_scanned_voxels(points_mm)
        if not len(indices):
            return np.empty((0, len(Tissue))), np.empty(0)
        logits = self._network.run(sample_context(self._pyramid, indices))
        return softmax(logits[:, :LESION_CHANNEL], axis=1), expit(logits[:, LESION_CHANNEL])

    def _sample_hu(self, points_mm: Floats) -> Floats:
        indices = np.moveaxis(self._grid.to_indices(points_mm), -1, 0)
        return np.asarray(map_coordinates(self._grid.voxels, indices, float, 0, mode="nearest"))

    def _sample_mean_hu(self, points_mm: Floats) -> Floats:
        """Return the mean of the 27 voxels around each point."""
        return np.asarray(self._sample_hu(points_mm[:, None] + _NEIGHBOURS_MM).mean(axis=1))

    def _compute_mean_probabilities(self, points_mm: Floats) -> Floats:
        probabilities, _ = self._sample(points_mm)
        return np.asarray(probabilities.sum(axis=0) / max(len(probabilities), 1))


def _choose_location(probabilities: Floats, min_probability: float) -> Location:
    """Return the location whose site has `min_probability`, which must exceed 0.5."""
    for site, tissues in TISSUES_BY_SITE.items():
        if probabilities[tissues].sum() >= min_probability:
            return _build_location(site, probabilities)
    return Location()


def _build_location(site: str, probabilities: Floats) -> Location:
    """Return `site` with its side and lobe, where one holds most of the site's probability."""
    tissues = TISSUES_BY_SITE[site]
    best = tissues[probabilities[tissues].argmax()]
    if best not in SIDE_AND_LOBE:
        return Location(site)
    side, lobe = SIDE_AND_LOBE[best]
    fractions = probabilities / probabilities[tissues].sum()
    same_side = [tissue for tissue in tissues if SIDE_AND_LOBE[tissue][0] == side]
    if fractions[same_side].sum() < MIN_SIDE_FRACTION:
        return Location(site)
    return Location(site, side, lobe if fractions[best] >= MIN_LOBE_FRACTION else "")


def compute_site_region(box: Box) -> Box:
    """Return the part of a scan that is needed to locate `box`: a slab of whole slices."""
    return box.padded((MAX_WIDTH_MM, MAX_WIDTH_MM, CONTEXT_MM))


def compute_site_map(
    volume: Volume,
    boxes: Iterable[Box] = (),
    *,
    network: Network | None = None,
    detail: Volume | None = None,
) -> SiteMap:
    """Return the site map of a CT in HU: of the slab around `boxes`, or without any, all of it.

    `network` replaces the shipped one. Given `detail`, the slices within `DETAIL_MM` of the boxes,
    those of `volume` may be `CONTEXT_STEP_MM` apart.
    """
    regions = []
    for box in boxes:
        check_box(volume, box)
        regions.append(compute_site_region(box))
    if max(volume.bounds.widths) > MAX_WIDTH_MM:
        raise InputError(f"the scan is larger than a patient: over {MAX_WIDTH_MM:.0f} mm")
    grid = resample_for_network(volume, regions)
    if detail:
        for region in regions:
            insert_detail(grid, detail, region.padded((0, 0, DETAIL_MM - VOXEL_MM - CONTEXT_MM)))
    return SiteMap(volume, grid, network or load_network("sites"), detail)


def identify_site(volume: Volume, box: Box) -> str:
    """Return the site of the lesion in `box` of a CT in HU: one of `SITES`, or "" when unsure."""
    return compute_site_map(volume, [box]).locate(box).site
