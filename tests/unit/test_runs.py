import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from tiny_models import LABELS, TinyNet

from foolscope import FGSM, PGD, Classifier, FoolscopeError, TargetAttack, craft_target, open_run, save_run
from foolscope.attacks.gaker.checkpoint import load_checkpoint
from foolscope.attacks.optim.parameterization import PerturbationParameterization
from foolscope.attacks.optim.target_batch import TargetBatch
from foolscope.data.images import FULL_MEGAPIXELS
from foolscope.models.features import FeatureOutput
from foolscope.perturbation import Perturbation
from foolscope.reporting import formatting
from foolscope.runs.examples import list_example_paths
from foolscope.runs.io import MAX_MEGABYTES, create_zip, list_run_paths, serialize_run
from foolscope.runs.naming import format_caption
from foolscope.runs.request import AttackRequest
from foolscope.runs.schema import MAX_FRAMES
from foolscope.ui.uploads import MAX_UPLOAD_MEGABYTES

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def run(model, photos):
    return craft_target(photos[0], photos[1], [model], TargetAttack(steps=2))


@pytest.fixture(scope="module")
def files(run):
    return serialize_run(run)


@pytest.fixture(scope="module")
def open_zip(tmp_path_factory):
    path = tmp_path_factory.mktemp("runs") / "run.zip"

    def open_bytes(data):
        path.write_bytes(data)
        return open_run(path)

    return open_bytes


@pytest.mark.parametrize("name", ["directory", "run.zip"])
def test_saved_run_round_trips_and_is_never_overwritten(run, files, tmp_path, name):
    save_run(run, tmp_path / name)
    assert serialize_run(open_run(tmp_path / name)) == files
    with pytest.raises(FoolscopeError, match="already exists"):
        save_run(run, tmp_path / name)


def test_unwritable_destination_is_refused_by_name(run, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FoolscopeError, match="file is not a writable directory"):
        save_run(run, tmp_path / "file" / "run")


def test_run_nested_in_a_zip_directory_opens(run, files, open_zip):
    nested = {f"my run/{name}": data for name, data in files.items()} | {"__MACOSX/my run/._run.json": b"x"}
    assert open_zip(create_zip(nested)).record == run.record


def encode_npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"perturbation.npy": encode_npy(np.zeros((8, 8, 3), np.int8))}, "must be int8"),
        ({"perturbation.npy": encode_npy(np.full((3, 224, 224), np.nan))}, "must be int8"),
        ({"perturbation.npy": encode_npy(np.array([{}]))}, "must be int8"),
        ({"perturbation.npy": encode_npy(np.full((3, 224, 224), -128, np.int8))}, "over its budget"),
        ({"perturbation.npy": encode_npy(np.zeros((3, 224, 224), np.int8))}, "is not source.png plus"),
        ({"../escape": b""}, "absolute path or one with"),
        ({"bomb": bytes(200_000_001)}, "limit of 200 MB"),
        ({"run.json": b'{"format": 3}'}, "newer foolscope"),
        ({"run.json": b"[" * 100_000}, "damaged"),
    ],
)
def test_damaged_run_is_refused_by_name_and_cause(files, open_zip, change, cause):
    with pytest.raises(FoolscopeError, match=rf"run\.zip: .*{cause}"):
        open_zip(create_zip(files | change))


def damage_bytes(data, draw):
    content = bytearray(data)
    for index, value in draw(st.lists(st.tuples(st.integers(-300, 150), st.integers(0, 255)), max_size=4)):
        content[index] = value
    return bytes(content[: draw(st.none() | st.integers(0, 200))])


def try_to_open(open_zip, data):
    """Return the run in `data`, or None if it is refused with a one-line message that names the file."""
    try:
        return open_zip(data)
    except FoolscopeError as error:
        assert "run.zip" in str(error)
        assert "\n" not in str(error)
        return None


