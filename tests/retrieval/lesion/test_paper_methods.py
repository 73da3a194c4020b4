"""The optimised code against reference implementations, and what descriptors must distinguish."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import binary_erosion, label, map_coordinates
from scipy.spatial.distance import cdist, pdist
from scipy.stats import wasserstein_distance
from skimage.feature import graycomatrix, graycoprops

import retrieval
from retrieval import Box, Volume
from retrieval.evaluation.ground_truth import GroundTruth
from retrieval.learning.cases import LazyCase
from retrieval.lesion import segmentation, set_methods
from retrieval.lesion.histograms import (
    KNOTS_HU,
    SAMPLE_SHAPE,
    compute_radii,
    sample_levels,
)
from retrieval.lesion.sampling import sample_box
from retrieval.model import ModelSource
from tests.retrieval.balls import make_ball

seeds = st.integers(0, 10_000)


def sample_with_scipy(ct, box, shape):
    fractions = (np.moveaxis(np.indices(shape), 0, -1) + 0.5) / shape
    indices = ct.to_indices(box.low + fractions[..., ::-1] * box.widths)
    voxels = np.clip(ct.voxels.astype(float), -1000, 3071)
    hu = map_coordinates(voxels, np.moveaxis(indices, -1, 0), order=1, mode="nearest")
    inside = ((indices >= -0.5) & (indices <= np.subtract(voxels.shape, 0.5))).all(axis=-1)
    return hu, inside


def compute_reference_histogram(hu, bins):
    position = np.interp(hu.ravel(), KNOTS_HU, np.linspace(0, bins - 1, len(KNOTS_HU)))
    return np.maximum(1 - np.abs(position[:, None] - np.arange(bins)), 0).mean(axis=0)


@given(seeds, st.sampled_from([np.int16, np.float32, np.float64, np.int32]))
def test_sampling_matches_scipy_on_any_affine(seed, kind):
    rng = np.random.default_rng(seed)
    affine = np.eye(4)
    affine[:3] += rng.normal(0, 0.25, (3, 4))
    ct = Volume(rng.integers(-2000, 4000, rng.integers(1, 9, 3)).astype(kind), affine)
    box = Box(ct.bounds.centre, ct.bounds.centre).padded(rng.uniform(0, 5, 3))
    hu, inside = sample_with_scipy(ct, box, (3, 4, 5))
    np.testing.assert_allclose(sample_box(ct, box, (3, 4, 5), extend=True), hu, atol=0.01)
    np.testing.assert_allclose(
        sample_box(ct, box, (3, 4, 5)), np.where(inside, hu, np.nan), atol=0.01
    )


def test_comb_matches_reference_implementation():
    ct, box = make_ball()
    hu, radius = sample_with_scipy(ct, box, SAMPLE_SHAPE)[0], compute_radii(SAMPLE_SHAPE)
    lesion = segmentation.segment_foreground(sample_levels(ct, box, SAMPLE_SHAPE))
    shells = radius < 0.5, (radius >= 0.5) & (radius < 1), radius >= 1
    parts = [compute_reference_histogram(hu[region], 60) for region in shells]
    parts += [compute_reference_histogram(hu[region], 10) for region in (lesion, ~lesion)]
    comb = retrieval.method("comb").describe(ct, box)
    np.testing.assert_allclose(comb, np.concatenate([*parts, box.widths]), atol=1e-5)
    joined = [retrieval.method(name).describe(ct, box) for name in ("ehist", "d10", "size")]
    np.testing.assert_array_equal(comb, np.concatenate(joined))


def test_clusters_are_the_connected_cells_that_are_like_all_their_neighbours():
    pairs, even = (
        segmentation._ADJACENT_CELLS,
        np.random.default_rng(0).random(segmentation.CELL_SHAPE) < 0.85,
    )
    clusters = segmentation._cluster_cells(pairs, even.ravel()[pairs].all(axis=1), even.size)
    expected, count = label(binary_erosion(even, border_value=1))
    assert count > 10
    assert len(set(zip(clusters, expected.ravel(), strict=True))) == len(set(clusters)) == count + 1


def test_textures_differ_by_the_earth_movers_distance():
    textures = np.random.default_rng(0).dirichlet(np.ones(10), 2).astype(np.float32)
    [distance] = segmentation._compute_texture_distances(textures, np.array([[0, 1]]))
    assert distance == pytest.approx(
        wasserstein_distance(range(10), range(10), *textures), abs=1e-5
    )


@pytest.mark.parametrize(("hu", "background_hu"), [(40, -850), (-500, -850), (40, 100), (160, 100)])
def test_clustering_finds_a_lesion_off_the_centre_of_a_loose_box(hu, background_hu):
    ct, box = make_ball(12, hu, background_hu)
    loose = Box(np.subtract(box.low, 1), np.add(box.high, 6))
    expected_mask = sample_box(make_ball(12, 100, 0, noise_hu=0)[0], loose, SAMPLE_SHAPE) > 50
    actual = segmentation.segment_foreground(sample_levels(ct, loose, SAMPLE_SHAPE))
    assert 2 * (actual & expected_mask).sum() / (actual.sum() + expected_mask.sum()) > 0.85


@pytest.mark.parametrize("name", ["hist", "ref7", "ehist", "d10", "d100", "comb"])
def test_40_hu_lesion_is_distinguished_from_100_hu_liver(name):
    method = retrieval.method(name)
    query, alike, liver = (
        method.describe(*make_ball(12, hu, 100, seed=seed)) for seed, hu in enumerate((40, 44, 100))
    )
    near, far = method.distances(query, [alike, liver])
    assert far > 3 * near


@pytest.mark.parametrize(
    ("name", "bins"), [("hist", 150), ("ehist", 60), ("d10", 10), ("d100", 100)]
)
def test_each_histogram_sums_to_one_even_for_a_region_off_the_scan(name, bins):
    ct, box = make_ball()
    for item in (box, Box((20, 20, 20), (60, 60, 60))):
        sums = retrieval.method(name).describe(ct, item).reshape(-1, bins).sum(axis=1)
        np.testing.assert_allclose(sums, 1, rtol=1e-5)


def test_haralick_features_agree_with_scikit_image():
    greys = np.random.default_rng(0).binomial(15, np.linspace(0.1, 0.9, 48), (1, 48, 48))
    matrices = set_methods.compute_cooccurrences(np.float32(greys / 15))[0, 5]
    window = greys[0, 16:32, 32:].astype(np.uint8)
    for matrix, (dy, dx) in zip(matrices, set_methods.OFFSETS, strict=True):
        reference = graycomatrix(window, [np.hypot(dy, dx)], [np.arctan2(dy, dx)], 16, True, True)
        np.testing.assert_allclose(matrix, reference[..., 0, 0])
        names = "ASM", "contrast", "correlation", "variance", "homogeneity", "mean", "entropy"
        actual_features = set_methods.compute_haralick_features(matrix)[[0, 1, 2, 3, 4, 5, 8]] * [
            1,
            1,
            1,
            1,
            1,
            0.5,
            np.log(2),
        ]
        np.testing.assert_allclose(
            actual_features, [graycoprops(reference, name).item() for name in names]
        )


def test_haralick_features_of_two_greys_that_never_meet():
    matrix = np.diag([0.5, 0, 0.5] + [0] * 13)
    expected = [0.5, 0, 1, 1, 1, 2, 1, 4, 1, 0, 0, -1, np.sqrt(1 - np.exp(-2))]
    np.testing.assert_allclose(set_methods.compute_haralick_features(matrix), expected, atol=1e-12)


def test_ref7_is_the_papers_sum_of_minimum_distances():
    def smd(a, b, norm):
        table = cdist(a, b, norm)
        return (table.min(axis=0).mean() + table.min(axis=1).mean()) / 2

    rng, ref7 = np.random.default_rng(0), retrieval.method("ref7")
    sets = [rng.random((rng.integers(1, 6), 738), np.float32) for _ in range(300)]
    for item in sets:
        item[:, -3:] = item[0, -3:]
    norms = list(zip(ref7.metric.parts, ("cityblock", "cityblock", "euclidean"), strict=True))
    expected = [
        sum(p.weight * smd(sets[0][:, p.columns], b[:, p.columns], norm) for p, norm in norms)
        for b in sets
    ]
    np.testing.assert_allclose(ref7.distances(sets[0], sets), expected, rtol=1e-6)


def fit_comb(lesions):
    cases = [LazyCase(lambda lesion=lesion: lesion) for lesion in lesions]
    fitted = retrieval.method("comb").fit(cases, GroundTruth(np.arange(len(cases))), ModelSource())
    return retrieval.method("comb", ModelSource(fitted=fitted))


def test_fitting_makes_the_parts_vary_as_three_to_two_to_one():
    lesions = [make_ball(4 + n, 40 - 70 * n, seed=n) for n in range(8)]
    comb = fit_comb(lesions)
    vectors = np.array([comb.describe(*lesion) for lesion in lesions])
    deviations = [part.weight * pdist(vectors[:, part.columns]).std() for part in comb.metric.parts]
    np.testing.assert_allclose(deviations, [3, 2, 1], rtol=1e-5)


def test_a_part_that_never_varies_keeps_its_scale():
    comb = fit_comb([make_ball(8, 40 - 70 * n) for n in range(4)])
    assert comb.metric.parts[2] == retrieval.method("comb").metric.parts[2]
