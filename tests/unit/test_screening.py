from dataclasses import replace

import torch

from foolscope.models import screening
from foolscope.models.screening import compute_screened_logits


def blend_images(first, second):
    """Return images on the line from `first` to `second`, which crosses a decision boundary."""
    return torch.stack([first.float().lerp(second.float(), step / 99) for step in range(100)]).round().byte()


def test_screened_labels_equal_exact_labels_across_a_decision_boundary(model, photos):
    built_in = replace(model, name="resnet50")
    images = blend_images(photos[0], photos[1])
    expected = built_in.compute_logits(images).argmax(1)
    assert len(expected.unique()) > 1
    assert torch.equal(compute_screened_logits(built_in, images).argmax(1), expected)


def test_only_close_logits_are_recomputed(model, photos, monkeypatch):
    built_in = replace(model, name="resnet50")
    images = torch.stack(photos[:2])
    exact = built_in.compute_logits(images)
    assert not torch.equal(compute_screened_logits(built_in, images), exact)
    monkeypatch.setattr(screening, "_MIN_BFLOAT16_GAP", 2.0)
    monkeypatch.setattr(screening, "_MIN_FLOAT32_GAP", 2.0)
    assert torch.equal(compute_screened_logits(built_in, images), exact)


def test_a_users_model_runs_in_float32(model, photos):
    images = torch.stack(photos[:2])
    assert torch.equal(compute_screened_logits(model, images), model.compute_logits(images))
