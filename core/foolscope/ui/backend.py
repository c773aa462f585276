"""The server's models and long jobs. Arguments and results are CPU data, as ZeroGPU requires."""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import torch

from foolscope.attacks.base import AttackInputs
from foolscope.attacks.gaker.checkpoint import list_shipped_generators, load_checkpoint
from foolscope.attacks.registry import create_attack
from foolscope.data.class_names import get_imagenet_labels
from foolscope.data.images import UInt8Image, resize_to_fill
from foolscope.errors import FoolscopeError, require
from foolscope.evaluation.audit.auditor import Auditor
from foolscope.evaluation.audit.findings import Findings
from foolscope.evaluation.config import EvaluationConfig, PerturbationUnderTest
from foolscope.evaluation.datasets import TensorDataset
from foolscope.evaluation.evaluator import Evaluator
from foolscope.evaluation.results import Row
from foolscope.models.classifier import Classifier
from foolscope.models.registry import MODELS, get_model_title
from foolscope.runs import scoring
from foolscope.runs.examples import list_example_paths, load_example
from foolscope.runs.model_cache import ModelCache
from foolscope.runs.recorder import Progress, record_attack
from foolscope.runs.request import AttackRequest
from foolscope.runs.schema import Run
from foolscope.utils.devices import choose_device, describe_device
from foolscope.utils.progress import throttle_events
from foolscope.vlm.base import VisionLanguageModel
from foolscope.vlm.sources import get_judge_name, validate_judge_sources

DEFAULT_JUDGES = ("smolvlm", "blip")
PROGRESS_INTERVAL_SECONDS = 0.1
_BATCH_SIZE = 4
_ATTACK_TO_LABELLING_RATIO = 12  # of time: labelling live images slows an attack by at most a twelfth

type Steps = Generator[Progress, None, None]


@dataclass(frozen=True)
class EvaluationProgress(Progress):
    result: list[Row] | Findings | None = None
    """For the images scored so far."""


@dataclass(frozen=True)
class Job:
    """An attack, evaluation or audit that has not started."""

    endpoint: str
    """The Gradio endpoint through which the page starts it."""
    load_models: Callable[[], object]
    """Loads or downloads every model that `steps` needs."""
    steps: Steps


class JobExecutor(Protocol):
    """Where a job's steps are computed. `InferenceBackend` documents the methods."""

    device_name: str

    def attack(self, request: AttackRequest, other_models: Sequence[str], /) -> Steps: ...

    def evaluate(self, config: EvaluationConfig, accesses: Sequence[float], images: UInt8Image, /) -> Steps: ...

    def audit(
        self, model_name: str, eps: Sequence[int], images: dict[str, UInt8Image], labels: Sequence[int] | None, /
    ) -> Steps: ...


@dataclass(frozen=True)
class JobRunner:
    """Creates jobs whose models load in `backend` and whose steps run on `executor`."""

    backend: "InferenceBackend"
    executor: JobExecutor

    @property
    def device_name(self) -> str:
        return self.executor.device_name

    def create_attack_job(self, request: AttackRequest, other_models: Sequence[str] = ()) -> Job:
        """Return the job of `InferenceBackend.attack`."""
        endpoint = "/craft_universal" if request.attack.needs == "nothing" else "/craft_target"
        return Job(endpoint, partial(self.backend.load_inputs, request), self.executor.attack(request, other_models))

    def create_evaluation_job(self, config: EvaluationConfig, accesses: Sequence[float], images: UInt8Image) -> Job:
        """Return the job of `InferenceBackend.evaluate`."""
        load_models = partial(self.backend.load_evaluation_models, config)
        return Job("/evaluate", load_models, self.executor.evaluate(config, accesses, images))

    def create_audit_job(
        self, model_name: str, eps: Sequence[int], images: dict[str, UInt8Image], labels: Sequence[int] | None = None
    ) -> Job:
        """Return the job of `InferenceBackend.audit`."""
        load_models = partial(self.backend.get_classifier, model_name)
        return Job("/audit", load_models, self.executor.audit(model_name, eps, images, labels))


