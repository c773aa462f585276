"""The losses of the transfer attack."""

from dataclasses import dataclass

import torch

from foolscope.attacks.optim.augmentation import RandomAffine, apply_affine
from foolscope.attacks.optim.filters import GRADIENT_BLUR
from foolscope.attacks.optim.loop import Candidate, ObjectiveOutput
from foolscope.attacks.optim.losses import compute_target_loss
from foolscope.attacks.optim.parameterization import FINE_GRID_FACTOR, resize_separably
from foolscope.attacks.optim.target_batch import TargetBatch
from foolscope.data.images import get_center_crop_slices, get_image_shape
from foolscope.models.classifier import Classifier
from foolscope.models.features import FeatureExtractor, FeatureOutput, compute_cosine_distance
from foolscope.models.gradients import compute_logit_margin, create_soft_relu_swap, swap_patch_embedding
from foolscope.utils.devices import mixed_precision

_FINAL_MARGIN = 2.0  # in logits: seven times the probability of the next class
_FINAL_MARGIN_START_FRACTION = 0.8  # of the steps; before it, any positive margin is sufficient
_TRANSFORMER_WEIGHT = 1.5  # in an ensemble with a CNN, a transformer converges more slowly
_MAX_SAMPLING_STRIDE = 1.45  # in image pixels for each pixel of a view; above it, bilinear sampling aliases
_SOURCE_LOGIT_WEIGHT = 0.1


@dataclass(frozen=True, kw_only=True)
class RefinementConfig:
    """The hyperparameters of the transfer attack's optimization."""

    steps: int
    augmentation: RandomAffine
    learning_rate: float
    """In units of ε."""
    layout_weight: float = 6.0
    """Of the distance between the spatial feature maps of the image and of the target."""
    unaugmented_fraction: float = 0.06
    """The final fraction of the steps, which evaluates the whole image without augmentation."""
    white_box_start_fraction: float = 0.6
    """After this fraction of the steps, an image that does not fool the surrogate gets the plain log-odds loss."""


def _sample_view(model: Classifier, images: torch.Tensor, matrix: torch.Tensor | None, scale: float) -> torch.Tensor:
    """Return the input of `model` for `images` under the affine `matrix`, at `scale` times its size if it allows that.

    A zoomed view of `images` that are larger than the model's input keeps their finer detail.
    """
    if matrix is None:
        return model.resize_input(images)
    scale = scale if model.takes_crops else 1
    height, width = model.shape
    span = float(matrix[:, :2].det().abs().sqrt())
    keeps_detail = images.shape[-1] > width and span * FINE_GRID_FACTOR / scale <= _MAX_SAMPLING_STRIDE
    factor = FINE_GRID_FACTOR if keeps_detail else 1
    region = images[(..., *get_center_crop_slices(get_image_shape(images), model.shape))]
    resized = resize_separably(region, (factor * height, factor * width))
    return apply_affine(matrix, resized, (round(scale * height), round(scale * width)))


