"""What the benchmarks share: the unit of time, a command's memory, and a results file that lets them resume."""

import copy
import hashlib
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import torch

from foolscope import load_photo
from foolscope.data.class_names import find_class_index
from foolscope.data.files import list_image_files
from foolscope.data.images import UInt8Image
from foolscope.models.classifier import Classifier
from foolscope.utils.devices import choose_device, describe_device, supports_bfloat16
from foolscope.utils.paths import CHECKPOINTS, compute_code_digest

BENCHMARK_DIRECTORY = Path(__file__).parent


def time_call[T](function: Callable[[], T]) -> tuple[T, float]:
    """On one CPU thread, in that thread's own seconds, so that other jobs on the machine do not count."""
    is_single_threaded = torch.get_num_threads() == 1 and choose_device().type == "cpu"
    clock = time.process_time if is_single_threaded else time.perf_counter
    start_time = clock()
    return function(), clock() - start_time


def measure_pass_seconds(model: Classifier, repeats: int = 3) -> float:
    """One forward and backward to the input, at batch 1, as the library ships the model."""
    network = copy.deepcopy(model.network).to(memory_format=torch.contiguous_format)
    images = torch.rand(1, 3, *model.shape, device=model.device, requires_grad=True)
    times = [
        time_call(lambda: float(torch.autograd.grad(network(images).sum(), images)[0].sum()))[1]
        for _ in range(repeats + 1)
    ]
    return median(times[1:])


def measure_peak_bytes(arguments: list[Any], directory: Path) -> int:
    """Run a `foolscope` command in `directory`. On Linux the peak is never below this process's own size."""
    command = [sys.executable, "-m", "foolscope", *map(str, arguments)]
    _, status, usage = os.wait4(subprocess.Popen(command, cwd=directory, stderr=subprocess.DEVNULL).pid, 0)
    assert status == 0
    return usage.ru_maxrss * 1024


def list_shuffled_images(directory: Path, seed: int = 0) -> list[Path]:
    paths = list_image_files(directory)
    random.Random(seed).shuffle(paths)
    return paths


def iterate_targets(directory: Path, model: Classifier, *, odd: bool) -> Iterator[tuple[UInt8Image, int]]:
    """Photos that the model recognises. With `odd`, of the classes that no shipped generator or tuning saw."""
    for path in list_shuffled_images(directory, seed=1):
        class_id = find_class_index(path.parent.name, model.labels)
        if class_id is not None and (class_id % 2 or not odd):
            photo = load_photo(path)
            if model.compute_logits(photo).argmax() == class_id:
                yield photo, class_id


class ResultStore:
    """Rows in results/NAME.jsonl. Only those of this very code, weights, hardware and data count as done."""

    def __init__(self, name: str, *data: Path) -> None:
        files = [*sorted(BENCHMARK_DIRECTORY.glob("*.py")), *sorted((CHECKPOINTS / "generators").iterdir())]
        digest = hashlib.sha256(b"".join(path.read_bytes() for path in files))
        digest.update(repr([[path.name for path in list_image_files(directory)] for directory in data]).encode())
        device = choose_device()
        self.path = BENCHMARK_DIRECTORY / "results" / f"{name}.jsonl"
        self.fingerprint = {
            "code": f"{compute_code_digest()}-{digest.hexdigest()[:8]}",
            "device": describe_device(device) + ", bfloat16" * supports_bfloat16(device),
        }

    def get_rows(self, **matching: Any) -> list[dict[str, Any]]:
        lines = self.path.read_text("utf-8").splitlines() if self.path.exists() else []
        return [row for row in map(json.loads, lines) if (self.fingerprint | matching).items() <= row.items()]

    def add_row(self, **row: Any) -> None:
        self.path.parent.mkdir(exist_ok=True)
        with self.path.open("a", encoding="utf-8") as file:
            print(json.dumps(row | self.fingerprint), file=file)
