"""GAKer-guided (ours): a small UNet with GAKer's FTM and DMM that also reads the extractor's gradient.

The gradient lets it generalize to unknown classes after minutes of training on a CPU. In return, each round costs a
backward pass of the extractor, which GAKer does not need.
"""

import random
from collections.abc import Iterator
from typing import Annotated, Literal, cast

import torch
import torch.nn.functional as F
from pydantic import BaseModel, Field
from torch import nn

from foolscope.attacks.gaker.gates import GATE_PARAMETERS, GatedExtractor
from foolscope.attacks.gaker.generator import SelfTrainingGenerator
from foolscope.attacks.optim.augmentation import RandomAffine, apply_affine
from foolscope.attacks.optim.filters import (
    GRADIENT_BLUR,
    apply_gaussian_blur,
    extract_edges,
    extract_texture,
    init_from_target_edges,
)
from foolscope.attacks.optim.parameterization import PerturbationParameterization
from foolscope.attacks.optim.target_batch import TargetBatch
from foolscope.constants import MAX_ROUNDS
from foolscope.data.images import get_image_shape
from foolscope.models.classifier import Classifier
from foolscope.models.features import FeatureExtractor
from foolscope.models.gradients import normalize_l2, normalize_rms
from foolscope.utils.devices import mixed_precision

ROUND_COUNT = 4  # each has weights of its own; further rounds repeat the last
_AUGMENTATION = RandomAffine(zoom=(0.7, 1.2), tilt=0.14)
_LAYOUT_WEIGHT = 2.0
_MOMENTUM = 0.6
_STRIDE = 4  # of the UNet's coarsest map
_INPUT_LIMIT = 4  # inputs have an RMS of about 1, and are clipped here
_TRAINING_ROUND_COUNTS = (1, 2, 4, 4)  # the first round has the most to learn, so it is trained most often


class GuidedArchitecture(BaseModel, frozen=True, extra="forbid"):
    kind: Literal["guided"] = "guided"
    features: Annotated[int, Field(ge=1, le=16384)] = 2048
    channels: Annotated[int, Field(ge=8, le=256)] = 48
    embedding: Annotated[int, Field(ge=1, le=2048)] = 64
    gates: Annotated[tuple[Annotated[int, Field(ge=1, le=65536)], ...], Field(max_length=2000)] = ()
    """The channels of each of the extractor's ReLUs."""


