"""The unfinished work of an evaluation or an audit, kept in the cache so that the same command resumes."""

import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from foolscope.utils.paths import get_cache_directory, get_resume_path, write_atomically

EXPIRY_SECONDS = 7 * 24 * 3600
_KINDS = ("evaluations", "audits")


class ResumeStore:
    """An append-only log and named files. A cache that cannot be written only prevents resuming.

    Creating a store deletes every store that has not been written for `EXPIRY_SECONDS`. Call `discard` only after the
    report is written.

    Args:
        kind: "evaluations" or "audits".
        identity: A value whose `repr` holds all that could change the result; the package's source is added to it.
        rank: The index of this process. Each process appends to its own log, and all logs are read.
    """

    def __init__(self, kind: str, identity: object, rank: int = 0) -> None:
        delete_expired_stores()
        self.directory = get_resume_path(kind, identity)
        self._log_path = self.directory / f"{rank}.jsonl"

    def read_records[T: BaseModel](self, record_type: type[T]) -> Iterator[T]:
        """Yield the records of all processes' logs, parsed as `record_type`."""
        for path in sorted(self.directory.glob("*.jsonl")):
            with path.open("rb") as lines:
                for line in lines:
                    with suppress(ValidationError):  # a kill may truncate a line
                        yield record_type.model_validate_json(line)

    def append_records(self, records: Iterable[BaseModel]) -> None:
        """Append `records` to this process's log."""
        with suppress(OSError):
            self._create_directory()
            with self._log_path.open("a", encoding="utf-8") as file:
                file.writelines(f"\n{record.model_dump_json()}" for record in records)

    def read_file(self, name: str) -> bytes | None:
        """Return what `write_file` stored as `name`, or None."""
        path = self.directory / name
        return path.read_bytes() if path.is_file() else None

    def write_file(self, name: str, data: bytes) -> None:
        """Store `data` as `name`, atomically."""
        with suppress(OSError):
            self._create_directory()
            write_atomically(self.directory / name, data)

    def discard(self) -> None:
        """Delete the store."""
        shutil.rmtree(self.directory, ignore_errors=True)

    def _create_directory(self) -> None:
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # it may hold the user's images


def delete_expired_stores() -> None:
    """Delete the resume state that was last written more than `EXPIRY_SECONDS` ago."""
    oldest_time = time.time() - EXPIRY_SECONDS
    for kind in _KINDS:
        for path in (get_cache_directory() / kind).glob("*"):
            with suppress(OSError):
                if _get_last_write_time(path) >= oldest_time:
                    continue
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()


def _get_last_write_time(path: Path) -> float:
    return max(entry.stat().st_mtime for entry in (path, *path.glob("*")))
