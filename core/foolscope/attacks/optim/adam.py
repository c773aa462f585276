"""Adam for a single tensor, projected to [-1, 1]."""

import torch
from torch.optim.adam import adam


class BoundedAdam:
    """Functional, because `torch.optim.Adam` initializes CUDA, which ZeroGPU forbids outside a GPU call."""

    def __init__(self, normalized_delta: torch.Tensor, betas: tuple[float, float] = (0.9, 0.999)) -> None:
        """Optimize `normalized_delta`, in which ±1 stands for ±ε, in place."""
        self.normalized_delta = normalized_delta
        self._values = normalized_delta.detach()
        self._betas = betas
        self._first_moment = torch.zeros_like(self._values)
        self._second_moment = torch.zeros_like(self._values)
        self._step_count = torch.zeros(())

    def step(self, gradient: torch.Tensor, learning_rate: float) -> None:
        """Take one step against `gradient`, with `learning_rate` in units of ε, then clamp to [-1, 1]."""
        adam(
            [self._values],
            [gradient],
            [self._first_moment],
            [self._second_moment],
            [],
            [self._step_count],
            foreach=False,
            amsgrad=False,
            beta1=self._betas[0],
            beta2=self._betas[1],
            lr=learning_rate,
            weight_decay=0,
            eps=1e-8,
            maximize=False,
        )
        self._values.clamp_(-1, 1)
