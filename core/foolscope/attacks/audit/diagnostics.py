"""Tests for obfuscated gradients (Athalye et al., 2018), and the gradient estimators that their results call for."""

from collections import deque
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
import torch.nn.functional as F

from foolscope.attacks.audit.gradient_search import GradientEstimator
from foolscope.attacks.audit.relaxation import RelaxedModel
from foolscope.attacks.audit.square import iterate_square_steps
from foolscope.attacks.audit.state import SearchState
from foolscope.attacks.audit.target import AuditTarget, add_levels, compute_violations
from foolscope.constants import MAX_PIXEL_VALUE

Symptom = Literal["randomized", "no gradient", "zero gradient", "preprocessing", "shattered gradient", "weak gradient"]

SYMPTOM_DESCRIPTIONS: dict[Symptom, str] = {
    "randomized": "its outputs are random",
    "no gradient": "it passes no gradient to its input",
    "zero gradient": "its gradient is zero or saturated",
    "preprocessing": "a preprocessing or rounding step changes its gradient",
    "shattered gradient": "its gradient disagrees with finite differences",
    "weak gradient": "a short random search does about as well as its gradient",
}

_SAMPLE_COUNT = 4
_EOT_DRAWS = 4
_SMOOTHING_DRAWS = 6
_SMOOTHING_FRACTION = 0.5
_MIN_COSINE = 0.97  # two gradients this similar lead to the same search
_DIFFERENCE_LEVELS = 0.03  # at a whole level, even a healthy ResNet-50 is far from linear
_DIFFERENCE_REPEATS = 12
_MAX_DIFFERENCE_ERROR = 0.6
_PROBE_QUERIES = 16
_MAX_BLACK_BOX_RATIO = 0.9  # on an adversarially trained model, coarse squares can reach half of what gradients do


@dataclass
class Diagnosis:
    """What is wrong with a model's own gradient, and the estimators to attack with instead."""

    symptoms: list[Symptom] = field(default_factory=list)
    estimators: list[GradientEstimator] = field(default_factory=list)


def create_direct_estimator(target: AuditTarget) -> GradientEstimator:
    """Return the model's own gradient, averaged over draws if the model is randomized."""
    estimator = GradientEstimator("gradient", target.compute_logits, target.compute_fast_logits)
    return _average_over_draws(estimator, target)


def _average_over_draws(estimator: GradientEstimator, target: AuditTarget) -> GradientEstimator:
    if not target.randomized:
        return estimator
    return replace(estimator, name=f"{estimator.name} + EOT", draws=max(estimator.draws, _EOT_DRAWS))


def try_gradient(
    estimator: GradientEstimator, target: AuditTarget, images: torch.Tensor, labels: torch.Tensor
) -> torch.Tensor | None:
    """Return one draw of the estimator's gradient, always the same draw, or None if the model cannot give one."""
    try:
        return replace(estimator, draws=1).compute_gradient(target, images, labels, seed=0)[1]
    except Exception:  # the model's code may raise anything for a tensor that requires a gradient
        return None


