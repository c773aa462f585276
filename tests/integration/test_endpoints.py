"""The documented endpoints, through `gradio_client` and MCP, with a tiny model."""

import asyncio
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx2 as httpx
import pytest
import torch
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError
from mcp import ClientSession
from mcp.client.streamable_http import streamable_http_client
from tiny_models import create_tiny_backend
from ui_client import connect_over_http

from foolscope import UniversalAttack, craft_universal, load_photo, open_run
from foolscope.data.images import encode_data_url
from foolscope.data.samples import SAMPLE_DIRECTORY
from foolscope.ui import app, workers

ENDPOINTS = ["classify", "craft_universal", "craft_target", "ask", "audit"]
BEE = SAMPLE_DIRECTORY / "bee.png"
CRAB = SAMPLE_DIRECTORY / "crab.png"
ENDLESS_STEPS = 100_000


@pytest.fixture(scope="module", autouse=True)
def upload_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("uploads")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADIO_TEMP_DIR", str(directory))
        patch.setattr("gradio.mcp.DEFAULT_TEMP_DIR", str(directory))
        patch.setattr(app, "warm_caches", lambda _: None)
        yield directory


@pytest.fixture(scope="module")
def url(model):
    server = app.launch_app(create_tiny_backend(model), mcp=True)
    yield server.local_url
    server.close()


@pytest.fixture(scope="module")
def client(url, tmp_path_factory):
    connected = Client(url, verbose=False, download_files=tmp_path_factory.mktemp("downloads"))
    yield connected
    connected.close()


