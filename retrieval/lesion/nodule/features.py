"""A nodule's features: size, density, texture, margin, outline and curvature. None is learned.

Logarithms and roots make each feature roughly normal over nodules. A change here changes every
descriptor, so it needs a new `REVISION`, and the models of NODULE and of margins rebuilt.
"""

from collections.abc import Iterator, Sequence
from threading import Lock

import numpy as np
from cachetools import LRUCache, cached
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage
from scipy.special import expit

from retrieval.geometry import Box, Volume
from retrieval.lesion.nodule.patch import NodulePatch, PatchArray, blur_in_plane

_CURVATURE_SCALES_MM = (0.6, 1.2, 2.4)
_RIM_MM = 1.2


def measure_curvature(hu: PatchArray, mask: PatchArray, step_mm: float) -> Iterator[ArrayLike]:
    """Yield six derivative responses in four zones per scale. Both images are `[plane, y, x]`.

    Curvature is taken along and across the local gradient, so it is rotation invariant. Along a
    contour it shows lobes and spicules, and across it how abruptly the nodule ends.
    """
    soft = blur_in_plane(mask, _RIM_MM / step_mm)
    rim = soft * (1 - soft)
    zones = np.reshape([mask * soft**3, rim * mask, rim * (1 - mask), (1 - soft) ** 3], (4, -1))
    zones = (zones + 1e-9) / (zones + 1e-9).sum(axis=1, keepdims=True)
    tissue = np.minimum(hu, 100) / 500  # or a rib would outweigh the nodule
    for scale_mm in _CURVATURE_SCALES_MM:
        blurred = blur_in_plane(tissue, scale_mm / step_mm)
        responses = _compute_derivative_responses(blurred, step_mm / scale_mm)
        yield np.log(responses.reshape(len(responses), -1) @ zones.T + 0.002)


def _compute_derivative_responses(image: PatchArray, step: float) -> PatchArray:
    """Return the gradient, the mixed derivative, and ± the curvature along and across contours."""
    dy, dx = np.gradient(image, step, axis=(1, 2))
    dyy, dyx = np.gradient(dy, step, axis=(1, 2))
    dxx = np.gradient(dx, step, axis=2)
    gradient = np.hypot(dy, dx) + 1e-3
    y, x = dy / gradient, dx / gradient
    along = dyy * x * x + dxx * y * y - 2 * dyx * x * y
    across = dyy + dxx - along
    mixed = np.abs(x * y * (dxx - dyy) + dyx * (y * y - x * x))
    return np.maximum([gradient, mixed, along, -along, across, -across], 0)


_ANGLES = np.arange(48) * 2 * np.pi / 48
_COSINES = np.cos(_ANGLES[:, None] - _ANGLES)
_SAMPLES_PER_RAY = 40
_OUTLINE_LEVELS = (0.25, 0.5, 0.75)
_HARMONICS = (2, 3, 4, 6, 10)  # where the bands start: oval, lobes, and on to spicules


def _measure_outline(density: PatchArray, mask: PatchArray, step_mm: float) -> Iterator[ArrayLike]:
    """Measure the outline, as one radius per angle, at three densities. Images run from 0 to 1."""
    planes, rows, columns = np.indices(mask.shape, dtype=float)
    centres = [np.average(grid, (1, 2), mask, keepdims=True) for grid in (rows, columns)]
    stride = np.hypot(*mask.shape[1:]) / 2 / _SAMPLES_PER_RAY
    distances = (np.arange(_SAMPLES_PER_RAY) + 0.5) * stride
    rays = np.broadcast_arrays(
        planes[:, :1, :1],
        centres[0] + np.sin(_ANGLES)[:, None] * distances,
        centres[1] + np.cos(_ANGLES)[:, None] * distances,
    )
    on_rays = ndimage.map_coordinates(density, rays, order=1, mode="nearest")
    masked = ndimage.map_coordinates(mask, rays, order=1, mode="grid-constant").sum(-1) * stride
    near = expit((masked[..., None] + 1.5 / step_mm - distances) / stride * 2)

    masked_mm = masked * step_mm + 0.1
    outlines_mm = [
        (expit((on_rays - level) / 0.05) * near).sum(axis=-1) * stride * step_mm + 0.1
        for level in _OUTLINE_LEVELS
    ]
    for radii_mm in (masked_mm, *outlines_mm):
        yield from _measure_irregularity(radii_mm)
    yield np.log([radii_mm.mean() / masked_mm.mean() for radii_mm in outlines_mm])
    blur_mm = np.percentile(outlines_mm[0] - outlines_mm[-1], (10, 30, 50, 70, 90)) + 0.2
    yield np.log([*blur_mm, *blur_mm[[1, 3]] / masked_mm.mean()])


