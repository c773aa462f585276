"""Loading a Classifier, with its weights, by name."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import timm
import torch
import torchvision
from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from foolscope.data.class_names import get_imagenet_labels
from foolscope.data.images import Shape
from foolscope.errors import FoolscopeError, require
from foolscope.models.classifier import Classifier
from foolscope.models.custom import load_custom_model
from foolscope.models.preprocessing import Preprocessing
from foolscope.models.registry import MODEL_FILE_SUFFIXES, MODELS, ModelSpec, is_code_reference
from foolscope.models.user_code import import_model, wrap_bare_model
from foolscope.models.vgg import with_dense_head
from foolscope.utils.devices import choose_device, enable_gradients
from foolscope.utils.hub import download_file, wrap_download_errors


def load_classifier(
    name: str | Path,
    device: torch.device | str = "auto",
    *,
    allow_code: bool = True,
    default_size: Shape | None = None,
) -> Classifier:
    """Load a classifier with its weights, which download on first use.

    Args:
        name: A built-in name, a timm name, a Hub id, the path of a description (.json) or an ONNX model (.onnx), or
            "package.module:factory", a function without arguments that returns a Classifier, module or function.
        device: "auto", "cpu", "cuda", "cuda:1" or "mps".
        allow_code: Whether `name` may be a factory. Pass False for a name from a visitor or from a file.
        default_size: The input (height, width) of a factory's bare module or an ONNX model that states none.
    """
    name = str(name)
    device = choose_device(str(device))
    with enable_gradients():
        if is_code_reference(name):
            require(allow_code, f"{name}: code is loaded only from the command line or Python.")
            return _load_from_factory(name, device, default_size)
        with wrap_download_errors(name):
            if name.lower().endswith(MODEL_FILE_SUFFIXES):
                return load_custom_model(Path(name), device, default_size)
            if name not in MODELS:
                return _load_from_hub(name, device)
            spec = MODELS[name]
            with _report_damaged_download(spec.source, spec.revision):
                network = _LOADERS[spec.library](spec).to(device)
            shape = (spec.size, spec.size)
            return Classifier(name, network, get_imagenet_labels(), spec.weights, shape, spec.mean, spec.std)


def _load_from_factory(reference: str, device: torch.device, default_size: Shape | None) -> Classifier:
    model = import_model(reference)
    if not isinstance(model, Classifier):
        return wrap_bare_model(model, reference, default_size, device)
    return replace(model, name=reference, network=model.network.to(device) if model.has_layers else model.network)


@contextmanager
def _report_damaged_download(repo: str, revision: str | None = None) -> Iterator[None]:
    """Name the cached file that safetensors could not read, which its own error does not."""
    try:
        yield
    except SafetensorError as error:
        path = try_to_load_from_cache(repo, "model.safetensors", revision=revision)
        location = Path(path).resolve() if isinstance(path, str) else "the model from the Hugging Face cache"
        raise FoolscopeError(f"{repo}: the cached weights are damaged. Delete {location} and run again.") from error


def create_empty_network(spec: ModelSpec) -> nn.Module:
    """Return the architecture of a timm or torchvision `spec`, with random weights."""
    if spec.library == "timm":
        return timm.create_model(spec.source.removeprefix("timm/"))
    architecture = spec.source.split("_Weights")[0].lower()
    options = {"googlenet": {"aux_logits": False, "init_weights": False}}.get(architecture, {})
    return torchvision.models.get_model(architecture, **options)


def _create_with_weights(spec: ModelSpec, state: dict[str, torch.Tensor]) -> nn.Module:
    with torch.device("meta"):  # skips a random initialisation that takes longer than the load
        network = create_empty_network(spec)
    # Extra keys are auxiliary heads, which only training uses.
    missing = network.load_state_dict(state, strict=False, assign=True).missing_keys
    require(not missing, f"{spec.source}: the weights lack {', '.join(missing[:3])}.")
    return with_dense_head(network)


def _load_timm(spec: ModelSpec) -> nn.Module:
    return _create_with_weights(spec, load_file(download_file(spec.source, "model.safetensors", spec.revision)))


def _load_torchvision(spec: ModelSpec) -> nn.Module:
    weights = torchvision.models.get_weight(spec.source)
    return _create_with_weights(spec, weights.get_state_dict(check_hash=True, weights_only=True))


def _load_transformers(spec: ModelSpec) -> nn.Module:
    from foolscope.models.transformers import load_image_classifier

    return load_image_classifier(spec.source, spec.revision)


def _load_zero_shot(spec: ModelSpec) -> nn.Module:
    from foolscope.models.zero_shot import load_zero_shot

    return load_zero_shot(spec)


def _load_prototype(spec: ModelSpec) -> nn.Module:
    from foolscope.models.prototypes import load_prototype_classifier

    return load_prototype_classifier(spec)


_LOADERS = {
    "timm": _load_timm,
    "torchvision": _load_torchvision,
    "transformers": _load_transformers,
    "zero-shot": _load_zero_shot,
    "prototype": _load_prototype,
}


def _load_from_hub(name: str, device: torch.device) -> Classifier:
    repo = name if "/" in name else _get_timm_repo(name)
    config_path = download_file(repo, "config.json")
    config = json.loads(config_path.read_text("utf-8"))
    weights = f"{repo}@{config_path.parent.name}"
    with _report_damaged_download(repo):
        if "pretrained_cfg" not in config:
            from foolscope.models.transformers import load_hub_classifier

            return load_hub_classifier(repo, weights, device)
        network = timm.create_model(f"hf-hub:{repo}", pretrained=True)
    preprocessing = Preprocessing.from_timm_config(timm.data.resolve_model_data_config(network))
    network = with_dense_head(network).to(device)
    return Classifier.from_network(name, network, config.get("label_names"), preprocessing, weights=weights)


def _get_timm_repo(name: str) -> str:
    require(
        timm.is_model(name),
        f"{name}: unknown model. Use one of {', '.join(MODELS)}; a timm name; a Hub id; a .json description; "
        "an .onnx file; or package.module:factory.",
    )
    config = timm.get_pretrained_cfg(name)
    if not (config and config.hf_hub_id):
        raise FoolscopeError(f"{name}: timm has no weights for it on the Hub.")
    return config.hf_hub_id
