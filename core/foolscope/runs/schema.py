"""The contents of run.json, and a run in memory."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, SerializerFunctionWrapHandler, computed_field, model_serializer, model_validator

from foolscope.constants import MAX_EPS
from foolscope.criteria import is_affirmative
from foolscope.data.images import UInt8Image
from foolscope.errors import FoolscopeError
from foolscope.metadata import AttackMetadata, Count, Fraction, FrozenModel, Number, Prediction, Text
from foolscope.perturbation import Perturbation
from foolscope.runs.model_names import remove_local_paths

FORMAT = 2
MAX_FRAMES = 40

ImageRole = Literal["source", "adversarial", "target", "generator"]
QuestionSubject = Literal["source", "target", "control"]
QuestionRole = QuestionSubject | Literal["free"]
ThreatModelName = Literal["white-box", "semi-white-box", "transfer"]


class TopKPrediction(FrozenModel):
    """One model's top five for one of the run's pictures."""

    model: Text
    picture: ImageRole
    top: Annotated[list[Prediction], Field(min_length=1, max_length=5)]


class SamplePrediction(FrozenModel):
    """The victim's label for a sample photo: clean, attacked, and under random noise."""

    sample: Text
    clean: Text
    attacked: Text
    noisy: Text


class VQAAnswer(FrozenModel):
    """P(yes) for one yes/no question, on the clean and the adversarial image."""

    role: QuestionRole
    question: Text
    clean: Fraction
    adversarial: Fraction
    paper_wording: bool = False

    @property
    def wrong_when_clean(self) -> bool:
        """Whether the answer on the clean image is already wrong, so that it says nothing about the attack."""
        return self.role != "free" and is_affirmative(self.clean) != (self.role == "source")

    @property
    def flipped(self) -> bool:
        """Whether the two images get different answers."""
        return is_affirmative(self.clean) != is_affirmative(self.adversarial)


class TextAnswer(FrozenModel):
    """The worded answers to an open question, on the clean and the adversarial image."""

    question: Text
    clean: Text
    adversarial: Text


class VQAResult(FrozenModel):
    """One vision-language model's answers."""

    judge: Text
    weights: Text
    things: dict[QuestionSubject, Text]
    answers: Annotated[list[VQAAnswer], Field(max_length=32)]
    descriptions: tuple[Text, Text] | None = None
    """Of the clean image, then the adversarial image."""
    text_answers: Annotated[list[TextAnswer], Field(max_length=8)] = []
    has_probabilities: bool = True
    """If False, the model replied with text alone, and each P(yes) is 0 or 1."""


class VQABenchmark(FrozenModel):
    """One judge's rate on `n` benchmark images that were attacked with this run's settings."""

    judge: Text
    hits: Count
    """How often it affirmed the target; for an untargeted attack, how often it denied the source."""
    clean_hits: Count
    """The same count on the clean images."""
    n: Annotated[int, Field(ge=1)]


class DistortionMetrics(FrozenModel):
    """The perturbation's L∞ norm (out of 255), PSNR and SSIM on the whole image."""

    largest: Count
    psnr: Number | None
    """None if nothing changed."""
    ssim: Number


class TransformResult(FrozenModel):
    """The first model's labels for both photos after one of `transforms.CHANNELS`."""

    clean: Prediction
    adversarial: Prediction


class ActivationShift(FrozenModel):
    """‖δ‖ / ‖x‖ at one layer's input, on the run's photo."""

    attack: Number
    noise: Number


class BenchmarkResult(FrozenModel):
    """A stored universal run's effect on the benchmark's photos."""

    hits: Count
    noise_hits: Count
    n: Annotated[int, Field(ge=1)]


class ThreatModel(NamedTuple):
    """What an attack knew of a model."""

    name: ThreatModelName
    detail: str = ""

    def __str__(self) -> str:
        return ", ".join(filter(None, self))


