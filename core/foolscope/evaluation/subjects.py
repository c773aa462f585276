"""The things that an evaluation measures. Each turns a batch of images into trials."""

import hashlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Any

import torch

from foolscope.attacks.base import Attack, AttackInputs, Target
from foolscope.data.images import Shape, UInt8Image, get_image_shape
from foolscope.data.samples import load_samples
from foolscope.errors import FoolscopeError, require
from foolscope.evaluation.config import PerturbationUnderTest
from foolscope.evaluation.datasets import ImageBatch
from foolscope.evaluation.targets import TargetClass, TargetSampler
from foolscope.evaluation.trials import Condition, Trial
from foolscope.models.classifier import Classifier
from foolscope.perturbation import Perturbation
from foolscope.runs.loading import get_model_identities
from foolscope.runs.model_cache import ModelCache
from foolscope.runs.naming import format_method_name
from foolscope.runs.recorder import record_attack, run_attack
from foolscope.runs.request import AttackRequest
from foolscope.runs.schema import Run, RunMetadata
from foolscope.vlm.nouns import Label


class Subject(ABC):
    """An attack or perturbation under test.

    Attributes:
        shape: The height and width at which it takes images, so that its whole ε reaches the model.
        identity: A value whose `repr` changes with anything that changes its perturbations.
    """

    shape: Shape
    identity: object

    @abstractmethod
    def generate_trials(self, batch: ImageBatch) -> Iterator[Trial | None]:
        """Yield the trials on `batch`, and None wherever a long computation may be stopped."""


class UniversalPerturbation(Subject):
    """One perturbation, applied to every image."""

    def __init__(self, entry: PerturbationUnderTest) -> None:
        self._perturbation = entry.perturbation
        self._condition = (
            Condition.from_record(entry.name, entry.run.record) if entry.run else Condition(name=entry.name)
        )
        self._targets = _list_targets(entry.run) if entry.run else []
        self.shape = entry.perturbation.shape
        self.identity = _get_entry_identity(entry)

    def generate_trials(self, batch: ImageBatch) -> Iterator[Trial]:
        yield Trial(self._condition, batch, batch.images[self.shape], (self._perturbation,), self._targets)


class RepeatedRun(Subject):
    """The attack of a per-image run, repeated on every image with the run's settings, models and target."""

    def __init__(
        self, name: str, run: Run, cache: ModelCache, loaded_models: Sequence[Classifier], generator: str | None = None
    ) -> None:
        request = AttackRequest.from_run(run)
        # run.json names a user's model without its directory, so a loaded model is matched by its weights.
        names_by_weights = {model.weights: model.name for model in loaded_models}
        request = replace(
            request, models=[names_by_weights.get(run.record.models[stored], stored) for stored in request.models]
        )
        metadata = run.record.attack
        require(
            run.record.complete or request.attack.stop_after,
            f"{name}: was stopped at an unknown step, so it cannot be repeated.",
        )
        request = replace(request, generator=(generator or request.generator) if metadata.generator else "none")
        self._attack = request.attack
        self._inputs = request.load_inputs(cache)
        checkpoint = self._inputs.generator
        require(
            metadata.generator_samples == (checkpoint.metadata.samples_seen if checkpoint else 0),
            f"{name}: was made with another generator. Give that one with --generator.",
        )
        self._condition = Condition.from_record(name, run.record)
        self._targets = _list_targets(run)
        self.shape = self._inputs.models[0].shape
        self.identity = (
            _get_entry_identity(PerturbationUnderTest.from_run(name, run)),
            get_model_identities(self._inputs),
        )

    def generate_trials(self, batch: ImageBatch) -> Iterator[Trial | None]:
        images = batch.images[self.shape]
        perturbations = []
        for image in images:
            for progress in record_attack(self._attack, replace(self._inputs, source=image)):
                run = progress.run
                yield None
            if run is None:
                raise FoolscopeError(f"{self._condition.name}: its attack produced no perturbation.")
            perturbations.append(run.perturbation)
        yield Trial(self._condition, batch, images, tuple(perturbations), self._targets)


