"""The sections that show more evidence about a run: sample photos, other models, questions, comparison, details."""

from dataclasses import dataclass

from foolscope.data.samples import load_samples
from foolscope.models.registry import get_model_title
from foolscope.reporting import formatting
from foolscope.runs.naming import format_caption
from foolscope.runs.schema import ImageRole, Run
from foolscope.ui import display
from foolscope.ui.computations import ClassifyFirst, ClassifySamples, MeasureDistortion, get_subjects
from foolscope.ui.panels.answers import Answers, build_answers
from foolscope.ui.panels.components import (
    Cell,
    Heading,
    PanelContext,
    Pending,
    Picture,
    create_label_cell,
    create_pending,
    create_picture,
)
from foolscope.ui.panels.fields import TextField, Toggle
from foolscope.ui.panels.result import ScoreCurve, create_score_curve, create_view_heading
from foolscope.ui.run_view import RunView
from foolscope.ui.view_tasks import list_classifications


@dataclass(frozen=True)
class SampleTile:
    sample: str
    url: str
    clean_label: str
    outcome: Cell


@dataclass(frozen=True)
class GalleryPanel:
    heading: Heading
    baseline: str
    tiles: list[SampleTile]
    pending: Pending | None


@dataclass(frozen=True)
class ModelCard:
    title: str
    result: Cell | Pending
    thumbnail_url: str = ""


@dataclass(frozen=True)
class ModelsPanel:
    heading: Heading
    picture: Picture
    models: list[ModelCard]
    stages: list[ModelCard]
    generator_note: str


@dataclass(frozen=True)
class JudgePanel:
    heading: Heading
    source: Picture
    adversarial: Picture
    answers: Answers
    question: TextField
    subjects: list[TextField]
    paper_wording: Toggle


@dataclass(frozen=True)
class ComparedRun:
    pattern: Picture
    adversarial: Picture
    claim: Cell | Pending
    metrics: str
    caption: str


@dataclass(frozen=True)
class ComparisonPanel:
    heading: Heading
    runs: list[ComparedRun]


@dataclass(frozen=True)
class DetailsPanel:
    heading: Heading
    source: Picture
    adversarial: Picture
    top_labels: dict[str, list[Cell]]
    """By the image's title."""
    metrics: list[str]
    pending: Pending | None
    curve: ScoreCurve | None
    command_note: str
    command: str


def create_adversarial_picture(run: Run, role: str = "") -> Picture:
    source = run.picture("source")
    url = display.get_image_url(source, run.perturbation)
    return create_picture(
        source, "The adversarial photo", caption="Adversarial", role=role, url=url, outline=run.perturbation
    )


def create_source_picture(run: Run) -> Picture:
    return create_picture(
        run.picture("source"), "The clean photo", caption="Photo", role="clean", outline=run.perturbation
    )


def build_gallery(context: PanelContext, view: RunView) -> GalleryPanel:
    record = view.run.record
    if not record.gallery:
        pending = create_pending(ClassifySamples(view), "Classifying the sample photos")
        return GalleryPanel(create_view_heading(view, "The same pattern, on every photo"), "", [], pending)
    samples = load_samples()
    tiles = []
    for tile in record.gallery:
        if tile.sample in samples:
            status = formatting.get_sample_status(record, tile)
            text = status.text if tile.attacked == tile.clean else f"→ {tile.attacked}"
            url = display.get_image_url(samples[tile.sample], view.run.perturbation, display.THUMBNAIL_SIDE)
            tiles.append(SampleTile(tile.sample, url, tile.clean, Cell(text, status.role)))
    count, baseline = formatting.format_gallery_summary(record)
    return GalleryPanel(create_view_heading(view, f"The same pattern, on every photo: {count}"), baseline, tiles, None)


