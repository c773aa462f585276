"""A one-pass generator that trains in minutes on a GPU: a UNet on 4×4 patches, with GAKer's FTM and DMM.

With `class_count=0` its inputs are GAKer's: the source image and the target's pooled features. Otherwise it is GAKer+
(ours), which also reads the target's class, pixels and mid-level feature map.
"""

import random
from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import BaseModel, Field
from torch import nn

from foolscope.attacks.gaker.generator import PerturbationGenerator
from foolscope.attacks.optim.parameterization import PerturbationParameterization
from foolscope.attacks.optim.target_batch import TargetBatch
from foolscope.models.features import FeatureExtractor
from foolscope.utils.devices import mixed_precision

_PATCH_SIZE = 4
_COARSE_STRIDE = 16
_SEED_CHANNELS = 32
_HEAD_SIZE = 64
_DETAIL_GAIN = 16  # scales a detail of 16/255, the usual ε, to about 1
_PATCH_CHANNELS = 6 * _PATCH_SIZE**2  # RGB and its high-pass image

Width = Annotated[int, Field(ge=8, le=1024, multiple_of=8)]


class PatchUNetArchitecture(BaseModel, frozen=True, extra="forbid"):
    kind: Literal["patch-unet"] = "patch-unet"
    features: Annotated[int, Field(ge=1, le=16384)] = 2048
    widths: tuple[Width, Width, Width] = (128, 256, 384)
    """The channels at strides 4, 8 and 16."""
    embedding: Annotated[int, Field(ge=1, le=2048)] = 512
    image_size: Annotated[int, Field(ge=32, le=1024, multiple_of=32)] = 224
    class_count: Annotated[int, Field(ge=0, le=100_000)] = 0
    """Above 0 for GAKer+."""
    map_channels: Annotated[int, Field(ge=0, le=16384)] = 0
    """Of the extractor's mid-level feature map, for GAKer+."""


class TargetLayout(NamedTuple):
    """The extra inputs of GAKer+."""

    classes: torch.Tensor
    images: torch.Tensor
    feature_maps: torch.Tensor
    image_mask: torch.Tensor
    """Shape (N,): 1 where the target is an image, and 0 where only its class is given."""


