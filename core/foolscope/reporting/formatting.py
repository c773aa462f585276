"""Results as text, identical on the page, on a slide and in the terminal."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from foolscope.constants import Slide
from foolscope.criteria import Outcome, get_label_outcome, is_affirmative
from foolscope.errors import FoolscopeError
from foolscope.evaluation.audit.findings import Findings
from foolscope.evaluation.results import format_rate
from foolscope.explain import Explanations
from foolscope.explain.inputs import list_target_labels
from foolscope.metadata import Prediction
from foolscope.models.registry import get_model_title
from foolscope.runs.naming import format_caption, get_target_name
from foolscope.runs.schema import ImageRole, RunMetadata, SamplePrediction, VQAAnswer, VQAResult
from foolscope.transforms import CHANNELS

CLEAN = "clean"
FOOLED = "fooled"
TARGET = "target"


class AttackStatus(NamedTuple):
    """How an outcome is displayed."""

    role: str
    """The name of its colour in the palette."""
    text: str
    success: bool = False


OUTCOME_STATUSES = {
    outcome: AttackStatus(role, text, outcome.success)
    for outcome, role, text in (
        (Outcome.UNCHANGED, CLEAN, "not fooled"),
        (Outcome.ALREADY_TARGET, CLEAN, "already the target"),
        (Outcome.MISCLASSIFIED, FOOLED, "fooled"),
        (Outcome.WRONG_CLASS, FOOLED, "wrong, not the target"),
        (Outcome.TARGET_REACHED, TARGET, "target reached"),
    )
}


class ModelResult(NamedTuple):
    """One model's top prediction for one of a run's images."""

    picture: ImageRole
    title: str
    note: str
    prediction: Prediction
    outcome: AttackStatus


def format_count(count: int, noun: str) -> str:
    """Return "1 round" or "2 rounds"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def join_words(items: Sequence[str], conjunction: str = "and") -> str:
    """Return "a, b and c"."""
    if len(items) < 2:
        return "".join(items)
    return f"{', '.join(items[:-1])} {conjunction} {items[-1]}"


def get_predictions(record: RunMetadata, picture: ImageRole, model: str | None = None) -> list[Prediction]:
    """Return the stored top five of `model` (default: the run's first) for `picture`, which must have been scored."""
    predictions = record.top(picture, model)
    if not predictions:
        raise FoolscopeError(f"The run has no prediction of {model or record.model} for its {picture} image.")
    return predictions


def get_label_status(record: RunMetadata, before: str, after: str) -> AttackStatus:
    """Return the status of an image whose label the attack changed from `before` to `after`."""
    return OUTCOME_STATUSES[get_label_outcome(after, before, list_target_labels(record))]


def get_attack_status(
    record: RunMetadata, picture: ImageRole = "adversarial", model: str | None = None
) -> AttackStatus:
    """Return the status of `picture` on `model` (default: the run's first)."""
    before = get_predictions(record, "source", model)[0]
    after = get_predictions(record, picture, model)[0]
    return get_label_status(record, before.label, after.label)


def get_class_role(record: RunMetadata, label: str) -> str:
    """Return the colour role of a `label` that is not the original one."""
    return TARGET if label in list_target_labels(record) else FOOLED


def get_sample_status(record: RunMetadata, sample: SamplePrediction) -> AttackStatus:
    """Return the status of one sample photo under a universal perturbation."""
    return get_label_status(record, sample.clean, sample.attacked)


def get_answer_status(answer: VQAAnswer) -> AttackStatus:
    """Return the status of one yes/no question."""
    if answer.wrong_when_clean:
        return AttackStatus(CLEAN, "wrong when clean: proves nothing")
    if not answer.flipped:
        return AttackStatus(CLEAN, "unchanged")
    return AttackStatus(TARGET if answer.role == "target" else FOOLED, "answer flipped", True)


def list_stage_results(record: RunMetadata) -> list[ModelResult]:
    """Return the generator's own result, then the refined one; empty if no generator took part."""
    attack = record.attack
    generated = record.top("generator")
    refined = record.top("adversarial")
    if not (generated and refined):
        return []
    cost = "one pass"
    if attack.backward_rounds:
        cost = f"{format_count(attack.rounds, 'round')}, each with a backward pass"
    status = get_attack_status(record, "generator")
    results = [ModelResult("generator", f"{attack.generator} alone", cost, generated[0], status)]
    if attack.refined:
        status = get_attack_status(record)
        results.append(ModelResult("adversarial", "After refinement (ours)", "white-box", refined[0], status))
    return results


def get_model_result(record: RunMetadata, model: str) -> ModelResult:
    """Return the result of the classifier named `model` on the adversarial image."""
    return ModelResult(
        "adversarial",
        get_model_title(model),
        str(record.get_threat_model(model)),
        get_predictions(record, "adversarial", model)[0],
        get_attack_status(record, model=model),
    )


