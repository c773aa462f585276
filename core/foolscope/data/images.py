"""Decoding, resizing and encoding images. Inside foolscope an image is a `UInt8Image`: (3, H, W), on the CPU."""

import base64
import io
import math
import threading
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pillow_heif
import torch
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from foolscope.constants import Crop
from foolscope.errors import FoolscopeError, require

type UInt8Image = torch.Tensor
type Shape = tuple[int, int]
"""Height, then width."""
type Resizer = Callable[[Image.Image, Shape], Image.Image]
"""Resizes and crops an RGB image to a shape."""

STANDARD_SIDE = 224  # of ImageNet models: a default, never an assumption
STANDARD_CROP_FRACTION = 224 / 256
FULL_MEGAPIXELS = 16
MAX_MEGAPIXELS = 110
MAX_MEGABYTES = 60
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "TIFF", "BMP", "PPM", "JPEG2000")
_BICUBIC = Image.Resampling.BICUBIC
_DECODE_BUDGET_MEGAPIXELS = 26  # decoding takes about 16 MB for each megapixel
_TIFF_MAX_SAMPLE_VALUE = 281
_TIFF_BITS_PER_SAMPLE = 258

pillow_heif.register_heif_opener()
warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_MEGAPIXELS is the limit


class _DecodeLimiter:
    """Bounds the total size of the images that threads decode at once. A larger image is decoded alone."""

    def __init__(self, megapixels: float) -> None:
        self._capacity = int(megapixels * 1e6)
        self._available = self._capacity
        self._condition = threading.Condition()
        self._queue_lock = threading.Lock()  # held while waiting, so that small images cannot starve a large one

    @contextmanager
    def reserve_pixels(self, pixel_count: int) -> Iterator[None]:
        pixel_count = min(pixel_count, self._capacity)
        with self._queue_lock, self._condition:
            self._condition.wait_for(lambda: self._available >= pixel_count)
            self._available -= pixel_count
        try:
            yield
        finally:
            with self._condition:
                self._available += pixel_count
                self._condition.notify()


_decode_limiter = _DecodeLimiter(_DECODE_BUDGET_MEGAPIXELS)


@dataclass(frozen=True)
class CenterCrop:
    """A Resizer that scales an image to `shape / fraction` and keeps the centre, as timm and torchvision do.

    `interpolation` names a Pillow filter. With `squash`, the aspect ratio is not kept.
    """

    fraction: float
    interpolation: str = "bicubic"
    squash: bool = False

    def __call__(self, image: Image.Image, shape: Shape) -> Image.Image:
        height, width = shape
        scaled_height, scaled_width = (math.floor(side / self.fraction + 1e-6) for side in shape)
        if not self.squash:
            scale = max(scaled_height / image.height, scaled_width / image.width)
            scaled_height = max(scaled_height, int(scale * image.height))
            scaled_width = max(scaled_width, int(scale * image.width))
        left = round((scaled_width - width) / 2)
        top = round((scaled_height - height) / 2)
        x_scale = image.width / scaled_width
        y_scale = image.height / scaled_height
        right = min(image.width, (left + width) * x_scale)
        bottom = min(image.height, (top + height) * y_scale)
        resample = Image.Resampling[self.interpolation.upper()]
        return image.resize((width, height), resample, (left * x_scale, top * y_scale, right, bottom))


def load_photo(
    path: Path | str,
    *,
    size: int | Shape | Literal["full"] = STANDARD_SIDE,
    crop: Crop | Resizer = "fill",
    name: str | None = None,
) -> UInt8Image:
    """Load an image file as uint8 (3, H, W): upright, in sRGB, and composited on white.

    Args:
        path: The file, in any of `FORMATS`, whatever its suffix.
        size: A side, or a height and width, to fill and centre-crop to. "full" keeps the image's own shape, and
            its own resolution up to 16 megapixels.
        crop: "papers" keeps only the middle seven eighths, as Resize(256) and CenterCrop(224) do. A model's
            `resizer` is applied unless the image already has that size.
        name: Replaces the path in error messages.
    """
    shape = None if size == "full" else (size, size) if isinstance(size, int) else size
    with _open_image(path, name) as file:
        if shape:
            file.draft(None, (4 * max(shape),) * 2)  # a large JPEG decodes at a fraction of its size
        with _decode_limiter.reserve_pixels(file.width * file.height):
            image = _to_srgb(_to_8_bits(_apply_exif_orientation(_downscale_to_limit(file), file)), file.info)
            if shape is None:
                return from_pil(image)
            if crop == "papers":
                return from_pil(apply_standard_crop(image, shape))
            if callable(crop) and image.size != shape[::-1]:
                return from_pil(crop(image, shape))
            return from_pil(_crop_and_resize(image, shape))


