"""Runs and results as files."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from foolscope.constants import Slide, Theme
from foolscope.errors import require
from foolscope.evaluation.results import Row
from foolscope.evaluation.table import format_csv
from foolscope.explain import Explanations
from foolscope.reporting import explanation_slides, slides
from foolscope.reporting.animation import render_progress_gif
from foolscope.reporting.formatting import list_slides
from foolscope.reporting.result_plots import plot_results
from foolscope.reporting.style import render_figure, render_pages
from foolscope.runs.schema import Run

_RUN_SLIDES = {
    "equation": slides.build_equation_slide,
    "gallery": slides.build_gallery_slide,
    "models": slides.build_models_slide,
    "judge": slides.build_vqa_slide,
    "curve": slides.build_curve_slide,
}


def build_slide(run: Run, name: Slide, theme: Theme, explanations: Explanations | None = None) -> Figure:
    """Return the slide `name`, which must be among `list_slides(run.record, explanations)`."""
    views = explanations or Explanations()
    available = list_slides(run.record, views)
    require(name in available, f"This run has no data for slide={name!r}; it has {', '.join(available) or 'none'}.")
    match name:
        case "heatmaps" if views.heatmaps:
            return explanation_slides.build_heatmaps_slide(run, views.heatmaps, theme)
        case "path" if views.path:
            return explanation_slides.build_path_slide(run, views.path, theme)
        case "layers":
            return explanation_slides.build_layers_slide(run, views.growth, theme)
        case "fade" if views.fade:
            return explanation_slides.build_fade_slide(run, views.fade, theme)
        case "defence" if views.defence:
            return explanation_slides.build_defence_slide(run, views, views.defence, theme)
    return _RUN_SLIDES[name](run, theme)


def export_slide(
    run: Run,
    suffix: str,
    theme: Theme = "light",
    name: Slide = "equation",
    beside: Run | None = None,
    explanations: Explanations | None = None,
    beside_explanations: Explanations | None = None,
) -> bytes:
    """Return one slide as a file.

    Args:
        run: A scored run with a source image.
        suffix: "png", "pdf" or "svg"; or "gif" for an animation of the perturbation instead.
        theme: "light" or "dark".
        name: Which slide.
        beside: A second run, to compare with the first instead.
        explanations: The computed views of `run`.
        beside_explanations: Those of `beside`. With name="defence", both runs are compared after the defence.
    """
    if suffix == "gif":
        return render_progress_gif(run)
    if beside is None:
        return render_figure(build_slide(run, name, theme, explanations), suffix)
    candidates = ((run, explanations), (beside, beside_explanations))
    sides = [(side, views, views.defence) for side, views in candidates if views and views.defence]
    if name == "defence" and len(sides) == 2:
        return render_figure(explanation_slides.build_defence_comparison_slide(sides, theme), suffix)
    return render_figure(slides.build_comparison_slide(run, beside, theme), suffix)


def export_deck(
    run: Run, theme: Theme = "light", beside: Run | None = None, explanations: Explanations | None = None
) -> bytes:
    """Return every slide of `run` and `explanations` as one PDF, ending with the comparison with `beside`."""
    figures = [build_slide(run, name, theme, explanations) for name in list_slides(run.record, explanations)]
    if beside:
        figures.append(slides.build_comparison_slide(run, beside, theme))
    return render_pages(figures)


def export_tables(rows: Sequence[Mapping[str, Any]]) -> dict[str, bytes]:
    """Return `rows` as CSV and JSON, by file name."""
    return {"results.csv": format_csv(rows).encode(), "results.json": json.dumps(rows, indent=1).encode()}


def export_plots(rows: Sequence[Row], suffix: str, theme: Theme = "light") -> dict[str, bytes]:
    """Return every plot of an evaluation's `rows` in the format `suffix`, by file name."""
    return {f"{name}.{suffix}": render_figure(plot, suffix) for name, plot in plot_results(rows, theme).items()}
