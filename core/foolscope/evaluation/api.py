"""`foolscope.measure`."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from foolscope.attacks.base import Attack
from foolscope.data.samples import SAMPLE_DIRECTORY
from foolscope.errors import FoolscopeError, require
from foolscope.evaluation.config import EvaluationConfig, PerturbationUnderTest
from foolscope.evaluation.datasets import Data, create_dataset
from foolscope.evaluation.evaluator import Evaluator
from foolscope.evaluation.results import EvaluationTable
from foolscope.models.classifier import Classifier
from foolscope.perturbation import Perturbation
from foolscope.runs.model_cache import ModelCache
from foolscope.runs.schema import Run
from foolscope.transforms import DefenceSpec
from foolscope.utils.distributed import DistributedContext
from foolscope.utils.progress import get_last_item

type Measurable = Run | Attack | Perturbation


def measure(
    run: Measurable | Sequence[Measurable] | Mapping[str, Measurable],
    models: Classifier | Sequence[Classifier],
    data: Data | None = None,
    *,
    defences: Sequence[DefenceSpec] = (),
    labels: Path | str | None = None,
    surrogates: Sequence[Classifier] = (),
    seeds: Sequence[int] = (),
    targets: Path | str | None = None,
    generator: str | None = None,
) -> EvaluationTable:
    """Count how often runs and attacks succeed on each model and under each defence, beside random noise.

    Args:
        run: A `Run`, an `Attack` or a `Perturbation`; a list of them; or a dict of them by name.
        models: The classifiers to score on.
        data: A directory of images, or an iterable of (images, labels) such as a DataLoader, which is read once.
            Images are uint8, or floats in [0, 1], of shape (N, 3, H, W). A per-image run's attack is repeated on each.
            Default: the sample images, and for a per-image run its own source.
        defences: Names such as "jpeg30" or "all", or functions on a float NCHW batch in [0, 1]. Attacks do not adapt.
        labels: For a directory, a CSV file of file names and classes, if its subdirectories do not name them.
        surrogates: The classifiers that each `Attack` runs against, one at a time. Default: the first of `models`.
        seeds: Each `Attack` runs once with each of these. Default: its own seed.
        targets: A directory from which each image gets a random target image, which makes an `Attack` targeted.
            Default for `TargetAttack`: `data`.
        generator: The generator of a `TargetAttack`: a shipped name, a checkpoint, a Hub id or "none".

    Returns:
        A list of `Row` that also has `to_dataframe` and `summarize`. An unreadable file is skipped with a warning.

    Example:
        >>> table = measure([PGD(eps=4), FGSM(eps=4)], [model], loader, defences=["jpeg30"])
        >>> table.to_dataframe()
    """
    subjects = _name_subjects(run)
    attacks = {name: subject for name, subject in subjects.items() if isinstance(subject, Attack)}
    scored_models = _validate_classifiers("models", models)
    surrogate_models = _validate_classifiers("surrogates", surrogates) if surrogates else []
    if attacks and not surrogate_models:
        surrogate_models = scored_models[:1]
    config = EvaluationConfig(
        entries=[
            PerturbationUnderTest.from_run(name, subject)
            if isinstance(subject, Run)
            else PerturbationUnderTest(name, subject)
            for name, subject in subjects.items()
            if not isinstance(subject, Attack)
        ],
        attacks=attacks,
        surrogates=[[model.name] for model in surrogate_models],
        seeds=seeds,
        targets=Path(targets) if targets else None,
        models=[model.name for model in scored_models],
        defences=defences,
        generator=generator,
    )
    cache = ModelCache.from_models([*scored_models, *surrogate_models])
    dataset = create_dataset(
        SAMPLE_DIRECTORY if data is None else data,
        DistributedContext(cache.device),
        Path(labels) if labels else None,
        scored_models[0].resizer or "fill",
    )
    evaluator = Evaluator(config, cache, dataset, use_own_sources=data is None)
    get_last_item(evaluator.iterate_events())
    for message in evaluator.warnings:
        warnings.warn(message, stacklevel=2)
    require(evaluator.image_count, f"{data if isinstance(data, str | Path) else 'data'}: holds no readable image.")
    return evaluator.get_rows()


def _name_subjects(run: object) -> dict[str, Measurable]:
    """Return the argument `run` of `measure` by name. A repeated name gets a number."""
    if isinstance(run, Mapping):
        return {str(name): _validate_subject(subject) for name, subject in run.items()}
    subjects: dict[str, Measurable] = {}
    for subject in map(_validate_subject, run if isinstance(run, list | tuple) else [run]):
        title = subject.title if isinstance(subject, Attack) else "run"
        candidates = (title, *(f"{title} {number}" for number in range(2, len(subjects) + 2)))
        subjects[next(name for name in candidates if name not in subjects)] = subject
    return subjects


def _validate_subject(subject: object) -> Measurable:
    if isinstance(subject, Run | Attack | Perturbation):
        return subject
    raise FoolscopeError(f"run must be a Run, an instance of Attack, or a list of them; got {subject!r:.60}.")


def _validate_classifiers(name: str, value: object) -> list[Classifier]:
    models: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
    require(
        models and all(isinstance(model, Classifier) for model in models),
        f"{name} must be a list of Classifier, from load_classifier or Classifier.from_module; "
        f"got [{', '.join(type(model).__name__ for model in models)}].",
    )
    return models
