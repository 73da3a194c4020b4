"""The contract that every registered method must satisfy."""

from functools import cache

import numpy as np
import pytest

import retrieval
from dicomnode.synthetic.archive import TUMOURS, generate_petct_case
from retrieval import METHODS, Box, InputError, Volume
from retrieval.contract import QUANTILES, LesionMethod, PetCtMethod
from retrieval.evaluation.ground_truth import GroundTruth
from retrieval.learning.cases import LazyCase
from retrieval.learning.fitting import find_seen_cases, fit_method
from retrieval.model import ModelSource, save_model
from tests.retrieval.balls import AXIAL_AFFINE, make_ball, reorient_volume

every_method = pytest.mark.parametrize("name", METHODS)
lesion_methods = pytest.mark.parametrize(
    "name", [n for n in METHODS if METHODS[n].kind == "lesion"]
)
petct_methods = pytest.mark.parametrize("name", [n for n in METHODS if METHODS[n].kind == "petct"])

get_method = cache(retrieval.method)


@cache
def make_cases(kind):
    """Return two similar cases and two of another type, each of a different patient."""
    if kind == "lesion":
        inputs = [
            make_ball(),
            make_ball(10.3, seed=1),
            make_ball(5, -500, seed=2),
            make_ball(5.2, -480, seed=3),
        ]
    else:
        generated = [
            generate_petct_case(n, TUMOURS[t], small=True) for n, t in enumerate((2, 2, 3, 3))
        ]
        inputs = [(case.ct, case.suv) for case in generated]
    return [LazyCase(lambda pair=pair: pair) for pair in inputs]


def get_cases(name):
    return make_cases(METHODS[name].kind)


@cache
def get_descriptors(name):
    return [get_method(name).describe_case(case) for case in get_cases(name)]


@cache
def describe_first_study(name):
    return get_method(name).describe_study(*get_cases(name)[0].load())


def compute_relative_distance(name, *inputs):
    """Return the distance from the first case to `inputs`, relative to that to another type."""
    first, _, other, _ = get_descriptors(name)
    distance, baseline = get_method(name).distances(
        first, [get_method(name).describe(*inputs), other]
    )
    return distance / baseline


@every_method
def test_method_matches_its_registry_entry(name):
    assert get_method(name.upper()).name == name
    assert isinstance(
        get_method(name), {"lesion": LesionMethod, "petct": PetCtMethod}[METHODS[name].kind]
    )
    assert get_method(name).version == retrieval.method(name).version


@every_method
def test_descriptors_are_finite_float32(name):
    for descriptor in get_descriptors(name):
        assert descriptor.dtype == np.float32
        assert descriptor.shape[-1] == get_method(name).metric.dimensions
        assert np.isfinite(descriptor).all()


@every_method
def test_distances_are_symmetric_and_zero_only_to_itself(name):
    items = get_descriptors(name)
    table = np.array([get_method(name).distances(query, items) for query in items])
    np.testing.assert_allclose(table, table.T, rtol=1e-6)
    assert ((table == 0) == np.eye(4)).all()
    assert get_method(name).distances(items[0], []).shape == (0,)


@every_method
def test_pairwise_distances_equal_those_of_each_row(name):
    method, items = get_method(name), get_descriptors(name)
    expected = [method.distances(query, items) for query in items]
    np.testing.assert_allclose(method.compute_pairwise_distances(items), expected, rtol=1e-6)
    for count in (0, 1):
        actual = method.compute_pairwise_distances(items[:count])
        np.testing.assert_array_equal(actual, np.zeros((count, count)), strict=True)
    for invalid in (items[0][..., 1:], items[0] * np.nan):
        with pytest.raises(InputError, match="descriptors"):
            method.compute_pairwise_distances([invalid, invalid])


@every_method
def test_only_models_of_real_cases_calibrate_closeness(name):
    expected = "lung" if METHODS[name].kind == "lesion" else ""
    assert get_method(name).space.reference_site == expected


@every_method
def test_closeness_falls_from_one_to_zero(name):
    space = get_method(name).space
    assert space.reference.shape == QUANTILES.shape
    assert (np.diff(space.reference) >= 0).all()
    assert (space.closeness(0), space.closeness(np.inf)) == (1, 0)
    assert space.get_max_distance(0) == np.inf
    for min_closeness in (0.001, 0.5, 0.9, 1):
        distance = space.get_max_distance(min_closeness)
        assert space.closeness(distance) >= min_closeness > space.closeness(distance + 1e-9)


@every_method
def test_descriptor_is_invariant_to_storage_orientation(name):
    inputs = get_cases(name)[0].load()
    orientations = [((2, 0, 1), (0, 1, 2))]
    if METHODS[name].kind == "lesion":
        orientations += [((0, 1, 2), (0,)), ((0, 1, 2), (1, 2)), ((1, 0, 2), ())]
    for orientation in orientations:
        restored = [
            reorient_volume(x, *orientation) if isinstance(x, Volume) else x for x in inputs
        ]
        assert compute_relative_distance(name, *restored) < 1e-3


