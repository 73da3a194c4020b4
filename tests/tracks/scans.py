"""Synthetic scans of one lung at several dates, each in a frame of reference of its own."""

from dataclasses import dataclass
from functools import cache
from zlib import crc32

import numpy as np
from scipy.ndimage import gaussian_filter

from dicomnode.synthetic.anatomy import AxialGrid, Phantom
from dicomnode.synthetic.archive import LESION_TYPES, SyntheticLesion
from dicomnode.synthetic.datasets import SyntheticStudy, build_ct_series
from dicomnode.synthetic.reports import build_report
from retrieval import Box, Volume

CENTRES_MM = (-72.0, 18.0, -20.0), (-72.0, -4.0, -20.0)  # two neighbours


@dataclass(frozen=True)
class Scan:
    study: SyntheticStudy
    images: list
    boxes: list

    def draw_lines(self, *indices):
        boxes = [self.boxes[index] for index in indices or [0]]
        return build_report(self.images, *boxes, finding="Nodule", as_line=True)


@cache
def _paint_lung():
    phantom, grid = Phantom(7), AxialGrid((-70, 10, -20), (36, 96, 80), 2.5, 1.2)
    slices = [phantom.paint_slice(grid, z_mm, pet=False) for z_mm in grid.slice_positions_mm]
    return Volume(gaussian_filter(np.array(slices), 0.6, axes=(1, 2)), grid.affine)


def create_scan(patient, date, *diameters_mm, kind="solid", **fields):
    """Return a scan with a nodule of each diameter at `CENTRES_MM`; 0 leaves one out."""
    rng = np.random.default_rng(crc32(f"{patient} {date}".encode()))
    lung, offset_mm, boxes = _paint_lung(), rng.uniform(-90, 90, 3), []
    ct = Volume(lung.voxels + rng.normal(0, 12, lung.voxels.shape), lung.affine.copy())
    for seed, diameter_mm in enumerate(diameters_mm):
        lesion = SyntheticLesion(LESION_TYPES[kind], CENTRES_MM[seed], diameter_mm or 10, seed)
        if diameter_mm:
            lesion.add_to_ct(ct)
        boxes.append(Box(lesion.box.low + offset_mm, lesion.box.high + offset_mm))
    ct.affine[:3, 3] += offset_mm
    fields = {"date": date, "description": "CT chest", **fields}
    study = SyntheticStudy.from_name(f"{patient}{date}", patient, **fields)
    return Scan(study, build_ct_series(ct, study), boxes)
