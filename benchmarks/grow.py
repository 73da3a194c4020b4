"""Grow a line or a point to a box, on the LIDC nodules padded with lung.

The marks are drawn from the readers' masks, and each grown box is compared with the mask's box. A
crop is padded with its own aerated voxels, so it has no vessels or chest wall. The method's
constants were chosen on the same nodules. Both make the figures optimistic.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from time import process_time

import numpy as np
from scipy.spatial.distance import cdist

from benchmarks.measurement import Measurement
from retrieval.cases.columns import BOX_COLUMNS, IMAGE_COLUMN
from retrieval.cases.nifti import read_nifti
from retrieval.geometry import Box, Volume
from retrieval.lesion.grow import grow_mark
from retrieval.lesion.lung import AERATED_HU
from retrieval.spreadsheets import read_spreadsheet
from tests.prerequisites import DATA_DIRECTORY

PADDING_MM = 30.0


@dataclass(frozen=True, eq=False)
class OutlinedNodule:
    """A nodule, its true box, and the readers' mask on the grid of its unpadded crop."""

    ct: Volume
    box: Box
    mask: Volume

    def compute_long_axis(self) -> np.ndarray:
        """Return the ends of the longest line in any axial slice, out to the mask's edge."""
        ends = max(
            map(_find_farthest_pair, self._list_slice_points()),
            key=lambda e: np.linalg.norm(e[1] - e[0]),
        )
        outwards = (ends - ends[::-1]) / max(np.linalg.norm(ends[1] - ends[0]), 1e-9)
        return ends + outwards * self.mask.spacing[1] / 2

    def compute_centre(self) -> np.ndarray:
        """Return the voxel of the largest slice that is nearest to that slice's middle."""
        points = max(self._list_slice_points(), key=len)
        return points[[np.linalg.norm(points - points.mean(axis=0), axis=1).argmin()]]

    def compute_noisy_line(self) -> np.ndarray:
        """Return the long axis with each end off by a tenth of its length, as a deviation."""
        ends = self.compute_long_axis()
        errors = np.random.default_rng(self.mask.voxels.size).normal(0, 0.1, (2, 3)) * (1, 1, 0)
        return ends + errors * np.linalg.norm(ends[1] - ends[0])

    def _list_slice_points(self) -> list[np.ndarray]:
        indices = np.argwhere(self.mask.voxels)
        return [self.mask.to_mm(indices[indices[:, 0] == k]) for k in np.unique(indices[:, 0])]


def iterate_outlined_nodules(directory: Path, every: int = 1) -> Iterator[OutlinedNodule]:
    for row in list(read_spreadsheet(directory / "lesions.csv", IMAGE_COLUMN))[::every]:
        image, corners = (
            directory / row.get_string(IMAGE_COLUMN),
            [row.get_float(column) for column in BOX_COLUMNS],
        )
        mask = read_nifti(directory / "masks" / image.name)
        yield OutlinedNodule(pad_with_lung(read_nifti(image)), Box(corners[:3], corners[3:]), mask)


def pad_with_lung(crop: Volume) -> Volume:
    """Surround a crop with its own aerated voxels, drawn at random, so that no edge shows."""
    lung = crop.voxels[crop.voxels < AERATED_HU]
    widths = np.ceil(PADDING_MM / crop.spacing).astype(int)
    voxels = np.random.default_rng(0).choice(lung, crop.voxels.shape + 2 * widths)
    voxels[tuple(slice(width, -width) for width in widths)] = crop.voxels
    affine = crop.affine.copy()
    affine[:3, 3] = crop.to_mm(-widths)
    return Volume(voxels, affine)


def compute_sphere_box(_: Volume, line: np.ndarray) -> Box:
    """Return what a line gives without a look at the voxels."""
    middle = line.mean(axis=0)
    return Box(middle, middle).padded(np.linalg.norm(line[1] - line[0]) / 2)


def run_benchmark() -> Iterator[Measurement]:
    """Times are CPU seconds for one mark."""
    outlined = list(iterate_outlined_nodules(DATA_DIRECTORY / "lidc-nodules"))
    yield _measure_growing(
        "A long-axis line", outlined, OutlinedNodule.compute_long_axis, grow_mark, "median IoU 0.65"
    )
    yield _measure_growing(
        "A careless line", outlined, OutlinedNodule.compute_noisy_line, grow_mark
    )
    yield _measure_growing("A point", outlined, OutlinedNodule.compute_centre, grow_mark)
    yield _measure_growing(
        "A ball on the long axis, without voxels",
        outlined,
        OutlinedNodule.compute_long_axis,
        compute_sphere_box,
    )


def _measure_growing(
    name: str,
    outlined: list[OutlinedNodule],
    draw: Callable[[OutlinedNodule], np.ndarray],
    to_box: Callable[[Volume, np.ndarray], Box],
    target: str = "",
) -> Measurement:
    marks = [draw(nodule) for nodule in outlined]
    start = process_time()
    ious = [to_box(n.ct, mark).iou(n.box) for n, mark in zip(outlined, marks, strict=True)]
    low, median, high = np.quantile(ious, (0.1, 0.5, 0.9))
    note = f"median IoU {median:.3f}; 10th and 90th percentile {low:.2f} and {high:.2f}"
    return Measurement(name, (process_time() - start) / len(marks), target=target, note=note)


def _find_farthest_pair(points: np.ndarray) -> np.ndarray:
    distances = cdist(points, points)
    return points[list(np.unravel_index(distances.argmax(), distances.shape))]
