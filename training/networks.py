"""What the training commands share: their options, the optimisation loop and the ONNX export."""

import math
from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from pathlib import Path
from time import monotonic
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from retrieval.model import SHIPPED_MODEL_DIRECTORY

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

_LEARNING_RATE = 4e-3
_WARMUP_STEP_COUNT = 100
_REPORT_INTERVAL_STEPS = 500


def build_parser(name: str, step_count: int, batch_size: int, test_fold: int) -> ArgumentParser:
    """Return the parser of `python -m training.<name>`, with the given defaults."""
    parser = ArgumentParser(f"python -m training.{name}", description=f"Train {name}.onnx.")
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--output", type=Path, default=SHIPPED_MODEL_DIRECTORY / f"{name}.onnx")
    parser.add_argument("--steps", type=int, default=step_count)
    parser.add_argument("--batch-size", type=int, default=batch_size)
    parser.add_argument("--max-seconds", type=float, default=math.inf, help="shortens the schedule")
    parser.add_argument("--test-folds", type=int, nargs="*", default=[test_fold], help="left out")
    return parser


def build_convolution(in_count: int, out_count: int, size: int = 3, stride: int = 1) -> nn.Module:
    convolution = nn.Conv3d(in_count, out_count, size, stride, (size - 1) // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm3d(out_count), nn.ReLU())


class ResidualBlock(nn.Module):
    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.convolution = build_convolution(channel_count, channel_count)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.convolution(features)


def unpack_cells(cells: Tensor) -> Tensor:
    """Turn `[n, 8 * c, z, y, x]`, with 2 × 2 × 2 voxels per cell, into `[n, c, 2z, 2y, 2x]`."""
    count, _, depth, height, width = cells.shape
    voxels = cells.reshape(count, -1, 2, 2, 2, depth, height, width).permute(0, 1, 5, 2, 6, 3, 7, 4)
    return voxels.reshape(count, -1, 2 * depth, 2 * height, 2 * width)


def fit_network[Targets](
    network: nn.Module,
    draw_batch: Callable[[], tuple[Tensor, Targets]],
    compute_loss: Callable[[Tensor, Targets], Tensor],
    step_count: int,
    max_seconds: float,
    optimizers: Sequence[torch.optim.Optimizer] = (),
) -> None:
    """Fit `network` on `DEVICE`, for `step_count` steps or `max_seconds`, whichever is shorter.

    `draw_batch` returns inputs and targets. `optimizers` replace AdamW. `network` is left on the
    CPU, in evaluation mode.
    """
    torch.set_flush_denormal(True)
    torch.backends.cudnn.benchmark = True
    network.to(DEVICE, memory_format=torch.channels_last_3d).train()
    optimizers = optimizers or [
        torch.optim.AdamW(
            network.parameters(), _LEARNING_RATE, (0.9, 0.99), weight_decay=0.05, fused=True
        )
    ]
    start, step = monotonic(), 0
    while (progress := max(step / step_count, (monotonic() - start) / max_seconds)) < 1:
        step += 1
        factor = min(step / _WARMUP_STEP_COUNT, 1, 1.3 * (1 - progress))
        with DEVICE:
            inputs, targets = draw_batch()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=DEVICE.type == "cuda"):
            logits = network(inputs)
        loss = compute_loss(logits, targets)
        network.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * factor
            optimizer.step()
        if step % _REPORT_INTERVAL_STEPS == 1:
            print(f"step {step}: loss {loss.item():.3f}, {monotonic() - start:.0f} s", flush=True)
    print(f"finished after {step} steps", flush=True)
    network.to("cpu", memory_format=torch.contiguous_format).eval()


def export_network(
    network: nn.Module, example: Tensor, path: Path, dynamic_axes: dict[int, Any] | None = None
) -> None:
    """Write `network` as ONNX, without the exporter's stack traces and file paths."""
    program = torch.onnx.export(network, (example,), dynamic_shapes=(dynamic_axes,), verbose=False)
    model = program.model_proto
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        part.ClearField("metadata_props")
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
