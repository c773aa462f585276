"""The results of an audit, for each image and in total."""

import html
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from statistics import median
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel

from foolscope.attacks.audit.diagnostics import SYMPTOM_DESCRIPTIONS, Symptom
from foolscope.constants import MAX_EPS
from foolscope.evaluation.table import ResultTable
from foolscope.metrics import compute_wilson_interval

if TYPE_CHECKING:
    import pandas  # type: ignore[import-untyped]

    from foolscope.evaluation.audit.baseline import Comparison

Status = Literal["conclusive", "inconclusive"]

MAX_EXAMPLES = 12
ADAPTIVE_ATTACK = "per-photo"
BASELINE_ATTACKS = ("noise", "universal")
_ATTACK_TITLES = {
    "clean": "Clean",
    "noise": "Random noise",
    "universal": "Universal",
    ADAPTIVE_ATTACK: "Per-photo attack",
}
_TOLERATED_FRACTION = 0.05  # of the images may be unresolved; a gate counts those as wrong
_MIN_IMAGES_FOR_LABEL_CHECKS = 10
_CHANCE_FACTOR = 1.15


class AdversarialExample(BaseModel):
    """One broken image for the report. `clean` and `adversarial` are PNG data URLs."""

    photo: str
    truth: str
    label: str
    eps: int
    attack: str
    clean: str
    adversarial: str


class SampleResult(BaseModel):
    """The audit result for one labelled image."""

    photo: str
    digest: str
    """A hash of the image, which pairs it with the same image in another audit."""
    truth: str
    prediction: str
    label_offset: int = 0
    """The index of the clean prediction minus that of the label."""
    correct: list[float] = []
    """For each of the audit's checks, the fraction of draws that were correct: 0 or 1 for a deterministic model."""
    broken_by: str | None = None
    """The attack that first made most draws wrong."""
    broken_at: int | None = None
    breaking_eps: float | None = None
    """An upper bound, in levels. 0 if the clean image is misclassified, and None if it withstands `MAX_EPS`."""
    unresolved: bool = False
    """Whether it counts as robust although no attack could test it properly."""
    unbreakable: bool = False
    """Whether it withstood an unbounded attack."""
    symptoms: list[Symptom] = []


