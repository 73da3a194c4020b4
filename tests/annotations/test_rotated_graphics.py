"""RotationAngle of compound graphics (PS3.3 C.10.5.1.3.2)."""

import numpy as np
import pytest

from dicomnode.annotations.reader import read_annotation
from dicomnode.dicom.building import build_dataset
from tests.annotations import drawing


def make_state(graphic_type, points, pivot, units="PIXEL", simple_graphics=(), **attributes):
    """Return a presentation state with one compound graphic, rotated by 90°."""
    graphic = build_dataset(
        CompoundGraphicType=graphic_type,
        CompoundGraphicUnits=units,
        GraphicData=np.ravel(points).astype(float).tolist(),
        RotationAngle=90.0,
        RotationPoint=list(map(float, pivot)),
    )
    state = drawing.make_gsps({10: list(simple_graphics)}, **attributes)
    state.GraphicAnnotationSequence[0].CompoundGraphicSequence = [graphic]
    return state


def read_bounds(state):
    [mark] = read_annotation(drawing.round_trip(state)).marks
    points = np.array(mark.shapes[0].points)
    return [*points.min(axis=0), *points.max(axis=0)]


@pytest.mark.parametrize(
    ("graphic_type", "points", "expected"),
    [
        ("RULER", [(30, 30), (40, 30)], [20, 10, 20, 20]),
        ("ARROW", [(40, 30), (60, 30)], [20, 10, 20, 10]),
        ("RECTANGLE", [(30, 28), (40, 34)], [18, 10, 24, 20]),
        ("ELLIPSE", [(30, 28), (40, 34)], [18, 10, 24, 20]),
    ],
)
def test_each_graphic_turns_counterclockwise_about_its_rotation_point(
    graphic_type, points, expected
):
    assert read_bounds(make_state(graphic_type, points, (20, 30))) == pytest.approx(expected)


@pytest.mark.parametrize("flip", ["N", "Y"])
def test_display_units_turn_as_displayed(flip):
    # The area is 40 x 50 pixels around (30, 30). The tip is 10 pixels right of that, then above.
    points, pivot = [(0.75, 0.5), (1, 0.5)], (0.5, 0.5)
    state = make_state("ARROW", points, pivot, "DISPLAY", ImageHorizontalFlip=flip)
    assert read_bounds(state) == pytest.approx([30, 20, 30, 20])


def test_rotation_keeps_lengths_on_pixels_that_are_not_square():
    state = make_state("ARROW", [(40, 30), (60, 30)], (20, 30))
    state.DisplayedAreaSelectionSequence[0].PresentationPixelSpacing = [2, 1]
    assert read_bounds(state) == pytest.approx([20, 20, 20, 20])


def test_without_a_rotation_point_only_the_simple_graphics_can_be_used():
    points, simple = [(30, 30), (40, 30)], drawing.make_graphic("POLYLINE", [(20, 20), (20, 10)])
    assert read_bounds(make_state("RULER", points, (), simple_graphics=[simple])) == [
        20,
        10,
        20,
        20,
    ]
    annotation = read_annotation(make_state("RULER", points, ()))
    assert (annotation.marks, [note.problem for note in annotation.notes]) == ((), [True])
