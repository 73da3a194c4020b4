"""The methods with one descriptor row per slice (HIST, HAR, REF7), and their set distance."""

from dataclasses import dataclass

import numpy as np
from numba import njit
from numpy.typing import NDArray

from retrieval.geometry import Box, Volume
from retrieval.lesion.fixed import FixedMethod
from retrieval.lesion.histograms import SAMPLE_SHAPE, compute_histograms, sample_levels
from retrieval.metrics import Descriptor, DescriptorPart, Descriptors, FloatArray, Metric

SLICE_STEP_MM = 2.5
MAX_SLICES = 32
_SETS_PER_BATCH = 256


def sample_slice_levels(volume: Volume, box: Box) -> NDArray[np.float32]:
    """Sample axial planes through `box`, in any scan orientation, omitting those off the scan."""
    # The offset keeps usual heights, which are multiples of 1.25 mm, from rounding either way.
    slice_count = min(max(round(box.widths[2] / SLICE_STEP_MM + 0.013), 1), MAX_SLICES)
    planes = sample_levels(volume, box, (slice_count, *SAMPLE_SHAPE[1:]))
    return planes[~np.isnan(planes).all(axis=(1, 2))]


@dataclass(frozen=True)
class SumOfMinimumDistances(Metric):
    """For each part, the mean L1 distance from a row to the other set's nearest, both ways round.

    A part named "size" is the same in every row, and is compared by L2.
    """

    parts: tuple[DescriptorPart, ...]
    descriptor_ndim = 2

    def compute_part_distances(self, query: Descriptor, descriptors: Descriptors) -> FloatArray:
        query = self._to_rows(query)
        distances = np.empty((len(descriptors), len(self.parts)))
        for start in range(0, len(descriptors), _SETS_PER_BATCH):
            sets = [self._to_rows(other) for other in descriptors[start : start + _SETS_PER_BATCH]]
            rows, bounds = np.concatenate(sets), np.cumsum([0, *map(len, sets)])
            for column, part in enumerate(self.parts):
                if part.name == "size":
                    size = query[0, part.columns].astype(float)
                    unweighted = np.linalg.norm(rows[bounds[:-1], part.columns] - size, axis=1)
                else:
                    unweighted = _compute_smd(query, rows, bounds, part.start, part.stop)
                distances[start : start + len(sets), column] = part.weight * unweighted
        return distances

    def _to_rows(self, descriptor: Descriptor) -> Descriptor:
        return np.ascontiguousarray(descriptor, dtype=np.float32).reshape(-1, self.dimensions)


class SetMethod(FixedMethod):
    metric_class = SumOfMinimumDistances


@njit(cache=True, nogil=True, fastmath={"reassoc"})
def _compute_smd(
    query: Descriptor, rows: Descriptor, bounds: NDArray[np.intp], start: int, stop: int
) -> FloatArray:
    """Compare the set `query` with each set `rows[bounds[i] : bounds[i + 1]]`, in `start:stop`."""
    distances = np.empty(len(bounds) - 1)
    nearest_to_query = np.empty(len(query))
    for set_index in range(len(distances)):
        nearest_to_query[:] = np.inf
        reverse_mean = 0.0
        for row in range(bounds[set_index], bounds[set_index + 1]):
            b, nearest = rows[row, start:stop], np.inf
            for i in range(len(query)):
                a, distance = query[i, start:stop], 0.0
                for k in range(len(a)):
                    distance += abs(a[k] - b[k])
                nearest = min(nearest, distance)
                nearest_to_query[i] = min(nearest_to_query[i], distance)
            reverse_mean += nearest / (bounds[set_index + 1] - bounds[set_index])
        distances[set_index] = (nearest_to_query.mean() + reverse_mean) / 2
    return distances


SLICE_BIN_COUNT = 150


def compute_slice_histograms(planes: NDArray[np.float32]) -> Descriptor:
    return compute_histograms(planes, np.indices(planes.shape)[0], len(planes), SLICE_BIN_COUNT)


class Hist(SetMethod):
    """HIST: a histogram of each slice."""

    name = "hist"
    parts = (("hist", SLICE_BIN_COUNT, 1),)

    @staticmethod
    def describe(volume: Volume, box: Box) -> Descriptor:
        return compute_slice_histograms(sample_slice_levels(volume, box))


GREY_LEVELS = 16
AXIS_WINDOWS = 3
OFFSETS = ((0, 2), (2, 0), (2, 2), (2, -2), (0, 6))
"""In samples along y and x, of which a window has 16: four directions, and one long step."""

