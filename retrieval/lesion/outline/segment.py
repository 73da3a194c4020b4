"""Segmenting the lesion at a point, a line or a 2D outline.

The network first runs with the mark as an input. It then runs without the mark, on patches centred
on its last result, so that different marks give the same mask. Where that mask contradicts the
mark, the first result is used, for a line or an outline together with the ray method. A result
that does not fit the length of the mark is never returned.
"""

import numpy as np
from numpy.typing import ArrayLike

from retrieval.errors import InputError
from retrieval.geometry import Box, Volume
from retrieval.lesion import grow
from retrieval.lesion.lung import AERATED_HU, is_in_lung
from retrieval.lesion.outline.measurement import Outline, measure_mask
from retrieval.lesion.outline.patch import (
    CLICK_WIDTH_MM,
    MAX_EDGE_POINTS,
    Patch,
    compute_patch_width_mm,
)
from retrieval.lesion.outline.prediction import Prediction, predict_lesion
from retrieval.lesion.outline.rays import predict_with_rays
from retrieval.lesion.sampling import check_box, sample_box
from retrieval.metrics import FloatArray
from retrieval.networks import Network, load_network

_CLICK_REGION_MM = 100.0
_MAX_AIR_HU, _AIR_MARGIN_MM = -950.0, 3.0
_MAX_ZOOM_COUNT = 6
_MIN_ZOOM_FACTOR = 1.08
_CENTRING_PASS_COUNT = 3
_WIDE_CLICK_WIDTH_MM = 70.0
_MIN_CLICK_STABILITY = 0.2
_MIN_CLICK_CONTRAST_HU = 6.0
_MAX_CLICK_DISTANCE_MM = 3.0

# The mark-independent mask must agree this well with a click's result, or with an edge's.
_MIN_CLICK_DICE = 0.6
_MIN_NODULE_DICE, _MIN_MASS_DICE = 0.75, 0.87
_MAX_SIZE_RATIO = 1.2

_MIN_MARK_COVERAGE = 0.55
_MAX_MARK_RATIO, _MARK_TOLERANCE_MM = 2.0, 4.0
_MIN_LUNG_CONTRAST_HU = 100.0


class NoOutlineError(InputError):
    """The mark is valid, but no lesion can be segmented at it."""


class MarkInAirError(NoOutlineError):
    """There is only air at the mark."""


def compute_outline_region(points_mm: ArrayLike) -> Box:
    """Return the region of the scan that `segment_lesion` may read for `points_mm`."""
    mark_box = Box.from_points(grow.validate_points(points_mm))
    if mark_box.diagonal < grow.MAX_POINT_SIZE_MM:
        return mark_box.padded(_CLICK_REGION_MM)
    radius_mm = 0.75 * compute_patch_width_mm(mark_box.diagonal)
    return Box(mark_box.centre, mark_box.centre).padded(radius_mm)


def segment_lesion(
    volume: Volume, points_mm: ArrayLike, *, network: Network | None = None
) -> Outline:
    """Segment and measure the lesion that `points_mm`, shape (n, 3), marks in a CT.

    The mark is a point, a line, two crossed lines, a rectangle or an outline, in any plane. The
    mask is on the grid of `volume`. `network` replaces the shipped one. Raises `NoOutlineError`
    if there is no lesion to segment, and `InputError` if the mark is malformed or lies outside
    `volume`.
    """
    points = grow.validate_points(points_mm)
    mark_box = Box.from_points(points)
    check_box(volume, mark_box)
    volume = volume.crop(compute_outline_region(points))
    network = network or load_network("outline")
    if mark_box.diagonal < grow.MAX_POINT_SIZE_MM:
        prediction = _segment_at_click(network, volume, np.array([mark_box.centre]))
    else:
        prediction = _segment_within_edge(network, volume, points)
    if prediction:
        return measure_mask(volume, prediction.resample_mask(volume))
    hu = sample_box(volume, mark_box.padded(_AIR_MARGIN_MM), (9, 9, 9), extend=True)
    if np.percentile(hu, 95) < _MAX_AIR_HU:
        raise MarkInAirError("the mark lies in air")
    raise NoOutlineError("no lesion could be outlined at the mark")


def _segment_at_click(network: Network, volume: Volume, click_mm: FloatArray) -> Prediction | None:
    marked = _predict_from_click(network, volume, click_mm, CLICK_WIDTH_MM)
    if not (marked and _is_nodule(volume, marked)):
        # Inside a large lesion, the narrow patch shows only texture or a part such as necrosis.
        wide = _predict_from_click(network, volume, click_mm, _WIDE_CLICK_WIDTH_MM)
        visible = [
            candidate
            for candidate in (marked, wide)
            if candidate and candidate.measure_contrast_hu(volume) >= _MIN_CLICK_CONTRAST_HU
        ]
        marked = max(visible, key=lambda candidate: candidate.stability, default=None)
        if marked is None or marked.stability < _MIN_CLICK_STABILITY:
            return None
    centred = _predict_without_mark(network, volume, marked)
    return centred if centred.compute_dice(marked) >= _MIN_CLICK_DICE else marked


