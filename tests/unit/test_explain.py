import pickle
from dataclasses import replace

import pytest
import timm
import torch
from torch import nn

from foolscope import TargetAttack, craft_target
from foolscope.data.images import resize_to_fill
from foolscope.data.samples import load_samples
from foolscope.errors import FoolscopeError
from foolscope.explain import (
    apply_defence,
    compute_fade_curve,
    compute_feature_path,
    compute_heatmaps,
    compute_layer_growth,
    explain_run,
    fade_image,
    list_views,
    measure_defence_cost,
)
from foolscope.metadata import AttackMetadata
from foolscope.models.classifier import Classifier
from foolscope.perturbation import Perturbation
from foolscope.runs.schema import Run, RunMetadata

COLOURS = ["red", "green", "blue"]
SIDE = 32


def create_run(source, values, **metadata):
    attack = AttackMetadata(kind="pgd", method="PGD", origin="classic", seen=["colours"], **metadata)
    record = RunMetadata(
        attack=attack, settings={}, models={"colours": ""}, eps=64, complete=True, device="CPU", seconds=0, command=""
    )
    return Run(record, Perturbation(values.to(torch.int8), 64), source)


def create_colour_classifier(network, mean=0.0, std=1.0):
    return Classifier.from_module(network, labels=COLOURS, name="colours", size=SIDE, mean=[mean] * 3, std=[std] * 3)


def fill_image(*colour):
    return torch.tensor(colour, dtype=torch.uint8)[:, None, None].repeat(1, SIDE, SIDE)


@pytest.fixture(scope="module")
def colour_cnn():
    """Each logit is 40 times the mean of one colour channel."""
    pooling = nn.Conv2d(3, 3, 8, 8, bias=False)
    pooling.weight.data = torch.eye(3)[..., None, None].repeat(1, 1, 8, 8) / 64
    gain = nn.Conv2d(3, 3, 1, bias=False)
    gain.weight.data = 4 * torch.eye(3)[..., None, None]
    head = nn.Linear(3, 3, bias=False)
    head.weight.data = 10 * torch.eye(3)
    return create_colour_classifier(nn.Sequential(pooling, gain, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head))


@pytest.fixture(scope="module")
def colour_vit():
    """A one-block transformer, trained to name the colour of a square on grey."""
    torch.manual_seed(0)
    network = timm.models.VisionTransformer(SIDE, 8, num_classes=3, embed_dim=16, depth=1, num_heads=2)
    optimizer = torch.optim.Adam(network.parameters(), 0.005)
    labels = torch.arange(48) % 3
    images = torch.zeros(48, 3, SIDE, SIDE)
    for index, label in enumerate(labels):
        row, column = divmod(index // 3, 4)
        images[index, label, 8 * row : 8 * row + 8, 8 * column : 8 * column + 8] = 1
    for _ in range(40):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(images), labels).backward()
        optimizer.step()
    return create_colour_classifier(network, mean=0.4, std=0.2)


@pytest.fixture(scope="module")
def target_run(model, photos):
    return craft_target(photos[0], photos[1], [model], TargetAttack(eps=32, steps=12))


@pytest.mark.parametrize("classifier", ["colour_cnn", "colour_vit"])
def test_heatmaps_locate_each_class_in_the_image_that_holds_it(classifier, request):
    source = fill_image(102, 102, 102)
    source[0, :8, 24:] += 51
    values = torch.zeros(3, SIDE, SIDE)
    values[0, :8, 24:] = -51
    values[2, 16:24, :8] = 51
    with torch.inference_mode():
        run = create_run(source, values)
    heatmaps = compute_heatmaps(run, request.getfixturevalue(classifier))
    assert [(each.label, each.picture) for each in heatmaps.maps] == [
        (label, picture) for label in ("red", "blue") for picture in ("source", "adversarial")
    ]
    red_clean, red_adversarial, blue_clean, blue_adversarial = heatmaps.maps
    assert red_clean.values[0, 3] == blue_adversarial.values[2, 0] == 1
    assert max(red_adversarial.values.max(), blue_clean.values.max()) < 0.5
    assert red_clean.probability > red_adversarial.probability
    assert red_clean.overlay[0, 4, 28] > red_clean.overlay[0, 28, 4] + 100


@pytest.mark.parametrize(
    ("architecture", "options", "expected_shape"),
    [
        ("test_resnet", {}, (2, 2)),
        ("test_convnext", {}, (2, 2)),
        ("test_vit", {"img_size": 64, "reg_tokens": 4}, (4, 4)),
        ("swin_tiny_patch4_window7_224", {"img_size": 64, "depths": (1, 1), "embed_dim": 12, "window_size": 4}, (8, 8)),
    ],
)
def test_heatmaps_find_the_last_feature_map(architecture, options, expected_shape, target_run):
    torch.manual_seed(0)
    network = timm.create_model(architecture, num_classes=3, **options)
    heatmaps = compute_heatmaps(target_run, Classifier.from_module(network, labels=COLOURS, size=64))
    assert [each.values.shape for each in heatmaps.maps] == [expected_shape] * 4


