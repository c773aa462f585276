"""The models that an attack differentiates through."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import nn

from foolscope.attacks.optim.parameterization import resize_images
from foolscope.criteria import is_adversarial
from foolscope.data.images import get_image_shape
from foolscope.errors import FoolscopeError, get_first_line, require
from foolscope.models.adapters import wrap_logits_output
from foolscope.models.classifier import Classifier
from foolscope.utils.devices import exact_precision, mixed_precision

_MIN_LOGIT_GAP = 1e-3  # a smaller gap between the top two classes can flip with the batch size or memory format


class BorrowedModule:
    """A caller's module, run in place: it is never copied or converted, and its parameters get no gradient.

    It has the members of `Classifier` that an attack needs if it reads only logits.
    """

    def __init__(self, module: nn.Module, images: torch.Tensor) -> None:
        """Run `module` on the first of `images`, floats (N, C, H, W), to find out what it accepts and returns."""
        tensors = (*module.parameters(), *module.buffers())
        reference = next((tensor for tensor in tensors if tensor.is_floating_point()), images)
        self.module = module
        self.name = type(module).__name__
        self.shape = get_image_shape(images)
        self.device = reference.device
        self._dtype = reference.dtype
        example = images[:1].to(self.device, self._dtype, copy=True)
        try:
            self._network = wrap_logits_output(module, example)
        except (RuntimeError, AssertionError, ValueError, TypeError, FoolscopeError) as error:
            raise FoolscopeError(
                f"model ({self.name}) cannot classify a batch of shape {tuple(example.shape)}: {get_first_line(error)}"
            ) from error
        self._supports_fast_path = self._dtype == torch.float32
        try:
            logits = self.forward_fast(example.requires_grad_())
        except RuntimeError:  # such as `x.view(len(x), -1)` on a channels-last tensor
            self._supports_fast_path = False
            logits = self(example)
        require(
            _depends_on(logits, example),
            f"model ({self.name}) passes no gradient to its input, so it cannot be attacked.",
        )
        self.class_count = logits.shape[1]

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        """Return float32 logits, (N, classes), computed in the module's own precision."""
        return self._network(images.to(self._dtype, copy=True)).float()  # the copy allows in-place normalization

    def forward_fast(self, images: torch.Tensor) -> torch.Tensor:
        """Return logits computed in channels-last format and mixed precision, where the module allows it."""
        if not self._supports_fast_path:
            return self(images)
        with mixed_precision(self.device):
            return self(images.contiguous(memory_format=torch.channels_last))

    @cached_property
    def classifier(self) -> Classifier:
        """A private copy with an identity normalization, for attacks that read features or replace layers."""
        labels = [str(index) for index in range(self.class_count)]
        return Classifier.from_module(self.module, labels=labels, size=self.shape, mean=(0,) * 3, std=(1,) * 3)


def _depends_on(output: torch.Tensor, leaf: torch.Tensor) -> bool:
    """Return whether the autograd graph of `output` reaches `leaf`, without the cost of a backward pass."""
    pending = [output.grad_fn] if output.grad_fn else []
    visited = set(pending)
    while pending:
        parents = {node for node, _ in pending.pop().next_functions if node} - visited
        visited |= parents
        pending += parents
    return torch.autograd.graph.get_gradient_edge(leaf).node in visited


type Model = Classifier | BorrowedModule


@contextmanager
def borrow_model(model: object, images: torch.Tensor) -> Iterator[Model]:
    """Yield a `Classifier` as it is, or an `nn.Module` in eval mode, whose training flags are restored afterwards."""
    if isinstance(model, Classifier):
        require(images.shape[1] == 3, f"images must have 3 channels for a Classifier; got {tuple(images.shape)}.")
        yield model
        return
    if not isinstance(model, nn.Module):
        raise FoolscopeError(f"model must be a Classifier or a torch.nn.Module; got {type(model).__name__}.")
    with use_eval_mode(model):
        yield BorrowedModule(model, images)


@contextmanager
def use_eval_mode(module: nn.Module) -> Iterator[None]:
    """Run `module` in eval mode and without compilation, then restore the training flag of each submodule."""
    training_flags = [(submodule, submodule.training) for submodule in module.modules()]
    try:
        with suppress(NotImplementedError):  # a torch.export module has a fixed mode
            module.eval()
        # A compiled module would be recompiled for each batch size and precision, until it reached torch's limit.
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for submodule, training in training_flags:
            if submodule.training != training:
                submodule.train(training)


def get_class_count(model: Model) -> int:
    """Return the number of logits that `model` gives for each image."""
    return len(model.labels) if isinstance(model, Classifier) else model.class_count


def compute_exact_logits(model: Model, images: torch.Tensor) -> torch.Tensor:
    """Return logits without gradients, in the model's own precision, of a uint8 or float batch (N, C, H, W)."""
    device = model.device
    precision = exact_precision(device) if isinstance(model, Classifier) else mixed_precision(device, enabled=False)
    with torch.no_grad(), precision:
        return model(resize_images(images, model.shape, device))


def compute_fast_logits(model: Model, images: torch.Tensor) -> torch.Tensor:
    """Return differentiable float32 logits of a float batch, computed in mixed precision where that is faster."""
    if isinstance(model, BorrowedModule):
        return model.forward_fast(images)
    images = model.resize_input(images)
    with mixed_precision(model.device):
        return model.forward_without_resize(images).float()


def confirm_success(logits: torch.Tensor, classes: torch.Tensor, targeted: bool) -> torch.Tensor:
    """Return a bool mask, (N,), of the rows of `logits` that are adversarial by more than rounding error."""
    top = logits.topk(2)
    predicted = top.indices[:, 0]
    success = is_adversarial(predicted, target=classes) if targeted else is_adversarial(predicted, classes)
    return success & (top.values[:, 0] - top.values[:, 1] > _MIN_LOGIT_GAP)


@dataclass(frozen=True, eq=False)
class Surrogate:
    """A model, and the class of each image that the attack moves toward (targeted) or away from (untargeted)."""

    model: Model
    classes: torch.Tensor
    """int64, (N,), on the model's device."""

    @property
    def classifier(self) -> Classifier:
        """The model as a `Classifier`, whose features an attack may read."""
        return self.model if isinstance(self.model, Classifier) else self.model.classifier