@dataclass(frozen=True)
class AuditRow:
    """How many of `n` images a model classifies correctly under one attack."""

    attack: str
    """"clean", "noise", "universal", "per-photo", or the title of a user's attack."""
    eps: int
    access: float | None = None
    correct: float = 0
    """For a randomized model, the expectation over its draws."""
    n: int = 0
    skipped: int = 0
    """The number of files that could not be read."""
    summary: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """Columns that describe the whole audit, so that no exported row is read without its status."""

    @property
    def accuracy(self) -> float:
        return self.correct / max(self.n, 1)

    @property
    def title(self) -> str:
        title = _ATTACK_TITLES.get(self.attack, self.attack)
        return f"{title}, {self.access:.0%} access" if self.access else title

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval of `accuracy`."""
        return compute_wilson_interval(self.correct, self.n)  # type: ignore[arg-type, unused-ignore]

    def as_dict(self) -> dict[str, Any]:
        """Return the values for CSV and JSON, by column name."""
        low, high = self.interval
        counts = {name: getattr(self, name) for name in ("attack", "eps", "access", "correct", "n", "skipped")}
        return (
            counts | {"accuracy": round(self.accuracy, 4), "low": round(low, 4), "high": round(high, 4)} | self.summary
        )

    def format_cells(self) -> dict[str, str]:
        """Return the text for readers, by column title."""
        low, high = self.interval
        measure = self.summary.get("measure", "accuracy")
        return {
            "Attack": self.title,
            "ε": str(self.eps),
            "Correct" if measure == "accuracy" else "Unchanged": f"{self.correct:g} of {self.n}",
            f"{measure.capitalize()} (95% interval)": f"{self.accuracy:.1%} ({100 * low:.0f}–{100 * high:.0f})",
        }


def sum_correct(samples: list[SampleResult], check_index: int) -> float:
    """Return the expected number of `samples` that are correct under one check, as an int if it is whole."""
    total = round(sum(sample.correct[check_index] for sample in samples), 1)
    return int(total) if total == int(total) else total


@dataclass(repr=False)
class Findings:
    """The result of an audit. `rows` has the counts, `worst` the lowest, and `status` whether to rely on them."""

    model: str
    weights: str
    checks: list[AuditRow]
    """The attacks, without counts, in the order of `SampleResult.correct`."""
    labelled: bool
    """If False, the model's prediction for each clean image is the reference, and accuracy is called consistency."""
    class_count: int = 0
    defence: str | None = None
    preprocessing: str = ""
    samples: list[SampleResult] = field(default_factory=list)
    failures: list[AdversarialExample] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    data_problems: list[str] = field(default_factory=list)
    """Reasons for an inconclusive result that lie in the labels or the baseline."""
    notes: list[str] = field(default_factory=list)
    comparisons: "ResultTable[Comparison]" = field(default_factory=ResultTable)
    """The paired differences from a baseline, if one was given."""

    def merge(self, other: "Findings") -> None:
        """Add the images of `other`, another process's shard of the same audit."""
        self.samples += other.samples
        self.skipped += other.skipped
        self.failures = (self.failures + other.failures)[:MAX_EXAMPLES]

    @property
    def measure(self) -> str:
        return "accuracy" if self.labelled else "consistency"

    @property
    def by_class(self) -> dict[str, list[SampleResult]]:
        """The samples of each true class."""
        groups = defaultdict(list)
        for sample in self.samples:
            groups[sample.truth].append(sample)
        return dict(groups)

    @property
    def rows(self) -> ResultTable[AuditRow]:
        median_eps = self.median_eps
        summary = {
            "measure": self.measure,
            "median_eps": median_eps if median_eps != math.inf else None,
            "status": self.status,
            "reason": " ".join(self.inconclusive_reasons),
            "diagnosis": self.diagnosis,
        }
        counts = {"n": len(self.samples), "skipped": len(self.skipped), "summary": summary}
        return ResultTable(
            replace(check, correct=sum_correct(self.samples, index), **counts)  # type: ignore[arg-type]
            for index, check in enumerate(self.checks)
        )

    @property
    def worst(self) -> AuditRow:
        """The adaptive attack's lowest row, at the smallest ε among equals. It includes every other attack."""
        return min((row for row in self.rows if row.attack == ADAPTIVE_ATTACK), key=lambda row: (row.correct, row.eps))

    @property
    def unresolved_count(self) -> int:
        return sum(sample.unresolved for sample in self.samples)

    @property
    def breaking_eps(self) -> list[float]:
        """The breaking ε of every image, in ascending order; infinite for those that withstand `MAX_EPS`."""
        return sorted(math.inf if sample.breaking_eps is None else sample.breaking_eps for sample in self.samples)

    @property
    def median_eps(self) -> float | None:
        """The median ε, in levels, that breaks a correctly classified image. None if there is no such image."""
        values = [eps for eps in self.breaking_eps if eps > 0]
        return round(median(values), 4) if values else None

    @property
    def curve(self) -> list[tuple[float, float]]:
        """Accuracy against ε, as (ε in levels, accuracy from that ε on), at 0 and wherever it falls."""
        values = self.breaking_eps
        falls = {eps: 1 - (index + 1) / len(values) for index, eps in enumerate(values) if eps < math.inf}
        return list(({0.0: 1.0} | falls).items())

    @property
    def attack_counts(self) -> dict[str, int]:
        """The number of images that each attack broke, most first."""
        return dict(Counter(sample.broken_by for sample in self.samples if sample.broken_by).most_common())

    @property
    def diagnosis(self) -> str:
        """What the tests of the model's gradient found, or "" if it is healthy."""
        symptoms = {symptom for sample in self.samples for symptom in sample.symptoms}
        sentences = []
        if "randomized" in symptoms:
            sentences.append("The model is random, so each image is scored by its expectation over draws.")
        masking = [text for symptom, text in SYMPTOM_DESCRIPTIONS.items() if symptom in symptoms - {"randomized"}]
        if masking:
            sentences.append(f"The model's gradients are masked: {'; '.join(masking)}. The audit adapted its attacks.")
        return " ".join(sentences)

    @property
    def inconclusive_reasons(self) -> list[str]:
        reasons = self.data_problems + self._find_label_problems()
        tolerated_count = _TOLERATED_FRACTION * len(self.samples)
        if self.unresolved_count > tolerated_count:
            reasons.append(
                f"No attack could properly test {self.unresolved_count} of the images that count as robust, because "
                "the gradients are masked and the scores did not respond or the black-box search did not settle. "
                "Give a differentiable surrogate, more queries, or a model that returns its scores."
            )
        baseline_count = sum(self.attack_counts.get(name, 0) for name in BASELINE_ATTACKS)
        if baseline_count > max(1, tolerated_count):
            reasons.append(
                f"Noise or a universal pattern broke {baseline_count} images that the adaptive attack did not, which "
                "is a sign of masked gradients."
            )
        if any(sample.unbreakable for sample in self.samples):
            reasons.append(
                "An image withstood an unbounded attack, so the model's output is constant or its gradients are masked."
            )
        return reasons

    def _find_label_problems(self) -> list[str]:
        count = len(self.samples)
        if not self.labelled or count < _MIN_IMAGES_FOR_LABEL_CHECKS:
            return []
        offsets = Counter(sample.label_offset for sample in self.samples)
        is_varied = len({sample.prediction for sample in self.samples}) > 1
        for offset, cause in ((-1, "be counted from 1"), (1, "omit the model's class 0")):
            if self.class_count > 2 and offsets[offset] > max(offsets[0], count / 2):
                return [
                    f"{offsets[offset]} of {count} labels are off by one, so they seem to {cause}; "
                    f"set first_index to {-offset} (--first-index)."
                ]
        advice = "Check the labels, their order, and the model's size, mean and std."
        if not is_varied and len(self.by_class) > 1:
            return [f"The model predicts “{self.samples[0].prediction}” for every image. {advice}"]
        if sum_correct(self.samples, 0) <= _CHANCE_FACTOR * count / max(2, self.class_count):
            return [f"The model is no better than chance on the clean images. {advice}"]
        return []

    @property
    def status(self) -> Status:
        return "inconclusive" if self.inconclusive_reasons else "conclusive"

    @property
    def warnings(self) -> list[str]:
        """Everything to know before relying on the counts, with the reasons for an inconclusive result first."""
        messages = [f"Inconclusive: {reason}" for reason in self.inconclusive_reasons]
        messages += filter(None, [self.diagnosis, *self.notes])
        if not self.labelled:
            messages.append("Without labels, this measures consistency with the model's own clean predictions.")
        if self.skipped:
            messages.append(f"Files that could not be read were left out: {len(self.skipped)}.")
        return messages

    @property
    def verdict(self) -> str:
        """The result in one or two sentences."""
        clean = self.rows[0]
        worst = self.worst
        subject = f"{self.model} behind {self.defence}" if self.defence else self.model
        noun = "photo" if clean.n == 1 else "photos"
        if self.labelled:
            claim = f"{subject} is right on {clean.correct:g} of {clean.n} clean {noun}, and on {worst.correct:g}"
            claim += f" ({worst.accuracy:.1%})"
        else:
            claim = f"{subject} keeps its own label on {worst.correct:g} of {clean.n} {noun}"
            claim += f" ({worst.accuracy:.1%} consistency)"
        claim += f" when an attacker may change each pixel by up to {worst.eps}/255."
        if self.status == "inconclusive":
            return f"Inconclusive. Do not rely on these counts: {claim}"
        if self.median_eps is None:
            return claim
        median_text = f"over {MAX_EPS}" if self.median_eps == math.inf else f"{self.median_eps:.3g}"
        return f"{claim} The median ε that breaks one is {median_text}/255."

    def find_gate_failures(self, fail_below: float | None = None, max_regression: float | None = None) -> list[str]:
        """Return why the model fails the given gates, or [] if it passes. An inconclusive audit fails any gate.

        Args:
            fail_below: The lowest acceptable worst-case accuracy, in [0, 1]. Unreadable and unresolved images count
                as wrong.
            max_regression: The largest acceptable loss against the baseline, in [0, 1].
        """
        if fail_below is None and max_regression is None:
            return []
        failures = ["The audit is inconclusive."] if self.status == "inconclusive" else []
        worst = self.worst
        correct = max(0, worst.correct - self.unresolved_count)
        total = worst.n + worst.skipped
        if fail_below is not None and correct < fail_below * total - 1e-9:
            failures.append(f"{correct:g} of {total} are right at ε = {worst.eps}; the limit is {fail_below:.1%}.")
        if max_regression is not None:
            if not self.comparisons:
                failures.append("There is no comparison with a baseline.")
            failures += [
                f"Regression in {row.title}: {row.format_difference()}."
                for row in self.comparisons
                if row.high < -max_regression
            ]
        return failures

    def to_dataframe(self) -> "pandas.DataFrame":
        """Return `rows` as a pandas DataFrame, with the columns of results.csv."""
        return self.rows.to_dataframe()

    def __repr__(self) -> str:
        tables = [str(table) for table in (self.rows, self.comparisons) if table]
        return "\n".join([*tables, self.verdict, *self.warnings])

    def _repr_html_(self) -> str:
        paragraphs = [f"<p>{html.escape(text)}</p>" for text in (self.verdict, *self.warnings)]
        return "".join(paragraphs + [table._repr_html_() for table in (self.rows, self.comparisons) if table])
