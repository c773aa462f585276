"""Random affine augmentation. A perturbation that is robust to it also transfers better to other models."""

import math
import random
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from foolscope.data.images import STANDARD_CROP_FRACTION, Shape
from foolscope.utils.devices import mixed_precision

STANDARD_CROP_MATRIX = STANDARD_CROP_FRACTION * torch.eye(2, 3)
_SAMPLER_OPTIONS = (0, 2, False)  # bilinear interpolation, reflection padding, align_corners=False


@dataclass(frozen=True)
class RandomAffine:
    """A distribution of affine transforms."""

    zoom: tuple[float, float]
    """The log-uniform range of the fraction of the image's width that the output spans."""
    tilt: float
    """The largest rotation in either direction, in radians."""
    scale: float = 1
    """The output size relative to the model's input, for a model that accepts other sizes. Smaller is faster."""
    stretch: float = 1.15
    """The largest factor by which each axis is independently stretched or compressed."""
    shift: float = 0.05
    """The minimum range of translation, as a fraction of half the image: enough to offset every stride's grid."""

    def sample_matrix(self, rng: random.Random) -> torch.Tensor:
        """Draw an affine matrix, (2, 3), for `apply_affine`."""
        span = math.exp(rng.uniform(*map(math.log, self.zoom)))
        angle = rng.uniform(-self.tilt, self.tilt)
        scale_x, scale_y = (span * rng.uniform(1 / self.stretch, self.stretch) for _ in range(2))
        shift_x, shift_y = (rng.uniform(-1, 1) * max(self.shift, 1 - span) for _ in range(2))
        cosine = math.cos(angle)
        sine = math.sin(angle)
        return torch.tensor([[scale_x * cosine, -scale_y * sine, shift_x], [scale_x * sine, scale_y * cosine, shift_y]])


class _GridSample(torch.autograd.Function):
    """`grid_sample`, or with `transpose_shape` its transpose. Each is the other's backward pass.

    Training the guided generator's gates needs a second derivative, which `grid_sample` lacks in older torch releases.
    """

    @staticmethod
    def forward(ctx: Any, maps: torch.Tensor, grid: torch.Tensor, transpose_shape: torch.Size | None) -> torch.Tensor:
        ctx.grid = grid
        ctx.backward_shape = None if transpose_shape else maps.shape
        if transpose_shape is None:
            return torch.grid_sampler_2d(maps, grid, *_SAMPLER_OPTIONS)
        output_mask = (True, False)  # the gradient of the input, and not of the grid
        return torch.ops.aten.grid_sampler_2d_backward(
            maps, maps.new_zeros(transpose_shape), grid, *_SAMPLER_OPTIONS, output_mask
        )[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _GridSample.apply(gradient, ctx.grid, ctx.backward_shape), None, None


def apply_affine(matrix: torch.Tensor, images: torch.Tensor, shape: Shape) -> torch.Tensor:
    """Warp images or feature maps, (N, C, H, W), by one affine `matrix`, (2, 3), to float32 of size `shape`."""
    with mixed_precision(images.device, enabled=False):  # bfloat16 coordinates are off by up to half a pixel
        grid = F.affine_grid(matrix[None].to(images.device), [1, 1, *shape], False)
        return _GridSample.apply(images.float(), grid.expand(len(images), -1, -1, -1), None)
