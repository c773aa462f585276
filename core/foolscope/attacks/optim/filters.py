"""Image filters shared by the generators and the optimizers. All take and return float batches, (N, C, H, W)."""

import torch
import torch.nn.functional as F

GRADIENT_BLUR = 0.7  # σ in pixels; a gradient's highest frequencies are specific to one model's strides
_HIGH_PASS_GAIN = 16  # scales an amplitude of 16/255, the usual ε, to about 1
_TARGET_EDGE_WEIGHT = 0.7  # of the target's high-pass image in the initial perturbation; tuned empirically


def apply_gaussian_blur(images: torch.Tensor, sigma: float, radius: int | None = None) -> torch.Tensor:
    """Blur with a Gaussian of `sigma` pixels, truncated at `radius` (default: 2σ + 1), with replicated borders."""
    radius = radius or int(2 * sigma + 1)
    kernel = (-(torch.arange(-radius, radius + 1, device=images.device) ** 2) / (2 * sigma**2)).softmax(0)
    channel_count = images.shape[1]
    kernel = kernel.to(images.dtype).expand(channel_count, 1, 1, -1)
    padded = F.pad(images, [radius] * 4, mode="replicate")
    return F.conv2d(F.conv2d(padded, kernel, groups=channel_count), kernel.mT, groups=channel_count)


def extract_texture(images: torch.Tensor) -> torch.Tensor:
    """Return the high-pass image at σ = 1.5, in units of 16/255: class evidence that is small enough to cancel."""
    return _HIGH_PASS_GAIN * (images - apply_gaussian_blur(images, 1.5))


def extract_edges(images: torch.Tensor) -> torch.Tensor:
    """Return the high-pass image at σ = 3, in units of 16/255, so that a distinct edge reaches about ±1."""
    return _HIGH_PASS_GAIN * (images - apply_gaussian_blur(images, 3))


def init_from_target_edges(source: torch.Tensor, target: torch.Tensor | None) -> torch.Tensor:
    """Return a model-free initial perturbation in [-1, 1]: the edges of `target` minus the texture of `source`."""
    edges = 0 if target is None else _TARGET_EDGE_WEIGHT * extract_edges(target)
    return (edges - extract_texture(source)).clamp(-1, 1)
