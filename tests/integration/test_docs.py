"""The Python in the docs and in examples/ runs, and local links resolve."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

import foolscope

ROOT = Path(__file__).parents[2]


def test_python_page_runs_from_top_to_bottom(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    torch.manual_seed(0)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text("utf-8"), re.S)
    exec("\n".join(blocks), {"__name__": __name__})
    expected = r"robust: 0\non target: 16\nlargest change: 4\n((attack|noise) (none|jpeg75) \d+ of 20\n){4}"
    assert re.fullmatch(expected, capsys.readouterr().out)


def test_custom_attack_example_compares_its_attack_and_defence_with_ours(monkeypatch, capsys):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 56 * 56, 3))
    model = foolscope.Classifier.from_module(network, labels=["a", "b", "c"])
    monkeypatch.setattr(foolscope, "load_classifier", lambda name: model)
    table = runpy.run_path(ROOT / "examples/custom_attack.py")["table"]
    assert "MIFGSM changed 6 of 6 predictions." in capsys.readouterr().out
    rows = table.to_dataframe().query("perturbation == 'attack'")
    assert set(rows.defence) == {"none", "jpeg30", "box_blur"}
    undefended = rows.query("defence == 'none'")
    assert dict(zip(undefended.run, undefended.hits, strict=True)) == {"MIFGSM": 6, "PGD": 6, "FGSM": 6}


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_local_links_resolve(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
