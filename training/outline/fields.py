"""Batched random numbers, coordinates and filters for patches, on PyTorch's default device."""

from collections.abc import Sequence
from math import log, pi

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from retrieval.lesion.outline.patch import PATCH_SIZE


def draw_uniform(count: int, low: float, high: float) -> Tensor:
    """Return one number per patch, shaped to broadcast over `[patch, z, y, x]`."""
    return torch.empty(count, 1, 1, 1).uniform_(low, high)


def draw_log_uniform(count: int, low: float, high: float) -> Tensor:
    return draw_uniform(count, log(low), log(high)).exp()


def draw_flags(count: int, probability: float) -> Tensor:
    return draw_uniform(count, 0, 1) < probability


def draw_smooth_field(count: int, knot_count: int) -> Tensor:
    """Return Gaussian noise of about unit deviation, interpolated between knots on each axis."""
    knots = 1.6 * torch.randn(count, 1, *[knot_count] * 3)
    return functional.interpolate(knots, [PATCH_SIZE] * 3, mode="trilinear")[:, 0]


def draw_rotations(count: int, max_tilt: float) -> Tensor:
    """Return matrices for (z, y, x): any rotation about z, a tilt in radians, and flips."""
    angles = torch.empty(count, 3).uniform_(-1, 1)
    tilt = max_tilt * angles[:, 0] * (angles[:, 1] > 0)
    spin = pi * angles[:, 2]
    matrices = torch.eye(3).repeat(2, count, 1, 1)
    for matrix, angle, first in zip(matrices, (tilt, spin), (0, 1), strict=True):
        matrix[:, first, first] = matrix[:, first + 1, first + 1] = angle.cos()
        matrix[:, first, first + 1], matrix[:, first + 1, first] = -angle.sin(), angle.sin()
    return matrices[1] @ matrices[0] * torch.randn(count, 1, 3).sign()


def build_offsets() -> Tensor:
    """Return each voxel's (z, y, x) from the patch's centre in widths, shape (1, z, y, x, 3)."""
    steps = (torch.arange(PATCH_SIZE) + 0.5) / PATCH_SIZE - 0.5
    return torch.stack(torch.meshgrid(steps, steps, steps, indexing="ij"), -1)[None]


def transform_offsets(offsets: Tensor, matrices: Tensor) -> Tensor:
    """Multiply each patch's `offsets` by its matrix."""
    columns = matrices[:, None, None, None].unbind(-1)
    return sum(offsets[..., axis, None] * column for axis, column in enumerate(columns))


def blur_patches(patches: Tensor, sigma_voxels: Tensor) -> Tensor:
    steps = torch.arange(PATCH_SIZE)
    weights = (-((steps[:, None] - steps) ** 2) / (2 * sigma_voxels[:, 0] ** 2 + 1e-6)).softmax(-1)
    for _ in range(3):
        patches = _filter_first_axis(patches, weights).permute(0, 2, 3, 1)
    return patches


def thicken_slices(patches: Tensor, thickness_voxels: Tensor) -> Tensor:
    """Average slabs along z and interpolate between them, as resampling thick slices does."""
    thickness = thickness_voxels[:, 0].clamp(min=1)
    steps = torch.arange(PATCH_SIZE)
    phase = torch.rand_like(thickness) * (thickness > 1)
    distances = (steps - (torch.arange(PATCH_SIZE + 2)[:, None] - phase) * thickness).abs()
    averaging = (thickness / 2 + 0.5 - distances).clamp(0, 1)
    averaging = averaging / averaging.sum(2, keepdim=True).clamp(min=1e-6)
    weights = (1 - distances / thickness).clamp(min=0).mT @ averaging
    return _filter_first_axis(patches, weights / weights.sum(2, keepdim=True))


def _filter_first_axis(patches: Tensor, weights: Tensor) -> Tensor:
    return (weights @ patches.flatten(2)).view(patches.shape)


class VolumeStack:
    """Volumes `[channel, z, y, x]` of any shapes, joined along z so that one call samples them."""

    def __init__(self, volumes: Sequence[np.ndarray]) -> None:
        self.shapes = torch.tensor([volume.shape[1:] for volume in volumes])
        self._origins = torch.zeros_like(self.shapes)
        self._origins[1:, 0] = self.shapes[:-1, 0].cumsum(0)
        self._shape = self.shapes.amax(0)
        self._shape[0] = self.shapes[:, 0].sum()
        self._voxels = torch.zeros(1, len(volumes[0]), *self._shape.tolist())
        for volume, start in zip(volumes, self._origins[:, 0].tolist(), strict=True):
            _, depth, rows, columns = volume.shape
            self._voxels[0, :, start : start + depth, :rows, :columns] = torch.tensor(volume)

    def sample(self, volume_indices: Tensor, coordinates: Tensor) -> Tensor:
        """Return `[channel, patch, z, y, x]` at voxel `coordinates`. Edges are repeated."""
        last = self.shapes[volume_indices, None, None, None] - 1
        origins = self._origins[volume_indices, None, None, None]
        grid = (coordinates.clamp(min=0).minimum(last) + origins) / (self._shape - 1) * 2 - 1
        values = functional.grid_sample(
            self._voxels, grid.flip(-1).flatten(0, 1)[None], align_corners=True
        )
        return values[0].unflatten(1, (-1, PATCH_SIZE))
