import os
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from foolscope import FoolscopeError
from foolscope.evaluation.store import EXPIRY_SECONDS, ResumeStore
from foolscope.metadata import Prediction
from foolscope.utils.paths import reserve_output_path, write_directory

HOLD_PATH = """
import os, pathlib, sys
from foolscope.utils import paths
os.fsync = lambda _: (print("writing", flush=True), sys.stdin.read())
with paths.reserve_output_path(path := pathlib.Path(sys.argv[1]), resumable=sys.argv[2] == "True"):
    paths.write_directory(path, {"a": b"first"})
"""


@contextmanager
def hold_in_another_process(path, resumable):
    """Start a process that reserves `path` and blocks while writing it; kill it on exit."""
    command = [sys.executable, "-c", HOLD_PATH, str(path), str(resumable)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "writing\n"
            yield
        finally:
            process.kill()


@pytest.mark.parametrize("resumable", [False, True])
def test_reservation_excludes_other_processes_and_ends_with_a_kill(tmp_path, resumable):
    path = tmp_path / "out"
    with hold_in_another_process(path, resumable):
        with pytest.raises(FoolscopeError, match="another command is writing"), reserve_output_path(path):
            pass
        with reserve_output_path(tmp_path / "sibling"):
            assert list(tmp_path.rglob("*.partial"))
    write_directory(path, {"a": b"second"})
    assert sorted(tmp_path.rglob("*")) == [path, path / "a"]
    assert (path / "a").read_bytes() == b"second"


def test_unused_reservation_leaves_nothing(tmp_path):
    with reserve_output_path(tmp_path / "a/b/out", resumable=True), reserve_output_path(tmp_path / "c/out.png"):
        assert (tmp_path / "a/b/out").is_dir()
    assert not list(tmp_path.iterdir())


def test_partial_files_of_other_programs_are_kept(tmp_path):
    (tmp_path / ".movie.mp4.partial").touch()
    with reserve_output_path(tmp_path, resumable=True):
        pass
    assert [path.name for path in tmp_path.iterdir()] == [".movie.mp4.partial"]


def test_working_directory_can_be_the_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with reserve_output_path(path := tmp_path.relative_to(tmp_path)):
        write_directory(path, {"a": b"first"})
    with pytest.raises(FoolscopeError, match="already exists"):
        write_directory(path, {"a": b"second"})
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"first"]


def test_store_skips_a_truncated_record():
    store = ResumeStore("audits", "truncated")
    record = Prediction(class_id=1, label="a", probability=1)
    store.append_records([record])
    with (store.directory / "0.jsonl").open("a") as file:
        file.write('\n{"class_id": 2')
    store.append_records([record])
    assert list(ResumeStore("audits", "truncated", rank=1).read_records(Prediction)) == [record, record]


def test_store_expires():
    stores = {name: ResumeStore("audits", name) for name in ("old", "recent")}
    for store in stores.values():
        store.write_file("state", b"data")
    expired_time = time.time() - EXPIRY_SECONDS - 1
    for path in (stores["old"].directory, stores["old"].directory / "state", stores["recent"].directory):
        os.utime(path, (expired_time, expired_time))
    ResumeStore("evaluations", "another")
    assert [store.read_file("state") for store in stores.values()] == [None, b"data"]
