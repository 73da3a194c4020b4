"""Random training points, in scans with synthetic lesions and partial fields of view."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from retrieval.geometry import Volume
from retrieval.sites.classes import TISSUES_BY_SITE, UNSCANNED_HU, VOXEL_MM, Tissue
from retrieval.sites.context import OFFSETS, build_pyramid, sample_context
from training.sites.dataset import LabelledScan

# Per host: its classes, its largest lesion count, their largest semi-axis in mm, their HU range,
# and the probability that one grows beyond its organ. A great vessel hosts lymph nodes beside it.
_HOSTS = [
    (TISSUES_BY_SITE["lung"], 7, 48, (-20, 90), 0.15),
    (TISSUES_BY_SITE["liver"], 3, 58, (-10, 130), 0.25),
    (TISSUES_BY_SITE["kidney"], 2, 36, (-10, 150), 0.8),
    (TISSUES_BY_SITE["spleen"], 1, 25, (-10, 110), 0.3),
    (TISSUES_BY_SITE["bone"], 24, 17, (10, 110), 0.6),
    ([Tissue.OTHER], 14, 32, (0, 110), 1.0),
    ([Tissue.GREAT_VESSEL], 3, 20, (10, 100), 1.0),
]
_MIN_LESION_CONTRAST_HU = 18

# The range of a class's median HU over contrast phases, emphysema and fatty liver.
_MEDIAN_HU_RANGES = [
    (TISSUES_BY_SITE["lung"], -920, -650),
    (TISSUES_BY_SITE["liver"], 20, 135),
    (TISSUES_BY_SITE["kidney"], 20, 210),
    (TISSUES_BY_SITE["spleen"], 35, 150),
    ([Tissue.HEART, Tissue.GREAT_VESSEL], 30, 280),
]

# The relative frequency of each class among the points, in the order of `Tissue`.
_CLASS_WEIGHTS = np.array([36, 3, 2, 3, 3, 3, 10, 7, 7, 7, 3, 8, 11])
_LESION_FRACTION = 0.25
_CANDIDATE_COUNT = 150_000


@dataclass
class Batch:
    """Per point: the network's input, and the targets as `LabelledScan` defines them."""

    hu: NDArray[np.int16]
    tissues: NDArray[np.uint8]
    alternatives: NDArray[np.int16]
    lesions: NDArray[np.bool_]


class ScanVariant:
    """A copy of a scan with other contrast and noise, and with synthetic lesions."""

    def __init__(self, scan: LabelledScan, rng: np.random.Generator) -> None:
        candidates = rng.integers(scan.tissues.size, size=_CANDIDATE_COUNT)
        hu = _vary_contrast(scan, candidates, rng)
        scan = replace(
            scan,
            volume=Volume(hu, scan.volume.affine),
            tissues=scan.tissues.copy(),
            lesions=scan.lesions.copy(),
        )
        _insert_lesions(scan, candidates, rng)
        # One noise slab for all slices costs a fraction of independent noise.
        noise = rng.standard_normal((7, *hu.shape[1:]), np.float32) * 30 * rng.random() ** 2
        hu += noise[np.arange(len(hu)) % len(noise)]
        self._pyramid = build_pyramid(np.maximum(hu, -1000))

        tissues, lesions = scan.tissues.flat[candidates], scan.lesions.flat[candidates]
        # Fat and air are easy, and lesions of all sizes count alike only if they are oversampled.
        weights = np.where((tissues == Tissue.OTHER) & (hu.flat[candidates] < -20), 0.12, 1.0)
        class_totals = np.bincount(tissues, weights, len(Tissue))
        weights *= (_CLASS_WEIGHTS / (class_totals + 150))[tissues]
        lesion_weights = np.sqrt(weights) * lesions * np.where(tissues == Tissue.BONE, 2, 1)
        probabilities = (1 - _LESION_FRACTION) * weights / weights.sum()
        probabilities += _LESION_FRACTION * lesion_weights / max(lesion_weights.sum(), 1e-9)
        self._cumulative = np.cumsum(probabilities / probabilities.sum())[:-1]
        self._indices = np.column_stack(np.unravel_index(candidates, hu.shape))
        self._targets = tissues, scan.alternatives.flat[candidates] * ~lesions, lesions

    def draw_points(self, count: int, rng: np.random.Generator) -> Batch:
        chosen = np.sort(np.searchsorted(self._cumulative, rng.random(count)))
        # No mirroring: the classes are sided, and volumes arrive in patient coordinates.
        rotations = Rotation.from_rotvec(rng.normal(0, (0.17, 0.09, 0.09), (count, 3))).as_matrix()
        scales = np.exp(rng.normal(0, 0.12, (count, 1, 1)) + rng.normal(0, 0.1, (count, 1, 3)))
        transforms = rotations * scales + rng.normal(0, 0.05, (count, 3, 3))
        indices = self._indices[chosen] + rng.uniform(-0.5, 0.5, (count, 3))
        hu = sample_context(self._pyramid, indices, transforms)
        hu += rng.integers(-15, 16, (count, 1), np.int16) * (hu > UNSCANNED_HU)
        return Batch(hu, *(target[chosen] for target in self._targets))