def _measure_irregularity(radii_mm: PatchArray) -> Iterator[ArrayLike]:
    """How outlines `[plane, angle]` differ from a circle, and from their convex hulls."""
    relative = radii_mm / radii_mm.mean(axis=1, keepdims=True)
    power = (np.abs(np.fft.rfft(relative, norm="forward")) ** 2).mean(axis=0)
    yield np.log(np.add.reduceat(power, _HARMONICS) + 1e-5)

    support = (radii_mm[:, None] * _COSINES).max(axis=-1)
    hull = (support[:, None] / np.maximum(_COSINES, 1e-6)).min(axis=-1)
    calipers = support + np.roll(support, len(_ANGLES) // 2, axis=1)
    points = radii_mm * np.exp(1j * _ANGLES)
    perimeter = np.abs(points - np.roll(points, 1, axis=1)).sum(axis=1)
    yield np.log(calipers.max(axis=1) / calipers.min(axis=1)).mean()
    yield np.log(1.01 - (radii_mm**2).sum() / (hull**2).sum())
    yield np.log((hull - radii_mm).max(axis=1).mean() + 0.2)
    yield np.log(np.mean(perimeter / calipers.mean(axis=1) / np.pi) - 0.98)


_PLANE_COUNT = 4
_SHELLS_MM = (-1.5, -0.5, 0.5, 1.4, 2.4)
_DECILES = (0.1, 0.3, 0.5, 0.7, 0.9)
_CORE_HU_COLUMN, _LOG_SIZE_COLUMN = 8, 13


def extract_features(volume: Volume, box: Box) -> NDArray[np.float64]:
    """Return the features of the nodule in `box` of a CT in HU, as one vector."""
    return _extract_patch_features(NodulePatch.from_volume(volume, box)).copy()


def _get_patch_key(patch: NodulePatch) -> tuple[bytes, bytes]:
    """The box's widths determine the grid, and with `hu` the mask."""
    return patch.hu.tobytes(), patch.box_widths_mm.tobytes()


@cached(LRUCache(1), _get_patch_key, Lock())  # a nodule's margin and its descriptor both need them
def _extract_patch_features(patch: NodulePatch) -> NDArray[np.float64]:
    groups = _iterate_feature_groups(patch)
    return np.concatenate([np.ravel(group) for group in groups], dtype=np.float64)


def get_core_hu(features: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the upper quartile of the HU in the nodule's core, for each row of `features`."""
    return np.asarray(300 * np.sinh(features[:, _CORE_HU_COLUMN]) - 100)


def get_log_size(features: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the logarithm of the box's longest axial side in mm, for each row of `features`."""
    return features[:, _LOG_SIZE_COLUMN]


def _iterate_feature_groups(patch: NodulePatch) -> Iterator[ArrayLike]:
    step = patch.step_mm
    hu, mask = patch.sample_central_planes(_PLANE_COUNT)
    mask = np.maximum(mask / mask.max(), 1e-9)
    radius_mm = np.sqrt(mask.sum() / _PLANE_COUNT / np.pi) * step
    smooth = blur_in_plane(hu, 0.45 / step)
    core = mask * blur_in_plane(mask, radius_mm / 4 / step) ** 6
    outside = 1 - np.minimum(2 * blur_in_plane(mask, 1), 1)
    background_hu = _find_quantiles(smooth, outside, _DECILES)
    core_hu = _find_quantiles(hu, core, (0.05, 0.25, 0.5, 0.75, 0.95))
    lung_hu = min(background_hu[1], -600)
    contrast = max(min(core_hu[3], 100) - lung_hu, 60)
    density = (smooth - lung_hu) / contrast  # 0 in lung, 1 in the nodule

    yield background_hu
    yield np.arcsinh((core_hu + 100) / 300)
    yield np.log([contrast, contrast * radius_mm, core_hu[3] - core_hu[1] + 5])
    yield from _measure_size(patch)
    yield from _measure_density(patch)
    lung = outside * expit((lung_hu + 150 - smooth) / 30)
    yield from _measure_texture(hu, step, core, lung, contrast)
    yield from _measure_margin(density, mask, step, contrast)
    yield from _measure_outline(density, mask, step)
    yield from measure_curvature(hu, mask, step)


def _measure_size(patch: NodulePatch) -> Iterator[ArrayLike]:
    """The box, and the ellipsoid with the mask's moments."""
    short, long, height = np.log([*np.sort(patch.box_widths_mm[:2]), patch.box_widths_mm[2]])
    yield long, short, height
    covariance = np.cov(patch.offsets_mm.reshape(-1, 3).T, aweights=patch.mask.ravel(), bias=True)
    covariance += np.eye(3) * patch.step_mm**2 / 12
    shortest, middle, longest = np.log(np.linalg.eigvalsh(covariance)) / 2
    minor, major = np.log(np.linalg.eigvalsh(covariance[1:, 1:])) / 2
    volume = np.log(patch.mask.sum() * patch.cell_mm3 + 1)
    area = np.log(patch.mask.sum(axis=(1, 2)).max() * patch.step_mm**2 + 1)
    yield volume, area, longest, shortest, major, minor
    yield longest - shortest, longest - middle, major - minor
    yield np.log(covariance[0, 0]) - major - minor
    yield max(volume - shortest - middle - longest, 0)


def _measure_density(patch: NodulePatch) -> Iterator[ArrayLike]:
    """HU through the whole nodule, since a fleck of calcium may lie anywhere in it."""
    inside = patch.mask > 0
    weights, hu = patch.mask[inside], patch.hu[inside]
    smooth = blur_in_plane(patch.hu, 0.5 / patch.step_mm)[inside]
    yield np.arcsinh((_find_quantiles(hu, weights, (*_DECILES, 0.99)) + 100) / 300)
    levels = (-700, -500, -300, -100, 100, 200, 400, 700)
    yield np.sqrt([_average(expit((hu - level) / 30), weights) for level in levels])
    peaks = [values[weights > weights.max() / 2].max() for values in (hu, smooth)]
    yield np.arcsinh(np.divide(peaks, 150) - 1)
    cells = [weights @ expit((smooth - level) / 15) for level in (-300, 150, 300)]
    yield np.log1p(np.multiply(cells, patch.cell_mm3))


def _measure_texture(
    hu: PatchArray, step_mm: float, core: PatchArray, lung: PatchArray, contrast: float
) -> Iterator[ArrayLike]:
    """Detail at three scales in the nodule's core, and in the lung, where it is mostly noise."""
    finer = hu
    for scale_mm in (0.5, 1, 2):
        coarser = blur_in_plane(hu, scale_mm / step_mm)
        detail = np.abs(finer - coarser) + 0.5
        core_detail = _average(detail, core)
        yield np.log([_average(detail, lung), core_detail, core_detail / contrast])
        finer = coarser


def _measure_margin(
    density: PatchArray, mask: PatchArray, step_mm: float, contrast: float
) -> Iterator[ArrayLike]:
    """How steep the edge is, and what lies in thin shells on either side of it."""
    dy, dx = np.gradient(density, step_mm, axis=(1, 2))
    slope = np.hypot(dy, dx) + 1e-3
    rim = np.hypot(*np.gradient(blur_in_plane(mask, 1), axis=(1, 2)))
    steepness = _find_quantiles(slope, rim, _DECILES)
    yield np.log([steepness, steepness * contrast])

    _, y, x = np.indices(mask.shape, dtype=float)
    y, x = y - _average(y, mask), x - _average(x, mask)
    y, x = np.divide([y, x], np.hypot(y, x) + 0.1)
    inwards = -(dy * y + dx * x) / slope
    # A spicule is a ridge that points outwards: the density bends sharply across it.
    dyy, dyx = np.gradient(dy, step_mm, axis=(1, 2))
    ridge = np.maximum(2 * dyx * x * y - dyy * x * x - np.gradient(dx, step_mm, axis=2) * y * y, 0)
    clear = expit((0.75 - blur_in_plane(density, 1 / step_mm)) / 0.08)  # of wall and large vessels
    capped = np.clip(density, -0.2, 1.2)
    distance_mm = np.array([_compute_signed_distance(plane > 0.5) for plane in mask]) * step_mm
    for shell_mm in _SHELLS_MM:
        shell = np.exp(-(((distance_mm - shell_mm) / max(0.5, 0.6 * step_mm)) ** 2) / 2)
        clear_shell = shell * clear if shell_mm > 0 else shell
        level = _average(capped, shell)
        yield level, np.sqrt(_average((capped - level) ** 2, shell)), _average(capped, clear_shell)
        yield _average(inwards, shell * slope), _average(inwards**2, clear_shell * slope)
        yield np.log([_average(slope, clear_shell) + 0.01, _average(ridge, clear_shell) + 0.003])


def _compute_signed_distance(inside: PatchArray) -> PatchArray:
    """Return each cell's distance from the outline in cells, negative within it."""
    padded = np.pad(inside, 1)
    distance = ndimage.distance_transform_edt(~padded) - ndimage.distance_transform_edt(padded)
    return np.asarray(distance[1:-1, 1:-1] + inside - 0.5)


def _average(values: PatchArray, weights: PatchArray) -> float:
    weights = weights + 1e-9
    return float(np.vdot(values, weights) / weights.sum())


def _find_quantiles(values: PatchArray, weights: PatchArray, levels: Sequence[float]) -> PatchArray:
    order = np.argsort(values, axis=None)
    cumulative = np.cumsum(weights.ravel()[order] + 1e-9)
    return values.ravel()[order[np.searchsorted(cumulative / cumulative[-1], levels)]].astype(float)
