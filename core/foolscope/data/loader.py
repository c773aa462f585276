"""Streaming batches of images from disk."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import zip_longest
from pathlib import Path

import torch

from foolscope.constants import Crop
from foolscope.data.images import Resizer, Shape, UInt8Image, load_photo
from foolscope.errors import FoolscopeError


def get_worker_count(device: torch.device) -> int:
    """Return the number of decoding workers for `device`: none on a CPU, whose cores the model needs."""
    return min(16, os.cpu_count() or 1) if device.type == "cuda" else 0


def load_image_batches(
    paths: Sequence[Path],
    shape: Shape,
    size: int,
    device: torch.device,
    warn: Callable[[str], None],
    crop: Crop | Resizer = "fill",
) -> Iterator[tuple[list[Path], UInt8Image]]:
    """Yield the readable files among `paths` in order, with their images, uint8 (at most `size`, 3, *shape).

    The next batch is decoded in the background. An unreadable file is reported to `warn` and skipped. `crop` is as
    in `load_photo`.
    """
    chunks = [paths[start : start + size] for start in range(0, len(paths), size)]
    decode = partial(_decode_image, shape=shape, crop=crop)
    with ThreadPoolExecutor(max(1, get_worker_count(device))) as pool:
        pending = pool.map(decode, chunks[0] if chunks else ())
        for chunk, next_chunk in zip_longest(chunks, chunks[1:], fillvalue=()):
            decoded = list(pending)
            pending = pool.map(decode, next_chunk)
            images = {}
            for path, result in zip(chunk, decoded, strict=True):
                if isinstance(result, str):
                    warn(f"Skipped {result}")
                else:
                    images[path] = result
            if images:
                yield list(images), torch.stack(list(images.values()))


def _decode_image(path: Path, shape: Shape, crop: Crop | Resizer) -> UInt8Image | str:
    try:
        return load_photo(path, size=shape, crop=crop)
    except FoolscopeError as error:
        return str(error)