def build_models(context: PanelContext, view: RunView) -> ModelsPanel:
    run = view.run

    def create_card(result: formatting.ModelResult, thumbnail_url: str = "") -> ModelCard:
        cell = create_label_cell(result.prediction, result.outcome.role, f"{result.outcome.text} · {result.note}")
        return ModelCard(result.title, cell, thumbnail_url)

    def get_thumbnail_url(role: ImageRole) -> str:
        perturbation = run.generated if role == "generator" else run.perturbation
        return display.get_image_url(run.picture("source"), perturbation, display.THUMBNAIL_SIDE)

    results = formatting.list_transfer_results(run.record)
    missing = [each for each in list_classifications(context.state, view) if not each.is_finished]
    cards = [create_card(result) for result in results]
    cards += [ModelCard(get_model_title(each.model_name), create_pending(each, "Classifying")) for each in missing]
    headline = "What do other models say?"
    if results and not any(each.is_pending for each in missing):
        success_count = sum(result.outcome.success for result in results)
        headline = (
            f"The same picture works on {success_count} of {formatting.format_count(len(results), 'other model')}"
        )
    stages = [create_card(each, get_thumbnail_url(each.picture)) for each in formatting.list_stage_results(run.record)]
    return ModelsPanel(
        create_view_heading(view, headline),
        create_adversarial_picture(run),
        cards,
        stages,
        formatting.format_generator_note(run.record),
    )


def build_judge(context: PanelContext, view: RunView) -> JudgePanel:
    options = context.state.vqa_options
    subjects = get_subjects(view.run.record, options)
    titles = {"source": "Source object", "target": "Target object", "control": "Absent object"}
    return JudgePanel(
        heading=create_view_heading(view, "Ask a vision-language model about both pictures"),
        source=create_source_picture(view.run),
        adversarial=create_adversarial_picture(view.run),
        answers=build_answers(context, view, is_brief=False),
        question=TextField("Your own question", "question", options.question, "What animal is this?", "question"),
        subjects=[TextField(titles[role], role, text, action="question") for role, text in subjects.items()],
        paper_wording=Toggle("Also in the paper's wording", "paper_wording", options.paper_wording, "question"),
    )


def build_comparison(context: PanelContext, view: RunView) -> ComparisonPanel:
    other = context.state.comparison or view
    title = " against ".join(formatting.format_differences(view.run.record, other.run.record))
    return ComparisonPanel(Heading(title), [_create_compared_run(each) for each in (view, other)])


def _create_compared_run(view: RunView) -> ComparedRun:
    run = view.run
    record = run.record
    source = run.picture("source")
    claim: Cell | Pending = create_pending(ClassifyFirst(view), "Classifying")
    if view.is_classified:
        claim = Cell(formatting.format_headline(record), formatting.get_attack_status(record).role)
    samples = f"Sample photos: {formatting.format_gallery_summary(record)[0]}. " if record.gallery else ""
    pattern = create_picture(
        source,
        "The perturbation, amplified",
        caption=f"Change, ×{run.perturbation.amplification}",
        url=display.get_pattern_url(run.perturbation, source),
    )
    metrics = samples + formatting.format_distortion(record)
    return ComparedRun(pattern, create_adversarial_picture(run), claim, metrics, format_caption(record))


def build_details(context: PanelContext, view: RunView) -> DetailsPanel:
    record = view.run.record
    source = create_source_picture(view.run)
    metrics = [formatting.format_distortion(record), formatting.format_transform_results(record)]
    metrics.append(f"Made in {record.seconds:.0f} s on {record.device}")
    if source.crop:
        metrics.append("The models see the middle part that the other views outline, and only that part is changed")
    is_repeatable = record.complete or record.settings.get("stop_after")
    return DetailsPanel(
        heading=create_view_heading(view, "Up close"),
        source=source,
        adversarial=create_adversarial_picture(view.run),
        top_labels={
            "Photo": [create_label_cell(each, "clean") for each in record.top("source") or []],
            "Adversarial": [
                create_label_cell(each, formatting.get_attack_status(record).role)
                for each in record.top("adversarial") or []
            ],
        },
        metrics=[text for text in metrics if text],
        pending=None if record.visibility else create_pending(MeasureDistortion(view), "Measuring how much shows"),
        curve=create_score_curve(record, 0),
        command_note=(
            "The command that repeats this run, in its unpacked ZIP"
            if is_repeatable
            else "This run was stopped at an unknown step. The command makes it whole"
        ),
        command=record.command,
    )
