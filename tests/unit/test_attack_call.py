"""`attack(model, images, labels)`: results, the state of the caller's objects, and argument errors."""

import copy
from dataclasses import dataclass
from typing import get_args

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from foolscope import FGSM, PGD, Attack, FoolscopeError, TargetAttack, UniversalAttack, craft_target
from foolscope.attacks.base import AttackInputs
from foolscope.constants import Aim
from foolscope.data.images import resize_to_fill

LABELS = torch.arange(6)
TARGETS = LABELS.roll(1)


class NormalizedNet(nn.Module):
    """A plain module on [0, 1] images, as Foolbox and torchattacks expect."""

    def __init__(self, classifier):
        super().__init__()
        self.network = copy.deepcopy(classifier.network).to(memory_format=torch.contiguous_format).requires_grad_()
        self.register_buffer("mean", torch.tensor(classifier.mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(classifier.std).view(3, 1, 1))

    def forward(self, images):
        return self.network((images - self.mean) / self.std)


class ViewNet(nn.Module):
    """A CNN whose `view` fails on channels-last tensors."""

    def __init__(self, channel_count):
        super().__init__()
        self.convolution = nn.Conv2d(channel_count, 4, 3, 2)
        self.head = nn.Linear(4 * 13 * 13, 10)

    def forward(self, images):
        maps = self.convolution(images).relu()
        return self.head(maps.view(len(maps), -1))


@dataclass(frozen=True, kw_only=True)
class OversizedStep(Attack):
    """One gradient-sign step that ignores the budget."""

    step_size: float = 1.0

    def perturb(self, model, images, classes, targeted):
        images.requires_grad_()
        (gradient,) = torch.autograd.grad(F.cross_entropy(model(images), classes), images)
        return images + (-1 if targeted else 1) * self.step_size * gradient.sign()


@pytest.fixture
def images(photos):
    return torch.stack(photos[:6]) / 255


@pytest.fixture
def module(model):
    return NormalizedNet(model).eval()


def predict_classes(model, images):
    with torch.no_grad():
        return model(images).argmax(1)


def compute_levels(adversarial, images):
    return 255 * (adversarial.double() - images.double())


@pytest.mark.parametrize("model_fixture", ["model", "module"])
@pytest.mark.parametrize(
    "attack",
    [PGD(eps=48), TargetAttack(eps=48, steps=20), TargetAttack(eps=48, aim="invisible")],
    ids=["pgd", "transfer", "invisible"],
)
def test_targeted_call_reaches_each_target_in_whole_levels_within_eps(attack, model_fixture, images, request):
    victim = request.getfixturevalue(model_fixture)
    adversarial = attack(victim, images, targets=TARGETS)
    levels = compute_levels(adversarial, images)
    assert predict_classes(victim, adversarial).tolist() == TARGETS.tolist()
    assert (levels - levels.round()).abs().max() < 1e-3
    assert levels.abs().max() < 48.001
    assert 0 <= adversarial.min() <= adversarial.max() <= 1
    assert not adversarial.requires_grad


def test_untargeted_call_leaves_the_labels_which_default_to_the_predictions(module, images):
    attack = PGD(eps=24 / 255, steps=10)
    adversarial = attack(module, images, LABELS)
    assert (predict_classes(module, adversarial) != LABELS).all()
    assert torch.equal(attack(module, images), adversarial)
    assert torch.equal(attack(module, images, LABELS.numpy().astype(np.uint8)), adversarial)


def test_target_images_give_the_classes_unless_target_classes_does(model, images):
    attack = TargetAttack(eps=48, steps=20)
    assert predict_classes(model, attack(model, images[:2], targets=images[2:4])).tolist() == [2, 3]
    assert predict_classes(model, attack(model, images[:2], targets=images[2:3])).tolist() == [2, 2]
    adversarial = PGD(eps=48)(model, images[:2], targets=images[2:4], target_classes=[4, 5])
    assert predict_classes(model, adversarial).tolist() == [4, 5]


@pytest.mark.parametrize(
    "attack",
    [PGD(eps=4, steps=3), *(TargetAttack(eps=8, steps=6, aim=aim) for aim in ("transfer", "invisible", "shareable"))],
    ids=["pgd", "transfer", "invisible", "shareable"],
)
def test_batched_call_matches_the_recorded_run_of_each_image(attack, model, photos, images, monkeypatch):
    monkeypatch.setenv("FOOLSCOPE_FLOAT32", "1")
    monkeypatch.setattr("foolscope.attacks.optim.loop._MAX_STEP_FACTOR", 1)
    batched = attack(model, images[:3], targets=images[3:], early_stop=False)
    for index in range(3):
        expected = craft_target(photos[index], photos[index + 3], [model], attack).pictures["adversarial"]
        assert ((255 * batched[index]).round() == expected).float().mean() > 0.9


def test_early_stop_drops_fooled_images_from_later_steps(module, images):
    rows_per_call = []
    module.register_forward_pre_hook(lambda _, inputs: rows_per_call.append(len(inputs[0])))
    PGD(eps=32, steps=40)(module, images, LABELS, early_stop=False)
    full_cost = sum(rows_per_call)
    rows_per_call.clear()
    adversarial = PGD(eps=32, steps=40)(module, images, LABELS)
    assert full_cost >= 6 * 40
    assert sum(rows_per_call) < full_cost / 2
    assert (predict_classes(module, adversarial) != LABELS).all()


def test_early_stop_ignores_a_success_that_exists_only_in_mixed_precision(module, images, monkeypatch):
    def compute_misleading_logits(model, images):
        return model(images) + 100 * F.one_hot(torch.tensor(5), 6)

    monkeypatch.setattr("foolscope.attacks.pgd.compute_fast_logits", compute_misleading_logits)
    adversarial = PGD(eps=32, steps=20)(module, images[:3], LABELS[:3])
    assert (predict_classes(module, adversarial) != LABELS[:3]).all()


def test_a_defence_disables_early_stop_and_needs_three_channels(module, images):
    attack = PGD(eps=32, steps=6, defence="jpeg50")
    assert torch.equal(attack(module, images[:2]), attack(module, images[:2], early_stop=False))
    with pytest.raises(FoolscopeError, match=r"defence='jpeg50' needs images with 3 channels"):
        attack(ViewNet(1), torch.rand(2, 1, 28, 28))


def test_an_ensemble_is_fooled_as_a_whole(model, module, images):
    module.std *= 1.2
    adversarial = PGD(eps=48)([model, module], images[:2], targets=[2, 3])
    assert predict_classes(model, adversarial).tolist() == predict_classes(module, adversarial).tolist() == [2, 3]


@pytest.mark.parametrize("attack", [PGD(steps=2), TargetAttack(steps=2), OversizedStep()], ids=lambda a: a.kind)
def test_call_leaves_the_module_and_the_global_state_as_found(attack, module, images):
    module.train()
    module.network.body[1].eval()
    module.network.head.bias.requires_grad_(False)
    module.network.head.weight.grad = torch.ones_like(module.network.head.weight)
    module.register_forward_hook(lambda *_: None)

    def capture_state():
        return (
            [(each.training, len(each._forward_hooks), len(each._forward_pre_hooks)) for each in module.modules()],
            [(each.requires_grad, each.grad is None or each.grad.tolist()) for each in module.parameters()],
            [(each.stride(), each.dtype, each.data_ptr(), each.tolist()) for each in module.state_dict().values()],
            torch.get_rng_state().tolist(),
            float(images.sum()),
        )

    before = capture_state()
    attack(module, images[:2], targets=3)
    assert capture_state() == before
    with pytest.raises(FoolscopeError, match="targets"):
        attack(module, images[:2], targets=6)
    assert capture_state() == before


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("image_device", ["cuda", "cpu"])
@pytest.mark.parametrize(
    "attack",
    [PGD(eps=48), PGD(eps=48, defence="jpeg90"), *(TargetAttack(eps=48, aim=aim) for aim in get_args(Aim))],
    ids=["pgd", "defended", *get_args(Aim)],
)
def test_a_cuda_module_returns_results_on_the_batchs_device(attack, image_device, module, images):
    adversarial = attack(module.cuda(), images[:2].to(image_device), targets=images[2:4])
    assert adversarial.device.type == image_device
    assert predict_classes(module, adversarial.cuda()).tolist() == [2, 3]
    assert torch.backends.cudnn.allow_tf32


def test_a_compiled_module_is_attacked_without_compiling(module, images):
    graphs = []
    compiled = torch.compile(module, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    adversarial = PGD(eps=48)(compiled, images[:1], targets=2)
    assert graphs == []
    assert predict_classes(compiled, adversarial).tolist() == [2]
    assert len(graphs) == 1


def test_call_uses_the_weights_of_the_moment(module, images):
    first = PGD(eps=48)(module, images[:1], targets=2)
    module.network.head.weight.data = module.network.head.weight.data.roll(1, 0)
    module.network.head.bias.data = module.network.head.bias.data.roll(1, 0)
    assert predict_classes(module, first).tolist() == [3]
    assert predict_classes(module, PGD(eps=48)(module, images[:1], targets=2)).tolist() == [2]


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_grad_mode_and_autocast_do_not_change_the_result(context, module, images):
    expected = PGD(eps=8, steps=3)(module, images[:2], LABELS[:2])
    with context():
        assert torch.equal(PGD(eps=8, steps=3)(module, images[:2].clone(), LABELS[:2].clone()), expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_other_float_dtypes_are_kept_and_stay_within_eps(dtype, module, images):
    module.to(dtype)
    images = images[:2].to(dtype)
    adversarial = PGD(eps=24, steps=10)(module, images, LABELS[:2])
    assert adversarial.dtype == dtype
    assert (predict_classes(module, adversarial) != LABELS[:2]).all()
    assert compute_levels(adversarial, images).abs().max() < 24.001


@pytest.mark.parametrize(
    "wrap_module",
    [lambda net: net, lambda net: nn.Sequential(net, nn.Softmax(1))],
    ids=["logits", "probabilities"],
)
@pytest.mark.parametrize("channel_count", [1, 3])
def test_pgd_attacks_a_module_that_rejects_channels_last(wrap_module, channel_count):
    torch.manual_seed(0)
    module = ViewNet(channel_count)
    images = torch.rand(5, channel_count, 28, 28)
    adversarial = PGD(eps=32)(wrap_module(module), images)
    assert (predict_classes(module, adversarial) != predict_classes(module, images)).all()


def test_a_classifier_is_attacked_at_the_batchs_own_resolution(model, photos):
    images = resize_to_fill(torch.stack(photos[:2]), (300, 400)) / 255
    for attack in (PGD(eps=48), TargetAttack(eps=48, aim="invisible")):
        adversarial = attack(model, images, targets=[2, 3])
        assert adversarial.shape == images.shape
        assert predict_classes(model, adversarial).tolist() == [2, 3]


def test_a_subclass_is_projected_to_the_budget_and_can_be_recorded(model, photos, images, monkeypatch):
    monkeypatch.setenv("FOOLSCOPE_FLOAT32", "1")
    attack = OversizedStep(eps=4 / 255)
    adversarial = attack(model, images, LABELS)
    assert compute_levels(adversarial, images).abs().max() == pytest.approx(4, abs=1e-3)
    assert (adversarial == FGSM(eps=4)(model, images, LABELS)).float().mean() > 0.99
    run = craft_target(photos[0], None, [model], attack)
    assert (run.record.method, run.record.command) == ("OversizedStep", "")
    assert (run.pictures["adversarial"] == (255 * adversarial[0]).round()).float().mean() > 0.99


def test_a_subclass_receives_the_images_at_their_own_resolution(model):
    class Brighten(Attack):
        def perturb(self, model, images, classes, targeted):
            return images + self.radius * (images < 0.5)

    images = torch.rand(2, 3, 300, 400, generator=torch.manual_seed(0))
    assert torch.allclose(Brighten(eps=3)(model, images), images + 3 / 255 * (images < 0.5))


def test_a_subclass_that_returns_another_shape_is_refused(model, images):
    class FirstImageOnly(Attack):
        def perturb(self, model, images, classes, targeted):
            return images[0]

    with pytest.raises(FoolscopeError, match=r"FirstImageOnly.perturb must return floats of shape \(2, 3, 224, 224\)"):
        FirstImageOnly()(model, images[:2])


def test_stop_after_and_rescale_apply_to_calls(model, photos, images):
    attack = PGD(eps=8, steps=5, stop_after=2, rescale=4)
    expected = list(PGD(eps=8, steps=5).run(AttackInputs([model], photos[0])))[1].perturbation.rescale_to(4)
    adversarial = attack(model, images[:1], early_stop=False)
    assert torch.equal((255 * adversarial[0]).round().byte(), expected.apply(photos[0]))


def test_an_empty_batch_and_eps_zero_return_the_input(module, images):
    assert PGD()(module, images[:0]).shape == (0, 3, 224, 224)
    for attack in (PGD(eps=0, steps=2), OversizedStep(eps=0)):
        assert torch.equal(attack(module, images[:1]), images[:1])


@pytest.mark.parametrize(
    ("value", "expected"),
    [(8, 8), (np.int64(8), 8), (0.0, 0), (0.03, 7), (np.float32(7 / 255), 7), *((n / 255, n) for n in (1, 8, 33, 64))],
)
def test_eps_is_levels_or_a_fraction_rounded_down(value, expected):
    attack = PGD(eps=value)
    assert (attack.eps, type(attack.eps)) == (expected, int)


@pytest.mark.parametrize("value", [0.5, 0.5 / 255, 1.0, 8.0, -1, 65, True, "8", float("nan"), None])
def test_an_eps_that_is_ambiguous_or_out_of_range_is_refused(value):
    with pytest.raises(FoolscopeError, match=r"eps must be a whole number from 0 to 64 .* 1/255 to 64/255"):
        PGD(eps=value)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, x: PGD()(m, (255 * x).byte()), r"images must be a float tensor .* dtype=torch.uint8"),
        (lambda m, x: PGD()(m, x[0]), r"images must be .*shape=\(3, 224, 224\)"),
        (lambda m, x: PGD()(m, x.numpy()), "images must be .* got ndarray"),
        (lambda m, x: PGD()(m, 2 * x - 1), r"images must be in \[0, 1\]; got values from -1"),
        (lambda m, x: PGD()(m, x * torch.nan), r"images must be in \[0, 1\]; got values from nan"),
        (lambda m, x: PGD()(m, x.permute(0, 2, 3, 1)), r"cannot classify a batch of shape \(1, 224, 224, 3\)"),
        (lambda m, x: PGD()(m, x, [0, 1]), r"labels must be integer class indices of shape \(6,\)"),
        (lambda m, x: PGD()(m, x, F.one_hot(LABELS)), r"labels must be .*shape=\(6, 6\)"),
        (lambda m, x: PGD()(m, x, LABELS.float()), "labels must be .*float32"),
        (lambda m, x: PGD()(m, x, LABELS + 1), "labels must be from 0 to 5, .* got 1 to 6"),
        (lambda m, x: PGD()(m, x, targets="bee"), "targets must be integer class indices .* got str"),
        (lambda m, x: PGD()(m, x, targets=x[:2]), r"targets must have shape \(6 or 1, 3, H, W\)"),
        (lambda m, x: PGD()(m, x, targets=1, target_classes=1), "target_classes needs images in targets"),
        (lambda m, x: PGD()("resnet50", x), "model must be a Classifier or a torch.nn.Module; got str"),
        (lambda m, x: TargetAttack()(m, x, LABELS), "TargetAttack needs targets"),
        (lambda m, x: TargetAttack(defence="jpeg", aim="invisible"), "defence='jpeg' needs aim"),
        (lambda m, x: PGD(defence="jpg"), "jpg: unknown defence"),
        (lambda m, x: PGD(defence=torch.sqrt), "defence must be a name"),
        (lambda m, x: craft_target(x[0], "bee", [m]), "surrogates must be a Classifier, .* got NormalizedNet"),
        (lambda m, x: craft_target(x[0], "bee", m), "surrogates must be a list"),
        (lambda m, x: UniversalAttack()(m, x), "craft_universal"),
    ],
)
def test_a_bad_argument_is_named_with_what_was_expected(call, message, module, images):
    with pytest.raises(FoolscopeError, match=message):
        call(module, images)


def test_a_module_that_blocks_gradients_is_refused(module, images):
    module.register_forward_pre_hook(lambda _, inputs: inputs[0].detach())
    with pytest.raises(FoolscopeError, match="passes no gradient"):
        PGD()(module, images)
