"""Which marks of a predecessor a later version withdraws."""

from itertools import permutations

import pytest

from dicomnode.rendering.content import CodedEntry, build_content_item
from dicomnode.synthetic.datasets import build_ct_series
from dicomnode.synthetic.reports import build_report
from retrieval.geometry import Box
from tests.annotations import drawing
from tests.annotations.drawing import ADDENDED, REPLACED, add_predecessor

# LOWER and MOVED share slices 3 and 4. UPPER shares none with either.
LOWER, MOVED = Box((10, 10, 3), (24, 24, 13)), Box((40, 40, 5), (50, 50, 9))
UPPER, UPPER_MOVED = Box((10, 10, 29), (22, 22, 37)), Box((40, 40, 31), (48, 48, 35))
PRELIMINARY = CodedEntry("121362", "DCM", "Preliminary report")

WRITERS = {
    "SCOORD": lambda *boxes: drawing.make_sr(
        *(drawing.make_group(*drawing.make_rectangles(box)) for box in boxes)
    ),
    "group per slice": lambda *boxes: drawing.make_sr(
        *(drawing.make_group(r) for b in boxes for r in drawing.make_rectangles(b))
    ),
    "SCOORD3D": lambda *boxes: build_report(
        drawing.get_ct(), *boxes, as_3d=True, number=100 + len(boxes)
    ),
    "SEG": lambda *boxes: drawing.make_seg(drawing.make_mask(*boxes)),
    "RTSTRUCT": lambda *boxes: drawing.make_rtstruct(
        *(("GTV", "GTV", drawing.make_contours(box)) for box in boxes)
    ),
}
make_report = WRITERS["SCOORD"]


def find_boxes_in_any_order(*documents):
    [boxes] = {frozenset(drawing.find_boxes(*order)) for order in permutations(documents)}
    return boxes


@pytest.mark.parametrize(
    ("purpose", "expected"),
    [
        (REPLACED, {MOVED}),
        (ADDENDED, {LOWER, UPPER, MOVED}),
        (PRELIMINARY, {UPPER, MOVED}),
        (None, {UPPER, MOVED}),
    ],
)
def test_the_purpose_of_reference_decides_what_is_withdrawn(purpose, expected):
    first = make_report(LOWER, UPPER)
    assert (
        find_boxes_in_any_order(first, add_predecessor(make_report(MOVED), first, purpose))
        == expected
    )


@pytest.mark.parametrize("purpose", [ADDENDED, None])
def test_a_text_report_withdraws_nothing(purpose):
    first = make_report(LOWER)
    text_report = drawing.make_sr(
        build_content_item("CONTAINS", "TEXT", None, TextValue="Discussed with the referrer.")
    )
    assert find_boxes_in_any_order(first, add_predecessor(text_report, first, purpose)) == {LOWER}


@pytest.mark.parametrize("writer", WRITERS)
def test_every_encoding_loses_whole_lesions_on_the_images_marked_again(writer):
    first, second = WRITERS[writer](LOWER, UPPER), WRITERS[writer](MOVED)
    if writer == "RTSTRUCT":
        second.PredecessorStructureSetSequence = [drawing.make_sop_reference(first)]
    else:
        add_predecessor(second, first)
    assert find_boxes_in_any_order(first, second) == {UPPER, MOVED}


def test_a_version_on_another_series_withdraws_nothing():
    other_images = build_ct_series(drawing.get_volume(), drawing.STUDY, number=5)
    first = make_report(LOWER)
    second = add_predecessor(
        drawing.make_sr(drawing.make_group(*drawing.make_rectangles(LOWER, other_images))), first
    )
    assert drawing.find_boxes(first, second, images=drawing.get_ct() + other_images) == [
        LOWER,
        LOWER,
    ]


@pytest.mark.parametrize(
    ("purposes", "expected"),
    [
        ((None, None), {MOVED, UPPER_MOVED}),
        ((REPLACED, None), {MOVED, UPPER_MOVED}),
        ((None, REPLACED), {UPPER_MOVED}),
        ((ADDENDED, REPLACED), {LOWER, UPPER, UPPER_MOVED}),
        ((None, ADDENDED), {MOVED, UPPER, UPPER_MOVED}),
    ],
)
def test_withdrawal_follows_a_chain_but_not_through_an_addendum(purposes, expected):
    first = make_report(LOWER, UPPER)
    second = add_predecessor(make_report(MOVED), first, purposes[0])
    third = add_predecessor(make_report(UPPER_MOVED), second, purposes[1])
    assert find_boxes_in_any_order(first, second, third) == expected


def test_a_reference_cycle_loses_no_lesion():
    first, second = make_report(LOWER), make_report(MOVED)
    add_predecessor(first, add_predecessor(second, first))
    assert find_boxes_in_any_order(first, second) == {LOWER, MOVED}


def test_a_report_that_points_to_a_segment_marks_that_segments_images():
    segmentation = drawing.make_seg(drawing.make_mask(drawing.BALL))
    first, second = (
        drawing.make_sr(
            drawing.make_group(drawing.make_image_item(segmentation, "CONTAINS"), finding=finding)
        )
        for finding in (drawing.NODULE, drawing.LESION)
    )
    [lesion] = drawing.place_objects(segmentation, first, add_predecessor(second, first)).lesions
    assert lesion.finding == "Lesion"
    assert first.SOPInstanceUID not in lesion.annotation_uids
