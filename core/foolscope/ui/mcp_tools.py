"""Corrections to how Gradio's MCP server converts a tool's arguments and results."""

import json
from typing import Any

import gradio as gr

_FILE_PARAMETERS = ("image", "images", "source", "target")


def adapt_mcp_server(app: gr.Blocks) -> None:
    """Make the launched app's tools take a data URL for any file, and return each output as its own content block."""
    server: Any = app.mcp_server_obj
    convert_strings = server.convert_strings_to_filedata
    convert_outputs = server.postprocess_output_data

    def convert_files(value: Any) -> Any:
        if isinstance(value, list):
            return [convert_files(item) for item in value]
        is_file = isinstance(value, str) and value.startswith(("data:", "http://", "https://"))
        return convert_strings(value, [[]]) if is_file else value

    def convert_arguments(arguments: dict[str, Any], _file_positions: object) -> dict[str, Any]:
        """Gradio converts a file only where the type is exactly `FileData`, not in a union or a list."""
        return {name: convert_files(value) if name in _FILE_PARAMETERS else value for name, value in arguments.items()}

    def convert_result(outputs: list[Any], root_url: str) -> Any:
        """Gradio may pass several outputs as one tuple, and prints a dict as Python instead of JSON."""
        values = outputs[0] if isinstance(outputs[0], tuple) else outputs
        return convert_outputs(
            [each if gr.FileData.is_file_data(each) else json.dumps(each) for each in values], root_url
        )

    server.convert_strings_to_filedata = convert_arguments
    server.postprocess_output_data = convert_result
