"""The sources as tensors: points to draw patches around, and interpolation."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from training.detection.sources import HU_OFFSET, HU_STEP, Label, Source, SourceKind

_ANCHOR_STEP_MM = 5.0
# One interpolated channel holds all labels, in the order of `Label`. IGNORED surrounds TARGET.
_IGNORED_VALUE = 0.1
_LABEL_VALUES = np.array([0, -1, _IGNORED_VALUE, 1], dtype=np.float32)


class Anchors(NamedTuple):
    """Points, as the index of a source `[n]` and z, y, x in that source `[n, 3]`."""

    sources: Tensor
    positions_mm: Tensor

    def select(self, indices: Tensor | slice) -> Anchors:
        return Anchors(self.sources[indices], self.positions_mm[indices])


class Samples(NamedTuple):
    """Values at points. `is_lesion` covers ignored lesions, targets and their mirror images."""

    hu: Tensor
    target: Tensor
    is_lesion: Tensor
    is_lung: Tensor


class Atlas:
    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources
        self._volumes = [
            torch.tensor(np.stack([source.levels, _LABEL_VALUES[source.labels]])[None])
            for source in sources
        ]
        self._half_extents_mm = torch.tensor(
            np.array(
                [np.subtract(source.levels.shape, 1) * source.spacing_mm / 2 for source in sources]
            )
        ).float()

    def list_targets(self, *kinds: SourceKind) -> tuple[Anchors, Tensor]:
        """Return the centre and the longest box side in mm of the targets of `kinds`."""
        rows = []
        for index, source in enumerate(self._sources):
            if source.kind in kinds and Label.TARGET in source.labels:
                points = np.argwhere(source.labels == Label.TARGET)
                centre = (points.min(axis=0) + points.max(axis=0)) / 2
                widths_mm = (np.ptp(points, axis=0) + 1) * source.spacing_mm
                rows.append([index, *centre * source.spacing_mm, widths_mm[1:].max()])
        table = torch.tensor(rows).float()
        return Anchors(table[:, 0].long(), table[:, 1:4]), table[:, 4]

    def list_lung_anchors(self, kind: SourceKind, max_hu: float = np.inf) -> Anchors:
        """Return a grid of points in and around the lungs of the sources of `kind`."""
        rows = []
        for index, source in enumerate(self._sources):
            if source.kind == kind:
                steps = np.maximum(np.round(_ANCHOR_STEP_MM / np.array(source.spacing_mm)), 1)
                grid = tuple(slice(None, None, int(step)) for step in steps)
                is_selected = source.levels[grid] < (max_hu - HU_OFFSET) / HU_STEP
                is_selected &= source.labels[grid] == Label.LUNG
                points_mm = np.argwhere(is_selected) * steps * source.spacing_mm
                rows.append(np.insert(points_mm, 0, index, axis=1))
        table = torch.tensor(np.concatenate(rows)).float()
        return Anchors(table[:, 0].long(), table[:, 1:])

    def sample(self, sources: Tensor, points_mm: Tensor) -> Samples:
        """Interpolate source `sources[n]` at `points_mm[n, 3, z, y, x]`, mirrored at its faces."""
        grids = points_mm / self._half_extents_mm[sources].view(-1, 3, 1, 1, 1) - 1
        patches = [
            functional.grid_sample(
                self._volumes[source], grid, padding_mode="reflection", align_corners=True
            )
            for source, grid in zip(
                sources.tolist(), grids.flip(1).movedim(1, -1).split(1), strict=True
            )
        ]
        levels, labels = torch.cat(patches).unbind(1)
        target = (labels - _IGNORED_VALUE).clamp(min=0) / (1 - _IGNORED_VALUE)
        target *= grids.abs().amax(1) <= 1
        return Samples(
            HU_OFFSET + HU_STEP * levels, target, labels > _IGNORED_VALUE / 2, labels < -0.5
        )


def concatenate_anchors(groups: Sequence[Anchors]) -> Anchors:
    return Anchors(*map(torch.cat, zip(*groups, strict=True)))


def draw_anchors(anchors: Anchors, count: int) -> Anchors:
    return anchors.select(torch.randint(len(anchors.sources), (count,)))
