"""`foolscope universal` and `foolscope target`."""

import re
import shlex
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from chat_server import run_chat_server
from PIL import Image

from foolscope import PGD, UniversalAttack, open_run
from foolscope.constants import DEFAULT_SURROGATES
from foolscope.data.samples import SAMPLE_DIRECTORY
from foolscope.utils.paths import ASSETS

pytest_plugins = ["cli_fixtures"]

BEE = SAMPLE_DIRECTORY / "bee.png"


def read_directory(path):
    return {file: file.read_bytes() for file in Path(path).rglob("*") if file.is_file()}


def interrupt_at_second_step(patch, attack_type):
    original_run = attack_type.run

    def run(attack, inputs):
        for event in original_run(attack, inputs):
            if event.done == 2 and event.perturbation:
                signal.raise_signal(signal.SIGINT)
            yield event

    patch.setattr(attack_type, "run", run)
    patch.setattr("foolscope.utils.progress.Throttle.should_emit", lambda *_: True)


def test_help_does_not_import_torch():
    code = "import sys, foolscope.cli; sys.exit('torch' in sys.modules or 'gradio' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_universal_writes_int8_and_its_command_repeats_it(run_cli, cli_models):
    record = run_cli("universal", "--model", "tiny", "--access", 0.5, "--steps", 4, "--out", "u", "--json")
    values = np.load("u/perturbation.npy")
    assert (values.dtype, values.shape, np.abs(values).max()) == (np.int8, (3, 224, 224), 10)
    assert record["verdicts"] == []
    run_cli(*shlex.split(record["command"])[1:])
    assert np.array_equal(np.load("run/perturbation.npy"), values)
    run_cli("universal", "--out", "u", exit_code=1)
    assert "u: already exists" in run_cli.stderr


def test_interrupt_saves_the_partial_result(run_cli, cli_models, monkeypatch):
    with monkeypatch.context() as patch:
        interrupt_at_second_step(patch, UniversalAttack)
        assert "stopped early" in run_cli("universal", "--model", "tiny", "--access", 0.5, "--out", "u", exit_code=130)
    run_cli(*shlex.split(open_run("u").record.command)[1:])
    assert torch.equal(open_run("run").perturbation.values, open_run("u").perturbation.values)


@pytest.mark.parametrize(
    "options",
    [
        ("crab", "--steps", 3, "--rescale", 5),
        (BEE, "--name", "crab", "--steps", 9, "--stop-after", 2),
        (BEE, "--name", "my bee", "--steps", 2),
        ("--method", "pgd", "--steps", 2, "--eps", "8/255"),
        ("bee", "--method", "fgsm"),
        ("bee", "--aim", "invisible", "--steps", 4, "--size", "full"),
    ],
    ids=["rescaled", "stopped", "caption", "pgd", "fgsm", "full size"],
)
def test_stored_command_repeats_the_run(run_cli, cli_models, monkeypatch, options):
    record = run_cli("target", ASSETS / "photos/dog.jpg", *options, "--surrogate", "tiny", "--out", "t", "--json")
    monkeypatch.chdir("t")
    run_cli(*shlex.split(record["command"])[1:])
    assert Path("run/adversarial.png").read_bytes() == Path("adversarial.png").read_bytes()
    assert Image.open("adversarial.png").size == ((597, 448) if "full" in options else (224, 224))


def test_default_surrogates_depend_on_the_aim(run_cli, cli_models, model):
    cli_models |= {name: replace(model, name=name, weights=name) for name in DEFAULT_SURROGATES}
    command = "target", BEE, "crab", "--generator", "none", "--steps", 1, "--json"
    assert list(run_cli(*command, "--out", "a")["models"]) == list(DEFAULT_SURROGATES)
    assert list(run_cli(*command, "--aim", "invisible", "--out", "b")["models"]) == [DEFAULT_SURROGATES[0]]


