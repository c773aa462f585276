"""The Defences section: a run's images and labels after a defence, and the attack that goes through it."""

from dataclasses import dataclass

from foolscope.explain import DefenceResult
from foolscope.models.registry import get_model_title
from foolscope.reporting.formatting import format_differences, get_attack_status
from foolscope.transforms import DEFENCE_TYPES, get_defence_title
from foolscope.ui.computations import ApplyDefence, MeasureDefenceCost
from foolscope.ui.panels.answers import ASKING_TEXT, Answers, create_answers
from foolscope.ui.panels.components import (
    Cell,
    Heading,
    PanelContext,
    Pending,
    Picture,
    VerdictRow,
    create_label_cell,
    create_options,
    create_pending,
    create_picture,
)
from foolscope.ui.panels.fields import Choice
from foolscope.ui.panels.result import create_view_heading
from foolscope.ui.run_view import RunView
from foolscope.ui.view_tasks import create_defence_question, list_defended_views


@dataclass(frozen=True)
class DefencePanel:
    heading: Heading
    types: Choice
    defence_title: str
    level_index: int
    level_count: int
    cost: Cell | Pending
    pictures: list[Picture]
    """The clean image, then each run's adversarial image."""
    labels: VerdictRow
    answers: Answers
    can_attack_through: bool
    is_busy: bool


def build_defence(context: PanelContext, view: RunView) -> DefencePanel:
    state = context.state
    key, level = state.defence
    levels = DEFENCE_TYPES[key].levels
    title = get_defence_title(state.defence_name)
    views = list_defended_views(state, view)
    computations = [ApplyDefence(each, state.defence_name) for each in views]
    result = computations[-1].result
    aspect_ratio = view.run.perturbation.shape[1] / view.run.perturbation.shape[0]
    pictures = [Picture("", "", aspect_ratio, caption="Photo, defended", role="clean")]
    cells: list[Cell | Pending | None] = [None]
    if result:
        pictures = [create_picture(result.clean_image, "The defended photo", caption="Photo, defended", role="clean")]
        is_changed = result.clean[0].label != result.original_label
        cells = [create_label_cell(result.clean[0], "clean", "changed by the defence" if is_changed else "")]
    for computation, caption in zip(computations, _list_captions(views), strict=True):
        if defended := computation.result:
            cell = _create_outcome_cell(computation.store, defended)
            alt = "The defended adversarial photo"
            pictures.append(create_picture(defended.adversarial_image, alt, caption=caption, role=cell.role))
            cells.append(cell)
        else:
            pictures.append(Picture("", "", aspect_ratio, caption=caption))
            cells.append(create_pending(computation, "Classifying"))
    cost = MeasureDefenceCost(view, state.defence_name)
    types = create_options([(name, each.title) for name, each in DEFENCE_TYPES.items()], [key])
    return DefencePanel(
        heading=create_view_heading(view, result.summary if result else f"Does {title} stop it?"),
        types=Choice("Defence", "type", types, "menu", "defence"),
        defence_title=title,
        level_index=levels.index(level),
        level_count=len(levels),
        cost=Cell(f"Its cost: {cost.result.summary}.") if cost.result else create_pending(cost, "Measuring its cost"),
        pictures=pictures,
        labels=VerdictRow("label", f"What {get_model_title(view.run.record.model)} sees", cells),
        answers=_build_defended_answers(context, views),
        can_attack_through=not view.run.record.attack.universal,
        is_busy=context.session.task is not None,
    )


def _list_captions(views: list[RunView]) -> list[str]:
    records = [view.run.record for view in views]
    defences = [record.settings.get("defence") for record in records]
    if len(views) > 1 and not any(defences):
        return list(format_differences(*records))
    return [f"Attack through {get_defence_title(str(name))}" if name else "Attack, defended" for name in defences]


def _create_outcome_cell(view: RunView, result: DefenceResult) -> Cell:
    prediction = result.adversarial[0]
    if result.attack_survives:
        return create_label_cell(prediction, "target" if view.run.record.attack.target else "fooled", "attack survives")
    if result.restored:
        had_succeeded = get_attack_status(view.run.record).success
        return create_label_cell(prediction, "clean", "attack stopped" if had_succeeded else "not fooled")
    return create_label_cell(prediction, "fooled", "still wrong")


def _build_defended_answers(context: PanelContext, views: list[RunView]) -> Answers:
    questions = [create_defence_question(context.state, view, context.backend) for view in views]
    results = [question.result for question in questions if question and question.result]
    if len(results) == len(views):
        return create_answers(context, views[-1], results)
    error = next((question.error for question in questions if question and question.error), "")
    return create_answers(context, views[-1], [], pending=Pending(ASKING_TEXT, error))
