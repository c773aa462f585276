"""The model names in run.json: no local path is written, and none that is read imports code."""

import json
from pathlib import Path

import pytest

from foolscope import open_run
from foolscope.models.registry import is_code_reference
from foolscope.runs.migration import migrate_header
from foolscope.runs.model_names import cache_local_paths
from foolscope.runs.schema import RunMetadata


def create_record(*model_names):
    record = open_run(Path(__file__).parents[1] / "fixtures" / "target_v2.zip").record
    surrogates = " ".join(f"--surrogate '{name}'" for name in model_names)
    changes = {
        "models": {name: f"weights {index}" for index, name in enumerate(model_names)},
        "attack": record.attack.model_copy(update={"seen": list(model_names)}),
        "verdicts": [record.verdicts[0].model_copy(update={"model": name}) for name in model_names],
        "generator": "/home/user/out/generator.safetensors",
        "command": f"foolscope target {surrogates} --generator /home/user/out/generator.safetensors --out run",
    }
    return record.model_copy(update=changes)


def test_json_holds_distinct_base_names():
    text = create_record("/home/user/old models/pets.json", "/home/user/new models/pets.json").model_dump_json()
    assert "/home" not in text
    record = RunMetadata.model_validate_json(text)
    assert record.models == {"pets.json": "weights 0", "pets.json (2)": "weights 1"}
    assert record.attack.seen == [verdict.model for verdict in record.verdicts] == list(record.models)
    assert record.generator == "generator.safetensors"
    assert "--surrogate pets.json " in record.command


@pytest.mark.parametrize("name", ["package.module:factory", "directory/file.py:factory"])
def test_code_reference_in_a_file_is_not_loadable(name):
    header = json.loads(json.dumps(create_record(name).model_dump()))
    assert name in header["models"]
    record = RunMetadata.model_validate(migrate_header(header))
    assert not any(map(is_code_reference, [*record.models, *record.attack.seen, record.verdicts[0].model]))


def test_paths_are_restored_only_on_the_machine_that_cached_them(monkeypatch, tmp_path):
    record = create_record("/home/user/old models/pets.json", "/home/user/new models/pets.json")
    header = json.loads(record.model_dump_json())
    monkeypatch.setenv("FOOLSCOPE_CACHE", str(tmp_path / "own"))
    cache_local_paths(record.model_dump())
    assert RunMetadata.model_validate(migrate_header(header)) == record
    monkeypatch.setenv("FOOLSCOPE_CACHE", str(tmp_path / "other"))
    assert migrate_header(header) == header
