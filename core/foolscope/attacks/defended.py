"""The any-target attack with a defence in the loop."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from foolscope.attacks.batch import AttackBatch, AttackStep
from foolscope.attacks.optim.filters import init_from_target_edges
from foolscope.attacks.optim.loop import Candidate, ObjectiveOutput, apply_straight_through, optimize_perturbation
from foolscope.attacks.optim.losses import compute_target_loss
from foolscope.attacks.optim.optimizers import ProjectedAdam
from foolscope.attacks.optim.parameterization import resize_images
from foolscope.attacks.surrogate import Surrogate
from foolscope.constants import Effort
from foolscope.errors import require
from foolscope.models.features import FeatureExtractor
from foolscope.models.gradients import create_soft_relu_swap
from foolscope.perturbation import add_delta
from foolscope.transforms import ImageTransform, resolve_defence

_STEP_COUNTS: dict[Effort, int] = {"live": 28, "best": 300}
_LEARNING_RATE = 0.3
_MIN_DEFENDED_MARGIN = 2.0  # in logits; below it, the undefended image takes no share of the gradient


class DefendedLoss:
    """The target's log-odds after a defence; once that succeeds, also without the defence.

    The forward pass applies the real defence to the final 8-bit image, and the backward pass its approximation (BPDA).
    Each step takes a new draw of a randomized defence, which Adam's momentum averages (EOT).
    """

    weight = 1.0

    def __init__(self, surrogate: Surrogate, sources: torch.Tensor, defence: ImageTransform) -> None:
        """Target the classes of `surrogate` on the full-size `sources`, (N, 3, H, W)."""
        self.model = surrogate.classifier
        self.classes = surrogate.classes
        self.sources = sources
        self.defence = defence
        self.extractor = FeatureExtractor(self.model, create_soft_relu_swap(self.model.layers))

    def __call__(self, candidate: Candidate) -> ObjectiveOutput:
        images = self.model.resize_input(candidate.images)
        final_images = resize_images(add_delta(self.sources, candidate.delta), self.model.shape, images.device)
        images = apply_straight_through(images, final_images)
        defended_images = self.defence.apply_bpda(images, seed=candidate.rng.getrandbits(31))
        losses, margins = compute_target_loss(self.extractor, defended_images, self.classes)
        has_margin = margins > _MIN_DEFENDED_MARGIN
        if has_margin.any():
            undefended_losses, _ = compute_target_loss(self.extractor, images, self.classes)
            losses = losses.logaddexp(undefended_losses).where(has_margin, losses)
        return ObjectiveOutput(losses, margins)


@dataclass(frozen=True, kw_only=True)
class DefendedAttack:
    """An adaptive white-box attack: reach the target both after `defence` and without it, within an L∞ bound.

    Example:
        >>> adversarial = TargetAttack(eps=16, defence="jpeg30")(model, images, targets=classes)
    """

    defence: str
    """A name for `transforms.resolve_defence`. It is applied to each surrogate's input, after resizing."""
    eps: int
    seed: int
    effort: Effort
    steps: int | None

    def generate_steps(self, batch: AttackBatch) -> Iterator[AttackStep]:
        """Yield the perturbation after each step. Its margins are those of the defended image."""
        require(batch.vlm is None, f"defence={self.defence!r} attacks classifiers only, not a vision-language model.")
        defence = resolve_defence(self.defence)
        parameterization = batch.create_parameterization(self.eps)
        target_images = None
        if batch.target_images is not None:
            target_images = resize_images(batch.target_images, parameterization.shape, parameterization.source.device)
        yield from optimize_perturbation(
            [DefendedLoss(surrogate, batch.images, defence) for surrogate in batch.surrogates],
            parameterization,
            ProjectedAdam(init_from_target_edges(parameterization.source, target_images), _LEARNING_RATE),
            step_count=self.steps or _STEP_COUNTS[self.effort],
            seed=self.seed,
            phase="Attacking",
            metadata={"method": "Adaptive attack"},
        )
