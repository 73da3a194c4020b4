"""The organs of a segmentation, as coarse masks that name the site of the lesions in them."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import product
from typing import TYPE_CHECKING

import numpy as np

from dicomnode.annotations.model import OrganMask
from dicomnode.models import PackedMask
from retrieval.errors import InputError
from retrieval.geometry import Box, Volume

if TYPE_CHECKING:
    from dicomnode.annotations.components import FrameCrop

_CELL_MM = np.array([3.0, 3.0, 5.0])  # along x, y and z
_MAX_CELL_COUNT = 20_000_000  # 600 × 600 × 2,500 mm
_SURROUNDING_MARGIN_MM = 5.0
_MIN_INTERIOR_FRACTION, _MIN_SURROUNDING_FRACTION = 0.5, 0.6
_LATTICE = np.array(list(product(np.linspace(-1, 1, 8), repeat=3)))
_BALL = _LATTICE[np.linalg.norm(_LATTICE, axis=1) < 1]
_SPHERE = _BALL / np.linalg.norm(_BALL, axis=1, keepdims=True)


def create_organ_mask(
    frame_of_reference_uid: str, site: str, name: str, crops: Sequence[FrameCrop]
) -> OrganMask:
    """Return the cells that the frames in `crops` touch. `name` may state a side and a lobe."""
    cells = []
    for crop in crops:
        stride = max(1, int(_CELL_MM[0] / 1.5 / np.linalg.norm(crop.affine[:, :2], axis=0).max()))
        rows, columns = np.nonzero(crop.pixels[::stride, ::stride])
        pixels = [stride * columns + crop.start[1], stride * rows + crop.start[0], rows * 0 + 1]
        cells.append(np.floor(np.transpose(crop.affine @ pixels) / _CELL_MM).astype(np.int32))
    indices = np.concatenate(cells)
    if not len(indices) or np.prod(np.ptp(indices, axis=0) + 1.0) > _MAX_CELL_COUNT:
        raise InputError("an organ segment is empty, or larger than a patient")
    low = indices.min(axis=0)
    voxels = np.zeros(np.ptp(indices, axis=0) + 1, bool)
    voxels[*(indices - low).T] = True
    affine = np.diag([*_CELL_MM, 1])
    affine[:3, 3] = (low + 0.5) * _CELL_MM
    sides = set(re.findall(r"\b(?:left|right)\b", name)) if site in ("lung", "kidney") else set()
    lobes = set(re.findall(r"\b(?:upper|middle|lower)\b", name)) if site == "lung" else set()
    side, lobe = (words.pop() if len(words) == 1 else "" for words in (sides, lobes))
    side = "right" if lobe == "middle" else side
    mask = PackedMask.from_volume(Volume(voxels, affine))
    return OrganMask(frame_of_reference_uid, site, side, lobe if side else "", mask)


def find_enclosing_organ(organs: Sequence[OrganMask], box: Box) -> OrganMask | None:
    """Return the organ that holds the lesion in `box`, or surrounds it if it was left out."""
    masks = [organ.mask.to_volume() for organ in organs]
    radii_mm = np.divide(box.widths, 2)
    for offsets_mm, min_fraction in (
        (0.8 * radii_mm * _BALL, _MIN_INTERIOR_FRACTION),
        ((radii_mm + _SURROUNDING_MARGIN_MM) * _SPHERE, _MIN_SURROUNDING_FRACTION),
    ):
        points_mm = box.centre + offsets_mm
        counts = [int(mask.voxels[*mask.find_nearest_voxels(points_mm).T].sum()) for mask in masks]
        totals: Counter[str] = Counter()
        for organ, count in zip(organs, counts, strict=True):
            totals[organ.site] += count
        for site, total in totals.most_common(1):
            if total >= min_fraction * len(points_mm):
                candidates = (i for i, organ in enumerate(organs) if organ.site == site)
                return organs[max(candidates, key=lambda i: (counts[i], organs[i].lobe))]
    return None