@pytest.fixture
def file_server():
    """Serves a photo on loopback, and records the requests for it."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requested_paths.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(BEE.read_bytes())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requested_paths = []
        server.url = f"http://127.0.0.1:{server.server_port}/bee.png"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def get_progress_text(job):
    return " ".join(unit.desc or "" for unit in job.status().progress_data or ())


def call_mcp(url, operation):
    async def connect_and_call():
        async with (
            streamable_http_client(f"{url}gradio_api/mcp/") as (reader, writer, _),
            ClientSession(reader, writer) as session,
        ):
            await session.initialize()
            return await operation(session)

    return asyncio.run(connect_and_call())


def test_exactly_five_endpoints_are_documented_with_named_parameters(client):
    endpoints = client.view_api(print_info=False, return_format="dict")["named_endpoints"]
    assert list(endpoints) == [f"/{name}" for name in ENDPOINTS]
    parameters = endpoints["/craft_target"]["parameters"]
    assert [each["parameter_name"] for each in parameters[:2]] == ["source", "target"]


def test_classify_returns_the_models_own_predictions(client, model):
    result = client.predict(image=handle_file(CRAB), model="vgg16", api_name="/classify")
    expected = [prediction.model_dump() for prediction in model.predict(load_photo(CRAB))[0]]
    assert result == {"model": "vgg16", "predictions": expected}


def test_craft_target_returns_the_png_the_record_and_the_zip_of_one_run(client, model):
    png, record, archive = client.predict(source=handle_file(BEE), target=handle_file(CRAB), api_name="/craft_target")
    adversarial = load_photo(png, size="full")
    run = open_run(archive)
    assert torch.equal(adversarial, run.picture("adversarial"))
    assert 0 < (adversarial.int() - load_photo(BEE).int()).abs().max() <= 16
    assert record == run.record.model_dump(mode="json", by_alias=True)
    assert run.record.complete
    assert run.record.top("adversarial") == model.predict(adversarial)[0]


def test_craft_target_takes_a_class_name(client):
    _, record, _ = client.predict(source=handle_file(BEE), target="crab", steps=2, api_name="/craft_target")
    assert record["attack"]["target"]["label"] == "crab"


def test_craft_universal_matches_the_library(client, model):
    png, _, archive = client.predict(source=handle_file(BEE), eps=8 / 255, steps=3, seed=5, api_name="/craft_universal")
    expected = craft_universal(model, UniversalAttack(eps=8, steps=3, seed=5)).perturbation
    assert torch.equal(open_run(archive).perturbation.values, expected.values)
    assert torch.equal(load_photo(png), expected.apply(load_photo(BEE)))


def test_ask_answers_yes_no_and_open_questions(client):
    def ask(question, **options):
        return client.predict(image=handle_file(BEE), question=question, **options, api_name="/ask")

    assert ask("Is there a bee?") == {"judge": "smolvlm", "question": "Is there a bee?", "answer": "Yes", "p_yes": 1}
    assert ask("Is there a crab?", judge="blip")["answer"] == "No"
    assert ask("What animal is this?")["answer"] == "A bee."


@pytest.mark.usefixtures("brief_universal_runs")
def test_audit_scores_against_the_given_labels(client):
    images = [handle_file(BEE), handle_file(CRAB), handle_file(BEE)]
    summary, report = client.predict(images=images, labels=["bee", "crab", "bison"], eps=[2], api_name="/audit")
    clean_row = summary["rows"][0]
    assert (clean_row["correct"], clean_row["n"]) == (2, 3)
    assert "<html" in Path(report).read_text("utf-8")


@pytest.mark.parametrize(
    ("endpoint", "arguments", "message"),
    [
        ("/classify", {"model": "someone/else"}, "does not offer that model"),
        ("/classify", {"model": "os:getcwd"}, "does not offer that model"),
        ("/classify", {"image": handle_file(__file__)}, "test_endpoints.py: not a photo"),
        ("/classify", {"image": str(BEE)}, "image: "),
        ("/ask", {"question": "Why?", "judge": "http://judge.invalid/v1#m"}, "does not offer that vision-language"),
        ("/ask", {"question": ""}, "question must not be empty"),
        ("/craft_universal", {"eps": 999}, "eps"),
        ("/craft_universal", {"recipe": "mine"}, "recipe: "),
        ("/craft_universal", {"steps": "many"}, "steps: "),
        ("/craft_target", {"target": ""}, "target must be"),
        ("/craft_target", {"target": "chamelion"}, "chameleon"),
        ("/craft_target", {"target": "crab", "surrogates": ["someone/else"]}, "does not offer that model"),
        ("/audit", {"images": [handle_file(BEE)], "labels": ["bee", "bee"]}, "2 names for 1 images"),
    ],
)
def test_invalid_arguments_are_refused_with_the_reason(client, endpoint, arguments, message):
    file_parameter = {"/classify": "image", "/ask": "image", "/craft_target": "source"}.get(endpoint)
    defaults = {file_parameter: handle_file(BEE)} if file_parameter else {}
    with pytest.raises(AppError, match=message):
        client.predict(**defaults | arguments, api_name=endpoint)


def test_no_url_is_fetched(client, url, file_server):
    with pytest.raises(AppError, match="fetches no URL"):
        client.predict(image=handle_file(file_server.url), api_name="/classify")
    result = call_mcp(url, lambda session: session.call_tool("classify", {"image": file_server.url}))
    assert result.isError
    assert "fetches no URL" in result.content[0].text
    for route in ("file=", "file/", "proxy="):
        response = httpx.get(f"{url}gradio_api/{route}{file_server.url}", trust_env=False)
        assert "This route is disabled" in response.text
    assert file_server.requested_paths == []


def test_no_local_path_is_read(url, upload_directory, tmp_path):
    private_file = tmp_path / "private.png"
    private_file.write_bytes(BEE.read_bytes())
    page = connect_over_http(url)
    escaping_path = f"{url}gradio_api/file={upload_directory}/x/../../{tmp_path.name}/private.png"
    for file in (handle_file(private_file), {"path": str(private_file)}, {"path": escaping_path}):
        *_, (event, _) = page.stream_outputs("/classify", file, "resnet50")
        assert event == "error"

    async def pass_path_to_every_parameter(session):
        for tool in (await session.list_tools()).tools:
            required = dict.fromkeys(tool.inputSchema.get("required", ()), "x")
            for name in tool.inputSchema["properties"]:
                for value in (handle_file(private_file), [handle_file(private_file)]):
                    result = await session.call_tool(tool.name, required | {name: value})
                    assert "validation error" in result.content[0].text

    call_mcp(url, pass_path_to_every_parameter)
    assert not list(upload_directory.rglob("private.png"))


def test_scripts_share_the_pages_queue_and_see_their_position(client, url, monkeypatch):
    page = connect_over_http(url)
    page.set(recipe="plus", steps=ENDLESS_STEPS).do("start")
    job = client.submit(steps=2, api_name="/craft_universal")
    wait_until(lambda: "position 1" in get_progress_text(job))
    monkeypatch.setattr(workers, "MAX_JOBS", 2)
    with pytest.raises(AppError, match="queue is full"):
        client.predict(steps=2, api_name="/craft_universal")
    page.do("stop")
    assert job.result(timeout=60)[1]["complete"]


def test_cancelling_a_call_stops_its_job(client):
    job = client.submit(steps=ENDLESS_STEPS, api_name="/craft_universal")
    wait_until(lambda: get_progress_text(job))
    job.cancel()
    assert client.submit(steps=2, api_name="/craft_universal").result(timeout=60)[1]["complete"]


def test_a_script_needs_the_password(model):
    server = app.launch_app(create_tiny_backend(model), password="secret")
    with pytest.raises(ValueError, match="credentials"):
        Client(server.local_url, verbose=False)
    signed_in = Client(server.local_url, auth=("anyone", "secret"), verbose=False)
    assert signed_in.predict(image=handle_file(BEE), api_name="/classify")["predictions"][0]["label"] == "bee"
    signed_in.close()
    server.close()


def test_mcp_offers_the_endpoints_as_described_tools(url):
    tools = call_mcp(url, lambda session: session.list_tools()).tools
    assert [tool.name for tool in tools] == ENDPOINTS
    for tool in tools:
        assert all(schema["description"] for schema in tool.inputSchema["properties"].values())


def test_an_mcp_tool_takes_a_data_url_and_its_result_feeds_the_next_tool(url):
    arguments = {
        "source": encode_data_url(BEE.read_bytes()),
        "target": encode_data_url(CRAB.read_bytes()),
        "steps": 2,
    }
    crafted = call_mcp(url, lambda session: session.call_tool("craft_target", arguments))
    assert crafted.content[0].type == "image", crafted.content
    image_url = crafted.content[1].text.removeprefix("Image URL: ")
    classified = call_mcp(url, lambda session: session.call_tool("classify", {"image": image_url}))
    record = json.loads(crafted.content[2].text)
    (expected,) = [each["top"] for each in record["verdicts"] if each["picture"] == "adversarial"]
    assert json.loads(classified.content[0].text)["predictions"] == expected


@pytest.mark.usefixtures("brief_universal_runs")
def test_an_mcp_tool_takes_a_list_of_data_urls(url):
    arguments = {"images": [encode_data_url(BEE.read_bytes())], "labels": ["bee"], "eps": [1]}
    result = call_mcp(url, lambda session: session.call_tool("audit", arguments))
    assert not result.isError, result.content
