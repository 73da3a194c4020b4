"""A 3D U-Net from the channels of `Patch.build_input` to the lesion's logits."""

import torch
from torch import Tensor, nn

from retrieval.lesion.outline.patch import CLICK_WIDTH_MM, PATCH_SIZE
from training.networks import ResidualBlock, build_convolution, unpack_cells

CHANNEL_COUNTS = (16, 32, 48)


class OutlineNetwork(nn.Module):
    """The stem has stride 2, so that no 3 × 3 × 3 convolution runs at full resolution."""

    def __init__(self, channel_counts: tuple[int, int, int] = CHANNEL_COUNTS) -> None:
        super().__init__()
        fine, middle, coarse = channel_counts
        self.stem = build_convolution(8, fine, 2, 2)
        self.encode_fine = ResidualBlock(fine)
        self.encode_middle = nn.Sequential(
            build_convolution(fine, middle, stride=2), ResidualBlock(middle)
        )
        self.encode_coarse = nn.Sequential(
            build_convolution(middle, coarse, stride=2), ResidualBlock(coarse)
        )
        self.context = nn.Conv3d(coarse, coarse, 1)
        self.decode_coarse = nn.Sequential(
            ResidualBlock(coarse), nn.ConvTranspose3d(coarse, middle, 2, 2)
        )
        self.decode_middle = nn.Sequential(
            ResidualBlock(middle), nn.ConvTranspose3d(middle, fine, 2, 2)
        )
        self.decode_fine = ResidualBlock(fine)
        self.head = nn.Sequential(build_convolution(2 * fine, 24, 1), nn.Conv3d(24, 8, 1))
        self.register_buffer("squared_offsets", torch.linspace(-1, 1, PATCH_SIZE) ** 2)

    def forward(self, inputs: Tensor) -> Tensor:
        stem = self.stem(self.encode_inputs(inputs))
        fine = self.encode_fine(stem)
        middle = self.encode_middle(fine)
        coarse = self.encode_coarse(middle)
        coarse = coarse + self.context(coarse.mean((2, 3, 4), keepdim=True))
        middle = middle + self.decode_coarse(coarse)
        fine = self.decode_fine(fine + self.decode_middle(middle))
        return unpack_cells(self.head(torch.cat([fine, stem], 1)))[:, 0]

    def encode_inputs(self, inputs: Tensor) -> Tensor:
        """Return four HU windows, the marks, the log width and the distance from the centre."""
        hu, marks, width_mm = inputs[:, :1], inputs[:, 1:3], inputs[:, 3:]
        core = slice(PATCH_SIZE // 2 - 2, PATCH_SIZE // 2 + 2)
        core_hu = hu[..., core, core, core].mean((2, 3, 4), keepdim=True)
        squares = self.squared_offsets
        radii = (squares[:, None, None] + squares[:, None] + squares).sqrt()
        channels = [
            (hu.clamp(-1000, 600) + 400) / 500,
            torch.tanh((hu + 750) / 200),
            torch.tanh((hu - 50) / 150),
            torch.tanh((hu - core_hu) / 50),
            4 * marks,
            torch.log(width_mm / CLICK_WIDTH_MM),
            (2 * radii - 2).expand_as(hu),
        ]
        return torch.cat(channels, 1)
