"""Models that an audit composes: a classifier behind a defence, and a surrogate with the classifier's classes."""

import torch

from foolscope.attacks.audit.target import LogitsFunction
from foolscope.constants import MAX_PIXEL_VALUE
from foolscope.data.class_names import find_class_index, get_default_labels
from foolscope.errors import require
from foolscope.models.adapters import FunctionModule
from foolscope.models.classifier import Classifier
from foolscope.transforms import ImageTransform


def prepend_defence(model: Classifier, defence: ImageTransform) -> Classifier:
    """Return a Classifier that applies `defence` to its input and then `model`, with the defence's BPDA gradient."""

    def classify_defended(images: torch.Tensor) -> torch.Tensor:
        seed = int(torch.randint(2**31, ()))  # from the global generator, which the audit seeds for each draw
        if images.requires_grad:
            return model(defence.apply_bpda(images, seed=seed))
        pixels = (images * MAX_PIXEL_VALUE).round().clamp(0, MAX_PIXEL_VALUE).to(torch.uint8)
        return model(defence.apply(pixels, seed=seed) / MAX_PIXEL_VALUE)

    return Classifier(
        model.name,
        FunctionModule(classify_defended, model.device),
        model.labels,
        model.weights,
        model.shape,
        mean=(0.0,) * 3,
        std=(1.0,) * 3,
        multi_label=model.multi_label,
        differentiable=model.differentiable,
        channels_last=False,
    )


def align_surrogate(surrogate: Classifier, model: Classifier) -> LogitsFunction:
    """Return `surrogate` as a function on `model`'s device that gives logits in the order of `model.labels`."""
    surrogate.require_gradients()
    class_count = len(model.labels)
    indices = [find_class_index(label, surrogate.labels) for label in model.labels]
    if len(surrogate.labels) == class_count and {surrogate.labels, model.labels} & {get_default_labels(class_count)}:
        indices = list(range(class_count))  # one of them names no classes, so only their order can be matched
    missing = [label for label, index in zip(model.labels, indices, strict=True) if index is None]
    require(not missing, f"surrogate {surrogate.title} lacks classes of {model.title}: {', '.join(missing[:3])}.")
    columns = torch.tensor(indices, device=surrogate.device)
    return lambda images: surrogate(images.to(surrogate.device))[:, columns].to(model.device)
