"""Choosing the known classes and their target images (section 4.4 and appendix A of the GAKer paper)."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import torch
import torch.nn.functional as F

from foolscope.data.class_names import find_class_index
from foolscope.data.files import list_image_files
from foolscope.data.loader import load_image_batches
from foolscope.errors import require
from foolscope.models.features import FeatureExtractor


@dataclass(frozen=True, eq=False)
class ClassSamples:
    """One class of an ImageFolder. `paths` is in order of rising classification loss."""

    class_id: int
    centroid: torch.Tensor
    paths: list[Path]


def list_class_directories(root: Path) -> dict[str, list[Path]]:
    """Map the name of each subdirectory of `root` to the images under it."""
    paths = [path for path in list_image_files(root) if path.parent != root]
    require(paths, f"{root}: needs one subfolder of photos for each class.")
    return {name: list(group) for name, group in groupby(paths, lambda path: path.relative_to(root).parts[0])}


def rank_class_images(
    extractor: FeatureExtractor, directories: dict[str, list[Path]], image_count: int, warn: Callable[[str], None]
) -> Iterator[ClassSamples]:
    """Yield each class of `directories` with its `image_count` lowest-loss images.

    A directory whose name is not one of the extractor's classes gets the class with the highest mean probability.
    """
    model = extractor.model
    directory_names = {path: name for name, paths in directories.items() for path in paths}

    def iterate_outputs() -> Iterator[tuple[Path, torch.Tensor, torch.Tensor]]:
        batches = load_image_batches(list(directory_names), model.shape, model.batch_size, model.device, warn)
        for paths, images in batches:
            output = extractor.read(images)
            yield from zip(paths, output.features.cpu(), output.logits.log_softmax(1).cpu(), strict=True)

    for name, group in groupby(iterate_outputs(), lambda row: directory_names[row[0]]):
        paths, features, rows = zip(*group, strict=True)
        log_probabilities = torch.stack(rows)
        class_id = find_class_index(name, model.labels)
        if class_id is None:
            class_id = int(log_probabilities.exp().mean(0).argmax())
        order = log_probabilities[:, class_id].argsort(descending=True, stable=True)
        yield ClassSamples(class_id, torch.stack(features).mean(0), [paths[index] for index in order[:image_count]])


def select_dissimilar_classes(centroids: torch.Tensor, count: int, seed: int) -> list[int]:
    """Select `count` rows of `centroids` (N, C): a random one, then always the least similar to those selected."""
    directions = F.normalize(centroids)
    selected = [int(torch.randint(len(directions), (), generator=torch.Generator().manual_seed(seed)))]
    similarity = torch.zeros(len(directions))
    while len(selected) < min(count, len(directions)):
        similarity += directions @ directions[selected[-1]]
        similarity[selected[-1]] = torch.inf
        selected.append(int(similarity.argmin()))
    return selected
