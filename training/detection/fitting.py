"""The design of each stage, its loss, and fitting it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from retrieval.detection import stages
from retrieval.detection.stages import LOG_HALF_WIDTH, LOGIT, OFFSET, OUTPUT_STRIDE, Stage
from training.detection.atlas import Anchors
from training.detection.network import DetectionNetwork
from training.detection.sampling import MassSampler, Mixture, NoduleSampler, Targets
from training.detection.sources import Source
from training.muon import build_optimizers
from training.networks import DEVICE, export_network, fit_network

_NEGATIVES_PER_PATCH = 8
_EXCLUDED_LOGIT = -30.0


@dataclass(frozen=True)
class Design:
    stage: Stage
    sampler_type: type[NoduleSampler]
    mixture: Mixture
    batch_size: int
    step_count: int
    min_width_mm: float
    """A smaller target is ignored."""


_PROPOSAL_MIXTURE = Mixture(0.22, 0.14, 0.14, 0.14, 0.04, 5, overlay_probability=0.2)
_VERIFICATION_MIXTURE = Mixture(
    0.27, 0.08, 0.12, 0.14, 0.03, 2, overlay_probability=0.1, free_rotation_probability=0.2
)
_MASS_MIXTURE = Mixture(0.12, 0.36, 0, 0.13, 0.13, 3, free_rotation_probability=0.05)
_PROPOSAL = Design(stages.PROPOSAL, NoduleSampler, _PROPOSAL_MIXTURE, 24, 600, min_width_mm=3)
DESIGNS = (
    _PROPOSAL,
    Design(stages.VERIFICATION, NoduleSampler, _VERIFICATION_MIXTURE, 40, 1200, min_width_mm=3),
    _PROPOSAL,
    Design(stages.MASS, MassSampler, _MASS_MIXTURE, 24, 2000, min_width_mm=20),
)
"""In the order of training. Each starts from the weights of the one before."""


def fit_design(
    network: DetectionNetwork, design: Design, sources: Sequence[Source], max_seconds: float
) -> None:
    with DEVICE:
        sampler = design.sampler_type(sources, design.stage, design.mixture)

    def compute_loss(outputs: Tensor, targets: Targets) -> Tensor:
        with DEVICE:
            return _compute_loss(outputs.float(), targets, sampler, design.min_width_mm)

    draw_batch = partial(sampler.draw_batch, design.batch_size)
    optimizers = build_optimizers(network)
    fit_network(network, draw_batch, compute_loss, design.step_count, max_seconds, optimizers)


def export_detection_network(network: DetectionNetwork, path: Path) -> None:
    """Write `network` for inputs whose sides are any multiple of `SHAPE_MULTIPLE`."""
    axes = {
        axis: stages.SHAPE_MULTIPLE * torch.export.Dim(name, min=2)
        for axis, name in enumerate("zyx", start=2)
    }
    export_network(network, torch.zeros(1, 1, 32, 40, 48), path, axes)


def _compute_loss(
    outputs: Tensor, targets: Targets, sampler: NoduleSampler, min_width_mm: float
) -> Tensor:
    """Return logistic loss on each target and on the highest false peaks, plus box regression.

    Each patch's highest false peak is recorded in `sampler.hard_negatives`.
    """
    count, size = targets.masks.shape[:2]
    logits = outputs[:, LOGIT]
    centres, halves, is_whole = _measure_boxes(targets.masks > 0.5)
    has_target = 2 * halves.amax((1, 2, 3, 4)) * sampler.stage.voxel_mm >= min_width_mm
    axis = torch.arange(0, size, OUTPUT_STRIDE) + (OUTPUT_STRIDE - 1) / 2
    offsets = centres - torch.stack(torch.meshgrid(axis, axis, axis, indexing="ij"))
    # A core holds at least one output cell, however small the target is.
    is_core = (offsets / (0.45 * halves).clamp(min=1.8)).norm(dim=1) <= 1
    is_core &= has_target.view(-1, 1, 1, 1)
    is_near = (offsets / (halves + 2.5)).norm(dim=1) <= 1
    is_near &= halves.amax(1) > 0.5
    is_excluded = _pool_cells(targets.is_ignored | (targets.masks > 0.2)) | is_near

    core_weights = is_core / is_core.sum((1, 2, 3), keepdim=True).clamp(min=1)
    peak_logits = logits.masked_fill(~is_core, _EXCLUDED_LOGIT).amax((1, 2, 3))
    positive_loss = 0.7 * (functional.softplus(-peak_logits) * has_target).sum()
    positive_loss += 0.3 * (functional.softplus(-logits) * core_weights).sum()

    # Off its centre a target scores lower, so that its peak has a good box.
    is_rim = is_near & ((offsets / halves.clamp(min=3.5)).norm(dim=1) > 0.85)
    rim_weights = is_rim / is_rim.sum((1, 2, 3), keepdim=True).clamp(min=1)
    rim_loss = (functional.softplus(logits) * rim_weights).sum()

    false_logits = logits.masked_fill(is_excluded, _EXCLUDED_LOGIT)
    # Cells on a patch's faces lack context.
    false_logits = functional.pad(
        false_logits[:, 1:-1, 1:-1, 1:-1], (1,) * 6, value=_EXCLUDED_LOGIT
    )
    highest, indices = false_logits.flatten(1).topk(_NEGATIVES_PER_PATCH)
    # The loss flattens for confident peaks, since some of them are unmarked nodules.
    false_losses = functional.softplus(highest) - 0.7 * functional.softplus(highest - 2)
    negative_loss = false_losses[:, 0].sum() + false_losses.mean(1).sum()
    points_mm = targets.points_mm[..., ::OUTPUT_STRIDE, ::OUTPUT_STRIDE, ::OUTPUT_STRIDE].flatten(2)
    false_peaks = Anchors(targets.sources, points_mm[torch.arange(count), :, indices[:, 0]])
    sampler.hard_negatives.record(false_peaks, targets.zooms, highest[:, 0].detach().sigmoid())

    is_boxed = ((offsets / (0.8 * halves).clamp(min=2.5)).norm(dim=1) <= 1) & is_whole
    box_weights = is_boxed / is_boxed.sum((1, 2, 3), keepdim=True).clamp(min=1)
    errors = torch.cat(
        [outputs[:, OFFSET] - offsets / halves, outputs[:, LOG_HALF_WIDTH] - halves.log()], 1
    )
    box_loss = (errors.abs().mean(1) * box_weights).sum((1, 2, 3)) @ has_target.float()
    return (positive_loss + negative_loss + 0.3 * rim_loss + 2 * box_loss) / count


def _measure_boxes(masks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each mask's box centre and half-widths in voxels, and whether it avoids the faces."""
    size = masks.shape[1]
    profiles = torch.stack([masks.any((2, 3)), masks.any((1, 3)), masks.any((1, 2))], 1)
    positions = torch.arange(size)
    low = torch.where(profiles, positions, size).amin(2)[..., None, None, None]
    high = torch.where(profiles, positions, -1).amax(2)[..., None, None, None]
    is_whole = ((low > 0) & (high < size - 1)).all(1)
    return (low + high) / 2, ((high - low + 1) / 2).clamp(min=0.5), is_whole


def _pool_cells(flags: Tensor) -> Tensor:
    return functional.max_pool3d(flags.float(), OUTPUT_STRIDE) > 0
