"""report.json, and the paired comparison of an audit with an earlier one on the same images."""

import json
import math
import statistics
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError, model_validator

from foolscope.constants import MAX_EPS
from foolscope.errors import create_parse_error, require, require_format
from foolscope.evaluation.audit.findings import ADAPTIVE_ATTACK, Findings, SampleResult, Status
from foolscope.evaluation.table import ResultTable

REPORT_FILE = "report.json"
REPORT_FORMAT = 1
_Z = statistics.NormalDist().inv_cdf(0.975)


class StoredRow(BaseModel, extra="allow"):
    """A row of report.json, which has every column of results.json."""

    attack: str
    eps: int


class AuditReport(BaseModel):
    """The contents of report.json. It holds no image and no local path."""

    format: int = REPORT_FORMAT
    model: str
    weights: str
    defence: str | None
    measure: str
    status: Status
    reasons: list[str]
    warnings: list[str]
    median_eps: float | None
    curve: list[tuple[float, float]]
    rows: list[StoredRow]
    comparisons: list[dict[str, Any]]
    samples: list[SampleResult]

    @model_validator(mode="after")
    def _check_sample_lengths(self) -> Self:
        if any(len(sample.correct) != len(self.rows) for sample in self.samples):
            raise ValueError("each sample needs one value in correct for each of rows")
        return self

    @classmethod
    def from_findings(cls, findings: Findings) -> Self:
        """Return the stored form of `findings`."""
        rows = [row.as_dict() for row in findings.rows]
        return cls(
            model=findings.model,
            weights=findings.weights,
            defence=findings.defence,
            measure=findings.measure,
            status=findings.status,
            reasons=findings.inconclusive_reasons,
            warnings=findings.warnings,
            median_eps=rows[0]["median_eps"],
            curve=[(eps, round(accuracy, 4)) for eps, accuracy in findings.curve],
            rows=[StoredRow(**row) for row in rows],
            comparisons=[row.as_dict() for row in findings.comparisons],
            samples=findings.samples,
        )


def read_baseline(baseline: Findings | Path | str, eps_values: list[int]) -> AuditReport:
    """Return `baseline`: earlier findings, their report.json, or the directory or results.json beside it.

    Raises:
        FoolscopeError: If it is unreadable, or lacks one of `eps_values`.
    """
    report = AuditReport.from_findings(baseline) if isinstance(baseline, Findings) else _read_report(Path(baseline))
    available = [row.eps for row in report.rows if row.attack == ADAPTIVE_ATTACK]
    require({*eps_values} <= {*available}, f"baseline was audited at eps={available}; got eps={eps_values}.")
    return report


def _read_report(path: Path) -> AuditReport:
    if path.is_dir():
        path /= REPORT_FILE
    elif path.name == "results.json" and path.with_name(REPORT_FILE).is_file():
        path = path.with_name(REPORT_FILE)
    require(path.is_file(), f"{path}: no such file.")
    try:
        contents = json.loads(path.read_bytes())
        require(
            not isinstance(contents, list),
            f"{path}: holds only totals. A baseline is the {REPORT_FILE} that --out writes.",
        )
        require_format(path, contents, REPORT_FORMAT)
        return AuditReport.model_validate(contents)
    except (ValidationError, ValueError) as error:
        raise create_parse_error(path, error) from error


