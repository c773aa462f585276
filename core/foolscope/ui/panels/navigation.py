"""The panels around the content: header, notice, section strip, start button, run menus and the presenter's bar."""

from dataclasses import dataclass

from foolscope.models.registry import get_model_title
from foolscope.reporting.formatting import format_count
from foolscope.runs.examples import load_example
from foolscope.runs.naming import format_strength, get_target_name, list_setting_notes
from foolscope.runs.schema import RunMetadata
from foolscope.ui.attack_tab import AttackTabState
from foolscope.ui.exports import ExportFormats, list_exports
from foolscope.ui.panels.components import START_VERBS, Option, PanelContext, create_options
from foolscope.ui.panels.fields import FileInput
from foolscope.ui.run_view import RunView, list_example_names
from foolscope.ui.sections import Section, list_sections
from foolscope.ui.settings import MAX_PAGE_EPS
from foolscope.ui.uploads import MAX_UPLOAD_MEGABYTES
from foolscope.ui.workers import TIME_LIMIT_SECONDS

_TABS = (
    ("universal", "Universal", "IntriUAP"),
    ("target", "Any target", "GAKer"),
    ("camera", "Camera", ""),
    ("stress", "Stress test", ""),
    ("how", "How it works", ""),
)
_LOST_REASONS = {
    "restart": "The server was restarted, and it keeps work only in memory.",
    "idle": "You were away for hours, and the server keeps work only for a while.",
    "memory": "The server ran short of memory while you were away.",
}
_LISTED_PARTIAL_ACCESS = ("vgg16", "paper", 0.25)  # the other partial-access examples are reached with the slider


@dataclass(frozen=True)
class HeaderPanel:
    tabs: list[Option]
    device_name: str
    is_disabled: bool


@dataclass(frozen=True)
class NoticePanel:
    message: str
    is_session_lost: bool


@dataclass(frozen=True)
class SectionsPanel:
    sections: list[Section]
    open_name: str


@dataclass(frozen=True)
class JobStatus:
    phase: str
    """Changes rarely, so screen readers announce it."""
    detail: str = ""
    """Changes with every step, so they do not."""
    fraction_done: float | None = None


@dataclass(frozen=True)
class StartPanel:
    verb: str
    status: JobStatus
    is_busy: bool
    can_stop: bool
    offers_cpu: bool


@dataclass(frozen=True)
class RunMenu:
    own_runs: list[Option]
    examples: list[Option]

    @property
    def has_selection(self) -> bool:
        return any(option.is_selected for option in (*self.own_runs, *self.examples))


@dataclass(frozen=True)
class ToolsPanel:
    runs: RunMenu | None
    comparisons: RunMenu | None
    run_upload: FileInput
    exports: list[ExportFormats]
    is_disabled: bool


@dataclass(frozen=True)
class PresenterBar:
    slide_number: int
    slide_count: int
    tabs: list[Option]
    runs: RunMenu | None
    eps: int
    max_eps: int
    start: StartPanel | None
    is_running: bool


def build_header(context: PanelContext) -> HeaderPanel:
    session = context.session
    tabs = [Option(name, title, name == session.tab, paper) for name, title, paper in _TABS]
    return HeaderPanel(tabs, context.backend.get_job_runner(session.on_cpu).device_name, session.lost)


def build_notice(context: PanelContext) -> NoticePanel | None:
    session = context.session
    if session.lost:
        return NoticePanel(_LOST_REASONS[session.lost_reason], is_session_lost=True)
    return NoticePanel(session.notice, is_session_lost=False) if session.notice else None


def build_sections(context: PanelContext) -> SectionsPanel:
    return SectionsPanel(list_sections(context.session), context.section.name)


def build_start(context: PanelContext) -> StartPanel:
    session = context.session
    state = context.state if context.is_attack_tab else session.evaluation_tab
    verb = START_VERBS[session.tab]
    status = get_job_status(context) or JobStatus(state.status or f"Press {verb} to make your own.")
    can_stop = session.task is not None and not session.task.stop_reason
    return StartPanel(verb, status, session.task is not None, can_stop, session.quota_exceeded and not session.task)


