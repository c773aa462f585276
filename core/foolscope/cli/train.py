"""`foolscope train`."""

import shlex
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from foolscope.cli.console import (
    INTERRUPTED,
    MODEL_HELP,
    Device,
    Json,
    print_json,
    print_warning,
    show_progress,
    stop_on_interrupt,
)
from foolscope.constants import MAX_EPS, MAX_SEED, TARGET_EPS, Preset
from foolscope.models.registry import get_public_model_name
from foolscope.utils.paths import reserve_output_path, write_atomically

if TYPE_CHECKING:
    from foolscope.training.config import TrainingConfig


def train(
    folder: Annotated[Path, typer.Argument(help="An ImageFolder: one subdirectory of images for each class.")],
    out: Annotated[Path, typer.Option(help="The output directory. Give it again to resume.")] = Path("generator"),
    preset: Annotated[Preset, typer.Option(help="guided trains on a CPU; the others need a GPU.")] = "guided",
    extractor: Annotated[str, typer.Option(help=MODEL_HELP)] = "resnet50",
    teacher: Annotated[list[str] | None, typer.Option(help="For plus: another model in the loss.")] = None,
    sources: Annotated[Path | None, typer.Option(help="Images to perturb. Default: FOLDER.")] = None,
    classes: Annotated[str, typer.Option(help="The known classes, as labels or synset ids with commas.")] = "",
    known: Annotated[int | None, typer.Option(min=1, max=1000, help="Or how many to choose.")] = None,
    per_class: Annotated[int | None, typer.Option(min=1, help="Target images kept for a class.")] = None,
    samples: Annotated[int | None, typer.Option(min=1, help="The length of the whole run.")] = None,
    batch: Annotated[int | None, typer.Option(min=1, help="Over all processes.")] = None,
    minutes: Annotated[float, typer.Option(min=0, help="Save and stop after this long.")] = float("inf"),
    start_from: Annotated[str | None, typer.Option(help="A generator whose weights to start from.")] = None,
    eps: Annotated[int, typer.Option(min=1, max=MAX_EPS)] = TARGET_EPS,
    seed: Annotated[int, typer.Option(min=0, max=MAX_SEED)] = 0,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Train a GAKer generator. Ctrl-C saves; the same command resumes."""
    from foolscope.attacks.gaker.checkpoint import load_checkpoint
    from foolscope.models.factory import load_classifier
    from foolscope.training.config import PRESETS, TrainingConfig
    from foolscope.training.trainer import train_generator
    from foolscope.utils.devices import choose_device
    from foolscope.utils.distributed import init_distributed
    from foolscope.utils.progress import throttle_events

    options = {"known": known, "per_class": per_class, "samples": samples, "batch": batch}
    overrides = {name: value for name, value in options.items() if value is not None}
    config = TrainingConfig(
        folder=folder.resolve(),
        sources=(sources or folder).resolve(),
        extractor=extractor,
        teachers=tuple(teacher or ()),
        preset=preset,
        recipe=PRESETS[preset].model_copy(update=overrides),
        classes=tuple(name.strip() for name in classes.split(",") if name.strip()),
        eps=eps,
        seed=seed,
    )
    deadline = time.monotonic() + 60 * minutes
    with (
        reserve_output_path(out, resumable=True),
        init_distributed(choose_device(device)) as distributed,
        stop_on_interrupt() as interrupted,
    ):
        events = train_generator(
            config,
            load_classifier(extractor, distributed.device),
            out,
            teachers=[load_classifier(name, distributed.device) for name in config.teachers],
            distributed=distributed,
            start_from=load_checkpoint(start_from) if start_from else None,
            should_stop=lambda: interrupted.is_set() or time.monotonic() > deadline,
            warn=print_warning,
            command=_format_command(config, overrides, start_from),
        )
        for event in show_progress(throttle_events(events), quiet=not distributed.is_main_process):
            if interrupted.is_set() and event.phase != "Training":
                raise typer.Exit(INTERRUPTED)
        if distributed.is_main_process:
            _report_training(out, as_json)
    if interrupted.is_set():
        raise typer.Exit(INTERRUPTED)


def _format_command(config: "TrainingConfig", overrides: dict[str, int], start_from: str | None) -> str:
    """A checkpoint gets shared, so its command has base names in place of paths."""
    options: list[tuple[str, object]] = [
        ("eps", config.eps),
        ("seed", config.seed),
        ("preset", config.preset),
        ("extractor", get_public_model_name(config.extractor)),
        *(("teacher", get_public_model_name(name)) for name in config.teachers),
        ("sources", config.sources.name),
        ("classes", ",".join(config.classes)),
        ("start_from", Path(start_from or "").name),
        *overrides.items(),
    ]
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options if value != ""]
    return shlex.join(["foolscope", "train", config.folder.name, *flags])


def _report_training(directory: Path, as_json: bool) -> None:
    from foolscope.attacks.gaker.checkpoint import FILENAME, load_checkpoint
    from foolscope.reporting.plots import plot_training
    from foolscope.reporting.style import render_figure

    metadata = load_checkpoint(directory).metadata
    write_atomically(directory / "training.png", render_figure(plot_training(metadata), "png"))
    if as_json:
        print_json(metadata.model_dump(mode="json"))
        return
    last = metadata.history[-1]
    print(f"Saved {directory / FILENAME} after {last.samples:,} samples. In one round, on held-out source photos:")
    print(f"  known classes {last.known_hits} of {last.known_n}, unknown {last.unknown_hits} of {last.unknown_n}")
