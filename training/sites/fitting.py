"""The site network's batches and loss."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from retrieval.sites.classes import LESION_CHANNEL, Tissue
from training.sites.augmentation import ScanVariant, draw_batch
from training.sites.dataset import LabelledScan

_VARIANTS_PER_SCAN = 3
_POINTS_PER_VARIANT = 256
_VARIANTS_RENEWED_PER_ROUND = 4


def iterate_batches(
    scans: list[LabelledScan], batch_size: int
) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Yield the inputs and targets of random points, endlessly."""
    rng = np.random.default_rng(0)
    variants = [ScanVariant(scan, rng) for scan in scans * _VARIANTS_PER_SCAN]
    while True:
        points = draw_batch(variants, _POINTS_PER_VARIANT, rng)
        columns = [torch.as_tensor(array).split(batch_size) for array in vars(points).values()]
        for hu, *targets in zip(*columns, strict=True):
            yield hu.float(), targets
        for index in rng.integers(len(variants), size=_VARIANTS_RENEWED_PER_ROUND):
            variants[index] = ScanVariant(scans[index % len(scans)], rng)


def compute_loss(logits: Tensor, targets: list[Tensor]) -> Tensor:
    """Return the cross-entropy of lesion and class, which does not penalise an alternative."""
    logits, (tissues, alternatives, lesions) = logits.float(), targets
    classes = torch.arange(len(Tissue), device=logits.device)
    accepted = (tissues[:, None] == classes) | (alternatives[:, None] & (1 << classes) != 0)
    log_probabilities = logits[:, :LESION_CHANNEL].log_softmax(dim=1)
    class_loss = -log_probabilities.masked_fill(~accepted, -math.inf).logsumexp(dim=1).mean()
    lesion_logits = logits[:, LESION_CHANNEL]
    return class_loss + 0.5 * functional.binary_cross_entropy_with_logits(
        lesion_logits, lesions.float()
    )
