"""Finding the lungs and the patient's midline in a CT of any part of the body."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from retrieval.errors import InputError
from retrieval.geometry import Box, Volume
from retrieval.petct.grid import HU_RANGE, BoolImage, FloatImage, VoxelGrid, resample

STEP_MM = np.array([5.0, 4.0, 4.0])
"""Anatomy is found on voxels of this size: z, y, x."""
VOXEL_ML = STEP_MM.prod() / 1000
IN_PLANE = ndimage.generate_binary_structure(2, 1)[None]

_MAX_WIDTHS_MM = (3000, 3000, 3000)
_GAS_HU = -970  # bowel gas and the gap under an arm are emptier than an emphysematous lung
_MIN_LUNG_ML = 250
_MIN_SECTION_MM2 = 3000  # wider than a loop of bowel
_MIN_HEIGHT_MM = 40
_MIN_TRUNCATED_HEIGHT_MM = 100  # a scan of the abdomen or the neck takes in less lung than this


class NoChestError(InputError):
    """The study does not show the chest, so it has no descriptor."""


@dataclass(frozen=True, eq=False)
class Lungs:
    """Aerated lung on a grid of `STEP_MM`, and the x of the patient's midline."""

    mask: Volume
    midline_mm: float

    @property
    def points_mm(self) -> NDArray[np.float64]:
        return self.mask.to_mm(np.argwhere(self.mask.voxels))


def find_lungs(ct: Volume) -> Lungs:
    """Return the large, spongy pockets of air inside the trunk, or raise `NoChestError`."""
    if np.greater(ct.bounds.widths, _MAX_WIDTHS_MM).any():
        raise InputError("the CT spans more than 3 m: its spacing cannot be in mm")
    grid = VoxelGrid.from_box(ct.bounds, STEP_MM)
    hu = resample(ct, grid, HU_RANGE)
    trunk, pockets = segment_trunk(hu > _compute_air_threshold(hu))
    lungs = _select_lungs(pockets, hu)
    _check_height(lungs)
    chest = trunk[lungs.any(axis=(1, 2))]
    x_mm = grid.compute_axis_mm(2)
    middle_mm = float(np.average(x_mm, weights=compute_convex_hulls(chest).sum(axis=(0, 1))))
    midline_mm = _find_midline_mm(x_mm, lungs.sum(axis=(0, 1)), middle_mm)
    return Lungs(Volume(lungs, grid.affine), midline_mm)


def find_chest_box(ct: Volume) -> Box:
    """Return a box around all of `ct` that a method reads, or raise `NoChestError`.

    Slices 10 mm apart are enough here, so the caller can then decode only those in the box.
    """
    z_mm = find_lungs(ct).points_mm[:, 2]
    low, high = ct.bounds.low, ct.bounds.high
    return Box((*low[:2], z_mm.min() - 50), (*high[:2], z_mm.max() + 50))


def segment_trunk(tissue: BoolImage) -> tuple[BoolImage, BoolImage]:
    """Return the trunk in `tissue[z, y, x]`, at about 4 mm, and the air that it encloses."""
    trunk = _keep_largest_components(ndimage.binary_opening(tissue, IN_PLANE))
    return trunk, _find_enclosed_air(~tissue, compute_convex_hulls(trunk))


def compute_convex_hulls(mask: BoolImage) -> BoolImage:
    """Return each slice's convex hull, as a polygon of up to 48 sides."""
    _, rows, columns = mask.shape
    filled = np.asarray(mask.any(axis=2))
    y = np.arange(rows)[:, None]
    slopes = np.tan(np.linspace(-np.pi / 2, np.pi / 2, 25)[1:-1])

    def fill_to_edge(view: BoolImage) -> BoolImage:
        last = np.where(filled, columns - 1 - view[..., ::-1].argmax(axis=2), -np.inf)
        supports = (last[..., None] + y * slopes).max(axis=1, keepdims=True)
        edge = (supports - y * slopes).min(axis=2, keepdims=True)
        return np.asarray(np.arange(columns) <= edge + 1e-6)

    after_first = np.logical_or.accumulate(filled, axis=1)
    before_last = np.logical_or.accumulate(filled[:, ::-1], axis=1)[:, ::-1]
    between = (after_first & before_last)[..., None]
    return np.asarray(between & fill_to_edge(mask) & fill_to_edge(mask[..., ::-1])[..., ::-1])


