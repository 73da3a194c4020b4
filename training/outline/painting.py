"""Synthetic lesions painted into real scans: lung masses, and tumours outside the lung."""

from collections.abc import Sequence
from math import pi

import numpy as np
import torch
from torch import Tensor

from retrieval.lesion.outline.patch import PATCH_SIZE
from training.outline import fields
from training.outline.fields import draw_flags, draw_log_uniform, draw_smooth_field, draw_uniform
from training.outline.marks import Framing, draw_framing, render_marks

SCAN_SPACING_MM = 3.0
LUNG_LABELS, LIVER_LABEL = (1, 2, 3, 4, 5), 6

_SITES = {  # name: the labels of `organs/classes.csv`, and the fraction of patches
    "lung": (LUNG_LABELS, 0.24),
    "liver": ((LIVER_LABEL,), 0.3),
    "kidney": ((7,), 0.14),
    "other organ": ((8, 9, 10), 0.06),
    "bone": ((14,), 0.04),
    "soft tissue": ((0, 17), 0.19),
    "air": ((0, 16), 0.03),
}
_CENTRES_PER_SITE = 500  # in each scan


class LesionPainter:
    """`scans` are arrays `[HU or organ label, z, y, x]` at `SCAN_SPACING_MM`."""

    def __init__(self, scans: Sequence[np.ndarray]) -> None:
        self._stack = fields.VolumeStack(
            [np.stack([hu, np.isin(ids, LUNG_LABELS), ids == LIVER_LABEL]) for hu, ids in scans]
        )
        rows, random = [], np.random.default_rng(0)
        for scan_index, (hu, labels) in enumerate(scans):
            for site_index, (site, (site_labels, _)) in enumerate(_SITES.items()):
                is_candidate = np.isin(labels, site_labels)
                if site != "lung":
                    is_candidate &= hu < -950 if site == "air" else hu > -150
                if len(voxels := np.argwhere(is_candidate)) > _CENTRES_PER_SITE:
                    centres = random.choice(voxels, _CENTRES_PER_SITE)
                    rows += [(scan_index, site_index, *centre) for centre in centres.tolist()]
        self._centres = torch.tensor(rows)
        fractions = torch.tensor([fraction for _, fraction in _SITES.values()])
        sites = self._centres[:, 1]
        self._weights = fractions[sites] / sites.bincount()[sites]

    def draw_batch(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the network's inputs, the target masks, and which voxels lie inside the scan."""
        rows = self._centres[torch.multinomial(self._weights, count, replacement=True)]
        at_site = {site: rows[:, 1, None, None, None] == i for i, site in enumerate(_SITES)}
        is_phantom = draw_flags(count, 0.14) & ~at_site["air"]
        in_lung = at_site["lung"] & ~is_phantom
        extent_mm = torch.where(
            in_lung, draw_log_uniform(count, 24, 130), draw_log_uniform(count, 8, 130)
        )
        extent_mm = torch.where(is_phantom, draw_log_uniform(count, 4, 80), extent_mm)
        framing = draw_framing(extent_mm)
        offsets_mm = fields.build_offsets() * framing.width_mm[..., None] + framing.shift_mm
        radii = _draw_shapes(offsets_mm / extent_mm[..., None] * 2, is_phantom)

        # The scans are too coarse for small lesions, so they are shrunk around those.
        zoom = (extent_mm / draw_uniform(count, 22, 45)).clamp(max=1)
        is_confined = (in_lung | at_site["liver"] & draw_flags(count, 0.7)) & ~is_phantom
        is_negative = at_site["air"] | (
            framing.has_click & (at_site["liver"] | is_phantom) & draw_flags(count, 0.15)
        )
        mass_effect = draw_uniform(count, 0, 1) * ~is_negative * (1 - 0.7 * is_confined)
        compression = (1 - mass_effect / radii.clamp(min=1) ** 3) ** (1 / 3)
        matrices = fields.draw_rotations(count, max_tilt=0.3) / (zoom[:, 0] * SCAN_SPACING_MM)
        coordinates = fields.transform_offsets(offsets_mm * compression[..., None], matrices)
        hu, lung, liver = self._stack.sample(
            rows[:, 0], coordinates + rows[:, None, None, None, 2:]
        )
        phantom_hu = torch.where(
            draw_flags(count, 0.6), draw_uniform(count, -1000, -750), draw_uniform(count, -100, 130)
        )
        hu = torch.where(is_phantom, phantom_hu, hu)

        voxel_mm = framing.width_mm / PATCH_SIZE
        depth_voxels = (1 - radii) * extent_mm / 2.4 / voxel_mm
        organ = fields.blur_patches(torch.where(in_lung, lung, liver), 2 * zoom / voxel_mm)
        unconfined = (depth_voxels + 0.5).clamp(0, 1)
        masks = unconfined * torch.where(is_confined, (4 * organ - 1.5).clamp(0, 1), 1)
        # In the lung, paint also fills the partial volume between a mass and the chest wall.
        painted = torch.where(in_lung, unconfined * (6 * organ).clamp(0, 1) * (hu < 100), masks)
        lesion_hu = _draw_lesion_hu(hu, masks, radii, at_site["liver"], is_phantom)
        softness = draw_uniform(count, 0.2, 0.9) * torch.where(in_lung | is_phantom, 0.6, 1)
        alpha = fields.blur_patches(painted.maximum(masks), softness) * ~is_negative
        hu = _simulate_acquisition(torch.lerp(hu, lesion_hu, alpha), framing, is_phantom)
        inputs = torch.stack([hu, *render_marks(masks, framing), framing.width_mm.expand_as(hu)], 1)
        return inputs, masks * ~is_negative, torch.ones_like(masks, dtype=torch.bool)


def _draw_shapes(offsets: Tensor, is_phantom: Tensor) -> Tensor:
    """Return a field that is under 1 inside a lobulated ellipsoid with a long semi-axis of 1."""
    count = len(offsets)
    is_regular = is_phantom & draw_flags(count, 0.6)
    shortening = 0.45 * torch.rand(count, 3, 1) * ~(is_regular & draw_flags(count, 0.5))[:, 0]
    semi_axes = 1 - shortening + shortening.amin(1, keepdim=True)
    matrices = fields.draw_rotations(count, max_tilt=pi).mT / semi_axes
    radii = fields.transform_offsets(offsets, matrices).norm(dim=-1)
    roughness = draw_smooth_field(count, 6) * draw_uniform(count, 0.02, 0.17)
    roughness += draw_smooth_field(count, 13) * draw_uniform(count, 0, 0.08)
    return radii * (roughness * ~is_regular).exp()


def _draw_lesion_hu(
    hu: Tensor, masks: Tensor, radii: Tensor, in_liver: Tensor, is_phantom: Tensor
) -> Tensor:
    """Return the lesion's HU at every voxel: a level, texture, necrosis and a rim."""
    count = len(hu)
    host_hu = (hu * masks).sum((1, 2, 3), True) / masks.sum((1, 2, 3), True).clamp(min=1e-3)
    contrast = draw_log_uniform(count, 14, 110) * (2 * draw_flags(count, 0.3) - 1)
    in_tissue = (in_liver | is_phantom | draw_flags(count, 0.3)) & (host_hu > -20)
    level = torch.where(in_tissue, host_hu + contrast, draw_uniform(count, 0, 1) ** 2 * 150 + 5)
    in_air = host_hu < -500
    level = torch.where(in_air, draw_uniform(count, -20, 90), level)
    is_subsolid = in_air & draw_flags(count, 0.15)
    level = torch.where(is_subsolid, host_hu + draw_uniform(count, 150, 600), level)
    level += 600 * draw_flags(count, 0.03) * draw_uniform(count, 0.2, 1)

    amplitude = (level - host_hu).abs().clamp(20, 70) * ~(is_phantom & draw_flags(count, 0.7))
    texture = draw_smooth_field(count, 8) * draw_uniform(count, 0, 0.35)
    texture += draw_smooth_field(count, 18) * draw_uniform(count, 0, 0.3)
    core = torch.sigmoid(10 * (draw_uniform(count, 0.3, 0.9) - radii + 0.6 * texture))
    texture -= core * draw_flags(count, 0.35) * draw_uniform(count, -0.3, 1)
    rim = torch.exp(-(((radii - 0.95) / 0.08) ** 2)) * (1 + 0.5 * draw_smooth_field(count, 5))
    texture += rim * draw_flags(count, 0.3) * draw_uniform(count, -0.8, 0.8)
    has_cavity = in_air & ~is_phantom & draw_flags(count, 0.1)
    return level + amplitude * texture - 900 * core * has_cavity * (radii < 0.8)


def _simulate_acquisition(hu: Tensor, framing: Framing, is_phantom: Tensor) -> Tensor:
    count = len(hu)
    thickness_mm = draw_uniform(count, 1, 7.5) * draw_flags(count, 0.6)
    thickness_voxels = (thickness_mm * PATCH_SIZE / framing.width_mm).clamp(max=5)
    noise = fields.blur_patches(torch.randn_like(hu), draw_uniform(count, 0.1, 0.8))
    noise = fields.thicken_slices(noise, thickness_voxels)
    noise_hu = draw_log_uniform(count, 3, 20) * ~(is_phantom & draw_flags(count, 0.3))
    noise *= noise_hu / noise.std((1, 2, 3), keepdim=True)
    return (fields.thicken_slices(hu, thickness_voxels) + noise).clamp(min=-1000)
