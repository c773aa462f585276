"""Styling and saving figures without pyplot, whose global state threads would share."""

import io
from collections.abc import Iterable
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.text import Text

from foolscope.errors import require
from foolscope.reporting.palette import Palette
from foolscope.reporting.text_layout import (
    DRAWING_LOCK,
    MISSING_GLYPH,
    MISSING_GLYPH_NOTE,
    fit_text,
    list_font_families,
    replace_missing_glyphs,
)

FORMATS = ("png", "pdf", "svg")
_PLOT_WIDTH = 550  # in points, inside the margins
_SAVE_SETTINGS: dict[Any, Any] = {"pdf.fonttype": 42}  # TrueType; publishers refuse matplotlib's default, Type 3


def create_plot(title: str, note: str, palette: Palette, columns: int = 1) -> tuple[Figure, list[Axes]]:
    """Return an 8×4.5 inch figure with `title` above and `note` below, and its `columns` styled axes."""
    figure = Figure((8, 4.5), dpi=200, facecolor=palette.card, layout="constrained")
    text, size = fit_text(title, _PLOT_WIDTH, 40, 16, bold=True)
    figure.suptitle(text, x=0.015, ha="left", color=palette.foreground, size=size, weight="bold")
    text, size = fit_text(note, _PLOT_WIDTH, 42, 11)
    figure.supxlabel(text, x=0.015, ha="left", color=palette.muted, size=size)
    panels = list(figure.subplots(1, columns, squeeze=False)[0])
    for axes in panels:
        style_axes(axes, palette)
    return figure, panels


def style_axes(axes: Axes, palette: Palette, font_size: float = 12) -> None:
    """Apply the colours of `palette` to `axes`; `font_size` is that of the tick labels, in points."""
    axes.set_facecolor(palette.card)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(palette.line)
    axes.tick_params(which="both", color=palette.line, labelcolor=palette.foreground, labelsize=font_size)
    for axis in (axes.xaxis, axes.yaxis):
        axis.label.set(color=palette.muted, size=font_size - 1)
    axes.grid(axis="y", color=palette.line, linewidth=0.6)
    axes.set_axisbelow(True)


def add_legend(axes: Axes, palette: Palette, **options: Any) -> None:
    """Add a legend to the right of `axes`; `options` override the arguments of `Axes.legend`."""
    handles, labels = axes.get_legend_handles_labels()
    fitted_labels = [fit_text(label, 150, 190 / len(labels), 11) for label in labels]
    defaults: dict[str, Any] = {
        "loc": "center left",
        "bbox_to_anchor": (1, 0.5),
        "fontsize": min(size for _, size in fitted_labels),
    }
    axes.legend(
        handles, [text for text, _ in fitted_labels], frameon=False, labelcolor=palette.foreground, **defaults | options
    )


def _apply_fonts(figure: Figure) -> Figure:
    texts = figure.findobj(Text)
    for text in texts:
        text.set(
            text=replace_missing_glyphs(text.get_text()), family=list_font_families(text.get_text()), parse_math=False
        )
    if any(MISSING_GLYPH in text.get_text() for text in texts):
        figure.text(0.995, 0.995, MISSING_GLYPH_NOTE, ha="right", va="top", size=10, color="grey")
    return figure


def render_figure(figure: Figure, suffix: str) -> bytes:
    """Return `figure` as a file in the format `suffix`, one of `FORMATS`."""
    require(suffix in FORMATS, f"suffix must be one of {', '.join(FORMATS)}; got {suffix!r}.")
    buffer = io.BytesIO()
    with DRAWING_LOCK, rc_context(_SAVE_SETTINGS):
        options: dict[str, Any] = {"pil_kwargs": {"compress_level": 3}} if suffix == "png" else {}
        _apply_fonts(figure).savefig(buffer, format=suffix, **options)
    return buffer.getvalue()


def render_pages(figures: Iterable[Figure]) -> bytes:
    """Return one PDF with a page for each figure."""
    buffer = io.BytesIO()
    with DRAWING_LOCK, rc_context(_SAVE_SETTINGS), PdfPages(buffer) as pdf:
        for figure in figures:
            pdf.savefig(_apply_fonts(figure))
    return buffer.getvalue()
