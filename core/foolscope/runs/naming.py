"""The name of a run, identical on the page, on a slide, in a table and in the terminal."""

from collections.abc import Mapping
from typing import Any

from foolscope.metadata import Origin
from foolscope.models.registry import get_model_title
from foolscope.runs.schema import RunMetadata

_ORIGIN_SUFFIXES = {"ours": " (ours)", "classic": " (classic baseline)"}
_DEFAULT_SETTINGS = {"effort": "live", "prior": "range"}


def format_method_title(title: str, origin: Origin) -> str:
    """Return a method's title, marked if it is not the paper's method."""
    return title + _ORIGIN_SUFFIXES.get(origin, "")


def list_setting_notes(settings: Mapping[str, Any]) -> list[str]:
    """Return a phrase for each of an attack's `settings` that departs from the method's default."""
    notes = [
        f"{settings[name]} {name}"
        for name, default in _DEFAULT_SETTINGS.items()
        if settings.get(name, default) != default
    ]
    for name, unit in (("rounds", "round"), ("steps", "step")):
        if count := settings.get(name):
            notes.append(f"1 {unit}" if count == 1 else f"{count} {name}")
    if defence := settings.get("defence"):
        notes.append(f"through {defence}")
    return notes


def format_method_name(record: RunMetadata, *, running: bool = False) -> str:
    """Return the method, with every setting that changes its result.

    Args:
        record: The run's metadata.
        running: Whether the attack is still in progress, in which case an incomplete run was not stopped.
    """
    notes = [format_method_title(record.attack.method, record.attack.origin)]
    if record.attack.universal and record.settings.get("aim") == "transfer":
        notes.append("for transfer")
    notes += list_setting_notes(record.settings)
    if record.rescaled_from not in (None, record.eps):
        notes.append(f"rescaled from ε = {record.rescaled_from}")
    if not record.complete and not running:
        notes.append("stopped early")
    return ", ".join(notes)


def get_target_name(record: RunMetadata) -> str:
    """Return the user's name for the target, or else its label; "" for an untargeted run."""
    attack = record.attack
    return attack.target_name or (attack.target.label if attack.target else "")


def format_strength(record: RunMetadata) -> str:
    """Return "ε = N", or "ε ≤ N" for a minimum-norm aim, where ε is only an upper bound."""
    relation = "≤" if record.settings.get("aim") in ("invisible", "shareable") else "="
    return f"ε {relation} {record.eps}"


def format_caption(record: RunMetadata, *, running: bool = False) -> str:
    """Return the method, surrogates, threat model, ε and any non-zero seed. See `format_method_name` for `running`."""
    surrogate_names = record.attack.seen
    parts = [
        format_method_name(record, running=running),
        " + ".join(map(get_model_title, surrogate_names)),
        str(record.get_threat_model(surrogate_names[0])),
        f"{format_strength(record)}/255",
    ]
    if seed := record.settings.get("seed"):
        parts.append(f"seed {seed}")
    return " · ".join(parts)
