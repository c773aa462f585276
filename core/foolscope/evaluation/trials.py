"""The unit that the evaluator scores: one attack's perturbations on one batch of images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import torch

from foolscope.data.images import UInt8Image
from foolscope.evaluation.datasets import ImageBatch
from foolscope.evaluation.results import Metric, PerturbationKind, Row, TargetClasses
from foolscope.evaluation.targets import TargetClass
from foolscope.models.classifier import Classifier
from foolscope.models.registry import get_public_model_name
from foolscope.perturbation import Perturbation
from foolscope.runs.naming import format_method_name, get_target_name
from foolscope.runs.schema import RunMetadata
from foolscope.vlm.base import VisionLanguageModel

_BASELINE_TITLES = {"noise": "Random noise", "clean": "No perturbation"}

_create_noise = lru_cache(64)(Perturbation.create_noise)


@dataclass(frozen=True, eq=False, kw_only=True)
class Condition:
    """What a trial's rows say about the attack. Trials with equal values here add to the same rows."""

    name: str
    method: str = "Made elsewhere"
    record: RunMetadata | None = None
    """Decides the threat model. None for a perturbation that was made elsewhere."""
    target: str = ""
    target_classes: TargetClasses = ""
    seed: int | None = None
    shares_baselines: bool = True
    """Whether its images and targets are also those of other conditions, so that one baseline row serves all."""

    @classmethod
    def from_record(cls, name: str, record: RunMetadata) -> Self:
        """Return the condition of the run that `record` describes."""
        seed = record.settings.get("seed")
        target_classes: TargetClasses = ""
        if record.attack.generator and not record.attack.refined:
            target_classes = "known" if record.attack.target_seen else "unknown"
        return cls(
            name=name,
            method=format_method_name(record),
            record=record,
            target=get_target_name(record),
            target_classes=target_classes,
            seed=seed if isinstance(seed, int) else None,
        )


@dataclass(frozen=True, eq=False)
class Trial:
    """Perturbations of `clean`, a uint8 NCHW tensor of the images in `batch`.

    `perturbations` and `targets` have one item for each image, or one for all. `targets` is empty if untargeted.
    """

    condition: Condition
    batch: ImageBatch
    clean: UInt8Image
    perturbations: tuple[Perturbation, ...]
    targets: Sequence[TargetClass] = ()
    kind: PerturbationKind = "attack"
    swept: bool = False

    @property
    def eps(self) -> int:
        """The budget, out of 255."""
        return self.perturbations[0].eps

    def apply_perturbations(self) -> UInt8Image:
        """Return the perturbed images, in the shape of `clean`."""
        if len(self.perturbations) == 1:
            return self.perturbations[0].apply(self.clean)
        pairs = zip(self.perturbations, self.clean, strict=True)
        return torch.stack([perturbation.apply(image) for perturbation, image in pairs])

    def list_variants(self, sweep: Sequence[int]) -> list[Self]:
        """Return this trial, its rescaling to each ε of `sweep`, and the random-noise baseline of each."""
        attacks = [self]
        for eps in sorted({*sweep} - {self.eps}):
            rescaled = tuple(perturbation.rescale_to(eps) for perturbation in self.perturbations)
            attacks.append(replace(self, perturbations=rescaled, swept=True))
        return [*attacks, *(self.create_baseline("noise", attack.eps) for attack in attacks)]

    def create_baseline(self, kind: PerturbationKind, eps: int = 0) -> Self:
        """Return this trial with random ±`eps` noise in place of the attack."""
        return replace(self, kind=kind, perturbations=(_create_noise(self.perturbations[0].shape, eps),))

    def create_row(self, model: Classifier | VisionLanguageModel, metric: Metric, defence: str = "none") -> Row:
        """Return the row, with zero counts, to which this trial adds on `model`."""
        condition = self.condition
        record = condition.record
        threat_model = record.get_threat_model(model.name, model.weights) if record else None
        access = record.settings.get("access") if record else None
        row = Row(
            run=condition.name,
            method=condition.method,
            target=condition.target,
            target_classes=condition.target_classes,
            surrogate=" + ".join(map(get_public_model_name, record.attack.seen)) if record else "",
            seed=condition.seed,
            access=access if isinstance(access, int | float) else None,
            model=model.name,
            setting=str(threat_model or "unknown setting"),
            white_box=bool(threat_model and threat_model.name == "white-box"),
            perturbation=self.kind,
            eps=self.eps,
            swept=self.swept,
            defence=defence,
            metric=metric,
        )
        if self.kind == "attack":
            return row
        row = replace(row, method=_BASELINE_TITLES[self.kind], setting="", white_box=False, access=None)
        return replace(row, run="", surrogate="", seed=None, target_classes="") if condition.shares_baselines else row
