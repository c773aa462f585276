"""Models that the user's own code creates: `package.module:factory`, or a bare module or function."""

import importlib
import sys
from pathlib import Path
from typing import Any

import torch

from foolscope.data.images import Shape
from foolscope.errors import FoolscopeError, get_first_line, require
from foolscope.models.classifier import Classifier


def wrap_bare_model(
    model: Any, name: str, size: int | Shape | None = None, device: torch.device | None = None
) -> Classifier:
    """Return a Classifier for a module or function that takes float NCHW images in [0, 1].

    A timm model gets its own preprocessing instead. `size` is the input size of any other model; the default is 224.
    """
    if getattr(model, "pretrained_cfg", None):
        return Classifier.from_module(model, name=name, device=device)
    require(
        not type(model).__module__.startswith(("torchvision.models", "transformers.")),
        f"{name}: {type(model).__name__} does not normalize its own input. "
        "Wrap it in Classifier.from_module(module, mean=..., std=..., size=...).",
    )
    return Classifier.from_module(model, name=name, size=size, mean=0, std=1, device=device)


def import_model(reference: str) -> Any:
    """Import `reference`, "package.module:factory" or "directory/file.py:factory", and return the factory's result.

    The working directory is searched too. An attribute that is already a model is returned as it is.
    """
    module_name, _, attribute = reference.rpartition(":")
    directory = Path.cwd()
    if module_name.endswith(".py"):
        require(Path(module_name).is_file(), f"{module_name}: no such file.")
        directory = Path(module_name).resolve().parent
        module_name = Path(module_name).stem
    sys.path.insert(0, str(directory))
    try:
        factory = getattr(importlib.import_module(module_name), attribute)
        return factory if isinstance(factory, torch.nn.Module | Classifier) else factory()
    except FoolscopeError:
        raise
    except Exception as error:  # the user's code may raise anything
        raise FoolscopeError(f"{reference}: raised {type(error).__name__}: {get_first_line(error)}") from error
    finally:
        sys.path.remove(str(directory))
