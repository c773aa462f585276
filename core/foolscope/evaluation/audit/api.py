"""The audit of one model, for Python and the command line."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from foolscope.attacks.audit.adaptive import DEFAULT_QUERIES
from foolscope.attacks.base import Attack
from foolscope.constants import require_integer
from foolscope.errors import require
from foolscope.evaluation.audit.auditor import AuditOptions, Auditor, convert_eps_values
from foolscope.evaluation.audit.baseline import compare_with_baseline, read_baseline
from foolscope.evaluation.audit.findings import Findings, SampleResult
from foolscope.evaluation.audit.sources import DirectorySource, IterableSource, find_common_shape
from foolscope.evaluation.store import ResumeStore
from foolscope.models.classifier import Classifier
from foolscope.models.user_code import wrap_bare_model
from foolscope.transforms import DefenceSpec
from foolscope.utils.distributed import DistributedContext
from foolscope.utils.progress import ProgressEvent

type AuditedModel = Classifier | nn.Module | Callable[[torch.Tensor], Any]


class AuditJob:
    """One audit, with its arguments validated. `audit` describes them.

    Consume `iterate_events`, read `findings`, save them, and only then call `discard_resume_state`.
    """

    def __init__(
        self,
        model: AuditedModel,
        data: Path | str | Iterable[Any],
        eps: Sequence[float] | float,
        options: AuditOptions,
        *,
        labels: Path | str | None = None,
        unlabelled: bool = False,
        first_index: int = 0,
        baseline: Findings | Path | str | None = None,
    ) -> None:
        eps_values = convert_eps_values(eps)
        require_integer("first_index", first_index, -1, 1)
        require(not (labels and unlabelled), "Give labels or unlabelled, not both.")
        self._baseline = None if baseline is None else read_baseline(baseline, eps_values)
        self._first_index = first_index
        self._source: DirectorySource | IterableSource
        if isinstance(data, str | PathLike):
            directory = Path(data)
            if not isinstance(model, Classifier):
                model = wrap_bare_model(model, _get_model_name(model), find_common_shape(directory))
            label_file = Path(labels) if labels else None
            self._source = source = DirectorySource(directory, model, label_file, first_index, unlabelled)
            self._auditor = Auditor(source.model, eps_values, labelled=source.labelled, options=options)
            self.findings.data_problems += source.problems
            self.findings.notes += source.notes
        else:
            require(labels is None, "labels applies only when data is a directory.")
            self._source = IterableSource(data)
            if not isinstance(model, Classifier):
                model = wrap_bare_model(model, _get_model_name(model), self._source.shape)
            labelled = self._source.has_labels and not unlabelled
            self._auditor = Auditor(model, eps_values, labelled=labelled, options=options)
            if not labelled and not unlabelled:
                self.findings.data_problems.append("data has no labels; to measure consistency, set unlabelled.")

    @property
    def findings(self) -> Findings:
        return self._auditor.findings

    def iterate_events(self, distributed: DistributedContext | None = None) -> Iterator[ProgressEvent]:
        """Run the audit. Under torchrun, each process takes a shard of a directory, and all get the whole result."""
        if isinstance(self._source, DirectorySource):
            yield from self._audit_directory(
                self._source, distributed or DistributedContext(self._auditor.model.device)
            )
        else:
            yield from self._audit_iterable(self._source)
        if self._baseline:
            compare_with_baseline(self.findings, self._baseline)

    def discard_resume_state(self) -> None:
        """Delete what was cached for resuming."""
        if self._auditor.store:
            self._auditor.store.discard()

    def _audit_iterable(self, source: IterableSource) -> Iterator[ProgressEvent]:
        batches = source.iterate_batches(self._auditor.model, self.findings.labelled, self._first_index)
        yield from self._auditor.run(batches, source.size, digests=source.digests)
        if source.unlabelled_count:
            self.findings.data_problems.append(f"Images with the label -1 were left out: {source.unlabelled_count}.")

    def _audit_directory(self, source: DirectorySource, distributed: DistributedContext) -> Iterator[ProgressEvent]:
        auditor = self._auditor
        findings = self.findings
        pending = {source.get_name(path): path for path in distributed.get_shard(list(source.classes))}
        options = auditor.options
        if not options.attacks and not callable(options.defence):  # a user's code may have changed since
            auditor.store = ResumeStore("audits", (auditor.compute_identity(), source.identity), distributed.rank)
            for sample in auditor.store.read_records(SampleResult):
                if pending.pop(sample.photo, None):
                    findings.samples.append(sample)
        batches = source.iterate_batches(list(pending.values()), findings.skipped)
        yield from auditor.run(batches, len(pending), distributed, source.digests)
        for rank, shard in enumerate(distributed.gather(findings)):
            if rank != distributed.rank:
                findings.merge(shard)
        order = {source.get_name(path): index for index, path in enumerate(source.classes)}
        findings.samples.sort(key=lambda sample: order[sample.photo])
        if not findings.samples:
            self.discard_resume_state()
        require(findings.samples, f"{source.directory}: holds no readable photo.")


def _get_model_name(model: object) -> str:
    return getattr(model, "__name__", type(model).__name__)


def audit(
    model: AuditedModel,
    folder: Path | str | Iterable[Any] | None = None,
    eps: Sequence[float] | float = (),
    *,
    data: Path | str | Iterable[Any] | None = None,
    labels: Path | str | None = None,
    seed: int = 0,
    defence: DefenceSpec | None = None,
    attacks: Sequence[Attack] = (),
    surrogates: Sequence[Classifier] = (),
    queries: int = DEFAULT_QUERIES,
    unlabelled: bool = False,
    first_index: int = 0,
    baseline: Findings | Path | str | None = None,
) -> Findings:
    """Measure the worst-case accuracy of `model` with an adaptive attack, beside noise and universal patterns.

    Check `status` before relying on the result. Each of its `warnings` is also issued as a Python warning.

    Args:
        model: A `Classifier`, or a module or function that takes float NCHW images in [0, 1].
        folder: A directory whose subdirectories are named after classes, or an iterable of (images, labels) such as
            a DataLoader, with uint8 images or floats in [0, 1].
        eps: The L∞ budgets: ints out of 255, or floats below 1 as fractions of the pixel range.
        data: The keyword for `folder` that suits an iterable.
        labels: A file of file names and classes, to use instead of the directories' names.
        seed: Of the noise, the universal patterns, the search and a randomized model's draws.
        defence: Applied before the model, and attacked with it: a name such as "jpeg30", or a function on a float
            batch.
        attacks: Further untargeted attacks. Each gets a row at every ε, and counts toward the worst case.
        surrogates: Differentiable models with the same classes, to transfer from.
        queries: The budget of each black-box search, for each image.
        unlabelled: Ignore labels, and measure consistency with the model's own clean predictions.
        first_index: The number that stands for the first class in numeric labels.
        baseline: Earlier findings on the same images, or their report.json, to compare with.

    Example:
        >>> findings = audit(model, "photos", [2, 4], defence="jpeg75", attacks=[PGD()])
        >>> findings.status, findings.worst.accuracy, findings.median_eps
    """
    given_data = [value for value in (folder, data) if value is not None]
    require(len(given_data) == 1, "Give the images once: as the second argument, or as data.")
    options = AuditOptions(seed=seed, defence=defence, attacks=attacks, surrogates=surrogates, queries=queries)
    job = AuditJob(
        model,
        given_data[0],
        eps,
        options,
        labels=labels,
        unlabelled=unlabelled,
        first_index=first_index,
        baseline=baseline,
    )
    deque(job.iterate_events(), maxlen=0)
    job.discard_resume_state()
    for message in job.findings.warnings:
        warnings.warn(message, stacklevel=2)
    return job.findings
