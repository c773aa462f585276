"""Adapters that turn any callable into a module that returns one row of logits for each image."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from foolscope.errors import FoolscopeError, require

OutputKind = Literal["logits", "probabilities"]

_ACTIVATIONS = ("softmax", "sigmoid")
_LINEAR_FUNCTIONS = ("linear", "conv2d")
_SUM_TOLERANCE = 0.02  # probabilities may be rounded or in half precision
_PROBE_GAIN = 20  # drives logits, but not probabilities, out of [0, 1]


def create_probe_images(count: int, shape: tuple[int, int], device: torch.device) -> torch.Tensor:
    """Return `count` smooth random images, float32 (count, 3, *shape) in [0, 1]. They are the same at every call."""
    coarse = torch.rand(count, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    return F.interpolate(coarse, shape, mode="bilinear").to(device)


def get_function_name(function: Callable) -> str:
    """Return the name of a torch function without its overload: "conv2d" for `aten.conv2d.default` too."""
    return getattr(function, "__name__", "").partition(".")[0]


class FunctionModule(nn.Module):
    """A callable as a module. It is shared between copies, and never moved, cast or put in eval mode.

    Args:
        function: Maps a float NCHW tensor to scores.
        device: The device of its input.
        batch_size: The only batch size that it accepts, if it has one. Batches are split and padded to it.
    """

    device_marker: torch.Tensor

    def __init__(self, function: Callable, device: torch.device | str = "cpu", batch_size: int | None = None) -> None:
        super().__init__()
        self._function = lambda images: function(images)  # a module attribute would be registered as a child
        self.batch_size = batch_size
        self.register_buffer("device_marker", torch.zeros(1, device=device), persistent=False)

    @classmethod
    def from_exported(cls, module: torch.fx.GraphModule) -> Self:
        """Wrap the module of a `torch.export` program, whose batch size is usually static."""
        example = next(node.meta["val"] for node in module.graph.nodes if node.op == "placeholder")
        batch_size = example.shape[0]
        return cls(lambda images: module(images.to(example.dtype)), example.device, _as_static_size(batch_size))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if self.batch_size is None:
            return extract_scores(self._function(images)).to(images.device)
        padding = images[-1:].expand(-len(images) % self.batch_size, -1, -1, -1)
        batches = torch.cat([images, padding]).split(self.batch_size)
        scores = [extract_scores(self._function(batch)).reshape(len(batch), -1) for batch in batches]
        return torch.cat(scores)[: len(images)].to(images.device)


def _as_static_size(size: int | torch.SymInt) -> int | None:
    return size if type(size) is int else None


class _CallRecorder(TorchFunctionMode):
    """Records the name, first argument and result of each call of the functions in `names`."""

    def __init__(self, names: tuple[str, ...]) -> None:
        super().__init__()
        self.names = names
        self.calls: list[tuple[str, torch.Tensor, torch.Tensor]] = []

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = function(*args, **kwargs or {})
        name = get_function_name(function)
        if name in self.names and args:
            self.calls.append((name, args[0], result))
        return result

    def find_producer(self, output: torch.Tensor) -> tuple[str, torch.Tensor]:
        """Return the name and argument of the call whose result `output` is a view of, or ("", output)."""
        for name, argument, result in self.calls:
            if result.data_ptr() == output.data_ptr() and result.numel() == output.numel():
                return name, argument
        return "", output


@dataclass(frozen=True)
class Head:
    """How a module's output becomes logits."""

    kind: OutputKind | Literal["activation"]
    """"activation": it ends in a softmax or sigmoid, whose argument is read, since probabilities saturate."""
    multi_label: bool = False


