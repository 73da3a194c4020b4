import tracemalloc
from math import dist

import numpy as np
import pytest
from scipy import ndimage

from dicomnode.research.scans import open_ct, read_petct
from retrieval.errors import InputError
from retrieval.geometry import Box, Volume
from retrieval.petct.lungs import (
    IN_PLANE,
    NoChestError,
    compute_convex_hulls,
    find_chest_box,
    find_lungs,
)
from retrieval.petct.thorax import find_thorax
from tests.prerequisites import require_data
from tests.retrieval.petct.phantom import (
    IN_LUNG,
    crop_z_range,
    make_chest,
    make_cylinder,
    make_ellipsoid,
    translate_volume,
)

HILAR_MASS = (-40, -26, -99)
ARMS = [(make_cylinder(side * 195, 0, (38, 45)), 40, 0.8) for side in (-1, 1)]


def find_origin(ct, suv):
    layout = find_thorax(ct, suv).layout
    assert layout.focus_suv_max
    return layout.get_origin_mm(layout.key_slice)


def compute_voxel_centres_mm(volume):
    return volume.to_mm(np.moveaxis(np.indices(volume.voxels.shape), 0, -1))


def load_real_ct(directory):
    return open_ct(require_data(directory))(Box((-999, -999, -9999), (999, 999, 9999)), 0)


CASES = {
    "in the lung": {"tumour": IN_LUNG},
    "against the wall": {"tumour": (-120, 10, 0), "radius": 22},
    "large, against the wall": {"tumour": (105, 30, 20), "radius": 40},
    "in the apex": {"tumour": (-70, 0, 110), "radius": 22},
    "at the hilum": {"tumour": (30, 10, 20), "radius": 18},
    "beside the spine": {"tumour": (-35, 45, 0), "radius": 16},
    "behind the heart": {"tumour": (60, 45, -50)},
    "in the lingula": {"tumour": (100, -30, -30), "radius": 10},
    "above the liver": {"tumour": (-70, 10, -55)},
    "in a collapsed lung": {"tumour": (-55, 10, 25), "radius": 22, "lungs": (1,)},
    "opposite a collapsed lung": {"tumour": IN_LUNG, "lungs": (-1,)},
    "with arms down": {"extra_tissues": ARMS, "tumour": IN_LUNG},
    "with a hot arm": {
        "extra_tissues": [*ARMS, (make_ellipsoid((195, 0, 20), 15), 40, 60)],
        "tumour": IN_LUNG,
    },
    "with a hot liver dome": {
        "extra_tissues": [(make_ellipsoid((-65, -5, -92), 16), 45, 25)],
        "tumour": IN_LUNG,
    },
    "with a hot stomach": {
        "extra_tissues": [(make_ellipsoid((70, -20, -115), 22), 30, 25)],
        "tumour": IN_LUNG,
    },
    "with gas in the stomach": {
        "extra_tissues": [(make_ellipsoid((65, -5, -125), 32), -1000, 0)],
        "tumour": IN_LUNG,
    },
    "with a hot vertebra": {
        "extra_tissues": [(make_ellipsoid((0, 70, 20), 15), 300, 20)],
        "tumour": IN_LUNG,
    },
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_origin_is_in_the_tumour_though_other_organs_are_hotter(case):
    assert dist(find_origin(*make_chest(**case)), case["tumour"]) < case.get("radius", 15)


def test_heart_that_spills_into_the_lung_is_no_tumour():
    ct, suv = make_chest()
    assert dist(find_origin(ct, translate_volume(suv, (10, 0, 10))), IN_LUNG) < 25


def test_chest_without_a_tumour_has_no_focus():
    assert find_thorax(*make_chest(tumour=None)).layout.focus_suv_max is None


@pytest.mark.parametrize("lungs", [(-1, 1), (1,)])
def test_midline_is_the_patients(lungs):
    ct = make_chest(lungs=lungs)[0]
    off_centre = Volume(
        np.pad(ct.voxels, ((0, 0), (0, 0), (0, 30)), constant_values=-2000), ct.affine
    )
    assert find_lungs(translate_volume(off_centre, (50, 0, 0))).midline_mm == pytest.approx(
        50, abs=3
    )


def test_lungs_are_found_behind_a_thin_wall():
    ct = make_chest()[0]
    lungs = find_lungs(ct).mask.voxels
    beyond = ~ndimage.binary_dilation(compute_convex_hulls(lungs), IN_PLANE, iterations=2)
    thin = np.where(beyond & lungs.any(axis=(1, 2), keepdims=True), -1000, ct.voxels)
    assert find_lungs(Volume(thin, ct.affine)).mask.voxels.sum() > 0.95 * lungs.sum()


def test_bed_arms_and_wall_are_left_out():
    layout = find_thorax(*make_chest(extra_tissues=ARMS)).layout
    _, rows, columns = np.nonzero(layout.inside)
    assert 115 < np.abs(layout.x_mm[columns]).max() < 132
    assert 70 < np.abs(layout.y_mm[rows]).max() < 84


BOWEL = [(make_ellipsoid((x, -30, z), 28), -900, 0) for x in (-90, -20, 50) for z in (-60, 10, 80)]
COLON = [(make_ellipsoid((0, -40, 0), (130, 45, 45)), -1000, 0)]
SINUSES = [(make_ellipsoid((x, -60, 0), 18), -1000, 0) for x in (-25, 25)]


@pytest.mark.parametrize(
    "air", [BOWEL, COLON, SINUSES, ARMS], ids=["bowel", "colon", "head", "arms"]
)
def test_air_that_is_not_lung_is_no_chest(air):
    with pytest.raises(NoChestError, match="it shows no lungs"):
        find_thorax(*make_chest(lungs=(), extra_tissues=air))


@pytest.mark.parametrize(("low", "high", "part"), [(-190, -50, "bases"), (50, 160, "apices")])
def test_scan_of_abdomen_or_neck_is_no_chest(low, high, part):
    with pytest.raises(NoChestError, match=f"only the {part}"):
        find_thorax(*(crop_z_range(volume, low, high) for volume in make_chest()))


def test_pet_must_cover_the_chest():
    ct, suv = make_chest()
    with pytest.raises(NoChestError, match=r"PET: it covers \d+% of the lungs"):
        find_thorax(ct, crop_z_range(suv, -190, -40))
    with pytest.raises(NoChestError, match="no uptake"):
        find_thorax(ct, Volume(suv.voxels * 0, suv.affine))


@pytest.mark.parametrize("value", [-1000, 0, np.nan])
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 40, 40), (30, 40, 40)])
def test_blank_ct_is_no_chest(shape, value):
    with pytest.raises(NoChestError):
        find_thorax(Volume(np.full(shape, value), np.diag([5, 5, 5, 1])), make_chest()[1])


