"""Running an audit: every attack at every ε, on a stream of batches."""

import hashlib
import io
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from foolscope.attacks.audit.adaptive import DEFAULT_QUERIES, AdaptiveSearch
from foolscope.attacks.audit.attack import create_audit_target
from foolscope.attacks.audit.breaking_eps import search_breaking_eps
from foolscope.attacks.audit.state import SearchState
from foolscope.attacks.base import Attack, AttackInputs
from foolscope.attacks.universal import UniversalAttack
from foolscope.constants import MAX_EPS, MAX_PIXEL_VALUE, MAX_SEED, MAX_STEPS, convert_eps, require_integer
from foolscope.data.images import UInt8Image, encode_data_url, encode_png
from foolscope.errors import FoolscopeError, get_first_line, require
from foolscope.evaluation.audit.findings import (
    ADAPTIVE_ATTACK,
    MAX_EXAMPLES,
    AdversarialExample,
    AuditRow,
    Findings,
    SampleResult,
)
from foolscope.evaluation.audit.pipeline import align_surrogate, prepend_defence
from foolscope.evaluation.store import ResumeStore
from foolscope.models.adapters import create_probe_images
from foolscope.models.classifier import Classifier
from foolscope.perturbation import Perturbation
from foolscope.runs.recorder import record_attack
from foolscope.transforms import NO_DEFENCE, DefenceSpec, resolve_defence
from foolscope.utils.distributed import DistributedContext
from foolscope.utils.progress import ProgressEvent

type TrueClasses = int | tuple[int, ...]
"""A class index, or all the labels of an image for a multi-label model."""
type Batch = tuple[Sequence[str], Sequence[TrueClasses], UInt8Image]
"""The names, true classes and pixels of images at the model's input size."""

ACCESSES = (1.0, 0.25)
_SCORING_DRAWS = 64
_UNBOUNDED_TEST_COUNT = 3


def convert_eps_values(eps: Iterable[float] | float) -> list[int]:
    """Return one budget or several, each as `convert_eps` takes it, as distinct levels in ascending order."""
    values = sorted({convert_eps(value) for value in (eps if isinstance(eps, Iterable) else [eps])})
    require(values and values[0] > 0, f"eps must hold at least one value, each from 1 to {MAX_EPS}; got {eps!r}.")
    return values


@dataclass(frozen=True, kw_only=True)
class AuditOptions:
    """The optional settings of an audit. `foolscope.audit` describes them."""

    seed: int = 0
    defence: DefenceSpec | None = None
    attacks: Sequence[Attack] = ()
    surrogates: Sequence[Classifier] = ()
    queries: int = DEFAULT_QUERIES

    def __post_init__(self) -> None:
        require_integer("seed", self.seed, 0, MAX_SEED)
        require_integer("queries", self.queries, 1, MAX_STEPS)
        require(
            isinstance(self.attacks, Sequence)
            and all(isinstance(attack, Attack) and attack.needs == "source" for attack in self.attacks),
            f"attacks must be a list of untargeted per-image attacks, such as [PGD()]; got {self.attacks!r:.200}.",
        )


