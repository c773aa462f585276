"""Locations of shipped files and caches, and output that is reserved, atomic and never overwritten."""

import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import platformdirs

from foolscope.errors import FoolscopeError, require

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the data inside the package; a checkout holds it beside core/.
_DATA = _PACKAGE if (_PACKAGE / "assets").is_dir() else _PACKAGE.parents[1]
ASSETS = _DATA / "assets"
CHECKPOINTS = _DATA / "checkpoints"

_TEMPORARY_NAME = re.compile(r"\.foolscope.*\.(lock|partial)|\.[0-9a-f]+\.partial")


def get_cache_directory() -> Path:
    """Return `FOOLSCOPE_CACHE`, or the user's cache directory."""
    return Path(os.environ.get("FOOLSCOPE_CACHE") or platformdirs.user_cache_dir("foolscope"))


@cache
def compute_code_digest() -> str:
    """Return a digest of the package's source, so that no command resumes from results of other code."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(_PACKAGE.rglob("*.py")))).hexdigest()[:16]


def get_resume_path(kind: str, identity: object) -> Path:
    """Return the cache path of unfinished work. The `repr` of `identity` holds all that could change its result."""
    return get_cache_directory() / kind / hashlib.sha256(repr((compute_code_digest(), identity)).encode()).hexdigest()


def get_file_signature(path: Path) -> tuple[str, int, int]:
    """Return the absolute path, modification time and size of a file; zeros for a missing one."""
    if not path.exists():
        return str(path.resolve()), 0, 0
    status = path.stat()
    return str(path.resolve()), status.st_mtime_ns, status.st_size


def _get_temporary_prefix(path: Path) -> Path:
    """Return the start of the hidden lock and partial paths of `path`, on the same file system as `path`."""
    if path.is_dir():
        return path / ".foolscope"
    return path.parent / f".foolscope-{hashlib.sha256(os.fsencode(path.name.casefold())).hexdigest()[:12]}"


def _create_partial_path(path: Path) -> Path:
    return Path(f"{_get_temporary_prefix(path)}.{uuid.uuid4().hex}.partial")


def _is_temporary(path: Path) -> bool:
    return bool(_TEMPORARY_NAME.fullmatch(path.name))


def _remove_partial_files(path: Path) -> None:
    """Remove what a killed process left while it wrote `path`, or a file directly inside it."""
    prefix = _get_temporary_prefix(path)
    pattern = ".*.partial" if path.is_dir() else f"{prefix.name}.*.partial"
    for partial in list(filter(_is_temporary, prefix.parent.glob(pattern))):
        if partial.is_dir():
            shutil.rmtree(partial, ignore_errors=True)
        else:
            partial.unlink(missing_ok=True)


def _validate_writable(path: Path) -> None:
    ancestor = next(candidate for candidate in (path, *path.absolute().parents) if candidate.exists())
    require(
        ancestor.is_dir() and os.access(ancestor, os.W_OK),
        f"{path}: cannot be written, because {ancestor} is not a writable directory.",
    )


def validate_output_path(path: Path) -> None:
    """Raise unless `path` is writable and is absent or an empty directory. Lock and partial files do not count."""
    occupied = not all(map(_is_temporary, path.iterdir())) if path.is_dir() else path.exists()
    require(not occupied, f"{path}: already exists. Choose another destination, or remove it first.")
    _validate_writable(path)


@contextmanager
def _create_directories(directory: Path) -> Iterator[None]:
    """Create `directory` and its parents, and on exit remove those that were created and are still empty."""
    missing = [candidate for candidate in (directory, *directory.parents) if not candidate.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        with suppress(OSError):
            for created in missing:
                created.rmdir()


@contextmanager
def reserve_output_path(path: Path | None, *, resumable: bool = False) -> Iterator[None]:
    """Hold `path` for this thread, so that a second command with the same destination fails before it does any work.

    The reservation is an operating-system lock: it is reentrant, and ends when the process does. Under torchrun only
    rank 0, which writes the output, takes it. Partial files of a killed command are removed.

    Args:
        path: The file or directory to be written. None reserves nothing.
        resumable: Whether `path` is a directory that may hold earlier work, which the caller validates.
    """
    if path is None or os.environ.get("RANK", "0") != "0":
        yield
        return
    from filelock import FileLock, Timeout  # imports asyncio, which would slow `--help`

    validate = _validate_writable if resumable else validate_output_path
    validate(path)
    with _create_directories(path if resumable else path.parent):
        lock = FileLock(f"{_get_temporary_prefix(path.resolve())}.lock", blocking=False, is_singleton=True)
        try:
            lock.acquire()
        except Timeout:
            raise FoolscopeError(f"{path}: another command is writing to it. Choose another destination.") from None
        try:
            _remove_partial_files(path)
            validate(path)
            yield
        finally:
            if lock.lock_counter == 1:
                with suppress(OSError):  # Windows deletes the file on release instead
                    Path(lock.lock_file).unlink()
            lock.release()


def write_atomically(path: Path, data: bytes) -> None:
    """Write or replace one file. A kill or a full disk leaves either the old contents or `data`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = _create_partial_path(path)
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def write_directory(path: Path, files: Mapping[str, bytes]) -> None:
    """Write `files`, by name, into a new or empty directory. A kill or a full disk leaves all of them or none."""
    validate_output_path(path)
    with reserve_output_path(path):
        partial = _create_partial_path(path)
        try:
            for name, data in files.items():
                write_atomically(partial / name, data)
            if path.is_dir():  # it may be the working directory or a mount point; renaming needs no free space
                for name in files:
                    (partial / name).replace(path / name)
            else:
                partial.replace(path)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from error
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def replace_directory(path: Path, files: Mapping[str, bytes], obsolete_names: Collection[str]) -> None:
    """Replace the files `obsolete_names` of the directory `path` with `files`, and keep its other entries.

    The new contents are complete before the old ones are moved away, so a full disk leaves the old ones.
    """
    with reserve_output_path(path.parent, resumable=True):
        staging = _create_partial_path(path.parent)
        try:
            shutil.copytree(path, staging, symlinks=True)
            for name in obsolete_names:
                (staging / name).unlink(missing_ok=True)
            for name, data in files.items():
                write_atomically(staging / name, data)
            previous = _create_partial_path(path.parent)
            path.replace(previous)
            staging.replace(path)
            shutil.rmtree(previous)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
