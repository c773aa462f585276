"""The Muon optimizer (Jordan et al., 2024) for convolutions and linear layers."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from foolscope.utils.devices import supports_bfloat16

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_NEWTON_SCHULZ_STEPS = 5
_MOMENTUM = 0.95
_ADAM_UPDATE_RMS = 0.2  # scaling to this lets Muon and AdamW share a learning rate


def orthogonalize_matrices(matrices: torch.Tensor) -> torch.Tensor:
    """Move every singular value of a batch of matrices, shape (N, rows, columns), to about 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    result = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    if supports_bfloat16(matrices.device):
        result = result.bfloat16()
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = result @ result.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        result = torch.baddbmm(result, polynomial, result, beta=linear)
    return result.to(matrices.dtype)


class Muon(torch.optim.Optimizer):
    """Orthogonalized Nesterov momentum. Unlike `torch.optim.Muon`, it takes kernels, and batches equal shapes."""

    def __init__(self, parameters: Iterable[torch.Tensor], lr: float, weight_decay: float) -> None:
        by_shape = defaultdict(list)
        for parameter in parameters:
            by_shape[parameter.shape].append(parameter)
        groups = [{"params": members} for members in by_shape.values()]
        super().__init__(groups, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            parameters = group["params"]
            gradients = torch.stack([parameter.grad for parameter in parameters]).flatten(2)
            state = self.state[parameters[0]]
            if not state:
                state["momentum"] = torch.zeros_like(gradients)
            state["momentum"].lerp_(gradients, 1 - _MOMENTUM)
            updates = orthogonalize_matrices(gradients.lerp_(state["momentum"], _MOMENTUM))
            step_size = group["lr"] * _ADAM_UPDATE_RMS * max(updates.shape[1:]) ** 0.5
            for parameter, update in zip(parameters, updates, strict=True):
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.sub_(update.reshape(parameter.shape), alpha=step_size)
