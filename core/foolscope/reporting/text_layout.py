"""Text that wraps or shrinks to fit, in whichever installed font has its script."""

import re
import threading
from contextlib import suppress
from functools import cache, lru_cache

from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.textpath import text_to_path

DRAWING_LOCK = threading.RLock()  # matplotlib's fonts and text layout are not thread-safe
LINE_HEIGHT = 1.2
MISSING_GLYPH = "�"
MISSING_GLYPH_NOTE = f"{MISSING_GLYPH} stands for a character that no installed font has."
_DEFAULT_FAMILY = "DejaVu Sans"
_SHRINK_FACTOR = 0.93
_HINTING_FACTOR = 1.03  # drawn glyphs snap to pixels, and can be this much wider than their outlines


@cache
def find_font_family(character: str) -> str | None:
    """Return an installed font family that has `character`, or None."""
    names = sorted({font.name for font in fontManager.ttflist if not font.name.startswith("Last Resort")})
    with DRAWING_LOCK:
        for name in (_DEFAULT_FAMILY, *sorted(names, key=lambda name: "Sans" not in name)):
            with suppress(RuntimeError, OSError):  # a bitmap font, or a deleted file
                if get_font(findfont(FontProperties(family=[name]))).get_char_index(ord(character)):
                    return name
    return None


def list_font_families(text: str) -> list[str]:
    """Return the default family, then the fallbacks that `text` needs."""
    return list(dict.fromkeys([_DEFAULT_FAMILY, *filter(None, map(find_font_family, text.replace("\n", "")))]))


def replace_missing_glyphs(text: str) -> str:
    """Replace each character that no installed font has with `MISSING_GLYPH`."""
    return "".join(char if char == "\n" or find_font_family(char) else MISSING_GLYPH for char in text)


@lru_cache(4096)
def _measure_width(word: str, bold: bool) -> float:
    """Return the width in points at a font size of 1. The bars make leading and trailing spaces count."""
    font = FontProperties(family=list_font_families(word), weight="bold" if bold else "normal", size=100)
    with DRAWING_LOCK:
        padded_width, bar_width = (
            text_to_path.get_text_width_height_descent(each, font, False)[0] for each in (f"|{word}|", "||")
        )
    return _HINTING_FACTOR * (padded_width - bar_width) / 100


def _wrap_text(text: str, max_width: float, bold: bool) -> list[str]:
    lines = [""]
    line_width = 0.0
    for word in re.findall(r"\S+\s*", text):
        pieces = [word] if _measure_width(word.strip(), bold) <= max_width else list(word)
        for piece in pieces:
            if lines[-1] and line_width + _measure_width(piece.strip(), bold) > max_width:
                lines.append("")
                line_width = 0
            lines[-1] += piece
            line_width += _measure_width(piece, bold)
    return [line.strip() for line in lines]


def fit_text(text: str, width: float, height: float, size: float, *, bold: bool = False) -> tuple[str, float]:
    """Return `text` with line breaks, and the largest font size up to `size` that fits. All lengths are in points."""
    text = replace_missing_glyphs(" ".join(text.split()))
    longest = max((_measure_width(word, bold) for word in text.split()), default=0)
    size = max(size / 2, min(size, width / max(longest, 1e-6)))  # shrink by up to half before breaking a word
    while len(lines := _wrap_text(text, width / size, bold)) * size * LINE_HEIGHT > height:
        size *= _SHRINK_FACTOR
    return "\n".join(lines), size