class RunMetadata(FrozenModel):
    """The contents of run.json. Field names are its stored keys; a new field needs a default."""

    format: int = FORMAT
    attack: AttackMetadata
    settings: Annotated[dict[Text, Text | int | float | None], Field(max_length=50)]
    """Every field of the attack's settings."""
    models: Annotated[dict[Text, Text], Field(min_length=1, max_length=16)]
    """Each model that the attack was given, with its weights."""
    judge: Text | None = None
    """Which of them is a vision-language model."""
    generator: Text = ""
    """As `--generator` names it; empty for the default."""
    eps: Annotated[int, Field(ge=0, le=MAX_EPS)]
    rescaled_from: Annotated[int, Field(ge=0, le=MAX_EPS)] | None = None
    """The ε that the perturbation was crafted at, if that is not `eps`."""
    complete: bool
    device: Text
    seconds: Annotated[float, Field(ge=0)]
    command: Text
    curve: list[tuple[Count, Number]] = []
    alignment: Annotated[list[Number], Field(max_length=5000)] = []
    verdicts: Annotated[list[TopKPrediction], Field(max_length=100)] = []
    visibility: DistortionMetrics | None = None
    survival: Annotated[dict[Text, TransformResult], Field(max_length=20)] = {}
    layer_moves: Annotated[list[ActivationShift], Field(max_length=5000)] = []
    gallery: Annotated[list[SamplePrediction], Field(max_length=100)] = []
    measured: BenchmarkResult | None = None
    interview: VQAResult | None = None
    """The first judge's answers. Read `vqa_results` for those of all judges."""
    additional_interviews: Annotated[list[VQAResult], Field(max_length=32)] = []
    vqa_benchmarks: Annotated[list[VQABenchmark], Field(max_length=32)] = []

    @model_validator(mode="after")
    def _validate_model_names(self) -> "RunMetadata":
        if not {*self.attack.seen} <= self.models.keys() or not self.classifiers:
            raise ValueError("models must hold a classifier and every name in attack.seen")
        return self

    @model_serializer(mode="wrap", when_used="json")
    def _serialize_without_local_paths(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """JSON is what gets shared. In memory, a model's name stays the path from which it loads."""
        return remove_local_paths(serialize(self))

    @computed_field  # type: ignore[prop-decorator]
    @property
    def method(self) -> str:
        return self.attack.method

    @property
    def classifiers(self) -> list[str]:
        return [name for name in self.models if name != self.judge]

    @property
    def model(self) -> str:
        """The victim, or the first surrogate that took part."""
        return next(name for name in (*self.attack.seen, *self.models) if name != self.judge)

    @property
    def vqa_results(self) -> list[VQAResult]:
        """Every judge's answers, in the order in which the judges were first asked."""
        return [self.interview, *self.additional_interviews] if self.interview else []

    def get_vqa_result(self, judge: str) -> VQAResult | None:
        """Return the answers of the judge with this stored name, or None if it was not asked."""
        return next((result for result in self.vqa_results if result.judge == judge), None)

    def get_threat_model(self, model: str, weights: str | None = None) -> ThreatModel:
        """The one rule for white-box, semi-white-box and transfer. Given `weights`, they decide and not the name."""
        seen = [name for name in self.attack.seen if (self.models[name] == weights if weights else name == model)]
        if not seen:
            return ThreatModel("transfer")
        layer_count = len(self.attack.layer_kinds)
        if seen[0] == self.model and self.attack.visible_layers < layer_count:
            return ThreatModel("semi-white-box", f"{self.attack.visible_layers} of {layer_count} layers")
        return ThreatModel("white-box")

    def top(self, picture: ImageRole, model: str | None = None) -> list[Prediction] | None:
        """Return the top five of `model` (default: the run's own) for one image, or None if it was not scored."""
        key = (picture, model or self.model)
        return next((verdict.top for verdict in self.verdicts if (verdict.picture, verdict.model) == key), None)


@dataclass(frozen=True, eq=False)
class Run:
    """A perturbation, its images and its record. `perturbation.apply` gives adversarial pixels."""

    record: RunMetadata
    perturbation: Perturbation
    source: UInt8Image | None = None
    target: UInt8Image | None = None
    generated: Perturbation | None = None
    """The generator's own result, before refinement."""
    frames: tuple[Perturbation, ...] = ()

    def __repr__(self) -> str:
        return f"Run({self.record.method!r}, model={self.record.model!r}, eps={self.record.eps})"

    def _repr_html_(self) -> str:
        from foolscope.runs.notebook import render_run_html  # it imports this module

        return render_run_html(self)

    @property
    def picture_names(self) -> list[ImageRole]:
        parts: dict[ImageRole, object] = {
            "source": self.source,
            "adversarial": self.source,
            "target": self.target,
            "generator": self.generated,
        }
        return [name for name, part in parts.items() if part is not None and self.source is not None]

    def picture(self, name: ImageRole) -> UInt8Image:
        """Return one image, uint8 of shape (3, H, W). Adversarial images are always derived from the perturbation."""
        image = self.target if name == "target" else self.source
        if image is None:
            raise FoolscopeError(f"This run has no {name!r} image; it has {self.picture_names}.")
        perturbation = {"adversarial": self.perturbation, "generator": self.generated}.get(name)
        return perturbation.apply(image) if perturbation else image

    @property
    def pictures(self) -> dict[ImageRole, UInt8Image]:
        return {name: self.picture(name) for name in self.picture_names}

    def with_record(self, **changes: object) -> "Run":
        """The same run with fields of its record replaced."""
        return replace(self, record=self.record.model_copy(update=changes))

    def with_vqa_result(self, result: VQAResult) -> "Run":
        """Return the run with `result` in place of that judge's earlier answers, or after those of the others."""
        results = {earlier.judge: earlier for earlier in self.record.vqa_results} | {result.judge: result}
        first, *others = results.values()
        return self.with_record(interview=first, additional_interviews=others)
