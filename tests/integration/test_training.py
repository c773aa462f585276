import copy
import json
import shutil
import signal
from dataclasses import replace
from itertools import count

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from foolscope import FoolscopeError, TargetAttack, craft_target
from foolscope.attacks.gaker.checkpoint import FILENAME, FORMAT, load_checkpoint, load_generator
from foolscope.attacks.gaker.gates import GatedExtractor
from foolscope.attacks.gaker.guided import GuidedArchitecture, GuidedGenerator
from foolscope.attacks.gaker.one_pass import OnePassArchitecture
from foolscope.attacks.gaker.patch_unet import PatchUNetArchitecture
from foolscope.cli import app
from foolscope.data.images import resize_to_fill
from foolscope.models.features import FeatureExtractor
from foolscope.models.gradients import create_soft_relu_swap
from foolscope.training.config import PRESETS, OnePassLoss, TrainingConfig
from foolscope.training.trainer import STATE_FILENAME, Trainer, train_generator


def create_config(folder, preset="guided", **changes):
    small = {"known": 4, "batch": 4, "samples": 40, "crops": (2 / 7,), "architecture": GuidedArchitecture(channels=8)}
    recipe = PRESETS[preset].model_copy(update=small | changes)
    return TrainingConfig(folder=folder, sources=folder, extractor="tiny", preset=preset, recipe=recipe, eps=64)


def train_for_losses(*arguments, **options):
    return [float(step.score) for step in train_generator(*arguments, **options) if step.score is not None]


