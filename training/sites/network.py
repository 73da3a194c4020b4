"""The site network: a residual multilayer perceptron that classifies a point from its context."""

import torch
from torch import Tensor, nn

from retrieval.sites.classes import CHANNEL_COUNT, UNSCANNED_HU
from retrieval.sites.context import OFFSETS

WIDTH = 192
BLOCK_COUNT = 3


class SiteNetwork(nn.Module):
    """Maps the HU of `sample_context`, `[n, len(OFFSETS)]`, to logits `[n, CHANNEL_COUNT]`."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Linear(2 * len(OFFSETS), WIDTH)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH)
            )
            for _ in range(BLOCK_COUNT)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CHANNEL_COUNT))

    def forward(self, hu: Tensor) -> Tensor:
        scanned = (hu - UNSCANNED_HU).clamp(0, 1)
        wide_window = (hu / 400).clamp(-1.5, 2.0) * scanned
        soft_window = (hu / 80).clamp(-1, 2) * scanned
        features = self.stem(torch.cat([wide_window, soft_window], dim=1))
        for block in self.blocks:
            features = features + block(features)
        return self.head(features)
