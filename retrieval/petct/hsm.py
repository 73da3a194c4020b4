"""HSM, its variants, and the baselines on the same visual words (BOW, SPM).

Song, Cai and Feng, "Hierarchical Spatial Matching for Medical Image Retrieval". Words are
counted in three levels of blocks: around an origin (HSM), or evenly (SPM). Coordinates are in
patches, with the centre of patch i at i. A patch that a border crosses counts in each block by
its area there.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from retrieval.contract import SliceDescription
from retrieval.geometry import Box, Point
from retrieval.metrics import Descriptor, DescriptorPart, FloatArray
from retrieval.model import ModelArrays
from retrieval.petct.base import ThoraxMethod
from retrieval.petct.grid import FloatImage
from retrieval.petct.thorax import Thorax, ThoraxLayout
from retrieval.petct.words import WORD_COUNT, PatchStatistics, fit_codebook

ALPHAS = (10, 20, 30)
"""At each level, the distance from the origin, in patches, at which a word counts 1/e."""
LEVELS = (
    DescriptorPart("level 0", 0, WORD_COUNT),
    DescriptorPart("level 1", WORD_COUNT, 5 * WORD_COUNT),
    DescriptorPart("level 2", 5 * WORD_COUNT, 21 * WORD_COUNT),
)
PYRAMID_LEVELS = tuple(replace(LEVELS[i], weight=w) for i, w in enumerate((0.25, 0.25, 0.5)))
"""The levels as weighted in spatial pyramid matching (Lazebnik, Schmid and Ponce)."""


def compute_hierarchical_histograms(words: NDArray[np.int8], layout: ThoraxLayout) -> FloatImage:
    """Return 336 weighted counts a slice, over its origin's half of the thorax.

    Blocks run from lateral to medial, then from front to back.
    """
    half = words.shape[2] // 2
    rows, columns = layout.origins.T
    left = columns >= half
    halves = np.where(left[:, None, None], words[..., : half - 1 : -1], words[..., :half])
    columns = np.where(left, 2 * half - 1 - columns, columns)
    front, back = _find_extent(halves, across=2)
    lateral, _ = _find_extent(halves, across=1)
    medial = np.full(len(words), half - 0.5)
    y, x = np.arange(halves.shape[1])[:, None], np.arange(half)
    chebyshev = np.maximum(abs(y - rows[:, None, None]), abs(x - columns[:, None, None]))
    weights = [np.exp(-chebyshev / alpha) for alpha in ALPHAS]
    by_y, by_x = _compute_borders(front, rows, back), _compute_borders(lateral, columns, medial)
    return _count_words(halves, by_y, by_x, weights)


def compute_pyramid_histograms(words: NDArray[np.int8]) -> FloatImage:
    """Return 336 plain counts a slice, in 1, 4 and 16 equal blocks over the whole thorax."""
    extents = [_find_extent(words, across=axis) for axis in (2, 1)]
    by_y, by_x = (_compute_borders(low, (low + high) / 2, high) for low, high in extents)
    return _count_words(words, by_y, by_x, [np.ones(words.shape)] * len(LEVELS))


def compute_half_thorax_box(layout: ThoraxLayout, index: int) -> Box:
    """Return one slice's level-0 block in patient mm."""
    half = len(layout.x_mm) // 2
    side = slice(half, None) if layout.origins[index, 1] >= half else slice(half)
    rows, columns = np.nonzero(layout.inside[index, :, side])
    half_patch_mm = (layout.x_mm[1] - layout.x_mm[0]) / 2
    x_mm, y_mm = layout.x_mm[side][columns], layout.y_mm[rows]
    midline_mm, z_mm = layout.x_mm.mean(), layout.z_mm[index]
    low = min(x_mm.min() - half_patch_mm, midline_mm), y_mm.min() - half_patch_mm, z_mm
    return Box(low, (max(x_mm.max() + half_patch_mm, midline_mm), y_mm.max() + half_patch_mm, z_mm))


def compute_partition_lines(half: Box, origin: Point) -> list[tuple[int, Point, Point]]:
    """Return the borders of the blocks of `half`, each as its level and two ends in patient mm."""
    xs, ys, _ = _compute_borders(np.array(half.low), np.array(origin), np.array(half.high)).tolist()
    z = origin[2]
    lines = []
    for level, x, y in zip((0, 2, 1, 2, 0), xs, ys, strict=True):
        lines += [(level, (x, ys[0], z), (x, ys[-1], z)), (level, (xs[0], y, z), (xs[-1], y, z))]
    return sorted(lines)


