"""Resolution of a target image or name to a class index of each model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from foolscope.data.class_names import find_class_index, require_class_index
from foolscope.data.images import UInt8Image
from foolscope.errors import FoolscopeError
from foolscope.metadata import Prediction
from foolscope.models.classifier import Classifier


@dataclass(frozen=True, eq=False)
class Target:
    """A target image, a name, or both. A name is a class, or any short phrase for a model that reads text."""

    photo: UInt8Image | None = None
    name: str = ""
    name_is_caption: bool = False
    """Whether `name` describes `photo`. Only then may a model that has no such class target the photo's class."""


@dataclass(frozen=True, eq=False)
class ResolvedTarget:
    """The target class of one model."""

    model: Classifier
    class_id: int
    probability: float = 1
    """Of that class on the target image; 1 without an image."""

    def create_metadata(self, target: Target) -> dict[str, Any]:
        """Return the `AttackMetadata` fields that describe `target`."""
        label = self.model.labels[self.class_id]
        prediction = Prediction(class_id=self.class_id, label=label, probability=self.probability)
        # A class that was given by index, by synset id or in another letter case is stored under its label.
        is_class = find_class_index(target.name, self.model.labels) is not None
        return {"target": prediction, "target_name": label if is_class else target.name}


def resolve_targets(models: Sequence[Classifier], target: Target) -> list[ResolvedTarget]:
    """Return the target class of each of `models` that has one.

    A name takes precedence over an image. Models with equal labels share the first one's prediction for the image.
    """
    image_defines_class = target.photo is not None and (target.name_is_caption or not target.name)
    resolved: list[ResolvedTarget] = []
    for model in models:
        model = model.with_text_class(target.name)
        class_id = find_class_index(target.name, model.labels)
        if class_id is None and not image_defines_class:
            continue
        if class_id is None and resolved and model.labels == resolved[0].model.labels:
            class_id = resolved[0].class_id
        probability = 1.0
        if target.photo is not None and (class_id is None or not resolved):
            probabilities = model.compute_logits(target.photo)[0].softmax(0)
            class_id = int(probabilities.argmax()) if class_id is None else class_id
            probability = float(probabilities[class_id])
        if class_id is not None:
            resolved.append(ResolvedTarget(model, class_id, probability))
    return resolved


def require_targets(models: Sequence[Classifier], target: Target) -> list[ResolvedTarget]:
    """Return `resolve_targets(models, target)`, or raise `FoolscopeError` with similar class names if it is empty."""
    if resolved := resolve_targets(models, target):
        return resolved
    model = models[0]
    try:
        return [ResolvedTarget(model, require_class_index(target.name, model.labels, model.title))]
    except FoolscopeError as error:
        raise FoolscopeError(f"{error} Any other phrase needs SigLIP or the judge as a surrogate.") from None
