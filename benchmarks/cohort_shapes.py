"""Real shapes of lungs and tumours, and which tumours count as alike, from the masks alone."""

from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import nibabel
import numpy as np
from scipy import ndimage

from retrieval.evaluation.ground_truth import GroundTruth
from retrieval.geometry import Box, Volume
from retrieval.petct.grid import VoxelGrid, resample
from retrieval.petct.lungs import IN_PLANE, compute_convex_hulls

STEP_MM = 4.0
LUNG, TUMOUR = 1, 2
MIN_CONTACT_FRACTION = 0.1
"""A tumour touches what makes up this fraction of its rim."""
MAX_DIAMETER_RATIO = 1.3
"""Tumours that touch the same things are similar up to this ratio of their diameters."""


@dataclass(frozen=True, eq=False)
class ChestMasks:
    """Masks [z, y, x] on `grid`. `primary` is the largest piece of `tumour`."""

    patient: str
    grid: VoxelGrid
    lungs: np.ndarray
    tumour: np.ndarray
    primary: np.ndarray

    @property
    def diameter_mm(self) -> float:
        return float(STEP_MM * np.cbrt(6 / np.pi * self.primary.sum()))

    @property
    def contact(self) -> tuple[bool, bool]:
        """Whether the primary touches the wall, and the mediastinum: what is between the lungs."""
        rim = ndimage.binary_dilation(self.primary, IN_PLANE) & ~self.primary
        chest = self.lungs | self.tumour
        between = ndimage.binary_erosion(compute_convex_hulls(chest), IN_PLANE)
        wall, mediastinum = (~chest & ~between)[rim].mean(), (~chest & between)[rim].mean()
        return bool(wall >= MIN_CONTACT_FRACTION), bool(mediastinum >= MIN_CONTACT_FRACTION)


def read_cohort_masks(directory: Path) -> list[ChestMasks]:
    """Return the first mask with a tumour and lungs of each patient."""
    shapes: dict[str, ChestMasks] = {}
    for path in sorted(directory.glob("*.nii.gz")):
        patient = path.name.rsplit("_", 2)[0]
        if patient not in shapes and (shape := read_chest_masks(path, patient)):
            shapes[patient] = shape
    return list(shapes.values())


def read_chest_masks(path: Path, patient: str) -> ChestMasks | None:
    image = nibabel.load(path)
    labels = Volume(np.asarray(image.dataobj, np.uint8), np.diag([-1, -1, 1, 1]) @ image.affine)
    if not (labels.voxels == LUNG).any():
        return None
    chest = Box.from_points(labels.to_mm(np.argwhere(labels.voxels == LUNG)))
    grid = VoxelGrid.from_box(chest.padded((52, 52, 44)), (STEP_MM,) * 3)
    labels = labels.crop(chest.padded(60))
    lungs, tumour = (
        resample(Volume(labels.voxels == label, labels.affine), grid, (0, 1)) > 0.5
        for label in (LUNG, TUMOUR)
    )
    components, count = ndimage.label(tumour)
    if not count:
        return None
    return ChestMasks(
        patient, grid, lungs, tumour, components == np.bincount(components[tumour]).argmax()
    )


def compute_similarities(shapes: list[ChestMasks]) -> GroundTruth:
    """Score 100 for equal contacts and size, 50 at MAX_DIAMETER_RATIO, 0 for other contacts."""
    contacts = [shape.contact for shape in shapes]
    sizes = np.log([shape.diameter_mm for shape in shapes]) / np.log(MAX_DIAMETER_RATIO)
    pairs = {
        (a, b): max(0.0, 100 - 50 * abs(sizes[a] - sizes[b])) * (contacts[a] == contacts[b])
        for a, b in combinations(range(len(shapes)), 2)
    }
    return GroundTruth(np.array([shape.patient for shape in shapes]), pairs=pairs)
