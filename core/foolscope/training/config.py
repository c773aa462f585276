"""The settings of a training run, and the presets. Field names are stored in training.safetensors."""

from pathlib import Path

from pydantic import BaseModel

from foolscope.attacks.gaker.checkpoint import Architecture
from foolscope.attacks.gaker.guided import GuidedArchitecture
from foolscope.attacks.gaker.one_pass import OnePassArchitecture
from foolscope.attacks.gaker.patch_unet import PatchUNetArchitecture
from foolscope.constants import Preset


class OnePassLoss(BaseModel, frozen=True):
    """The loss weights and augmentation strengths of `training.one_pass`."""

    logit_weight: float = 1
    class_weight: float = 0.02
    layout_weight: float = 0
    teacher_weight: float = 0
    mix_probability: float = 0.4
    feature_noise: float = 0.3
    view_probability: float = 0.7
    zoom: tuple[float, float] = (0.7, 1.15)


class Hyperparameters(BaseModel, frozen=True):
    architecture: Architecture
    known: int
    """The number of known classes."""
    per_class: int
    """The number of target images of each class."""
    samples: int
    batch: int
    learning_rate: float
    weight_decay: float = 0
    betas: tuple[float, float] = (0.9, 0.999)
    crops: tuple[float, ...] = (1,)
    """The side of the training images, as a fraction of the model's, in each equal part of the run."""
    decay: bool = False
    """Whether the learning rate warms up and then decays."""
    class_only: float = 0
    """The fraction of targets that are a class without an image."""
    one_pass_loss: OnePassLoss | None = None


_ONE_PASS = Hyperparameters(
    architecture=PatchUNetArchitecture(),
    known=800,
    per_class=20,
    samples=2_000_000,
    batch=128,
    learning_rate=2e-3,
    weight_decay=0.05,
    betas=(0.9, 0.99),
    decay=True,
    one_pass_loss=OnePassLoss(),
)
_PLUS_LOSS = OnePassLoss(
    class_weight=0.08,
    layout_weight=1,
    teacher_weight=1.5,
    mix_probability=0,
    feature_noise=0,
    view_probability=0.85,
    zoom=(0.5, 1.15),
)
PRESETS: dict[Preset, Hyperparameters] = {
    "guided": Hyperparameters(
        architecture=GuidedArchitecture(),
        known=800,
        per_class=20,
        samples=1200,
        batch=4,
        learning_rate=2e-3,
        betas=(0.9, 0.99),
        crops=(4 / 7,) * 6 + (5 / 7,) * 3 + (1,),
        decay=True,
        class_only=0.08,
    ),
    "paper": Hyperparameters(
        architecture=OnePassArchitecture(),
        known=200,
        per_class=325,
        samples=25_000_000,
        batch=32,
        learning_rate=1e-4,
        weight_decay=5e-5,
    ),
    "one-pass": _ONE_PASS,
    "plus": _ONE_PASS.model_copy(
        update={"known": 1000, "samples": 800_000, "class_only": 0.35, "one_pass_loss": _PLUS_LOSS}
    ),
}


class TrainingConfig(BaseModel, frozen=True):
    """Everything that determines the result, except the images themselves. Resuming requires an equal one."""

    folder: Path
    sources: Path
    extractor: str
    preset: Preset
    recipe: Hyperparameters
    classes: tuple[str, ...] = ()
    eps: int = 16
    seed: int = 0
    teachers: tuple[str, ...] = ()
    """Further models in the loss of the "plus" preset."""
