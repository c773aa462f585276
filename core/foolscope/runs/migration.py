"""Converting a stored run.json to the current format. The other files of a run are the same in every format."""

import shlex
from itertools import pairwise

from foolscope.models.registry import is_code_reference
from foolscope.runs.model_names import Header, remove_local_paths, restore_local_paths


def migrate_header(header: Header) -> Header:
    """Return the parsed run.json `header` in the current format, with the model names to use on this machine.

    Commands load the models that a run names, so a name in the file that would import code is replaced.
    """
    if header["format"] == 1:
        header = _migrate_format_1(header)
    if any(map(is_code_reference, header["models"])):
        header = remove_local_paths(header)
    return restore_local_paths(header)


def _migrate_format_1(header: Header) -> Header:
    """Format 1 stored the settings as top-level keys, and did not record which of its models the attack had used."""
    attack = dict(header["attack"])
    model_names = list(header["models"])
    command = str(header["command"])
    crafted_eps = header["eps"] if header.get("rescaled_from") is None else header["rescaled_from"]
    settings = {"eps": crafted_eps, "rescale": None if crafted_eps == header["eps"] else header["eps"]}
    settings |= {name: header[name] for name in ("seed", "effort", "steps")}
    attack["method"] = header["method"]
    attack["origin"] = "paper" if header["method"] in ("IntriUAP", "GAKer") else "ours"
    attack["seen"] = model_names
    changes: Header = {"format": 2, "attack": attack, "settings": settings, "judge": attack.pop("judge", None)}
    if attack["kind"] == "universal":
        settings |= {name: attack.pop(name) for name in ("recipe", "prior", "access")}
        attack["universal"] = True
    else:
        attack["seen"] = model_names if attack["refined"] else model_names[:1]
        attack["rounds"] = 1 if attack["generator"] else 0
        default_generator = "light" if attack["generator"] else "none"  # "light" was format 1's default
        changes["generator"] = dict(pairwise(shlex.split(command))).get("--generator") or default_generator
    if settings["rescale"] is not None:
        changes["command"] = command.replace(" --out ", f" --rescale {header['eps']} --out ")
    return header | changes
