"""The HTTP back end, against a stand-in server on loopback."""

import base64
import io
import socket
import threading

import pytest
import torch
from chat_server import create_completion, run_chat_server
from PIL import Image

from foolscope import FoolscopeError
from foolscope.data.images import from_pil
from foolscope.vlm.factory import load_judge
from foolscope.vlm.http import ServedVLM
from foolscope.vlm.sources import get_judge_name, parse_served_model, validate_judge_sources

IMAGE = torch.randint(256, (3, 40, 700), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def test_request_holds_the_exact_pixels_and_no_hub_token(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    monkeypatch.setenv("OPENAI_API_KEY", "other_secret")
    monkeypatch.delenv("FOOLSCOPE_JUDGE_API_KEY", raising=False)
    with run_chat_server() as server:
        assert load_judge(server.source).p_yes(IMAGE, ["A dog?", "A cat?"]) == pytest.approx([0.9, 0.2])
    request = server.requests[0]
    media_type, data = request.body["messages"][0]["content"][0]["image_url"]["url"].split(",")
    assert media_type == "data:image/png;base64"
    assert torch.equal(from_pil(Image.open(io.BytesIO(base64.b64decode(data)))), IMAGE)
    assert (request.path, request.body["model"]) == ("/v1/chat/completions", "tiny")
    assert "Authorization" not in request.headers
    assert "secret" not in str(request.headers)


def test_key_is_sent_but_never_shown(monkeypatch):
    monkeypatch.setenv("FOOLSCOPE_JUDGE_API_KEY", "my_key")
    with run_chat_server(lambda _: (400, {"error": "my_key is not valid at 127.0.0.1"})) as server:
        judge = load_judge(server.source)
        with pytest.raises(FoolscopeError, match=r"HTTP 400.*is not valid") as caught:
            judge.describe(IMAGE)
    assert server.requests[0].headers["Authorization"] == "Bearer my_key"
    assert "my_key" not in str(caught.value)
    assert "127.0.0.1" not in str(caught.value)


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        (create_completion("Yes", {"Yes": 0.4, " yes": 0.2, "The": 0.15, " No": 0.1, "no": 0.1, "Not": 0.05}), 0.75),
        (create_completion("**No", {"**": 0.9, "Yes": 0.1}, {"No": 0.7, "Yes": 0.3}), 0.3),
        (create_completion("Yes", {"▁Yes": 0.9}), 1),
    ],
)
def test_p_yes_sums_spellings_at_the_first_word(completion, expected):
    with run_chat_server(lambda _: (200, completion)) as server:
        judge = load_judge(server.source)
        assert judge.p_yes(IMAGE, ["A dog?"]) == pytest.approx([expected])
    assert judge.has_probabilities


@pytest.mark.parametrize(("text", "expected"), [("Yes, there", 1), (" **No**", 0)])
def test_reply_without_logprobs_is_read_as_text(text, expected):
    with run_chat_server(lambda _: (200, create_completion(text))) as server:
        judge = load_judge(server.source)
        assert judge.p_yes(IMAGE, ["A dog?"]) == [expected]
    assert not judge.has_probabilities


def test_description_is_the_first_sentence_and_is_requested_once():
    with run_chat_server() as server:
        judge = load_judge(server.source)
        assert judge.describe(IMAGE) == judge.describe(IMAGE.clone()) == "A dog on a sofa."
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("status", "value", "message"),
    [
        (200, create_completion("I cannot help", {"I": 0.99}), "replied 'I cannot help', not yes or no"),
        (200, create_completion("I cannot help", {"I": 0.99, "No": 1e-6}), "not yes or no"),
        (200, create_completion("Nothing"), "not yes or no"),
        (200, create_completion(None), "not yes or no"),
        (200, {"choices": []}, "not a chat completion"),
        (200, "<html>", "not a chat completion"),
        (401, {}, "FOOLSCOPE_JUDGE_API_KEY"),
        (404, {"error": {"message": "no such\nmodel"}}, "HTTP 404.*no such"),
    ],
)
def test_bad_reply_gives_one_line(status, value, message):
    with run_chat_server(lambda _: (status, value)) as server, pytest.raises(FoolscopeError, match=message) as caught:
        load_judge(server.source).p_yes(IMAGE, ["A dog?"])
    assert str(caught.value).startswith("tiny (served): ")
    assert "\n" not in str(caught.value)


def test_timeout_is_reported_and_the_next_request_succeeds():
    released = threading.Event()

    def reply_when_released(_):
        released.wait(5)
        return 200, create_completion("Yes")

    with run_chat_server(reply_when_released) as server:
        judge = ServedVLM(parse_served_model(server.source), timeout=0.5)
        with pytest.raises(FoolscopeError, match="timed out"):
            judge.p_yes(IMAGE, ["A dog?"])
        released.set()
        assert judge.p_yes(IMAGE, ["A dog?"]) == [1]


def test_refused_connection_is_reported_without_the_address():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))  # and never listens
        port = bound_socket.getsockname()[1]
        with pytest.raises(FoolscopeError, match="Is the server running") as caught:
            load_judge(f"http://127.0.0.1:{port}/v1#tiny").describe(IMAGE)
    assert str(port) not in str(caught.value)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("http://localhost:11434/v1#llava:7b", "llava:7b (served)"),
        ("https://localhost/v1/#/home/user/model.gguf", "model.gguf (served)"),
        ("http://[::1]:8000#Qwen/Qwen2.5-VL", "Qwen2.5-VL (served)"),
        ("blip", "blip"),
    ],
)
def test_name_holds_no_address_or_path(source, expected):
    assert get_judge_name(source) == expected


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        (["http://localhost:8000/v1"], "#MODEL is missing"),
        (["http://localhost:port/v1#a"], "HOST or PORT"),
        (["http:///v1#a"], "HOST or PORT"),
        (["localhost:8000/v1#a"], "http:// is missing"),
        (["ftp://localhost/v1#a"], "scheme"),
        (["http://user:key@localhost/v1#a"], "FOOLSCOPE_JUDGE_API_KEY"),
        (["http://localhost:1/v1#a", "http://localhost:2/v1#a"], "Two judges"),
    ],
)
def test_invalid_source_is_refused_before_any_request(sources, message):
    with pytest.raises(FoolscopeError, match=message):
        validate_judge_sources(sources)


def test_sources_default_to_smolvlm_and_lose_repeats():
    assert validate_judge_sources(None) == ["smolvlm"]
    assert validate_judge_sources(["blip", "smolvlm", "blip"]) == ["blip", "smolvlm"]
