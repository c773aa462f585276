"""Listing the image files in a directory."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from foolscope.errors import require

# Metadata files that are commonly stored beside images.
_SIDECAR_SUFFIXES = {".txt", ".csv", ".tsv", ".json", ".xml", ".md", ".db", ".ini", ".xmp", ".aae"}


def is_hidden(name: str) -> bool:
    """Return whether the file or directory `name` is hidden, or is macOS archive metadata."""
    return name.startswith((".", "__MACOSX"))


def sort_naturally(paths: Iterable[Path]) -> list[Path]:
    """Sort `paths` as a file manager does: case is ignored, and 2 comes before 10."""

    def split_numbers(name: str) -> list[str | int]:
        return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name.casefold()))]

    return sorted(paths, key=lambda path: ([*map(split_numbers, path.with_suffix("").parts)], path))


def list_image_files(directory: Path) -> list[Path]:
    """Return every file under `directory` except hidden files and sidecars. A linked directory is listed once."""
    require(directory.is_dir(), f"{directory}: no such folder.")
    paths: list[Path] = []
    visited = set()
    pending = [directory]
    for top in pending:  # links are walked last, so that a directory is listed under its own name
        for root, subdirectories, names in os.walk(top):
            resolved_root = Path(root).resolve()
            if resolved_root in visited:
                subdirectories.clear()
                continue
            visited.add(resolved_root)
            subdirectories[:] = sorted(name for name in subdirectories if not is_hidden(name))
            links = [path for name in subdirectories if (path := Path(root, name)).is_symlink()]
            pending += [link for link in links if not resolved_root.is_relative_to(link.resolve())]
            paths += [Path(root, name) for name in names if not is_hidden(name)]
    paths = sort_naturally(path for path in paths if path.suffix.lower() not in _SIDECAR_SUFFIXES)
    require(paths, f"{directory}: holds no photos.")
    return paths
