"""The outline network's batches and loss."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from training.outline.nodules import NoduleSampler
from training.outline.painting import LesionPainter

type Targets = tuple[Tensor, Tensor]
"""The masks, and which voxels lie inside the scan."""

_NODULES_PER_DRAW, _PAINTED_PER_DRAW = 11, 5
_USES_PER_PATCH = 4
_POOL_DRAW_COUNT = 64


def iterate_batches(
    nodules: NoduleSampler, painter: LesionPainter, batch_size: int
) -> Iterator[tuple[Tensor, Targets]]:
    """Yield batches of real and painted lesions, endlessly.

    Drawing a patch takes as long as training on it, so each is used in several orientations.
    """
    while True:
        pool: list[tuple[Tensor, ...]] = []
        for _ in range(_POOL_DRAW_COUNT):
            pool += zip(*nodules.draw_batch(_NODULES_PER_DRAW), strict=True)
            pool += zip(*painter.draw_batch(_PAINTED_PER_DRAW), strict=True)
        for _ in range(_USES_PER_PATCH):
            for indices in torch.randperm(len(pool)).split(batch_size):
                patches = zip(*(pool[index] for index in indices.tolist()), strict=True)
                axes = [axis for axis in (-3, -2, -1) if torch.rand(()) < 0.5]
                inputs, masks, is_scanned = (torch.stack(part).flip(axes) for part in patches)
                if torch.rand(()) < 0.5:
                    inputs, masks, is_scanned = inputs.mT, masks.mT, is_scanned.mT
                yield inputs, (masks, is_scanned)


def compute_loss(logits: Tensor, targets: Targets) -> Tensor:
    """Return Dice loss plus cross-entropy, over the voxels that lie inside the scan."""
    logits, (masks, is_scanned) = logits.float(), targets
    probabilities, expected = logits.sigmoid() * is_scanned, masks * is_scanned
    overlap = (probabilities * expected).sum((1, 2, 3))
    total = (probabilities**2 + expected**2).sum((1, 2, 3))
    entropy = functional.binary_cross_entropy_with_logits(logits, masks, reduction="none")
    return 1 - ((2 * overlap + 2) / (total + 2)).mean() + 3 * (entropy * is_scanned).mean()
