"""The optimizers and learning-rate schedule of a training run."""

from collections import defaultdict

import torch
from torch import nn

from foolscope.training.config import Hyperparameters
from foolscope.training.muon import Muon
from foolscope.utils.distributed import DistributedContext

STATE_PREFIXES = ("optimiser.", "muon.")
"""Of the tensor keys of AdamW's and Muon's state in training.safetensors."""
_WARMUP_STEPS = {"guided": 25, "patch-unet": 60}
# Multiples of the learning rate. A layer's gate moves all its channels, and compounds with depth.
_RATE_MULTIPLIERS = {"mix": 3, "channel_gates": 4, "layer_gates": 0.8}
_SHORT_RUN_SAMPLES = 2000  # longer guided runs take smaller steps, since the gates' gradients are mostly noise


def _is_hidden_matrix(name: str, parameter: torch.Tensor) -> bool:
    return parameter.dim() > 1 and name.endswith(".weight") and not name.startswith("output.")


class ScheduledOptimizer:
    """AdamW, with Muon for the hidden matrices of a patch UNet."""

    def __init__(self, generator: nn.Module, recipe: Hyperparameters, distributed: DistributedContext) -> None:
        self.recipe = recipe
        self.distributed = distributed
        self.parameters = list(generator.parameters())
        matrices = []
        by_multiplier = defaultdict(list)
        for name, parameter in generator.named_parameters():
            if recipe.architecture.kind == "patch-unet" and _is_hidden_matrix(name, parameter):
                matrices.append(parameter)
            else:
                by_multiplier[_RATE_MULTIPLIERS.get(name, 1)].append(parameter)
        groups = [{"params": members, "multiplier": multiplier} for multiplier, members in by_multiplier.items()]
        adam = torch.optim.AdamW(groups, betas=recipe.betas, weight_decay=recipe.weight_decay, foreach=True)
        self.optimizers: list[torch.optim.Optimizer] = [adam]
        if matrices:
            self.optimizers.append(Muon(matrices, recipe.learning_rate, recipe.weight_decay))

    def _compute_learning_rate(self, sample_count: int) -> float:
        recipe = self.recipe
        if not recipe.decay:
            return recipe.learning_rate
        warmup_samples = min(_WARMUP_STEPS[recipe.architecture.kind] * recipe.batch, recipe.samples / 10)
        factor = max(0, min(1, sample_count / warmup_samples, 1.32 - 1.3 * sample_count / recipe.samples))
        if recipe.architecture.kind == "guided":
            factor *= min(1, _SHORT_RUN_SAMPLES / recipe.samples) ** 0.25
        return recipe.learning_rate * factor

    def step(self, sample_count: int) -> None:
        """Apply and clear the gradients, averaged over all processes, after `sample_count` samples of the run."""
        self.distributed.average_tensors([each.grad for each in self.parameters if each.grad is not None])
        if self.recipe.decay:
            nn.utils.clip_grad_norm_(self.parameters, 1)
        learning_rate = self._compute_learning_rate(sample_count)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group.get("multiplier", 1) * learning_rate
            optimizer.step()
            optimizer.zero_grad()

    def get_state(self) -> dict[str, torch.Tensor]:
        """Return the optimizers' tensors, under keys that start with one of `STATE_PREFIXES`."""
        tensors: dict[str, torch.Tensor] = {}
        for prefix, optimizer in zip(STATE_PREFIXES, self.optimizers, strict=False):
            for index, state in optimizer.state_dict()["state"].items():
                tensors |= {f"{prefix}{index}.{name}": value for name, value in state.items()}
        return tensors

    def load_state(self, tensors: dict[str, torch.Tensor]) -> None:
        """Restore what `get_state` returned."""
        for prefix, optimizer in zip(STATE_PREFIXES, self.optimizers, strict=False):
            state: defaultdict[int, dict[str, torch.Tensor]] = defaultdict(dict)
            for key, value in tensors.items():
                if key.startswith(prefix):
                    _, index, name = key.split(".")
                    state[int(index)][name] = value
            optimizer.load_state_dict(optimizer.state_dict() | {"state": dict(state)})
