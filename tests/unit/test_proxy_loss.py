"""Encoders that stand in for a vision-language model in the transfer attack."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st

from foolscope import Classifier, TargetAttack, craft_target
from foolscope.attacks import transfer
from foolscope.attacks.optim.feature_matching import ImageTextProxyLoss, VLMProxyLoss, _sample_view
from foolscope.attacks.optim.loop import Candidate
from foolscope.attacks.optim.parameterization import resize_separably
from foolscope.attacks.optim.target_batch import TargetBatch
from foolscope.models.features import FeatureExtractor
from foolscope.models.gradients import swap_patch_embedding
from foolscope.models.prototypes import PrototypeClassifier

SHAPE = (56, 56)


@pytest.fixture(scope="module")
def encoder(model, photos):
    """A random DINOv2 whose prototypes are the tiny model's sample images."""
    torch.manual_seed(0)
    config = transformers.Dinov2Config(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, image_size=56)
    network = transformers.Dinov2Model(config).eval()
    blank = Classifier("encoder", PrototypeClassifier(network, torch.zeros(1, 32)), ("",), "", SHAPE)
    prototypes = FeatureExtractor(blank)(blank.resize_input(torch.stack(photos[: len(model.labels)]) / 255)).features
    return replace(blank, network=PrototypeClassifier(network, prototypes), labels=model.labels)


def test_a_prototype_classifier_recognizes_its_prototypes(encoder, photos):
    class_count = len(encoder.labels)
    assert encoder.compute_logits(torch.stack(photos[:class_count])).argmax(1).tolist() == list(range(class_count))


def test_the_patch_embedding_swap_changes_no_output(encoder):
    images = torch.rand(2, 3, *SHAPE, generator=torch.Generator().manual_seed(0))
    swapped = FeatureExtractor(encoder, swap_patch_embedding)(images)
    torch.testing.assert_close(swapped.logits, FeatureExtractor(encoder)(images).logits, atol=1e-4, rtol=0)


@given(st.tuples(*[st.integers(2, 40)] * 4))
def test_separable_resizing_equals_bicubic_interpolation(sides):
    images = torch.rand(1, 3, *sides[:2], generator=torch.Generator().manual_seed(0))
    expected = F.interpolate(images, sides[2:], mode="bicubic", antialias=True)
    torch.testing.assert_close(resize_separably(images, sides[2:]), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("span", "keeps_detail"), [(0.5, True), (1.0, False)])
def test_only_a_zoomed_view_keeps_detail_finer_than_the_models_input(encoder, span, keeps_detail):
    stripes = (torch.arange(2 * SHAPE[1]) % 2).float().expand(1, 3, 2 * SHAPE[0], -1)
    view = _sample_view(encoder, stripes, span * torch.eye(2, 3), 1)
    assert view.shape[2:] == SHAPE
    assert (float(view.std()) > 0.4) == keeps_detail


@pytest.mark.parametrize(("target_class", "has_source_term"), [(1, True), (0, False)])
def test_the_source_is_repelled_unless_it_has_the_targets_class(encoder, photos, target_class, has_source_term):
    images = photos[0][None] / 255
    augmentation = transfer.REFINEMENT_CONFIGS["live"].augmentation

    def compute_loss(sources):
        objective = ImageTextProxyLoss(encoder, TargetBatch(torch.tensor([target_class])), augmentation, sources)
        return float(objective(Candidate(images, images, 0.5, random.Random(0))).loss)

    assert (compute_loss(images) != compute_loss(photos[target_class][None] / 255)) == has_source_term


@pytest.mark.parametrize(("eps", "is_first", "proxy_count"), [(16, False, 1), (4, False, 0), (16, True, 0)])
def test_only_a_later_encoder_at_a_large_eps_is_a_proxy(
    model, encoder, photos, monkeypatch, eps, is_first, proxy_count
):
    proxies = []

    def create_proxy(*arguments):
        proxies.append(VLMProxyLoss(*arguments))
        return proxies[-1]

    monkeypatch.setattr(transfer, "VLMProxyLoss", create_proxy)
    surrogates = [encoder, model] if is_first else [model, encoder]
    run = craft_target(photos[0], photos[1], surrogates, TargetAttack(eps=eps, steps=2))
    assert len(proxies) == proxy_count
    assert all(abs(margin) < 1000 for _, margin in run.record.curve)
    assert len(run.record.curve) == 2
