"""A GIF of the perturbation forming."""

import io

from PIL import Image

from foolscope.data.images import to_pil
from foolscope.runs.schema import Run

_MAX_SIDE = 448


def render_progress_gif(run: Run) -> bytes:
    """Return the recorded frames, amplified. It is for display only: 256 colours do not preserve the attack."""
    height, width = run.perturbation.shape
    scale = max(1, _MAX_SIDE // max(height, width))
    first, *rest = (
        to_pil(frame.picture())
        .quantize(method=Image.Quantize.FASTOCTREE)
        .resize((scale * width, scale * height), Image.Resampling.NEAREST)
        for frame in (*run.frames[:-1], run.perturbation)
    )
    buffer = io.BytesIO()
    durations = [250] * len(rest) + [2000]
    first.save(buffer, "GIF", save_all=True, append_images=rest, duration=durations if rest else 2000, loop=0)
    return buffer.getvalue()
