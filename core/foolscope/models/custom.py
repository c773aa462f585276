"""A user's own weights, from a description in JSON or from an ONNX file."""

import inspect
import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import timm
import torch
import torchvision
from pydantic import BaseModel, Field, PositiveFloat, ValidationError
from torch import nn

from foolscope.data.images import CenterCrop, Shape
from foolscope.errors import FoolscopeError, create_parse_error, require
from foolscope.models.adapters import OutputKind
from foolscope.models.checkpoints import State, read_checkpoint, select_weights
from foolscope.models.classifier import Classifier, compute_weights_hash
from foolscope.models.onnx import load_onnx_network
from foolscope.models.preprocessing import Preprocessing, find_normalization_values, to_channel_values
from foolscope.models.vgg import with_dense_head

Side = Annotated[int, Field(ge=16, le=1024)]
_IDENTITY_NORMALIZATION = {"mean": 0, "std": 1}


class CustomModelConfig(BaseModel, extra="forbid"):
    """A description of a model. Paths are relative to the description."""

    architecture: str | None = None
    weights: Path
    library: Literal["timm", "torchvision"] = "timm"
    labels: Annotated[list[str], Field(min_length=1)] | Path | None = None
    size: Side | tuple[Side, Side] | None = None
    mean: float | tuple[float] | tuple[float, float, float] | None = None
    std: PositiveFloat | tuple[PositiveFloat] | tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    crop_fraction: Annotated[float, Field(gt=0.1, le=1)] | None = None
    outputs: OutputKind | None = None
    multi_label: bool | None = None
    prefix: str | None = None


def load_custom_model(path: Path, device: torch.device, default_size: Shape | None = None) -> Classifier:
    """Load the description (.json) or ONNX model (.onnx) at `path`.

    `default_size` is the input size of an ONNX model whose graph and description state none.
    """
    require(path.is_file(), f"{path}: no such file. Give the model's path; results store only its file name.")
    config = CustomModelConfig(weights=Path(path.name)) if _is_onnx_path(path) else _read_config(path)
    labels = _read_labels(path.parent / config.labels) if isinstance(config.labels, Path) else config.labels
    weights_path = path.parent / config.weights
    network: nn.Module
    if _is_onnx_path(weights_path):
        network, shape, weights = load_onnx_network(weights_path)
        require(config.size or shape or default_size, f'{path}: the input size is dynamic; set "size".')
        preprocessing = Preprocessing().override(shape or default_size, **_IDENTITY_NORMALIZATION)
        preprocessing = preprocessing.override(config.size, config.mean, config.std)
    else:
        checkpoint = read_checkpoint(weights_path)
        preprocessing = _get_default_preprocessing(config, path).override(config.size, config.mean, config.std)
        network = _build_network(config, checkpoint, weights_path)
        preprocessing = _apply_checkpoint_normalization(preprocessing, config, checkpoint, path)
        weights = compute_weights_hash(network)
        network = with_dense_head(network).to(device)
    if config.crop_fraction:
        preprocessing = replace(preprocessing, resizer=CenterCrop(config.crop_fraction, "bilinear"))
    return Classifier.from_network(
        str(path),
        network,
        labels,
        preprocessing,
        weights=weights,
        outputs=config.outputs,
        multi_label=config.multi_label,
    )


