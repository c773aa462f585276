"""What a visitor can do. Each action changes the session or raises `FoolscopeError`, and none runs a model."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import cast, get_args

from pydantic import BaseModel, Field

from foolscope.constants import DEFAULT_SURROGATES, Theme
from foolscope.data.images import FULL_MEGAPIXELS, STANDARD_SIDE, UInt8Image, load_photo, read_megapixels
from foolscope.data.samples import get_sample_name, load_full_size_sample, load_samples
from foolscope.errors import FoolscopeError, require
from foolscope.runs.io import open_run
from foolscope.runs.schema import QuestionSubject, Run
from foolscope.transforms import DEFENCE_TYPES, DEFENCES
from foolscope.ui import camera
from foolscope.ui.attack_tab import AttackTab, AttackTabState, get_target_text
from foolscope.ui.backend import InferenceBackend
from foolscope.ui.evaluation_tab import AUDIT_EPS, EXTRAS, EvaluationTabState, Subject
from foolscope.ui.run_view import Origin, RunView
from foolscope.ui.sections import get_open_section, list_sections
from foolscope.ui.session import Session, Tab
from foolscope.ui.settings import MAX_PAGE_EPS, PAPER_SURROGATES, create_defended_request, replace_setting
from foolscope.ui.target_names import check_target_name
from foolscope.ui.tasks import create_attack_task, create_evaluation_task
from foolscope.ui.uploads import open_upload
from foolscope.ui.workers import JobWorker
from foolscope.vlm.prompts import validate_text

SURROGATE_PRESETS = {"default": DEFAULT_SURROGATES, "paper": PAPER_SURROGATES}
_MAX_FILE_NAME_LENGTH = 200


class Action(BaseModel):
    """One use of a control. `tab` and `view` are what the page showed at that moment."""

    id: str = Field("", max_length=64)
    do: str
    name: str = Field("", max_length=300)
    value: str = Field("", max_length=2_000_000)
    file: str = ""
    """An upload's path; `value` is then its original file name."""
    tab: Tab = "universal"
    view: str = ""
    theme: Theme = "light"
    """For an export."""


@dataclass(frozen=True)
class Upload:
    """The decoded file of an action. It is read before the session is locked, since that can take seconds."""

    photo: UInt8Image | None = None
    run: Run | None = None
    note: str = ""

    @classmethod
    def from_action(cls, action: Action) -> "Upload":
        """Decode and delete `action.file`. An unreadable stress-test photo gives only a `note`; other files raise."""
        if not action.file:
            return cls()
        name = action.value[:_MAX_FILE_NAME_LENGTH]
        with open_upload(action.file) as path:
            if action.do == "open":
                return cls(run=open_run(path, name, max_megapixels=FULL_MEGAPIXELS))
            if action.do == "photos":
                try:
                    return cls(load_photo(path, name=name))
                except FoolscopeError as error:
                    return cls(note=str(error))
            if action.name == "target":
                return cls(load_photo(path, size=STANDARD_SIDE, name=name))
            is_scaled_down = read_megapixels(path, name) > FULL_MEGAPIXELS
            note = f"{name} was scaled down to {FULL_MEGAPIXELS} megapixels." if is_scaled_down else ""
            return cls(load_photo(path, size="full", name=name), note=note)


@dataclass(frozen=True)
class ActionContext:
    """One action, with everything that its handler may read or change."""

    session: Session
    action: Action
    upload: Upload
    backend: InferenceBackend
    jobs: JobWorker

    def get_attack_tab(self, tab: Tab | None = None) -> AttackTabState:
        """Return the state of `tab`, by default the action's own. Raises while that tab's job runs."""
        tab = tab or self.action.tab
        _require_choice("tab", tab, get_args(AttackTab))
        require(not self.session.get_running_task(tab), "Wait for the run to end, or stop it.")
        return self.session.get_attack_tab(cast(AttackTab, tab))

    def get_evaluation_tab(self) -> EvaluationTabState:
        """Return the Stress test tab's state. Raises while its job runs."""
        require(not self.session.get_running_task("stress"), "Wait for the test to end, or stop it.")
        return self.session.evaluation_tab

    def get_view(self) -> RunView:
        """Return the shown view. Raises unless it is the one that the page showed when the control was used."""
        view = self.get_attack_tab().view
        if view is None or view.id != self.action.view:
            raise FoolscopeError("The result has changed since you pressed. Press again.")
        return view


def _require_choice(parameter: str, value: str, choices: Collection[str]) -> None:
    require(value in choices, f"{parameter} must be one of {', '.join(choices)}; got {value[:50]!r}.")


def _toggle_item(items: Sequence[str], item: str) -> list[str]:
    return [each for each in items if each != item] if item in items else [*items, item]


def _select_tab(context: ActionContext) -> None:
    _require_choice("tab", context.action.value, get_args(Tab))
    context.session.tab = cast(Tab, context.action.value)


def _select_section(context: ActionContext) -> None:
    """A section that has since become unavailable leaves the first one open."""
    context.session.sections[context.action.tab] = context.action.value[:50]


