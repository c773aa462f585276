"""The page's endpoints and the server's limits, over HTTP on loopback, with a tiny model."""

import io
import re
import socket
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2 as httpx
import numpy as np
import pytest
import torch
from tiny_models import create_tiny_backend
from typer.testing import CliRunner
from ui_client import connect_over_http

from foolscope import FoolscopeError, UniversalAttack, cli, craft_universal
from foolscope.data.images import encode_png
from foolscope.runs.examples import load_example
from foolscope.runs.io import encode_run_zip
from foolscope.ui import app
from foolscope.utils.devices import release_openmp_threads


@pytest.fixture(scope="module", autouse=True)
def upload_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("uploads")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADIO_TEMP_DIR", str(directory))
        patch.setattr(app, "warm_caches", lambda _: None)
        yield directory


@pytest.fixture(scope="module")
def url(model):
    server = app.launch_app(create_tiny_backend(model))
    assert server.server_name == "127.0.0.1"
    yield server.local_url
    server.close()


def test_concurrent_visitors_each_get_their_own_result(url, model):
    def craft_on_page(seed):
        archive = connect_over_http(url).run(recipe="plus", steps=4, seed=seed, access=50).export("run")
        return torch.from_numpy(np.load(io.BytesIO(zipfile.ZipFile(io.BytesIO(archive)).read("perturbation.npy"))))

    with ThreadPoolExecutor(4) as pool:
        for seed, values in enumerate(pool.map(craft_on_page, range(4))):
            expected = craft_universal(model, UniversalAttack(steps=4, seed=seed, access=0.5))
            assert torch.equal(values, expected.perturbation.values)


def test_the_stream_announces_a_jobs_progress(url):
    client = connect_over_http(url)
    revisions = client.stream_outputs("/watch_session", client.token)
    assert next(revisions) == ("generating", [{"revision": 0, "has_job": False}])
    client.set(steps=100_000).do("start")
    _, (announcement,) = next(revisions)
    assert announcement["revision"] > 0
    assert announcement["has_job"]
    client.do("stop")
    assert any(not announcement["has_job"] for _, (announcement,) in revisions)
    revisions.close()


def test_neither_a_control_nor_an_uploaded_run_can_make_the_server_load_a_model(url):
    run = load_example("universal_vgg16")
    client = connect_over_http(url)
    assert client.do("set", "victim", "someone/else")["refused"]
    verdicts = [each.model_copy(update={"model": "someone/else"}) for each in run.record.verdicts[:2]]
    metadata = run.record.attack.model_copy(update={"seen": ["someone/else"]})
    foreign_run = run.with_record(models={"someone/else": ""}, attack=metadata, verdicts=verdicts)
    client.do("open", value="run.zip", file=client.upload(encode_run_zip(foreign_run)))
    assert "Opened from a file" in client.text("equation")
    client.do("pick", "source", "pig")
    assert "does not offer that model" in client.wait_until_idle().text("equation")
    client.do("start")
    assert "does not offer that model" in client.wait_until_idle().text("notice")


@pytest.mark.parametrize("name", ["target_v1.zip", "universal_v1.zip"])
def test_a_format_1_run_opens_on_its_own_tab(url, name):
    client = connect_over_http(url)
    client.do("open", value=name, file=client.upload((Path(__file__).parents[1] / "fixtures" / name).read_bytes()))
    assert client.state["tab"] == name.partition("_")[0]
    assert "German shepherd" in client.text("equation")


def test_uploads_are_deleted_and_other_files_are_neither_read_nor_served(url, upload_directory, photos, tmp_path):
    client = connect_over_http(url)
    private_file = tmp_path / "private.png"
    private_file.write_bytes(encode_png(photos[0]))
    path = client.upload(private_file.read_bytes())
    assert Path(path).is_relative_to(upload_directory)
    assert not client.do("pick", "source", "mine.png", file=path)["refused"]
    assert not Path(path).exists()
    assert client.do("pick", "source", "x", file=str(private_file))["refused"]
    assert private_file.exists()
    assert client.http.get(f"gradio_api/file={private_file}").status_code == 403


