"""Synthetic images that replace training data. Nothing here reads an image file."""

import torch
import torch.nn.functional as F

from foolscope.constants import Prior
from foolscope.data.images import Shape
from foolscope.models.registry import IMAGENET_MEAN

_MEAN_INTENSITY = 0.47
_BLOB_LAYER_COUNT = 6
_MAX_BLOB_WIDTH = 64


def generate_prior(kind: Prior, count: int, shape: Shape, rng: torch.Generator) -> torch.Tensor:
    """Draw the paper's initial data of `kind` from `rng`, as a (count, 3, *shape) CPU batch in [0, 1]."""
    batch_shape = (count, 3, *shape)
    if kind == "gaussian":
        return torch.normal(0.45, 0.1, batch_shape, generator=rng).clamp(0, 1)
    if kind == "uniform":
        return torch.empty(batch_shape).uniform_(0.4, 0.6, generator=rng)
    # The authors' range priors are nearly constant: ImageNet's mean color, with a standard deviation of 0.015 to 0.046.
    low_resolution = torch.tensor(IMAGENET_MEAN).view(1, 3, 1, 1) + 0.03 * torch.randn(count, 3, 8, 8, generator=rng)
    return F.interpolate(low_resolution, shape, mode="bicubic").clamp(0, 1)


def generate_bandpass_noise(count: int, side: int, rng: torch.Generator) -> torch.Tensor:
    """Draw a (count, 3, side, side) CPU batch of ±1 noise with periods of 4 to 11 pixels, like a crafted tile's."""
    noise = torch.randn(count, 4, side, side, generator=rng)
    frequencies = torch.fft.fftfreq(side)
    periods = torch.tensor([4, 6, 8, 11]).repeat(count)[:count].view(-1, 1, 1, 1)
    passband = (-(((frequencies.hypot(frequencies[:, None]) * periods - 1) / 0.25) ** 2)).exp()
    return torch.fft.ifft2(torch.fft.fft2(noise[:, :1] + 0.4 * noise[:, 1:]) * passband).real.sign()


def generate_backgrounds(
    count: int, side: int, contrast: float, rng: torch.Generator, device: torch.device
) -> torch.Tensor:
    """Draw a (count, 3, side, side) batch of occluding colored blobs at several scales, on `device`.

    They have the edge statistics of natural images but no objects. At a `contrast` of 1 or less, values are in [0, 1].
    """
    images = torch.stack([_generate_blob_image(side, rng, device) for _ in range(count)])
    return _MEAN_INTENSITY + contrast * (images.clamp(0, 1) - _MEAN_INTENSITY)


def _generate_blob_image(side: int, rng: torch.Generator, device: torch.device) -> torch.Tensor:
    min_width = 3 + 13 * float(torch.rand((), generator=rng))
    luminance = 0.22 * torch.randn(_BLOB_LAYER_COUNT + 1, 1, generator=rng)
    chrominance = 0.1 * torch.randn(_BLOB_LAYER_COUNT + 1, 3, generator=rng)
    colors = (_MEAN_INTENSITY + luminance + chrominance).view(-1, 3, 1, 1).to(device)
    image = colors[0]
    for layer_index in range(1, _BLOB_LAYER_COUNT + 1):
        width = _MAX_BLOB_WIDTH * (min_width / _MAX_BLOB_WIDTH) ** (layer_index / _BLOB_LAYER_COUNT)
        grid_shape = (side / width * (0.5 + torch.rand(2, generator=rng))).round().clamp_min(2).int().tolist()
        noise = torch.randn(1, 1, *grid_shape, generator=rng).to(device)
        opacity = ((F.interpolate(noise, side, mode="bicubic")[0] - 0.8) * min_width).sigmoid()
        image = image.lerp(colors[layer_index], opacity)
    return image
