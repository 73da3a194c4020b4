"""Marks as other tools word and split them."""

import pytest

from dicomnode.rendering.content import CodedEntry, build_content_item
from tests.annotations import drawing
from tests.annotations.drawing import BALL

SQUARE = drawing.get_corners(BALL)


@pytest.mark.parametrize("name", ["Lesion 1: costophrenic angle", "Lesion 2: narrow"])
def test_a_readers_name_for_a_lesion_is_no_tool(name):
    group = drawing.make_group(*drawing.make_rectangles(BALL))
    group.ContentSequence[0].TextValue = name
    assert drawing.find_boxes(drawing.make_sr(group)) == [BALL]


@pytest.mark.parametrize("finding", [drawing.LESION, CodedEntry("1", "99LOCAL", "Hamartoma")])
def test_a_reports_finding_takes_precedence_over_the_type_of_its_segment(finding):
    segmentation = drawing.make_seg(drawing.make_mask(BALL), finding=drawing.MASS)
    pointer = build_content_item(
        "CONTAINS", "IMAGE", None, ReferencedSOPSequence=[drawing.make_sop_reference(segmentation)]
    )
    [lesion] = drawing.place_objects(
        segmentation, drawing.make_sr(drawing.make_group(pointer, finding=finding))
    ).lesions
    assert lesion.finding == finding.meaning


def test_an_undescribed_roi_is_a_lesion_unless_it_is_in_a_plan():
    unnamed, body = ("ROI 1", "", drawing.make_contours(BALL)), ("Body", "EXTERNAL", [])
    assert drawing.find_boxes(drawing.make_rtstruct(unnamed)) == [BALL]
    assert drawing.find_boxes(drawing.make_rtstruct(unnamed, body)) == []
    assert drawing.find_boxes(
        drawing.make_rtstruct(("Segment 1", "TUMOR", drawing.make_contours(BALL)), body)
    ) == [BALL]


def test_a_structure_set_may_name_its_frame_of_reference_only_at_the_top():
    structures = drawing.make_rtstruct(("GTV", "GTV", drawing.make_contours(BALL)))
    del structures.StructureSetROISequence[0].ReferencedFrameOfReferenceUID
    structures.FrameOfReferenceUID = drawing.STUDY.frame_of_reference_uid
    assert drawing.find_boxes(structures) == [BALL]


def test_lines_drawn_end_to_end_are_one_outline_or_an_angle():
    sides = [drawing.make_graphic("POLYLINE", SQUARE[i : i + 2]) for i in range(4)]
    assert drawing.find_boxes(drawing.make_gsps({10: sides})) == drawing.find_boxes(
        drawing.make_gsps({10: [drawing.make_graphic("POLYLINE", SQUARE)]})
    )
    assert drawing.find_boxes(drawing.make_gsps({10: sides[:2]})) == []