@dataclass(frozen=True)
class Comparison:
    """One measure of two models on the same `n` images, with the 95% paired interval of their difference."""

    measure: str
    """"accuracy" or "consistency", whose difference is absolute, or "breaking_eps", whose difference is relative."""
    eps: int | None
    baseline: float
    model: float
    difference: float
    low: float
    high: float
    n: int

    @property
    def title(self) -> str:
        if self.eps is None:
            return "breaking ε (geometric mean)"
        return f"{self.measure} at ε = {self.eps}" if self.eps else f"clean {self.measure}"

    def format_difference(self) -> str:
        """Return the difference with its interval, such as "-5.0 points (-9.1 to -0.9)"."""
        unit = "%" if self.eps is None else " points"
        return f"{100 * self.difference:+.1f}{unit} ({100 * self.low:+.1f} to {100 * self.high:+.1f})"

    def as_dict(self) -> dict[str, Any]:
        """Return the values for CSV and JSON, by column name."""
        return {name: round(value, 4) if isinstance(value, float) else value for name, value in asdict(self).items()}

    def format_cells(self) -> dict[str, str]:
        """Return the text for readers, by column title."""
        number_format = ".3g" if self.eps is None else ".1%"
        return {
            "Measure": self.title,
            "Baseline": format(self.baseline, number_format),
            "Model": format(self.model, number_format),
            "Difference (95% paired interval)": self.format_difference(),
            "n": str(self.n),
        }


def compare_with_baseline(findings: Findings, baseline: AuditReport) -> None:
    """Set `findings.comparisons`, or make `findings` inconclusive if the two audits cannot be paired."""
    samples = sorted(findings.samples, key=lambda sample: sample.digest)
    baseline_samples = sorted(baseline.samples, key=lambda sample: sample.digest)
    digests = [sample.digest for sample in samples]
    baseline_digests = [sample.digest for sample in baseline_samples]
    if digests != baseline_digests:
        shared_count = len({*digests} & {*baseline_digests})
        findings.data_problems.append(
            f"The baseline was audited on other images: it shares {shared_count} of these {len(samples)}, "
            f"and has {len(baseline_samples)}."
        )
        return
    if baseline.measure != findings.measure:
        findings.data_problems.append(f"The baseline measures {baseline.measure}, not {findings.measure}.")
        return
    if baseline.status == "inconclusive":
        findings.data_problems.append("The baseline's audit was inconclusive.")

    pairs = list(zip(baseline_samples, samples, strict=True))
    baseline_indices = {(row.attack, row.eps): index for index, row in enumerate(baseline.rows)}
    findings.comparisons = ResultTable()
    for index, check in enumerate(findings.checks):
        if check.attack in ("clean", ADAPTIVE_ATTACK):
            baseline_index = baseline_indices[check.attack, check.eps]
            values = [(old.correct[baseline_index], new.correct[index]) for old, new in pairs]
            findings.comparisons.append(_compare_proportions(findings.measure, check.eps, values))
    eps_pairs = [
        (old.breaking_eps or MAX_EPS, new.breaking_eps or MAX_EPS)
        for old, new in pairs
        if old.breaking_eps != 0 and new.breaking_eps != 0
    ]
    if len(eps_pairs) > 1:
        findings.comparisons.append(_compare_breaking_eps(eps_pairs))


def _compare_proportions(measure: str, eps: int, pairs: list[tuple[float, float]]) -> Comparison:
    """Use Agresti and Min's (2005) interval: Wald's, after adding half a pair to each of the four outcomes."""
    differences = [new - old for old, new in pairs]
    adjusted_count = len(pairs) + 2
    centre = sum(differences) / adjusted_count
    variance = (sum(value**2 for value in differences) + 1) / adjusted_count - centre**2
    radius = _Z * math.sqrt(variance / adjusted_count)
    old_mean, new_mean = map(statistics.fmean, zip(*pairs, strict=True))
    low = max(-1, centre - radius)
    high = min(1, centre + radius)
    return Comparison(measure, eps, old_mean, new_mean, new_mean - old_mean, low, high, len(pairs))


def _compare_breaking_eps(pairs: list[tuple[float, float]]) -> Comparison:
    """Use a normal interval for the mean log ratio."""
    log_ratios = [math.log(new / old) for old, new in pairs]
    centre = statistics.fmean(log_ratios)
    radius = _Z * statistics.stdev(log_ratios) / math.sqrt(len(pairs))
    old_mean, new_mean = map(statistics.geometric_mean, zip(*pairs, strict=True))
    difference, low, high = (math.expm1(centre + offset) for offset in (0, -radius, radius))
    return Comparison("breaking_eps", None, old_mean, new_mean, difference, low, high, len(pairs))
