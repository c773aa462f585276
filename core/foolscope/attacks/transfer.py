"""The transferable any-target attack: a generator's perturbation, refined by feature matching."""

import random
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from foolscope.attacks.batch import AttackBatch, AttackStep
from foolscope.attacks.gaker.checkpoint import GeneratorCheckpoint
from foolscope.attacks.optim.augmentation import RandomAffine
from foolscope.attacks.optim.feature_matching import (
    FeatureMatchingLoss,
    ImageTextProxyLoss,
    RefinementConfig,
    VLMProxyLoss,
)
from foolscope.attacks.optim.filters import init_from_target_edges
from foolscope.attacks.optim.loop import Objective, optimize_perturbation
from foolscope.attacks.optim.optimizers import ProjectedAdam
from foolscope.attacks.optim.parameterization import PerturbationParameterization, resize_images
from foolscope.attacks.optim.target_batch import TargetBatch
from foolscope.attacks.optim.vlm_loss import VisionLanguageLoss
from foolscope.attacks.surrogate import Surrogate
from foolscope.constants import Effort
from foolscope.errors import require
from foolscope.models.classifier import Classifier
from foolscope.models.features import FeatureExtractor
from foolscope.utils.devices import mixed_precision

GENERATOR_PHASE = "Generator"

REFINEMENT_CONFIGS: dict[Effort, RefinementConfig] = {
    "live": RefinementConfig(
        steps=26, augmentation=RandomAffine(zoom=(0.5, 1.35), tilt=0.18, scale=11 / 14), learning_rate=0.3
    ),
    "best": RefinementConfig(
        steps=280,
        augmentation=RandomAffine(zoom=(0.45, 1.45), tilt=0.25, scale=11 / 14),
        learning_rate=0.2,
        unaugmented_fraction=0.01,
    ),
}
# VLM steps are expensive, so `steps` is 11 and `unaugmented_fraction=1` disables random affine augmentation.
# The VLM's token loss already carries the target's layout.
VLM_REFINEMENT_CONFIGS: dict[Effort, RefinementConfig] = {
    "live": replace(REFINEMENT_CONFIGS["live"], steps=11, learning_rate=0.4, unaugmented_fraction=1, layout_weight=0),
    "best": replace(REFINEMENT_CONFIGS["best"], steps=60, unaugmented_fraction=0.1, layout_weight=0),
}
_MIN_TRANSFORMER_STEPS = 34  # the generator's perturbation is a poor initialization for fooling a transformer
_FULL_TRANSFER_EPS = 12  # below it, the white-box loss starts earlier, by a factor of (eps / 12)²


