"""The slides for the views in `foolscope.explain`."""

from matplotlib.figure import Figure

from foolscope.constants import Theme
from foolscope.data.images import get_image_shape, resize_to_fill
from foolscope.explain import DefenceResult, Explanations, FadeCurve, FeaturePath, Heatmaps, LayerGrowth, fade_image
from foolscope.models.registry import get_model_title
from foolscope.reporting import formatting
from foolscope.reporting.explanation_plots import draw_fade_curve, draw_feature_path, draw_singular_values
from foolscope.reporting.plots import LAYERS_TITLE, draw_layer_shifts
from foolscope.reporting.slide_builder import CONTENT_WIDTH, MARGIN, PLOT_FONT_SIZE, Box, SlideBuilder
from foolscope.runs.naming import format_caption, format_method_name
from foolscope.runs.schema import Run, RunMetadata, VQAResult

_FADE_FRACTIONS = (0, 0.25, 0.5, 0.75, 1)


def build_heatmaps_slide(run: Run, heatmaps: Heatmaps, theme: Theme) -> Figure:
    """Show each class's evidence, clean beside adversarial."""
    record = run.record
    original, _, adversarial, _ = heatmaps.maps
    headline = f"Where {get_model_title(record.model)} finds “{original.label}” and “{adversarial.label}”"
    slide = SlideBuilder(headline, format_caption(record), theme)
    halves = Box(MARGIN, 2.75, CONTENT_WIDTH, 3.62).split_columns(2, 0.5)
    roles = ("clean", formatting.get_class_role(record, adversarial.label))
    for half, maps, role in zip(halves, (heatmaps.maps[:2], heatmaps.maps[2:]), roles, strict=True):
        title_box = half._replace(y=1.3, height=0.9)
        slide.draw_text(title_box, f"Evidence for “{maps[0].label}”", 27, role, bold=True, align="center")
        for box, heatmap, title in zip(half.split_columns(2, 0.1), maps, ("Photo", "Adversarial"), strict=True):
            frame = slide.draw_image(box, heatmap.overlay)
            slide.draw_title(frame, title)
            slide.draw_text(
                frame.place_below(0.8), f"{heatmap.probability:.0%} likely", 32, role, bold=True, align="center"
            )
    slide.draw_text(Box(MARGIN, 7.4, CONTENT_WIDTH, 0.9), heatmaps.note, 22, align="center")
    return slide.figure


def build_path_slide(run: Run, path: FeaturePath, theme: Theme) -> Figure:
    """Show the image's path through feature space."""
    model_title = get_model_title(run.record.model)
    headline = f"The path through {model_title}'s features, from “{path.path[0].label}” to “{path.path[-1].label}”"
    slide = SlideBuilder(headline, format_caption(run.record), theme)
    draw_feature_path(slide.add_axes(Box(MARGIN, 1.2, CONTENT_WIDTH, 5.7)), path, run, slide.palette)
    keys = ["● recorded steps", "★ the result"]
    if path.generator_index is not None:
        keys.insert(1, "◆ the generator alone")
    key_box = Box(MARGIN, 6.95, 9.6, 0.55)
    slide.draw_text(key_box, " · ".join(keys), 21, "target", bold=True)
    slide.draw_text(
        key_box._replace(x=10, width=5.6), "Small pictures and ●: sample photos", 20, "muted", align="right"
    )
    slide.draw_text(Box(MARGIN, 7.5, CONTENT_WIDTH, 0.9), path.note, 20)
    return slide.figure


def build_layers_slide(run: Run, growth: LayerGrowth | None, theme: Theme) -> Figure:
    """Show the perturbation's growth beside noise. Without `growth`, use the stored shifts and omit singular values."""
    record = run.record
    slide = SlideBuilder(LAYERS_TITLE, format_caption(record), theme)
    if growth:
        axes = slide.add_axes(Box(2, 1.75, 13.4, 3.85))
        draw_layer_shifts(axes, growth.layers, growth.visible_layers, slide.palette)
        axes.set(xlabel="", xticks=[])
        draw_singular_values(slide.add_axes(Box(2, 5.95, 13.4, 1.5)), growth, slide.palette)
    else:
        axes = slide.add_axes(Box(2, 1.75, 13.4, 5.7))
        draw_layer_shifts(axes, record.layer_moves, record.attack.visible_layers, slide.palette)
    axes.legend(
        loc="lower center",
        bbox_to_anchor=(0.47, 0.99),
        ncols=3,
        frameon=False,
        labelcolor=slide.palette.foreground,
        fontsize=PLOT_FONT_SIZE - 2,
        columnspacing=1,
    )
    return slide.figure


