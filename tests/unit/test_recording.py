"""What a recorded run stores and displays, and the process-wide settings that the library must leave alone."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import foolscope
from foolscope import PGD, craft_target, open_run, save_run
from foolscope.utils.devices import exact_precision


def test_saved_run_holds_no_local_path(model, photos, tmp_path):
    models = [replace(model, name=str(tmp_path / name / "own.json")) for name in ("first client", "second")]
    save_run(craft_target(photos[0], "crab", models, PGD(steps=1)), tmp_path / "run")
    stored_json = (tmp_path / "run" / "run.json").read_text("utf-8")
    assert tmp_path.name not in stored_json
    assert "--surrogate own.json" in stored_json
    # The machine that saved the run restores the paths from its cache.
    assert list(open_run(tmp_path / "run").record.models) == [each.name for each in models]


def test_notebook_html_shows_images_and_predictions_and_escapes_labels(model, photos):
    model = replace(model, labels=("<b>bee</b>", *model.labels[1:]))
    html = craft_target(photos[0], photos[2], [model], PGD(eps=48))._repr_html_()
    assert html.count('<img src="data:image/png;base64,') == 4
    assert "Source<br><strong>&lt;b&gt;bee&lt;/b&gt; " in html
    assert "Adversarial<br><strong>chameleon " in html
    assert "PGD (classic baseline) · tiny · white-box" in html


def test_exact_precision_restores_tf32_when_the_last_of_overlapping_uses_ends():
    settings = torch.backends.cudnn.conv
    first, second = (exact_precision(torch.device("cuda")) for _ in range(2))
    assert settings.fp32_precision == "tf32"
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert settings.fp32_precision == "ieee"
    assert settings.fp32_precision == "tf32"
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("name", foolscope.__all__)
def test_exported_name_resolves_and_is_documented(name):
    exported = getattr(foolscope, name)
    assert exported.__name__ == name
    assert exported.__doc__


def test_listing_models_does_not_import_torch():
    code = "import sys, foolscope; print('resnet50' in foolscope.list_models(), 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "True False\n"
