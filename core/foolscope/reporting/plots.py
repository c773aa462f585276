"""Plots of one run, and of a generator's training."""

from collections.abc import Sequence
from itertools import cycle

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from foolscope.attacks.gaker.checkpoint import CheckpointMetadata
from foolscope.constants import Theme
from foolscope.evaluation.audit.findings import ADAPTIVE_ATTACK, Findings
from foolscope.explain import LayerShift
from foolscope.metrics import compute_wilson_interval
from foolscope.models.registry import get_model_title
from foolscope.reporting.palette import PALETTES, Palette
from foolscope.reporting.style import add_legend, create_plot
from foolscope.runs.schema import ActivationShift, RunMetadata

LAYERS_TITLE = "How far the perturbation moves each layer, on this photo"
LAYER_AXIS_LABEL = "Linear layer, from input to output"
_AUDIT_STYLES = {"noise": ("muted", ":", "o"), ADAPTIVE_ATTACK: ("foreground", "-", "^")}


def set_percent_axis(axes: Axes) -> None:
    """Label the y axis, whose data is in [0, 1], in percent."""
    axes.set_ylim(-0.02, 1.04)
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))


def compute_error_bars(counts: Sequence[tuple[float, int]]) -> list[list[float]]:
    """Return matplotlib's `yerr` for the 95% Wilson intervals of (hits, n) pairs."""
    intervals = [(hits / max(n, 1), *compute_wilson_interval(hits, n)) for hits, n in counts]
    return [[rate - low for rate, low, _ in intervals], [high - rate for rate, _, high in intervals]]


def draw_curve(axes: Axes, record: RunMetadata, palette: Palette) -> None:
    """Draw the attack's score at each recorded step."""
    steps = [step for step, _ in record.curve]
    axes.plot(steps, [score for _, score in record.curve], color=palette.foreground, linewidth=2.5)
    axes.set(xlabel="Step")


def draw_layer_shifts(
    axes: Axes, shifts: Sequence[ActivationShift | LayerShift], visible_layers: int, palette: Palette
) -> None:
    """Draw the relative change of each layer's input, and shade the first `visible_layers` if they are not all."""
    indices = range(1, len(shifts) + 1)
    axes.plot(indices, [shift.attack for shift in shifts], color=palette.fooled, linewidth=3, label="The perturbation")
    noise_shifts = [shift.noise for shift in shifts]
    axes.plot(indices, noise_shifts, ":", color=palette.muted, linewidth=3, label="Random noise of the same size")
    if 0 < visible_layers < len(shifts):
        axes.axvspan(0.5, visible_layers + 0.5, color=palette.line, zorder=0, label="Layers that the attack saw")
    axes.set(xlabel=LAYER_AXIS_LABEL, ylabel="Change, ‖δ‖ / ‖x‖", xlim=(0.5, len(shifts) + 0.5), ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def plot_training(metadata: CheckpointMetadata, theme: Theme = "light") -> Figure:
    """Plot a generator's loss and validation success against the number of training samples."""
    palette = PALETTES[theme]
    history = metadata.history
    note = f"{get_model_title(metadata.extractor)}, white-box, one round of the generator, on held-out source photos"
    figure, (loss, success) = create_plot("Generator training", note, palette, columns=2)
    samples = [point.samples for point in history]
    loss.plot(samples, [point.loss for point in history], color=palette.foreground, marker="o", markersize=3)
    known = [(point.known_hits, point.known_n) for point in history]
    unknown = [(point.unknown_hits, point.unknown_n) for point in history]
    for label, counts, style in (("Known", known, "o-"), ("Unknown", unknown, "s--")):
        if n := counts[-1][1]:
            rates = [hits / max(total, 1) for hits, total in counts]
            success.plot(samples, rates, style, color=palette.target, label=f"{label} classes, n = {n}")
    loss.set(xlabel="Samples", ylabel="Loss")
    success.set(xlabel="Samples", ylabel="Targeted success")
    set_percent_axis(success)
    add_legend(success, palette, loc="lower right", bbox_to_anchor=None)
    return figure


def plot_audit(findings: Findings, theme: Theme = "light") -> Figure:
    """Plot accuracy against ε, with one line for each attack."""
    palette = PALETTES[theme]
    clean, *rows = findings.rows
    note = f"{findings.model} · n = {clean.n} · 95% intervals"
    figure, (axes,) = create_plot(f"{findings.measure.capitalize()} under attack", note, palette)
    other_styles = zip(cycle(["fooled"]), cycle(["--", "-."]), cycle("sDvPX"))
    for title in dict.fromkeys(row.title for row in rows):
        line = [clean, *(row for row in rows if row.title == title)]
        role, line_style, marker = _AUDIT_STYLES.get(line[-1].attack) or next(other_styles)
        axes.errorbar(
            [row.eps for row in line],
            [row.accuracy for row in line],
            compute_error_bars([(row.correct, row.n) for row in line]),
            label=title,
            color=palette.get_color(role),
            linestyle=line_style,
            marker=marker,
            elinewidth=0.8,
        )
    axes.set_xlabel("ε, out of 255")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    set_percent_axis(axes)
    add_legend(axes, palette)
    return figure
