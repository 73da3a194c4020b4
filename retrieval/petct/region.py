"""Baseline: detect the hot region, and compare its appearance and its position in the thorax.

This approximates the earlier method of Song, Cai, Eberl, Fulham and Feng, of which the HSM paper
gives no detail.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from retrieval.metrics import DescriptorPart, Metric, SumOfL2
from retrieval.model import ModelArrays
from retrieval.petct.base import StudyVectors, ThoraxMethod
from retrieval.petct.grid import BoolImage, FloatImage, compute_block_means
from retrieval.petct.lungs import IN_PLANE, VOXEL_ML
from retrieval.petct.thorax import Thorax, ThoraxLayout
from retrieval.petct.words import fit_scaling, standardise_rows

_LUNG_HU = -400


class HotRegion(ThoraxMethod[FloatImage]):
    """Its features have one row for the study's main region, then one for each slice's."""

    name = "region"
    parts = DescriptorPart("appearance", 0, 5), DescriptorPart("context", 5, 10)

    @staticmethod
    def extract(thorax: Thorax) -> FloatImage:
        hu, suv = compute_block_means(thorax.hu, 2), compute_block_means(thorax.suv, 2)
        inside = thorax.layout.inside.repeat(2, axis=1).repeat(2, axis=2)
        regions = np.zeros_like(inside)
        rows = []
        for z, (row, column) in enumerate(2 * thorax.layout.origins):
            patch = np.s_[z, row : row + 2, column : column + 2]
            if focus := thorax.foci[patch].max():
                regions[z] = thorax.foci[z] == focus
            else:
                regions[patch] = True
            plane = slice(z, z + 1)
            rows.append(_measure_region(regions[plane], hu[plane], suv[plane], inside[plane]))
        main, key_row = thorax.foci == 1, rows[thorax.layout.key_slice]
        study = _measure_region(main, hu, suv, inside) if main.any() else key_row
        return np.array([study, *rows], dtype=np.float32)

    @classmethod
    def fit_codebook(cls, studies: Sequence[FloatImage]) -> ModelArrays:
        return fit_scaling(np.array([rows[0] for rows in studies]))

    @classmethod
    def compute_slice_descriptors(
        cls, codebook: ModelArrays, layout: ThoraxLayout, features: FloatImage
    ) -> FloatImage:
        return standardise_rows(codebook, features[1:])

    @classmethod
    def compute_descriptors(
        cls, codebook: ModelArrays, layout: ThoraxLayout, features: FloatImage
    ) -> StudyVectors:
        return standardise_rows(codebook, features[0]), standardise_rows(codebook, features[1:])

    @classmethod
    def build_metric(cls, weights: NDArray[np.float64]) -> Metric:
        return SumOfL2(cls.parts)


def _measure_region(
    region: BoolImage, hu: FloatImage, suv: FloatImage, inside: BoolImage
) -> list[float]:
    rim = ndimage.binary_dilation(region, IN_PLANE, iterations=2) & ~region
    lung = hu[rim] < _LUNG_HU
    _, y, x = np.nonzero(region)
    _, rows, columns = np.nonzero(inside)
    middle = (region.shape[2] - 1) / 2
    return [
        np.log(region.sum() * VOXEL_ML),
        np.log1p(suv[region].max()),
        np.log1p(suv[region].mean()),
        float(hu[region].mean()),
        float(hu[region].std()),
        abs(x.mean() - middle) / np.abs(columns - middle).max(),  # towards the side
        (y.mean() - rows.min()) / np.ptp(rows),  # towards the back
        lung.mean(),
        (~lung & inside[rim]).mean(),  # against the mediastinum
        (~lung & ~inside[rim]).mean(),  # against the wall
    ]
