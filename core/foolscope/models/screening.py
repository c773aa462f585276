"""Fast top-1 classification: a faster copy of the model first, and the model itself only for near ties."""

import torch

from foolscope.data.images import UInt8Image, resize_to_fill, to_float_batch
from foolscope.models.classifier import Classifier
from foolscope.models.features import get_bfloat16_model, get_fused_model
from foolscope.models.registry import MODELS
from foolscope.utils.devices import exact_precision, mixed_precision, supports_bfloat16

# Between the top two logits, as a fraction of the largest absolute logit.
_MIN_BFLOAT16_GAP = 0.02
_MIN_FLOAT32_GAP = 0.001


def compute_screened_logits(model: Classifier, pixels: UInt8Image) -> torch.Tensor:
    """Return logits, (N, classes), with the argmax of `model.compute_logits` for uint8 `pixels`, (N, 3, H, W).

    The values have the rounding error of folded BatchNorms, and of bfloat16 where the device has it. That is known to
    be small only in the built-in CNNs, so any other model runs unchanged.
    """
    if not (model.name in MODELS and model.convolutional):
        return model.compute_logits(pixels)
    uses_bfloat16 = supports_bfloat16(model.device)
    fast_model = get_bfloat16_model(model) if uses_bfloat16 else get_fused_model(model)
    min_gap = _MIN_BFLOAT16_GAP if uses_bfloat16 else _MIN_FLOAT32_GAP
    batches = to_float_batch(resize_to_fill(pixels, model.shape), model.device).split(model.batch_size)
    with torch.no_grad(), exact_precision(model.device), mixed_precision(model.device):
        logits = torch.cat([fast_model.forward_without_resize(batch) for batch in batches]).float().cpu()
    first, second = logits.topk(2).values.unbind(1)
    is_close = first - second < min_gap * logits.abs().amax(1)
    if is_close.any():
        logits[is_close] = model.compute_logits(pixels[is_close])
    return logits
