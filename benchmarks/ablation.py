"""Ablation of IntriUAP+: the live schedule with one component removed. Completed rows are not measured again.

python benchmarks/ablation.py PHOTOS [MODEL ...] [--quick]
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch
from common import ResultStore
from universal import QUICK_IMAGE_COUNT, BenchmarkDataset, format_rate, get_classifier

from foolscope import Classifier, Perturbation
from foolscope.attacks.intriuap.plus import craft_tile
from foolscope.attacks.intriuap.schedules import Stage, choose_schedule
from foolscope.constants import UNIVERSAL_EPS
from foolscope.data.images import STANDARD_SIDE
from foolscope.utils.progress import get_last_item


def remove_tiling(stage: Stage) -> Stage:
    """Use one whole image in each step, with the same total number of pixels."""
    step_count = round(stage.step_count * stage.batch_size * (stage.tile_size / STANDARD_SIDE) ** 2)
    return replace(stage, tile_size=STANDARD_SIDE, batch_size=1, step_count=step_count)


VARIANTS: dict[str, Callable[[Stage], Stage]] = {
    "baseline": lambda stage: stage,
    "no tiling": remove_tiling,
    "gray backgrounds": lambda stage: replace(stage, contrast=(0, 0)),
    "constant contrast": lambda stage: replace(stage, contrast=(1, 1)),
    "no logit objective": lambda stage: replace(stage, objective="activation"),
    "exact ReLU gradients": lambda stage: replace(stage, gate_width=1e-6),
}
QUICK_VARIANT = "gray backgrounds"


def craft_variant(model: Classifier, variant: str) -> Perturbation:
    """Run the live schedule at seed 0, with `VARIANTS[variant]` applied to each stage."""
    schedule = choose_schedule(model, model.layers, "live")
    schedule = replace(schedule, stages=tuple(map(VARIANTS[variant], schedule.stages)))
    events = craft_tile(model, model.layers, eps=UNIVERSAL_EPS, schedule=schedule, rng=torch.Generator().manual_seed(0))
    return cast(Perturbation, get_last_item(events).perturbation)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("models", nargs="*", default=["resnet50", "vgg16"])
    parser.add_argument("--quick", action="store_true", help="one variant of the first model, on few images")
    arguments = parser.parse_args()
    dataset = BenchmarkDataset(arguments.photos, QUICK_IMAGE_COUNT if arguments.quick else None)
    results = ResultStore("ablation-quick" if arguments.quick else "ablation", arguments.photos)
    for model_name in arguments.models[:1] if arguments.quick else arguments.models:
        for variant in [QUICK_VARIANT] if arguments.quick else VARIANTS:
            if not results.get_rows(model=model_name, case=variant):
                counts = dataset.count_successes(model_name, craft_variant(get_classifier(model_name), variant))
                results.add_row(model=model_name, case=variant, counts=counts)
    for row in results.get_rows():
        print(f"| {row['model']} | {row['case']} | {format_rate(*row['counts'])} |")


if __name__ == "__main__":
    main()
