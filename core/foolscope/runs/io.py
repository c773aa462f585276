"""Runs as directories and ZIP archives. Only known file names are read; nothing is extracted or unpickled."""

import io
import json
import lzma
import math
import zipfile
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from tokenize import TokenError

import numpy as np
import torch
from PIL import Image
from pydantic import ValidationError

from foolscope.data.files import is_hidden, sort_naturally
from foolscope.data.images import MAX_MEGAPIXELS, UInt8Image, encode_png, from_pil, resize_to_fill
from foolscope.errors import FoolscopeError, create_parse_error, require, require_format
from foolscope.perturbation import Perturbation
from foolscope.runs.migration import migrate_header
from foolscope.runs.model_names import cache_local_paths
from foolscope.runs.schema import FORMAT, MAX_FRAMES, Run, RunMetadata
from foolscope.utils.paths import reserve_output_path, write_atomically, write_directory

MAX_MEGABYTES = 200
"""The size limit of a run. It exceeds three incompressible images of `FULL_MEGAPIXELS`, plus the frames."""
RECORD_FILE = "run.json"

_MAX_RECORD_MEGABYTES = 5
_PARSE_ERRORS = (
    ValidationError, ValueError, OSError, EOFError, SyntaxError, RuntimeError, TokenError, KeyError, TypeError,
    zipfile.BadZipFile, zlib.error, lzma.LZMAError, Image.DecompressionBombError,
)  # fmt: skip

type _FileReader = Callable[[str], bytes | None]


def serialize_run(run: Run) -> dict[str, bytes]:
    """Return the contents of each file of `run`, by file name. A run that is too large to open again is refused."""
    images = {f"{role}.png": run.picture(role) for role in run.picture_names if role != "generator"}
    images["perturbation.png"] = run.perturbation.picture()
    if run.generated and run.source is not None:  # a preview at the perturbation's size, which encodes quickly
        images["generator.png"] = run.generated.apply(resize_to_fill(run.source, run.generated.shape))
    for file_name, image in images.items():
        _validate_pixel_count(file_name, image[0].numel(), MAX_MEGAPIXELS)
    with ThreadPoolExecutor() as pool:
        files = dict(zip(images, pool.map(encode_png, images.values()), strict=True))
    files["perturbation.npy"] = _encode_npy(run.perturbation.values)
    if run.generated:
        files["generator.npy"] = _encode_npy(run.generated.values)
    if run.frames:
        files["frames.npy"] = _encode_npy(torch.stack([frame.values for frame in run.frames]))
    files[RECORD_FILE] = encode_record(run.record)
    _validate_size("This run", sum(map(len, files.values())))
    return files


def encode_record(record: RunMetadata) -> bytes:
    """Return the contents of run.json. Local paths go to the cache instead, from which `open_run` restores them."""
    cache_local_paths(record.model_dump())
    return record.model_dump_json(indent=1).encode()


def encode_run_zip(run: Run) -> bytes:
    """Return `run` as a ZIP archive."""
    return create_zip(serialize_run(run))


def create_zip(files: Mapping[str, bytes]) -> bytes:
    """Return a ZIP archive of `files`, by name, without timestamps."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in files.items():
            compression = zipfile.ZIP_STORED if name.endswith(".png") else zipfile.ZIP_DEFLATED
            archive.writestr(zipfile.ZipInfo(name), data, compression)
    return buffer.getvalue()


def save_run(run: Run, destination: Path | str) -> None:
    """Save a run atomically. An existing file or non-empty directory is never overwritten.

    Args:
        run: The run to save.
        destination: A directory, or a ZIP archive if the name ends in .zip.
    """
    path = Path(destination)
    with reserve_output_path(path):
        if path.suffix.lower() == ".zip":
            write_atomically(path, encode_run_zip(run))
        else:
            write_directory(path, serialize_run(run))


def list_run_paths(path: Path) -> list[Path]:
    """Return `[path]` for a run, or the runs in the directory `path`. A ZIP beside its unpacked copy counts once."""
    if not path.is_dir() or (path / RECORD_FILE).exists():
        return [path]
    entries = [entry for entry in path.iterdir() if not is_hidden(entry.name)]
    directories = [entry for entry in entries if (entry / RECORD_FILE).is_file()]

    def is_unpacked(archive: Path) -> bool:
        directory = archive.with_suffix("")
        return directory in directories and open_run(archive).record == open_run(directory).record

    archives = [
        entry for entry in entries if entry.suffix.lower() == ".zip" and entry.is_file() and not is_unpacked(entry)
    ]
    require(directories or archives, f"{path}: holds no run.")
    return sort_naturally([*directories, *archives])


def open_run(path: Path | str, name: str | None = None, *, max_megapixels: float = MAX_MEGAPIXELS) -> Run:
    """Open a run that this or any earlier release saved.

    Args:
        path: The run's directory or ZIP archive.
        name: What error messages call it. Default: `path`.
        max_megapixels: A run with a larger image is refused.
    """
    path = Path(path)
    name = name or str(path)
    require(path.exists(), f"{name}: no such run.")
    try:
        if path.is_dir():
            return _RunParser(name, partial(_read_file, name, path), max_megapixels).parse_run()
        _validate_size(name, path.stat().st_size)
        return decode_run_zip(path.read_bytes(), name, max_megapixels)
    except _PARSE_ERRORS as error:
        raise create_parse_error(name, error) from error


def decode_run_zip(data: bytes, name: str, max_megapixels: float = MAX_MEGAPIXELS) -> Run:
    """Return the run in the ZIP archive `data`, which error messages call `name`."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return _RunParser(name, _create_zip_reader(name, archive), max_megapixels).parse_run()
    except _PARSE_ERRORS as error:
        raise create_parse_error(name, error) from error


