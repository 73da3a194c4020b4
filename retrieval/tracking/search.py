"""Looks for a lesion where registration predicts it, and decides whether it is there."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy import ndimage
from skimage.feature import match_template

from retrieval.geometry import Box, Point, Volume, to_point
from retrieval.lesion.lung import AERATED_HU, is_in_lung
from retrieval.lesion.outline.measurement import Outline
from retrieval.lesion.outline.segment import NoOutlineError, segment_lesion
from retrieval.lesion.sampling import AIR_HU, check_box
from retrieval.metrics import FloatArray
from retrieval.tracking.block_matching import Alignment, find_peak, sample_grid, sample_pair
from retrieval.tracking.registration import align_closely, align_region, align_scans

type MatchStatus = Literal["found", "not there", "not covered", "unsure"]

_MIN_SCAN_AGREEMENT = 0.25  # below it, the scans show different parts of the body
_MIN_LOCAL_AGREEMENT = 0.35
_SURE_AGREEMENT = 0.55
_SCALES = (0.7, 1.0, 1.35, 1.8)  # of the lesion's diameter
_MIN_PRESENCE, _MAX_ABSENCE = 0.45, 0.2
_MIN_CORRELATION, _SURE_CORRELATION = 0.4, 0.55
_MIN_CONTRAST_HU = 15.0
_MAX_PHASE_DIFFERENCE_HU = 20.0
_MAX_SIZE_RATIO = 1.6  # between an outline and the template that matched


@dataclass(frozen=True, eq=False)
class LesionMatch:
    """What another scan shows at a lesion's location.

    `centre_mm` is that location in the other scan's patient mm; None if it is unknown. `outline`
    is set if the status is "found". `is_sure` means that both the surroundings and the lesion
    itself match well.
    """

    status: MatchStatus
    centre_mm: Point | None = None
    outline: Outline | None = None
    is_sure: bool = False
    mark_mm: tuple[Point, ...] = ()  # the figure from which `segment_lesion` gives `outline`


@dataclass(frozen=True, eq=False)
class _Evidence:
    """`presence` is the lesion's contrast in the other scan, as a fraction of that in its own."""

    offset_mm: FloatArray
    scale: float
    correlation: float
    presence: float
    can_show_absence: bool


def track_lesion(volume: Volume, box: Box, other: Volume) -> Outline | None:
    """Return the lesion in `box` of `volume` as it is in `other`, or None if there is no match."""
    return match_lesion(volume, box, other).outline


def match_lesion(volume: Volume, box: Box, other: Volume) -> LesionMatch:
    """Look for the lesion in `box` of the CT `volume` in `other`, a CT of the same patient.

    Raises InputError if `box` lies outside `volume`.
    """
    check_box(volume, box)
    is_lung = is_in_lung(volume, box)
    alignment = predict_location(volume, box, other, align_scans(volume, other), is_lung=is_lung)
    if isinstance(alignment, LesionMatch):
        return alignment
    return examine_location(volume, box, other, alignment, is_lung=is_lung)


def predict_location(
    volume: Volume, box: Box, other: Volume, scan_alignment: Alignment, *, is_lung: bool
) -> Alignment | LesionMatch:
    """Return the alignment around `box`, or the result if `other` does not cover it.

    Coarse copies of both scans are enough.
    """
    if (agreement := scan_alignment.agreement) is not None and agreement < _MIN_SCAN_AGREEMENT:
        return LesionMatch("not covered")
    alignment = align_region(volume, box, other, scan_alignment, is_lung=is_lung)
    if not len(other.find_nearest_voxels([alignment.map_points(box.centre)])):
        return LesionMatch("not covered")
    return alignment


def compute_near_margin_mm(box: Box) -> float:
    """Return how far beyond a lesion's `box` `examine_location` reads, in either scan.

    That covers the close alignment, and the outline of a lesion that has grown.
    """
    width_mm = max(box.widths)
    return min(max(32.0, 20 + width_mm), 42 + width_mm / 2)


