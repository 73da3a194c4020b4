"""Simulated readers: the patch and the mark that each kind of prompt gives the network."""

from dataclasses import dataclass
from math import pi

import torch
from torch import Tensor

from retrieval.lesion.outline.patch import (
    CLICK_WIDTH_MM,
    MARK_SIGMA_VOXELS,
    MAX_EDGE_POINTS,
    PATCH_SIZE,
    compute_patch_width_mm,
)
from training.outline.fields import blur_patches, draw_flags, draw_log_uniform, draw_uniform


@dataclass(frozen=True)
class Framing:
    """Each patch's kind of mark, its width, and its centre's offset from the lesion's.

    A patch with neither a click nor edge points is centred on the lesion.
    """

    has_click: Tensor
    has_edge: Tensor
    width_mm: Tensor
    shift_mm: Tensor


def draw_framing(extent_mm: Tensor) -> Framing:
    count = len(extent_mm)
    kind = draw_uniform(count, 0, 1)
    has_click, has_edge = kind < 0.3, kind > 0.67
    # A varying width keeps the network from reading the lesion's size off the patch.
    width_mm = compute_patch_width_mm(extent_mm) * draw_log_uniform(count, 0.82, 1.25)
    click_width_mm = CLICK_WIDTH_MM * draw_log_uniform(count, 0.9, 1.1)
    # A click's patch is widened in steps until the lesion fits.
    click_width_mm *= (width_mm / click_width_mm).clamp(min=1) ** draw_uniform(count, 0, 1)
    width_mm = torch.where(has_click & draw_flags(count, 0.75), click_width_mm, width_mm)
    deviation_mm = extent_mm.minimum(width_mm) * (0.04 + 0.13 * has_click + 0.02 * has_edge)
    shift_mm = torch.randn(count, 1, 1, 1, 3) * deviation_mm[..., None]
    return Framing(has_click, has_edge, width_mm, shift_mm)


def render_marks(masks: Tensor, framing: Framing) -> tuple[Tensor, Tensor]:
    """Return the click channel and the edge channel for `masks[patch, z, y, x]`."""
    clicks = _render_points(_draw_clicks(masks)) * framing.has_click
    return clicks, _render_points(_draw_edge_points(masks, framing.width_mm)) * framing.has_edge


def _draw_clicks(masks: Tensor) -> Tensor:
    """Return a voxel of each mask, more often a deep one near the patch's centre."""
    count = len(masks)
    depth = blur_patches(masks, draw_uniform(count, 0.7, 2))
    centre = torch.full((count, 1, 3), (PATCH_SIZE - 1) / 2)
    proximity = _render_points(centre, sigma_voxels=1.8) + 0.03 * draw_flags(count, 0.4)
    weights = (masks * depth ** draw_uniform(count, 0, 2) + 1e-9) * proximity
    indices = (weights / torch.empty_like(weights).exponential_()).flatten(1).argmax(1)
    voxels = [indices // PATCH_SIZE**2, indices // PATCH_SIZE % PATCH_SIZE, indices % PATCH_SIZE]
    return torch.stack(voxels, -1)[:, None] + torch.rand(count, 1, 3) - 0.5


def _draw_edge_points(masks: Tensor, width_mm: Tensor) -> Tensor:
    """Return a long axis, two axes or an outline on a large slice, mostly an axial one."""
    count, patches = len(masks), torch.arange(len(masks))
    is_coronal = draw_flags(count, 0.12)
    masks = torch.where(is_coronal, masks.transpose(1, 2), masks)
    areas = masks.sum((2, 3))
    is_careless = draw_flags(count, 0.35)[:, 0, 0]
    noise = torch.rand_like(areas) * (0.03 + 0.4 * is_careless)
    slice_indices = (areas * (1 + noise)).argmax(1)

    steps = torch.arange(PATCH_SIZE).float()
    pixels = torch.cartesian_prod(steps, steps)
    angles = (torch.arange(MAX_EDGE_POINTS) + torch.rand(count, 1)) * 2 * pi / MAX_EDGE_POINTS
    directions = torch.stack([angles.cos(), angles.sin()], -1)
    is_outside = masks[patches, slice_indices].flatten(1)[:, None] < 0.5
    supports, pixel_indices = (directions @ pixels.T - 1e3 * is_outside).max(-1)
    points = pixels[pixel_indices] + 0.3 * directions

    half = MAX_EDGE_POINTS // 2
    widths = supports[:, :half] + supports[:, half:]
    first = (widths * (1 + 0.25 * is_careless * torch.rand_like(widths))).argmax(1, keepdim=True)
    kind = torch.rand(count, 1)
    stride = torch.where(kind < 0.7, half, torch.where(kind < 0.85, half // 2, 1))
    points = points + torch.randn_like(points) * (
        0.25 * PATCH_SIZE / width_mm[:, 0] + (is_careless * torch.rand(count, 1) * 1.2)[..., None]
    )
    selected = (first + stride * torch.arange(MAX_EDGE_POINTS)) % MAX_EDGE_POINTS
    depths = slice_indices[:, None, None] + torch.rand(count, 1, 1) - 0.5
    points = torch.cat([depths.expand(-1, MAX_EDGE_POINTS, 1), points], -1)
    points = points[patches[:, None], selected]
    swapped = torch.stack([points[..., 1], points[..., 0], points[..., 2]], -1)
    return torch.where(is_coronal[:, 0], swapped, points)


def _render_points(points: Tensor, sigma_voxels: float = MARK_SIGMA_VOXELS) -> Tensor:
    """Return the maximum of a Gaussian around each of `points[patch, point, axis]`."""
    offsets = (torch.arange(PATCH_SIZE) - points[..., None]) / sigma_voxels
    z, y, x = (-(offsets**2) / 2).exp().unbind(2)
    return (z[..., None, None] * (y[..., None] * x[:, :, None])[:, :, None]).amax(1)
