"""Boxes and volumes in patient millimetres (LPS: +x left, +y posterior, +z superior)."""

from dataclasses import dataclass
from itertools import product
from math import dist, isfinite, prod
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from retrieval.errors import InputError

type Point = tuple[float, float, float]

MAX_VOXELS = 2**30  # 4,096 slices of 512 × 512, or 1,024 of 1,024 × 1,024


def to_point(values: ArrayLike) -> Point:
    """Return `values` as three floats. Raises `InputError` unless they are three finite numbers."""
    numbers = np.asarray(values, dtype=np.float64).ravel().tolist()
    if len(numbers) != 3 or not all(map(isfinite, numbers)):
        raise InputError(f"a point needs three finite numbers, not {numbers}")
    return numbers[0], numbers[1], numbers[2]


def build_grid_affine(
    centre_mm: ArrayLike, step_mm: ArrayLike, shape: ArrayLike
) -> NDArray[np.float64]:
    """Return the affine of a grid along the patient's axes, around `centre_mm` (x, y, z).

    `step_mm` and `shape` are one number, or one each for z, y and x.
    """
    affine = np.eye(4)
    affine[:3, :3] = np.diag(np.broadcast_to(step_mm, 3))[::-1]
    affine[:3, 3] = centre_mm - affine[:3, :3] @ ((np.broadcast_to(shape, 3) - 1) / 2)
    return affine


@dataclass(frozen=True, init=False)
class Box:
    """An axis-aligned box from `low` to `high`, each x, y, z in patient mm."""

    low: Point
    high: Point

    def __init__(self, low: ArrayLike, high: ArrayLike) -> None:
        object.__setattr__(self, "low", to_point(low))
        object.__setattr__(self, "high", to_point(high))
        if min(self.widths) < 0:
            raise InputError(f"the box's low corner exceeds its high corner: {self}")

    @classmethod
    def from_points(cls, points: ArrayLike) -> Self:
        """Return the smallest box that holds `points`, shape (n, 3)."""
        points = np.asarray(points)
        return cls(points.min(axis=0), points.max(axis=0))

    @property
    def widths(self) -> Point:
        (x0, y0, z0), (x1, y1, z1) = self.low, self.high
        return x1 - x0, y1 - y0, z1 - z0

    @property
    def centre(self) -> Point:
        (x0, y0, z0), (x1, y1, z1) = self.low, self.high
        return (x0 + x1) / 2, (y0 + y1) / 2, (z0 + z1) / 2

    @property
    def diagonal(self) -> float:
        return dist(self.low, self.high)

    @property
    def corners(self) -> NDArray[np.float64]:
        """The eight corners, shape (8, 3)."""
        return np.array(list(product(*zip(self.low, self.high, strict=True))))

    def padded(self, margin_mm: ArrayLike) -> Box:
        """Return the box with each face moved outwards; one margin, or one per axis."""
        return Box(np.subtract(self.low, margin_mm), np.add(self.high, margin_mm))

    def compute_intersection_mm3(self, other: Box) -> float:
        """Return the volume of the intersection with `other`."""
        volume_mm3 = 1.0
        for low, high, other_low, other_high in zip(
            self.low, self.high, other.low, other.high, strict=True
        ):
            if (width_mm := min(high, other_high) - max(low, other_low)) <= 0:
                return 0.0
            volume_mm3 *= width_mm
        return volume_mm3

    def iou(self, other: Box) -> float:
        """Return intersection over union; 0 where neither box has a volume."""
        if not (intersection := self.compute_intersection_mm3(other)):
            return 0.0
        return intersection / (prod(self.widths) + prod(other.widths) - intersection)


