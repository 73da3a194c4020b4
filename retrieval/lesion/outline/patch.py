"""The outline network's input: a cube of CT, scaled to the lesion, and the mark within it."""

from dataclasses import dataclass
from math import log

import numpy as np
from numpy.typing import NDArray

from retrieval.geometry import Box, Volume, build_grid_affine
from retrieval.lesion.sampling import sample_box
from retrieval.metrics import FloatArray

PATCH_SIZE = 24
"""Voxels along each side."""
MARK_SIGMA_VOXELS = 1.3
MAX_EDGE_POINTS = 16
CLICK_WIDTH_MM = 36.0
"""The width of the first patch around a click, which says nothing about size."""

_WIDTH_RATIO, _CENTRE_STEP_VOXELS = 1.2, 1.5
_OVERSAMPLING_STEP_MM = 1.6  # larger voxels average eight samples, which lowers noise


def compute_patch_width_mm[Extent: (float, FloatArray)](extent_mm: Extent) -> Extent:
    """Return the width of the patch for a lesion whose box's longest side is `extent_mm`."""
    return 12.0 + 1.35 * extent_mm


@dataclass(frozen=True, eq=False)
class Patch:
    """A cube along the patient's axes, indexed `[z, y, x]`."""

    centre_mm: FloatArray
    width_mm: float

    @property
    def step_mm(self) -> float:
        return self.width_mm / PATCH_SIZE

    @property
    def box(self) -> Box:
        return Box(self.centre_mm, self.centre_mm).padded(self.width_mm / 2)

    @property
    def affine(self) -> FloatArray:
        return build_grid_affine(self.centre_mm, self.step_mm, PATCH_SIZE)

    def quantise(self) -> Patch:
        """Return the nearest patch of a fixed lattice, so that similar patches become equal."""
        width_mm = _WIDTH_RATIO ** round(log(self.width_mm, _WIDTH_RATIO))
        step_mm = _CENTRE_STEP_VOXELS * width_mm / PATCH_SIZE
        return Patch(step_mm * np.round(self.centre_mm / step_mm), width_mm)

    def build_input(
        self, volume: Volume, clicks_mm: FloatArray, edge_points_mm: FloatArray
    ) -> NDArray[np.float32]:
        """Return four channels: HU, clicks, points on the lesion's edge, and the width in mm."""
        if self.step_mm > _OVERSAMPLING_STEP_MM:
            hu = sample_box(volume, self.box, [2 * PATCH_SIZE] * 3, extend=True)
            hu = hu[::2] + hu[1::2]
            hu = hu[:, ::2] + hu[:, 1::2]
            hu = (hu[..., ::2] + hu[..., 1::2]) / 8
        else:
            hu = sample_box(volume, self.box, [PATCH_SIZE] * 3, extend=True)
        marks = self._render_points(clicks_mm), self._render_points(edge_points_mm)
        return np.stack([hu, *marks, np.full_like(hu, self.width_mm)])

    def _render_points(self, points_mm: FloatArray) -> NDArray[np.float32]:
        """Return the maximum of a Gaussian around each point."""
        channel = np.zeros([PATCH_SIZE] * 3, dtype=np.float32)
        for indices in Volume(channel, self.affine).to_indices(points_mm):
            offsets = (np.arange(PATCH_SIZE) - indices[:, None]) / MARK_SIGMA_VOXELS
            # The lower bound keeps denormal numbers, which are slow, out of the network.
            z, y, x = np.exp(np.maximum(-(offsets**2) / 2, -20)).astype(np.float32)
            np.maximum(channel, z[:, None, None] * y[:, None] * x, out=channel)
        return channel
