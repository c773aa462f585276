import math
import random
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from tiny_models import create_tiny_vlm

from foolscope import FGSM, PGD, FoolscopeError, TargetAttack, craft_target, load_photo
from foolscope.attacks.base import AttackInputs, Target
from foolscope.attacks.batch import VLMSurrogate
from foolscope.attacks.minimum_norm import MINIMUM_NORM_CONFIGS
from foolscope.attacks.optim.augmentation import RandomAffine, apply_affine
from foolscope.attacks.optim.loop import Candidate
from foolscope.attacks.optim.target_batch import TargetBatch
from foolscope.attacks.optim.vlm_loss import _REWORDING_MARGIN, VisionLanguageLoss
from foolscope.attacks.targets import resolve_targets
from foolscope.data.images import encode_png, resize_to_fill
from foolscope.data.samples import load_full_size_sample
from foolscope.metrics import compute_psnr, compute_ssim
from foolscope.models.features import FeatureExtractor
from foolscope.models.gradients import compute_logit_margin
from foolscope.perturbation import Perturbation
from foolscope.runs.naming import format_caption
from foolscope.runs.recorder import run_attack
from foolscope.transforms import CHANNELS, resolve_defence
from foolscope.vlm.transformers import TransformersVLM

AUGMENTATION = RandomAffine(zoom=(0.55, 1.25), tilt=0.15)


def get_adversarial_label(run):
    return run.record.top("adversarial")[0].label


def test_refinement_reaches_the_target_within_eps(model, photos):
    run = craft_target(photos[1], photos[2], [model], TargetAttack(eps=32))
    labels = [run.record.top(name)[0].label for name in ("source", "target", "adversarial")]
    assert labels == ["bison", "chameleon", "chameleon"]
    assert (run.pictures["adversarial"].int() - photos[1].int()).abs().max() == 32
    assert (run.record.method, run.record.attack.generator) == ("Refinement", None)


@pytest.mark.parametrize(
    "attack",
    [PGD(), *(TargetAttack(aim=aim) for aim in ("transfer", "invisible", "shareable"))],
    ids=["pgd", "transfer", "invisible", "shareable"],
)
def test_best_effort_plans_several_times_the_live_steps(attack, model, photos):
    def get_planned_steps(effort):
        events = replace(attack, effort=effort).run(AttackInputs([model], photos[1], Target(photos[2])))
        return next(event for event in events if event.perturbation).total

    assert get_planned_steps("best") >= 4 * get_planned_steps("live")


def test_best_effort_finds_a_smaller_invisible_perturbation(model, photos):
    def compute_psnr_at(effort):
        run = craft_target(photos[1], photos[2], [model], TargetAttack(eps=32, aim="invisible", effort=effort))
        assert get_adversarial_label(run) == "chameleon"
        return run.record.visibility.psnr

    assert compute_psnr_at("best") > compute_psnr_at("live")


def test_eps_zero_changes_nothing(model, photos):
    run = craft_target(photos[1], photos[2], [model], TargetAttack(eps=0, steps=2))
    assert torch.equal(run.pictures["adversarial"], photos[1])


def test_apply_affine_matches_grid_sample_up_to_the_second_derivative():
    matrix = AUGMENTATION.sample_matrix(random.Random(0))
    images = torch.rand(2, 3, 9, 7, generator=torch.manual_seed(0), requires_grad=True)
    grid = F.affine_grid(matrix[None], [1, 1, 5, 6], False).expand(2, -1, -1, -1)
    reference_sampler = partial(F.grid_sample, grid=grid, align_corners=False, padding_mode="reflection")
    weights = torch.rand(2, 3, 5, 6, requires_grad=True)
    assert torch.equal(apply_affine(matrix, images, (5, 6)), reference_sampler(images))
    (grad,) = torch.autograd.grad(apply_affine(matrix, images, (5, 6)), images, weights, create_graph=True)
    assert torch.equal(grad, torch.autograd.grad(reference_sampler(images), images, weights)[0])
    assert torch.equal(torch.autograd.grad(grad, weights, images)[0], reference_sampler(images))


def test_apply_affine_is_unaffected_by_autocast(photos):
    def warp_image():
        return apply_affine(AUGMENTATION.sample_matrix(random.Random(0)), photos[0][None] / 255, (144, 144))

    with torch.autocast("cpu", torch.bfloat16):
        mixed = warp_image()
    assert torch.equal(mixed, warp_image())


