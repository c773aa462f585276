"""Targeted success through each defence, at its strongest level that keeps 80% of ResNet-50's clean accuracy.

python benchmarks/defences.py PHOTOS [--photos N] [--pairs N] [--only TYPE ...] [--quick]

PHOTOS has one directory for each class. Targets are classes drawn at random. Prints a Markdown table.
"""

import argparse
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import torch
from common import list_shuffled_images, measure_pass_seconds, time_call

from foolscope import TargetAttack, load_classifier, load_photo
from foolscope.criteria import is_adversarial
from foolscope.data.class_names import find_class_index
from foolscope.models.classifier import Classifier
from foolscope.transforms import DEFENCE_TYPES, resolve_defence

EPS = 16
MIN_ACCURACY_FRACTION = 0.8
SCORING_SEED = 12345  # of the noise defence's draw; the attack uses others


def predict_classes(model: Classifier, images: torch.Tensor, defence: str) -> torch.Tensor:
    """Return the top classes, (N,), of uint8 `images` after `defence`."""
    return model.compute_logits(resolve_defence(defence).apply(images, seed=SCORING_SEED)).argmax(1)


def find_strongest_defence(key: str, count_correct: Callable[[str], int], min_correct: float) -> tuple[str, int] | None:
    """Bisect the levels of the defence type `key`; return the strongest with `min_correct`, and its count."""
    names = [f"{key}{level:g}" for level in DEFENCE_TYPES[key].levels]
    strongest = None
    while names:
        middle = len(names) // 2
        correct = count_correct(names[middle])
        if correct >= min_correct:
            strongest = (names[middle], correct)
        names = names[middle + 1 :] if correct >= min_correct else names[:middle]
    return strongest


def attack_images(
    model: Classifier, attack: TargetAttack, images: torch.Tensor, targets: torch.Tensor
) -> tuple[torch.Tensor, float]:
    """Attack uint8 `images` one at a time; return the uint8 results and the median cost in passes."""
    results = []
    costs = []
    for image, target in zip(images, targets, strict=True):
        adversarial, seconds = time_call(partial(attack, model, image[None] / 255, targets=target[None]))
        results.append((adversarial * 255).round().to(torch.uint8))
        costs.append(seconds)
    return torch.cat(results), median(costs) / measure_pass_seconds(model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--photos", type=int, default=300, help="for clean accuracy")
    parser.add_argument("--pairs", type=int, default=100, help="attacks for each defence")
    parser.add_argument("--only", nargs="+", choices=DEFENCE_TYPES, default=list(DEFENCE_TYPES))
    parser.add_argument("--quick", action="store_true", help="8 photos and 1 pair")
    arguments = parser.parse_args()
    paths = list_shuffled_images(arguments.directory)[: 8 if arguments.quick else arguments.photos]
    pair_count = min(len(paths), 1 if arguments.quick else arguments.pairs)

    model = load_classifier("resnet50")
    images = torch.stack([load_photo(path) for path in paths])
    labels = torch.tensor([find_class_index(path.parent.name, model.labels) for path in paths])
    rng = random.Random(0)
    class_count = len(model.labels)
    targets = torch.tensor([(label + rng.randrange(1, class_count)) % class_count for label in labels[:pair_count]])
    sources = images[:pair_count]

    def count_correct(defence: str) -> int:
        return int((predict_classes(model, images, defence) == labels).sum())

    def count_hits(adversarial: torch.Tensor, defence: str) -> int:
        return int(is_adversarial(predict_classes(model, adversarial, defence), target=targets).sum())

    clean_correct = count_correct("none")
    non_adaptive, _ = attack_images(model, TargetAttack(eps=EPS), sources, targets)
    print(f"Clean: {clean_correct} of {len(paths)} correct. ε = {EPS}, {pair_count} pairs.\n")
    print("| Defence | Clean correct | Default attack | Through the defence | Same, undefended | Passes |")
    print("|---|---|---|---|---|---|")
    for key in arguments.only:
        strongest = find_strongest_defence(key, count_correct, MIN_ACCURACY_FRACTION * clean_correct)
        if strongest is None:
            print(f"| {key} | every level costs more than 20% | | | | |")
            continue
        name, correct = strongest
        adaptive, passes = attack_images(model, TargetAttack(eps=EPS, defence=name), sources, targets)
        hits = [count_hits(non_adaptive, name), count_hits(adaptive, name), count_hits(adaptive, "none")]
        print(f"| `{name}` | {correct} | {' | '.join(map(str, hits))} | {passes:.0f} |", flush=True)


if __name__ == "__main__":
    main()
