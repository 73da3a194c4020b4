"""Batches of patches: real nodules, pasted lesions, random lung and mined false positives."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from retrieval.detection.stages import Stage
from training.detection.atlas import Anchors, Atlas, Samples, concatenate_anchors, draw_anchors
from training.detection.augmentation import (
    LUNG_HU,
    compute_grids,
    draw_field,
    draw_flags,
    draw_transforms,
    draw_uniform,
    simulate_acquisition,
    vary_tissue,
)
from training.detection.sources import Source, SourceKind

_MINING_SLOT_COUNT = 1 << 16
_MINING_CELL_MM = 8.0
_MAX_MINING_WEIGHT = 0.3
_SUBSOLID_WEIGHT = 2.5


@dataclass(frozen=True)
class Mixture:
    """Fractions of a batch. The rest are mined false positives."""

    real: float
    pasted: float
    cube_lung: float
    scan_lung: float
    coarse_lung: float
    jitter_voxels: float
    """How far a lesion may lie from the centre of its patch, along each axis."""
    overlay_probability: float = 0.0
    """Of adding another patch's vessels to a patch."""
    free_rotation_probability: float = 0.3


class Targets(NamedTuple):
    """`masks` and `is_ignored` are `[n, z, y, x]`. `points_mm` locates each voxel in its source."""

    masks: Tensor
    is_ignored: Tensor
    sources: Tensor
    points_mm: Tensor
    zooms: Tensor


class HardNegatives:
    """A hash table of false positives, drawn in proportion to their last probability."""

    def __init__(self, initial: Anchors) -> None:
        self._anchors = draw_anchors(initial, _MINING_SLOT_COUNT)
        self._weights = torch.full((_MINING_SLOT_COUNT,), 1e-5)
        self._zooms = torch.ones(_MINING_SLOT_COUNT)
        self._draw_counts = torch.ones(_MINING_SLOT_COUNT)
        self._hash_factors = torch.tensor([73856093, 19349663, 83492791])

    def draw(self, count: int) -> tuple[Anchors, Tensor]:
        """Return false positives, and the zoom at which each was found."""
        # Without `_draw_counts`, unmarked true nodules would fill every batch.
        slots = torch.multinomial(self._weights / self._draw_counts.sqrt(), count)
        self._weights[slots] = (self._weights[slots] / 3).clamp(min=1e-5)
        self._draw_counts[slots] += 1
        return self._anchors.select(slots), self._zooms[slots]

    def record(self, anchors: Anchors, zooms: Tensor, probabilities: Tensor) -> None:
        cells = (anchors.positions_mm / _MINING_CELL_MM).long()
        slots = ((cells * self._hash_factors).sum(1) + 40503 * anchors.sources) % _MINING_SLOT_COUNT
        self._anchors.sources[slots] = anchors.sources
        self._anchors.positions_mm[slots] = anchors.positions_mm
        self._zooms[slots] = zooms
        weights = probabilities.clamp(max=_MAX_MINING_WEIGHT)
        self._weights[slots] = self._weights[slots].maximum(weights)


