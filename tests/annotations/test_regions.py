"""Segmentations, structure sets and presentation states."""

import highdicom
import numpy as np
import pytest
from pydicom import uid
from pydicom.sr.codedict import codes

from dicomnode.annotations.reader import read_annotation
from dicomnode.dicom.building import build_dataset
from dicomnode.rendering.content import CodedEntry
from retrieval.geometry import Box
from tests.annotations import drawing
from tests.annotations.drawing import (
    BALL,
    OTHER_BALL,
    find_boxes,
    make_contours,
    make_mask,
    make_rtstruct,
    make_seg,
)

SMALL = Box((5, 6, 13), (12, 15, 27))


@pytest.mark.parametrize(
    ("columns", "options"), [(22, {}), (22, {"flipped": True}), (21, {"padded": True})], ids=str
)
def test_frames_are_located_by_position_however_their_bits_are_packed(columns, options):
    assert find_boxes(make_seg(make_mask(SMALL)[:, :21, :columns], **options)) == [SMALL]


@pytest.mark.parametrize(("inside", "background"), [(1, 0), (255, 0), (200, 40)])
def test_fractional_segments_are_thresholded_at_half(inside, background):
    voxels = np.where(make_mask(BALL), inside, make_mask(BALL.padded(4)) * background)
    assert find_boxes(make_seg(voxels, "FRACTIONAL")) == [BALL]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "syntax"),
    [
        ("BINARY", uid.ExplicitVRLittleEndian),
        ("BINARY", uid.JPEG2000Lossless),
        ("FRACTIONAL", uid.RLELossless),
        ("LABELMAP", uid.ExplicitVRLittleEndian),
        ("LABELMAP", uid.JPEGLSLossless),
    ],
)
def test_highdicoms_segmentations_give_only_the_lesion(kind, syntax):
    abnormal, anatomy = codes.SCT.MorphologicallyAbnormalStructure, codes.SCT.AnatomicalStructure
    described = [(anatomy, codes.SCT.Liver), (abnormal, codes.SCT.Mass), (abnormal, codes.SCT.Cyst)]
    segments = [
        highdicom.seg.SegmentDescription(number, f"Segment {number}", category, finding, "MANUAL")
        for number, (category, finding) in enumerate(described, 1)
    ]
    labels = (make_mask(OTHER_BALL) + 2 * make_mask(BALL)).astype(np.uint8)
    written = highdicom.seg.Segmentation(
        drawing.get_ct(),
        labels,
        kind,
        segments,
        "1.2.3",
        9,
        "1.2.4",
        1,
        *"abcd",
        transfer_syntax_uid=syntax,
    )
    assert find_boxes(written) == [BALL]
    assert "passed over segment 3: empty" in [note.text for note in read_annotation(written).notes]


def test_components_are_separate_lesions_and_tiny_ones_are_dropped():
    above, speck = Box((12, 12, 29), (28, 28, 35)), Box((2, 2, 19), (4, 4, 21))
    pieces = [BALL, above, OTHER_BALL, speck]
    outlines = [path for box in pieces for path in make_contours(box)]
    assert (
        find_boxes(make_seg(make_mask(*pieces)))
        == find_boxes(make_rtstruct(("GTV", "", outlines)))
        == pieces[:3]
    )


def test_a_segment_painted_on_one_slice_is_grown():
    [box] = find_boxes(make_seg(make_mask(Box((12, 12, 19), (28, 28, 21)))))
    assert box.iou(BALL) > 0.55


def test_a_report_that_points_to_a_segment_is_one_lesion_with_it():
    segmentation = make_seg(make_mask(BALL))
    pointer = drawing.make_image_item(segmentation, "CONTAINS")
    pointer.ReferencedSOPSequence[0].ReferencedSegmentNumber = 1
    document = drawing.make_sr(
        drawing.make_group(pointer, finding=drawing.NODULE, tracking_uid="1.2.3")
    )
    [waiting] = drawing.place_objects(document).pending_marks
    assert waiting.target.segmentation_uid == segmentation.SOPInstanceUID
    [lesion] = drawing.place_objects(segmentation, document).lesions
    assert (lesion.box, lesion.finding, lesion.tracking_uids) == (BALL, "Nodule", ("1.2.3",))
    assert len(lesion.annotation_uids) == 2


def test_truncated_pixel_data_is_a_problem():
    segmentation = make_seg(make_mask(BALL))
    segmentation.PixelData = segmentation.PixelData[:-600]
    annotation = read_annotation(segmentation)
    assert not annotation.marks
    assert [note.problem for note in annotation.notes] == [True]


