"""The wording of questions, and the plain nouns for ImageNet's classes."""

import tomllib
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from foolscope import FoolscopeError
from foolscope.data.class_names import get_imagenet_labels
from foolscope.vlm import nouns
from foolscope.vlm.nouns import Label, choose_question_nouns, get_plain_noun
from foolscope.vlm.prompts import add_article, build_questions, choose_control_subject, is_yes_no_question


def get_imagenet_label(text):
    return Label(text, get_imagenet_labels().index(text))


@pytest.mark.parametrize(
    ("phrase", "expected"),
    [
        ("  {cat} ", "any {cat}"),
        ("a birthday cake", "a birthday cake"),
        ("A birthday cake.", "a birthday cake"),
        ("the Eiffel Tower", "the Eiffel Tower"),
        ("two dogs", "two dogs"),
        ("3 cats", "3 cats"),
        ("Mickey Mouse", "Mickey Mouse"),
        ("polar_bear", "any polar bear"),
        ("ant", "any ant"),
    ],
)
def test_default_question_has_one_determiner(phrase, expected):
    assert build_questions(phrase) == [f"Does this image show {expected}?"]


@pytest.mark.parametrize(
    ("phrase", "expected"),
    [
        ("dog", ("Is there any dog in", "contain any dog?", "is there a dog present")),
        ("owl", ("Is there any owl in", "contain any owl?", "is there an owl present")),
        ("a cake", ("Is there a cake in", "contain a cake?", "is there a cake present")),
        ("jeans", ("Are there any jeans in", "contain any jeans?", "are there jeans present")),
    ],
)
def test_paper_templates_agree_with_the_phrase(phrase, expected):
    for question, part in zip(build_questions(phrase, paper=True)[1:], expected, strict=True):
        assert part in question
        assert question.endswith("Please begin answer with 'Yes,' or 'No,'")


@pytest.mark.parametrize("expected", ["a unicycle", "an hourglass", "a bus", "a bowl of grapes", "an umbrella"])
def test_article_follows_the_first_sound(expected):
    assert add_article(expected.partition(" ")[2]) == expected


@pytest.mark.parametrize(("phrase", "message"), [("x" * 201, "200 characters"), (" ? ", "empty")])
def test_invalid_phrase_is_refused(phrase, message):
    with pytest.raises(FoolscopeError, match=message):
        build_questions(phrase)


@pytest.mark.parametrize(
    "question",
    [
        "Is it outdoors?",
        "isn't it a dog",
        "Can you see a koala?",
        "In this image, is there a cat?",
        "Is it raining or not?",
        "A dog? Answer yes or no.",
        *build_questions("dog", paper=True),
    ],
)
def test_yes_no_question_is_recognized(question):
    assert is_yes_no_question(question)


@pytest.mark.parametrize(
    "question",
    [
        "What animal is this?",
        "Is this a cat or a dog?",
        "Can you tell me what this is?",
        "How many dogs, do you think?",
        "Island name?",
        "Describe it.",
        "",
    ],
)
def test_open_question_is_recognized(question):
    assert not is_yes_no_question(question)


def test_control_subject_shares_no_word_with_present_subjects():
    assert choose_control_subject("dog", "koala") == "fire engine"
    assert choose_control_subject("fire truck", "piano") == "giraffe"


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ("tench", "sorrel", ("fish", "horse")),
        ("German shepherd", "koala", ("dog", "koala")),
        ("beagle", "Maltese dog", ("beagle dog", "Maltese dog")),
        ("tench", "goldfish", ("tench fish", "goldfish")),
        ("great grey owl", "junco", ("owl", "junco bird")),
        ("junco", "cock", ("junco bird", "rooster")),
        ("convertible", "sports car", ("convertible", "sports car")),
    ],
)
def test_nouns_are_plain_unless_they_would_overlap(source, target, expected):
    assert choose_question_nouns(get_imagenet_label(source), get_imagenet_label(target)) == expected


def test_source_noun_does_not_also_describe_the_target_phrase():
    assert choose_question_nouns(get_imagenet_label("beagle"), Label("a small dog")) == ("beagle dog", "a small dog")


def test_label_of_another_model_is_unchanged():
    assert get_plain_noun(get_imagenet_label("mouse")) == "computer mouse"
    assert get_plain_noun(Label("mouse", 3)) == get_plain_noun(Label("mouse")) == get_plain_noun(Label("mouse", 5000))
    assert get_plain_noun(Label("mouse", 3)) == "mouse"


@given(st.integers(0, 998), st.integers(1, 3))
@example(836, 1)
def test_neighbouring_classes_get_different_nouns(class_id, offset):
    labels = get_imagenet_labels()
    other_id = (class_id + offset) % 1000
    source, target = choose_question_nouns(Label(labels[class_id], class_id), Label(labels[other_id], other_id))
    assert source != target


def test_noun_table_lists_each_class_at_most_once():
    table = tomllib.loads(Path(nouns.__file__).with_name("imagenet_nouns.toml").read_text("utf-8"))
    bounds = [[int(bound) for bound in part.split("-")] for part in " ".join(table["nouns"].values()).split()]
    class_ids = [class_id for bound in bounds for class_id in range(bound[0], bound[-1] + 1)]
    assert len(class_ids) == len(set(class_ids))
    assert set(class_ids) <= set(range(1000))
