"""Joins the figures on one scan that are drawn in parts: outlines slice by slice, or two axes."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from statistics import median_low

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from dicomnode.annotations.locating import Figure, StackSpace
from dicomnode.annotations.shapes import PointArray, compute_principal_axes, reduce_to_shape
from dicomnode.util.grouping import group_by

_ON_SLICE_TOLERANCE = 0.2  # of a step: an outline this near a slice was drawn on it
_MAX_ADJACENT_STEPS = 1.5
_MAX_STEP_MM = 10.0  # no scan that is segmented has thicker slices
_MAX_SKIP_RATIO = 3.0  # times an outline's width: no lesion is that much longer than it is wide
_MIN_COMPONENT_MM = 3.0
_MAX_SINGLE_SLICE_WIDTH = 3.0  # steps: a segment any wider cannot really end within its one slice


@dataclass(frozen=True, eq=False)
class _Outline:
    """An area parallel to the slices."""

    figure: Figure
    level: float  # as a fractional slice index
    depth_mm: float
    low: PointArray  # its rectangle along the scan's rows and columns, in mm
    high: PointArray

    @property
    def width_mm(self) -> float:
        return float((self.high - self.low).max())


def stack_figures(scan: StackSpace, figures: Sequence[Figure]) -> list[Figure]:
    """Return the figures, with outlines of one lesion on several slices made into one solid."""
    complete: list[Figure] = []
    unjoined: list[_Outline] = []
    for drawn in group_by(figures, _get_finding_key):
        is_segmented = drawn[0].sources[0].mark.segment is not None
        has_areas = any(figure.kind in ("area", "solid") for figure in drawn)
        areas = [f for f in drawn if f.kind == "area" or (is_segmented and has_areas)]
        if len(areas) < len(drawn):
            complete += _join_crossing_lines([figure for figure in drawn if figure.kind != "area"])
        outlines = [outline for figure in areas if (outline := _build_outline(scan, figure))]
        if len(outlines) < len(areas):
            complete += _join_oblique_areas(areas, is_segmented)
        elif is_segmented:
            complete += _split_segment(scan, outlines)
        else:
            for run in _group_runs(outlines, _may_skip_slices, min_overlap=0.0):
                if _count_planes(run) > 1:
                    complete.append(_build_solid(scan, run))
                else:
                    unjoined += run
    # Some writers give every slice a group and a Tracking UID of its own, or even an object.
    # Two objects on adjacent slices are more likely two readers, so that takes three slices.
    for min_planes, key in [(2, lambda o: o.figure.sources[0].annotation_uid), (3, lambda o: "")]:
        groups, unjoined = group_by(unjoined, key), []
        for run in (run for group in groups for run in _group_runs(group, _are_adjacent, 0.5)):
            if _count_planes(run) >= min_planes:
                complete.append(_build_solid(scan, run))
            else:
                unjoined += run
    return complete + [outline.figure for outline in unjoined]


def _get_finding_key(figure: Figure) -> Hashable:
    """Return a key shared by the figures that one object declares to be one finding."""
    source = figure.sources[0]
    if source.mark.tracking_uids and source.mark.segment is None:
        return source.annotation_uid, source.mark.tracking_uids
    return source


def _build_outline(scan: StackSpace, figure: Figure) -> _Outline | None:
    depths = figure.points @ scan.normal
    if np.ptp(depths) > 2 * _ON_SLICE_TOLERANCE * scan.step_mm:
        return None
    in_plane = figure.points @ np.reshape(scan.stack.orientation, (2, 3)).T
    depth_mm, low, high = float(depths.mean()), in_plane.min(axis=0), in_plane.max(axis=0)
    return _Outline(figure, scan.compute_level(depth_mm), depth_mm, low, high)


def _get_plane(outline: _Outline) -> int:
    return round(outline.level * 10)


def _count_planes(outlines: Iterable[_Outline]) -> int:
    return len(set(map(_get_plane, outlines)))


def _are_adjacent(below: _Outline, above: _Outline) -> bool:
    return above.level - below.level <= _MAX_ADJACENT_STEPS


def _may_skip_slices(below: _Outline, above: _Outline) -> bool:
    longest_mm = _MAX_SKIP_RATIO * max(below.width_mm, above.width_mm)
    return _are_adjacent(below, above) or above.depth_mm - below.depth_mm <= longest_mm


def _group_runs(
    outlines: Sequence[_Outline], follows: Callable[[_Outline, _Outline], bool], min_overlap: float
) -> list[list[_Outline]]:
    """Group outlines that overlap by `min_overlap` of the smaller, in one plane or the next."""
    if len(outlines) < 2:
        return [list(outlines)] if outlines else []
    ordered = sorted(outlines, key=lambda outline: outline.level)
    low, high = np.array([o.low for o in ordered]), np.array([o.high for o in ordered])
    areas = (high - low).prod(axis=1)
    planes = [list(g) for _, g in groupby(range(len(ordered)), lambda i: _get_plane(ordered[i]))]
    links = []
    for plane, following in pairwise([*planes, []]):
        # Linking each outline to one partner per plane is enough, and keeps copies cheap.
        for indices, others in [(plane, plane), (plane, following), (following, plane)]:
            if not others:
                continue
            window = slice(others[0], others[-1] + 1)
            for i in indices:
                overlap = np.minimum(high[i], high[window]) - np.maximum(low[i], low[window])
                min_areas = min_overlap * np.minimum(areas[i], areas[window])
                is_linked = (overlap.prod(axis=1) >= min_areas) & (overlap >= -1e-3).all(axis=1)
                j = others[int(np.where(is_linked, areas[window], -1).argmax())]
                if is_linked.any() and follows(ordered[min(i, j)], ordered[max(i, j)]):
                    links.append((i, j))
    graph = coo_array((np.ones(len(links)), np.transpose(links)), shape=(len(ordered),) * 2)
    labels = connected_components(graph, directed=False)[1]
    return [[ordered[i] for i in run] for run in group_by(range(len(ordered)), labels.__getitem__)]


def _build_solid(scan: StackSpace, run: Sequence[_Outline], own_step_mm: float = 0.0) -> Figure:
    """Return the solid that outlines enclose, out to the faces of their first and last slices.

    Outlines that lie between slices are those faces already, unless they have a step of their own.
    """
    first, last = min(run, key=_get_plane), max(run, key=_get_plane)
    on_slices = all(abs(o.level - round(o.level)) <= _ON_SLICE_TOLERANCE for o in run)
    below = above = own_step_mm / 2
    if on_slices and own_step_mm <= _MAX_ADJACENT_STEPS * scan.step_mm:
        # Beside a missing slice the face is no farther away than at the slice's other side.
        below, above = (scan.compute_min_step_mm(round(end.level)) / 2 for end in (first, last))
    points = np.concatenate([outline.figure.points for outline in run])
    ends = [
        outline.figure.points + scan.normal * shift
        for end, shift in [(first, -below), (last, above)]
        for outline in run
        if _get_plane(outline) == _get_plane(end)
    ]
    return Figure.join("solid", [o.figure for o in run], np.concatenate([points, *ends]))


def _split_segment(scan: StackSpace, outlines: Sequence[_Outline]) -> list[Figure]:
    """Return the components of a segment or ROI. It skips no slice, so a gap separates them."""
    own_step_mm = _compute_median_step_mm([outline.depth_mm for outline in outlines])

    def follows(below: _Outline, above: _Outline) -> bool:
        max_distance_mm = _MAX_ADJACENT_STEPS * own_step_mm
        return _are_adjacent(below, above) or above.depth_mm - below.depth_mm <= max_distance_mm

    components = []
    for run in _group_runs(outlines, follows, min_overlap=0.0):
        is_thin = max(outline.width_mm for outline in run) <= _MAX_SINGLE_SLICE_WIDTH * scan.step_mm
        if _count_planes(run) > 1:
            components.append(_build_solid(scan, run, own_step_mm))
        elif is_thin:
            components.append(_build_solid(scan, run, scan.step_mm))
        else:
            components.append(Figure.join("area", [outline.figure for outline in run]))
    large = [figure for figure in components if np.median(figure.box.widths) >= _MIN_COMPONENT_MM]
    return large or components[:1]


def _compute_median_step_mm(depths_mm: Sequence[float]) -> float:
    steps = np.diff(np.sort(depths_mm))
    return float(median_low([mm for mm in steps if 0.05 < mm <= _MAX_STEP_MM] or [0.0]))


def _join_oblique_areas(areas: Sequence[Figure], is_segmented: bool) -> list[Figure]:
    """Return one finding's areas, some of which cut through the slices, such as coronal ones."""
    joined = []
    for group in [areas] if is_segmented else _group_nearby(areas):
        points = np.concatenate([figure.points for figure in group])
        kind = reduce_to_shape(points).kind
        if is_segmented and kind == "solid":
            normal = compute_principal_axes(max(group, key=lambda f: f.radius_mm).points)[0][2]
            half = normal * _compute_median_step_mm([f.points[0] @ normal for f in group]) / 2
            points = np.concatenate([points - half, points + half])
        joined.append(Figure.join(kind, group, points))
    return joined


def _group_nearby(
    figures: Sequence[Figure], radius_ratio: float = _MAX_SKIP_RATIO
) -> list[list[Figure]]:
    """Group figures around the largest ones, within `radius_ratio` times their radius."""
    ordered = sorted(figures, key=lambda figure: -figure.radius_mm)
    centres = np.array([figure.box.centre for figure in ordered])
    free, groups = np.ones(len(ordered), bool), []
    for index, figure in enumerate(ordered):
        if free[index]:
            distances_mm = np.linalg.norm(centres - centres[index], axis=1)
            near = free & (distances_mm <= radius_ratio * figure.radius_mm)
            groups.append([ordered[i] for i in np.flatnonzero(near)])
            free &= ~near
    return groups


def _join_crossing_lines(figures: Sequence[Figure]) -> list[Figure]:
    """Join one finding's lines that cross, such as a long and a short axis."""
    lines = [figure for figure in figures if figure.kind == "line"]
    joined = [Figure.join("line", group) for group in _group_nearby(lines, radius_ratio=1.0)]
    return joined + [figure for figure in figures if figure.kind != "line"]
