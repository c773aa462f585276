"""Plots of an evaluation. Every rate is drawn with its 95% interval, beside random noise."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Literal, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import offset_copy

from foolscope.constants import Theme
from foolscope.evaluation.results import Row
from foolscope.evaluation.summary import average_seeds
from foolscope.models.registry import get_model_title
from foolscope.reporting.palette import PALETTES, Palette
from foolscope.reporting.plots import compute_error_bars, set_percent_axis
from foolscope.reporting.style import add_legend, create_plot
from foolscope.reporting.text_layout import fit_text
from foolscope.transforms import get_defence_title

type PlotFactory = Callable[[Palette], Figure]
type _SweptField = Literal["eps", "access"]

_CLASSIFIER_METRIC_TITLES = {"fooled": "Fooling ratio", "targeted": "Targeted success"}
_SWEEP_AXIS_LABELS = {"eps": "ε, out of 255", "access": "Layers that the attacker sees"}
_MARKERS = "osD^vP*X"
_LINE_STYLES = ("-", "--", "-.")
_HATCHES = ("", "////", "xxxx", "\\\\\\\\", "----", "oo", "++", "||||")
_AXES_WIDTH_POINTS = 340  # beside the legend
_LEGEND_WIDTH_INCHES = 2.8
_MIN_PANEL_WIDTH_INCHES = 1.7
_SERIES_OFFSET_POINTS = 3  # separates markers and error bars that would coincide
_MAX_LABELLED_BARS = 10
_PERCENT_LABEL_EMS = 3.5  # the width of "100%", with a margin


class _Series(NamedTuple):
    """The rows of one perturbation, with its legend label and its palette role."""

    label: str
    role: str
    rows: Sequence[Row]


def plot_results(rows: Sequence[Row], theme: Theme = "light") -> dict[str, Figure]:
    """Return every plot of `get_plot_factories(rows)`, by name."""
    return {name: create_figure(PALETTES[theme]) for name, create_figure in get_plot_factories(rows).items()}


def get_plot_factories(rows: Sequence[Row]) -> dict[str, PlotFactory]:
    """Return a function that draws each plot that `rows` support: transfer, defences, eps, access and judge.

    Rows that differ only in seed are drawn as their mean.
    """
    rows = average_seeds(rows)
    attacks = [row for row in rows if row.perturbation == "attack"]
    unswept_attacks = [row for row in attacks if not row.swept]
    budgets = {row.eps for row in unswept_attacks}
    unswept = [row for row in rows if not row.swept and (row.perturbation != "noise" or row.eps in budgets)]
    classified = [row for row in unswept if row.metric in _CLASSIFIER_METRIC_TITLES]
    undefended = [row for row in classified if row.defence == "none"]
    title = " and ".join(dict.fromkeys(_CLASSIFIER_METRIC_TITLES[row.metric] for row in classified)).capitalize()

    factories: dict[str, PlotFactory] = {}
    factories["transfer"] = partial(_plot_bars, f"{title} by model", undefended, _create_model_labeller(undefended))
    if len({row.defence for row in rows}) > 1:
        first_model_rows = [row for row in classified if row.model == unswept_attacks[0].model]
        factories["defences"] = partial(_plot_defences, title, first_model_rows)
    if unswept_attacks != attacks:
        sweep_rows = [row for row in rows if row.metric in _CLASSIFIER_METRIC_TITLES and row.defence == "none"]
        factories["eps"] = partial(_plot_sweep, f"{title} by strength: each perturbation, rescaled", sweep_rows, "eps")
    if len({row.access for row in unswept_attacks} - {None}) > 1:
        factories["access"] = partial(_plot_sweep, f"{title} by access", undefended, "access")
    if judged := [row for row in unswept if row.metric not in _CLASSIFIER_METRIC_TITLES]:
        factories["judge"] = partial(_plot_judges, judged)
    return factories


def _create_model_labeller(rows: Sequence[Row]) -> Callable[[Row], str]:
    """Return a function that labels a row's model with its threat model, or with several if they differ among runs."""
    settings_by_model: defaultdict[str, set[str]] = defaultdict(set)
    for row in rows:
        settings_by_model[row.model] |= {row.setting} - {""}
    labels = {}
    for model, settings in settings_by_model.items():
        names = settings if len(settings) == 1 else {setting.split(",")[0] for setting in settings}
        labels[model] = f"{get_model_title(model)}: {' or '.join(sorted(names))}"
    return lambda row: labels[row.model]


