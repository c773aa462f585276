"""The app on ZeroGPU."""

import itertools
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from foolscope.errors import FoolscopeError, GPUQuotaExceededError
from foolscope.ui.zerogpu import convert_gpu_error, iterate_in_fork


@pytest.mark.skipif(not find_spec("spaces"), reason="spaces installs on Python 3.12 only; see .ci/run")
def test_each_job_is_one_gpu_call_that_is_charged_to_its_visitor(tmp_path):
    """In a process of its own, since importing `spaces` patches torch."""
    script = Path(__file__).parents[1] / "helpers/zero_gpu.py"
    subprocess.run([sys.executable, script, tmp_path], check=True, timeout=600)


@pytest.mark.parametrize(
    ("title", "is_quota_error"),
    [("ZeroGPU quota exceeded", True), ("ZeroGPU client error", False), ("ZeroGPU worker error", False)],
)
def test_only_a_quota_error_is_reported_as_one(title, is_quota_error):
    error = convert_gpu_error(title, 'No GPU. <a href="#">Sign in</a>')
    assert isinstance(error, GPUQuotaExceededError) == is_quota_error
    assert str(error).endswith("No GPU. Sign in")


@pytest.mark.skipif(sys.platform != "linux", reason="a Space runs Linux")
def test_a_fork_yields_its_items_and_errors_and_ends_when_closed():
    process_ids = iterate_in_fork(os.getpid() for _ in itertools.count())
    child_id = next(process_ids)
    assert child_id != os.getpid()
    process_ids.close()
    assert not Path(f"/proc/{child_id}").exists()
    with pytest.raises(FoolscopeError, match="No such file"):
        list(iterate_in_fork(map(Path.read_bytes, [Path("missing.png")])))
