"""The growth of a perturbation from layer to layer."""

from dataclasses import dataclass

from foolscope.attacks.intriuap.singular import get_top_singular_pair
from foolscope.explain.inputs import get_source_image
from foolscope.models.classifier import Classifier
from foolscope.runs.schema import Run
from foolscope.runs.scoring import compute_activation_shifts


@dataclass(frozen=True)
class LayerShift:
    """One linear layer. `attack` and `noise` are ‖δ‖ / ‖x‖ at its input."""

    name: str
    kind: str
    attack: float
    noise: float
    singular_value: float
    """The largest gain of the layer, as an operator at its real input size."""


@dataclass(frozen=True)
class LayerGrowth:
    """The model's linear layers in execution order."""

    layers: tuple[LayerShift, ...]
    visible_layers: int
    """How many of the first layers the attack had access to."""


def compute_layer_growth(run: Run, model: Classifier) -> LayerGrowth:
    """Measure how far the perturbation moves each layer's input, beside noise with the same values in random order.

    Args:
        run: A run with a source image.
        model: The classifier to trace; usually the run's first model.
    """
    shifts = compute_activation_shifts(model, get_source_image(run), run.perturbation)
    layers = tuple(
        LayerShift(layer.name, layer.kind, shift.attack, shift.noise, get_top_singular_pair(layer).value)
        for layer, shift in zip(model.layers, shifts, strict=True)
    )
    access = run.record.get_threat_model(model.name).name
    visible_counts = {"white-box": len(layers), "semi-white-box": run.record.attack.visible_layers, "transfer": 0}
    return LayerGrowth(layers, visible_counts[access])
