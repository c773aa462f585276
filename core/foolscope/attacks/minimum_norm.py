"""The minimum-norm any-target attack, behind the "invisible" and "shareable" aims."""

from collections.abc import Iterator
from dataclasses import dataclass

from foolscope.attacks.batch import AttackBatch, AttackStep
from foolscope.attacks.optim.loop import Objective, optimize_perturbation
from foolscope.attacks.optim.losses import JpegRobustLoss, QuantizedLoss
from foolscope.attacks.optim.optimizers import DDNConfig, DDNOptimizer
from foolscope.attacks.optim.vlm_loss import VisionLanguageLoss
from foolscope.constants import Aim, Effort


@dataclass(frozen=True, kw_only=True)
class MinimumNormConfig:
    """The hyperparameters of one aim."""

    title: str
    loss: type[QuantizedLoss]
    steps: dict[Effort, int]
    exact_from: float
    """The fraction of the steps after which the loss evaluates the final image, and results are accepted."""
    robust: bool
    """Whether the result must survive re-encoding."""
    optimizer: DDNConfig


MINIMUM_NORM_CONFIGS: dict[Aim, MinimumNormConfig] = {
    "invisible": MinimumNormConfig(
        title="Smallest change",
        loss=QuantizedLoss,
        steps={"live": 52, "best": 300},
        exact_from=0.75,
        robust=False,
        optimizer=DDNConfig(
            initial_rms=0.6,
            target_margin=0.15,
            min_margin=0.05,
            step_size=(0.6, 0.06),
            norm_rate=(0.2, 0.02),
            flat_weight=0.8,
        ),
    ),
    "shareable": MinimumNormConfig(
        title="Shareable change",
        loss=JpegRobustLoss,
        steps={"live": 80, "best": 400},
        exact_from=0.95,
        robust=True,
        optimizer=DDNConfig(
            initial_rms=2.0,
            target_margin=2.5,
            min_margin=1.5,
            step_size=(0.5, 0.04),
            norm_rate=(0.12, 0.02),
            flat_weight=0.55,
            chroma_weight=0.6,
        ),
    ),
}
_VLM_STEPS: dict[Effort, int] = {"live": 20, "best": 80}


@dataclass(frozen=True, kw_only=True)
class MinimumNormAttack:
    """Search for the perturbation of least L2 norm that reaches the target; `eps` is only an L∞ upper bound.

    Our variant of Rony et al., "Decoupling Direction and Norm for Efficient Gradient-Based L2 Adversarial Attacks and
    Defenses", CVPR 2019, with a texture-weighted norm and with results verified on 8-bit images.

    Example:
        >>> adversarial = TargetAttack(aim="invisible")(model, images, targets=classes)
    """

    config: MinimumNormConfig
    eps: int
    seed: int
    effort: Effort
    steps: int | None

    def generate_steps(self, batch: AttackBatch) -> Iterator[AttackStep]:
        """Yield the smallest successful perturbation so far, or the current one, after each step."""
        config = self.config
        objectives: list[Objective] = []
        if batch.vlm:
            objectives.append(VisionLanguageLoss(batch.vlm, batch.images, batch.target_images, robust=config.robust))
        for surrogate in batch.surrogates:
            objectives.append(config.loss(surrogate.classifier, surrogate.classes, batch.images, config.exact_from))
        default_steps = _VLM_STEPS if batch.vlm else config.steps
        parameterization = batch.create_parameterization(self.eps)
        yield from optimize_perturbation(
            objectives,
            parameterization,
            DDNOptimizer(parameterization, config.optimizer),
            step_count=self.steps or default_steps[self.effort],
            seed=self.seed,
            phase="Searching",
            metadata={"method": config.title},
        )