def _describe_row(row: Row) -> dict[str, str]:
    surrogates = " + ".join(map(get_model_title, row.surrogate.split(" + ")))
    return {
        "run": row.run,
        "method": row.method,
        "surrogate": f"on {surrogates}" if row.surrogate else "",
        "target": f"toward “{row.target}”" if row.target else "",
        "target_classes": f"{row.target_classes} classes" if row.target_classes else "",
        "access": "" if row.access is None else f"{row.access:.0%} access",
        "eps": f"ε = {row.eps}/255",
    }


def _get_role(row: Row) -> str:
    if row.perturbation != "attack":
        return "muted"
    return "fooled" if row.metric in ("fooled", "source denied") and not row.target else "target"


def _group_series(rows: Sequence[Row], swept_field: _SweptField | None = None) -> tuple[list[_Series], str]:
    """Return the series, labelled by what distinguishes them, and a note of what they have in common."""
    descriptions = [_describe_row(row) for row in rows if row.perturbation == "attack"]
    names = [name for name in descriptions[0] if name not in ("run", swept_field)]
    varying_names = [name for name in names if len({description[name] for description in descriptions}) > 1]
    # The run's name is shown only if nothing else tells two runs apart.
    points = [
        (*(_describe_row(row)[name] for name in varying_names), row.model, row.defence, row.metric, row.eps, row.access)
        for row in rows
        if row.perturbation == "attack"
    ]
    if len(set(points)) < len(points):
        varying_names.insert(0, "run")

    groups: defaultdict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in rows:
        description = _describe_row(row)
        is_attack = row.perturbation == "attack"
        parts = [description[name] for name in varying_names if is_attack or name != "method"]
        label = " · ".join(filter(None, parts if is_attack else [row.method, *parts]))
        groups[label or "Attack", _get_role(row)].append(row)
    series = [_Series(label, role, members) for (label, role), members in groups.items()]
    series.sort(key=lambda item: item.role == "muted")

    sizes = sorted({row.n for row in rows})
    size_note = f"n = {sizes[0]}" if len(sizes) == 1 else f"n = {sizes[0]} to {sizes[-1]}"
    common_parts = [descriptions[0][name] for name in names if name not in varying_names]
    return series, " · ".join(filter(None, [*common_parts, size_note, "95% intervals"]))


def _compute_row_errors(rows: Sequence[Row]) -> list[list[float]]:
    return compute_error_bars([(row.hits, row.n) for row in rows])


def _draw_bars(axes: Axes, series: Sequence[_Series], get_group: Callable[[Row], str], palette: Palette) -> None:
    groups = list(dict.fromkeys(get_group(row) for item in series for row in item.rows))
    width = 0.8 / len(series)
    for index, (item, hatch) in enumerate(zip(series, cycle(_HATCHES))):
        positions = [groups.index(get_group(row)) + width * (index + 0.5) - 0.4 for row in item.rows]
        bars = axes.bar(
            positions, [row.rate for row in item.rows], 0.92 * width, yerr=_compute_row_errors(item.rows),
            label=item.label, color=palette.get_color(item.role), hatch=hatch, edgecolor=palette.card, linewidth=0,
            error_kw={"ecolor": palette.foreground, "linewidth": 0.8},
        )  # fmt: skip
        if len(groups) * len(series) <= _MAX_LABELLED_BARS:
            size = min(11, _AXES_WIDTH_POINTS * width / len(groups) / _PERCENT_LABEL_EMS)
            axes.bar_label(
                bars, [f"{row.rate:.0%}" for row in item.rows], color=palette.foreground, size=size, weight="bold"
            )
    fitted = [fit_text(group, 0.95 * _AXES_WIDTH_POINTS / len(groups), 56, 12) for group in groups]
    axes.set_xticks(range(len(groups)), [text for text, _ in fitted], size=min(size for _, size in fitted))
    set_percent_axis(axes)
    axes.set_ylim(0, 1.09)
    add_legend(axes, palette)


def _plot_bars(title: str, rows: Sequence[Row], get_group: Callable[[Row], str], palette: Palette) -> Figure:
    series, note = _group_series(rows)
    figure, (axes,) = create_plot(title, note, palette)
    _draw_bars(axes, series, get_group, palette)
    return figure


