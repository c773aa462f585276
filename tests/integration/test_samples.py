"""The sample photos, and what real weights say of them."""

import pytest
import torch

from foolscope import load_classifier
from foolscope.data.samples import get_sample_name, load_full_size_sample, load_samples
from foolscope.perturbation import Perturbation
from foolscope.runs.examples import load_example
from foolscope.runs.scoring import add_sample_predictions
from foolscope.ui.backend import InferenceBackend


def test_a_sample_is_recognised_by_its_pixels_in_either_size():
    assert get_sample_name(load_samples()["koala"].clone()) == "koala"
    assert get_sample_name(load_full_size_sample("dog").clone()) == "dog"
    assert get_sample_name(load_samples()["koala"].flip(2)) == ""
    assert get_sample_name(None) == ""


def test_a_stored_gallery_matches_the_model_and_supplies_the_next_runs_baselines(monkeypatch):
    run = load_example("universal_resnet50")
    assert add_sample_predictions(run, load_classifier("resnet50", "cpu")).record.gallery == run.record.gallery
    monkeypatch.setattr(Perturbation, "create_noise", None)
    assert InferenceBackend("cpu").add_gallery(run).record.gallery == run.record.gallery


@pytest.mark.parametrize("model_name", ["vgg16", "densenet121", "vit_b_16", "siglip_b_16", "resnet18.a1_in1k"])
def test_real_weights_classify_the_samples(model_name):
    images = torch.stack([load_samples()[name] for name in ("koala", "bison")])
    assert [top[0].label for top in load_classifier(model_name, "cpu").predict(images)] == ["koala", "bison"]


def test_dinov2s_shipped_prototypes_are_in_imagenets_order():
    images = torch.stack([load_samples()[name] for name in ("koala", "macaw", "panda")])
    labels = [top[0].label for top in load_classifier("dinov2_s_14", "cpu").predict(images)]
    assert labels == ["koala", "macaw", "giant panda"]