@pytest.mark.parametrize(
    "matrix", [AUGMENTATION.sample_matrix(random.Random(0)), None], ids=["augmented", "unaugmented"]
)
def test_layout_term_is_lower_for_the_target_than_for_its_translation(model, photos, matrix):
    extractor = FeatureExtractor(model)
    target_batch = TargetBatch(torch.tensor([2]), None, extractor.read(photos[2]))

    def compute_layout_term(pixels):
        images = pixels[None] / 255
        output = extractor(images if matrix is None else apply_affine(matrix, images, (192, 192)))
        return float(target_batch.compute_loss(output, matrix, 1) - target_batch.compute_loss(output, matrix, 0))

    assert compute_layout_term(photos[2]) < 0.5 * compute_layout_term(photos[2].roll((112, 112), (1, 2)))


def test_the_generator_alone_needs_a_generator(model, photos):
    with pytest.raises(FoolscopeError, match="no generator for tiny"):
        craft_target(photos[1], photos[2], [model], TargetAttack(steps=0))


def test_a_class_name_takes_precedence_over_a_target_image(model, photos):
    assert get_adversarial_label(craft_target(photos[1], "Chameleon", [model], TargetAttack(eps=32))) == "chameleon"
    assert (
        get_adversarial_label(craft_target(photos[1], photos[0], [model], TargetAttack(eps=32), name="chameleon"))
        == "chameleon"
    )
    with pytest.raises(FoolscopeError, match=r"Did you mean chameleon.*SigLIP"):
        craft_target(photos[1], "chamelion", [model])


def test_an_unknown_name_is_refused_with_matches_unless_it_captions_the_image(model, photos):
    with pytest.raises(FoolscopeError, match="Did you mean chameleon"):
        run_attack(TargetAttack(steps=1), AttackInputs([model], photos[1], Target(photos[3], "chamelion")))
    record = craft_target(photos[1], photos[3], [model], TargetAttack(steps=1), name="my hen").record
    assert (record.attack.target.label, record.attack.target_name) == ("chicken", "my hen")


def test_a_surrogate_that_lacks_the_named_class_does_not_target_the_image_instead(model, photos):
    other = replace(model, name="other", labels=("cake", *model.labels[1:]))
    resolved = resolve_targets([model, other], Target(photos[3], "cake"))
    assert [(each.model.name, each.class_id) for each in resolved] == [("other", 0)]


def test_vlm_loss_scores_the_full_size_image_and_not_the_perturbation_grid(monkeypatch):
    monkeypatch.setenv("FOOLSCOPE_FLOAT32", "1")
    judge = TransformersVLM("tiny", *create_tiny_vlm("llava"), "random")
    image = load_full_size_sample("dog")
    noise = Perturbation.create_noise((8, 8), 16)
    objective = VisionLanguageLoss(VLMSurrogate(judge, "dog", "cat"), image[None], None, robust=False)
    output = objective(Candidate(torch.full((1, 3, 8, 8), 0.5), noise.values[None], 1, random.Random(0)))
    (p_yes,) = judge.p_yes(noise.apply(image), objective.questions[1:])
    assert float(output.margins) + _REWORDING_MARGIN == pytest.approx(math.log(p_yes / (1 - p_yes)), abs=0.02)


@pytest.mark.parametrize("size", [(224, 224), (672, 800)])
def test_pgd_through_a_defence_survives_it_better_than_plain_pgd(model, photos, size):
    source = resize_to_fill(photos[1], size)

    def compute_defended_margin(defence):
        run = craft_target(source, "chameleon", [model], PGD(eps=16, steps=10, defence=defence))
        model_input = resize_to_fill(run.pictures["adversarial"], model.shape)
        logits = model.compute_logits(resolve_defence("gaussian3").apply(model_input))
        return float(compute_logit_margin(logits, torch.tensor([2])))

    assert compute_defended_margin("gaussian3") > compute_defended_margin(None) + 0.5


def test_target_attack_through_a_defence_reaches_the_target_behind_it(model, photos):
    run = craft_target(photos[1], photos[2], [model], TargetAttack(eps=48, defence="jpeg50"))
    assert model.predict(resolve_defence("jpeg50").apply(run.pictures["adversarial"]))[0][0].label == "chameleon"
    assert run.record.method != "Refinement"
    assert "--defence jpeg50" in run.record.command


def test_fgsm_is_one_signed_step_up_the_cross_entropy(model, photos):
    images = (photos[1][None] / 255).requires_grad_()
    grad = torch.autograd.grad(F.cross_entropy(model(images), torch.tensor([1])), images)[0][0]
    run = craft_target(photos[1], None, [model], FGSM(eps=4))
    assert (run.perturbation.values == 4 * grad.sign()).float().mean() > 0.99
    assert format_caption(run.record) == "FGSM (classic baseline) · tiny · white-box · ε = 4/255"


def test_pgd_is_targeted_only_when_given_a_target(model, photos):
    untargeted, targeted = (craft_target(photos[1], target, [model], PGD(eps=32)) for target in (None, photos[3]))
    assert (untargeted.record.attack.target, get_adversarial_label(targeted)) == (None, "chicken")
    assert get_adversarial_label(untargeted) != "bison"


