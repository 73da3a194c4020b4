"""The detector's three networks, and the output format that they share.

Each is fully convolutional. It maps HU `[1, 1, z, y, x]` to `[1, 7, z / 2, y / 2, x / 2]`, whose
channels are `LOGIT`, `OFFSET` and `LOG_HALF_WIDTH`.
"""

from dataclasses import dataclass
from math import inf

OUTPUT_STRIDE = 2
SHAPE_MULTIPLE = 8
"""Each side of an input is a multiple of this."""

LOGIT = 0
"""The logit that the output cell lies at the centre of a lesion."""
OFFSET = slice(1, 4)
"""From the cell to the centre of the lesion's box along z, y and x, in half-widths of the box."""
LOG_HALF_WIDTH = slice(4, 7)
"""The logarithm of the box's half-widths along z, y and x, in input voxels."""


@dataclass(frozen=True)
class Stage:
    network_name: str
    voxel_mm: float
    patch_size: int
    """The side of a training patch, in voxels."""
    max_width_voxels: float = inf
    """A patch around a wider lesion has larger voxels, so that the lesion has this width."""


PROPOSAL = Stage("nodule_proposal", 1.25, 32)
"""A small network that scans the lungs for candidates."""
VERIFICATION = Stage("nodule_verification", 1.0, 24, max_width_voxels=12)
"""A network that scores mirror images of one patch around each candidate."""
MASS = Stage("mass_detection", 5.5, 24)
"""A network that scans the chest for masses, then scores mirror images of each."""

STAGES = (PROPOSAL, VERIFICATION, MASS)