class InferenceBackend:
    """The models that visitors may use, which are only those named at launch.

    Args:
        device: "auto", or a torch device name.
        extra_models: Classifiers to offer beside the built-in ones. They load now, so mistakes surface at launch.
        generator: A generator checkpoint that replaces the shipped one for the classifier it was trained on.
        judges: The vision-language models to offer, as `--judge` takes them. The first is the default.
    """

    def __init__(
        self,
        device: str = "auto",
        *,
        extra_models: Sequence[str] = (),
        generator: str | None = None,
        judges: Sequence[str] = (),
    ) -> None:
        self.cache = ModelCache(choose_device(device))
        self.device_name = describe_device(self.cache.device)
        self.menu = {name: get_model_title(name) for name in (*MODELS, *extra_models)}
        self._judge_sources = {get_judge_name(each): each for each in validate_judge_sources(judges or DEFAULT_JUDGES)}
        self.judges = tuple(self._judge_sources)
        """Names, which never hold an address or a path."""
        self.judge = self.judges[0]
        self._labels = {name: self.cache.get_classifier(name).labels for name in extra_models}
        self.generators = {self._find_extractor(generator): generator} if generator else {}

    def _find_extractor(self, generator: str) -> str:
        metadata = load_checkpoint(generator).metadata
        for name in self._labels:
            if self.cache.get_classifier(name).weights == metadata.extractor_weights:
                return name
        require(
            metadata.extractor in MODELS,
            f"--generator {generator} was trained for {metadata.extractor}. Add that classifier with --model.",
        )
        return metadata.extractor

    def get_job_runner(self, on_cpu: bool) -> JobRunner:
        """Return the factory for a visitor's jobs. `on_cpu` matters only where the GPU is metered."""
        return JobRunner(self, self)

    def call_with_autograd[T](self, function: Callable[[], T]) -> T:
        """Return the picklable result of `function`. Outside a job, every backward pass must run through here."""
        return function()

    def get_labels(self, name: str) -> Sequence[str]:
        """Return the class names of an offered classifier, without loading it."""
        return self._labels.get(name) or get_imagenet_labels()

    def require_offered(self, names: Sequence[str], judge: str | None = None) -> None:
        """Raise `FoolscopeError` unless the classifiers `names` and the `judge` were named at launch."""
        for name in names:
            require(name in self.menu, f"{name}: this server does not offer that model. Add it with --model.")
        require(
            judge is None or judge in self.judges,
            f"{judge}: this server does not offer that vision-language model. It offers {', '.join(self.judges)}.",
        )

    def get_classifier(self, name: str) -> Classifier:
        """Return an offered classifier, loading or downloading it on first use."""
        self.require_offered([name])
        return self.cache.get_classifier(name)

    def get_vlm(self, name: str, *, download: bool = True) -> VisionLanguageModel:
        """Return the vision-language model `name`, one of `judges`."""
        self.require_offered([], name)
        return self.cache.get_vlm(self._judge_sources[name], download=download)

    def load_inputs(self, request: AttackRequest) -> AttackInputs:
        """Load the request's models. Its generator is a shipped one, or else the operator's for the first model."""
        self.require_offered(request.models, request.judge)
        generator = request.generator
        if generator not in ("none", *list_shipped_generators()):
            generator = self.generators.get(request.models[0])
        judge = request.judge and self._judge_sources[request.judge]
        return replace(request, generator=generator, judge=judge).load_inputs(self.cache)

    def load_evaluation_models(self, config: EvaluationConfig) -> None:
        """Load the models that `evaluate` needs for `config`."""
        self.load_inputs(AttackRequest.from_run(_get_only_run(config)))
        for name in config.model_names:
            self.get_classifier(name)
        for name in config.judges:
            self.get_vlm(name)

    def add_gallery(self, run: Run) -> Run:
        """Return a universal `run` with its model's predictions for every sample image."""
        model = self.get_classifier(run.record.model)
        example = f"universal_{model.name}"
        if example in list_example_paths():
            scoring.reuse_baselines(model, load_example(example))
        return scoring.add_sample_predictions(run, model)

    def attack(
        self, request: AttackRequest, other_models: Sequence[str] = (), interval: float = PROGRESS_INTERVAL_SECONDS
    ) -> Steps:
        """Run an attack. For a per-image attack, every reported run carries its first model's predictions.

        Args:
            request: The attack and its inputs.
            other_models: The classifiers that will score the result. A metered GPU does that in the same call.
            interval: Seconds between progress reports; 0 reports every step.
        """
        inputs = self.load_inputs(request)
        steps = record_attack(request.attack, inputs, interval)
        if request.attack.needs == "nothing":
            yield from steps
        else:
            yield from _add_live_predictions(steps, inputs.models[0], _ATTACK_TO_LABELLING_RATIO if interval else 0)

    def evaluate(self, config: EvaluationConfig, accesses: Sequence[float], images: UInt8Image) -> Steps:
        """Evaluate the one run in `config` on `images` (uint8, NCHW).

        A universal run's attack is first repeated with each of `accesses`, as fractions of the model's layers.
        """
        run = _get_only_run(config)
        request = AttackRequest.from_run(run)
        self.require_offered([*config.model_names, *request.models], request.judge)
        require(
            request.generator in (None, "none", *list_shipped_generators(), self.generators.get(run.record.model)),
            f"This server does not offer the run's generator, {request.generator}.",
        )
        entries = list(config.entries)
        for access in accesses:
            if access == run.record.settings.get("access"):
                continue
            attack = create_attack(request.attack.kind, run.record.settings | {"access": access})
            for progress in self.attack(replace(request, attack=attack)):
                phase = f"{progress.step.phase} at {access:.0%} access"
                yield EvaluationProgress(replace(progress.step, phase=phase), None)
            if progress.run:
                entries.append(PerturbationUnderTest.from_run(f"{access:.0%} access", progress.run))

        judge_sources = [self._judge_sources[name] for name in config.judges]
        config = replace(config, entries=entries, judges=judge_sources)
        evaluator = Evaluator(config, self.cache, TensorDataset(images, _BATCH_SIZE))
        for event in throttle_events(evaluator.iterate_events(), PROGRESS_INTERVAL_SECONDS):
            yield EvaluationProgress(event, None, result=evaluator.get_rows())
        require(not evaluator.judge_errors, " ".join(evaluator.judge_errors))

    def audit(
        self, model_name: str, eps: Sequence[int], images: dict[str, UInt8Image], labels: Sequence[int] | None = None
    ) -> Steps:
        """Audit a classifier.

        Args:
            model_name: An offered classifier.
            eps: The L∞ budgets, out of 255.
            images: uint8 CHW images of one shape, by name.
            labels: The class index of each image. Without them, the model's clean predictions are the reference.
        """
        model = self.get_classifier(model_name)
        auditor = Auditor(model, eps, labelled=labels is not None)
        names = list(images)
        classes = [-1] * len(names) if labels is None else labels
        pixels = torch.stack(list(images.values()))
        slices = [slice(start, start + _BATCH_SIZE) for start in range(0, len(names), _BATCH_SIZE)]
        batches = ((names[rows], classes[rows], resize_to_fill(pixels[rows], model.shape)) for rows in slices)
        for event in throttle_events(auditor.run(batches, len(names)), PROGRESS_INTERVAL_SECONDS):
            yield EvaluationProgress(event, None, result=auditor.findings if auditor.findings.by_class else None)


def _get_only_run(config: EvaluationConfig) -> Run:
    (entry,) = config.entries
    if entry.run is None:
        raise FoolscopeError("The server evaluates only runs, not attacks or imported perturbations.")
    return entry.run


def _add_live_predictions(steps: Iterator[Progress], model: Classifier, time_ratio: float) -> Steps:
    """Add `model`'s predictions to the reported runs, so that the page never shows an image without its label.

    After each labelled run, reports repeat that run for `time_ratio` times as long as labelling it took.
    """
    labelled_run: Run | None = None
    next_label_at = 0.0
    for progress in steps:
        run = progress.run
        started_at = time.monotonic()
        if run and (run.record.complete or started_at >= next_label_at):
            if labelled_run:  # the clean images have not changed
                verdicts = [each for each in labelled_run.record.verdicts if each.picture in ("source", "target")]
                run = run.with_record(verdicts=verdicts)
            known_count = len(run.record.verdicts)
            labelled_run = scoring.add_predictions(run, [model])
            seconds_per_image = (time.monotonic() - started_at) / (len(labelled_run.record.verdicts) - known_count)
            next_label_at = time.monotonic() + time_ratio * seconds_per_image
        yield replace(progress, run=labelled_run)
