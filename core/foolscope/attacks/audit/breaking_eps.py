"""The smallest ε that breaks each image, by a bisection on ε that keeps optimizing the perturbation's direction.

Perturbations are not rounded to 8 bits here, since an undefended model breaks at a fraction of one level.
"""

import math
from collections.abc import Generator

import torch

from foolscope.attacks.audit.gradient_search import GradientEstimator
from foolscope.attacks.audit.state import SearchState
from foolscope.attacks.audit.target import add_levels, compute_violations
from foolscope.constants import MAX_EPS
from foolscope.models.gradients import normalize_l2

MIN_BREAKING_EPS = 1 / 256
_STEPS = 12
_INITIAL_LOG_STEP = 0.7
_FINAL_LOG_STEP = 0.02
_STEP_DECAY = 0.5  # applied whenever an image crosses the decision boundary
_MOMENTUM = 0.6


def search_breaking_eps(
    state: SearchState, estimator: GradientEstimator | None, survived_eps: torch.Tensor
) -> Generator[None, None, torch.Tensor]:
    """Return an upper bound on each image's breaking ε, in levels, (N,). Yields after each pass.

    It is 0 for an image that is misclassified when clean, and infinite for one that withstands `MAX_EPS`. On a
    randomized model, an image is broken once most draws are wrong.

    Args:
        state: Its best perturbations are the starting points.
        estimator: Improves their direction. With None, they are only scaled.
        survived_eps: The largest ε that each image is known to withstand, (N,); 0 for none.
    """
    sizes = state.delta.abs().flatten(1).amax(1)
    breaking_eps = torch.where(state.accuracy <= 0.5, sizes.maximum(1.01 * survived_eps), torch.inf)
    breaking_eps = torch.where(state.clean_margins < 0, 0, breaking_eps)
    for rows in (breaking_eps > 0).nonzero()[:, 0].split(state.target.batch_size):
        if not len(rows):
            break
        directions = state.delta[rows] / sizes[rows].clamp_min(1)[:, None, None, None]
        lower_bounds = (1.01 * survived_eps[rows]).clamp(MIN_BREAKING_EPS, MAX_EPS)
        progress = (state.clean_margins - state.margins)[rows].clamp_min(1e-12)
        linear_estimates = sizes[rows].clamp_min(1) * (state.clean_margins[rows] / progress).clamp_max(4)
        breaking_eps[rows] = yield from _bisect_eps(
            state, estimator, rows, directions, linear_estimates, lower_bounds, breaking_eps[rows]
        )
    return breaking_eps


def _bisect_eps(
    state: SearchState,
    estimator: GradientEstimator | None,
    rows: torch.Tensor,
    directions: torch.Tensor,
    eps: torch.Tensor,
    lower_bounds: torch.Tensor,
    best_eps: torch.Tensor,
) -> Generator[None, None, torch.Tensor]:
    target = state.target
    # The perturbation already favours one wrong class, and a smaller one of the same direction should too.
    logits = target.sample_logits(add_levels(state.pixels[rows], state.delta[rows]), draws=4).mean(0)
    competing_classes = compute_violations(logits, state.labels[rows]).argmax(1)
    log_steps = torch.full_like(eps, _INITIAL_LOG_STEP)
    momentum = torch.zeros_like(directions)
    was_broken = torch.zeros_like(eps, dtype=torch.bool)
    for step in range(_STEPS):
        active = (log_steps > _FINAL_LOG_STEP).nonzero()[:, 0]
        if not len(active):
            break
        eps = eps.minimum(best_eps).clamp_max(MAX_EPS).maximum(lower_bounds)
        images = add_levels(state.pixels[rows[active]], (eps[:, None, None, None] * directions)[active])
        labels = state.labels[rows[active]]
        is_broken = was_broken.clone()
        if estimator:
            violations, gradient = estimator.compute_gradient(
                target, images, labels, eps=float(eps[active].mean()), competing_classes=competing_classes[active]
            )
            momentum[active] = _MOMENTUM * momentum[active] + normalize_l2(gradient)
            step_size = (1 + math.cos(math.pi * step / _STEPS)) / 4
            directions = (directions + step_size * momentum.sign()).clamp(-1, 1)
        if estimator and estimator.exact_forward and not target.randomized:
            is_broken[active] = violations.amax(1) > 0
        else:
            is_broken[active] = target.evaluate(images, labels)[1] <= 0.5
        best_eps[active] = torch.where(is_broken, eps.minimum(best_eps), best_eps)[active]
        at_bound = torch.where(is_broken, eps <= lower_bounds, eps >= MAX_EPS)
        crossed = (is_broken != was_broken) & (step > 0)
        log_steps = torch.where(crossed | at_bound, _STEP_DECAY * log_steps, log_steps)
        eps = eps * torch.where(is_broken, -log_steps, log_steps).exp()
        was_broken = is_broken
        yield
    return best_eps
