"""A mark is segmented to the mask of its lesion."""

from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.outline import compute_dice, score_lesion
from dicomnode.research.scans import open_ct
from retrieval import Box, InputError, MarkInAirError, NoOutlineError, Volume, segment_lesion
from retrieval.lesion.outline.patch import Patch
from retrieval.lesion.outline.prediction import Prediction
from retrieval.lesion.outline.segment import compute_outline_region
from retrieval.networks import load_network
from tests.prerequisites import require_data
from tests.retrieval.balls import AXIAL_AFFINE, make_ball, reorient_volume
from training.outline.dataset import TEST_FOLD, iterate_lesions

ANGLES = np.linspace(0, 2 * np.pi, 30)
CLICK, LINE = [(3, -2, 1.7)], [(-10, 0, 0), (10, 0, 0)]
MARKS = {
    "click": CLICK,
    "line": LINE,
    "coronal line": [(-6.3, 0, -6.3), (6.3, 0, 6.3)],
    "two axes": [*LINE, (0, -9, 0), (0, 9, 0)],
    "rectangle": [(-10, -9, 0), (10, -9, 0), (10, 9, 0), (-10, 9, 0)],
    "sagittal outline": np.column_stack([0 * ANGLES, 9 * np.cos(ANGLES), 8 * np.sin(ANGLES)]),
}
LESION_AND_BACKGROUND_HU = {
    "solid": (40, -850),
    "ground glass": (-600, -850),
    "hypodense": (40, 100),
    "hyperdense": (160, 90),
}


def score_lesions(lesions):
    network = load_network("outline")
    return [score_lesion(ct, mask, network, seed) for seed, (ct, mask) in enumerate(lesions)]


@pytest.mark.parametrize("mark", [CLICK, LINE], ids=["click", "line"])
@pytest.mark.parametrize("hu", LESION_AND_BACKGROUND_HU.values(), ids=LESION_AND_BACKGROUND_HU)
def test_ellipsoid_is_measured(mark, hu):
    ct, box = make_ball(10, *hu)
    outline = segment_lesion(ct, mark)
    assert outline.long_axis_mm == pytest.approx(20, abs=1.5)
    assert outline.short_axis_mm == pytest.approx(18, abs=1.5)
    assert outline.volume_mm3 == pytest.approx(4 / 3 * np.pi * 10 * 9 * 8, rel=0.2)
    assert outline.mean_hu == pytest.approx(hu[0], abs=abs(hu[0] - hu[1]) / 4)
    assert outline.box.iou(box) > 0.7


@pytest.mark.parametrize("mark", MARKS.values(), ids=MARKS)
def test_every_kind_of_mark_gives_the_same_mask(mark):
    ct, _ = make_ball()
    assert compute_dice(segment_lesion(ct, mark), segment_lesion(ct, [(0, 0, 0)])) > 0.97


@pytest.mark.parametrize("mark", [CLICK, LINE], ids=["click", "line"])
def test_result_is_invariant_to_voxel_order_and_crop(mark, chest_ct_and_box):
    ct, box = chest_ct_and_box
    mark = np.add(mark, box.centre)
    expected = segment_lesion(ct, mark)
    assert expected.box.iou(box) > 0.45
    for other in (reorient_volume(ct, (2, 0, 1), (0, 1)), ct.crop(compute_outline_region(mark))):
        actual = segment_lesion(other, mark)
        assert actual.box.iou(expected.box) == pytest.approx(1)
        assert actual.volume_mm3 == pytest.approx(expected.volume_mm3, rel=0.005)


class SpeckNetwork:
    """Predicts only the eight central voxels of any patch."""

    def run(self, inputs):
        logits = np.full((1, *inputs.shape[2:]), -6, np.float32)
        logits[:, 11:13, 11:13, 11:13] = 6
        return logits


@pytest.mark.parametrize("hu", LESION_AND_BACKGROUND_HU.values(), ids=LESION_AND_BACKGROUND_HU)
def test_result_that_contradicts_the_line_is_replaced(hu):
    outline = segment_lesion(make_ball(10, *hu)[0], LINE, network=SpeckNetwork())
    assert outline.long_axis_mm == pytest.approx(20, abs=2.5)


