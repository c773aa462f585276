"""The differentiable map from a perturbation to the adversarial images that a model receives."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import torch
import torch.nn.functional as F

from foolscope.constants import MAX_PIXEL_VALUE
from foolscope.data.images import Shape, get_center_crop_slices, get_image_shape, resize_to_fill, to_float_batch
from foolscope.perturbation import compute_upsampling_indices, quantize_delta

FINE_GRID_FACTOR = 2  # times a classifier's input size: about the 512 pixels that a vision-language model sees


def resize_images(images: torch.Tensor, shape: Shape, device: torch.device) -> torch.Tensor:
    """Centre-crop and resize `images` to `shape`, and return a float batch on `device`.

    A uint8 image or batch is resized as its saved file would be on loading; a float batch as `Classifier` resizes it.
    """
    if not images.is_floating_point():
        return to_float_batch(resize_to_fill(images, shape), device)
    region = images[(..., *get_center_crop_slices(get_image_shape(images), shape))].to(device)
    return region if get_image_shape(region) == shape else _resize_bicubic(region, shape)


@dataclass(frozen=True, eq=False)
class PerturbationParameterization:
    """Converts a normalized perturbation, in which ±1 stands for ±ε, to pixels.

    The perturbation's grid is no finer than the model's input. On a larger image it is upsampled, and the model then
    downsamples the image; `resampling_matrices` is exactly that round trip.
    """

    source: torch.Tensor
    """The clean images on the perturbation's grid: floats in [0, 1], (N, C, h, w)."""
    eps: int
    resampling_matrices: tuple[torch.Tensor, torch.Tensor] | None = None
    """For rows, (h, h), and for columns, (w, w)."""

    @classmethod
    def from_source(cls, source: torch.Tensor, model_shape: Shape, eps: int, device: torch.device) -> Self:
        """Parameterize `source`: a uint8 image or batch, or a float batch, at any resolution."""
        rows, columns = get_center_crop_slices(get_image_shape(source), model_shape)
        height = rows.stop - rows.start
        width = columns.stop - columns.start
        if height <= model_shape[0]:
            return cls(resize_images(source, (height, width), device), eps)
        row_matrix = compute_resampling_matrix(model_shape[0], height).to(device)
        column_matrix = compute_resampling_matrix(model_shape[1], width).to(device)
        return cls(resize_images(source, model_shape, device), eps, (row_matrix, column_matrix))

    @property
    def shape(self) -> Shape:
        """The height and width of the perturbation's grid."""
        return get_image_shape(self.source)

    def select_rows(self, rows: torch.Tensor) -> Self:
        """Return the parameterization of the images at the indices `rows`."""
        return replace(self, source=self.source[rows])

    def apply_perturbation(self, normalized_delta: torch.Tensor) -> torch.Tensor:
        """Return the adversarial images on the grid, with gradients. `normalized_delta` has the shape of `source`."""
        if self.resampling_matrices:
            row_matrix, column_matrix = self.resampling_matrices
            normalized_delta = row_matrix @ normalized_delta @ column_matrix.T
        return (self.source + normalized_delta * (self.eps / MAX_PIXEL_VALUE)).clamp(0, 1)

    def round_delta(self, normalized_delta: torch.Tensor) -> torch.Tensor:
        """Return `normalized_delta`, detached and rounded to whole 8-bit levels."""
        return quantize_delta(normalized_delta, self.eps) / max(self.eps, 1)

    def quantize_delta(self, normalized_delta: torch.Tensor) -> torch.Tensor:
        """Return the int8 levels, (N, C, h, w), that `perturbation.add_delta` adds to the full-size images."""
        return quantize_delta(normalized_delta, self.eps)

    def with_detail_suppression(self, source: torch.Tensor) -> "PerturbationParameterization":
        """Return a parameterization that also cancels the detail of `source` that is finer than this grid, if any."""
        if not self.resampling_matrices:
            return self
        height, width = self.shape
        fine_shape = (FINE_GRID_FACTOR * height, FINE_GRID_FACTOR * width)
        fine = PerturbationParameterization.from_source(source, fine_shape, self.eps, self.source.device)
        detail = (fine.source - _resize_bicubic(self.source, fine.shape)) * MAX_PIXEL_VALUE / max(self.eps, 1)
        return _DetailSuppressingParameterization(self.source, self.eps, fine=fine, detail=detail)


@dataclass(frozen=True, eq=False, kw_only=True)
class _DetailSuppressingParameterization(PerturbationParameterization):
    """Upsamples the perturbation to a finer grid, and subtracts the image detail that only that grid resolves.

    The surrogates cannot see that detail, but a model with a larger input recognizes the source image by it.
    """

    fine: PerturbationParameterization
    detail: torch.Tensor

    def _upsample_delta(self, normalized_delta: torch.Tensor) -> torch.Tensor:
        return (resize_separably(normalized_delta, self.fine.shape) - self.detail).clamp(-1, 1)

    def select_rows(self, rows: torch.Tensor) -> Self:
        return replace(super().select_rows(rows), fine=self.fine.select_rows(rows), detail=self.detail[rows])

    def apply_perturbation(self, normalized_delta: torch.Tensor) -> torch.Tensor:
        """Return the adversarial images on the finer grid, so that a zoomed view shows what detail is left."""
        return self.fine.apply_perturbation(self._upsample_delta(normalized_delta))

    def quantize_delta(self, normalized_delta: torch.Tensor) -> torch.Tensor:
        return self.fine.quantize_delta(self._upsample_delta(normalized_delta))


def _resize_bicubic(images: torch.Tensor, shape: Shape) -> torch.Tensor:
    return F.interpolate(images, shape, mode="bicubic", antialias=True)


def resize_separably(images: torch.Tensor, shape: Shape) -> torch.Tensor:
    """Resize float `images` bicubically to `shape` by two matrix products, whose backward pass is faster on a CPU."""
    height, width = get_image_shape(images)
    if (height, width) == shape:
        return images
    row_matrix = _get_resize_matrix(height, shape[0], images.device)
    column_matrix = _get_resize_matrix(width, shape[1], images.device)
    return row_matrix @ images @ column_matrix.T


@lru_cache(maxsize=16)
def _get_resize_matrix(input_size: int, output_size: int, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):  # autograd saves the cached tensor
        return _resize_bicubic(torch.eye(input_size)[None, None], (output_size, input_size))[0, 0].to(device)


def compute_resampling_matrix(grid_size: int, image_size: int) -> torch.Tensor:
    """Return the square matrix that upsamples one axis from `grid_size` to `image_size`, then resizes it back."""
    upsampling = F.one_hot(compute_upsampling_indices(grid_size, image_size), grid_size).float()
    return _resize_bicubic(upsampling[None, None], (grid_size, grid_size))[0, 0]
