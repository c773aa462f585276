"""What to evaluate, as plain data that can wait in a queue or cross to another process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Self

from foolscope.attacks.base import Attack
from foolscope.attacks.registry import create_attack
from foolscope.constants import MAX_EPS, MAX_SEED, require_integer
from foolscope.errors import require
from foolscope.perturbation import Perturbation
from foolscope.runs.request import AttackRequest
from foolscope.runs.schema import Run
from foolscope.transforms import DefenceSpec, resolve_defences


@dataclass(frozen=True, eq=False)
class PerturbationUnderTest:
    """A stored perturbation, and its `name` in the results. `run` is None for one that was made elsewhere."""

    name: str
    perturbation: Perturbation
    run: Run | None = None

    @classmethod
    def from_run(cls, name: str, run: Run) -> Self:
        """Return the entry for `run`'s perturbation."""
        return cls(name, run.perturbation, run)


@dataclass(frozen=True, kw_only=True)
class EvaluationConfig:
    """The attacks, models and defences of an evaluation. Models are names that a `ModelCache` resolves."""

    entries: Sequence[PerturbationUnderTest] = ()
    attacks: Mapping[str, Attack] = field(default_factory=dict)
    """Attacks to run afresh, by their name in the results."""
    surrogates: Sequence[Sequence[str]] = ()
    """Each of `attacks` runs once against each of these ensembles."""
    seeds: Sequence[int] = ()
    """Each of `attacks` runs once with each of these. Default: its own seed."""
    targets: Path | None = None
    """A directory of target images, which makes per-image `attacks` targeted."""
    models: Sequence[str] = ()
    """The classifiers to score on. Default: those of the runs, and the surrogates."""
    defences: Sequence[DefenceSpec] = ()
    eps: Sequence[int] = ()
    """Further budgets, out of 255, to which each perturbation is rescaled."""
    judges: Sequence[str] = ()
    """Vision-language models to ask, as `--judge` names them."""
    paper_wording: bool = False
    generator: str | None = None
    """The generator of `attacks`, and of per-image runs that are repeated, as `--generator` names it."""

    def __post_init__(self) -> None:
        resolve_defences(self.defences)
        for eps in self.eps:
            require_integer("eps", eps, 0, MAX_EPS)
        for seed in self.seeds:
            require_integer("seed", seed, 0, MAX_SEED)
        require(self.entries or self.attacks, "Give at least one run or attack to measure.")
        require(self.surrogates or not self.attacks, "An attack needs a --surrogate or --model to run against.")
        require(self.model_names, "A perturbation made elsewhere needs a --model to be tried on.")
        require(
            self.attacks or not (self.surrogates or self.seeds or self.targets),
            "surrogates, seeds and targets apply to an attack, not to a stored run.",
        )
        if self.eps:
            self._validate_rescalable()

    def _validate_rescalable(self) -> None:
        stored_attacks = {
            entry.name: create_attack(entry.run.record.attack.kind, entry.run.record.settings)
            for entry in self.entries
            if entry.run
        }
        for name, attack in {**stored_attacks, **self.attacks}.items():
            require(attack.rescalable, f"{name}: cannot be swept, since that requires eps > 0 and aim='transfer'.")

    @property
    def model_names(self) -> list[str]:
        """The classifiers to score on, without duplicates."""
        run_models = [name for entry in self.entries if entry.run for name in entry.run.record.classifiers]
        surrogate_names = [name for ensemble in self.surrogates for name in ensemble]
        return list(dict.fromkeys(self.models or [*run_models, *surrogate_names]))

    def list_attack_requests(self) -> list[tuple[str, AttackRequest]]:
        """Return a distinct name and a request for each combination of attack, surrogates and seed."""
        requests = []
        for (name, attack), ensemble in product(self.attacks.items(), self.surrogates):
            seeds = dict.fromkeys(self.seeds or [attack.seed])
            for seed in seeds:
                parts = [name]
                if len(self.surrogates) > 1:
                    parts.append("+".join(Path(surrogate).name for surrogate in ensemble))
                if len(seeds) > 1:
                    parts.append(f"seed {seed}")
                request = AttackRequest(replace(attack, seed=seed), ensemble, generator=self.generator)
                requests.append((", ".join(parts), request))
        return requests
