"""Losses on a classifier's logits."""

import torch

from foolscope.attacks.optim.augmentation import STANDARD_CROP_MATRIX, RandomAffine, apply_affine
from foolscope.attacks.optim.loop import Candidate, ObjectiveOutput, apply_straight_through
from foolscope.attacks.optim.parameterization import resize_images
from foolscope.constants import MAX_PIXEL_VALUE
from foolscope.data.images import UInt8Image, create_thumbnail, from_pil, to_pil
from foolscope.models.classifier import Classifier
from foolscope.models.features import FeatureExtractor
from foolscope.models.gradients import compute_log_odds, compute_logit_margin, create_soft_relu_swap
from foolscope.perturbation import add_delta
from foolscope.transforms import CHANNELS, POSTED_QUALITY, POSTED_SIDE, apply_jpeg
from foolscope.utils.devices import exact_precision, mixed_precision

_RELU_SOFTNESS = 0.15  # lets gradients through the ReLUs that are close enough to zero for one step to switch them
_JPEG_QUALITY_JITTER = 10
_JPEG_CROPS = RandomAffine(zoom=(0.85, 1.02), tilt=0, stretch=1, shift=0.015)


def compute_target_loss(
    extractor: FeatureExtractor, images: torch.Tensor, classes: torch.Tensor, *, full_precision: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the negative log-odds of `classes`, and their logit margins, each of shape (N,).

    The gradient of the log-odds has the direction of the cross-entropy's, but does not vanish with confidence.

    Args:
        extractor: The model.
        images: V views of N images, (V × N, 3, H, W), view by view. Each image's worst view dominates its loss.
        classes: The target classes, (N,).
        full_precision: Whether to compute in float32 rather than in mixed precision.
    """
    with exact_precision(images.device) if full_precision else mixed_precision(images.device):
        logits = extractor(images).logits
    view_count = len(images) // len(classes)
    view_classes = classes.repeat(view_count)
    losses = -compute_log_odds(logits, view_classes).view(view_count, -1)
    margins = compute_logit_margin(logits.detach(), view_classes).view(view_count, -1)
    return losses.logsumexp(0), margins.amin(0)


class QuantizedLoss:
    """The target's log-odds: approximate at first, then in float32 on exactly the input that the model will get."""

    weight = 1.0

    def __init__(self, model: Classifier, classes: torch.Tensor, sources: torch.Tensor, exact_from: float) -> None:
        """Target `classes`, (N,), on the full-size `sources`; evaluate exactly after the fraction `exact_from`."""
        self.model = model
        self.classes = classes
        self.sources = sources
        self.exact_from = exact_from
        self.extractor = FeatureExtractor(model, create_soft_relu_swap(model.layers, _RELU_SOFTNESS))

    def __call__(self, candidate: Candidate) -> ObjectiveOutput:
        images = self.model.resize_input(candidate.images)
        exact = candidate.progress > self.exact_from
        if exact:
            final_images = resize_images(add_delta(self.sources, candidate.delta), self.model.shape, images.device)
            images = apply_straight_through(images, final_images)
        return ObjectiveOutput(*compute_target_loss(self.extractor, images, self.classes, full_precision=exact), exact)


class JpegRobustLoss(QuantizedLoss):
    """The target's log-odds after real JPEG compression and a random crop; at the end, as posted and as it is."""

    def __init__(self, model: Classifier, classes: torch.Tensor, sources: torch.Tensor, exact_from: float) -> None:
        if sources.is_floating_point():
            sources = (sources * MAX_PIXEL_VALUE).round().to(torch.uint8)
        thumbnails = [from_pil(create_thumbnail(source, POSTED_SIDE)) for source in sources]
        super().__init__(model, classes, torch.stack(thumbnails), exact_from)

    def __call__(self, candidate: Candidate) -> ObjectiveOutput:
        shape = self.model.shape
        images = self.model.resize_input(candidate.images)
        adversarial = add_delta(self.sources, candidate.delta)
        exact = candidate.progress > self.exact_from
        if exact:
            posted = [CHANNELS["posted"].apply(image, shape) for image in adversarial]
            cropped = apply_affine(STANDARD_CROP_MATRIX, images, shape)
            views = torch.cat([images, self._substitute_pixels(cropped, posted)])
        else:
            quality = POSTED_QUALITY + candidate.rng.randint(-_JPEG_QUALITY_JITTER, _JPEG_QUALITY_JITTER)
            compressed = [from_pil(apply_jpeg(to_pil(image), quality)) for image in adversarial]
            matrix = _JPEG_CROPS.sample_matrix(candidate.rng)
            views = apply_affine(matrix, self._substitute_pixels(images, compressed), shape)
        return ObjectiveOutput(*compute_target_loss(self.extractor, views, self.classes), exact)

    def _substitute_pixels(self, images: torch.Tensor, pixels: list[UInt8Image]) -> torch.Tensor:
        return apply_straight_through(images, resize_images(torch.stack(pixels), self.model.shape, images.device))
