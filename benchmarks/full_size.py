"""The stored IntriUAP+ pattern on photos that are larger than VGG-16's input, beside the same photos at its input size.

python benchmarks/full_size.py PHOTOS [--photos N] [--side PIXELS]
"""

import argparse
from pathlib import Path

import torch
from common import list_shuffled_images
from universal import format_rate, get_classifier, predict_classes

from foolscope import load_photo
from foolscope.criteria import is_adversarial
from foolscope.data.images import resize_to_fill
from foolscope.runs.examples import load_example


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--photos", type=int, default=200)
    parser.add_argument("--side", type=int, default=900)
    arguments = parser.parse_args()
    perturbation = load_example("universal_vgg16").perturbation
    shape = get_classifier("vgg16").shape
    paths = list_shuffled_images(arguments.directory)[: arguments.photos]
    large_images = torch.stack([load_photo(path, size=arguments.side) for path in paths])
    small_images = resize_to_fill(large_images, shape)
    reference = predict_classes("vgg16", small_images)
    for title, images in (("after resizing", small_images), (f"at {arguments.side} pixels", large_images)):
        success_count = int(is_adversarial(predict_classes("vgg16", perturbation.apply(images)), reference).sum())
        print(f"| Added {title} | n = {len(paths)} | {format_rate(success_count, len(paths))} |", flush=True)


if __name__ == "__main__":
    main()
