"""`foolscope evaluate`."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from foolscope.cli.console import (
    FAILED,
    GATE_FAILED,
    INTERRUPTED,
    MODEL_HELP,
    Device,
    Json,
    Judges,
    Labels,
    create_eps_option,
    print_json,
    print_warning,
    show_progress,
    stop_on_interrupt,
)
from foolscope.constants import DEFAULT_SURROGATES, Crop, Effort, Theme
from foolscope.errors import require
from foolscope.utils.paths import reserve_output_path, write_directory
from foolscope.vlm.sources import validate_judge_sources

if TYPE_CHECKING:
    from foolscope.attacks.base import Attack
    from foolscope.evaluation.config import PerturbationUnderTest
    from foolscope.evaluation.evaluator import Evaluator
    from foolscope.evaluation.results import Row

_NAMED_ATTACKS: dict[str, tuple[str, dict[str, Any]]] = {
    "intriuap": ("universal", {"recipe": "paper"}),
    "intriuap+": ("universal", {"recipe": "plus"}),
    "gaker": ("target", {"steps": 0}),
    "gaker+refinement": ("target", {}),
    "pgd": ("pgd", {}),
    "fgsm": ("fgsm", {}),
}
"""The kind and fixed settings of each attack that RUN may name."""


def evaluate(
    run: Annotated[
        str,
        typer.Argument(
            help="A run's directory or ZIP, a directory of runs, a .npy perturbation, "
            f"or an attack to run: {', '.join(_NAMED_ATTACKS)}."
        ),
    ],
    directory: Annotated[
        Path | None,
        typer.Argument(metavar="FOLDER", help="Photos or an ImageFolder. Default: the samples, or the runs' own."),
    ] = None,
    beside: Annotated[list[str] | None, typer.Option(help="Another RUN, to compare.")] = None,
    labels: Labels = None,
    model: Annotated[
        list[str] | None, typer.Option(help=f"{MODEL_HELP} Default: the run's, or the surrogates.")
    ] = None,
    defence: Annotated[
        list[str] | None,
        typer.Option(help="jpeg, gaussian, median, bilateral, resize, bits or noise, with a level (jpeg30); or all."),
    ] = None,
    sweep_eps: Annotated[list[int] | None, create_eps_option("Also try the perturbation rescaled to this ε.")] = None,
    ask: Annotated[bool, typer.Option("--ask", help="Also measure vision-language rates. --judge implies it.")] = False,
    paper_wording: Annotated[
        bool, typer.Option("--paper-wording", help="Ask with the GAKer paper's three templates.")
    ] = False,
    judges: Judges = None,
    generator: Annotated[
        str | None, typer.Option(help="For gaker, or a run made with your own: a checkpoint or a Hub id.")
    ] = None,
    surrogate: Annotated[
        list[str] | None,
        typer.Option(help="For an attack: a model to run it against; A+B is an ensemble. Default: the first --model."),
    ] = None,
    seed: Annotated[list[int] | None, typer.Option(help="For an attack: repeat it with each seed. Default: 0.")] = None,
    targets: Annotated[
        Path | None, typer.Option(help="For an attack: a directory of target photos. Default for gaker: FOLDER.")
    ] = None,
    eps: Annotated[int | None, create_eps_option("For an attack: its budget, out of 255.")] = None,
    effort: Annotated[Effort | None, typer.Option(help="For an attack: live (the default) or best.")] = None,
    steps: Annotated[int | None, typer.Option(help="For an attack: instead of the effort's number.")] = None,
    crop: Annotated[
        Crop | None, typer.Option(help="papers scales to 256 and keeps the middle 224. Default: the first model's own.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A new directory for CSV, JSON, Markdown, LaTeX and plots.")] = None,
    plots: Annotated[Literal["png", "pdf", "svg"], typer.Option(help="The plots' format.")] = "png",
    theme: Theme = "light",
    fail_above: Annotated[
        float | None, typer.Option(min=0, max=1, help="Exit with 3 if an attack's rate is above this fraction.")
    ] = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Measure runs or attacks on many photos, models and defences, beside random noise."""
    judge_sources = validate_judge_sources(judges) if ask or judges else []
    with reserve_output_path(out):
        from foolscope.data.samples import SAMPLE_DIRECTORY
        from foolscope.evaluation.config import EvaluationConfig
        from foolscope.evaluation.datasets import DirectoryDataset
        from foolscope.evaluation.evaluator import Evaluator
        from foolscope.runs.model_cache import ModelCache
        from foolscope.utils.devices import choose_device
        from foolscope.utils.distributed import init_distributed
        from foolscope.utils.progress import throttle_events

        subjects = [run, *(beside or ())]
        attack_names = [subject for subject in subjects if _is_attack_name(subject)]
        attacks = _create_attacks(attack_names, eps=eps, effort=effort, steps=steps)
        if attacks and not surrogate:
            surrogate = [(model or DEFAULT_SURROGATES)[0]]
        config = EvaluationConfig(
            entries=_load_entries([Path(subject) for subject in subjects if subject not in attacks]),
            attacks=attacks,
            surrogates=[[text] if Path(text).exists() else text.split("+") for text in dict.fromkeys(surrogate or ())],
            seeds=seed or (),
            targets=targets,
            models=model or (),
            defences=defence or (),
            eps=sweep_eps or (),
            judges=judge_sources,
            paper_wording=paper_wording,
            generator=generator,
        )
        for name in () if model or attacks else config.model_names:
            is_missing = name.lower().endswith(".json") and not Path(name).is_file()
            require(not is_missing, f"{name}: the run's model is not at that path from here. Give it with --model.")

        with init_distributed(choose_device(device)) as distributed:
            require(directory or distributed.size == 1, "Sharding needs a FOLDER of photos.")
            cache = ModelCache(distributed.device)
            resizer = crop or cache.get_classifier(config.model_names[0]).resizer or "fill"
            evaluator = Evaluator(
                config,
                cache,
                DirectoryDataset(directory or SAMPLE_DIRECTORY, distributed, labels, resizer),
                use_own_sources=directory is None,
                resumable=directory is not None,
                distributed=distributed,
            )
            with stop_on_interrupt() as stop_event:
                events = throttle_events(evaluator.iterate_events())
                for _ in show_progress(events, quiet=not distributed.is_main_process):
                    if stop_event.is_set():
                        break
                evaluator.merge_processes()
                interrupted = any(distributed.gather(stop_event.is_set()))
        if not distributed.is_main_process:
            return
        _print_results(evaluator, directory, as_json=as_json)
        if interrupted:  # --out stays free for the whole result
            print_warning("Stopped. The same command resumes." if directory else "Stopped.")
            raise typer.Exit(INTERRUPTED)
        require(evaluator.get_rows(), f"{directory}: holds no readable image.")
        if out:
            _write_report(evaluator, out, plots, theme)
    if evaluator.judge_errors:  # the resume state stays, so that the same command asks the remaining questions
        raise typer.Exit(FAILED)
    evaluator.discard_resume_state()
    if fail_above is not None and (failure := _check_gate(evaluator, fail_above)):
        print_warning(failure)
        raise typer.Exit(GATE_FAILED)