def read_image_shape(path: Path | str, name: str | None = None) -> Shape:
    """Return the stored (height, width) of the file at `path`, from its header. `name` replaces it in errors."""
    with _open_image(path, name) as image:
        return image.height, image.width


def read_megapixels(path: Path | str, name: str | None = None) -> float:
    """Return the size of the file at `path` in megapixels, from its header. `name` replaces it in errors."""
    return math.prod(read_image_shape(path, name)) / 1e6


@contextmanager
def _open_image(path: Path | str, name: str | None) -> Iterator[Image.Image]:
    path = Path(path)
    name = name or str(path)
    require(path.is_file(), f"{name}: {'is a folder, not a photo' if path.is_dir() else 'no such file'}.")
    byte_count = path.stat().st_size
    require(byte_count > 0, f"{name}: the file is empty.")
    require(byte_count <= MAX_MEGABYTES * 1e6, f"{name}: larger than the limit of {MAX_MEGABYTES} MB.")
    try:
        with Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MAX_MEGAPIXELS * 1e6:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise FoolscopeError(f"{name}: larger than the limit of {MAX_MEGAPIXELS} megapixels.") from None
    except UnidentifiedImageError:
        raise FoolscopeError(f"{name}: not a photo in a known format, such as JPEG, PNG or HEIC.") from None
    except PermissionError:
        raise FoolscopeError(f"{name}: no permission to read the file.") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise FoolscopeError(f"{name}: the file is damaged or incomplete. Save or copy it again.") from error


def _downscale_to_limit(image: Image.Image) -> Image.Image:
    """Reduce `image` to FULL_MEGAPIXELS. This comes first, since every later step makes a copy."""
    scale = math.sqrt(FULL_MEGAPIXELS * 1e6 / (image.width * image.height))
    if scale >= 1:
        return image
    size = max(1, int(image.width * scale)), max(1, int(image.height * scale))
    image = image if image.mode in ("RGB", "RGBA", "L", "LA", "CMYK") else _to_8_bits(image)
    # Each band is resized alone: Pillow would premultiply a transparent image in a second full-size copy.
    return Image.merge(image.mode, [image.getchannel(band).resize(size, _BICUBIC) for band in image.getbands()])


def _apply_exif_orientation(image: Image.Image, original: Image.Image) -> Image.Image:
    image.load()  # a TIFF applies its orientation as it loads
    image.getexif().update(original.getexif())
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _get_white_level(image: Image.Image, values: np.ndarray) -> float:
    """Return the sample value of white, so that all integer files of one format load on one scale.

    Only 32-bit and float files, whose formats define no white, are scaled by their own range.
    """
    tags = getattr(image, "tag_v2", {})
    stated_maximum = np.max(tags.get(_TIFF_MAX_SAMPLE_VALUE, 0))
    if stated_maximum > 1:
        return float(stated_maximum)
    if image.mode.startswith("I;16") or (image.format in ("PNG", "PPM") and image.mode == "I"):
        return 2.0 ** int(np.max(tags.get(_TIFF_BITS_PER_SAMPLE, 16))) - 1
    levels = (1, 255, 65535) if image.mode == "F" else (255, 65535)
    return next((level for level in levels if values.max() <= level), float(values.max()))


