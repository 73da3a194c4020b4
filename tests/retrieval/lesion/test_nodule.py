"""The behaviour of NODULE beyond the contract of all methods."""

import subprocess
import sys
from functools import cache

import numpy as np
import pytest
from scipy.ndimage import affine_transform
from scipy.spatial.distance import cdist, pdist
from scipy.special import expit
from sklearn.kernel_ridge import KernelRidge

import retrieval
from benchmarks.nodule import compute_off_size_rate
from dicomnode.research.manifest import read_manifest
from retrieval import InputError, Volume
from retrieval.evaluation.experiment import build_fixed_ranker, build_unbiased_ranker, jitter_boxes
from retrieval.evaluation.ground_truth import GroundTruth
from retrieval.learning.cases import LazyCase
from retrieval.learning.fitting import fit_method
from retrieval.lesion.nodule import REVISION, Nodule, embedding
from retrieval.lesion.nodule.embedding import standardise_features
from retrieval.lesion.nodule.features import (
    extract_features,
    get_core_hu,
    get_log_size,
    measure_curvature,
)
from retrieval.lesion.nodule.training import build_questions
from retrieval.model import SHIPPED_MODEL_DIRECTORY, ModelSource
from tests import prerequisites
from tests.retrieval.balls import make_ball, reorient_volume

NODULE = retrieval.method("nodule")
NODULE_TYPES = [(5, 40), (11, 40), (8, -550)]


@cache
def make_cases():
    """Return eight cases of each type, interleaved."""
    sizes = np.random.default_rng(0).uniform(0.9, 1.1, 24)
    lesions = [make_ball(mm * sizes[n], hu, seed=n) for n, (mm, hu) in enumerate(NODULE_TYPES * 8)]
    return [LazyCase(lambda inputs=inputs: inputs) for inputs in lesions]


@pytest.fixture(scope="module")
def lidc():
    return read_manifest(prerequisites.require_data("lidc-nodules/lesions.csv"))


def compute_distance(first, second):
    return NODULE.distances(NODULE.describe(*first), [NODULE.describe(*second)])[0]


def resample_ct(ct, factors):
    """Return the same anatomy with each step multiplied by its factor."""
    shape = np.floor(np.divide(ct.voxels.shape, factors)).astype(int)
    voxels = affine_transform(ct.voxels, factors, output_shape=shape, output="f4", mode="nearest")
    return Volume(voxels, ct.affine @ np.diag([*factors, 1]))


def test_a_crop_gives_the_vector_of_its_whole_scan(chest_ct_and_box):
    ct, box = chest_ct_and_box
    crop = ct.crop(box.padded((3, 3, -1)))
    assert (crop.bounds.low[2], crop.bounds.high[2]) == pytest.approx((1173, 1189), abs=0.01)
    assert compute_distance(chest_ct_and_box, (crop, box)) < 1e-4
    assert (
        compute_distance(chest_ct_and_box, (reorient_volume(ct, (0, 2, 1), (0, 1, 2)), box)) < 1e-3
    )


def test_descriptor_ignores_voxels_beyond_real_crops(lidc, outlined_nodules):
    for case, padded in zip(lidc.cases[::10], outlined_nodules, strict=True):
        assert compute_distance(case.load(), (padded.ct, padded.box)) < 1e-3


def test_a_nodule_on_another_grid_is_nearest_to_itself(lidc):
    loaded = [case.load() for case in lidc.cases[::20]]
    gallery = [NODULE.describe(*inputs) for inputs in loaded]
    others = [NODULE.describe(resample_ct(ct, (0.5, 0.8, 0.8)), box) for ct, box in loaded]
    actual = [NODULE.distances(other, gallery).argmin() for other in others]
    assert np.mean(actual == np.arange(len(loaded))) > 0.9


def test_outperforms_comb_on_held_out_patients(lidc):
    """On a third of the nodules, for speed. docs/results.md has the figures for all."""
    cases, truth = lidc.cases[::3], lidc.truth.subset(range(0, len(lidc.cases), 3))
    ranker = build_unbiased_ranker("nodule", ModelSource(), cases, truth)
    scores = ranker.score(cases, truth)
    tight = scores.get_main_measures()
    loose = ranker.score(jitter_boxes(cases, 0.15), truth).get_main_measures()
    comb = build_fixed_ranker("comb", ModelSource(), truth).score(cases, truth).get_main_measures()
    assert "refitted" in ranker.model_note
    assert np.nanmean(tight["MAP"] - comb["MAP"]) > 0.06
    assert np.nanmean(tight["P@5"]) >= 0.8
    assert compute_off_size_rate(cases, scores.hits) < 0.05
    assert np.nanmean(tight["MAP"] - loose["MAP"]) <= 0.03


def test_the_shipped_model_was_fitted_on_these_measures(lidc):
    model = ModelSource()["nodule"]
    measures = [
        case.compute_cached(extract_features)
        for case in lidc.cases[::30]
        if Nodule.learns_from(case)
    ]
    points = (
        standardise_features(np.array(measures), model["mean"], model["scale"]) @ model["steadying"]
    )
    assert cdist(points, model["centres"]).min(axis=1).max() < 0.01


def test_the_shipped_models_are_small():
    assert sum(path.stat().st_size for path in SHIPPED_MODEL_DIRECTORY.iterdir()) < 10e6