class ResBlock(nn.Module):
    def __init__(self, width: int, embedding: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(width, width, 3, padding=1)
        self.second = nn.Conv2d(width, width, 3, padding=1)
        self.dmm = nn.Linear(embedding, width)  # Dimension Matching Module

    def forward(self, maps: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return maps + self.second(F.silu(self.first(F.silu(maps)) + self.dmm(target)[:, :, None, None]))


class UNet(nn.Module):
    def __init__(self, inputs: int, architecture: GuidedArchitecture) -> None:
        super().__init__()
        width = architecture.channels
        size = architecture.embedding
        # Feature Transform Module
        self.ftm = nn.Sequential(nn.Linear(architecture.features, size), nn.GELU(), nn.Linear(size, size))
        self.round = nn.Parameter(0.3 * torch.randn(ROUND_COUNT, size))
        self.head = nn.Conv2d(inputs, width, 4, 2, 1)
        self.down = nn.Conv2d(width, 2 * width, 3, 2, 1)
        self.blocks = nn.ModuleList(ResBlock(multiplier * width, size) for multiplier in (1, 2, 2, 2, 1))
        self.up = nn.Conv2d(2 * width, 4 * width, 1)
        self.out = nn.Conv2d(width, 3 * 4, 3, padding=1)
        nn.init.zeros_(self.out.weight)  # untrained, a round is a plain gradient step
        nn.init.zeros_(self.out.get_parameter("bias"))

    def forward(self, inputs: torch.Tensor, features: torch.Tensor, index: int) -> torch.Tensor:
        height, width = get_image_shape(inputs)
        inputs = F.pad(inputs, (0, -width % _STRIDE, 0, -height % _STRIDE))
        target = self.ftm(8 * F.normalize(features)) + self.round[index]
        first, *middle, last = self.blocks
        fine = first(self.head(inputs.contiguous(memory_format=torch.channels_last)), target)
        coarse = self.down(fine)
        for block in middle:
            coarse = block(coarse, target)
        fine = last(fine + F.pixel_shuffle(self.up(coarse), 2), target)
        return F.pixel_shuffle(self.out(F.silu(fine)), 2)[..., :height, :width].float()


class GuidedGenerator(SelfTrainingGenerator):
    default_rounds = ROUND_COUNT
    max_rounds = MAX_ROUNDS
    reads_gradient = True
    accepts_class = True

    def __init__(self, architecture: GuidedArchitecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.unet = UNet(6 * 3, architecture)
        # The weights of the previous perturbation, the gradient, its momentum and the UNet's output in the next.
        self.mix = nn.Parameter(torch.tensor([[1.1, 1.2, 0, 2], *[[1.2, 0.7, 0.1, 2]] * (ROUND_COUNT - 1)]))
        self.channel_gates = nn.Parameter(torch.zeros(GATE_PARAMETERS, sum(architecture.gates)))
        self.layer_gates = nn.Parameter(torch.zeros(ROUND_COUNT, GATE_PARAMETERS, len(architecture.gates)))

    def create_extractor(self, model: Classifier) -> FeatureExtractor:
        return GatedExtractor(model)

    def generate_rounds(
        self,
        extractor: FeatureExtractor,
        parameterization: PerturbationParameterization,
        target_batch: TargetBatch,
        count: int,
        rng: random.Random,
    ) -> Iterator[torch.Tensor]:
        rollout = _RolloutState(self, cast(GatedExtractor, extractor), parameterization, target_batch)
        for index in range(count):
            matrix = _AUGMENTATION.sample_matrix(rng) if index else None
            yield rollout.run_round(index, rollout.compute_loss(matrix))

    def update_perturbation(
        self,
        extractor: FeatureExtractor,
        parameterization: PerturbationParameterization,
        target_batch: TargetBatch,
        start: torch.Tensor,
    ) -> torch.Tensor:
        rollout = _RolloutState(self, cast(GatedExtractor, extractor), parameterization, target_batch)
        rollout.delta = start.detach().requires_grad_()
        return rollout.run_round(ROUND_COUNT - 1, rollout.compute_loss(None))

    def compute_training_losses(
        self,
        extractor: FeatureExtractor,
        parameterization: PerturbationParameterization,
        target_batch: TargetBatch,
        rng: random.Random,
    ) -> Iterator[torch.Tensor]:
        """Each forward pass of the extractor gives the previous round's loss and the next round's input."""
        rollout = _RolloutState(self, cast(GatedExtractor, extractor), parameterization, target_batch)
        rollout.resizes_input = not extractor.model.takes_crops  # training crops are smaller than the model's input
        round_count = rng.choice(_TRAINING_ROUND_COUNTS)
        loss = rollout.compute_loss(None)
        for index in range(round_count):
            output = rollout.run_round(index, loss)
            is_last = index == round_count - 1
            loss = rollout.compute_loss(None if is_last and rng.random() < 0.5 else _AUGMENTATION.sample_matrix(rng))
            gradient = torch.autograd.grad(loss, rollout.delta, retain_graph=not is_last)[0]
            output.backward(normalize_l2(gradient) / len(output), inputs=[*self.parameters()])
            yield loss.detach() / len(output)


class _RolloutState:
    """One batch's perturbation and gradient momentum between rounds. In `delta`, ±1 stands for ±ε."""

    def __init__(
        self,
        generator: GuidedGenerator,
        extractor: GatedExtractor,
        parameterization: PerturbationParameterization,
        target_batch: TargetBatch,
    ) -> None:
        self.generator = generator
        self.extractor = extractor
        self.parameterization = parameterization
        self.target_batch = target_batch
        self.resizes_input = True
        source = parameterization.source
        targets = target_batch.images
        self.delta = init_from_target_edges(source, targets).requires_grad_()
        self.momentum = torch.zeros_like(source)
        edges = torch.zeros_like(source) if targets is None else extract_edges(targets).clamp(-2, 2)
        self.constant_inputs = [3 * (source - 0.5), extract_texture(source), edges]
        output = target_batch.feature_output
        self.features = output.features if output else source.new_zeros(len(source), generator.architecture.features)

    def compute_loss(self, matrix: torch.Tensor | None) -> torch.Tensor:
        images = self.parameterization.apply_perturbation(self.delta)
        if self.resizes_input:
            images = self.extractor.model.resize_input(images)
        if matrix is not None:
            images = apply_affine(matrix, images, get_image_shape(images))
        with mixed_precision(images.device):
            output = self.extractor(images)
        return self.target_batch.compute_loss(output, matrix, _LAYOUT_WEIGHT).sum()

    def run_round(self, index: int, loss: torch.Tensor) -> torch.Tensor:
        generator = self.generator
        index = min(index, ROUND_COUNT - 1)
        delta = self.delta.detach()
        widths = torch.tensor(generator.architecture.gates, dtype=torch.long, device=delta.device)
        gates = generator.channel_gates + generator.layer_gates[index].repeat_interleave(widths, 1)
        gradient = self.extractor.compute_learned_gradient(loss, self.delta, gates)
        descent = normalize_rms(-apply_gaussian_blur(gradient, GRADIENT_BLUR)).clamp(-_INPUT_LIMIT, _INPUT_LIMIT)
        with mixed_precision(delta.device):
            inputs = torch.cat([*self.constant_inputs, delta, descent, self.momentum], 1)
            correction = generator.unet(inputs.clamp(-_INPUT_LIMIT, _INPUT_LIMIT), self.features, index)
        terms = (delta, descent, self.momentum, correction)
        unclamped = torch.stack([weight * term for weight, term in zip(generator.mix[index], terms, strict=True)]).sum(
            0
        )
        self.delta = unclamped.detach().clamp(-1, 1).requires_grad_()
        self.momentum = _MOMENTUM * (self.momentum + descent.detach())
        smooth = unclamped.tanh()
        return self.delta.detach() + (smooth - smooth.detach())  # the clamped values, with the gradient of tanh