class FeatureMatchingLoss:
    """Matches the target's class, features and layout, under random affine augmentation and with soft ReLU gradients.

    A small ε or a robust surrogate leaves no budget for those, so images that lag fall back to the white-box loss.
    """

    def __init__(self, model: Classifier, target_batch: TargetBatch, config: RefinementConfig) -> None:
        self.model = model
        self.target_batch = target_batch
        self.config = config
        self.weight = 1.0 if model.convolutional else _TRANSFORMER_WEIGHT
        self._soft_extractor = FeatureExtractor(model, create_soft_relu_swap(model.layers))
        self._plain_extractor = FeatureExtractor(model)
        self._margins = torch.full(target_batch.classes.shape, -torch.inf, device=model.device)

    def __call__(self, candidate: Candidate) -> ObjectiveOutput:
        config = self.config
        images = candidate.images
        is_augmented = candidate.progress <= 1 - config.unaugmented_fraction
        matrix = config.augmentation.sample_matrix(candidate.rng) if is_augmented else None
        if candidate.progress <= config.white_box_start_fraction:
            loss, self._margins = self._compute_matching_loss(images, self.target_batch, matrix)
            return ObjectiveOutput(loss, self._margins, blur_sigma=GRADIENT_BLUR)

        required_margin = _FINAL_MARGIN if candidate.progress > _FINAL_MARGIN_START_FRACTION else 0
        is_matched = self._margins >= required_margin
        loss = images.new_zeros(len(images))
        margins = torch.zeros_like(loss)
        if len(rows := is_matched.nonzero()[:, 0]):
            loss[rows], margins[rows] = self._compute_matching_loss(
                images[rows], self.target_batch.select_rows(rows), matrix
            )
        if len(rows := (~is_matched).nonzero()[:, 0]):
            loss[rows], margins[rows] = compute_target_loss(
                self._plain_extractor, self.model.resize_input(images[rows]), self.target_batch.classes[rows]
            )
        self._margins = margins
        return ObjectiveOutput(loss, margins, blur_sigma=GRADIENT_BLUR, blur_mask=is_matched)

    def _compute_matching_loss(
        self, images: torch.Tensor, target_batch: TargetBatch, matrix: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the loss and the logit margin, each (N,), of `images` under the affine `matrix`."""
        view = _sample_view(self.model, images, matrix, self.config.augmentation.scale)
        with mixed_precision(images.device):
            output = self._soft_extractor(view)
        margins = compute_logit_margin(output.logits.detach(), target_batch.classes)
        return target_batch.compute_loss(output, matrix, self.config.layout_weight), margins


class VLMProxyLoss:
    """The loss of an encoder, such as DINOv2, that stands in for a vision-language model.

    It matches the target as `FeatureMatchingLoss` does. The encoder's own label is not the goal, so there is no
    white-box fallback, and it reports no margin.
    """

    weight = 1.0
    layout_weight = 4.0

    def __init__(self, model: Classifier, target_batch: TargetBatch, augmentation: RandomAffine) -> None:
        self.model = model
        self.target_batch = target_batch
        self.augmentation = augmentation
        self._extractor = FeatureExtractor(model, swap_patch_embedding)

    def __call__(self, candidate: Candidate) -> ObjectiveOutput:
        matrix = self.augmentation.sample_matrix(candidate.rng)
        view = _sample_view(self.model, candidate.images, matrix, self.augmentation.scale)
        with mixed_precision(view.device):
            output = self._extractor(view)
        loss = self._compute_loss(output, matrix)
        return ObjectiveOutput(loss, torch.full_like(loss, torch.inf), blur_sigma=GRADIENT_BLUR)

    def _compute_loss(self, output: FeatureOutput, matrix: torch.Tensor) -> torch.Tensor:
        return self.target_batch.compute_loss(output, matrix, self.layout_weight)


class ImageTextProxyLoss(VLMProxyLoss):
    """For an image-text encoder, such as SigLIP. It also moves away from the source's class and features."""

    weight = _TRANSFORMER_WEIGHT
    layout_weight = 6.0

    def __init__(
        self, model: Classifier, target_batch: TargetBatch, augmentation: RandomAffine, sources: torch.Tensor
    ) -> None:
        """`sources` are the clean images: floats in [0, 1], (N, 3, H, W)."""
        super().__init__(model, target_batch, augmentation)
        with torch.no_grad(), mixed_precision(model.device):
            source_output = self._extractor(model.resize_input(sources))
        self._source_features = source_output.features
        self._source_classes = source_output.logits.argmax(1)

    def _compute_loss(self, output: FeatureOutput, matrix: torch.Tensor) -> torch.Tensor:
        source_logits = output.logits.gather(1, self._source_classes[:, None])[:, 0]
        source_distances = compute_cosine_distance(output.features, self._source_features)
        source_loss = _SOURCE_LOGIT_WEIGHT * source_logits - source_distances
        has_other_class = self._source_classes != self.target_batch.classes
        return super()._compute_loss(output, matrix) + has_other_class * source_loss
