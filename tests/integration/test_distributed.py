"""Commands under torchrun give the results of a single process."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

pytest_plugins = ["cli_fixtures"]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


def run_two_processes(*program):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*launcher, f"--master-port={port}", *map(str, program)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_sharded_command(*arguments):
    stdout = run_two_processes("-m", "foolscope", *arguments, "--device=cpu", "--json")
    return json.loads(stdout[re.search(r"^[\[{]$", stdout, re.M).start() :])


def test_process_group_is_freed_after_late_imports(tmp_path):
    """A group that outlives `init_distributed` keeps threads that can abort the process as it exits."""
    (tmp_path / "program.py").write_text(
        "import torch, weakref, foolscope.utils.distributed\n"
        "with foolscope.utils.distributed.init_distributed(torch.device('cpu')):\n"
        "    import torch.distributed.nn\n"
        "    group = weakref.ref(torch.distributed.group.WORLD)\n"
        "print('kept' if group() else 'freed')\n"
    )
    assert run_two_processes(tmp_path / "program.py").count("freed") == 2


def test_sharded_training_matches_one_process(run_cli, own_model, image_folder):
    command = "train", image_folder, "--extractor", own_model, "--known", 2, "--batch", 4, "--samples", 8
    assert run_cli(*command, "--out", "one", "--json")["samples_seen"] == 8
    assert run_sharded_command(*command, "--out", "two")["samples_seen"] == 8
    single, sharded = (load_file(f"{name}/generator.safetensors")["unet.out.weight"] for name in ("one", "two"))
    assert torch.cosine_similarity(single.flatten(), sharded.flatten(), 0) > 0.9
    assert Path("two/training.png").exists()


def test_sharded_audit_matches_one_process(run_cli, own_model, image_folder):
    """Sharding changes the search's random draws, so ε is far above the median, which may differ slightly."""
    command = "audit", own_model, image_folder, "--eps", 8
    expected_rows = run_cli(*command, "--device=cpu", "--json")
    for row in expected_rows:
        row["median_eps"] = pytest.approx(row["median_eps"], rel=0.05)
    assert run_sharded_command(*command) == expected_rows


def test_sharded_evaluation_matches_one_process(run_cli, own_model, image_folder):
    attacks = "intriuap", image_folder, "--beside", "fgsm", "--targets", image_folder
    command = "evaluate", *attacks, "--model", own_model, "--steps", 2, "--seed", 0, "--seed", 1
    assert run_sharded_command(*command, "--out", "e") == run_cli(*command, "--device=cpu", "--json")
    assert sorted(path.name for path in Path("e").glob("*.zip")) == ["intriuap-seed-0.zip", "intriuap-seed-1.zip"]
