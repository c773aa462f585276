"""Turning the text of an attack's control into a validated setting."""

from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from foolscope.attacks.gaker.checkpoint import list_shipped_generators
from foolscope.attacks.registry import PER_IMAGE_ATTACKS, create_attack, get_setting_names
from foolscope.constants import MAX_ROUNDS, MAX_SEED, MAX_STEPS
from foolscope.errors import FoolscopeError, require
from foolscope.runs.request import AttackRequest
from foolscope.ui.run_view import ONE_PASS_GENERATOR
from foolscope.vlm.prompts import validate_text

MAX_PAGE_EPS = 32
PAPER_SURROGATES = ("resnet50",)
_RECIPE_SETTINGS = ("prior", "directions", "aim", "target")
_OPTIONAL_INTEGERS = {"steps": ("Steps", 0, MAX_STEPS), "rounds": ("Rounds", 1, MAX_ROUNDS)}


def list_methods() -> list[str]:
    """Return the Any target tab's methods: the per-image attack kinds, and the one-pass generator if it is shipped."""
    first, *others = PER_IMAGE_ATTACKS
    one_pass = [ONE_PASS_GENERATOR] if ONE_PASS_GENERATOR in list_shipped_generators() else []
    return [first, *one_pass, *others]


def get_method(request: AttackRequest) -> str:
    """Return the item of `list_methods` that `request` runs."""
    return ONE_PASS_GENERATOR if request.generator == ONE_PASS_GENERATOR else request.attack.kind


def is_transfer_attack(request: AttackRequest) -> bool:
    """Return whether `request` runs the any-target attack with refinement, for the "transfer" aim."""
    return get_method(request) == "target" and asdict(request.attack)["aim"] == "transfer"


def create_defended_request(request: AttackRequest, model: str, defence: str) -> AttackRequest:
    """Return the attack on `model` alone that has `defence` in its loop, with the images, ε and seed of `request`."""
    kind = "pgd" if request.attack.needs == "source" else "target"
    attack = create_attack(kind, {"eps": request.attack.eps, "seed": request.attack.seed, "defence": defence})
    return AttackRequest(attack, [model], request.source, request.target)


def replace_method(request: AttackRequest, method: str) -> AttackRequest:
    """Return `request` with another item of `list_methods`, keeping ε, the seed and the effort."""
    require(method in list_methods(), f"method must be one of {', '.join(list_methods())}; got {method!r}.")
    settings = {name: getattr(request.attack, name) for name in ("eps", "seed", "effort")}
    if method == ONE_PASS_GENERATOR:
        attack = create_attack("target", settings | {"steps": 0})
        return replace(request, attack=attack, models=list(PAPER_SURROGATES), generator=method, judge=None)
    return replace(request, attack=create_attack(method, settings), generator=None, judge=None)


def replace_setting(request: AttackRequest, name: str, text: str) -> AttackRequest:
    """Return `request` with the attack's setting `name` parsed from `text`.

    Settings that the new value rules out return to their defaults.
    """
    kind = request.attack.kind
    is_editable = name in get_setting_names(kind) - {"stop_after", "rescale"}
    require(is_editable, f"name must be a setting of the {kind} attack; got {name!r}.")
    settings = asdict(request.attack) | {name: _parse_setting(request, name, text)}
    conflicts: tuple[str, ...] = ()
    if name == "recipe":
        conflicts = _RECIPE_SETTINGS
    elif name in ("access", "target") and settings.get("target"):  # a target class needs full access
        conflicts = ("target",) if name == "access" else ("access",)
    elif name == "aim":
        with suppress(FoolscopeError):
            return replace(request, attack=create_attack(kind, settings))
        conflicts = ("steps", "rounds", "defence")
    settings = {key: value for key, value in settings.items() if key not in conflicts}
    return replace(request, attack=create_attack(kind, settings))


def _parse_setting(request: AttackRequest, name: str, text: str) -> Any:
    if name == "eps":
        return _parse_integer("ε", text, 0, max(MAX_PAGE_EPS, request.attack.eps))
    if name == "access":
        return _parse_integer("Access", text, 5, 100) / 100
    if name == "seed":
        return _parse_integer("The seed", text, 0, MAX_SEED)
    if name in _OPTIONAL_INTEGERS and text.strip():
        title, minimum, maximum = _OPTIONAL_INTEGERS[name]
        return _parse_integer(title, text, minimum, maximum)
    return validate_text(text) or None


def _parse_integer(title: str, text: str, minimum: int, maximum: int) -> int:
    digits = text.strip()
    is_valid = digits.isascii() and digits.isdecimal() and len(digits) < 12 and minimum <= int(digits) <= maximum
    require(is_valid, f"{title} must be a whole number from {minimum} to {maximum}.")
    return int(digits)
