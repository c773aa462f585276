"""The targets of a targeted evaluation: a run's own, or one drawn for each image from a directory."""

import random
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from foolscope.data.class_names import find_class_index
from foolscope.data.images import UInt8Image, load_photo, read_megapixels
from foolscope.data.labels import resolve_label
from foolscope.errors import FoolscopeError, require
from foolscope.evaluation.datasets import DirectoryDataset
from foolscope.evaluation.results import TargetClasses
from foolscope.models.classifier import Classifier
from foolscope.runs.schema import Run
from foolscope.utils.paths import get_file_signature
from foolscope.vlm.nouns import Label


@dataclass(frozen=True, eq=False)
class TargetClass:
    """A target as the attack knew it, which each scored model maps to a class of its own."""

    label: Label | None
    """The first surrogate's class."""
    image: UInt8Image | None = None
    phrase: str = ""
    """The user's own name for it."""

    @classmethod
    def from_run(cls, run: Run) -> Self | None:
        """Return the target of `run`, or None if it is untargeted."""
        attack = run.record.attack
        if not (attack.target or attack.target_name):
            return None
        label = Label(attack.target.label, attack.target.class_id) if attack.target else None
        return cls(label, run.target, attack.target_name)

    @property
    def question_label(self) -> Label:
        """What a vision-language model is asked about."""
        return self.label if self.label and self.phrase in ("", self.label.text) else Label(self.phrase)

    def find_class_index(self, model: Classifier) -> int | None:
        """Return `model`'s class for the phrase, else for the label, else for the image; None if it has none."""
        index = find_class_index(self.phrase, model.labels) if self.phrase else None
        if index is None and self.label and self.label.text in model.labels:
            index = model.labels.index(self.label.text)
        if index is None and self.image is not None:
            index = int(model.compute_logits(self.image).argmax())
        return index


class TargetSampler:
    """Draws target images from `dataset`, uniformly over `model`'s classes and then over a class's images.

    An image's class is its label or, without one, `model`'s prediction. Files that are not images are ignored.
    """

    def __init__(self, dataset: DirectoryDataset, model: Classifier) -> None:
        self._model = model
        self._crop = dataset.crop
        self._paths_by_class: defaultdict[int, list[Path]] = defaultdict(list)
        for path, names in dataset.labels.items():
            class_index = resolve_label(names, model.labels)
            try:
                read_megapixels(path)
                if class_index < 0:
                    class_index = int(model.compute_logits(self._load_image(path)).argmax())
            except FoolscopeError:
                continue
            self._paths_by_class[class_index].append(path)
        require(self._paths_by_class, f"{dataset.directory}: holds no readable target image.")

    @property
    def identity(self) -> object:
        """A value that changes with any target file or its class."""
        return [(index, [*map(get_file_signature, paths)]) for index, paths in self._paths_by_class.items()]

    def group_classes(self, known_classes: Collection[int] | None) -> dict[TargetClasses, list[int]]:
        """Return the class indices that have images, as "known" and "unknown" groups, or as one group for None."""
        classes = sorted(self._paths_by_class)
        if known_classes is None:
            return {"": classes}
        groups: dict[TargetClasses, list[int]] = {
            "known": [index for index in classes if index in known_classes],
            "unknown": [index for index in classes if index not in known_classes],
        }
        return {name: members for name, members in groups.items() if members}

    def draw_targets(
        self, classes: Sequence[int], image_indices: Sequence[int], true_classes: Sequence[int], seed: int
    ) -> tuple[UInt8Image, list[int]]:
        """Return one uint8 target image, (N, 3, H, W), and its class for each source image.

        A draw depends only on `seed` and the source's index in the dataset, so batching, sharding and resuming do not
        change it. It is never of the source's true class, unless `classes` holds no other.
        """
        images = []
        drawn_classes = []
        for image_index, true_class in zip(image_indices, true_classes, strict=True):
            rng = random.Random(f"{seed}/{image_index}")
            class_index = rng.choice([index for index in classes if index != true_class] or classes)
            images.append(self._load_image(rng.choice(self._paths_by_class[class_index])))
            drawn_classes.append(class_index)
        return torch.stack(images), drawn_classes

    def _load_image(self, path: Path) -> UInt8Image:
        return load_photo(path, size=self._model.shape, crop=self._crop)
