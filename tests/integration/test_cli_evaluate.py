"""`foolscope evaluate`."""

import csv
import json
import os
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

from foolscope import UniversalAttack, craft_universal, load_classifier, load_photo, open_run, save_run
from foolscope.attacks.gaker.checkpoint import CheckpointMetadata, GeneratorCheckpoint
from foolscope.attacks.gaker.one_pass import OnePassArchitecture, OnePassGenerator
from foolscope.evaluation.subjects import UniversalPerturbation
from foolscope.utils.paths import get_cache_directory

pytest_plugins = ["cli_fixtures"]


@pytest.fixture(scope="module")
def universal_run(model):
    return craft_universal(model, UniversalAttack(steps=30))


@pytest.fixture(autouse=True)
def saved_run(run_cli, cli_models, universal_run, monkeypatch, tmp_path):
    monkeypatch.setenv("FOOLSCOPE_CACHE", str(tmp_path / "cache"))
    save_run(universal_run, "u")


@pytest.fixture
def batch_sizes(monkeypatch):
    """The size of each batch scored. SIGINT is raised when their count reaches `batch_sizes.interrupt_at`."""

    class BatchSizes(list):
        interrupt_at = None

    sizes = BatchSizes()
    generate_trials = UniversalPerturbation.generate_trials

    def record_batch(subject, batch):
        sizes.append(len(batch.indices))
        if len(sizes) == sizes.interrupt_at:
            signal.raise_signal(signal.SIGINT)
        return generate_trials(subject, batch)

    monkeypatch.setattr(UniversalPerturbation, "generate_trials", record_batch)
    monkeypatch.setattr("foolscope.utils.progress.Throttle.should_emit", lambda *_: True)
    return sizes


def list_resume_stores():
    return list((get_cache_directory() / "evaluations").glob("*"))


def test_report_holds_the_printed_rows(run_cli, image_folder):
    rows = run_cli("evaluate", "u", image_folder, "--defence", "jpeg30", "--sweep-eps", 4, "--out", "e", "--json")
    assert {(row["perturbation"], row["defence"], row["n"]) for row in rows} == {
        (kind, defence, 12) for kind in ("attack", "noise") for defence in ("none", "jpeg30")
    }
    assert json.loads(Path("e/results.json").read_text()) == rows
    assert f"| {100 * rows[0]['hits'] / 12:.1f}\\* (" in Path("e/summary.md").read_text("utf-8")
    assert {path.name for path in Path("e").iterdir()} == {
        *("transfer.png", "defences.png", "eps.png", "results.csv", "results.json"),
        *("summary.csv", "summary.md", "summary.tex"),
    }
    assert not list_resume_stores()


def test_gate_compares_the_measured_rate_with_its_limit(run_cli):
    rate = run_cli("evaluate", "u", "--json")[0]["rate"]
    assert 0.1 < rate < 0.99
    run_cli("evaluate", "u", "--fail-above", rate + 0.01)
    run_cli("evaluate", "u", "--fail-above", rate - 0.01, exit_code=3)
    assert f"fooled on {round(20 * rate)} of 20" in run_cli.stderr


def test_gate_covers_sweeps_unreadable_files_and_changed_weights(run_cli, cli_models, model, image_folder):
    run_cli("universal", "--model", "tiny", "--steps", 30, "--eps", 32, "--rescale", 1, "--out", "weak")
    command = "evaluate", "weak", shutil.copytree(image_folder / "bee", "photos"), "--fail-above", 0.5
    run_cli(*command)
    run_cli("evaluate", "weak", "--fail-above", 0.3, "--sweep-eps", 64, exit_code=3)
    cli_models["tiny"] = replace(model, weights="retrained")
    run_cli(*command, exit_code=3)
    assert "weak is stale" in run_cli.stderr
    cli_models["tiny"] = model
    for index in range(9):
        Path(f"photos/{index}.jpg").touch()
    assert run_cli(*command, "--json", exit_code=3)[0]["skipped"] == 9


@pytest.mark.parametrize("change", [None, "file", "model"])
def test_interrupted_evaluation_resumes_unless_stale(run_cli, cli_models, model, image_folder, batch_sizes, change):
    for copy in "abc":
        shutil.copytree(image_folder, f"photos/{copy}")
    Path("photos/a/0.jpg").write_text("not an image")
    command = "evaluate", "u", "photos", "--json"
    expected = run_cli(*command)
    batch_sizes.clear()
    batch_sizes.interrupt_at = 2
    assert run_cli(*command, "--out", "e", exit_code=130)[0]["n"] == 15
    assert not Path("e").exists()
    if change == "file":
        os.utime("photos/a/0.jpg", (0, 0))
    if change == "model":
        cli_models["tiny"] = replace(model, mean=tuple(value + 1e-12 for value in model.mean))
    assert run_cli(*command) == expected
    assert batch_sizes[2:] == ([15, 16, 5] if change else [16, 5])


