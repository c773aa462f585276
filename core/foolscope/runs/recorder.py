"""Recording an attack's progress events as a `Run`, complete or not."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from foolscope.attacks.base import Attack, AttackInputs
from foolscope.attacks.registry import create_attack
from foolscope.errors import FoolscopeError, require
from foolscope.models.classifier import Classifier
from foolscope.perturbation import Perturbation
from foolscope.runs.command import format_command
from foolscope.runs.schema import MAX_FRAMES, Run, RunMetadata
from foolscope.runs.scoring import EMPTY_IMAGE_RESULTS, add_predictions
from foolscope.utils.devices import describe_device, enable_gradients
from foolscope.utils.progress import DEFAULT_INTERVAL_SECONDS, ProgressEvent, Throttle, get_last_item
from foolscope.vlm.base import VisionLanguageModel

_FRAMES_PER_PHASE = 12
_CURVE_POINT_COUNT = 200
_MAX_SCORE = 1e12  # the bound of `metadata.Number`
_MAX_SETTING_LENGTH = 200


@dataclass(frozen=True)
class Progress:
    """A progress report that holds only CPU data."""

    step: ProgressEvent
    run: Run | None
    """The result if the attack stops now, without predictions; None before the first perturbation."""
    seconds_left: float | None = None
    """An estimate for the current phase, from its third step on."""


def record_attack(
    attack: Attack, inputs: AttackInputs, interval_seconds: float = DEFAULT_INTERVAL_SECONDS
) -> Iterator[Progress]:
    """Run `attack` on `inputs`, and yield a report every `interval_seconds`. The last one holds the finished run."""
    require(inputs.models, "Choose at least one model.")
    require(attack.needs == "nothing" or inputs.source is not None, f"{attack.title} needs a source photo.")
    require(attack.needs != "source and target" or inputs.target, f"{attack.title} needs a target.")
    recorder = _RunRecorder(attack, inputs)
    throttle = Throttle(interval_seconds)
    events = attack.run(inputs)
    while True:
        with enable_gradients():  # never around a yield: grad mode is thread-local, and the thread may change
            event = next(events, None)
        if event is None:
            break
        recorder.add_event(event)
        if recorder.step_count == attack.stop_after:
            break
        if throttle.should_emit(event):
            yield recorder.create_progress(complete=False)
    yield recorder.create_progress(complete=event is None)


def run_attack(attack: Attack, inputs: AttackInputs) -> Run:
    """Run `attack` on `inputs` to its end, and return the run with the predictions of `inputs.models`."""
    run = get_last_item(record_attack(attack, inputs, math.inf)).run
    if run is None:
        raise FoolscopeError(f"{attack.title} ended without yielding a perturbation.")
    return add_predictions(run, inputs.models)


def rescale_run(run: Run, eps: int) -> Run:
    """Return `run` with its perturbation scaled to `eps` levels, and without the results that this invalidates."""
    record = run.record
    if eps == record.eps:
        return run
    attack = create_attack(record.attack.kind, record.settings)
    attack = replace(attack, rescale=None if eps == attack.eps else eps)
    rescaled = replace(
        run,
        perturbation=run.perturbation.rescale_to(eps),
        generated=run.generated and run.generated.rescale_to(eps),
        frames=tuple(frame.rescale_to(eps) for frame in run.frames),
    )
    clean_verdicts = [verdict for verdict in record.verdicts if verdict.picture in ("source", "target")]
    rescaled = rescaled.with_record(
        **EMPTY_IMAGE_RESULTS | {"verdicts": clean_verdicts},
        gallery=[],
        measured=None,
        vqa_benchmarks=[],
        eps=eps,
        rescaled_from=None if attack.rescale is None else attack.eps,
        settings=_serialize_settings(attack),
    )
    return rescaled.with_record(command=format_command(rescaled))


def _serialize_settings(attack: Attack) -> dict[str, Any]:
    """Return the fields of `attack`. A subclass may have some that run.json cannot hold; those become text."""
    settings = {field.name: getattr(attack, field.name) for field in fields(attack)}
    return {
        name: value if isinstance(value, str | int | float | None) else repr(value)[:_MAX_SETTING_LENGTH]
        for name, value in settings.items()
    }


class _RunRecorder:
    """Accumulates the latest perturbation, a subsampled score curve and animation frames."""

    def __init__(self, attack: Attack, inputs: AttackInputs) -> None:
        self.step_count = 0
        self._attack = attack
        self._inputs = inputs
        self._start_time = time.monotonic()
        self._phase_start_time = self._start_time
        self._last_event = ProgressEvent("Starting", 0, 1)
        self._last_result: ProgressEvent | None = None
        self._generator_output: Perturbation | None = None
        self._frames: list[Perturbation] = []
        self._next_frame_index = 0
        self._scores: list[tuple[int, torch.Tensor | float]] = []

    def add_event(self, event: ProgressEvent) -> None:
        if event.phase != self._last_event.phase:
            self._phase_start_time = time.monotonic()
            self._next_frame_index = 0
        self._last_event = event
        if event.perturbation is None or event.metadata is None:
            return
        self._last_result = event
        self.step_count += 1
        if event.metadata.generator and not event.metadata.refined:
            self._generator_output = event.perturbation.cpu()
        stride = event.total // _CURVE_POINT_COUNT
        if event.score is not None and (len(self._scores) < 2 or event.done - self._scores[-1][0] >= stride):
            self._scores.append((event.done, event.score))
        # The square root takes more frames at the start, where the perturbation changes fastest.
        frame_index = int(_FRAMES_PER_PHASE * math.sqrt(event.done / max(event.total, 1)))
        if frame_index >= self._next_frame_index:
            self._frames.append(event.perturbation.cpu())
            self._next_frame_index = frame_index + 1

    def create_progress(self, *, complete: bool) -> Progress:
        event = self._last_event
        seconds_left = None
        if event.done > 2:
            seconds_per_step = (time.monotonic() - self._phase_start_time) / (event.done - 1)
            seconds_left = seconds_per_step * (event.total - event.done)
        return Progress(ProgressEvent(event.phase, event.done, event.total), self._create_run(complete), seconds_left)

    def _create_run(self, complete: bool) -> Run | None:
        event = self._last_result
        if not (event and event.perturbation and event.metadata):
            return None
        inputs = self._inputs
        scores = [(done, float(score)) for done, score in self._scores]
        self._scores = [*scores]  # so that each tensor costs one host sync
        settings = _serialize_settings(self._attack)
        settings |= {"stop_after": None if complete else self.step_count, "rescale": None}
        models: list[Classifier | VisionLanguageModel] = [*inputs.models, *filter(None, [inputs.judge])]
        record = RunMetadata(
            attack=event.metadata,
            settings=settings,
            models={model.name: model.weights for model in models},
            judge=inputs.judge.name if inputs.judge else None,
            generator=inputs.generator.source if inputs.generator else "none",
            eps=self._attack.eps,
            complete=complete,
            device=describe_device(inputs.models[0].device),
            seconds=round(time.monotonic() - self._start_time, 2),
            command="",
            curve=[(done, round(score, 4)) for done, score in scores if abs(score) < _MAX_SCORE],
            alignment=[] if event.alignment is None else event.alignment.nan_to_num(0, 0, 0).tolist(),
        )
        target_image = inputs.target.photo if inputs.target else None
        frames = tuple(self._frames[-MAX_FRAMES:])
        run = Run(record, event.perturbation.cpu(), inputs.source, target_image, self._generator_output, frames)
        run = run.with_record(command=format_command(run))
        return run if self._attack.rescale is None else rescale_run(run, self._attack.rescale)
