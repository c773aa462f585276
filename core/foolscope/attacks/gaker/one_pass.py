"""GAKer's generator: one pass of a UNet, with the target's features injected into every ResBlock."""

import random
from collections.abc import Iterator
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from pydantic import BaseModel, Field
from torch import nn

from foolscope.attacks.gaker.generator import SelfTrainingGenerator
from foolscope.attacks.optim.filters import apply_gaussian_blur, extract_texture
from foolscope.attacks.optim.parameterization import PerturbationParameterization
from foolscope.attacks.optim.target_batch import TargetBatch
from foolscope.errors import FoolscopeError
from foolscope.models.features import FeatureExtractor, compute_cosine_distance
from foolscope.utils.devices import mixed_precision

ALPHA = 0.5  # of Eq. 5


class OnePassArchitecture(BaseModel, frozen=True, extra="forbid"):
    """The defaults are for the paper's method. `stem` and `patterns` are those of GAKer-light checkpoints."""

    kind: Literal["one-pass"] = "one-pass"
    features: Annotated[int, Field(ge=1, le=16384)] = 2048
    channels: Annotated[int, Field(ge=8, le=256, multiple_of=8)] = 32
    multipliers: Annotated[tuple[Annotated[int, Field(ge=1, le=8)], ...], Field(min_length=1, max_length=4)] = (
        1,
        2,
        3,
        4,
    )
    embedding: Annotated[int, Field(ge=1, le=2048)] = 128
    stem: Literal[1, 2, 4] = 1
    """The UNet works on blocks of stem×stem pixels."""
    patterns: Annotated[int, Field(ge=0, le=1000)] = 0
    """How many known classes have a learned tile of their own."""
    tile: Annotated[int, Field(ge=32, le=224, multiple_of=32)] = 96


class ResBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, embedding: int) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(8, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1))
        self.dmm = nn.Sequential(nn.Linear(embedding, outputs), nn.GELU())  # Dimension Matching Module
        self.second = nn.Sequential(nn.GroupNorm(8, outputs), nn.SiLU(), nn.Conv2d(outputs, outputs, 3, padding=1))
        self.skip = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, maps: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return self.skip(maps) + self.second(self.first(maps) + self.dmm(target)[:, :, None, None])