def test_fuzzed_bytes_are_refused_or_leave_the_images_intact(run, files, open_zip):
    small_files = {name: data for name, data in files.items() if name not in ("frames.npy", "perturbation.png")}
    outcomes = set()

    @settings(max_examples=100)
    @given(st.data())
    def check_damage(data):
        name = data.draw(st.sampled_from([*small_files, "archive"]))
        original = small_files.get(name) or create_zip(small_files)
        damaged = damage_bytes(original, data.draw)
        opened = try_to_open(open_zip, damaged if name == "archive" else create_zip(small_files | {name: damaged}))
        assert opened or damaged != original
        if opened:
            assert torch.equal(opened.picture("adversarial"), run.picture("adversarial"))
        outcomes.add(bool(opened))

    check_damage()
    assert outcomes == {False, True}


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


def test_fuzzed_records_are_refused_or_can_be_reported(files, open_zip):
    outcomes = set()

    @settings(max_examples=100)
    @given(st.data(), JSON_VALUES)
    def check_change(data, value):
        record = json.loads(files["run.json"])
        section = data.draw(st.sampled_from([record, record["attack"], record["verdicts"][0]]))
        section[data.draw(st.sampled_from(sorted(section)))] = value
        opened = try_to_open(open_zip, create_zip(files | {"run.json": json.dumps(record).encode()}))
        if opened:
            assert opened.perturbation.largest <= opened.record.eps
            assert "/255" in format_caption(opened.record)
            assert any("→" in line for line in formatting.format_run_summary(opened.record))
        outcomes.add(bool(opened))

    check_change()
    assert outcomes == {False, True}


def test_size_limit_admits_the_largest_run():
    image_bytes = 3 * FULL_MEGAPIXELS * 1e6 * 1.01  # an incompressible PNG
    perturbation_bytes = 3 * 512 * 512
    assert 3 * image_bytes + (MAX_FRAMES + 4) * perturbation_bytes < MAX_MEGABYTES * 1e6
    assert MAX_UPLOAD_MEGABYTES >= MAX_MEGABYTES


def test_runs_that_differ_in_one_setting_have_different_captions(model, photos):
    attacks = [PGD(steps=1), PGD(steps=2), PGD(steps=2, seed=1), FGSM(), TargetAttack(steps=2)]
    captions = {format_caption(craft_target(photos[0], photos[1], [model], attack).record) for attack in attacks}
    assert len(captions) == len(attacks)


def test_incomplete_run_is_stopped_only_if_it_is_not_running(run):
    record = run.with_record(complete=False).record
    assert "stopped early" in format_caption(record)
    assert format_caption(record, running=True) == format_caption(run.record)


def is_subset(old, new):
    if isinstance(old, dict):
        return all(is_subset(value, new[key]) for key, value in old.items())
    return all(map(is_subset, old, new)) and len(old) == len(new) if isinstance(old, list) else old == new


@pytest.mark.parametrize(
    "path", [*list_example_paths().values(), *FIXTURES.glob("*_v2.zip")], ids=lambda path: path.name
)
def test_shipped_and_format_2_runs_open_with_nothing_lost(path):
    run = open_run(path)
    assert is_subset(json.loads(zipfile.ZipFile(path).read("run.json")), run.record.model_dump(mode="json"))
    assert run.record.top("adversarial") and run.record.visibility


@pytest.mark.parametrize("name", ["target_v1.zip", "universal_v1.zip"])
def test_format_1_runs_open_with_nothing_lost(name):
    archive = zipfile.ZipFile(FIXTURES / name)
    run = open_run(FIXTURES / name)
    old = json.loads(archive.read("run.json"))
    new = run.record.model_dump(mode="json")
    moved = new["settings"] | {"judge": new["judge"]}
    assert is_subset(old, moved | new | {"format": 1, "attack": moved | new["attack"]})
    assert all(serialize_run(run)[file] == archive.read(file) for file in archive.namelist() if file.endswith(".npy"))
    assert run.record.get_threat_model(run.record.model).name == "white-box"
    assert AttackRequest.from_run(run).generator == ("light" if run.generated else None)


