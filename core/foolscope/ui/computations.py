"""The pieces of model work that a panel can ask for. Each is hashable, and is the key of its own result."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from foolscope import explain
from foolscope.data.images import UInt8Image
from foolscope.metadata import Prediction
from foolscope.models.classifier import Classifier
from foolscope.runs import scoring
from foolscope.runs.schema import QuestionSubject, Run, RunMetadata, VQAResult
from foolscope.runs.vqa import add_vqa_results, ask_about_images, get_default_subjects
from foolscope.ui.backend import InferenceBackend
from foolscope.ui.run_view import ResultStore, RunView, VQAOptions

WorkerKind = Literal["label", "analysis", "vlm"]
"""Each kind of worker has a thread, so that a label never waits for a heat map, nor a heat map for an answer."""

MAX_RESULTS = 24  # per store; dragging the defence slider adds three at each stop


@dataclass(frozen=True)
class Computation[T](ABC):
    """Model work whose result, of type `T`, belongs in `store`."""

    worker_kind: ClassVar[WorkerKind] = "analysis"
    store: ResultStore

    @property
    def result(self) -> T | None:
        return self.store.results.get(self)

    @property
    def error(self) -> str:
        return self.store.errors.get(self, "")

    @property
    def is_finished(self) -> bool:
        return self in self.store.results

    @property
    def is_pending(self) -> bool:
        return not self.is_finished and not self.error

    @abstractmethod
    def load_model(self, backend: InferenceBackend) -> Any:
        """Return the model that `compute` needs, downloading it if necessary."""

    @abstractmethod
    def compute(self, model: Any) -> T:
        """Do the work with `load_model`'s model. Called without the session's lock."""

    def save_result(self, result: T) -> None:
        """Store `result`, evicting the oldest beyond `MAX_RESULTS`. Called with the session's lock."""
        results = self.store.results
        results[self] = result
        if len(results) > MAX_RESULTS:
            del results[next(iter(results))]


@dataclass(frozen=True)
class ClassifyImage(Computation[Prediction]):
    """The top prediction for an image that belongs to no run yet. `store` identifies the image."""

    worker_kind = "label"
    model_name: str
    image: UInt8Image = field(compare=False)

    def load_model(self, backend: InferenceBackend) -> Classifier:
        return backend.get_classifier(self.model_name)

    def compute(self, model: Classifier) -> Prediction:
        return model.predict(self.image)[0][0]


@dataclass(frozen=True)
class ViewComputation[T](Computation[T]):
    """Work on a view's run, by default with the run's first classifier."""

    store: RunView

    def load_model(self, backend: InferenceBackend) -> Any:
        return backend.get_classifier(self.store.run.record.model)


@dataclass(frozen=True)
class ExplainRun[T](ViewComputation[T]):
    """One of `foolscope.explain`'s functions of a run and a classifier."""

    function: Callable[[Run, Classifier], T]

    def compute(self, model: Classifier) -> T:
        return self.function(self.store.run, model)


@dataclass(frozen=True)
class ApplyDefence(ViewComputation[explain.DefenceResult]):
    """The clean and adversarial images after a defence, with their labels."""

    worker_kind = "label"
    defence: str

    def compute(self, model: Classifier) -> explain.DefenceResult:
        return explain.apply_defence(self.store.run, model, self.defence)


@dataclass(frozen=True)
class MeasureDefenceCost(ViewComputation[explain.DefenceCost]):
    defence: str

    def compute(self, model: Classifier) -> explain.DefenceCost:
        return explain.measure_defence_cost(model, self.defence)


@dataclass(frozen=True)
class JudgeComputation[T](ViewComputation[T]):
    """Work with a vision-language model. `judge` is one of the backend's `judges`."""

    worker_kind = "vlm"
    judge: str

    def load_model(self, backend: InferenceBackend) -> Any:
        return backend.get_vlm(self.judge)


