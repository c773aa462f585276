"""A generator on disk: safetensors, with its metadata in the header."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from foolscope.attacks.gaker.generator import PerturbationGenerator
from foolscope.attacks.gaker.guided import GuidedArchitecture, GuidedGenerator
from foolscope.attacks.gaker.one_pass import OnePassArchitecture, OnePassGenerator
from foolscope.attacks.gaker.patch_unet import PatchUNetArchitecture, PatchUNetGenerator
from foolscope.errors import create_parse_error, require, require_format
from foolscope.metadata import Origin
from foolscope.models.classifier import Classifier
from foolscope.utils.hub import download_file
from foolscope.utils.paths import CHECKPOINTS, write_atomically

FORMAT = 3
FILENAME = "generator.safetensors"
MAX_MEGABYTES = 1000

METHODS = {"guided": "GAKer-guided", "paper": "GAKer", "one-pass": "GAKer", "plus": "GAKer+", "light": "GAKer-light"}
_SHIPPED_DIRECTORY = CHECKPOINTS / "generators"
_SCALE_SUFFIX = ".int8_scale"

Architecture = Annotated[GuidedArchitecture | OnePassArchitecture | PatchUNetArchitecture, Field(discriminator="kind")]


class ValidationMetrics(BaseModel):
    """One round of the generator, white-box, on source photos held out of training."""

    samples: int
    loss: float
    known_hits: int
    known_n: int
    unknown_hits: int
    unknown_n: int


class CheckpointMetadata(BaseModel):
    format: int = FORMAT
    preset: Literal["guided", "paper", "one-pass", "plus", "light"]
    architecture: Architecture
    extractor: str
    extractor_weights: str
    teachers: dict[str, str] = {}
    """The other models in its training loss, with their weights."""
    eps: int
    known_classes: dict[int, str]
    samples_seen: NonNegativeInt = 0
    seconds: float = 0
    device: str = ""
    command: str = ""
    history: list[ValidationMetrics] = []


@dataclass(frozen=True, eq=False)
class GeneratorCheckpoint:
    generator: PerturbationGenerator
    metadata: CheckpointMetadata
    source: str = ""
    """As `--generator` names it; empty for the extractor's default."""

    @property
    def method(self) -> str:
        return METHODS[self.metadata.preset]

    @property
    def origin(self) -> Origin:
        return "paper" if self.method == "GAKer" else "ours"

    def require_extractor(self, model: Classifier) -> None:
        metadata = self.metadata
        require(
            metadata.extractor_weights == model.weights,
            f"This generator was trained for {metadata.extractor} ({metadata.extractor_weights}), "
            f"so it cannot be used with {model.name} ({model.weights}).",
        )

    def save(self, path: Path) -> None:
        """Write it atomically to the safetensors file at `path`."""
        tensors = self.generator.state_dict()
        metadata = self.metadata.model_copy(update={"format": FORMAT})
        write_tensors(path, _quantize_matrices(tensors) if self.generator.stores_int8 else tensors, metadata)


