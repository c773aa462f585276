"""PGD beside torchattacks and Foolbox on a stock ResNet-50, the cost of batched any-target attacks, and memory.

    pip install foolbox && pip install --no-deps torchattacks
    python benchmarks/pgd.py IMAGE_DIRECTORY [--eps 1] [--batch-sizes 1 8 64] [--quick]

IMAGE_DIRECTORY has one subdirectory for each ImageNet synset. Every library gets the same module, images, ε, 10 steps
of ε/4 and a random start. A small ε is our worst case, because images then take more steps to fool.
At batch size 64, the other libraries need 7 GB of memory or more.
"""

import argparse
import os
import resource
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest.mock import patch

import foolbox
import torch
import torchattacks
import torchvision
from common import list_shuffled_images, time_call
from torch import nn

from foolscope import PGD, TargetAttack, load_classifier, load_photo
from foolscope.data.class_names import get_imagenet_labels, require_class_index
from foolscope.models.classifier import Classifier
from foolscope.utils.devices import choose_device, describe_device, supports_bfloat16

STEP_COUNT = 10
RELATIVE_STEP_SIZE = 2.5 / STEP_COUNT
MIN_IMAGE_COUNT = 8
BASELINE = "torchattacks"

type BatchAttack = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def create_stock_module(classifier: Classifier) -> nn.Module:
    """Return torchvision's ResNet-50 with the weights of `classifier`, on [0, 1] images.

    It is frozen, which spares Foolbox the gradients of the weights.
    """
    network = torchvision.models.resnet50()
    network.load_state_dict(classifier.network.state_dict())
    module = nn.Sequential(torchvision.transforms.Normalize(classifier.mean, classifier.std), network)
    return module.eval().requires_grad_(False).to(classifier.device)


def load_images(directory: Path, count: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `count` seeded random images of `directory` as floats, and their class indices."""
    paths = list_shuffled_images(directory)[:count]
    labels = [require_class_index(path.parent.name, get_imagenet_labels(), "ImageNet") for path in paths]
    return torch.stack([load_photo(path) for path in paths]).to(device) / 255, torch.tensor(labels, device=device)


def create_attacks(module: nn.Module, eps: int, device: torch.device) -> dict[str, BatchAttack]:
    """Return each library's PGD, by the name to print."""
    radius = eps / 255
    ours = partial(PGD(eps=eps, steps=STEP_COUNT), module)
    foolbox_model = foolbox.PyTorchModel(module, bounds=(0, 1), device=device)
    foolbox_attack = foolbox.attacks.LinfPGD(rel_stepsize=RELATIVE_STEP_SIZE, steps=STEP_COUNT)
    in_float32 = patch.dict(os.environ, FOOLSCOPE_FLOAT32="1")
    attacks: dict[str, BatchAttack] = {
        BASELINE: torchattacks.PGD(module, eps=radius, alpha=RELATIVE_STEP_SIZE * radius, steps=STEP_COUNT),
        "Foolbox": lambda images, labels: foolbox_attack(foolbox_model, images, labels, epsilons=radius)[1],
        "ours, float32": in_float32(lambda images, labels: ours(images, labels)),
        "ours, float32, early_stop=False": in_float32(lambda images, labels: ours(images, labels, early_stop=False)),
    }
    if supports_bfloat16(device):
        attacks["ours, bfloat16"] = ours
    return attacks


def attack_in_batches(attack: BatchAttack, images: torch.Tensor, labels: torch.Tensor, batch_size: int) -> torch.Tensor:
    """Return the adversarial images on the CPU, which also waits for the device to finish."""
    batches = zip(images.split(batch_size), labels.split(batch_size), strict=True)
    return torch.cat([attack(*batch) for batch in batches]).cpu()


def count_matches(model: Callable[[torch.Tensor], torch.Tensor], images: torch.Tensor, classes: torch.Tensor) -> int:
    """Return the number of `images` that `model` assigns to `classes`."""
    with torch.no_grad():
        predicted = torch.cat([model(batch.to(classes.device)).argmax(1) for batch in images.split(4)])
    return int((predicted == classes).sum())


def report_memory(attack: BatchAttack, images: torch.Tensor, labels: torch.Tensor, batch_count: int) -> None:
    """Print the process's peak memory as the number of batches grows. It must run before any larger batch."""
    peaks = []
    for _ in range(batch_count):
        attack(images[:2], labels[:2])
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
    print(f"\nPeak memory after each of {batch_count} batches, MB: {peaks}")


def report_pgd(
    module: nn.Module, attacks: dict[str, BatchAttack], images: torch.Tensor, labels: torch.Tensor, batch_size: int
) -> None:
    """Print one table row for each of `attacks`, the first of which is the baseline."""
    clean_count = count_matches(module, images, labels)
    seconds_by_name = {}
    for name, attack in attacks.items():
        adversarial, seconds_by_name[name] = time_call(partial(attack_in_batches, attack, images, labels, batch_size))
        seconds = seconds_by_name[name]
        print(
            f"| {batch_size} | {name} | {seconds / len(images):.3f} | {seconds / seconds_by_name[BASELINE]:.2f} "
            f"| {count_matches(module, adversarial, labels)} of {len(images)} | {clean_count} |",
            flush=True,
        )


def report_any_target(classifier: Classifier, images: torch.Tensor, step_count: int | None) -> None:
    """Print the time for each image of the any-target attack, singly and in one batch."""
    attack = TargetAttack(steps=step_count)
    targets = images.roll(1, 0)
    with torch.no_grad():
        classes = classifier(targets).argmax(1)

    def attack_batch(sources: torch.Tensor, target_images: torch.Tensor) -> torch.Tensor:
        return attack(classifier, sources, targets=target_images)

    TargetAttack(steps=1)(classifier, images[:1], targets=targets[:1])  # fills the per-model caches
    print("\n| Any-target batch size | Seconds for each image | Targets reached |\n|---|---|---|")
    for batch_size in (1, len(images)):
        adversarial, seconds = time_call(partial(attack_in_batches, attack_batch, images, targets, batch_size))
        reached_count = count_matches(classifier, adversarial, classes)
        print(f"| {batch_size} | {seconds / len(images):.3f} | {reached_count} of {len(images)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--eps", type=int, default=1, help="Out of 255.")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 8, 64])
    parser.add_argument("--quick", action="store_true", help="Batch sizes 1 and 4 only, on 4 images.")
    arguments = parser.parse_args()
    batch_sizes = (1, 4) if arguments.quick else arguments.batch_sizes
    min_image_count = 4 if arguments.quick else MIN_IMAGE_COUNT

    device = choose_device()
    classifier = load_classifier("resnet50", device)
    module = create_stock_module(classifier)
    images, labels = load_images(arguments.directory, max(batch_sizes), device)
    attacks = create_attacks(module, arguments.eps, device)
    print(f"{describe_device(device)}, ε = {arguments.eps}/255, {STEP_COUNT} steps")
    report_memory(
        partial(PGD(eps=arguments.eps, steps=STEP_COUNT), module), images, labels, 4 if arguments.quick else 20
    )
    report_any_target(classifier, images[:4], 4 if arguments.quick else None)

    attacks[BASELINE](images[:1], labels[:1])  # creates the float32 kernels outside the timings
    print("\n| Batch size | PGD | Seconds for each image | Relative time | Robust | Correct when clean |")
    print("|---|---|---|---|---|---|")
    for batch_size in batch_sizes:
        image_count = max(batch_size, min_image_count)
        report_pgd(module, attacks, images[:image_count], labels[:image_count], batch_size)


if __name__ == "__main__":
    main()
