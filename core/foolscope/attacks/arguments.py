"""Validation of the arguments of `attack(model, images, labels, targets=...)`, and their conversion to batches."""

from collections.abc import Iterator, Sequence

import torch

from foolscope.attacks.batch import AttackBatch
from foolscope.attacks.surrogate import Model, Surrogate, compute_exact_logits, get_class_count
from foolscope.data.images import STANDARD_SIDE, Shape
from foolscope.errors import FoolscopeError, require
from foolscope.transforms import resolve_defence

_RANGE_TOLERANCE = 1e-4  # interpolation can overshoot [0, 1] by rounding error
_CPU_BATCH_SIZE = 4  # at 224×224; larger batches exceed the cache and take longer for each image
_ACCELERATOR_BATCH_SIZE = 64


def describe_value(value: object) -> str:
    """Return the dtype and shape of a tensor, or the type of any other value, for an error message."""
    if isinstance(value, torch.Tensor):
        return f"dtype={value.dtype}, shape={tuple(value.shape)}"
    return type(value).__name__


def require_float_images(name: str, images: object) -> None:
    """Raise `FoolscopeError` unless `images`, the argument called `name`, is a float batch (N, C, H, W) in [0, 1]."""
    if not (isinstance(images, torch.Tensor) and images.is_floating_point() and images.dim() == 4):
        raise FoolscopeError(
            f"{name} must be a float tensor of shape (N, C, H, W) in [0, 1]; got {describe_value(images)}. "
            "Divide uint8 pixels by 255, and give a single image a batch axis with image[None]."
        )
    if images.numel():
        minimum, maximum = (float(value) for value in images.detach().aminmax())
        require(
            minimum >= -_RANGE_TOLERANCE and maximum <= 1 + _RANGE_TOLERANCE,
            f"{name} must be in [0, 1]; got values from {minimum:.3g} to {maximum:.3g}. "
            "Any mean and std normalization belongs inside the model.",
        )


def require_defence_name(defence: object) -> None:
    """Raise `FoolscopeError` unless `defence` is None or the name of a built-in defence, such as "jpeg50"."""
    if defence is None:
        return
    if not isinstance(defence, str):
        raise FoolscopeError(
            f'defence must be a name such as "jpeg50"; got {describe_value(defence)}. '
            "To attack through a function of your own, make it a part of the model."
        )
    resolve_defence(defence)


def convert_class_indices(name: str, value: object, image_count: int, model: Model) -> torch.Tensor:
    """Return `value`, the argument called `name`, as int64 class indices, (image_count,), on the model's device.

    `value` is a tensor, array or sequence with one index for each image, or a single index for all of them.
    """
    expected = f"{name} must be integer class indices of shape ({image_count},)"
    try:
        indices = torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        raise FoolscopeError(f"{expected}; got {describe_value(value)}.") from None
    is_integer = not (indices.is_floating_point() or indices.is_complex() or indices.dtype == torch.bool)
    require(is_integer and indices.shape in ((), (image_count,)), f"{expected}; got {describe_value(indices)}.")
    indices = indices.expand(image_count).to(model.device, torch.int64, copy=True)
    class_count = get_class_count(model)
    minimum, maximum = (int(value) for value in indices.aminmax())
    require(
        minimum >= 0 and maximum < class_count,
        f"{name} must be from 0 to {class_count - 1}, the classes of {model.name}; got {minimum} to {maximum}.",
    )
    return indices


def convert_target_images(targets: object, images: torch.Tensor) -> torch.Tensor | None:
    """Return one target image for each of `images`, or None if `targets` does not hold images."""
    if not isinstance(targets, torch.Tensor) or targets.dim() < 3:
        return None
    require_float_images("targets", targets)
    image_count, channel_count = images.shape[:2]
    require(
        len(targets) in (1, image_count) and targets.shape[1] == channel_count,
        f"targets must have shape ({image_count} or 1, {channel_count}, H, W); got {tuple(targets.shape)}.",
    )
    return targets.detach().expand(image_count, -1, -1, -1)


def get_batch_size(shape: Shape, device: torch.device) -> int:
    """Return the number of images of size `shape` that an attack processes at once, which bounds its memory."""
    standard_size = _CPU_BATCH_SIZE if device.type == "cpu" else _ACCELERATOR_BATCH_SIZE
    height, width = shape
    return max(1, standard_size * STANDARD_SIDE**2 // (height * width))


def split_into_batches(
    models: Sequence[Model], images: torch.Tensor, labels: object, targets: object, target_classes: object
) -> Iterator[tuple[slice, AttackBatch]]:
    """Validate the arguments of `Attack.__call__`, and yield batches of at most `get_batch_size`, with their rows."""
    primary_model = models[0]
    for model in models:
        require(
            model.device == primary_model.device,
            f"Every model must be on one device; got {primary_model.device} and {model.device}.",
        )
    target_images = convert_target_images(targets, images)
    if target_images is None:
        require(target_classes is None, f"target_classes needs images in targets; got {describe_value(targets)}.")
        name, indices = ("labels", labels) if targets is None else ("targets", targets)
    else:
        name, indices = ("target_classes", target_classes)
    given_classes = None
    if indices is not None:
        given_classes = [convert_class_indices(name, indices, len(images), model) for model in models]

    batch_size = get_batch_size(primary_model.shape, primary_model.device)
    for start in range(0, len(images), batch_size):
        rows = slice(start, start + batch_size)
        sources = _copy_to_device(images[rows], primary_model)
        batch_targets = None if target_images is None else _copy_to_device(target_images[rows], primary_model)
        if given_classes is None:
            references = sources if batch_targets is None else batch_targets
            classes = [compute_exact_logits(model, references).argmax(1) for model in models]
        else:
            classes = [model_classes[rows] for model_classes in given_classes]
        batch = AttackBatch(
            images=sources,
            primary_model=primary_model,
            surrogates=[Surrogate(*pair) for pair in zip(models, classes, strict=True)],
            targeted=targets is not None,
            target_images=batch_targets,
        )
        yield rows, batch


def _copy_to_device(images: torch.Tensor, model: Model) -> torch.Tensor:
    return images.to(model.device, torch.float32, copy=True, memory_format=torch.contiguous_format)
