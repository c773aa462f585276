"""Files for the visitor to save.

Modules that import matplotlib are imported on first use, to keep start-up quick.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, cast

from foolscope.constants import Slide
from foolscope.data.images import encode_png
from foolscope.errors import require
from foolscope.evaluation.audit.findings import Findings
from foolscope.explain import Explanations
from foolscope.runs.io import create_zip, encode_run_zip
from foolscope.runs.schema import Run
from foolscope.ui.actions import ActionContext
from foolscope.ui.computations import ApplyDefence, ClassifyFirst, Computation, ExplainRun, MeasureDefenceCost
from foolscope.ui.lessons import find_lesson_figure
from foolscope.ui.run_view import RunView
from foolscope.ui.sections import get_open_section, list_sections
from foolscope.ui.session import Session
from foolscope.ui.view_tasks import (
    EXPLANATIONS,
    ViewWork,
    create_defence_question,
    create_judge_question,
    list_defended_views,
    list_record_updates,
)

type Export = tuple[str, Callable[[], bytes]]
"""A file name, and the function that encodes the file. Call it without the session's lock."""

FIGURE_FORMATS = ("png", "pdf", "svg")
_WHOLE_RUN_EXPORTS = ("deck", "handout")


@dataclass(frozen=True)
class ExportFormats:
    """One exportable item. An export action's `name` is the item's, and its `value` one of `suffixes`."""

    title: str
    name: str
    suffixes: Sequence[str]


def list_exports(session: Session) -> list[ExportFormats]:
    """Return what the session's current tab can export."""
    if session.get_running_task(session.tab) or session.tab == "camera":
        return []
    if session.tab == "how":
        return [ExportFormats("This figure", get_open_section(session).name, FIGURE_FORMATS)]
    if session.tab == "stress":
        is_audit = isinstance(session.evaluation_tab.report.result, Findings)
        exports = [ExportFormats("Table", "results", ("csv", "json")), ExportFormats("Plots", "plots", FIGURE_FORMATS)]
        return [ExportFormats("Report", "report", ("html",)), *exports] if is_audit else exports
    view = session.get_attack_tab(session.tab).view
    if not view:
        return []
    exports = [
        ExportFormats("All slides", "deck", ("pdf",)),
        ExportFormats("Handout", "handout", ("html",)),
        ExportFormats("Run", "run", ("zip",)),
        ExportFormats("Adversarial photo", "photo", ("png",)),
        ExportFormats("Animation", "animation", ("gif",)),
    ]
    slides = {each.name: each.title for each in list_sections(session) if each.is_slide and each.name != "access"}
    if len(view.run.record.curve) > 1:
        slides["curve"] = "Curve"
    return exports + [ExportFormats(f"Slide: {title}", name, FIGURE_FORMATS) for name, title in slides.items()]


def prepare_export(context: ActionContext) -> Export:
    """Return the export that the action names: an item of `list_exports`, by default in its first format."""
    action = context.action
    session = context.session
    require(not session.get_running_task(action.tab), "Wait for the run to end, or stop it.")
    require(action.tab == session.tab, "The result has changed since you pressed. Press again.")
    items = {each.name: each.suffixes for each in list_exports(session)}
    require(action.name in items, f"name must be one of {', '.join(items)}; got {action.name[:50]!r}.")
    suffixes = items[action.name]
    suffix = action.value or suffixes[0]
    require(suffix in suffixes, f"value must be one of {', '.join(suffixes)}; got {suffix[:50]!r}.")
    if action.tab == "how":
        from foolscope.reporting.style import render_figure

        figure = find_lesson_figure(session, action.name)
        return f"{action.name}.{suffix}", lambda: render_figure(figure.create(action.theme), suffix)
    if action.tab == "stress":
        return _prepare_report_export(context, suffix)
    if action.name == "photo":
        run = context.get_view().run
        return "adversarial.png", lambda: encode_png(run.picture("adversarial"))
    stem = "slides" if action.name == "deck" else action.name
    return f"{action.tab}-{stem}.{suffix}", _RunExport(context, context.get_view(), suffix).encode


