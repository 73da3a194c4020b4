"""Structured reports and key object selections."""

import msgspec
import pytest
from pydicom import uid

from dicomnode.annotations.model import Annotation, MarkTarget
from dicomnode.annotations.reader import read_annotation
from dicomnode.dicom.building import build_dataset
from dicomnode.rendering.content import CodedEntry, build_code_sequence, build_content_item
from dicomnode.synthetic.reports import build_report
from retrieval.geometry import Box
from tests.annotations import drawing
from tests.annotations.drawing import (
    BALL,
    OTHER_BALL,
    find_boxes,
    make_group,
    make_measurement,
    make_scoord,
    make_scoord3d,
    make_sr,
)

ACROSS, DOWN = [(12, 20), (28, 20)], [(20, 12), (20, 28)]
TOOLS = {
    "Length": lambda: [make_scoord("POLYLINE", ACROSS, 10)],
    "Bidirectional": lambda: [
        make_scoord("POLYLINE", ACROSS, 10),
        make_scoord("POLYLINE", DOWN, 10),
    ],
    "RectangleROI": lambda: [make_scoord("POLYLINE", drawing.get_corners(BALL), 10)],
    "Unclosed": lambda: [make_scoord("POLYLINE", drawing.get_corners(BALL)[:4], 10)],
    "EllipticalROI": lambda: [make_scoord("ELLIPSE", ACROSS + DOWN, 10)],
    "CircleROI": lambda: [make_scoord("CIRCLE", [(20, 20), (20, 28)], 10)],
    "Probe": lambda: [make_scoord("POINT", [(20, 20)], 10)],
    "ArrowAnnotate": lambda: [make_scoord("POLYLINE", [(20, 20), (60, 5)], 10)],
    "OldArrow": lambda: [make_scoord("POINT", [(20, 20), (60, 5)], 10)],
    "Coronal": lambda: [make_scoord3d("POLYLINE", [(12, 20, 20), (28, 20, 20)])],
    "Sagittal": lambda: [
        make_scoord3d("ELLIPSE", [(20, 12, 20), (20, 28, 20), (20, 20, 13), (20, 20, 27)])
    ],
}


@pytest.mark.parametrize("tool", TOOLS)
def test_every_tool_grows_to_the_lesion(tool):
    [box] = find_boxes(make_sr(make_group(*map(make_measurement, TOOLS[tool]()), tool=tool)))
    assert box.iou(BALL) > 0.55


def test_all_tools_on_one_lesion_are_one_lesion_without_a_label():
    document = make_sr(
        *(make_group(*map(make_measurement, draw()), tool=tool) for tool, draw in TOOLS.items())
    )
    [lesion] = drawing.place_objects(document).lesions
    assert (len(lesion.tracking_uids), lesion.finding) == (len(TOOLS), "")


@pytest.mark.parametrize(
    "axes", [[(10, 20), (30, 20), (20, 15), (20, 25)], [(20, 15), (20, 25), (10, 20), (30, 20)]]
)
def test_an_ellipse_reaches_the_ends_of_both_axes(axes):
    document = make_sr(make_group(*(make_scoord("ELLIPSE", axes, k) for k in (9, 10))))
    assert find_boxes(document) == [Box((10, 15, 17), (30, 25, 21))]


def test_a_tilted_ellipsoid_has_the_box_of_its_surface():
    ends = [(14, 14, 20), (26, 26, 20), (18, 22, 20), (22, 18, 20), (20, 20, 15), (20, 20, 25)]
    [box] = find_boxes(make_sr(make_group(make_scoord3d("ELLIPSOID", ends))))
    assert box.widths == pytest.approx((2 * 40**0.5, 2 * 40**0.5, 10), abs=0.02)


def test_polygons_on_a_boxs_faces_are_that_box():
    faces = [
        make_scoord3d("POLYGON", [(*xy, z) for xy in drawing.get_corners(BALL)]) for z in (13, 27)
    ]
    assert find_boxes(make_sr(make_group(*faces))) == [BALL]


