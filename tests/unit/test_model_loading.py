"""Users' models load in any precision, container and head, with their own preprocessing, or are refused by name."""

import copy
import json
import sys

import numpy as np
import pytest
import timm
import torch
import transformers
from pattern_data import Pipeline, create_images, train_network, wrap_module
from PIL import Image
from safetensors.torch import save_file
from torch import nn

from foolscope import Classifier, FoolscopeError, load_classifier, load_photo
from foolscope.data.class_names import find_class_index, get_imagenet_labels, suggest_classes
from foolscope.data.images import from_pil, to_pil
from foolscope.data.samples import load_samples
from foolscope.models import factory, zero_shot
from foolscope.models.preprocessing import Preprocessing
from foolscope.models.registry import get_public_model_name, is_code_reference, list_models
from foolscope.models.transformers import ProcessorResizer, measure_preprocessing

IMAGES, LABELS = create_images(7)
PIXELS = (IMAGES * 255).round().byte()


def flatten_with_view(images, network):
    return network[-1](network[:-2](images).view(len(images), -1))


CONTAINERS = {
    "half": lambda network: network.half(),
    "bfloat16": lambda network: network.bfloat16(),
    "double": lambda network: network.double(),
    "casts its input": lambda network: Pipeline(lambda images, inner: inner(images.double()), network.double()),
    "view": lambda network: Pipeline(flatten_with_view, network),
    "quantized": lambda network: torch.ao.quantization.quantize_dynamic(network, {nn.Linear}),
    "exported": lambda network: torch.export.export(network, (IMAGES[:2],)),
    "exported module": lambda network: torch.export.export(network, (IMAGES[:3],)).module(),
    "function": lambda network: lambda images: network(images),
    "NumPy function": lambda network: lambda images: network(torch.tensor(images.numpy())).detach().numpy(),
    "mean of softmaxes": lambda network: Pipeline(
        lambda images, inner: sum([inner(images).softmax(1)] * 2) / 2, network
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("container", CONTAINERS)
def test_container_gives_original_probabilities(container):
    model = wrap_module(CONTAINERS[container](copy.deepcopy(train_network())))
    expected = train_network()(IMAGES).detach().softmax(1)
    torch.testing.assert_close(model.compute_logits(PIXELS).softmax(1), expected, atol=0.03, rtol=0)
    assert model.differentiable == (container not in ("quantized", "NumPy function"))
    assert not model.multi_label


@pytest.mark.parametrize(
    "head",
    [
        lambda logits: logits.softmax(1)[:, 1],
        lambda logits: 1 - logits.softmax(1)[:, 0],
        lambda logits: (logits.diff().sigmoid() + logits.diff().sigmoid()) / 2,
    ],
)
def test_binary_probability_is_not_read_as_logit(head):
    images, labels = create_images(20, 2)
    model = wrap_module(Pipeline(lambda images, network: head(network(images)), train_network(2)), "ab")
    assert torch.equal(model(images).argmax(1), labels)


def test_ambiguous_outputs_are_refused_by_setting_name():
    images, labels = create_images(20, 2)

    def predict_positive(images):
        return 1 / (1 + np.exp(-train_network(2)(images).diff().detach().numpy().clip(-50, 50)))

    with pytest.raises(FoolscopeError, match='set outputs to "probabilities" or "logits"'):
        wrap_module(predict_positive, "ab")
    assert torch.equal(wrap_module(predict_positive, "ab", outputs="probabilities")(images).argmax(1), labels)


def test_sigmoid_head_is_multi_label():
    model = wrap_module(nn.Sequential(train_network(), nn.Sigmoid()))
    assert model.multi_label
    assert not wrap_module(nn.Sequential(train_network(), nn.Sigmoid()), multi_label=False).multi_label


def test_1001_class_head_maps_synsets_past_background():
    model = Classifier.from_module(nn.Sequential(nn.Conv2d(3, 1001, 16), nn.Flatten()), size=16)
    assert (model.labels[0], find_class_index("n01440764", model.labels)) == ("background", 1)


@pytest.mark.parametrize(
    ("module", "options", "cause"),
    [
        (nn.Sequential(nn.BatchNorm2d(3, track_running_stats=False)), {}, "layer 0 has track_running_stats=False"),
        (nn.Flatten(), {"mean": (123.7, 116.3, 103.5), "std": (58.4, 57.1, 57.4)}, "mean and std apply to pixels"),
        (nn.Sequential(nn.Flatten(), nn.Linear(12, 2)), {}, "is size right"),
        (lambda images: images.flatten(1).argmax(1), {}, "class indices"),
        ("resnet50", {}, "module must be"),
    ],
)
def test_unusable_model_is_refused_with_cause(module, options, cause):
    with pytest.raises(FoolscopeError, match=cause):
        Classifier.from_module(module, **options)


def test_users_module_is_left_unchanged():
    module = copy.deepcopy(train_network()).double().train()
    state = copy.deepcopy(module.state_dict())
    wrap_module(module)
    assert module.training
    assert all(parameter.requires_grad and parameter.is_contiguous() for parameter in module.parameters())
    torch.testing.assert_close(module.state_dict(), state, atol=0, rtol=0)


def test_uint8_batch_is_refused_by_argument_name():
    with pytest.raises(FoolscopeError, match=r"images must be a float tensor.*dtype=torch.uint8"):
        wrap_module(train_network())(PIXELS)


def write_description(directory, checkpoint, **fields):
    torch.save(checkpoint, directory / "weights.pt")
    description = {"architecture": "test_resnet", "weights": "weights.pt", "labels": [*"abcd"]} | fields
    (directory / "model.json").write_text(json.dumps(description))
    return directory / "model.json"


@pytest.fixture(scope="module")
def state():
    return {
        f"model.{key}": value for key, value in timm.create_model("test_resnet", num_classes=4).state_dict().items()
    }


@pytest.mark.parametrize(
    "extra",
    [
        {"normalize.mean": torch.full((1, 3, 1, 1), 0.25), "normalize.std": torch.full((1, 3, 1, 1), 0.75)},
        {"mu": torch.full((3,), 0.25), "sigma": torch.full((3,), 0.75)},
        {"config": {"mean": [0.25] * 3, "std": np.full(3, 0.75)}, "best_accuracy": np.float64(0.9)},
    ],
)
def test_checkpoint_normalization_is_used(tmp_path, state, extra):
    model = load_classifier(write_description(tmp_path, state | extra), "cpu")
    assert (model.mean, model.std) == ((0.25,) * 3, (0.75,) * 3)
    with pytest.raises(FoolscopeError, match=r'"mean" is 0\.4, but the checkpoint holds'):
        load_classifier(write_description(tmp_path, state | extra, mean=0.4), "cpu")


def test_incomplete_checkpoint_normalization_is_settled_by_description(tmp_path, state):
    checkpoint = state | {"noise.sigma": torch.tensor(0.1)}
    with pytest.raises(FoolscopeError, match='set "mean" and "std"'):
        load_classifier(write_description(tmp_path, checkpoint, mean=0.5), "cpu")
    assert load_classifier(write_description(tmp_path, checkpoint, mean=0.5, std=0.25), "cpu").std == (0.25,) * 3


def test_description_defaults_to_architecture_preprocessing(tmp_path, state):
    model = load_classifier(write_description(tmp_path, state), "cpu")
    assert (model.shape, model.mean, model.resizer.fraction) == ((160, 160), (0.5,) * 3, 0.95)
    assert model.title == "model.json"


@pytest.fixture
def wide_image_path(tmp_path):
    to_pil(load_samples()["macaw"]).resize((501, 333)).save(tmp_path / "wide.png")
    return tmp_path / "wide.png"


@pytest.mark.parametrize("name", ["resnet18", "test_resnet", "vgg16"])
def test_crop_matches_timm_transform(name, wide_image_path):
    config = timm.data.resolve_data_config(timm.get_pretrained_cfg(name).to_dict())
    expected = timm.data.create_transform(**config | {"mean": (0,) * 3, "std": (1,) * 3})(Image.open(wide_image_path))
    preprocessing = Preprocessing.from_timm_config(config)
    actual = load_photo(wide_image_path, size=preprocessing.shape, crop=preprocessing.resizer)
    assert (actual - 255 * expected).abs().max() < 2.5


def test_crop_matches_transformers_processor(wide_image_path):
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 224})
    shape, *normalization = measure_preprocessing(processor, "ConvNext")
    actual = load_photo(wide_image_path, size=shape, crop=ProcessorResizer(processor, *normalization))
    expected = processor(Image.open(wide_image_path), do_normalize=False, return_tensors="pt").pixel_values[0]
    assert (actual - 255 * expected).abs().max() < 1
    assert not torch.equal(actual, from_pil(Image.open(wide_image_path).resize(shape)))


