"""`foolscope ask`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from foolscope.cli.console import Device, Json, print_json, print_table, print_warning
from foolscope.errors import FoolscopeError, require
from foolscope.vlm.prompts import build_questions, is_yes_no_question, validate_text
from foolscope.vlm.sources import JUDGE_HELP, get_judge_name, validate_judge_sources

if TYPE_CHECKING:
    from foolscope.data.images import UInt8Image
    from foolscope.vlm.base import VisionLanguageModel

_DESCRIPTION_KEY = "Describe this image in one sentence."

type _Answers = dict[str, dict[str, Any]]


def ask(
    image: Path,
    things: Annotated[list[str] | None, typer.Argument(help="Is each of these in the photo?")] = None,
    question: Annotated[
        list[str] | None, typer.Option(help="A question in your own words. An open one gets a worded answer.")
    ] = None,
    paper_wording: Annotated[
        bool, typer.Option("--paper-wording", help="Also use the GAKer paper's three templates.")
    ] = False,
    describe: Annotated[bool, typer.Option("--describe", help="Also describe the photo.")] = False,
    judge: Annotated[list[str] | None, typer.Option(help=JUDGE_HELP)] = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Ask vision-language models what a photo shows."""
    require(things or question or describe, "Name a thing, or give --question or --describe.")
    sources = validate_judge_sources(judge)
    questions = {thing: build_questions(thing, paper=paper_wording) for thing in things or ()}
    open_questions = []
    for text in map(validate_text, question or ()):
        require(text, "--question must not be empty.")
        if is_yes_no_question(text):
            questions[text] = [text]
        else:
            open_questions.append(text)

    from foolscope.data.images import load_photo
    from foolscope.vlm.factory import load_judge

    pixels = load_photo(image, size="full")
    answers_by_judge = {}
    for source in sources:
        try:
            answers = _collect_answers(load_judge(source, device), pixels, questions, open_questions, describe)
        except FoolscopeError as error:
            if len(sources) == 1:
                raise
            print_warning(f"foolscope: {error}")
        else:
            answers_by_judge[get_judge_name(source)] = answers

    if not as_json:
        _print_answers(answers_by_judge)
    else:
        print_json(answers_by_judge if len(sources) > 1 else answers)
    if len(answers_by_judge) < len(sources):
        raise typer.Exit(1)


def _collect_answers(
    judge: "VisionLanguageModel",
    image: "UInt8Image",
    questions: dict[str, list[str]],
    open_questions: list[str],
    describe: bool,
) -> _Answers:
    """`questions` maps each output key to its yes/no question, followed by any in the paper's wording."""
    from foolscope.reporting.formatting import format_yes_no

    texts = [text for wordings in questions.values() for text in wordings]
    rows = {
        text: {"p_yes": p_yes if judge.has_probabilities else None, "answer": format_yes_no(p_yes), "question": text}
        for text, p_yes in zip(texts, judge.p_yes(image, texts), strict=True)
    }
    answers: _Answers = {}
    for key, (default_wording, *paper_wordings) in questions.items():
        answers[key] = dict(rows[default_wording])
        if paper_wordings:
            answers[key]["paper_wording"] = [rows[text] for text in paper_wordings]
    for text in open_questions:
        answers[text] = {"answer": judge.generate_answer(image, text), "question": text}
    if describe:
        answers[_DESCRIPTION_KEY] = {"answer": judge.describe(image)}
    return answers


def _print_answers(answers_by_judge: dict[str, _Answers]) -> None:
    from foolscope.models.registry import get_model_title

    for name, answers in answers_by_judge.items():
        print(f"{get_model_title(name)}:")
        yes_no_rows = [
            (row["answer"], "-" if row["p_yes"] is None else f"{row['p_yes']:.0%}", row["question"])
            for answer in answers.values()
            if "p_yes" in answer
            for row in (answer, *answer.get("paper_wording", ()))
        ]
        if yes_no_rows:
            print_table(("Answer", "P(yes)", "Question"), yes_no_rows)
        for answer in answers.values():
            if "p_yes" not in answer:
                print(f"{answer['question']} {answer['answer']}" if "question" in answer else answer["answer"])