@pytest.mark.parametrize(
    ("route", "megabytes"), [("run/update_page", 500), ("queue/join", 4), ("upload", 500), ("../login", 4)]
)
def test_an_oversized_body_is_refused_before_it_is_sent(url, route, megabytes):
    address = httpx.URL(url).join(f"gradio_api/{route}")
    content_type = "multipart/form-data; boundary=x" if route in ("upload", "../login") else "application/json"
    with socket.create_connection((address.host, address.port), timeout=30) as connection:
        headers = f"Host: localhost\r\nContent-Type: {content_type}\r\nContent-Length: {megabytes * 10**6}"
        connection.sendall(f"POST {address.path} HTTP/1.1\r\n{headers}\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_chunked_body_is_refused_at_the_limit(url):
    chunks = (b" " * 100_000 for _ in range(31))
    headers = {"Content-Type": "application/json"}
    response = httpx.post(f"{url}gradio_api/run/update_page", content=chunks, headers=headers, trust_env=False)
    assert response.status_code == 413


def test_a_password_guards_the_page_and_every_endpoint(model):
    server = app.launch_app(create_tiny_backend(model), password="sésame", mcp=True)
    routes = ["run/update_page", "run/attack_frame", "queue/join", "call/classify", "upload", "mcp/"]
    with httpx.Client(base_url=server.local_url, trust_env=False) as http:
        assert http.post("login", data={"username": "any", "password": "wrong"}).status_code == 400
        assert http.get("config").status_code == 401
        for route in routes:
            assert http.post(f"gradio_api/{route}", json={"data": []}).status_code == 401, route
        http.post("login", data={"username": "any", "password": "sésame"})
        assert http.get("config").status_code == 200
    server.close()


def test_the_sign_in_form_of_a_space_links_its_direct_address(model, monkeypatch):
    monkeypatch.setenv("SPACE_HOST", "someone-foolscope.example")
    server = app.launch_app(create_tiny_backend(model), password="secret")
    message = httpx.get(f"{server.local_url}config", trust_env=False).json()["detail"]["auth_message"]
    server.close()
    assert 'href="https://someone-foolscope.example"' in message


def test_scripts_are_served_behind_a_path_prefix_and_nothing_outside_their_directory(model):
    server = app.launch_app(create_tiny_backend(model), root_path="/demo")
    with httpx.Client(base_url=server.local_url, trust_env=False) as http:
        route = re.search(r"/foolscope-\w+", http.get("config").text)[0]
        assert "javascript" in http.get(f"{route}/vendor/gradio-client.js").headers["content-type"]
        assert http.get(f"{route}/%2e%2e/app.py").status_code == 404
    server.close()


def test_it_listens_on_an_ipv6_address(model):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback address")
    server = app.launch_app(create_tiny_backend(model), host="::1")
    assert server.local_url.startswith("http://[::1]:")
    assert "Stored example" in connect_over_http(server.local_url).text()
    server.close()


def test_a_port_in_use_names_the_option(model):
    with socket.create_server(("127.0.0.1", 0)) as occupied, pytest.raises(FoolscopeError, match="--port"):
        app.launch_app(create_tiny_backend(model), port=occupied.getsockname()[1])


@pytest.fixture
def invoke_serve(monkeypatch):
    """Runs `serve` without listening, and returns its output and the arguments that it would launch with."""
    launch_arguments = {}

    class Server:
        def __init__(self, backend, **options):
            launch_arguments.update(options, backend=backend)

        def block_thread(self):
            pass

    monkeypatch.setattr(app, "launch_app", Server)
    monkeypatch.setattr(sys, "setswitchinterval", lambda _: None)
    monkeypatch.delenv("FOOLSCOPE_PASSWORD", raising=False)

    def invoke(*options):
        result = CliRunner().invoke(cli.app, ["serve", "--device", "cpu", *options], catch_exceptions=False)
        return result.output, launch_arguments

    return invoke


@pytest.mark.parametrize("options", [("--host", "0.0.0.0"), ("--host", "::"), ("--root-path", "/demo")])
def test_a_server_that_others_can_reach_generates_a_password(invoke_serve, options):
    output, arguments = invoke_serve(*options)
    assert len(arguments["password"]) >= 16
    assert arguments["password"] in output
    assert invoke_serve(*options, "--no-password")[1]["password"] is None
    assert invoke_serve(*options, "--password", "mine")[1]["password"] == "mine"


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "::1"])
def test_a_loopback_server_needs_no_password(invoke_serve, host):
    assert invoke_serve("--host", host)[1]["password"] is None


def test_judges_are_offered_by_name_and_never_by_address(invoke_serve):
    assert invoke_serve()[1]["backend"].judges == ("smolvlm", "blip")
    address = "http://judge.invalid/v1#llava"
    backend = invoke_serve("--judge", address, "--judge", "blip")[1]["backend"]
    assert backend.judges == ("llava (served)", "blip")
    with pytest.raises(FoolscopeError, match="does not offer"):
        backend.get_vlm(address)


@pytest.mark.skipif(sys.platform != "linux" or torch.get_num_threads() == 1, reason="counts OpenMP threads on Linux")
def test_releasing_openmp_threads_ends_the_idle_team():
    def list_threads():
        return set(Path("/proc/self/task").iterdir())

    def compute_and_release():
        threads_before = list_threads()
        torch.ones(10**6).sin()
        team = list_threads() - threads_before
        release_openmp_threads()
        return team

    with ThreadPoolExecutor(1) as pool:
        team = pool.submit(compute_and_release).result()
        deadline = time.monotonic() + 10
        while team & list_threads() and time.monotonic() < deadline:
            time.sleep(0.01)
        assert team
        assert not team & list_threads()
