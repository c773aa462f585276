"""A vision-language model as a surrogate (ours; white-box on that model)."""

import torch
import torch.nn.functional as F

from foolscope.attacks.batch import VLMSurrogate
from foolscope.attacks.optim.filters import GRADIENT_BLUR
from foolscope.attacks.optim.loop import Candidate, ObjectiveOutput, apply_straight_through
from foolscope.attacks.optim.parameterization import resize_images
from foolscope.errors import require
from foolscope.models.features import compute_cosine_distance
from foolscope.perturbation import add_delta
from foolscope.utils.devices import mixed_precision
from foolscope.vlm.prompts import add_article
from foolscope.vlm.transformers import require_differentiable

_LOW_RESOLUTION_FRACTION = 0.37  # of the steps, at half the encoder's resolution and a fifth of its cost
_RESIZABLE_MODEL_TYPES = ("idefics3", "smolvlm")  # the encoders that accept other resolutions
_QUESTION = "Can you see {}?"  # differs from every wording that results are scored with
_SOURCE_WEIGHT = 0.5  # of the distance from the source's tokens, relative to the distance to the target's
_ANSWER_WEIGHT = 0.1  # log-odds vary about ten times as much as cosine distances
_TARGET_SATURATION = 3  # the log-odds of "yes" for the target above which its gradient fades
_SOURCE_SATURATION = -1  # the log-odds of "yes" for the source below which its gradient fades
_REWORDING_MARGIN = 1.5  # the log-odds that another wording of the question may lose


class VisionLanguageLoss:
    """Moves the encoder's tokens from the source image's toward the target's, and the yes/no answers with them.

    Matching tokens is insufficient alone: the model often misses the object in the target image itself.
    """

    weight = 2.0  # the encoder converges more slowly than a classifier

    def __init__(
        self, vlm: VLMSurrogate, sources: torch.Tensor, target_images: torch.Tensor | None, *, robust: bool
    ) -> None:
        """Create the loss for one image.

        Args:
            vlm: The model, and the nouns to ask about.
            sources: The full-size source image: uint8, (1, 3, H, W).
            target_images: The target image in the same format, if there is one.
            robust: If False, only the answer about the target counts, which needs a smaller perturbation.
        """
        self._vlm = require_differentiable(vlm.model)
        inputs = self._vlm.preprocess_image(sources[0])
        self._input_shape = inputs["pixel_values"].shape
        require(
            self._input_shape[-3:-2] == (3,) and self._input_shape[:-3].numel() == 1,
            f"{self._vlm.name}: cuts a picture into pieces before encoding it, so it cannot be a surrogate.",
        )
        self._prompt_ids = inputs["input_ids"]
        self._sources = sources
        self._robust = robust
        self._penalizes_source = robust and vlm.source_name != vlm.target_name
        self.questions = [_QUESTION.format(add_article(name)) for name in (vlm.source_name, vlm.target_name)]
        processor = self._vlm.processor.image_processor
        statistics = torch.tensor([processor.image_mean, processor.image_std], device=self._vlm.device)
        self._mean, self._std = statistics.view(2, 3, 1, 1)
        self._reference_images = [sources, target_images] if robust and target_images is not None else []
        self._reference_tokens: dict[int, list[torch.Tensor]] = {}

    def __call__(self, candidate: Candidate) -> ObjectiveOutput:
        is_low_resolution = (
            self._vlm.model.config.model_type in _RESIZABLE_MODEL_TYPES
            and bool(self._reference_images)
            and candidate.progress <= _LOW_RESOLUTION_FRACTION
        )
        side = self._input_shape[-1] // 2 if is_low_resolution else self._input_shape[-1]
        # The encoder resolves more detail of a large image than the perturbation's grid holds.
        final_images = resize_images(add_delta(self._sources, candidate.delta), (side, side), self._vlm.device)
        images = apply_straight_through(F.interpolate(candidate.images, side, mode="bicubic"), final_images)
        with mixed_precision(self._vlm.device):
            tokens = self._encode_image(images)
            loss = self._compute_token_loss(tokens, side)
            if is_low_resolution:
                return ObjectiveOutput(loss, torch.full_like(loss, torch.inf), blur_sigma=GRADIENT_BLUR)
            source_log_odds, target_log_odds = self._vlm.compute_log_odds(self._prompt_ids, tokens, self.questions)
        loss = loss + _ANSWER_WEIGHT * F.softplus(_TARGET_SATURATION - target_log_odds)
        if self._penalizes_source:
            loss = loss + _ANSWER_WEIGHT * F.softplus(source_log_odds - _SOURCE_SATURATION)
        margins = target_log_odds.detach().float()[None] - _REWORDING_MARGIN
        return ObjectiveOutput(loss, margins, exact=True, blur_sigma=GRADIENT_BLUR if self._robust else 0)

    def _encode_image(self, images: torch.Tensor) -> torch.Tensor:
        model = self._vlm.model
        pixel_values = ((images - self._mean) / self._std).reshape(*self._input_shape[:-2], *images.shape[-2:])
        return model.get_image_features(pixel_values.to(model.dtype), return_dict=True).pooler_output[0].float()

    def _compute_token_loss(self, tokens: torch.Tensor, side: int) -> torch.Tensor:
        if not self._reference_images:
            return tokens.new_zeros(1)
        if side not in self._reference_tokens:
            self._reference_tokens[side] = [
                self._encode_image(resize_images(image, (side, side), tokens.device))
                for image in self._reference_images
            ]
        source_tokens, target_tokens = self._reference_tokens[side]
        target_distances = compute_cosine_distance(tokens, target_tokens)
        source_distances = compute_cosine_distance(tokens, source_tokens)
        return (target_distances - _SOURCE_WEIGHT * source_distances).mean()[None]