def examine_location(
    volume: Volume, box: Box, other: Volume, alignment: Alignment, *, is_lung: bool
) -> LesionMatch:
    """Decide from crops that reach `compute_near_margin_mm` beyond the lesion."""
    close = align_closely(volume, box, other, alignment, is_lung=is_lung)
    agreement = close.agreement or 0
    if agreement >= _MIN_LOCAL_AGREEMENT:
        alignment = close
    elif not is_lung or close.agreement is None:  # an organ's interior has few landmarks
        agreement = min(alignment.agreement or 0, _SURE_AGREEMENT - 0.01)
    centre_mm = to_point(alignment.map_points(box.centre))
    aligned = alignment.pull_back(other)
    if not _is_covered(volume, aligned, box):
        return LesionMatch("not covered")
    if agreement < _MIN_LOCAL_AGREEMENT:
        return LesionMatch("unsure", centre_mm)
    search_mm = (3.0 if alignment is close else 6.0) + 0.15 * max(box.widths)
    evidence = _compare_lesion(volume, aligned, box, search_mm, is_lung)
    if evidence.presence >= _MIN_PRESENCE and evidence.correlation >= _MIN_CORRELATION:
        found_mm = alignment.map_points(box.centre + evidence.offset_mm)
        if match := _outline_match(other, found_mm, np.multiply(box.widths, evidence.scale)):
            is_sure = agreement >= _SURE_AGREEMENT and evidence.correlation >= _SURE_CORRELATION
            return replace(match, is_sure=is_sure)
    is_absent = evidence.can_show_absence and evidence.presence <= _MAX_ABSENCE
    return LesionMatch("not there" if is_absent else "unsure", centre_mm)


def _is_covered(volume: Volume, aligned: Volume, box: Box) -> bool:
    """A lesion that the scan's end or its field of view cuts cannot be measured."""
    own, other = (sample_grid(scan, box, max(box.widths) / 12 + 0.1) for scan in (volume, aligned))
    is_missing = ~(other > AIR_HU) & (own > AIR_HU)  # scanners pad with air or less
    return bool(np.isnan(other[np.isfinite(own)]).mean() < 0.15 and is_missing.mean() < 0.7)


def _compare_lesion(
    volume: Volume, aligned: Volume, box: Box, search_mm: float, is_lung: bool
) -> _Evidence:
    """Match the lesion at several scales within `search_mm` of its predicted centre."""
    radii_mm = np.maximum(box.widths, 2.0) / 2
    step_mm = float(max(radii_mm.max() / 4.5, 0.7))
    search_cells = int(np.ceil(search_mm / step_mm))
    half_cells = np.ceil((1.3 * _SCALES[-1] * radii_mm + 2) / step_mm).astype(int) + search_cells
    half_mm = (half_cells + 0.5) * step_mm
    grids = sample_pair(volume, aligned, Box(box.centre - half_mm, box.centre + half_mm), step_mm)
    window_hu = (AIR_HU, 100) if is_lung else (-200, 1000)
    sigma_cells = (0.5 if is_lung else 1.5) / step_mm
    own, other = (_smooth(np.clip(grid, *window_hu), sigma_cells) for grid in grids)
    centre, radii = half_cells[::-1], radii_mm[::-1] / step_mm
    offsets = np.moveaxis(np.indices(own.shape), 0, -1) - centre
    radius = np.linalg.norm(offsets / radii, axis=-1)  # 1 on the ellipsoid in the box
    shell = (radius > 1.1) & (np.linalg.norm(offsets / (radii + 5 / step_mm), axis=-1) < 1.3)
    # In lung, a low percentile is the parenchyma, also beside the chest wall.
    percentile = 25 if is_lung else 50
    own_base, other_base = (float(np.percentile(g[shell], percentile)) for g in (own, other))
    core_hu = own[radius <= 0.6]
    contrast = float(np.mean(core_hu)) - own_base
    template_radii = radii + 1.5 / step_mm
    matches = (_match_scaled(own, other, centre, template_radii, search_cells, s) for s in _SCALES)
    correlation, shift, scale = max(matches, key=lambda match: match[0])
    core_radius = 0.6 * min(scale, 1)

    def measure_presence(position: FloatArray) -> float:
        distances = np.linalg.norm((offsets - position) / np.maximum(radii, 1.5), axis=-1)
        return (float(other[distances <= core_radius].mean()) - other_base) / (contrast or 1)

    is_match = correlation >= _MIN_CORRELATION
    presence = measure_presence(shift if is_match else np.zeros(3))
    if is_match and _was_there_before(own, own_base, contrast, centre + shift, radius):
        presence, correlation = measure_presence(np.zeros(3)), 0.0
    is_same_phase = abs(own_base - other_base) <= _MAX_PHASE_DIFFERENCE_HU
    is_comparable = other_base < AERATED_HU if is_lung else is_same_phase
    can_show_absence = is_comparable and abs(contrast) >= _MIN_CONTRAST_HU * (4 if is_lung else 1)
    return _Evidence(shift[::-1] * step_mm, scale, correlation, presence, can_show_absence)


