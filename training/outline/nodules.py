"""Augmented patches of real lung nodules."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from retrieval.lesion.outline.patch import PATCH_SIZE
from training.outline import fields
from training.outline.fields import draw_flags, draw_log_uniform, draw_uniform
from training.outline.marks import draw_framing, render_marks

_MAX_LUNG_HU = -700
_MAX_SUBSOLID_HU = -520


class NoduleSampler:
    """`cubes` are arrays `[HU or mask, z, y, x]` at 1 mm, each with one nodule masked."""

    def __init__(self, cubes: Sequence[np.ndarray]) -> None:
        self._stack = fields.VolumeStack(cubes)
        voxels = [np.argwhere(cube[1]) for cube in cubes]
        self._lows = torch.tensor(np.array([v.min(axis=0) for v in voxels])).float()
        self._highs = torch.tensor(np.array([v.max(axis=0) for v in voxels])).float()
        self._centres = torch.tensor(np.array([v.mean(axis=0) for v in voxels])).float()
        self._extents_mm = (self._highs - self._lows).amax(1) + 1
        # Large and subsolid nodules are rare, so they are drawn more often.
        is_subsolid = [cube[0][cube[1] > 0].mean() < _MAX_SUBSOLID_HU for cube in cubes]
        self._weights = self._extents_mm.sqrt() * (1 + 0.7 * torch.tensor(np.array(is_subsolid)))

    def draw_batch(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the network's inputs, the target masks, and which voxels lie inside the scan."""
        indices = torch.multinomial(self._weights, count, replacement=True)
        extent_mm = self._extents_mm[indices, None, None, None]
        # Large nodules are also magnified, to stand in for masses.
        zoom = draw_log_uniform(count, 0.85, 1.2)
        zoom *= 1 + (extent_mm > 20) * draw_flags(count, 0.2) * draw_uniform(count, 0, 2)
        framing = draw_framing(extent_mm * zoom)
        offsets = fields.build_offsets() * framing.width_mm[..., None] + framing.shift_mm
        stretch = 1 + 0.07 * torch.randn(count, 1, 3)
        matrices = fields.draw_rotations(count, max_tilt=0.4) * stretch / zoom[:, 0]
        coordinates = fields.transform_offsets(offsets, matrices)
        coordinates += self._centres[indices, None, None, None]
        masks = self._stack.sample(indices, coordinates)[1]
        masks = masks * self._find_scanned(indices, coordinates)
        marks = render_marks(masks, framing)

        # Moving the image away from the mark gives a mark in normal lung, whose target is empty.
        jumps = torch.nn.functional.normalize(torch.randn(count, 1, 1, 1, 3), dim=-1)
        is_negative = (framing.has_click | framing.has_edge) & (extent_mm < 12)
        is_negative &= draw_flags(count, 0.15)
        moved = coordinates + jumps * (extent_mm / 2 + 10)[..., None]
        moved_hu = self._stack.sample(indices, moved)[0]
        marked = torch.where(framing.has_click, marks[0] > 0.6, masks > 0.5)
        marked_hu = (moved_hu * marked).sum((1, 2, 3), True) / marked.sum((1, 2, 3), True)
        is_negative &= marked_hu < _MAX_LUNG_HU
        coordinates = torch.where(is_negative[..., None], moved, coordinates)

        cropped = self._crop_coordinates(indices, coordinates, ~is_negative)
        hu = _augment_hu(self._stack.sample(indices, cropped)[0], framing.width_mm)
        is_scanned = self._find_scanned(indices, coordinates)
        is_scanned &= (cropped - coordinates).abs().amax(-1) <= 0.5
        inputs = torch.stack([hu, *marks, framing.width_mm.expand_as(hu)], 1)
        return inputs, masks * ~is_negative, is_scanned

    def _find_scanned(self, indices: Tensor, coordinates: Tensor) -> Tensor:
        shapes = self._stack.shapes[indices, None, None, None]
        return ((coordinates >= -0.5) & (coordinates <= shapes - 0.5)).all(-1)

    def _crop_coordinates(self, indices: Tensor, coordinates: Tensor, may_crop: Tensor) -> Tensor:
        """End some scans near the nodule, so that a cube's faces do not reveal its centre."""
        count = len(indices)
        is_cropped = (may_crop & draw_flags(count, 0.3))[..., None]
        margins = 20 * torch.rand(2, count, 1, 1, 1, 3) ** 2 + 100 * ~is_cropped
        low, high = self._lows[indices, None, None, None], self._highs[indices, None, None, None]
        return coordinates.clamp(low - margins[0], high + margins[1])


def _augment_hu(hu: Tensor, width_mm: Tensor) -> Tensor:
    """Vary the kernel, noise, slice thickness and calibration."""
    count, voxels_per_mm = len(hu), PATCH_SIZE / width_mm
    detail = hu - fields.blur_patches(hu, 0.8 * voxels_per_mm)
    hu = hu + detail * draw_uniform(count, -0.8, 1.2) * draw_flags(count, 0.5)
    hu += torch.randn_like(hu) * draw_log_uniform(count, 4, 70) * draw_flags(count, 0.5)
    thickness_mm = draw_uniform(count, 1.5, 5) * draw_flags(count, 0.2)
    hu = fields.thicken_slices(hu, thickness_mm * voxels_per_mm)
    return (hu * draw_uniform(count, 0.95, 1.05) + draw_uniform(count, -30, 30)).clamp(min=-1000)
