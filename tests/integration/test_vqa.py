"""Judges' answers in runs and on the command line, and the model cache that serves the judges."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import typer
from chat_server import create_completion, run_chat_server
from tiny_models import FakeVLM
from typer.testing import CliRunner

from foolscope import PGD, FoolscopeError, craft_target, open_run, save_run
from foolscope.cli.ask import ask
from foolscope.data.samples import SAMPLE_DIRECTORY
from foolscope.runs.io import serialize_run
from foolscope.runs.model_cache import ModelCache
from foolscope.runs.vqa import add_vqa_results, ask_judges, get_default_subjects
from foolscope.vlm.factory import load_judge


@pytest.fixture(scope="module")
def run(model, photos):
    return craft_target(photos[0], "bison", [model], PGD(eps=64, steps=30))


def invoke_ask(*arguments):
    app = typer.Typer(add_completion=False)
    app.command()(ask)
    return CliRunner().invoke(app, [str(SAMPLE_DIRECTORY / "dog.png"), *arguments])


def test_answers_and_sentences_follow_each_image(run, model):
    (result,) = add_vqa_results(run, FakeVLM(model)).record.vqa_results
    answers = {answer.role: (answer.clean, answer.adversarial) for answer in result.answers}
    assert answers == {"source": (1, 0), "target": (0, 1), "control": (0, 0)}
    assert result.descriptions == ("A bee.", "A bison.")


def test_only_an_open_question_is_answered_in_words(run, model):
    worded = add_vqa_results(run, FakeVLM(model), question="What animal is this?").record.interview
    assert [(answer.clean, answer.adversarial) for answer in worded.text_answers] == [("A bee.", "A bison.")]
    assert "free" not in {answer.role for answer in worded.answers}
    yes_no = add_vqa_results(run, FakeVLM(model), question="Is it a bee?").record.interview
    assert not yes_no.text_answers
    assert (yes_no.answers[-1].role, yes_no.answers[-1].flipped) == ("free", True)


def test_each_judge_keeps_its_own_result_in_a_saved_run(run, model, tmp_path):
    run, _ = ask_judges(run, [FakeVLM(model), FakeVLM(model, "blip")])
    run = add_vqa_results(run, FakeVLM(model), {"target": "crab"})
    save_run(run, tmp_path / "run.zip")
    record = open_run(tmp_path / "run.zip").record
    targets = [(result.judge, result.things["target"]) for result in record.vqa_results]
    assert targets == [("smolvlm", "crab"), ("blip", "bison")]
    assert record.get_vqa_result("blip") == run.record.vqa_results[1]


def test_failing_judge_loses_no_other_answer(run, model):
    with run_chat_server(lambda _: (500, {})) as server:
        run, error_messages = ask_judges(run, [load_judge(server.source), FakeVLM(model)])
    assert [result.judge for result in run.record.vqa_results] == ["smolvlm"]
    assert error_messages == ["tiny (served): the server returned HTTP 500: {}"]


def test_saved_run_names_a_served_judge_without_its_address(run):
    with run_chat_server(lambda _: (200, create_completion("No."))) as server:
        run = add_vqa_results(run, load_judge(server.source))
    header = serialize_run(run)["run.json"].decode()
    assert "tiny (served)" in header
    assert "127.0.0.1" not in header
    assert not run.record.interview.has_probabilities


@pytest.mark.parametrize(
    ("target_name", "expected"), [("", "fish"), ("Tench", "fish"), ("n01440764", "fish"), ("my pet", "my pet")]
)
def test_default_subjects_are_plain_nouns_or_the_given_phrase(target_name, expected):
    record = open_run(Path(__file__).parents[1] / "fixtures" / "target_v2.zip").record
    target = record.attack.target.model_copy(update={"class_id": 0, "label": "tench"})
    attack = record.attack.model_copy(update={"target": target, "target_name": target_name})
    subjects = get_default_subjects(record.model_copy(update={"attack": attack}))
    assert subjects == {"source": "coffee", "target": expected, "control": "fire engine"}


def test_ask_prints_json_for_one_judge():
    with run_chat_server() as server:
        result = invoke_ask("dog", "a cat", "--question", "What is it?", "--judge", server.source, "--json")
    answers = json.loads(result.stdout)
    assert answers["dog"] == {"p_yes": pytest.approx(0.9), "answer": "Yes", "question": "Does this image show any dog?"}
    assert answers["a cat"]["answer"] == "No"
    assert answers["What is it?"] == {"answer": "A dog on a sofa.", "question": "What is it?"}


def test_ask_prints_the_other_judges_when_one_fails():
    with run_chat_server() as server, run_chat_server(lambda _: (503, {})) as failing_server:
        judges = ["--judge", f"{failing_server.source}2", "--judge", server.source]
        text_result = invoke_ask("dog", "--describe", "--paper-wording", *judges)
        json_result = invoke_ask("dog", "--json", *judges)
    assert text_result.exit_code == json_result.exit_code == 1
    assert "tiny2 (served): the server returned HTTP 503" in text_result.stderr
    assert text_result.stdout.count("90%") == 4
    assert "A dog on a sofa." in text_result.stdout
    assert list(json.loads(json_result.stdout)) == ["tiny (served)"]


def test_ask_shows_no_percentage_without_logprobs():
    with run_chat_server(lambda _: (200, create_completion("Yes."))) as server:
        result = invoke_ask("dog", "--judge", server.source)
    assert result.stdout.splitlines()[-1].split()[:2] == ["Yes", "-"]


def test_slow_download_blocks_only_its_own_model_and_a_failed_one_is_retried(monkeypatch):
    started = threading.Event()
    released = threading.Event()

    def load_slowly(name, device, download):
        if name == "slow" and not started.is_set():
            started.set()
            released.wait(10)
            raise FoolscopeError("connection lost")
        return name

    monkeypatch.setattr("foolscope.runs.model_cache.load_judge", load_slowly)
    cache = ModelCache(torch.device("cpu"))
    with ThreadPoolExecutor() as pool:
        slow_load = pool.submit(cache.get_vlm, "slow")
        started.wait(10)
        assert cache.get_vlm("quick") == "quick"
        assert not slow_load.done()
        released.set()
        with pytest.raises(FoolscopeError):
            slow_load.result()
    assert cache.get_vlm("slow") == "slow"
