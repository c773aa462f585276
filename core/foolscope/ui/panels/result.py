"""The first view of an attack tab: photo + perturbation = adversarial image, with what the models say of each."""

from dataclasses import dataclass

from foolscope.data.images import get_image_shape
from foolscope.errors import FoolscopeError
from foolscope.models.registry import get_model_title
from foolscope.reporting.formatting import format_headline, get_attack_status
from foolscope.runs.naming import format_caption, get_target_name
from foolscope.runs.schema import Run, RunMetadata
from foolscope.ui import display
from foolscope.ui.attack_tab import get_target_text
from foolscope.ui.computations import ClassifyFirst
from foolscope.ui.panels.answers import Answers, build_answers
from foolscope.ui.panels.components import (
    ORIGIN_TITLES,
    START_VERBS,
    Cell,
    Heading,
    PanelContext,
    Pending,
    Picture,
    VerdictRow,
    create_label_cell,
    create_pending,
    create_picture,
)
from foolscope.ui.panels.navigation import get_job_status
from foolscope.ui.run_view import RunView
from foolscope.ui.target_names import check_target_name


@dataclass(frozen=True)
class ScoreCurve:
    title: str
    points: str


@dataclass(frozen=True)
class ResultPanel:
    heading: Heading
    source: Picture
    pattern: Picture
    adversarial: Picture
    target_name: str
    target_url: str
    labels: VerdictRow | None
    answers: Answers | None
    curve: ScoreCurve | None
    measured_rate: str
    stale_note: str
    download_title: str


def build_result(context: PanelContext) -> ResultPanel:
    state = context.state
    source = state.request.source
    if source is None:
        raise FoolscopeError(f"The {state.tab} tab's request has no source image.")
    view = context.view
    progress = context.task.progress if context.task else None
    live_run = progress.run if progress else None
    run = view.run if view else live_run
    perturbation = run.perturbation if run else None
    is_classified = view is not None and view.is_classified
    status = get_attack_status(view.run.record) if view and is_classified else None
    get_url = display.get_image_url if view else display.get_preview_url
    target = state.request.target
    height, width = get_image_shape(source)
    return ResultPanel(
        heading=_create_heading(context, run),
        source=create_picture(source, "The clean photo", caption="Photo", role="clean", outline=perturbation),
        pattern=create_picture(
            source,
            "The perturbation, amplified",
            caption=f"Change, amplified ×{perturbation.amplification}" if perturbation else "Change",
            url=display.get_pattern_url(perturbation, source) if perturbation else "",
        ),
        adversarial=create_picture(
            source,
            "The adversarial photo",
            caption=f"Adversarial: {status.text}" if status else "Adversarial",
            role=status.role if status else "",
            url=get_url(source, perturbation) if perturbation else "",
            outline=perturbation,
        ),
        target_name=get_target_name(run.record) if run else get_target_text(state.request),
        target_url=(
            display.get_image_url(target.photo, side=display.THUMBNAIL_SIDE)
            if target and target.photo is not None
            else ""
        ),
        labels=create_label_row(run.record, view) if run else None,
        answers=build_answers(context, view, is_brief=True) if view and is_classified else None,
        curve=create_score_curve(live_run.record, progress.step.total) if progress and live_run else None,
        measured_rate=_format_measured_rate(context, view.run.record) if view else "",
        stale_note=f"Settings changed since this run: press {START_VERBS[state.tab]}."
        if view and state.is_stale
        else "",
        download_title=f"Download PNG, {width}×{height}" if view else "",
    )


def create_view_heading(view: RunView, text: str) -> Heading:
    """Return `text` above the run's origin, method, surrogates, threat model and ε."""
    record = view.run.record
    caveat = "" if record.attack.convolutional else " · not a CNN, so outside the paper's theory"
    return Heading(text, ORIGIN_TITLES[view.origin], format_caption(record) + caveat)


def _create_heading(context: PanelContext, run: Run | None) -> Heading:
    if view := context.view:
        record = view.run.record
        question = f"What does {get_model_title(record.model)} see?"
        return create_view_heading(view, format_headline(record) if view.is_classified else question)
    if context.task and (status := get_job_status(context)):
        return Heading(
            "The change is forming", "Live", format_caption(run.record, running=True) if run else status.phase
        )
    unknown = check_target_name(context.state, context.backend)
    if unknown and not unknown.is_accepted:
        return Heading(
            f"Which class do you mean by “{unknown.name}”?", caption="Choose one under the name that you typed."
        )
    return Heading("Nothing has been made with these choices yet", "Ready", f"Press {START_VERBS[context.state.tab]}.")


def create_label_row(record: RunMetadata, view: RunView | None) -> VerdictRow:
    """Return the first classifier's labels. `view` is None for a running job, whose labels are provisional."""
    clean = record.top("source")
    adversarial = record.top("adversarial")
    cell: Cell | Pending | None = create_pending(ClassifyFirst(view), "Classifying") if view else None
    if adversarial:
        cell = create_label_cell(adversarial[0], get_attack_status(record).role if clean else "")
    cells = [create_label_cell(clean[0], "clean") if clean else None, cell]
    return VerdictRow(
        "label", f"What {get_model_title(record.model)} sees", cells, f"({record.get_threat_model(record.model).name})"
    )


def create_score_curve(record: RunMetadata, step_count: int) -> ScoreCurve | None:
    """Return the attack's score over `step_count` steps; None with fewer than two points."""
    if len(record.curve) < 2:
        return None
    last_step = max(step_count, record.curve[-1][0])
    return ScoreCurve(f"{record.attack.curve}, by step", display.format_score_curve(record.curve, last_step))


def _format_measured_rate(context: PanelContext, record: RunMetadata) -> str:
    """Return how typical a stored run is; empty for a run that has no benchmark results."""
    sentences = []
    if measured := record.measured:
        outcome = "made the target the label of" if get_target_name(record) else "changed the label of"
        subject = "this pattern" if record.attack.universal else "this method"
        sentences.append(
            f"{subject} {outcome} {measured.hits / measured.n:.0%} of {measured.n:,} test photos "
            f"(random noise: {measured.noise_hits / measured.n:.0%})"
        )
    judge = context.state.judge or context.backend.judge
    for benchmark in record.vqa_benchmarks:
        if benchmark.judge == judge:
            outcome = "said yes to the target" if get_target_name(record) else "denied what the photo shows"
            sentences.append(
                f"{get_model_title(judge)} {outcome} in {benchmark.hits / benchmark.n:.0%} of {benchmark.n:,} such "
                f"runs (clean photos: {benchmark.clean_hits / benchmark.n:.0%})"
            )
    return f"Measured: {'; '.join(sentences)}." if sentences else ""
