"""Hyperparameters of IntriUAP+ for each kind of network. All were tuned on images that are not used for scoring."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from foolscope.attacks.optim.augmentation import RandomAffine
from foolscope.constants import Effort, UniversalAim
from foolscope.data.images import STANDARD_SIDE
from foolscope.models.classifier import Classifier
from foolscope.models.layers import Layer


@dataclass(frozen=True, kw_only=True)
class Stage:
    """A run of Adam steps with one objective and tile size."""

    objective: Literal["logit", "activation"]
    step_count: int
    batch_size: int
    tile_size: int = 96
    contrast: tuple[float, float]
    """The backgrounds' initial and final contrast factor."""
    learning_rate: tuple[float, float]
    """The initial and final value, in units of ε."""
    shift_stride: int = 0
    """The tile is rolled by random multiples of this, which keeps it in phase with the model's strides."""
    gate_width: float = 1
    """A factor on the width of the sigmoid gate in each ReLU's backward pass."""
    non_target_weight: float = 0
    affine: RandomAffine | None = None

    def get_contrast(self, step: int) -> float:
        """Return the contrast at the zero-based `step`. It changes linearly over the first two thirds of the stage."""
        initial, final = self.contrast
        return initial + (final - initial) * min(1, 1.5 * step / self.step_count)

    def get_learning_rate(self, step: int) -> float:
        """Return the learning rate at the zero-based `step`. It decays linearly over the last two thirds."""
        initial, final = self.learning_rate
        return initial + (final - initial) * max(0, 1.5 * step / self.step_count - 0.5)


@dataclass(frozen=True)
class Schedule:
    """The stages of one run, and what their objectives apply to."""

    stages: tuple[Stage, ...]
    class_index: int | None
    """The class of the "logit" stages. If None, successive halving selects it."""
    layer_count: int
    """The "activation" stages maximize the last feature map among this many layers."""


@dataclass(frozen=True)
class _SchedulePreset:
    live: tuple[Stage, ...]
    best: tuple[Stage, ...]
    class_name: str = "carton"
    """An ImageNet class whose logit is sensitive to a low-amplitude pattern."""


_LOGIT_WARMUP = Stage(objective="logit", step_count=100, batch_size=3, contrast=(0.05, 0.7), learning_rate=(0.3, 0.15))
_LOGIT = replace(_LOGIT_WARMUP, contrast=(0.7, 1.15), learning_rate=(0.18, 0.02), shift_stride=32, gate_width=1.4)
_POOLED_HEAD_PRESET = _SchedulePreset(
    live=(_LOGIT_WARMUP, _LOGIT),
    best=(_LOGIT_WARMUP, replace(_LOGIT, step_count=800, batch_size=4)),
    class_name="theater curtain",
)

# DenseNet needs lower contrast and a narrower gate than ResNet.
_LOW_CONTRAST_WARMUP = replace(_LOGIT_WARMUP, step_count=70, contrast=(0.05, 0.45))
_LOW_CONTRAST_LOGIT = replace(_LOGIT, step_count=180, contrast=(0.6, 1.0), gate_width=0.7)
_PRE_ACTIVATION_PRESET = _SchedulePreset(
    live=(_LOW_CONTRAST_WARMUP, _LOW_CONTRAST_LOGIT),
    best=(_LOW_CONTRAST_WARMUP, replace(_LOW_CONTRAST_LOGIT, step_count=450, batch_size=4)),
)

# On a tile, VGG's fully connected layers cost as much as all its convolutions, so only the warm-up runs them.
_SHORT_WARMUP = replace(_LOW_CONTRAST_WARMUP, step_count=22, learning_rate=(0.35, 0.3))
_ACTIVATION = Stage(
    objective="activation",
    step_count=115,
    batch_size=2,
    contrast=(0.5, 1.0),
    learning_rate=(0.2, 0.03),
    shift_stride=16,
    gate_width=3,
)
_DENSE_HEAD_PRESET = _SchedulePreset(
    live=(_SHORT_WARMUP, _ACTIVATION),
    best=(
        _SHORT_WARMUP,
        _ACTIVATION,
        replace(_ACTIVATION, step_count=200, batch_size=3, contrast=(1.1, 1.2)),
        replace(
            _ACTIVATION, step_count=150, batch_size=1, tile_size=192, contrast=(1.1, 1.1), learning_rate=(0.08, 0.02)
        ),
    ),
)