def test_factory_is_imported_only_where_code_is_allowed(tmp_path, monkeypatch):
    source = "from pattern_data import train_network\ndef create_model():\n    return train_network()\n"
    (tmp_path / "user_models.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FoolscopeError, match="only from the command line or Python"):
        load_classifier("user_models:create_model", allow_code=False)
    assert "user_models" not in sys.modules
    for reference in ("user_models:create_model", f"{tmp_path}/user_models.py:create_model"):
        model = load_classifier(reference, "cpu", default_size=(32, 32))
        torch.testing.assert_close(model(IMAGES), train_network()(IMAGES).detach(), atol=1e-4, rtol=1e-4)
        assert model.title == "user_models.create_model"
        assert not is_code_reference(get_public_model_name(reference))
    with pytest.raises(FoolscopeError, match="user_models:missing: raised AttributeError"):
        load_classifier("user_models:missing")


def test_truncated_download_names_file_and_remedy(tmp_path, monkeypatch):
    path = tmp_path / "model.safetensors"
    save_file({"weight": torch.zeros(100)}, path)
    path.write_bytes(path.read_bytes()[:-50])
    monkeypatch.setattr(factory, "download_file", lambda *_: path)
    monkeypatch.setattr(factory, "try_to_load_from_cache", lambda *_, **__: str(path))
    with pytest.raises(FoolscopeError, match=f"Delete {path}"):
        load_classifier("resnet50", "cpu")


def test_prompt_embeddings_are_computed_once_for_each_text_tower():
    calls = []

    def embed_phrases(phrases):
        calls.append(len(phrases))
        return torch.full((len(phrases), 2), float(len(calls)))

    towers = [nn.Linear(2, 2), nn.Linear(2, 2)]
    values = [float(zero_shot.load_cached_embeddings(tower, embed_phrases)[0, 0]) for tower in towers * 2]
    assert values == [1, 2, 1, 2]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("cat", {"tabby", "Persian cat"}), ("koalla", {"koala"}), ("Pandas", {"giant panda", "lesser panda"})],
)
def test_unknown_name_suggests_real_classes(name, expected):
    assert expected <= {*suggest_classes(name, get_imagenet_labels())}


def test_list_models_filters_by_pattern():
    assert list_models("resnet*") == ["resnet50", "resnet152"]
