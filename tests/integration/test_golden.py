"""What must not change between releases: stored keys, documented names and seeded outputs."""

import json
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from torch import nn

import foolscope
from foolscope.attacks.gaker.checkpoint import load_checkpoint

FIXTURES = Path(__file__).parents[1] / "fixtures"
DOCUMENTED_NAMES = (
    "FGSM PGD Classifier Findings FoolscopeError Perturbation Row Run TargetAttack UniversalAttack audit craft_target "
    "craft_universal load_classifier load_judge load_photo measure open_run save_report save_run"
)
SEEDED_ATTACKS = {
    "fgsm": foolscope.FGSM(eps=8),
    "pgd": foolscope.PGD(eps=8, steps=3),
    "intriuap": foolscope.UniversalAttack(recipe="paper", steps=3),
}


def flatten_json(value, path=""):
    """Map the path of every leaf of a JSON value to that leaf."""
    if not isinstance(value, dict | list):
        return {path: value}
    children = value.items() if isinstance(value, dict) else enumerate(value)
    leaves = {}
    for key, child in children:
        leaves |= flatten_json(child, f"{path}/{key}")
    return leaves


def read_run_header(path):
    with zipfile.ZipFile(path) as archive:
        return flatten_json(json.loads(archive.read("run.json")))


def read_checkpoint_contents(path):
    with safe_open(path, "pt") as file:
        return flatten_json(json.loads(file.metadata()["foolscope"])), set(file.keys())


def craft_seeded_perturbation(attack):
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 8, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 7 * 7, 3)
    )
    model = foolscope.Classifier.from_module(network, labels=["a", "b", "c"], size=32)
    if isinstance(attack, foolscope.UniversalAttack):
        return foolscope.craft_universal(model, attack).perturbation.values
    source = torch.randint(256, (3, 32, 32), dtype=torch.uint8)
    return foolscope.craft_target(source, "b", [model], attack).perturbation.values


@pytest.mark.parametrize("name", DOCUMENTED_NAMES.split())
def test_documented_name_is_exported(name):
    assert name in foolscope.__all__
    assert getattr(foolscope, name).__name__ == name


@pytest.mark.parametrize("name", ["target_v2.zip", "universal_v2.zip"])
def test_resaved_run_keeps_every_stored_key_and_value(name, tmp_path):
    foolscope.save_run(foolscope.open_run(FIXTURES / name), tmp_path / name)
    expected = read_run_header(FIXTURES / name)
    del expected["/format"]
    assert expected.items() <= read_run_header(tmp_path / name).items()


@pytest.mark.parametrize("name", ["generator_v1.safetensors", "generator_v2.safetensors"])
def test_resaved_checkpoint_keeps_every_header_and_tensor_key(name, tmp_path):
    load_checkpoint(FIXTURES / name).save(tmp_path / name)
    expected_header, expected_keys = read_checkpoint_contents(FIXTURES / name)
    header, keys = read_checkpoint_contents(tmp_path / name)
    del expected_header["/format"]
    assert expected_header.items() <= header.items()
    assert keys == expected_keys


@pytest.mark.parametrize("name", SEEDED_ATTACKS)
def test_seeded_attack_repeats_its_stored_output(name, monkeypatch):
    monkeypatch.setenv("FOOLSCOPE_FLOAT32", "1")
    with safe_open(FIXTURES / "seeded_outputs.safetensors", "pt") as file:
        expected = file.get_tensor(name)
    # Rounding differs between CPUs, which can flip the sign of a gradient near zero.
    assert (craft_seeded_perturbation(SEEDED_ATTACKS[name]) == expected).float().mean() > 0.98
