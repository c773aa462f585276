"""A frozen classifier with its own resizing and normalization."""

import copy
import hashlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Self, cast

import torch
import torch.nn.functional as F
from torch import nn

from foolscope.data.class_names import BACKGROUND_LABEL, find_class_index, get_default_labels, get_imagenet_labels
from foolscope.data.images import (
    STANDARD_SIDE,
    Resizer,
    Shape,
    UInt8Image,
    get_center_crop_slices,
    get_image_shape,
    load_photo,
    require_uint8_image,
    resize_to_fill,
    to_float_batch,
)
from foolscope.errors import FoolscopeError, get_first_line, require
from foolscope.metadata import Prediction
from foolscope.models.adapters import FunctionModule, OutputKind, adapt_output, create_probe_images
from foolscope.models.embedding import EmbeddingClassifier
from foolscope.models.layers import Layer, clone_module, fold_batch_norms, trace_layers
from foolscope.models.preprocessing import Preprocessing, find_normalization_values, validate_normalization
from foolscope.models.registry import IMAGENET_MEAN, IMAGENET_STD, get_model_title
from foolscope.utils.devices import enable_gradients, exact_precision, supports_bfloat16

LUMA = (0.299, 0.587, 0.114)  # ITU-R 601, as Pillow and torchvision convert RGB to greyscale
_PROBE_COUNT = 4
_BATCH_NORM_TYPES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm)


def compute_weights_hash(module: nn.Module) -> str:
    """Return "sha256:" and the digest of the tensors in `module`'s state dict."""
    digest = hashlib.sha256()
    for tensor in _iterate_tensors(list(module.state_dict().values())):
        digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    return f"sha256:{digest.hexdigest()}"


def _iterate_tensors(value: object) -> Iterator[torch.Tensor]:
    """A quantized module's state also holds tuples and dtypes."""
    if isinstance(value, torch.Tensor):
        yield value.dequantize() if value.is_quantized else value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iterate_tensors(item)


