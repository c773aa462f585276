"""The content of the Camera, Stress test and How it works tabs."""

from dataclasses import dataclass, field
from functools import partial

from foolscope.data.samples import load_full_size_sample
from foolscope.evaluation.audit.findings import Findings
from foolscope.evaluation.results import EvaluationTable, Row
from foolscope.models.registry import get_model_title
from foolscope.reporting import formatting
from foolscope.runs.naming import format_caption, get_target_name
from foolscope.ui import camera, display
from foolscope.ui.attack_tab import get_target_text
from foolscope.ui.exports import ExportFormats, list_exports
from foolscope.ui.lessons import find_lesson_figure
from foolscope.ui.panels.components import Heading, PanelContext, create_options
from foolscope.ui.panels.fields import Choice
from foolscope.ui.panels.navigation import get_job_status
from foolscope.ui.run_view import ONE_PASS_GENERATOR, Origin
from foolscope.ui.session import Session
from foolscope.ui.settings import list_methods


@dataclass(frozen=True)
class CameraPanel:
    heading: Heading
    attack: Choice
    sample_url: str


@dataclass(frozen=True)
class ReportPanel:
    heading: Heading
    notes: list[str] = field(default_factory=list)
    stale_note: str = ""
    plot_url: str = ""
    plot_title: str = ""
    table: list[list[str]] = field(default_factory=list)


@dataclass(frozen=True)
class LessonPanel:
    name: str
    title: str
    figure_url: str
    is_diagram: bool
    """A diagram has its own headline and credit, so it is a whole slide."""
    has_one_pass_weights: bool
    exports: list[ExportFormats]


def build_camera(context: PanelContext) -> CameraPanel:
    session = context.session
    state = session.get_attack_tab(session.camera)
    record = state.view.run.record if state.view else None
    if state.tab == "universal":
        caption = format_caption(record) if record else "The Universal tab shows no pattern yet."
        heading = Heading("One pattern, on whatever the camera sees", "Live", caption)
    else:
        request = camera.create_generator_request(state.request)
        name = get_target_name(record) if record else get_target_text(request)
        surrogates = " + ".join(map(get_model_title, request.models))
        caption = f"The generator alone · {surrogates} · white-box · ε = {request.attack.eps}/255"
        heading = Heading(
            f"Whatever the camera sees, as {f'“{name}”' if name else 'the target photo'}", "Live", caption
        )
    attacks = create_options([("universal", "The universal pattern"), ("target", "The generator")], [session.camera])
    return CameraPanel(
        heading,
        Choice("Attack", "camera", attacks, action="camera"),
        display.get_image_url(load_full_size_sample("dog")),
    )


def get_camera_key(session: Session) -> str:
    """Return a value that changes whenever the camera's attack does, so that the script clears its old frames."""
    state = session.get_attack_tab(session.camera)
    return f"{state.tab} {state.revision}"


def build_report(context: PanelContext) -> ReportPanel:
    if context.task and (status := get_job_status(context)):
        return ReportPanel(Heading("Measuring", "Live", status.phase + status.detail))
    state = context.session.evaluation_tab
    report = state.report
    result = report.result
    headline = result.verdict if isinstance(result, Findings) else _format_stress_headline(result)
    heading = Heading(headline, "Stored example" if report.origin is Origin.STORED else "Your test", report.caption)
    notes = result.warnings if isinstance(result, Findings) else []
    stale_note = "Settings changed since this test: press Test." if state.is_stale else ""
    section = context.section
    if section.name == "table":
        table = result.rows.format_cells() if isinstance(result, Findings) else EvaluationTable(result).format_cells()
        return ReportPanel(heading, notes, stale_note, table=table)
    create_figure = partial(report.get_plot_factories()[section.name], context.theme)
    url = display.get_figure_url(report, (section.name, context.theme), create_figure)
    return ReportPanel(heading, notes, stale_note, url, section.title)


def _format_stress_headline(rows: list[Row]) -> str:
    """Return the result on the first model, without a defence, beside random noise."""
    attack = next((row for row in rows if row.perturbation == "attack" and not row.swept), None)
    if not attack:
        return "How far does the attack carry?"
    model = get_model_title(attack.model)
    claim = f"makes {model} see “{attack.target}” in" if attack.target else f"fools {model} on"
    headline = f"The attack {claim} {attack.hits} of {formatting.format_count(attack.n, 'photo')}"
    key = (attack.model, attack.defence, attack.eps, attack.metric)
    noise = [
        row for row in rows if row.perturbation == "noise" and (row.model, row.defence, row.eps, row.metric) == key
    ]
    return f"{headline}; random noise, {noise[0].hits}" if noise else headline


def build_lesson(context: PanelContext) -> LessonPanel:
    section = context.section
    figure = find_lesson_figure(context.session, section.name)
    url = display.get_figure_url(figure.run, (section.name, context.theme), partial(figure.create, context.theme))
    return LessonPanel(
        section.name,
        section.title,
        url,
        figure.is_diagram,
        ONE_PASS_GENERATOR in list_methods(),
        list_exports(context.session),
    )
