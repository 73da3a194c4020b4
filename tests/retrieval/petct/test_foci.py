import numpy as np
import pytest

from retrieval.petct.foci import measure_foci
from tests.retrieval.petct.phantom import IN_LUNG, make_chest, make_ellipsoid


def test_each_focus_has_its_own_box_suv_and_volume():
    second = (75, 25, 40)
    ct, suv = make_chest(extra_tissues=[(make_ellipsoid(second, 20), 35, 12)])
    hotter, cooler = measure_foci(ct, suv)
    for focus, centre, radius_mm, expected_suv in (
        (hotter, second, 20, 12),
        (cooler, IN_LUNG, 15, 7),
    ):
        assert focus.box.centre == pytest.approx(centre, abs=3)
        assert focus.suv_max == pytest.approx(expected_suv, rel=0.2)
        assert focus.metabolic_volume_mm3 == pytest.approx(4 / 3 * np.pi * radius_mm**3, rel=0.25)


def test_heart_and_kidney_are_no_foci():
    assert measure_foci(*make_chest(tumour=None)) == []


def test_real_hilar_mass(acrin):
    focus = measure_foci(*acrin)[0]
    assert focus.suv_max == pytest.approx(42.2, abs=0.1)
    assert focus.box.centre == pytest.approx((-40, -26, -99), abs=20)