def _prepare_report_export(context: ActionContext, suffix: str) -> Export:
    from foolscope.reporting import audit_report, export, style

    report = context.session.evaluation_tab.report
    result = report.result
    if context.action.name == "results":
        rows = [row.as_dict() for row in (result.rows if isinstance(result, Findings) else result)]
        return f"results.{suffix}", lambda: export.export_tables(rows)[f"results.{suffix}"]
    if context.action.name == "report" and isinstance(result, Findings):
        return "report.html", lambda: audit_report.render_audit_report(result, "The Stress test tab")

    def encode_plots() -> bytes:
        figures = {name: create(context.action.theme) for name, create in report.get_plot_factories().items()}
        return create_zip({f"{name}.{suffix}": style.render_figure(each, suffix) for name, each in figures.items()})

    return f"plots-{suffix}.zip", encode_plots


class _RunExport:
    """An export of a run. It is created under the session's lock, and first computes whatever the file lacks."""

    def __init__(self, context: ActionContext, view: RunView, suffix: str) -> None:
        self.context = context
        self.state = copy(context.get_attack_tab())  # the visitor may change the controls before `encode` ends
        self.view = view
        self.suffix = suffix
        self.name = context.action.name
        is_whole_run = self.name in _WHOLE_RUN_EXPORTS
        self.sections = [each.name for each in list_sections(context.session)] if is_whole_run else [self.name]

    def encode(self) -> bytes:
        """Return the file. If a computation fails, the file goes without it, and the page says so."""
        session = self.context.session
        errors = []
        for computation in self._iterate_computations():
            if computation.is_pending:
                ViewWork(session, self.context.backend, computation).execute()
            require(self.view.is_classified, computation.error)
            if computation.error and not computation.is_finished and computation.error not in errors:
                errors.append(computation.error)
        if errors:
            with session.lock:
                session.notice = f"The export lacks what could not be computed. {' '.join(errors)}"
        return self._encode_run(self.view.run)

    def _iterate_computations(self) -> Iterator[Computation[Any]]:
        """Lazy, since later computations are built from the results of earlier ones."""
        state = self.state
        view = self.view
        backend = self.context.backend
        yield from (ClassifyFirst(each) for each in (view, state.comparison) if each)
        if self.name == "animation":
            return
        yield from list_record_updates(state, view, backend)
        yield from (ExplainRun(view, EXPLANATIONS[name]) for name in self.sections if name in EXPLANATIONS)
        if self.name == "judge":
            yield create_judge_question(state, view, backend)
        if "defence" in self.sections:
            yield MeasureDefenceCost(view, state.defence_name)
            for each in list_defended_views(state, view):
                yield ApplyDefence(each, state.defence_name)
                yield from filter(None, [create_defence_question(state, each, backend)])

    def _collect_explanations(self, view: RunView) -> Explanations:
        results = {name: ExplainRun(view, function).result for name, function in EXPLANATIONS.items()}
        question = create_defence_question(self.state, view, self.context.backend)
        return Explanations(
            heatmaps=results["heatmaps"],
            path=results["path"],
            growth=results["layers"],
            fade=results["fade"],
            defence=ApplyDefence(view, self.state.defence_name).result,
            defence_cost=MeasureDefenceCost(self.view, self.state.defence_name).result,
            defence_answers=question.result if question else None,
        )

    def _encode_run(self, run: Run) -> bytes:
        from foolscope.reporting import export, handout

        theme = self.context.action.theme
        comparison = self.state.comparison
        other = comparison.run if comparison and comparison.is_classified else None
        explanations = self._collect_explanations(self.view)
        match self.name, list_defended_views(self.state, self.view):
            case "run", _:
                return encode_run_zip(run)
            case "handout", _:
                return handout.render_handout(run, explanations)
            case "deck", _:
                return export.export_deck(run, theme, other, explanations)
            case "animation", _:
                return export.export_slide(run, "gif")
            case "comparison", _:
                require(other, "The other run could not be classified.")
                return export.export_slide(run, self.suffix, theme, beside=other)
            case "defence", [first, _]:
                first_explanations = self._collect_explanations(first)
                return export.export_slide(
                    first.run, self.suffix, theme, "defence", run, first_explanations, explanations
                )
        return export.export_slide(run, self.suffix, theme, cast(Slide, self.name), explanations=explanations)
