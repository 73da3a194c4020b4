"""The methods of Kriegel et al. whose descriptor is one vector: SIZE, EHIST, D10, D100, COMB."""

import numpy as np
from numpy.typing import NDArray

from retrieval.geometry import Box, Volume
from retrieval.lesion.fixed import FixedMethod
from retrieval.lesion.histograms import compute_histograms, compute_radii, sample_levels
from retrieval.lesion.sampling import check_box
from retrieval.lesion.segmentation import segment_foreground
from retrieval.metrics import Descriptor
from retrieval.units import check_hounsfield_units


class Size(FixedMethod):
    """SIZE: the box's three widths in mm."""

    name = "size"
    parts = (("size", 3, 1),)

    @staticmethod
    def describe(volume: Volume, box: Box) -> Descriptor:
        check_box(volume, box)
        check_hounsfield_units(volume)
        return np.array(box.widths, dtype=np.float32)


SHELL_BIN_COUNT = 60
SHELL_RADII = (0.5, 1.0)
_SHELL_OF_SAMPLE = np.digitize(compute_radii(), SHELL_RADII)


def compute_shell_histograms(levels: NDArray[np.float32]) -> Descriptor:
    return compute_histograms(levels, _SHELL_OF_SAMPLE, 3, SHELL_BIN_COUNT).ravel()


class EHist(FixedMethod):
    """EHIST: histograms of the box's inner ellipsoid, the shell around it, and its corners."""

    name = "ehist"
    parts = (("ehist", 3 * SHELL_BIN_COUNT, 1),)

    @staticmethod
    def describe(volume: Volume, box: Box) -> Descriptor:
        return compute_shell_histograms(sample_levels(volume, box))


def compute_cluster_histograms(levels: NDArray[np.float32], bin_count: int) -> Descriptor:
    """Return the histograms of lesion and background, as clustering divides them."""
    return compute_histograms(levels, ~segment_foreground(levels), 2, bin_count).ravel()


class D10(FixedMethod):
    name = "d10"
    parts = (("d10", 20, 1),)

    @staticmethod
    def describe(volume: Volume, box: Box) -> Descriptor:
        return compute_cluster_histograms(sample_levels(volume, box), 10)


class D100(FixedMethod):
    name = "d100"
    parts = (("d100", 200, 1),)

    @staticmethod
    def describe(volume: Volume, box: Box) -> Descriptor:
        return compute_cluster_histograms(sample_levels(volume, box), 100)


class Comb(FixedMethod):
    """COMB: EHIST, D10 and SIZE, weighted 3 : 2 : 1."""

    name = "comb"
    parts = (("ehist", 180, 3), ("d10", 20, 2), ("size", 3, 1))

    @staticmethod
    def describe(volume: Volume, box: Box) -> Descriptor:
        levels = sample_levels(volume, box)
        histograms = compute_shell_histograms(levels), compute_cluster_histograms(levels, 10)
        return np.concatenate([*histograms, box.widths], dtype=np.float32)