def test_spacing_in_the_wrong_unit_is_refused():
    ct, suv = make_chest()
    with pytest.raises(InputError, match="cannot be in mm"):
        find_thorax(Volume(ct.voxels, np.diag([1000, 1000, 1000, 1]) @ ct.affine), suv)


def test_missing_values_do_not_spread():
    ct, suv = make_chest()
    suv.voxels[:, ::9, ::9] = np.nan
    thorax = find_thorax(ct, suv)
    assert np.isfinite(thorax.suv).all()
    assert 6 < thorax.layout.focus_suv_max < 9


def test_thin_slices_are_not_copied():
    ct, suv = make_chest()
    thin = ct.voxels.repeat(10, axis=0).repeat(4, axis=1).repeat(4, axis=2)
    tracemalloc.start()
    find_thorax(Volume(thin, ct.affine / (10, 4, 4, 1)), suv)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < thin.nbytes / 2


def test_real_origin_is_in_the_hilar_mass(acrin):
    layout = find_thorax(*acrin).layout
    assert dist(layout.get_origin_mm(layout.key_slice), HILAR_MASS) < 10
    assert layout.focus_suv_max == pytest.approx(42.2, abs=0.1)


def get_nearest_slice(suv, point_mm):
    return suv.voxels[round(suv.to_indices(point_mm)[0])]


def test_real_slice_suv_max_is_a_voxel_of_that_slice(acrin):
    suv, layout = acrin[1], find_thorax(*acrin).layout
    for index, suv_max in enumerate(layout.suv_max):
        assert suv_max in get_nearest_slice(suv, layout.get_origin_mm(index))
    at_apex, above_mass = (np.abs(layout.z_mm - z_mm).argmin() for z_mm in (3, -85.5))
    assert layout.suv_max[[at_apex, above_mass]] == pytest.approx([8.8, 14.0], abs=0.05)


@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 0, 2)], ids=["axial", "coronal"])
def test_slice_suv_max_is_the_tumours_on_that_slice_and_not_the_hearts(axes):
    tumour = (88, -5, -50)
    ct, suv = make_chest(tumour=tumour, radius=13)
    stored = Volume(suv.voxels.transpose(axes), suv.affine[:, [*axes, 3]])
    layout = find_thorax(ct, stored).layout
    tumour_suv = Volume(suv.voxels * make_ellipsoid(tumour, 16), suv.affine)
    indices = np.flatnonzero(np.abs(layout.z_mm - tumour[2]) < 10)
    expected = [
        get_nearest_slice(tumour_suv, layout.get_origin_mm(index)).max() for index in indices
    ]
    assert len(expected) >= 3
    assert layout.suv_max[indices] == pytest.approx(expected)


def test_real_mass_is_found_when_weaker_than_the_heart(acrin):
    ct, suv = acrin
    near = (
        np.linalg.norm(compute_voxel_centres_mm(suv) - np.add(HILAR_MASS, (0, 5, -15)), axis=-1)
        < 55
    )
    weak = np.where(near, np.minimum(suv.voxels, 2 + suv.voxels / 12), suv.voxels)
    assert dist(find_origin(ct, Volume(weak, suv.affine)), HILAR_MASS) < 10


def test_chest_box_from_few_slices_holds_the_thorax(acrin):
    ct, suv = acrin
    box = find_chest_box(Volume(ct.voxels[::3], ct.affine * (3, 1, 1, 1)))
    assert box.widths[2] < ct.bounds.widths[2]
    whole, cropped = (find_thorax(volume, suv).layout for volume in (ct, ct.crop(box)))
    np.testing.assert_allclose(cropped.z_mm[[0, -1]], whole.z_mm[[0, -1]], atol=6)


def test_spot_painted_on_a_real_nodule_is_found():
    ct, nodule = load_real_ct("ct/nlst-sybil/ct"), (4, 3, 1181)
    coarse = Volume(ct.voxels[::2, ::8, ::8], ct.affine * (2, 8, 8, 1))
    spot = np.linalg.norm(compute_voxel_centres_mm(coarse) - nodule, axis=-1) < 12
    suv = Volume(0.4 + (coarse.voxels > -300) + 6 * spot, coarse.affine)
    assert dist(find_origin(ct, suv), nodule) < 12


def test_real_thighs_and_liver_are_no_chest():
    directory = require_data("petct/r01-005-thighs")
    with pytest.raises(NoChestError, match="no lungs"):
        find_thorax(*read_petct(directory, directory))
    with pytest.raises(NoChestError, match="only the bases"):
        find_lungs(load_real_ct("ct/crlm-1004"))
