import torch
from hypothesis import given
from hypothesis import strategies as st

from foolscope.attacks.optim.parameterization import PerturbationParameterization, resize_images
from foolscope.data.images import get_center_crop_slices, resize_to_fill
from foolscope.data.samples import load_full_size_sample
from foolscope.perturbation import Perturbation, add_delta

SHAPE = (24, 32)


@given(eps=st.integers(0, 64), seed=st.integers(0, 1000), scale=st.floats(0, 50))
def test_no_pixel_changes_by_more_than_eps(eps, seed, scale):
    rng = torch.Generator().manual_seed(seed)
    image = torch.randint(256, (3, 224, 224), generator=rng, dtype=torch.uint8)
    adversarial = Perturbation.from_unit(scale * torch.randn(3, 224, 224, generator=rng), eps).apply(image)
    assert adversarial.dtype == torch.uint8
    assert (adversarial.int() - image.int()).abs().max() <= eps


def test_apply_enforces_the_budget_even_on_values_beyond_it():
    black = torch.zeros(3, 224, 224, dtype=torch.uint8)
    assert Perturbation(torch.full((3, 224, 224), 100, dtype=torch.int8), 4).apply(black).unique().tolist() == [4]


def test_rescaling_keeps_the_pattern():
    assert torch.equal(
        Perturbation.create_noise(SHAPE, 10).rescale_to(4).values, Perturbation.create_noise(SHAPE, 4).values
    )


@given(eps=st.integers(1, 64))
def test_display_image_is_scaled_by_the_stated_amplification(eps):
    noise = Perturbation.create_noise(SHAPE, eps)
    assert torch.equal(noise.picture().int() - 128, noise.values.int() * noise.amplification)


def test_amplification_follows_the_values_and_not_eps():
    assert Perturbation(Perturbation.create_noise(SHAPE, 2).values, 16).amplification == 63


def test_amplification_clips_outliers():
    values = Perturbation.create_noise(SHAPE, 1).values
    values[:, 0, :2] = torch.tensor([14, -14])
    assert Perturbation(values, 16).picture().unique().tolist() == [1, 255]


@given(height=st.integers(1, 90), width=st.integers(1, 90))
def test_exactly_the_center_crop_of_any_image_changes(height, width):
    grey = torch.full((3, height, width), 100, dtype=torch.uint8)
    change = (Perturbation.create_noise(SHAPE, 5).apply(grey).int() - 100).abs()
    crop = change[(..., *get_center_crop_slices((height, width), SHAPE))]
    assert (crop == 5).all()
    assert change.sum() == crop.sum()


@given(height=st.integers(1, 90), width=st.integers(1, 90))
def test_a_float_batch_gets_the_same_pixels_as_each_uint8_image(height, width):
    images = torch.randint(256, (2, 3, height, width), generator=torch.manual_seed(0), dtype=torch.uint8)
    perturbations = [Perturbation.create_noise(SHAPE, 9, seed) for seed in range(2)]
    expected = torch.stack([each.apply(image) for each, image in zip(perturbations, images, strict=True)])
    result = add_delta(images / 255, torch.stack([each.values for each in perturbations]))
    assert torch.allclose(result, expected / 255, atol=1e-6)


@given(scale=st.floats(1, 6))
def test_parameterization_predicts_the_model_input_for_a_larger_image(scale):
    image = torch.full((3, round(24 * scale), round(50 * scale)), 100, dtype=torch.uint8)
    noise = Perturbation.create_noise(SHAPE, 16)
    parameterization = PerturbationParameterization.from_source(image, SHAPE, 16, torch.device("cpu"))
    predicted = 255 * parameterization.apply_perturbation(noise.values[None] / 16)[0]
    assert (predicted - resize_to_fill(noise.apply(image), SHAPE)).abs().max() < 1.5


@given(scale=st.floats(1.2, 6))
def test_detail_suppressing_parameterization_predicts_the_model_input(scale):
    image = resize_to_fill(load_full_size_sample("dog"), (round(24 * scale), round(50 * scale)))
    parameterization = PerturbationParameterization.from_source(image, SHAPE, 16, torch.device("cpu"))
    parameterization = parameterization.with_detail_suppression(image)
    normalized_delta = Perturbation.create_noise(SHAPE, 1).values[None].float()
    expected = resize_to_fill(add_delta(image, parameterization.quantize_delta(normalized_delta)[0]), SHAPE)
    predicted = resize_images(parameterization.apply_perturbation(normalized_delta), SHAPE, torch.device("cpu"))
    assert (255 * predicted[0].clamp(0, 1) - expected).abs().mean() < 0.5
