"""Training on batches that stream from disk, with the loss that the generator itself defines."""

import random
from collections.abc import Iterator

import torch

from foolscope.attacks.gaker.generator import SelfTrainingGenerator
from foolscope.attacks.optim.parameterization import PerturbationParameterization
from foolscope.attacks.optim.target_batch import TargetBatch
from foolscope.data.images import UInt8Image, to_float_batch
from foolscope.models.classifier import Classifier
from foolscope.models.features import FeatureExtractor
from foolscope.training.dataset import TrainingDataset
from foolscope.utils.devices import mixed_precision


def create_target_batch(extractor: FeatureExtractor, targets: UInt8Image, classes: torch.Tensor) -> TargetBatch:
    """Extract the features of uint8 target images, at their own size, whose class indices are `classes`."""
    device = extractor.model.device
    images = to_float_batch(targets, device)
    with torch.no_grad(), mixed_precision(device):
        return TargetBatch(classes.to(device), images, extractor(images))


class StreamingObjective:
    """Computes each step's gradients for the "guided" and "paper" presets."""

    def __init__(self, generator: SelfTrainingGenerator, model: Classifier, dataset: TrainingDataset) -> None:
        self.generator = generator
        self.extractor = generator.create_extractor(model)
        self.dataset = dataset

    def iterate_steps(self, steps: range) -> Iterator[Iterator[torch.Tensor]]:
        """For each step, yield its losses. At each loss, the generator's parameters hold gradients for one update."""
        config = self.dataset.config
        for step, (sources, targets, classes) in zip(steps, self.dataset.create_loader(steps), strict=True):
            rng = random.Random(f"{config.seed} step {step}")
            target_batch = create_target_batch(self.extractor, targets, classes)
            if rng.random() < config.recipe.class_only:
                target_batch = TargetBatch(target_batch.classes)
            images = to_float_batch(sources, self.extractor.model.device)
            parameterization = PerturbationParameterization(images, config.eps)
            yield self.generator.compute_training_losses(self.extractor, parameterization, target_batch, rng)
