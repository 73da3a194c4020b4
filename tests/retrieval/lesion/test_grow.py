"""Marks grow to the boxes of their lesions."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import dcmread

from dicomnode.imaging.series import assemble_series
from dicomnode.imaging.volume import load_volume
from dicomnode.research.scans import open_ct
from retrieval import Box, InputError, Volume
from retrieval.lesion.grow import compute_search_region, grow_mark
from retrieval.lesion.lung import is_in_lung
from tests import prerequisites
from tests.retrieval.balls import AXIAL_AFFINE, make_ball, reorient_volume

ANGLES = np.linspace(0, 2 * np.pi, 30)
MARKS = {
    "point": [(0, 0, 0)],
    "point off centre": [(3, -2, 1.7)],
    "line": [(-10, 0, 0), (10, 0, 0)],
    "coronal line": [(-6.3, 0, -6.3), (6.3, 0, 6.3)],
    "two axes": [(-10, 0, 0), (10, 0, 0), (0, -9, 0), (0, 9, 0)],
    "rectangle": [(-10, -9, 0), (10, -9, 0), (10, 9, 0), (-10, 9, 0)],
    "sagittal outline": np.column_stack([0 * ANGLES, 9 * np.cos(ANGLES), 8 * np.sin(ANGLES)]),
}
LESIONS = {
    "solid": (40, -850),
    "ground glass": (-600, -850),
    "dark": (40, 100),
    "bright": (160, 90),
}

every_mark = pytest.mark.parametrize("mark", MARKS.values(), ids=MARKS)


@every_mark
@pytest.mark.parametrize("hu", LESIONS.values(), ids=LESIONS)
def test_each_mark_finds_each_kind_of_lesion(mark, hu):
    ct, box = make_ball(10, *hu)
    assert grow_mark(ct, mark).iou(box) > 0.65


@every_mark
def test_result_is_invariant_to_orientation_and_crop(mark):
    ct, _ = make_ball()
    expected = grow_mark(ct, mark)
    for other in (reorient_volume(ct, (2, 0, 1), (0, 1)), ct.crop(compute_search_region(mark))):
        assert grow_mark(other, mark).iou(expected) == pytest.approx(1)


def test_voxels_determine_extent_across_a_line():
    centres = make_ball()[0].to_mm(np.moveaxis(np.indices((20, 60, 62)), 0, -1))
    flat = np.linalg.norm(centres / (12, 6, 5), axis=-1) < 1
    box = grow_mark(Volume(np.where(flat, 40, -850), AXIAL_AFFINE), [(-12, 0, 0), (12, 0, 0)])
    assert box.widths == pytest.approx((24, 12, 10), abs=2.6)


def test_a_rectangle_keeps_its_sides():
    box = grow_mark(make_ball(7)[0], MARKS["rectangle"])
    assert (box.low[:2], box.high[:2]) == ((-10, -9), (10, 9))


def test_chest_wall_is_excluded():
    ct, box = make_ball()
    ct.voxels[:, 41:] = 40
    assert grow_mark(ct, MARKS["line"]).iou(box) > 0.65


def test_a_point_in_plain_tissue_stays_small():
    assert max(grow_mark(make_ball(10, 60, 60)[0], MARKS["point"]).widths) < 12


@settings(max_examples=25)
@given(st.lists(st.tuples(*[st.floats(-22, 22)] * 3), min_size=1, max_size=6))
def test_any_mark_lies_in_its_box(points):
    box = grow_mark(make_ball()[0], points)
    assert (np.clip(points, box.low, box.high) == points).all()
    assert min(box.widths) > 0


@pytest.mark.parametrize(
    ("mark", "message"),
    [
        ([], "shape"),
        ([(1, 2)], "shape"),
        ([(0, np.nan, 0)], "finite"),
        ([(90, 0, 0), (99, 0, 0)], "outside the scan"),
        ([(-1e6, 0, 0), (1e6, 0, 0)], "wider than a patient"),
    ],
)
def test_impossible_marks_are_refused(mark, message):
    with pytest.raises(InputError, match=message):
        grow_mark(make_ball()[0], mark)


@pytest.mark.parametrize(
    ("mark", "min_iou"), [("compute_long_axis", 0.65), ("compute_centre", 0.6)]
)
def test_real_nodules(outlined_nodules, mark, min_iou):
    assert (
        np.median([grow_mark(n.ct, getattr(n, mark)()).iou(n.box) for n in outlined_nodules])
        >= min_iou
    )


def test_a_nodule_against_the_spine_in_a_whole_scan(chest_ct_and_box):
    ct, box = chest_ct_and_box
    assert grow_mark(ct, [(-7, 2.7, 1182), (14, 2.7, 1182)]).iou(box) > 0.65
    assert grow_mark(ct, [(4.2, 2.7, 1182)]).iou(box) > 0.6


def test_a_large_lung_tumour():
    tumour = Box((-124.7, -29.9, -50.9), (-27, 66.8, 27.1))
    ct = open_ct(prerequisites.require_data("ct/ibsi-lung/ct"))(tumour, 60)
    for mark in ([(-124, 18, -12), (-27, 18, -12)], [tumour.centre]):
        assert grow_mark(ct, mark).iou(tumour) > 0.6
    assert is_in_lung(ct, tumour)


def test_the_liver_mass_in_both_phases():
    mass = Box((-158, -80, -146.25), (-60, 32, -118.75))  # model-labelled; it fills every slice
    images = [
        dcmread(path) for path in prerequisites.require_data("ct/hcc-two-phases").glob("*.dcm")
    ]
    first, second = assemble_series(images).stacks
    for phase in (first, second):
        ct = load_volume(phase, {image.SOPInstanceUID: image for image in images}.get)
        assert grow_mark(ct, [(-135, 28, -132.5), (-88, -72, -132.5)]).iou(mass) > 0.65
        assert not is_in_lung(ct, mass)
