"""Invalid arguments that would otherwise give wrong numbers instead of an error."""

import numpy as np
import pytest

from retrieval import METHODS, Box, InputError, Volume, method
from retrieval.model import ModelSource, save_model
from tests.retrieval.balls import AXIAL_AFFINE, make_ball
from tests.retrieval.petct.phantom import make_chest

LESION_METHODS = [name for name, entry in METHODS.items() if entry.kind == "lesion"]


@pytest.mark.parametrize(
    ("query", "descriptors"),
    [(np.ones(3), np.ones((3, 2))), (np.ones(1), np.ones((2, 3))), (np.ones(3), [np.ones(6)])],
)
def test_descriptors_of_another_shape_are_refused(query, descriptors):
    with pytest.raises(InputError, match="SIZE has rows of 3 numbers"):
        method("size").distances(query, descriptors)


def test_a_transposed_affine_is_refused():
    affine = np.eye(4)
    affine[:3, 3] = 10
    with pytest.raises(InputError, match="transposed"):
        Volume(np.zeros((2, 2, 2)), affine.T)


@pytest.mark.parametrize("name", LESION_METHODS)
def test_distances_refuses_many_queries_and_nan(name):
    descriptors = np.array([method(name).describe(*make_ball(seed=seed)) for seed in range(3)])
    assert method(name).distances(descriptors[0], descriptors).shape == (3,)
    with pytest.raises(InputError, match="descriptor must have shape"):
        method(name).distances(descriptors, descriptors)
    with pytest.raises(InputError, match="each item of descriptors must have shape"):
        method(name).distances(descriptors[0], descriptors[None])
    with pytest.raises(InputError, match="NaN"):
        method(name).distances(descriptors[0] * np.nan, descriptors)


def test_the_rows_of_one_set_are_not_taken_for_many_sets():
    descriptor = method("hist").describe(*make_ball())
    with pytest.raises(InputError, match=r"\(slices, 150\)"):
        method("hist").distances(descriptor, descriptor)


@pytest.mark.parametrize("name", LESION_METHODS)
@pytest.mark.parametrize(
    "transform",
    [
        lambda hu: (hu - hu.min()) / np.ptp(hu),
        lambda hu: hu / 1000,
        lambda hu: (hu - hu.mean()) / hu.std(),
        lambda hu: hu > -400,
        lambda hu: np.interp(hu, (-160, 40), (0, 255)),
        lambda hu: np.interp(hu, (-1350, 150), (0, 255)).astype(np.uint8),
    ],
    ids=["0 to 1", "-1 to 1", "standard scores", "mask", "window", "8 bits"],
)
def test_a_ct_that_is_not_in_hu_is_refused(name, transform):
    ct, box = make_ball()
    with pytest.raises(InputError, match="not in HU"):
        method(name).describe(Volume(transform(ct.voxels), ct.affine), box)


def test_a_scan_without_its_rescale_intercept_is_refused():
    stored_values = np.full((3, 100, 100), 24)
    stored_values[:, 20:80, 20:80] = 1064
    scan = Volume(stored_values, np.diag([3, 3, 3, 1])[[2, 1, 0, 3]])
    with pytest.raises(InputError, match="from 24 to 1064"):
        method("comb").describe(scan, Box((90, 90, 0), (99, 99, 6)))


@pytest.mark.parametrize(("lesion_hu", "organ_hu"), [(30, 110), (8, 4), (900, 250)])
def test_a_crop_without_air_or_fat_is_in_hu(lesion_hu, organ_hu):
    ct, box = make_ball(hu=lesion_hu, background_hu=organ_hu, noise_hu=2)
    assert np.isfinite(method("comb").describe(Volume(ct.voxels, AXIAL_AFFINE), box)).all()


def test_a_pet_that_is_not_in_suv_is_refused():
    ct, suv = make_chest()
    for voxels in (suv.voxels * 5000, suv.voxels / suv.voxels.max()):
        with pytest.raises(InputError, match="not in SUVbw"):
            method("hsm").describe(ct, Volume(voxels, suv.affine))


def test_the_model_directory_can_be_passed_by_its_documented_keyword(tmp_path):
    save_model(tmp_path / "size.npz", {**ModelSource()["size"], "scales": np.array([7.0])})
    assert method("size", folder=tmp_path).version != method("size").version
