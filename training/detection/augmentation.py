"""Random geometry, anatomy and acquisition for a batch of patches `[n, z, y, x]`."""

import math

import torch
from torch import Tensor
from torch.nn import functional

LUNG_HU = -850.0


def draw_uniform(count: int, low: float, high: float) -> Tensor:
    """Return one value per patch, shape `[count, 1, 1, 1]`."""
    return torch.empty(count, 1, 1, 1).uniform_(low, high)


def draw_flags(count: int, probability: float) -> Tensor:
    return draw_uniform(count, 0, 1) < probability


def draw_field(count: int, size: int, cell_count: int) -> Tensor:
    """Return smooth noise `[count, size, size, size]`, with a deviation of about 0.6."""
    noise = torch.randn(count, 1, cell_count, cell_count, cell_count)
    return functional.interpolate(noise, size, mode="trilinear")[:, 0]


def draw_transforms(count: int, free_probability: float) -> Tensor:
    """Return `[count, 3, 3]`: flips, a slight stretch, and a rotation that mostly keeps z."""
    quaternions = torch.randn(count, 4)
    quaternions[:, 2:] *= torch.where(draw_flags(count, free_probability), 1.0, 0.1).view(-1, 1)
    real, imaginary = functional.normalize(quaternions).split([1, 3], dim=1)
    axes = torch.eye(3).expand(count, 3, 3)
    imaginary = imaginary[:, None].expand(count, 3, 3)
    twice_cross = 2 * torch.linalg.cross(imaginary, axes)
    rotations = axes + real[:, None] * twice_cross + torch.linalg.cross(imaginary, twice_cross)
    return rotations * torch.randn(count, 1, 3).sign() * torch.exp(0.06 * torch.randn(count, 1, 3))


def compute_grids(transforms: Tensor, size: int, origins: Tensor, warp_voxels: float) -> Tensor:
    """Return `[n, 3, z, y, x]`: each voxel's offset from `origins[n, 3]`, warped and transformed.

    `origins` are voxels from the centre of the patch.
    """
    count = len(transforms)
    axis = torch.arange(size) - (size - 1) / 2
    offsets = torch.stack(torch.meshgrid(axis, axis, axis, indexing="ij"))
    warp = warp_voxels * draw_field(3 * count, size, size // 8).view(count, 3, size, size, size)
    offsets = offsets + warp - origins.view(count, 3, 1, 1, 1)
    return (transforms @ offsets.flatten(2)).view_as(offsets)


def vary_tissue(hu: Tensor) -> Tensor:
    """Vary inflation, emphysema, dependent density and contrast enhancement."""
    count, size = hu.shape[:2]
    aeration = (hu / LUNG_HU).clamp(0, 1)
    shift_hu = draw_uniform(count, -70, 70) + draw_flags(count, 0.15) * draw_uniform(count, 0, 180)
    shift_hu = shift_hu + draw_flags(count, 0.3) * draw_uniform(count, 0, 70) * draw_field(
        count, size, 3
    )
    enhancement = (hu - 60).clamp(0, 200) * draw_uniform(count, -0.6, 0.8)
    return hu + aeration * shift_hu + enhancement + draw_uniform(count, -30, 30)


def simulate_acquisition(hu: Tensor, voxel_mm: float) -> Tensor:
    """Add noise, a soft or sharp kernel, and slices of up to 5 mm along one axis."""
    count, size = hu.shape[:2]
    noise_hu = 80 * draw_uniform(count, 0, 1) ** 3 / math.sqrt(voxel_mm)
    hu = hu + noise_hu * torch.randn_like(hu)
    positions = torch.arange(size).float()
    identity = torch.eye(size)
    distances = positions[:, None] - positions
    blur = functional.normalize(torch.exp(-((distances * voxel_mm) ** 2) / 2), p=1, dim=1)
    amounts = draw_flags(count, 0.7) * draw_uniform(count, -1.0, 0.9)  # negative sharpens
    kernels = identity + amounts[:, 0] * (blur - identity)

    thickness = (draw_uniform(count, 1.5, 5.0)[:, 0] / voxel_mm).clamp(min=1)
    slice_positions = (positions[:, None] - torch.rand(count, 1, 1)) * thickness
    slice_distances = (slice_positions - positions).abs()
    average = functional.normalize(((thickness + 1) / 2 - slice_distances).clamp(0, 1), p=1, dim=2)
    weights = (1 - slice_distances / thickness).clamp(min=0) * average.sum(2, keepdim=True)
    thick = functional.normalize(weights.mT, p=1, dim=2) @ average
    is_thick = draw_flags(count, 0.3)[:, 0]
    is_axial = draw_flags(count, 0.9)[:, 0]
    along_z = torch.where(is_thick & is_axial, thick, (identity + kernels) / 2)
    along_y = torch.where(is_thick & ~is_axial, thick, kernels)
    hu = (along_z @ hu.flatten(2)).view_as(hu)
    return along_y[:, None] @ hu @ kernels.mT[:, None]
