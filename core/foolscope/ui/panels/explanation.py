"""The sections that show why an attack works. Chart coordinates are percentages, from the left and from the bottom."""

import math
from dataclasses import dataclass
from itertools import groupby

from foolscope import explain
from foolscope.data.samples import load_samples
from foolscope.models.registry import get_model_title
from foolscope.runs.examples import list_benchmarked_examples
from foolscope.runs.naming import get_target_name
from foolscope.ui import display
from foolscope.ui.computations import ExplainRun
from foolscope.ui.panels.components import Cell, Heading, PanelContext, Pending, Picture, create_pending, create_picture
from foolscope.ui.panels.evidence import create_adversarial_picture, create_source_picture
from foolscope.ui.panels.result import create_view_heading
from foolscope.ui.run_view import RunView

_MIN_SHIFT_AXIS = 0.01


@dataclass(frozen=True)
class ClassHeatmaps:
    label: str
    role: str
    pictures: list[Picture]


@dataclass(frozen=True)
class HeatmapsPanel:
    heading: Heading
    classes: list[ClassHeatmaps]
    note: str = ""
    pending: Pending | None = None


@dataclass(frozen=True)
class Marker:
    x: float
    y: float
    text: str = ""
    url: str = ""
    role: str = ""


@dataclass(frozen=True)
class PathPanel:
    heading: Heading
    pending: Pending | None = None
    points: str = ""
    steps: tuple[Marker, ...] = ()
    samples: tuple[Marker, ...] = ()
    landmarks: tuple[Marker, ...] = ()
    note: str = ""


@dataclass(frozen=True)
class SingularValueBar:
    height_percent: float
    title: str
    is_visible: bool


@dataclass(frozen=True)
class LayersPanel:
    heading: Heading
    attack_points: str
    noise_points: str
    axis_maximum: float
    bars: list[SingularValueBar]
    max_singular_value: float
    pending: Pending | None


@dataclass(frozen=True)
class AccessColumn:
    access: float
    is_current: bool
    rates: dict[str, float]
    """By recipe."""


@dataclass(frozen=True)
class AccessPanel:
    heading: Heading
    columns: list[AccessColumn]
    noise_rate: float


@dataclass(frozen=True)
class FadeStop:
    """What the slider shows from `percent` up to, but not including, `next_percent`."""

    percent: int
    next_percent: int
    label: Cell
    original: Cell
    adversarial: Cell


@dataclass(frozen=True)
class FadePanel:
    heading: Heading
    source: Picture
    adversarial: Picture
    pending: Pending | None = None
    stops: tuple[FadeStop, ...] = ()
    original_points: str = ""
    adversarial_points: str = ""
    flip_percent: int | None = None


def _get_adversarial_role(view: RunView, label: str) -> str:
    return "target" if label == get_target_name(view.run.record) else "fooled"


def build_heatmaps(context: PanelContext, view: RunView) -> HeatmapsPanel:
    computation = ExplainRun(view, explain.compute_heatmaps)
    heading = create_view_heading(view, f"Where {get_model_title(view.run.record.model)} finds each class")
    if not (heatmaps := computation.result):
        return HeatmapsPanel(heading, [], pending=create_pending(computation, "Computing the heat maps"))
    titles = {"source": "Photo", "adversarial": "Adversarial"}
    classes = []
    for (role, label), maps in groupby(heatmaps.maps, lambda each: (each.role, each.label)):
        pictures = [
            create_picture(
                each.overlay,
                f"Heat map of {label} on the {titles[each.picture].lower()} picture",
                caption=f"{titles[each.picture]}: {each.probability:.0%}",
            )
            for each in maps
        ]
        classes.append(
            ClassHeatmaps(label, "clean" if role == "original" else _get_adversarial_role(view, label), pictures)
        )
    return HeatmapsPanel(heading, classes, heatmaps.note)


def build_path(context: PanelContext, view: RunView) -> PathPanel:
    run = view.run
    computation = ExplainRun(view, explain.compute_feature_path)
    heading = create_view_heading(view, f"How the photo moves in {get_model_title(run.record.model)}'s feature space")
    if not (path := computation.result):
        return PathPanel(heading, create_pending(computation, "Tracing the path"))
    points = [*path.path, *path.samples, *filter(None, [path.target])]
    x_range = (min(point.x for point in points), max(point.x for point in points))
    y_range = (min(point.y for point in points), max(point.y for point in points))

    def create_marker(point: explain.FeaturePoint, text: str, url: str = "", role: str = "") -> Marker:
        x = display.scale_to_percent(point.x, *x_range)
        return Marker(x, display.scale_to_percent(point.y, *y_range), text, url, role)

    source = run.picture("source")
    first, *between, last = path.path
    side = display.THUMBNAIL_SIDE
    result_url = display.get_image_url(source, run.perturbation, side)
    landmarks = [
        create_marker(first, f"Start: {first.label}", display.get_image_url(source, side=side), "clean"),
        create_marker(last, f"Result: {last.label}", result_url, _get_adversarial_role(view, last.label)),
    ]
    if path.target and run.target is not None:
        landmarks.append(
            create_marker(path.target, "Target photo", display.get_image_url(run.target, side=side), "target")
        )
    samples = load_samples()
    return PathPanel(
        heading,
        points=display.format_polyline([(point.x, point.y) for point in path.path], x_range, y_range),
        steps=tuple(
            create_marker(point, point.label, role="generator" if index == path.generator_index else "")
            for index, point in enumerate(between, start=1)
        ),
        samples=tuple(
            create_marker(point, point.label.replace("_", " "), display.get_image_url(samples[point.label], side=side))
            for point in path.samples
        ),
        landmarks=tuple(landmarks),
        note=path.note,
    )