def diagnose_gradients(
    state: SearchState, eps: int, direct: GradientEstimator | None, has_gradient: torch.Tensor
) -> Diagnosis:
    """Test the model's gradient on a few images that a search with it has failed to break.

    Args:
        state: The state after that search; it must have a robust image.
        eps: The budget of that search, in levels.
        direct: The model's own gradient, or None if it has none.
        has_gradient: Whether that gradient was nonzero for each image, (N,).
    """
    target = state.target
    robust_rows = state.get_robust_rows()
    # Masking may affect only some images: those on which the search made the least progress.
    progress = torch.where(state.robust_mask, 1 - state.margins / state.clean_margins.clamp_min(1e-12), torch.inf)
    rows = progress.argsort()[: min(_SAMPLE_COUNT, target.batch_size)]
    images = add_levels(state.pixels[rows], torch.zeros_like(state.pixels[rows]))
    labels = state.labels[rows]
    diagnosis = Diagnosis()

    direct_gradient = try_gradient(direct, target, images, labels) if direct else None
    if direct_gradient is None:
        diagnosis.symptoms.append("no gradient")
    elif not has_gradient[robust_rows].all():
        diagnosis.symptoms.append("zero gradient")
    elif _compute_difference_error(state, rows, direct_gradient) > _MAX_DIFFERENCE_ERROR:
        diagnosis.symptoms.append("shattered gradient")
    elif not target.randomized and _is_matched_by_random_search(state, rows[state.robust_mask[rows]], eps):
        diagnosis.symptoms.append("weak gradient")

    smoothable = direct
    bpda = GradientEstimator("BPDA", RelaxedModel(target, images, exact_forward=True), relaxed=True)
    bpda_gradient = try_gradient(bpda, target, images, labels)
    if _adds_information(bpda_gradient, direct_gradient):
        diagnosis.estimators.append(bpda)
        diagnosis.symptoms = diagnosis.symptoms or ["preprocessing"]
        smoothable = bpda
    if diagnosis.symptoms and not target.randomized:
        relaxed_model = RelaxedModel(target, images, exact_forward=False)
        surrogate = GradientEstimator(
            "transfer from the undefended model", relaxed_model, exact_forward=False, relaxed=True
        )
        if _adds_information(try_gradient(surrogate, target, images, labels), bpda_gradient):
            diagnosis.estimators.append(surrogate)
    for name, compute_logits in target.surrogates.items():
        diagnosis.estimators.append(GradientEstimator(f"transfer from {name}", compute_logits, exact_forward=False))
    if smoothable and {"shattered gradient", "weak gradient"} & {*diagnosis.symptoms}:
        smoothed = GradientEstimator(
            "smoothed gradient",
            smoothable.compute_logits,
            draws=_SMOOTHING_DRAWS,
            smoothing=_SMOOTHING_FRACTION,
            exact_forward=False,
        )
        diagnosis.estimators.append(smoothed)
    diagnosis.estimators = [
        _average_over_draws(estimator, target) if estimator.exact_forward else estimator
        for estimator in diagnosis.estimators
    ]
    return diagnosis


def _adds_information(gradient: torch.Tensor | None, reference: torch.Tensor | None) -> bool:
    """Whether `gradient` is nonzero for some image and points elsewhere than `reference`."""
    if gradient is None:
        return False
    differs = gradient.flatten(1).any(1)
    if reference is not None:
        differs &= F.cosine_similarity(gradient.flatten(1), reference.flatten(1), eps=1e-30) < _MIN_COSINE
    return bool(differs.any())


def _compute_difference_error(state: SearchState, rows: torch.Tensor, gradient: torch.Tensor) -> float:
    """Return the RMS relative error of the loss change that `gradient` predicts for a tiny random step."""
    target = state.target
    pixels = state.pixels[rows]
    images = add_levels(pixels, torch.zeros_like(pixels))

    def compute_losses(batch: torch.Tensor) -> torch.Tensor:
        return compute_violations(target.sample_logits(batch, draws=1, seed=0)[0], state.labels[rows]).logsumexp(1)

    clean_losses = compute_losses(images)
    errors = []
    # Few steps cross a discontinuity in a small model, but those that do dominate a root mean square.
    for _ in range(min(_DIFFERENCE_REPEATS, max(2, target.batch_size // len(rows)))):
        shifted_images = add_levels(pixels, _DIFFERENCE_LEVELS * target.draw_signs(*pixels.shape))
        predicted_change = (gradient * (shifted_images - images)).flatten(1).sum(1)
        errors.append(compute_losses(shifted_images) - clean_losses - predicted_change)
    typical_change = gradient.flatten(1).norm(dim=1) * _DIFFERENCE_LEVELS / MAX_PIXEL_VALUE
    return float((torch.stack(errors) / typical_change.clamp_min(1e-30)).square().mean().sqrt())


def _is_matched_by_random_search(state: SearchState, rows: torch.Tensor, eps: int) -> bool:
    """Whether a few Square Attack queries remove nearly as much margin as the gradient search did."""
    probe = SearchState(state.target, state.pixels[rows], state.labels[rows])
    deque(iterate_square_steps(probe, eps, _PROBE_QUERIES), maxlen=0)
    gradient_progress = (state.clean_margins - state.margins)[rows]
    return bool((probe.clean_margins - probe.margins >= _MAX_BLACK_BOX_RATIO * gradient_progress).any())