def test_long_line_through_a_speck_in_the_lung_gives_no_outline():
    with pytest.raises(NoOutlineError):
        segment_lesion(make_ball(1.5)[0], LINE, network=SpeckNetwork())


def test_islands_are_removed_from_the_mask():
    patch = Patch(np.zeros(3), 24.0)
    logits = np.full((24, 24, 24), -6, np.float32)
    logits[8:16, 8:16, 8:16] = 6
    logits[12, 12, 18:20] = logits[20, 8:11, 8:11] = 6
    ct = Volume(np.zeros_like(logits), patch.affine)
    assert Prediction.from_logits(patch, logits).resample_mask(ct).voxels.sum() == 8**3


@pytest.mark.parametrize(("lesion_hu", "expected_radius_mm"), [(40, 9), (-90, 10)])
def test_surrounding_fat_is_removed_from_a_soft_tissue_lesion(lesion_hu, expected_radius_mm):
    patch = Patch(np.zeros(3), 24.0)
    radii_mm = np.linalg.norm(np.indices((24, 24, 24)) - 11.5, axis=0)
    hu = np.where((radii_mm < 9) & (radii_mm > 3), lesion_hu, -100)
    prediction = Prediction.from_logits(patch, np.float32(10 - radii_mm))
    mask = prediction.resample_mask(Volume(hu, patch.affine))
    assert mask.voxels.sum() == pytest.approx((radii_mm < expected_radius_mm).sum(), rel=0.08)


def test_mask_ends_where_the_scan_ends():
    ct, _ = make_ball()
    half = Volume(ct.voxels[:10], ct.affine)
    assert segment_lesion(half, LINE).box.high[2] == pytest.approx(half.bounds.high[2])


@pytest.mark.parametrize("mark", [CLICK, LINE], ids=["click", "line"])
@pytest.mark.parametrize("hu", [-1000, -3024, np.nan])
def test_mark_in_air_is_rejected(mark, hu):
    with pytest.raises(MarkInAirError, match="in air"):
        segment_lesion(Volume(np.full((20, 60, 60), hu), AXIAL_AFFINE), mark)


@pytest.mark.parametrize("hu", [-850, 60])
def test_click_in_uniform_tissue_gives_no_outline(hu):
    with pytest.raises(NoOutlineError, match="no lesion"):
        segment_lesion(make_ball(10, hu, hu)[0], CLICK)


@pytest.mark.parametrize(
    ("mark", "message"),
    [
        ([], "shape"),
        ([(0, np.nan, 0)], "finite"),
        ([(90, 0, 0), (99, 0, 0)], "outside the scan"),
        ([(-1e6, 0, 0), (1e6, 0, 0)], "wider than a patient"),
    ],
)
def test_invalid_mark_is_rejected(mark, message):
    with pytest.raises(InputError, match=message):
        segment_lesion(make_ball()[0], mark)


@settings(max_examples=15)
@given(st.lists(st.tuples(*[st.floats(-22, 22)] * 3), min_size=1, max_size=6))
def test_any_mark_gives_a_mask_inside_the_scan_or_no_outline(points_mm):
    ct, _ = make_ball()
    try:
        outline = segment_lesion(ct, points_mm)
    except NoOutlineError:
        return
    assert outline.short_axis_mm <= outline.long_axis_mm + 1e-9
    assert outline.box.compute_intersection_mm3(ct.bounds) >= outline.volume_mm3 - 1e-6


def test_unseen_nodules():
    scores = score_lesions(islice(iterate_lesions(require_data("lidc-cubes"), {TEST_FOLD}), 12))
    assert np.median([score["Line"].dice for score in scores]) > 0.78
    assert np.median([score["Click"].dice_with_line for score in scores]) > 0.95


def test_tumours_outside_the_lung():
    scores = score_lesions(iterate_lesions(require_data("body-lesions"), set(range(5))))
    assert min(score["Line"].dice for score in scores) > 0.65


def test_large_lung_tumour():
    tumour = Box((-124.7, -29.9, -50.9), (-27, 66.8, 27.1))
    ct = open_ct(require_data("ct/ibsi-lung/ct"))(tumour, 60)
    for mark in ([(-124, 18, -12), (-27, 18, -12)], [tumour.centre]):
        assert segment_lesion(ct, mark).box.iou(tumour) > 0.55
