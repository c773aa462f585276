"""The built-in attacks by `kind`. The page and the command line offer every attack that is listed here."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from foolscope.attacks.any_target import TargetAttack
from foolscope.attacks.base import Attack
from foolscope.attacks.pgd import FGSM, PGD
from foolscope.attacks.universal import UniversalAttack
from foolscope.errors import require

ATTACKS: dict[str, type[Attack]] = {attack.kind: attack for attack in (UniversalAttack, TargetAttack, FGSM, PGD)}
PER_IMAGE_ATTACKS = {kind: attack for kind, attack in ATTACKS.items() if attack.needs != "nothing"}


def get_setting_names(kind: str) -> set[str]:
    """Return the constructor arguments of the attack called `kind`, a key of `ATTACKS`."""
    require(kind in ATTACKS, f"{kind}: unknown attack. Use {', '.join(ATTACKS)}.")
    return {field.name for field in fields(ATTACKS[kind])}


def create_attack(kind: str, settings: Mapping[str, Any]) -> Attack:
    """Construct the attack called `kind` with the keyword arguments `settings`."""
    unknown_names = sorted(settings.keys() - get_setting_names(kind))
    require(not unknown_names, f"{ATTACKS[kind].title} has no setting called {', '.join(unknown_names)}.")
    return ATTACKS[kind](**settings)