def build_layers(context: PanelContext, view: RunView) -> LayersPanel:
    """The shifts come from the run's record until the computation, which adds the singular values, is done."""
    computation = ExplainRun(view, explain.compute_layer_growth)
    growth = computation.result
    shifts = [(each.attack, each.noise) for each in (growth.layers if growth else view.run.record.layer_moves)]
    axis_maximum = max([_MIN_SHIFT_AXIS, *map(max, shifts)])

    def format_series(column: int) -> str:
        points = [(index + 0.5, shift[column]) for index, shift in enumerate(shifts)]
        return display.format_polyline(points, (0, len(shifts)), (0, axis_maximum))

    layers = growth.layers if growth else ()
    max_value = max((layer.singular_value for layer in layers), default=1)
    bars = [
        SingularValueBar(
            display.scale_to_percent(math.log1p(layer.singular_value), 0, math.log1p(max_value)),
            f"{layer.name}, {layer.kind}: ×{layer.singular_value:.1f}",
            growth is not None and index < growth.visible_layers,
        )
        for index, layer in enumerate(layers)
    ]
    headline = "How far the pattern moves each layer"
    if shifts:
        attack, noise = shifts[-1]
        headline = f"By the last layer, the pattern moves the signal by {attack:.0%}, and noise by {noise:.0%}"
    pending = None if growth else create_pending(computation, "Computing each layer's singular value")
    return LayersPanel(
        create_view_heading(view, headline), format_series(0), format_series(1), axis_maximum, bars, max_value, pending
    )


def build_access(context: PanelContext, view: RunView) -> AccessPanel:
    record = view.run.record
    examples = list_benchmarked_examples(record.model)
    results = [(each.settings, each.measured) for each in examples if each.measured]
    rates: dict[float, dict[str, float]] = {}
    for settings, measured in results:
        rates.setdefault(float(settings["access"] or 0), {})[str(settings["recipe"])] = measured.hits / measured.n
    _, first = results[0]
    heading = Heading(
        "How many photos are fooled, by how much of the model the attacker sees",
        "Stored examples",
        f"{get_model_title(record.model)} · ε = {examples[0].eps}/255 · {first.n:,} photos",
    )
    columns = [AccessColumn(access, access == record.settings.get("access"), rates[access]) for access in sorted(rates)]
    return AccessPanel(heading, columns, first.noise_hits / first.n)


def build_fade(context: PanelContext, view: RunView) -> FadePanel:
    computation = ExplainRun(view, explain.compute_fade_curve)
    source = create_source_picture(view.run)
    adversarial = create_adversarial_picture(view.run)
    if not (curve := computation.result):
        pending = create_pending(computation, "Classifying each step")
        return FadePanel(create_view_heading(view, "Fade the change in"), source, adversarial, pending)
    adversarial_role = _get_adversarial_role(view, curve.adversarial_label)
    percents = [round(100 * point.fraction) for point in curve.points]
    stops = tuple(
        FadeStop(
            percent,
            next_percent,
            Cell(
                point.label,
                "clean" if point.label == curve.original_label else _get_adversarial_role(view, point.label),
            ),
            Cell(curve.original_label, "clean", point.original_probability),
            Cell(curve.adversarial_label, adversarial_role, point.adversarial_probability),
        )
        for point, percent, next_percent in zip(curve.points, percents, [*percents[1:], 101], strict=True)
    )
    unit = (0, 1)
    return FadePanel(
        create_view_heading(view, curve.summary),
        source,
        adversarial,
        stops=stops,
        original_points=display.format_polyline(
            [(p.fraction, p.original_probability) for p in curve.points], unit, unit
        ),
        adversarial_points=display.format_polyline(
            [(point.fraction, point.adversarial_probability) for point in curve.points], unit, unit
        ),
        flip_percent=None if curve.flip_fraction is None else round(100 * curve.flip_fraction),
    )
