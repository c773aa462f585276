"""A run as one self-contained HTML file that works offline."""

import io
from pathlib import Path

from jinja2 import Environment, StrictUndefined
from matplotlib.figure import Figure

from foolscope.data.images import UInt8Image, create_thumbnail, encode_data_url, get_image_shape
from foolscope.explain import Explanations
from foolscope.models.registry import get_model_title
from foolscope.reporting import formatting
from foolscope.reporting.display_images import DISPLAY_SIDE, render_perturbation
from foolscope.reporting.export import build_slide
from foolscope.reporting.palette import PALETTES
from foolscope.reporting.style import render_figure
from foolscope.reporting.vqa_table import group_answers
from foolscope.runs.naming import format_caption, get_target_name
from foolscope.runs.schema import Run


def render_handout(run: Run, explanations: Explanations | None = None) -> bytes:
    """Return UTF-8 HTML with the run's images, labels and answers, and each view in `explanations`.

    The file loads nothing and follows the reader's light or dark setting. All text from the run is escaped.
    """
    views = explanations or Explanations()
    record = run.record
    source = run.picture("source")
    slide_names = [name for name in formatting.list_slides(record, views) if name in ("path", "layers")]
    plots = {
        name: {theme: _encode_figure(build_slide(run, name, theme, views)) for theme in PALETTES}
        for name in slide_names
    }
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"data_url": _encode_image, "percent": "{:.0%}".format, "model_title": get_model_title}
    template = environment.from_string(Path(__file__).with_suffix(".html").read_text("utf-8"))
    html = template.render(
        run=run,
        record=record,
        views=views,
        formatting=formatting,
        palettes=PALETTES,
        caption=format_caption(record),
        target_name=get_target_name(record),
        perturbation_image=render_perturbation(run.perturbation, get_image_shape(source)),
        rows_by_question=group_answers(record.vqa_results),
        fade_points=[vars(point) for point in views.fade.points] if views.fade else [],
        plots=plots,
    )
    return html.encode(errors="backslashreplace")


def _encode_image(image: UInt8Image) -> str:
    buffer = io.BytesIO()
    create_thumbnail(image, DISPLAY_SIDE).save(buffer, "PNG")
    return encode_data_url(buffer.getvalue())


def _encode_figure(figure: Figure) -> str:

    return encode_data_url(render_figure(figure, "png"))
