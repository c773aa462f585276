"""Remake the class embeddings that make DINOv2 a classifier.

    python scripts/make_prototypes.py CLASSES

CLASSES is an ImageFolder with every ImageNet class. A class's prototype is the mean direction of its images.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save

from foolscope import load_photo
from foolscope.data.class_names import get_imagenet_labels, require_class_index
from foolscope.data.files import list_image_files
from foolscope.models.encoders import load_encoder
from foolscope.models.prototypes import get_prototypes_path
from foolscope.models.registry import MODELS
from foolscope.utils.paths import write_atomically


def make_prototypes(directory: Path) -> None:
    spec = MODELS["dinov2_s_14"]
    encoder = load_encoder(spec)
    labels = get_imagenet_labels()
    mean, std = torch.tensor([spec.mean, spec.std])[..., None, None]
    sums = torch.zeros(len(labels), encoder.config.hidden_size)
    for path in list_image_files(directory):
        image = (load_photo(path, size=spec.size) / 255 - mean) / std
        with torch.no_grad():
            embedding = F.normalize(encoder(pixel_values=image[None]).pooler_output)[0]
        sums[require_class_index(path.parent.name, labels, "ImageNet")] += embedding
    write_atomically(get_prototypes_path(spec), save({"embeddings": F.normalize(sums).half()}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("classes", type=Path)
    make_prototypes(parser.parse_args().classes)