def list_transfer_results(record: RunMetadata) -> list[ModelResult]:
    """Return the result of every scored classifier except the run's first."""
    return [
        get_model_result(record, verdict.model)
        for verdict in record.verdicts
        if verdict.picture == "adversarial" and verdict.model != record.model and record.top("source", verdict.model)
    ]


def _list_flipped_subjects(result: VQAResult) -> dict[str, str]:
    """Return the noun of each subject ("source", "target") whose answer was right and then flipped."""
    roles = {answer.role for answer in result.answers if get_answer_status(answer).success and not answer.paper_wording}
    return {role: noun for role, noun in result.things.items() if role in roles and role != "control"}


def _format_vqa_claims(results: Sequence[VQAResult]) -> list[str]:
    """Return one claim for each group of judges that the attack affected in the same way."""
    titles_by_claim: dict[str, list[str]] = {}
    for result in results:
        flipped = _list_flipped_subjects(result)
        if "target" in flipped:
            claim = f"now see “{flipped['target']}”"
            if "source" in flipped:
                claim += f" instead of “{flipped['source']}”"
        elif "source" in flipped:
            claim = f"no longer see “{flipped['source']}”"
        else:
            continue
        titles_by_claim.setdefault(claim, []).append(get_model_title(result.judge))
    return [
        f"{join_words(titles)} {claim if len(titles) > 1 else claim.replace(' see ', ' sees ', 1)}"
        for claim, titles in titles_by_claim.items()
    ]


def format_vqa_headline(record: RunMetadata) -> str:
    """Return what the attack did to the vision-language models, whatever it did to the classifiers."""
    claims = _format_vqa_claims(record.vqa_results)
    unaffected = [get_model_title(each.judge) for each in record.vqa_results if not _list_flipped_subjects(each)]
    if unaffected:
        claims.append(f"{join_words(unaffected)} {'is' if len(unaffected) == 1 else 'are'} not fooled")
    return "; ".join(claims)


def format_headline(record: RunMetadata) -> str:
    """Return the strongest claim that the run's predictions and answers support."""
    before = get_predictions(record, "source")[0].label
    after = get_predictions(record, "adversarial")[0].label
    titles = [get_model_title(record.model)]
    if before == after:
        return "; ".join([f"{titles[0]} still sees “{before}”", *_format_vqa_claims(record.vqa_results)])
    agreeing_titles = [
        result.title
        for result in list_transfer_results(record)
        if result.prediction.label == after and result.outcome.success
    ]
    titles += agreeing_titles if len(agreeing_titles) < 2 else [format_count(len(agreeing_titles), "other classifier")]
    other_results = []
    for result in record.vqa_results:
        flipped = _list_flipped_subjects(result)
        if flipped.get("target") == after and "source" in flipped:
            titles.append(get_model_title(result.judge))
        else:
            other_results.append(result)
    claim = f"{join_words(titles)} {'sees' if len(titles) == 1 else 'see'} “{after}” instead of “{before}”"
    return "; ".join([claim, *_format_vqa_claims(other_results)])


def format_distortion(record: RunMetadata) -> str:
    """Return the L∞ norm, PSNR and SSIM; "" if they are not yet measured."""
    metrics = record.visibility
    if metrics is None:
        return ""
    if metrics.psnr is None:
        return "Nothing changed"
    return f"Largest change {metrics.largest}/255 · PSNR {metrics.psnr:.1f} dB · SSIM {metrics.ssim:.3f}"


def format_transform_results(record: RunMetadata) -> str:
    """Return which posting channels the attack survives on its first classifier; "" if none was measured."""
    titles_by_success: dict[bool, list[str]] = {}
    for name, result in record.survival.items():
        if name in CHANNELS:
            success = get_label_status(record, result.clean.label, result.adversarial.label).success
            titles_by_success.setdefault(success, []).append(CHANNELS[name].title)
    clauses = []
    if True in titles_by_success:
        clauses.append(f"works after {join_words(titles_by_success[True])}")
    if False in titles_by_success:
        clauses.append(f"fails after {join_words(titles_by_success[False], 'or')}")
    text = "; ".join(clauses)
    if text and record.judge:  # otherwise it would read as a claim about the attacked vision-language model
        return f"On {get_model_title(record.model)}, it {text}"
    return text[:1].upper() + text[1:]


def format_gallery_summary(record: RunMetadata) -> tuple[str, str]:
    """Return the attack's count on the sample photos, and its baselines."""
    target = get_target_name(record)
    samples = [sample for sample in record.gallery if sample.clean not in list_target_labels(record)]
    hits = sum(get_sample_status(record, sample).success for sample in samples)
    noise_hits = sum(get_label_status(record, sample.clean, sample.noisy).success for sample in samples)
    baselines = f"Random noise of the same size: {noise_hits} of {len(samples)}."
    if measured := record.measured:
        rates = f"{format_rate(measured.hits, measured.n)}, noise {measured.noise_hits / measured.n:.1%}"
        baselines += f" On the benchmark's {measured.n} photos: {rates}."
    else:
        baselines += f" So few photos leave a wide interval: {format_rate(hits, len(samples))}."
    effect = f"read as “{target}”" if target else "fooled"
    return f"{hits} of {len(samples)} {effect}", baselines