def test_fade_curve_finds_both_label_changes_to_one_percent(colour_cnn):
    # Green leads once 50 f exceeds 11.2 levels, and blue once it has gained 10 more than green.
    source = fill_image(111, 100, 90)
    source[0, :6] += 1
    values = fill_image(0, 25, 64).float()
    values[0] = -25
    run = create_run(source, values)
    curve = compute_fade_curve(run, colour_cnn)
    labels = [colour_cnn.predict(fade_image(run, percent / 100))[0][0].label for percent in range(101)]
    assert (curve.original_label, curve.adversarial_label) == ("red", "blue")
    assert curve.flip_fraction == labels.index("green") / 100 == pytest.approx(0.22, abs=0.015)
    assert curve.adversarial_fraction == labels.index("blue") / 100 == pytest.approx(0.26, abs=0.015)
    assert all(point.label == labels[round(100 * point.fraction)] for point in curve.points)
    expected = (40 * source.float().mean((1, 2)) / 255).softmax(0)
    assert curve.points[0].original_probability == pytest.approx(float(expected[0]), abs=1e-4)
    assert curve.points[0].adversarial_probability == pytest.approx(float(expected[2]), abs=1e-4)


def test_failed_attack_has_no_flip_and_compares_the_runner_up(colour_cnn):
    curve = compute_fade_curve(create_run(fill_image(200, 0, 50), fill_image(0, 5, 5)), colour_cnn)
    assert (curve.flip_fraction, curve.adversarial_label) == (None, "blue")
    assert "stays “red”" in curve.summary


def test_fade_image_spans_source_to_adversarial(target_run):
    assert torch.equal(fade_image(target_run, 0), target_run.source)
    assert torch.equal(fade_image(target_run, 1), target_run.pictures["adversarial"])
    with pytest.raises(FoolscopeError, match="fraction must be from 0 to 1; got 50"):
        fade_image(target_run, 50)


def test_feature_path_measures_progress_from_source_to_target(colour_cnn):
    run = create_run(fill_image(60, 0, 0), fill_image(0, 60, 0))
    run = replace(run, target=fill_image(0, 200, 0), frames=(run.perturbation.rescale_to(32), run.perturbation))
    result = compute_feature_path(run, colour_cnn)
    # Unit features (1, 0, 0), (2, 1, 0) / √5 and (1, 1, 0) / √2, projected on (-1, 1, 0) / 2.
    assert [point.x for point in result.path] == pytest.approx([0, (1 - 5**-0.5) / 2, 0.5], abs=1e-4)
    assert (result.target.x, result.target.y) == pytest.approx((1, 0), abs=1e-4)
    assert [point.label for point in result.samples] == list(load_samples())
    assert 0.5 < result.explained_variance < 1
    assert compute_feature_path(replace(run, target=None), colour_cnn).path[-1].x == pytest.approx(1)


def test_layer_growth_has_relative_shifts_and_singular_values(colour_cnn):
    run = create_run(fill_image(100, 100, 100), fill_image(10, 10, 10))
    layers = compute_layer_growth(run, colour_cnn).layers
    assert [layer.singular_value for layer in layers] == pytest.approx([1 / 8, 4, 10], rel=1e-3)
    assert [layer.attack for layer in layers] == pytest.approx([0.1] * 3)
    assert layers[0].noise == pytest.approx(0.1)
    assert layers[-1].noise < 0.01


def test_defence_is_applied_to_the_model_input(colour_cnn):
    source = resize_to_fill(fill_image(90, 70, 0), (64, 96))
    run = create_run(source, fill_image(0, 30, 0))
    weak = apply_defence(run, colour_cnn, "bits6")
    assert (weak.adversarial[0].label, weak.attack_survives, weak.restored) == ("green", True, False)
    strong = apply_defence(run, colour_cnn, "bits2")
    assert torch.equal(strong.adversarial_image, fill_image(85, 85, 0))
    assert (strong.attack_survives, strong.restored) == (False, True)
    destructive = apply_defence(run, colour_cnn, lambda images: images * torch.tensor([0, 1, 0])[:, None, None])
    assert (destructive.attack_survives, destructive.restored) == (False, False)
    assert "even the clean photo reads as “green”" in destructive.summary


def test_defence_cost_counts_samples_that_keep_their_label(colour_cnn):
    dominant_channels = [image.float().mean((1, 2)).argmax() for image in load_samples().values()]
    cost = measure_defence_cost(colour_cnn, lambda images: images.flip(1))
    assert 0 < cost.unchanged == dominant_channels.count(1) < cost.n == len(dominant_channels)
    assert measure_defence_cost(colour_cnn, "none").unchanged == cost.n


def test_explain_run_computes_the_listed_views_as_picklable_data(target_run, model):
    assert list_views(target_run) == ["heatmaps", "path", "fade", "defence"]
    explanations = pickle.loads(pickle.dumps(explain_run(target_run, model)))
    assert [name for name, view in vars(explanations).items() if view is None] == ["growth", "defence_answers"]
    assert explanations.fade.points[-1].label == target_run.record.top("adversarial")[0].label
    assert not any(module._forward_hooks for module in model.network.modules())
    with pytest.raises(FoolscopeError, match=r"views must be among .*got \['saliency'\]"):
        explain_run(target_run, model, ["saliency"])
    with pytest.raises(FoolscopeError, match=r"run\.source is None"):
        compute_heatmaps(replace(target_run, source=None), model)
