"""Parsing label files as spreadsheets, data sets and benchmarks save them."""

import codecs
import csv
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from foolscope.errors import FoolscopeError, require

type Cells = list[str]

# Words in a heading, from the surest sign of the true class to the weakest. "target" is often an attack's goal.
_HEADING_TIERS = (
    ("true", "truth", "groundtruth", "gt", "actual"),
    ("label", "labels", "class", "classes", "category", "synset", "wnid", "tags", "y"),
    ("target",),
)
_EXCLUDED_WORDS = {"targeted", "adv", "adversarial", "pred", "predicted", "prediction", "score", "confidence"}
_DIRECTORY_DEPTH = 2  # components of the image directory's own path that a row may also give


@dataclass(frozen=True)
class LabelTable:
    """The rows of a label file that name an image, without their file column and without empty columns."""

    path: Path
    headings: Cells
    """Empty strings if the file has no header."""
    rows: dict[Path, list[Cells]]

    def get_column(self, index: int) -> Cells:
        """Return the cells of column `index`, in row order."""
        return [row[index] for rows in self.rows.values() for row in rows]

    def find_label_columns(self) -> list[int]:
        """Return the column of true classes, or a column of class names and the matching one of indices.

        Raises:
            FoolscopeError: If the headings leave that ambiguous.
        """
        tiers = [_get_heading_tier(heading) for heading in self.headings]
        if len(tiers) == 1 and not _is_excluded_heading(self.headings[0]):
            return [0]
        best_tier = min((tier for tier in tiers if tier is not None), default=None)
        columns = [index for index, tier in enumerate(tiers) if tier is not None and tier == best_tier]
        columns.sort(key=self._is_numeric_column)
        named_count = sum(map(bool, self.headings))  # pandas writes its index under an empty heading
        is_sure = len(columns) == 1 and (best_tier != len(_HEADING_TIERS) - 1 or named_count == 1)
        if is_sure or (len(columns) == 2 and self._are_equivalent(*columns)):
            return columns
        headings = f" ({', '.join(filter(None, self.headings))[:200]})" if named_count else ""
        raise FoolscopeError(
            f"{self.path}: cannot tell which of its columns{headings} holds the true class. "
            "It needs a column of file names, and just one other or one headed “true_label”."
        )

    def _is_numeric_column(self, index: int) -> bool:
        return all(cell.isdecimal() for cell in self.get_column(index) if cell)

    def _are_equivalent(self, first: int, second: int) -> bool:
        """Whether two columns are equal, or are class names and indices that correspond one to one."""
        pairs = set(zip(self.get_column(first), self.get_column(second), strict=True))
        if self._is_numeric_column(first) == self._is_numeric_column(second):
            return all(one == other for one, other in pairs)
        return len(pairs) == len({*self.get_column(first)}) == len({*self.get_column(second)})