def _smooth(hu: FloatArray, sigma_cells: float) -> FloatArray:
    filled = np.nan_to_num(hu, nan=float(np.nanmedian(hu)))
    return np.asarray(ndimage.gaussian_filter(filled, sigma_cells), np.float64)


def _match_scaled(
    own: FloatArray,
    other: FloatArray,
    centre: np.ndarray,
    radii: FloatArray,
    search_cells: int,
    scale: float,
) -> tuple[float, FloatArray, float]:
    """Return the best correlation of the lesion enlarged by `scale`, its shift, and `scale`."""
    half = np.minimum(np.ceil(max(scale, 0.9) * 1.15 * radii).astype(int), centre - search_cells)
    shape = tuple(2 * half + 1)
    template = ndimage.affine_transform(
        own, [1 / scale] * 3, centre - half / scale, shape, order=1, mode="nearest"
    )
    start, stop = centre - half - search_cells, centre + half + search_cells + 1
    window = other[tuple(map(slice, start, stop, strict=True))]
    scores = match_template(window, template)
    distances = np.linalg.norm(np.indices(scores.shape) - search_cells, axis=0) / search_cells
    scores -= 0.1 * distances**2 + 0.05 * abs(np.log(scale))
    return float(scores.max()), find_peak(scores) - search_cells, scale


def _was_there_before(
    own: FloatArray, base_hu: float, contrast: float, position: FloatArray, radius: FloatArray
) -> bool:
    """Return whether `position` lies outside the lesion, on a structure that its own scan has."""
    cell = np.rint(position).astype(int)
    return bool(radius[*cell] > 1 and (own[*cell] - base_hu) / (contrast or 1) > 0.5)


def _outline_match(
    other: Volume, centre_mm: FloatArray, widths_mm: FloatArray
) -> LesionMatch | None:
    """Outline from a click, or else from a line, if that agrees with the matched template."""
    axis = int(np.argmax(widths_mm[:2]))
    half_line_mm = np.eye(3)[axis] * widths_mm[axis] / 2
    for points_mm in ([centre_mm], [centre_mm - half_line_mm, centre_mm + half_line_mm]):
        try:
            outline = segment_lesion(other, points_mm)
        except NoOutlineError:
            continue
        ratio = (max(outline.box.widths[:2]) + 2) / (widths_mm[axis] + 2)
        offset_mm = float(np.linalg.norm(outline.box.centre - centre_mm))
        if max(ratio, 1 / ratio) <= _MAX_SIZE_RATIO and offset_mm <= 2.5 + widths_mm.max() / 4:
            mark_mm = tuple(map(to_point, points_mm))
            return LesionMatch("found", outline.box.centre, outline, mark_mm=mark_mm)
    return None
