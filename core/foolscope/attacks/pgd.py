"""The classic gradient-sign attacks: PGD and FGSM."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch

from foolscope.attacks.arguments import require_defence_name
from foolscope.attacks.base import Attack
from foolscope.attacks.batch import AttackBatch, AttackStep
from foolscope.attacks.optim.loop import apply_straight_through
from foolscope.attacks.optim.parameterization import resize_images
from foolscope.attacks.surrogate import compute_exact_logits, compute_fast_logits, confirm_success
from foolscope.errors import require
from foolscope.models.gradients import compute_log_odds, compute_logit_margin, normalize_l2
from foolscope.perturbation import add_delta
from foolscope.transforms import resolve_defence

_DEFAULT_STEPS = {"live": 20, "best": 100}
_TOTAL_STEP_LENGTH = 2.5  # in units of ε, as in Madry et al.: enough to cross the ball from any start


@dataclass(frozen=True, kw_only=True)
class PGD(Attack):
    """Projected gradient descent on the cross-entropy, under the L∞ norm, from a random start.

    Madry et al., "Towards Deep Learning Models Resistant to Adversarial Attacks", ICLR 2018.

    The step size is 2.5 ε / `steps`. Gradients are taken at 8-bit perturbations, in bfloat16 where the hardware has
    it. With `early_stop`, an image is finished once the model, in its own precision, is fooled by it.

    Example:
        >>> attack = PGD(eps=8 / 255, steps=10)
        >>> adversarial = attack(model, images, labels)
        >>> targeted = attack(model, images, targets=torch.tensor([859, 105]))
    """

    kind = "pgd"
    title = "PGD"
    origin = "classic"
    summary = "The standard baseline: many small steps along the sign of the gradient."
    uses_mixed_precision: ClassVar[bool] = True

    defence: str | None = None
    """A defence to attack through, such as "jpeg50", with BPDA and a new random draw at each step (Athalye et al.,
    2018). Every step then runs, whatever `early_stop` is."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_defence_name(self.defence)

    def get_schedule(self) -> tuple[int, float]:
        """Return the number of steps, and the step size in units of ε."""
        step_count = self.steps or _DEFAULT_STEPS[self.effort]
        return step_count, _TOTAL_STEP_LENGTH / step_count

    def create_start(self, images: torch.Tensor) -> torch.Tensor:
        """Return the initial perturbation, in the shape of `images` and in units of ε."""
        noise = torch.empty(images.shape[1:]).uniform_(-1, 1, generator=torch.Generator().manual_seed(self.seed))
        return noise.to(images.device).repeat(len(images), 1, 1, 1)  # so that no result depends on its batch

    def generate_steps(self, batch: AttackBatch) -> Iterator[AttackStep]:
        step_count, step_size = self.get_schedule()
        parameterization = batch.create_parameterization(self.eps)
        normalized_delta = self.create_start(parameterization.source)
        margins = normalized_delta.new_zeros(len(normalized_delta))
        active = torch.arange(len(margins), device=margins.device)
        rng = random.Random(self.seed)
        for done in range(1, step_count + 1):
            active_batch = batch.select_rows(active)
            rounded_delta = parameterization.round_delta(normalized_delta[active]).requires_grad_()
            delta = parameterization.quantize_delta(rounded_delta)
            images = parameterization.select_rows(active).apply_perturbation(rounded_delta)
            if self.defence:
                images = _apply_defence(self.defence, active_batch, images, delta, rng.getrandbits(31))
            losses, active_margins = self._compute_losses(active_batch, images)
            margins = margins.index_put((active,), active_margins)

            is_unfinished = torch.ones_like(active, dtype=torch.bool)
            if batch.early_stop and not self.defence:
                is_unfinished = ~_confirm_fooled(active_batch, delta, active_margins)
            active = active[is_unfinished]
            if len(active):
                direction = _compute_direction(losses, rounded_delta)[is_unfinished]
                normalized_delta[active] = (normalized_delta[active] - step_size * direction).clamp(-1, 1)
            yield AttackStep("Stepping", done, step_count, parameterization.quantize_delta(normalized_delta), margins)
            if not len(active):
                return

    def _compute_losses(self, batch: AttackBatch, images: torch.Tensor) -> tuple[list[torch.Tensor], torch.Tensor]:
        """Return each surrogate's loss, summed over `images`, and each image's smallest logit margin, (N,)."""
        sign = 1 if batch.targeted else -1
        losses = []
        margins = []
        for surrogate in batch.surrogates:
            model = surrogate.model
            logits = compute_fast_logits(model, images) if self.uses_mixed_precision else model(images)
            # The log-odds has the gradient direction of the cross-entropy, and does not underflow when confident.
            losses.append(-sign * compute_log_odds(logits, surrogate.classes).sum())
            margins.append(sign * compute_logit_margin(logits.detach(), surrogate.classes))
        return losses, torch.stack(margins).amin(0)


def _compute_direction(losses: list[torch.Tensor], delta: torch.Tensor) -> torch.Tensor:
    """Return the sign of the sum of the losses' normalized gradients, so that each surrogate counts equally."""
    direction = torch.zeros_like(delta)
    for loss in losses:
        (gradient,) = torch.autograd.grad(loss, delta, retain_graph=loss is not losses[-1])
        direction += normalize_l2(gradient.nan_to_num())
    return direction.sign()


def _confirm_fooled(batch: AttackBatch, delta: torch.Tensor, margins: torch.Tensor) -> torch.Tensor:
    """Return a bool mask, (N,), of the images with a positive margin that also fool every surrogate exactly."""
    is_fooled = margins > 0
    if len(rows := is_fooled.nonzero()[:, 0]):
        candidates = batch.select_rows(rows)
        adversarial = add_delta(candidates.images, delta[rows])
        for surrogate in candidates.surrogates:
            logits = compute_exact_logits(surrogate.model, adversarial)
            is_fooled[rows] &= confirm_success(logits, surrogate.classes, batch.targeted)
    return is_fooled


def _apply_defence(name: str, batch: AttackBatch, images: torch.Tensor, delta: torch.Tensor, seed: int) -> torch.Tensor:
    """Apply a defence as the evaluator does, to the final images at the model's size; gradients go to `images`."""
    require(images.shape[1] == 3, f"defence={name!r} needs images with 3 channels; got {images.shape[1]}.")
    model = batch.primary_model
    final_images = resize_images(add_delta(batch.images, delta), model.shape, model.device)
    images = apply_straight_through(resize_images(images, model.shape, model.device), final_images)
    return resolve_defence(name).apply_bpda(images, seed=seed)


@dataclass(frozen=True, kw_only=True)
class FGSM(PGD):
    """The fast gradient sign method: one step of size ε from the clean image, in the model's own precision.

    Goodfellow et al., "Explaining and Harnessing Adversarial Examples", ICLR 2015.

    Example:
        >>> adversarial = FGSM(eps=4 / 255)(model, images, labels)
    """

    kind = "fgsm"
    title = "FGSM"
    origin = "classic"
    summary = "The first baseline: one step along the sign of the gradient. It rarely reaches a chosen target."
    uses_mixed_precision = False

    def get_schedule(self) -> tuple[int, float]:
        require(self.steps in (None, 1), f"FGSM takes one step; got steps={self.steps}. For more, use PGD.")
        return 1, 1.0

    def create_start(self, images: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(images)