def test_describing_needs_no_learning_library():
    script = (
        "import sys; sys.modules.update(torch=None, sklearn=None)\n"
        "import retrieval; from tests.retrieval.balls import make_ball as ball\n"
        "retrieval.method('nodule').describe(*ball())"
    )
    subprocess.run(
        [sys.executable, "-c", script], check=True, cwd=SHIPPED_MODEL_DIRECTORY.parents[1]
    )


def test_a_model_of_another_revision_is_refused():
    older = {**ModelSource()["nodule"], "revision": np.array(REVISION - 2)}
    with pytest.raises(InputError, match="not of this release"):
        Nodule(ModelSource(fitted={"nodule": older}))


def test_a_model_of_format_1_opens_with_a_reference_for_the_current_distance():
    shipped = {k: v for k, v in ModelSource()["nodule"].items() if k != "reference_site"}
    released = shipped | {
        "revision": np.array(2),
        "usual_doubt": np.array(1.0),
        "waves": np.tile(shipped["waves"], 4),
        "reference": shipped["reference"] + 100,
    }
    method = Nodule(ModelSource(fitted={"nodule": released}))
    np.testing.assert_array_equal(method.describe(*make_ball()), NODULE.describe(*make_ball()))
    np.testing.assert_allclose(method.space.reference[100], NODULE.space.reference[100], rtol=0.1)
    assert method.space.reference_site == ""


def test_size_and_density_are_those_of_the_ball():
    ct, box = make_ball(8, -550)
    features = extract_features(ct, box)[None]
    assert np.exp(get_log_size(features)) == pytest.approx([box.widths[0]])
    assert get_core_hu(features) == pytest.approx([-550], abs=20)


def test_large_ground_glass_is_close_only_to_its_like():
    query, *others = (
        make_ball(*nodule_type, seed=seed)
        for seed, nodule_type in enumerate([(12, -550), (11, -520), (4, -550), (12, 40), (4, 40)])
    )
    closeness = [NODULE.space.closeness(compute_distance(query, other)) for other in others]
    assert closeness[0] > 0.97 and max(closeness[1:]) < 0.9


@pytest.mark.parametrize("kind", ["labels", "ratings", "pairs"])
def test_learns_similarity_from_each_kind_of_ground_truth(kind):
    """Here small solid nodules go with ground glass, as no radiologist would have it."""
    large = np.arange(24) % 3 == 1
    judgements = {
        "labels": np.where(large, "large", "other"),
        "ratings": 1.0 + 4 * large[:, None],
        "pairs": {(a, b): 100.0 * (large[a] == large[b]) for a in range(24) for b in range(a)},
    }
    method = Nodule(
        fit_method(
            "nodule",
            ModelSource(),
            make_cases(),
            GroundTruth(np.arange(24), **{kind: judgements[kind]}),
        )
    )
    small, *others = (
        method.describe(*make_ball(*nodule_type, seed=99)) for nodule_type in NODULE_TYPES
    )
    learned = slice(method.space.facets[-3].start)  # size and density count whatever is learned
    to_large, to_glass = cdist([small[learned]], np.array(others)[:, learned])[0]
    assert to_glass < to_large / 2


def test_differing_answers_count_rating_distance():
    ratings = np.random.default_rng(0).integers(1, 6, (20, 8)).astype(float)
    binary_questions = build_questions(
        GroundTruth(np.arange(20), ratings=ratings), np.zeros((20, 1))
    )
    descriptors = binary_questions.answers @ binary_questions.axes
    np.testing.assert_allclose(pdist(descriptors, "sqeuclidean"), pdist(ratings, "cityblock"))


def test_held_out_estimates_equal_fit_without_the_patient():
    rng = np.random.default_rng(0)
    points, targets = rng.normal(size=(30, 4)), rng.normal(size=(30, 2))
    patients = rng.integers(8, size=30)
    _, held_out = embedding.fit_ridge(
        embedding.compute_kernel_basis(points, points)[0], targets, patients
    )
    reference = KernelRidge(embedding._RIDGE_PENALTY, kernel="rbf", gamma=embedding._KERNEL_GAMMA)
    for patient_rows in patients == np.unique(patients)[:, None]:
        expected = reference.fit(points[~patient_rows], targets[~patient_rows]).predict(
            points[patient_rows]
        )
        np.testing.assert_allclose(held_out[patient_rows], expected, atol=1e-6)


def test_logistic_regression_finds_planted_weights():
    inputs, planted = np.random.default_rng(0).normal(size=(50, 3)), np.array([2, -1, 0.5])
    actual = embedding.fit_logistic(inputs, expit(inputs @ planted), np.full(3, 1e-9))
    np.testing.assert_allclose(actual, planted, atol=1e-6)


def test_curvature_detects_lobes_and_is_rotation_invariant():
    def measures(lobes, turn):
        y, x = np.indices((1, 60, 60))[1:] - 29.5
        mask = expit(16 + lobes * np.cos(7 * np.arctan2(y, x) + turn) - np.hypot(y, x))
        return np.ravel(list(measure_curvature(900 * mask - 850, mask, 0.5)))

    turned, round_ = (np.linalg.norm(measures(*m) - measures(3, 0)) for m in ((3, 2), (0, 0)))
    assert turned < round_ / 20
