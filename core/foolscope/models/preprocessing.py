"""A model's own preprocessing, from its timm or torchvision configuration or from its checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from foolscope.data.images import STANDARD_SIDE, CenterCrop, Resizer, Shape
from foolscope.errors import require
from foolscope.models.registry import IMAGENET_MEAN, IMAGENET_STD

type ChannelValues = tuple[float, ...]
"""One value for each of three channels, or one for all."""

_STATISTIC_NAMES = {"mean": ("mean", "means", "mu"), "std": ("std", "stds", "sigma", "sd", "stdev")}
_MAX_STD = 10  # larger values are in 0-255 units


@dataclass(frozen=True)
class Preprocessing:
    """How an image file becomes a network's input. The defaults are ImageNet's, without a crop."""

    shape: Shape = (STANDARD_SIDE, STANDARD_SIDE)
    mean: ChannelValues = IMAGENET_MEAN
    std: ChannelValues = IMAGENET_STD
    resizer: Resizer | None = None

    @classmethod
    def from_timm_config(cls, config: Mapping[str, Any]) -> Self:
        """Read a timm model's `pretrained_cfg`."""
        height, width = config["input_size"][1:]
        resizer = CenterCrop(
            config.get("crop_pct") or 1.0, config.get("interpolation", "bicubic"), config.get("crop_mode") == "squash"
        )
        return cls((height, width), tuple(config["mean"]), tuple(config["std"]), resizer)

    @classmethod
    def from_torchvision_transforms(cls, transforms: Any) -> Self:
        """Read the `transforms()` of torchvision's classification weights."""
        side = transforms.crop_size[0]
        resizer = CenterCrop(side / transforms.resize_size[0], transforms.interpolation.value)
        return cls((side, side), tuple(transforms.mean), tuple(transforms.std), resizer)

    def override(
        self,
        size: int | Shape | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
    ) -> Self:
        """Return a copy with the settings that are not None. The crop is dropped with the size that it belongs to."""
        result = self
        if size is not None:
            result = replace(result, shape=(size, size) if isinstance(size, int) else (size[0], size[1]), resizer=None)
        if mean is not None:
            result = replace(result, mean=to_channel_values(mean))
        if std is not None:
            result = replace(result, std=to_channel_values(std))
        return result


def to_channel_values(values: float | Sequence[float] | torch.Tensor) -> ChannelValues:
    """Return a number, sequence or tensor as a flat tuple of floats."""
    return tuple(torch.as_tensor(values, dtype=torch.float64).flatten().tolist())


def validate_normalization(model_title: str, mean: ChannelValues, std: ChannelValues) -> None:
    """Raise FoolscopeError unless `mean` and `std` have 1 or 3 values each and apply to pixels in [0, 1]."""
    values = f"got mean={list(mean)}, std={list(std)}"
    require(
        {len(mean), len(std)} <= {1, 3} and min(std) > 0,
        f"{model_title}: mean and std need 1 or 3 values each, and std must be positive; {values}.",
    )
    require(
        max(mean) <= 1 and max(std) <= _MAX_STD,
        f"{model_title}: mean and std apply to pixels in [0, 1], so divide values in 0-255 units by 255; {values}.",
    )


def find_normalization_values(state: Mapping[str, Any], statistic: str) -> list[ChannelValues]:
    """Return the distinct values of `statistic`, "mean" or "std", that a state dict holds for input normalization.

    They are the tensors of 1 or 3 elements with names such as `normalize.mean`, `pixel_std` or `mu`.
    """
    values = [
        tuple(round(value, 7) for value in to_channel_values(tensor.detach().cpu()))
        for key, tensor in state.items()
        if isinstance(tensor, torch.Tensor)
        and tensor.numel() in (1, 3)
        and not key.endswith("running_mean")
        and key.lower().replace("_", ".").rpartition(".")[2] in _STATISTIC_NAMES[statistic]
    ]
    return list(dict.fromkeys(values))