def build_fade_slide(run: Run, curve: FadeCurve, theme: Theme) -> Figure:
    """Show five stages of the fade above both classes' probabilities."""
    slide = SlideBuilder(curve.summary, format_caption(run.record), theme)
    role = formatting.get_class_role(run.record, curve.adversarial_label)
    plot_box = Box(1.9, 4.05, 10.2, 3.4)
    draw_fade_curve(slide.add_axes(plot_box), curve, role, slide.palette)
    labels = {point.fraction: point.label for point in curve.points}
    label_roles = {curve.original_label: "clean", curve.adversarial_label: role}
    for fraction in _FADE_FRACTIONS:
        box = Box(plot_box.x + fraction * plot_box.width - 1.2, 1.2, 2.4, 2.15)
        slide.draw_image(box, fade_image(run, fraction))
        label_role = label_roles.get(labels[fraction], "muted")
        slide.draw_text(box.place_below(0.6), labels[fraction], 18, label_role, bold=True, align="center")
    keys = [(f"━━ {curve.original_label}", "clean"), (f"╍╍ {curve.adversarial_label}", role)]
    if curve.flip_fraction is not None:
        keys.append((f"┋ flips at {curve.flip_fraction:.0%}", "foreground"))
    for box, (text, key_role) in zip(Box(12.45, 4.05, 3.2, 3.4).split_rows(3), keys, strict=False):
        slide.draw_text(box, text, 22, key_role, bold=True)
    return slide.figure


def _draw_defended_image(slide: SlideBuilder, box: Box, title: str, record: RunMetadata, result: DefenceResult) -> Box:
    role = formatting.get_label_status(record, result.original_label, result.adversarial[0].label).role
    frame = slide.draw_image(box, result.adversarial_image)
    slide.draw_title(frame, title, role)
    slide.draw_predictions(frame, result.adversarial[:1], role)
    return frame


def _format_defended_answer(answers: VQAResult | None, index: int) -> str:
    """Return the judge's sentence on the clean (`index` 0) or adversarial (1) image, or "" without one."""
    if not (answers and answers.descriptions):
        return ""
    return f"{get_model_title(answers.judge)}: “{answers.descriptions[index]}”"


def _draw_defence_cost(slide: SlideBuilder, explanations: Explanations, result: DefenceResult) -> None:
    if explanations.defence_cost:
        text = f"The cost of {result.title}: {explanations.defence_cost.summary}"
        slide.draw_text(Box(MARGIN, 7.8, CONTENT_WIDTH, 0.62), text, 24, bold=True, align="center")


def build_defence_slide(run: Run, explanations: Explanations, result: DefenceResult, theme: Theme) -> Figure:
    """Show the adversarial image before and after the defence in `result`, and the clean image after it."""
    record = run.record
    slide = SlideBuilder(result.summary, format_caption(record), theme)
    undefended_box, defended_box, clean_box = Box(0.7, 1.62, 14.6, 4.4).split_columns(3, 0.7)
    role = formatting.get_attack_status(record).role
    frame = slide.draw_image(
        undefended_box, resize_to_fill(run.picture("adversarial"), get_image_shape(result.clean_image))
    )
    slide.draw_title(frame, "Adversarial", role)
    slide.draw_predictions(frame, formatting.get_predictions(record, "adversarial")[:1], role)
    slide.draw_text(Box(frame.x + frame.width, frame.y, 0.7, frame.height), "→", 38, "muted", align="center")
    defended_frame = _draw_defended_image(slide, defended_box, f"After {result.title}", record, result)
    clean_role = formatting.get_label_status(record, result.original_label, result.clean[0].label).role
    clean_frame = slide.draw_image(clean_box, result.clean_image)
    slide.draw_title(clean_frame, f"Clean, after {result.title}", clean_role)
    slide.draw_predictions(clean_frame, result.clean[:1], clean_role)
    for index, frame in enumerate((clean_frame, defended_frame)):
        sentence = _format_defended_answer(explanations.defence_answers, index)
        slide.draw_text(frame.place_below(0.9, 0.85), sentence, 18, align="center")
    _draw_defence_cost(slide, explanations, result)
    return slide.figure


def build_defence_comparison_slide(sides: list[tuple[Run, Explanations, DefenceResult]], theme: Theme) -> Figure:
    """Show two runs after the same defence, such as one crafted without it and one crafted through it."""
    _, first_explanations, first_result = sides[0]
    caption = " | ".join(format_caption(run.record) for run, _, _ in sides)
    slide = SlideBuilder(f"Two attacks after {first_result.title}", caption, theme)
    halves = Box(MARGIN, 1.62, CONTENT_WIDTH, 4.4).split_columns(2, 0.6)
    for half, (run, explanations, result) in zip(halves, sides, strict=True):
        frame = _draw_defended_image(slide, half, format_method_name(run.record), run.record, result)
        text = _format_defended_answer(explanations.defence_answers, 1) or result.summary
        slide.draw_text(frame.place_below(0.9, 0.85), text, 22, align="center")
    _draw_defence_cost(slide, first_explanations, first_result)
    return slide.figure