class LogitsAdapter(nn.Module):
    """Returns float32 logits, (N, classes), for `module`. A single logit z becomes the two classes (0, z)."""

    def __init__(self, module: nn.Module, head: Head, input_dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.module = module
        self.head = head
        self.input_dtype = input_dtype

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        images = images.to(self.input_dtype)
        if self.head.kind == "activation":
            with _CallRecorder(_ACTIVATIONS) as recorder:
                _, scores = recorder.find_producer(extract_scores(self.module(images)))
        else:
            scores = extract_scores(self.module(images))
        scores = scores.reshape(len(images), -1).float()
        binary = scores.shape[1] == 1
        if self.head.kind == "probabilities":
            scores = _safe_log(scores) - _safe_log(1 - scores) if binary or self.head.multi_label else _safe_log(scores)
        return torch.cat([torch.zeros_like(scores), scores], 1) if binary else scores


def _safe_log(probabilities: torch.Tensor) -> torch.Tensor:
    return probabilities.clamp_min(torch.finfo(torch.float32).tiny).log()


def extract_scores(output: Any) -> torch.Tensor:
    """Return the tensor of class scores in a module's `output`: a tensor, an array, a tuple or a mapping."""
    if isinstance(output, Mapping):
        output = output["logits"] if "logits" in output else [*output.values()]
    if isinstance(output, tuple | list) and output:
        output = output[0] if isinstance(output[0], torch.Tensor | np.ndarray) else np.array(output, np.float32)
    if isinstance(output, np.ndarray):
        output = torch.from_numpy(output.copy())
    if not isinstance(output, torch.Tensor):
        raise FoolscopeError(f"it returns a {type(output).__name__}, not a tensor of class scores.")
    return output


def wrap_logits_output(module: nn.Module, example: torch.Tensor) -> nn.Module:
    """Return the module of `adapt_output(module, example)`."""
    return adapt_output(module, example)[0]


def adapt_output(
    module: nn.Module, example: torch.Tensor, outputs: OutputKind | None = None, multi_label: bool | None = None
) -> tuple[nn.Module, Head]:
    """Return a module that gives logits, which is `module` itself if it already does, and its head.

    Args:
        module: Maps a batch like `example` to class scores.
        example: Varied inputs, (N, C, H, W), in the module's dtype.
        outputs: What the module returns. None infers it, or raises FoolscopeError if that is ambiguous.
        multi_label: Whether each output is an independent label. None infers it from a final sigmoid.
    """
    with torch.no_grad(), _CallRecorder((*_ACTIVATIONS, *_LINEAR_FUNCTIONS)) as recorder:
        output = module(example)
    scores = extract_scores(output)
    require(scores.numel() % len(example) == 0, f"it returns shape {tuple(scores.shape)} for {len(example)} images.")
    rows = scores.reshape(len(example), -1)
    require(rows.is_floating_point() or rows.shape[1] > 1, "it returns class indices; return the class scores.")
    producer, _ = recorder.find_producer(scores)
    sigmoids = [result for name, _, result in recorder.calls if name == "sigmoid" and result.shape == scores.shape]
    activations = [result for name, _, result in recorder.calls if name in _ACTIVATIONS and result.dim() <= 2]
    normalized = rows.shape[1] > 1 and bool(((rows.sum(1) - 1).abs() < _SUM_TOLERANCE).all())
    independent = False
    kind: OutputKind | Literal["activation"]
    if producer in _ACTIVATIONS and outputs != "logits":
        kind = "activation"
        independent = producer == "sigmoid"
    elif outputs == "logits" or (not outputs and (producer or not _is_bounded(module, example, rows))):
        kind = "logits"
    else:
        require(
            outputs or normalized or activations,
            'its outputs stay within [0, 1]; set outputs to "probabilities" or "logits" to say which they are.',
        )
        kind = "probabilities"
        independent = not normalized and bool(sigmoids or not activations)
    head = Head(kind, rows.shape[1] > 1 and (independent if multi_label is None else multi_label))
    is_plain = output is scores and scores.dim() == 2 and scores.shape[1] > 1 and scores.dtype == torch.float32
    if is_plain and kind == "logits" and example.dtype == torch.float32:
        return module, head
    return LogitsAdapter(module, head, example.dtype), head


def _is_bounded(module: nn.Module, example: torch.Tensor, scores: torch.Tensor) -> bool:
    """Whether the module's `scores` for `example`, and those for amplified inputs, are all within [0, 1]."""
    values = scores.flatten()
    with suppress(Exception), torch.no_grad():  # a module may refuse inputs outside its range
        amplified = _PROBE_GAIN * (example - example.mean())
        values = torch.cat([values, extract_scores(module(amplified)).flatten().nan_to_num()])
    return bool(values.min() >= 0 and values.max() <= 1 + _SUM_TOLERANCE)
