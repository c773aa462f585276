"""The path of an attacked image through a classifier's feature space, in two dimensions."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from foolscope.data.images import UInt8Image, resize_to_fill, to_float_batch
from foolscope.data.samples import load_samples
from foolscope.errors import require
from foolscope.explain.inputs import add_target_phrase, get_source_image
from foolscope.models.classifier import Classifier
from foolscope.models.features import FeatureExtractor
from foolscope.perturbation import Perturbation
from foolscope.runs.schema import Run
from foolscope.utils.devices import exact_precision

_MIN_AXIS_LENGTH = 1e-4  # between unit feature vectors


@dataclass(frozen=True)
class FeaturePoint:
    """One image. `x` is 0 at the source and 1 at the target; `y` is in the same unit."""

    x: float
    y: float
    label: str
    """The model's label; for a sample photo, the sample's name."""


@dataclass(frozen=True)
class FeaturePath:
    """A projection of unit-length feature vectors onto two orthogonal axes."""

    path: tuple[FeaturePoint, ...]
    """The source, then each recorded frame of the attack, ending with its result."""
    target: FeaturePoint | None
    """The target photo, if the run has one."""
    samples: tuple[FeaturePoint, ...]
    explained_variance: float
    """The fraction of these points' variance that the two axes keep."""
    note: str
    """What the projection keeps, in words."""
    generator_index: int | None = None
    """The index in `path` of the generator's result, if refinement followed it."""


def compute_feature_path(run: Run, model: Classifier) -> FeaturePath:
    """Trace the attack's recorded frames through the input of the model's last linear layer.

    The first axis runs from the source to the target photo, or to the result if there is no target photo. The second
    is the first principal component of the path, sample photos and target, orthogonal to it.

    Args:
        run: A run with a source image.
        model: The feature extractor; usually the run's first model.
    """
    model = add_target_phrase(run, model)
    source = get_source_image(run)
    frames = _list_distinct_frames(run)
    samples = load_samples()
    path_images = [source, *(resize_to_fill(frame.apply(source), model.shape) for frame in frames)]
    target_images = [] if run.target is None else [run.target]
    features, labels = _extract_features(model, [*path_images, *target_images, *samples.values()])
    path_count = len(path_images)
    sample_start = path_count + len(target_images)
    labels[sample_start:] = samples
    destination = "target photo" if target_images else "result"
    offsets = features - features[0]
    axis = offsets[sample_start - 1]
    require(
        axis.norm() > _MIN_AXIS_LENGTH, f"The source and the {destination} have the same features, so there is no path."
    )
    coordinates, explained_variance = _project_features(offsets, axis)
    points = [FeaturePoint(x, y, label) for (x, y), label in zip(coordinates.tolist(), labels, strict=True)]
    note = (
        f"Across: progress from the source to the {destination}, exactly. Up: the direction of most other variation. "
        f"These two of {features.shape[1]:,} dimensions keep {explained_variance:.0%} of the points' variance, "
        "so points that look close may not be."
    )
    return FeaturePath(
        tuple(points[:path_count]),
        points[path_count] if target_images else None,
        tuple(points[sample_start:]),
        explained_variance,
        note,
        _find_generator_index(run, frames),
    )


def _list_distinct_frames(run: Run) -> list[Perturbation]:
    frames: list[Perturbation] = []
    for frame in (*run.frames, run.perturbation):
        if not frames or not torch.equal(frame.values, frames[-1].values):
            frames.append(frame)
    return frames


def _find_generator_index(run: Run, frames: Sequence[Perturbation]) -> int | None:
    for index, frame in enumerate(frames[:-1], start=1):
        if run.generated and torch.equal(frame.values, run.generated.values):
            return index
    return None


def _extract_features(model: Classifier, images: Sequence[UInt8Image]) -> tuple[torch.Tensor, list[str]]:
    """Return unit feature vectors, (N, D) on the CPU, and the top label of each image."""
    extractor = FeatureExtractor(model)
    resized = torch.stack([resize_to_fill(image, model.shape) for image in images])
    with torch.no_grad(), exact_precision(model.device):
        outputs = [extractor(to_float_batch(batch, model.device)) for batch in resized.split(model.batch_size)]
    classes = torch.cat([output.logits.argmax(1) for output in outputs]).tolist()
    return F.normalize(torch.cat([output.features for output in outputs])).cpu(), [model.labels[i] for i in classes]


def _project_features(offsets: torch.Tensor, axis: torch.Tensor) -> tuple[torch.Tensor, float]:
    """Return the coordinates, (N, 2) in units of ‖axis‖, of `offsets`, (N, D), and the fraction of variance kept."""
    first_direction = F.normalize(axis, dim=0)
    residuals = offsets - torch.outer(offsets @ first_direction, first_direction)
    second_direction = torch.linalg.svd(residuals - residuals.mean(0), full_matrices=False).Vh[0]
    coordinates = torch.stack([offsets @ first_direction, residuals @ second_direction], dim=1)
    if coordinates[:, 1].sum() < 0:  # the sign of a singular vector is arbitrary
        coordinates[:, 1].neg_()
    return coordinates / axis.norm(), float(coordinates.var(0).sum() / offsets.var(0).sum())
