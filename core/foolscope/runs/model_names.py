"""The names of models and generators in run.json.

A run is made to be shared, so its JSON holds base names instead of local paths. When a run is saved, the paths go to
the user's cache directory, so that on this machine it still finds those files.
"""

import hashlib
import json
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from foolscope.models.registry import get_public_model_name
from foolscope.utils.paths import get_cache_directory, write_atomically

type Header = dict[str, Any]
"""The contents of run.json, or a dump of `RunMetadata`."""


def remove_local_paths(header: Header) -> Header:
    """Return `header` with public names, which hold no directory and import no code."""
    return _rename_models(header, _choose_public_names(header))


def cache_local_paths(header: Header) -> None:
    """Store the names that `remove_local_paths(header)` replaces, for `restore_local_paths`."""
    local_names = {public: local for local, public in _choose_public_names(header).items() if public != local}
    if local_names:
        with suppress(OSError):  # a read-only cache must not prevent saving the run
            write_atomically(_get_cache_path(header), json.dumps(local_names).encode())


def restore_local_paths(header: Header) -> Header:
    """Undo `remove_local_paths` if this run was saved on this machine. Otherwise return `header` unchanged."""
    try:
        local_names = json.loads(_get_cache_path(header).read_bytes())
    except (OSError, ValueError):
        return header
    return _rename_models(header, local_names)


def _get_cache_path(header: Header) -> Path:
    """The key is the weights and the duration, which identify a run and which renaming leaves unchanged."""
    identity = json.dumps([list(dict(header["models"]).values()), header["seconds"]])
    return get_cache_directory() / "local_paths" / f"{hashlib.sha256(identity.encode()).hexdigest()}.json"


def _choose_public_names(header: Header) -> dict[str, str]:
    """Names stay distinct: "a/pets.json" and "b/pets.json" become "pets.json" and "pets.json (2)"."""
    public_names: dict[str, str] = {}
    for name in dict.fromkeys([*header["models"], *(verdict["model"] for verdict in header.get("verdicts", ()))]):
        public_name = get_public_model_name(name)
        while public_name in public_names.values():
            public_name = f"{public_name} ({len(public_names) + 1})"
        public_names[name] = public_name
    generator = header.get("generator", "")
    return {generator: PureWindowsPath(generator).name} | public_names


def _rename_models(header: Header, new_names: Mapping[str, str]) -> Header:
    def rename(name: str) -> str:
        return new_names.get(name, name)

    command = str(header["command"])
    for old, new in new_names.items():
        for option in ("--model", "--surrogate", "--generator"):
            command = command.replace(f"{shlex.join([option, old])} ", f"{shlex.join([option, new])} ")
    return header | {
        "models": {rename(name): weights for name, weights in dict(header["models"]).items()},
        "attack": header["attack"] | {"seen": [rename(name) for name in header["attack"]["seen"]]},
        "verdicts": [verdict | {"model": rename(verdict["model"])} for verdict in header.get("verdicts", ())],
        "generator": rename(header.get("generator", "")),
        "command": command,
    }
