"""Attacking a directory of images: pairing sources with targets, and resuming an interrupted batch."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from foolscope.attacks.base import Attack, AttackInputs
from foolscope.data.files import list_image_files
from foolscope.data.images import UInt8Image, load_photo
from foolscope.errors import FoolscopeError, require
from foolscope.runs.io import RECORD_FILE, encode_record, open_run, serialize_run
from foolscope.runs.loading import get_model_identities
from foolscope.runs.schema import Run
from foolscope.utils.paths import (
    compute_code_digest,
    replace_directory,
    validate_output_path,
    write_atomically,
    write_directory,
)

_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".heic", ".avif", ".gif", ".tif", ".tiff", ".bmp")
_STATE_FILE = ".batch.json"
_REMEDY = "Choose another destination, or remove it first."


@dataclass(frozen=True)
class ImagePair:
    """A source file, its target (a file, a name or None) and the path of its run."""

    source: Path
    target: Path | str | None
    destination: Path


def parse_target(target: str | None, source: Path, is_class_name: Callable[[str], bool]) -> Path | str | None:
    """Return the argument TARGET as a path or as a name.

    An existing file is a path, and so is an existing directory when `source` is one. Other text that looks like a path
    is a name only if `is_class_name(target)`, as "bee/wasp" may be.
    """
    if not target:
        return None
    path = Path(target)
    if path.is_file() or (path.is_dir() and source.is_dir()) or target.lower().endswith(_IMAGE_SUFFIXES):
        return path
    resembles_path = path.exists() or len(path.parts) > 1
    return path if resembles_path and not is_class_name(target) else target


def plan_pairs(source: Path, target: Path | str | None, out: Path, warn: Callable[[str], None]) -> list[ImagePair]:
    """Return the pairs to attack. Every file is decoded once, so that a bad one is reported before any attack.

    Args:
        source: An image file, whose run goes to `out`, or a directory, whose runs go to `out/<file stem>`.
        target: An image file, a name, None, or a directory to pair with `source` in natural order.
        out: The output path.
        warn: Receives one message for each file that is skipped as not an image.
    """
    target_directory = target if isinstance(target, Path) and target.is_dir() and source.is_dir() else None
    if isinstance(target, Path) and not target_directory:
        load_photo(target)
    if not source.is_dir():
        load_photo(source)
        return [ImagePair(source, target, out)]
    sources = _list_readable_images(source, warn)
    targets = _list_readable_images(target_directory, warn) if target_directory else [target] * len(sources)
    require(
        len(sources) == len(targets),
        f"{source} holds {len(sources)} images and {target} holds {len(targets)}; pairing needs the same number.",
    )
    paths_by_stem: dict[str, Path] = {}
    for path in sources:  # case-insensitive, as the file systems of macOS and Windows are
        first_path = paths_by_stem.setdefault(path.stem.casefold(), path)
        require(first_path == path, f"{first_path} and {path} would both be saved as {out / path.stem}. Rename one.")
    if not any((out / path.stem / RECORD_FILE).exists() for path in sources):
        validate_output_path(out)
    return [ImagePair(path, paired, out / path.stem) for path, paired in zip(sources, targets, strict=True)]


def _list_readable_images(directory: Path, warn: Callable[[str], None]) -> list[Path]:
    """A damaged image raises, since skipping it would shift the pairs. Other files are skipped."""
    paths = []
    for path in list_image_files(directory):
        try:
            load_photo(path)
            paths.append(path)
        except FoolscopeError as error:
            if path.suffix.lower() in _IMAGE_SUFFIXES:
                raise
            warn(f"Skipped {error}")
    require(paths, f"{directory}: holds no readable image.")
    return paths


class _EntryState(BaseModel):
    digests: dict[str, str]
    """Of each input of the run, by the name that an error message gives it."""
    interrupted: bool
    """True after a signal. A run that ended at `stop_after` is finished."""


class BatchEntry:
    """One run of a batch, in `destination`, stored with digests of the `attack` and `inputs` that make it."""

    def __init__(self, destination: Path, attack: Attack, inputs: AttackInputs) -> None:
        self.destination = destination
        target = inputs.target
        parts = {
            "settings": attack,
            "source image": _compute_image_digest(inputs.source),
            "target": target and (_compute_image_digest(target.photo), target.name.replace("_", " ").casefold()),
            "models or weights": get_model_identities(inputs),
            "version of foolscope": compute_code_digest(),
        }
        self._digests = {name: hashlib.sha256(repr(part).encode()).hexdigest() for name, part in parts.items()}
        self._interrupted_run: Run | None = None

    def load_finished_run(self) -> Run | None:
        """Return the run that these inputs made earlier; None if there is none, or if it was interrupted.

        Raises:
            FoolscopeError: If `destination` holds anything else.
        """
        if not (self.destination / RECORD_FILE).exists():
            validate_output_path(self.destination)
            return None
        try:
            state = _EntryState.model_validate_json((self.destination / _STATE_FILE).read_bytes())
        except (FileNotFoundError, ValidationError):
            raise FoolscopeError(f"{self.destination}: already holds another run. {_REMEDY}") from None
        changes = ", ".join(name for name, digest in self._digests.items() if state.digests.get(name) != digest)
        require(not changes, f"{self.destination}: already holds another run, with different {changes}. {_REMEDY}")
        run = open_run(self.destination)
        if state.interrupted:
            self._interrupted_run = run
            return None
        return run

    def save_run(self, run: Run, *, interrupted: bool) -> None:
        """Save a new run, in place of the interrupted one that `load_finished_run` may have found."""
        state = _EntryState(digests=self._digests, interrupted=interrupted)
        files = {_STATE_FILE: state.model_dump_json().encode(), **serialize_run(run)}
        if self._interrupted_run:
            replace_directory(self.destination, files, obsolete_names=serialize_run(self._interrupted_run).keys())
        else:
            write_directory(self.destination, files)

    def update_record(self, run: Run) -> None:
        """Store the results that were added to the run of `load_finished_run`."""
        data = encode_record(run.record)
        if data != (self.destination / RECORD_FILE).read_bytes():
            write_atomically(self.destination / RECORD_FILE, data)


def _compute_image_digest(image: UInt8Image | None) -> object:
    return None if image is None else (image.shape, hashlib.sha256(image.numpy().tobytes()).hexdigest())
