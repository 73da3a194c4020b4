"""Detects volumes that are not in HU or SUVbw, such as masks and inputs scaled for a network.

A CT may be a small crop of soft tissue, so only value ranges that no crop can have are refused.
"""

import numpy as np

from retrieval.errors import InputError
from retrieval.geometry import Volume

_MAX_STANDARD_SCORE = 20
_MIN_BODY_WIDTH_MM = 200  # a field of view this wide includes fat or air, which are below 0 HU
_MAX_SHIFTED_AIR = 30  # air is about 24 in stored values with a rescale intercept of -1024
_MIN_SHIFTED_PEAK = 200
_MAX_SUV = 100
_MAX_FRACTION_ABOVE_MAX_SUV = 0.01


def check_hounsfield_units(ct: Volume) -> None:
    """Raise `InputError` if the voxels are scaled, standardised, windowed or not rescaled."""
    voxels = ct.voxels
    if any((plane < -_MAX_STANDARD_SCORE).any() for plane in voxels):  # usually the first plane
        return
    low, high = float(np.fmin.reduce(voxels, axis=None)), float(np.fmax.reduce(voxels, axis=None))
    if low == high:
        return
    is_standardised = high <= _MAX_STANDARD_SCORE and (np.nan_to_num(voxels) % 1).any()
    is_8_bit = voxels.dtype == np.uint8 or (low, high) == (0, 255)
    is_shifted = (
        0 <= low <= _MAX_SHIFTED_AIR
        and high >= _MIN_SHIFTED_PEAK
        and np.median(ct.bounds.widths) >= _MIN_BODY_WIDTH_MM
    )
    if -1 <= low <= high <= 1 or is_standardised or is_8_bit or is_shifted:
        raise InputError(
            f"the CT is not in HU: its values run from {low:g} to {high:g}; "
            "pass it rescaled to HU, without windowing or normalisation"
        )


def check_suv_units(suv: Volume) -> None:
    """Raise `InputError` if the voxels are activity concentrations, or scaled to a maximum of 1."""
    if np.mean(suv.voxels > _MAX_SUV) > _MAX_FRACTION_ABOVE_MAX_SUV:
        raise InputError(f"the PET is not in SUVbw: over 1% of it exceeds {_MAX_SUV}, as in Bq/ml")
    if np.isclose(np.fmax.reduce(suv.voxels, axis=None), 1, atol=1e-4):
        raise InputError("the PET is not in SUVbw: its maximum is 1, as after normalisation")
