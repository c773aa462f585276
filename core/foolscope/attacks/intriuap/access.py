"""Semi-white-box access: the attacker has the weights of only the first linear layers."""

import math

from foolscope.models.classifier import Classifier
from foolscope.models.layers import Layer


def count_visible_layers(layer_count: int, access: float) -> int:
    """Return ⌊`access` × `layer_count`⌋, and at least 1. `access` is a fraction in (0, 1]."""
    return max(1, math.floor(layer_count * access + 1e-9))


def get_visible_layers(model: Classifier, access: float) -> tuple[Layer, ...]:
    """Return the first `access` fraction of `model`'s linear layers, in execution order."""
    return model.layers[: count_visible_layers(len(model.layers), access)]
