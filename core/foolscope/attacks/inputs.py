"""The inputs of a recorded run, and their conversion to a batch of one image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from foolscope.attacks.batch import AttackBatch, VLMSurrogate
from foolscope.attacks.gaker.checkpoint import GeneratorCheckpoint
from foolscope.attacks.surrogate import Surrogate
from foolscope.attacks.targets import ResolvedTarget, Target, require_targets, resolve_targets
from foolscope.data.images import UInt8Image
from foolscope.errors import FoolscopeError
from foolscope.metadata import Prediction
from foolscope.models.classifier import Classifier
from foolscope.vlm.base import VisionLanguageModel
from foolscope.vlm.nouns import Label, choose_question_nouns


@dataclass(frozen=True, eq=False)
class AttackInputs:
    """What one run attacks. It has no ground-truth label: attacks start from the predictions of `models`."""

    models: Sequence[Classifier]
    source: UInt8Image | None = None
    target: Target | None = None
    generator: GeneratorCheckpoint | None = None
    """Trained for the first of `models`."""
    judge: VisionLanguageModel | None = None
    """A vision-language model to use as a further surrogate."""

    def create_batch(self) -> tuple[AttackBatch, dict[str, Any]]:
        """Return the source image as a batch of one, and the `AttackMetadata` fields that describe its target."""
        source = self.source
        if source is None:
            raise FoolscopeError("source must be a uint8 image of shape (3, H, W); got None.")
        target_fields: dict[str, Any] = {}
        if self.target is None:
            resolved = [ResolvedTarget(model, int(model.compute_logits(source).argmax())) for model in self.models]
        else:
            resolved = (resolve_targets if self.judge else require_targets)(self.models, self.target)
            target_fields = resolved[0].create_metadata(self.target) if resolved else {"target_name": self.target.name}
        primary_model = resolved[0].model if resolved else self.models[0]
        vlm = None
        if self.judge and self.target:
            prediction = primary_model.predict(source)[0][0]
            source_label = Label(prediction.label, prediction.class_id)
            vlm = VLMSurrogate(self.judge, *choose_question_nouns(source_label, _get_target_label(**target_fields)))
        target_image = self.target.photo if self.target else None
        batch = AttackBatch(
            images=source[None],
            primary_model=primary_model,
            surrogates=[
                Surrogate(each.model, torch.tensor([each.class_id], device=each.model.device)) for each in resolved
            ],
            targeted=self.target is not None,
            target_images=None if target_image is None else target_image[None],
            generator=self.generator if resolved and primary_model.name == self.models[0].name else None,
            vlm=vlm,
        )
        return batch, target_fields


def _get_target_label(target_name: str, target: Prediction | None = None) -> Label:
    """Return the target's class, unless the user gave a phrase of their own."""
    return Label(target.label, target.class_id) if target and target_name in ("", target.label) else Label(target_name)
