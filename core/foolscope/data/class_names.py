"""ImageNet's class names, and the lookup of a class index by name."""

import difflib
import re
import unicodedata
from collections.abc import Sequence
from functools import cache, lru_cache

from foolscope.errors import FoolscopeError

BACKGROUND_LABEL = "background"
"""Class 0 of the 1,001-class ImageNet heads that come from TensorFlow."""

_IMAGENET_CLASS_COUNT = 1000
# Hypernyms that few of their ImageNet classes contain in a label or definition, with those classes' indices.
_IMAGENET_HYPERNYMS = {
    "cat": range(281, 286),
    "kitten": range(281, 286),
    "dog": (207, 208, 235, 162, 254, 250),
    "puppy": (207, 208, 235, 162, 254, 250),
    "bird": (15, 17, 14, 11, 94, 88),
    "car": (817, 511, 656, 436, 609, 627),
    "horse": (339,),
    "cow": (345, 346),
    "sheep": (348, 349),
}


@cache
def get_imagenet_labels() -> tuple[str, ...]:
    """Return the 1,000 ImageNet class labels, in index order."""
    from torchvision.models import ResNet50_Weights  # slow to import

    return tuple(ResNet50_Weights.IMAGENET1K_V1.meta["categories"])


def get_default_labels(class_count: int) -> tuple[str, ...]:
    """Return labels for a model that states none: ImageNet's for 1,000 or 1,001 classes, otherwise the indices."""
    if class_count == _IMAGENET_CLASS_COUNT:
        return get_imagenet_labels()
    if class_count == _IMAGENET_CLASS_COUNT + 1:
        return (BACKGROUND_LABEL, *get_imagenet_labels())
    return tuple(map(str, range(class_count)))


def _normalize_name(name: str) -> str:
    """Ignore case, underscores and Unicode normalization form: macOS stores accents decomposed."""
    return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").split()).casefold()


@lru_cache(32)
def _get_synsets(labels: tuple[str, ...]) -> dict[int, tuple[str, str, str]]:
    """Map class index to WordNet id, comma-separated synonyms and definition. Empty unless `labels` are ImageNet's."""
    offset = int(labels[0] == BACKGROUND_LABEL)
    if len(labels) < _IMAGENET_CLASS_COUNT or labels[offset:][:_IMAGENET_CLASS_COUNT] != get_imagenet_labels():
        return {}
    from timm.data import ImageNetInfo  # slow to import

    info = ImageNetInfo()
    synsets = {}
    for index, synset_id in enumerate(info.label_names()):
        synonyms, _, definition = info.index_to_description(index, detailed=True).partition(": ")
        synsets[offset + index] = (synset_id, synonyms, definition)
    return synsets


@lru_cache(32)
def _build_name_index(labels: tuple[str, ...]) -> dict[str, int]:
    """Map every accepted name to its class index. Later updates take precedence."""
    indices: dict[str, int] = {}
    for index, (synset_id, synonyms, _) in _get_synsets(labels).items():
        indices[synset_id] = index
        indices[_normalize_name(synonyms)] = index
    indices |= {_normalize_name(label): index for index, label in enumerate(labels)}
    return indices | {label: index for index, label in enumerate(labels)}


def find_class_index(name: str, labels: Sequence[str], first_index: int = 0) -> int | None:
    """Return the index in `labels` of the class `name`, or None.

    Args:
        name: A label in any letter case, an ImageNet synset id, or a class index such as "7" or "07".
            If `labels` are themselves numbers, a number is matched as a label and never as an index.
        labels: The model's class labels, in index order.
        first_index: The number that stands for the first class.
    """
    indices = _build_name_index(tuple(labels))
    index = indices.get(name, indices.get(_normalize_name(name)))
    if not re.fullmatch(r"[0-9]{1,9}", name.strip()):
        return index
    if index is None:
        index = indices.get(str(int(name)))
    if index is not None and not first_index:
        return index
    if not first_index and all(label.isdecimal() for label in labels):
        return None
    index = int(name) - first_index
    return index if 0 <= index < len(labels) else None


def suggest_classes(name: str, labels: Sequence[str], limit: int = 6) -> list[str]:
    """Return up to `limit` of `labels` that `name` may refer to, best match first.

    For ImageNet's labels, WordNet synonyms and definitions are searched too: "cat" gives "tabby" and "Persian cat".
    """
    query = _normalize_name(name).removeprefix("a ").removeprefix("an ")
    if not query:
        return []
    names = [_normalize_name(label) for label in labels]
    synsets = _get_synsets(tuple(labels))
    word = re.compile(rf"\b{re.escape(query.removesuffix('s'))}s?\b", re.IGNORECASE)
    indices = [index for index, label in enumerate(names) if label == query]
    if synsets:
        indices += [min(synsets) + index for index in _IMAGENET_HYPERNYMS.get(query.removesuffix("s"), ())]
    indices += [index for index, label in enumerate(names) if word.search(label)]
    indices += [index for index, (_, synonyms, _) in synsets.items() if word.search(synonyms)]
    if not indices:
        indices += [names.index(label) for label in difflib.get_close_matches(query, names, limit, cutoff=0.75)]
        indices += [index for index, (_, _, definition) in synsets.items() if word.search(definition)]
        indices += [index for index, label in enumerate(names) if query in label]
    return list(dict.fromkeys(labels[index] for index in indices))[:limit]


def require_class_index(name: str, labels: Sequence[str], model_title: str) -> int:
    """Return `find_class_index(name, labels)`, or raise a FoolscopeError that suggests similar classes."""
    index = find_class_index(name, labels)
    if index is not None:
        return index
    message = f"{name}: not one of {model_title}'s classes."
    if suggestions := suggest_classes(name, labels, limit=4):
        message += f" Did you mean {', '.join(suggestions)}?"
    raise FoolscopeError(message)