class NoduleSampler:
    def __init__(self, sources: Sequence[Source], stage: Stage, mixture: Mixture) -> None:
        self.stage, self.mixture = stage, mixture
        self.atlas = Atlas(sources)
        self.nodules, self.nodule_widths_mm = self.atlas.list_targets(SourceKind.CUBE)
        is_subsolid = [source.is_subsolid for source in sources if source.kind == SourceKind.CUBE]
        self.nodule_weights = torch.where(torch.tensor(is_subsolid), _SUBSOLID_WEIGHT, 1.0)
        kinds = SourceKind.CUBE, SourceKind.SCAN, SourceKind.COARSE_SCAN
        self.lungs = [self.atlas.list_lung_anchors(kind) for kind in kinds]
        self.aerated = [self.atlas.list_lung_anchors(kind, max_hu=-500) for kind in kinds]
        self.hard_negatives = HardNegatives(self.lungs[1])

    def draw_batch(self, count: int) -> tuple[Tensor, Targets]:
        """Return HU `[count, 1, z, y, x]` and its targets."""
        mixture, size = self.mixture, self.stage.patch_size
        real_count, pasted_count = round(mixture.real * count), round(mixture.pasted * count)
        fractions = mixture.cube_lung, mixture.scan_lung, mixture.coarse_lung
        # Every patch takes the zoom of a real nodule, so that zoom does not predict the label.
        indices = self.draw_nodule_indices(count)
        groups = [
            # Lesions are pasted into each kind of source as often as it is a negative.
            *self._draw_lung_anchors(self.aerated, fractions, pasted_count),
            self.nodules.select(indices[pasted_count : pasted_count + real_count]),
            *self._draw_lung_anchors(self.lungs, fractions, round(sum(fractions) * count)),
        ]
        unmined_count = sum(len(group.sources) for group in groups)
        max_width_mm = self.stage.max_width_voxels * self.stage.voxel_mm
        zooms = (self.nodule_widths_mm[indices] / max_width_mm).clamp(min=1)
        mined, zooms[unmined_count:] = self.hard_negatives.draw(count - unmined_count)
        anchors = concatenate_anchors([*groups, mined])

        origins = torch.empty(count, 3).uniform_(-mixture.jitter_voxels, mixture.jitter_voxels)
        steps_mm = self.stage.voxel_mm * draw_uniform(count, -0.22, 0.22).exp()
        steps_mm *= zooms.view(-1, 1, 1, 1)
        transforms = draw_transforms(count, mixture.free_rotation_probability) * steps_mm[:, 0]
        points_mm = compute_grids(transforms, size, origins, warp_voxels=1.2)
        points_mm += anchors.positions_mm.view(count, 3, 1, 1, 1)
        patches = self.atlas.sample(anchors.sources, points_mm)
        hu, masks, is_lesion, _ = patches
        masks[pasted_count + real_count :] = 0
        pasted = Samples(*(values[:pasted_count] for values in patches))
        hu[:pasted_count], masks[:pasted_count] = self.paste_lesions(pasted, origins[:pasted_count])
        hu = _overlay_vessels(hu, is_lesion, masks, mixture.overlay_probability)
        hu = simulate_acquisition(vary_tissue(hu), self.stage.voxel_mm)
        return hu[:, None], Targets(masks, is_lesion, anchors.sources, points_mm, zooms)

    def draw_nodule_indices(self, count: int) -> Tensor:
        return torch.multinomial(self.nodule_weights, max(count, 1), replacement=True)[:count]

    def paste_lesions(self, patches: Samples, origins: Tensor) -> tuple[Tensor, Tensor]:
        """Return HU and masks with a real nodule at `origins`, in part turned into ground glass."""
        count, size = patches.hu.shape[:2]
        indices = self.draw_nodule_indices(count)
        widths_mm = self.nodule_widths_mm[indices].view(-1, 1, 1, 1)
        is_faded = draw_flags(count, 0.3)
        new_widths_mm = (widths_mm * draw_uniform(count, -0.5, 0.25).exp()).clamp(5, 32)
        new_widths_mm = torch.where(is_faded, (1.3 * new_widths_mm).clamp(7, 32), new_widths_mm)
        new_widths_mm = new_widths_mm.clamp(max=self.stage.max_width_voxels * self.stage.voxel_mm)
        donors = self.sample_donors(
            self.nodules.select(indices), widths_mm / new_widths_mm, origins
        )
        opacity = _blur_masks(donors.target)
        solid_core = (
            draw_flags(count, 0.4) * (2 * draw_field(count, size, 10)).clamp(0, 1) * opacity**4
        )
        contrast = torch.where(is_faded, draw_uniform(count, 0.2, 0.55).maximum(solid_core), 1.0)
        donor_hu = torch.where(draw_flags(count, 0.1), draw_uniform(count, -50, 100), donors.hu)
        occupancy = (1 - donor_hu / LUNG_HU).clamp(0, 1) * (1.3 * opacity).clamp(max=1) * contrast
        hu = patches.hu + occupancy * (donor_hu.clamp(min=20) - patches.hu).clamp(min=0)
        return hu, donors.target

    def sample_donors(self, donors: Anchors, scales: Tensor, origins: Tensor) -> Samples:
        """Return the lesions at `donors`, shrunk by `scales` and centred on `origins`."""
        transforms = draw_transforms(len(origins), 0.5) * scales[:, 0] * self.stage.voxel_mm
        points_mm = compute_grids(transforms, self.stage.patch_size, origins, warp_voxels=1.5)
        points_mm += donors.positions_mm.view(-1, 3, 1, 1, 1)
        return self.atlas.sample(donors.sources, points_mm)

    @staticmethod
    def _draw_lung_anchors(
        groups: Sequence[Anchors], fractions: Sequence[float], count: int
    ) -> list[Anchors]:
        counts = [int(count * fraction / sum(fractions)) for fraction in fractions]
        counts[1] += count - sum(counts)
        return list(map(draw_anchors, groups, counts, strict=True))


