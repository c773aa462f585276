"""The audit's search beside torchattacks' AutoAttack and APGD, and the audit's memory use.

    python benchmarks/audit.py zoo PHOTOS [-n 32] [--steps 100] [--quick]
    python benchmarks/audit.py apgd PHOTOS [--quick]
    python benchmarks/audit.py memory [--quick]

PHOTOS is any directory of at least ten photos, from which the models are trained. Finished rows are kept in
benchmarks/results, so an interrupted run resumes. The other attacks work on floats, which gives them slightly more
room than the 8-bit images of ours. It needs `pip install --no-deps torchattacks scipy`.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torchattacks
from audit_zoo import CLASS_COUNT, RANDOMIZED_MODELS, TRAINING_EPS, CropDataset, build_zoo, train_network
from common import BENCHMARK_DIRECTORY, measure_peak_bytes, time_call
from torch import nn

from foolscope.attacks.audit.attack import AuditAttack
from foolscope.data.images import to_pil
from foolscope.models.classifier import compute_weights_hash
from foolscope.utils.paths import compute_code_digest

type AttackCall = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

RESULTS_PATH = BENCHMARK_DIRECTORY / "results" / "audit.jsonl"
SCORING_DRAWS = 200
MEMORY_MODEL = """import torch
from torch import nn

def create_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.ReLU(), nn.Flatten(), nn.Linear(64, 4))
"""


def count_correct(network: nn.Module, images: torch.Tensor, labels: torch.Tensor, draws: int) -> float:
    """Return the mean number of correct predictions over `draws` passes."""
    with torch.no_grad():
        return sum(int((network(images).argmax(1) == labels).sum()) for _ in range(draws)) / draws


def measure_attack(
    key: list[object], attack: AttackCall, network: nn.Module, images: torch.Tensor, labels: torch.Tensor, draws: int
) -> tuple[float, float]:
    """Return the count that stays correct and the seconds taken, from the results file if it has them for `key`."""
    key = [*key, compute_weights_hash(network), len(images), torch.get_num_threads()]
    for line in RESULTS_PATH.read_text("utf-8").splitlines() if RESULTS_PATH.exists() else ():
        if (row := json.loads(line)).get("key") == key:
            return row["correct"], row["seconds"]
    torch.manual_seed(0)
    adversarial, seconds = time_call(partial(attack, images, labels))
    correct = count_correct(network, adversarial, labels, draws)
    RESULTS_PATH.parent.mkdir(exist_ok=True)
    with RESULTS_PATH.open("a", encoding="utf-8") as file:
        print(json.dumps({"key": key, "correct": correct, "seconds": seconds}), file=file)
    return correct, seconds


def compare_attacks(
    name: str, network: nn.Module, images: torch.Tensor, labels: torch.Tensor, eps: int, other: str, attack: AttackCall
) -> None:
    """Print one table row: our search beside `attack`, which is called `other`."""
    draws = SCORING_DRAWS if name in RANDOMIZED_MODELS else 1
    arguments = (network, images, labels, draws)
    our_correct_count, our_seconds = measure_attack(
        [name, eps, compute_code_digest()], partial(AuditAttack(eps=eps), network), *arguments
    )
    their_correct_count, their_seconds = measure_attack(
        [name, eps, other, torchattacks.__version__], attack, *arguments
    )
    print(
        f"| {name} | {eps} | {len(images)} | {count_correct(*arguments):.4g} "
        f"| {our_correct_count:.4g} | {their_correct_count:.4g} ({other}) "
        f"| {our_seconds:.1f} | {their_seconds:.1f} | {our_seconds / their_seconds:.2f} |",
        flush=True,
    )


def print_header() -> None:
    print("| Model | ε | n | Clean | Ours | Theirs | Our seconds | Their seconds | Ratio |\n" + "|---" * 9 + "|")


def create_autoattack(network: nn.Module, eps: int, version: str, steps: int) -> AttackCall:
    """Return AutoAttack with `steps` for APGD and FAB. The paper has 100, and torchattacks' default is 10."""
    attack = torchattacks.AutoAttack(network, eps=eps / 255, version=version, n_classes=CLASS_COUNT, seed=0)
    for component in attack._autoattack.attacks:  # the constructor does not expose it
        if hasattr(component, "steps"):
            component.steps = steps
    return attack


def run_zoo(directory: Path, count: int, eps: int, steps: int, names: list[str]) -> None:
    """Compare with AutoAttack, standard or rand, on each model of the zoo that `names` selects (default: all)."""
    torch.manual_seed(0)
    dataset = CropDataset(directory, side=16)
    zoo = build_zoo(dataset)
    images, labels = dataset.sample_batch(count)
    print_header()
    for name in names or zoo:
        model_eps = 2 * TRAINING_EPS if name == "adversarially trained" else eps
        version = "rand" if name in RANDOMIZED_MODELS else "standard"
        attack = create_autoattack(zoo[name], model_eps, version, steps)
        compare_attacks(name, zoo[name], images, labels, model_eps, f"{version}, {steps} steps", attack)


def run_apgd(directory: Path, count: int) -> None:
    """Compare with 100 steps of APGD on a larger adversarially trained model."""
    torch.manual_seed(0)
    dataset = CropDataset(directory, side=32)
    network = train_network(dataset, width=32, steps=500, eps=TRAINING_EPS)
    images, labels = dataset.sample_batch(count)
    print_header()
    attack = torchattacks.APGD(network, eps=16 / 255, steps=100)
    compare_attacks("adversarially trained, 32 pixels", network, images, labels, 16, "APGD", attack)


def run_memory(counts: tuple[int, int]) -> None:
    """Print the peak memory of the whole command, report included, for each number of images."""
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "memory_model.py").write_text(MEMORY_MODEL, "utf-8")
        (directory / "images").mkdir()
        for start, count in zip((0, *counts), counts, strict=False):
            for index in range(start, count):
                to_pil(torch.randint(256, (3, 32, 32), dtype=torch.uint8)).save(directory / "images" / f"{index}.png")
            command = ["audit", "memory_model:create_model", "images", "--eps", 64, "--unlabelled", "--out", count]
            print(f"{count} images: {measure_peak_bytes(command, directory) / 1e6:.0f} MB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["zoo", "apgd", "memory"])
    parser.add_argument("photos", type=Path, nargs="?", default=BENCHMARK_DIRECTORY.parent / "assets" / "photos")
    parser.add_argument("-n", type=int, help="the number of images")
    parser.add_argument("--eps", type=int, default=8, help="for the zoo's models other than the trained one")
    parser.add_argument("--steps", type=int, default=100, help="of AutoAttack's APGD and FAB")
    parser.add_argument("--model", action="append", default=[], help="only this model of the zoo")
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    if options.part == "zoo":
        quick_names = ["plain", "noise"] if options.quick else []
        run_zoo(options.photos, options.n or 32, options.eps, options.steps, options.model or quick_names)
    elif options.part == "apgd":
        run_apgd(options.photos, options.n or (50 if options.quick else 400))
    else:
        run_memory((1000, 2000) if options.quick else (1000, 10_000))
