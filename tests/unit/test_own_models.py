"""Users' modules and descriptions work in attacks and evaluations."""

import json
import os
from pathlib import Path

import pytest
import timm
import torch
import transformers
from torch import nn

from foolscope import (
    PGD,
    Classifier,
    FoolscopeError,
    TargetAttack,
    UniversalAttack,
    craft_target,
    craft_universal,
    load_classifier,
    load_photo,
    measure,
)
from foolscope.data.images import to_pil
from foolscope.data.samples import SAMPLE_DIRECTORY
from foolscope.models.transformers import TransformersAdapter, measure_preprocessing


class OutputWrapper(nn.Module):
    def __init__(self, network, head):
        super().__init__()
        self.network = network
        self.head = head

    def forward(self, images):
        return self.head(self.network(images))


HEADS = {
    "a Softmax module": nn.Softmax(1),
    "a softmax call": lambda logits: logits.softmax(-1),
    "log-probabilities": nn.LogSoftmax(1),
    "a tuple": lambda logits: (logits, logits.sum()),
    "a dictionary": lambda logits: {"features": logits[:, :2], "logits": logits},
    "a transformers output": lambda logits: transformers.modeling_outputs.ImageClassifierOutput(logits=logits),
}


@pytest.mark.parametrize("head", HEADS)
def test_any_head_matches_bare_model(model, photos, head):
    wrapped = Classifier.from_module(OutputWrapper(model.network, HEADS[head]), labels=model.labels)
    torch.testing.assert_close(wrapped.compute_logits(photos[0]).softmax(1), model.compute_logits(photos[0]).softmax(1))
    assert (
        craft_target(photos[1], photos[2], [wrapped], TargetAttack(eps=32)).record.top("adversarial")[0].label
        == "chameleon"
    )


@pytest.mark.parametrize("labels", [["bee", "bison"], ["bison"]])
@pytest.mark.parametrize("activation", [lambda z: z, lambda z: z.sigmoid().squeeze()], ids=["logit", "sigmoid"])
def test_one_logit_is_a_binary_classifier(model, photos, labels, activation):
    binary = Classifier.from_module(
        OutputWrapper(model.network, lambda logits: activation(logits[:, :2].diff())), labels=labels
    )
    assert [top[0].class_id for top in binary.predict(torch.stack(photos[:2]))] == [0, 1]
    assert binary.predict(photos[1])[0][0].probability == pytest.approx(
        float(model.compute_logits(photos[1])[0, :2].softmax(0)[1])
    )
    assert craft_target(photos[1], None, [binary], PGD(eps=64)).record.top("adversarial")[0].class_id == 0


