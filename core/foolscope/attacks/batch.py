"""The input and the output of an attack algorithm."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from foolscope.attacks.gaker.checkpoint import GeneratorCheckpoint
from foolscope.attacks.optim.parameterization import PerturbationParameterization
from foolscope.attacks.surrogate import Model, Surrogate
from foolscope.vlm.base import VisionLanguageModel


@dataclass(frozen=True, eq=False)
class VLMSurrogate:
    """A vision-language model to differentiate through, with the nouns that it is asked about."""

    model: VisionLanguageModel
    source_name: str
    target_name: str


@dataclass(frozen=True, eq=False, kw_only=True)
class AttackBatch:
    """A batch of images, and everything that an algorithm may use to attack it."""

    images: torch.Tensor
    """(N, C, H, W) at any resolution: uint8 for images that will be saved as files, otherwise float32 in [0, 1]."""
    primary_model: Model
    """Its input size bounds the perturbation's resolution, and the attack runs on its device."""
    surrogates: Sequence[Surrogate]
    """Empty only if `vlm` is the sole surrogate."""
    targeted: bool
    target_images: torch.Tensor | None = None
    """One for each image, in the format of `images` and at any resolution."""
    generator: GeneratorCheckpoint | None = None
    """Trained for the first surrogate."""
    vlm: VLMSurrogate | None = None
    """Only for a batch of one uint8 image."""
    early_stop: bool = False
    """Whether work on an image may end as soon as it fools every surrogate."""

    def select_rows(self, rows: torch.Tensor) -> Self:
        """Return the batch of the images at the ascending indices `rows`."""
        if len(rows) == len(self.images):
            return self
        return replace(
            self,
            images=self.images[rows],
            surrogates=[replace(surrogate, classes=surrogate.classes[rows]) for surrogate in self.surrogates],
            target_images=None if self.target_images is None else self.target_images[rows],
        )

    def create_parameterization(self, eps: int) -> PerturbationParameterization:
        """Return the differentiable map from a perturbation of at most `eps` levels to the adversarial batch."""
        model = self.primary_model
        return PerturbationParameterization.from_source(self.images, model.shape, eps, model.device)


@dataclass(frozen=True, eq=False)
class AttackStep:
    """The state of a batch after one iteration. Tensors stay on the device, so yielding one costs no host sync."""

    phase: str
    done: int
    total: int
    delta: torch.Tensor
    """The result if the attack stops here: int8 levels, (N, C, h, w), for `perturbation.add_delta`."""
    margins: torch.Tensor | None = None
    """(N,), in logits, before this iteration's update. Positive where the attack succeeds on every surrogate."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `AttackMetadata` that differ from the attack's defaults."""
