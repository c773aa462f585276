"""The entry point of the any-target attacks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from foolscope.attacks.arguments import require_defence_name
from foolscope.attacks.base import Attack
from foolscope.attacks.batch import AttackBatch, AttackStep
from foolscope.attacks.defended import DefendedAttack
from foolscope.attacks.gaker.checkpoint import GeneratorCheckpoint, choose_default_generator, load_generator
from foolscope.attacks.minimum_norm import MINIMUM_NORM_CONFIGS, MinimumNormAttack
from foolscope.attacks.surrogate import Model
from foolscope.attacks.transfer import TransferAttack
from foolscope.constants import MAX_ROUNDS, Aim, require_choice, require_integer
from foolscope.errors import require
from foolscope.models.classifier import Classifier


@dataclass(frozen=True, kw_only=True)
class TargetAttack(Attack):
    """Make images classify as their targets.

    `aim` selects `TransferAttack` or `MinimumNormAttack`, and `defence` selects `DefendedAttack`. With `steps=0`, the
    "transfer" aim runs the generator alone.

    Example:
        >>> adversarial = TargetAttack(eps=16 / 255)(model, images, targets=target_images)
        >>> imperceptible = TargetAttack(aim="invisible")(model, images, targets=torch.tensor([859, 105]))
    """

    kind = "target"
    title = "GAKer-guided"
    origin = "ours"
    summary = "Our variant of GAKer, then our refinement. Unlike the paper's, each round costs a backward pass."
    needs = "source and target"
    min_steps = 0
    supports_vlm = True

    aim: Aim = "transfer"
    """With "transfer", the perturbation also fools other models, and is visible. With "invisible", it is the smallest
    that fools the surrogates; with "shareable", the smallest that also survives posting. For these two, `eps` is only
    an upper bound."""
    rounds: int | None = None
    """Overrides the generator's number of rounds."""
    defence: str | None = None
    """A defence to attack through, such as "jpeg50". It takes the default aim, and uses no generator."""

    def __post_init__(self) -> None:
        require_choice("aim", self.aim, Aim)
        super().__post_init__()
        if self.rounds is not None:
            require_integer("rounds", self.rounds, 1, MAX_ROUNDS)
        require_defence_name(self.defence)
        require(
            not self.defence or self.aim == "transfer",
            f'defence={self.defence!r} needs aim="transfer", the default; got aim={self.aim!r}.',
        )
        variant = "An attack through a defence" if self.defence else f"The {self.aim} aim"
        require(
            self.uses_generator or (self.steps != 0 and self.rounds is None),
            f"{variant} uses no generator, so it needs steps above 0 and no rounds; "
            f"got steps={self.steps}, rounds={self.rounds}.",
        )

    @property
    def uses_generator(self) -> bool:
        """Whether a generator, if there is one, gives the initial perturbation."""
        return self.aim == "transfer" and not self.defence

    @property
    def rescalable(self) -> bool:
        return self.aim == "transfer" and super().rescalable

    def load_generator(
        self, models: Sequence[Model], generator: GeneratorCheckpoint | str | None
    ) -> GeneratorCheckpoint | None:
        if isinstance(generator, GeneratorCheckpoint):
            return generator
        if not self.uses_generator:
            return None
        if isinstance(models[0], Classifier):
            return load_generator(models[0], generator or choose_default_generator([model.name for model in models]))
        return load_generator(models[0].classifier, generator) if generator else None

    def generate_steps(self, batch: AttackBatch) -> Iterator[AttackStep]:
        shape = tuple(batch.images.shape)
        require(shape[1] == 3, f"images must have 3 channels for TargetAttack; got a batch of shape {shape}.")
        settings: dict[str, Any] = {"eps": self.eps, "seed": self.seed, "effort": self.effort, "steps": self.steps}
        if self.defence:
            return DefendedAttack(defence=self.defence, **settings).generate_steps(batch)
        if self.aim == "transfer":
            return TransferAttack(rounds=self.rounds, **settings).generate_steps(batch)
        return MinimumNormAttack(config=MINIMUM_NORM_CONFIGS[self.aim], **settings).generate_steps(batch)