@pytest.fixture(scope="module")
def trained_directory(model, image_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained_directory")
    train_for_losses(create_config(image_folder, samples=240, crops=(3 / 7,)), model, out)
    return out


def test_the_paper_preset_learns(model, image_folder, tmp_path):
    small = OnePassArchitecture(channels=8, multipliers=(1, 2), embedding=16)
    curve = train_for_losses(
        create_config(image_folder, "paper", samples=400, architecture=small, learning_rate=3e-3), model, tmp_path
    )
    assert sum(curve[-20:]) < 0.8 * sum(curve[:20])


def run_generator(model, photos, generator, index, **settings):
    attack = TargetAttack(steps=0, eps=64, **settings)
    return craft_target(photos[(index + 1) % 6], photos[index], [model], attack, generator=str(generator))


def test_the_guided_generator_alone_reaches_known_and_unknown_classes(model, trained_directory, photos):
    known, runs = (
        load_checkpoint(trained_directory).metadata.known_classes,
        [run_generator(model, photos, trained_directory, i) for i in range(6)],
    )
    assert len(known) == 4
    assert {index for index, run in enumerate(runs) if run.record.attack.target_seen} == set(known)
    assert sum(run.record.top("adversarial")[0].class_id == index for index, run in enumerate(runs)) >= 5
    assert {(run.record.method, run.record.attack.rounds) for run in runs} == {("GAKer-guided", 4)}


def test_training_improves_on_plain_gradient_steps(model, trained_directory, photos, tmp_path):
    def measure_similarity(generator):
        extractor = FeatureExtractor(model)
        adversarial = torch.stack(
            [run_generator(model, photos, generator, i, rounds=1).pictures["adversarial"] for i in range(6)]
        )
        return torch.cosine_similarity(
            extractor.read(adversarial).features, extractor.read(torch.stack(photos[:6])).features
        ).mean()

    checkpoint = load_checkpoint(trained_directory)
    replace(checkpoint, generator=GuidedGenerator(checkpoint.metadata.architecture)).save(tmp_path / FILENAME)
    assert measure_similarity(trained_directory) > measure_similarity(tmp_path) + 0.02


def test_the_generator_alone_has_seen_only_its_own_extractor(model, trained_directory, photos):
    other = replace(model, name="other", weights="elsewhere")
    for steps, setting in ((0, "transfer"), (1, "white-box")):
        record = craft_target(
            photos[0], "crab", [model, other], TargetAttack(steps=steps), generator=str(trained_directory)
        ).record
        assert (record.get_threat_model("tiny").name, record.get_threat_model("other").name) == ("white-box", setting)


def test_untrained_gates_give_the_ordinary_soft_gradient_and_can_learn(model, photos):
    gated, images = GatedExtractor(model), (photos[0][None] / 255).requires_grad_()
    loss = gated(images).logits[0, 1]
    gates = torch.zeros(4, sum(gated.widths), requires_grad=True)
    learned = gated.compute_learned_gradient(loss, images, gates)
    plain = FeatureExtractor(model, create_soft_relu_swap(model.layers, 1.25))(images).logits[0, 1]
    torch.testing.assert_close(learned, torch.autograd.grad(plain, images)[0])
    nudge = 1e-3 * torch.randn(gates.shape, generator=torch.manual_seed(0))
    nudged = gated.compute_learned_gradient(gated(images).logits[0, 1], images, nudge)
    predicted = (torch.autograd.grad(learned.square().sum(), gates)[0] * nudge).sum()
    assert float(nudged.square().sum() - learned.detach().square().sum()) == pytest.approx(float(predicted), rel=0.05)


def test_resuming_with_another_photo_is_refused_by_cause(model, image_folder, tmp_path):
    folder = shutil.copytree(image_folder, tmp_path / "photos")
    train_for_losses(create_config(folder), model, tmp_path / "out", should_stop=lambda: True)
    shutil.copy(folder / "bee/bee0.png", folder / "bee/new.png")
    with pytest.raises(FoolscopeError, match="photos were added or removed"):
        train_for_losses(create_config(folder), model, tmp_path / "out")


def test_resuming_is_exact(model, image_folder, tmp_path):
    whole, calls = train_for_losses(create_config(image_folder), model, tmp_path / "a"), count(1)
    first = train_for_losses(create_config(image_folder), model, tmp_path / "b", should_stop=lambda: next(calls) == 4)
    assert len(first) == 4
    assert first + train_for_losses(create_config(image_folder), model, tmp_path / "b") == whole
    a, b = (load_file(tmp_path / name / FILENAME) for name in "ab")
    assert all(torch.equal(a[key], b[key]) for key in a)


def test_other_settings_or_other_files_are_never_overwritten(model, image_folder, trained_directory, tmp_path):
    with pytest.raises(FoolscopeError, match="samples was 240"):
        train_for_losses(create_config(image_folder), model, trained_directory)
    shutil.copy(trained_directory / FILENAME, tmp_path)
    with pytest.raises(FoolscopeError, match="already exists"):
        train_for_losses(create_config(image_folder), model, tmp_path)


def test_training_can_go_on_from_a_checkpoint(model, image_folder, trained_directory, tmp_path):
    train_for_losses(create_config(image_folder), model, tmp_path, start_from=load_checkpoint(trained_directory))
    assert load_checkpoint(tmp_path).metadata.samples_seen == 280


def test_a_full_disk_keeps_the_last_checkpoint(trained_directory, tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    path = shutil.copy(trained_directory / FILENAME, tmp_path / FILENAME)
    checkpoint, before = load_checkpoint(path), path.read_bytes()
    checkpoint.metadata.samples_seen += 1
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        checkpoint.save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


def test_a_generator_for_another_extractor_is_refused_by_name(model, trained_directory):
    with pytest.raises(FoolscopeError, match=r"trained for tiny.*with other"):
        load_generator(replace(model, name="other", weights="elsewhere"), str(trained_directory))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda tensors, _: tensors["unet.out.weight"].fill_(torch.nan), "NaN"),
        (lambda tensors, _: tensors.update({"unet.out.weight": torch.zeros(2)}), "shapes"),
        (lambda _, header: header.update(format=FORMAT + 1), "newer foolscope"),
        (lambda _, header: header["architecture"].update(channels=10**6), "channels"),
    ],
)
def test_a_damaged_checkpoint_is_refused(trained_directory, tmp_path, damage, cause):
    tensors = {key: tensor.clone() for key, tensor in load_file(trained_directory / FILENAME).items()}
    header = json.loads(safe_open(trained_directory / FILENAME, "pt").metadata()["foolscope"])
    damage(tensors, header)
    save_file(tensors, tmp_path / "bad.safetensors", {"foolscope": json.dumps(header)})
    with pytest.raises(FoolscopeError, match=rf"bad\.safetensors: .*{cause}"):
        load_checkpoint(tmp_path / "bad.safetensors")


def create_one_pass_config(folder, preset="one-pass", **changes):
    architecture = PatchUNetArchitecture(widths=(16, 16, 32), embedding=16)
    return create_config(folder, preset, architecture=architecture, **changes)


@pytest.fixture(scope="module")
def small_model(model):
    """The tiny network at 64 pixels, where a one-pass generator trains in seconds."""
    return replace(model, shape=(64, 64))


@pytest.fixture(scope="module")
def one_pass_directory(small_model, image_folder, tmp_path_factory):
    directory = tmp_path_factory.mktemp("one_pass")
    config = create_one_pass_config(image_folder, known=6, samples=1200, batch=8, learning_rate=1e-2)
    train_for_losses(config, small_model, directory)
    return directory


