"""A 3D U-Net from HU to the output channels of `retrieval.detection.stages`."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from retrieval.detection.stages import LOG_HALF_WIDTH, LOGIT
from training.networks import ResidualBlock, build_convolution

CHANNEL_COUNTS = (16, 32, 48)


class DetectionNetwork(nn.Module):
    """The stem has stride 2, so that no convolution runs at full resolution."""

    def __init__(self) -> None:
        super().__init__()
        fine, middle, coarse = CHANNEL_COUNTS
        self.encode_fine = nn.Sequential(build_convolution(1, fine, 4, 2), ResidualBlock(fine))
        self.encode_middle = _build_level(fine, middle)
        self.encode_coarse = _build_level(middle, coarse)
        self.reduce_coarse = nn.Sequential(nn.Dropout3d(0.1), nn.Conv3d(coarse, middle, 1))
        self.decode_middle = nn.Sequential(ResidualBlock(middle), nn.Conv3d(middle, fine, 1))
        output = nn.Conv3d(2 * fine, LOG_HALF_WIDTH.stop, 1)
        self.head = nn.Sequential(build_convolution(fine, 2 * fine, 1), output)
        with torch.no_grad():
            output.weight *= 0.1
            output.bias[LOGIT], output.bias[LOG_HALF_WIDTH] = -6.0, 1.5

    def forward(self, hu: Tensor) -> Tensor:
        fine = self.encode_fine((hu.clamp(-1000, 600) + 500) / 400)
        middle = self.encode_middle(fine)
        coarse = self.reduce_coarse(self.encode_coarse(middle))
        middle = self.decode_middle(middle + _upsample_features(coarse))
        return self.head(fine + _upsample_features(middle))


def _build_level(in_count: int, out_count: int) -> nn.Module:
    return nn.Sequential(build_convolution(in_count, out_count, stride=2), ResidualBlock(out_count))


def _upsample_features(features: Tensor) -> Tensor:
    """Repeat each cell twice along z, y and x."""
    if not torch.onnx.is_in_onnx_export():
        return functional.interpolate(features, scale_factor=2.0).to(features.dtype)
    # ONNX Runtime resizes planes several times faster than volumes.
    planes = functional.interpolate(features.flatten(1, 2), scale_factor=2.0)
    planes = planes.unflatten(1, features.shape[1:3])
    return torch.stack([planes, planes], 3).flatten(2, 3)