def _to_8_bits(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        values = np.nan_to_num(np.asarray(image, np.float32))
        scale = 255 / _get_white_level(image, values)
        return Image.fromarray((values * scale).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return flat.convert("L" if image.mode in ("L", "LA") else "RGB")
    return image if image.mode in ("RGB", "L", "CMYK") else image.convert("RGB")


def _to_srgb(image: Image.Image, info: dict) -> Image.Image:
    if profile := info.get("icc_profile"):
        try:
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
        except ImageCms.PyCMSError:
            pass  # viewers ignore a profile that is broken or is for another colour space
    return image.convert("RGB")


def get_image_shape(pixels: torch.Tensor) -> Shape:
    """Return the height and width of `pixels`, (..., H, W)."""
    return pixels.shape[-2], pixels.shape[-1]


def are_images_equal(one: UInt8Image | None, other: UInt8Image | None) -> bool:
    """Return whether `one` and `other` hold the same pixels, or are both None."""
    return one is other or (one is not None and other is not None and torch.equal(one, other))


def get_center_crop_slices(image_shape: Shape, input_shape: Shape) -> tuple[slice, slice]:
    """Return the rows and columns of the largest central region of `image_shape` with `input_shape`'s aspect ratio."""
    scale = min(side / input_side for side, input_side in zip(image_shape, input_shape, strict=True))
    spans = [max(1, round(input_side * scale)) for input_side in input_shape]
    rows, columns = (
        slice((side - span) // 2, (side + span) // 2) for side, span in zip(image_shape, spans, strict=True)
    )
    return rows, columns


def resize_to_fill(pixels: UInt8Image, shape: Shape) -> UInt8Image:
    """Crop and scale `pixels`, (3, H, W) or (N, 3, H, W), to `shape`, exactly as `load_photo` would their PNG."""
    if get_image_shape(pixels) == shape:
        return pixels
    if pixels.dim() == 4:
        return torch.stack([resize_to_fill(image, shape) for image in pixels])
    return from_pil(_crop_and_resize(to_pil(pixels), shape))


def _crop_and_resize(image: Image.Image, shape: Shape) -> Image.Image:
    rows, columns = get_center_crop_slices((image.height, image.width), shape)
    return image.crop((columns.start, rows.start, columns.stop, rows.stop)).resize(shape[::-1], _BICUBIC)


def apply_standard_crop(image: Image.Image, shape: Shape) -> Image.Image:
    """Apply torchvision's usual Resize(256) and CenterCrop(224) to `image`, in proportion for another `shape`."""
    height, width = shape
    larger = round(width / STANDARD_CROP_FRACTION), round(height / STANDARD_CROP_FRACTION)
    image = ImageOps.fit(image, larger, Image.Resampling.BILINEAR)
    left = (larger[0] - width) // 2
    top = (larger[1] - height) // 2
    return image.crop((left, top, left + width, top + height))


def create_thumbnail(pixels: UInt8Image, longest: int) -> Image.Image:
    """Return `pixels`, (3, H, W), as a Pillow image whose longer side is at most `longest`."""
    image = to_pil(pixels)
    image.thumbnail((longest, longest), Image.Resampling.LANCZOS)
    return image


def from_pil(image: Image.Image) -> UInt8Image:
    """Return an RGB `image` as uint8 (3, H, W)."""
    # NumPy stacks, so that a decoding thread starts no OpenMP team (see `devices.release_openmp_threads`).
    return torch.from_numpy(np.stack([np.asarray(band) for band in image.split()]))


def to_pil(pixels: UInt8Image) -> Image.Image:
    """Return `pixels`, uint8 (3, H, W), as an RGB Pillow image."""
    return Image.merge("RGB", [Image.fromarray(band) for band in pixels.cpu().numpy()])


def encode_png(pixels: UInt8Image) -> bytes:
    """Return `pixels`, uint8 (3, H, W), as a PNG file without metadata."""
    buffer = io.BytesIO()
    to_pil(pixels).save(buffer, "PNG", compress_level=1, compress_type=zlib.Z_RLE)  # twice as fast, and no larger
    return buffer.getvalue()


def encode_data_url(data: bytes, mime: str = "image/png") -> str:
    """Return `data` as a base64 data URL of type `mime`."""
    return f"data:{mime};base64,{base64.b64encode(data).decode()}"


def to_float_batch(pixels: UInt8Image, device: torch.device) -> torch.Tensor:
    """Return uint8 `pixels`, (3, H, W) or (N, 3, H, W), as float32 (N, 3, H, W) in [0, 1] on `device`."""
    require_uint8_image(pixels)
    return pixels.to(device).reshape(-1, *pixels.shape[-3:]) / 255


def require_uint8_image(pixels: UInt8Image) -> None:
    """Raise FoolscopeError unless `pixels` is a uint8 tensor of shape (3, H, W) or (N, 3, H, W)."""
    is_tensor = isinstance(pixels, torch.Tensor)
    if not (is_tensor and pixels.dtype == torch.uint8 and pixels.shape[-3:-2] == (3,)):
        actual = f"dtype={pixels.dtype}, shape={tuple(pixels.shape)}" if is_tensor else type(pixels).__name__
        raise FoolscopeError(
            f"image must be a uint8 tensor of shape (3, H, W) or (N, 3, H, W), as load_photo returns; got {actual}."
        )
