"""The definition of a successful attack, shared by the attacks, the evaluator, the audit and the reports.

An untargeted attack succeeds when the predicted class differs from a reference class: the true label in an audit, the
clean image's prediction in an evaluation. A targeted attack succeeds when the predicted class is the target and the
reference class is not.
"""

from collections.abc import Collection
from enum import Enum, auto

import torch

type ClassIndices = torch.Tensor | int
"""An int64 tensor of shape (N,), or one index for the whole batch."""


class Outcome(Enum):
    """The effect of an attack on the predicted label of one image."""

    UNCHANGED = auto()
    ALREADY_TARGET = auto()
    MISCLASSIFIED = auto()
    WRONG_CLASS = auto()
    TARGET_REACHED = auto()

    @property
    def success(self) -> bool:
        """Whether `is_adversarial` holds."""
        return self in (Outcome.MISCLASSIFIED, Outcome.TARGET_REACHED)


def is_eligible(reference: torch.Tensor, target: ClassIndices | None = None) -> torch.Tensor:
    """Return a bool mask, (N,), of the images that count in a success rate: those not already of the target class.

    Args:
        reference: The class of each image before the attack, (N,).
        target: The target classes, or None for an untargeted attack, where every image counts.
    """
    return torch.ones_like(reference, dtype=torch.bool) if target is None else reference != target


def is_adversarial(
    predicted: torch.Tensor, reference: ClassIndices | None = None, target: ClassIndices | None = None
) -> torch.Tensor:
    """Return a bool mask, in the shape of `predicted`, of the images on which the attack succeeded.

    Args:
        predicted: The top class of each perturbed image, such as `logits.argmax(1)`.
        reference: The class of each image before the attack. A targeted search may omit it.
        target: The target classes, or None for an untargeted attack.
    """
    if target is None:
        if reference is None:
            raise ValueError("is_adversarial needs reference or target; both are None.")
        return predicted != reference
    if reference is None:
        return predicted == target
    return (predicted == target) & (predicted != reference)


def get_label_outcome(predicted: str, reference: str, targets: Collection[str] = ()) -> Outcome:
    """Apply `is_adversarial` to the labels of one image.

    Args:
        predicted: The top label of the perturbed image.
        reference: The top label of the clean image.
        targets: Every label that names the target class; empty for an untargeted attack.
    """
    if predicted in targets:
        return Outcome.ALREADY_TARGET if reference in targets else Outcome.TARGET_REACHED
    if predicted == reference:
        return Outcome.UNCHANGED
    return Outcome.WRONG_CLASS if targets else Outcome.MISCLASSIFIED


def is_affirmative(yes_probability: float) -> bool:
    """Return whether a vision-language model's P(yes), in [0, 1], counts as the answer "yes"."""
    return yes_probability >= 0.5
