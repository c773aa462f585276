"""The "Your copy" section: what the models say about a file that went through a real channel, such as a chat app."""

import json
import zlib
from dataclasses import dataclass, replace

from foolscope.ui.panels.answers import Answers, build_answers
from foolscope.ui.panels.components import EndpointCell, Heading, PanelContext, Picture, VerdictRow
from foolscope.ui.panels.evidence import create_adversarial_picture, create_source_picture
from foolscope.ui.panels.fields import FileInput
from foolscope.ui.panels.result import create_label_row, create_view_heading
from foolscope.ui.run_view import RunView


@dataclass(frozen=True)
class CopyCheckPanel:
    """The session does not hold the file: `static/copy_check.js` shows it, and fills each `EndpointCell`."""

    view_id: str
    heading: Heading
    upload: FileInput
    pictures: list[Picture]
    labels: VerdictRow
    answers: Answers


def build_copy_check(context: PanelContext, view: RunView) -> CopyCheckPanel:
    record = view.run.record
    labels = create_label_row(record, view)
    class_count = len(context.backend.get_labels(record.model))
    # /classify does not know a class that the visitor added to a zero-shot model.
    if all(prediction.class_id < class_count for prediction in record.top("adversarial") or ()):
        labels = _append_endpoint_cell(labels, "/classify", record.model)
    answers = build_answers(context, view, is_brief=True)
    judge = context.state.judge or context.backend.judge
    rows = [_append_endpoint_cell(row, "/ask", row.caption, judge) for row in answers.rows if row.kind == "answer"]
    return CopyCheckPanel(
        view_id=view.id,
        heading=create_view_heading(view, "Does it survive a real chat app, screenshot or printer?"),
        upload=FileInput("Choose your copy", "check_copy"),
        pictures=[create_source_picture(view.run), create_adversarial_picture(view.run)],
        labels=labels,
        answers=replace(answers, rows=rows),
    )


def _append_endpoint_cell(row: VerdictRow, endpoint: str, *arguments: str) -> VerdictRow:
    encoded_arguments = json.dumps(arguments)
    cell = EndpointCell(f"call-{zlib.crc32(encoded_arguments.encode())}", endpoint, encoded_arguments)
    return replace(row, cells=[*row.cells, cell])
