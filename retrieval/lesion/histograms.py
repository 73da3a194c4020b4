"""Histograms of HU on an uneven scale, which spans lung and bone but is finest in soft tissue."""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import ArrayLike, NDArray

from retrieval.errors import InputError
from retrieval.geometry import Box, Volume
from retrieval.lesion.sampling import sample_box
from retrieval.units import check_hounsfield_units

KNOTS_HU = np.array([-950.0, -750, -500, -250, -80, 10, 55, 105, 220, 600])
"""The centres of ten bins. Finer histograms divide each step between two of them evenly."""

SAMPLE_SHAPE = (16, 48, 48)
"""Samples along z, y and x. Every box gets as many, so a huge one takes no longer."""


def sample_levels(volume: Volume, box: Box, shape: ArrayLike = SAMPLE_SHAPE) -> NDArray[np.float32]:
    """Sample `box` as `[z, y, x]`, from 0 at the first knot to 1 at the last; NaN off the scan."""
    check_hounsfield_units(volume)
    hu = sample_box(volume, box, shape)
    if np.isnan(hu).all():
        raise InputError("the box lies outside the scan")
    _convert_to_levels(hu.reshape(-1), KNOTS_HU)
    return hu


def compute_radii(shape: tuple[int, int, int] = SAMPLE_SHAPE) -> NDArray[np.float64]:
    """Return each cell's distance from the box's centre, where its inscribed ellipsoid is at 1."""
    z, y, x = np.ix_(*((2 * np.arange(size) + 1) / size - 1 for size in shape))
    return np.asarray(np.sqrt(z**2 + y**2 + x**2))


def compute_histograms(
    levels: NDArray[np.float32], regions: NDArray[Any], region_count: int, bin_count: int
) -> NDArray[np.float32]:
    """Return one histogram per region, shape (region_count, bin_count), each summing to 1.

    A sample is split between its two nearest bins, so a small change in HU is a small change in
    distance. A region with no sample inside the scan gets the histogram of the whole box.
    """
    region_indices = regions.astype(np.intp, copy=False).ravel()
    counts = _accumulate_bins(levels.ravel(), region_indices, region_count, bin_count)
    totals = counts @ np.ones(bin_count)  # several times as fast as `sum` over short rows
    if not totals.all():
        counts[totals == 0] = counts.sum(axis=0)
        totals[totals == 0] = totals.sum()
    return np.asarray(counts / totals[:, None], dtype=np.float32)


@njit(cache=True, nogil=True)
def _convert_to_levels(values: NDArray[np.float32], knots: NDArray[np.float64]) -> None:
    slopes = 1 / (knots[1:] - knots[:-1])
    steps = np.zeros(len(values))
    for k in range(len(slopes)):  # outermost, so that the loop over values is vectorised
        knot, slope = knots[k], slopes[k]
        for i in range(len(values)):
            steps[i] += min(max((values[i] - knot) * slope, 0.0), 1.0)
    for i in range(len(values)):
        values[i] = np.nan if np.isnan(values[i]) else steps[i] / len(slopes)


@njit(cache=True, nogil=True)
def _accumulate_bins(
    levels: NDArray[np.float32], regions: NDArray[np.intp], region_count: int, bin_count: int
) -> NDArray[np.float64]:
    counts = np.zeros((region_count, bin_count))
    for i in range(len(levels)):
        if not np.isnan(levels[i]):
            position = levels[i] * (bin_count - 1.0)
            lower = min(int(position), bin_count - 2)
            region = np.uint64(regions[i])
            counts[region, np.uint64(lower)] += lower + 1 - position
            counts[region, np.uint64(lower + 1)] += position - lower
    return counts