class BatchedAttack(Subject):
    """A per-image attack, called on each batch.

    With a `sampler`, each image gets a target of its own: for a generator without refinement, one from the classes that
    it was trained on and one from the others. Without, the attack moves each image away from its true class if that
    is known, and otherwise from the surrogate's prediction.
    """

    def __init__(self, name: str, request: AttackRequest, cache: ModelCache, sampler: TargetSampler | None) -> None:
        self._attack = request.attack
        self._sampler = sampler
        if self._attack.needs == "source and target":
            require(sampler, f"{name}: needs targets, a directory of target images.")
            source, target_image, *_ = load_samples().values()
            request = replace(request, source=source, target=Target(target_image))
        self._inputs = request.load_inputs(cache)
        record = _describe_attack(self._attack, self._inputs)
        self._condition = replace(
            Condition.from_record(name, record),
            method=", ".join([format_method_name(record), *_list_custom_settings(self._attack)]),
            target="",
            shares_baselines=sampler is None,
        )
        checkpoint = self._inputs.generator
        known_classes = checkpoint.metadata.known_classes if checkpoint and self._condition.target_classes else None
        self._class_groups = sampler.group_classes(known_classes) if sampler else {}
        self.shape = self._inputs.models[0].shape
        self.identity = name, self._attack, get_model_identities(self._inputs), sampler and sampler.identity

    def generate_trials(self, batch: ImageBatch) -> Iterator[Trial]:
        surrogate = self._inputs.models[0]
        images = batch.images[self.shape]
        true_classes = batch.resolve_labels(surrogate)
        if self._sampler is None:
            unlabelled = true_classes < 0
            if unlabelled.any():
                true_classes[unlabelled] = surrogate.compute_logits(images[unlabelled]).argmax(1)
            yield Trial(self._condition, batch, images, self._compute_perturbations(images, labels=true_classes))
            return
        for group_name, group in self._class_groups.items():
            target_images, classes = self._sampler.draw_targets(
                group, batch.indices, true_classes.tolist(), self._attack.seed
            )
            perturbations = self._compute_perturbations(
                images, targets=target_images.to(surrogate.device) / 255, target_classes=classes
            )
            targets = [
                TargetClass(Label(surrogate.labels[index], index), image)
                for index, image in zip(classes, target_images, strict=True)
            ]
            yield Trial(replace(self._condition, target_classes=group_name), batch, images, perturbations, targets)

    def _compute_perturbations(self, images: UInt8Image, **arguments: Any) -> tuple[Perturbation, ...]:
        attack = self._attack
        models = list(self._inputs.models)
        clean = images.to(models[0].device) / 255
        # An attack that stops at its first success is weaker on other models and under defences.
        adversarial = attack(models, clean, early_stop=False, generator=self._inputs.generator or "none", **arguments)
        deltas = ((adversarial - clean) * 255).round().to(torch.int8).cpu()
        return tuple(Perturbation(delta, attack.eps if attack.rescale is None else attack.rescale) for delta in deltas)


def _describe_attack(attack: Attack, inputs: AttackInputs) -> RunMetadata:
    """Return the metadata that a run of `attack` would have."""
    settings: dict[str, Any] = {
        name: value for name, value in vars(attack).items() if isinstance(value, str | int | float)
    }
    if inputs.target:
        # The method's name and the weights that it uses depend on the generator, so one step is run to read them.
        record = run_attack(replace(attack, steps=0 if attack.steps == 0 else 1), inputs).record
        return record.model_copy(update={"settings": settings})
    return RunMetadata(
        attack=attack.create_metadata(inputs.models),
        settings=settings,
        models={model.name: model.weights for model in inputs.models},
        eps=attack.eps if attack.rescale is None else attack.rescale,
        rescaled_from=attack.eps,
        complete=attack.stop_after is None,
        device="",
        seconds=0,
        command="",
    )


def _list_custom_settings(attack: Attack) -> list[str]:
    """Return "name=value" for each scalar field that a user's subclass adds and that is not at its default."""
    if attack.origin != "custom":
        return []
    base_names = {field.name for field in fields(Attack)}
    return [
        f"{field.name}={value}"
        for field in fields(attack)
        if field.name not in base_names
        and isinstance(value := getattr(attack, field.name), str | int | float)
        and value != field.default
    ]


def _list_targets(run: Run) -> list[TargetClass]:
    target = TargetClass.from_run(run)
    return [target] if target else []


def _get_entry_identity(entry: PerturbationUnderTest) -> object:
    digest = hashlib.sha256(entry.perturbation.values.cpu().numpy().tobytes()).hexdigest()
    return entry.name, digest, entry.run and entry.run.record.model_dump_json()


def create_source_trials(runs: Sequence[tuple[str, Run]]) -> list[Trial]:
    """Return a trial for each named per-image run, on its own source image.

    Finished runs of one attack are a sample of it, and share their rows. A stopped run has rows of its own.
    """
    groups: defaultdict[object, list[tuple[str, Run]]] = defaultdict(list)
    for name, run in runs:
        groups[_get_pooling_key(run.record) if run.record.complete else name].append((name, run))
    trials = []
    for members in groups.values():
        for name, run in members:
            condition = replace(Condition.from_record(name, run.record), shares_baselines=False)
            if len(members) > 1:
                pooled_name = f"{members[0][0]} and {len(members) - 1} more"
                condition = replace(condition, name=pooled_name, target="", seed=None)
            images = run.picture("source")[None]
            batch = ImageBatch({get_image_shape(images): images}, [()], [0])
            trials.append(Trial(condition, batch, images, (run.perturbation,), _list_targets(run)))
    return trials


def _get_pooling_key(record: RunMetadata) -> object:
    settings = sorted((name, str(value)) for name, value in record.settings.items() if name != "seed")
    return (
        format_method_name(record),
        *record.attack.seen,
        *settings,
        *record.models.values(),
        record.generator,
        record.attack.target is None,
    )