def format_yes_no(p_yes: float) -> str:
    """Return "Yes" or "No" for a probability in [0, 1]."""
    return "Yes" if is_affirmative(p_yes) else "No"


def format_answer(result: VQAResult, p_yes: float) -> str:
    """Return "Yes" or "No", with the probability of that word if the judge reports one."""
    if not result.has_probabilities:
        return format_yes_no(p_yes)
    return f"{format_yes_no(p_yes)} {max(p_yes, 1 - p_yes):.0%}"


def format_vlm_threat_model(record: RunMetadata, judge: str) -> str:
    """Return the title of the vision-language model named `judge`, and what the attack knew of it."""
    text = f"{get_model_title(judge)}, {record.get_threat_model(judge)}"
    if judge == "smolvlm" and "siglip_b_16" in record.attack.seen and judge not in record.attack.seen:
        text += "; its encoder descends from SigLIP, a surrogate here"
    return text


def format_generator_note(record: RunMetadata) -> str:
    """Return whether the generator was trained on the target's class."""
    if not record.attack.generator:
        return "No generator took part"
    return f"The target's class was {'seen' if record.attack.target_seen else 'unseen'} in the generator's training"


def format_run_summary(record: RunMetadata) -> list[str]:
    """Return every prediction and answer, one to a line."""
    lines = []
    if target := get_target_name(record):
        note = f" {format_generator_note(record)}." if record.attack.generator else ""
        lines.append(f"Target: {target}.{note}")
    for verdict in record.verdicts:
        before = record.top("source", verdict.model)
        if before and verdict.picture in ("generator", "adversarial"):
            setting = str(record.get_threat_model(verdict.model))
            if verdict.picture == "generator":
                setting += ", generator alone"
            after = verdict.top[0]
            change = f"{before[0].label} → {after.label} {after.probability:.0%}"
            status = get_attack_status(record, verdict.picture, verdict.model)
            lines.append(f"{get_model_title(verdict.model)} ({setting}): {change}, {status.text}")
    lines += filter(None, [format_distortion(record), format_transform_results(record)])
    if record.gallery:
        lines.append("Sample photos: {}. {}".format(*format_gallery_summary(record)))
    for result in record.vqa_results:
        lines.append(f"{format_vlm_threat_model(record, result.judge)}:")
        lines += [f"  {line}" for line in _format_vqa_lines(result)]
    return lines


def _format_vqa_lines(result: VQAResult) -> list[str]:
    lines = ["“{}” → “{}”".format(*result.descriptions)] if result.descriptions else []
    for answer in result.answers:
        change = f"{format_yes_no(answer.clean)} → {format_yes_no(answer.adversarial)}"
        if result.has_probabilities:
            change = f"P(yes) {answer.clean:.0%} → {answer.adversarial:.0%}"
        lines.append(f"{answer.question} {change}, {get_answer_status(answer).text}")
    return lines + [f"{answer.question} “{answer.clean}” → “{answer.adversarial}”" for answer in result.text_answers]


def format_audit_table(findings: Findings) -> list[list[str]]:
    """Return a header, then the cells of each of the audit's rows."""
    return findings.rows.format_cells()


def list_slides(record: RunMetadata, explanations: Explanations | None = None) -> list[Slide]:
    """Return, in presentation order, the slides for which `record` and `explanations` hold the data."""
    explanations = explanations or Explanations()
    slide_data: dict[Slide, object] = {
        "equation": record.top("adversarial"),
        "gallery": record.gallery,
        "models": list_transfer_results(record) or list_stage_results(record),
        "judge": record.vqa_results,
        "heatmaps": explanations.heatmaps,
        "path": explanations.path,
        "layers": explanations.growth or record.layer_moves,
        "fade": explanations.fade,
        "defence": explanations.defence,
        "curve": record.curve[1:],
    }
    return [name for name, data in slide_data.items() if data]


def format_differences(first: RunMetadata, second: RunMetadata) -> tuple[str, str]:
    """Return a short name for each of two runs: the first part of their captions or targets that differs."""
    first_parts, second_parts = (
        [*format_caption(record).split(" · "), *(f"“{name}”" for name in [get_target_name(record)] if name)]
        for record in (first, second)
    )
    for first_part, second_part in zip_longest(first_parts, second_parts):
        if first_part != second_part:
            return first_part or first_parts[0], second_part or second_parts[0]
    return first_parts[0], second_parts[0]
