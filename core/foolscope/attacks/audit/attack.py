"""The audit's search as an attack that is called on a batch."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from foolscope.attacks.arguments import describe_value, get_batch_size, require_float_images
from foolscope.attacks.audit.adaptive import DEFAULT_QUERIES, AdaptiveSearch
from foolscope.attacks.audit.state import SearchState
from foolscope.attacks.audit.target import AuditTarget, LogitsFunction
from foolscope.attacks.base import Attack
from foolscope.attacks.surrogate import use_eval_mode
from foolscope.constants import MAX_PIXEL_VALUE, MAX_STEPS, require_integer
from foolscope.data.images import get_image_shape
from foolscope.errors import FoolscopeError, get_first_line, require
from foolscope.models.adapters import FunctionModule, adapt_output, create_probe_images
from foolscope.models.classifier import Classifier
from foolscope.models.features import get_bfloat16_model
from foolscope.utils.devices import enable_gradients, mixed_precision, supports_bfloat16

_MIN_FAST_SIDE = 96  # on smaller inputs, bfloat16 saves less than its casts cost


def create_audit_target(model: Classifier, seed: int = 0) -> AuditTarget:
    """Return the oracle for `model`, with a bfloat16 fast path where that helps. `seed` seeds the search."""
    target = AuditTarget(model, model.device, model.batch_size, torch.Generator().manual_seed(seed))
    if min(model.shape) >= _MIN_FAST_SIDE and supports_bfloat16(model.device) and model.has_layers:
        fast_model = get_bfloat16_model(model)

        def compute_fast_logits(images: torch.Tensor) -> torch.Tensor:
            resized = model.resize_input(images)
            with mixed_precision(model.device):
                return fast_model.forward_without_resize(resized)

        # Some networks fail in bfloat16, or once their BatchNorms are folded.
        with suppress(RuntimeError, AttributeError, TypeError), torch.no_grad():
            compute_fast_logits(create_probe_images(1, model.shape, model.device))
            target.compute_fast_logits = compute_fast_logits
    return target


@dataclass(frozen=True, kw_only=True)
class AuditAttack(Attack):
    """The audit's untargeted search for each image. It is ours, and builds on the papers below.

    It attacks with the model's gradient and tests that gradient for masking. It then adds BPDA and EOT (Athalye et
    al., 2018), transfer, smoothed gradients and Square Attack (Andriushchenko et al., 2020) as needed, so the model
    may be randomized or have no gradient at all. Only `audit` also says whether the result is conclusive.

    Example:
        >>> adversarial = AuditAttack(eps=8 / 255)(model, images, labels)
    """

    kind = "audit"
    title = "Audit attack"
    origin = "ours"
    summary = "An adaptive untargeted search that also works on models with masked gradients."

    queries: int = DEFAULT_QUERIES
    """The budget of the black-box searches for each image."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("queries", self.queries, 1, MAX_STEPS)
        for name in ("steps", "stop_after", "rescale"):
            require(getattr(self, name) is None, f"AuditAttack chooses its own schedule; {name} must be None.")

    def __call__(self, model: Any, images: torch.Tensor, labels: Any = None, **options: Any) -> torch.Tensor:
        """Return adversarial images, with the shape, dtype and device of `images`.

        Args:
            model: A `Classifier`, or a module or function that takes `images` and returns logits or probabilities.
                A module runs in eval mode and is left as it was found.
            images: Floats in [0, 1], (N, C, H, W).
            labels: The true classes, (N,), or for a multi-label model a mask, (N, classes). By default, the model's
                own predictions.
            options: Those of `Attack.__call__`, of which `targets` is refused and the rest have no effect.
        """
        require(options.get("targets") is None, "AuditAttack is untargeted; pass labels, not targets.")
        require_float_images("images", images)
        if not len(images):
            return images.detach().clone()
        with enable_gradients(), _borrow_target(model, images, self.seed) as target:
            return self._attack_images(target, images.detach().clone(), labels).to(images)

    def perturb(
        self, model: LogitsFunction, images: torch.Tensor, classes: torch.Tensor, targeted: bool
    ) -> torch.Tensor:
        require(not targeted, "AuditAttack is untargeted; give no target.")
        return self(model, images, classes)

    def _attack_images(self, target: AuditTarget, images: torch.Tensor, labels: Any) -> torch.Tensor:
        images = images.to(target.device, torch.float32)
        target.detect_randomness(images[:2])
        labels = _convert_labels(labels, target, images)
        if not self.eps:
            return images
        pixels = images * MAX_PIXEL_VALUE
        pixels = torch.where((pixels - pixels.round()).abs() < 1e-3, pixels.round(), pixels)
        chunk_size = 4 * target.batch_size
        results = []
        for chunk_pixels, chunk_labels in zip(pixels.split(chunk_size), labels.split(chunk_size), strict=True):
            search = AdaptiveSearch(SearchState(target, chunk_pixels, chunk_labels), self.queries)
            deque(search.iterate_steps(self.eps), maxlen=0)
            results.append(search.state.images)
        return torch.cat(results)


def _convert_labels(labels: Any, target: AuditTarget, images: torch.Tensor) -> torch.Tensor:
    if labels is None:
        return target.sample_logits(images).mean(0).argmax(1)
    class_count = target.sample_logits(images[:1], draws=1).shape[-1]
    converted = torch.as_tensor(labels).to(target.device)
    if converted.shape == (len(images), class_count):
        return converted > 0.5
    require(
        converted.shape == (len(images),)
        and not converted.is_floating_point()
        and bool(((converted >= 0) & (converted < class_count)).all()),
        f"labels must be {len(images)} class indices from 0 to {class_count - 1}; got {describe_value(labels)}.",
    )
    return converted.long()


@contextmanager
def _borrow_target(model: Any, images: torch.Tensor, seed: int) -> Iterator[AuditTarget]:
    """Yield the oracle for a caller's model, which is not copied. Its training flags are restored afterwards."""
    if isinstance(model, Classifier):
        yield create_audit_target(model, seed)
        return
    require(callable(model), f"model must be a Classifier, a module or a function; got {type(model).__name__}.")
    module = model if isinstance(model, nn.Module) else FunctionModule(model, images.device)
    tensors = (*module.parameters(), *module.buffers())
    reference = next((tensor for tensor in tensors if tensor.is_floating_point()), images)
    with use_eval_mode(module):
        try:
            network, _ = adapt_output(module, images[:4].detach().to(reference.device, reference.dtype, copy=True))
        except (RuntimeError, AssertionError, ValueError, TypeError, FoolscopeError) as error:
            message = f"model cannot classify images of shape {tuple(images.shape)}: {get_first_line(error)}"
            raise FoolscopeError(message) from error
        batch_size = get_batch_size(get_image_shape(images), reference.device)
        generator = torch.Generator().manual_seed(seed)
        # The copy allows the module to normalize its input in place.
        yield AuditTarget(lambda batch: network(batch.clone()), reference.device, batch_size, generator)