def get_job_status(context: PanelContext) -> JobStatus | None:
    """Return what the visitor's job is doing, on whichever tab; None without a job."""
    task = context.session.task
    if not task:
        return None
    prefix = "" if context.task else "On another tab: "
    if task.stop_reason:
        return JobStatus(f"{prefix}Stopping…")
    if context.jobs_ahead:
        jobs = format_count(context.jobs_ahead, "job")
        return JobStatus(f"{prefix}Waiting: {jobs} ahead of yours, {TIME_LIMIT_SECONDS // 60} minutes each at most.")
    if not task.progress:
        return JobStatus(f"{prefix}Loading the models; a first use downloads them…")
    step = task.progress.step
    detail = f": {step.done} of {step.total}" if step.total > 1 else ""
    if (seconds := task.progress.seconds_left) is not None:
        detail += f" · about {seconds:.0f} s left" if seconds < 100 else f" · about {seconds / 60:.0f} min left"
    return JobStatus(prefix + step.phase, detail, step.done / max(step.total, 1))


def build_tools(context: PanelContext) -> ToolsPanel:
    upload = FileInput("Your run ZIP…", "open", max_megabytes=MAX_UPLOAD_MEGABYTES)
    exports = list_exports(context.session)
    if not context.is_attack_tab:
        return ToolsPanel(None, None, upload, exports, bool(context.task))
    state = context.state
    runs = _create_run_menu(state, context.view)
    return ToolsPanel(runs, _create_run_menu(state, state.comparison), upload, exports, bool(context.task))


def build_presenter_bar(context: PanelContext) -> PresenterBar:
    session = context.session
    sections = list_sections(session)
    return PresenterBar(
        slide_number=sections.index(context.section) + 1,
        slide_count=len(sections),
        tabs=create_options([(name, title) for name, title, _ in _TABS], [session.tab]),
        runs=_create_run_menu(context.state, context.view) if context.is_attack_tab else None,
        eps=int(context.state.request.attack.eps) if context.is_attack_tab else 0,
        max_eps=MAX_PAGE_EPS,
        start=build_start(context) if session.tab in START_VERBS else None,
        is_running=bool(context.task),
    )


def _create_run_menu(state: AttackTabState, selected: RunView | None) -> RunMenu:
    selected_keys = [selected.key] if selected else []
    own_runs = [(view.key, _format_own_run_title(view)) for view in state.history]
    records = {name: load_example(name).record for name in list_example_names(universal=state.tab == "universal")}
    examples = [
        (name, _format_run_title(record))
        for name, record in records.items()
        if name in selected_keys or _is_listed_example(record)
    ]
    return RunMenu(create_options(own_runs, selected_keys), create_options(examples, selected_keys))


def _is_listed_example(record: RunMetadata) -> bool:
    access = record.settings.get("access", 1)
    return access == 1 or (record.model, record.settings.get("recipe"), access) == _LISTED_PARTIAL_ACCESS


def _format_run_title(record: RunMetadata) -> str:
    attack = record.attack
    aim = record.settings.get("aim")
    if attack.universal:
        subject = get_model_title(record.model)
        parts = [
            attack.method,
            "for transfer" if aim == "transfer" else "",
            record.get_threat_model(record.model).detail,
        ]
    else:
        top = record.top("source")
        subject = top[0].label if top else "Your photo"
        surrogates = " + ".join(map(get_model_title, attack.seen))
        parts = [str(aim) if aim in ("shareable", "invisible") else attack.method, surrogates]
    if target := get_target_name(record):
        subject += f" → {target}"
    return ", ".join([subject, *filter(None, parts)])


def _format_own_run_title(view: RunView) -> str:
    """Every setting that differs from its default is named, so that two different runs never share a title."""
    record = view.run.record
    settings = record.settings
    parts = [_format_run_title(record), format_strength(record)]
    parts += list_setting_notes(settings)
    if seed := settings.get("seed"):
        parts.append(f"seed {seed}")
    return ", ".join(parts if record.complete else [*parts, "stopped"])
