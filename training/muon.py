"""The Muon optimiser, for short training runs."""

import torch
from torch import nn

_MOMENTUM = 0.9
_MIN_ROW_COUNT = 16


class Muon(torch.optim.Optimizer):
    """Moves each weight along its orthogonalised Nesterov momentum.

    `torch.optim.Muon` takes no convolution kernels, and its bfloat16 is slow on most CPUs.
    """

    def __init__(self, weights: list[nn.Parameter], learning_rate: float, decay: float) -> None:
        super().__init__(weights, {"lr": learning_rate, "weight_decay": decay})

    @torch.no_grad()
    def step(self) -> None:
        (group,) = self.param_groups
        for weight in group["params"]:
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            momentum.lerp_(weight.grad, 1 - _MOMENTUM)
            update = weight.grad.lerp(momentum, _MOMENTUM).flatten(1)
            values, vectors = torch.linalg.eigh(update @ update.T)
            scales = (values.clamp(min=0) + 1e-4 * values[-1] + 1e-20).rsqrt()
            update = (vectors * scales) @ vectors.T @ update
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(update.view(weight.shape), alpha=group["lr"])


def build_optimizers(network: nn.Module) -> list[torch.optim.Optimizer]:
    """Return Muon for the hidden weight matrices of `network`, and Adam for the rest."""
    weights, others = [], []
    for parameter in network.parameters():
        is_hidden = parameter.ndim > 1 and len(parameter) >= _MIN_ROW_COUNT
        (weights if is_hidden else others).append(parameter)
    return [Muon(weights, 0.01, 0.03), torch.optim.Adam(others, 3e-3, betas=(0.9, 0.99))]