def test_class_name_with_a_slash_is_a_target(run_cli, cli_models, model):
    cli_models["tiny"] = replace(model, labels=("bee/wasp", *model.labels[1:]))
    Path("crab").mkdir()
    options = "--surrogate", "tiny", "--method", "fgsm", "--json"
    assert run_cli("target", BEE, "bee/wasp", *options, "--out", "a")["attack"]["target"]["class_id"] == 0
    assert run_cli("target", BEE, "crab", *options, "--out", "b")["attack"]["target_name"] == "crab"
    run_cli("target", BEE, "bee/hornet", *options, "--out", "c", exit_code=1)
    assert "bee/hornet: no such file" in run_cli.stderr


@pytest.mark.parametrize(
    ("text", "advice"),
    [("0.03", "give 8."), ("0.5", "smallest change"), ("0.001", "smallest change"), ("0.1/255", "smallest change")],
)
def test_fractional_eps_gets_valid_advice(run_cli, text, advice):
    run_cli("universal", "--eps", text, "--out", "u", exit_code=2)
    assert advice in run_cli.stderr
    assert "from 0 to 64" in run_cli.stderr


def test_bad_input_gives_one_line_and_leaves_no_file(run_cli, image_folder):
    Path("text.jpg").write_text("hello")
    shutil.copytree(image_folder / "bee", "twins")
    shutil.copy("twins/bee0.png", "twins/bee0.jpg")
    expected_messages = {
        ("target", "text.jpg", "cat", "--out", "new/t"): "text.jpg: not a",
        ("target", image_folder / "bee", image_folder, "--out", "t"): "needs the same number",
        ("target", "twins", "twins/bee0.png", "--out", "t"): "would both be saved",
        ("target", "twins", "cat", "--out", "t.zip"): "not a ZIP",
        ("target", "twins/bee0.png", "absent.jpg", "--out", "t"): "absent.jpg: no such file",
        ("target", "twins/bee0.png", "cat", "--judge", "http://127.0.0.1/v1", "--out", "t"): "#MODEL is missing",
        ("universal", "--eps", 300, "--out", "u"): "eps must be",
        ("universal", "--device", "abacus", "--out", "u"): "abacus",
        ("universal", "--steps", -1, "--out", "u"): "from 1 to",
        ("universal", "--judge", "blip", "--out", "u"): "need a --photo",
        ("evaluate", "text.jpg", "--out", "e"): "text.jpg: damaged",
    }
    for arguments, message in expected_messages.items():
        run_cli(*arguments, exit_code=1)
        assert re.fullmatch(f"foolscope: .*{message}.*\n", run_cli.stderr)
    assert {path.name for path in Path().iterdir()} == {"text.jpg", "twins"}


@pytest.mark.parametrize(
    "command",
    [
        ("universal", "--model", "tiny", "--steps", 2, "--photo", BEE),
        ("target", BEE, "crab", "--surrogate", "tiny", "--steps", 2),
    ],
    ids=["universal", "target"],
)
def test_failing_judge_gives_one_line_and_loses_no_result(run_cli, cli_models, command):
    with run_chat_server() as working, run_chat_server(lambda _: (500, {})) as failing:
        run_cli(*command, "--judge", failing.source + "2", "--judge", working.source, "--out", "r", exit_code=1)
    assert run_cli.stderr.count("foolscope: ") == 1
    assert [result.judge for result in open_run("r").record.vqa_results] == ["tiny (served)"]
    assert "127.0.0.1" not in Path("r/run.json").read_text("utf-8")