def _is_onnx_path(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def _read_config(path: Path) -> CustomModelConfig:
    try:
        # json.loads reads the byte-order marks and UTF-16 that Windows editors write.
        return CustomModelConfig.model_validate(json.loads(path.read_bytes()))
    except (ValidationError, ValueError) as error:
        raise create_parse_error(path, error) from error


def _read_labels(path: Path) -> list[str]:
    """Read one label a line, a JSON list, or a JSON object that maps indices to labels or labels to indices."""
    require(path.is_file(), f"{path}: no such file.")
    try:
        text = path.read_text("utf-8-sig")
        labels = json.loads(text) if path.suffix.lower() == ".json" else text.strip().splitlines()
    except ValueError as error:
        raise create_parse_error(path, error) from error
    if isinstance(labels, dict):
        by_index = labels | {str(index): label for label, index in labels.items() if isinstance(index, int)}
        labels = [by_index.get(str(index)) for index in range(len(labels))]
    require(
        isinstance(labels, list) and labels and all(isinstance(label, str) and label.strip() for label in labels),
        f"{path}: must list one label for each class, from index 0 and with no gap.",
    )
    return [label.strip() for label in labels]


def _get_default_preprocessing(config: CustomModelConfig, path: Path) -> Preprocessing:
    """Return the preprocessing of the architecture's published weights."""
    architecture = config.architecture or ""
    known = (
        timm.is_model(architecture) if config.library == "timm" else architecture in torchvision.models.list_models()
    )
    require(known, f'{path}: "architecture" must name a {config.library} model; got {config.architecture!r}.')
    if config.library == "torchvision":
        weights = torchvision.models.get_model_weights(architecture).DEFAULT
        return Preprocessing.from_torchvision_transforms(weights.transforms())
    timm_config = timm.get_pretrained_cfg(architecture)
    return Preprocessing.from_timm_config(timm_config.to_dict()) if timm_config else Preprocessing()


def _apply_checkpoint_normalization(
    preprocessing: Preprocessing, config: CustomModelConfig, checkpoint: State, path: Path
) -> Preprocessing:
    """Use the mean and std that the checkpoint holds, unless the description has to choose among several."""
    saved = {name: find_normalization_values(checkpoint, name) for name in _IDENTITY_NORMALIZATION}
    is_unambiguous = all(len(candidates) == 1 for candidates in saved.values())
    if not is_unambiguous:
        require(
            not any(saved.values()) or (config.mean is not None and config.std is not None),
            f"{path}: the checkpoint holds {len(saved['mean'])} values that may be the input's mean, and "
            f'{len(saved["std"])} that may be its std; set "mean" and "std".',
        )
        return preprocessing
    for name, candidates in saved.items():
        stated = getattr(config, name)
        # The identity says that the model normalizes its own input, which is what the saved values are for.
        agrees = stated is None or any(
            torch.allclose(torch.tensor(to_channel_values(stated)), torch.tensor(to_channel_values(values)), atol=1e-3)
            for values in (candidates[0], _IDENTITY_NORMALIZATION[name])
        )
        require(agrees, f'{path}: "{name}" is {stated}, but the checkpoint holds {candidates[0]}. Remove "{name}".')
        preprocessing = preprocessing.override(**{name: candidates[0]})  # type: ignore[arg-type]
    return preprocessing


def _build_network(config: CustomModelConfig, checkpoint: State, weights_path: Path) -> nn.Module:
    """Create the architecture with the class and channel counts of the checkpoint's tensors, and load them."""
    create_model: Any = timm.create_model if config.library == "timm" else torchvision.models.get_model
    with torch.device("meta"):
        meta_network = create_model(config.architecture)
    state = select_weights(list(meta_network.state_dict()), checkpoint, weights_path, config.prefix)
    kernel_names = [name for name, value in state.items() if value.dim() > 1 and name.endswith(".weight")]
    options: dict[str, Any] = {"num_classes": len(state[kernel_names[-1]])}
    if config.size and config.library == "timm" and "img_size" in inspect.signature(type(meta_network)).parameters:
        options["img_size"] = config.size
    network = create_model(config.architecture, **options)
    first_layer = network.get_submodule(kernel_names[0].removesuffix(".weight"))
    if isinstance(first_layer, nn.Conv2d) and state[kernel_names[0]].shape[1] == 1:
        first_layer.in_channels = 1
        first_layer.weight = nn.Parameter(first_layer.weight[:, :1])
    try:
        network.load_state_dict(state, strict=False)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:300]
        raise FoolscopeError(f"{weights_path}: does not fit {config.architecture}. {cause}") from error
    return network
