"""Gives a lesion its 3D outline, which is segmented if none was drawn, and measures that."""

from contextlib import suppress

import numpy as np

from dicomnode.annotations.outlines import build_mask
from dicomnode.annotations.shapes import PointArray, compute_principal_axes
from dicomnode.indexing.voxels import StackVoxels
from dicomnode.models import LesionMeasurements
from dicomnode.storage.lesion_analyses import LesionSeed
from dicomnode.util.grouping import group_by
from retrieval.geometry import Box
from retrieval.lesion.appearance import classify_nodule
from retrieval.lesion.outline.measurement import Outline, measure_mask
from retrieval.lesion.outline.segment import NoOutlineError, compute_outline_region, segment_lesion

_MAX_PLANAR_DEPTH_MM = 0.5
_MIN_SECTION_FRACTION = 0.8  # of the diagonal of a solid's axial extent
_CLICK_SLAB_MM = 36.0  # above and below a click: decoding takes most of the time
_OUTLINE_REACH = 1.25  # the radius that segmentation reads, in lesion widths
_MAX_WIDTH_RATIO, _WIDTH_TOLERANCE_MM = 2.0, 4.0  # between an outline and an estimated box
_APPEARANCE_MARGIN_MM = 5.0


def outline_seed(voxels: StackVoxels, seed: LesionSeed) -> Outline:
    """Raises `NoOutlineError`, or another `ReportableError` if a slice cannot be read."""
    points = np.array(seed.points_mm)
    if seed.sections:
        volume = voxels.load_volume(seed.box or Box.from_points(points))
        return measure_mask(volume, build_mask(seed.sections, seed.points_mm))
    if seed.box is None or len(points) > 1:
        return _segment_figure(voxels, _reduce_to_plane(points))
    with suppress(NoOutlineError):  # the centre of a cavity or of a PET focus may miss the lesion
        if _fits_box(outline := _segment_figure(voxels, points), seed.box):
            return outline
    return _segment_figure(voxels, _reduce_to_plane(seed.box.corners))


def create_measurements(
    voxels: StackVoxels, seed: LesionSeed, outline: Outline
) -> LesionMeasurements:
    """Return the measurements, with the density and margin that it would have as a lung nodule."""
    appearance = classify_nodule(voxels.load_volume(outline.box, _APPEARANCE_MARGIN_MM), outline)
    return LesionMeasurements(
        outline.long_axis_mm,
        outline.short_axis_mm,
        outline.volume_mm3,
        outline.mean_hu,
        is_segmented_by_node=not seed.sections,
        long_axis_ends_mm=outline.long_axis_ends_mm,
        density=appearance.density,
        margin=appearance.margin,
    )


def _segment_figure(voxels: StackVoxels, points: PointArray) -> Outline:
    mark_box, region = Box.from_points(points), compute_outline_region(points)
    margins_mm = np.abs(region.corners - mark_box.corners).max(axis=0)
    if len(points) == 1 and margins_mm[2] > _CLICK_SLAB_MM:
        slab = voxels.load_volume(mark_box, (*margins_mm[:2], _CLICK_SLAB_MM))
        outline = segment_lesion(slab, points)
        offset_mm = abs(outline.box.centre[2] - mark_box.centre[2])
        if offset_mm + _OUTLINE_REACH * max(outline.box.widths) <= _CLICK_SLAB_MM:
            return outline
    return segment_lesion(voxels.load_volume(mark_box, margins_mm), points)


def _fits_box(outline: Outline, box: Box) -> bool:
    smaller_mm, larger_mm = sorted(max(b.widths[:2]) for b in (outline.box, box))
    return larger_mm <= _MAX_WIDTH_RATIO * smaller_mm + _WIDTH_TOLERANCE_MM


def _reduce_to_plane(points: PointArray) -> PointArray:
    """Return planar `points` unchanged, and of a solid its widest axial section.

    Where the points give no such section, it is the rectangle through the middle of their box.
    """
    _, widths_mm = compute_principal_axes(points)
    if widths_mm[-1] <= _MAX_PLANAR_DEPTH_MM:
        return points
    box = Box.from_points(points)
    centre_z, min_diagonal_mm = box.centre[2], _MIN_SECTION_FRACTION * np.hypot(*box.widths[:2])

    def compute_rank(section: PointArray) -> tuple[float, float]:
        return round(Box.from_points(section).diagonal, 1), -abs(section[0, 2] - centre_z)

    inner = points[np.abs(points[:, 2] - centre_z) < 0.4 * box.widths[2]]
    sections = [np.array(group) for group in group_by(inner, lambda point: round(point[2], 2))]
    widest = max((s for s in sections if len(s) > 2), key=compute_rank, default=None)
    if widest is not None and Box.from_points(widest).diagonal >= min_diagonal_mm:
        return widest
    return np.column_stack([box.corners[::2, :2], np.full(4, centre_z)])
