import copy
from dataclasses import replace

import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image

from foolscope import Classifier, FoolscopeError, Perturbation, UniversalAttack, craft_universal, measure
from foolscope.attacks.base import AttackInputs
from foolscope.attacks.intriuap.access import get_visible_layers
from foolscope.attacks.intriuap.schedules import choose_schedule
from foolscope.data import samples
from foolscope.runs.scoring import add_distortion_metrics, replace_source

RECIPES = ("paper", "plus")


def craft_values(model, **settings):
    return craft_universal(model, UniversalAttack(**{"steps": 6} | settings)).perturbation.values


def test_plus_fools_more_images_than_noise_at_default_eps(model):
    attack, noise = measure(craft_universal(model, UniversalAttack(steps=60)), [model])
    assert attack.hits >= noise.hits + 4


@pytest.mark.parametrize("recipe", RECIPES)
def test_recipe_fools_more_images_than_noise(model, recipe):
    # The paper's recipe needs a large ε on the tiny model, and its seeds vary.
    runs = (craft_universal(model, UniversalAttack(recipe=recipe, eps=32, steps=60, seed=seed)) for seed in range(3))
    gains = [attack.hits - noise.hits for attack, noise in (measure(run, [model]) for run in runs)]
    assert sum(gains) / len(gains) >= 4


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("access", [0.15, 0.5, 0.9])
def test_layers_beyond_access_are_never_used(model, recipe, access):
    masked_model = replace(model, network=copy.deepcopy(model.network))
    for layer in masked_model.layers[len(get_visible_layers(model, access)) :]:
        for tensor in layer.module.state_dict().values():
            tensor.fill_(torch.nan if tensor.is_floating_point() else 0)
    assert masked_model.compute_logits(torch.zeros(3, 224, 224, dtype=torch.uint8)).isnan().all()
    values = craft_values(model, recipe=recipe, access=access)
    assert values.any()
    assert torch.equal(craft_values(replace(masked_model), recipe=recipe, access=access), values)


@pytest.mark.parametrize(
    "settings", [{"recipe": "plus"}, *({"recipe": "paper", "prior": p} for p in ("range", "gaussian", "uniform"))]
)
def test_no_image_file_is_read(model, monkeypatch, settings):
    samples.load_samples.cache_clear()
    monkeypatch.setattr(Image, "open", lambda *_, **__: pytest.fail("Image.open was called"))
    run = craft_universal(model, UniversalAttack(steps=6, **settings))
    assert run.source is None
    assert run.perturbation.values.abs().max() == 10


@pytest.mark.parametrize("recipe", RECIPES)
def test_seed_determines_result_when_runs_interleave(model, recipe):
    first_events, second_events = (
        UniversalAttack(recipe=recipe, steps=6, seed=seed).run(AttackInputs([model])) for seed in (0, 1)
    )
    *_, (first, second) = zip(first_events, second_events, strict=True)
    assert torch.equal(first.perturbation.values, craft_values(model, recipe=recipe))
    assert not torch.equal(first.perturbation.values, second.perturbation.values)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.network.modules())


@pytest.mark.parametrize("recipe", RECIPES)
def test_zero_eps_gives_zero_perturbation(model, recipe):
    assert not craft_values(model, recipe=recipe, eps=0).any()


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("access", [0.5, 1])
def test_transformer_is_attacked_and_recorded_as_not_convolutional(recipe, access, photos):
    torch.manual_seed(0)
    network = timm.models.VisionTransformer(patch_size=32, embed_dim=16, depth=1, num_heads=1, num_classes=3)
    vit = Classifier.from_module(network, labels="abc")
    run = craft_universal(vit, UniversalAttack(recipe=recipe, access=access, steps=12))
    attack, noise = (
        (vit.compute_logits(perturbation.apply(photos[0])) - vit.compute_logits(photos[0])).norm()
        for perturbation in (run.perturbation, run.perturbation.shuffle_values())
    )
    assert attack > 3 * noise
    assert not run.record.attack.convolutional


@pytest.mark.parametrize(
    "settings", [{"eps": -1}, {"eps": 2.5}, {"access": 0}, {"access": float("nan")}, {"recipe": "x"}, {"seed": None}]
)
def test_invalid_setting_raises_with_its_name(settings):
    with pytest.raises(FoolscopeError, match=next(iter(settings))):
        UniversalAttack(**settings)


