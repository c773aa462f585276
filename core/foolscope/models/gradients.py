"""Smoothed backward passes, logit losses and gradient normalization."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from foolscope.models.layers import Layer

Swap = Callable[[nn.Module], nn.Module]


class _SoftGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, sharpness: float) -> torch.Tensor:
        ctx.save_for_backward((values * sharpness).sigmoid_())
        return values.relu()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad * ctx.saved_tensors[0], None


class SoftReLU(nn.Module):
    """A ReLU whose backward pass uses a sigmoid gate, so that units just below zero get a gradient."""

    def __init__(self, sharpness: float) -> None:
        super().__init__()
        self.sharpness = sharpness

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return _SoftGate.apply(values, self.sharpness) if values.requires_grad else values.relu()


def get_gate_sharpness(layers: Sequence[Layer]) -> float:
    """Return the sigmoid gate's slope for `layers`. Activations are about ten times larger without BatchNorm."""
    return 10 if any(isinstance(layer.module, nn.BatchNorm2d) for layer in layers) else 1


def create_soft_relu_swap(layers: Sequence[Layer], softness: float = 1) -> Swap:
    """Return a swap of each ReLU for a SoftReLU, whose gate is widened by `softness`. Outputs do not change."""
    sharpness = get_gate_sharpness(layers) / softness
    return lambda module: SoftReLU(sharpness) if type(module) is nn.ReLU else module


class _PatchEmbedding(nn.Module):
    """A convolution over disjoint square patches as a matrix product, whose backward pass is faster on a CPU."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.patch_size = convolution.stride[0]
        self.weight = convolution.weight
        self.bias = convolution.bias

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        patches = F.pixel_unshuffle(images, self.patch_size).movedim(1, -1)
        return F.linear(patches, self.weight.flatten(1), self.bias).movedim(-1, 1)


def swap_patch_embedding(module: nn.Module) -> nn.Module:
    """The swap of a vision transformer's only convolution for an equivalent matrix product."""
    return _PatchEmbedding(module) if type(module) is nn.Conv2d else module


def swap_modules(network: nn.Module, swap: Swap) -> None:
    """Replace each module of `network` by `swap(module)`, in place."""
    for name, module in list(network.named_modules(remove_duplicate=False)):
        if (other := swap(module)) is not module:
            network.set_submodule(name, other)


def compute_log_odds(logits: torch.Tensor, classes: torch.Tensor, non_target_weight: float = 1) -> torch.Tensor:
    """Return the logit of `classes`, (N,), minus `non_target_weight` times the logsumexp of the other `logits`.

    At a non_target_weight of 1 it is the class's log-odds. Unlike a probability it never saturates, so an attack keeps
    gaining after it first succeeds.
    """
    others = logits.scatter(1, classes[:, None], -torch.inf)
    return logits.gather(1, classes[:, None])[:, 0] - non_target_weight * others.logsumexp(1)


def compute_logit_margin(logits: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
    """Return the logit of `classes`, (N,), minus the largest other one in `logits`, (N, K)."""
    return logits.gather(1, classes[:, None])[:, 0] - logits.scatter(1, classes[:, None], -torch.inf).amax(1)


def normalize_l2(grad: torch.Tensor) -> torch.Tensor:
    """Scale each image's gradient in `grad`, (N, C, H, W), to an L2 norm of 1."""
    return grad / torch.linalg.vector_norm(grad, dim=(1, 2, 3), keepdim=True).clamp_min(1e-20)


def normalize_rms(grad: torch.Tensor) -> torch.Tensor:
    """Scale each image's gradient in `grad`, (N, C, H, W), to a root mean square of 1."""
    return normalize_l2(grad) * grad[0].numel() ** 0.5
