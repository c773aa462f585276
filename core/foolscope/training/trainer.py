"""Training a generator: resumable, in one process or under torchrun."""

import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle
from pathlib import Path

import torch
from pydantic import BaseModel, Field

from foolscope.attacks.gaker.checkpoint import (
    FILENAME,
    FORMAT,
    Architecture,
    CheckpointMetadata,
    GeneratorCheckpoint,
    ValidationMetrics,
    build_generator,
    create_generator,
    read_tensors,
    write_tensors,
)
from foolscope.attacks.gaker.gates import GatedExtractor
from foolscope.attacks.gaker.generator import PerturbationGenerator, SelfTrainingGenerator
from foolscope.attacks.gaker.patch_unet import PatchUNetGenerator
from foolscope.attacks.optim.parameterization import PerturbationParameterization
from foolscope.criteria import is_adversarial
from foolscope.data.images import UInt8Image, load_photo, to_float_batch
from foolscope.data.loader import load_image_batches
from foolscope.errors import require
from foolscope.models.classifier import Classifier
from foolscope.models.features import FeatureExtractor
from foolscope.models.registry import get_public_model_name
from foolscope.perturbation import Perturbation
from foolscope.training.config import TrainingConfig
from foolscope.training.dataset import (
    TargetSplit,
    TrainingDataset,
    choose_targets,
    compute_dataset_digest,
    split_sources,
)
from foolscope.training.one_pass import OnePassObjective
from foolscope.training.optimizer import STATE_PREFIXES, ScheduledOptimizer
from foolscope.training.streaming import StreamingObjective, create_target_batch
from foolscope.utils.devices import describe_device
from foolscope.utils.distributed import DistributedContext
from foolscope.utils.paths import validate_output_path
from foolscope.utils.progress import ProgressEvent

STATE_FILENAME = "training.safetensors"
SAVE_INTERVAL_SECONDS = 300
_STOP_CHECK_STEPS = 20  # several processes must agree to stop, which costs a synchronization
_OLDEST_RESUMABLE_FORMAT = 2


class TrainingState(BaseModel, validate_by_name=True, serialize_by_alias=True):
    """The header of training.safetensors."""

    format: int = FORMAT
    config: TrainingConfig = Field(alias="plan")
    metadata: CheckpointMetadata = Field(alias="provenance")
    targets: TargetSplit
    dataset_digest: str = Field(alias="photos")
    step: int = 0


class _FormatHeader(BaseModel):
    format: int


def train_generator(
    config: TrainingConfig,
    model: Classifier,
    output_directory: Path,
    *,
    teachers: Sequence[Classifier] = (),
    distributed: DistributedContext | None = None,
    start_from: GeneratorCheckpoint | None = None,
    should_stop: Callable[[], bool] = lambda: False,
    warn: Callable[[str], None] = lambda _: None,
    command: str = "",
) -> Iterator[ProgressEvent]:
    """Train a generator, or resume the run in `output_directory`. It saves periodically and when it ends.

    Args:
        config: The run's settings.
        model: The extractor.
        output_directory: Receives generator.safetensors and training.safetensors.
        teachers: The models that `config.teachers` names.
        distributed: By default, one process on the extractor's device.
        start_from: A checkpoint whose weights initialize a new run.
        should_stop: Polled after each step; True saves and stops.
        warn: Receives a message for each unreadable image.
        command: Recorded in the checkpoint.
    """
    distributed = distributed or DistributedContext(model.device)
    recipe = config.recipe
    require(recipe.batch % distributed.size == 0, f"batch={recipe.batch} is not a multiple of {distributed.size}.")
    _validate_teachers(config, model, teachers)
    sources, held_out = split_sources(config)
    if all(distributed.gather((output_directory / STATE_FILENAME).exists())):
        trainer = _resume_trainer(output_directory, config, model, distributed)
    else:
        validate_output_path(output_directory)
        targets = yield from choose_targets(config, FeatureExtractor(model), distributed, warn)
        metadata = _create_metadata(config, [model, *teachers], targets, distributed, command)
        trainer = _create_trainer(config, model, metadata, targets, distributed, start_from)
    batches = list(load_image_batches(held_out, model.shape, len(held_out), model.device, warn))
    require(batches, f"{config.sources}: none of its held-out images can be read.")
    _, validation_sources = batches[0]

    state = trainer.state
    steps = range(state.step, math.ceil(recipe.samples / recipe.batch))
    losses = []
    saved_at = time.monotonic()
    for step_losses in trainer.create_objective(sources, teachers).iterate_steps(steps):
        losses.append(trainer.apply_step(step_losses))
        yield ProgressEvent("Training", state.step, steps.stop, losses[-1])
        polls = distributed.size == 1 or state.step % _STOP_CHECK_STEPS == 0
        stops = state.step == steps.stop or (polls and any(distributed.gather(should_stop())))
        if distributed.is_main_process and (stops or time.monotonic() - saved_at > SAVE_INTERVAL_SECONDS):
            state.metadata.seconds += time.monotonic() - saved_at
            trainer.record_validation(validation_sources, float(torch.stack(losses).mean()))
            trainer.save_state(output_directory)
            losses = []
            saved_at = time.monotonic()
        if stops:
            return