class UNet(nn.Module):
    def __init__(self, inputs: int, architecture: OnePassArchitecture) -> None:
        super().__init__()
        widths = [architecture.channels * multiplier for multiplier in architecture.multipliers]
        input_widths = [widths[0], *widths[:-1]]
        size = architecture.embedding
        # Feature Transform Module
        self.ftm = nn.Sequential(nn.Linear(architecture.features, size), nn.GELU(), nn.Linear(size, size))
        self.head = nn.Sequential(
            nn.PixelUnshuffle(architecture.stem), nn.Conv2d(inputs * architecture.stem**2, widths[0], 3, padding=1)
        )
        self.down = nn.ModuleList(ResBlock(a, w, size) for a, w in zip(input_widths, widths, strict=True))
        self.shrink = nn.ModuleList(nn.Conv2d(w, w, 3, stride=2, padding=1) for w in widths[:-1])
        self.middle = ResBlock(widths[-1], widths[-1], size)
        self.up = nn.ModuleList(ResBlock(2 * w, a, size) for a, w in zip(input_widths, widths, strict=True))
        self.out = nn.Conv2d(widths[0], 3 * architecture.stem**2, 3, padding=1)
        self.tail = nn.Sequential(nn.GroupNorm(8, widths[0]), nn.SiLU())
        self.stem = architecture.stem

    def forward(self, images: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
        target = self.ftm(features)
        height, width = images.shape[2:]
        images = F.pad(images, (0, -width % self.stem, 0, -height % self.stem))
        maps = self.head(images).contiguous(memory_format=torch.channels_last)
        skips = []
        for level, block in enumerate(self.down):
            maps = block(self.shrink[level - 1](maps) if level else maps, target)
            skips.append(maps)
        maps = self.middle(maps, target)
        for block, skip in zip(reversed(self.up), reversed(skips), strict=True):
            maps = block(torch.cat([F.interpolate(maps, skip.shape[2:]), skip], 1), target)
        return F.pixel_shuffle(self.out(self.tail(maps)), self.stem)[..., :height, :width]


class ClassTileEmbedding(nn.Module):
    """GAKer-light's: one tile for each known class, at three scales, repeated over the image."""

    classes: torch.Tensor

    def __init__(self, count: int, tile: int) -> None:
        super().__init__()
        self.register_buffer("classes", torch.full((count,), -1))
        self.scales = nn.ParameterList(torch.zeros(count, 3, tile // k, tile // k) for k in (1, 2, 4))

    def forward(self, classes: torch.Tensor, height: int, width: int) -> torch.Tensor:
        """Zero for a class that was not trained on."""
        one_hot = (classes[:, None] == self.classes).float()
        fine, *coarse = (torch.einsum("nk,kchw->nchw", one_hot, scale) for scale in self.scales)
        tile = 0.5 * fine + 0.7 * sum(F.interpolate(part, fine.shape[2:], mode="bilinear") for part in coarse)
        repeats = -(-max(height, width) // tile.shape[-1])
        return tile.repeat(1, 1, repeats, repeats)[..., :height, :width]


class OnePassGenerator(SelfTrainingGenerator):
    def __init__(self, architecture: OnePassArchitecture) -> None:
        super().__init__()
        self.patterns = ClassTileEmbedding(architecture.patterns, architecture.tile) if architecture.patterns else None
        self.unet = UNet(6 if self.patterns else 3, architecture)

    def supports_class(self, class_id: int) -> bool:
        return self.patterns is None or class_id in self.patterns.classes.tolist()

    def forward(self, parameterization: PerturbationParameterization, target_batch: TargetBatch) -> torch.Tensor:
        """The perturbation, with ±1 for ±ε."""
        source = parameterization.source
        features = _get_target_features(target_batch)
        eps = max(parameterization.eps, 1) / 255
        if self.patterns:
            initial = self.patterns(target_batch.classes, *parameterization.shape) - extract_texture(source) * (
                255 / 256
            )
            correction = self.unet(torch.cat([2 * source - 1, initial.tanh()], 1), features)
            generated = source + eps * (initial + correction).tanh()
        else:
            generated = apply_gaussian_blur((self.unet(2 * source - 1, features).float().tanh() + 1) / 2, 1, radius=1)
        return (generated.clamp(source - eps, source + eps).clamp(0, 1) - source) / eps  # Eq. 2

    def generate_rounds(
        self,
        extractor: FeatureExtractor,
        parameterization: PerturbationParameterization,
        target_batch: TargetBatch,
        count: int,
        rng: random.Random,
    ) -> Iterator[torch.Tensor]:
        yield self(parameterization, target_batch)

    def compute_training_losses(
        self,
        extractor: FeatureExtractor,
        parameterization: PerturbationParameterization,
        target_batch: TargetBatch,
        rng: random.Random,
    ) -> Iterator[torch.Tensor]:
        with mixed_precision(parameterization.source.device):
            loss = compute_gaker_loss(
                extractor,
                parameterization.source,
                parameterization.apply_perturbation(self(parameterization, target_batch)),
                _get_target_features(target_batch),
            )
        loss.backward()
        yield loss.detach()


def _get_target_features(target_batch: TargetBatch) -> torch.Tensor:
    if target_batch.feature_output is None:
        raise FoolscopeError("GAKer's generator needs a target image; got only a class.")
    return target_batch.feature_output.features


def compute_gaker_loss(
    extractor: FeatureExtractor, source: torch.Tensor, adversarial: torch.Tensor, target_features: torch.Tensor
) -> torch.Tensor:
    """Eq. 5: D(F(x′), F(t)) + α·D(F(x′ − x), F(t))."""
    image_features = extractor(adversarial).features
    delta_features = extractor(adversarial - source).features
    return (
        compute_cosine_distance(image_features, target_features)
        + ALPHA * compute_cosine_distance(delta_features, target_features)
    ).mean()
