"""A list of result rows that prints, displays in a notebook and converts to other formats."""

import csv
import html
import io
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import pandas  # type: ignore[import-untyped]

type Cells = Sequence[Sequence[str]]
"""A header line, then one line for each row."""

_MARKDOWN_SPECIAL = re.compile(r"[\\`*_\[\]<>|&~$]")
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"${character}$" for character in "<>|"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "[": "{[}", "*": "{*}"}
    | {"ε": r"$\epsilon$", "±": r"$\pm$", "≤": r"$\leq$", "×": r"$\times$", "·": r"$\cdot$", "–": "--"}
)


class TableRow(Protocol):
    """What a `ResultTable` needs of a row."""

    def as_dict(self) -> dict[str, Any]:
        """Return the values for CSV, JSON and DataFrames, by column name."""

    def format_cells(self) -> dict[str, str]:
        """Return the text for readers, by column title. A column that is empty in every row is omitted."""


class ResultTable[T: TableRow](list[T]):
    """A list of rows. `print` and notebooks show it as a table."""

    def format_cells(self) -> list[list[str]]:
        """Return a header line, then one line of text for each row."""
        records = [row.format_cells() for row in self]
        titles = dict.fromkeys(title for record in records for title in record)
        hidden_titles = self._get_hidden_titles()
        header = [
            title for title in titles if title not in hidden_titles and any(record.get(title) for record in records)
        ]
        return [header, *([record.get(title, "") for title in header] for record in records)]

    def _get_hidden_titles(self) -> set[str]:
        return set()

    def to_dataframe(self) -> "pandas.DataFrame":
        """Return a pandas DataFrame with the columns of results.csv."""
        import pandas  # slow to import

        return pandas.DataFrame([row.as_dict() for row in self])

    def to_csv(self) -> str:
        """Return the contents of results.csv."""
        return format_csv([row.as_dict() for row in self])

    def to_markdown(self) -> str:
        """Return a Markdown table."""
        return format_markdown(self.format_cells())

    def to_latex(self) -> str:
        """Return a LaTeX `tabular`, which needs the booktabs package."""
        return format_latex(self.format_cells())

    def __str__(self) -> str:
        return format_text(self.format_cells())

    def _repr_html_(self) -> str:
        return format_html(self.format_cells())


def format_text(cells: Cells) -> str:
    """Return `cells` as aligned columns, for a terminal."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def format_html(cells: Cells) -> str:
    """Return `cells` as an HTML table, with their text escaped."""

    def format_line(line: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in line) + "</tr>"

    body = "".join(format_line(line, "td") for line in cells[1:])
    return f"<table><thead>{format_line(cells[0], 'th')}</thead><tbody>{body}</tbody></table>"


def format_markdown(cells: Cells) -> str:
    """Return `cells` as a Markdown table, with their text escaped."""
    header, *lines = [[_MARKDOWN_SPECIAL.sub(r"\\\g<0>", " ".join(cell.split())) for cell in line] for line in cells]
    return "".join(f"| {' | '.join(line)} |\n" for line in (header, ["---"] * len(header), *lines))


def format_latex(cells: Cells) -> str:
    """Return `cells` as a booktabs `tabular`, with their text escaped."""
    header, *lines = [" & ".join(map(escape_latex, line)) + r" \\" for line in cells]
    begin = rf"\begin{{tabular}}{{{'l' * len(cells[0])}}}"
    return "\n".join([begin, r"\toprule", header, r"\midrule", *lines, r"\bottomrule", r"\end{tabular}", ""])


def escape_latex(text: str) -> str:
    """Return LaTeX source that typesets as `text`, on one line."""
    return " ".join(text.split()).translate(_LATEX_ESCAPES)


def format_csv(records: Sequence[Mapping[str, Any]]) -> str:
    """Return `records` as CSV, with the union of their keys as the header."""
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(name for record in records for name in record)))
    writer.writeheader()
    writer.writerows({name: _escape_csv_formula(value) for name, value in record.items()} for record in records)
    return text.getvalue()


def _escape_csv_formula(value: object) -> object:
    """Quote text that a spreadsheet would evaluate as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
