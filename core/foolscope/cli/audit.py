"""`foolscope audit`."""

import shlex
import sys
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Annotated

import typer

from foolscope.cli.console import (
    GATE_FAILED,
    INTERRUPTED,
    MODEL_HELP,
    Device,
    Json,
    Labels,
    Seed,
    create_eps_option,
    parse_eps,
    print_json,
    print_warning,
    show_progress,
    stop_on_interrupt,
)
from foolscope.errors import require
from foolscope.utils.paths import reserve_output_path, write_directory

if TYPE_CHECKING:
    from foolscope.evaluation.audit.findings import Findings


def audit(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    folder: Annotated[Path, typer.Argument(help="Photos, in folders that are named after their classes.")],
    eps: Annotated[list[int], create_eps_option("The strengths to try, out of 255: --eps 2 4 8.")],
    more_eps: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="")] = None,
    labels: Labels = None,
    first_index: Annotated[int, typer.Option(help="The number that stands for the first class in labels.")] = 0,
    unlabelled: Annotated[
        bool, typer.Option("--unlabelled", "--unlabeled", help="Measure consistency with the model's own labels.")
    ] = False,
    defence: Annotated[str | None, typer.Option(help="Attack the model behind this defence, such as jpeg75.")] = None,
    surrogate: Annotated[
        list[str] | None, typer.Option(help="A differentiable model with the same classes, to transfer from.")
    ] = None,
    queries: Annotated[int, typer.Option(help="The budget of each black-box search, for each photo.")] = 10_000,
    fail_below: Annotated[
        float | None, typer.Option(min=0, max=1, help="Exit with 3 if the worst accuracy is below this, or unknown.")
    ] = None,
    baseline: Annotated[Path | None, typer.Option(help="An earlier report.json on the same photos.")] = None,
    max_regression: Annotated[
        float | None, typer.Option(min=0, max=1, help="Exit with 3 if a loss against --baseline surely exceeds this.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A new folder for report.html, CSV and JSON.")] = None,
    seed: Seed = 0,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Find a model's worst case with an adaptive attack. After an interruption, the same command resumes."""
    eps_values = [*eps, *map(parse_eps, more_eps or ())]
    require(max_regression is None or baseline, "--max-regression needs --baseline.")
    with reserve_output_path(out):
        # These import torch, which would slow --help.
        from foolscope.evaluation.audit.api import AuditJob
        from foolscope.evaluation.audit.auditor import AuditOptions
        from foolscope.evaluation.audit.sources import find_common_shape
        from foolscope.models.factory import load_classifier
        from foolscope.utils.devices import choose_device
        from foolscope.utils.distributed import init_distributed
        from foolscope.utils.progress import throttle_events

        image_shape = find_common_shape(folder)
        with init_distributed(choose_device(device)) as distributed, stop_on_interrupt() as stop:
            classifier, *surrogates = (
                load_classifier(name, distributed.device, default_size=image_shape)
                for name in [model, *(surrogate or ())]
            )
            job = AuditJob(
                classifier,
                folder,
                eps_values,
                AuditOptions(seed=seed, defence=defence, surrogates=surrogates, queries=queries),
                labels=labels,
                unlabelled=unlabelled,
                first_index=first_index,
                baseline=baseline,
            )
            events = throttle_events(job.iterate_events(distributed))
            for _ in show_progress(events, quiet=not distributed.is_main_process):
                if stop.is_set():
                    print_warning("Stopped. The same command resumes.")
                    raise typer.Exit(INTERRUPTED)
        if not distributed.is_main_process:
            return
        _print_findings(job.findings, as_json)
        if out:
            from foolscope.reporting.audit_report import export_audit

            write_directory(out, export_audit(job.findings, _format_command(sys.argv[1:])))
        job.discard_resume_state()
    if failures := job.findings.find_gate_failures(fail_below, max_regression):
        print_warning("\n".join(failures))
        raise typer.Exit(GATE_FAILED)


def _print_findings(findings: "Findings", as_json: bool) -> None:
    if as_json:
        print_json([row.as_dict() for row in findings.rows])
    else:
        print(findings.rows)
        if findings.comparisons:
            print(f"\n{findings.comparisons}\n")
        if findings.attack_counts:
            print("Broken by:", ", ".join(f"{name} {count}" for name, count in findings.attack_counts.items()))
        print(findings.verdict)
    for message in (*findings.skipped, *findings.warnings):
        print_warning(message)


def _format_command(arguments: list[str]) -> str:
    """Return the command line for a shared report, with each local path reduced to its last component."""
    words = ["foolscope"]
    for argument in arguments:
        option, separator, value = argument.partition("=") if argument.startswith("--") else ("", "", argument)
        is_path = value and (Path(value).exists() or (Path(value).parent != Path() and Path(value).parent.exists()))
        words.append(option + separator + (PureWindowsPath(value).name or "." if is_path else value))
    return shlex.join(words)
