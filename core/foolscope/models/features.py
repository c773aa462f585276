"""A classifier that also gives its features, for losses that are measured among them."""

from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F

from foolscope.data.images import UInt8Image, resize_to_fill, to_float_batch
from foolscope.models.classifier import Classifier
from foolscope.models.gradients import Swap, swap_modules
from foolscope.utils.devices import enable_gradients, mixed_precision

_PARTS_STRIDE = 18  # selects the deepest feature map with a stride of about 16 pixels

# Folding and casting take as long as two gradient steps, so all runs on a model share the results.
_fused_models: WeakKeyDictionary[Classifier, Classifier] = WeakKeyDictionary()
_bfloat16_models: WeakKeyDictionary[Classifier, Classifier] = WeakKeyDictionary()


def get_fused_model(model: Classifier) -> Classifier:
    """Return a cached copy of `model` with its BatchNorms folded. Do not alter it."""
    if model not in _fused_models:
        with enable_gradients():
            _fused_models[model] = model.fuse_batch_norms()
    return _fused_models[model]


def get_bfloat16_model(model: Classifier) -> Classifier:
    """Return a cached copy of `get_fused_model(model)` that runs only under `mixed_precision`. Do not alter it."""
    if model not in _bfloat16_models:
        with enable_gradients():
            _bfloat16_models[model] = get_fused_model(model).cast_weights(model.layers)
    return _bfloat16_models[model]


@dataclass(frozen=True)
class FeatureOutput:
    """The activations of a FeatureExtractor for one batch."""

    features: torch.Tensor
    """The input of the last linear layer, (N, D)."""
    logits: torch.Tensor
    parts: torch.Tensor | None
    """The feature map with a stride of about 16 pixels, (N, C, h, w), if the model has one."""


class FeatureExtractor:
    """A faster copy of `model` that also returns its features. `swap` may replace the copy's modules."""

    def __init__(self, model: Classifier, swap: Swap | None = None) -> None:
        self.model = model
        self._swap = swap
        self._activations: dict[str, torch.Tensor] = {}

    @cached_property
    def _float32_model(self) -> Classifier:
        return self._clone_with_hooks(get_fused_model(self.model))

    @cached_property
    def _bfloat16_model(self) -> Classifier:
        return self._clone_with_hooks(get_bfloat16_model(self.model))

    def _clone_with_hooks(self, shared_model: Classifier) -> Classifier:
        model = self.model
        clone = shared_model.clone_sharing_weights()
        if self._swap:
            swap_modules(clone.network, self._swap)
        layer_names = {"features": model.layers[-1].name}
        if model.convolutional:
            convolutions = [layer for layer in model.layers if layer.kind == "convolution"]
            fine_layers = [layer for layer in convolutions if layer.input_shape[-1] >= model.shape[1] // _PARTS_STRIDE]
            layer_names["parts"] = fine_layers[-1].name
        elif patch_tap := getattr(model.network, "patch_tap", None):
            layer_names["parts"] = patch_tap
        activations = self._activations  # hooks that held `self` would form a reference cycle
        for key, name in layer_names.items():
            module = clone.network.get_submodule(name)
            module.register_forward_pre_hook(lambda _, inputs, key=key: activations.update({key: inputs[0]}))
        return clone

    def __call__(self, images: torch.Tensor) -> FeatureOutput:
        """Return differentiable activations for float `images`, as `Classifier.forward_without_resize` takes them."""
        model = self._bfloat16_model if torch.is_autocast_enabled(images.device.type) else self._float32_model
        logits = model.forward_without_resize(images)
        features = self._activations.pop("features").flatten(1)
        return FeatureOutput(features.float(), logits.float(), self._activations.pop("parts", None))

    def read(self, pixels: UInt8Image) -> FeatureOutput:
        """Return the activations for uint8 `pixels` of any size, in mixed precision and without gradients."""
        with torch.no_grad(), mixed_precision(self.model.device):
            return self(to_float_batch(resize_to_fill(pixels, self.model.shape), self.model.device))


def compute_cosine_distance(features: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Return GAKer's Eq. 4 for each row of `features` and `target`, (N, D)."""
    return 1 - F.cosine_similarity(features, target)
