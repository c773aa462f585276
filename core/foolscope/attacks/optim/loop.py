"""The optimization loop of the any-target attacks. An algorithm supplies its objectives and its optimizer."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from foolscope.attacks.batch import AttackStep
from foolscope.attacks.optim.filters import apply_gaussian_blur
from foolscope.attacks.optim.parameterization import PerturbationParameterization
from foolscope.models.gradients import normalize_l2

_MAX_STEP_FACTOR = 1.3  # an optimizer that lacks a result may take this many times the planned steps


@dataclass(frozen=True)
class Candidate:
    """The adversarial batch that one step evaluates."""

    images: torch.Tensor
    """Floats in [0, 1], (N, C, h, w), differentiable with respect to the perturbation."""
    delta: torch.Tensor
    """The same perturbation as int8 levels, for `perturbation.add_delta`."""
    progress: float
    """The fraction of the planned steps, in (0, 1]."""
    rng: random.Random


@dataclass(frozen=True)
class ObjectiveOutput:
    """One objective's evaluation of a candidate."""

    loss: torch.Tensor
    """(N,), to be minimized."""
    margins: torch.Tensor
    """(N,), detached, in logits. Positive where the attack succeeds on the input that the objective evaluated."""
    exact: bool = False
    """Whether that input was the final image, so that a positive margin confirms a result."""
    blur_sigma: float = 0
    """Of the Gaussian blur that is applied to the gradient, in pixels."""
    blur_mask: torch.Tensor | None = None
    """bool, (N,): the images whose gradient is blurred. By default, all."""


class Objective(Protocol):
    """A loss. Its gradient is normalized for each image, so `weight` alone sets its share of the update."""

    weight: float

    def __call__(self, candidate: Candidate) -> ObjectiveOutput: ...


class PerturbationOptimizer:
    """An update rule for `normalized_delta`, (N, C, h, w), in which ±1 stands for ±ε."""

    def __init__(self, start: torch.Tensor) -> None:
        self.normalized_delta = start.detach().clamp(-1, 1)

    def step(self, gradient: torch.Tensor, margins: torch.Tensor, exact: bool, progress: float) -> None:
        """Update `normalized_delta`.

        Args:
            gradient: The weighted sum of the objectives' normalized gradients.
            margins: Each image's smallest margin among the objectives, (N,).
            exact: Whether every objective evaluated the final image.
            progress: The fraction of the planned steps, in (0, 1].
        """
        raise NotImplementedError

    @property
    def result(self) -> torch.Tensor:
        """The normalized perturbation to return if the attack stops now."""
        return self.normalized_delta

    @property
    def needs_more_steps(self) -> bool:
        """Whether the loop should continue past the planned steps."""
        return False


def apply_straight_through(images: torch.Tensor, quantized: torch.Tensor) -> torch.Tensor:
    """Straight-through estimator: return `quantized` in the forward pass, and propagate gradients to `images`."""
    return quantized.detach() + (images - images.detach())


def optimize_perturbation(
    objectives: Sequence[Objective],
    parameterization: PerturbationParameterization,
    optimizer: PerturbationOptimizer,
    *,
    step_count: int,
    seed: int,
    phase: str,
    metadata: Mapping[str, Any],
) -> Iterator[AttackStep]:
    """Minimize `objectives` for `step_count` steps, and yield after each, labelled with `phase` and `metadata`."""
    rng = random.Random(seed)
    done = 0
    while done < step_count or (optimizer.needs_more_steps and done < _MAX_STEP_FACTOR * step_count):
        done += 1
        progress = min(1, done / step_count)
        rounded_delta = parameterization.round_delta(optimizer.normalized_delta).requires_grad_()
        delta = parameterization.quantize_delta(optimizer.normalized_delta)
        gradient = torch.zeros_like(rounded_delta)
        outputs = []
        for objective in objectives:
            output = objective(Candidate(parameterization.apply_perturbation(rounded_delta), delta, progress, rng))
            gradient += objective.weight * _compute_direction(output, rounded_delta)
            outputs.append(output)
        margins = torch.stack([output.margins for output in outputs]).amin(0)
        optimizer.step(gradient, margins, all(output.exact for output in outputs), progress)
        result = parameterization.quantize_delta(optimizer.result)
        yield AttackStep(phase, done, max(done, step_count), result, margins, metadata)


def _compute_direction(output: ObjectiveOutput, normalized_delta: torch.Tensor) -> torch.Tensor:
    (gradient,) = torch.autograd.grad(output.loss.sum(), normalized_delta)
    if output.blur_sigma:
        blurred = apply_gaussian_blur(gradient, output.blur_sigma)
        gradient = blurred if output.blur_mask is None else blurred.where(output.blur_mask.view(-1, 1, 1, 1), gradient)
    return normalize_l2(gradient)