def _compute_air_threshold(hu: FloatImage) -> float:
    """Return Otsu's threshold, clipped to the HU range that separates air from tissue."""
    counts, edges = np.histogram(hu, bins=250, range=HU_RANGE)
    below = np.cumsum(counts) / hu.size
    moment = np.cumsum(counts * edges[1:]) / hu.size
    between = (moment[-1] * below - moment) ** 2 / np.maximum(below * (1 - below), 1e-12)
    return float(np.clip(edges[1:][between.argmax()], -500, -350))


def _label_slices(mask: BoolImage) -> NDArray[np.int32]:
    labels: NDArray[np.int32] = ndimage.label(mask, np.pad(IN_PLANE, ((1, 1), (0, 0), (0, 0))))[0]
    return labels


def _keep_largest_components(mask: BoolImage) -> BoolImage:
    """Keep each slice's largest component, and any at least half as large: no bed, no free arm."""
    labels = _label_slices(mask)
    areas = np.bincount(labels.ravel())[labels] * mask
    return np.asarray(mask & (2 * areas >= areas.max(axis=(1, 2), keepdims=True)))


def _find_enclosed_air(air: BoolImage, hulls: BoolImage) -> BoolImage:
    """Keep the pockets of the trunk, but not the hollows of the bed or the air around.

    One that the field of view cuts open must lie well within the trunk's hull. A closed one need
    only reach into it, since a thin chest wall may be missing from the trunk.
    """
    labels = _label_slices(air)
    areas = np.maximum(np.bincount(labels.ravel()), 1)
    fractions = np.bincount(labels.ravel(), hulls.ravel()) / areas
    min_fractions = np.full(len(fractions), 0.25)
    min_fractions[labels[:, [0, -1]]] = min_fractions[labels[:, :, [0, -1]]] = 0.8
    pockets: BoolImage = air & (fractions >= min_fractions)[labels]
    pockets[1:-1] |= air[1:-1] & pockets[:-2] & pockets[2:]  # a leak in one slice
    return pockets


def _select_lungs(pockets: BoolImage, hu: FloatImage) -> BoolImage:
    # Erosion separates the lungs from the airways, and from gas under a thin diaphragm.
    labels, _ = ndimage.label(ndimage.binary_erosion(pockets))
    sizes = np.bincount(labels.ravel())
    lungs = np.zeros_like(pockets)
    for label in np.flatnonzero(sizes[1:] * VOXEL_ML > _MIN_LUNG_ML / 4) + 1:
        core = labels == label
        pocket = ndimage.binary_dilation(core, iterations=2, mask=pockets)
        if (
            np.median(hu[core]) > _GAS_HU
            and pocket.sum() * VOXEL_ML >= _MIN_LUNG_ML
            and pocket.sum(axis=(1, 2)).max() * STEP_MM[1:].prod() >= _MIN_SECTION_MM2
        ):
            lungs |= pocket
    return lungs


def _check_height(lungs: BoolImage) -> None:
    areas = lungs.sum(axis=(1, 2))
    height_mm = np.count_nonzero(areas) * STEP_MM[0]
    if height_mm < _MIN_HEIGHT_MM:
        raise NoChestError("no chest in the CT: it shows no lungs")
    cut_below, cut_above = areas[[0, -1]] > areas.max() / 2
    if cut_below != cut_above and height_mm < _MIN_TRUNCATED_HEIGHT_MM:
        part = "bases" if cut_above else "apices"
        raise NoChestError(f"no chest in the CT: it shows only the {part} of the lungs")


def _find_midline_mm(x_mm: NDArray[np.float64], lung: NDArray[np.int_], trunk_mm: float) -> float:
    """Return the middle between the lungs' outer walls or, with one lung, that of the trunk."""
    if not 0.15 < lung[x_mm < trunk_mm].sum() / lung.sum() < 0.85:
        return trunk_mm
    edges_mm = np.append(x_mm, x_mm[-1] + STEP_MM[2]) - STEP_MM[2] / 2
    fractions = np.append(0, np.cumsum(lung)) / lung.sum()
    return float(np.interp([0.02, 0.98], fractions, edges_mm).mean())