@pytest.mark.parametrize(("channels", "size"), [(1, 28), (3, (192, 256)), (3, 32)])
def test_attack_uses_model_input_size_and_full_eps(channels, size):
    torch.manual_seed(0)
    height, width = (size, size) if isinstance(size, int) else size
    network = nn.Sequential(nn.Conv2d(channels, 4, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(height * width // 4, 3))
    model, inputs = Classifier.from_module(network, labels="abc", size=size, mean=[0.5], std=[1]), []
    run = craft_universal(model, UniversalAttack(eps=8, steps=30))
    assert run.perturbation.shape == (height, width)
    model.network.register_forward_pre_hook(lambda _, given: inputs.append(given[0]))
    photo = load_photo(SAMPLE_DIRECTORY / "dog.png", size=size)
    model.compute_logits(torch.stack([photo, run.perturbation.apply(photo)]))
    assert 255 * torch.cat(inputs).diff(dim=0).abs().median() > 6
    assert measure(run, [model])[0].n == 20


def test_floats_are_refused_rather_than_misread(model, photos):
    with pytest.raises(FoolscopeError, match="uint8"):
        model.predict(photos[0] / 255)


def test_gradient_attack_on_model_without_gradients_is_refused(model, photos):
    detached = Classifier.from_module(OutputWrapper(model.network, torch.Tensor.detach), labels=model.labels)
    assert detached.predict(photos[0]) == model.predict(photos[0])
    with pytest.raises(FoolscopeError, match="passes no gradient"):
        craft_target(photos[0], None, [detached], PGD())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_crafting_works_where_the_caller_has_turned_gradients_off(model, photos, mode):
    def craft_perturbations():
        own = Classifier.from_module(model.network, labels=model.labels)
        runs = (
            craft_universal(own, UniversalAttack(steps=4)),
            craft_target(photos[0].clone(), photos[1], [own], TargetAttack(steps=2)),
        )
        return torch.stack([run.perturbation.values for run in runs])

    with mode():
        inside = craft_perturbations()
    assert torch.equal(inside, craft_perturbations())


@pytest.mark.parametrize("name", ["MobileViT", "EfficientNet", "ViT", "ConvNext"])
def test_a_hub_model_gets_exactly_what_its_own_processor_gives(name, photos):
    class Echo(nn.Module):
        def forward(self, pixel_values):
            return transformers.modeling_outputs.ImageClassifierOutput(logits=pixel_values)

    processor = getattr(transformers, f"{name}ImageProcessor")(
        **{"size": {"shortest_edge": 288}} if name == "MobileViT" else {}
    )
    shape, order, mean, std = measure_preprocessing(processor, name)
    colour = photos[0][:, :1, :1].repeat(1, *shape)
    ours = Classifier(name, nn.Linear(1, 1), (), "", shape, mean, std).normalize_input(colour[None] / 255)
    torch.testing.assert_close(
        TransformersAdapter(Echo(), order)(ours),
        processor(to_pil(colour), return_tensors="pt").pixel_values,
        atol=1e-3,
        rtol=1e-3,
    )


class PicklePayload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def write_description(directory, own_model, state, encoding="utf-8", **changes):
    torch.save(state, directory / "w.pt")
    description = json.loads(Path(own_model).read_text()) | {"weights": "w.pt"} | changes
    (directory / "m.json").write_text(json.dumps(description), encoding)
    return str(directory / "m.json")


def test_own_weights_load_as_training_scripts_save_them(own_model, tmp_path, photos):
    plain = load_classifier(own_model)
    state = {"epoch": 3, "state_dict": {f"module.{k}": v for k, v in plain.network.state_dict().items()}}
    nested = load_classifier(write_description(tmp_path, own_model, state, "utf-8-sig"))
    assert nested.predict(photos[0]) == plain.predict(photos[0])
    assert nested.weights == plain.weights
    with pytest.raises(FoolscopeError, match="6 outputs but 2 labels"):
        load_classifier(write_description(tmp_path, own_model, state, labels=["a", "b"]))


def test_code_in_a_weights_file_is_never_run(own_model, tmp_path):
    with pytest.raises(FoolscopeError, match="more than tensors"):
        load_classifier(write_description(tmp_path, own_model, {"x": PicklePayload(tmp_path / "ran")}))
    assert not (tmp_path / "ran").exists()


CHECKPOINT_LAYOUTS = {
    "net": lambda state: {"net": state, "epoch": 3},
    "a prefix": lambda state: {f"model.{key}": value for key, value in state.items()},
    "both, beside an optimizer": lambda state: {
        "weights": {f"_orig_mod.backbone.{key}": value for key, value in state.items()}
        | {"loss.weight": torch.ones(6)},
        "optimizer": {"state": {0: {"exp_avg": torch.zeros(2)}}},
    },
}


@pytest.mark.parametrize("layout", CHECKPOINT_LAYOUTS)
def test_keys_are_matched_to_the_architecture(own_model, tmp_path, layout):
    plain = load_classifier(own_model)
    assert (
        load_classifier(
            write_description(tmp_path, own_model, CHECKPOINT_LAYOUTS[layout](plain.network.state_dict()))
        ).weights
        == plain.weights
    )


def test_ambiguous_or_deeper_checkpoint_is_refused(own_model, tmp_path):
    plain = load_classifier(own_model)
    state = plain.network.state_dict()
    both = {"model": {key: value + 1 for key, value in state.items()}, "ema": state}
    with pytest.raises(FoolscopeError, match=r"several sets of weights \(model\., ema\.\)"):
        load_classifier(write_description(tmp_path, own_model, both))
    assert load_classifier(write_description(tmp_path, own_model, both, prefix="ema")).weights == plain.weights
    with pytest.raises(FoolscopeError, match=r"has no layer1\.2\."):
        load_classifier(
            write_description(tmp_path, own_model, timm.create_model("resnet34").state_dict(), architecture="resnet18")
        )


def test_a_description_may_be_of_a_grey_binary_model_with_labels_in_a_file(own_model, tmp_path, photos):
    (tmp_path / "labels.txt").write_text("healthy\r\nill\r\n\r\n", "utf-8-sig")
    state = timm.create_model("test_resnet", num_classes=1, in_chans=1).state_dict()
    path = Path(write_description(tmp_path, own_model, state, labels="labels.txt", mean=0.5, std=[0.2], size=[48, 64]))
    model = load_classifier(path.rename(path.with_suffix(".JSON")))
    assert (model.labels, model.shape, model.compute_logits(photos[0]).shape) == (("healthy", "ill"), (48, 64), (1, 2))
