"""An audit as one self-contained page, with its tables as CSV and JSON."""

import json
import math
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from jinja2 import Environment
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator, PercentFormatter

from foolscope.constants import MAX_EPS, Theme
from foolscope.data.images import encode_data_url
from foolscope.evaluation.audit.baseline import REPORT_FILE, AuditReport
from foolscope.evaluation.audit.findings import ADAPTIVE_ATTACK, Findings, SampleResult, sum_correct
from foolscope.evaluation.table import format_csv
from foolscope.reporting.palette import PALETTES
from foolscope.reporting.style import add_legend, create_plot, render_figure

_MAX_LISTED_IMAGES = 200
_SAMPLE_COLUMNS = ("photo", "truth", "prediction", "broken_by", "broken_at", "breaking_eps", "unresolved")


def plot_accuracy_curve(findings: Findings, theme: Theme = "light") -> Figure:
    """Plot accuracy against ε on a log axis, with the audited budgets and the median breaking ε."""
    palette = PALETTES[theme]
    note = f"{findings.model} · n = {len(findings.samples)} · 95% intervals · {findings.status}"
    figure, (axes,) = create_plot(f"{findings.measure.capitalize()} against ε", note, palette)
    rows = [row for row in findings.rows if row.attack == ADAPTIVE_ATTACK]
    (_, initial_accuracy), *points = findings.curve
    shown_eps = [eps for eps, _ in points] + [row.eps for row in rows]
    left = min(shown_eps) / 2
    right = min(MAX_EPS, 2 * max(shown_eps))
    accuracies = [initial_accuracy, *(accuracy for _, accuracy in points)]
    eps_values = [left, *(eps for eps, _ in points), right]
    axes.step(
        eps_values, [*accuracies, accuracies[-1]], where="post", color=palette.foreground, label="Smallest ε found"
    )
    errors = [[max(0, sign * (row.interval[side] - row.accuracy)) for row in rows] for side, sign in ((0, -1), (1, 1))]
    axes.errorbar(
        [row.eps for row in rows],
        [row.accuracy for row in rows],
        errors,
        fmt="o",
        color=palette.fooled,
        label="Audited ε, 8-bit images",
    )
    if findings.median_eps and findings.median_eps < math.inf:
        label = f"Median ε = {findings.median_eps:.3g}"
        axes.axvline(findings.median_eps, color=palette.muted, linestyle=":", label=label)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda eps, _: f"{eps:g}" if eps >= 1 else f"1/{1 / eps:g}"))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="ε, out of 255", ylim=(-0.03, 1.03))
    add_legend(axes, palette)
    return figure


def _format_class_table(findings: Findings) -> list[list[str]]:
    """Return a header and one line for each class, the least robust first."""
    checks = {index: check for index, check in enumerate(findings.checks) if check.attack in ("clean", ADAPTIVE_ATTACK)}
    classes = sorted(
        findings.by_class.items(),
        key=lambda item: [sum_correct(item[1], index) / len(item[1]) for index in reversed(checks)],
    )
    header = ["Class", *(f"Per-photo, ε = {check.eps}" if check.eps else "Clean" for check in checks.values())]
    lines = [
        [label, *(f"{sum_correct(samples, index):g} of {len(samples)}" for index in checks)]
        for label, samples in classes
    ]
    return [header, *lines]


def _format_image_table(samples: Sequence[SampleResult]) -> list[list[str]]:
    """Return a header and one line for each of the most fragile images."""
    lines = [["Photo", "Class", "Breaking ε", "Broken by"]]
    correct_samples = (sample for sample in samples if sample.breaking_eps != 0)
    for sample in sorted(correct_samples, key=lambda sample: sample.breaking_eps or math.inf)[:_MAX_LISTED_IMAGES]:
        outcome = "unresolved" if sample.unresolved else "not broken"
        if sample.broken_by:
            outcome = f"{sample.broken_by}, at ε = {sample.broken_at}"
        eps = f"{sample.breaking_eps:.3g}" if sample.breaking_eps else f"over {MAX_EPS}"
        lines.append([sample.photo, sample.truth, eps, outcome])
    return lines


def render_audit_report(findings: Findings, command: str) -> bytes:
    """Return report.html for `findings`. `command` says how they were produced."""
    template = Environment(autoescape=True).from_string(Path(__file__).with_suffix(".html").read_text("utf-8"))
    return template.render(
        findings=findings,
        palette=PALETTES["light"],
        plot=encode_data_url(render_figure(plot_accuracy_curve(findings), "png")),
        attacks=[["Attack", "Photos broken"], *findings.attack_counts.items()],
        classes=_format_class_table(findings),
        images=_format_image_table(findings.samples),
        date=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        command=command,
    ).encode(errors="backslashreplace")


def export_audit(findings: Findings, command: str) -> dict[str, bytes]:
    """Return the files of an audit's report, by name. `command` says how `findings` were produced."""
    rows = findings.rows
    samples = [{name: getattr(sample, name) for name in _SAMPLE_COLUMNS} for sample in findings.samples]
    texts = {
        "results.csv": rows.to_csv(),
        "results.json": json.dumps([row.as_dict() for row in rows], indent=1),
        "photos.csv": format_csv(samples),
        REPORT_FILE: json.dumps(AuditReport.from_findings(findings).model_dump()),
    }
    if findings.comparisons:
        texts["comparison.csv"] = findings.comparisons.to_csv()
    files = {name: text.encode(errors="backslashreplace") for name, text in texts.items()}
    return files | {"report.html": render_audit_report(findings, command)}
