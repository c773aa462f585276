"""An attack whose models are given by name, so that it can wait in a queue or be sent to another process."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from foolscope.attacks.base import Attack, AttackInputs, Target
from foolscope.attacks.gaker.checkpoint import choose_default_generator
from foolscope.attacks.registry import create_attack
from foolscope.data.images import UInt8Image
from foolscope.runs.model_cache import ModelCache
from foolscope.runs.schema import Run


@dataclass(frozen=True, eq=False)
class AttackRequest:
    """`AttackInputs` with names in place of loaded models, and the attack to run on them."""

    attack: Attack
    models: Sequence[str]
    source: UInt8Image | None = None
    target: Target | None = None
    generator: str | None = None
    judge: str | None = None

    @classmethod
    def from_run(cls, run: Run) -> Self:
        """Return the request that reproduces `run`."""
        record = run.record
        metadata = record.attack
        target = None
        if not metadata.universal and (run.target is not None or metadata.target_name):
            target = Target(run.target, metadata.target_name, name_is_caption=run.target is not None)
        attack = create_attack(metadata.kind, record.settings)
        return cls(attack, record.classifiers, run.source, target, record.generator or None, record.judge)

    def load_inputs(self, cache: ModelCache) -> AttackInputs:
        """Load the named classifiers, generator and judge through `cache`."""
        models = [cache.get_classifier(name) for name in dict.fromkeys(self.models)]
        generator = None
        if self.target:
            generator = cache.get_generator(self.models[0], self.generator or choose_default_generator(self.models))
        judge = cache.get_vlm(self.judge) if self.judge else None
        return AttackInputs(models, self.source, self.target, generator, judge)