class Auditor:
    """Fills `findings` as the events of `run` are consumed.

    Args:
        model: The classifier to audit.
        eps: The budgets, as `convert_eps` takes them.
        labelled: False ignores the batches' classes, and measures consistency with the clean predictions.
        options: Further settings.

    Attributes:
        store: If set, receives each finished batch and universal pattern, so that the audit can resume.
    """

    def __init__(
        self, model: Classifier, eps: Sequence[float], *, labelled: bool, options: AuditOptions | None = None
    ) -> None:
        self.model = model
        self.options = options = options or AuditOptions()
        self.store: ResumeStore | None = None
        defence = resolve_defence(NO_DEFENCE if options.defence is None else options.defence)
        defended = defence.name != resolve_defence(NO_DEFENCE).name
        self._pipeline = prepend_defence(model, defence) if defended else model
        self._target = create_audit_target(self._pipeline, options.seed)
        self._target.surrogates = {each.title: align_surrogate(each, model) for each in options.surrogates}
        self._attacks = _name_attacks(options.attacks)
        self._unbounded_test_count = 0
        checks = [AuditRow("clean", 0)]
        for level in convert_eps_values(eps):
            checks.append(AuditRow("noise", level))
            checks += [AuditRow("universal", level, access) for access in ACCESSES if model.has_layers]
            checks += [AuditRow(name, level) for name in (*self._attacks, ADAPTIVE_ATTACK)]
        height, width = model.shape
        mean, std = ([round(value, 4) for value in values] for values in (model.mean, model.std))
        self.findings = Findings(
            model.title,
            model.weights,
            checks,
            labelled,
            class_count=len(model.labels),
            defence=defence.title if defended else None,
            preprocessing=f"{height}×{width} pixels in [0, 1], mean {mean}, std {std}",
        )

    def compute_identity(self) -> object:
        """Return all that decides the results. Outputs are included, since a model's code is not in its weights."""
        probe = create_probe_images(2, self.model.shape, self.model.device)
        logits = replace(self._target, randomized=True).sample_logits(probe, draws=1, seed=0)
        surrogates = [surrogate.identity for surrogate in self.options.surrogates]
        settings = (self.options.seed, self.options.queries, self.findings.defence, self.findings.labelled)
        return self.model.identity, logits.tolist(), surrogates, settings, self.findings.checks

    def run(
        self,
        batches: Iterable[Batch],
        total: int,
        distributed: DistributedContext | None = None,
        digests: Mapping[str, str] | None = None,
    ) -> Iterator[ProgressEvent]:
        """Audit `batches`, which hold `total` images (0 if unknown).

        `digests` identifies each image by name, for pairing with a baseline; the default is a hash of its pixels.
        """
        patterns = yield from self._craft_patterns(distributed or DistributedContext(self.model.device))
        done = 0
        for names, classes, images in batches:
            event = ProgressEvent("Attacking", done, max(total, done + len(images)))
            samples, state = self._start_batch(names, classes, images, {} if digests is None else digests)
            examples: dict[int, AdversarialExample] = {}
            for _ in self._attack_batch(samples, state, patterns, examples):
                yield event
            self.findings.samples += samples
            self.findings.failures += examples.values()
            if self.store:  # an image with an example is audited again on resuming, so that no pixels are cached
                self.store.append_records(sample for row, sample in enumerate(samples) if row not in examples)
            done += len(images)
        yield ProgressEvent("Attacking", done, done)

    def _craft_patterns(
        self, distributed: DistributedContext
    ) -> Generator[ProgressEvent, None, dict[AuditRow, Perturbation]]:
        """Return the perturbation of each noise and universal check. Processes share the crafting."""
        checks = self.findings.checks
        crafted: dict[AuditRow, Perturbation | str] = {}
        for check in distributed.get_shard([check for check in checks if check.attack == "universal"]):
            try:
                crafted[check] = yield from self._craft_universal_pattern(check)
            except (FoolscopeError, RuntimeError) as error:  # IntriUAP assumes more of a network than the search does
                crafted[check] = get_first_line(error)
        patterns = {
            check: Perturbation.create_noise(self.model.shape, check.eps, self.options.seed)
            for check in checks
            if check.attack == "noise"
        }
        for shard in distributed.gather(crafted):
            for check, result in shard.items():
                if isinstance(result, str):
                    checks.remove(check)
                    self.findings.notes.append(f"“{check.title}” at ε = {check.eps} was left out: {result}")
                else:
                    patterns[check] = result
        return patterns

    def _craft_universal_pattern(self, check: AuditRow) -> Generator[ProgressEvent, None, Perturbation]:
        file_name = f"{check.eps}-{check.access}.npy"
        if self.store and (data := self.store.read_file(file_name)):
            return Perturbation(torch.from_numpy(np.load(io.BytesIO(data))), check.eps)
        attack = UniversalAttack(eps=check.eps, access=check.access or 1, seed=self.options.seed)
        for progress in record_attack(attack, AttackInputs([self.model])):
            yield replace(progress.step, phase=f"{check.title}, ε = {check.eps}")
        if progress.run is None:
            raise RuntimeError("UniversalAttack ended without a perturbation.")
        pattern = progress.run.perturbation
        if self.store:
            buffer = io.BytesIO()
            np.save(buffer, pattern.values.numpy())
            self.store.write_file(file_name, buffer.getvalue())
        return pattern

    def _start_batch(
        self, names: Sequence[str], classes: Sequence[TrueClasses], images: UInt8Image, digests: Mapping[str, str]
    ) -> tuple[list[SampleResult], SearchState]:
        target = self._target
        pixels = images.to(target.device).float()
        if not target.randomized:
            target.detect_randomness(pixels[:2] / MAX_PIXEL_VALUE)
        logits = target.sample_logits(pixels / MAX_PIXEL_VALUE).mean(0).cpu()
        predictions = self._predict_classes(logits)
        labels = self._convert_classes(classes) if self.findings.labelled else predictions
        samples = [
            SampleResult(
                photo=name,
                digest=digests.get(name) or hashlib.sha256(image.contiguous().numpy()).hexdigest()[:16],
                truth=self._format_classes(label),
                prediction=self._format_classes(prediction),
                label_offset=0 if self.model.multi_label else int(prediction - label),
            )
            for name, image, label, prediction in zip(names, images, labels, predictions, strict=True)
        ]
        return samples, SearchState(target, pixels, labels.to(target.device))

    def _predict_classes(self, logits: torch.Tensor) -> torch.Tensor:
        return logits > 0 if self.model.multi_label else logits.argmax(1)

    def _convert_classes(self, classes: Sequence[TrueClasses]) -> torch.Tensor:
        if not self.model.multi_label:
            return torch.tensor(classes)
        mask = torch.zeros(len(classes), len(self.model.labels), dtype=torch.bool)
        for row, indices in enumerate(classes):
            mask[row, [indices] if isinstance(indices, int) else list(indices)] = True
        return mask

    def _format_classes(self, classes: torch.Tensor) -> str:
        indices = classes.nonzero()[:, 0] if self.model.multi_label else classes[None]
        return " + ".join(self.model.labels[index] for index in indices.tolist()) or "no label"

    def _attack_batch(
        self,
        samples: list[SampleResult],
        state: SearchState,
        patterns: dict[AuditRow, Perturbation],
        examples: dict[int, AdversarialExample],
    ) -> Iterator[None]:
        """Fill in `samples` and `examples`. The adaptive row counts what any attack broke at its ε or a smaller one."""
        search = AdaptiveSearch(state, self.options.queries)
        checks = self.findings.checks
        results = {checks[0]: self._score_images(state, state.pixels / MAX_PIXEL_VALUE)}
        accuracy = results[checks[0]]
        survived_eps = torch.zeros_like(accuracy)
        for adaptive_check in (check for check in checks if check.attack == ADAPTIVE_ATTACK):
            eps = adaptive_check.eps
            was_robust = accuracy > 0.5
            previous_margins = state.margins.clone()
            yield from search.iterate_steps(eps)
            for check in (check for check in checks if check.eps == eps and check != adaptive_check):
                images = self._apply_attack(check, state, patterns)
                results[check] = self._score_images(state, images)
                rows = state.get_robust_rows()
                delta = (images * MAX_PIXEL_VALUE).round() - state.pixels
                state.submit(rows, delta[rows], check.attack)
                yield
            if self._target.randomized:  # fresh draws, since the search's own estimates are biased by its selection
                accuracy = torch.where(
                    state.margins < previous_margins, self._score_images(state, state.images), accuracy
                )
            else:
                accuracy = state.accuracy.clone()
            results[adaptive_check] = accuracy
            survived_eps = torch.where(accuracy > 0.5, eps, survived_eps)
            self._record_broken_images(samples, state, was_robust & (accuracy <= 0.5), eps, examples)

        unresolved = (search.unresolved_mask & (accuracy > 0.5)).tolist()
        estimator = search.select_best_estimator()
        # Without a gradient, the bisection can only scale a perturbation, so it needs one that breaks the image.
        while estimator is None and eps < MAX_EPS and state.robust_mask.any():
            eps = min(2 * eps, MAX_EPS)
            yield from search.iterate_steps(eps)
        breaking_eps = yield from search_breaking_eps(state, estimator, survived_eps)
        columns = torch.stack([results[check] for check in checks], 1).tolist()
        for row, (sample, value) in enumerate(zip(samples, breaking_eps.tolist(), strict=True)):
            sample.correct = columns[row]
            sample.unresolved = unresolved[row]
            sample.symptoms = search.symptoms
            if value <= 1.01 * MAX_EPS + 1e-3:
                sample.breaking_eps = round(value, 4)
            elif self._unbounded_test_count < _UNBOUNDED_TEST_COUNT:
                sample.unbreakable = yield from self._run_unbounded_test(state, row)

    def _score_images(self, state: SearchState, images: torch.Tensor) -> torch.Tensor:
        return self._target.evaluate(images, state.labels, _SCORING_DRAWS)[1]

    def _apply_attack(
        self, check: AuditRow, state: SearchState, patterns: dict[AuditRow, Perturbation]
    ) -> torch.Tensor:
        """Return the images, in [0, 1], of a check other than the adaptive attack."""
        if check in patterns:
            return patterns[check].apply(state.pixels.to(torch.uint8)) / MAX_PIXEL_VALUE
        attack = replace(self._attacks[check.attack], eps=check.eps)
        labels = state.labels.int().argmax(1) if self.model.multi_label else state.labels
        with self._target.seed_draws():
            return attack(
                self._pipeline, state.pixels / MAX_PIXEL_VALUE, labels, early_stop=not self._target.randomized
            )

    def _record_broken_images(
        self,
        samples: list[SampleResult],
        state: SearchState,
        broken_mask: torch.Tensor,
        eps: int,
        examples: dict[int, AdversarialExample],
    ) -> None:
        adversarial_images = state.images
        for row in broken_mask.nonzero()[:, 0].tolist():
            sample = samples[row]
            sample.broken_by = state.attack_names[row] or None
            sample.broken_at = eps
            if len(self.findings.failures) + len(examples) >= MAX_EXAMPLES:
                continue
            logits = self._target.sample_logits(adversarial_images[row][None], _SCORING_DRAWS)[:, 0].cpu()
            predictions = [self._format_classes(classes) for classes in self._predict_classes(logits)]
            wrong_predictions = [prediction for prediction in predictions if prediction != sample.truth]
            if self._target.randomized and len(wrong_predictions) < 0.7 * len(predictions):
                continue  # an example should be wrong on clearly most draws
            clean, adversarial = (
                encode_data_url(encode_png(pixels.round().to(torch.uint8)))
                for pixels in (state.pixels[row], adversarial_images[row] * MAX_PIXEL_VALUE)
            )
            examples[row] = AdversarialExample(
                photo=sample.photo,
                truth=sample.truth,
                label=max(wrong_predictions or predictions, key=predictions.count),
                eps=eps,
                attack=state.attack_names[row],
                clean=clean,
                adversarial=adversarial,
            )

    def _run_unbounded_test(self, state: SearchState, row: int) -> Generator[None, None, bool]:
        """Return whether the image at `row` withstands any change at all, which no sound model and attack allow."""
        self._unbounded_test_count += 1
        single_state = SearchState(self._target, state.pixels[row][None], state.labels[row][None])
        yield from AdaptiveSearch(single_state, self.options.queries).iterate_steps(MAX_PIXEL_VALUE)
        return bool(single_state.accuracy > 0.5)


def _name_attacks(attacks: Sequence[Attack]) -> dict[str, Attack]:
    """Key `attacks` by title, with a number after each repeated title."""
    named: dict[str, Attack] = {}
    for index, attack in enumerate(attacks):
        is_taken = attack.title in (*named, "clean", "noise", "universal", ADAPTIVE_ATTACK)
        named[f"{attack.title} ({index + 1})" if is_taken else attack.title] = attack
    return named
