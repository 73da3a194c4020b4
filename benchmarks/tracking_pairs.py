"""Semi-synthetic pairs: real nodules pasted into a real chest CT, and a simulated second scan."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial.transform import Rotation

from retrieval import Box, Volume
from retrieval.cases.loading import Case

VOLUME_RATIOS = {"unchanged": 1.0, "doubled": 2.0, "halved": 0.5, "removed": 0.0}
_CHANGES = ("unchanged", "doubled", "removed", "unchanged", "doubled", "removed", "halved")
_MAX_DISPLACEMENT_MM = 20.0
_MAX_ROTATION_DEGREES = 6.0
_SLICE_THICKNESSES_MM = (2.5, 2.5, 3.0, 5.0)


@dataclass(frozen=True)
class PairedLesion:
    change: str
    box: Box  # in the first scan
    centre_mm: NDArray[np.float64]  # in the second


@dataclass(frozen=True)
class _Deformation:
    """Takes a point of the second scan to the first: a rotation, a breath and a few waves."""

    centre_mm: NDArray[np.float64]
    rotation: NDArray[np.float64]
    offset_mm: NDArray[np.float64]
    breath_mm: float
    waves: NDArray[np.float64]  # rows of a wave vector, a phase and an amplitude vector

    @classmethod
    def draw(cls, rng: np.random.Generator, bounds: Box) -> _Deformation:
        angles = rng.uniform(-1, 1, 3) * _MAX_ROTATION_DEGREES
        wave_vectors = rng.normal(0, 2 * np.pi / 330, (4, 3))
        waves = np.column_stack([wave_vectors, rng.uniform(0, 7, 4), rng.normal(0, 1.8, (4, 3))])
        rotation = Rotation.from_euler("xyz", angles, degrees=True).as_matrix()
        breath_mm = rng.choice([-1, 1]) * rng.uniform(0.4, 0.8) * _MAX_DISPLACEMENT_MM
        return cls(np.array(bounds.centre), rotation, rng.uniform(-300, 300, 3), breath_mm, waves)

    def apply(self, points_mm: NDArray[np.float64]) -> NDArray[np.float64]:
        local = (points_mm - self.offset_mm - self.centre_mm) @ self.rotation
        shift = np.sin(local @ self.waves[:, :3].T + self.waves[:, 3]) @ self.waves[:, 4:]
        shift[..., 2] += self.breath_mm * (1 - np.tanh(local[..., 2] / 70)) / 2
        shift[..., 1] += 0.02 * np.sign(self.breath_mm) * local[..., 1]
        return np.asarray(local + shift + self.centre_mm)

    def invert(self, point_mm: NDArray[np.float64]) -> NDArray[np.float64]:
        estimate = point_mm + self.offset_mm
        for _ in range(30):
            estimate = estimate + (point_mm - self.apply(estimate)) @ self.rotation.T
        return estimate


def build_pair(
    scan: Volume, nodules: Sequence[Case], rng: np.random.Generator
) -> tuple[Volume, Volume, list[PairedLesion]]:
    """Return both scans with `nodules` pasted in. Every fourth one is the previous one's neighbour.

    The second has another position, breath-hold, field of view, slice thickness, kernel and noise.
    """
    deformation = _Deformation.draw(rng, scan.bounds)
    first = _resample_thinly(scan)
    second = _deform(first, deformation, rng)
    lesions = []
    for index, (nodule, centre_mm) in enumerate(_place_nodules(scan, nodules, rng)):
        change = _CHANGES[index % len(_CHANGES)]
        moved_mm = deformation.invert(centre_mm)
        _paste(first, nodule, centre_mm, np.eye(3))
        if ratio := VOLUME_RATIOS[change]:
            _paste(second, nodule, moved_mm, deformation.rotation * np.cbrt(ratio))
        half_mm = np.divide(nodule.box.widths, 2)
        lesions.append(
            PairedLesion(change, Box(centre_mm - half_mm, centre_mm + half_mm), moved_mm)
        )
    first = _acquire(first, scan.spacing[0], 0, 0, rng)
    thickness_mm = rng.choice(_SLICE_THICKNESSES_MM)
    second = _acquire(second, thickness_mm, rng.uniform(-0.8, 0.8), rng.uniform(10, 35), rng)
    return first, second, lesions


def _resample_thinly(scan: Volume) -> Volume:
    """Repeat each slice three times, so that a pasted nodule gets a true partial volume."""
    affine = scan.affine.copy()
    affine[:, 3] -= affine[:, 0] / 3
    affine[:, 0] /= 3
    return Volume(np.repeat(scan.voxels, 3, axis=0).astype(np.float32), affine)


def _deform(scan: Volume, deformation: _Deformation, rng: np.random.Generator) -> Volume:
    pixel_mm = rng.uniform(0.85, 1.1)
    bounds = scan.bounds.padded((*rng.uniform(0, 10, 2), 0))
    steps_mm = np.array([pixel_mm, pixel_mm, 1.0])
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = np.diag(steps_mm)[:, ::-1], bounds.low + deformation.offset_mm
    shape = (np.divide(bounds.widths, steps_mm) // 8 * 8).astype(int)[::-1]
    deformed = Volume(np.empty(shape, np.float32), affine)
    knots = np.moveaxis(np.indices(shape // 8 + 1), 0, -1) * 8
    indices = scan.to_indices(deformation.apply(deformed.to_mm(knots))).astype(np.float32)
    for axis in (1, 2):
        fractions = np.arange(shape[axis]) / 8
        indices = np.apply_along_axis(
            lambda row, x=fractions: np.interp(x, np.arange(len(row)), row), axis, indices
        )
    for z in range(shape[0]):
        plane = indices[z // 8] + (indices[z // 8 + 1] - indices[z // 8]) * (z % 8 / 8)
        coordinates = np.moveaxis(plane, -1, 0)
        deformed.voxels[z] = ndimage.map_coordinates(
            scan.voxels, coordinates, order=1, mode="nearest"
        )
    lung_change_hu = -4 * deformation.breath_mm
    deformed.voxels[:] += lung_change_hu * np.interp(
        deformed.voxels, (-1000, -850, -100), (0, 1, 0)
    )
    return deformed


def _place_nodules(
    scan: Volume, nodules: Sequence[Case], rng: np.random.Generator
) -> list[tuple[Case, NDArray[np.float64]]]:
    coarse = Volume(scan.voxels[:, ::3, ::3], scan.affine @ np.diag([1, 3, 3, 1]))
    is_air = ndimage.uniform_filter(coarse.voxels.astype(np.float32), 3) < -600
    is_lung = np.array([ndimage.binary_fill_holes(~plane) & plane for plane in is_air])
    depths_mm = ndimage.distance_transform_edt(is_lung, coarse.spacing)[is_lung]
    points_mm = coarse.to_mm(np.argwhere(is_lung))
    inner = scan.bounds.padded((0, 0, -35))
    is_free = (points_mm[:, 2] > inner.low[2]) & (points_mm[:, 2] < inner.high[2])
    placed: list[tuple[Case, NDArray[np.float64]]] = []
    for index, nodule in enumerate(nodules):
        radius_mm = 0.63 * max(nodule.box.widths)  # once doubled
        is_allowed = is_free & (depths_mm >= 0.5 * radius_mm)
        for other_index, (other, other_mm) in enumerate(placed):
            gaps_mm = np.linalg.norm(points_mm - other_mm, axis=1)
            gaps_mm -= radius_mm + 0.63 * max(other.box.widths)
            is_neighbour = index % 4 == 3 and other_index == len(placed) - 1
            is_allowed &= (gaps_mm > 2) & (gaps_mm < 6) if is_neighbour else gaps_mm > 10
        if is_allowed.any():
            placed.append((nodule, rng.choice(points_mm[is_allowed])))
    return placed


def _paste(
    scan: Volume, nodule: Case, centre_mm: NDArray[np.float64], linear: NDArray[np.float64]
) -> None:
    assert nodule.mask
    crop = scan.crop(Box(centre_mm, centre_mm).padded(max(nodule.box.widths) + 3))
    points_mm = crop.to_mm(np.moveaxis(np.indices(crop.voxels.shape), 0, -1))
    source_mm = (points_mm - centre_mm) @ np.linalg.inv(linear).T + nodule.box.centre

    def sample(volume: Volume, voxels: NDArray[np.float32]) -> NDArray[np.float32]:
        indices = np.moveaxis(volume.to_indices(source_mm), -1, 0)
        return np.asarray(ndimage.map_coordinates(voxels, indices, order=1, mode="grid-constant"))

    hu = sample(nodule.volume, nodule.volume.voxels.astype(np.float32))
    inside = sample(nodule.mask, nodule.mask.voxels.astype(np.float32))
    weights = np.minimum(2 * ndimage.gaussian_filter(inside, 0.6), 1)
    crop.voxels[:] += weights * np.maximum(hu - crop.voxels, 0)


def _acquire(
    scan: Volume, thickness_mm: float, sharpening: float, noise_hu: float, rng: np.random.Generator
) -> Volume:
    """Average thin slices to `thickness_mm`, then apply a kernel and noise in the plane."""
    ratio = thickness_mm / scan.spacing[0]
    edges = np.arange(0, len(scan.voxels) + 1e-6, ratio)
    cumulative = np.clip(edges[:, None] - np.arange(len(scan.voxels)), 0, 1)
    weights = (np.diff(cumulative, axis=0) / ratio).astype(np.float32)
    voxels = np.tensordot(weights, scan.voxels, 1)
    if sharpening:
        voxels += sharpening * (voxels - ndimage.gaussian_filter(voxels, (0, 1, 1)))
        voxels += noise_hu * rng.standard_normal(voxels.shape, np.float32)
    affine = scan.affine.copy()
    affine[:, 3] += affine[:, 0] * (ratio - 1) / 2
    affine[:, 0] *= ratio
    return Volume(np.rint(voxels).astype(np.int16), affine)
