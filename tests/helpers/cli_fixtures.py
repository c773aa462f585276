"""Fixtures that run the command line in this process."""

import json
import sys

import pytest

from foolscope.cli import main


@pytest.fixture
def run_cli(monkeypatch, capsys, tmp_path):
    """Run a command in `tmp_path` and check its exit code. Returns stdout, parsed under --json; `.stderr` is kept."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, exit_code=0):
        monkeypatch.setattr(sys, "argv", ["foolscope", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        stdout, run_command.stderr = capsys.readouterr()
        assert exit_info.value.code == exit_code, run_command.stderr
        return json.loads(stdout) if stdout and "--json" in arguments else stdout

    return run_command


@pytest.fixture
def cli_models(model, monkeypatch):
    """The classifiers that the command line can load, by name. A test may add or replace them."""
    models = {"tiny": model}
    monkeypatch.setattr("foolscope.models.factory.load_classifier", lambda name, *_, **__: models[name])
    return models
