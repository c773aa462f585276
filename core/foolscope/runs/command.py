"""The command line that reproduces a run."""

import shlex
from dataclasses import fields

from foolscope.attacks.registry import ATTACKS, create_attack
from foolscope.runs.schema import Run

_ALWAYS_STATED = ("eps", "seed")


def format_command(run: Run) -> str:
    """Return the command, to execute in the run's directory; empty for an attack that the command line lacks."""
    record = run.record
    if record.attack.kind not in ATTACKS:
        return ""
    if record.attack.universal:
        arguments = [record.attack.kind, "--model", record.model]
    else:
        arguments = _list_target_arguments(run)
    attack = create_attack(record.attack.kind, record.settings)
    for field in fields(attack):
        value = getattr(attack, field.name)
        if value != field.default or field.name in _ALWAYS_STATED:
            arguments += [f"--{field.name.replace('_', '-')}", str(value)]
    return shlex.join(["foolscope", *arguments, "--out", "run"])


def _list_target_arguments(run: Run) -> list[str]:
    record = run.record
    metadata = record.attack
    arguments = ["target", "source.png"]
    if run.target is not None:
        arguments.append("target.png")
    if metadata.target_name:
        arguments += [metadata.target_name] if run.target is None else ["--name", metadata.target_name]
    if metadata.kind != "target":
        arguments += ["--method", metadata.kind]
    for name in record.classifiers:
        arguments += ["--surrogate", name]
    if record.generator and (metadata.generator or metadata.refined):
        arguments += ["--generator", record.generator]
    if record.judge:
        arguments += ["--see-judge", "--judge", record.judge]
    return [*arguments, "--size", "full"]  # source.png already has the size that was attacked