def _vary_contrast(
    scan: LabelledScan, candidates: NDArray[Any], rng: np.random.Generator
) -> NDArray[np.float32]:
    """Return the HU of `scan`, with some organs as in another contrast phase."""
    sampled_hu, sampled_tissues = scan.volume.voxels.flat[candidates], scan.tissues.flat[candidates]
    gains, shifts = np.ones(len(Tissue), np.float32), np.zeros(len(Tissue), np.float32)
    for tissues, low, high in _MEDIAN_HU_RANGES:
        organ_hu = sampled_hu[np.isin(sampled_tissues, tissues)]
        if organ_hu.size and rng.random() < 0.45:
            current, target = np.median(organ_hu), low + (high - low) * rng.random() ** 2
            # An organ that loses its enhancement also loses its internal contrast.
            gains[tissues] = gain = min(target / current, 1) if current > 60 else 1
            shifts[tissues] = target - gain * current
    return scan.volume.voxels * gains[scan.tissues] + shifts[scan.tissues]


def _insert_lesions(scan: LabelledScan, candidates: NDArray[Any], rng: np.random.Generator) -> None:
    hu = scan.volume.voxels
    tissues = scan.tissues.flat[candidates]
    eligible = (tissues != Tissue.OTHER) | (np.abs(hu.flat[candidates]) < 150)
    for hosts, count, max_radius_mm, hu_range, exophytic_probability in _HOSTS:
        centres = candidates[np.isin(tissues, hosts) & eligible]
        if len(centres) < 50:
            continue
        host_hu = np.median(hu.flat[centres])
        for centre in centres[: rng.integers(count // 3, count + 1)]:
            tissue, lesion_hu = scan.tissues.flat[centre], rng.uniform(*hu_range)
            if tissue in TISSUES_BY_SITE["lung"] and rng.random() < 0.2:
                lesion_hu = rng.uniform(-650, -200)  # ground glass
            if tissue == Tissue.BONE and rng.random() < 0.35:
                lesion_hu = rng.uniform(350, 900)  # sclerotic
            radius = (5 + (max_radius_mm - 5) * rng.random() ** 1.8) / VOXEL_MM
            grows_outside = rng.random() < exophytic_probability
            if not grows_outside:  # otherwise its shape reveals it
                lesion_hu += np.copysign(_MIN_LESION_CONTRAST_HU, lesion_hu - host_hu)
            window, distance = _draw_ellipsoid(hu.shape, centre, radius, rng)
            in_host = np.isin(scan.tissues[window], hosts) & (tissue != Tissue.GREAT_VESSEL)
            is_other = scan.tissues[window] == Tissue.OTHER
            allowed = np.where(is_other, grows_outside & (np.abs(hu[window]) < 200), in_host)
            opacity = np.clip((1 - distance) * radius + 0.5, 0, 1) * allowed
            necrosis = np.clip((0.8 - distance) / 0.3, 0, 1) * (rng.random() < 0.3)
            texture = rng.normal(0, rng.uniform(0, 25), distance.shape)
            hu[window] += opacity * (lesion_hu + (15 - lesion_hu) * necrosis + texture - hu[window])
            if tissue != Tissue.GREAT_VESSEL:
                scan.tissues[window][(opacity > 0.5) & is_other] = tissue
            scan.lesions[window] |= opacity > 0.5


def _draw_ellipsoid(
    shape: tuple[int, ...], flat_index: int, radius: float, rng: np.random.Generator
) -> tuple[tuple[slice, ...], NDArray[Any]]:
    """Return a window around `flat_index`, and in it a distance that is 1 on a rough surface."""
    centre, reach = np.unravel_index(flat_index, shape), int(1.3 * radius) + 1
    window = tuple(
        slice(max(index - reach, 0), min(index + reach + 1, size))
        for index, size in zip(centre, shape, strict=True)
    )
    squares = sum(
        ((axis - index) / (radius * rng.uniform(0.75, 1.15))) ** 2
        * (1 + 0.2 * np.sin(axis * rng.uniform(0.3, 1) + rng.uniform(0, 6)))
        for axis, index in zip(np.ogrid[window], centre, strict=True)
    )
    return window, np.sqrt(squares)


def draw_batch(variants: list[ScanVariant], count: int, rng: np.random.Generator) -> Batch:
    """Return `count` points of each variant, shuffled, some with a restricted field of view."""
    parts = [vars(variant.draw_points(count, rng)).values() for variant in variants]
    order = rng.permutation(count * len(variants))
    batch = Batch(*(np.concatenate(arrays)[order] for arrays in zip(*parts, strict=True)))
    # A view is a box around the point: a scan's end, a slab or a crop.
    reaches = np.full((320, 2, 3), np.inf)
    reaches[:32, 0, 0], reaches[32:64, 1, 0] = rng.uniform(0.5, 20, (2, 32))
    reaches[64:96, :, 0] = 0.5 + 12 * rng.random((32, 2)) ** 1.5
    reaches[96:128] = rng.uniform(7, 22, (32, 1, 1)) * rng.uniform(0.6, 1.4, (32, 2, 3))
    outside = ((-reaches[:, :1] > OFFSETS) | (reaches[:, 1:] < OFFSETS)).any(axis=2)
    np.putmask(batch.hu, outside[rng.integers(len(outside), size=len(order))], int(UNSCANNED_HU))
    return batch
