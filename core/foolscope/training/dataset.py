"""Training data. Each batch is a function of its step, which makes resuming exact."""

import hashlib
import random
import signal
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path

import torch
import torch.nn.functional as F
from pydantic import BaseModel
from torch.utils.data import DataLoader, Dataset

from foolscope.data.class_names import find_class_index, require_class_index
from foolscope.data.files import list_image_files
from foolscope.data.images import Shape, UInt8Image, load_photo
from foolscope.data.loader import get_worker_count
from foolscope.errors import FoolscopeError, require
from foolscope.models.classifier import Classifier
from foolscope.models.features import FeatureExtractor
from foolscope.training.class_selection import (
    ClassSamples,
    list_class_directories,
    rank_class_images,
    select_dissimilar_classes,
)
from foolscope.training.config import TrainingConfig
from foolscope.utils.distributed import DistributedContext
from foolscope.utils.progress import ProgressEvent

VALIDATION_COUNT = 32
_UNKNOWN_TARGET_CANDIDATES = 10  # appendix A draws an unknown class's target from its ten lowest-loss images
_MAX_LOAD_ATTEMPTS = 100

TrainingBatch = tuple[UInt8Image, UInt8Image, torch.Tensor]
"""Source images, target images and target classes."""


class TargetSplit(BaseModel):
    """Each class's target images. Those of a known class are in order of rising loss."""

    known: dict[int, list[Path]]
    unknown: dict[int, list[Path]]


def compute_dataset_digest(config: TrainingConfig) -> str:
    """Hash the paths of the run's images: the result changes when one is added, removed or renamed."""
    directories = sorted({config.folder, config.sources})
    names = (str(path) for directory in directories for path in list_image_files(directory))
    return hashlib.sha256("\n".join(names).encode(errors="replace")).hexdigest()


def choose_targets(
    config: TrainingConfig, extractor: FeatureExtractor, distributed: DistributedContext, warn: Callable[[str], None]
) -> Generator[ProgressEvent, None, TargetSplit]:
    """Rank the images of `config.folder`, each process its shard, and split the classes into known and unknown."""
    model = extractor.model
    rng = random.Random(config.seed)
    directories = list_class_directories(config.folder)
    known = {require_class_index(name, model.labels, model.title) for name in config.classes}
    if known:  # of the other classes, only enough for validation need to be read
        others = [name for name in directories if find_class_index(name, model.labels) not in {*known, None}]
        skipped = set(rng.sample(others, max(0, len(others) - VALIDATION_COUNT)))
        directories = {name: paths for name, paths in directories.items() if name not in skipped}
    shard = dict(distributed.get_shard(list(directories.items())))
    ranked = []
    for samples in rank_class_images(extractor, shard, config.recipe.per_class, warn):
        ranked.append(samples)
        yield ProgressEvent("Reading classes", len(ranked), len(shard))

    by_class: dict[int, ClassSamples] = {}
    for samples in sorted(chain(*distributed.gather(ranked)), key=lambda samples: samples.paths[0]):
        by_class.setdefault(samples.class_id, samples)
    require(by_class, f"{config.folder}: holds no readable photo.")
    missing = [model.labels[class_id] for class_id in known - by_class.keys()]
    require(not missing, f"{config.folder}: has no photos of {', '.join(missing)}.")
    classes = list(by_class)
    if not known:
        centroids = torch.stack([samples.centroid for samples in by_class.values()])
        known = {classes[index] for index in select_dissimilar_classes(centroids, config.recipe.known, config.seed)}
    unknown = [class_id for class_id in classes if class_id not in known]
    return TargetSplit(
        known={class_id: by_class[class_id].paths for class_id in classes if class_id in known},
        unknown={
            class_id: [rng.choice(by_class[class_id].paths[:_UNKNOWN_TARGET_CANDIDATES])]
            for class_id in rng.sample(unknown, min(VALIDATION_COUNT, len(unknown)))
        },
    )


def split_sources(config: TrainingConfig) -> tuple[list[Path], list[Path]]:
    """Split the images of `config.sources` into those for training and those for validation."""
    paths = list_image_files(config.sources)
    require(len(paths) > 1, f"{config.sources}: training needs at least two source photos.")
    random.Random(config.seed).shuffle(paths)
    validation_count = min(VALIDATION_COUNT, max(1, len(paths) // 10))
    return paths[validation_count:], paths[:validation_count]


class TrainingDataset(Dataset):
    """Maps a step to this process's `TrainingBatch`, randomly cropped and flipped."""

    def __init__(
        self,
        config: TrainingConfig,
        sources: list[Path],
        targets: TargetSplit,
        model: Classifier,
        distributed: DistributedContext,
    ) -> None:
        self.config = config
        self.sources = sources
        self.known = list(targets.known.items())
        self.distributed = distributed
        self.shape = model.shape
        self.scales = config.recipe.crops if model.takes_crops else (1,)

    def __getitem__(self, step: int) -> TrainingBatch:
        recipe = self.config.recipe
        first_sample = step * recipe.batch
        scale = self.scales[first_sample * len(self.scales) // recipe.samples]
        sources = []
        targets = []
        classes = []
        for sample in self.distributed.get_shard(list(range(first_sample, first_sample + recipe.batch))):
            rng = random.Random(f"{self.config.seed} {sample}")
            class_id, paths = rng.choice(self.known)
            targets.append(self._sample_image(paths, scale, rng))
            sources.append(self._sample_image(self.sources, scale, rng, excluded_directory=paths[0].parent))
            classes.append(class_id)
        return torch.stack(sources), torch.stack(targets), torch.tensor(classes)

    def _sample_image(
        self, paths: list[Path], scale: float, rng: random.Random, excluded_directory: Path | None = None
    ) -> UInt8Image:
        """A source from the target's own class directory gives no training signal, so that one is avoided."""
        for attempt in range(_MAX_LOAD_ATTEMPTS):
            path = rng.choice(paths)
            with suppress(FoolscopeError):  # one bad file must not end a long run
                if path.parent != excluded_directory or attempt > _MAX_LOAD_ATTEMPTS / 2:
                    return _crop_randomly(load_photo(path, size=self.shape), self.shape, scale, rng)
        raise FoolscopeError(f"{paths[0].parent}: its photos cannot be read.")

    def create_loader(self, steps: range) -> Iterable[TrainingBatch]:
        """Create a loader of the batches of `steps`, in order."""
        worker_count = get_worker_count(self.distributed.device)
        return DataLoader(
            self,
            batch_size=None,
            sampler=steps,
            num_workers=worker_count,
            pin_memory=worker_count > 0,
            worker_init_fn=_ignore_interrupts,
        )


def _ignore_interrupts(_worker_id: int) -> None:
    """Ctrl-C reaches every process of the group, and the workers must outlive it until the last save."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _crop_randomly(image: UInt8Image, shape: Shape, scale: float, rng: random.Random) -> UInt8Image:
    """Crop near the centre, where the object is. At a small `scale`, the crop covers more than its output size."""
    fraction = min(1, scale * rng.uniform(0.85, 1.6))
    height, width = (round(side * fraction) for side in shape)
    top, left = (round(rng.triangular(0, 1) * margin) for margin in (shape[0] - height, shape[1] - width))
    crop = image[None, :, top : top + height, left : left + width]
    crop = F.interpolate(crop, [round(side * scale) for side in shape], mode="bilinear", antialias=True)[0]
    return crop.flip(2) if rng.random() < 0.5 else crop