@dataclass(frozen=True, eq=False, init=False)
class Volume:
    """`voxels[slice, row, column]`, in HU or SUVbw.

    `affine` (4×4) takes the indices (slice, row, column, 1) of a voxel's centre to patient mm.
    """

    voxels: NDArray[Any]
    affine: NDArray[np.float64]

    def __init__(self, voxels: ArrayLike, affine: ArrayLike) -> None:
        voxels, affine = np.asarray(voxels), np.asarray(affine, dtype=np.float64)
        if voxels.ndim != 3 or not voxels.size:
            raise InputError(f"voxels must be [slice, row, column], not of shape {voxels.shape}")
        if voxels.dtype.kind not in "biuf":
            raise InputError(f"voxels must be real numbers, not {voxels.dtype}")
        if affine.shape != (4, 4) or not np.isfinite(affine).all():
            raise InputError("the affine must be a 4×4 matrix of finite numbers")
        if affine[3, :3].any():
            raise InputError("the affine's last row must be 0, 0, 0, 1: is it transposed?")
        if not np.linalg.det(affine[:3, :3]):
            raise InputError("the affine is singular: its voxels have no size")
        object.__setattr__(self, "voxels", voxels)
        object.__setattr__(self, "affine", affine)

    @property
    def spacing(self) -> NDArray[np.float64]:
        """The step in mm from one slice, row and column to the next."""
        return np.asarray(np.linalg.norm(self.affine[:3, :3], axis=0))

    @property
    def bounds(self) -> Box:
        """The smallest box around the voxels' outer faces."""
        indices = Box((-0.5, -0.5, -0.5), np.subtract(self.voxels.shape, 0.5))
        return Box.from_points(self.to_mm(indices.corners))

    def to_mm(self, indices: ArrayLike) -> NDArray[np.float64]:
        """Turn (slice, row, column) indices, shape (..., 3), into patient mm."""
        return np.asarray(np.asarray(indices) @ self.affine[:3, :3].T + self.affine[:3, 3])

    def to_indices(self, points_mm: ArrayLike) -> NDArray[np.float64]:
        """Turn patient mm, shape (..., 3), into fractional (slice, row, column) indices."""
        offsets = np.asarray(points_mm) - self.affine[:3, 3]
        return np.asarray(offsets @ np.linalg.inv(self.affine[:3, :3]).T)

    def find_nearest_voxels(self, points_mm: ArrayLike) -> NDArray[np.intp]:
        """Return the indices of the voxel at each point, omitting points outside the volume."""
        indices = np.floor(self.to_indices(points_mm) + 0.5).astype(np.intp)
        return np.asarray(indices[((indices >= 0) & (indices < self.voxels.shape)).all(axis=1)])

    def crop(self, box: Box) -> Volume:
        """Return a view of every voxel that interpolating inside `box` would touch."""
        indices = self.to_indices(box.corners)
        shape = np.array(self.voxels.shape)
        if (indices.max(axis=0) < -0.5).any() or (indices.min(axis=0) > shape - 0.5).any():
            raise InputError("the box lies outside the scan")
        start = np.clip(np.floor(indices.min(axis=0)), 0, shape - 1).astype(int)
        stop = np.clip(np.ceil(indices.max(axis=0)), 0, shape - 1).astype(int) + 1
        return self.crop_indices(start, stop)

    def crop_indices(self, start: NDArray[Any], stop: NDArray[Any]) -> Volume:
        """Return a view of `voxels[start:stop]`, with one bound per axis."""
        affine = self.affine.copy()
        affine[:3, 3] = self.to_mm(start)
        return Volume(self.voxels[tuple(map(slice, start, stop, strict=True))], affine)


def select_thinned_indices(step_mm: float, max_step_mm: float, anchor_index: int) -> slice:
    """Select every n-th slice, with `anchor_index`, at the widest step up to `max_step_mm`."""
    stride = max(1, int(max_step_mm / step_mm + 0.01))
    return slice(anchor_index % stride, None, stride)


def crop_mask(mask: Volume) -> Volume:
    """Return the positive voxels of `mask` as booleans, cropped to their bounding box."""
    is_inside = mask.voxels > 0
    if not is_inside.any():
        raise InputError("the mask is empty")
    occupied = [np.flatnonzero(is_inside.any(axis=axes)) for axes in ((1, 2), (0, 2), (0, 1))]
    start, stop = np.array([(indices[0], indices[-1] + 1) for indices in occupied]).T
    cropped = mask.crop_indices(start, stop)
    return Volume(cropped.voxels > 0, cropped.affine)
