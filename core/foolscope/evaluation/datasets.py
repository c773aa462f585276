"""The images of an evaluation, streamed in batches from a directory, a tensor or an iterable."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from foolscope.constants import Crop
from foolscope.data.files import list_image_files
from foolscope.data.images import Resizer, Shape, UInt8Image, resize_to_fill
from foolscope.data.labels import LabelCandidates, read_label_candidates, resolve_label
from foolscope.data.loader import load_image_batches
from foolscope.errors import FoolscopeError, require
from foolscope.models.classifier import Classifier
from foolscope.utils.distributed import DistributedContext
from foolscope.utils.paths import get_file_signature

type Data = Path | str | Iterable[Any]
"""A directory of images, or an iterable of (images, labels) batches such as a DataLoader."""
type TrueLabel = LabelCandidates | int
"""Names that may be an image's class, or its class index. () and −1 mean unlabelled."""


@dataclass(frozen=True, eq=False)
class ImageBatch:
    """N images, as a uint8 NCHW tensor for each requested shape, with their labels and indices in the dataset."""

    images: dict[Shape, UInt8Image]
    labels: Sequence[TrueLabel]
    indices: Sequence[int]

    def resolve_labels(self, model: Classifier) -> torch.Tensor:
        """Return the index of each image's true class among `model.labels`, or −1, as int64 of shape (N,)."""
        indices = [label if isinstance(label, int) else resolve_label(label, model.labels) for label in self.labels]
        require(
            max(indices) < len(model.labels),
            f"data: labels must be class indices below {len(model.labels)} for {model.name}; got {max(indices)}.",
        )
        return torch.tensor(indices)


