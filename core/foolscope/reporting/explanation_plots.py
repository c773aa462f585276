"""Plots of the views in `foolscope.explain`, drawn on axes of any size."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.offsetbox import AnnotationBbox, OffsetImage
from matplotlib.ticker import MaxNLocator, PercentFormatter

from foolscope.data.images import UInt8Image, resize_to_fill, to_pil
from foolscope.data.samples import load_samples
from foolscope.explain import FadeCurve, FeaturePath, FeaturePoint, LayerGrowth
from foolscope.reporting.palette import Palette
from foolscope.reporting.plots import LAYER_AXIS_LABEL, set_percent_axis
from foolscope.runs.schema import Run

_THUMBNAIL_PIXELS = 160
_ENDPOINT_INCHES = 1.3
_SAMPLE_INCHES = 0.62


def draw_fade_curve(axes: Axes, curve: FadeCurve, adversarial_role: str, palette: Palette) -> None:
    """Draw both classes' probabilities against the fraction of the perturbation, and mark the flip point."""
    fractions = [point.fraction for point in curve.points]
    original = [point.original_probability for point in curve.points]
    adversarial = [point.adversarial_probability for point in curve.points]
    axes.plot(fractions, original, color=palette.clean, linewidth=5)
    axes.plot(fractions, adversarial, "--", color=palette.get_color(adversarial_role), linewidth=5)
    if curve.flip_fraction is not None:
        axes.axvline(curve.flip_fraction, color=palette.foreground, linestyle=":", linewidth=2.5)
    axes.set(xlabel="Perturbation", ylabel="Probability", xlim=(0, 1), xticks=[0, 0.25, 0.5, 0.75, 1])
    axes.xaxis.set_major_formatter(PercentFormatter(1, 0))
    set_percent_axis(axes)


def draw_singular_values(axes: Axes, growth: LayerGrowth, palette: Palette) -> None:
    """Draw each layer's top singular value as a bar."""
    layer_count = len(growth.layers)
    axes.bar(range(1, layer_count + 1), [layer.singular_value for layer in growth.layers], color=palette.muted)
    axes.set(xlabel=LAYER_AXIS_LABEL, ylabel="Top singular\nvalue", xlim=(0.5, layer_count + 0.5))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_locator(MaxNLocator(3))


def draw_feature_path(axes: Axes, path: FeaturePath, run: Run, palette: Palette) -> None:
    """Draw the path as a line, and the source, target and sample photos as thumbnails where they do not overlap."""
    points = [*path.path, *path.samples, *filter(None, [path.target])]
    axes.scatter([point.x for point in path.samples], [point.y for point in path.samples], 60, palette.muted)
    xs = [point.x for point in path.path]
    ys = [point.y for point in path.path]
    axes.plot(xs, ys, "o-", color=palette.target, linewidth=4, markersize=11, zorder=5)
    axes.plot(xs[-1:], ys[-1:], "*", color=palette.target, markeredgecolor=palette.card, markersize=38, zorder=6)
    if path.generator_index is not None:
        point = path.path[path.generator_index]
        axes.plot(point.x, point.y, "D", color=palette.target, markeredgecolor=palette.card, markersize=20, zorder=6)
    axes.update_datalim([(point.x, point.y) for point in points])
    axes.margins(0.1, 0.17)
    axes.autoscale_view()
    axes.set(xticks=[], yticks=[])

    endpoints = [(path.path[0], run.picture("source"), palette.clean)]
    if path.target and run.target is not None:
        endpoints.append((path.target, run.target, palette.target))
    occupied: list[tuple[FeaturePoint, float]] = []
    for point, image, colour in endpoints:
        _draw_thumbnail(axes, point, image, _ENDPOINT_INCHES, colour)
        occupied.append((point, _ENDPOINT_INCHES))
    to_inches = axes.transData - axes.figure.dpi_scale_trans
    for point in path.samples:
        position = to_inches.transform((point.x, point.y))
        clearances = (
            np.abs(position - to_inches.transform((other.x, other.y))).max() - (side + _SAMPLE_INCHES) / 2
            for other, side in occupied
        )
        if min(clearances) > 0:
            _draw_thumbnail(axes, point, load_samples()[point.label], _SAMPLE_INCHES, palette.card)
            occupied.append((point, _SAMPLE_INCHES))


def _draw_thumbnail(axes: Axes, point: FeaturePoint, image: UInt8Image, inches: float, colour: str) -> None:
    thumbnail = to_pil(resize_to_fill(image, (_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS)))
    artist = OffsetImage(np.asarray(thumbnail), zoom=72 * inches / _THUMBNAIL_PIXELS)
    border = {"edgecolor": colour, "linewidth": 4 * inches}
    axes.add_artist(AnnotationBbox(artist, (point.x, point.y), pad=0, bboxprops=border, zorder=4))
