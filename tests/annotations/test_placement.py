"""Placement of marks on the received scans: merging, replacement, pending marks and problems."""

from copy import deepcopy
from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest

from dicomnode.annotations.placement import place_marks
from dicomnode.annotations.reader import read_annotation
from dicomnode.synthetic.datasets import build_ct_series, build_pet_series
from dicomnode.synthetic.reports import build_report
from retrieval.geometry import Box, Volume
from tests.annotations import drawing
from tests.annotations.drawing import (
    BALL,
    OTHER_BALL,
    find_boxes,
    make_group,
    make_rectangles,
    make_sr,
    place_objects,
)


def make_line(y=20, k=10):
    return drawing.make_scoord("POLYLINE", [(12, y), (28, y)], k)


def test_a_3d_mark_takes_precedence_and_no_pixels_are_read():
    documents = [make_sr(*map(make_group, make_rectangles(BALL))), make_sr(make_group(make_line()))]
    [lesion] = place_marks(
        map(read_annotation, documents), drawing.assemble_stacks(drawing.get_ct()), None, set()
    ).lesions
    assert (lesion.box, len(lesion.annotation_uids), len(lesion.tracking_uids)) == (BALL, 2, 8)
    assert lesion.images[0].sop_instance_uid == drawing.get_ct()[10].SOPInstanceUID


@pytest.mark.parametrize(
    "neighbour",
    [
        Box((27, 12, 13), (37, 26, 27)),
        Box((12, 12, 27), (28, 28, 35)),
        Box((24, 24, 23), (28, 28, 27)),
    ],
    ids=["beside", "above", "in the corner"],
)
def test_touching_lesions_stay_apart(neighbour):
    assert find_boxes(
        make_sr(make_group(*make_rectangles(BALL)), make_group(*make_rectangles(neighbour)))
    ) == [BALL, neighbour]


def test_neighbours_drawn_slice_by_slice_stay_apart():
    beside = Box((27, 12, 13), (37, 26, 27))
    assert find_boxes(
        make_sr(*map(make_group, make_rectangles(BALL) + make_rectangles(beside)))
    ) == [BALL, beside]


def test_one_finding_may_skip_slices():
    groups = [make_group(member, tracking_uid="1.2.3") for member in make_rectangles(BALL)[::3]]
    assert find_boxes(make_sr(*groups)) == [BALL]


def test_two_readers_on_adjacent_slices_do_not_make_a_slab():
    [box] = find_boxes(*(make_sr(make_group(member)) for member in make_rectangles(BALL)[3:5]))
    assert box.widths[2] > 10


def test_a_report_saved_again_doubles_nothing_in_any_order():
    first = make_sr(make_group(*make_rectangles(BALL), finding=drawing.LESION, tracking_uid="1.1"))
    again = make_sr(make_group(*make_rectangles(BALL), finding=drawing.NODULE, tracking_uid="1.2"))
    [placement] = {
        place_objects(*order)
        for order in permutations([first, again, make_sr(make_group(make_line()))])
    }
    [lesion] = placement.lesions
    assert {"1.1", "1.2"} < set(lesion.tracking_uids)
    assert (lesion.finding, lesion.finding_is_coded) == ("Nodule", True)


def test_a_correction_replaces_all_before_it():
    first = make_sr(make_group(*make_rectangles(BALL)), make_group(*make_rectangles(OTHER_BALL)))
    second = make_sr(make_group(*make_rectangles(OTHER_BALL)), replaces=first)
    assert find_boxes(second, first) == [OTHER_BALL]
    assert find_boxes(make_sr(replaces=second), first, second) == []


@pytest.mark.parametrize("as_3d", [False, True])
def test_a_mark_waits_for_its_own_series(as_3d):
    document = build_report(drawing.get_ct(), BALL, as_3d=as_3d)
    other = build_ct_series(drawing.get_volume(), drawing.STUDY, number=5)
    for received in ([], other, drawing.get_ct()[:10]):
        placement = place_objects(document, images=received)
        assert not placement.lesions
        [waiting] = placement.pending_marks
        assert drawing.get_ct()[0].SeriesInstanceUID in waiting.diagnostic.text
    [lesion] = place_objects(document, images=other + drawing.get_ct()).lesions
    assert (lesion.series_uid, lesion.box) == (drawing.get_ct()[0].SeriesInstanceUID, BALL)


