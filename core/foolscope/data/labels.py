"""The true classes of images, from the directories that hold them or from a label file."""

import difflib
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from foolscope.data.class_names import find_class_index
from foolscope.data.label_files import read_label_table
from foolscope.errors import require

LabelCandidates = tuple[str, ...]
"""Names that may be one image's class, the most likely first."""

_MISSPELLING_SIMILARITY = 0.75
_MULTI_HOT_VALUES = {"0": False, "1": True, "false": False, "true": True, "": False}


def resolve_label(names: LabelCandidates, labels: Sequence[str], first_index: int = 0) -> int:
    """Return the index in `labels` of the first of `names` that is a class, or −1.

    A name that looks like a misspelling of another class also gives −1: `dog/cats/a.jpg` is not labelled "dog".
    `first_index` is the number that stands for the first class.
    """
    for position, name in enumerate(names):
        index = find_class_index(name, labels, first_index)
        if index is not None:
            similar_indices = {_find_similar_class(other, tuple(labels)) for other in names[:position]}
            return index if similar_indices <= {None, index} else -1
    return -1


@lru_cache(1024)
def _find_similar_class(name: str, labels: tuple[str, ...]) -> int | None:
    names = [label.casefold() for label in labels]
    matches = difflib.get_close_matches(name.casefold(), names, 1, _MISSPELLING_SIMILARITY)
    return names.index(matches[0]) if matches else None


def read_label_candidates(
    directory: Path, image_paths: Sequence[Path], label_file: Path | None = None
) -> dict[Path, LabelCandidates]:
    """Return the names that may be the class of each of `image_paths`, which lie under `directory`.

    They come from `label_file`, or else are the directories above the image, nearest first.
    """
    if label_file is None:
        # A number may be a class index, but in `bison/12` it is a month, and `directory`'s own name is never one.
        own_name = directory.resolve().name
        own_names = () if own_name.isdecimal() else (own_name,)
        parents = {path: path.relative_to(directory).parent.parts[::-1] for path in image_paths}
        return {path: tuple(sorted((*names, *own_names), key=str.isdecimal)) for path, names in parents.items()}
    table = read_label_table(label_file, directory, image_paths)
    columns = table.find_label_columns()
    candidates: dict[Path, LabelCandidates] = dict.fromkeys(image_paths, ())
    for path, rows in table.rows.items():
        classes = {tuple(row[column] for column in columns if row[column]) for row in rows}
        require(len(classes) == 1, f"{label_file}: {path.name} has two different classes.")
        candidates[path] = classes.pop()
    return candidates


def read_label_sets(
    directory: Path, image_paths: Sequence[Path], label_file: Path, labels: Sequence[str]
) -> dict[Path, list[str]]:
    """Return the names of all the labels of each image that `label_file` lists, for a multi-label model.

    The file has a 0/1 column headed by each of `labels`; or one column of classes, with several in a cell or one row
    for each. An empty cell means no label.
    """
    table = read_label_table(label_file, directory, image_paths)
    headings = {find_class_index(heading, labels): column for column, heading in enumerate(table.headings)}
    headings.pop(None, None)
    if len(headings) == len(labels):
        values = {cell.lower() for column in headings.values() for cell in table.get_column(column)}
        require(values <= _MULTI_HOT_VALUES.keys(), f"{label_file}: label columns must hold 0 or 1.")
        return {
            path: [table.headings[each] for each in headings.values() if _MULTI_HOT_VALUES[rows[0][each].lower()]]
            for path, rows in table.rows.items()
        }
    column = table.find_label_columns()[0]
    return {
        path: [name for row in rows for name in _split_label_cell(row[column], labels)]
        for path, rows in table.rows.items()
    }


def _split_label_cell(cell: str, labels: Sequence[str]) -> list[str]:
    """Split at semicolons, bars and commas, then at spaces, but never within a label."""
    names = [cell]
    for separator in (r"[;|,]", r"\s+"):
        pieces = [re.split(separator, name) if find_class_index(name, labels) is None else [name] for name in names]
        names = [name for parts in pieces for part in parts if (name := part.strip(" []'\""))]
    return names
