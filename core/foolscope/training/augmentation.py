"""Random augmentation of whole batches on the training device. It draws from torch's default generator."""

import math

import torch
import torch.nn.functional as F

from foolscope.attacks.gaker.patch_unet import apply_high_pass


def sample_uniform(batch: torch.Tensor, low: float, high: float, *shape: int) -> torch.Tensor:
    """Draw values in [low, high), of shape (len(batch), *shape), on the device of `batch`."""
    return low + (high - low) * torch.rand(len(batch), *shape, device=batch.device)


def sample_mask(batch: torch.Tensor, probability: float, *shape: int) -> torch.Tensor:
    """Draw floats that are 1 with `probability` and otherwise 0, of shape (len(batch), *shape)."""
    return (sample_uniform(batch, 0, 1, *shape) < probability).float()


def sample_affine_matrices(
    batch: torch.Tensor, zoom: tuple[float, float], tilt: float, probability: float = 1
) -> torch.Tensor:
    """Draw one 2×3 matrix for each row of `batch`.

    Args:
        batch: Gives the count and the device.
        zoom: The range of the fraction of the image's width that a view spans.
        tilt: The largest rotation, in radians.
        probability: Of a matrix that is not the identity.
    """
    span = sample_uniform(batch, math.log(zoom[0]), math.log(zoom[1]), 1).exp()
    scale = span * sample_uniform(batch, -0.14, 0.14, 2).exp()
    shift = sample_uniform(batch, -1, 1, 2) * (1 - scale).clamp_min(0.04)
    angle = sample_uniform(batch, -tilt, tilt)
    rotation = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(-1, 2, 2)
    matrices = torch.cat([rotation * scale[:, None], shift[:, :, None]], 2)
    identity = torch.eye(2, 3, device=batch.device).expand_as(matrices)
    return identity.lerp(matrices, sample_mask(batch, probability, 1, 1))


def warp_images(images: torch.Tensor, matrices: torch.Tensor, size: int) -> torch.Tensor:
    """Resample each image of an NCHW batch through its own 2×3 matrix, to size×size."""
    axis = (2 * torch.arange(size, device=images.device) + 1) / size - 1
    columns = matrices[:, None, None]
    # Elementwise, because the matrix product in `affine_grid` is slower and may round to TF32.
    grid = columns[..., 0] * axis[:, None] + columns[..., 1] * axis[:, None, None] + columns[..., 2]
    return F.grid_sample(images.float(), grid, padding_mode="reflection", align_corners=False)


def _flip_randomly(images: torch.Tensor) -> torch.Tensor:
    return images.lerp(images.flip(3), sample_mask(images, 0.5, 1, 1, 1))


def augment_sources(pixels: torch.Tensor, size: int) -> torch.Tensor:
    """Crop, flip, sharpen and add noise to a uint8 NCHW batch. Returns floats in [0, 1], size×size.

    A tenth of the results are flat grey, so that the perturbation must carry the target alone, as in GAKer's α term.
    """
    images = _flip_randomly(warp_images(pixels / 255, sample_affine_matrices(pixels, (0.7, 1), 0.1), size))
    images = images + sample_uniform(images, 0.02, 0.12, 1, 1, 1) * apply_high_pass(images, 3)
    images = images + sample_uniform(images, 0, 2.5 / 255, 1, 1, 1) * torch.randn_like(images)
    return images.lerp(torch.full_like(images, 0.45), sample_mask(images, 0.1, 1, 1, 1)).clamp(0, 1)


def augment_targets(pixels: torch.Tensor, size: int) -> torch.Tensor:
    """Crop, flip, sharpen and recolour a uint8 NCHW batch. Returns floats in [0, 1], size×size."""
    images = _flip_randomly(warp_images(pixels / 255, sample_affine_matrices(pixels, (0.55, 1.05), 0.2), size))
    images = images + sample_uniform(images, 0.01, 0.06, 1, 1, 1) * apply_high_pass(images, 3)
    luma = images.mean(1, keepdim=True)
    chroma = images - luma
    hue_shift = sample_uniform(images, -0.6, 0.6, 1, 1, 1) * sample_mask(images, 0.2, 1, 1, 1)
    chroma = chroma + hue_shift * (chroma.roll(1, 1) - chroma.roll(-1, 1))
    images = luma + chroma * sample_uniform(images, 0.7, 1.3, 1, 1, 1)
    return (images * sample_uniform(images, 0.85, 1.15, 1, 1, 1)).clamp(0, 1)


def mix_features(features: torch.Tensor, probability: float, noise: float) -> torch.Tensor:
    """Make new target features, shape (N, C), so that a few hundred images cover the feature space.

    Args:
        features: Pooled features of real images.
        probability: That a row is blended, channel by channel, with its neighbour in the batch.
        noise: The largest standard deviation of the log-normal factor on each channel.
    """
    weights = sample_uniform(features, 0, 0.6, 1) + sample_uniform(features, -0.5, 0.5, features.shape[1])
    mixed = features.lerp(features.roll(1, 0), weights.clamp(0, 1) * sample_mask(features, probability, 1))
    return mixed * (torch.randn_like(mixed) * sample_uniform(features, 0, noise, 1)).exp()