FEATURE_RANGES = np.array([1, 15, 1, 15, 1, 15, 4, 60, 6, 10, 3, 1, 1])
"""The typical range of each feature in CT. Divided by these, all weigh equally under L1."""


def compute_cooccurrences(planes: NDArray[np.float32]) -> FloatArray:
    """Return symmetric matrices `[slice, window, offset, grey, grey]` that each sum to 1.

    Whatever lies off the scan counts as air.
    """
    greys = np.rint(np.nan_to_num(planes) * (GREY_LEVELS - 1) + 1e-3).astype(np.intp)
    side, bin_count = planes.shape[1] // AXIS_WINDOWS, GREY_LEVELS**2
    windows = greys.reshape(-1, side, AXIS_WINDOWS, side).swapaxes(1, 2).reshape(-1, side, side)
    bin_offsets = np.arange(len(windows))[:, None, None] * bin_count
    matrices = []
    for dy, dx in OFFSETS:
        left, right = max(-dx, 0), max(dx, 0)
        a, b = windows[:, : side - dy, left : side - right], windows[:, dy:, right : side - left]
        bins = (bin_offsets + a * GREY_LEVELS + b).ravel()
        counts = np.bincount(bins, minlength=len(windows) * bin_count)
        matrices.append(counts.reshape(len(planes), -1, GREY_LEVELS, GREY_LEVELS) / a[0].size)
    one_way = np.stack(matrices, axis=2)
    return np.asarray((one_way + one_way.swapaxes(-1, -2)) / 2)


def compute_haralick_features(matrices: FloatArray) -> FloatArray:
    """Return features 1 to 13 of Haralick, Shanmugam and Dinstein (1973), shape (..., 13)."""
    greys, totals = np.arange(GREY_LEVELS), np.arange(2 * GREY_LEVELS - 1)
    i, j = np.indices((GREY_LEVELS, GREY_LEVELS)).reshape(2, -1)
    p, marginal = matrices.reshape(*matrices.shape[:-2], -1), matrices.sum(axis=-1)
    sums, differences = p @ np.eye(len(totals))[i + j], p @ np.eye(GREY_LEVELS)[abs(i - j)]
    mean, variance = marginal @ greys, _compute_variance(marginal)
    entropy, marginal_entropy = _compute_entropy(p), _compute_entropy(marginal)
    information = np.maximum(2 * marginal_entropy - entropy, 0)
    flat = variance < 1e-9
    features = [
        (p**2).sum(axis=-1),  # angular second moment
        differences @ greys**2,  # contrast
        np.where(flat, 1, (p @ (i * j) - mean**2) / np.where(flat, 1, variance)),  # correlation
        variance,
        differences @ (1 / (1 + greys**2)),  # inverse difference moment
        sums @ totals,
        _compute_entropy(sums),
        _compute_variance(sums),
        entropy,
        _compute_variance(differences),
        _compute_entropy(differences),
        -information / np.where(flat, 1, marginal_entropy),  # the two information measures
        np.sqrt(1 - np.exp(-2 * information)),
    ]
    return np.stack(features, axis=-1)


def compute_slice_textures(planes: NDArray[np.float32]) -> Descriptor:
    features = compute_haralick_features(compute_cooccurrences(planes)) / FEATURE_RANGES
    return np.asarray(features.reshape(len(planes), -1), dtype=np.float32)


def _compute_entropy(p: FloatArray) -> FloatArray:
    return np.asarray(-(p * np.log2(np.where(p > 0, p, 1))).sum(axis=-1))


def _compute_variance(p: FloatArray) -> FloatArray:
    values = np.arange(p.shape[-1])
    return np.asarray(p @ values**2 - (p @ values) ** 2)


class Har(SetMethod):
    """HAR: Haralick's 13 texture features, for 5 offsets in each of 3×3 windows of each slice."""

    name = "har"
    parts = (("har", 585, 1),)

    @staticmethod
    def describe(volume: Volume, box: Box) -> Descriptor:
        return compute_slice_textures(sample_slice_levels(volume, box))


class Ref7(SetMethod):
    """REF7: HIST, HAR and SIZE, 3 : 1 : 1. The paper's baseline, named after its reference 7."""

    name = "ref7"
    parts = (("hist", 150, 3), ("har", 585, 1), ("size", 3, 1))

    @staticmethod
    def describe(volume: Volume, box: Box) -> Descriptor:
        planes = sample_slice_levels(volume, box)
        sizes = [box.widths] * len(planes)
        parts = compute_slice_histograms(planes), compute_slice_textures(planes), sizes
        return np.concatenate(parts, axis=1, dtype=np.float32)