def test_segments_and_contours_wait_for_a_ct():
    objects = (
        drawing.make_seg(drawing.make_mask(BALL)),
        drawing.make_rtstruct(("GTV", "", drawing.make_contours(BALL))),
    )
    assert len(place_objects(*objects, images=[]).pending_marks) == 2


def test_a_mark_on_a_stored_image_outside_any_volume_is_skipped():
    annotation = read_annotation(make_sr(make_group(make_line())))
    placement = place_marks([annotation], [], None, {drawing.get_ct()[10].SOPInstanceUID})
    assert not placement.pending_marks
    assert [note.problem for note in placement.notes] == [False]


@pytest.mark.parametrize(
    "draw",
    [
        lambda: make_sr(make_group(*make_rectangles(BALL))),
        lambda: make_sr(*map(make_group, make_rectangles(BALL))),
        lambda: make_sr(make_group(make_line())),
        lambda: drawing.make_seg(drawing.make_mask(BALL)),
        lambda: drawing.make_rtstruct(("GTV", "", drawing.make_contours(BALL))),
    ],
)
def test_a_missing_slice_through_a_lesion_is_a_problem(draw):
    placement = place_objects(draw(), images=drawing.get_ct()[:11] + drawing.get_ct()[12:])
    assert not placement.lesions
    assert any(note.problem and "missing" in note.text for note in placement.notes)
    assert len(find_boxes(draw(), images=drawing.get_ct()[:19] + drawing.get_ct()[20:])) == 1


def test_a_mark_outside_the_scan_is_a_problem():
    placement = place_objects(
        make_sr(
            make_group(drawing.make_scoord3d("POINT", [(20, 20, 500)])),
            make_group(*make_rectangles(BALL)),
        )
    )
    assert [lesion.box for lesion in placement.lesions] == [BALL]
    assert [(n.problem, "outside the scan" in n.text) for n in placement.notes] == [(True, True)]


def test_a_mark_on_the_pet_is_carried_to_its_ct():
    pet = build_pet_series(Volume(np.ones(drawing.SHAPE), drawing.AFFINE), drawing.STUDY)
    document = build_report(pet, BALL)
    assert place_objects(document, images=pet).pending_marks
    [lesion] = place_objects(document, images=pet + drawing.get_ct()).lesions
    assert (lesion.series_uid, lesion.box) == (drawing.get_ct()[0].SeriesInstanceUID, BALL)


def test_a_mark_picks_its_frame_of_a_multi_frame_image():
    [stack] = drawing.assemble_stacks(drawing.get_ct())
    frames = [
        replace(member, image=replace(stack.slices[0].image, frame=number))
        for number, member in enumerate(stack.slices, 1)
    ]
    figures = [drawing.make_scoord("POLYLINE", drawing.get_corners(BALL), 0)]
    figures[0].ContentSequence[0].ReferencedSOPSequence[0].ReferencedFrameNumber = [*range(8, 15)]
    stacks = [replace(stack, slices=tuple(frames))]
    [lesion] = place_marks(
        [read_annotation(make_sr(make_group(*figures)))], stacks, None, set()
    ).lesions
    assert (lesion.box, lesion.images[0].frame) == (BALL, 11)


def test_a_mark_may_be_on_a_duplicate_of_an_image():
    duplicates = deepcopy(drawing.get_ct())
    for image in duplicates:
        image.SOPInstanceUID += ".1"
    for images in (drawing.get_ct(), duplicates):
        assert find_boxes(
            make_sr(make_group(*make_rectangles(BALL, images))),
            images=drawing.get_ct() + duplicates,
        ) == [BALL]


def test_under_gantry_tilt_a_mark_lands_where_it_was_drawn():
    affine, tilt = drawing.AFFINE.copy(), np.radians(15)
    affine[:3, 1] = 0, np.cos(tilt), np.sin(tilt)
    tilted = Volume(drawing.get_volume().voxels, affine)
    images = build_ct_series(tilted, drawing.STUDY)
    [box] = find_boxes(make_sr(make_group(*make_rectangles(BALL, images))), images=images)
    assert box.centre == pytest.approx(tilted.to_mm((10, 19.5, 19.5)), abs=0.01)
