"""The volumes that training patches are drawn from."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

HU_STEP = 8
HU_OFFSET = -1024


class Label(IntEnum):
    BACKGROUND = 0
    LUNG = 1
    IGNORED = 2
    """A lesion other than the target, or its surroundings."""
    TARGET = 3


class SourceKind(IntEnum):
    CUBE = 0
    """One outlined nodule with its surroundings."""
    SCAN = 1
    """A chest at 1 mm in plane."""
    COARSE_SCAN = 2
    """A chest at 3 mm."""
    SHAPE = 3
    """The mask of a mass, without an image."""


@dataclass(frozen=True, eq=False)
class Source:
    """`levels` and `labels` are `[z, y, x]`. HU is `HU_OFFSET + HU_STEP * levels`."""

    kind: SourceKind
    patient_id: str
    levels: NDArray[np.uint8]
    labels: NDArray[np.uint8]
    spacing_mm: tuple[float, float, float]
    is_subsolid: bool = False
