"""The 3D outline of a segment or ROI as it was drawn: its sections, and the mask that they form."""

from collections.abc import Callable, Sequence
from math import ceil, prod, sqrt

import numpy as np
from numpy.typing import NDArray

from dicomnode.annotations.locating import Figure, MarkOrigin
from dicomnode.annotations.model import OutlineSection, PlanarMask
from dicomnode.annotations.shapes import PointArray, compute_principal_axes
from retrieval.errors import InputError
from retrieval.geometry import Box, Point, Volume

_MAX_CONTOUR_POINTS = 2000
_CONTOUR_GRID_SIZE = 128  # pixels along the widest side of an ROI
_MAX_MASK_VOXELS = 2**23  # a larger mask is sampled more coarsely within its planes
_SAME_PLANE_MM = 0.1
_MAX_SECTION_DEPTH_MM = 0.5


def pack_contour(points_mm: PointArray) -> bytes:
    """Encode a closed contour, shape (n, 3), with at most `_MAX_CONTOUR_POINTS` of its points."""
    return points_mm[:: ceil(len(points_mm) / _MAX_CONTOUR_POINTS)].astype("<f4").tobytes()


def compute_section_centres(source: MarkOrigin) -> PointArray:
    return np.array([_get_vertices(section).mean(axis=0) for section in source.mark.sections])


def select_outline(
    figures: Sequence[Figure], get_section_centres: Callable[[MarkOrigin], PointArray]
) -> tuple[tuple[Point, ...], tuple[OutlineSection, ...]]:
    """Return the points and sections to measure a lesion by, given its `figures` in rank order.

    A 3D segment or ROI comes first, a reader's before a model's. No other figure has sections.
    `get_section_centres` is `compute_section_centres`, cached since one ROI may hold many lesions.
    """

    def get_segment_key(figure: Figure) -> tuple[str, int | None]:
        return figure.sources[0].annotation_uid, figure.sources[0].mark.segment

    solids = [f for f in figures if f.kind == "solid" and f.sources[0].mark.sections]
    if not solids:
        return tuple(map(tuple, figures[0].points.tolist())), ()
    chosen = min(solids, key=lambda figure: figure.sources[0].mark.source == "model")
    points: list[Point] = []
    sections: list[OutlineSection] = []
    for figure in (f for f in solids if get_segment_key(f) == get_segment_key(chosen)):
        source, box = figure.sources[0], figure.box.padded(_SAME_PLANE_MM)
        centres = get_section_centres(source)
        is_inside = ((centres >= box.low) & (centres <= box.high)).all(axis=1)
        points += map(tuple, figure.points.tolist())
        sections += (source.mark.sections[index] for index in np.flatnonzero(is_inside).tolist())
    return tuple(points), tuple(dict.fromkeys(sections))


def build_mask(sections: Sequence[OutlineSection], points_mm: Sequence[Point]) -> Volume:
    """Return the mask of `sections`, which are of one type and lie in the solid of `points_mm`.

    A SEG keeps its own grid. Raises InputError if the sections are not parallel.
    """
    vertices = [_get_vertices(section) for section in sections]
    affine = _choose_axes(sections[0], vertices)
    to_indices = Volume(np.zeros((1, 1, 1)), affine).to_indices
    coordinates = [to_indices(points) for points in vertices]  # depth in mm, row and column
    if max(np.ptp(points[:, 0]) for points in coordinates) > _MAX_SECTION_DEPTH_MM:
        raise InputError("the sections of its outline are not parallel")
    depths_mm = np.array([points[:, 0].mean() for points in coordinates])
    ordered = np.sort(depths_mm)
    planes_mm = ordered[np.diff(ordered, prepend=-np.inf) > _SAME_PLANE_MM]
    if len(planes_mm) == 1:
        count, step_mm = 1, max(np.ptp(to_indices(points_mm)[:, 0]), _SAME_PLANE_MM)
    else:
        span_mm = np.ptp(planes_mm)
        count = min(round(span_mm / np.median(np.diff(planes_mm))) + 1, 4 * len(planes_mm))
        step_mm = span_mm / (count - 1)
    bounds = Box.from_points(np.concatenate(coordinates))
    start, stop = np.floor(bounds.low[1:]), np.ceil(bounds.high[1:]) + 1
    scale = ceil(sqrt(max(count, len(planes_mm)) * prod(stop - start) / _MAX_MASK_VOXELS))
    affine[:, 3] = affine @ (planes_mm[0], *start, 1)
    affine[:3, :3] *= step_mm, scale, scale
    shape = (len(planes_mm), *np.ceil((stop - start) / scale).astype(int))
    grid = Volume(np.zeros(shape, bool), affine)
    plane_indices = np.searchsorted(planes_mm, depths_mm, side="right") - 1
    for section, points, index in zip(sections, coordinates, plane_indices, strict=True):
        pixel_points = (points[:, 1:] - start) / scale
        if isinstance(section, PlanarMask):
            _draw_pixels(grid.voxels[index], section, pixel_points)
        else:
            _draw_contour(grid.voxels[index], pixel_points)
    nearest = [np.abs(planes_mm - planes_mm[0] - i * step_mm).argmin() for i in range(count)]
    return Volume(grid.voxels[nearest], affine)