class Trainer:
    """A generator with its optimizer and training state."""

    def __init__(
        self, state: TrainingState, generator: PerturbationGenerator, model: Classifier, distributed: DistributedContext
    ) -> None:
        self.state = state
        self.model = model
        self.distributed = distributed
        self.generator = generator.to(distributed.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.optimizer = ScheduledOptimizer(generator, state.config.recipe, distributed)

    def create_objective(
        self, sources: list[Path], teachers: Sequence[Classifier]
    ) -> OnePassObjective | StreamingObjective:
        """Create what computes the gradients, from the source images at `sources`."""
        state = self.state
        generator: PatchUNetGenerator | SelfTrainingGenerator = self.generator
        if isinstance(generator, PatchUNetGenerator):
            models = [self.model, *teachers]
            return OnePassObjective(generator, models, state.config, sources, state.targets, self.distributed)
        dataset = TrainingDataset(state.config, sources, state.targets, self.model, self.distributed)
        return StreamingObjective(generator, self.model, dataset)

    def apply_step(self, losses: Iterator[torch.Tensor]) -> torch.Tensor:
        """Update the parameters at each of one batch's `losses`, and return the first."""
        batch_size = self.state.config.recipe.batch
        self.state.step += 1
        self.state.metadata.samples_seen += batch_size
        applied = []
        for loss in losses:
            self.optimizer.step(self.state.step * batch_size)
            applied.append(loss)
        return applied[0]

    def record_validation(self, sources: UInt8Image, loss: float) -> None:
        """Append the targeted success on held-out `sources`, and the mean training `loss`, to the history."""
        self.generator.requires_grad_(False)
        known = self._attack_sources(sources, self.state.targets.known)
        unknown = self._attack_sources(sources, self.state.targets.unknown)
        self.generator.requires_grad_(True)
        metrics = ValidationMetrics(
            samples=self.state.metadata.samples_seen,
            loss=loss,
            known_hits=sum(known),
            known_n=len(known),
            unknown_hits=sum(unknown),
            unknown_n=len(unknown),
        )
        self.state.metadata.history.append(metrics)

    def _attack_sources(self, sources: UInt8Image, targets: dict[int, list[Path]]) -> list[bool]:
        if not targets:
            return []
        rng = random.Random(0)
        classes = [index for index, _ in zip(cycle(rng.sample(list(targets), len(targets))), sources, strict=False)]
        images = torch.stack([load_photo(targets[index][0], size=self.model.shape) for index in classes])
        extractor = self.generator.create_extractor(self.model)
        target_batch = create_target_batch(extractor, images, torch.tensor(classes))
        eps = self.state.config.eps
        parameterization = PerturbationParameterization(to_float_batch(sources, self.model.device), eps)
        (deltas,) = self.generator.generate_rounds(extractor, parameterization, target_batch, 1, rng)
        pairs = zip(deltas, sources, strict=True)
        adversarial = torch.stack([Perturbation.from_unit(delta, eps).apply(source) for delta, source in pairs])
        return is_adversarial(self.model.compute_logits(adversarial).argmax(1), target=torch.tensor(classes)).tolist()

    def save_state(self, directory: Path) -> None:
        """Write the training state, then the generator."""
        tensors = self.generator.state_dict()
        is_finite = all(tensor.isfinite().all() for tensor in tensors.values())
        require(is_finite, f"Training diverged; {directory} keeps the last finite checkpoint.")
        write_tensors(directory / STATE_FILENAME, tensors | self.optimizer.get_state(), self.state)
        GeneratorCheckpoint(self.generator, self.state.metadata).save(directory / FILENAME)


def _validate_teachers(config: TrainingConfig, model: Classifier, teachers: Sequence[Classifier]) -> None:
    require(config.preset == "plus" or not teachers, f"--teacher requires --preset plus; got {config.preset}.")
    for teacher in teachers:
        require(teacher.labels == model.labels, f"--teacher {teacher.name} must have the classes of {model.name}.")


def _fit_architecture(config: TrainingConfig, model: Classifier) -> Architecture:
    """Set the sizes that depend on the extractor."""
    extractor = GatedExtractor(model)
    output = extractor.read(torch.zeros(3, *model.shape, dtype=torch.uint8))
    sizes = {
        "features": output.features.shape[1],
        "gates": extractor.widths,
        "image_size": 32 * math.ceil(max(model.shape) / 32),
    }
    if config.preset == "plus":
        require(output.parts is not None, f"--preset plus requires a convolutional extractor; got {model.name}.")
        sizes["class_count"] = len(model.labels)
        sizes["map_channels"] = output.parts.shape[1] if output.parts is not None else 0
    architecture = config.recipe.architecture
    return architecture.model_copy(update={name: size for name, size in sizes.items() if hasattr(architecture, name)})


def _create_metadata(
    config: TrainingConfig,
    models: Sequence[Classifier],
    targets: TargetSplit,
    distributed: DistributedContext,
    command: str,
) -> CheckpointMetadata:
    model, *teachers = models
    device = describe_device(distributed.device)
    return CheckpointMetadata(
        preset=config.preset,
        architecture=_fit_architecture(config, model),
        extractor=get_public_model_name(model.name),
        extractor_weights=model.weights,
        teachers={get_public_model_name(teacher.name): teacher.weights for teacher in teachers},
        eps=config.eps,
        known_classes={index: model.labels[index] for index in targets.known},
        device=f"{distributed.size} × {device}" if distributed.size > 1 else device,
        command=command,
    )


def _create_trainer(
    config: TrainingConfig,
    model: Classifier,
    metadata: CheckpointMetadata,
    targets: TargetSplit,
    distributed: DistributedContext,
    start_from: GeneratorCheckpoint | None,
) -> Trainer:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        generator = create_generator(metadata.architecture)
    if start_from:
        start_from.require_extractor(model)
        previous = start_from.metadata
        weights = start_from.generator.state_dict()
        shapes = {name: tensor.shape for name, tensor in generator.state_dict().items()}
        is_compatible = all(shapes.get(name) == tensor.shape for name, tensor in weights.items())
        require(is_compatible, f"--start-from has preset {previous.preset}, which does not fit {config.preset}.")
        generator.load_state_dict(weights, strict=False)  # "plus" adds parameters to "one-pass"
        metadata.samples_seen = previous.samples_seen
        metadata.seconds = previous.seconds
        metadata.known_classes |= previous.known_classes
        metadata.teachers |= previous.teachers
        metadata.history = list(previous.history)
        unknown = {index: paths for index, paths in targets.unknown.items() if index not in previous.known_classes}
        targets = TargetSplit(known=targets.known, unknown=unknown)
    state = TrainingState(plan=config, provenance=metadata, targets=targets, photos=compute_dataset_digest(config))
    return Trainer(state, generator, model, distributed)


def _flatten_config(config: TrainingConfig) -> dict[str, object]:
    return vars(config) | vars(config.recipe) | {"recipe": None}


def _resume_trainer(
    directory: Path, config: TrainingConfig, model: Classifier, distributed: DistributedContext
) -> Trainer:
    path = directory / STATE_FILENAME
    require(
        read_tensors(path, _FormatHeader)[1].format >= _OLDEST_RESUMABLE_FORMAT,
        f"{directory}: an earlier release trained it. Continue in a new directory, with --start-from {directory}.",
    )
    tensors, state = read_tensors(path, TrainingState)
    requested = _flatten_config(config)
    changed = [
        f"{name} was {value}" for name, value in _flatten_config(state.config).items() if requested[name] != value
    ]
    require(not changed, f"{directory}: holds a run with other settings ({'; '.join(changed)}).")
    same_images = state.dataset_digest == compute_dataset_digest(config)
    require(same_images, f"{directory}: photos were added or removed since this run began.")
    weights = {key: tensor for key, tensor in tensors.items() if not key.startswith(STATE_PREFIXES)}
    generator = build_generator(path, state.metadata.architecture, weights)
    checkpoint = GeneratorCheckpoint(generator, state.metadata)
    checkpoint.require_extractor(model)
    if distributed.is_main_process:  # a kill between the two files of a save leaves the generator stale or missing
        checkpoint.save(directory / FILENAME)
    trainer = Trainer(state, generator, model, distributed)
    trainer.optimizer.load_state(tensors)
    return trainer
