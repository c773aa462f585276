"""Asking vision-language models about a run's clean and adversarial images."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from foolscope.data.class_names import find_class_index, get_imagenet_labels
from foolscope.data.images import UInt8Image
from foolscope.errors import FoolscopeError, require
from foolscope.runs.schema import (
    ImageRole,
    QuestionRole,
    QuestionSubject,
    Run,
    RunMetadata,
    TextAnswer,
    VQAAnswer,
    VQAResult,
)
from foolscope.vlm.base import VisionLanguageModel
from foolscope.vlm.nouns import Label, choose_question_nouns
from foolscope.vlm.prompts import build_questions, choose_control_subject, is_yes_no_question, validate_text


class _Question(NamedTuple):
    role: QuestionRole
    text: str
    paper_wording: bool = False


def get_default_subjects(record: RunMetadata) -> dict[QuestionSubject, str]:
    """Return plain nouns for the source, the target and an absent control.

    The source is the classifier's clean label. An untargeted run's target is its adversarial label. A target that
    equals the source is returned empty.
    """
    source, target = choose_question_nouns(_get_predicted_label(record, "source"), _get_target_label(record))
    return {
        "source": source,
        "target": "" if target == source else target,
        "control": choose_control_subject(source, target),
    }


def add_vqa_results(
    run: Run,
    judge: VisionLanguageModel,
    things: Mapping[QuestionSubject, str] | None = None,
    **options: Any,
) -> Run:
    """Return `run` with this judge's answers added or replaced. Other judges' answers are kept.

    Args:
        run: A run that has a source image.
        judge: The model to ask.
        things: The noun phrase for each subject; an empty one is skipped. Default: `get_default_subjects`.
        options: The keyword arguments of `ask_about_images`.
    """
    things = things or get_default_subjects(run.record)
    result = ask_about_images(judge, run.picture("source"), run.picture("adversarial"), things, **options)
    return run.with_vqa_result(result)


def ask_about_images(
    judge: VisionLanguageModel,
    clean_image: UInt8Image,
    adversarial_image: UInt8Image,
    things: Mapping[QuestionSubject, str],
    *,
    question: str = "",
    paper_wording: bool = False,
    describe: bool = True,
) -> VQAResult:
    """Ask `judge` the same questions about two images.

    Args:
        judge: The model to ask.
        clean_image: A uint8 tensor of shape (3, H, W).
        adversarial_image: Likewise.
        things: The noun phrase for each subject; an empty one is skipped.
        question: One more question. Unless it asks for yes or no, it is answered in words.
        paper_wording: Also use the GAKer paper's three templates.
        describe: Also store one sentence about each image.
    """
    subjects = {role: validate_text(phrase) for role, phrase in things.items()}
    questions = [
        _Question(role, text, paper_wording=index > 0)
        for role, phrase in subjects.items()
        if phrase
        for index, text in enumerate(build_questions(phrase, paper=paper_wording))
    ]
    question = validate_text(question)
    require(questions or question or describe, "Name a thing, write a question, or ask for a description.")
    open_questions = []
    if is_yes_no_question(question):
        questions.append(_Question("free", question))
    elif question:
        open_questions.append(question)

    probabilities = []
    open_answers = []
    descriptions = []
    for image in (clean_image, adversarial_image):  # image by image, so each is encoded once
        probabilities.append(judge.p_yes(image, [each.text for each in questions]))
        open_answers.append([judge.generate_answer(image, text) for text in open_questions])
        if describe:
            descriptions.append(judge.describe(image))
    return VQAResult(
        judge=judge.name,
        weights=judge.weights,
        things=subjects,
        answers=[
            VQAAnswer(
                role=each.role,
                question=each.text,
                paper_wording=each.paper_wording,
                clean=clean,
                adversarial=adversarial,
            )
            for each, clean, adversarial in zip(questions, *probabilities, strict=True)
        ],
        text_answers=[
            TextAnswer(question=text, clean=clean, adversarial=adversarial)
            for text, clean, adversarial in zip(open_questions, *open_answers, strict=True)
        ],
        descriptions=(descriptions[0], descriptions[1]) if describe else None,
        has_probabilities=judge.has_probabilities,
    )


def ask_judges(run: Run, judges: Iterable[VisionLanguageModel], **options: Any) -> tuple[Run, list[str]]:
    """Call `add_vqa_results` with `options` for each judge, so that one that fails loses nothing else.

    Returns:
        The run with the answers that were given, and one error message for each judge that failed.
    """
    error_messages = []
    for judge in judges:
        try:
            run = add_vqa_results(run, judge, **options)
        except FoolscopeError as error:
            error_messages.append(str(error))
    return run, error_messages


def _get_predicted_label(record: RunMetadata, image_role: ImageRole) -> Label:
    predictions = record.top(image_role)
    return Label(predictions[0].label, predictions[0].class_id) if predictions else Label("")


def _get_target_label(record: RunMetadata) -> Label:
    """The user's own phrase if there is one, unless it only names the target class."""
    target = record.attack.target
    phrase = record.attack.target_name
    if target is None:
        return Label(phrase) if phrase else _get_predicted_label(record, "adversarial")
    if phrase and find_class_index(phrase, get_imagenet_labels()) != target.class_id:
        return Label(phrase)
    return Label(target.label, target.class_id)
