"""A vision-language model's sentences and answers, as rows under the images."""

from collections.abc import Sequence
from dataclasses import dataclass

from foolscope.models.registry import get_model_title
from foolscope.reporting.formatting import format_vlm_threat_model, format_yes_no, get_answer_status
from foolscope.runs.schema import VQAAnswer, VQAResult
from foolscope.ui.panels.components import Cell, Option, PanelContext, Pending, VerdictRow, create_pending
from foolscope.ui.run_view import RunView
from foolscope.ui.view_tasks import create_judge_question, should_ask_judge

ASKING_TEXT = "Asking"


@dataclass(frozen=True)
class Answers:
    judges: list[Option]
    threat_model: str
    rows: list[VerdictRow]
    pending: Pending | None = None
    """With neither rows nor this, the judge has not been asked."""


def build_answers(context: PanelContext, view: RunView, *, is_brief: bool) -> Answers:
    """Return the chosen judge's answers about `view`. With `is_brief`, only those on the source and the target."""
    question = create_judge_question(context.state, view, context.backend)
    if result := question.answers:
        return create_answers(context, view, [result], is_brief=is_brief)
    pending = create_pending(question, ASKING_TEXT) if should_ask_judge(context.state, view) else None
    return create_answers(context, view, [], pending=pending)


def create_answers(
    context: PanelContext,
    view: RunView,
    results: Sequence[VQAResult],
    *,
    is_brief: bool = True,
    pending: Pending | None = None,
) -> Answers:
    """Return rows with a column for the clean image, and one for the adversarial image of each of `results`."""
    judge = context.state.judge or context.backend.judge
    judges = [Option(name, get_model_title(name), name == judge) for name in context.backend.judges]
    threat_model = format_vlm_threat_model(view.run.record, judge)
    return Answers(judges, threat_model, _list_rows(results, is_brief) if results else [], pending)


def _list_rows(results: Sequence[VQAResult], is_brief: bool) -> list[VerdictRow]:
    last = results[-1]
    rows = []
    if last.descriptions:
        sentences = [Cell(each.descriptions[1]) if each.descriptions else None for each in results]
        rows.append(VerdictRow("sentence", "Describe the picture.", [Cell(last.descriptions[0]), *sentences]))
    for answer in sorted(last.answers, key=lambda each: each.paper_wording):
        if is_brief and (answer.paper_wording or answer.role not in ("source", "target")):
            continue
        cells: list[Cell | Pending | None] = [_create_answer_cell(last, answer.clean, "clean")]
        cells += [_find_adversarial_cell(result, answer) for result in results]
        note = get_answer_status(answer).text if answer.wrong_when_clean else ""
        rows.append(VerdictRow("answer", answer.question, cells, note))
    if not is_brief:
        rows += [
            VerdictRow("text", each.question, [Cell(each.clean), Cell(each.adversarial)]) for each in last.text_answers
        ]
    return rows


def _find_adversarial_cell(result: VQAResult, asked: VQAAnswer) -> Cell | None:
    answer = next((each for each in result.answers if each.question == asked.question), None)
    if not answer:
        return None
    status = get_answer_status(answer)
    return _create_answer_cell(result, answer.adversarial, status.role, "changed" if status.success else "")


def _create_answer_cell(result: VQAResult, p_yes: float, role: str, note: str = "") -> Cell:
    return Cell(format_yes_no(p_yes), role, p_yes if result.has_probabilities else None, note)
