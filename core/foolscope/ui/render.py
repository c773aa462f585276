"""The one function that turns a session into the page's HTML."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from foolscope.constants import Theme
from foolscope.ui.backend import InferenceBackend
from foolscope.ui.panels import controls, copy_check, defence, evidence, explanation, navigation, other_tabs, result
from foolscope.ui.panels.components import START_VERBS, PanelContext, Pending
from foolscope.ui.run_view import RunView
from foolscope.ui.session import Session
from foolscope.ui.view_tasks import has_pending_work

# A panel's builder returns the view model that its template, of the same name, receives as `panel`.
_BUILDERS: dict[str, Callable[[PanelContext], object]] = {
    "top": navigation.build_header,
    "notice": navigation.build_notice,
    "controls": controls.build_controls,
    "start": navigation.build_start,
    "settings": controls.build_settings,
    "tools": navigation.build_tools,
    "sections": navigation.build_sections,
    "equation": result.build_result,
    "report": other_tabs.build_report,
    "camera": other_tabs.build_camera,
    "how": other_tabs.build_lesson,
    "bar": navigation.build_presenter_bar,
}
# The same for sections about a run that its first classifier has labelled.
_VIEW_BUILDERS: dict[str, Callable[[PanelContext, RunView], object]] = {
    "gallery": evidence.build_gallery,
    "models": evidence.build_models,
    "judge": evidence.build_judge,
    "comparison": evidence.build_comparison,
    "details": evidence.build_details,
    "heatmaps": explanation.build_heatmaps,
    "path": explanation.build_path,
    "layers": explanation.build_layers,
    "access": explanation.build_access,
    "fade": explanation.build_fade,
    "defence": defence.build_defence,
    "copy": copy_check.build_copy_check,
}

SIDE_PANELS = ("controls", "start", "settings", "tools")
MAIN_PANELS = ("sections", "equation", *_VIEW_BUILDERS, "report", "camera", "how")

_templates = Environment(
    loader=PackageLoader("foolscope.ui"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters["percent"] = lambda fraction: f"{fraction:.0%}"
_templates.tests["pending"] = lambda value: isinstance(value, Pending)


@dataclass(frozen=True)
class RenderedPage:
    panels: dict[str, str]
    """The HTML of every panel, by name; empty for one that is not shown."""
    state: dict[str, Any]
    """What the browser's script needs to know."""


def render_page(session: Session, backend: InferenceBackend, theme: Theme, jobs_ahead: int) -> RenderedPage:
    """Render `session`, whose lock the caller holds. `jobs_ahead` is the number of jobs queued before its own."""
    context = PanelContext(session, backend, theme, jobs_ahead)
    view = context.view
    panels = dict.fromkeys((*_BUILDERS, *_VIEW_BUILDERS), "")
    for name in _list_shown_panels(context):
        model = _VIEW_BUILDERS[name](context, view) if view and name in _VIEW_BUILDERS else _BUILDERS[name](context)
        if model is not None:
            panels[name] = _templates.get_template(f"{name}.html").render(panel=model).strip()
    state = {
        "tab": session.tab,
        "view": view.id if view else "",
        "busy": session.task is not None or has_pending_work(session, backend),
        "running": context.task is not None,
        "presenting": session.presenting and not session.lost,
        "camera": other_tabs.get_camera_key(session) if session.tab == "camera" else None,
    }
    return RenderedPage(panels, state)


def _list_shown_panels(context: PanelContext) -> list[str]:
    session = context.session
    if session.lost:
        return ["top", "notice"]
    content = context.section.panel
    if context.view and not context.view.is_classified:
        content = "equation"  # it shows the wait for the label, or the failure
    if session.presenting:
        return ["top", "notice", content, "bar"]
    names = ["top", "notice", content]
    if session.tab in START_VERBS:
        names += SIDE_PANELS
    return names if session.tab == "camera" else [*names, "sections"]
