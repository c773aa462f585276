"""Tiny models with known kinds of gradient masking, trained to tell which of ten photos a crop is from."""

from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from common import list_shuffled_images
from torch import nn

from foolscope import load_photo
from foolscope.transforms import resolve_defence

CLASS_COUNT = 10
TRAINING_EPS = 8
RANDOMIZED_MODELS = ("noise", "random resize")

type Transform = Callable[[torch.Tensor], torch.Tensor]


class CropDataset:
    """Random crops of `side` pixels from the first ten photos of `directory`, each of which is a class."""

    def __init__(self, directory: Path, side: int) -> None:
        self.side = side
        self.photos = torch.stack(
            [load_photo(path, size=3 * side) for path in list_shuffled_images(directory)[:CLASS_COUNT]]
        )

    def sample_batch(self, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return float images in [0, 1], (count, 3, side, side), and their classes."""
        side = self.side
        labels = torch.randint(CLASS_COUNT, (count,))
        corners = torch.randint(2 * side, (count, 2)).tolist()
        crops = [
            self.photos[label, :, y : y + side, x : x + side] for label, (y, x) in zip(labels, corners, strict=True)
        ]
        return torch.stack(crops) / 255, labels


class KWinnersTakeAll(nn.Module):
    """Keeps the largest fifth of each image's activations (Xiao et al., 2020)."""

    def forward(self, activations: torch.Tensor) -> torch.Tensor:
        flat = activations.flatten(1)
        thresholds = flat.topk(flat.shape[1] // 5, sorted=False).values.amin(1)
        return activations * (activations >= thresholds[:, None, None, None])


class Function(nn.Module):
    """A function as a layer."""

    def __init__(self, function: Transform) -> None:
        super().__init__()
        self.function = function

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return self.function(values)


def train_network(
    dataset: CropDataset, width: int, steps: int, eps: int = 0, activation: type[nn.Module] = nn.ReLU
) -> nn.Module:
    """Train a four-layer CNN; with `eps`, by Wong et al.'s (2020) fast adversarial training."""
    layers: list[nn.Module] = []
    for inputs, outputs, stride in ((3, width, 2), (width, width, 1), (width, 2 * width, 2), (2 * width, 2 * width, 1)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), activation()]
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2 * width, CLASS_COUNT))
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    radius = eps / 255
    for _ in range(steps):
        images, labels = dataset.sample_batch(32)
        if eps:
            delta = torch.empty(images.shape).uniform_(-radius, radius).requires_grad_()
            (gradient,) = torch.autograd.grad(F.cross_entropy(network(images + delta), labels), delta)
            images = (images + (delta.detach() + 1.25 * radius * gradient.sign()).clamp(-radius, radius)).clamp(0, 1)
        optimizer.zero_grad()
        F.cross_entropy(network(images), labels).backward()
        optimizer.step()
    return network.eval().requires_grad_(False)


def quantize_steeply(images: torch.Tensor) -> torch.Tensor:
    """Reduce to 5 bits with a steep sigmoid, so that gradients are misleading but not zero."""
    levels = (images * 31).floor()
    return (levels + torch.sigmoid(200 * (images * 31 - levels - 0.5))) / 31


def compress_jpeg(images: torch.Tensor) -> torch.Tensor:
    """Apply Pillow's JPEG. The zero term gives AutoAttack a zero gradient, where none would make it raise."""
    return resolve_defence("jpeg90").apply((images.detach() * 255).round().byte()) / 255 + 0 * images


def resize_randomly(images: torch.Tensor) -> torch.Tensor:
    """Shrink by up to an eighth, and pad back at a random offset (Xie et al., 2018)."""
    side = images.shape[-1]
    padding = int(torch.randint(side // 8 + 1, ()))
    left, top = torch.randint(padding + 1, (2,)).tolist()
    resized = F.interpolate(images, side - padding, mode="bilinear")
    return F.pad(resized, (left, padding - left, top, padding - top), mode="replicate")


def build_zoo(dataset: CropDataset, width: int = 12, steps: int = 300) -> dict[str, nn.Module]:
    """Return the models by name. Each takes float images in [0, 1]."""
    plain = train_network(dataset, width, steps)
    preprocessors: dict[str, Transform] = {
        "quantizer": quantize_steeply,
        "JPEG": compress_jpeg,
        "noise": lambda images: images + 0.03 * torch.randn_like(images),
        "random resize": resize_randomly,
    }
    return {
        "plain": plain,
        "adversarially trained": train_network(dataset, width, steps, TRAINING_EPS),
        **{name: nn.Sequential(Function(function), plain).eval() for name, function in preprocessors.items()},
        "saturated softmax": nn.Sequential(plain, Function(lambda z: ((100 * z).softmax(1) + 1e-12).log())).eval(),
        "k-winners-take-all": train_network(dataset, width, steps, activation=KWinnersTakeAll),
    }