def test_rois_match_by_number_and_empty_ones_are_skipped():
    rois = [("GTV1", "", None), ("GTV2", "", []), ("Lung", "", make_contours(OTHER_BALL))]
    [lesion] = drawing.place_objects(
        make_rtstruct(*rois, ("GTV3", "ORGAN", make_contours(BALL)))
    ).lesions
    assert (lesion.box, lesion.finding, lesion.finding_is_coded) == (BALL, "GTV3", False)


@pytest.mark.filterwarnings("ignore:The value for the data element")
def test_a_hole_and_a_contour_over_64_kb_change_nothing():
    angles = np.linspace(0, 2 * np.pi, 4000, endpoint=False)
    ring = np.column_stack([20 + 8 * np.cos(angles), 20 + 8 * np.sin(angles), np.full(4000, 28)])
    structures = make_rtstruct(
        ("GTV", "", [*make_contours(BALL), *make_contours(BALL.padded(-4)), ring])
    )
    assert (
        drawing.round_trip(structures).ROIContourSequence[0].ContourSequence[-1]["ContourData"].VR
        == "UN"
    )
    assert find_boxes(structures) == [Box(BALL.low, (28, 28, 29))]


def test_contours_from_thicker_slices_keep_their_own_step():
    assert find_boxes(make_rtstruct(("GTV", "", make_contours(BALL)[::2]))) == [
        Box((12, 12, 12), (28, 28, 28))
    ]


@pytest.mark.parametrize(
    ("transform", "display"),
    [
        ({}, lambda u, v: (u, v)),
        ({"ImageRotation": 90}, lambda u, v: (1 - v, u)),
        ({"ImageRotation": 270, "ImageHorizontalFlip": "Y"}, lambda u, v: (1 - v, 1 - u)),
    ],
)
def test_pixel_and_display_units_agree(transform, display):
    fractions = [display((x - 10) / 40, (y - 5) / 50) for x, y in drawing.get_corners(BALL)]
    for square in (
        drawing.make_graphic("POLYLINE", drawing.get_corners(BALL)),
        drawing.make_graphic("POLYLINE", fractions, "DISPLAY"),
    ):
        assert find_boxes(
            drawing.make_gsps({k: [square] for k in drawing.get_slice_indices(BALL)}, **transform)
        ) == [BALL]


def test_an_arrow_marks_its_tip():
    shaft, head = [(60, 5), (20, 20)], [(24, 16), (20, 20), (26, 21)]
    drawn = drawing.make_gsps(
        {10: [drawing.make_graphic("POLYLINE", shaft), drawing.make_graphic("POLYLINE", head)]}
    )
    compound = drawing.make_gsps({10: []})
    compound.GraphicAnnotationSequence[0].CompoundGraphicSequence = [
        build_dataset(CompoundGraphicType="ARROW", GraphicData=[20.0, 20.0, 60.0, 5.0])
    ]
    [box] = find_boxes(drawn)
    assert box.iou(BALL) > 0.55
    assert find_boxes(compound) == [box]


def test_a_window_alone_marks_nothing():
    annotation = read_annotation(drawing.make_gsps({}))
    assert not annotation.marks
    assert [note.problem for note in annotation.notes] == [False]


def test_free_text_is_not_a_code_and_stays_out_of_diagnostics():
    typed = CodedEntry("CORNERSTONEFREE", "CST4", "Synthetic^Case007 liver met")
    [lesion] = drawing.place_objects(
        drawing.make_sr(drawing.make_group(*drawing.make_rectangles(BALL), finding=typed))
    ).lesions
    assert (lesion.finding, lesion.finding_is_coded, lesion.site) == (typed.meaning, False, "liver")
    [note] = read_annotation(make_rtstruct(("Case007 body", "", make_contours(BALL)))).notes
    assert "Case007" not in note.text


@pytest.mark.parametrize(
    ("strokes", "left"),
    [
        ([[(12, 18), (12, 22)], [(28, 18), (28, 22)]], ((12, 20), (28, 20))),
        ([[(14, 18), (12, 20), (14, 22)], [(26, 18), (28, 20), (26, 22)]], ((12, 20), (28, 20))),
        ([[(12, 20), (14, 18)], [(12, 20), (14, 22)]], ((12, 20),)),
    ],
    ids=["ticks", "two heads", "barbs"],
)
def test_strokes_at_a_lines_ends_are_no_marks(strokes, left):
    graphics = [drawing.make_graphic("POLYLINE", path) for path in [[(12, 20), (28, 20)], *strokes]]
    [mark] = read_annotation(drawing.make_gsps({10: graphics})).marks
    assert tuple(sorted(mark.shapes[0].points)) == left
