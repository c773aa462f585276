"""Class activation maps of a run's clean and adversarial images."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from foolscope.data.images import UInt8Image, get_image_shape, to_float_batch
from foolscope.errors import FoolscopeError
from foolscope.explain.inputs import add_target_phrase, get_model_inputs, select_class_pair
from foolscope.models.classifier import LUMA, Classifier
from foolscope.runs.schema import Run
from foolscope.utils.devices import enable_gradients, exact_precision

_MAX_PREFIX_TOKENS = 8  # class, distillation and register tokens that precede a transformer's patches


@dataclass(frozen=True, eq=False)
class Heatmap:
    """Where one image holds evidence for one class."""

    picture: Literal["source", "adversarial"]
    role: Literal["original", "adversarial"]
    """Whether the class is the clean image's or the attack's."""
    label: str
    probability: float
    """Of this class on this image."""
    values: torch.Tensor
    """Float, (h, w), in [0, 1], at the resolution of the feature map. A class's two maps share one scale."""
    overlay: UInt8Image
    """`values` in colour over the grey image, at the model's input size."""


@dataclass(frozen=True, eq=False)
class Heatmaps:
    """Four maps: the original class on the clean and the adversarial image, then the adversarial class on both."""

    method: str
    maps: tuple[Heatmap, ...]

    @property
    def note(self) -> str:
        """How to read the maps."""
        return f"Brighter means more evidence ({self.method}). The two maps of a class share one scale."


def compute_heatmaps(run: Run, model: Classifier) -> Heatmaps:
    """Show where `model` finds the original and the adversarial class, in the clean and the adversarial image.

    A CNN gets Grad-CAM on its last feature map. A transformer gets gradient × activation on the last patch tokens
    that reach its output, with attention weights and normalization scales held constant.

    Args:
        run: A run with a source image.
        model: A differentiable classifier; usually the run's first model.
    """
    model.require_gradients()
    model = add_target_phrase(run, model)
    images = get_model_inputs(run, model)
    clean_logits, adversarial_logits = (model.compute_logits(image)[0] for image in images)
    classes = select_class_pair(run, model, clean_logits, adversarial_logits)
    batch = to_float_batch(torch.stack(images), model.device)
    maps = []
    with enable_gradients(), exact_precision(model.device):
        private = model.clone_sharing_weights()
        layer = _find_feature_layer(private, batch[:1])
        roles: dict[Literal["original", "adversarial"], int] = {
            "original": classes.original,
            "adversarial": classes.adversarial,
        }
        for role, class_id in roles.items():
            values = _attribute_class(private, layer, batch, class_id)
            values = (values / values.max().clamp_min(torch.finfo().tiny)).cpu()
            pictures: tuple[Literal["source", "adversarial"], ...] = ("source", "adversarial")
            for picture, image, logits, class_map in zip(
                pictures, images, (clean_logits, adversarial_logits), values, strict=True
            ):
                probability = float(logits.softmax(0)[class_id])
                overlay = _render_overlay(image, class_map)
                maps.append(Heatmap(picture, role, model.labels[class_id], probability, class_map, overlay))
    return Heatmaps("Gradient × activation" if _is_token_layer(layer) else "Grad-CAM", tuple(maps))


def _is_token_layer(layer: nn.Module) -> bool:
    """Return whether `layer` normalizes tokens. timm's LayerNorm2d is a LayerNorm on NCHW feature maps."""
    return isinstance(layer, nn.LayerNorm) and not type(layer).__name__.endswith("2d")


def _arrange_tokens(tokens: torch.Tensor, model: Classifier) -> torch.Tensor | None:
    """Arrange per-token values, (N, T) or (N, h, w), as an (N, h, w) map. None if they do not form a patch grid."""
    if tokens.dim() == 3:
        return tokens if tokens[0].numel() > 1 else None
    if tokens.dim() != 2:
        return None
    height, width = model.shape
    for prefix_count in range(min(_MAX_PREFIX_TOKENS, tokens.shape[1] - 2) + 1):
        patch_count = tokens.shape[1] - prefix_count
        row_count = max(1, round(math.sqrt(patch_count * height / width)))
        if row_count * round(row_count * width / height) == patch_count:
            return tokens[:, prefix_count:].unflatten(1, (row_count, -1))
    return None


