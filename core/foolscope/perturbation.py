"""Quantized perturbations, and the only code that adds one to an image."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch

from foolscope.constants import MAX_PIXEL_VALUE
from foolscope.data.images import Shape, UInt8Image, get_center_crop_slices, get_image_shape, require_uint8_image

_DISPLAY_QUANTILE = 0.995  # scaled to its maximum, a sparse perturbation would display as uniform grey
_INT8_MAX = 127
_MID_GREY = 128


def compute_upsampling_indices(input_size: int, output_size: int) -> torch.Tensor:
    """Return the nearest-neighbour source index of each output position, in integer arithmetic on every machine."""
    return (2 * torch.arange(output_size) + 1) * input_size // (2 * output_size)


def quantize_delta(normalized_delta: torch.Tensor, eps: int) -> torch.Tensor:
    """Convert floats in which ±1 stands for ±ε to int8 levels in [-eps, eps], of the same shape. NaN becomes 0."""
    return (normalized_delta.detach().nan_to_num().clamp(-1, 1) * eps).round().to(torch.int8)


def add_delta(images: torch.Tensor, delta: torch.Tensor) -> torch.Tensor:
    """Return `images` plus `delta`, clipped to the pixel range, with the dtype and device of `images`.

    Args:
        images: (..., C, H, W), either uint8 or floats in [0, 1].
        delta: int8 levels out of 255, (..., C, h, w). At another size than `images`, it is stretched over the
            largest centre crop that has its aspect ratio, which is the region that a model sees.
    """
    rows, columns = get_center_crop_slices(get_image_shape(images), get_image_shape(delta))
    result = images.clone()
    region = result[..., rows, columns]
    delta = delta.to(images.device)
    for axis in (-1, -2):
        if delta.shape[axis] != region.shape[axis]:
            indices = compute_upsampling_indices(delta.shape[axis], region.shape[axis])
            delta = delta.index_select(axis, indices.to(images.device))
    if images.is_floating_point():
        exact = (region + delta / MAX_PIXEL_VALUE).clamp(0, 1)
        region.copy_(_round_toward(exact, region) if exact.dtype != region.dtype else exact)
    else:
        region.copy_(region.to(torch.int16).add_(delta).clamp_(0, MAX_PIXEL_VALUE))
    return result


def _round_toward(values: torch.Tensor, origin: torch.Tensor) -> torch.Tensor:
    """Cast `values` to the 16-bit dtype of `origin`, rounding toward `origin` so that no change exceeds ε."""
    rounded = values.to(origin.dtype)
    overshoots = (rounded.float() - origin).abs() > (values - origin).abs()
    return rounded.nextafter(origin).where(overshoots, rounded)


@dataclass(frozen=True, eq=False)
class Perturbation:
    """An additive perturbation of one image.

    Attributes:
        values: int8, (3, H, W), in levels out of 255.
        eps: The L∞ budget, in the same units.
    """

    values: torch.Tensor
    eps: int

    @classmethod
    def from_unit(cls, normalized_delta: torch.Tensor, eps: int) -> Self:
        """Quantize floats, (3, H, W) or (1, 3, H, W), in which ±1 stands for ±`eps`."""
        values = quantize_delta(normalized_delta, eps)
        return cls(values.reshape(3, *get_image_shape(values)).contiguous(), eps)

    @classmethod
    def create_noise(cls, shape: Shape, eps: int, seed: int = 0) -> Self:
        """Return ±`eps` with a random sign for every value: the strongest independent noise within the budget."""
        signs = torch.randint(2, (3, *shape), generator=torch.Generator().manual_seed(seed))
        return cls.from_unit(signs * 2.0 - 1, eps)

    @property
    def shape(self) -> Shape:
        """The height and width."""
        return get_image_shape(self.values)

    def apply(self, pixels: UInt8Image) -> UInt8Image:
        """Return the adversarial 8-bit pixels of a uint8 image, (3, H, W), or batch, (N, 3, H, W).

        On an image of another size, the values are stretched over the region that the model sees.
        """
        require_uint8_image(pixels)
        return add_delta(pixels, self.values.clamp(-self.eps, self.eps))

    def rescale_to(self, eps: int) -> Self:
        """Return the same pattern, scaled to a budget of `eps` levels."""
        return self if eps == self.eps else self.from_unit(self.values / max(self.eps, 1), eps)

    def shuffle_values(self) -> Self:
        """Return noise of the same norms: these values, randomly permuted and with random signs."""
        order = torch.randperm(self.values.numel(), generator=torch.Generator().manual_seed(0))
        signs = self.create_noise(self.shape, 1).values
        return type(self)(self.values.flatten()[order].view_as(self.values) * signs, self.eps)

    def cpu(self) -> Self:
        """Return the perturbation with its values on the CPU."""
        return type(self)(self.values.cpu(), self.eps)

    @property
    def largest(self) -> int:
        """The L∞ norm, in levels."""
        return int(self.values.to(torch.int16).abs().max())

    @cached_property
    def amplification(self) -> int:
        """The display gain: the largest integer factor that keeps 99.5% of the values within int8."""
        cumulative_counts = self.values.flatten().to(torch.int16).abs().bincount().cumsum(0)
        quantile = int((cumulative_counts < _DISPLAY_QUANTILE * cumulative_counts[-1]).sum())
        return max(1, _INT8_MAX // max(quantile, 1))

    def amplify_values(self) -> Self:
        """Return the perturbation multiplied by `amplification`, for display."""
        values = (self.values.to(torch.int16) * self.amplification).clamp(-_INT8_MAX, _INT8_MAX)
        return type(self)(values.to(torch.int8), _INT8_MAX)

    def picture(self) -> UInt8Image:
        """Return the amplified perturbation on mid-grey, as a uint8 image."""
        return self.amplify_values().apply(torch.full_like(self.values, _MID_GREY, dtype=torch.uint8))
