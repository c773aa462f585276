import pytest
import torch

from foolscope import TargetAttack, craft_target, open_run, save_run
from foolscope.explain import apply_defence
from foolscope.transforms import resolve_defence


@pytest.mark.parametrize("defence", ["jpeg10", "gaussian2", "resize33", "bits2", "median5", "noise32"])
def test_attack_reaches_the_target_with_and_without_the_defence(defence, model, photos):
    images = torch.stack(photos[:2])
    targets = torch.tensor([1, 3])
    adversarial = TargetAttack(eps=48, steps=15, defence=defence)(model, images / 255, targets=targets)
    adversarial = (255 * adversarial).round().to(torch.uint8)
    assert (adversarial.int() - images).abs().max() == 48
    assert torch.equal(model.compute_logits(resolve_defence(defence).apply(adversarial, seed=7)).argmax(1), targets)
    assert torch.equal(model.compute_logits(adversarial).argmax(1), targets)


def test_defence_stops_a_minimum_norm_attack_but_not_the_one_crafted_through_it(model, photos, tmp_path):
    minimal, adaptive = (
        craft_target(photos[0], "bison", [model], TargetAttack(eps=48, **settings))
        for settings in ({"aim": "invisible"}, {"defence": "gaussian4", "steps": 15})
    )
    assert minimal.record.top("adversarial")[0].label == "bison"
    assert not apply_defence(minimal, model, "gaussian4").attack_survives
    assert apply_defence(adaptive, model, "gaussian4").attack_survives
    save_run(adaptive, tmp_path / "run")
    record = open_run(tmp_path / "run").record
    assert record.settings["defence"] == "gaussian4"
    assert "--defence gaussian4" in record.command


def test_jpeg_gradient_is_larger_near_a_rounding_boundary():
    # At quality 10 the DC step is 80, so a flat block's output changes at 128 + 5 and is stable at 128.
    images = (torch.tensor([128.0, 133.0]).view(2, 1, 1, 1).repeat(1, 3, 16, 16) / 255).requires_grad_()
    (gradient,) = torch.autograd.grad(resolve_defence("jpeg10").apply_bpda(images).sum(), images)
    stable, near_boundary = gradient.mean((1, 2, 3))
    assert near_boundary == pytest.approx(1, abs=0.01)
    assert stable < 0.3