def test_format_1_run_of_the_generator_alone_had_seen_only_its_first_model(open_zip):
    archive = zipfile.ZipFile(FIXTURES / "target_v1.zip")
    old = json.loads(archive.read("run.json"))
    old["attack"]["refined"] = False
    old["models"]["vgg16"] = "weights"
    old["rescaled_from"] = 20
    record = open_zip(
        create_zip({name: archive.read(name) for name in archive.namelist()} | {"run.json": json.dumps(old).encode()})
    ).record
    assert record.get_threat_model("vgg16").name == "transfer"
    assert (record.settings["eps"], record.settings["rescale"]) == (20, 16)


def test_format_1_checkpoint_reproduces_its_stored_output(photos):
    checkpoint = load_checkpoint(FIXTURES / "generator_v1.safetensors")
    target_batch = TargetBatch(
        torch.tensor([min(checkpoint.metadata.known_classes)]), None, FeatureOutput(torch.ones(1, 32), None, None)
    )
    values = Perturbation.from_unit(
        checkpoint.generator(PerturbationParameterization(photos[0][None] / 255, 16), target_batch), 16
    ).values[:, :48, :48]
    assert (values - torch.from_numpy(np.load(FIXTURES / "generator_v1_output.npy"))).abs().max() <= 1


def test_format_2_checkpoint_reproduces_its_stored_output(photos, monkeypatch):
    monkeypatch.setenv("FOOLSCOPE_FLOAT32", "1")
    network = TinyNet()
    network.load_state_dict(load_file(FIXTURES / "generator_v2_extractor.safetensors"))
    model = Classifier.from_module(network, labels=LABELS)
    generator = str(FIXTURES / "generator_v2.safetensors")
    values = craft_target(*photos[:2], [model], TargetAttack(steps=0), generator=generator).perturbation.values
    assert np.abs(values[:, :48, :48].numpy() - np.load(FIXTURES / "generator_v2_output.npy")).mean() < 0.2


def test_directory_of_runs_counts_each_once(run, tmp_path):
    for name in ("apple", "apple.zip", "Banana.ZIP"):
        save_run(run, tmp_path / name)
    (tmp_path / "._apple.zip").write_bytes(b"a Mac's note")
    assert [path.name for path in list_run_paths(tmp_path)] == ["apple", "Banana.ZIP"]


def test_full_disk_leaves_no_partial_directory(run, tmp_path, monkeypatch):
    remaining_writes = iter(range(3))

    def sync_until_full(_):
        if next(remaining_writes, None) is None:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", sync_until_full)
    with pytest.raises(OSError, match="No space"):
        save_run(run, tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_a_run_on_an_image_above_the_pages_limit_opens_again(model, photos, tmp_path):
    source = photos[0].repeat_interleave(18, 1).repeat_interleave(18, 2)
    assert source[0].numel() > FULL_MEGAPIXELS * 1e6
    save_run(craft_target(source, photos[1], [model], FGSM()), tmp_path / "run")
    assert torch.equal(open_run(tmp_path / "run").source, source)
    with pytest.raises(FoolscopeError, match="limit of 16 megapixels"):
        open_run(tmp_path / "run", max_megapixels=FULL_MEGAPIXELS)


@pytest.mark.parametrize("limit", ["MAX_MEGAPIXELS", "MAX_MEGABYTES"])
def test_a_run_that_could_not_open_again_is_not_saved(run, limit, tmp_path, monkeypatch):
    monkeypatch.setattr(f"foolscope.runs.io.{limit}", 0.01)
    with pytest.raises(FoolscopeError, match=r"limit of 0\.01"):
        save_run(run, tmp_path / "run.zip")
    assert not list(tmp_path.iterdir())
