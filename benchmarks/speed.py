"""Seconds for each feature, through the API and the command line, on a GPU if there is one.

python benchmarks/speed.py [commands] [api]

Run it on a quiet machine. With no argument it runs both.
"""

import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from common import measure_pass_seconds, measure_peak_bytes
from PIL import Image

from foolscope import PGD, TargetAttack, UniversalAttack, craft_target, craft_universal, load_classifier, load_photo
from foolscope.data.samples import SAMPLE_DIRECTORY
from foolscope.utils.devices import choose_device, describe_device
from foolscope.utils.paths import ASSETS

DOG, KOALA = SAMPLE_DIRECTORY / "dog.png", SAMPLE_DIRECTORY / "koala.png"


@contextmanager
def print_duration(name: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    print(f"| {name} | {time.perf_counter() - started:.1f} |", flush=True)


def time_api(directory: Path) -> None:
    """The first any-target run is cold: it also prepares the model."""
    vgg, resnet = load_classifier("vgg16"), load_classifier("resnet50")
    print(f"One pass: VGG-16 {measure_pass_seconds(vgg):.3f} s, ResNet-50 {measure_pass_seconds(resnet):.3f} s")
    small, large, koala = load_photo(DOG), load_photo(directory / "12mp.jpg", size="full"), load_photo(KOALA)
    for name, source, attack in (
        ("Transfer, cold", small, TargetAttack()),
        ("Transfer", small, TargetAttack()),
        ("Transfer, 12 megapixels", large, TargetAttack()),
        ("The generator alone", small, TargetAttack(steps=0)),
        ("Invisible", small, TargetAttack(aim="invisible")),
        ("Invisible, 12 megapixels", large, TargetAttack(aim="invisible")),
        ("Shareable", small, TargetAttack(aim="shareable")),
        ("Shareable, 12 megapixels", large, TargetAttack(aim="shareable")),
        ("PGD", small, PGD()),
    ):
        with print_duration(name):
            craft_target(source, koala, [resnet], attack)
    for name, universal in (("IntriUAP", UniversalAttack(recipe="paper")), ("IntriUAP+", UniversalAttack())):
        with print_duration(name):
            craft_universal(vgg, universal)


def time_commands(directory: Path) -> None:
    """Each in a new process, so with its imports and model loading."""
    for arguments in (
        ["--help"],
        ["classify", DOG],
        ["classify", "48mp.jpg"],
        ["target", DOG, KOALA, "--out", "target"],
        ["target", "12mp.jpg", KOALA, "--size", "full", "--out", "full"],
        ["figure", "target", "--out", "slide.png"],
        ["universal", "--model", "resnet50", "--access", "0.25", "--out", "universal"],
        ["ask", DOG, "dog", "koala"],
    ):
        with print_duration(" ".join(Path(argument).name for argument in map(str, arguments))):
            peak = measure_peak_bytes(arguments, directory)
        print(f"  peak memory {peak / 2**30:.1f} GiB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        Image.open(DOG).resize((6928, 6928)).save(Path(directory, "48mp.jpg"), quality=90)
        Image.open(ASSETS / "photos/dog.jpg").resize((4000, 3000)).save(Path(directory, "12mp.jpg"), quality=90)
        print(describe_device(choose_device()))
        parts = {"commands": time_commands, "api": time_api}  # commands first: a child's peak counts ours
        for chosen in sys.argv[1:] or parts:
            parts[chosen](Path(directory))
