"""Differentiable approximations of the defences, for BPDA's backward pass.

Each maps a float NCHW batch in [0, 1] and the defence's strength to a batch of the same shape.
"""

import io
import math
from functools import cache

import torch
import torch.nn.functional as F
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from foolscope.data.images import get_image_shape

_BILATERAL_RADIUS = 2
_BILATERAL_SPATIAL_SIGMA = 2.0
_JPEG_BLOCK_SIDE = 8
_JPEG_BOUNDARY_SIGMA = 24  # in units of a DCT coefficient; tuned at quality 10 and eps=16
_RGB_TO_YCBCR = ((0.299, 0.587, 0.114), (-0.168736, -0.331264, 0.5), (0.5, -0.418688, -0.081312))


def approximate_jpeg(images: torch.Tensor, quality: float) -> torch.Tensor:
    """Subsample the chroma as JPEG does, and weight each DCT coefficient by its nearness to a rounding boundary.

    At low quality, most coefficients are too far from a boundary for a bounded perturbation to change them. Only the
    gradient of the result is meaningful.
    """
    height, width = get_image_shape(images)
    padding = [0, -width % (2 * _JPEG_BLOCK_SIDE), 0, -height % (2 * _JPEG_BLOCK_SIDE)]
    to_ycbcr = images.new_tensor(_RGB_TO_YCBCR)
    planes = torch.einsum("ij,njhw->nihw", to_ycbcr, F.pad(images * 255, padding, mode="replicate") - 128)
    luma_steps, chroma_steps = images.new_tensor(_get_quantization_tables(int(quality)))
    luma = _weight_dct_coefficients(planes[:, :1], luma_steps)
    chroma = _weight_dct_coefficients(F.avg_pool2d(planes[:, 1:], 2), chroma_steps)
    planes = torch.cat([luma, F.interpolate(chroma, scale_factor=2, mode="bilinear")], dim=1)
    return (torch.einsum("ij,njhw->nihw", to_ycbcr.inverse(), planes)[..., :height, :width] + 128) / 255


@cache
def _get_quantization_tables(quality: int) -> list[list[int]]:
    """Return libjpeg's 64 quantization steps for luma, and those for chroma."""
    buffer = io.BytesIO()
    Image.new("RGB", (1, 1)).save(buffer, "JPEG", quality=quality)
    return list(JpegImageFile(io.BytesIO(buffer.getvalue())).quantization.values())


def _weight_dct_coefficients(planes: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
    """`planes` is (N, C, H, W), with H and W multiples of 8; `steps` is a quantization table of 64 values."""
    side = _JPEG_BLOCK_SIDE
    indices = torch.arange(side, device=planes.device, dtype=planes.dtype)
    basis = F.normalize(torch.cos(torch.outer(indices, indices + 0.5) * math.pi / side))
    blocks = planes.unflatten(3, (-1, side)).unflatten(2, (-1, side)).transpose(3, 4)
    coefficients = basis @ blocks @ basis.T
    steps = steps.view(side, side)
    boundary_distances = (coefficients.detach() % steps - steps / 2).abs()
    weights = (-0.5 * (boundary_distances / _JPEG_BOUNDARY_SIGMA) ** 2).exp()
    return (basis.T @ (weights * coefficients) @ basis).transpose(3, 4).reshape(planes.shape)


def approximate_blur(images: torch.Tensor, sigma: float) -> torch.Tensor:
    """Convolve with a Gaussian of `sigma` pixels, replicating the border."""
    radius = math.ceil(3 * sigma)
    offsets = torch.arange(-radius, radius + 1, device=images.device, dtype=images.dtype)
    kernel = (-0.5 * (offsets / sigma) ** 2).softmax(0).expand(3, 1, 1, -1)
    padded = F.pad(images, [radius] * 4, mode="replicate")
    return F.conv2d(F.conv2d(padded, kernel, groups=3), kernel.mT, groups=3)


def approximate_resize(images: torch.Tensor, percent: float) -> torch.Tensor:
    """Resize bilinearly to `percent` of each side, and back."""
    shape = get_image_shape(images)
    reduced_shape = [max(1, int(side * percent / 100)) for side in shape]
    reduced = F.interpolate(images, reduced_shape, mode="bilinear", antialias=True)
    return F.interpolate(reduced, shape, mode="bilinear")


def approximate_median(images: torch.Tensor, side: float) -> torch.Tensor:
    """Average over the median's window of `side` pixels."""
    return F.avg_pool2d(F.pad(images, [int(side) // 2] * 4, mode="replicate"), int(side), stride=1)


def filter_bilateral(images: torch.Tensor, range_sigma: float) -> torch.Tensor:
    """Apply a 5×5 bilateral filter. `range_sigma` is in the units of `images`."""
    height, width = get_image_shape(images)
    radius = _BILATERAL_RADIUS
    padded = F.pad(images, [radius] * 4, mode="reflect" if min(height, width) > radius else "replicate")
    weighted_sum = torch.zeros_like(images)
    weight_sum = torch.zeros_like(images[:, :1])
    for row in range(2 * radius + 1):
        for column in range(2 * radius + 1):
            neighbours = padded[..., row : row + height, column : column + width]
            spatial_term = ((row - radius) ** 2 + (column - radius) ** 2) / _BILATERAL_SPATIAL_SIGMA**2
            range_term = (neighbours - images).square().sum(1, keepdim=True) / range_sigma**2
            weight = (-(spatial_term + range_term) / 2).exp()
            weighted_sum = weighted_sum + weight * neighbours
            weight_sum = weight_sum + weight
    return weighted_sum / weight_sum


def approximate_bilateral(images: torch.Tensor, range_sigma: float) -> torch.Tensor:
    """Apply the bilateral filter without rounding; `range_sigma` is in 0-255 units."""
    return filter_bilateral(images, range_sigma / 255)