_PARTIAL_ACCESS = replace(
    _ACTIVATION, step_count=200, tile_size=64, contrast=(0.1, 0.5), learning_rate=(0.3, 0.03), gate_width=1
)
_PARTIAL_ACCESS_PRESET = _SchedulePreset(live=(_PARTIAL_ACCESS,), best=(replace(_PARTIAL_ACCESS, step_count=400),))
_MAX_PARTIAL_ACCESS_STRIDE = 16

_TRANSFER_AFFINE = RandomAffine(zoom=(0.8, 1.6), tilt=0.2)
_TRANSFER = replace(_ACTIVATION, step_count=260, tile_size=112, contrast=(0.2, 1.0), shift_stride=1)
_TRANSFER_PRESET = _SchedulePreset(live=(_TRANSFER,), best=(replace(_TRANSFER, step_count=900),))

_TARGETED_WARMUP = replace(_LOGIT_WARMUP, step_count=150, tile_size=112, non_target_weight=0.5)
_TARGETED = replace(_LOGIT, step_count=200, tile_size=112, non_target_weight=0.5)
_TARGETED_PRESET = _SchedulePreset(
    live=(_TARGETED_WARMUP, _TARGETED), best=(_TARGETED_WARMUP, replace(_TARGETED, step_count=600))
)


def choose_schedule(
    model: Classifier,
    layers: Sequence[Layer],
    effort: Effort,
    step_count: int | None = None,
    aim: UniversalAim = "strength",
    target_class: int | None = None,
) -> Schedule:
    """Choose a schedule from the network's structure.

    Args:
        model: The victim classifier.
        layers: The visible prefix of `model.layers`.
        effort: Selects the short or the long preset.
        step_count: Overrides the total number of steps. The stages keep their proportions.
        aim: With "transfer", every stage applies random affine transforms to the tile.
        target_class: The class index of a targeted attack.
    """
    preset = _choose_preset(model, layers, aim, targeted=target_class is not None)
    stages = preset.live if effort == "live" else preset.best
    if aim == "transfer":
        stages = tuple(replace(stage, affine=_TRANSFER_AFFINE) for stage in stages)
    if min(model.shape) < STANDARD_SIDE or not model.takes_crops:
        stages = tuple(replace(stage, tile_size=max(model.shape), batch_size=1, shift_stride=0) for stage in stages)
    if model.device.type == "cuda":  # at these sizes, a step's time hardly depends on batch_size
        stages = tuple(replace(stage, batch_size=2 * stage.batch_size) for stage in stages)
    if step_count is not None:
        stages = _rescale_stages(stages, step_count)
    class_index = target_class
    if class_index is None and preset.class_name in model.labels:
        class_index = model.labels.index(preset.class_name)
    return Schedule(stages, class_index, _count_objective_layers(model, layers))


def _choose_preset(model: Classifier, layers: Sequence[Layer], aim: UniversalAim, *, targeted: bool) -> _SchedulePreset:
    if targeted:
        return _TARGETED_PRESET
    if aim == "transfer":
        return _TRANSFER_PRESET
    if len(layers) < len(model.layers):
        return _PARTIAL_ACCESS_PRESET
    if model.convolutional and not any(layer.spatial for layer in layers[-2:]):
        return _DENSE_HEAD_PRESET
    if any(layer.kind == "batch norm" and not layer.folds_into for layer in layers):
        return _PRE_ACTIVATION_PRESET
    return _POOLED_HEAD_PRESET


def _rescale_stages(stages: Sequence[Stage], step_count: int) -> tuple[Stage, ...]:
    scale = step_count / sum(stage.step_count for stage in stages)
    leading_stages = [replace(stage, step_count=int(stage.step_count * scale)) for stage in stages[:-1]]
    remaining_steps = step_count - sum(stage.step_count for stage in leading_stages)
    return (*leading_stages, replace(stages[-1], step_count=remaining_steps))


def _count_objective_layers(model: Classifier, layers: Sequence[Layer]) -> int:
    """Count all visible layers, but with partial access to a BatchNorm network stop at the first stride-16 convolution.

    Each later residual branch is small relative to its skip connection, so maximizing it changes the output less.
    """
    if len(layers) == len(model.layers) or not any(layer.kind == "batch norm" for layer in layers):
        return len(layers)
    max_width = model.shape[1] // _MAX_PARTIAL_ACCESS_STRIDE
    for count, layer in enumerate(layers, 1):
        if layer.kind == "convolution" and layer.output_shape[-1] <= max_width:
            return count
    return len(layers)
