"""Options, progress and output that the commands share."""

import json
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from foolscope.constants import MAX_EPS
from foolscope.evaluation.table import format_text
from foolscope.vlm.sources import JUDGE_HELP

if TYPE_CHECKING:
    from foolscope.utils.progress import ProgressEvent


def parse_eps(text: str | int) -> int:
    """Parse "8" or "8/255" as 8. Any other number is refused, with the whole number that it may stand for."""
    number = str(text).removesuffix("/255")
    message = f"ε must be a whole number from 0 to {MAX_EPS}, out of 255, such as 8 or 8/255; got {text}."
    try:
        value = float(number)
    except ValueError:
        raise typer.BadParameter(message) from None
    if value.is_integer():
        return int(value)
    if 0 < value < 1:
        levels = round(255 * value)
        if number == text and 1 <= levels <= MAX_EPS:
            message += f" For {value:g} of the pixel range, give {levels}."
        else:
            message += " The smallest change to an 8-bit image is 1."
    raise typer.BadParameter(message)


def create_eps_option(help: str) -> Any:
    """Return a Typer option that is parsed by `parse_eps`."""
    return typer.Option(parser=parse_eps, metavar="N", help=help)


Eps = Annotated[int, create_eps_option("The largest change to any pixel value, out of 255.")]
Labels = Annotated[Path | None, typer.Option(help="A CSV of file name and class: a label, synset id or index.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:1 or mps.")]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON.")]
Seed = Annotated[int, typer.Option(help="The same seed gives the same result.")]
Judges = Annotated[list[str] | None, typer.Option("--judge", help=f"A vision-language model to ask: {JUDGE_HELP}")]
MODEL_HELP = "A built-in name, a timm name, a Hub id, a .json description, an .onnx file or package.module:factory."
FAILED = 1
GATE_FAILED = 3
INTERRUPTED = 130


def print_warning(message: str) -> None:
    """Print `message` on stderr."""
    print(message, file=sys.stderr)


def print_json(value: object) -> None:
    """Print `value` as indented JSON."""
    print(json.dumps(value, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print `header` and `rows` as aligned columns."""
    print(format_text([header, *rows]))


def show_progress[T](
    items: Iterable[T], get_event: Callable[[Any], "ProgressEvent"] = lambda item: item, *, quiet: bool = False
) -> Iterator[T]:
    """Yield `items`, while stderr shows a progress bar for each phase of `get_event(item)` unless `quiet`."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), disable=quiet, refresh_per_second=4) as progress:
        task_ids = {}
        for item in items:
            event = get_event(item)
            if event.phase not in task_ids:
                task_ids[event.phase] = progress.add_task(escape(event.phase), total=event.total)
            progress.update(task_ids[event.phase], completed=event.done)
            yield item


@contextmanager
def stop_on_interrupt() -> Iterator[threading.Event]:
    """Yield an event that the first SIGINT, SIGTERM or SIGHUP sets. A second signal raises `KeyboardInterrupt`."""
    stop_event = threading.Event()

    def handle_signal(number: int, _: object) -> None:
        if signal.Signals(number).name == "SIGHUP":  # the terminal is closed, so writing to it would fail
            for stream in (sys.stdout, sys.stderr):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        elif stop_event.is_set():
            raise KeyboardInterrupt
        stop_event.set()

    previous_handlers = {
        number: signal.signal(number, handle_signal)
        for number in signal.Signals
        if number.name in ("SIGINT", "SIGTERM")
        or (number.name == "SIGHUP" and signal.getsignal(number) != signal.SIG_IGN)  # nohup ignores it
    }
    try:
        yield stop_event
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
