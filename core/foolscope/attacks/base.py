"""The base class of every attack."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, ClassVar, Literal

import torch
from torch import nn

from foolscope.attacks.arguments import describe_value, require_float_images, split_into_batches
from foolscope.attacks.batch import AttackBatch, AttackStep
from foolscope.attacks.gaker.checkpoint import GeneratorCheckpoint
from foolscope.attacks.inputs import AttackInputs as AttackInputs
from foolscope.attacks.surrogate import Model, borrow_model
from foolscope.attacks.targets import Target as Target
from foolscope.constants import (
    MAX_PIXEL_VALUE,
    MAX_SEED,
    MAX_STEPS,
    TARGET_EPS,
    Effort,
    convert_eps,
    require_choice,
    require_integer,
)
from foolscope.errors import require
from foolscope.metadata import AttackMetadata, Origin
from foolscope.models.classifier import Classifier
from foolscope.perturbation import Perturbation, add_delta, quantize_delta
from foolscope.utils.devices import enable_gradients, mixed_precision
from foolscope.utils.progress import ProgressEvent, get_last_item
from foolscope.vlm.base import VisionLanguageModel

_MARGIN_CURVE = "Logit margin of the target"

type ClassIndices = torch.Tensor | Sequence[int] | int
type Eps = Any
"""An int or a float as an argument, and always an int as an attribute, which a dataclass field cannot express."""


@dataclass(frozen=True, kw_only=True)
class Attack:
    """An L∞ attack and its settings. Call it on a batch; subclass it and define `perturb` to add your own.

    Example:
        >>> @dataclass(frozen=True, kw_only=True)
        ... class RandomSigns(Attack):
        ...     def perturb(self, model, images, classes, targeted):
        ...         return images + self.radius * torch.randn_like(images).sign()
        >>> adversarial = RandomSigns(eps=8 / 255)(model, images, labels)
    """

    kind: ClassVar[str]
    """The identifier in stored runs. By default, the class name."""
    title: ClassVar[str]
    """The name in tables. By default, the class name."""
    origin: ClassVar[Origin] = "custom"
    summary: ClassVar[str] = ""
    """One line for someone who is choosing among attacks."""
    needs: ClassVar[Literal["nothing", "source", "source and target"]] = "source"
    """An attack that needs only a source is targeted if it is given a target."""
    min_steps: ClassVar[int] = 1
    supports_vlm: ClassVar[bool] = False
    """Whether a vision-language model can be one of its surrogates."""

    eps: Eps = TARGET_EPS
    """The largest change to a pixel value: an int out of 255, or a float below 1 as a fraction of the pixel range.
    It is stored as the int."""
    seed: int = 0
    effort: Effort = "live"
    """Selects the default number of steps: "live" takes seconds, and "best" minutes."""
    steps: int | None = None
    """Overrides the effort's number of steps."""
    stop_after: int | None = None
    """Ends the attack after this many steps, to reproduce a run that was stopped."""
    rescale: int | None = None
    """Scales the finished perturbation to this ε."""

    def __init_subclass__(cls) -> None:
        for name in ("kind", "title"):
            if name not in vars(cls):
                setattr(cls, name, cls.__name__)
        if "origin" not in vars(cls):
            cls.origin = "custom"

    def __post_init__(self) -> None:
        object.__setattr__(self, "eps", convert_eps(self.eps))
        require_integer("seed", self.seed, 0, MAX_SEED)
        require_choice("effort", self.effort, Effort)
        if self.steps is not None:
            require_integer("steps", self.steps, self.min_steps, MAX_STEPS)
        if self.stop_after is not None:
            require_integer("stop_after", self.stop_after, 1, 2 * MAX_STEPS)
        if self.rescale is not None:
            object.__setattr__(self, "rescale", convert_eps(self.rescale, "rescale"))
            require(
                self.rescalable,
                f"This perturbation cannot be rescaled: rescale={self.rescale} requires eps > 0, and an aim that uses "
                f"the whole budget; got {self!r}.",
            )

    @property
    def radius(self) -> float:
        """`eps` as a fraction of the pixel range."""
        return self.eps / MAX_PIXEL_VALUE

    @property
    def rescalable(self) -> bool:
        """Whether the perturbation is meaningful when scaled to another ε."""
        return self.eps > 0

    def __call__(
        self,
        model: Classifier | nn.Module | Sequence[Classifier | nn.Module],
        images: torch.Tensor,
        labels: ClassIndices | None = None,
        *,
        targets: ClassIndices | None = None,
        target_classes: ClassIndices | None = None,
        early_stop: bool = True,
        generator: GeneratorCheckpoint | str | None = None,
    ) -> torch.Tensor:
        """Return adversarial images, with the shape, dtype and device of `images`.

        Every value changes by a whole number of 8-bit levels, at most `eps`, and is clipped to [0, 1].

        Args:
            model: A `Classifier`, any module that maps `images` to class scores, or a list of them to attack at
                once. A module runs in eval mode and is left as it was found.
            images: Floats in [0, 1], (N, C, H, W).
            labels: The classes to move away from, (N,). By default, the model's own predictions.
            targets: Makes the attack targeted, and `labels` unused: class indices, (N,), or images, (N, C, H', W'),
                whose predicted classes are the targets. A single index or image applies to the whole batch.
            target_classes: The classes of the images in `targets`, (N,), to use in place of the predicted ones.
            early_stop: Lets PGD finish an image once it fools `model`. Pass False for examples that must also
                fool other models, or survive a defence.
            generator: For `TargetAttack` on a `Classifier`: a checkpoint, a Hub id or "none". By default, the
                generator that ships for that model.
        """
        require(self.needs != "nothing", f"{type(self).__name__} takes no images; pass it to craft_universal().")
        require(
            targets is not None or self.needs == "source",
            f"{type(self).__name__} needs targets: class indices of shape (N,), or images of shape (N, 3, H, W).",
        )
        require_float_images("images", images)
        given_models = model if isinstance(model, list | tuple) else [model]
        require(given_models, "model must be a Classifier, a torch.nn.Module or a list of them; got an empty list.")
        with enable_gradients(), mixed_precision(images.device, enabled=False), ExitStack() as stack:
            images = images.detach().clone()  # autograd rejects a tensor that was created in inference mode
            if not len(images):
                return images
            models = [stack.enter_context(borrow_model(each, images)) for each in given_models]
            checkpoint = self.load_generator(models, generator)
            for rows, batch in split_into_batches(models, images, labels, targets, target_classes):
                delta = self._compute_delta(replace(batch, generator=checkpoint, early_stop=early_stop))
                images[rows] = add_delta(images[rows], delta)
        return images

    def load_generator(
        self, models: Sequence[Model], generator: GeneratorCheckpoint | str | None
    ) -> GeneratorCheckpoint | None:
        """Return the checkpoint that `generator` selects for the surrogates `models`, if this attack uses one."""
        return None

    def _compute_delta(self, batch: AttackBatch) -> torch.Tensor:
        delta = get_last_item(islice(self.generate_steps(batch), self.stop_after)).delta
        return delta if self.rescale is None else quantize_delta(delta / self.eps, self.rescale)

    def perturb(
        self, model: Callable[[torch.Tensor], torch.Tensor], images: torch.Tensor, classes: torch.Tensor, targeted: bool
    ) -> torch.Tensor:
        """Return adversarial images. Override this; the result is projected to the ε-ball and to 8-bit levels.

        Args:
            model: Maps a float batch in [0, 1] to logits, (N, classes), with gradients.
            images: Floats in [0, 1], (N, C, H, W), on the model's device. A large batch arrives in several calls.
            classes: int64, (N,): the targets if `targeted`, otherwise the labels to move away from.
            targeted: Whether the attack must reach `classes`, rather than leave them.
        """
        raise NotImplementedError(f"{type(self).__name__} must define perturb(model, images, classes, targeted).")

    def generate_steps(self, batch: AttackBatch) -> Iterator[AttackStep]:
        """Yield the state of `batch` after each iteration. Override this instead of `perturb` to report progress."""
        count = len(batch.surrogates)
        require(count == 1, f"{self.title} attacks one model at a time; got {count}.")
        (surrogate,) = batch.surrogates
        images = batch.images if batch.images.is_floating_point() else batch.create_parameterization(self.eps).source
        adversarial = self.perturb(surrogate.model, images.clone(), surrogate.classes, batch.targeted)
        require(
            isinstance(adversarial, torch.Tensor)
            and adversarial.is_floating_point()
            and adversarial.shape == images.shape,
            f"{self.title}.perturb must return floats of shape {tuple(images.shape)}; "
            f"got {describe_value(adversarial)}.",
        )
        yield AttackStep("Attacking", 1, 1, quantize_delta((adversarial - images) / self.radius, self.eps))

    def run(self, inputs: AttackInputs) -> Iterator[ProgressEvent]:
        """Attack one uint8 image, for the recorder. Every event that has a perturbation also has its metadata."""
        require(
            self.supports_vlm or not inputs.judge,
            f"{self.title} attacks classifiers only, not the vision-language model.",
        )
        if inputs.target:
            yield ProgressEvent("Reading the target", 0, 1)
        batch, target_fields = inputs.create_batch()
        models = [surrogate.model for surrogate in batch.surrogates]
        metadata = self.create_metadata([*models, *filter(None, [inputs.judge])], **target_fields)
        for step in self.generate_steps(batch):
            margin = None if step.margins is None else step.margins[0]
            curve = {} if margin is None else {"curve": _MARGIN_CURVE}
            perturbation = Perturbation(step.delta[0].contiguous(), self.eps)
            step_metadata = metadata.model_copy(update={**curve, **step.metadata})
            yield ProgressEvent(step.phase, step.done, step.total, margin, perturbation, step_metadata)

    def create_metadata(self, surrogates: Sequence[Model | VisionLanguageModel], **fields: Any) -> AttackMetadata:
        """Return the description of a run that used the weights of `surrogates`; `fields` override the defaults."""
        defaults: dict[str, Any] = {"method": self.title, "origin": self.origin, "universal": self.needs == "nothing"}
        return AttackMetadata(kind=self.kind, seen=[model.name for model in surrogates], **defaults | fields)