@dataclass(frozen=True, eq=False)
class Classifier:
    """An image classifier. Get one from `load_classifier` or `Classifier.from_module`.

    It takes RGB images of any size, and scales their largest central region to `shape`.

    Attributes:
        name: The name that it was loaded by.
        network: Maps normalized images to logits.
        labels: The class labels, in index order.
        weights: Identifies the weights: a Hub revision or a hash.
        shape: The input height and width.
        mean: For each channel, of pixels in [0, 1]. A single value means that the network takes greyscale images.
        std: Likewise.
        resizer: The model's own resize and crop, which `load_image` applies to files.
        multi_label: Whether each logit is an independent label, present if the logit is positive.
        differentiable: Whether gradients reach the input.
        channels_last: Whether the network runs in the channels-last memory format, which is faster.
    """

    name: str
    network: nn.Module
    labels: tuple[str, ...]
    weights: str
    shape: Shape = (STANDARD_SIDE, STANDARD_SIDE)
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    resizer: Resizer | None = None
    multi_label: bool = False
    differentiable: bool = True
    channels_last: bool = True

    def __post_init__(self) -> None:
        self.network.eval().requires_grad_(False)
        for module in self.network.modules():
            if isinstance(module, nn.Conv2d):
                module.to(memory_format=self._memory_format)

    @classmethod
    def from_module(
        cls,
        module: nn.Module | torch.export.ExportedProgram | Callable[[torch.Tensor], Any],
        *,
        labels: Sequence[str] | None = None,
        name: str = "custom",
        size: int | Shape | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        outputs: OutputKind | None = None,
        multi_label: bool | None = None,
        device: torch.device | str | None = None,
    ) -> Self:
        """Wrap a model that maps normalized images, float NCHW, to class scores. A module is copied, not changed.

        Args:
            module: A module of any precision, a quantized or scripted module, a `torch.export` program or a function.
                It may return logits or probabilities, as a tensor or array or inside a tuple or mapping.
            labels: The classes in index order. The default is ImageNet's for 1,000 or 1,001 outputs, and otherwise
                the indices. A head with one output takes two labels, or only the positive one.
            name: Its name in results.
            size: The side of its input, or (height, width). The default is a timm model's own, or 224.
            mean: For each channel, of pixels in [0, 1]; one value for a greyscale model. The default is a timm
                model's own, 0 for a module that holds its own mean and std, and otherwise ImageNet's.
            std: Likewise.
            outputs: "logits" or "probabilities". Needed only where an error says that they cannot be told apart.
            multi_label: Whether each output is an independent label. The default is True after a final sigmoid.
            device: Where it runs. The default is the module's own device, or the CPU for a function.

        Raises:
            FoolscopeError: If the model does not run, or a setting is ambiguous.
        """
        network = _copy_network(module, name, device)
        config = getattr(module, "pretrained_cfg", None)
        preprocessing = Preprocessing.from_timm_config(config) if config else Preprocessing()
        if all(find_normalization_values(network.state_dict(), statistic) for statistic in ("mean", "std")):
            preprocessing = preprocessing.override(mean=0, std=1)
        preprocessing = preprocessing.override(size, mean, std)
        return cls.from_network(name, network, labels, preprocessing, outputs=outputs, multi_label=multi_label)

    @classmethod
    def from_network(
        cls,
        name: str,
        network: nn.Module,
        labels: Sequence[str] | None,
        preprocessing: Preprocessing,
        *,
        weights: str | None = None,
        outputs: OutputKind | None = None,
        multi_label: bool | None = None,
    ) -> Self:
        """Take ownership of `network`, and run it to adapt its input and output. See `from_module` for the arguments.

        `weights` defaults to a hash of the network's tensors or, if it has none, of its outputs.
        """
        title = get_model_title(name)
        _require_running_statistics(network, title)
        mean, std = _fit_normalization(network, preprocessing, title)
        if not weights and network.state_dict():
            weights = compute_weights_hash(network)
        model = cls(name, network, (), weights or "", preprocessing.shape, mean, std, preprocessing.resizer)
        model = model._adapt_network(outputs, multi_label)
        probe = create_probe_images(_PROBE_COUNT, model.shape, model.device)
        with torch.no_grad():
            logits = model.forward_without_resize(probe).cpu()
        require(not logits.isnan().any(), f"{title}: its output is not finite; are the weights damaged?")
        return replace(
            model,
            labels=_fit_labels(labels, logits.shape[1], title),
            weights=weights or f"outputs:{hashlib.sha256(logits.numpy().tobytes()).hexdigest()}",
            differentiable=model._has_input_gradient(probe),
        )

    def _adapt_network(self, outputs: OutputKind | None, multi_label: bool | None) -> Self:
        """Return a copy that gives logits, in the first dtype and memory format in which the network runs."""
        float_dtypes = [tensor.dtype for tensor in self.network.parameters() if tensor.is_floating_point()]
        own_dtype = next((dtype for dtype in float_dtypes if dtype != torch.float32), torch.float32)
        with enable_gradients():
            float_network = self.network if own_dtype == torch.float32 else copy.deepcopy(self.network).float()
        # `Tensor.view` fails in channels-last, and a network that casts its own input fails with float32 weights.
        variants = [(float_network, torch.float32, True), (float_network, torch.float32, False)]
        variants.append((self.network, own_dtype, False))
        for network, dtype, channels_last in variants:
            channels_last = channels_last and not isinstance(network, FunctionModule)
            model = replace(self, network=network, channels_last=channels_last)
            example = model.normalize_input(create_probe_images(_PROBE_COUNT, self.shape, self.device)).to(dtype)
            try:
                network, head = adapt_output(network, example, outputs, multi_label)
            except FoolscopeError as error:
                raise FoolscopeError(f"{self.title}: {error}") from error
            except Exception as error:  # the user's code may raise anything
                cause = error
            else:
                return replace(model, network=network, multi_label=head.multi_label)
        size = "×".join(map(str, self.shape))
        raise FoolscopeError(
            f"{self.title}: cannot classify a {size} image; is size right? {get_first_line(cause)}"
        ) from cause

    def _has_input_gradient(self, probe: torch.Tensor) -> bool:
        try:
            # Quantized operators only warn that they have no gradient.
            with enable_gradients(), warnings.catch_warnings(record=True, action="always") as caught:
                images = probe.clone().requires_grad_()
                torch.autograd.grad(self.forward_without_resize(images).sum(), images)
        except (RuntimeError, TypeError):
            return False
        return not any("autograd kernel" in str(warning.message) for warning in caught)

    @property
    def title(self) -> str:
        """Its name for readers, which never holds a local directory."""
        return get_model_title(self.name)

    @property
    def identity(self) -> object:
        """All the settings that decide its predictions."""
        return self.weights, self.labels, self.shape, self.mean, self.std, self.resizer, self.multi_label

    @property
    def device(self) -> torch.device:
        tensor = next(chain(self.network.parameters(), self.network.buffers()), None)
        return torch.device("cpu") if tensor is None else tensor.device

    @property
    def batch_size(self) -> int:
        """The number of images for each pass. Larger batches exceed a CPU's cache and are slower per image."""
        if static_size := self._static_batch_size:
            return static_size
        pixel_count = (4 if self.device.type == "cpu" else 64) * STANDARD_SIDE**2
        return max(1, pixel_count // (self.shape[0] * self.shape[1]))

    @cached_property
    def _static_batch_size(self) -> int | None:
        return next((each.batch_size for each in self.network.modules() if isinstance(each, FunctionModule)), None)

    @property
    def _memory_format(self) -> torch.memory_format:
        return torch.channels_last if self.channels_last else torch.contiguous_format

    @cached_property
    def _statistics(self) -> torch.Tensor:
        with enable_gradients():
            return torch.tensor([self.mean, self.std], device=self.device)[..., None, None]

    def load_image(self, path: Path | str) -> UInt8Image:
        """Return the file at `path` as uint8 (3, *shape), after the model's own resize and crop."""
        return load_photo(path, size=self.shape, crop=self.resizer or "fill")

    def normalize_input(self, images: torch.Tensor) -> torch.Tensor:
        """Return the network's input for `images`, float (N, 3, H, W) in [0, 1]."""
        mean, std = self._statistics
        if len(mean) == 1:
            images = (images * images.new_tensor(LUMA)[:, None, None]).sum(1, keepdim=True)
        return ((images - mean) / std).contiguous(memory_format=self._memory_format)

    def resize_input(self, images: torch.Tensor) -> torch.Tensor:
        """Return float `images`, (N, 3, H, W), cropped and scaled to `shape`: a differentiable `resize_to_fill`."""
        if get_image_shape(images) == self.shape:
            return images
        region = images[(..., *get_center_crop_slices(get_image_shape(images), self.shape))]
        return F.interpolate(region, self.shape, mode="bicubic", antialias=True)

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        """Return differentiable logits, (N, classes), for `images`, float (N, 3, H, W) in [0, 1] of any size."""
        is_tensor = isinstance(images, torch.Tensor)
        if not (is_tensor and images.is_floating_point() and images.dim() == 4 and images.shape[1] == 3):
            actual = f"dtype={images.dtype}, shape={tuple(images.shape)}" if is_tensor else type(images).__name__
            raise FoolscopeError(
                f"images must be a float tensor of shape (N, 3, H, W) in [0, 1]; got {actual}. "
                "Divide uint8 images by 255, or pass them to predict()."
            )
        return self.forward_without_resize(self.resize_input(images.float()))

    def forward_without_resize(self, images: torch.Tensor) -> torch.Tensor:
        """Return logits for float `images` in [0, 1] of the model's own shape, or of any shape if it `takes_crops`."""
        if images.requires_grad and torch.is_grad_enabled():
            self.require_gradients()
        return self.network(self.normalize_input(images))

    def require_gradients(self) -> None:
        """Raise FoolscopeError unless the model is `differentiable`."""
        if not self.differentiable:
            raise FoolscopeError(
                f"{self.title}: passes no gradient to its input, which this attack needs. Use audit or AuditAttack."
            )

    def compute_logits(self, pixels: UInt8Image) -> torch.Tensor:
        """Return float32 logits on the CPU, (N, classes), for uint8 `pixels`, (3, H, W) or (N, 3, H, W)."""
        require_uint8_image(pixels)
        with torch.no_grad(), exact_precision(self.device):
            batches = to_float_batch(resize_to_fill(pixels, self.shape), self.device).split(self.batch_size)
            return torch.cat([self.forward_without_resize(batch) for batch in batches]).cpu()

    def predict(self, pixels: UInt8Image) -> list[list[Prediction]]:
        """Return the top five classes of each image in uint8 `pixels`, (3, H, W) or (N, 3, H, W)."""
        return self.rank_classes(self.compute_logits(pixels))

    def rank_classes(self, logits: torch.Tensor) -> list[list[Prediction]]:
        """Return the top five classes of each row of `logits`, (N, classes)."""
        top = (logits.sigmoid() if self.multi_label else logits.softmax(1)).topk(min(5, len(self.labels)))
        return [
            [
                Prediction(class_id=index, label=self.labels[index], probability=probability)
                for index, probability in zip(classes, probabilities, strict=True)
            ]
            for classes, probabilities in zip(top.indices.tolist(), top.values.tolist(), strict=True)
        ]

    @cached_property
    def _traced_layers(self) -> tuple[Layer, ...]:
        if not self.differentiable:
            return ()
        with enable_gradients():
            return trace_layers(self.network, self.normalize_input(torch.zeros(1, 3, *self.shape, device=self.device)))

    @property
    def has_layers(self) -> bool:
        """Whether `layers` is available: not for functions, or for quantized, scripted or exported models."""
        return bool(self._traced_layers)

    @property
    def layers(self) -> tuple[Layer, ...]:
        """Convolutions, BatchNorms and fully connected layers, in execution order."""
        self.require_gradients()
        if not self.has_layers:
            raise FoolscopeError(
                f"{self.title}: has no Conv2d or Linear module, which this attack needs. Pass the original nn.Module."
            )
        return self._traced_layers

    @cached_property
    def convolutional(self) -> bool:
        """Whether it has several convolutions. A vision transformer has one, for its patches."""
        return sum(layer.kind == "convolution" for layer in self._traced_layers) > 1

    @cached_property
    def takes_crops(self) -> bool:
        """Whether the network also runs on a smaller input. Only shapes matter, so it is tried on the meta device."""
        if not self.convolutional:
            return False
        meta_state = {name: tensor.to("meta") for name, tensor in self.network.state_dict().items()}
        crop = torch.zeros(1, len(self.mean), *(3 * side // 7 for side in self.shape), device="meta")
        try:
            torch.func.functional_call(clone_module(self.network), meta_state, crop)
        except (RuntimeError, AssertionError, ValueError):
            return False
        return True

    @property
    def is_embedding_model(self) -> bool:
        """Whether it is a general-purpose encoder, such as SigLIP or DINOv2, with an embedding for each class."""
        return isinstance(self.network, EmbeddingClassifier)

    @property
    def reads_text(self) -> bool:
        """Whether it is a zero-shot model, which can take any phrase as a class."""
        return hasattr(self.network, "with_phrase")

    def with_text_class(self, name: str) -> Self:
        """Return a copy with `name` as one more class, if the model reads text and lacks that class."""
        if not (self.reads_text and name) or find_class_index(name, self.labels) is not None:
            return self
        return replace(self, network=cast(Any, self.network).with_phrase(name), labels=(*self.labels, name))

    def clone_sharing_weights(self) -> Self:
        """Return a copy on the same tensors, whose modules one run may hook and replace."""
        return replace(self, network=clone_module(self.network))

    def fuse_batch_norms(self, layers: Sequence[Layer] | None = None) -> Self:
        """Return a copy in which the BatchNorms among `layers` (default: all) are folded into their convolutions."""
        return replace(self, network=fold_batch_norms(self.network, layers or self._traced_layers))

    def cast_weights(self, layers: Sequence[Layer]) -> Self:
        """Return a copy with bfloat16 weights in `layers`, so that autocast need not cast them at each step.

        The copy runs only under `mixed_precision`.
        """
        modules = [self.network.get_submodule(layer.name) for layer in layers if supports_bfloat16(self.device)]
        # A subclass may transform its weights first, in full precision.
        weights = [module.weight for module in modules if type(module) is nn.Conv2d or type(module) is nn.Linear]
        return replace(self, network=clone_module(self.network, bfloat16_weights=weights))


def _copy_network(module: Any, name: str, device: torch.device | str | None) -> nn.Module:
    """Return a module that a Classifier may own and alter."""
    if isinstance(module, torch.export.ExportedProgram):
        return FunctionModule.from_exported(module.module())
    if isinstance(module, torch.fx.GraphModule) and hasattr(module, "range_constraints"):
        return FunctionModule.from_exported(module)
    require(callable(module), f"module must be an nn.Module or a function; got {type(module).__name__}.")
    if not isinstance(module, nn.Module):
        return FunctionModule(module, device or "cpu")
    try:
        with enable_gradients():
            network = copy.deepcopy(module).eval()
    except (TypeError, RuntimeError) as error:
        raise FoolscopeError(
            f"{name}: the module cannot be copied ({get_first_line(error)}). Pass a function that calls it."
        ) from error
    is_quantized = any(".quantized" in type(child).__module__ for child in network.modules())
    return network if device is None or is_quantized else network.to(device)  # quantized kernels are CPU-only


def _require_running_statistics(network: nn.Module, title: str) -> None:
    for name, module in network.named_modules():
        require(
            not isinstance(module, _BATCH_NORM_TYPES) or module.running_mean is not None,
            f"{title}: layer {name} has track_running_stats=False, so each prediction depends on the rest of its "
            "batch. Give the layer running statistics.",
        )


def _fit_normalization(
    network: nn.Module, preprocessing: Preprocessing, title: str
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return a mean and std with one value for each of the network's input channels."""
    mean = preprocessing.mean
    std = preprocessing.std
    validate_normalization(title, mean, std)
    channel_counts = (getattr(module, "in_channels", None) for module in network.modules())
    greyscale = next(filter(None, channel_counts), 3) == 1
    if greyscale:
        require(len({*mean}) == len({*std}) == 1, f"{title}: takes greyscale images; give one mean and one std.")
    elif len(mean) == 1:
        greyscale = not _accepts_rgb_input(network, preprocessing.shape)
    if greyscale:
        return mean[:1], std[:1]
    return (mean * 3)[:3], (std * 3)[:3]


def _accepts_rgb_input(network: nn.Module, shape: Shape) -> bool:
    """A network with convolution modules states its channels. Any other is run to find out."""
    if any(isinstance(module, nn.Conv2d) for module in network.modules()):
        return True
    tensor = next(chain(network.parameters(), network.buffers()), torch.zeros(1))
    images = torch.zeros(_PROBE_COUNT, 3, *shape, device=tensor.device)
    try:
        with torch.no_grad():
            output = network.eval()(images.to(tensor.dtype) if tensor.is_floating_point() else images)
    except Exception:  # the user's code may raise anything
        return False
    return not isinstance(output, torch.Tensor) or len(output) == _PROBE_COUNT


def _fit_labels(labels: Sequence[str] | None, output_count: int, title: str) -> tuple[str, ...]:
    if labels is None or not len(labels):
        return get_default_labels(output_count)
    names = tuple(map(str, labels))
    if len(names) == 1:
        names = (f"not {names[0]}", *names)
    if output_count == len(names) + 1 and len(names) >= 1000 and names == get_imagenet_labels():
        names = (BACKGROUND_LABEL, *names)
    require(output_count == len(names), f"{title}: has {output_count} outputs but {len(names)} labels.")
    return names