@every_method
def test_a_fitted_model_works_from_its_file_and_knows_its_cases(name, tmp_path):
    items = get_cases(name) * 5
    truth = GroundTruth(np.arange(len(items)), np.array(["a", "a", "b", "b"] * 5))
    assert (
        not find_seen_cases(name, ModelSource(), items, truth).any()
        or "seen" not in ModelSource()[name]
    )
    fitted = fit_method(name, ModelSource(), items, truth)
    for model, arrays in fitted.fitted.items():
        save_model(tmp_path / f"{model}.npz", arrays)
    trained = retrieval.method(name, tmp_path)
    assert trained.space.reference_site == ""  # 20 patients are too few
    assert trained.version == retrieval.method(name, fitted).version
    assert (trained.version != get_method(name).version) == trained.fit_changes_ranking()
    assert find_seen_cases(name, ModelSource(tmp_path), items, truth).all()
    first, *others = map(trained.describe_case, get_cases(name))
    assert np.isfinite(trained.distances(first, others)).all()


@every_method
def test_another_model_under_its_name_is_refused(name):
    with pytest.raises(InputError, match="model"):
        retrieval.method(name, ModelSource(fitted={name: {"other": np.zeros(3)}}))


@lesion_methods
def test_similar_lesion_ranks_first(name):
    first, *others = get_descriptors(name)
    assert get_method(name).distances(first, others).argmin() == 0


@lesion_methods
def test_a_crop_with_the_margin_is_enough(name):
    ct, box = make_ball()
    assert (
        compute_relative_distance(name, ct.crop(box.padded(get_method(name).margin_mm)), box) < 1e-5
    )


@lesion_methods
def test_descriptor_is_invariant_to_translation_and_dtype_of_read_only_scan(name):
    ct, box = make_ball()
    affine, shift = AXIAL_AFFINE.copy(), np.array([131.7, -88.1, 1203.9])
    affine[:3, 3] += shift
    voxels = ct.voxels.astype(np.float64)
    voxels.flags.writeable = False
    assert (
        compute_relative_distance(
            name, Volume(voxels, affine), Box(box.low + shift, box.high + shift)
        )
        < 1e-3
    )


@lesion_methods
def test_gantry_tilt_changes_little(name):
    tilted = AXIAL_AFFINE.copy()
    tilted[2, 1], tilted[2, 3] = 0.2, -29.3
    assert compute_relative_distance(name, *make_ball(affine=tilted)) < 0.4


@lesion_methods
@pytest.mark.parametrize("padding", [-2000, -32768, np.nan])
def test_padding_is_air(name, padding):
    ct, box = make_ball()
    air, padded = ct.voxels.astype(np.float32), ct.voxels.astype(np.float32)
    air[:, :, :24], padded[:, :, :24] = -1000, padding
    a, b = (
        get_method(name).describe(Volume(voxels, AXIAL_AFFINE), box) for voxels in (air, padded)
    )
    np.testing.assert_array_equal(a, b)


@lesion_methods
@pytest.mark.parametrize(
    "box",
    [
        Box((1, 1, 1), (1, 1, 1)),
        Box((-9, -9, 1.7), (9, 9, 1.7)),
        Box((0, -9, -8), (0.8, 9, 8)),
        Box((15, 15, 15), (45, 45, 45)),
        Box((-200, -200, -300), (200, 200, 300)),
    ],
    ids=["point", "flat", "one voxel thick", "partly outside", "around the whole scan"],
)
def test_degenerate_boxes_have_finite_descriptors(name, box):
    for ct in (make_ball()[0], Volume(np.full((20, 60, 62), -1000), AXIAL_AFFINE)):
        descriptor = get_method(name).describe(ct, box)
        assert descriptor.size
        assert np.isfinite(get_method(name).distances(descriptor, get_descriptors(name))).all()


@lesion_methods
def test_a_scan_of_one_slice_can_be_described(name):
    ct, box = make_ball()
    query = ct.crop(Box((-20, -20, 1.7), (20, 20, 1.7)))
    assert np.isfinite(get_method(name).describe(Volume(query.voxels[:1], query.affine), box)).all()


@lesion_methods
@pytest.mark.parametrize(
    ("box", "message"),
    [
        (Box((100, 0, 0), (110, 10, 10)), "outside the scan"),
        (Box((0, 0, 26), (10, 10, 30)), "outside the scan"),
        (Box((-1e9, 0, 0), (1e9, 10, 10)), "wider than a patient"),
    ],
)
def test_impossible_boxes_are_refused(name, box, message):
    with pytest.raises(InputError, match=message):
        get_method(name).describe(make_ball()[0], box)


@petct_methods
def test_a_study_is_described_whole_and_by_slice(name):
    np.testing.assert_array_equal(describe_first_study(name).descriptor, get_descriptors(name)[0])
    slices = [description.descriptor for description in describe_first_study(name).slices]
    distances = get_method(name).slice_space.metric.distances(slices[0], slices)
    assert distances[0] == 0 and np.isfinite(distances).all()
    assert describe_first_study(name).has_focus
    assert np.linalg.norm(np.subtract(describe_first_study(name).origin, TUMOURS[2].centre_mm)) < 30


@petct_methods
def test_a_scan_without_a_chest_is_refused(name):
    ct, suv = get_cases(name)[0].load()
    with pytest.raises(InputError, match="chest"):
        get_method(name).describe(Volume(np.full_like(ct.voxels, 40), ct.affine), suv)
