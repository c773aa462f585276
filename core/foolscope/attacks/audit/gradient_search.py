"""A staged sign-gradient search for an 8-bit perturbation within ε that changes a prediction.

Steps have momentum and a cosine schedule. The first stage moves away from the label. Later stages aim at single
classes or restart at random, since one run often converges toward the wrong class. They attack only the images whose
remaining margin is small beside what earlier stages removed.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch

from foolscope.attacks.audit.state import SearchState
from foolscope.attacks.audit.target import AuditTarget, LogitsFunction, add_levels, compute_violations
from foolscope.constants import MAX_PIXEL_VALUE
from foolscope.models.gradients import normalize_l2
from foolscope.utils.devices import enable_gradients, exact_precision


@dataclass(frozen=True, eq=False)
class GradientEstimator:
    """A source of gradients for the search."""

    name: str
    """The attack's name in reports."""
    compute_logits: LogitsFunction
    compute_fast_logits: LogitsFunction | None = None
    draws: int = 1
    """Passes to average at each step, which is expectation over transformation (EOT)."""
    smoothing: float = 0
    """The size of the noise added to each draw, as a fraction of ε."""
    exact_forward: bool = True
    """Whether its logits are the real model's."""
    relaxed: bool = False
    """Whether it differentiates the model's own weights, with the non-differentiable steps approximated."""

    def compute_gradient(
        self,
        target: AuditTarget,
        images: torch.Tensor,
        labels: torch.Tensor,
        *,
        eps: float = 0,
        competing_classes: torch.Tensor | None = None,
        fast: bool = False,
        seed: int | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the mean violations, (N, classes), and the gradient of the loss with respect to `images`.

        The loss is the violation of each image's class in `competing_classes`, or else the logsumexp of all its
        violations. `eps`, in levels, scales the smoothing noise. `seed` fixes a randomized model's draws.
        """
        compute_logits = (fast and self.compute_fast_logits) or self.compute_logits
        violation_samples = []
        with enable_gradients(), exact_precision(target.device), target.seed_draws(seed):
            gradient = torch.zeros_like(images)
            for draw in range(self.draws):
                inputs = images.clone()
                if self.smoothing:
                    if draw % 2 == 0:
                        noise = self.smoothing * eps / MAX_PIXEL_VALUE * target.draw_signs(*images.shape)
                    inputs = (images + (-1) ** draw * noise).clamp(0, 1)  # antithetic pairs
                violations = compute_violations(compute_logits(inputs.requires_grad_()), labels.clone())
                if competing_classes is None:
                    loss = violations.logsumexp(1)
                else:
                    loss = violations.gather(1, competing_classes[:, None].clone())
                if loss.requires_grad:
                    (draw_gradient,) = torch.autograd.grad(loss.sum(), inputs, materialize_grads=True)
                    gradient += draw_gradient.nan_to_num(0, 0, 0)
                violation_samples.append(violations.detach())
        return torch.stack(violation_samples).mean(0), gradient / self.draws


@dataclass(frozen=True)
class _Stage:
    steps: int
    competing_ranks: range | None = None
    """One run aims at each of these wrong classes, ranked on the clean image. None is one run against all."""
    max_margin_ratio: float = math.inf
    """An image is attacked if its remaining margin is at most this multiple of the margin removed so far."""
    start: Literal["clean", "random", "best"] = "clean"


_MAX_COMPETING_CLASSES = 9
_STAGES = (
    _Stage(10),
    _Stage(10, range(2), 1),
    _Stage(10, range(2, _MAX_COMPETING_CLASSES), 0.4),
    _Stage(30, None, 0.25, "best"),
    _Stage(30, range(3), 0.1, "random"),
    _Stage(40, None, 0.05, "best"),
)
# Each step of an averaged estimator costs several passes.
_AVERAGED_STAGES = (_Stage(8), _Stage(6, range(3), 0.7), _Stage(20, None, 0.5, "best"))
_RANDOMIZED_CONFIRMATION_STEP = 3  # a confirmation takes many draws, so it is tried once in each stage
_MOMENTUM = 0.5
_AVERAGED_MOMENTUM = 0.85
_CONFIRMATION_RATIO = 0.03  # an estimate this close to 0, beside the clean margin, is checked on the real model


class GradientSearch:
    """Attacks the robust images of `state` with gradients from `estimator`, within `eps` levels.

    Attributes:
        attacked_mask: The images that were robust at the start, (N,).
        has_gradient: Whether any gradient of each image was nonzero, (N,).
        confirmed_margins: The lowest margin that the real model gave for a candidate of this search, (N,).
    """

    def __init__(self, state: SearchState, estimator: GradientEstimator, eps: int) -> None:
        self._state = state
        self._estimator = estimator
        self._eps = eps
        self._averaged = estimator.draws > 1
        self._initial_margins = torch.zeros_like(state.margins)
        self._lowest_margins = torch.full_like(state.margins, torch.inf)
        self._competing_classes: dict[int, list[int]] = {}
        self.attacked_mask = state.robust_mask
        self.has_gradient = torch.zeros_like(state.robust_mask)
        self.confirmed_margins = state.clean_margins.clone()

    def iterate_steps(self) -> Iterator[None]:
        """Run the search, and yield after each pass over a batch so that the consumer can stop."""
        state = self._state
        for stage in _AVERAGED_STAGES if self._averaged else _STAGES:
            eligible_mask = state.robust_mask
            if stage.max_margin_ratio < math.inf:
                removed = self._initial_margins - self._lowest_margins
                is_close = (self._lowest_margins <= stage.max_margin_ratio * removed) | (state.accuracy < 1)
                eligible_mask = eligible_mask & is_close & self.has_gradient
            rows = eligible_mask.nonzero()[:, 0].tolist()
            ranks = stage.competing_ranks
            # The runs of a stage share batches, since a small model's pass costs about the same for few images.
            runs = [(row, 0) for row in rows]
            if ranks is not None:
                runs = [
                    (row, self._competing_classes[row][rank])
                    for rank in ranks
                    for row in rows
                    if rank < len(self._competing_classes[row])
                ]
            if runs:
                for batch in torch.tensor(runs, device=state.target.device).split(state.target.batch_size):
                    batch = batch[state.robust_mask[batch[:, 0]]]
                    if len(batch):
                        yield from self._run_stage(stage, batch[:, 0], None if ranks is None else batch[:, 1])

    def _run_stage(self, stage: _Stage, rows: torch.Tensor, competing_classes: torch.Tensor | None) -> Iterator[None]:
        """Attack the images at `rows`, which may repeat, each toward its class in `competing_classes`."""
        state = self._state
        delta = state.delta[rows]
        if stage.start == "clean":
            delta = torch.zeros_like(delta)
        elif stage.start == "random":
            delta = self._eps * state.target.draw_signs(*delta.shape)
        momentum = torch.zeros_like(delta)
        best_delta = delta.clone()
        best_margins = torch.full_like(state.margins[rows], torch.inf)
        for step in range(stage.steps + 1):
            pixels = state.pixels[rows]
            delta = delta.clamp(-self._eps, self._eps).clamp(-pixels.ceil(), MAX_PIXEL_VALUE - pixels.floor())
            candidate = delta.round()
            violations, gradient = self._estimator.compute_gradient(
                state.target,
                add_levels(pixels, candidate),
                state.labels[rows],
                eps=self._eps,
                competing_classes=competing_classes,
                fast=stage.start != "best",
            )
            margins = -violations.amax(1)
            if stage.max_margin_ratio == math.inf and step == 0:
                self._record_clean_point(rows, violations, gradient)
            # The lowest of many noisy margins is mostly chance, so an averaged search keeps its latest point.
            improved = (margins < best_margins) | self._averaged
            best_margins = torch.where(improved, margins, best_margins)
            best_delta = torch.where(improved[:, None, None, None], candidate, best_delta)
            if not state.target.randomized or step == _RANDOMIZED_CONFIRMATION_STEP:
                is_promising = improved & (margins < _CONFIRMATION_RATIO * self._initial_margins[rows])
                self._submit(rows[is_promising], candidate[is_promising])
            yield

            step_size = self._eps * (1 + math.cos(math.pi * step / stage.steps)) / (4 if stage.start == "best" else 2)
            momentum = (_AVERAGED_MOMENTUM if self._averaged else _MOMENTUM) * momentum + normalize_l2(gradient)
            delta = delta + step_size * momentum.sign()
            active = state.robust_mask[rows] & self.has_gradient[rows]
            if not active.all():
                rows, delta, momentum, best_delta, best_margins = (
                    tensor[active] for tensor in (rows, delta, momentum, best_delta, best_margins)
                )
                competing_classes = None if competing_classes is None else competing_classes[active]
            if not len(rows):
                return
        self._lowest_margins.scatter_reduce_(0, rows, best_margins, "amin")
        self._submit(rows, best_delta)

    def _record_clean_point(self, rows: torch.Tensor, violations: torch.Tensor, gradient: torch.Tensor) -> None:
        self._initial_margins[rows] = -violations.amax(1)
        self.has_gradient[rows] = gradient.flatten(1).any(1)
        competing_class_count = min(int(violations[0].isfinite().sum()), _MAX_COMPETING_CLASSES)
        ranked_classes = violations.topk(competing_class_count).indices
        self._competing_classes.update(zip(rows.tolist(), ranked_classes.tolist(), strict=True))

    def _submit(self, rows: torch.Tensor, delta: torch.Tensor) -> None:
        if not len(rows):
            return
        margins = self._state.submit(rows, delta, self._estimator.name)
        self.confirmed_margins.scatter_reduce_(0, rows, margins, "amin")