@dataclass(frozen=True, kw_only=True)
class TransferAttack:
    """Spend the whole L∞ budget on the target's features, so that other models see the target too.

    A generator gives the initial perturbation, if there is one for the first surrogate: Sun et al., "Any Target Can
    be Offense: Adversarial Example Generation via Generalized Latent Infection" (GAKer), ECCV 2024, or our guided
    variant. Our refinement then minimizes `FeatureMatchingLoss` with Adam; `steps=0` omits it.

    Example:
        >>> adversarial = TargetAttack(eps=16)(model, images, targets=target_images)
    """

    eps: int
    seed: int
    effort: Effort
    steps: int | None
    rounds: int | None

    def generate_steps(self, batch: AttackBatch) -> Iterator[AttackStep]:
        """Yield the perturbation after each round of the generator, then after each step of refinement."""
        models = [surrogate.classifier for surrogate in batch.surrogates]
        parameterization = batch.create_parameterization(self.eps)
        # SigLIP is a proxy for vision-language models, which resolve finer detail than any surrogate.
        if self.steps != 0 and self.eps >= _FULL_TRANSFER_EPS and any(model.reads_text for model in models):
            parameterization = parameterization.with_detail_suppression(batch.images)
        target_images = _resize_targets(batch, parameterization)
        target_batches = create_target_batches(batch, parameterization)

        start = init_from_target_edges(parameterization.source, target_images)
        metadata: dict[str, Any] = {"method": "Refinement", "refined": True}
        checkpoint = batch.generator
        if checkpoint and (target_images is not None or checkpoint.generator.accepts_class):
            generated, fields = yield from self._run_generator(checkpoint, models, target_batches[0], parameterization)
            is_supported = [checkpoint.generator.supports_class(index) for index in target_batches[0].classes.tolist()]
            start = generated.where(torch.tensor(is_supported, device=start.device).view(-1, 1, 1, 1), start)
            metadata |= fields
            if any(is_supported):
                metadata["method"] = f"{checkpoint.method} + refinement"
        else:
            require(
                self.steps != 0 and self.rounds is None,
                f"There is no generator for {batch.primary_model.name} and this target to run alone.",
            )
        if self.steps == 0:
            return

        uses_proxies = self.eps >= _FULL_TRANSFER_EPS and not batch.vlm
        proxies = [model for model in models[1:] if uses_proxies and model.is_embedding_model]
        victims = [model for model in models if model not in proxies]
        config = self._get_refinement_config(victims, uses_vlm=batch.vlm is not None)
        objectives: list[Objective] = []
        if batch.vlm:
            objectives.append(VisionLanguageLoss(batch.vlm, batch.images, batch.target_images, robust=True))
        for model, target_batch in zip(models, target_batches, strict=True):
            if model in victims:
                objectives.append(FeatureMatchingLoss(model, target_batch, config))
            elif model.reads_text:
                objectives.append(ImageTextProxyLoss(model, target_batch, config.augmentation, parameterization.source))
            else:
                objectives.append(VLMProxyLoss(model, target_batch, config.augmentation))
        yield from optimize_perturbation(
            objectives,
            parameterization,
            ProjectedAdam(start, config.learning_rate),
            step_count=self.steps or config.steps,
            seed=self.seed,
            phase="Refining",
            metadata=metadata,
        )

    def _get_refinement_config(self, models: list[Classifier], *, uses_vlm: bool) -> RefinementConfig:
        config = (VLM_REFINEMENT_CONFIGS if uses_vlm else REFINEMENT_CONFIGS)[self.effort]
        if not uses_vlm and not all(model.convolutional for model in models):
            config = replace(config, steps=max(config.steps, _MIN_TRANSFORMER_STEPS))
        budget_factor = min(1, self.eps / _FULL_TRANSFER_EPS) ** 2
        return replace(config, white_box_start_fraction=config.white_box_start_fraction * budget_factor)

    def _run_generator(
        self,
        checkpoint: GeneratorCheckpoint,
        models: list[Classifier],
        target_batch: TargetBatch,
        parameterization: PerturbationParameterization,
    ) -> Generator[AttackStep, None, tuple[torch.Tensor, dict[str, Any]]]:
        """Yield each round, then return the last normalized perturbation and the generator's metadata fields."""
        model, *others = models
        checkpoint.require_extractor(model)
        teacher_names = [other.name for other in others if other.weights in checkpoint.metadata.teachers.values()]
        require(
            len(teacher_names) >= len(checkpoint.metadata.teachers),
            f"{checkpoint.method} was trained against {', '.join(checkpoint.metadata.teachers)} too, "
            "so the surrogates must include those.",
        )
        generator = checkpoint.generator
        round_count = self.rounds or generator.default_rounds
        require(round_count <= generator.max_rounds, f"{checkpoint.method} makes its perturbation in one round.")
        fields: dict[str, Any] = {
            "generator": checkpoint.method,
            "generator_samples": checkpoint.metadata.samples_seen,
            "backward_rounds": generator.reads_gradient,
            "target_seen": all(index in checkpoint.metadata.known_classes for index in target_batch.classes.tolist()),
        }
        unrefined_fields = {
            "method": checkpoint.method,
            "origin": checkpoint.origin,
            "seen": [model.name, *teacher_names],
        }
        rng = random.Random(~self.seed)
        rounds = generator.generate_rounds(
            generator.create_extractor(model), parameterization, target_batch, round_count, rng
        )
        for done, normalized_delta in enumerate(rounds, 1):
            fields["rounds"] = done
            delta = parameterization.quantize_delta(normalized_delta)
            yield AttackStep(GENERATOR_PHASE, done, round_count, delta, metadata=fields | unrefined_fields)
        return normalized_delta, fields


def create_target_batches(batch: AttackBatch, parameterization: PerturbationParameterization) -> list[TargetBatch]:
    """Return the targets of each of `batch.surrogates`."""
    grid_images = _resize_targets(batch, parameterization)
    return [_create_target_batch(surrogate, batch, grid_images) for surrogate in batch.surrogates]


def _resize_targets(batch: AttackBatch, parameterization: PerturbationParameterization) -> torch.Tensor | None:
    if batch.target_images is None:
        return None
    return resize_images(batch.target_images, parameterization.shape, parameterization.source.device)


def _create_target_batch(surrogate: Surrogate, batch: AttackBatch, grid_images: torch.Tensor | None) -> TargetBatch:
    """Return the targets of `surrogate`. `grid_images` are the batch's target images on the perturbation's grid."""
    if batch.target_images is None:
        return TargetBatch(surrogate.classes)
    model = surrogate.classifier
    images = resize_images(batch.target_images, model.shape, model.device)
    with torch.no_grad(), mixed_precision(model.device):
        return TargetBatch(surrogate.classes, grid_images, FeatureExtractor(model)(images))