@dataclass(frozen=True)
class AskAfterDefence(JudgeComputation[VQAResult]):
    """The judge's sentences and answers about the clean and adversarial images after a defence."""

    defence: str
    options: VQAOptions
    defended: explain.DefenceResult = field(compare=False)

    def compute(self, model: Any) -> VQAResult:
        subjects = get_subjects(self.store.run.record, self.options)
        subjects.pop("control", None)
        return ask_about_images(model, self.defended.clean_image, self.defended.adversarial_image, subjects)


@dataclass(frozen=True)
class RecordUpdate(ViewComputation[dict[str, Any]]):
    """Work that adds to the run's record, and so to its exports.

    The result is the changed fields alone, so that workers that finish together keep each other's additions.
    """

    @abstractmethod
    def extend_run(self, run: Run, model: Any) -> Run:
        """Return `run` with the fields that this computation fills."""

    def compute(self, model: Any) -> dict[str, Any]:
        run = self.store.run
        extended = self.extend_run(run, model)
        return {name: value for name, value in extended.record if value != getattr(run.record, name)}

    def save_result(self, result: dict[str, Any]) -> None:
        self.store.run = self.store.run.with_record(**result)


@dataclass(frozen=True)
class ClassifyRun(RecordUpdate):
    """The labels of the run's images by one classifier."""

    model_name: str

    @property
    def is_finished(self) -> bool:
        return self.store.run.record.top("adversarial", self.model_name) is not None

    def load_model(self, backend: InferenceBackend) -> Classifier:
        return backend.get_classifier(self.model_name)

    def extend_run(self, run: Run, model: Classifier) -> Run:
        return scoring.add_predictions(run, [model])


@dataclass(frozen=True)
class ClassifyFirst(RecordUpdate):
    """The labels by the run's first classifier, which every other computation needs."""

    worker_kind = "label"

    @property
    def is_finished(self) -> bool:
        return self.store.is_classified

    def extend_run(self, run: Run, model: Classifier) -> Run:
        return scoring.add_predictions(run, [model])


@dataclass(frozen=True)
class MeasureDistortion(RecordUpdate):
    @property
    def is_finished(self) -> bool:
        return self.store.run.record.visibility is not None

    def extend_run(self, run: Run, model: Classifier) -> Run:
        return scoring.add_distortion_metrics(run, model)


@dataclass(frozen=True)
class ClassifySamples(RecordUpdate):
    @property
    def is_finished(self) -> bool:
        return bool(self.store.run.record.gallery)

    def load_model(self, backend: InferenceBackend) -> InferenceBackend:
        super().load_model(backend)
        return backend

    def extend_run(self, run: Run, model: InferenceBackend) -> Run:
        return model.add_gallery(run)


@dataclass(frozen=True)
class AskJudge(JudgeComputation[dict[str, Any]], RecordUpdate):
    """One judge's sentences and answers about the run's clean and adversarial images."""

    options: VQAOptions

    @property
    def answers(self) -> VQAResult | None:
        """None unless they are to the questions of `options`."""
        if self.store.answered_options.get(self.judge, VQAOptions()) != self.options:
            return None
        return self.store.run.record.get_vqa_result(self.judge)

    @property
    def is_finished(self) -> bool:
        return self.answers is not None

    def extend_run(self, run: Run, model: Any) -> Run:
        subjects = get_subjects(run.record, self.options)
        return add_vqa_results(
            run, model, subjects, question=self.options.question, paper_wording=self.options.paper_wording
        )

    def save_result(self, result: dict[str, Any]) -> None:
        super().save_result(result)
        self.store.answered_options[self.judge] = self.options


def get_subjects(record: RunMetadata, options: VQAOptions) -> dict[QuestionSubject, str]:
    """Return what to ask about: the subjects that the visitor typed, and the run's own labels for the rest."""
    return get_default_subjects(record) | dict(options.subjects)
