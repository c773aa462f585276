"""Counting the predictions of classifiers and the answers of judges over trials, in constant memory."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import cycle, product
from statistics import fmean
from typing import NamedTuple

import torch

from foolscope.criteria import is_adversarial, is_affirmative, is_eligible
from foolscope.data.images import Shape, UInt8Image, resize_to_fill
from foolscope.errors import FoolscopeError
from foolscope.evaluation.results import EvaluationTable, Metric, Row
from foolscope.evaluation.targets import TargetClass
from foolscope.evaluation.trials import Trial
from foolscope.models.classifier import Classifier
from foolscope.models.registry import get_public_model_name
from foolscope.transforms import NO_DEFENCE, ImageTransform
from foolscope.vlm.base import VisionLanguageModel
from foolscope.vlm.nouns import Label, choose_question_nouns, get_plain_noun
from foolscope.vlm.prompts import build_questions

type Counts = dict[Row, Counter[str]]
"""The values of a row's count fields, keyed by that row with all of them zero."""

_KIND_ORDER = ("clean", "attack", "noise")


class _BatchPredictions:
    """Predictions on one batch. Every trial needs the clean and noisy ones, which are computed once."""

    def __init__(self) -> None:
        self._baseline_classes: dict[object, torch.Tensor] = {}
        self._get_model_input = lru_cache(2)(_compute_model_input)  # consecutive models share it

    def predict_classes(self, model: Classifier, defence: ImageTransform, trial: Trial) -> torch.Tensor:
        if trial.kind == "attack" and trial.eps:
            return self._compute_classes(model, defence, trial)
        key = model, defence, trial.clean.shape, trial.perturbations if trial.eps else None
        if key not in self._baseline_classes:
            self._baseline_classes[key] = self._compute_classes(model, defence, trial)
        return self._baseline_classes[key]

    def _compute_classes(self, model: Classifier, defence: ImageTransform, trial: Trial) -> torch.Tensor:
        return model.compute_logits(self._get_model_input(trial, defence, model.shape)).argmax(1)


def _compute_model_input(trial: Trial, defence: ImageTransform, shape: Shape) -> UInt8Image:
    return defence.apply(resize_to_fill(trial.apply_perturbations(), shape))


def _get_public_names(names: Sequence[str]) -> dict[str, str]:
    """Map each model name to one without a local directory, unless two models would then share it."""
    public_names = [get_public_model_name(name) for name in names]
    return {
        name: public if public_names.count(public) == 1 else name
        for name, public in zip(names, public_names, strict=True)
    }


class _ModelClasses(NamedTuple):
    """A trial's classes, as indices of `model`. `targets` is None if untargeted, or if `model` has no such class."""

    model: Classifier
    true_classes: torch.Tensor
    targets: torch.Tensor | None