def _get_vertices(section: OutlineSection) -> PointArray:
    """Return a contour's points, or the outer corners of a mask in row-major order."""
    if not isinstance(section, PlanarMask):
        return np.frombuffer(section, "<f4").reshape(-1, 3).astype(np.float64)
    corners = np.array([(0, 0), (0, 1), (1, 0), (1, 1)]) * section.shape - 0.5
    return np.asarray(corners @ (section.row_step_mm, section.column_step_mm) + section.origin_mm)


def _choose_axes(first: OutlineSection, vertices: Sequence[PointArray]) -> PointArray:
    """Return an affine from depth in mm, row and column to patient mm."""
    if isinstance(first, PlanarMask):
        origin, down, across = np.array([first.origin_mm, first.row_step_mm, first.column_step_mm])
        normal = np.cross(across, down)
        normal /= np.linalg.norm(normal)
    else:
        axes_and_widths = map(compute_principal_axes, vertices)
        normal = max(axes_and_widths, key=lambda pair: pair[1][1])[0][2]
        across = np.eye(3)[np.abs(normal).round(3).argmin()]
        across -= normal * (across @ normal)
        axes = np.array([np.cross(normal, across), across]) / np.linalg.norm(across)
        points = np.concatenate(vertices)
        in_plane = points @ axes.T
        step_mm = max(np.ptp(in_plane, axis=0).max(), 1) / _CONTOUR_GRID_SIZE
        origin = (in_plane.min(axis=0) + step_mm / 2) @ axes
        down, across = axes * step_mm
    return np.vstack([np.column_stack([normal, down, across, origin]), (0, 0, 0, 1)])


def _draw_pixels(plane: NDArray[np.bool_], mask: PlanarMask, corners: PointArray) -> None:
    """Set the pixels of `plane` that `mask` covers. Its `corners` are (row, column) in `plane`."""
    low = np.ceil(corners.min(axis=0)).astype(int)
    high = np.floor(corners.max(axis=0)).astype(int)
    window = plane[low[0] : high[0] + 1, low[1] : high[1] + 1]
    offsets = np.moveaxis(np.indices(window.shape), 0, -1) + low - corners[0]
    fractions = offsets @ np.linalg.inv(corners[[2, 1]] - corners[0])
    indices = np.floor(fractions * mask.shape + 1e-6).astype(int)
    is_inside = ((indices >= 0) & (indices < mask.shape)).all(axis=-1)
    bits = np.unpackbits(np.frombuffer(mask.packed_bits, np.uint8), count=prod(mask.shape))
    window[is_inside] |= bits.view(bool).reshape(mask.shape)[*indices[is_inside].T]


def _draw_contour(plane: NDArray[np.bool_], points: PointArray) -> None:
    """Invert the pixels inside a polygon of (row, column) `points`, so an inner one is a hole."""
    ends, all_rows = np.roll(points, -1, axis=0), np.arange(len(plane))[:, None]
    rows, edges = np.nonzero((points[:, 0] <= all_rows) != (ends[:, 0] <= all_rows))
    steps = (ends - points)[edges]
    columns = points[edges, 1] + (rows - points[edges, 0]) / steps[:, 0] * steps[:, 1]
    crossings = np.zeros((len(plane), plane.shape[1] + 1), np.uint8)
    np.add.at(crossings, (rows, np.ceil(columns).astype(int).clip(0, plane.shape[1])), 1)
    plane ^= crossings.cumsum(axis=1)[:, :-1] % 2 == 1
