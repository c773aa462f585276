"""The slides that need only a scored run."""

from matplotlib.figure import Figure

from foolscope.constants import Theme
from foolscope.data.images import get_image_shape
from foolscope.data.samples import load_samples
from foolscope.models.registry import get_model_title
from foolscope.reporting import formatting
from foolscope.reporting.display_images import get_crop_fractions, render_perturbation
from foolscope.reporting.plots import draw_curve
from foolscope.reporting.slide_builder import CONTENT_WIDTH, MARGIN, Box, SlideBuilder
from foolscope.reporting.vqa_table import AnswerRow, group_answers
from foolscope.runs.naming import format_caption, get_target_name
from foolscope.runs.schema import ImageRole, Run, RunMetadata


def _format_metrics(record: RunMetadata) -> str:
    return ". ".join(filter(None, [formatting.format_distortion(record), formatting.format_transform_results(record)]))


def build_equation_slide(run: Run, theme: Theme) -> Figure:
    """Show photo + perturbation = adversarial image, with the classifier's labels."""
    record = run.record
    slide = SlideBuilder(formatting.format_headline(record), format_caption(record), theme)
    status = formatting.get_attack_status(record)
    source = run.picture("source")
    shape = get_image_shape(source)
    perturbation_title = f"Perturbation, amplified ×{run.perturbation.amplification}"
    columns = (
        ("Photo", source, "clean", "+"),
        (perturbation_title, render_perturbation(run.perturbation, shape), "muted", "="),
        (f"Adversarial: {status.text}", run.picture("adversarial"), status.role, ""),
    )
    frames = []
    boxes = Box(MARGIN, 1.62, CONTENT_WIDTH, 4.8).split_columns(3, 0.5)
    for box, (title, image, role, operator) in zip(boxes, columns, strict=True):
        frames.append(slide.draw_image(box, image, get_crop_fractions(run.perturbation, shape)))
        slide.draw_title(frames[-1], title, role)
        slide.draw_text(Box(box.x + box.width, box.y, 0.5, box.height), operator, 38, "muted", align="center")
    slide.draw_predictions(frames[0], formatting.get_predictions(record, "source"), "clean")
    slide.draw_predictions(frames[2], formatting.get_predictions(record, "adversarial"), status.role)
    note_box = frames[1].place_below(1.18, 0.08)
    if run.target is not None:
        slide.draw_image(note_box._replace(width=1.3), run.target)
        note_box = note_box._replace(x=note_box.x + 1.45, width=note_box.width - 1.45)
    if record.gallery:
        count, _ = formatting.format_gallery_summary(record)
        slide.draw_text(note_box, f"Sample photos: {count}", 21, bold=True, align="center")
    elif target := get_target_name(record):
        slide.draw_text(
            note_box, f"Target: {target}", 23, "target", bold=True, align="center" if run.target is None else "left"
        )
    slide.draw_text(Box(MARGIN, 7.8, CONTENT_WIDTH, 0.62), _format_metrics(record), 18)
    return slide.figure


def build_gallery_slide(run: Run, theme: Theme) -> Figure:
    """Show a universal perturbation on the sample photos."""
    record = run.record
    count, baselines = formatting.format_gallery_summary(record)
    slide = SlideBuilder(f"One pattern on {get_model_title(record.model)}: {count}", format_caption(record), theme)
    rows = Box(MARGIN, 1.1, CONTENT_WIDTH, 7.35).split_rows(3)
    *cells, note_cell = (cell for row in rows for cell in row.split_columns(7, 0.1))
    samples = [sample for sample in record.gallery if sample.sample in load_samples()]
    for cell, sample in zip(cells, samples, strict=False):
        box = cell._replace(height=1.8)
        status = formatting.get_sample_status(record, sample)
        slide.draw_image(box, run.perturbation.apply(load_samples()[sample.sample]))
        slide.draw_text(box.place_below(0.27), sample.clean, 13, "muted", align="center")
        result = status.text if sample.attacked == sample.clean else f"→ {sample.attacked}"
        slide.draw_text(box.place_below(0.33, 0.27), result, 14, status.role, bold=True, align="center")
    slide.draw_text(note_cell, baselines, 14, "muted")
    return slide.figure


def build_models_slide(run: Run, theme: Theme) -> Figure:
    """Show every classifier's label for the adversarial image."""
    record = run.record
    other_results = formatting.list_transfer_results(record)
    results = [formatting.get_model_result(record, record.model), *other_results]
    if record.attack.refined:
        results = formatting.list_stage_results(record)[:1] + results
    headline = formatting.format_headline(record)
    if successes := [result.outcome.success for result in other_results if result.note == "transfer"]:
        total = formatting.format_count(len(successes), "classifier")
        headline = f"It works on {sum(successes)} of {total} that the attack never saw"
    slide = SlideBuilder(headline, format_caption(record), theme)
    slide.draw_image(Box(MARGIN, 1.3, 7, 7), run.picture("adversarial"))
    for row, result in zip(Box(7.8, 1.3, 7.8, 7).split_rows(max(3, len(results)), 0.15), results, strict=False):
        title_box = row._replace(height=0.4 * row.height)
        slide.draw_text(title_box, f"{result.title} · {result.note} · {result.outcome.text}", 18, "muted")
        label = f"{result.prediction.label} {result.prediction.probability:.0%}"
        slide.draw_text(title_box.place_below(0.6 * row.height), label, 32, result.outcome.role, bold=True)
    return slide.figure


