"""Evaluation results as counts, so that every rate has its n and its interval."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal

from foolscope.evaluation.summary import SummaryTable, summarize_rows
from foolscope.evaluation.table import ResultTable
from foolscope.metrics import compute_wilson_interval
from foolscope.models.registry import get_model_title
from foolscope.transforms import get_defence_title

Metric = Literal["fooled", "targeted", "target affirmed", "source denied"]
PerturbationKind = Literal["attack", "noise", "clean"]
TargetClasses = Literal["", "known", "unknown"]


def format_rate(hits: int, n: int) -> str:
    """Return a percentage with its 95% interval, such as "90.0% (70–97)"; "" if `n` is 0."""
    low, high = compute_wilson_interval(hits, n)
    return f"{hits / n:.1%} ({100 * low:.0f}–{100 * high:.0f})" if n else ""


@dataclass(frozen=True, kw_only=True)
class Row:
    """The counts of one run, attack or baseline, on one model under one defence."""

    run: str
    method: str
    target: str = ""
    model: str
    setting: str
    white_box: bool
    """True only with full access."""
    access: float | None = None
    perturbation: PerturbationKind
    defence: str = "none"
    eps: int
    swept: bool = False
    """Whether the perturbation was rescaled to `eps` for a sweep."""
    metric: Metric
    hits: int = 0
    n: int = 0
    already: int = 0
    """Images that were classified as the target before the attack. They are not among the `n`."""
    skipped: int = 0
    """Files that could not be read."""
    labelled: int = 0
    """How many of the `n` images had a true label. `correct` and `clean_correct` count among those."""
    correct: int = 0
    clean_correct: int = 0
    clean_changed: int = 0
    """Clean images whose label the defence alone changed."""
    surrogate: str = ""
    """The names of the models whose weights the attack used, joined by " + "."""
    seed: int | None = None
    target_classes: TargetClasses = ""
    """For a generator without refinement, whether it was trained on the targets' classes."""

    @property
    def rate(self) -> float:
        """`hits / n`, or 0 if `n` is 0."""
        return self.hits / max(self.n, 1)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Row":
        """Return the row of an entry of results.json."""
        return cls(**{field.name: values[field.name] for field in fields(cls) if field.name in values})

    def as_dict(self) -> dict[str, Any]:
        """Return the fields, with the rate, the accuracies and their 95% intervals, all in [0, 1]."""
        low, high = compute_wilson_interval(self.hits, self.n)
        rates = {"rate": self.rate, "low": low, "high": high}
        for name, hits in (("accuracy", self.correct), ("clean_accuracy", self.clean_correct)):
            if self.labelled:
                low, high = compute_wilson_interval(hits, self.labelled)
                rates |= {name: hits / self.labelled, f"{name}_low": low, f"{name}_high": high}
        return asdict(self) | {name: round(value, 4) for name, value in rates.items()}

    def format_cells(self) -> dict[str, str]:
        """Return the row's text by column title."""
        return {
            "Run": self.run,
            "Method": f"{self.method}, rescaled" if self.swept else self.method,
            "Target": self.target,
            "Target classes": self.target_classes,
            "Model": ", ".join(filter(None, [get_model_title(self.model), self.setting])),
            "Defence": get_defence_title(self.defence),
            "ε": str(self.eps),
            "Result": f"{self.hits} of {self.n} {self.metric}",
            "Already the target": str(self.already or ""),
            "Rate (95% interval)": format_rate(self.hits, self.n),
            "Accuracy": format_rate(self.correct, self.labelled),
            "Clean accuracy": format_rate(self.clean_correct, self.labelled),
            "Clean labels changed": "" if self.defence == "none" else f"{self.clean_changed} of {self.n}",
        }


class EvaluationTable(ResultTable[Row]):
    """A list of `Row` that prints as a table, displays in a notebook and converts with `to_dataframe`."""

    def summarize(self) -> SummaryTable:
        """Return the layout of a paper's table: a line for each method, a column for each model, seeds averaged."""
        return summarize_rows(self)

    def _get_hidden_titles(self) -> set[str]:
        is_hidden = {
            "Run": len({row.run for row in self} - {""}) < 2,
            "Defence": all(row.defence == "none" for row in self),
        }
        return {title for title in is_hidden if is_hidden[title]}
