import json
import os
from functools import partial

import pytest
import torch
from hypothesis import settings
from safetensors.torch import save_file
from tiny_models import LABELS, train_tiny_classifier

from foolscope import UniversalAttack
from foolscope.data.images import to_pil
from foolscope.data.samples import load_samples

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def isolate_cache_directory(tmp_path_factory):
    os.environ["FOOLSCOPE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def model():
    """A tiny CNN, trained so that sample image i has class i, for each of `LABELS`."""
    return train_tiny_classifier()


@pytest.fixture(scope="session")
def photos():
    """The sample images: uint8, (3, 224, 224) each."""
    return list(load_samples().values())


@pytest.fixture(scope="session")
def image_folder(tmp_path_factory, photos):
    """An ImageFolder of the tiny model's classes: each sample image and its horizontal flip."""
    directory = tmp_path_factory.mktemp("photos")
    for label, image in zip(LABELS, photos, strict=False):
        (directory / label).mkdir()
        for index, variant in enumerate((image, image.flip(2))):
            to_pil(variant).save(directory / label / f"{label}{index}.png")
    return directory


@pytest.fixture(scope="session")
def own_model(tmp_path_factory):
    """The path of the JSON config of a small custom model."""
    import timm  # takes seconds to import

    directory = tmp_path_factory.mktemp("own")
    torch.manual_seed(0)
    save_file(
        timm.create_model("test_resnet", num_classes=len(LABELS), zero_init_last=False).state_dict(),
        directory / "w.safetensors",
    )
    config = {"architecture": "test_resnet", "weights": "w.safetensors", "labels": LABELS}
    (directory / "own.json").write_text(json.dumps(config))
    return str(directory / "own.json")


@pytest.fixture(scope="module")
def brief_universal_runs():
    """Limits the two universal attacks that an audit runs at each ε to five steps."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("foolscope.evaluation.audit.auditor.UniversalAttack", partial(UniversalAttack, steps=5))
        yield
