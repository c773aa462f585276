"""Shows on a CPU that the one-pass recipe generalizes to unknown classes, with a small extractor at 32 pixels.

python benchmarks/one_pass.py PHOTOS CLASSES [--samples N]

The extractor learns 200 classes of CLASSES. The generator trains on 100 of them, and attacks PHOTOS toward the others.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from foolscope import Classifier, TargetAttack, load_photo
from foolscope.attacks.gaker.patch_unet import PatchUNetArchitecture
from foolscope.criteria import is_adversarial
from foolscope.data.files import list_image_files
from foolscope.evaluation.results import format_rate
from foolscope.training.augmentation import augment_targets
from foolscope.training.config import PRESETS, TrainingConfig
from foolscope.training.trainer import train_generator
from foolscope.utils.devices import mixed_precision

IMAGE_SIZE = 32
CLASS_COUNT = 200
EXTRACTOR_STEPS = 800
ARCHITECTURE = PatchUNetArchitecture(widths=(64, 64, 64), embedding=128)


def load_images(paths: list[Path], size: int = IMAGE_SIZE) -> torch.Tensor:
    return torch.stack([load_photo(path, size=size) for path in paths])


def train_extractor(paths: list[Path]) -> Classifier:
    """Train a five-layer CNN to tell which of the images at `paths` a random crop is from."""
    torch.manual_seed(0)
    layers: list[nn.Module] = []
    for inputs, outputs, stride in ((3, 32, 2), (32, 32, 1), (32, 64, 2), (64, 64, 1), (64, 128, 2)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, len(paths)))
    images = load_images(paths, IMAGE_SIZE + 4)
    optimizer = torch.optim.AdamW(network.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=EXTRACTOR_STEPS)
    for _ in range(EXTRACTOR_STEPS):
        classes = torch.randint(len(paths), (32,))
        crops = augment_targets(images[classes], IMAGE_SIZE)
        with mixed_precision(crops.device):
            loss = F.cross_entropy(network(crops), classes)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
    labels = [path.parent.name for path in paths]
    return Classifier.from_module(network, labels=labels, name="small", size=IMAGE_SIZE, mean=[0], std=[1])


def train_small_generator(model: Classifier, paths: list[Path], directory: Path, sample_count: int) -> Path:
    """Train on the images at `paths`, which lie in class directories, and return the checkpoint's directory."""
    for path in paths:
        shutil.copytree(path.parent, directory / "known" / path.parent.name)
    overrides = {"architecture": ARCHITECTURE, "samples": sample_count, "batch": 32, "learning_rate": 5e-3}
    config = TrainingConfig(
        folder=directory / "known",
        sources=directory / "known",
        extractor=model.name,
        preset="one-pass",
        recipe=PRESETS["one-pass"].model_copy(update=overrides),
    )
    for _ in train_generator(config, model, directory / "generator"):
        pass
    return directory / "generator"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("classes", type=Path)
    parser.add_argument("--samples", type=int, default=32_000)
    arguments = parser.parse_args()
    paths = list_image_files(arguments.classes)
    paths = paths[:: len(paths) // CLASS_COUNT][:CLASS_COUNT]
    model = train_extractor(paths)
    sources = load_images(list_image_files(arguments.photos)) / 255
    with tempfile.TemporaryDirectory() as directory:
        generator = train_small_generator(model, paths[::2], Path(directory), arguments.samples)
        for split, first_class in (("known", 0), ("unknown", 1)):
            classes = (2 * torch.arange(len(sources)) + first_class) % CLASS_COUNT
            targets = load_images(paths)[classes] / 255
            adversarial = TargetAttack(steps=0)(model, sources, targets=targets, generator=str(generator))
            for name, images in (("clean", sources), ("generator", adversarial)):
                hit_count = int(is_adversarial(model(images).argmax(1), target=classes).sum())
                print(f"| {split} | {name} | {hit_count} of {len(images)} | {format_rate(hit_count, len(images))} |")


if __name__ == "__main__":
    main()
