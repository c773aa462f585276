"""The data-free universal attack: selects IntriUAP or IntriUAP+."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from foolscope.attacks.base import Attack, AttackInputs, Target
from foolscope.attacks.intriuap import paper, plus
from foolscope.attacks.intriuap.access import get_visible_layers
from foolscope.attacks.intriuap.schedules import choose_schedule
from foolscope.attacks.targets import require_targets
from foolscope.constants import UNIVERSAL_EPS, Directions, Prior, Recipe, UniversalAim, require_choice
from foolscope.errors import require
from foolscope.utils.progress import ProgressEvent


@dataclass(frozen=True, kw_only=True)
class UniversalAttack(Attack):
    """Craft one L∞-bounded perturbation, from no data, that changes a model's prediction on most images.

    `recipe="paper"` is "Data-Free Universal Attack by Exploiting the Intrinsic Vulnerability of Deep Models"
    (AAAI 2025). `recipe="plus"` is our extension.

    Example:
        run = craft_universal(model, UniversalAttack(eps=10, access=0.5))
        adversarial = run.perturbation.apply(images)  # uint8, (N, 3, H, W)
    """

    kind = "universal"
    title = "IntriUAP"
    origin = "paper"
    needs = "nothing"
    summary = "One pattern, made without seeing any photo, that fools a model on most of them."

    eps: int = UNIVERSAL_EPS
    recipe: Recipe = "plus"
    """"paper" is IntriUAP; "plus" is ours, and uses no singular vectors."""
    access: float = 1.0
    """The fraction of the linear layers, in (0, 1], whose weights the attacker has."""
    prior: Prior = "range"
    """With recipe="paper": the distribution of the synthetic images."""
    directions: Directions = "singular"
    """With recipe="paper": "random" is the control, with random unit vectors instead of singular vectors."""
    aim: UniversalAim = "strength"
    """With recipe="plus": "transfer" trades some white-box fooling rate for transfer to other models."""
    target: str | None = None
    """With recipe="plus": the class that every image should be classified as."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, choices in (("recipe", Recipe), ("prior", Prior), ("directions", Directions), ("aim", UniversalAim)):
            require_choice(name, getattr(self, name), choices)
        access_is_valid = isinstance(self.access, int | float) and 0 < self.access <= 1
        require(access_is_valid, f"access must be above 0 and at most 1, not {self.access!r}.")
        require(self.target is None or isinstance(self.target, str), f"target must be a name, not {self.target!r}.")
        if self.recipe == "paper":
            require(self.aim == "strength", f"aim={self.aim!r} applies only to recipe='plus'.")
            require(not self.target, f"target={self.target!r} applies only to recipe='plus'.")
        else:
            require(self.prior == "range", f"prior={self.prior!r} applies only to recipe='paper'.")
            require(self.directions == "singular", f"directions={self.directions!r} applies only to recipe='paper'.")
        require(
            not self.target or self.access == 1,
            f"target={self.target!r} needs the last layer, so full access; got access={self.access}.",
        )

    def run(self, inputs: AttackInputs) -> Iterator[ProgressEvent]:
        """Attack `inputs.models[0]`, and yield the perturbation after each step. No image of `inputs` is read."""
        model = inputs.models[0]
        model.require_gradients()
        target_class = None
        metadata_fields: dict[str, Any] = {}
        if self.target:
            target = Target(name=self.target)
            (resolved_target,) = require_targets([model], target)
            model = resolved_target.model
            target_class = resolved_target.class_id
            metadata_fields |= resolved_target.create_metadata(target)
        layers = get_visible_layers(model, self.access)
        rng = torch.Generator().manual_seed(self.seed)
        if self.recipe == "paper":
            step_count = self.steps or paper.STEP_COUNTS[self.effort]
            events = paper.maximize_alignment(
                model,
                layers,
                eps=self.eps,
                step_count=step_count,
                prior=self.prior,
                directions=self.directions,
                rng=rng,
            )
            metadata_fields["curve"] = paper.CURVE_TITLE
            if self.directions == "random":
                metadata_fields |= {"method": "Random directions", "origin": "ours"}
        else:
            schedule = choose_schedule(model, layers, self.effort, self.steps, self.aim, target_class)
            events = plus.craft_tile(model, layers, eps=self.eps, schedule=schedule, rng=rng)
            metadata_fields |= {"curve": plus.CURVE_TITLE, "method": "IntriUAP+", "origin": "ours"}
        metadata = self.create_metadata(
            [model],
            layer_kinds=[layer.kind for layer in model.layers],
            visible_layers=len(layers),
            convolutional=model.convolutional,
            **metadata_fields,
        )
        for event in events:
            yield replace(event, metadata=metadata)