def test_the_one_pass_generator_reaches_its_targets_with_no_backward_pass(small_model, one_pass_directory, photos):
    images = list(resize_to_fill(torch.stack(photos), small_model.shape))
    runs = [run_generator(small_model, images, one_pass_directory, index) for index in range(6)]
    hits = [run.record.top("adversarial")[0].label == run.record.top("target")[0].label for run in runs]
    assert sum(hits) >= 5
    assert {(run.record.method, run.record.attack.backward_rounds) for run in runs} == {("GAKer", False)}


def test_int8_weights_are_within_one_level_of_the_training_state(one_pass_directory):
    exact = load_file(one_pass_directory / STATE_FILENAME)
    assert load_file(one_pass_directory / FILENAME)["stem.weight"].dtype == torch.int8
    for name, tensor in load_checkpoint(one_pass_directory).generator.state_dict().items():
        assert (tensor - exact[name]).abs().max() <= exact[name].abs().max() / 250


def test_plus_continues_from_one_pass_and_records_its_teacher(
    small_model, one_pass_directory, image_folder, photos, tmp_path
):
    teacher = replace(small_model, name="private/teacher.json", weights="other")
    config = create_one_pass_config(image_folder, "plus", samples=8)
    train_for_losses(config, small_model, tmp_path, teachers=[teacher], start_from=load_checkpoint(one_pass_directory))
    assert load_checkpoint(tmp_path).metadata.teachers == {"teacher.json": "other"}
    with pytest.raises(FoolscopeError, match="surrogates must include"):
        craft_target(photos[0], "crab", [small_model], TargetAttack(steps=0), generator=str(tmp_path))
    run = craft_target(photos[0], "crab", [small_model, teacher], TargetAttack(steps=0), generator=str(tmp_path))
    assert len(run.record.attack.seen) == 2
    assert (run.record.method, run.record.attack.origin) == ("GAKer+", "ours")


@pytest.mark.parametrize("is_known", [False, True])
def test_only_known_classes_reach_the_one_pass_class_loss(small_model, image_folder, tmp_path, is_known):
    biased_model = replace(small_model, network=copy.deepcopy(small_model.network))
    biased_model.layers[-1].module.bias[0 if is_known else 1] += 1000  # every target reads as this class
    weights = []
    for class_weight in (0, 1):
        loss = OnePassLoss(class_weight=class_weight)
        config = create_one_pass_config(image_folder, samples=4, one_pass_loss=loss)
        config = config.model_copy(update={"classes": small_model.labels[:1]})
        train_for_losses(config, biased_model, tmp_path / str(class_weight))
        weights.append(load_file(tmp_path / str(class_weight) / STATE_FILENAME)["output.weight"])
    assert torch.equal(*weights) != is_known


def test_resuming_one_pass_training_is_exact(small_model, image_folder, tmp_path):
    config = create_one_pass_config(image_folder, samples=16)
    expected = train_for_losses(config, small_model, tmp_path / "whole")
    first = train_for_losses(config, small_model, tmp_path / "resumed", should_stop=lambda: True)
    assert first + train_for_losses(config, small_model, tmp_path / "resumed") == expected


@pytest.mark.parametrize("is_stale", [False, True])
def test_resuming_restores_a_generator_that_a_kill_left_missing_or_stale(model, image_folder, tmp_path, is_stale):
    config = create_config(image_folder, samples=8)
    train_for_losses(config, model, tmp_path, should_stop=lambda: True)
    stale = (tmp_path / FILENAME).read_bytes()
    train_for_losses(config, model, tmp_path)
    (tmp_path / FILENAME).unlink()
    if is_stale:
        (tmp_path / FILENAME).write_bytes(stale)
    assert train_for_losses(config, model, tmp_path) == []
    assert load_checkpoint(tmp_path).metadata.samples_seen == 8


def test_interrupted_command_saves_without_local_paths_and_exits_with_130(
    own_model, image_folder, tmp_path, monkeypatch
):
    apply_step = Trainer.apply_step

    def interrupt_step(trainer, losses):
        signal.raise_signal(signal.SIGINT)
        return apply_step(trainer, losses)

    monkeypatch.setattr(Trainer, "apply_step", interrupt_step)
    arguments = ["train", image_folder, "--extractor", own_model, "--batch", 2, "--out", tmp_path]
    assert CliRunner().invoke(app, list(map(str, arguments))).exit_code == 130
    metadata = load_checkpoint(tmp_path).metadata
    assert metadata.samples_seen == 2
    assert "/" not in metadata.model_dump_json()
