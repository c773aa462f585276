"""The one evaluator behind `measure`, `foolscope evaluate` and the page."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from math import prod

from pydantic import BaseModel

from foolscope.data.images import Shape
from foolscope.errors import FoolscopeError, require
from foolscope.evaluation.accumulator import MetricAccumulator
from foolscope.evaluation.config import EvaluationConfig, PerturbationUnderTest
from foolscope.evaluation.datasets import Dataset, DirectoryDataset
from foolscope.evaluation.results import EvaluationTable, Row
from foolscope.evaluation.store import ResumeStore
from foolscope.evaluation.subjects import (
    BatchedAttack,
    RepeatedRun,
    Subject,
    UniversalPerturbation,
    create_source_trials,
)
from foolscope.evaluation.targets import TargetSampler
from foolscope.models.classifier import Classifier
from foolscope.models.registry import get_public_model_name
from foolscope.runs.io import decode_run_zip, encode_run_zip
from foolscope.runs.loading import get_model_identities, load_judges
from foolscope.runs.model_cache import ModelCache
from foolscope.runs.recorder import record_attack
from foolscope.runs.request import AttackRequest
from foolscope.runs.schema import Run, RunMetadata
from foolscope.transforms import resolve_defences
from foolscope.utils.distributed import DistributedContext
from foolscope.utils.progress import ProgressEvent

_MAX_BATCH_SIZE = 256
_FORWARD_PASSES_PER_BATCH = 4


class _ResumeState(BaseModel):
    """Images are scored in a fixed order, so one index says which are done."""

    next_index: int = 0
    image_count: int = 0
    skipped: set[str] = set()
    counts: list[tuple[Row, Counter[str]]] = []


def _has_other_weights(record: RunMetadata, model: Classifier) -> bool:
    """Return whether `record` names `model`, but not with its present weights."""
    is_named = get_public_model_name(model.name) in map(get_public_model_name, record.models)
    return is_named and model.weights not in record.models.values()


class Evaluator:
    """Scores `config` in one pass over `dataset`. Consume `iterate_events`; `get_rows` is valid at any point.

    Args:
        config: The runs, attacks, models and defences.
        cache: Resolves the names of models.
        dataset: The images.
        use_own_sources: Score a per-image run on its own source image, rather than repeat its attack on `dataset`.
        resumable: Keep progress on a `DirectoryDataset` in the cache, and continue from there.
        distributed: Under torchrun, this process. Every process must then call `merge_processes`.

    Attributes:
        image_count: The number of images scored so far.
        crafted_runs: The runs of the universal attacks in `config.attacks`, by name.
    """

    def __init__(
        self,
        config: EvaluationConfig,
        cache: ModelCache,
        dataset: Dataset,
        *,
        use_own_sources: bool = False,
        resumable: bool = False,
        distributed: DistributedContext | None = None,
    ) -> None:
        self.config = config
        self.dataset = dataset
        self.image_count = 0
        self.crafted_runs: dict[str, Run] = {}
        self._cache = cache
        self._distributed = distributed or DistributedContext(cache.device)
        self._has_shared_runs = False

        self.models = [cache.get_classifier(name) for name in config.model_names]
        model_names = [model.name for model in self.models]
        require(len({*model_names}) == len(model_names), f"Two of these models have one name: {model_names}.")
        judges, self._judge_errors = load_judges(cache, config.judges)
        self._accumulator = MetricAccumulator(
            self.models,
            resolve_defences(config.defences),
            sweep=config.eps,
            judges=judges,
            paper_wording=config.paper_wording,
        )

        self._subjects: list[Subject] = []
        own_runs = []
        for entry in config.entries:
            if entry.run is None or entry.run.record.attack.universal:
                self._subjects.append(UniversalPerturbation(entry))
            elif use_own_sources:
                own_runs.append((entry.name, entry.run))
            else:
                self._subjects.append(RepeatedRun(entry.name, entry.run, cache, self.models, config.generator))
        self._source_trials = create_source_trials(own_runs)
        self._universal_requests: dict[str, AttackRequest] = {}
        self._add_attacks()
        self._store = self._open_store() if resumable else None

    @property
    def judge_errors(self) -> list[str]:
        """One message for each judge that failed. Its rows cover only the batches before the failure."""
        return list(dict.fromkeys([*self._judge_errors, *self._accumulator.judge_errors.values()]))

    @property
    def stale_messages(self) -> list[str]:
        """One message for each run that was made on other weights than a scored model of the same name has."""
        return [
            f"{entry.name} is stale: the weights of {model.title} have changed since it was made."
            for entry, model in product(self.config.entries, self.models)
            if entry.run and _has_other_weights(entry.run.record, model)
        ]

    @property
    def warnings(self) -> list[str]:
        """The messages about skipped files, stale runs and failed judges."""
        return [*sorted(self.dataset.skipped), *self.stale_messages, *self.judge_errors]

    def get_rows(self) -> EvaluationTable:
        """Return the results on the batches that are complete."""
        return self._accumulator.get_rows(len(self.dataset.skipped))

    def iterate_events(self) -> Iterator[ProgressEvent]:
        """Run the evaluation. The caller may stop after any event."""
        yield from self._craft_universal_runs()
        subjects = [
            *self._subjects,
            *(UniversalPerturbation(PerturbationUnderTest.from_run(*item)) for item in self.crafted_runs.items()),
        ]
        self._restore_state()
        total = len(self._source_trials) + (self.dataset.size if subjects else 0)
        yield ProgressEvent("Scoring", self.image_count, total)
        if subjects:
            shapes = list(dict.fromkeys(subject.shape for subject in subjects))
            for batch in self.dataset.iterate_batches(shapes, self._choose_batch_size(shapes)):
                trials = (trial for subject in subjects for trial in subject.generate_trials(batch))
                for _ in self._accumulator.add_trials(trials):
                    yield ProgressEvent("Scoring", self.image_count, total)
                self.image_count += len(batch.indices)
                self._save_state(next_index=batch.indices[-1] + 1)
        for trial in self._source_trials:
            for _ in self._accumulator.add_trials(iter([trial])):
                yield ProgressEvent("Scoring", self.image_count, total)
            self.image_count += 1
        yield ProgressEvent("Scoring", total, total)

    def merge_processes(self) -> None:
        """Add the other processes' results to this one's."""
        self._share_crafted_runs()  # a process that stopped early has not yet joined that collective call
        results = self._distributed.gather((dict(self._accumulator.counts), self.dataset.skipped, self.judge_errors))
        for rank, (counts, skipped, judge_errors) in enumerate(results):
            if rank != self._distributed.rank:
                self._accumulator.merge_counts(counts)
                self.dataset.skipped |= skipped
                self._judge_errors += judge_errors

    def discard_resume_state(self) -> None:
        """Delete the saved progress. Call it once the report is written."""
        if self._store:
            self._store.discard()

    def _add_attacks(self) -> None:
        samplers: dict[str, TargetSampler] = {}
        for name, request in self.config.list_attack_requests():
            if request.attack.needs == "nothing":
                require(len(request.models) == 1, f"{name}: a universal attack takes one surrogate at a time.")
                self._universal_requests[name] = request
                continue
            surrogate_name = request.models[0]
            sampler = None
            if self.config.targets or request.attack.needs == "source and target":
                if surrogate_name not in samplers:
                    surrogate = self._cache.get_classifier(surrogate_name)
                    samplers[surrogate_name] = TargetSampler(self._get_target_dataset(name), surrogate)
                sampler = samplers[surrogate_name]
            self._subjects.append(BatchedAttack(name, request, self._cache, sampler))

    def _get_target_dataset(self, attack_name: str) -> DirectoryDataset:
        source_dataset = self.dataset if isinstance(self.dataset, DirectoryDataset) else None
        if self.config.targets:
            crop = source_dataset.crop if source_dataset else "fill"
            return DirectoryDataset(self.config.targets, self._distributed, crop=crop)
        if source_dataset is None:
            raise FoolscopeError(f"{attack_name} needs targets, a directory of target images, unless data is one.")
        return source_dataset

    def _choose_batch_size(self, shapes: Sequence[Shape]) -> int:
        """Return the number of images, of the largest of `shapes`, between updates of the rows and the resume state."""
        subject_types = {type(subject) for subject in self._subjects}
        if RepeatedRun in subject_types:
            return 1
        model = self.models[0]
        is_slow = model.device.type == "cpu" and (BatchedAttack in subject_types or self._accumulator.judges)
        pixel_budget = model.batch_size * prod(model.shape) * (1 if is_slow else _FORWARD_PASSES_PER_BATCH)
        return max(1, min(_MAX_BATCH_SIZE, pixel_budget // max(map(prod, shapes))))

    def _craft_universal_runs(self) -> Iterator[ProgressEvent]:
        for index, (name, request) in self._distributed.get_shard(list(enumerate(self._universal_requests.items()))):
            file_name = f"{index}.zip"
            if self._store and (data := self._store.read_file(file_name)):
                self.crafted_runs[name] = decode_run_zip(data, name)
                continue
            for progress in record_attack(request.attack, request.load_inputs(self._cache)):
                yield replace(progress.step, phase=f"{name}: {progress.step.phase}")
            if progress.run is None:
                raise FoolscopeError(f"{name}: the attack produced no perturbation.")
            self.crafted_runs[name] = progress.run
            if self._store:
                self._store.write_file(file_name, encode_run_zip(progress.run))
        self._share_crafted_runs()
        if missing_names := self._universal_requests.keys() - self.crafted_runs.keys():
            raise FoolscopeError(f"Another process stopped before it crafted {', '.join(sorted(missing_names))}.")

    def _share_crafted_runs(self) -> None:
        if not self._has_shared_runs:
            self._has_shared_runs = True
            runs = {name: run for shard in self._distributed.gather(self.crafted_runs) for name, run in shard.items()}
            self.crafted_runs = {name: runs[name] for name in self._universal_requests if name in runs}

    def _open_store(self) -> ResumeStore | None:
        if not isinstance(self.dataset, DirectoryDataset):
            return None
        identity = (
            [subject.identity for subject in self._subjects],
            [
                (name, request.attack, get_model_identities(request.load_inputs(self._cache)))
                for name, request in self._universal_requests.items()
            ],
            [(model.name, model.identity) for model in self.models],
            [(judge.name, judge.weights) for judge in self._accumulator.judges],
            (self.config.defences, self.config.eps, self.config.paper_wording),
            self.dataset.identity,
            self._distributed.size,
        )
        return ResumeStore("evaluations", identity)

    def _restore_state(self) -> None:
        data = self._store.read_file(f"{self._distributed.rank}.json") if self._store else None
        if data and isinstance(self.dataset, DirectoryDataset):
            state = _ResumeState.model_validate_json(data)
            self.dataset.start_index = state.next_index
            self.dataset.skipped |= state.skipped
            self.image_count = state.image_count
            self._accumulator.merge_counts(dict(state.counts))

    def _save_state(self, next_index: int) -> None:
        # After a judge fails, the state stays at the last batch that every judge answered.
        if self._store and not self._accumulator.judge_errors:
            state = _ResumeState(
                next_index=next_index,
                image_count=self.image_count,
                skipped=self.dataset.skipped,
                counts=list(self._accumulator.counts.items()),
            )
            self._store.write_file(f"{self._distributed.rank}.json", state.model_dump_json().encode())
