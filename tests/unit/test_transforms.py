import io
import pickle

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter

from foolscope.data.images import from_pil, to_pil
from foolscope.errors import FoolscopeError
from foolscope.transforms import CHANNELS, DEFENCE_TYPES, get_defence_title, resolve_defence, resolve_defences


@pytest.fixture
def images(photos):
    return torch.stack(photos[:3])[..., 60:121, 60:135]


def encode_and_decode_jpeg(image, quality):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return Image.open(buffer)


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("none", lambda image: image),
        ("jpeg", lambda image: encode_and_decode_jpeg(image, 75)),
        ("jpeg30", lambda image: encode_and_decode_jpeg(image, 30)),
        ("gaussian", lambda image: image.filter(ImageFilter.GaussianBlur(1))),
        ("gaussian2.5", lambda image: image.filter(ImageFilter.GaussianBlur(2.5))),
        ("median", lambda image: image.filter(ImageFilter.MedianFilter(3))),
        ("median5", lambda image: image.filter(ImageFilter.MedianFilter(5))),
        ("resize", lambda image: image.resize((37, 30), Image.BILINEAR).resize(image.size, Image.BILINEAR)),
        ("bits1", lambda image: image.point(lambda value: 255 * (value > 127))),
        ("bits8", lambda image: image),
    ],
)
def test_named_defence_matches_pillow(name, reference, images):
    expected = torch.stack([from_pil(reference(to_pil(image))) for image in images])
    defence = pickle.loads(pickle.dumps(resolve_defence(name)))
    assert torch.equal(defence.apply(images), expected)
    assert torch.equal(defence.apply(images[1]), expected[1])


def test_bilateral_filter_smooths_noise_and_preserves_an_edge():
    edge = torch.full((3, 16, 16), 30, dtype=torch.uint8)
    edge[..., 8:] = 220
    noisy = edge + torch.randint(9, edge.shape, generator=torch.Generator().manual_seed(0), dtype=torch.uint8) - 4
    assert (resolve_defence("bilateral").apply(noisy).int() - edge).abs().max() <= 2


@pytest.mark.parametrize("key", DEFENCE_TYPES)
def test_levels_are_ordered_from_mildest_to_strongest(key, images):
    levels = DEFENCE_TYPES[key].levels
    errors = [(resolve_defence(f"{key}{level:g}").apply(images).float() - images).square().mean() for level in levels]
    assert errors == sorted(errors)
    assert DEFENCE_TYPES[key].default in levels


def test_noise_has_its_deviation_and_depends_on_seed_but_not_on_batch(images):
    noise = resolve_defence("noise8")
    grey = torch.full((3, 64, 64), 128, dtype=torch.uint8)
    assert noise.apply(grey).float().std() == pytest.approx(8, abs=0.2)
    assert torch.equal(noise.apply(images)[2], noise.apply(images[2]))
    assert not torch.equal(noise.apply(images), noise.apply(images, seed=1))
    assert noise.is_randomized(images)
    assert not resolve_defence("jpeg").is_randomized(images)


@pytest.mark.parametrize("key", DEFENCE_TYPES)
def test_bpda_returns_the_real_pixels_and_a_gradient_that_increases_the_real_output(key, images):
    defence = resolve_defence(key)
    inputs = (images / 255).requires_grad_()
    outputs = defence.apply_bpda(inputs, seed=5, draws=2)
    assert torch.equal(outputs, torch.cat([defence.apply(images, seed=5), defence.apply(images, seed=6)]) / 255)
    direction = torch.randn(images.shape, generator=torch.Generator().manual_seed(0)).repeat(2, 1, 1, 1)
    (gradient,) = torch.autograd.grad((outputs * direction).sum(), inputs)
    stepped = defence.apply_bpda(inputs + 16 / 255 * gradient.sign(), seed=5, draws=2)
    assert ((stepped - outputs) * direction).sum() > 50


def test_bpda_uses_a_callables_gradient_or_else_the_identity(images):
    def compute_gradient(function, **options):
        inputs = (images / 255).requires_grad_()
        return torch.autograd.grad(resolve_defence(function).apply_bpda(inputs, **options).sum(), inputs)[0].mean()

    assert compute_gradient(lambda batch: batch / 2) == 0.5
    assert compute_gradient(lambda batch: batch / 2, identity=True) == 1
    assert compute_gradient(lambda batch: np.sqrt(batch.numpy())) == 1
    assert compute_gradient(lambda batch: batch[..., 5:-5, 5:-5], identity=True) > 0.5


def test_callable_receives_unit_floats_and_cannot_modify_the_input(images):
    original = images.clone()
    assert torch.equal(resolve_defence(lambda batch: batch.neg_().add_(1)).apply(images), 255 - original)
    assert torch.equal(images, original)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda batch: batch * 255, r"values in \[0, 1\]"),
        (lambda batch: batch * torch.nan, r"values in \[0, 1\]"),
        (lambda batch: batch[0], r"shape \(3, 3, H, W\)"),
        (lambda batch: batch.byte(), "dtype=torch.uint8"),
        (lambda batch: batch.size[0], "failed on a float batch"),
    ],
)
def test_invalid_callable_output_is_refused(function, message, images):
    with pytest.raises(FoolscopeError, match=message):
        resolve_defence(function).apply(images)


@pytest.mark.parametrize("name", ["jpeg0", "jpeg101", "jpeg7.5", "median4", "bits9", "resize0", "sharpen", "", "7", 7])
def test_invalid_name_is_refused(name):
    with pytest.raises(FoolscopeError, match=f"{name}.*(must be from|unknown defence)"):
        resolve_defence(name)


def test_defence_list_starts_with_none_and_has_unique_names():
    def median(batch):
        return batch

    defences = resolve_defences(["jpeg50", lambda batch: batch, "all", lambda batch: batch, median, median])
    expected = "none jpeg50 custom jpeg75 gaussian median bilateral resize custom_2 median_2"
    assert [defence.name for defence in defences] == expected.split()
    assert [get_defence_title(defence.name) for defence in defences] == [defence.title for defence in defences]
    assert [defence.name for defence in resolve_defences("bits3")] == ["none", "bits3"]


def test_posting_channels_crop_to_the_model_input(photos):
    shapes = {name: tuple(channel.apply(photos[0], (32, 48)).shape[1:]) for name, channel in CHANNELS.items()}
    assert shapes == {"jpeg": (224, 224), "resize": (168, 168), "crop": (32, 48), "posted": (32, 48)}
