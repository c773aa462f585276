"""Targeted success of any-target attacks on classifiers and on vision-language models, with their cost. It resumes.

python benchmarks/target.py CASE... --sources PHOTOS --targets PHOTOS [--pairs N] [--judge smolvlm --judge blip]

`--sources samples` attacks the sample photos at their own size, except the third of them that were used for tuning.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from common import ResultStore, iterate_targets, list_shuffled_images, measure_pass_seconds, time_call

from foolscope import FGSM, PGD, Attack, Perturbation, TargetAttack, load_classifier, load_judge, load_photo
from foolscope.attacks.inputs import AttackInputs
from foolscope.attacks.optim.filters import init_from_target_edges
from foolscope.attacks.targets import Target
from foolscope.constants import DEFAULT_SURROGATES, TARGET_EPS
from foolscope.criteria import is_adversarial, is_affirmative
from foolscope.data.files import list_image_files
from foolscope.data.images import UInt8Image, resize_to_fill
from foolscope.utils.paths import ASSETS
from foolscope.utils.progress import get_last_item
from foolscope.vlm.nouns import Label, choose_question_nouns
from foolscope.vlm.prompts import build_questions

CLASSIFIERS = ("resnet50", "densenet121", "vgg16", "vit_b_16")
get_classifier = cache(load_classifier)
get_judge = cache(load_judge)


@dataclass(frozen=True)
class Case:
    attack: Attack | None = None
    """None is a control: the target's edges at `control_eps`, with no optimization."""
    surrogates: tuple[str, ...] = ("resnet50",)
    generator: str | None = None
    control_eps: int = 0


class Pair(NamedTuple):
    source: UInt8Image
    target: UInt8Image
    source_class: int
    target_class: int


CASES = {
    "clean": Case(),
    "edges": Case(control_eps=TARGET_EPS),
    "default": Case(TargetAttack(), DEFAULT_SURROGATES),
    "default-best": Case(TargetAttack(effort="best"), DEFAULT_SURROGATES),
    "plus": Case(TargetAttack(steps=0), DEFAULT_SURROGATES),
    "resnet50": Case(TargetAttack()),
    "resnet50-best": Case(TargetAttack(effort="best")),
    "one-pass": Case(TargetAttack(steps=0), generator="one-pass"),
    "guided": Case(TargetAttack(steps=0)),
    "guided-one-round": Case(TargetAttack(steps=0, rounds=1)),
    "guided-densenet121": Case(TargetAttack(steps=0), ("densenet121",)),
    "guided-vgg16": Case(TargetAttack(steps=0), ("vgg16",)),
    "fgsm": Case(FGSM()),
    "pgd": Case(PGD()),
}


def iterate_pairs(source_directory: Path, target_directory: Path) -> Iterator[Pair]:
    """Pair each source with a target of an odd-numbered class that ResNet-50 recognizes, and reads differently."""
    model = get_classifier("resnet50")
    if source_directory.name == "samples":
        paths = [path for index, path in enumerate(list_image_files(ASSETS / "photos")) if index % 3]
    else:
        paths = list_shuffled_images(source_directory)
    for path, (target, target_class) in zip(cycle(paths), iterate_targets(target_directory, model, odd=True)):
        source = load_photo(path, size="full")
        source_class = model.predict(source)[0][0].class_id
        if source_class != target_class:
            yield Pair(source, target, source_class, target_class)


def craft_perturbation(case: Case, pair: Pair) -> tuple[Perturbation, float]:
    """Return the perturbation, and the seconds that the attack took."""
    if case.attack is None:
        source = resize_to_fill(pair.source, get_classifier("resnet50").shape)
        edges = init_from_target_edges(source[None] / 255, pair.target[None] / 255)
        return Perturbation.from_unit(edges, case.control_eps), 0
    models = [get_classifier(name) for name in case.surrogates]
    inputs = AttackInputs(models, pair.source, Target(pair.target), case.attack.load_generator(models, case.generator))
    event, seconds = time_call(partial(get_last_item, case.attack.run(inputs)))
    assert event.perturbation
    return event.perturbation, seconds


def score_image(image: UInt8Image, pair: Pair, classifiers: list[str], judges: list[str]) -> dict[str, bool]:
    """Return each model's outcome on the adversarial `image`."""
    outcomes = {}
    for name in classifiers:
        predicted = get_classifier(name).compute_logits(image).argmax(1)
        outcomes[name] = bool(is_adversarial(predicted, target=pair.target_class))
    labels = get_classifier("resnet50").labels
    nouns = choose_question_nouns(*(Label(labels[index], index) for index in (pair.source_class, pair.target_class)))
    for name in judges:
        p_source, p_target = get_judge(name).p_yes(image, [build_questions(noun)[0] for noun in nouns])
        outcomes[f"{name} affirms"] = is_affirmative(p_target)
        outcomes[f"{name} denies"] = not is_affirmative(p_source)
    return outcomes


def measure_case(name: str, arguments: argparse.Namespace) -> None:
    results = ResultStore("target", arguments.targets)
    classifiers = arguments.model or list(CLASSIFIERS)
    key: dict[str, Any] = {"case": name, "sources": arguments.sources.name, "models": classifiers + arguments.judge}
    for index, pair in enumerate(islice(iterate_pairs(arguments.sources, arguments.targets), arguments.pairs)):
        if not results.get_rows(pair=index, **key):
            perturbation, seconds = craft_perturbation(CASES[name], pair)
            # Timed beside each attack, since a shared machine's speed drifts.
            passes = seconds and seconds / measure_pass_seconds(get_classifier("resnet50"))
            outcomes = score_image(perturbation.apply(pair.source), pair, classifiers, arguments.judge)
            results.add_row(pair=index, passes=passes, outcomes=outcomes, **key)
    rows = results.get_rows(**key)
    counts = [f"{column} {sum(row['outcomes'][column] for row in rows)}" for column in rows[0]["outcomes"]]
    passes = median(row["passes"] for row in rows)
    print(f"| {name} | n = {len(rows)} | {' | '.join(counts)} | {passes:.1f} passes |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--sources", type=Path, required=True)
    parser.add_argument("--targets", type=Path, required=True)
    parser.add_argument("--pairs", type=int, default=100)
    parser.add_argument("--model", action="append", help=f"Default: {', '.join(CLASSIFIERS)}.")
    parser.add_argument("--judge", action="append", default=[])
    arguments = parser.parse_args()
    for name in arguments.cases:
        measure_case(name, arguments)


if __name__ == "__main__":
    main()