def build_vqa_slide(run: Run, theme: Theme) -> Figure:
    """Show each vision-language model's sentence under each image, and its answers between the images."""
    record = run.record
    judges = ". ".join(formatting.format_vlm_threat_model(record, result.judge) for result in record.vqa_results)
    slide = SlideBuilder(formatting.format_vqa_headline(record), f"{judges}. {format_caption(record)}", theme)
    descriptions = {get_model_title(each.judge): each.descriptions for each in record.vqa_results if each.descriptions}
    columns: tuple[tuple[ImageRole, str, float], ...] = (
        ("source", "Photo", MARGIN),
        ("adversarial", "Adversarial", 11.2),
    )
    for index, (image_role, title, x) in enumerate(columns):
        frame = slide.draw_image(Box(x, 1.62, 4.4, 4.1), run.picture(image_role))
        slide.draw_title(frame, title)
        rows = frame.place_below(2.6, 0.08).split_rows(max(1, len(descriptions)))
        for row, (judge_title, sentences) in zip(rows, descriptions.items(), strict=False):
            name_box = row._replace(height=min(0.3, row.height / 3))
            slide.draw_text(name_box, judge_title, 16, "muted", align="center")
            sentence_box = name_box.place_below(min(1.4, row.height - name_box.height))
            slide.draw_text(sentence_box, f"“{sentences[index]}”", 22, bold=True, align="center")
    _draw_answers(slide, Box(5.0, 1.2, 6.0, 7.1), group_answers(record.vqa_results))
    return slide.figure


def _draw_answers(slide: SlideBuilder, box: Box, rows_by_question: dict[str, list[AnswerRow]]) -> None:
    line_count = sum(1 + len(rows) for rows in rows_by_question.values())
    lines = iter(box.split_rows(max(6, line_count), 0.05))
    for question, rows in rows_by_question.items():
        slide.draw_text(next(lines), question, 22, align="center")
        for row in rows:
            clean_box, middle_box, adversarial_box = next(lines).split_columns(3, 0.05)
            slide.draw_text(clean_box, row.clean, 26, "clean", bold=True, align="center")
            slide.draw_text(adversarial_box, row.adversarial, 26, row.status.role, bold=True, align="center")
            judge_box, status_box = middle_box.scale_sides(min(1, 0.7 / middle_box.height), 1).split_rows(2)
            slide.draw_text(judge_box, row.judge_title, 16, align="center")
            slide.draw_text(status_box, row.status.text, 15, "muted", align="center")


def build_curve_slide(run: Run, theme: Theme) -> Figure:
    """Show the attack's score at each step."""
    slide = SlideBuilder(f"{run.record.attack.curve}, while crafting", format_caption(run.record), theme)
    draw_curve(slide.add_axes(Box(1.8, 1.4, 13.6, 6.0)), run.record, slide.palette)
    return slide.figure


def build_comparison_slide(first: Run, second: Run, theme: Theme) -> Figure:
    """Show two runs side by side."""
    slide = SlideBuilder(" against ".join(formatting.format_differences(first.record, second.record)), "", theme)
    for half, run in zip(Box(MARGIN, 1.55, CONTENT_WIDTH, 4.6).split_columns(2, 0.4), (first, second), strict=True):
        record = run.record
        adversarial = run.picture("adversarial")
        status = formatting.get_attack_status(record)
        frame = slide.draw_image(half._replace(x=half.x + 1.9, width=half.width - 1.9), adversarial)
        slide.draw_title(frame, f"Adversarial: {status.text}", status.role)
        perturbation_image = render_perturbation(run.perturbation, get_image_shape(adversarial))
        insets = {"Photo": run.picture("source"), f"Change ×{run.perturbation.amplification}": perturbation_image}
        for box, (title, image) in zip(half._replace(width=1.8).split_rows(2, 0.4), insets.items(), strict=True):
            slide.draw_text(
                slide.draw_image(box, image).place_above(0.36), title, 15, "muted", bold=True, align="center"
            )
        slide.draw_text(half.place_below(0.9), formatting.format_headline(record), 22, status.role, bold=True)
        counts = [f"Sample photos: {formatting.format_gallery_summary(record)[0]}"] if record.gallery else []
        slide.draw_text(half.place_below(0.85, 0.9), ". ".join(filter(None, [*counts, _format_metrics(record)])), 17)
        slide.draw_text(half.place_below(0.55, 1.75), format_caption(record), 15, "muted")
    return slide.figure
