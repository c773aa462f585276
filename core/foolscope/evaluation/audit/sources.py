"""The images and labels of an audit, from a directory or an iterable. No label is dropped without a reason."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from foolscope.constants import Crop
from foolscope.data.class_names import find_class_index
from foolscope.data.files import list_image_files
from foolscope.data.images import Resizer, Shape, UInt8Image, get_image_shape, read_image_shape, resize_to_fill
from foolscope.data.labels import LabelCandidates, read_label_candidates, read_label_sets, resolve_label
from foolscope.data.loader import load_image_batches
from foolscope.errors import FoolscopeError, require
from foolscope.evaluation.audit.auditor import Batch, TrueClasses
from foolscope.evaluation.datasets import convert_batch
from foolscope.models.classifier import Classifier
from foolscope.utils.paths import get_file_signature

_SHAPE_SAMPLE_COUNT = 16
_MAX_NATIVE_SIDE = 512
_MAX_LISTED_NAMES = 5


def get_audit_batch_size(model: Classifier) -> int:
    """Return the number of images to attack together. Broken images drop out, so it exceeds the model's own."""
    return 4 * model.batch_size


def find_common_shape(directory: Path) -> Shape | None:
    """Return the shape that the images under `directory` share, if they look resized for a model already."""
    paths = list_image_files(directory)
    shapes = set()
    for path in paths[:: max(1, len(paths) // _SHAPE_SAMPLE_COUNT)]:
        with suppress(FoolscopeError):
            shapes.add(read_image_shape(path))
    return shapes.pop() if len(shapes) == 1 and max(max(shapes)) <= _MAX_NATIVE_SIDE else None


class DirectorySource:
    """The image files under `directory`, labelled by their directories or by `label_file`.

    Args:
        directory: Holds images at any depth.
        model: The model whose classes the labels must name.
        label_file: A file of file names and classes.
        first_index: The number that stands for the first class in numeric labels.
        unlabelled: Ignore all labels.

    Attributes:
        model: `model`, with the directories' names as its labels if it had only indices.
        labelled: Whether any label is used.
        classes: The true classes of each image to audit.
        problems: Why the labels make the audit inconclusive.
        notes: How labels were interpreted, where that is not obvious.
    """

    def __init__(
        self, directory: Path, model: Classifier, label_file: Path | None, first_index: int, unlabelled: bool
    ) -> None:
        self.directory = directory
        self.model = model
        self.problems: list[str] = []
        self.notes: list[str] = []
        self.digests: dict[str, str] = {}
        self._first_index = first_index
        paths = list_image_files(directory)
        self.classes: dict[Path, TrueClasses] = {}
        if not unlabelled:
            self._read_classes(paths, label_file)
        self.labelled = bool(self.classes)
        if not self.labelled:
            self.classes = dict.fromkeys(paths, -1)

    @property
    def identity(self) -> object:
        """A value that changes with any file or label."""
        return [(get_file_signature(path), classes) for path, classes in self.classes.items()]

    def get_name(self, path: Path) -> str:
        """Return the name of the image at `path` in reports: relative, and valid text even if the path is not."""
        return path.relative_to(self.directory).as_posix().encode(errors="backslashreplace").decode()

    def iterate_batches(self, paths: Sequence[Path], skipped: list[str]) -> Iterator[Batch]:
        """Yield the readable files among `paths`, and add a message to `skipped` for each of the others."""

        def record_skipped(message: str) -> None:
            skipped.append(message.replace(f"{self.directory / '_'}"[:-1], "", 1))

        model = self.model
        batch_size = get_audit_batch_size(model)
        crop: Crop | Resizer = model.resizer or "fill"
        for batch_paths, images in load_image_batches(
            paths, model.shape, batch_size, model.device, record_skipped, crop
        ):
            names = [self.get_name(path) for path in batch_paths]
            self.digests.clear()
            self.digests.update(zip(names, (_compute_digest(path.read_bytes()) for path in batch_paths), strict=True))
            yield names, [self.classes[path] for path in batch_paths], images

    def _read_classes(self, paths: list[Path], label_file: Path | None) -> None:
        unknown_names: dict[Path, str] = {}
        if label_file and self.model.multi_label:
            for path, names in read_label_sets(self.directory, paths, label_file, self.model.labels).items():
                indices = {name: find_class_index(name, self.model.labels, self._first_index) for name in names}
                if None in indices.values():
                    unknown_names[path] = next(name for name, index in indices.items() if index is None)
                else:
                    self.classes[path] = tuple(index for index in indices.values() if index is not None)
        else:
            candidates = read_label_candidates(self.directory, paths, label_file)
            if not label_file:
                self._name_indexed_classes(paths)
            for path, candidate_names in candidates.items():
                index = resolve_label(candidate_names, self.model.labels, self._first_index)
                if index >= 0:
                    self.classes[path] = index
                elif label_file and candidate_names:
                    unknown_names[path] = candidate_names[0]
                elif not label_file and path.parent != self.directory:
                    unknown_names[path] = self.get_name(path.parent)
            if not label_file:
                self._note_inherited_labels(candidates)
        # Stray files such as videos would be skipped anyway, so they need no label.
        unlabelled_paths = [path for path in paths if path not in self.classes and _is_image(path)]
        if unlabelled_paths:
            self._describe_unlabelled_images(unlabelled_paths, unknown_names, label_file)

    def _name_indexed_classes(self, paths: list[Path]) -> None:
        """Give a model without class names those of the directories, in the order of torchvision's ImageFolder."""
        labels = self.model.labels
        names = sorted({parts[0] for path in paths if len(parts := path.relative_to(self.directory).parts) > 1})
        has_only_indices = labels == tuple(map(str, range(len(labels))))
        if has_only_indices and len(names) == len(labels) and not any(name.isdecimal() for name in names):
            self.model = replace(self.model, labels=tuple(names))
            self.notes.append(
                "The model names no classes, so they are the directories in sorted order, as in ImageFolder: "
                f"{_format_names(names)}."
            )

    def _note_inherited_labels(self, candidates: dict[Path, LabelCandidates]) -> None:
        directories = {
            path.parent: index
            for path, index in self.classes.items()
            if isinstance(index, int) and resolve_label(candidates[path][:1], self.model.labels, self._first_index) < 0
        }
        if directories:
            names = [f"{self.get_name(path)} → {self.model.labels[index]}" for path, index in directories.items()]
            self.notes.append(f"Directories that name no class took a parent's label: {_format_names(names)}.")

    def _describe_unlabelled_images(
        self, paths: list[Path], unknown_names: dict[Path, str], label_file: Path | None
    ) -> None:
        if self.classes:
            sentences = [f"Photos with no label that the model knows were left out: {len(paths)}."]
        else:
            sentences = ["No photo has a label that the model knows; to measure consistency, set unlabelled."]
        names = list(Counter(unknown_names[path] for path in paths if path in unknown_names))
        if names:
            sentences.append(f"These name none of its classes: {_format_names(names)}.")
        if other_paths := [self.get_name(path) for path in paths if path not in unknown_names]:
            location = f"{label_file.name} does not label" if label_file else "No class directory holds"
            sentences.append(f"{location} {_format_names(other_paths)}.")
        if not self._first_index and str(len(self.model.labels)) in {name.lstrip("0") for name in names}:
            sentences.append("The labels seem to be counted from 1; set first_index to 1 (--first-index).")
        self.problems.append(" ".join(sentences))


class IterableSource:
    """Batches of images, or of (images, labels), such as a DataLoader's. They are read once.

    Attributes:
        shape: The height and width of the first image.
        size: The number of images, or 0 if it is unknown.
        has_labels: Whether the first batch has labels.
    """

    def __init__(self, data: Iterable[Any]) -> None:
        is_one_batch = isinstance(data, torch.Tensor) or (
            isinstance(data, tuple) and len(data) == 2 and isinstance(data[0], torch.Tensor)
        )
        require(
            isinstance(data, Iterable) or hasattr(data, "__getitem__"),
            f"data must be a directory or an iterable of (images, labels); got {type(data).__name__}.",
        )
        dataset = getattr(data, "dataset", None)
        self.size = len(dataset) if isinstance(dataset, Sized) else 0
        self.digests: dict[str, str] = {}
        self.unlabelled_count = 0
        batches = map(_convert_labelled_batch, [data] if is_one_batch else data)
        first_batch = next((batch for batch in batches if len(batch[0])), None)
        if first_batch is None:
            raise FoolscopeError("data holds no images.")
        self.shape = get_image_shape(first_batch[0])
        self.has_labels = any(classes != -1 for classes in first_batch[1])
        self._batches = chain([first_batch], batches)

    def iterate_batches(self, model: Classifier, labelled: bool, first_index: int) -> Iterator[Batch]:
        """Yield batches of `get_audit_batch_size(model)`, in which each image is named by its index."""
        pending: list[tuple[str, TrueClasses, UInt8Image]] = []
        samples = (sample for images, classes in self._batches for sample in zip(images, classes, strict=True))
        for index, (image, classes) in enumerate(samples):
            if labelled and classes == -1:
                self.unlabelled_count += 1
                continue
            self.digests[str(index)] = _compute_digest(image.contiguous().numpy().tobytes())
            classes = _validate_classes(classes, model, first_index) if labelled else -1
            pending.append((str(index), classes, resize_to_fill(image, model.shape)))
            if len(pending) == get_audit_batch_size(model):
                yield _collate_samples(pending)
                pending.clear()
                self.digests.clear()
        if pending:
            yield _collate_samples(pending)


def _convert_labelled_batch(batch: Any) -> tuple[UInt8Image, Sequence[TrueClasses]]:
    """Extend `convert_batch` to multi-hot labels, (N, classes)."""
    labels = batch[1] if isinstance(batch, tuple | list) and len(batch) > 1 else None
    if not (isinstance(labels, torch.Tensor) and labels.dim() == 2 and labels.shape[1] > 1):
        return convert_batch(batch)
    images, _ = convert_batch(batch[0])
    require(
        len(labels) == len(images) and bool(((labels == 0) | (labels == 1)).all()),
        f"data: labels of shape {tuple(labels.shape)} must hold one row of 0s and 1s for each image.",
    )
    return images, [tuple(row.nonzero()[:, 0].tolist()) for row in labels]


def _validate_classes(classes: TrueClasses, model: Classifier, first_index: int) -> TrueClasses:
    indices = (classes - first_index,) if isinstance(classes, int) else classes
    require(
        all(0 <= index < len(model.labels) for index in indices),
        f"data: labels must be class indices from {first_index} to {len(model.labels) - 1 + first_index}; "
        f"got {classes}. If they are counted from 1, set first_index=1.",
    )
    if model.multi_label:
        return indices
    require(len(indices) == 1, f"data: an image has {len(indices)} labels; load the model with multi_label=True.")
    return indices[0]


def _collate_samples(samples: list[tuple[str, TrueClasses, UInt8Image]]) -> Batch:
    names, classes, images = zip(*samples, strict=True)
    return names, classes, torch.stack(images)


def _compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _is_image(path: Path) -> bool:
    try:
        read_image_shape(path)
    except FoolscopeError:
        return False
    return True


def _format_names(names: Sequence[str]) -> str:
    listed = ", ".join(name[:80] for name in names[:_MAX_LISTED_NAMES])
    return listed if len(names) <= _MAX_LISTED_NAMES else f"{listed} and {len(names) - _MAX_LISTED_NAMES} more"