@pytest.mark.parametrize("recipe", RECIPES)
def test_curve_starts_at_first_step_and_increases(model, recipe):
    record = craft_universal(model, UniversalAttack(recipe=recipe, access=0.5, steps=40)).record
    assert record.curve[0][0] == 1
    assert record.curve[-1][1] > 2 * record.curve[0][1]
    assert len(record.alignment) == (record.attack.visible_layers if recipe == "paper" else 0)


def test_random_directions_are_recorded_as_a_separate_method(model, monkeypatch):
    paper = craft_universal(model, UniversalAttack(recipe="paper", steps=30))
    monkeypatch.setattr("foolscope.attacks.intriuap.paper.get_top_singular_pair", None)
    control = craft_universal(model, UniversalAttack(recipe="paper", steps=30, directions="random"))
    assert (paper.record.method, control.record.method) == ("IntriUAP", "Random directions")
    assert not torch.equal(paper.perturbation.values, control.perturbation.values)


def test_activation_term_applies_only_to_residual_blocks():
    def list_block_inputs(name):
        layers = Classifier.from_module(timm.create_model(name), size=64).layers
        return [layer.name for layer in layers if layer.opens_block]

    assert list_block_inputs("resnet18") == [
        f"layer{stage}.{block}.conv1" for stage in (1, 2, 3, 4) for block in (0, 1)
    ]
    assert list_block_inputs("densenet121") == []


@pytest.mark.parametrize("target", ["bison", "Crab"])
def test_targeted_perturbation_maps_most_images_to_target(model, target):
    attack, noise = measure(craft_universal(model, UniversalAttack(target=target, eps=48, steps=80)), [model])
    assert (attack.metric, attack.target) == ("targeted", target.lower())
    assert attack.hits >= noise.hits + attack.n / 2


def test_transfer_aim_fools_more_images_after_zoom(model, photos):
    images = torch.stack(photos)
    clean_classes = model.compute_logits(images).argmax(1)

    def count_fooled_after_zoom(aim):
        values = craft_values(model, aim=aim, eps=6, steps=60)
        zoomed = F.interpolate(values[None, :, :170, :170] / 6, 224, mode="bilinear")
        classes = model.compute_logits(Perturbation.from_unit(zoomed, 6).apply(images)).argmax(1)
        return int((classes != clean_classes).sum())

    assert count_fooled_after_zoom("transfer") > count_fooled_after_zoom("strength")


def test_perturbation_shifts_last_layer_more_than_equal_norm_noise(model, photos):
    run = replace_source(craft_universal(model, UniversalAttack(steps=40)), photos[1])
    first_layer, *_, last_layer = add_distortion_metrics(run, model).record.layer_moves
    assert first_layer.attack == pytest.approx(first_layer.noise, rel=0.05)
    assert last_layer.attack > 2 * last_layer.noise


@pytest.mark.parametrize(("access", "expected"), [(0.3, "layer2.0.conv1"), (0.9, "layer3.0.conv1"), (1, "fc")])
def test_partial_access_objective_stops_at_stride_16_in_resnet(access, expected):
    resnet = Classifier.from_module(timm.create_model("resnet18"))
    layers = get_visible_layers(resnet, access)
    objective_layer = layers[choose_schedule(resnet, layers, "live").layer_count - 1]
    assert (objective_layer.folds_into or objective_layer.name) == expected


@pytest.mark.parametrize("recipe", RECIPES)
def test_best_effort_schedules_more_steps_than_live(model, recipe):
    def get_total_steps(effort):
        events = UniversalAttack(recipe=recipe, effort=effort).run(AttackInputs([model]))
        return next(event.total for event in events if event.phase == "Crafting")

    assert get_total_steps("best") >= 2 * get_total_steps("live")


@pytest.mark.parametrize("step_count", [1, 2, 7, 1000])
def test_step_count_override_is_exact(model, step_count):
    stages = choose_schedule(model, model.layers, "best", step_count).stages
    assert sum(stage.step_count for stage in stages) == step_count
    assert stages[-1].step_count >= 1


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"recipe": "paper", "aim": "transfer"}, "aim='transfer'"),
        ({"recipe": "paper", "target": "crab"}, "target='crab'"),
        ({"prior": "gaussian"}, "prior='gaussian'"),
        ({"directions": "random"}, "directions='random'"),
        ({"target": "crab", "access": 0.5}, "access=0.5"),
    ],
)
def test_incompatible_settings_raise_with_name_and_value(settings, expected):
    with pytest.raises(FoolscopeError, match=expected):
        UniversalAttack(**settings)
