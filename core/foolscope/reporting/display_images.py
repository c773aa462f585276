"""Images for display only; predictions and downloads never use them."""

import torch

from foolscope.data.images import Shape, UInt8Image, get_center_crop_slices
from foolscope.perturbation import Perturbation

DISPLAY_SIDE = 800


def render_perturbation(perturbation: Perturbation, image_shape: Shape) -> UInt8Image:
    """Return the amplified perturbation on mid-grey, positioned as it is on an image of `image_shape`."""
    rows, _ = get_center_crop_slices(image_shape, perturbation.shape)
    scale = min(perturbation.shape[0] / (rows.stop - rows.start), 4 * DISPLAY_SIDE / max(image_shape))
    grey = torch.full((3, *(max(1, round(side * scale)) for side in image_shape)), 128, dtype=torch.uint8)
    return perturbation.amplify_values().apply(grey)


def get_crop_fractions(perturbation: Perturbation, image_shape: Shape) -> tuple[float, float] | None:
    """Return the fractions of the height and width in `image_shape` that the model sees; None if both are 1."""
    height, width = (
        (part.stop - part.start) / side
        for part, side in zip(get_center_crop_slices(image_shape, perturbation.shape), image_shape, strict=True)
    )
    return None if height == width == 1 else (height, width)
