"""Distortion metrics and confidence intervals."""

import math
from functools import partial
from statistics import NormalDist

import torch
import torch.nn.functional as F

from foolscope.data.images import UInt8Image

_SSIM_WINDOW_SIZE = 7  # scikit-image's default
_SSIM_DENSE_PIXEL_LIMIT = 1e6  # above it the windows do not overlap
_SSIM_LUMINANCE_CONSTANT = (0.01 * 255) ** 2
_SSIM_CONTRAST_CONSTANT = (0.03 * 255) ** 2
_MID_GREY = 128.0
_Z_95 = NormalDist().inv_cdf(0.975)


def _compute_absolute_difference(clean: UInt8Image, perturbed: UInt8Image) -> torch.Tensor:
    return torch.maximum(clean, perturbed) - torch.minimum(clean, perturbed)


def compute_linf_distance(clean: UInt8Image, perturbed: UInt8Image) -> int:
    """Return the largest absolute difference, 0 to 255, between two uint8 images of one shape."""
    return int(_compute_absolute_difference(clean, perturbed).max())


def compute_psnr(clean: UInt8Image, perturbed: UInt8Image) -> float | None:
    """Return the PSNR in decibels of two uint8 images of one shape, or None if they are equal."""
    histogram = torch.bincount(_compute_absolute_difference(clean, perturbed).flatten())
    squared_error = int((histogram * torch.arange(len(histogram)) ** 2).sum())
    return 10 * math.log10(255**2 * clean.numel() / squared_error) if squared_error else None


def compute_ssim(clean: UInt8Image, perturbed: UInt8Image) -> float:
    """Return the mean SSIM (Wang et al., 2004) of two uint8 images, (3, H, W), over square windows and channels."""
    window_size = min(_SSIM_WINDOW_SIZE, *clean.shape[1:])
    stride = 1 if clean[0].numel() <= _SSIM_DENSE_PIXEL_LIMIT else window_size
    average = partial(F.avg_pool2d, kernel_size=window_size, stride=stride)
    scores = []
    for clean_channel, perturbed_channel in zip(clean, perturbed, strict=True):
        # Centring keeps the variances precise in float32.
        x = clean_channel[None] - _MID_GREY
        y = perturbed_channel[None] - _MID_GREY
        mean_x = average(x)
        mean_y = average(y)
        covariance = average(x * y) - mean_x * mean_y
        variance_sum = average(x * x) - mean_x**2 + average(y * y) - mean_y**2
        structure = (2 * covariance + _SSIM_CONTRAST_CONSTANT) / (variance_sum + _SSIM_CONTRAST_CONSTANT)
        mean_x += _MID_GREY
        mean_y += _MID_GREY
        luminance = (2 * mean_x * mean_y + _SSIM_LUMINANCE_CONSTANT) / (
            mean_x**2 + mean_y**2 + _SSIM_LUMINANCE_CONSTANT
        )
        scores.append(float((luminance * structure).mean()))
    return min(1, sum(scores) / len(scores))


def compute_wilson_interval(hits: float, n: float) -> tuple[float, float]:
    """Return the bounds, in [0, 1], of Wilson's 95% score interval for `hits` successes in `n` trials."""
    if n == 0:
        return 0.0, 1.0
    centre = (hits + _Z_95**2 / 2) / (n + _Z_95**2)
    margin = _Z_95 * math.sqrt(hits * (n - hits) / n + _Z_95**2 / 4) / (n + _Z_95**2)
    low = max(0.0, centre - margin) if hits else 0.0
    high = min(1.0, centre + margin) if hits < n else 1.0
    return low, high