def _find_extent(words: NDArray[np.int8], across: int) -> tuple[FloatArray, FloatArray]:
    """Return each slice's outer edges in y (looking across axis 2) or in x (across axis 1)."""
    filled = words.max(axis=across) >= 0
    before, after = (view.argmax(axis=1).astype(np.float64) for view in (filled, filled[:, ::-1]))
    return before - 0.5, filled.shape[1] - after - 0.5


def _compute_borders(low: FloatArray, middle: NDArray[Any], high: FloatArray) -> FloatArray:
    return np.column_stack([low, (low + middle) / 2, middle, (middle + high) / 2, high])


def _count_words(
    words: NDArray[np.int8], by_y: FloatArray, by_x: FloatArray, weights: list[FloatArray]
) -> FloatImage:
    slice_count, rows, columns = words.shape
    present = words[..., None] == np.arange(WORD_COUNT)
    levels = []
    for stride, weight in zip((4, 2, 1), weights, strict=True):
        weighted = present * weight[..., None].astype(np.float32)
        y_fractions = _compute_band_fractions(by_y[:, ::stride], rows)
        x_fractions = _compute_band_fractions(by_x[:, ::stride], columns)
        bands = y_fractions @ weighted.reshape(slice_count, rows, -1)
        blocks = x_fractions[:, None] @ bands.reshape(slice_count, -1, columns, WORD_COUNT)
        levels.append(blocks.reshape(slice_count, -1))
    return np.hstack(levels)


def _compute_band_fractions(borders: FloatArray, patch_count: int) -> FloatImage:
    """Return the fraction of each patch between two borders, shape (slices, bands, patches)."""
    before = np.clip(borders[..., None] - (np.arange(patch_count) - 0.5), 0, 1)
    return np.diff(before, axis=1).astype(np.float32)


class WordMethod(ThoraxMethod[PatchStatistics]):
    """A method that counts the visual words of patches."""

    correlated: ClassVar[bool] = True
    """Whether a patch's word also depends on its neighbours."""

    @staticmethod
    def extract(thorax: Thorax) -> PatchStatistics:
        return PatchStatistics.from_thorax(thorax)

    @classmethod
    def fit_codebook(cls, studies: Sequence[PatchStatistics]) -> ModelArrays:
        return fit_codebook(studies, partial(PatchStatistics.sample, correlated=cls.correlated))


class Spm(WordMethod):
    """Spatial pyramid matching."""

    name = "spm"
    parts = PYRAMID_LEVELS

    @classmethod
    def compute_slice_descriptors(
        cls, codebook: ModelArrays, layout: ThoraxLayout, features: PatchStatistics
    ) -> FloatImage:
        return compute_pyramid_histograms(features.assign_words(codebook))[:, : cls.parts[-1].stop]


class WeightedSpm(Spm):
    name = "spm_w"
    parts = LEVELS
    learns_weights = True


class Bow(Spm):
    """A plain bag of words: the pyramid's top level alone."""

    name = "bow"
    parts = (replace(LEVELS[0], name="words"),)


class WeightedBow(Bow):
    name = "bow_w"
    learns_weights = True


@dataclass(frozen=True, eq=False)
class PartitionedSlice(SliceDescription):
    half: Box
    """The level-0 block: the origin's half of the thorax."""


class Hsm(WordMethod):
    name = "hsm"
    parts: ClassVar[tuple[DescriptorPart, ...]] = LEVELS
    learns_weights = True
    list_partition_lines = staticmethod(compute_partition_lines)

    @classmethod
    def compute_slice_descriptors(
        cls, codebook: ModelArrays, layout: ThoraxLayout, features: PatchStatistics
    ) -> FloatImage:
        words = features.assign_words(codebook)
        return compute_hierarchical_histograms(words, layout)[:, : cls.parts[-1].stop]

    def _describe_slice(self, vector: Descriptor, layout: ThoraxLayout, z: int) -> PartitionedSlice:
        half = compute_half_thorax_box(layout, z)
        return PartitionedSlice(vector, layout.get_origin_mm(z), float(layout.suv_max[z]), half)


class Level0(Hsm):
    name = "hsm_l0"
    parts = LEVELS[:1]


class Levels01(Hsm):
    name = "hsm_l01"
    parts = LEVELS[:2]


class Uniform(Hsm):
    name = "hsm_uniform"
    learns_weights = False


class PyramidWeights(Uniform):
    name = "hsm_spm"
    parts = PYRAMID_LEVELS


class PlainLevel0(Level0):
    name = "hsm_l0_plain"
    correlated = False
