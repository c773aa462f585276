"""The figures of "How it works", from the stored runs and VGG-16's stored singular vectors."""

import base64
import io
import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from matplotlib.figure import Figure
from PIL import Image

from foolscope.constants import Theme
from foolscope.evaluation.results import Row
from foolscope.reporting.palette import PALETTES
from foolscope.reporting.result_plots import get_plot_factories
from foolscope.reporting.style import create_plot
from foolscope.runs.examples import list_benchmarked_examples, load_example
from foolscope.runs.naming import format_method_name
from foolscope.runs.schema import RunMetadata
from foolscope.utils.paths import CHECKPOINTS


def plot_singular_vectors(theme: Theme) -> Figure:
    """Plot the stored top singular value and vector of each of VGG-16's layers."""
    palette = PALETTES[theme]
    layers = json.loads((CHECKPOINTS / "singular_vgg16.json").read_text("utf-8"))
    note = "VGG-16. Below each bar, the vector's middle 14×14, with its three strongest channels as colours."
    figure, (axes,) = create_plot("Every layer has a pattern that it amplifies most", note, palette)
    bars = axes.bar(range(1, len(layers) + 1), [layer["value"] for layer in layers], color=palette.muted)
    axes.bar_label(bars, fmt="×%.0f", color=palette.foreground, size=10)
    for index, layer in enumerate(layers):
        inset = axes.inset_axes(((index + 0.04) / len(layers), -0.17, 0.92 / len(layers), 0.15))
        inset.imshow(Image.open(io.BytesIO(base64.b64decode(layer["picture"].partition(",")[2]))), interpolation="none")
        inset.set_axis_off()
    axes.set(xlim=(0.5, len(layers) + 0.5), xticks=[], ylabel="Top singular value")
    return figure


def _create_rows(records: list[RunMetadata]) -> list[Row]:
    rows = []
    for record in records:
        measured = record.measured
        if measured is None:
            raise ValueError(f"The stored run {record.command!r} has no benchmark result.")
        access = float(record.settings["access"] or 0)
        row = Row(
            run="",
            method=format_method_name(record),
            model=record.model,
            setting=str(record.get_threat_model(record.model)),
            white_box=access == 1,
            access=access,
            perturbation="attack",
            eps=record.eps,
            metric="fooled",
            hits=measured.hits,
            n=measured.n,
        )
        rows.append(row)
        noise = replace(
            row, method="Random noise", setting="", access=None, perturbation="noise", hits=measured.noise_hits
        )
    return [*rows, noise]


def plot_access(victim: str, theme: Theme) -> Figure:
    """Plot the stored runs' fooling rates on the model `victim` against the fraction of layers that they saw."""
    return get_plot_factories(_create_rows([*list_benchmarked_examples(victim)]))["access"](PALETTES[theme])


def plot_control(theme: Theme) -> Figure:
    """Plot IntriUAP's stored fooling rate beside those of random directions and random noise."""
    records = [load_example(f"universal_vgg16_{name}").record for name in ("paper", "random")]
    return get_plot_factories(_create_rows(records))["transfer"](PALETTES[theme])


METHOD_FIGURES: dict[str, Callable[[Theme], Figure]] = {
    "singular": plot_singular_vectors,
    "control": plot_control,
    "access": partial(plot_access, "vgg16"),
}