def apply_high_pass(images: torch.Tensor, kernel_size: int) -> torch.Tensor:
    """Subtract a box blur from an NCHW batch in [0, 1], and scale the difference to about ±1."""
    blurred = F.avg_pool2d(images, kernel_size, 1, kernel_size // 2, count_include_pad=False)
    return _DETAIL_GAIN * (images - blurred)


def _normalize_channels(maps: torch.Tensor) -> torch.Tensor:
    mean_square = maps.float().square().mean(1, keepdim=True)
    return (maps * (mean_square + 1e-5).rsqrt()).to(maps.dtype)


def _extract_patches(images: torch.Tensor, detail: torch.Tensor) -> torch.Tensor:
    patches = F.pixel_unshuffle(torch.cat([3 * (images - 0.45), detail], 1), _PATCH_SIZE)
    return patches.contiguous(memory_format=torch.channels_last)


def _resize_maps(maps: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    return maps if maps.shape[2:] == shape else F.interpolate(maps.float(), shape, mode="bilinear")


def _zero_parameters[M: nn.Module](module: M) -> M:
    for parameter in module.parameters():
        nn.init.zeros_(parameter)
    return module


class ResidualBlock(nn.Module):
    def __init__(self, channels: int, embedding_size: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.dmm = nn.Linear(embedding_size, 2 * channels)  # Dimension Matching Module: a scale and a shift

    def forward(self, maps: torch.Tensor, embedding: torch.Tensor) -> torch.Tensor:
        scale, shift = self.dmm(embedding)[:, :, None, None].chunk(2, 1)
        hidden = self.conv1(F.silu(_normalize_channels(maps)))
        return maps + self.conv2(F.silu(_normalize_channels(hidden) * (1 + scale) + shift))


class SelfAttention(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.head_count = channels // _HEAD_SIZE if channels % _HEAD_SIZE == 0 else 1
        self.qkv = nn.Linear(channels, 3 * channels, bias=False)
        self.projection = _zero_parameters(nn.Linear(channels, channels, bias=False))

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        tokens = _normalize_channels(maps).flatten(2).mT
        query, key, value = self.qkv(tokens).unflatten(2, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
        query = F.rms_norm(query.float(), query.shape[-1:]).to(value.dtype)
        key = F.rms_norm(key.float(), key.shape[-1:]).to(value.dtype)
        attended = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        return maps + self.projection(attended).mT.reshape(maps.shape)


class LayoutEncoder(nn.Module):
    """Projects the extra inputs of GAKer+. It starts at zero, so training can continue from a GAKer checkpoint."""

    def __init__(self, architecture: PatchUNetArchitecture) -> None:
        super().__init__()
        fine, _, coarse = architecture.widths
        self.class_embedding = nn.Parameter(torch.zeros(architecture.class_count, architecture.embedding))
        self.image_projection = _zero_parameters(nn.Conv2d(_PATCH_CHANNELS, fine, 1, bias=False))
        self.map_projection = _zero_parameters(nn.Conv2d(architecture.map_channels, coarse, 1, bias=False))
        self.coarse_size = architecture.image_size // _COARSE_STRIDE

    def forward(self, layout: TargetLayout) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return the terms to add to the embedding, the fine map and the coarse map."""
        mask = layout.image_mask[:, None, None, None]
        patches = _extract_patches(layout.images, apply_high_pass(layout.images, 9).clamp(-3, 3))
        maps = _normalize_channels(_resize_maps(layout.feature_maps, (self.coarse_size,) * 2))
        class_term = 10 * self.class_embedding[layout.classes]  # each row is updated rarely, so it needs a gain
        return class_term, self.image_projection(patches * mask), self.map_projection(maps * mask)


class PatchUNetGenerator(PerturbationGenerator):
    stores_int8 = True

    def __init__(self, architecture: PatchUNetArchitecture) -> None:
        super().__init__()
        fine, middle, coarse = architecture.widths
        embedding_size = architecture.embedding
        coarse_size = architecture.image_size // _COARSE_STRIDE
        self.architecture = architecture
        self.accepts_class = architecture.class_count > 0
        self.ftm = nn.Sequential(  # Feature Transform Module
            nn.Linear(architecture.features, 2 * embedding_size),
            nn.GELU(),
            nn.Linear(2 * embedding_size, embedding_size),
        )
        self.seed = nn.Sequential(
            nn.Linear(embedding_size, _SEED_CHANNELS * (coarse_size // 2) ** 2),
            nn.Unflatten(1, (_SEED_CHANNELS, coarse_size // 2, coarse_size // 2)),
            nn.Conv2d(_SEED_CHANNELS, 4 * coarse, 1),
            nn.PixelShuffle(2),
        )
        self.position = nn.Parameter(0.3 * torch.randn(1, coarse, coarse_size, coarse_size))
        self.stem = nn.Conv2d(_PATCH_CHANNELS, fine, 1)
        self.down_middle = nn.Conv2d(fine, middle, 3, 2, 1)
        self.encoder_block = ResidualBlock(middle, embedding_size)
        self.down_coarse = nn.Conv2d(middle, coarse, 3, 2, 1)
        self.coarse_blocks = nn.ModuleList(ResidualBlock(coarse, embedding_size) for _ in range(3))
        self.attention = SelfAttention(coarse)
        self.up_middle = nn.Conv2d(coarse, 4 * middle, 1)
        self.middle_blocks = nn.ModuleList(ResidualBlock(middle, embedding_size) for _ in range(2))
        self.up_fine = nn.Conv2d(middle, 4 * fine, 1)
        self.fine_blocks = nn.ModuleList(ResidualBlock(fine, embedding_size) for _ in range(2))
        self.head = nn.Conv2d(fine, 4 * 16, 3, padding=1)
        self.output = _zero_parameters(nn.Conv2d(16, 4 * 4, 3, padding=1))
        self.layout_encoder = LayoutEncoder(architecture) if self.accepts_class else None

    def forward(self, sources: torch.Tensor, features: torch.Tensor, layout: TargetLayout | None) -> torch.Tensor:
        """Compute the perturbation, shaped like `sources`, in [-1, 1] with ±1 for ±ε.

        Args:
            sources: Shape (N, 3, image_size, image_size), in [0, 1].
            features: The targets' pooled features, shape (N, features).
            layout: The extra inputs of GAKer+; None for GAKer.
        """
        class_term, fine_term, coarse_term = self.layout_encoder(layout) if self.layout_encoder else (0, 0, 0)
        features = F.rms_norm(features.float(), features.shape[1:]) - 0.7
        if layout:
            features = features * layout.image_mask[:, None]
        embedding = F.rms_norm(self.ftm(features).float(), (self.architecture.embedding,)) + class_term

        detail = apply_high_pass(sources, 5).clamp(-3, 3)
        fine = self.stem(_extract_patches(sources, detail)) + fine_term
        middle = self.encoder_block(self.down_middle(F.silu(_normalize_channels(fine))), embedding)
        coarse = self.down_coarse(F.silu(_normalize_channels(middle))) + coarse_term
        coarse = coarse + self.seed(embedding) + self.position.to(coarse.dtype)
        coarse = self.attention(self.coarse_blocks[0](coarse, embedding))
        for block in self.coarse_blocks[1:]:
            coarse = block(coarse, embedding)
        middle = 0.5 * middle + F.pixel_shuffle(self.up_middle(_normalize_channels(coarse)), 2)
        for block in self.middle_blocks:
            middle = block(middle, embedding)
        fine = 0.5 * fine + F.pixel_shuffle(self.up_fine(_normalize_channels(middle)), 2)
        for block in self.fine_blocks:
            fine = block(fine, embedding)

        hidden = F.pixel_shuffle(self.head(_normalize_channels(fine)), 2)
        pattern, suppression = F.pixel_shuffle(self.output(F.silu(hidden)), 2).float().split([3, 1], 1)
        return (2 * pattern - (0.7 + suppression) * detail).tanh()

    def generate_rounds(
        self,
        extractor: FeatureExtractor,
        parameterization: PerturbationParameterization,
        target_batch: TargetBatch,
        count: int,
        rng: random.Random,
    ) -> Iterator[torch.Tensor]:
        shape = (self.architecture.image_size,) * 2
        sources = _resize_maps(parameterization.source, shape)
        output = target_batch.feature_output
        features = output.features if output else sources.new_zeros(len(sources), self.architecture.features)
        layout = self._create_layout(sources, target_batch) if self.accepts_class else None
        with torch.no_grad(), mixed_precision(sources.device):
            perturbation = self(sources, features, layout)
        yield _resize_maps(perturbation, parameterization.shape)

    def _create_layout(self, sources: torch.Tensor, target_batch: TargetBatch) -> TargetLayout:
        output = target_batch.feature_output
        if target_batch.images is None or output is None or output.parts is None:
            feature_maps = sources.new_zeros(len(sources), self.architecture.map_channels, 1, 1)
            return TargetLayout(target_batch.classes, sources, feature_maps, sources.new_zeros(len(sources)))
        images = _resize_maps(target_batch.images, sources.shape[2:])
        return TargetLayout(target_batch.classes, images, output.parts, sources.new_ones(len(sources)))
