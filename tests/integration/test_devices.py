"""Other devices than the CPU: stand-ins always, and CUDA where there is a card."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from exercises import exercise_everything

from foolscope import load_classifier

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def run_script(script, *arguments):
    command = [sys.executable, Path(__file__).parents[1] / "helpers" / script, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-4000:]


@pytest.mark.skipif(
    not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch cannot register the stand-in device",
)
def test_nothing_mixes_devices(image_folder, tmp_path):
    run_script("second_device.py", image_folder, tmp_path)


@cuda
def test_everything_runs_on_cuda(image_folder, tmp_path):
    exercise_everything(torch.device("cuda"), image_folder, tmp_path)


@cuda
@pytest.mark.parametrize("name", ["vgg16", "resnet50", "vit_b_16"])
def test_cuda_logits_equal_cpu_logits(name, photos):
    on_cuda, on_cpu = (load_classifier(name, device).compute_logits(torch.stack(photos)) for device in ("cuda", "cpu"))
    torch.testing.assert_close(on_cuda, on_cpu, atol=1e-3, rtol=0)
