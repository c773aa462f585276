"""Image transforms on 8-bit pixels. Each maps one uint8 CPU image of shape (3, H, W) to another."""

import io
import zlib
from typing import NamedTuple

import torch
from PIL import Image, ImageFilter

from foolscope.data.images import Shape, UInt8Image, apply_standard_crop, create_thumbnail, from_pil, to_pil
from foolscope.transforms.approximations import filter_bilateral

POSTED_SIDE = 800  # the longest side and JPEG quality that messengers and forums commonly use
POSTED_QUALITY = 75
_SCREEN_SIDE = 400  # approximately the displayed size of an image on the page


class TransformOptions(NamedTuple):
    """The parameters of one application of a transform."""

    strength: float
    input_shape: Shape
    """Height and width of the model's input, for transforms that crop to it."""
    seed: int


def apply_jpeg(image: Image.Image, quality: int) -> Image.Image:
    """Encode `image` as a JPEG of `quality` (1 to 100), and decode it."""
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return Image.open(buffer)


def compress_jpeg(image: UInt8Image, options: TransformOptions) -> UInt8Image:
    """Apply JPEG compression; `options.strength` is the quality."""
    return from_pil(apply_jpeg(to_pil(image), int(options.strength)))


def blur_gaussian(image: UInt8Image, options: TransformOptions) -> UInt8Image:
    """Apply a Gaussian blur; `options.strength` is σ in pixels."""
    return from_pil(to_pil(image).filter(ImageFilter.GaussianBlur(options.strength)))


def resize_and_restore(image: UInt8Image, options: TransformOptions) -> UInt8Image:
    """Resize bilinearly to `options.strength` percent of each side, and back."""
    original = to_pil(image)
    width, height = (max(1, int(side * options.strength / 100)) for side in original.size)
    reduced = original.resize((width, height), Image.Resampling.BILINEAR)
    return from_pil(reduced.resize(original.size, Image.Resampling.BILINEAR))


def reduce_bit_depth(image: UInt8Image, options: TransformOptions) -> UInt8Image:
    """Round each channel to `options.strength` bits."""
    step = 255 / (2**options.strength - 1)
    return ((image / step).round() * step).round().to(torch.uint8)


def apply_median_filter(image: UInt8Image, options: TransformOptions) -> UInt8Image:
    """Apply a median filter; `options.strength` is the odd side of its window."""
    return from_pil(to_pil(image).filter(ImageFilter.MedianFilter(int(options.strength))))


def add_gaussian_noise(image: UInt8Image, options: TransformOptions) -> UInt8Image:
    """Add Gaussian noise; `options.strength` is σ in 0-255 units.

    The seed is a checksum of `options.seed` and the pixels. The result therefore does not depend on batch order or
    size, and an attack cannot fit one draw: changing any pixel changes the noise.
    """
    seed = zlib.crc32(image.contiguous().numpy().data, options.seed % 2**32)
    noise = torch.randn(image.shape, generator=torch.Generator().manual_seed(seed))
    return (image + options.strength * noise).round().clamp(0, 255).to(torch.uint8)


def apply_bilateral_filter(image: UInt8Image, options: TransformOptions) -> UInt8Image:
    """Apply a 5×5 bilateral filter; `options.strength` is the range σ in 0-255 units."""
    return filter_bilateral(image[None].float(), options.strength)[0].round().to(torch.uint8)


def resize_for_screen(image: UInt8Image, options: TransformOptions) -> UInt8Image:
    """Downscale to at most 400 pixels, and to at most three quarters of the longest side."""
    return from_pil(create_thumbnail(image, max(1, min(_SCREEN_SIDE, max(image.shape[1:]) * 3 // 4))))


def crop_to_input(image: UInt8Image, options: TransformOptions) -> UInt8Image:
    """Apply Resize(256) and CenterCrop(224), in proportion to `options.input_shape`."""
    return from_pil(apply_standard_crop(to_pil(image), options.input_shape))


def simulate_posting(image: UInt8Image, options: TransformOptions) -> UInt8Image:
    """Downscale and compress as a messenger does, then apply the standard crop."""
    posted = apply_jpeg(create_thumbnail(image, POSTED_SIDE), POSTED_QUALITY)
    return from_pil(apply_standard_crop(posted, options.input_shape))
