"""Classifying a lesion as pulmonary by the aerated lung around its box."""

import numpy as np
from scipy import ndimage

from retrieval.geometry import Box, Volume
from retrieval.lesion.sampling import check_box, sample_box

MARGIN_MM = 10.0
MARGINS_MM = (MARGIN_MM, MARGIN_MM, 0.5)
"""How far beyond the box `is_in_lung` reads, along x, y and z."""

AERATED_HU = -400.0
"""Below this, a voxel is lung or gas rather than tissue."""

_RING_WIDTH_MM = 3.0
_MAX_CELLS = 256

# A lesion that only touches the lung from outside has it along a quarter of its outline. A large
# lung mass may have no more, since it reaches the wall and collapses the lung behind it.
_WIDTH_MM = (25.0, 80.0)
_MIN_AERATED_FRACTION = (0.38, 0.2)

# Gas and room air are darker than lung, but so is emphysema. The more of a lesion's outline is
# aerated, the darker its lung may be: only in the lung does a lesion float free.
_AERATED_FRACTION = (0.2, 0.45, 0.6, 0.85)
_MIN_LUNG_HU = (-880.0, -920.0, -980.0, -1001.0)


def is_in_lung(volume: Volume, box: Box) -> bool:
    """Return whether the lesion in `box` of a CT in HU lies in the lung or against its pleura."""
    check_box(volume, box)
    half_x, half_y, half_z = np.maximum(box.widths, 1.0) / 2
    # The middle slices only: lung also lies beside the top of a lesion in the liver's dome.
    half = np.array([half_x + MARGIN_MM, half_y + MARGIN_MM, half_z / 2])
    columns, rows = np.minimum(np.ceil(2 * half[:2]), _MAX_CELLS).astype(int)
    hu = sample_box(volume, Box(box.centre - half, box.centre + half), (3, rows, columns))
    scanned = np.isfinite(hu)
    hu = ndimage.gaussian_filter(np.nan_to_num(hu), (0, 1, 1))
    aerated = scanned & (hu < AERATED_HU)

    x = np.abs(2 * np.arange(columns) + 1 - columns) / columns * half[0]
    y = np.abs(2 * np.arange(rows) + 1 - rows)[:, None] / rows * half[1]
    near = (x <= half_x + _RING_WIDTH_MM) & (y <= half_y + _RING_WIDTH_MM)
    ring = scanned & near & (np.hypot(x / half_x, y / half_y) > 1)
    # Where gas meets tissue it is blurred to the density of lung, so judge it farther in.
    interior = ndimage.binary_erosion(aerated, np.ones((1, 3, 3)), iterations=2)
    if not (ring.any() and interior.any()):
        return False
    aerated_fraction = aerated[ring].mean()
    min_hu = np.interp(aerated_fraction, _AERATED_FRACTION, _MIN_LUNG_HU)
    min_fraction = np.interp(half_x + half_y, _WIDTH_MM, _MIN_AERATED_FRACTION)
    return bool(aerated_fraction >= min_fraction and np.percentile(hu[interior], 25) > min_hu)
