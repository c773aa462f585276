"""A synthetic data set on which a small CNN is accurate but not robust: each class adds a faint pattern to clutter."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import nn

from foolscope import Classifier
from foolscope.data.images import to_pil

SIDE = 32


def create_images(count, class_count=4, seed=0):
    """Return float images on the 8-bit grid, (count, 3, 32, 32), and their classes."""
    patterns = F.interpolate(torch.randn(class_count, 3, 8, 8, generator=torch.Generator().manual_seed(1)), SIDE).sign()
    generator = torch.Generator().manual_seed(100 + seed)
    labels = torch.arange(count) % class_count
    clutter = F.interpolate(torch.randn(count, 3, 4, 4, generator=generator), SIDE, mode="bilinear")
    noise = torch.randn(count, 3, SIDE, SIDE, generator=generator)
    return quantize(0.5 + 0.1 * clutter + 0.03 * noise + 0.022 * patterns[labels]), labels


def quantize(images):
    return (images.clamp(0, 1) * 255).round() / 255


@cache
def train_network(class_count=4, multi_label=False):
    with torch.random.fork_rng(), torch.enable_grad():
        torch.manual_seed(0)
        network = nn.Sequential(
            *(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU()),
            *(nn.Conv2d(8, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(1024, class_count)),
        )
        optimizer = torch.optim.Adam(network.parameters(), 3e-3)
        for step in range(150):
            images, labels = create_images(48, class_count, seed=1 + step)
            optimizer.zero_grad()
            if multi_label:
                F.binary_cross_entropy_with_logits(network(images), F.one_hot(labels).float()).backward()
            else:
                F.cross_entropy(network(images), labels).backward()
            optimizer.step()
    return network.eval()


class Pipeline(nn.Module):
    """Computes `function(images, network)`."""

    def __init__(self, function, network):
        super().__init__()
        self.function = function
        self.network = network

    def forward(self, images):
        return self.function(images, self.network)


def wrap_module(module, labels="abcd", **options):
    return Classifier.from_module(module, labels=list(labels), size=SIDE, mean=[0] * 3, std=[1] * 3, **options)


def save_images(directory, images, class_names):
    """Write `directory`/CLASS/pINDEX.png, and return `directory`."""
    for index, (image, name) in enumerate(zip(images, class_names, strict=True)):
        (directory / name).mkdir(parents=True, exist_ok=True)
        to_pil((image * 255).round().byte()).save(directory / name / f"p{index}.png")
    return directory


def run_reference_pgd(network, images, labels, eps, steps=30):
    """Return 8-bit adversarial images from an independent, textbook PGD on the logit margin."""
    radius = eps / 255
    delta = torch.zeros_like(images)
    for _ in range(steps):
        logits = network((images + delta.requires_grad_()).clamp(0, 1))
        margins = logits.gather(1, labels[:, None])[:, 0] - logits.scatter(1, labels[:, None], -1e30).amax(1)
        (gradient,) = torch.autograd.grad(margins.sum(), delta)
        delta = (delta - radius / 6 * gradient.sign()).clamp(-radius, radius).detach()
    return quantize(images + delta)


def count_correct(network, images, labels):
    with torch.no_grad():
        return int((network(images).argmax(1) == labels).sum())
