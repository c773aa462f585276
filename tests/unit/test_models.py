import weakref

import pytest
import timm
import torch
from torch import nn

from foolscope import FGSM, Classifier, FoolscopeError, UniversalAttack, craft_universal, load_classifier
from foolscope.attacks.base import AttackInputs
from foolscope.models import factory
from foolscope.models.gradients import create_soft_relu_swap, swap_modules
from foolscope.models.layers import ActivationHooks
from foolscope.models.registry import MODELS
from foolscope.models.vgg import _MatmulAdaptiveAvgPool
from foolscope.runs.model_cache import ModelCache
from foolscope.runs.recorder import run_attack
from foolscope.utils import hub

# These are too large to fetch for a test, or not on the Hub; their architectures run on random weights.
NOT_DOWNLOADED = ["alexnet", "googlenet", "vgg19", "resnet152", "inception_v3_adv", "inception_resnet_v2_ens"]


@pytest.mark.parametrize("name", NOT_DOWNLOADED)
def test_registry_model_loads_and_can_be_attacked(name, monkeypatch, photos):
    with torch.device("meta"):
        shapes = factory.create_empty_network(MODELS[name]).state_dict()
    pool = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    state = {
        key: pool.repeat(meta.numel() // 1000 + 1)[: meta.numel()].view(meta.shape) / meta[0].numel()
        if meta.dim() > 1
        else torch.full(meta.shape, 0.5).to(meta.dtype)
        for key, meta in shapes.items()
    }
    monkeypatch.setattr(factory, "download_file", lambda *_: None)
    monkeypatch.setattr(factory, "load_file", lambda _: state)
    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", lambda *_, **__: state)
    model = load_classifier(name, "cpu")
    assert model.compute_logits(photos[0]).shape == (1, 1000)
    assert model.convolutional
    # FGSM starts from nothing, so whatever it changes came through this architecture's gradient.
    assert run_attack(FGSM(), AttackInputs([model], photos[0])).perturbation.values.count_nonzero() > 100_000
    assert craft_universal(model, UniversalAttack(steps=1)).perturbation.shape == model.shape


@pytest.mark.parametrize("kind", ["CLIP", "Siglip"])
def test_zero_shot_gives_the_models_own_logits_and_learns_a_phrase(kind):
    import transformers

    from foolscope.models.zero_shot import ZeroShotClassifier

    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = getattr(transformers, f"{kind}Config")(text_config=small | {"eos_token_id": 9}, vision_config=small)
    towers = getattr(transformers, f"{kind}Model")(config).eval().requires_grad_(False)
    stock = towers(
        input_ids=torch.tensor([[5, 9], [6, 9], [7, 9]]), pixel_values=(images := torch.rand(1, 3, 224, 224))
    )
    two = Classifier(
        kind, ZeroShotClassifier(towers, lambda _: stock.text_embeds[2:], stock.text_embeds[:2]), ("a", "b"), ""
    )
    three = two.with_text_class("my cat")
    assert (two.with_text_class("B"), three.labels) == (two, ("a", "b", "my cat"))
    torch.testing.assert_close(three.network(images).softmax(1), stock.logits_per_image.softmax(1))


def test_failed_download_names_model_and_cause(monkeypatch):
    def raise_offline(*_, **__):
        raise ConnectionError("no network")

    monkeypatch.setattr(hub, "hf_hub_download", raise_offline)
    with pytest.raises(FoolscopeError, match=r"vgg16.*could not be downloaded.*no network"):
        load_classifier("vgg16")


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(FoolscopeError, match=r"vgg61: unknown model.*vgg16"):
        load_classifier("vgg61")


class Branching(nn.Module):
    """Its convolution feeds a BatchNorm and a skip, so the two must not be merged."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 3)
        self.norm = nn.BatchNorm2d(4)
        self.conv = nn.Conv2d(3, 4, 8, 8)

    def forward(self, images):
        maps = self.conv(images)
        return self.head((self.norm(maps) + maps).mean((2, 3)))


def test_layers_come_in_execution_order():
    model = Classifier.from_module(Branching(), labels="abc")
    assert [(layer.name, layer.folds_into) for layer in model.layers] == [
        ("conv", None),
        ("norm", None),
        ("head", None),
    ]


def test_residual_blocks_are_found():
    model = Classifier.from_module(timm.create_model("resnet18", num_classes=2), size=32)
    expected = [f"layer{stage}.{block}.conv1" for stage in (1, 2, 3, 4) for block in (0, 1)]
    assert [layer.name for layer in model.layers if layer.opens_block] == expected


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "densenet121"])
def test_fused_copy_gives_same_logits(name):
    network = timm.create_model(name, num_classes=3)
    network(torch.randn(2, 3, 64, 64))  # so that BatchNorm is not the identity
    model = Classifier.from_module(network, labels="abc")
    fast, images = model.fuse_batch_norms(), torch.rand(1, 3, 64, 64, requires_grad=True)
    swap_modules(fast.network, create_soft_relu_swap(model.layers))
    assert len(fast.layers) < len(model.layers)
    torch.testing.assert_close(fast(images), model(images), atol=1e-4, rtol=1e-3)


def test_cast_weights_give_same_logits_and_are_freed(model, monkeypatch):
    monkeypatch.setattr("foolscope.models.classifier.supports_bfloat16", lambda _: True)
    cast, images = model.cast_weights(model.layers), torch.rand(1, 3, 32, 32)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(cast(images), model(images))
    assert [next(each.network.parameters()).dtype for each in (cast, model)] == [torch.bfloat16, torch.float32]
    weights = weakref.ref(next(cast.network.parameters()))
    ActivationHooks(cast, cast.network, [model.layers[-1].name])
    del cast
    assert weights() is None


def test_the_cache_reuses_models_and_drops_the_least_recent(model, monkeypatch):
    loads = []
    monkeypatch.setattr(factory, "load_classifier", lambda name, _: loads.append(name) or model)
    cache = ModelCache(torch.device("cpu"), budget=2.5 * sum(p.nbytes for p in model.network.parameters()))
    for name in "abacab":
        cache.get_classifier(name)
    assert loads == list("abcb")


@pytest.mark.parametrize("shape", [(2, 2), (3, 3), (7, 7), (6, 9)])
def test_vggs_pooling_is_the_stock_one_at_any_size(shape):
    maps = torch.rand(2, 4, *shape, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(_MatmulAdaptiveAvgPool()(maps), nn.AdaptiveAvgPool2d(7)(maps))


def test_callers_autocast_does_not_change_logits(model, photos, monkeypatch):
    monkeypatch.setenv("FOOLSCOPE_FLOAT32", "1")
    with torch.autocast("cpu", torch.bfloat16):
        inside = model.compute_logits(photos[0])
    assert torch.equal(inside, model.compute_logits(photos[0]))