def test_marks_far_apart_are_two_lesions_whatever_names_they_share():
    lines = [make_scoord("POLYLINE", ACROSS, 10), make_scoord("POLYLINE", [(42, 46), (54, 46)], 12)]
    groups = [
        make_group(make_measurement(line), tool="Length", tracking_uid="1.2.3") for line in lines
    ]
    assert len(find_boxes(make_sr(*groups))) == 2
    assert len(find_boxes(make_sr(*map(make_measurement, lines)))) == 2


def test_a_cad_finding_is_read_with_its_image_given_by_reference():
    library = build_content_item(
        "CONTAINS", "CONTAINER", CodedEntry("111028", "DCM", "Image Library")
    )
    library.ContentSequence = [drawing.make_image_item(drawing.get_ct()[10], "CONTAINS")]
    outline = make_scoord("POLYLINE", drawing.get_corners(BALL), 0)
    outline.ContentSequence = [build_dataset(ReferencedContentItemIdentifier=[1, 1, 1])]
    finding = drawing.make_code_item("111059", drawing.NODULE)
    finding.ContentSequence = [outline]
    [lesion] = drawing.place_objects(make_sr(library, finding)).lesions
    assert lesion.finding == "Nodule"
    assert lesion.box.iou(BALL) > 0.55


def test_a_mark_names_the_study_and_series_of_its_images():
    document = build_report(drawing.get_ct(), BALL, as_line=True)
    document.StudyInstanceUID = "1.2.3"
    annotation = read_annotation(document)
    image = drawing.get_ct()[10]
    expected = MarkTarget(
        drawing.STUDY.uid, image.SeriesInstanceUID, "", (image.SOPInstanceUID,), "", "CT"
    )
    assert [mark.target for mark in annotation.marks] == [expected]
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(annotation), type=Annotation) == annotation


def test_a_malformed_group_is_a_problem_and_the_others_are_read():
    document = make_sr(
        make_group(make_scoord("ELLIPSE", ACROSS, 10)),
        make_group(*drawing.make_rectangles(OTHER_BALL)),
    )
    [note] = read_annotation(document).notes
    assert (note.text, note.problem) == (
        "could not use group 1: ELLIPSE with 2 points, not 4",
        True,
    )
    assert find_boxes(document) == [OTHER_BALL]


def test_a_report_without_a_lesion_is_skipped_without_a_problem():
    on_mr = make_scoord("POLYLINE", ACROSS, 10)
    on_mr.ContentSequence[0].ReferencedSOPSequence[0].ReferencedSOPClassUID = uid.MRImageStorage
    for document in [
        make_sr(make_group(on_mr)),
        make_sr(
            make_group(
                make_measurement(make_scoord("POLYLINE", [*ACROSS, (5, 5)], 10)), tool="Angle"
            )
        ),
        make_sr(make_group(*drawing.make_rectangles(BALL), finding=drawing.LIVER)),
        make_sr(build_content_item("CONTAINS", "TEXT", None, TextValue="No abnormality.")),
        drawing.make_instance(uid.XRayRadiationDoseSRStorage),
    ]:
        annotation = read_annotation(document)
        assert not annotation.marks
        assert [note.problem for note in annotation.notes] == [False]


@pytest.mark.parametrize("title", ["113000", "113001", "113037", "113038", "113039"])
def test_only_a_rejection_note_rejects(title):
    note = drawing.make_instance(
        uid.KeyObjectSelectionDocumentStorage,
        ConceptNameCodeSequence=build_code_sequence(CodedEntry(title, "DCM", "-")),
        ContentSequence=[drawing.make_image_item(drawing.get_ct()[3], "CONTAINS")],
    )
    expected = () if title == "113000" else (drawing.get_ct()[3].SOPInstanceUID,)
    assert read_annotation(note).rejects == expected
