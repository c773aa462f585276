"""The interface of a generator, for attacks and for the trainer."""

import random
from collections.abc import Iterator

import torch
from torch import nn

from foolscope.attacks.optim.parameterization import PerturbationParameterization
from foolscope.attacks.optim.target_batch import TargetBatch
from foolscope.models.classifier import Classifier
from foolscope.models.features import FeatureExtractor


class PerturbationGenerator(nn.Module):
    """One subclass for each architecture. A checkpoint's header chooses it."""

    default_rounds: int = 1
    max_rounds: int = 1
    reads_gradient: bool = False
    """Whether each round costs a backward pass of the extractor."""
    accepts_class: bool = False
    """Whether a target may be a class without an image."""
    stores_int8: bool = False
    """Whether its checkpoint holds the matrices as int8, with one scale for each row."""

    def create_extractor(self, model: Classifier) -> FeatureExtractor:
        """Wrap `model` in the kind of extractor that `generate_rounds` takes."""
        return FeatureExtractor(model)

    def supports_class(self, class_id: int) -> bool:
        """Return whether its output is a useful initialization for the target `class_id`."""
        return True

    def generate_rounds(
        self,
        extractor: FeatureExtractor,
        parameterization: PerturbationParameterization,
        target_batch: TargetBatch,
        count: int,
        rng: random.Random,
    ) -> Iterator[torch.Tensor]:
        """Yield the perturbation after each of `count` rounds, shaped like the source batch, with ±1 for ±ε."""
        raise NotImplementedError

    def update_perturbation(
        self,
        extractor: FeatureExtractor,
        parameterization: PerturbationParameterization,
        target_batch: TargetBatch,
        start: torch.Tensor,
    ) -> torch.Tensor:
        """Return the perturbation after one round from `start`, which a one-pass generator has no use for."""
        return next(self.generate_rounds(extractor, parameterization, target_batch, 1, random.Random(0)))


class SelfTrainingGenerator(PerturbationGenerator):
    """A generator whose architecture determines its training loss."""

    def compute_training_losses(
        self,
        extractor: FeatureExtractor,
        parameterization: PerturbationParameterization,
        target_batch: TargetBatch,
        rng: random.Random,
    ) -> Iterator[torch.Tensor]:
        """Train on one batch. At each loss that is yielded, the parameters hold gradients for one update."""
        raise NotImplementedError