def _quantize_matrices(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    quantized = dict(tensors)
    for name, tensor in tensors.items():
        if tensor.dim() > 1:
            scale = tensor.abs().amax(tuple(range(1, tensor.dim())), keepdim=True).clamp_min(1e-12) / 127
            quantized[name] = (tensor / scale).round().to(torch.int8)
            quantized[name + _SCALE_SUFFIX] = scale
    return quantized


def _dequantize_matrices(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    weights = {name: tensor for name, tensor in tensors.items() if not name.endswith(_SCALE_SUFFIX)}
    for name, tensor in weights.items():
        scale = tensors.get(name + _SCALE_SUFFIX)
        if scale is not None and scale.shape == (*tensor.shape[:1], *[1] * (tensor.dim() - 1)):
            weights[name] = tensor * scale
    return weights


def write_tensors(path: Path, tensors: dict[str, torch.Tensor], header: BaseModel) -> None:
    cpu_tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_atomically(path, save(cpu_tensors, {"foolscope": header.model_dump_json()}))


def read_tensors[Header: BaseModel](path: Path, header_type: type[Header]) -> tuple[dict[str, torch.Tensor], Header]:
    require(path.is_file(), f"{path}: no such file.")
    require(path.stat().st_size <= MAX_MEGABYTES * 1e6, f"{path}: larger than the limit of {MAX_MEGABYTES} MB.")
    try:
        with safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get("foolscope")
            require(text, f"{path}: not a foolscope checkpoint.")
            header = json.loads(text or "")
            require_format(path, header, FORMAT)
            names = file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}
        require(all(t.isfinite().all() for t in tensors.values()), f"{path}: holds NaN or infinite weights.")
        return tensors, header_type.model_validate(_migrate_header(header))
    except (SafetensorError, ValidationError, ValueError, RecursionError) as error:
        raise create_parse_error(path, error) from error


def _migrate_header(header: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had one architecture, and so did not name it."""
    if header["format"] == 1 and isinstance(shape := header.get("architecture"), dict):
        return header | {"architecture": shape | {"kind": "one-pass"}}
    return header


def create_generator(architecture: Architecture) -> PerturbationGenerator:
    """Create a generator with random weights."""
    match architecture:
        case GuidedArchitecture():
            return GuidedGenerator(architecture)
        case OnePassArchitecture():
            return OnePassGenerator(architecture)
        case PatchUNetArchitecture():
            return PatchUNetGenerator(architecture)


def build_generator(
    source: object, architecture: Architecture, weights: dict[str, torch.Tensor]
) -> PerturbationGenerator:
    with torch.device("meta"):  # a header cannot make us allocate more than the file holds
        generator = create_generator(architecture)
    expected = {name: (tensor.shape, tensor.dtype) for name, tensor in generator.state_dict().items()}
    actual = {name: (tensor.shape, tensor.dtype) for name, tensor in weights.items()}
    require(actual == expected, f"{source}: its weights do not have the shapes that its header states.")
    generator.load_state_dict(weights, assign=True)
    return generator


def load_checkpoint(source: Path | str, device: torch.device | str = "cpu") -> GeneratorCheckpoint:
    """`source` is a file, a training folder, or a Hub repository that holds generator.safetensors."""
    path = Path(source)
    if path.is_dir():
        path /= FILENAME
    elif not path.exists() and path.suffix != ".safetensors" and str(source).count("/") == 1:
        path = download_file(str(source), FILENAME)
    weights, metadata = read_tensors(path, CheckpointMetadata)
    generator = build_generator(path, metadata.architecture, _dequantize_matrices(weights))
    return GeneratorCheckpoint(generator.eval().requires_grad_(False).to(device), metadata)


def list_shipped_generators() -> list[str]:
    """List the names that `load_generator` takes for the generators that ship with foolscope."""
    return sorted(path.stem for path in _SHIPPED_DIRECTORY.glob("*.safetensors"))


def choose_default_generator(surrogate_names: Sequence[str]) -> str | None:
    """Return "plus" if the surrogates are those that it was trained against; None means the first one's own."""
    first, *others = surrogate_names
    uses_teachers = first == "resnet50" and "siglip_b_16" in others
    return "plus" if uses_teachers and "plus" in list_shipped_generators() else None


def load_generator(model: Classifier, source: str | None = None) -> GeneratorCheckpoint | None:
    """Load a generator for the extractor `model`, on its device.

    Args:
        model: The extractor.
        source: A name from `list_shipped_generators`, anything that `load_checkpoint` takes, or "none". By default,
            the guided generator that ships for `model`, if there is one.
    """
    require(source != "light", "GAKer-light no longer ships. Omit --generator, or give the path of your own copy.")
    name = source or model.name
    is_shipped = name in list_shipped_generators()
    if source == "none" or not (source or is_shipped):
        return None
    checkpoint = load_checkpoint(_SHIPPED_DIRECTORY / f"{name}.safetensors" if is_shipped else name, model.device)
    checkpoint.require_extractor(model)
    return replace(checkpoint, source=source or "")
