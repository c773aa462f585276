"""Finding a network's linear layers by running it, and copies that are safe to instrument."""

import copy
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torch.overrides import TorchFunctionMode

LINEAR_TYPES = (nn.Conv2d, nn.BatchNorm2d, nn.BatchNorm1d, nn.Linear)


@dataclass(frozen=True)
class Layer:
    """A linear layer at its real size. Shapes are for one image, batch axis included."""

    name: str
    module: nn.Module
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    folds_into: str | None = None
    """For a BatchNorm: the convolution whose output goes here and nowhere else."""
    opens_block: bool = False
    """Whether it is the first convolution of a residual block."""

    @property
    def spatial(self) -> bool:
        """Whether it works on a feature map, and so accepts other image sizes."""
        return isinstance(self.module, nn.Conv2d | nn.BatchNorm2d) and self.output_shape[-1] > 1

    @property
    def kind(self) -> str:
        if isinstance(self.module, nn.BatchNorm1d | nn.BatchNorm2d):
            return "batch norm"
        return "convolution" if self.spatial else "fully connected"


def clone_module(network: nn.Module, *, bfloat16_weights: Iterable[torch.Tensor] = ()) -> nn.Module:
    """Return new modules around the tensors of `network`, so that one run's hooks never affect another's.

    The weights in `bfloat16_weights` are replaced by bfloat16 copies.
    """
    tensors = {id(tensor): tensor for tensor in chain(network.parameters(), network.buffers())}
    copies = {id(weight): nn.Parameter(weight.bfloat16(), requires_grad=False) for weight in bfloat16_weights}
    return copy.deepcopy(network, tensors | copies)


class _AdditionRecorder(TorchFunctionMode):
    """Records the autograd node of each operand of an addition."""

    def __init__(self) -> None:
        super().__init__()
        self.operands: set[object] = set()

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if getattr(function, "__name__", "").strip("_") in ("add", "iadd", "radd"):
            self.operands.update(each.grad_fn for each in args if isinstance(each, torch.Tensor) and each.grad_fn)
        return function(*args, **kwargs or {})


def trace_layers(network: nn.Module, example: torch.Tensor) -> tuple[Layer, ...]:
    """Return the linear layers of `network` in execution order on `example`. A layer that runs twice counts once."""
    traced = clone_module(network)
    calls: dict[str, tuple[torch.Size, torch.Size, object]] = {}
    call_counts: Counter[str] = Counter()
    convolution_names: dict[object, str] = {}

    def record_call(name: str, module: nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
        calls.setdefault(name, (inputs[0].shape, output.shape, inputs[0].grad_fn))
        call_counts[name] += 1
        if type(module) is nn.Conv2d:
            convolution_names[output.grad_fn] = name

    for name, module in traced.named_modules():
        if isinstance(module, LINEAR_TYPES):
            module.register_forward_hook(partial(record_call, name))
    with torch.enable_grad(), _AdditionRecorder() as additions:
        logits = traced(example.clone().requires_grad_().clone())  # a leaf would forbid in-place normalization
    use_counts = _count_uses(logits.grad_fn)

    inputs = [call[2] for name, call in calls.items() if isinstance(network.get_submodule(name), nn.Conv2d)]
    is_residual = bool(additions.operands.intersection(inputs))
    forks = {source for source in inputs if is_residual and source and use_counts[source] > 1}
    layers = []
    for name, (input_shape, output_shape, source) in calls.items():
        module = network.get_submodule(name)
        convolution = convolution_names.get(source, "")
        is_only_use = use_counts[source] == call_counts[name] == call_counts[convolution] == 1
        folds_into = convolution if isinstance(module, nn.BatchNorm2d) and is_only_use else None
        layers.append(Layer(name, module, tuple(input_shape), tuple(output_shape), folds_into, source in forks))
        forks.discard(source)
    return tuple(layers)


def _count_uses(root: torch.autograd.graph.Node) -> Counter[object]:
    """Count the consumers of each node in the autograd graph that ends at `root`."""
    use_counts: Counter[object] = Counter()
    pending = [root]
    while pending:
        for node, _ in pending.pop().next_functions:
            use_counts[node] += 1
            if node is not None and use_counts[node] == 1:
                pending.append(node)
    return use_counts


def fold_batch_norms(network: nn.Module, layers: Sequence[Layer]) -> nn.Module:
    """Return a copy of `network` in which each BatchNorm among `layers` is merged into the convolution before it."""
    folded = clone_module(network)
    for layer in layers:
        if layer.folds_into:
            norm: Any = folded.get_submodule(layer.name)
            if not isinstance(norm, nn.BatchNorm2d):  # it is folded already
                continue
            convolution: Any = folded.get_submodule(layer.folds_into)
            folded.set_submodule(layer.folds_into, fuse_conv_bn_eval(convolution, norm).requires_grad_(False))
            # timm's norm layers include their activation.
            folded.set_submodule(layer.name, getattr(norm, "act", nn.Identity()))
    return folded


class _StopForward(Exception):
    """Ends a forward pass at the last tapped layer."""


class ActivationHooks:
    """Runs a network only as far as its last named layer, and returns the inputs of the named layers.

    Args:
        run: Calls `network` on a batch of images.
        network: A copy that no other run uses, since hooks stay on it.
        names: The layers to read.
        outputs: Return the layers' outputs instead.
    """

    def __init__(
        self,
        run: Callable[[torch.Tensor], object],
        network: nn.Module,
        names: Collection[str],
        *,
        outputs: bool = False,
    ) -> None:
        activations: dict[str, torch.Tensor] = {}
        self._run = run
        self._names = names
        self._activations = activations

        # A reference to `self` would form a cycle, and the network's copied weights would outlive the run.
        def store_activation(name: str, value: torch.Tensor) -> None:
            activations.setdefault(name, value)
            if len(activations) == len(names):
                raise _StopForward

        for name in names:
            module = network.get_submodule(name)
            if outputs:
                # The clone protects the value from a following in-place activation.
                module.register_forward_hook(lambda _, __, output, name=name: store_activation(name, output.clone()))
            else:
                module.register_forward_pre_hook(lambda _, args, name=name: store_activation(name, args[0]))

    def __call__(self, images: torch.Tensor) -> list[torch.Tensor]:
        with suppress(_StopForward):
            self._run(images)
        return [self._activations.pop(name) for name in self._names]
