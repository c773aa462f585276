"""The distance from an extractor's output to a batch of targets: the loss of refinement and of the guided generator."""

from dataclasses import dataclass

import torch

from foolscope.attacks.optim.augmentation import apply_affine
from foolscope.data.images import get_image_shape
from foolscope.models.features import FeatureOutput, compute_cosine_distance
from foolscope.models.gradients import compute_log_odds

_LOGIT_WEIGHT = 0.1  # logits vary about ten times as much as cosine distances
_NON_TARGET_WEIGHT = 0.4  # at 1, ε is spent on suppressing classes that only this model confuses with the target


@dataclass(frozen=True)
class TargetBatch:
    """N targets. Each has a class, and optionally an image."""

    classes: torch.Tensor
    """int64, (N,)."""
    images: torch.Tensor | None = None
    """Floats in [0, 1], in the shape of the source batch."""
    feature_output: FeatureOutput | None = None
    """The extractor's output for the target images."""

    def select_rows(self, rows: torch.Tensor) -> "TargetBatch":
        """Return the targets at the indices `rows`."""
        output = self.feature_output
        if output is not None:
            parts = None if output.parts is None else output.parts[rows]
            output = FeatureOutput(output.features[rows], output.logits[rows], parts)
        return TargetBatch(self.classes[rows], None if self.images is None else self.images[rows], output)

    def compute_loss(self, output: FeatureOutput, matrix: torch.Tensor | None, layout_weight: float) -> torch.Tensor:
        """Return GAKer's Eq. 4, minus the target's log-odds (ours), plus a layout term (ours), of shape (N,).

        Args:
            output: The extractor's output for the adversarial images.
            matrix: The affine augmentation, (2, 3), that was applied to them, if any.
            layout_weight: Of the distance between spatial feature maps. A vision-language model names an object
                more often when its parts are arranged as in the target image than when they are scattered.
        """
        loss = -_LOGIT_WEIGHT * compute_log_odds(output.logits, self.classes, _NON_TARGET_WEIGHT)
        if self.feature_output is None:
            return loss
        loss = loss + compute_cosine_distance(output.features, self.feature_output.features)
        target_map = self.feature_output.parts
        if not layout_weight or output.parts is None or target_map is None:
            return loss
        channel_means = target_map.float().mean((2, 3), keepdim=True)
        if matrix is not None:  # warping the feature map approximates a forward pass on the warped target image
            target_map = apply_affine(matrix, target_map, get_image_shape(output.parts))
        centred_map = (output.parts - channel_means).flatten(1)
        return loss + layout_weight * compute_cosine_distance(centred_map, (target_map - channel_means).flatten(1))
