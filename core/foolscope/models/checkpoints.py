"""Reading a user's weights as training scripts save them. No file is unpickled as code."""

import argparse
import pathlib
import pickle
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from foolscope.errors import FoolscopeError, get_first_line, require

State = dict[str, torch.Tensor]

_NUMPY_CONSTRUCTORS = [np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]]
# Plain data that scripts save beside their weights: options, paths and metrics.
_SAFE_GLOBALS: list[Any] = [
    argparse.Namespace,
    defaultdict,
    pathlib.PosixPath,
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefd"},
    *_NUMPY_CONSTRUCTORS,
    *((function, f"numpy.core.multiarray.{function.__name__}") for function in _NUMPY_CONSTRUCTORS),  # type: ignore[union-attr]
]


def read_checkpoint(path: Path) -> State:
    """Return every tensor in the file at `path`, keyed by its dotted path through the containers that hold it."""
    require(path.is_file(), f"{path}: no such file.")
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals(_SAFE_GLOBALS):
            return dict(_flatten_tensors(torch.load(path, map_location="cpu", weights_only=True), ""))
    except pickle.UnpicklingError as error:
        raise FoolscopeError(
            f"{path}: holds more than tensors. Save model.state_dict(), or load it in a package.module:factory."
        ) from error
    except (RuntimeError, SafetensorError, EOFError, KeyError, OSError) as error:
        raise FoolscopeError(f"{path}: not a readable checkpoint ({get_first_line(error)}).") from error


def _flatten_tensors(value: Any, prefix: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Triples of floats count as tensors, since scripts save their mean and std that way."""
    if isinstance(value, argparse.Namespace):
        value = vars(value)
    if isinstance(value, np.ndarray) and value.size == 3:
        value = value.flatten().tolist()
    if isinstance(value, list | tuple) and len(value) == 3 and all(isinstance(item, float) for item in value):
        value = torch.tensor(value)
    if isinstance(value, torch.Tensor):
        yield prefix.removesuffix("."), value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flatten_tensors(item, f"{prefix}{key}.")


def select_weights(names: list[str], checkpoint: State, path: Path, prefix: str | None = None) -> State:
    """Return the tensors of `checkpoint` for an architecture's state-dict keys, `names`.

    They are taken from under `prefix`, or from under the prefix that has them all. `path` is for error messages.
    """
    required = [name for name in names if not name.endswith("num_batches_tracked")]
    if prefix is None:
        prefixes = [key.removesuffix(required[0]) for key in checkpoint if f".{key}".endswith(f".{required[0]}")]
    else:
        prefixes = [f"{prefix.rstrip('.')}." if prefix else ""]
    missing = {each: [name for name in required if each + name not in checkpoint] for each in prefixes or [""]}
    complete_prefixes = [each for each in missing if not missing[each]]
    fewest_missing = ", ".join(min(missing.values(), key=len)[:3])
    require(complete_prefixes, f"{path}: does not fit its architecture; it lacks {fewest_missing}.")
    state, *other_states = [
        {key.removeprefix(each): value for key, value in checkpoint.items() if key.startswith(each)}
        for each in complete_prefixes
    ]
    require(
        all(torch.equal(other[name], state[name]) for other in other_states for name in required),
        f'{path}: holds several sets of weights ({", ".join(complete_prefixes)}). Name one as "prefix" in the '
        "description.",
    )
    # Unexpected tensors within one of its modules mean a deeper network, which would load and be scored wrongly.
    modules = {name.split(".")[0] for name in names}
    unexpected = [key for key in state if key not in names and "." in key and key.split(".")[0] in modules]
    require(not unexpected, f"{path}: does not fit its architecture, which has no {', '.join(unexpected[:3])}.")
    return {name: state[name] for name in names if name in state}
