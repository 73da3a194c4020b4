"""Converts graphic types and their coordinates to shapes that keep only the extreme points."""

from itertools import product
from math import gcd

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from dicomnode.annotations.collector import MarkCollector
from dicomnode.annotations.model import MarkShape
from dicomnode.dicom.values import get_value
from retrieval.errors import InputError

type PointArray = NDArray[np.float64]

_MAX_COORDINATE = 1e5  # pixels or mm; no scanner reaches 100 m
_MIN_WIDTH = 0.05  # pixels or mm; anything thinner is rounding
_POINT_COUNTS = {"CIRCLE": 2, "ELLIPSE": 4, "ELLIPSOID": 6}
_PATH_TYPES = {"MULTIPOINT", "POLYLINE", "POLYGON", "INTERPOLATED"}
# Sixteen directions in each plane of two axes. The axes are among them, so boxes stay exact.
_DIRECTIONS = {
    axes: np.array([step for step in product(range(-2, 3), repeat=axes) if gcd(*step) == 1], float)
    for axes in (2, 3)
}


def read_points(
    item: Dataset, keyword: str, axis_count: int, collector: MarkCollector
) -> PointArray:
    """Return an element's numbers as points, shape (n, axis_count); none if absent or empty."""
    element = item.get_item(keyword, keep_deferred=True) if keyword in item else None
    raw = None if element is None else element.value
    is_text = keyword == "ContourData"
    try:
        if isinstance(raw, bytes):  # not parsed yet, or over 64 KB and so sent as UN
            count = raw.count(b"\\") + 1 if is_text else len(raw) // 4
        else:
            count = 0 if raw is None else len(raw)
    except TypeError:
        count = 1
    collector.count_work("points", count // axis_count)
    if not count or raw == b"":
        return np.empty((0, axis_count))
    try:
        if isinstance(raw, bytes) and is_text:  # ten times faster than through pydicom's DS
            raw = raw.strip(b" \0\\").split(b"\\")
        elif isinstance(raw := get_value(item, keyword), bytes):
            raw = np.frombuffer(raw, "<f4")
        with np.errstate(invalid="ignore"):
            points = np.array(raw, dtype=np.float64).reshape(-1, axis_count)
    except TypeError, ValueError:
        points = np.full((1, axis_count), np.nan)
    check_range(points, keyword)
    return points


def check_range(points: PointArray, name: str) -> None:
    """Raise MalformedShapeError unless every coordinate is finite and within a scanner's range."""
    if not (np.abs(points) < _MAX_COORDINATE).all():
        raise MalformedShapeError(f"{name} is not a list of {points.shape[1]}D points")


class MalformedShapeError(InputError):
    """One figure cannot be read. The object's other marks still can."""


def build_shape(graphic_type: str, points: PointArray) -> MarkShape:
    """Return the figure that a Graphic Type makes of `points`, shape (n, 2) or (n, 3)."""
    expected_count = _POINT_COUNTS.get(graphic_type, len(points))
    if len(points) != expected_count:
        raise MalformedShapeError(f"{graphic_type} with {len(points)} points, not {expected_count}")
    if graphic_type == "POINT":  # an arrow is saved as its tip, then its tail
        return reduce_to_shape(points[:1])
    if graphic_type == "CIRCLE":
        centre, radius = points[0], points[1] - points[0]
        # Two points in space leave the circle's plane open, so only its diameter is known.
        radii = [radius, radius[::-1] * (1, -1)] if len(centre) == 2 else [radius]
        return _build_ellipsoid(centre, np.array(radii))
    if graphic_type in ("ELLIPSE", "ELLIPSOID"):
        return _build_ellipsoid(points.mean(axis=0), (points[1::2] - points[::2]) / 2)
    if graphic_type in _PATH_TYPES:
        return reduce_to_shape(points)
    raise MalformedShapeError("an unknown GraphicType")


def reduce_to_shape(points: PointArray) -> MarkShape:
    """Return the point, line, area or solid that `points` span."""
    directions = _DIRECTIONS[points.shape[1]]
    if len(points) > 1000:  # avoids a large matrix
        extremes = points[np.unique([np.argmax(points @ direction) for direction in directions])]
    else:
        extremes = points[sorted(set(np.argmax(points @ directions.T, axis=0).tolist()))]
    axes, widths = compute_principal_axes(extremes)
    dimension = int((widths > max(_MIN_WIDTH, widths[0] / 500)).sum())
    if dimension < 2:
        projections = extremes @ axes[0]
        extremes = extremes[[projections.argmin(), projections.argmax()][: dimension + 1]]
    rounded = tuple(map(tuple, extremes.round(4).tolist()))
    return MarkShape(("point", "line", "area", "solid")[dimension], rounded)


def classify_drawn_points(points: PointArray) -> str:
    """Return "point", "line" or "area". Four points are two lines if those cross."""
    if len(points) != 4:
        return {1: "point", 2: "line"}.get(len(points), "area")
    offset = np.linalg.norm(points[:2].mean(axis=0) - points[2:].mean(axis=0))
    return "line" if offset < np.linalg.norm(points[1] - points[2]) * 0.9 else "area"


def compute_principal_axes(points: PointArray) -> tuple[PointArray, PointArray]:
    """Return unit axes as rows, the longest first, and the points' width along each."""
    centred = points - points.mean(axis=0)
    axes = np.linalg.eigh(centred.T @ centred).eigenvectors.T[::-1]
    return axes, np.ptp(centred @ axes.T, axis=0)


def _build_ellipsoid(centre: PointArray, half_axes: PointArray) -> MarkShape:
    projections = _DIRECTIONS[len(centre)] @ half_axes.T
    unit = projections / np.maximum(np.linalg.norm(projections, axis=1, keepdims=True), 1e-12)
    offsets = unit @ half_axes
    if len(half_axes) == 2:  # an outline goes round in order
        offsets = offsets[np.argsort(np.arctan2(unit[:, 1], unit[:, 0]))]
    return reduce_to_shape(centre + offsets)