def test_resume_state_outlives_a_failed_report(run_cli, image_folder, batch_sizes, monkeypatch):
    def fill_disk(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("foolscope.cli.evaluate.write_directory", fill_disk)
        run_cli("evaluate", "u", image_folder, "--out", "e", exit_code=1)
    assert run_cli("evaluate", "u", image_folder, "--out", "e", "--json")[0]["n"] == 12
    assert batch_sizes == [12]
    assert not list_resume_stores()


def test_perturbation_made_elsewhere_is_compared_with_a_run(run_cli, image_folder):
    np.save("theirs.npy", np.load("u/perturbation.npy").transpose(1, 2, 0) / 255)
    theirs, ours, _ = run_cli("evaluate", "theirs.npy", image_folder, "--beside", "u", "--model", "tiny", "--json")
    assert "ε = 10/255" in run_cli.stderr
    assert (theirs["run"], ours["run"], theirs["hits"]) == ("theirs.npy", "u", ours["hits"])
    run_cli("evaluate", "theirs.npy", exit_code=1)
    assert "needs a --model" in run_cli.stderr


def test_directory_of_runs_is_pooled_and_a_run_is_repeated(run_cli, image_folder):
    run_cli("target", image_folder / "bee", image_folder / "crab", "--surrogate", "tiny", "--steps", 2, "--out", "t")
    for arguments in (["t"], ["t/bee0", image_folder / "bison"]):
        assert [row["n"] + row["already"] for row in run_cli("evaluate", *arguments, "--json")] == [2, 2]


def test_papers_crop_scores_the_centre_of_each_image(run_cli, model, universal_run, image_folder):
    images = torch.stack([load_photo(path, crop="papers") for path in sorted(image_folder.rglob("*.png"))])
    seen_batches = []
    hook = model.network.register_forward_pre_hook(lambda _, inputs: seen_batches.append(inputs[0]))
    try:
        run_cli("evaluate", "u", image_folder, "--crop", "papers")
    finally:
        hook.remove()
    assert torch.allclose(torch.cat(seen_batches)[:12], model.normalize_input(images / 255))


def test_intriuap_table_has_each_surrogate_and_seed(run_cli, cli_models, model, image_folder):
    cli_models["other"] = replace(model, name="other", weights="other")
    options = "--surrogate", "tiny", "--surrogate", "other", "--seed", 0, "--seed", 1, "--steps", 3
    rows = run_cli("evaluate", "intriuap", image_folder, *options, "--out", "e", "--json")
    attack_rows = [row for row in rows if row["perturbation"] == "attack"]
    assert len({(row["surrogate"], row["seed"], row["model"]) for row in attack_rows}) == len(attack_rows) == 8
    assert all(row["white_box"] == (row["surrogate"] == row["model"]) for row in attack_rows)
    with Path("e/summary.csv").open(encoding="utf-8") as file:
        lines = [(line["surrogate"], line["seeds"], line["tiny n"]) for line in csv.DictReader(file)]
    assert lines == [("tiny", "0 1", "12"), ("other", "0 1", "12"), ("", "", "12")]
    expected = craft_universal(model, UniversalAttack(recipe="paper", steps=3, seed=1))
    assert torch.equal(open_run("e/intriuap-tiny-seed-1.zip").perturbation.values, expected.perturbation.values)


def test_gaker_table_runs_the_generator_in_batches_on_each_class_group(run_cli, model, image_folder, monkeypatch):
    architecture = OnePassArchitecture(features=32, channels=8, multipliers=(1,), embedding=8, stem=4)
    metadata = CheckpointMetadata(
        preset="one-pass", architecture=architecture, extractor="tiny", extractor_weights=model.weights, eps=16,
        known_classes={index: model.labels[index] for index in (0, 2, 4)},
    )  # fmt: skip
    GeneratorCheckpoint(OnePassGenerator(architecture), metadata).save(Path("g.safetensors"))
    batch_lengths = []
    forward = OnePassGenerator.forward

    def record_forward(generator, parameterization, target_batch):
        batch_lengths.append(len(parameterization.source))
        return forward(generator, parameterization, target_batch)

    monkeypatch.setattr(OnePassGenerator, "forward", record_forward)
    options = "--model", "tiny", "--generator", "g.safetensors", "--device", "cpu", "--json"
    rows = [row for row in run_cli("evaluate", "gaker", image_folder, *options) if row["perturbation"] == "attack"]
    assert [(row["method"], row["target_classes"], row["n"] + row["already"]) for row in rows] == [
        ("GAKer", "known", 12),
        ("GAKer", "unknown", 12),
    ]
    assert batch_lengths == [1] + [4] * 6  # the first call reads the method's name


def test_attack_options_are_refused_for_a_stored_run(run_cli):
    for option in ("--eps", "--seed"):
        run_cli("evaluate", "u", option, 4, exit_code=1)
        assert "not to a stored run" in run_cli.stderr


def test_failing_judge_gives_one_line_and_the_other_results(run_cli, image_folder):
    with run_chat_server() as working, run_chat_server(lambda _: (500, {})) as failing:
        judges = "--judge", failing.source + "2", "--judge", working.source
        rows = run_cli("evaluate", "u", image_folder / "bee", *judges, "--out", "e", "--json", exit_code=1)
    assert len([line for line in run_cli.stderr.splitlines() if "500" in line]) == 1
    assert {(row["model"], row["n"]) for row in rows} == {("tiny", 2), ("tiny (served)", 2)}
    assert "127.0.0.1" not in Path("e/results.json").read_text("utf-8")


def test_ascii_terminal_gets_output_without_local_paths(own_model):
    save_run(craft_universal(load_classifier(own_model), UniversalAttack(steps=2, access=0.5)), "own")
    assert own_model not in Path("own/run.json").read_text("utf-8")
    command = [sys.executable, "-m", "foolscope", "evaluate", "own", "--out", "e"]
    result = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True)
    assert b"of 20 fooled" in result.stdout
    assert json.loads(Path("e/results.json").read_text("utf-8"))[0]["model"] == "own.json"
