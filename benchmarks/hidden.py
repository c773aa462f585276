"""The invisible and shareable aims on ResNet-50, beside Foolbox's minimum-norm attacks. It resumes.

    python benchmarks/hidden.py SOURCE_DIRECTORY TARGET_DIRECTORY [--only CASE ...] [--pairs N]

The Foolbox rows need `pip install foolbox`.
"""

import argparse
import io
import shutil
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean, median

import torch
from common import ResultStore, iterate_targets, list_shuffled_images, measure_pass_seconds, time_call
from PIL import Image
from playwright.sync_api import Page, sync_playwright
from torchvision import transforms

from foolscope import Classifier, Perturbation, TargetAttack, load_classifier, load_photo
from foolscope.attacks.base import AttackInputs, Target
from foolscope.constants import TARGET_EPS, Aim
from foolscope.criteria import is_adversarial
from foolscope.data.images import UInt8Image, from_pil, to_float_batch, to_pil
from foolscope.metrics import compute_psnr, compute_ssim
from foolscope.ui.display import get_image_url
from foolscope.utils.progress import get_last_item

ENLARGED_SIDE = 1600  # the source images are smaller than the 800 pixels that posting reduces to
SCREENSHOT_WIDTH = 280  # of an image on the page, in a window 1280 pixels wide
STANDARD_CROP = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224)])
CHROMIUM_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
CHANNEL_NAMES = ("exact", "posted", "screenshot")


class ClassifierModule(torch.nn.Module):
    """Foolbox accepts only an `nn.Module`."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.classifier(images)


def is_target_predicted(model: Classifier, image: UInt8Image, class_id: int) -> bool:
    return bool(is_adversarial(model.compute_logits(image).argmax(1), target=class_id))


def run_aim(aim: Aim, model: Classifier, source: UInt8Image, target: UInt8Image, class_id: int) -> Perturbation:
    event = get_last_item(TargetAttack(aim=aim).run(AttackInputs([model], source, Target(target))))
    if event.perturbation is None:
        raise RuntimeError(f"aim={aim!r} yielded no perturbation.")
    return event.perturbation.cpu()


def run_foolbox(name: str, model: Classifier, source: UInt8Image, target: UInt8Image, class_id: int) -> Perturbation:
    """Run Foolbox's default 100 steps, then scale the result up until it succeeds after rounding to 8 bits."""
    import foolbox  # optional

    images = to_float_batch(source, model.device)
    criterion = foolbox.criteria.TargetedMisclassification(torch.tensor([class_id], device=model.device))
    foolbox_model = foolbox.PyTorchModel(ClassifierModule(model).eval(), (0, 1), model.device)
    delta = getattr(foolbox.attacks, name)().run(foolbox_model, images, criterion) - images
    for exponent in range(60):
        perturbation = Perturbation.from_unit(delta * 1.03**exponent * 255 / TARGET_EPS, TARGET_EPS).cpu()
        if is_target_predicted(model, perturbation.apply(source), class_id):
            break
    return perturbation


CASES: dict[str, Callable[[Classifier, UInt8Image, UInt8Image, int], Perturbation]] = {
    "invisible": partial(run_aim, "invisible"),
    "foolbox-ddn": partial(run_foolbox, "DDNAttack"),
    "foolbox-fmn": partial(run_foolbox, "L2FMNAttack"),
    "shareable": partial(run_aim, "shareable"),
    "shareable-small": partial(run_aim, "shareable"),
}


def simulate_posting(adversarial: UInt8Image) -> UInt8Image:
    """Resize, compress and crop with Pillow and torchvision, independently of `foolscope.transforms`."""
    image = to_pil(adversarial)
    image.thumbnail((800, 800))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=75)
    return from_pil(STANDARD_CROP(Image.open(buffer)))


def take_screenshot(page: Page, adversarial: UInt8Image) -> UInt8Image:
    """Return Chromium's rendering of the image as the page shows it, after the standard crop."""
    page.set_content(f'<img width="{SCREENSHOT_WIDTH}" src="{get_image_url(adversarial)}">')
    screenshot = Image.open(io.BytesIO(page.locator("img").screenshot()))
    return from_pil(STANDARD_CROP(screenshot.convert("RGB")))


def measure_case(case: str, arguments: argparse.Namespace, model: Classifier, page: Page) -> None:
    """Attack the pairs that have no stored result, and print the case's table row."""
    results = ResultStore("hidden", arguments.source_directory, arguments.target_directory)
    seconds_per_pass = measure_pass_seconds(model)
    source_paths = list_shuffled_images(arguments.source_directory)
    pairs = zip(source_paths, iterate_targets(arguments.target_directory, model, odd=True), strict=False)
    for pair_index, (path, (target, class_id)) in enumerate(islice(pairs, arguments.pairs)):
        if results.get_rows(case=case, pair=pair_index):
            continue
        source = load_photo(path, size=ENLARGED_SIDE if case == "shareable" else model.shape)
        perturbation, seconds = time_call(partial(CASES[case], model, source, target, class_id))
        adversarial = perturbation.apply(source)
        received_images = (adversarial, simulate_posting(adversarial), take_screenshot(page, adversarial))
        successes = [is_target_predicted(model, image, class_id) for image in received_images]
        results.add_row(
            case=case,
            pair=pair_index,
            passes=round(seconds / seconds_per_pass, 1),
            psnr=round(compute_psnr(source, adversarial) or 0, 2),
            ssim=round(compute_ssim(source, adversarial), 4),
            **dict(zip(CHANNEL_NAMES, successes, strict=True)),
        )
    rows = [row for row in results.get_rows(case=case) if row["pair"] < arguments.pairs]
    rates = " | ".join(f"{name} {100 * fmean(row[name] for row in rows):.0f}" for name in CHANNEL_NAMES)
    medians = " | ".join(f"{name} {median(row[name] for row in rows):.4g}" for name in ("psnr", "ssim", "passes"))
    print(f"| {case} | n = {len(rows)} | {rates} | {medians} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source_directory", type=Path)
    parser.add_argument("target_directory", type=Path)
    parser.add_argument("--only", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--pairs", type=int, default=100)
    arguments = parser.parse_args()
    model = load_classifier("resnet50")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS).new_page()
        for case in arguments.only:
            measure_case(case, arguments, model, page)


if __name__ == "__main__":
    main()