def _move_slide(context: ActionContext) -> None:
    session = context.session
    sections = list_sections(session)
    index = sections.index(get_open_section(session)) + (1 if context.action.value == "next" else -1)
    session.sections[session.tab] = sections[max(0, min(index, len(sections) - 1))].name


def _set_presenting(context: ActionContext) -> None:
    context.session.presenting = context.action.value == "on"


def _select_camera_attack(context: ActionContext) -> None:
    _require_choice("camera", context.action.value, get_args(AttackTab))
    context.session.camera = cast(AttackTab, context.action.value)


def _dismiss_notice(context: ActionContext) -> None:
    session = context.session
    if session.lost:
        session.lost = False
        session.has_work = False


def _set_control(context: ActionContext) -> None:
    state = context.get_attack_tab()
    request = state.request
    value = context.action.value
    match context.action.name:
        case "victim":
            _require_model(context, value, request.models)
            state.set_request(replace(request, models=[value]))
        case "surrogate":
            _require_model(context, value, request.models)
            models = _toggle_item(request.models, value)
            require(models, "Keep at least one surrogate.")
            state.set_request(replace(request, models=models))
        case "surrogates":
            _require_choice("surrogates", value, SURROGATE_PRESETS)
            state.set_request(replace(request, models=list(SURROGATE_PRESETS[value]), judge=None))
        case "other":
            _require_model(context, value, state.other_models)
            state.other_models = tuple(_toggle_item(state.other_models, value))
        case "judge":
            judge = None if request.judge else context.backend.judge
            state.set_request(replace(request, judge=judge))
        case "defence":
            state.remove_defence()
        case "aimed":
            state.toggle_target()
        case "name" | "target":
            state.set_target_name(validate_text(value))
        case "phrase":
            state.accepted_phrase = get_target_text(request)
        case "aim":
            state.set_aim(value)
        case "kind":
            state.set_method(value)
        case name:
            state.set_request(replace_setting(request, name, value))


def _require_model(context: ActionContext, name: str, current: Sequence[str]) -> None:
    """A model that came with an opened run can be removed even if the server does not offer it."""
    if name not in current:
        context.backend.require_offered([name])


def _step_eps(context: ActionContext) -> None:
    """The step is relative, so that quick presses add up."""
    state = context.get_attack_tab()
    eps = state.request.attack.eps + (1 if context.action.value == "up" else -1)
    state.set_request(replace_setting(state.request, "eps", str(max(0, min(eps, MAX_PAGE_EPS)))))


def _pick_photo(context: ActionContext) -> None:
    state = context.get_attack_tab()
    role = context.action.name
    _require_choice("name", role, ("source", "target"))
    image = context.upload.photo
    if image is None:
        sample = context.action.value
        _require_choice("sample", sample, load_samples())
        # The gallery labels the square samples, and a click on one must show the same labels.
        is_full_size = state.tab == "target" and role == "source"
        image = load_full_size_sample(sample) if is_full_size else load_samples()[sample]
    if role == "source":
        state.set_source(image, context.upload.note)
    else:
        state.set_target_image(image)
    if not state.view or context.session.sections.get(state.tab) == "gallery":
        context.session.sections.pop(state.tab, None)


def _open_run(context: ActionContext) -> None:
    run = context.upload.run
    if run is None:
        state = context.get_attack_tab()
        state.open_view(state.find_view(context.action.value))
        return
    view = RunView.from_run(run, Origin.OPENED)
    state = context.get_attack_tab("universal" if run.record.attack.universal else "target")
    state.add_to_history(view)
    # A sample is one click away, so it yields to the file's own photo. An uploaded photo would be lost.
    state.open_view(view, keep_source=not get_sample_name(state.request.source))
    context.session.tab = state.tab
    context.session.sections.pop(state.tab, None)


def _compare_with_run(context: ActionContext) -> None:
    state = context.get_attack_tab()
    key = context.action.value
    state.set_comparison(state.find_view(key) if key else None)
    if key:
        context.session.sections[state.tab] = "comparison"


def _start_job(context: ActionContext) -> None:
    """A press while a job runs, such as the second of a double click, does nothing."""
    session = context.session
    if session.task:
        return
    session.on_cpu |= context.action.value == "cpu"
    if context.action.tab == "stress":
        session.quota_exceeded = False
        context.jobs.submit(session, create_evaluation_task(session, context.backend))
    else:
        _submit_attack(context, context.get_attack_tab(), "equation")


def _submit_attack(context: ActionContext, state: AttackTabState, section: str) -> None:
    """Queue the request of `state`, and open `section` for its result."""
    session = context.session
    unknown = check_target_name(state, context.backend)
    if unknown and not unknown.is_accepted:
        advice = f"Choose one: {', '.join(unknown.matches)}." if unknown.matches else "Try another word, or a photo."
        raise FoolscopeError(f"“{unknown.name}” is not one of {unknown.model_title}'s classes. {advice}")
    session.quota_exceeded = False
    context.jobs.submit(session, create_attack_task(session, state, context.backend))
    session.sections[state.tab] = section