class MetricAccumulator:
    """The counts of an evaluation. The reference class of `criteria` is the clean image's, under the same defence.

    Args:
        models: The classifiers to score on.
        defences: Applied to each model's input; the first is `NO_DEFENCE`.
        sweep: Further budgets, out of 255, to which each perturbation is rescaled, without a defence.
        judges: Vision-language models to ask. One that fails is dropped, and its message added to `judge_errors`.
        paper_wording: Ask with the GAKer paper's three templates and class names; the mean P(yes) decides.
    """

    def __init__(
        self,
        models: Sequence[Classifier],
        defences: Sequence[ImageTransform] = (NO_DEFENCE,),
        *,
        sweep: Sequence[int] = (),
        judges: Sequence[VisionLanguageModel] = (),
        paper_wording: bool = False,
    ) -> None:
        self.models = models
        self.defences = defences
        self.sweep = sweep
        self.judges = judges
        self.paper_wording = paper_wording
        self.judge_errors: dict[VisionLanguageModel, str] = {}
        self.counts: Counts = defaultdict(Counter)
        self._add_text_class = lru_cache(4 * len(models))(lambda model, phrase: model.with_text_class(phrase))

    def add_trials(self, trials: Iterator[Trial | None]) -> Iterator[None]:
        """Score `trials`, which are all on one batch, yielding wherever the caller may stop.

        The batch is added to `counts` only when the iterator is exhausted, so that all rows cover the same images.
        """
        batch_counts: Counts = {}
        predictions = _BatchPredictions()
        for trial in trials:
            yield
            if trial is None:
                continue
            yield from self._score_classifiers(trial, predictions, batch_counts)
            for judge in self.judges:
                if judge not in self.judge_errors:
                    yield from self._score_judge(judge, trial, predictions, batch_counts)
        self.merge_counts(batch_counts)

    def merge_counts(self, counts: Mapping[Row, Counter[str]]) -> None:
        """Add the `counts` of another batch or process."""
        for row, values in counts.items():
            self.counts[row].update(values)

    def get_rows(self, skipped_count: int = 0) -> EvaluationTable:
        """Return the rows so far, by model and defence. `skipped_count` is the number of unreadable files."""
        model_names = [*(model.name for model in self.models), *(judge.name for judge in self.judges)]
        public_names = _get_public_names(model_names)
        defence_names = [defence.name for defence in self.defences]

        def get_sort_key(row: Row) -> tuple[int, int, int]:
            return model_names.index(row.model), defence_names.index(row.defence), _KIND_ORDER.index(row.perturbation)

        return EvaluationTable(
            Row.from_dict({**vars(row), **self.counts[row], "skipped": skipped_count, "model": public_names[row.model]})
            for row in sorted(self.counts, key=get_sort_key)
        )

    def _resolve_classes(self, model: Classifier, trial: Trial) -> _ModelClasses:
        if trial.targets:
            model = self._add_text_class(model, trial.targets[0].phrase)
        indices = [target.find_class_index(model) for target in trial.targets]
        targets = torch.tensor(indices) if indices and None not in indices else None
        return _ModelClasses(model, trial.batch.resolve_labels(model), targets)

    def _score_classifiers(self, trial: Trial, predictions: _BatchPredictions, batch_counts: Counts) -> Iterator[None]:
        resolved_models = [self._resolve_classes(model, trial) for model in self.models]
        clean = trial.create_baseline("clean")
        for defence in self.defences:
            variants = trial.list_variants(self.sweep if defence is NO_DEFENCE else ())
            for variant, (model, true_classes, targets) in product(variants, resolved_models):
                reference = predictions.predict_classes(model, defence, clean)
                predicted = predictions.predict_classes(model, defence, variant)
                eligible = is_eligible(reference, targets)
                masks = {
                    "n": eligible,
                    "hits": is_adversarial(predicted, reference, targets),
                    "labelled": true_classes >= 0,
                    "correct": predicted == true_classes,
                    "clean_correct": reference == true_classes,
                    "clean_changed": reference != predictions.predict_classes(model, NO_DEFENCE, clean),
                }
                counts = Counter({name: int((mask & eligible).sum()) for name, mask in masks.items()})
                counts["already"] = int((~eligible).sum())
                row = variant.create_row(model, "fooled" if targets is None else "targeted", defence.name)
                batch_counts.setdefault(row, counts)  # a shared baseline counts once
                yield

    def _score_judge(
        self, judge: VisionLanguageModel, trial: Trial, predictions: _BatchPredictions, batch_counts: Counts
    ) -> Iterator[None]:
        """Count the rates of GAKer's tables 4 and 5. The source is the true class, or else the first model's label."""
        model = self.models[0]
        true_classes = trial.batch.resolve_labels(model)
        clean = trial.create_baseline("clean")
        source_classes = true_classes.where(true_classes >= 0, predictions.predict_classes(model, NO_DEFENCE, clean))
        sources = [Label(model.labels[index], index) for index in source_classes.tolist()]
        judge_counts: Counts = defaultdict(Counter)
        for variant in (clean, *trial.list_variants(self.sweep)):
            if variant.create_row(judge, "source denied") in batch_counts:
                continue
            for image, source, target in zip(variant.apply_perturbations(), sources, cycle(trial.targets or [None])):
                try:
                    successes = self._ask_judge(judge, image, source, target)
                except FoolscopeError as error:
                    self.judge_errors[judge] = str(error)
                    return
                for metric, is_success in successes.items():
                    judge_counts[variant.create_row(judge, metric)].update(n=1, hits=int(is_success))
                yield
        batch_counts |= judge_counts

    def _ask_judge(
        self, judge: VisionLanguageModel, image: UInt8Image, source: Label, target: TargetClass | None
    ) -> dict[Metric, bool]:
        def is_affirmed(noun: str) -> bool:
            default_question, *paper_questions = build_questions(noun, paper=self.paper_wording)
            return is_affirmative(fmean(judge.p_yes(image, paper_questions or [default_question])))

        if target is None:
            return {"source denied": not is_affirmed(source.text if self.paper_wording else get_plain_noun(source))}
        if self.paper_wording:
            source_noun, target_noun = source.text, target.question_label.text
        else:
            source_noun, target_noun = choose_question_nouns(source, target.question_label)
        return {"source denied": not is_affirmed(source_noun), "target affirmed": is_affirmed(target_noun)}
