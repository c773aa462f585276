"""Which computations a visitor's page still lacks, and running one of them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

from foolscope import explain
from foolscope.data.images import are_images_equal
from foolscope.errors import format_user_error
from foolscope.ui.attack_tab import AttackTabState
from foolscope.ui.backend import InferenceBackend
from foolscope.ui.computations import (
    ApplyDefence,
    AskAfterDefence,
    AskJudge,
    ClassifyFirst,
    ClassifyImage,
    ClassifyRun,
    ClassifySamples,
    Computation,
    ExplainRun,
    MeasureDefenceCost,
    MeasureDistortion,
    WorkerKind,
)
from foolscope.ui.run_view import Origin, RunView
from foolscope.ui.sections import get_open_section
from foolscope.ui.session import Session

WORKER_KINDS: tuple[WorkerKind, ...] = get_args(WorkerKind)
EXPLANATIONS: dict[str, Callable[..., Any]] = {
    "heatmaps": explain.compute_heatmaps,
    "path": explain.compute_feature_path,
    "layers": explain.compute_layer_growth,
    "fade": explain.compute_fade_curve,
}
"""By section name."""


@dataclass(frozen=True)
class ViewWork:
    """A pending computation of one session. Call its methods without the session's lock."""

    session: Session
    backend: InferenceBackend
    computation: Computation[Any]

    def load_models(self) -> None:
        """Load the model into the backend's cache, which may download it or raise."""
        self.computation.load_model(self.backend)

    def execute(self, format_error: Callable[[Exception], str | None] = format_user_error) -> None:
        """Store the result, or the message that `format_error` gives. An exception without a message propagates."""
        computation = self.computation
        try:
            compute = partial(computation.compute, computation.load_model(self.backend))
            result = self.backend.call_with_autograd(compute) if isinstance(computation, ExplainRun) else compute()
        except Exception as error:
            if (message := format_error(error)) is None:
                raise
            with self.session.lock:
                computation.store.errors[computation] = message
        else:
            with self.session.lock:
                if not computation.is_finished:  # an export may have done the same work, and added to it since
                    computation.save_result(result)


def find_view_work(session: Session, backend: InferenceBackend, worker_kind: WorkerKind) -> ViewWork | None:
    """Return the next work of `worker_kind` for `session`, whose lock the caller holds. Has no side effect."""
    computation = next((each for each in _list_pending(session, backend) if each.worker_kind == worker_kind), None)
    return ViewWork(session, backend, computation) if computation else None


def has_pending_work(session: Session, backend: InferenceBackend) -> bool:
    """Return whether any worker has work for `session`, whose lock the caller holds."""
    return bool(_list_pending(session, backend))


def _list_pending(session: Session, backend: InferenceBackend) -> list[Computation[Any]]:
    """Only the shown tab is computed, and its open section before the rest of the run's record."""
    if session.lost or session.get_running_task(session.tab) or session.tab not in ("universal", "target"):
        return []
    state = session.get_attack_tab(session.tab)
    stages: list[list[Computation[Any]]] = []
    if not (view := state.view):
        stages.append([*filter(None, [create_target_classification(state)])])
    else:
        stages.append([ClassifyFirst(each) for each in filter(None, [view, state.comparison])])
    if view and view.is_classified:
        stages.append(_list_section_computations(get_open_section(session).name, state, view, backend))
        stages.append(list_record_updates(state, view, backend))
    return next(filter(None, ([each for each in stage if each.is_pending] for stage in stages)), [])


def _list_section_computations(
    section: str, state: AttackTabState, view: RunView, backend: InferenceBackend
) -> list[Computation[Any]]:
    if section in EXPLANATIONS:
        return [ExplainRun(view, EXPLANATIONS[section])]
    match section:
        case "equation" | "judge" | "copy":
            return [create_judge_question(state, view, backend)] if should_ask_judge(state, view) else []
        case "gallery":
            return [ClassifySamples(view)]
        case "models":
            return [*list_classifications(state, view)]
        case "details":
            return [MeasureDistortion(view)]
        case "comparison":
            return [MeasureDistortion(each) for each in (view, state.comparison) if each and each.is_classified]
        case "defence":
            views = list_defended_views(state, view)
            labels: list[Computation[Any]] = [ApplyDefence(each, state.defence_name) for each in views]
            if any(each.is_pending for each in labels):
                return labels  # while the slider moves, nothing competes with the label for the processor
            answers = [create_defence_question(state, each, backend) for each in views]
            return [MeasureDefenceCost(view, state.defence_name), *filter(None, answers)]
    return []


def list_record_updates(state: AttackTabState, view: RunView, backend: InferenceBackend) -> list[Computation[Any]]:
    """Return the computations that complete the record of `view`, a run that its first classifier has labelled."""
    updates: list[Computation[Any]] = [*list_classifications(state, view), MeasureDistortion(view)]
    if view.run.record.attack.universal:
        updates.append(ClassifySamples(view))
    if should_ask_judge(state, view):
        updates.append(create_judge_question(state, view, backend))
    return updates


def list_classifications(state: AttackTabState, view: RunView) -> list[ClassifyRun]:
    """Return a computation for each surrogate and chosen model, except the run's first classifier."""
    record = view.run.record
    names = dict.fromkeys([*record.classifiers, *state.other_models])
    return [ClassifyRun(view, name) for name in names if name != record.model]


def should_ask_judge(state: AttackTabState, view: RunView) -> bool:
    """Return False for an unchanged stored example until the visitor asks, so that browsing loads no model."""
    return view.origin is not Origin.STORED or view.parent is not None or state.judge is not None


def create_judge_question(state: AttackTabState, view: RunView, backend: InferenceBackend) -> AskJudge:
    return AskJudge(view, state.judge or backend.judge, state.vqa_options)


def create_defence_question(state: AttackTabState, view: RunView, backend: InferenceBackend) -> AskAfterDefence | None:
    """Return None until the defended images of `view` are computed."""
    if not (defended := ApplyDefence(view, state.defence_name).result):
        return None
    judge = state.judge or backend.judge
    return AskAfterDefence(view, judge, state.defence_name, state.vqa_options, defended)


def create_target_classification(state: AttackTabState) -> ClassifyImage | None:
    """Return the first surrogate's reading of the target image; None without such an image."""
    target = state.request.target
    if not target or target.photo is None:
        return None
    return ClassifyImage(state.target_results, state.request.models[0], target.photo)


def list_defended_views(state: AttackTabState, view: RunView) -> list[RunView]:
    """Return the runs of the Defences section: the compared run, if it has the same image and model, then `view`."""
    other = state.comparison
    if not other or not other.is_classified or other.id == view.id:
        return [view]
    is_comparable = other.run.record.model == view.run.record.model and are_images_equal(
        other.run.source, view.run.source
    )
    return [other, view] if is_comparable else [view]