def _stop_job(context: ActionContext) -> None:
    context.jobs.stop(context.session)


def _set_defence(context: ActionContext) -> None:
    state = context.get_attack_tab()
    value = context.action.value
    if context.action.name == "type":
        _require_choice("type", value, DEFENCE_TYPES)
        state.defence = (value, DEFENCE_TYPES[value].default)
        return
    key, _ = state.defence
    levels = {str(index): level for index, level in enumerate(DEFENCE_TYPES[key].levels)}
    _require_choice("level", value, levels)
    state.defence = (key, levels[value])


def _attack_through_defence(context: ActionContext) -> None:
    """Craft again with the chosen defence in the loop, and keep the run without one for comparison."""
    if context.session.task:
        return
    state = context.get_attack_tab()
    view = context.get_view()
    record = view.run.record
    require(not record.attack.universal, "Only an attack on one photo can go through a defence.")
    request = create_defended_request(state.request, record.model, state.defence_name)
    if not record.settings.get("defence"):
        state.set_comparison(view)
    state.set_request(request)
    _submit_attack(context, state, "defence")


def _set_question(context: ActionContext) -> None:
    state = context.get_attack_tab()
    name = context.action.name
    options = state.vqa_options
    _require_choice("name", name, (*get_args(QuestionSubject), "question", "paper_wording"))
    if name == "paper_wording":
        state.vqa_options = replace(options, paper_wording=not options.paper_wording)
    elif name == "question":
        state.vqa_options = replace(options, question=validate_text(context.action.value))
    else:
        subjects = dict(options.subjects) | {cast(QuestionSubject, name): validate_text(context.action.value)}
        state.vqa_options = replace(options, subjects=tuple(sorted(subjects.items())))
    state.judge = state.judge or context.backend.judge


def _ask_judge(context: ActionContext) -> None:
    """`value` is the name of a judge; empty for the current one."""
    state = context.get_attack_tab()
    judge = context.action.value or state.judge or context.backend.judge
    context.backend.require_offered([], judge)
    state.judge = judge
    _clear_errors(context)


def _clear_errors(context: ActionContext) -> None:
    """A computation without a result or an error is pending, so this retries every failed one."""
    state = context.get_attack_tab()
    for store in filter(None, [state.view, state.comparison, state.target_results]):
        store.errors.clear()


def _set_evaluation_control(context: ActionContext) -> None:
    choices: dict[str, Collection[str]] = {
        "subject": get_args(Subject),
        "model": context.backend.menu,
        "defence": DEFENCES,
        "extra": EXTRAS,
        "audited": context.backend.menu,
        "strength": [str(eps) for eps in AUDIT_EPS],
    }
    name = context.action.name
    _require_choice("name", name, choices)
    _require_choice(name, context.action.value, choices[name])
    context.get_evaluation_tab().set_control(name, context.action.value)


def _add_evaluation_photo(context: ActionContext) -> None:
    """Without a file, `value` is the browser's reason for not sending it."""
    state = context.get_evaluation_tab()
    action = context.action
    if context.upload.photo is not None:
        state.add_photo(action.value[:_MAX_FILE_NAME_LENGTH], context.upload.photo)
    else:
        state.add_skipped(context.upload.note if action.file else action.value[:300])
    state.status = ""


def _clear_evaluation_photos(context: ActionContext) -> None:
    state = context.get_evaluation_tab()
    state.photos = {}
    state.skipped = []


def _freeze_frame(context: ActionContext) -> None:
    """Make a camera frame the source image of the tab whose attack the camera shows, keeping that tab's settings."""
    session = context.session
    require(not session.task, "Wait for your run to end, or stop it.")
    state = context.get_attack_tab(session.camera)
    state.set_source(camera.decode_frame(context.action.value))
    session.tab = state.tab
    session.sections.pop(state.tab, None)
    if state.tab == "target":
        _submit_attack(context, state, "equation")


ACTIONS: dict[str, Callable[[ActionContext], None]] = {
    "set": _set_control,
    "nudge": _step_eps,
    "pick": _pick_photo,
    "open": _open_run,
    "beside": _compare_with_run,
    "start": _start_job,
    "stop": _stop_job,
    "defend": _attack_through_defence,
    "question": _set_question,
    "stress": _set_evaluation_control,
    "photos": _add_evaluation_photo,
    "clear_photos": _clear_evaluation_photos,
    "freeze": _freeze_frame,
}
"""By a control's `data-do`. These create or change work, so a visitor who used one is told if the session is lost."""

NAVIGATION: dict[str, Callable[[ActionContext], None]] = {
    "tab": _select_tab,
    "section": _select_section,
    "slide": _move_slide,
    "present": _set_presenting,
    "camera": _select_camera_attack,
    "defence": _set_defence,
    "ask": _ask_judge,
    "retry": _clear_errors,
    "seen": _dismiss_notice,
}
"""By a control's `data-do`. These change only what is shown."""
