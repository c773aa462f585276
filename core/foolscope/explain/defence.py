"""The effect of a defence on a run, and its cost on clean photos.

A defence is applied to the model's input, after the image is resized to it, so that a strength has the same meaning
for images of every size.
"""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch

from foolscope.criteria import Outcome, get_label_outcome
from foolscope.data.images import UInt8Image, resize_to_fill
from foolscope.data.samples import load_samples
from foolscope.explain.inputs import add_target_phrase, get_model_inputs, list_target_labels
from foolscope.metadata import Prediction
from foolscope.models.classifier import Classifier
from foolscope.runs.schema import Run
from foolscope.transforms import NO_DEFENCE, DefenceSpec, resolve_defence

_sample_classes: WeakKeyDictionary[Classifier, dict[str, torch.Tensor]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class DefenceResult:
    """A run's two images after a defence, with the model's top five for each."""

    name: str
    title: str
    clean_image: UInt8Image
    adversarial_image: UInt8Image
    clean: list[Prediction]
    adversarial: list[Prediction]
    original_label: str
    """Of the clean image without the defence."""
    outcome: Outcome
    """Of the defended adversarial image, against the defended clean image."""

    @property
    def restored(self) -> bool:
        """Whether the defended adversarial image has the original label."""
        return self.adversarial[0].label == self.original_label

    @property
    def attack_survives(self) -> bool:
        """Whether the attack still succeeds after the defence."""
        return self.outcome.success and not self.restored

    @property
    def summary(self) -> str:
        """The result as one sentence."""
        label = self.adversarial[0].label
        if self.name == NO_DEFENCE.name:
            return f"With no defence, the label is “{label}”"
        if self.restored:
            return f"After {self.title}, the label is the original “{label}”"
        if self.attack_survives:
            return f"The attack survives {self.title}: the label is “{label}”"
        if label == self.clean[0].label:
            return f"After {self.title}, even the clean photo reads as “{label}”"
        return f"After {self.title}, the label is “{label}”: not the target, and still wrong"


@dataclass(frozen=True)
class DefenceCost:
    """How many of `n` clean sample photos keep their label under a defence."""

    unchanged: int
    n: int

    @property
    def summary(self) -> str:
        """The result as one sentence."""
        return f"{self.n - self.unchanged} of {self.n} clean sample photos change their label"


def apply_defence(run: Run, model: Classifier, defence: DefenceSpec) -> DefenceResult:
    """Classify the run's clean and adversarial images after `defence`, applied to their 8-bit pixels.

    Args:
        run: A run with a source image.
        model: Any classifier; usually the run's first model.
        defence: A name with an optional strength, such as "jpeg30", or a function on a float NCHW batch in [0, 1].
    """
    transform = resolve_defence(defence)
    model = add_target_phrase(run, model)
    record = run.record
    images = get_model_inputs(run, model)
    clean_image, adversarial_image = map(transform.apply, images)
    clean = model.predict(clean_image)[0]
    adversarial = model.predict(adversarial_image)[0]
    original = record.top("source", model.name) or model.predict(images[0])[0]
    outcome = get_label_outcome(adversarial[0].label, clean[0].label, list_target_labels(record))
    return DefenceResult(
        transform.name, transform.title, clean_image, adversarial_image, clean, adversarial, original[0].label, outcome
    )


def measure_defence_cost(model: Classifier, defence: DefenceSpec) -> DefenceCost:
    """Count the sample photos whose label `defence` leaves unchanged. The result for a name is cached per model."""
    unchanged = _predict_sample_classes(model, defence) == _predict_sample_classes(model, NO_DEFENCE.name)
    return DefenceCost(int(unchanged.sum()), len(unchanged))


def _predict_sample_classes(model: Classifier, defence: DefenceSpec) -> torch.Tensor:
    cache = _sample_classes.setdefault(model, {})
    if isinstance(defence, str) and defence in cache:
        return cache[defence]
    images = resize_to_fill(torch.stack(list(load_samples().values())), model.shape)
    classes = model.compute_logits(resolve_defence(defence).apply(images)).argmax(1)
    if isinstance(defence, str):
        cache[defence] = classes
    return classes
