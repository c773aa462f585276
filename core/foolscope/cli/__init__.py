"""The command line. Commands import torch only when they run, so that `--help` is instant."""

import io
import sys

import typer

from foolscope.cli import ask, audit, craft, evaluate, inspect, serve, train
from foolscope.cli.console import FAILED, print_warning
from foolscope.errors import format_user_error

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback(invoke_without_command=True)
def run_default_command(context: typer.Context) -> None:
    """See how image models are fooled. With no command, opens the app."""
    if context.invoked_subcommand is None:
        serve.serve(open_browser=sys.stdout.isatty())


for command in (
    serve.serve,
    craft.universal,
    craft.target,
    inspect.classify,
    ask.ask,
    evaluate.evaluate,
    audit.audit,
    inspect.figure,
    train.train,
    serve.prefetch,
):
    app.command()(command)


def main() -> None:
    """Run the command line. An error that the user can act on is printed as one line, with exit code 1."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # an ASCII terminal has no ε
    try:
        app(prog_name="foolscope")
    except Exception as error:
        if (message := format_user_error(error)) is None:
            raise
        print_warning(f"foolscope: {message}")
        sys.exit(FAILED)
