"""Coordinates in a report that locate no finding."""

import pytest

from dicomnode.dicom.building import build_dataset
from dicomnode.rendering.content import CodedEntry, build_code_sequence, build_content_item
from tests.annotations import drawing
from tests.annotations.drawing import BALL

ANGLE, TILT = CodedEntry("1483009", "SCT", "Angle"), CodedEntry("1", "99LOCAL", "Neigung")
REFERENCE_POINTS = CodedEntry("122438", "DCM", "Reference Points")
ARMS = [(40, 30), (40, 50), (60, 50)]


def make_coordinates(name, graphic_type="POINT", points=((48, 46),), relationship="CONTAINS"):
    figure = drawing.make_scoord(graphic_type, points, 12)
    figure.RelationshipType = relationship
    if name:
        figure.ConceptNameCodeSequence = build_code_sequence(name)
    return figure


def make_text(name, *children):
    return build_content_item(
        "CONTAINS", "TEXT", name, TextValue="nodule", ContentSequence=list(children)
    )


def make_number(name, unit, *children):
    value = build_dataset(
        NumericValue=30,
        MeasurementUnitsCodeSequence=build_code_sequence(CodedEntry(unit, "UCUM", unit)),
    )
    return build_content_item(
        "CONTAINS", "NUM", name, MeasuredValueSequence=[value], ContentSequence=list(children)
    )


def make_plane():
    plane = drawing.make_scoord3d("MULTIPOINT", [(48, 46, 24), (1, 0, 0), (0, 1, 0)])
    plane.ConceptNameCodeSequence = build_code_sequence(
        CodedEntry("128773", "DCM", "Bezugsgeometrie")
    )
    return plane


AUXILIARY_ITEMS = {
    "property of a label": lambda: make_text(
        CodedEntry("125309", "DCM", "Short label"),
        make_coordinates(None, relationship="HAS PROPERTIES"),
    ),
    "OHIF text position": lambda: make_coordinates(
        CodedEntry("TextPosition", "99CS3D", "Text Annotation Position")
    ),
    "control points": lambda: make_coordinates(
        CodedEntry("1", "99LOCAL", "Control Points"), "POLYLINE", ARMS
    ),
    "reference points": lambda: make_coordinates(REFERENCE_POINTS, "MULTIPOINT", ARMS),
    "view plane": make_plane,
    "private point": lambda: make_coordinates(CodedEntry("7", "99LOCAL", "Beschriftung")),
}


@pytest.mark.parametrize("kind", AUXILIARY_ITEMS)
def test_auxiliary_coordinates_add_no_lesion(kind):
    assert drawing.find_boxes(
        drawing.make_sr(drawing.make_group(*drawing.make_rectangles(BALL), AUXILIARY_ITEMS[kind]()))
    ) == [BALL]


@pytest.mark.parametrize(
    "make_item",
    [
        lambda: make_coordinates(CodedEntry("7", "99LOCAL", "Herd")),
        lambda: make_text(
            CodedEntry("121073", "DCM", "Impression"),
            make_coordinates(None, relationship="INFERRED FROM"),
        ),
    ],
    ids=["private name", "evidence of a text"],
)
def test_a_findings_only_point_locates_it(make_item):
    [box] = drawing.find_boxes(drawing.make_sr(drawing.make_group(make_item())))
    assert box.iou(drawing.OTHER_BALL) > 0.4


@pytest.mark.parametrize(("tool", "lesion_count"), [("Probe:KeyImage", 0), ("KeyImage:Point", 1)])
def test_a_key_image_is_a_lesion_only_with_a_point(tool, lesion_count):
    assert (
        len(
            drawing.find_boxes(
                drawing.make_sr(drawing.make_group(make_coordinates(None), tool=tool))
            )
        )
        == lesion_count
    )


def make_arms_with_property():
    arms = make_coordinates(None, "POLYLINE", ARMS)
    arms.ContentSequence.append(make_number(ANGLE, "deg"))
    return [arms]


ANGLES = {
    "sibling": lambda: [make_coordinates(None, "POLYLINE", ARMS), make_number(ANGLE, "deg")],
    "with the length of an arm": lambda: [
        make_number(drawing.LENGTH, "mm"),
        make_number(TILT, "deg"),
        make_coordinates(None, "POLYLINE", ARMS),
    ],
    "two lines": lambda: [
        make_coordinates(None, "POLYLINE", ARMS[:2]),
        make_coordinates(None, "POLYLINE", ARMS[1:]),
        make_number(CodedEntry("285285000", "SCT", "Cobb angle"), "deg"),
    ],
    "by unit": lambda: [make_number(TILT, "rad", make_coordinates(None, "POLYLINE", ARMS))],
    "property": make_arms_with_property,
}


@pytest.mark.parametrize("layout", ANGLES)
def test_an_angle_is_no_lesion_in_any_layout(layout):
    assert drawing.find_boxes(
        drawing.make_sr(
            drawing.make_group(*ANGLES[layout]()),
            drawing.make_group(*drawing.make_rectangles(BALL)),
        )
    ) == [BALL]


def test_a_lesion_may_have_its_orientation_measured():
    assert drawing.find_boxes(
        drawing.make_sr(
            drawing.make_group(*drawing.make_rectangles(BALL), make_number(ANGLE, "deg"))
        )
    ) == [BALL]
    diameter = drawing.make_scoord("POLYLINE", [(12, 20), (28, 20)], 10)
    numbers = make_number(ANGLE, "deg"), make_number(drawing.LENGTH, "mm")
    assert len(drawing.find_boxes(drawing.make_sr(drawing.make_group(diameter, *numbers)))) == 1


def test_a_cad_remark_on_image_quality_is_no_lesion():
    remark = drawing.make_code_item("111059", CodedEntry("111101", "DCM", "Image Quality"))
    remark.ContentSequence = drawing.make_rectangles(BALL)
    assert drawing.find_boxes(drawing.make_sr(remark)) == []
