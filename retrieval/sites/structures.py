"""The rules by which a mark spans a normal structure and no lesion."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from retrieval.sites.classes import TISSUES_BY_SITE, Tissue

type Floats = NDArray[np.floating]

_MAX_LESION_PROBABILITY = 0.3  # the 90th percentile under the mark
_MAX_PARENCHYMA_DIFFERENCE_HU = 12.0
_MAX_PARENCHYMA_RANGE_HU = 36.0
_MIN_PARENCHYMA_HU = 22.0
_MIN_BLOOD_HU = 10.0
_MIN_DISTANT_POINT_COUNT = 10
_MIN_PROBABILITY_AT_BOTH_POLES, _MIN_POLE_PROBABILITY = 0.55, 0.45
_MIN_VERTICAL_PROBABILITY, _MIN_OBLIQUE_PROBABILITY = 0.75, 0.85  # under the mark
_MAX_SINUS_HU, _MIN_SINUS_FRACTION = -5.0, 0.12


@dataclass(frozen=True, eq=False)
class MarkSamples:
    """What lies under a mark. Probabilities are indexed `[point, Tissue]`."""

    length_mm: float
    inner_probabilities: Floats
    outer_probabilities: Floats
    """Just beyond the mark's ends or sides."""
    lesion_probabilities: Floats
    inner_hu: Floats
    """Averaged over 9 mm."""
    central_hu: Floats
    """In a ball around the mark's centre."""
    distant_probabilities: Floats
    """On a sphere that just encloses the mark."""
    distant_hu: Floats
    pole_probabilities: Floats
    """Two rows: the means at the top and at the bottom of that sphere."""


def _shows_no_lesion(samples: MarkSamples, _: list[Tissue]) -> bool:
    return bool(np.percentile(samples.lesion_probabilities, 90) <= _MAX_LESION_PROBABILITY)


def _shows_vessel(samples: MarkSamples, tissues: list[Tissue]) -> bool:
    """A vessel continues beyond the mark, unlike a nodule or a lymph node that resembles one."""
    poles = samples.pole_probabilities[:, tissues].sum(axis=1)
    if poles.min() >= _MIN_PROBABILITY_AT_BOTH_POLES:
        return True
    probability = samples.inner_probabilities[:, tissues].sum(axis=1).mean()
    distant = samples.distant_probabilities[:, tissues].sum(axis=1)
    is_vertical = probability >= _MIN_VERTICAL_PROBABILITY and poles.max() >= _MIN_POLE_PROBABILITY
    is_oblique = probability >= _MIN_OBLIQUE_PROBABILITY and (
        np.count_nonzero(distant > 0.5) >= _MIN_DISTANT_POINT_COUNT
    )
    return bool(is_vertical or is_oblique) and _shows_no_lesion(samples, tissues)


def _shows_blood(samples: MarkSamples, _: list[Tissue]) -> bool:
    """The network often suspects a lesion in the heart's wall, so a quarter of the mark may."""
    is_blood = np.percentile(samples.inner_hu, 15) >= _MIN_BLOOD_HU
    lesion_probability = np.percentile(samples.lesion_probabilities, 75)
    return bool(is_blood and lesion_probability <= _MAX_LESION_PROBABILITY)


def _shows_organ_density(samples: MarkSamples, _: list[Tissue]) -> bool:
    return bool(np.median(samples.inner_hu) >= _MIN_PARENCHYMA_HU)


def _shows_parenchyma(samples: MarkSamples, tissues: list[Tissue]) -> bool:
    """A large tumour is heterogeneous, or differs from the rest of its organ. A cyst is darker."""
    low, median, high = np.percentile(samples.inner_hu, (15, 50, 85))
    is_organ = samples.distant_probabilities[:, tissues].sum(axis=1) > 0.9
    organ_hu = median
    if is_organ.sum() >= _MIN_DISTANT_POINT_COUNT:
        # Points at the organ's edge are darker, by partial volume.
        organ_hu = np.percentile(samples.distant_hu[is_organ], 75)
    return bool(
        low >= _MIN_PARENCHYMA_HU
        and high - low <= _MAX_PARENCHYMA_RANGE_HU
        and abs(median - organ_hu) <= _MAX_PARENCHYMA_DIFFERENCE_HU
    )


def _shows_normal_kidney(samples: MarkSamples, tissues: list[Tissue]) -> bool:
    """The network often suspects a lesion in a kidney, but a tumour has no sinus fat."""
    has_sinus = np.mean(samples.central_hu < _MAX_SINUS_HU) >= _MIN_SINUS_FRACTION
    return bool(has_sinus) or _shows_no_lesion(samples, tissues)


@dataclass(frozen=True)
class _Structure:
    name: str
    tissues: list[Tissue]
    min_length_mm: float
    min_probability: float
    """The mean under the mark."""
    max_median_lesion_probability: float
    is_normal: Callable[[MarkSamples, list[Tissue]], bool]
    min_exit_fraction: float = 0.75
    """Of the points just beyond the mark, those that lie outside the structure."""

    def is_spanned(self, samples: MarkSamples) -> bool:
        is_outside = samples.outer_probabilities[:, self.tissues].sum(axis=1) < 0.5
        return bool(
            samples.length_mm >= self.min_length_mm
            and samples.inner_probabilities[:, self.tissues].sum(1).mean() >= self.min_probability
            and is_outside.mean() >= self.min_exit_fraction
            and np.median(samples.lesion_probabilities) <= self.max_median_lesion_probability
            and self.is_normal(samples, self.tissues)
        )


_STRUCTURES = [
    # A vessel continues beyond any mark, and often touches another one.
    _Structure("great vessel", [Tissue.GREAT_VESSEL], 12.0, 0.5, 1.0, _shows_vessel, 0.5),
    _Structure("heart", [Tissue.HEART], 80.0, 0.7, 0.2, _shows_blood),
    _Structure("liver", [Tissue.LIVER], 150.0, 0.7, 0.35, _shows_parenchyma),
    # Hardly a tumour is this long, so the mark may end early, and the network may be less sure.
    _Structure("liver", [Tissue.LIVER], 180.0, 0.6, 0.7, _shows_parenchyma, 0.5),
    _Structure("spleen", [Tissue.SPLEEN], 100.0, 0.6, 0.15, _shows_organ_density, 0.5),
    # The renal sinus is not labelled as kidney.
    _Structure("kidney", TISSUES_BY_SITE["kidney"], 45.0, 0.6, 0.7, _shows_normal_kidney),
    _Structure("spleen", [Tissue.SPLEEN], 70.0, 0.8, 0.2, _shows_parenchyma),
]


def find_spanned_structure(samples: MarkSamples) -> str:
    """Return the name of the normal structure that the mark spans, or ""."""
    return next((structure.name for structure in _STRUCTURES if structure.is_spanned(samples)), "")