def _validate_size(name: str, byte_count: int) -> None:
    require(byte_count <= MAX_MEGABYTES * 1e6, f"{name}: larger than the limit of {MAX_MEGABYTES} MB for a run.")


def _validate_pixel_count(name: str, pixel_count: int, max_megapixels: float) -> None:
    require(pixel_count <= max_megapixels * 1e6, f"{name} is larger than the limit of {max_megapixels} megapixels.")


def _read_file(name: str, directory: Path, file_name: str) -> bytes | None:
    path = directory / file_name
    if not path.is_file():
        return None
    _validate_size(f"{name}: {file_name}", path.stat().st_size)
    return path.read_bytes()


def _create_zip_reader(name: str, archive: zipfile.ZipFile) -> _FileReader:
    members = {PurePosixPath(member.filename.replace("\\", "/")): member for member in archive.infolist()}
    has_traversal = any(path.is_absolute() or ".." in path.parts for path in members)
    require(not has_traversal, f"{name}: holds an absolute path or one with '..'.")
    _validate_size(name, sum(member.file_size for member in archive.infolist()))
    # A run that a file manager zipped again is inside a directory.
    roots = [path.parent for path in members if path.name == RECORD_FILE]
    require(len(roots) == 1, f"{name}: must hold one {RECORD_FILE}, not {len(roots)}.")

    def read_member(file_name: str) -> bytes | None:
        member = members.get(roots[0] / file_name)
        if member is None:
            return None
        with archive.open(member) as file:
            return file.read(member.file_size)

    return read_member


@dataclass(frozen=True)
class _RunParser:
    name: str
    read_file: _FileReader
    max_megapixels: float

    def parse_run(self) -> Run:
        record = self._parse_record()
        has_source = not record.attack.universal or record.verdicts or record.interview
        has_target = self.read_file("target.png") or record.top("target")
        has_frames = self.read_file("frames.npy")
        run = Run(
            record,
            self._parse_perturbations("perturbation.npy", record.eps)[0],
            source=self._parse_image("source.png") if has_source else None,
            target=self._parse_image("target.png") if has_target else None,
            generated=self._parse_perturbations("generator.npy", record.eps)[0] if record.attack.generator else None,
            frames=self._parse_perturbations("frames.npy", record.eps, stacked=True) if has_frames else (),
        )
        self._validate_run(run)
        return run

    def _validate_run(self, run: Run) -> None:
        shapes = {perturbation.shape for perturbation in (run.perturbation, run.generated, *run.frames) if perturbation}
        require(len(shapes) == 1, f"{self.name}: its perturbations differ in shape: {sorted(shapes)}.")
        if run.source is None:
            return
        require(
            torch.equal(self._parse_image("adversarial.png"), run.picture("adversarial")),
            f"{self.name}: adversarial.png is not source.png plus the perturbation.",
        )
        require(
            run.record.top("source") and run.record.top("adversarial"),
            f"{self.name}: {RECORD_FILE} has no verdicts for the source and adversarial images.",
        )

    def _read_required_file(self, file_name: str) -> bytes:
        data = self.read_file(file_name)
        if data is None:
            raise FoolscopeError(f"{self.name}: incomplete run; {file_name} is missing.")
        return data

    def _parse_record(self) -> RunMetadata:
        data = self._read_required_file(RECORD_FILE)
        require(
            len(data) <= _MAX_RECORD_MEGABYTES * 1e6,
            f"{self.name}: {RECORD_FILE} is larger than the limit of {_MAX_RECORD_MEGABYTES} MB.",
        )
        header = json.loads(data)
        require_format(self.name, header, FORMAT)
        return RunMetadata.model_validate(migrate_header(header))

    def _parse_perturbations(self, file_name: str, eps: int, *, stacked: bool = False) -> tuple[Perturbation, ...]:
        values = _decode_npy(f"{self.name}: {file_name}", self._read_required_file(file_name), stacked=stacked)
        perturbations = tuple(Perturbation(frame, eps) for frame in (values if stacked else [values]))
        require(
            all(perturbation.largest <= eps for perturbation in perturbations),
            f"{self.name}: {file_name} is over its budget of ε = {eps}.",
        )
        return perturbations

    def _parse_image(self, file_name: str) -> UInt8Image:
        with Image.open(io.BytesIO(self._read_required_file(file_name)), formats=["PNG"]) as image:
            _validate_pixel_count(f"{self.name}: {file_name}", image.width * image.height, self.max_megapixels)
            return from_pil(image.convert("RGB"))


def _encode_npy(values: torch.Tensor) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, values.cpu().numpy())
    return buffer.getvalue()


def _decode_npy(name: str, data: bytes, *, stacked: bool) -> torch.Tensor:
    """Validate the header before loading, so that a file cannot allocate more memory than its size."""
    buffer = io.BytesIO(data)
    np.lib.format.read_magic(buffer)
    shape, _, dtype = np.lib.format.read_array_header_1_0(buffer)
    is_valid_shape = len(shape) == (4 if stacked else 3) and shape[-3] == 3 and 0 < math.prod(shape) <= len(data)
    require(is_valid_shape and dtype == np.int8, f"{name} must be int8, 3×H×W; got dtype={dtype}, shape={shape}.")
    require(not stacked or shape[0] <= MAX_FRAMES, f"{name} holds more than {MAX_FRAMES} frames.")
    return torch.from_numpy(np.ascontiguousarray(np.load(io.BytesIO(data), allow_pickle=False)))
