"""Fooling rate and cost of the universal attack, with 95% Wilson intervals. Completed rows are not measured again.

python benchmarks/universal.py PHOTOS [--only CASE ...] [--seeds N] [--quick]
"""

import argparse
import os
import random
import tempfile
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from statistics import fmean

import torch
from common import ResultStore, measure_pass_seconds, time_call

from foolscope import Perturbation, UniversalAttack, craft_universal, load_classifier, load_photo
from foolscope.criteria import is_adversarial, is_eligible
from foolscope.data.files import list_image_files
from foolscope.metrics import compute_wilson_interval
from foolscope.models.screening import compute_screened_logits

VICTIMS = ("vgg16", "resnet50", "densenet121")
PAPER = UniversalAttack(recipe="paper")
CASES = {
    **{f"{victim}-paper": (victim, PAPER) for victim in VICTIMS},
    **{f"{victim}-plus": (victim, UniversalAttack()) for victim in VICTIMS},
    "vgg16-paper-best": ("vgg16", replace(PAPER, effort="best")),
    "vgg16-paper-gaussian": ("vgg16", replace(PAPER, prior="gaussian")),
    "vgg16-paper-gaussian-best": ("vgg16", replace(PAPER, prior="gaussian", effort="best")),
    "vgg16-paper-uniform": ("vgg16", replace(PAPER, prior="uniform")),
    "vgg16-paper-random": ("vgg16", replace(PAPER, directions="random")),
    "vgg16-plus-best": ("vgg16", UniversalAttack(effort="best")),
    "vgg16-plus-transfer": ("vgg16", UniversalAttack(aim="transfer")),
    "resnet50-plus-target": ("resnet50", UniversalAttack(eps=16)),
}
TARGET_CLASSES = random.Random(0).sample(range(1000), 10)
QUICK_CASE = "resnet50-plus"
QUICK_IMAGE_COUNT = 50

get_classifier = cache(load_classifier)


def predict_classes(model_name: str, images: torch.Tensor) -> torch.Tensor:
    return compute_screened_logits(get_classifier(model_name), images).argmax(1)


class BenchmarkDataset:
    """The first `limit` images of a directory at 224 pixels, with each model's clean predictions cached."""

    def __init__(self, directory: Path, limit: int | None = None) -> None:
        self.images = torch.stack([load_photo(path) for path in list_image_files(directory)[:limit]])
        self._predict_clean = cache(lambda name: predict_classes(name, self.images))

    def count_successes(
        self, model_name: str, perturbation: Perturbation, target_class: int | None = None
    ) -> tuple[int, int]:
        """Return the number of successes and of eligible images, which excludes those already of `target_class`."""
        reference = self._predict_clean(model_name)
        predicted = predict_classes(model_name, perturbation.apply(self.images))
        success_count = int(is_adversarial(predicted, reference, target_class).sum())
        return success_count, int(is_eligible(reference, target_class).sum())


def measure_case(dataset: BenchmarkDataset, results: ResultStore, case: str, seed_count: int) -> None:
    """Add one row to `results` for each missing seed of `case`. A targeted case uses one seed for each target class."""
    model_name, attack = CASES[case]
    model = get_classifier(model_name)
    target_classes = TARGET_CLASSES if case.endswith("target") else [None] * seed_count
    scored_models = VICTIMS if attack.aim == "transfer" else (model_name,)
    for seed, target_class in enumerate(target_classes):
        if results.get_rows(case=case, seed=seed):
            continue
        seeded_attack = replace(attack, seed=seed, target=None if target_class is None else str(target_class))
        with tempfile.TemporaryDirectory() as empty_cache:  # singular vectors count toward the time
            os.environ["FOOLSCOPE_CACHE"] = empty_cache
            run, seconds = time_call(partial(craft_universal, model, seeded_attack))
        counts = {name: dataset.count_successes(name, run.perturbation, target_class) for name in scored_models}
        results.add_row(case=case, seed=seed, counts=counts, passes=round(seconds / measure_pass_seconds(model)))


def format_rate(success_count: int, image_count: int) -> str:
    """Format a percentage with its 95% Wilson interval."""
    lower, upper = compute_wilson_interval(success_count, image_count)
    return f"{100 * success_count / image_count:.1f} [{100 * lower:.1f}, {100 * upper:.1f}]"


def print_case(results: ResultStore, case: str) -> None:
    """Print a Markdown row for each scored model: the mean rate, each seed's rate, and the mean cost in passes."""
    rows = results.get_rows(case=case)
    pass_count = fmean(row["passes"] for row in rows)
    for model_name in rows[0]["counts"]:
        counts = [row["counts"][model_name] for row in rows]
        mean_rate = fmean(success_count / image_count for success_count, image_count in counts)
        seed_rates = "; ".join(format_rate(*count) for count in counts)
        print(f"| {case} | {model_name} | {mean_rate:.1%} | {seed_rates} | {pass_count:.0f} passes |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--only", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help=f"one seed of {QUICK_CASE} on {QUICK_IMAGE_COUNT} images")
    arguments = parser.parse_args()
    dataset = BenchmarkDataset(arguments.photos, QUICK_IMAGE_COUNT if arguments.quick else None)
    results = ResultStore("universal-quick" if arguments.quick else "universal", arguments.photos)
    for case in [QUICK_CASE] if arguments.quick else arguments.only:
        measure_case(dataset, results, case, 1 if arguments.quick else arguments.seeds)
        print_case(results, case)


if __name__ == "__main__":
    main()