@pytest.mark.parametrize("eps", [2, 4, 8])
def test_at_small_eps_refinement_reaches_about_the_margin_of_pgd(model, photos, eps):
    def compute_margin(attack):
        logits = model.compute_logits(craft_target(photos[1], photos[2], [model], attack).pictures["adversarial"])[0]
        return logits[2] - logits[torch.arange(6) != 2].max()

    assert compute_margin(TargetAttack(eps=eps, steps=20)) > min(0, compute_margin(PGD(eps=eps, steps=20)) - 0.3)


@pytest.mark.parametrize("size", ["model", "full"])
def test_invisible_aim_succeeds_on_the_saved_file_with_a_higher_psnr(model, photos, size, tmp_path):
    source = load_full_size_sample("bison") if size == "full" else photos[1]
    invisible, transfer = (
        craft_target(source, photos[2], [model], TargetAttack(eps=32, aim=aim)) for aim in ("invisible", "transfer")
    )
    (tmp_path / "download.png").write_bytes(encode_png(invisible.pictures["adversarial"]))
    assert invisible.pictures["adversarial"].shape == source.shape
    assert (
        model.predict(load_photo(tmp_path / "download.png"))[0][0].label
        == get_adversarial_label(invisible)
        == "chameleon"
    )
    assert invisible.record.visibility.psnr > transfer.record.visibility.psnr + 6


@pytest.mark.parametrize(("reads_text", "eps", "suppressed"), [(True, 16, True), (True, 4, False), (False, 16, False)])
def test_a_text_surrogate_enables_detail_suppression(model, monkeypatch, reads_text, eps, suppressed):
    monkeypatch.setattr(type(model), "reads_text", reads_text)
    source = resize_to_fill(load_full_size_sample("dog"), (448, 448))
    run = craft_target(source, "crab", [model], TargetAttack(eps=eps, steps=2))
    detail = source.float() - resize_to_fill(resize_to_fill(source, model.shape), (448, 448))
    change = run.pictures["adversarial"].float() - source
    assert change.abs().max() <= eps
    assert (torch.cosine_similarity(detail.flatten(), change.flatten(), 0) < -0.4) == suppressed
    assert "--size full" in run.record.command


def test_invisible_aim_fools_every_surrogate(model, photos):
    second = replace(model, name="second", weights="other", std=(0.25, 0.25, 0.25))
    run = craft_target(photos[1], photos[2], [model, second], TargetAttack(eps=48, aim="invisible"))
    assert [run.record.top("adversarial", name)[0].label for name in ("tiny", "second")] == ["chameleon"] * 2


def test_flat_weight_moves_the_perturbation_out_of_flat_regions(model, photos, monkeypatch):
    source = photos[1].clone()
    source[:, :112] = 150

    def compute_flat_region_fraction():
        values = craft_target(source, photos[2], [model], TargetAttack(eps=32, aim="shareable")).perturbation.values
        return values[:, :100].float().norm() / values.float().norm()

    weighted_fraction = compute_flat_region_fraction()
    config = MINIMUM_NORM_CONFIGS["shareable"]
    monkeypatch.setitem(
        MINIMUM_NORM_CONFIGS, "shareable", replace(config, optimizer=replace(config.optimizer, flat_weight=1))
    )
    assert weighted_fraction < 0.8 * compute_flat_region_fraction()


def test_shareable_aim_survives_posting_and_records_its_distortion(model, photos):
    source = load_full_size_sample("bison")
    run = craft_target(source, photos[2], [model], TargetAttack(eps=48, aim="shareable"))
    posted = CHANNELS["posted"].apply(run.pictures["adversarial"], model.shape)
    assert (
        get_adversarial_label(run)
        == model.predict(posted)[0][0].label
        == run.record.survival["posted"].adversarial.label
        == "chameleon"
    )
    change = run.pictures["adversarial"].double() - source
    assert run.record.visibility.largest == change.abs().max()
    assert run.record.visibility.psnr == pytest.approx(float(10 * (255**2 / change.square().mean()).log10()))


def test_ssim_is_one_for_equal_images_and_follows_the_luminance_term(photos):
    flat = torch.full((3, 30, 30), 100, dtype=torch.uint8)
    assert (compute_ssim(photos[0], photos[0]), compute_psnr(flat, flat)) == (pytest.approx(1), None)
    assert compute_ssim(flat, flat + 50) == pytest.approx((2 * 100 * 150 + 6.5) / (100**2 + 150**2 + 6.5), abs=1e-4)
    assert compute_ssim(photos[0], resize_to_fill(resize_to_fill(photos[0], (28, 28)), (224, 224))) < 0.9
