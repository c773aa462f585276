"""Plain nouns for ImageNet's classes: a small model knows "fish", and not "tench"."""

import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from foolscope.data.class_names import get_imagenet_labels

_ANIMAL_CLASS_COUNT = 398  # ImageNet's animals come first


class Label(NamedTuple):
    """A class label with its index, or a user's phrase without one."""

    text: str
    class_id: int | None = None


@dataclass(frozen=True)
class _NounTable:
    nouns: dict[int, str]
    hypernyms: dict[str, str]


def get_plain_noun(label: Label) -> str:
    """Return the everyday noun for an ImageNet class. Any other label or phrase is returned unchanged."""
    class_id = _find_imagenet_index(label)
    return label.text if class_id is None else _load_noun_table().nouns.get(class_id, label.text)


def choose_question_nouns(source: Label, target: Label) -> tuple[str, str]:
    """Return the plainest nouns for `source` and `target` such that neither is also true of the other.

    A tench and a koala give ("fish", "koala"), and a tench and a goldfish give ("tench fish", "goldfish").
    """
    if source == target:
        return get_plain_noun(source), get_plain_noun(target)
    return _choose_distinct_noun(source, target), _choose_distinct_noun(target, source)


def _choose_distinct_noun(label: Label, other: Label) -> str:
    noun = get_plain_noun(label)
    if not _is_hypernym(noun, get_plain_noun(other)):
        return noun
    class_id = _find_imagenet_index(label)
    is_animal = class_id is not None and class_id < _ANIMAL_CLASS_COUNT
    return f"{label.text} {noun}" if is_animal and noun not in label.text.lower() else label.text


def _is_hypernym(noun: str, phrase: str) -> bool:
    """True if whatever `phrase` names is also a `noun`, as a "red sports car" is a "car"."""
    phrase = phrase.lower()
    if f" {phrase}".endswith(f" {noun.lower()}"):
        return True
    hypernyms = _load_noun_table().hypernyms
    hypernym = hypernyms.get(phrase) or hypernyms.get(phrase.rpartition(" ")[2])
    return hypernym is not None and _is_hypernym(noun, hypernym)


def _find_imagenet_index(label: Label) -> int | None:
    """Text and index must both match, since another model's "mouse" need not be ImageNet's."""
    if label.class_id is None:
        return None
    return label.class_id if get_imagenet_labels()[label.class_id : label.class_id + 1] == (label.text,) else None


@cache
def _load_noun_table() -> _NounTable:
    table = tomllib.loads(Path(__file__).with_name("imagenet_nouns.toml").read_text("utf-8"))
    nouns: dict[int, str] = {}
    for noun, index_ranges in table["nouns"].items():
        for index_range in index_ranges.split():
            first, _, last = index_range.partition("-")
            nouns |= dict.fromkeys(range(int(first), int(last or first) + 1), noun)
    hypernyms = {noun: hypernym for hypernym, hyponyms in table["hyponyms"].items() for noun in hyponyms}
    return _NounTable(nouns, hypernyms)