def _segment_within_edge(
    network: Network, volume: Volume, points_mm: FloatArray
) -> Prediction | None:
    """Return the network's result if it fits the mark, or else the ray method's."""
    rays = predict_with_rays(volume, points_mm)
    marked = _predict_from_edge(network, volume, points_mm)
    if marked and _fits_mark(marked, points_mm):
        combined = _combine_predictions(network, volume, marked, rays)
        return combined if _fits_mark(combined, points_mm) else marked
    # The reader may see a lesion that is too faint for the network, but not one in plain lung.
    hu = sample_box(volume, Box.from_points(points_mm), (9, 9, 9), extend=True)
    is_visible = (
        np.percentile(hu, 75) > AERATED_HU
        or np.median(hu) - _measure_lung_hu(volume, rays.box) >= _MIN_LUNG_CONTRAST_HU
    )
    return rays if is_visible and _fits_mark(rays, points_mm) else None


def _combine_predictions(
    network: Network, volume: Volume, marked: Prediction, rays: Prediction
) -> Prediction:
    """Return the mark-independent result if it agrees with the sum of both, or else that sum."""
    guided = marked.add_logits(rays)
    centred = _predict_without_mark(network, volume, marked)
    ratio = centred.extent_mm / guided.extent_mm
    min_dice = _MIN_NODULE_DICE if _is_nodule(volume, guided) else _MIN_MASS_DICE
    is_consistent = centred.compute_dice(guided) >= min_dice
    return centred if is_consistent and max(ratio, 1 / ratio) <= _MAX_SIZE_RATIO else guided


def _fits_mark(prediction: Prediction, points_mm: FloatArray) -> bool:
    """Return whether `prediction` covers most of the mark's longest axis, and little more."""
    prior = grow.ShapePrior.from_points(points_mm)
    direction = max(prior.rim, key=np.linalg.norm)
    direction = direction / np.linalg.norm(direction)
    mark_mm = prior.radius_mm * prior.rim @ direction
    lesion_mm = (prediction.points_mm - prior.centre_mm) @ direction
    overlap_mm = np.ptp(lesion_mm.clip(mark_mm.min(), mark_mm.max())) + prediction.patch.step_mm
    return bool(
        overlap_mm >= _MIN_MARK_COVERAGE * np.ptp(mark_mm)
        and np.ptp(lesion_mm) <= _MAX_MARK_RATIO * np.ptp(mark_mm) + _MARK_TOLERANCE_MM
    )


def _measure_lung_hu(volume: Volume, box: Box) -> float:
    """Return the lower quartile of the HU in and around `box`."""
    region = box.padded(max(box.widths) / 4)
    return float(np.percentile(sample_box(volume, region, (9, 9, 9), extend=True), 25))


def _is_nodule(volume: Volume, prediction: Prediction) -> bool:
    return prediction.extent_mm <= CLICK_WIDTH_MM and is_in_lung(volume, prediction.box)


def _predict_without_mark(network: Network, volume: Volume, marked: Prediction) -> Prediction:
    """Centre the patch on the lesion repeatedly, which converges whatever the mark was."""
    centred = marked
    for _ in range(_CENTRING_PASS_COUNT):
        centred = predict_lesion(network, volume, centred.build_centred_patch()) or centred
    patch = centred.build_centred_patch().quantise()
    return predict_lesion(network, volume, patch, average_flips=True) or centred


def _predict_from_click(
    network: Network, volume: Volume, click_mm: FloatArray, width_mm: float
) -> Prediction | None:
    """Start with a patch of `width_mm`, and scale and move it until it fits the lesion."""
    prediction = predict_lesion(network, volume, Patch(click_mm[0], width_mm), click_mm)
    if prediction is None:
        return None
    for _ in range(_MAX_ZOOM_COUNT):
        patch = prediction.build_centred_patch()
        is_wider = patch.width_mm > _MIN_ZOOM_FACTOR * prediction.patch.width_mm
        prediction = predict_lesion(network, volume, patch, click_mm) or prediction
        if not is_wider:
            break
    distance_mm = np.linalg.norm(prediction.points_mm - click_mm, axis=1).min()
    return prediction if distance_mm <= _MAX_CLICK_DISTANCE_MM + prediction.patch.step_mm else None


def _predict_from_edge(
    network: Network, volume: Volume, points_mm: FloatArray
) -> Prediction | None:
    prior = grow.ShapePrior.from_points(points_mm)
    edge_points_mm = prior.centre_mm + prior.radius_mm * prior.rim
    patch = Patch(prior.centre_mm, compute_patch_width_mm(2 * prior.radius_mm))
    step = 1 + (len(edge_points_mm) - 1) // MAX_EDGE_POINTS
    return predict_lesion(network, volume, patch, edge_points_mm=edge_points_mm[::step])
