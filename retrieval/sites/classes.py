"""The site network's input grid and output classes, shared by inference and training."""

from enum import IntEnum

VOXEL_MM = 3.0

UNSCANNED_HU = -2048.0
"""The input value of a voxel outside the scan."""


class Tissue(IntEnum):
    """The network's output channels. A lesion has the class of the organ that it arises from."""

    OTHER = 0
    RIGHT_UPPER_LOBE = 1
    RIGHT_MIDDLE_LOBE = 2
    RIGHT_LOWER_LOBE = 3
    LEFT_UPPER_LOBE = 4
    LEFT_LOWER_LOBE = 5
    LIVER = 6
    RIGHT_KIDNEY = 7
    LEFT_KIDNEY = 8
    SPLEEN = 9
    HEART = 10
    GREAT_VESSEL = 11
    BONE = 12


LESION_CHANNEL = len(Tissue)
"""The last channel: the logit that a voxel belongs to a lesion, whatever its class."""

CHANNEL_COUNT = LESION_CHANNEL + 1

TISSUES_BY_SITE = {
    "lung": [
        Tissue.RIGHT_UPPER_LOBE,
        Tissue.RIGHT_MIDDLE_LOBE,
        Tissue.RIGHT_LOWER_LOBE,
        Tissue.LEFT_UPPER_LOBE,
        Tissue.LEFT_LOWER_LOBE,
    ],
    "liver": [Tissue.LIVER],
    "kidney": [Tissue.RIGHT_KIDNEY, Tissue.LEFT_KIDNEY],
    "spleen": [Tissue.SPLEEN],
    "bone": [Tissue.BONE],
}

SITES = tuple(TISSUES_BY_SITE)
"""Every site that `identify_site` can name."""
