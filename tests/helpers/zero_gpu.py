"""Run by test_zero_gpu.py: the app through the real `spaces` decorator, against a fake scheduler on loopback.

There is no GPU, so the forked worker computes on the CPU.
"""

import base64
import json
import os
import runpy
import sys
import threading
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock
from urllib.parse import parse_qs, urlparse

import pytest

VISITOR_TOKEN = f"header.{base64.urlsafe_b64encode(b'{}').decode()}.signature"


class SchedulerHandler(BaseHTTPRequestHandler):
    """Records each request for a GPU in `server.calls`, and answers it with `server.status`."""

    def do_POST(self):
        url = urlparse(self.path)
        status = HTTPStatus.OK
        if url.path == "/schedule":
            self.server.calls.append({name: value for name, (value,) in parse_qs(url.query).items()})
            status = self.server.status
        granted = {"idle": False, "nvidiaIndex": 0, "nvidiaUUID": "none", "allowToken": "token"}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(granted if status == HTTPStatus.OK else {"left": 0, "wait": 3600}).encode())

    def log_message(self, *_):
        pass


def start_scheduler():
    scheduler = ThreadingHTTPServer(("127.0.0.1", 0), SchedulerHandler)
    scheduler.calls = []
    scheduler.status = HTTPStatus.OK
    threading.Thread(target=scheduler.serve_forever, daemon=True).start()
    return scheduler


def run_entry_point():
    """Run app.py without its imports, for the environment variables that it sets."""
    with mock.patch.dict(sys.modules, {"spaces": mock.Mock(), "foolscope.ui.zerogpu": mock.Mock()}):
        runpy.run_path(str(Path(__file__).parents[2] / "app.py"))


def forbid_backward_passes():
    """Make a backward pass fail in this process but not in its forks, where alone it may initialize CUDA."""
    import torch

    run_backward = torch.autograd._engine_run_backward
    server_id = os.getpid()

    def run_backward_in_fork(*arguments, **keywords):
        assert os.getpid() != server_id, "a backward pass in the server's process"
        return run_backward(*arguments, **keywords)

    torch.autograd._engine_run_backward = run_backward_in_fork


def main(directory):
    scheduler = start_scheduler()
    os.environ.pop("ZEROGPU_MMAP_AUTOPRUNE_PATTERN", None)
    os.environ.update(
        SPACES_ZERO_GPU="true",
        SPACES_ZERO_DEVICE_API_URL=f"http://127.0.0.1:{scheduler.server_port}",
        ZEROGPU_OFFLOAD_DIR=directory,
        NO_PROXY="127.0.0.1",
    )
    run_entry_point()
    import spaces.zero.torch
    from spaces.config import Config

    # Checked before the launch, which would otherwise delete weights from this machine's Hub cache.
    assert Config.zerogpu_mmap_autoprune_pattern.startswith(os.devnull)

    from gradio_client import Client, handle_file
    from gradio_client.exceptions import AppError
    from tiny_models import LABELS, TinyNet, create_tiny_backend
    from ui_client import connect_over_http

    from foolscope import Classifier
    from foolscope.data.samples import SAMPLE_DIRECTORY
    from foolscope.ui import app, zerogpu

    spaces.zero.torch.init = spaces.zero.torch.move = lambda *_, **__: None
    app.warm_caches = lambda _: None
    model = Classifier.from_module(TinyNet(), labels=LABELS)
    forbid_backward_passes()  # `from_module` runs one, but the built-in models that a Space offers do not
    url = app.launch_app(create_tiny_backend(model, zerogpu.ZeroGPUBackend, gpu=create_tiny_backend(model))).local_url
    client = connect_over_http(url, headers={"X-IP-Token": VISITOR_TOKEN})
    calls = scheduler.calls

    assert "Done." in client.run(recipe="plus").text("start")
    assert calls[0]["token"] == VISITOR_TOKEN, "the job must be charged to the visitor"
    client.set(eps=4).wait_until_idle().export("run")
    client.do("pick", "source", "bee")
    client.wait_until_idle().do("tab", value="target")
    assert len(calls) == 1, "only Craft, Run and Test may call the GPU"
    assert "Done." in client.run().text("start")
    assert len(calls) == 2

    script = Client(url, headers={"X-IP-Token": VISITOR_TOKEN}, verbose=False)
    assert script.predict(steps=2, api_name="/craft_universal")[1]["complete"]
    assert calls[-1]["token"] == VISITOR_TOKEN
    with pytest.raises(AppError, match="chameleon"):  # an error message must cross the fork
        script.predict(handle_file(SAMPLE_DIRECTORY / "bee.png"), "chamelion", api_name="/craft_target")

    assert "/torch_" not in Path("/proc/self/maps").read_text(), "kept runs must hold no shared memory"

    client.set(steps=100_000).do("start")
    client.wait_until(lambda: "left" in client.text("start")).do("stop")
    stopped_at = time.monotonic()
    assert "Stopped" in client.wait_until(lambda: not client.state["running"]).text("start")
    assert time.monotonic() - stopped_at < zerogpu.MIN_GPU_SECONDS, "Stop must end the GPU call"

    zerogpu.RESERVED_SECONDS = zerogpu.MAX_GPU_SECONDS - 1
    assert "partial result is kept" in client.run(seed=9).text("start")
    assert max(int(call["durationSeconds"]) for call in calls) <= 120, "a signed-out visitor's daily quota"

    scheduler.status = HTTPStatus.SERVICE_UNAVAILABLE
    assert "The shared GPU failed" in client.run(steps=2).text("notice")
    assert "on the CPU" not in client.text("start")
    scheduler.status = HTTPStatus.TOO_MANY_REQUESTS
    assert "exceeded your ZeroGPU quota" in client.run().text("notice")
    assert "on the CPU" in client.text("start")
    call_count = len(calls)
    client.do("start", value="cpu")
    assert "Done." in client.wait_until_idle().text("start")
    assert len(calls) == call_count
    client.do("section", value="heatmaps")
    assert "<img" in client.wait_until_idle().panels["heatmaps"]
    assert "Unavailable" not in client.text("heatmaps")


if __name__ == "__main__":
    main(sys.argv[1])
