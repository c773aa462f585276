"""The values that settings may take. Imports no torch, so that `--help` is instant."""

import math
from numbers import Integral, Real
from typing import Literal, get_args

from foolscope.errors import FoolscopeError, require

Recipe = Literal["plus", "paper"]
Effort = Literal["live", "best"]
Prior = Literal["range", "gaussian", "uniform"]
Preset = Literal["guided", "paper", "one-pass", "plus"]
Directions = Literal["singular", "random"]
UniversalAim = Literal["strength", "transfer"]
Aim = Literal["transfer", "invisible", "shareable"]
Slide = Literal["equation", "gallery", "models", "judge", "layers", "curve", "heatmaps", "path", "fade", "defence"]
Size = Literal["model", "full"]
Crop = Literal["fill", "papers"]
Theme = Literal["light", "dark"]

MAX_PIXEL_VALUE = 255
UNIVERSAL_EPS = 10
TARGET_EPS = 16
MAX_EPS = 64
MAX_STEPS = 100_000
MAX_ROUNDS = 16
MAX_SEED = 2**32 - 1
DEFAULT_JUDGE = "smolvlm"
DEFAULT_SURROGATES = ("resnet50", "siglip_b_16", "dinov2_s_14")

_EPS_TOLERANCE = 1e-4  # in levels; absorbs the float32 rounding of n / 255


def require_choice(name: str, value: object, choices: object) -> None:
    """Raise `FoolscopeError` unless `value`, the argument called `name`, is a member of the `Literal` `choices`."""
    allowed = get_args(choices)
    require(value in allowed, f"{name} must be one of {', '.join(allowed)}, not {value!r}.")


def require_integer(name: str, value: object, minimum: int, maximum: int) -> None:
    """Raise `FoolscopeError` unless `value`, the argument called `name`, is an int in [minimum, maximum]."""
    require(
        type(value) is int and minimum <= value <= maximum,
        f"{name} must be a whole number from {minimum} to {maximum}, not {value!r}.",
    )


def convert_eps(value: object, name: str = "eps") -> int:
    """Return an L∞ budget as a number of 8-bit levels, from 0 to `MAX_EPS`.

    Args:
        value: An int, in levels out of 255, or a float below 1, as a fraction of the pixel range. A fraction is
            rounded down, because an 8-bit image within the budget can only change by whole levels.
        name: The argument's name, for the error message.
    """
    if isinstance(value, Integral) and not isinstance(value, bool) and 0 <= int(value) <= MAX_EPS:
        return int(value)
    if isinstance(value, Real) and not isinstance(value, Integral) and 0 <= float(value) < 1:
        levels = math.floor(float(value) * MAX_PIXEL_VALUE + _EPS_TOLERANCE)
        if value == 0 or 1 <= levels <= MAX_EPS:
            return levels
    raise FoolscopeError(
        f"{name} must be a whole number from 0 to {MAX_EPS} (out of 255), or a fraction of the pixel range from "
        f"1/255 to {MAX_EPS}/255, not {value!r}."
    )