def _split_heading(heading: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", heading)}


def _is_excluded_heading(heading: str) -> bool:
    words = _split_heading(heading)
    return bool(words & _EXCLUDED_WORDS) or ("target" in words and bool(words & {*_HEADING_TIERS[1]}))


def _get_heading_tier(heading: str) -> int | None:
    words = _split_heading(heading)
    words |= {word for word in ("true", "label", "class") if heading.lower().startswith(word)}  # "labelid"
    if _is_excluded_heading(heading):
        return None
    return next((tier for tier, names in enumerate(_HEADING_TIERS) if words.intersection(names)), None)


def _split_path(text: str) -> tuple[str, ...]:
    normalized = unicodedata.normalize("NFC", text).replace("\\", "/").casefold()
    return tuple(part for part in normalized.split("/") if part not in ("", "."))


class _ImageIndex:
    """Finds images by any trailing part of their path, with or without the suffix."""

    def __init__(self, directory: Path, paths: Sequence[Path]) -> None:
        self._images: defaultdict[tuple[str, ...], set[Path]] = defaultdict(set)
        self._depths: dict[Path, int] = {}
        directory_parts = _split_path(directory.resolve().as_posix())[-_DIRECTORY_DEPTH:]
        for path in paths:
            relative_path = path.relative_to(directory)
            self._depths[path] = len(relative_path.parts)
            for variant in (relative_path, relative_path.with_suffix("")):
                parts = directory_parts + _split_path(variant.as_posix())
                for start in range(len(parts)):
                    self._images[parts[start:]].add(path)
        self.find_images = cache(self._find_images)

    def _find_images(self, cell: str) -> tuple[list[Path], bool]:
        """Return the images that `cell` may name, and whether it starts with directories that they are not in."""
        parts = _split_path(cell)
        for start in range(min(len(parts), 64)):
            candidates = self._images.get(parts[start:], ())
            length = len(parts) - start
            if images := sorted(path for path in candidates if start == 0 or length >= self._depths[path]):
                return images, start > 0 and length == self._depths[images[0]]
        return [], False


def _read_text(path: Path) -> str:
    require(path.is_file(), f"{path}: no such file.")
    data = path.read_bytes()
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        raise FoolscopeError(f"{path}: not UTF-8 text. Save it as “CSV UTF-8”.") from None


def _parse_rows(path: Path, index: _ImageIndex) -> list[Cells]:
    """Return the rows of `path`, of equal length, for the delimiter that finds the most images."""
    text = _read_text(path)
    candidate_tables = []
    for delimiter in ",;\t":
        with suppress(csv.Error):
            candidate_tables.append(list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)))
    require(
        len(candidate_tables) == 3,
        f"{path}: a field is longer than {csv.field_size_limit()} characters. Is a quotation mark left open?",
    )
    lines = text.splitlines()
    candidate_tables += [[line.split(maxsplit=1) for line in lines], [line.rsplit(maxsplit=1) for line in lines]]

    def count_matches(rows: list[Cells]) -> int:
        return sum(len(row) > 1 and any(index.find_images(cell.strip())[0] for cell in row) for row in rows)

    rows = max(candidate_tables, key=count_matches)
    width = max(map(len, rows), default=0)
    return [[cell.strip() for cell in row] + [""] * (width - len(row)) for row in rows]


def read_label_table(path: Path, directory: Path, image_paths: Sequence[Path]) -> LabelTable:
    """Read the label file at `path` for `image_paths`, which lie under `directory`.

    Fields may be separated by commas, semicolons, tabs or spaces. Rows that name no image are ignored.
    """
    index = _ImageIndex(directory, image_paths)
    rows = _parse_rows(path, index)
    match_counts = [sum(bool(index.find_images(cell)[0]) for cell in {*column}) for column in zip(*rows, strict=True)]
    require(any(match_counts), f"{path}: names none of the photos in {directory}.")
    file_column = match_counts.index(max(match_counts))
    body = [row for row in rows if index.find_images(row[file_column])[0]]
    columns = [column for column in range(len(match_counts)) if column != file_column and any(r[column] for r in body)]
    require(columns, f"{path}: has a column of file names, but none of classes.")
    # The header follows any title rows, and precedes any rows that name absent images.
    leading_rows = (row for row in rows[: rows.index(body[0])] if sum(map(bool, row)) > 1)
    header = next((row for row in leading_rows if all(not row[column].isdecimal() for column in columns)), None)

    # Where some rows give the images' real directory, rows that give another belong to another split of the data.
    located_rows = [row for row in body if not index.find_images(row[file_column])[1]]
    if any(len(_split_path(row[file_column])) > 1 for row in located_rows):
        body = located_rows
    table_rows: defaultdict[Path, list[Cells]] = defaultdict(list)
    for row in body:
        images, _ = index.find_images(row[file_column])
        require(len(images) == 1, f"{path}: {row[file_column]} could be any of {len(images)} photos. Give its folder.")
        table_rows[images[0]].append([re.sub(r"^(\d+)\.0$", r"\1", row[column]) for column in columns])
    return LabelTable(path, [header[column] if header else "" for column in columns], dict(table_rows))