def test_abort_while_asking_still_saves_the_run(run_cli, cli_models, monkeypatch):
    def abort(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("foolscope.runs.vqa.ask_judges", abort)
    with run_chat_server() as server:
        run_cli("target", BEE, "crab", "--surrogate", "tiny", "--judge", server.source, "--out", "r", exit_code=130)
    assert open_run("r").record.complete


@pytest.fixture
def batch_command(run_cli, cli_models, image_folder):
    shutil.copytree(image_folder / "bee", "in")
    return "target", "in", "crab", "--method", "pgd", "--steps", 4, "--surrogate", "tiny", "--out", "t", "--json"


def test_directories_are_paired_in_order(run_cli, cli_models, image_folder):
    options = "--surrogate", "tiny", "--steps", 2, "--out", "t", "--json"
    records = run_cli("target", image_folder / "bee", image_folder / "crab", *options)
    assert [record["out"] for record in records] == [str(Path("t/bee0")), str(Path("t/bee1"))]
    assert np.array_equal(Image.open("t/bee1/target.png"), Image.open(image_folder / "crab/crab1.png"))


def test_batch_skips_other_files_and_makes_only_missing_runs(run_cli, batch_command):
    for name in ("IMG_1.MOV", "notes.pdf", "Icon"):
        Path("in", name).write_text("not an image")
    first_records = run_cli(*batch_command)
    assert "Skipped in/notes.pdf" in run_cli.stderr
    modification_time = Path("t/bee0/run.json").stat().st_mtime_ns
    shutil.rmtree("t/bee1")
    assert run_cli(*batch_command)[1]["verdicts"] == first_records[1]["verdicts"]
    assert Path("t/bee0/run.json").stat().st_mtime_ns == modification_time


@pytest.mark.parametrize(
    ("first_options", "second_options"), [((), ("--stop-after", 2)), (("--stop-after", 2), ()), ((), ("--eps", 3))]
)
def test_batch_never_replaces_a_finished_run(run_cli, batch_command, first_options, second_options):
    run_cli(*batch_command, *first_options)
    expected = read_directory("t")
    run_cli(*batch_command, *second_options, exit_code=1)
    assert "with different settings" in run_cli.stderr
    assert read_directory("t") == expected


@pytest.mark.parametrize("change", [{"weights": "retrained"}, {"mean": (0.5, 0.5, 0.5)}])
def test_batch_refuses_to_resume_on_a_changed_model(run_cli, batch_command, cli_models, model, change):
    run_cli(*batch_command)
    cli_models["tiny"] = replace(model, **change)
    run_cli(*batch_command, exit_code=1)
    assert "with different models or weights" in run_cli.stderr


def test_batch_adds_the_results_of_a_new_model_and_judge(run_cli, batch_command, cli_models, model):
    run_cli(*batch_command)
    for labels in (model.labels, tuple(label.upper() for label in model.labels)):
        cli_models["other"] = replace(model, name="other", labels=labels)
        run_cli(*batch_command, "--model", "other")
        assert open_run("t/bee1").record.top("source", "other")[0].label in labels
    with run_chat_server() as server:
        run_cli(*batch_command, "--judge", server.source)
        request_count = len(server.requests)
        run_cli(*batch_command, "--judge", server.source)
        assert len(server.requests) == request_count
    assert open_run("t/bee1").record.interview.judge == "tiny (served)"


def test_batch_replaces_an_interrupted_run_atomically(run_cli, batch_command, monkeypatch):
    def fill_disk(_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        interrupt_at_second_step(patch, PGD)
        run_cli(*batch_command, exit_code=130)
    Path("t/bee0/notes.txt").write_text("mine")
    expected = read_directory("t")
    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", fill_disk)
        run_cli(*batch_command, exit_code=1)
    assert read_directory("t") == expected
    assert [record["complete"] for record in run_cli(*batch_command)] == [True, True]
    assert open_run("t/bee0").record.complete
    assert Path("t/bee0/notes.txt").read_text() == "mine"


def test_partial_files_of_a_killed_batch_are_removed(run_cli, batch_command):
    Path("t/.0123abcd.partial").mkdir(parents=True)
    Path("t/.0123abcd.partial/source.png").touch()
    Path("t/.foolscope.lock").touch()
    run_cli(*batch_command)
    assert sorted(path.name for path in Path("t").iterdir()) == ["bee0", "bee1"]
