"""Marks in a presentation state: the graphics that a viewer draws over an image."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from pydicom import Dataset

from dicomnode.annotations import references, shapes
from dicomnode.annotations.collector import MarkCollector, require_items
from dicomnode.annotations.model import MarkShape
from dicomnode.annotations.references import OTHER_MODALITY, ReferencedInstance, read_references
from dicomnode.annotations.semantics import MarkDescription
from dicomnode.annotations.shapes import PointArray
from dicomnode.dicom.values import get_float, get_floats, get_integer, get_items, get_string

# The `kind` of each compound graphic that marks a lesion, unlike cut lines or axes.
_KINDS = {"ARROW": "POINT", "RULER": "POLYLINE", "RECTANGLE": "POLYGON", "ELLIPSE": "ELLIPSE"}
_MAX_DECORATION = 1 / 3  # of a line's length: a shorter stroke at its end is a tick or a barb


@dataclass(frozen=True, eq=False)
class _Graphic:
    kind: str  # a simple Graphic Type; empty for one that marks no lesion
    points: PointArray
    in_display_units: bool
    tracking_uid: str = ""
    rotation_degrees: float = 0.0  # counterclockwise about `pivot`; not yet applied to `points`
    pivot: tuple[float, ...] = ()


def read_presentation_state(state: Dataset, collector: MarkCollector) -> None:
    listed = references.read_series_references(state)
    listed += references.read_study_references(state, "BlendingSequence")
    evidence = references.EvidenceIndex(get_string(state, "StudyInstanceUID"), listed)
    areas = _read_displayed_areas(state)
    for number, item in enumerate(require_items(state, "GraphicAnnotationSequence"), 1):
        collector.count_work("content items")
        images = read_references(item, "ReferencedImageSequence")
        if not images and len(listed) != 1:
            collector.skip_part(number, "shown on every image, not at one place")
            continue
        try:
            drawn = list(_read_graphics(item, collector))
            unrotated = [graphic for graphic in drawn if not graphic.rotation_degrees]
            graphics = _join_lines(_remove_decorations(unrotated))
            graphics += [graphic for graphic in drawn if graphic.rotation_degrees]
            # A caption is a graphic's name, unless it could belong to another.
            texts = get_items(item, "TextObjectSequence")
            is_named = len(texts) == len(graphics) == 1
            caption = get_string(texts[0], "UnformattedTextValue") if is_named else ""
            description = MarkDescription(name=" ".join(caption.split()))
            if reason := description.get_measurement_skip_reason():
                collector.skip_part(number, reason)
            elif not graphics:
                collector.skip_part(number, "only text")
            elif (target := evidence.build_target(images or listed)) is None:
                collector.skip_part(number, OTHER_MODALITY)
            else:
                for graphic in graphics:
                    if figures := _build_shapes(graphic, images or listed, state, areas, collector):
                        mark = description.build_mark(target, figures, [graphic.tracking_uid])
                        collector.add_mark(mark)
                    else:
                        collector.skip_part(number, "an angle or a guide line")
        except shapes.MalformedShapeError as error:
            collector.skip_part(number, str(error), problem=True)


def _read_graphics(item: Dataset, collector: MarkCollector) -> Iterator[_Graphic]:
    compound_ids = set()
    simple_graphics = get_items(item, "GraphicObjectSequence")
    for graphic in get_items(item, "CompoundGraphicSequence"):
        collector.count_work("content items")
        compound_type = get_string(graphic, "CompoundGraphicType")
        points = shapes.read_points(graphic, "GraphicData", 2, collector)
        rotation_degrees = (get_float(graphic, "RotationAngle") or 0.0) % 360
        pivot = get_floats(graphic, "RotationPoint", 2)
        lacks_pivot = bool(rotation_degrees) and not pivot and compound_type in _KINDS
        if lacks_pivot and not simple_graphics:
            raise shapes.MalformedShapeError("a RotationAngle without a RotationPoint")
        if lacks_pivot or not len(points):
            continue  # the simple graphics that stand in for it have any rotation applied
        compound_ids.add(get_integer(graphic, "CompoundGraphicInstanceID"))
        if compound_type in ("RECTANGLE", "ELLIPSE"):  # given by two opposite corners
            centre, half = points.mean(axis=0), np.ptp(points, axis=0) / 2
            ends = [(-1, 0), (1, 0), (0, -1), (0, 1)]
            corners = [(-1, -1), (1, -1), (1, 1), (-1, 1)]
            points = centre + half * np.array(ends if compound_type == "ELLIPSE" else corners)
        in_display_units = get_string(graphic, "CompoundGraphicUnits") == "DISPLAY"
        kind = _KINDS.get(compound_type, "")
        yield _Graphic(kind, points, in_display_units, "", rotation_degrees, pivot)
    for graphic in simple_graphics:
        collector.count_work("content items")
        compound_id = get_integer(graphic, "CompoundGraphicInstanceID")
        points = shapes.read_points(graphic, "GraphicData", 2, collector)
        if len(points) and (compound_id is None or compound_id not in compound_ids):
            in_display_units = get_string(graphic, "GraphicAnnotationUnits") == "DISPLAY"
            kind = get_string(graphic, "GraphicType").upper()
            yield _Graphic(kind, points, in_display_units, get_string(graphic, "TrackingUID"))


def _remove_decorations(graphics: list[_Graphic]) -> list[_Graphic]:
    """Drop the strokes that viewers add to a line's ends, and reduce an arrow to its tip.

    A V shape that is not an arrowhead is an angle.
    """

    def round_point(point: PointArray) -> tuple[float, ...]:
        return tuple(point.round(3).tolist())

    def compute_length(graphic: _Graphic) -> float:
        return float(np.linalg.norm(np.ptp(graphic.points, axis=0)))

    paths = {g: list(map(round_point, g.points[:4])) for g in graphics if g.kind == "POLYLINE"}
    lines = {graphic: path for graphic, path in paths.items() if len(path) == 2}
    v_shapes = {graphic for graphic, path in paths.items() if len(path) == len(set(path)) == 3}
    longest_at: dict[tuple[float, ...], float] = defaultdict(float)
    for line, ends in lines.items():
        for end in ends:
            longest_at[end] = max(longest_at[end], compute_length(line))
    barbs: Counter[tuple[float, ...]] = Counter()
    decorations = set()
    for stroke in [*lines, *v_shapes]:
        tips = lines.get(stroke) or paths[stroke][1:2]
        for joint in [*tips, round_point(stroke.points.mean(axis=0))]:
            if compute_length(stroke) < _MAX_DECORATION * longest_at[joint]:
                decorations.add(stroke)
                barbs[joint] += 2 if stroke in v_shapes else joint in tips
    remaining = []
    for graphic in (graphic for graphic in graphics if graphic not in decorations):
        heads = [end for end in lines.get(graphic, ()) if barbs[end] >= 2]
        if len(heads) == 1:  # with two heads it is a ruler
            graphic = replace(graphic, kind="POINT", points=np.array(heads))
        remaining.append(replace(graphic, kind="") if graphic in v_shapes else graphic)
    return remaining


def _join_lines(graphics: list[_Graphic]) -> list[_Graphic]:
    """Make one graphic of lines drawn end to end: two are an angle, and more an outline."""
    lines = [g for g in graphics if g.kind == "POLYLINE" and len(g.points) == 2]
    chains: list[list[_Graphic]] = []
    for line in lines:
        if chains and np.allclose(chains[-1][-1].points[1], line.points[0], atol=1e-3):
            chains[-1].append(line)
        else:
            chains.append([line])
    chained = set(lines)
    joined = [graphic for graphic in graphics if graphic not in chained]
    for chain in chains:
        points = np.concatenate([line.points for line in chain])
        joined.append(replace(chain[0], kind="" if len(chain) == 2 else "POLYLINE", points=points))
    return joined


def _build_shapes(
    graphic: _Graphic,
    images: list[ReferencedInstance],
    state: Dataset,
    areas: dict[str, Dataset],
    collector: MarkCollector,
) -> list[MarkShape]:
    figures = []
    for image in images if graphic.kind else []:
        area = areas.get(image.uid) or areas.get("", Dataset())
        shape = shapes.build_shape(graphic.kind, _compute_pixel_points(graphic, state, area))
        figures += references.attach_to_frames(shape, image, collector)
    return figures


def _compute_pixel_points(graphic: _Graphic, state: Dataset, area: Dataset) -> PointArray:
    """Return the graphic's points in image pixels, with its rotation applied (C.10.5.1.3.2)."""
    points, pivot = graphic.points, np.reshape(graphic.pivot, (-1, 2))
    radians = np.radians(graphic.rotation_degrees)
    if graphic.in_display_units:
        points, pivot = (_convert_display_units(part, state, area) for part in (points, pivot))
        if get_string(state, "ImageHorizontalFlip") == "Y":
            radians = -radians
    if not radians:
        return points
    spacing = get_floats(area, "PresentationPixelSpacing", 2)
    height, width = spacing or get_floats(area, "PresentationPixelAspectRatio", 2) or (1, 1)
    scale = np.array([width, height] if min(width, height) > 0 else [1, 1])
    cosine, sine = np.cos(radians), np.sin(radians)
    rotation = np.array([[cosine, -sine], [sine, cosine]])  # counterclockwise, as rows run down
    rotated = pivot + ((points - pivot) * scale) @ rotation / scale
    shapes.check_range(rotated, "the rotated GraphicData")
    return np.asarray(rotated)


def _read_displayed_areas(state: Dataset) -> dict[str, Dataset]:
    """Return each image's displayed area; under "" is the one for all images."""
    return {
        image.uid: area
        for area in get_items(state, "DisplayedAreaSelectionSequence")
        for image in read_references(area, "ReferencedImageSequence") or [ReferencedInstance("")]
    }


def _convert_display_units(fractions: PointArray, state: Dataset, area: Dataset) -> PointArray:
    """Convert fractions of the displayed area, which is rotated and then flipped, to pixels."""
    first = get_floats(area, "DisplayedAreaTopLeftHandCorner", 2)
    last = get_floats(area, "DisplayedAreaBottomRightHandCorner", 2)
    if not first or not last:
        raise shapes.MalformedShapeError("DISPLAY units without a displayed area")
    x, y = fractions.T
    if get_string(state, "ImageHorizontalFlip") == "Y":
        x = 1 - x
    for _ in range((get_integer(state, "ImageRotation") or 0) // 90 % 4):
        x, y = y, 1 - x
    low, high = np.minimum(first, last) - 1, np.maximum(first, last)  # they count pixels from 1
    return np.asarray(low + np.column_stack([x, y]) * (high - low))
