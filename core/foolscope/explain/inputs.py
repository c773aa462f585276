"""The images and classes of a run that every view explains."""

from dataclasses import dataclass

import torch

from foolscope.data.images import UInt8Image, resize_to_fill
from foolscope.errors import FoolscopeError
from foolscope.models.classifier import Classifier
from foolscope.runs.schema import Run, RunMetadata


def get_source_image(run: Run) -> UInt8Image:
    """Return the run's clean image, uint8 (3, H, W). A universal run may have none, which is an error."""
    if run.source is None:
        raise FoolscopeError("run.source is None: set a photo first, as in dataclasses.replace(run, source=photo).")
    return run.source


def get_model_inputs(run: Run, model: Classifier) -> tuple[UInt8Image, UInt8Image]:
    """Return the clean and adversarial images at the model's input size."""
    source = get_source_image(run)
    return resize_to_fill(source, model.shape), resize_to_fill(run.perturbation.apply(source), model.shape)


def add_target_phrase(run: Run, model: Classifier) -> Classifier:
    """Return `model` with the run's target phrase as one more class, if the model is zero-shot."""
    return model.with_text_class(run.record.attack.target_name)


def list_target_labels(record: RunMetadata) -> list[str]:
    """Return the user's name for the target and the label of its class; empty for an untargeted run."""
    attack = record.attack
    return [label for label in (attack.target_name, attack.target and attack.target.label) if label]


@dataclass(frozen=True)
class ClassPair:
    """Two distinct class indices whose evidence a view compares."""

    original: int
    adversarial: int


def select_class_pair(
    run: Run, model: Classifier, clean_logits: torch.Tensor, adversarial_logits: torch.Tensor
) -> ClassPair:
    """Return the top classes of the clean and adversarial images, from their logits of shape (C,).

    If the attack failed, the second class is its target, or else the adversarial image's runner-up.
    """
    original = int(clean_logits.argmax())
    first, second = adversarial_logits.topk(2).indices.tolist()
    if first != original:
        return ClassPair(original, first)
    target = run.record.attack.target
    if target and target.label in model.labels and model.labels.index(target.label) != original:
        return ClassPair(original, model.labels.index(target.label))
    return ClassPair(original, second)