class Dataset(ABC):
    """A source of images that is read once, in order.

    Attributes:
        size: The number of images, or 0 if it is unknown.
        skipped: One message for each file that could not be read so far.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.skipped: set[str] = set()

    @abstractmethod
    def iterate_batches(self, shapes: Sequence[Shape], batch_size: int) -> Iterator[ImageBatch]:
        """Yield at most `batch_size` images at a time, cropped and resized to each of `shapes`."""


class DirectoryDataset(Dataset):
    """The image files at any depth under `directory`; under torchrun, this process's shard of them.

    Args:
        directory: Subdirectories that are named after classes give the labels.
        label_file: A CSV file of file names and classes, which gives them instead.
        crop: How an image is fitted to a shape.
        distributed: The process and its device, which decides the number of decoding threads.

    Attributes:
        start_index: Images with a lower index are not read; set it to resume.
    """

    def __init__(
        self,
        directory: Path,
        distributed: DistributedContext,
        label_file: Path | None = None,
        crop: Crop | Resizer = "fill",
    ) -> None:
        self.directory = directory
        self.crop = crop
        self.labels = read_label_candidates(directory, list_image_files(directory), label_file)
        self.start_index = 0
        self._device = distributed.device
        self._indices = {path: index for index, path in distributed.get_shard(list(enumerate(self.labels)))}
        super().__init__(len(self._indices))

    @property
    def identity(self) -> object:
        """A value that changes with any file, label or the crop."""
        return self.crop, [(get_file_signature(path), label) for path, label in self.labels.items()]

    def iterate_batches(self, shapes: Sequence[Shape], batch_size: int) -> Iterator[ImageBatch]:
        paths = [path for path, index in self._indices.items() if index >= self.start_index]
        streams = [
            load_image_batches(paths, shape, batch_size, self._device, self.skipped.add, self.crop) for shape in shapes
        ]
        for loaded in zip(*streams, strict=True):
            batch_paths = loaded[0][0]
            yield ImageBatch(
                {shape: images for shape, (_, images) in zip(shapes, loaded, strict=True)},
                [self.labels[path] for path in batch_paths],
                [self._indices[path] for path in batch_paths],
            )


class IterableDataset(Dataset):
    """Batches of images, or of (images, labels), in the forms that `convert_batch` accepts."""

    def __init__(self, batches: Iterable[Any]) -> None:
        samples = getattr(batches, "dataset", None)
        super().__init__(len(samples) if isinstance(samples, Sized) else 0)
        self._batches = batches

    def iterate_batches(self, shapes: Sequence[Shape], batch_size: int) -> Iterator[ImageBatch]:
        first_index = 0
        for images, labels in map(convert_batch, self._batches):
            indices = range(first_index, first_index + len(images))
            for start in range(0, len(images), batch_size):
                rows = slice(start, start + batch_size)
                resized = {shape: resize_to_fill(images[rows], shape) for shape in shapes}
                yield ImageBatch(resized, labels[rows], indices[rows])
            first_index = indices.stop


class TensorDataset(IterableDataset):
    """Unlabelled uint8 `images` of shape (N, 3, H, W), in batches small enough to report progress often."""

    def __init__(self, images: UInt8Image, batch_size: int = 4) -> None:
        super().__init__(images.split(batch_size))
        self.size = len(images)


def create_dataset(
    data: Data, distributed: DistributedContext, label_file: Path | None = None, crop: Crop | Resizer = "fill"
) -> Dataset:
    """Return the dataset for a directory or an iterable. See `DirectoryDataset` for the other arguments."""
    if isinstance(data, str | PathLike):
        return DirectoryDataset(Path(data), distributed, label_file, crop)
    require(label_file is None, "labels applies only when data is a directory; an iterable yields its own labels.")
    require(
        isinstance(data, Iterable) or hasattr(data, "__getitem__"),
        f"data must be a directory or an iterable of (images, labels); got {type(data).__name__}.",
    )
    return IterableDataset([data] if _is_single_batch(data) else data)


def _is_single_batch(data: object) -> bool:
    if isinstance(data, tuple) and len(data) == 2:
        return isinstance(data[0], torch.Tensor) and torch.as_tensor(data[1]).dim() == 1
    return isinstance(data, torch.Tensor)


def convert_batch(batch: Any) -> tuple[UInt8Image, list[int]]:
    """Validate one item of a user's iterable, and return its uint8 NCHW images and class indices on the CPU.

    Args:
        batch: `images` or `(images, labels)`. Images are uint8, or floats in [0, 1], which are rounded to 8 bits; their
            shape is (N, C, H, W) or (C, H, W), with 1 or 3 channels. Labels are N integers; without them, all are −1.
    """
    images, *rest = batch if isinstance(batch, tuple | list) and batch else (batch,)
    converted = _convert_images(images)
    if not rest or rest[0] is None:
        return converted, [-1] * len(converted)
    expectation = f"data: labels must be {len(converted)} integer class indices, one for each image"
    try:
        labels = torch.as_tensor(rest[0])
    except (TypeError, ValueError, RuntimeError):
        raise FoolscopeError(f"{expectation}; got {rest[0]!r:.60}.") from None
    require(
        labels.numel() == len(converted) and not labels.is_floating_point(),
        f"{expectation}; got dtype={labels.dtype}, shape={tuple(labels.shape)}.",
    )
    return converted, labels.flatten().long().tolist()


def _convert_images(images: object) -> UInt8Image:
    if not isinstance(images, torch.Tensor):
        raise FoolscopeError(f"data must yield (images, labels) with images as a tensor; got {type(images).__name__}.")
    batch = images.detach().cpu()
    if batch.dim() == 3:
        batch = batch[None]
    require(
        batch.dim() == 4 and batch.shape[1] in (1, 3) and (batch.is_floating_point() or batch.dtype == torch.uint8),
        "data: images must be float or uint8, of shape (N, 3, H, W); "
        f"got dtype={images.dtype}, shape={tuple(images.shape)}.",
    )
    if batch.is_floating_point() and len(batch):
        batch = (batch.float() * 255).round()
        low, high = (float(value) for value in batch.aminmax())
        require(
            low >= 0 and high <= 255,
            f"data: float images must be in [0, 1], without normalization; got {low / 255:.3g} to {high / 255:.3g}.",
        )
    return batch.to(torch.uint8).expand(-1, 3, -1, -1)
