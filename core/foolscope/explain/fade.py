"""Class probabilities as the perturbation is scaled from 0 to 100%."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from foolscope.data.images import UInt8Image
from foolscope.errors import require
from foolscope.explain.inputs import add_target_phrase, get_source_image, select_class_pair
from foolscope.models.classifier import Classifier
from foolscope.perturbation import Perturbation
from foolscope.runs.schema import Run

_GRID_PERCENTS = range(0, 101, 5)


@dataclass(frozen=True)
class FadePoint:
    """The model's output at one `fraction`, in [0, 1], of the perturbation."""

    fraction: float
    original_probability: float
    adversarial_probability: float
    label: str
    """The top label, which may be neither of the two classes."""


@dataclass(frozen=True)
class FadeCurve:
    """Points at every 5%, and closer together where the label changes."""

    original_label: str
    adversarial_label: str
    points: tuple[FadePoint, ...]
    flip_fraction: float | None
    """The first point, to 1%, whose top class is not the original; None if there is none."""
    adversarial_fraction: float | None
    """The first point whose top class is the adversarial one."""

    @property
    def summary(self) -> str:
        """The result as one sentence."""
        if self.flip_fraction is None:
            return f"The label stays “{self.original_label}” from 0 to 100% of the perturbation"
        flip = f"at {self.flip_fraction:.0%} of the perturbation"
        if self.adversarial_fraction == self.flip_fraction:
            return f"“{self.original_label}” flips to “{self.adversarial_label}” {flip}"
        if self.adversarial_fraction is None:
            return f"The label leaves “{self.original_label}” {flip}, and never reaches “{self.adversarial_label}”"
        return (
            f"The label leaves “{self.original_label}” {flip}, "
            f"and reaches “{self.adversarial_label}” at {self.adversarial_fraction:.0%}"
        )


def fade_image(run: Run, fraction: float) -> UInt8Image:
    """Return the source image, uint8 (3, H, W), plus `fraction` (0 to 1) of the perturbation, rounded to 8 bits."""
    require(0 <= fraction <= 1, f"fraction must be from 0 to 1; got {fraction!r}.")
    values = (run.perturbation.values * float(fraction)).round().to(torch.int8)
    return Perturbation(values, run.perturbation.eps).apply(get_source_image(run))


def compute_fade_curve(run: Run, model: Classifier) -> FadeCurve:
    """Classify `fade_image` from 0 to 100% of the perturbation, and find where the label flips.

    Args:
        run: A run with a source image.
        model: Any classifier; usually the run's first model.
    """
    model = add_target_phrase(run, model)
    logits_by_percent: dict[int, torch.Tensor] = {}

    def predict_class(percent: int) -> int:
        if percent not in logits_by_percent:
            logits_by_percent[percent] = model.compute_logits(fade_image(run, percent / 100))[0]
        return int(logits_by_percent[percent].argmax())

    def find_first_fraction(condition: Callable[[int], bool]) -> float | None:
        """Scan each percent below the first evaluated point whose class meets `condition`."""
        percents = sorted(logits_by_percent)
        index = next((index for index, percent in enumerate(percents) if condition(predict_class(percent))), None)
        if index is None:
            return None
        interval = range(percents[index - 1] + 1, percents[index] + 1)
        return next(percent for percent in interval if condition(predict_class(percent))) / 100

    for percent in _GRID_PERCENTS:
        predict_class(percent)
    classes = select_class_pair(run, model, logits_by_percent[0], logits_by_percent[100])
    adversarial_fraction = find_first_fraction(lambda class_id: class_id == classes.adversarial)
    flip_fraction = find_first_fraction(lambda class_id: class_id != classes.original)
    points = []
    for percent, logits in sorted(logits_by_percent.items()):
        original, adversarial = logits.softmax(0)[[classes.original, classes.adversarial]].tolist()
        points.append(FadePoint(percent / 100, original, adversarial, model.labels[predict_class(percent)]))
    original_label = model.labels[classes.original]
    adversarial_label = model.labels[classes.adversarial]
    return FadeCurve(original_label, adversarial_label, tuple(points), flip_fraction, adversarial_fraction)
