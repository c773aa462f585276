"""Vision-language models' answers, grouped by question, as slides and the handout show them."""

from collections.abc import Sequence
from typing import NamedTuple

from foolscope.models.registry import get_model_title
from foolscope.reporting.formatting import CLEAN, AttackStatus, format_answer, get_answer_status
from foolscope.runs.schema import VQAResult


class AnswerRow(NamedTuple):
    """One judge's answers to one question, on the clean and the adversarial image."""

    judge_title: str
    clean: str
    adversarial: str
    status: AttackStatus


def group_answers(results: Sequence[VQAResult]) -> dict[str, list[AnswerRow]]:
    """Return each question with one row per judge, without the paper's rewordings."""
    rows_by_question: dict[str, list[AnswerRow]] = {}
    for result in results:
        title = get_model_title(result.judge)
        for answer in result.answers:
            if not answer.paper_wording:
                clean = format_answer(result, answer.clean)
                adversarial = format_answer(result, answer.adversarial)
                row = AnswerRow(title, clean, adversarial, get_answer_status(answer))
                rows_by_question.setdefault(answer.question, []).append(row)
        for text_answer in result.text_answers:
            unchanged = text_answer.clean == text_answer.adversarial
            status = AttackStatus(CLEAN, "unchanged") if unchanged else AttackStatus("foreground", "answer changed")
            row = AnswerRow(title, text_answer.clean, text_answer.adversarial, status)
            rows_by_question.setdefault(text_answer.question, []).append(row)
    return rows_by_question