class MassSampler(NoduleSampler):
    """Paints masses with the shapes of real tumours and of enlarged nodules."""

    def __init__(self, sources: Sequence[Source], stage: Stage, mixture: Mixture) -> None:
        super().__init__(sources, stage, mixture)
        tumours, tumour_widths_mm = self.atlas.list_targets(SourceKind.SHAPE)
        is_large = self.nodule_widths_mm >= 14
        self.shapes = concatenate_anchors([tumours, self.nodules.select(is_large)])
        self.shape_widths_mm = torch.cat([tumour_widths_mm, self.nodule_widths_mm[is_large]])
        # The real lesions of this sampler are the few masses in whole scans.
        self.nodules, self.nodule_widths_mm = self.atlas.list_targets(
            SourceKind.SCAN, SourceKind.COARSE_SCAN
        )
        self.nodule_weights = torch.ones_like(self.nodule_widths_mm)

    def paste_lesions(self, patches: Samples, origins: Tensor) -> tuple[Tensor, Tensor]:
        count, size = patches.hu.shape[:2]
        indices = torch.randint(len(self.shape_widths_mm), (count,))
        widths_mm = draw_uniform(count, math.log(30), math.log(125)).exp()
        scales = self.shape_widths_mm[indices].view(-1, 1, 1, 1) / widths_mm
        donors = self.sample_donors(self.shapes.select(indices), scales, origins)
        smooth = _blur_masks(donors.target)
        roughness = draw_uniform(count, 0, 1.2) * draw_field(count, size, size // 2)
        level = (smooth + donors.target) / 2 + roughness * smooth * (1 - smooth) * 2
        opacity = ((level - 0.5) * draw_uniform(count, 1.2, 4) + 0.5).clamp(0, 1) * (smooth > 0.02)

        # A mass ends at the pleura, or invades one voxel beyond it. It spares bone.
        is_lung = (patches.is_lung | patches.is_lesion) & (patches.hu < -150)
        near_lung = _blur_masks(is_lung.float())
        closed = (near_lung > 0.45) | is_lung
        invaded = (near_lung > 0.02) & (patches.hu < 350)
        opacity = opacity * torch.where(draw_flags(count, 0.4), invaded, closed)

        hu = draw_uniform(count, 10, 85) + draw_uniform(count, 0, 35) * draw_field(count, size, 12)
        hu = hu + draw_uniform(count, 0, 20) * torch.randn_like(hu)
        interior = (_blur_masks(opacity) - 0.8).clamp(min=0) * 5
        cavity = (3 * draw_field(count, size, 7) * interior - 0.5).clamp(0, 1)
        airways = (2 * draw_field(count, size, size // 2) - 2).clamp(0, 1)
        aeration = draw_flags(count, 0.1) * cavity + draw_flags(count, 0.25) * airways
        hu = torch.lerp(hu, torch.full_like(hu, -950), aeration.clamp(max=1))
        halo = draw_flags(count, 0.4) * _blur_masks(opacity, 5) * is_lung
        halo = (halo * (0.6 + draw_field(count, size, size // 3))).clamp(0, 0.9)
        return torch.lerp(patches.hu * (1 - halo), hu, opacity), opacity


def _blur_masks(masks: Tensor, width: int = 3) -> Tensor:
    """Return the mean of `masks[n, z, y, x]` over `width` voxels along each axis."""
    positions = torch.arange(masks.shape[-1])
    box = ((positions[:, None] - positions).abs() <= width // 2) / width
    return box @ (box @ masks.flatten(2)).view_as(masks) @ box


def _overlay_vessels(hu: Tensor, is_lesion: Tensor, masks: Tensor, probability: float) -> Tensor:
    """Add to random patches the vessels of another patch that shows nothing but lung."""
    is_clear = ((hu > -300).float().mean((1, 2, 3)) < 0.06) & (masks.amax((1, 2, 3)) == 0)
    is_clear &= ~is_lesion.any((1, 2, 3))
    others = torch.multinomial(is_clear + 1e-9, len(hu), replacement=True)
    is_overlaid = draw_flags(len(hu), probability) & is_clear[others].view(-1, 1, 1, 1)
    occupancy = ((hu[others].transpose(2, 3) + 780) / 800).clamp(0, 1) * is_overlaid
    return hu + occupancy * (30 - hu).clamp(min=0)