def _is_attack_name(text: str) -> bool:
    """A path takes precedence over an attack of the same name, unless it is the report of an earlier evaluation."""
    return text in _NAMED_ATTACKS and (not Path(text).exists() or Path(text, "results.json").exists())


def _create_attacks(names: Sequence[str], **options: Any) -> dict[str, "Attack"]:
    from foolscope.attacks.registry import create_attack

    settings = {name: value for name, value in options.items() if value is not None}
    require(names or not settings, f"--{next(iter(settings), '')} applies to an attack, not to a stored run.")
    attacks = {}
    for name in names:
        kind, fixed_settings = _NAMED_ATTACKS[name]
        attacks[name] = create_attack(kind, settings | fixed_settings | ({"steps": None} if kind == "fgsm" else {}))
    return attacks


def _load_entries(arguments: Sequence[Path]) -> list["PerturbationUnderTest"]:
    from foolscope.evaluation.config import PerturbationUnderTest
    from foolscope.evaluation.imported import read_perturbation
    from foolscope.runs.io import list_run_paths, open_run

    paths = {path.resolve(): path for argument in arguments for path in list_run_paths(argument)}
    base_names = [resolved.name for resolved in paths]
    entries = []
    for resolved, path in paths.items():
        is_unique = base_names.count(resolved.name) == 1
        name = resolved.name if is_unique else resolved.relative_to(os.path.commonpath(list(paths))).as_posix()
        if path.suffix.lower() == ".npy":
            perturbation = read_perturbation(path)
            height, width = perturbation.shape
            print_warning(f"{path}: read as {height}×{width} with ε = {perturbation.eps}/255.")
            entries.append(PerturbationUnderTest(name, perturbation))
        else:
            entries.append(PerturbationUnderTest.from_run(name, open_run(path)))
    return entries


def _print_results(evaluator: "Evaluator", directory: Path | None, *, as_json: bool) -> None:
    for message in evaluator.warnings:
        print_warning(message)
    rows = evaluator.get_rows()
    if not rows:
        return
    if as_json:
        print_json([row.as_dict() for row in rows])
    else:
        print(rows.summarize() if evaluator.config.attacks else rows)
    if directory and (unlabelled_count := rows[0].n - rows[0].labelled):
        print_warning(f"{unlabelled_count} of {rows[0].n} photos had no known label, and so no part in accuracy.")
    print_warning("This measures the given attack, not the worst case. For that, run `foolscope audit`.")


def _write_report(evaluator: "Evaluator", out: Path, plot_format: str, theme: Theme) -> None:
    from foolscope.reporting.export import export_plots
    from foolscope.reporting.tables import export_result_tables
    from foolscope.runs.io import encode_run_zip

    rows = evaluator.get_rows()
    run_files = {
        re.sub(r"[^\w+]+", "-", name) + ".zip": encode_run_zip(run) for name, run in evaluator.crafted_runs.items()
    }
    write_directory(out, run_files | export_plots(rows, plot_format, theme) | export_result_tables(rows))


def _check_gate(evaluator: "Evaluator", limit: float) -> str | None:
    """Return why the gate fails, or None. A file that could not be read counts as a success of the attack."""

    def compute_worst_case_rate(row: "Row") -> float:
        return (row.hits + row.skipped) / max(1, row.n + row.skipped)

    worst = max((row for row in evaluator.get_rows() if row.perturbation == "attack"), key=compute_worst_case_rate)
    if compute_worst_case_rate(worst) <= limit:
        return "The gate does not pass a stale run." if evaluator.stale_messages else None
    result = f"{worst.metric} on {worst.hits} of {worst.n} photos"
    if worst.skipped:
        result += f", and {worst.skipped} more could not be read"
    return f"{worst.model} at ε = {worst.eps}: {result}; the limit is {limit:.1%}."
