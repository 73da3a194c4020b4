"""Judges a lesion's change in volume against the repeatability of its measurement."""

from dataclasses import dataclass
from math import cbrt, log, pi
from typing import Literal

from retrieval.errors import InputError

MIN_VOLUME_RATIO = 1.25
"""The usual bound for nodules, which holds where the measurement is more repeatable than that."""

# Of the diameter of a ball with the lesion's volume: alone, and where its mass must agree too.
_REPEATABILITY_MM, _LUNG_REPEATABILITY_MM = 1.0, 0.6
_MIN_MASS_RATIO = 1.35
_CERTAIN_VOLUME_RATIO = 2.5  # beyond any error of the outline, as where a lesion cavitates
_LUNG_HU, _MIN_CONTRAST_HU = -850.0, 50.0


@dataclass(frozen=True)
class VolumeChange:
    """`ratio` is the later volume over the earlier. `doubling_days` is set only if it grew."""

    kind: Literal["grew", "shrank", "unchanged"]
    ratio: float
    doubling_days: float | None = None


def assess_change(
    earlier_mm3: float,
    later_mm3: float,
    interval_days: float,
    lung_mean_hu: tuple[float, float] | None = None,
) -> VolumeChange:
    """Compare two volumes. "unchanged" means no measurable change.

    `lung_mean_hu` is a lung lesion's earlier and later mean density. With it, the lesion's mass in
    excess of lung must have changed too, which an outline that takes in more lung does not do.
    """
    if not (min(earlier_mm3, later_mm3) > 0 and interval_days >= 0):
        values = f"{earlier_mm3:g}, {later_mm3:g} and {interval_days:g}"
        raise InputError(f"volumes must be positive and interval_days at least 0, not {values}")
    ratio = later_mm3 / earlier_mm3
    smaller_mm3, larger_mm3 = sorted((earlier_mm3, later_mm3))
    margin_mm = _LUNG_REPEATABILITY_MM if lung_mean_hu else _REPEATABILITY_MM
    bound = max(MIN_VOLUME_RATIO, (1 + margin_mm / cbrt(6 * smaller_mm3 / pi)) ** 3)
    if lung_mean_hu:
        earlier_hu, later_hu = (max(hu - _LUNG_HU, _MIN_CONTRAST_HU) for hu in lung_mean_hu)
        density_ratio = later_hu / earlier_hu if ratio > 1 else earlier_hu / later_hu
        bound = max(bound, min(_MIN_MASS_RATIO / density_ratio, _CERTAIN_VOLUME_RATIO))
    if larger_mm3 / smaller_mm3 <= bound:
        return VolumeChange("unchanged", ratio)
    if ratio < 1:
        return VolumeChange("shrank", ratio)
    return VolumeChange("grew", ratio, interval_days * log(2) / log(ratio) or None)
