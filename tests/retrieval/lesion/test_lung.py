"""Which lesions are in the lung."""

import numpy as np
import pytest

from retrieval import Box, InputError
from retrieval.lesion.lung import MARGIN_MM, is_in_lung
from tests.retrieval.balls import make_ball, reorient_volume


@pytest.mark.parametrize(
    ("hu", "background_hu", "expected"),
    [(40, -850, True), (-600, -850, True), (40, -970, True), (40, 100, False), (40, -100, False)],
    ids=["solid", "ground glass", "in emphysema", "in liver", "in fat"],
)
def test_surrounding_tissue_determines_result(hu, background_hu, expected):
    ct, box = make_ball(10, hu, background_hu)
    for variant in (ct, reorient_volume(ct, (1, 2, 0), (0, 2)), ct.crop(box.padded(MARGIN_MM))):
        assert is_in_lung(variant, box) is expected


@pytest.mark.parametrize(("air_hu", "expected"), [(-850, True), (-1000, False)])
def test_pleural_lesion_is_in_lung_and_skin_lesion_is_not(air_hu, expected):
    ct, box = make_ball(10, 40, air_hu)
    ct.voxels[:, 30:] = 40
    assert is_in_lung(ct, box) is expected


def test_lung_above_the_livers_dome_does_not_count():
    ct, box = make_ball(10, 40, 100)
    ct.voxels[12:] = -850
    assert not is_in_lung(ct, box)


def test_a_box_outside_the_scan_is_refused():
    with pytest.raises(InputError, match="outside the scan"):
        is_in_lung(make_ball()[0], Box((90, 0, 0), (99, 9, 9)))


def test_real_nodules_are_in_lung(outlined_nodules, chest_ct_and_box):
    assert np.mean([is_in_lung(nodule.ct, nodule.box) for nodule in outlined_nodules]) > 0.97
    assert is_in_lung(*chest_ct_and_box)


def test_vertebra_beside_lung_is_not_in_lung(chest_ct_and_box):
    assert not is_in_lung(chest_ct_and_box[0], Box((-22, 8, 1178), (-6, 22, 1190)))
