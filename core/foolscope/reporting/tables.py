"""The table files of an evaluation."""

import json

from foolscope.evaluation.results import EvaluationTable


def export_result_tables(rows: EvaluationTable) -> dict[str, bytes]:
    """Return, by file name, every row as CSV and JSON, and their summary as CSV, Markdown and LaTeX."""
    summary = rows.summarize()
    texts = {
        "results.csv": rows.to_csv(),
        "results.json": json.dumps([row.as_dict() for row in rows], indent=1),
        "summary.csv": summary.to_csv(),
        "summary.md": summary.to_markdown(),
        "summary.tex": summary.to_latex(),
    }
    return {name: text.encode() for name, text in texts.items()}