def _plot_judges(rows: Sequence[Row], palette: Palette) -> Figure:
    get_judge_label = _create_model_labeller(rows)
    titles = list(dict.fromkeys(get_model_title(row.model) for row in rows))
    title = f"What {titles[0]} says" if len(titles) == 1 else "What the vision-language models say"
    return _plot_bars(title, rows, lambda row: f"{row.metric.capitalize()} ({get_judge_label(row)})", palette)


def _plot_defences(title: str, rows: Sequence[Row], palette: Palette) -> Figure:
    series, note = _group_series(rows)
    first_rows = series[0].rows
    if first_rows[0].labelled:
        cost_rows = [replace(row, hits=row.clean_correct, n=row.labelled) for row in first_rows]
        cost = _Series("Clean accuracy", "clean", cost_rows)
    else:
        cost_rows = [replace(row, hits=row.n - row.clean_changed) for row in first_rows]
        cost = _Series("Clean labels kept", "clean", cost_rows)
    note = f"{_create_model_labeller(rows)(rows[0])} · {note}. The attack does not adapt to these defences."
    figure, (axes,) = create_plot(f"{title} under defences", note, palette)
    _draw_bars(axes, [*series, cost], lambda row: get_defence_title(row.defence), palette)
    return figure


def _plot_sweep(title: str, rows: Sequence[Row], swept_field: _SweptField, palette: Palette) -> Figure:
    """Draw one panel for each model, with one legend for all."""
    rows = [row for row in rows if getattr(row, swept_field) is not None or row.perturbation == "noise"]
    series, note = _group_series(rows, swept_field)
    first_rows = {row.model: row for row in rows if row.perturbation == "attack"}
    ticks = sorted({getattr(row, swept_field) for row in rows} - {None})
    figure, panels = create_plot(title, note, palette, columns=len(first_rows))
    width = max(figure.get_figwidth(), _LEGEND_WIDTH_INCHES + _MIN_PANEL_WIDTH_INCHES * len(panels))
    figure.set_figwidth(width)
    get_model_label = _create_model_labeller(rows)
    panel_width_points = 72 * (width - _LEGEND_WIDTH_INCHES) / len(panels) - 12
    margin = 0.08 * (ticks[-1] - ticks[0])
    for axes, (model, first_row) in zip(panels, first_rows.items(), strict=True):
        _draw_lines(axes, series, model, swept_field, palette)
        panel_title, title_size = fit_text(get_model_label(first_row), panel_width_points, 30, 12)
        axes.set_title(panel_title, color=palette.foreground, size=title_size)
        axis_label, label_size = fit_text(_SWEEP_AXIS_LABELS[swept_field], panel_width_points, 28, 11)
        axes.set_xlabel(axis_label, size=label_size)
        axes.set_xlim(ticks[0] - margin, ticks[-1] + margin)
        axes.set_xticks(ticks, [f"{tick:.0%}" if swept_field == "access" else str(tick) for tick in ticks])
        set_percent_axis(axes)
        axes.tick_params(labelleft=axes is panels[0], labelsize=12 if len(panels) == 1 else 9)
    add_legend(panels[-1], palette)
    return figure


def _draw_lines(axes: Axes, series: Sequence[_Series], model: str, swept_field: _SweptField, palette: Palette) -> None:
    for index, (item, marker, style) in enumerate(zip(series, cycle(_MARKERS), cycle(_LINE_STYLES))):
        rows = [row for row in item.rows if row.model == model]
        if not rows:
            continue
        if getattr(rows[0], swept_field) is None:  # noise does not depend on access
            axes.axhline(rows[0].rate, color=palette.muted, linestyle=":", label=item.label)
            continue
        rows.sort(key=lambda row: getattr(row, swept_field))
        offset = _SERIES_OFFSET_POINTS * (index - (len(series) - 1) / 2)
        axes.errorbar(
            [getattr(row, swept_field) for row in rows], [row.rate for row in rows], _compute_row_errors(rows),
            label=item.label, color=palette.get_color(item.role), marker=marker, markersize=5, linestyle=style,
            elinewidth=0.8, transform=offset_copy(axes.transData, axes.get_figure(root=True), x=offset, units="points"),
        )  # fmt: skip
