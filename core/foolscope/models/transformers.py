"""Classifiers from the transformers library, as plain images-to-logits modules."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import nn
from transformers import AutoImageProcessor, AutoModelForImageClassification

from foolscope.data.class_names import get_default_labels
from foolscope.data.images import Shape, get_image_shape, to_pil
from foolscope.errors import require
from foolscope.models.classifier import Classifier
from foolscope.models.preprocessing import Preprocessing
from foolscope.utils.hub import hide_loading_bars, load_cached_first

hide_loading_bars()

_PROBE_COLOURS = ((0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255), (200, 90, 30))


class TransformersAdapter(nn.Module):
    """Returns the logits of a transformers `model`. `order` lists the RGB channels in the order that it takes them."""

    def __init__(self, model: Any, order: tuple[int, ...] = (0, 1, 2)) -> None:
        super().__init__()
        self.model = model
        self.order = order

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.model(pixel_values=images if self.order == (0, 1, 2) else images[:, list(self.order)]).logits


@dataclass(frozen=True)
class ProcessorResizer:
    """The resize and crop of a transformers image processor, with its measured normalization undone."""

    processor: Any = field(repr=False)
    order: tuple[int, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __call__(self, image: Image.Image, shape: Shape) -> Image.Image:
        values = self.processor(image, return_tensors="pt").pixel_values[0].float()
        mean, std = torch.tensor([self.mean, self.std])[..., None, None]
        rgb = values[torch.tensor(self.order).argsort()] * std + mean
        return to_pil((255 * rgb).round().clamp(0, 255).byte())


def load_image_classifier(repo: str, revision: str | None = None) -> TransformersAdapter:
    """Load the Hub repository `repo` in float32, without remote code."""
    load = partial(AutoModelForImageClassification.from_pretrained, repo, revision=revision, trust_remote_code=False)
    model, report = load_cached_first(partial(load, dtype=torch.float32, output_loading_info=True))
    # transformers would fill a missing head with random numbers.
    require(not report["missing_keys"], f"{repo}: has no trained classification head.")
    return TransformersAdapter(model)


def load_hub_classifier(repo: str, weights: str, device: torch.device) -> Classifier:
    """Load the Hub repository `repo` with its own labels and preprocessing. `weights` identifies its revision."""
    model = load_image_classifier(repo).model
    processor = load_cached_first(partial(AutoImageProcessor.from_pretrained, repo, trust_remote_code=False))
    shape, order, mean, std = measure_preprocessing(processor, repo)
    labels = tuple(name for _, name in sorted(model.config.id2label.items()))
    if len(labels) in (1000, 1001) and labels[-1000].startswith("tench"):
        labels = get_default_labels(len(labels))
    return Classifier.from_network(
        repo,
        TransformersAdapter(model, order).to(device),
        labels,
        Preprocessing(shape, mean, std, ProcessorResizer(processor, order, mean, std)),
        weights=weights,
        outputs="logits",
        multi_label=model.config.problem_type == "multi_label_classification",
    )


def measure_preprocessing(
    processor: Any, name: str
) -> tuple[Shape, tuple[int, ...], tuple[float, ...], tuple[float, ...]]:
    """Return the input's shape, channel order, mean and std, measured from `processor`'s output for solid colours.

    Its stated mean and std are not enough: some processors also swap channels, rescale, or divide twice.
    """
    colours = torch.tensor(_PROBE_COLOURS, dtype=torch.uint8)
    images = [to_pil(colour[:, None, None].repeat(1, 256, 256)) for colour in colours]
    values = processor(images, return_tensors="pt").pixel_values.float()
    require(values.shape[1:-2] == (3,), f"{name}: its processor does not return one three-channel image.")
    channel_means = values.mean((2, 3))
    black = channel_means[0]
    gains = channel_means[1:4] - black  # from each of red, green and blue to each output channel
    order = gains.abs().argmax(0)
    gain = gains[order, range(3)]
    expected = (black + gain * colours[:, order] / 255)[..., None, None]
    tolerance = 1e-3 * float(gain.abs().max())
    require(
        sorted(order.tolist()) == [0, 1, 2] and torch.allclose(values, expected, atol=tolerance),
        f"{name}: its processor does more than resize and scale each channel, which is not supported.",
    )
    inverse_order = order.argsort()
    mean = (-black / gain)[inverse_order]
    std = (1 / gain)[inverse_order]
    return get_image_shape(values), tuple(order.tolist()), tuple(mean.tolist()), tuple(std.tolist())
