"""The HTML view of a run, for Jupyter and other notebooks."""

import jinja2

from foolscope.data.images import UInt8Image, create_thumbnail, encode_data_url, encode_png, from_pil
from foolscope.runs.naming import format_caption
from foolscope.runs.schema import ImageRole, Run

_THUMBNAIL_SIDE = 224
_TEMPLATE = jinja2.Environment(autoescape=True).from_string("""\
<div>
  <p><strong>{{ caption }}</strong></p>
  <div style="display: flex; flex-wrap: wrap; gap: 12px">
    {%- for panel in panels %}
    <figure style="margin: 0; width: {{ side }}px; text-align: center">
      <img src="{{ panel.url }}" alt="{{ panel.title }}" style="max-width: 100%">
      <figcaption>{{ panel.title }}<br><strong>{{ panel.prediction }}</strong></figcaption>
    </figure>
    {%- endfor %}
  </div>
</div>""")


def render_run_html(run: Run) -> str:
    """Return a self-contained HTML fragment: the run's caption, and its images with their top predictions."""
    perturbation = run.perturbation
    panels = [_create_panel(f"Perturbation, amplified ×{perturbation.amplification}", perturbation.picture())]
    if run.source is not None:
        panels = [_create_image_panel(run, "source"), *panels, _create_image_panel(run, "adversarial")]
    if "target" in run.picture_names:
        panels.append(_create_image_panel(run, "target"))
    return _TEMPLATE.render(caption=format_caption(run.record), panels=panels, side=_THUMBNAIL_SIDE)


def _create_image_panel(run: Run, role: ImageRole) -> dict[str, str]:
    top = run.record.top(role)
    prediction = f"{top[0].label} {top[0].probability:.0%}" if top else ""
    return _create_panel(role.capitalize(), run.picture(role), prediction)


def _create_panel(title: str, image: UInt8Image, prediction: str = "") -> dict[str, str]:
    url = encode_data_url(encode_png(from_pil(create_thumbnail(image, _THUMBNAIL_SIDE))))
    return {"title": title, "url": url, "prediction": prediction}
