"""Images and chart coordinates for the page. Images are data URLs at display size, never files on the server."""

import io
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from torch.utils.weak import WeakIdKeyDictionary

from foolscope.data.images import UInt8Image, create_thumbnail, encode_data_url, encode_png, from_pil, get_image_shape
from foolscope.perturbation import Perturbation
from foolscope.reporting.display_images import DISPLAY_SIDE, render_perturbation

if TYPE_CHECKING:
    from matplotlib.figure import Figure

THUMBNAIL_SIDE = 224
_MAX_LOSSLESS_PIXELS = 320 * 320  # an image up to this size is shown as the exact PNG that is classified
_SMOOTHING_MIN_POINTS = 22

# Caches whose entries are released with the tensor or object that they were made from.
_image_urls = WeakIdKeyDictionary()
_pattern_urls = WeakIdKeyDictionary()
_previews = WeakIdKeyDictionary()
_figure_urls: WeakKeyDictionary[object, dict[Hashable, str]] = WeakKeyDictionary()


def _encode_image(image: UInt8Image, side: int) -> str:
    is_thumbnail = side <= THUMBNAIL_SIDE
    if not is_thumbnail and image[0].numel() <= _MAX_LOSSLESS_PIXELS:
        return encode_data_url(encode_png(image))
    buffer = io.BytesIO()
    create_thumbnail(image, side).save(buffer, "JPEG", quality=85 if is_thumbnail else 95, subsampling=0)
    return encode_data_url(buffer.getvalue(), "image/jpeg")


def get_image_url(image: UInt8Image, perturbation: Perturbation | None = None, side: int = DISPLAY_SIDE) -> str:
    """Return `image` (3, H, W), with `perturbation` applied if given, scaled to at most `side` pixels."""
    by_perturbation = _image_urls.setdefault(image, WeakIdKeyDictionary())
    by_side = by_perturbation.setdefault(perturbation.values if perturbation else image, {})
    if side not in by_side:
        by_side[side] = _encode_image(perturbation.apply(image) if perturbation else image, side)
    return by_side[side]


def get_preview_url(image: UInt8Image, perturbation: Perturbation) -> str:
    """Return `perturbation` on a small copy of `image`, for a running job, which redraws several times a second."""
    if image not in _previews:
        _previews[image] = from_pil(create_thumbnail(image, 2 * THUMBNAIL_SIDE))
    return get_image_url(_previews[image], perturbation)


def get_pattern_url(perturbation: Perturbation, image: UInt8Image) -> str:
    """Return the amplified perturbation, in the proportions of `image`."""
    by_shape = _pattern_urls.setdefault(perturbation.values, {})
    shape = get_image_shape(image)
    if shape not in by_shape:
        by_shape[shape] = encode_data_url(encode_png(render_perturbation(perturbation, shape)))
    return by_shape[shape]


def get_figure_url(subject: object, key: Hashable, create_figure: Callable[[], "Figure"]) -> str:
    """Return the figure as a PNG. It is cached under `key` for as long as `subject`, which it shows, is alive."""
    from foolscope.reporting.style import render_figure  # importing matplotlib slows start-up

    by_key = _figure_urls.setdefault(subject, {})
    if key not in by_key:
        by_key[key] = encode_data_url(render_figure(create_figure(), "png"))
    return by_key[key]


def scale_to_percent(value: float, low: float, high: float) -> float:
    """Return the position of `value` between `low` (0) and `high` (100)."""
    return round(100 * (value - low) / (high - low or 1), 2)


def format_polyline(
    points: Sequence[tuple[float, float]], x_range: tuple[float, float], y_range: tuple[float, float]
) -> str:
    """Return the `points` attribute of a polyline in an SVG of 100×100 units whose y axis points up."""
    return " ".join(f"{scale_to_percent(x, *x_range):g},{100 - scale_to_percent(y, *y_range):g}" for x, y in points)


def format_score_curve(points: Sequence[tuple[int, float]], step_count: int) -> str:
    """Return the polyline of (step, score) pairs. Long curves are smoothed, since each step samples a new view."""
    decay = 0.7 if len(points) >= _SMOOTHING_MIN_POINTS else 0
    steps = [step for step, _ in points]
    scores = list(accumulate((score for _, score in points), lambda mean, score: decay * mean + (1 - decay) * score))
    return format_polyline(list(zip(steps, scores, strict=True)), (0, step_count), (min(scores), max(scores)))
