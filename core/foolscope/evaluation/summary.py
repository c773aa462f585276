"""Results in the layout of a paper's table: a line for each method, a column for each model, seeds averaged."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Any

from foolscope.evaluation.table import ResultTable, escape_latex
from foolscope.metrics import compute_wilson_interval
from foolscope.models.registry import get_model_title
from foolscope.transforms import get_defence_title

if TYPE_CHECKING:
    from foolscope.evaluation.results import Row

_CONDITION_FIELDS = (
    "target_classes", "surrogate", "method", "target", "access", "perturbation", "defence", "eps", "swept", "metric",
)  # fmt: skip
_METRIC_ORDER = ("fooled", "targeted", "target affirmed", "source denied")
_COUNT_FIELDS = ("hits", "already", "labelled", "correct", "clean_correct", "clean_changed")


@dataclass(frozen=True)
class SeedGroup:
    """The rows of one condition on one model: one for each seed."""

    rows: Sequence["Row"]

    @property
    def rate(self) -> float:
        """The mean of the seeds' rates."""
        return fmean(row.rate for row in self.rows)

    @property
    def deviation(self) -> float | None:
        """The sample standard deviation of the seeds' rates; None for one seed."""
        return stdev(row.rate for row in self.rows) if len(self.rows) > 1 else None

    @property
    def n(self) -> int:
        """The smallest n of any seed. Seeds share their images, so their n do not add up."""
        return min(row.n for row in self.rows)

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval of `rate` for `n` images."""
        return compute_wilson_interval(self.rate * self.n, self.n)

    def format_cell(self) -> str:
        """Return percentages such as "87.8 ± 0.4 (85.6–89.7)", with * for a white-box attack."""
        if not self.n:
            return ""
        low, high = self.interval
        marker = "*" if self.rows[0].white_box else ""
        spread = "" if self.deviation is None else f" ± {100 * self.deviation:.1f}"
        return f"{100 * self.rate:.1f}{marker}{spread} ({100 * low:.1f}–{100 * high:.1f})"

    def average_rows(self) -> "Row":
        """Return one row, for plotting, with this group's `rate` and `n`. Its other counts may be fractional."""
        if len(self.rows) == 1:
            return self.rows[0]
        counts: dict[str, Any] = {
            name: self.n * fmean(getattr(row, name) / max(row.n, 1) for row in self.rows) for name in _COUNT_FIELDS
        }
        return replace(self.rows[0], run="", seed=None, n=self.n, **counts)


@dataclass(frozen=True)
class SummaryRow:
    """One condition, with its results by model name."""

    run: str
    """Set only where two runs have the same condition and seed."""
    groups: dict[str, SeedGroup]

    @property
    def condition(self) -> "Row":
        """A row with this line's method, surrogate, target, ε, defence and metric."""
        return next(iter(self.groups.values())).rows[0]

    @property
    def seeds(self) -> list[int]:
        """The seeds that were averaged."""
        return sorted({row.seed for group in self.groups.values() for row in group.rows if row.seed is not None})

    def as_dict(self) -> dict[str, Any]:
        """Return the condition and, for each model, the columns `MODEL rate`, `sd`, `low`, `high` and `n`."""
        values: dict[str, Any] = {"run": self.run} | {name: getattr(self.condition, name) for name in _CONDITION_FIELDS}
        values["seeds"] = " ".join(map(str, self.seeds))
        for model, group in self.groups.items():
            low, high = group.interval
            statistics = {"rate": group.rate, "sd": group.deviation, "low": low, "high": high, "n": group.n}
            values |= {f"{model} {name}": value and round(value, 4) for name, value in statistics.items()}
        return values

    def format_cells(self) -> dict[str, str]:
        """Return the line's text by column title."""
        row = self.condition
        sizes = sorted({group.n for group in self.groups.values()})
        cells = {
            "Run": self.run,
            "Target classes": row.target_classes,
            "Surrogate": " + ".join(map(get_model_title, row.surrogate.split(" + "))),
            "Method": f"{row.method}, rescaled" if row.swept else row.method,
            "Access": "" if row.access in (None, 1) else f"{row.access:.0%}",
            "Target": row.target,
            "Defence": "" if row.defence == "none" else get_defence_title(row.defence),
            "ε": str(row.eps),
            "Metric": row.metric,
            "n": str(sizes[0]) if len(sizes) == 1 else f"{sizes[0]}–{sizes[-1]}",
            "Seeds": ", ".join(map(str, self.seeds)),
        }
        return cells | {get_model_title(model): group.format_cell() for model, group in self.groups.items()}


class SummaryTable(ResultTable[SummaryRow]):
    """A list of `SummaryRow`. Its text formats end with a note on how to read the cells."""

    NOTE = (
        "Rates in %, with Wilson's 95% interval for n images in brackets; over several seeds, the mean ± standard "
        "deviation. * marks a white-box attack. ε is out of 255. Images already classified as the target are not in n."
    )

    def to_markdown(self) -> str:
        return f"{super().to_markdown()}\n{self.NOTE}\n"

    def to_latex(self) -> str:
        """Return a `table*` float, which needs the booktabs and graphicx packages."""
        return (
            f"\\begin{{table*}}\n\\caption{{{escape_latex(self.NOTE)}}}\n"
            f"\\resizebox{{\\textwidth}}{{!}}{{%\n{super().to_latex().rstrip()}}}\n\\end{{table*}}\n"
        )

    def __str__(self) -> str:
        return f"{super().__str__()}\n{self.NOTE}"


def summarize_rows(rows: Sequence["Row"]) -> SummaryTable:
    """Group `rows` by condition and model. Only rows that differ in nothing but their seed are averaged."""
    rows_by_condition: defaultdict[tuple[Any, ...], list[Row]] = defaultdict(list)
    for row in rows:
        rows_by_condition[tuple(getattr(row, name) for name in _CONDITION_FIELDS)].append(row)
    table = SummaryTable()
    for members in rows_by_condition.values():
        has_repeated_seed = len({(row.model, row.seed) for row in members}) < len(members)
        lines: defaultdict[str, defaultdict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
        for row in members:
            lines[row.run if has_repeated_seed else ""][row.model].append(row)
        for run, rows_by_model in lines.items():
            table.append(SummaryRow(run, {model: SeedGroup(group) for model, group in rows_by_model.items()}))
    table.sort(key=_get_sort_key)
    return table


def _get_sort_key(line: SummaryRow) -> tuple[int, str, bool]:
    row = line.condition
    return _METRIC_ORDER.index(row.metric), row.target_classes, row.perturbation != "attack"


def average_seeds(rows: Sequence["Row"]) -> list["Row"]:
    """Return `rows`, in their order, with those that differ only in seed replaced by one of their mean counts."""
    averages = {group.rows[0]: group.average_rows() for line in summarize_rows(rows) for group in line.groups.values()}
    return [averages[row] for row in rows if row in averages]
