"""A generator on consecutive video frames: one round for each frame, from the previous frame's perturbation."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import torch

from foolscope.attacks.gaker.generator import PerturbationGenerator
from foolscope.attacks.inputs import AttackInputs
from foolscope.attacks.optim.filters import extract_texture
from foolscope.attacks.optim.parameterization import PerturbationParameterization
from foolscope.attacks.optim.target_batch import TargetBatch
from foolscope.attacks.transfer import create_target_batches
from foolscope.data.images import UInt8Image
from foolscope.models.classifier import Classifier
from foolscope.models.features import FeatureExtractor
from foolscope.perturbation import Perturbation
from foolscope.utils.devices import enable_gradients


@lru_cache(maxsize=2)  # creating an extractor takes as long as a round
def _get_extractor(generator: PerturbationGenerator, model: Classifier) -> FeatureExtractor:
    return generator.create_extractor(model)


@dataclass(frozen=True, eq=False)
class VideoState:
    """What one frame passes to the next. It holds no model."""

    target_batch: TargetBatch
    source: torch.Tensor
    """The clean frame on the perturbation's grid: floats in [0, 1], (1, 3, h, w)."""
    perturbation: Perturbation

    @classmethod
    def from_first_frame(cls, inputs: AttackInputs, perturbation: Perturbation) -> Self:
        """Return the state after `inputs.generator` made `perturbation` for the frame `inputs.source`."""
        batch, _ = inputs.create_batch()
        parameterization = batch.create_parameterization(perturbation.eps)
        return cls(create_target_batches(batch, parameterization)[0], parameterization.source, perturbation)

    def attack_frame(self, generator: PerturbationGenerator, model: Classifier, frame: UInt8Image) -> Self:
        """Return the state after `frame`, which has the first frame's shape. Calls must not overlap in time."""
        eps = self.perturbation.eps
        parameterization = PerturbationParameterization.from_source(frame[None], model.shape, eps, model.device)
        previous = self.perturbation.values[None].to(model.device) / max(eps, 1)
        # Part of a perturbation cancels its frame's texture, which has moved.
        start = (previous + extract_texture(self.source - parameterization.source)).clamp(-1, 1)
        with enable_gradients():
            extractor = _get_extractor(generator, model)
            normalized_delta = generator.update_perturbation(extractor, parameterization, self.target_batch, start)
        perturbation = Perturbation.from_unit(normalized_delta, eps).cpu()
        return replace(self, source=parameterization.source, perturbation=perturbation)
