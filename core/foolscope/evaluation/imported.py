"""Reading a universal perturbation that was made elsewhere."""

from pathlib import Path
from tokenize import TokenError

import numpy as np
import torch

from foolscope.constants import MAX_EPS
from foolscope.errors import create_parse_error, require
from foolscope.perturbation import Perturbation

_MAX_SIDE = 4096


def read_perturbation(path: Path) -> Perturbation:
    """Read a .npy file: CHW or HWC, with or without a batch axis; integers out of 255, or floats in [0, 1] units."""
    require(path.is_file(), f"{path}: no such file.")
    try:
        array = np.lib.format.open_memmap(path, "r")
    except (ValueError, EOFError, SyntaxError, TokenError) as error:
        raise create_parse_error(path, error) from error
    values = array[0] if array.ndim == 4 and len(array) == 1 else array
    has_one_channel_axis = values.ndim == 3 and (values.shape[0] == 3) != (values.shape[2] == 3)
    require(
        has_one_channel_axis and values.size and max(values.shape) <= _MAX_SIDE,
        f"{path}: must be one 3×H×W or H×W×3 array with sides of at most {_MAX_SIDE}; got shape={array.shape}.",
    )
    require(values.dtype.kind != "u", f"{path}: is unsigned, so it may be an image of a perturbation. Save it signed.")
    require(values.dtype.kind in "if", f"{path}: must hold integers or floats; got dtype={values.dtype}.")
    levels = np.array(values if values.shape[0] == 3 else values.transpose(2, 0, 1), np.float64)
    if values.dtype.kind == "f":
        levels *= 255
    require(np.isfinite(levels).all(), f"{path}: holds NaN or infinite values.")
    eps = round(np.abs(levels).max())
    require(
        0 < eps <= MAX_EPS,
        f"{path}: reads as ε = {eps}/255, outside 1 to {MAX_EPS}; "
        "floats are read in [0, 1] units, and integers in 0-255 units.",
    )
    return Perturbation(torch.from_numpy(levels.round().astype(np.int8, order="C")), eps)
