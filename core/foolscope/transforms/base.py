"""A transform on 8-bit pixels, and its BPDA and EOT wrapper."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from foolscope.data.images import Shape, UInt8Image, get_image_shape, require_uint8_image
from foolscope.errors import FoolscopeError, get_first_line, require
from foolscope.transforms.operations import TransformOptions

type BatchFunction = Callable[[torch.Tensor], torch.Tensor]
"""Maps a float NCHW batch in [0, 1] to another."""

_RANGE_TOLERANCE = 0.5  # sharpening and noise overshoot [0, 1]; normalized or 0-255 values exceed this margin


def _quantize_images(images: torch.Tensor) -> UInt8Image:
    return (images.detach().float() * 255).round().clamp(0, 255).to(torch.uint8)


@dataclass(frozen=True, eq=False)
class ImageTransform:
    """A defence or posting channel: what happens to an image before a model receives it."""

    name: str
    """The identifier in options and results, such as "jpeg30"."""
    title: str

    def apply(self, images: UInt8Image, shape: Shape | None = None, *, seed: int = 0) -> UInt8Image:
        """Apply the real transform.

        Args:
            images: uint8, of shape (3, H, W) or (N, 3, H, W), on any device.
            shape: Height and width of the model's input, for transforms that crop to it. Default: that of `images`.
            seed: Selects the draw of a built-in randomized transform.

        Returns:
            uint8 images with the same number of dimensions, on the same device.
        """
        require_uint8_image(images)
        if images.dim() == 3:
            return self.apply(images[None], shape, seed=seed)[0]
        return self._transform_batch(images, shape or get_image_shape(images), seed).to(images.device)

    def apply_bpda(
        self, images: torch.Tensor, *, seed: int = 0, draws: int = 1, identity: bool = False
    ) -> torch.Tensor:
        """Apply the real transform in the forward pass, and a differentiable approximation in the backward pass.

        This is BPDA. Summing a loss over several `draws` is EOT.

        Args:
            images: Float NCHW batch in [0, 1]. It is rounded to 8 bits for the forward pass.
            seed: Of the first draw; draw i uses `seed + i`.
            draws: Number of independent applications.
            identity: Use the identity as the approximation.

        Returns:
            A float batch of `draws * N` images; labels for it are `labels.repeat(draws)`.
        """
        quantized = _quantize_images(images)
        outputs = []
        for index in range(draws):
            exact = self.apply(quantized, seed=seed + index).to(images.dtype) / 255
            approximate = images if identity else self._approximate_batch(images)
            if approximate.shape != exact.shape:
                approximate = F.interpolate(approximate, get_image_shape(exact), mode="bilinear", antialias=True)
            outputs.append(exact + (approximate - approximate.detach()))
        return torch.cat(outputs)

    def is_randomized(self, images: UInt8Image) -> bool:
        """Return whether repeated applications to the uint8 `images` give different results."""
        first = self.apply(images)
        return any(not torch.equal(first, self.apply(images, seed=seed)) for seed in range(1, 4))

    def _transform_batch(self, images: UInt8Image, shape: Shape, seed: int) -> UInt8Image:
        return images

    def _approximate_batch(self, images: torch.Tensor) -> torch.Tensor:
        return images


@dataclass(frozen=True, eq=False)
class BuiltinTransform(ImageTransform):
    """A function of `operations` at one strength, with its function of `approximations`."""

    operation: Callable[[UInt8Image, TransformOptions], UInt8Image]
    strength: float = 0
    approximation: Callable[[torch.Tensor, float], torch.Tensor] | None = None

    def _transform_batch(self, images: UInt8Image, shape: Shape, seed: int) -> UInt8Image:
        options = TransformOptions(self.strength, shape, seed)
        return torch.stack([self.operation(image, options) for image in images.cpu()])

    def _approximate_batch(self, images: torch.Tensor) -> torch.Tensor:
        return self.approximation(images, self.strength) if self.approximation else images


@dataclass(frozen=True, eq=False)
class CallableTransform(ImageTransform):
    """A user's function on a float batch. Its output is rounded to 8 bits."""

    function: BatchFunction

    def _call_function(self, images: torch.Tensor) -> torch.Tensor:
        parameter = next(self.function.parameters(), None) if isinstance(self.function, nn.Module) else None
        return self.function(images.clone() if parameter is None else images.to(parameter.device, copy=True))

    def _transform_batch(self, images: UInt8Image, shape: Shape, seed: int) -> UInt8Image:
        try:
            with torch.no_grad():
                output = torch.as_tensor(self._call_function(images / 255))
        except Exception as error:
            raise FoolscopeError(
                f"defence {self.name!r} failed on a float batch of shape {tuple(images.shape)}: {get_first_line(error)}"
            ) from error
        require(
            output.is_floating_point() and output.dim() == 4 and output.shape[:2] == images.shape[:2],
            f"defence {self.name!r} must return a float tensor of shape ({len(images)}, 3, H, W); "
            f"got dtype={output.dtype}, shape={tuple(output.shape)}.",
        )
        low, high = (float(value) for value in output.aminmax())
        require(
            low >= -_RANGE_TOLERANCE and high <= 1 + _RANGE_TOLERANCE,
            f"defence {self.name!r} must return values in [0, 1]; got {low:.3g} to {high:.3g}.",
        )
        return _quantize_images(output)

    def _approximate_batch(self, images: torch.Tensor) -> torch.Tensor:
        with suppress(RuntimeError):  # raised when a function converts a tensor that requires grad to NumPy
            output = self._call_function(images)
            if isinstance(output, torch.Tensor) and output.requires_grad:
                return output.to(images.device, images.dtype)
        return images
