"""Optimised filtering, word assignment and partitioning, against reference implementations."""

from itertools import product

import numpy as np
import pytest
from scipy.signal import convolve2d
from scipy.spatial.distance import cdist

from retrieval.model import ModelSource
from retrieval.petct.hsm import (
    ALPHAS,
    compute_hierarchical_histograms,
    compute_pyramid_histograms,
)
from retrieval.petct.thorax import find_thorax
from retrieval.petct.words import (
    WORD_COUNT,
    PatchStatistics,
    apply_gabor_filters,
    build_gabor_kernels,
    standardise_rows,
)
from tests.retrieval.petct.phantom import make_chest


@pytest.fixture(scope="module")
def thorax():
    return find_thorax(*make_chest())


@pytest.fixture(scope="module")
def words(thorax):
    return PatchStatistics.from_thorax(thorax).assign_words(ModelSource()["hsm"])


def filter_directly(image):
    responses = np.array([convolve2d(image, kernel) for kernel in build_gabor_kernels()])
    return np.average(responses, axis=0, weights=responses.std(axis=(1, 2)))[6:-6, 6:-6]


@pytest.mark.parametrize("shape", [(32, 32), (21, 47), (50, 33), (4, 4)])
def test_one_filter_equals_24(shape):
    images = np.random.default_rng(0).normal([[[0]], [[300]]], 100, (2, *shape)).astype("f")
    assert build_gabor_kernels().shape == (24, 13, 13)
    expected = list(map(filter_directly, images))
    np.testing.assert_allclose(apply_gabor_filters(images), expected, atol=0.01)


def test_blank_image_stays_blank():
    assert not apply_gabor_filters(np.zeros((1, 16, 16), "f")).any()


def test_word_is_the_nearest_to_294_standardised_features(thorax, words):
    patches, codebook = PatchStatistics.from_thorax(thorax), ModelSource()["hsm"]
    positions, rows = patches.positions[::37], []
    for z, y, x in positions:
        centre, outwards = patches.statistics[z, y, x], 1 if thorax.layout.x_mm[x] > 0 else -1
        steps = [step for step in product((-1, 0, 1), repeat=2) if any(step)]
        neighbours = [patches.statistics[z, y + dy, x + dx * outwards] for dy, dx in steps]
        rows.append([*centre, *np.outer(centre, neighbours).ravel()])
    assert np.shape(rows)[1] == 294
    nearest = cdist(standardise_rows(codebook, np.array(rows)), codebook["words"]).argmin(axis=1)
    np.testing.assert_array_equal(words[*positions.T], nearest)


def compute_reference_hierarchy(words, row, column):
    """Divide each patch into 16 cells, which no border crosses, and count the cells one by one."""
    half = words.shape[1] // 2
    if column >= half:
        words, column = words[:, ::-1], 2 * half - 1 - column
    positions = np.argwhere(words[:, :half] >= 0)
    (front, lateral), back = positions.min(axis=0) - 0.5, positions[:, 0].max() + 0.5
    cuts_y = (front + row) / 2, row, (row + back) / 2
    cuts_x = (lateral + column) / 2, column, (column + half - 0.5) / 2
    levels = [np.zeros((2**level, 2**level, WORD_COUNT)) for level in range(3)]
    for (y, x), (dy, dx) in product(positions, product(np.arange(-3, 4, 2) / 8, repeat=2)):
        band_y, band_x = sum(y + dy > c for c in cuts_y), sum(x + dx > c for c in cuts_x)
        for counts, coarser, alpha in zip(levels, (4, 2, 1), ALPHAS, strict=True):
            weight = np.exp(-max(abs(y - row), abs(x - column)) / alpha)
            counts[band_y // coarser, band_x // coarser, words[y, x]] += weight / 16
    return np.concatenate([counts.ravel() for counts in levels])


def test_hierarchy_equals_counting_one_by_one(thorax, words):
    layout = thorax.layout
    actual = compute_hierarchical_histograms(words, layout)
    on_the_left = layout.x_mm[layout.origins[:, 1]].argmax()
    for z in layout.key_slice, on_the_left, 0:
        np.testing.assert_allclose(
            actual[z], compute_reference_hierarchy(words[z], *layout.origins[z]), atol=1e-3
        )


def test_each_level_of_the_pyramid_counts_every_word_once(words):
    blocks = compute_pyramid_histograms(words).reshape(len(words), 21, WORD_COUNT)
    counts = [
        np.bincount(slice_words[slice_words >= 0], minlength=WORD_COUNT) for slice_words in words
    ]
    for level in np.split(blocks, [1, 5], axis=1):
        np.testing.assert_allclose(level.sum(axis=1), counts, atol=1e-2)
