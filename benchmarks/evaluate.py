"""The evaluator's throughput beside the bare model's, and its peak memory as the number of images grows.

python benchmarks/evaluate.py IMAGES [--quick]
"""

import argparse
import resource
import tempfile
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

import torch
from common import measure_peak_bytes, time_call
from safetensors.torch import save_file
from timm import create_model

from foolscope import FGSM, load_classifier, measure, open_run
from foolscope.data.files import list_image_files
from foolscope.utils.paths import CHECKPOINTS

RUN_PATH = CHECKPOINTS / "runs/universal_resnet50.zip"
PASSES_PER_IMAGE = 3  # clean, attacked and with noise
LOADER_BATCH_SIZE = 64
TINY_SIDE = 32


def link_images(paths: list[Path], count: int, directory: Path) -> Path:
    """Fill the new `directory` with `count` links to `paths`, and return it."""
    directory.mkdir()
    for index, path in zip(range(count), cycle(paths)):
        (directory / f"{index}{path.suffix}").symlink_to(path.resolve())
    return directory


def create_tiny_model(directory: Path) -> Path:
    """Return the description of a model so small that any growth in memory is the evaluator's."""
    save_file(create_model("test_resnet").state_dict(), directory / "tiny.safetensors")
    path = directory / "tiny.json"
    path.write_text(f'{{"architecture": "test_resnet", "weights": "tiny.safetensors", "size": {TINY_SIDE}}}')
    return path


def report_directory_memory(model_path: Path, directories: list[Path]) -> None:
    """Print the peak memory of `foolscope evaluate` on each of `directories`."""
    for directory in directories:
        peak_bytes = measure_peak_bytes(["evaluate", RUN_PATH, directory, "--model", model_path], model_path.parent)
        print(f"Directory of {directory.name} images: peak memory {peak_bytes / 1e9:.2f} GB")


def report_loader_memory(model_path: Path, batch_count: int) -> None:
    """Print this process's peak memory after a quarter and after all of the batches of one `measure` call."""

    def generate_batches() -> Iterator[torch.Tensor]:
        for index in range(1, batch_count + 1):
            yield torch.rand(LOADER_BATCH_SIZE, 3, TINY_SIDE, TINY_SIDE)
            if index in (batch_count // 4, batch_count):
                peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
                print(f"FGSM after {index} batches of {LOADER_BATCH_SIZE}: peak memory {peak_bytes / 1e9:.3f} GB")

    measure(FGSM(), [load_classifier(str(model_path))], generate_batches())


def report_throughput(directory: Path, image_count: int) -> None:
    """Print the forward passes a second of `measure` on `directory`, decoding included, and of the bare network."""
    model = load_classifier("resnet50")
    run = open_run(RUN_PATH)
    batch = torch.rand(model.batch_size, 3, *model.shape).contiguous(memory_format=torch.channels_last)
    pass_count = PASSES_PER_IMAGE * image_count
    batch_count = max(1, pass_count // len(batch))
    model.network(batch.to(model.device))
    _, bare_seconds = time_call(lambda: [model.network(batch.to(model.device)).cpu() for _ in range(batch_count)])
    _, seconds = time_call(lambda: measure(run, [model], directory))
    bare_rate = batch_count * len(batch) / bare_seconds
    print(f"ResNet-50: {pass_count / seconds:.1f} images a second; the bare model {bare_rate:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    paths = list_image_files(arguments.images)
    directory_sizes = (100, 1000) if arguments.quick else (500, 50_000)
    throughput_size = 32 if arguments.quick else 160
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        model_path = create_tiny_model(root)
        report_directory_memory(model_path, [link_images(paths, size, root / str(size)) for size in directory_sizes])
        report_loader_memory(model_path, 80 if arguments.quick else 800)
        report_throughput(link_images(paths, throughput_size, root / "throughput"), throughput_size)


if __name__ == "__main__":
    main()
