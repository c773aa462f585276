"""Automatic BPDA (Athalye et al., 2018): gradients through the non-differentiable steps of any PyTorch model.

The model's torch calls are intercepted, so its code needs no change. Whatever precedes its first trained layer, even
Pillow or NumPy code, is approximated by the small convolution that fits it best. Rounding inside the network, and
dynamically quantized Linear layers, get a straight-through gradient.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from foolscope.attacks.audit.target import AuditTarget
from foolscope.data.images import get_image_shape
from foolscope.models.adapters import create_probe_images, get_function_name

_STEP_FUNCTIONS = ("round", "floor", "ceil", "trunc", "sign")
_SATURATING_FUNCTIONS = ("softmax", "log_softmax", "sigmoid", "tanh")
_PROBE_COUNT = 8
_PROBE_NOISE = 8 / 255
_KERNEL_SIZE = 5
_RIDGE = 1e-7

type _Convolution = tuple[torch.Tensor, torch.Tensor]


def _pass_straight_through(value: torch.Tensor, approximation: torch.Tensor) -> torch.Tensor:
    """Return `value` with the gradient of `approximation`."""
    return value.detach() + (approximation - approximation.detach())


def _pad_images(images: torch.Tensor, kernel_size: int) -> torch.Tensor:
    return F.pad(images, [kernel_size // 2] * 4, mode="replicate") if kernel_size > 1 else images


def _fit_convolution(images: torch.Tensor, layer_input: torch.Tensor, kernel_size: int) -> _Convolution:
    """Return the weight and bias of the convolution that maps `images` to `layer_input` with least squared error."""
    stride = 1 + 2 * (images.shape[-1] // 100)  # it is odd, so that it samples every position in a JPEG block
    patches = F.unfold(_pad_images(images.detach().cpu(), kernel_size), kernel_size, stride=stride)
    inputs = F.pad(patches.mT.flatten(0, 1), (0, 1), value=1).double()
    outputs = layer_input.detach().cpu()[..., ::stride, ::stride].movedim(1, -1).flatten(0, 2).double()
    covariance = inputs.T @ inputs + _RIDGE * torch.eye(inputs.shape[1])
    solution = torch.linalg.solve(covariance, inputs.T @ outputs).float().to(images.device)
    return solution[:-1].T.unflatten(1, (-1, kernel_size, kernel_size)), solution[-1]


class _RelaxationMode(TorchFunctionMode):
    """Connects `images` to the input layers of one forward pass. See `RelaxedModel` for the other arguments."""

    def __init__(
        self, images: torch.Tensor, convolutions: dict[int, _Convolution], kernel_size: int, exact_forward: bool
    ) -> None:
        super().__init__()
        self._images = images
        self._convolutions = convolutions
        self._kernel_size = kernel_size
        self._exact_forward = exact_forward

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        name = get_function_name(function)
        if not args or not isinstance(args[0], torch.Tensor):
            return function(*args, **kwargs)
        value, *others = args
        # A fixed filter with at most 3 outputs, such as a blur, belongs to the preprocessing.
        if name in ("conv2d", "linear") and others and (isinstance(others[0], nn.Parameter) or len(others[0]) > 3):
            return function(self._connect_input(value, others[0]), *others, **kwargs)
        if not value.requires_grad:
            return function(*args, **kwargs)
        if name in ("numpy", "__array__"):
            return function(value.detach(), *others, **kwargs)
        if name in _STEP_FUNCTIONS:
            return _pass_straight_through(function(*args, **kwargs), value)
        if name == "linear_dynamic":
            weight, _ = torch.ops.quantized.linear_unpack(others[0])
            return _pass_straight_through(function(value.detach(), *others, **kwargs), value @ weight.dequantize().T)
        if name in _SATURATING_FUNCTIONS and value.dim() <= 2 and not self._exact_forward:
            scale = value.detach().abs().max().clamp_min(1)
            return function(value / scale, *others, **kwargs)
        return function(*args, **kwargs)

    def _connect_input(self, value: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """Return `value` with a gradient to the images if it is a preprocessed copy of them, or else unchanged."""
        images = self._images
        if len(value) < len(images):
            return value
        if len(value) > len(images):  # a model with a static batch size pads its input
            return torch.cat([self._connect_input(value[: len(images)], weight), value[len(images) :]])
        if value.dim() == 2 and value.shape[1] == images[0].numel() and not value.requires_grad:
            layer_input = value.reshape(images.shape)
        elif value.dim() == 4 and value.shape[1] in (1, 3) and 2 * value.shape[-1] > images.shape[-1]:
            layer_input = value
        else:
            return value
        shape = get_image_shape(layer_input)
        if shape != get_image_shape(images):
            images = F.interpolate(images, shape, mode="bilinear")
        if id(weight) not in self._convolutions:
            self._convolutions[id(weight)] = _fit_convolution(images, layer_input, self._kernel_size)
        approximation = F.conv2d(_pad_images(images, self._kernel_size), *self._convolutions[id(weight)])
        approximation = approximation.to(value.dtype)
        connected = _pass_straight_through(layer_input, approximation) if self._exact_forward else approximation
        return connected.reshape(value.shape)


class RelaxedModel:
    """A differentiable approximation of `target`.

    Args:
        target: The model.
        example: Images in [0, 1], (N, C, H, W), that give the input's shape.
        exact_forward: True keeps the model's outputs and changes only gradients, which is BPDA. False also removes the
            preprocessing from the forward pass and unsaturates the output activations, which gives a surrogate.
    """

    def __init__(self, target: AuditTarget, example: torch.Tensor, *, exact_forward: bool) -> None:
        self._target = target
        self._exact_forward = exact_forward
        self._convolutions: dict[int, _Convolution] = {}
        # One draw of a random shift or resize says nothing about the spatial filter of the next.
        self._kernel_size = 1 if target.randomized else _KERNEL_SIZE
        # Real images can be grey or smooth, which leaves the fit underdetermined.
        count = min(_PROBE_COUNT, target.batch_size)
        smooth = create_probe_images(count, get_image_shape(example), example.device)[:, : example.shape[1]]
        self._probe = 0.25 + 0.5 * smooth + _PROBE_NOISE * target.draw_signs(*smooth.shape)

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        """Return differentiable logits, (N, classes), for `images` in [0, 1]."""
        if not self._convolutions:
            with torch.no_grad(), self._target.seed_draws(0):
                self._run_model(self._probe)
        return self._run_model(images)

    def _run_model(self, images: torch.Tensor) -> torch.Tensor:
        with _RelaxationMode(images, self._convolutions, self._kernel_size, self._exact_forward):
            return self._target.compute_logits(images.detach())