def _find_feature_layer(model: Classifier, image: torch.Tensor) -> nn.Module:
    """Return the last module that runs once and whose spatial output has a non-zero gradient."""
    outputs: dict[nn.Module, list[torch.Tensor]] = {}

    def record_output(module: nn.Module, inputs: object, output: object) -> None:
        if isinstance(output, torch.Tensor) and output.requires_grad:
            outputs.setdefault(module, []).append(output)

    modules = list(model.network.modules())
    token_layers = [] if model.convolutional else [module for module in modules if _is_token_layer(module)]
    handles = [module.register_forward_hook(record_output) for module in token_layers or modules]
    logits = model.forward_without_resize(image.clone().requires_grad_())
    for handle in handles:
        handle.remove()
    for module, (output, *repeats) in reversed(outputs.items()):
        is_feature_map = output.dim() == 4 and output[0, 0].numel() > 1 and not _is_token_layer(module)
        if repeats or not (token_layers or is_feature_map):
            continue
        (gradient,) = torch.autograd.grad(logits.max(), output, retain_graph=True, materialize_grads=True)
        magnitude = _arrange_tokens(gradient.abs().sum(-1), model) if token_layers else gradient
        if magnitude is not None and magnitude.any():
            return module
    raise FoolscopeError(f"{model.name}: no feature map has a gradient, so a heat map cannot be computed.")


class _ConservativeGradientMode(TorchFunctionMode):
    """Treats attention weights and normalization scales as constants in the backward pass. Outputs do not change.

    Otherwise a logit is invariant to the scale of its features, and the tokens' attributions sum to about zero however
    confident the model is.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (F.scaled_dot_product_attention, F.multi_head_attention_forward) and len(args) >= 2:
            query, key, *rest = args
            return func(query.detach(), key.detach(), *rest, **kwargs)
        if func is F.normalize:
            return args[0] / args[0].detach().norm(dim=-1, keepdim=True)
        if func is F.layer_norm:
            centred = args[0] - args[0].mean(-1, keepdim=True)
            linear = centred * (centred.detach().square().mean(-1, keepdim=True) + kwargs["eps"]).rsqrt()
            if kwargs["weight"] is not None:
                linear = linear * kwargs["weight"]
            return func(*args, **kwargs).detach() + (linear - linear.detach())
        return func(*args, **kwargs)


def _attribute_class(model: Classifier, layer: nn.Module, images: torch.Tensor, class_id: int) -> torch.Tensor:
    """Return non-negative maps, (N, h, w), of the evidence for `class_id` at the output of `layer`."""
    # Deferred to keep start-up quick.
    from captum.attr import LayerGradCam, LayerGradientXActivation  # type: ignore[import-untyped]

    def compute_centred_logits(batch: torch.Tensor) -> torch.Tensor:
        logits = model.forward_without_resize(batch)
        return logits - logits.mean(1, keepdim=True)  # evidence that all classes share does not affect the label

    images = images.clone().requires_grad_()
    if not _is_token_layer(layer):
        grad_cam = LayerGradCam(compute_centred_logits, layer)
        return grad_cam.attribute(images, class_id, relu_attributions=True)[:, 0].detach()
    with _ConservativeGradientMode():
        attribution = LayerGradientXActivation(compute_centred_logits, layer).attribute(images, class_id).detach()
    token_map = _arrange_tokens(attribution.sum(-1).relu(), model)
    if token_map is None:
        raise FoolscopeError(f"{model.name}: tokens of shape {tuple(attribution.shape)} do not form a patch grid.")
    return token_map


def _render_overlay(image: UInt8Image, values: torch.Tensor) -> UInt8Image:
    """Blend `values`, (h, w) in [0, 1], over the grey `image`; brightness alone also orders the values."""
    from matplotlib import colormaps  # deferred to keep start-up quick

    heat = F.interpolate(values[None, None], get_image_shape(image), mode="bicubic")[0, 0].clamp(0, 1)
    colours = torch.from_numpy(colormaps["inferno"](0.92 * heat.numpy())[..., :3]).permute(2, 0, 1)
    grey = (image * torch.tensor(LUMA)[:, None, None]).sum(0)
    return (0.42 * grey + 0.68 * 255 * colours).round().clamp(0, 255).to(torch.uint8)
