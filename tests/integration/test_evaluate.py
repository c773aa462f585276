"""`measure` and the evaluator behind it."""

import shutil
import weakref
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from tiny_models import LABELS, FakeVLM, TinyNet
from torch.utils.data import DataLoader
from torch.utils.data import TensorDataset as TorchDataset

from foolscope import (
    FGSM,
    PGD,
    Attack,
    Classifier,
    FoolscopeError,
    TargetAttack,
    UniversalAttack,
    craft_target,
    craft_universal,
    load_photo,
)
from foolscope.attacks.gaker.checkpoint import load_checkpoint
from foolscope.data.files import list_image_files
from foolscope.evaluation.api import measure
from foolscope.evaluation.config import EvaluationConfig, PerturbationUnderTest
from foolscope.evaluation.datasets import DirectoryDataset, TensorDataset
from foolscope.evaluation.evaluator import Evaluator
from foolscope.evaluation.imported import read_perturbation
from foolscope.evaluation.targets import TargetSampler
from foolscope.perturbation import Perturbation
from foolscope.runs.model_cache import ModelCache
from foolscope.transforms import resolve_defence
from foolscope.utils.distributed import DistributedContext
from foolscope.utils.progress import get_last_item

FIXTURES = Path(__file__).parents[1] / "fixtures"
SHAPE = (224, 224)


@dataclass(frozen=True, kw_only=True)
class SignAttack(Attack):
    direction: int = 1

    def perturb(self, model, images, classes, targeted):
        images.requires_grad_()
        (gradient,) = torch.autograd.grad(torch.nn.functional.cross_entropy(model(images), classes), images)
        return images.detach() + self.direction * self.radius * gradient.sign()


def get_attack_rows(rows):
    return [row for row in rows if row.perturbation == "attack"]


@pytest.fixture(scope="module")
def run(model):
    return craft_universal(model, UniversalAttack(steps=20))


@pytest.fixture(scope="module")
def labelled_images(model, image_folder):
    paths = list_image_files(image_folder)
    images = torch.stack([load_photo(path) for path in paths])
    return images, torch.tensor([model.labels.index(path.parent.name) for path in paths])


def test_counts_match_a_direct_computation(model, run, image_folder, labelled_images):
    images, labels = labelled_images
    rows = measure(run, [model], image_folder, defences=["jpeg30"])
    assert len(rows) == 4
    for row in rows:
        defence = resolve_defence(row.defence)
        perturbation = run.perturbation if row.perturbation == "attack" else Perturbation.create_noise(SHAPE, 10)
        clean = model.compute_logits(defence.apply(images)).argmax(1)
        perturbed = model.compute_logits(defence.apply(perturbation.apply(images))).argmax(1)
        assert (row.n, row.labelled, row.white_box) == (12, 12, row.perturbation == "attack")
        assert row.hits == (clean != perturbed).sum()
        assert (row.correct, row.clean_correct) == ((perturbed == labels).sum(), (clean == labels).sum())


def test_every_form_of_data_gives_the_same_rows(model, run, image_folder, labelled_images):
    images, labels = labelled_images
    expected = measure(run, model, image_folder)
    dataset = TorchDataset(images / 255, labels)
    single_use_batches = zip(images.split(5), labels.split(5), strict=True)
    for data in (DataLoader(dataset, batch_size=5), dataset, single_use_batches, (images, labels)):
        assert measure(run, model, data) == expected


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([(torch.full((2, 3, 8, 8), -2.0), [0, 1])], r"must be in \[0, 1\]"),
        ([(torch.full((2, 3, 8, 8), torch.nan), [0, 1])], r"must be in \[0, 1\]"),
        ([(torch.zeros(2, 8, 8, 3), [0, 1])], r"shape=\(2, 8, 8, 3\)"),
        ([(torch.zeros(2, 3, 8, 8), [0])], "labels must be 2 integer"),
        ([(torch.zeros(2, 3, 8, 8), ["bee", "crab"])], "labels must be 2 integer"),
        ([(torch.zeros(2, 3, 8, 8), [0, 6])], "below 6"),
        (["dog.jpg"], "as a tensor; got str"),
        ([], "data: holds no readable image"),
        (3, "data must be a directory"),
    ],
)
def test_invalid_data_is_refused_by_name(model, run, data, message):
    with pytest.raises(FoolscopeError, match=message):
        measure(run, [model], data)


def test_invalid_arguments_are_refused_by_name(model, run, labelled_images):
    with pytest.raises(FoolscopeError, match="run must be a Run"):
        measure(PGD, [model])
    with pytest.raises(FoolscopeError, match=r"models must be .* got \[TinyNet\]"):
        measure(run, [TinyNet()])
    with pytest.raises(FoolscopeError, match="needs targets"):
        measure(TargetAttack(), [model], labelled_images)


def test_custom_attack_and_defence_share_a_table_with_ours(model, run, labelled_images):
    def blank(images):
        return torch.zeros_like(images)

    images, labels = labelled_images
    attacks = [SignAttack(eps=16), SignAttack(eps=16, direction=-1), FGSM(eps=16)]
    rows = measure([run, *attacks], [model], labelled_images, defences=[blank])
    undefended = [row for row in get_attack_rows(rows) if row.defence == "none"]
    assert [(row.run, row.method) for row in undefended[1:]] == [
        ("SignAttack", "SignAttack"),
        ("SignAttack 2", "SignAttack, direction=-1"),
        ("FGSM", "FGSM (classic baseline)"),
    ]
    for row, attack in zip(undefended[1:], attacks, strict=True):
        assert row.correct == (model(attack(model, images / 255, labels)).argmax(1).cpu() == labels).sum()
    assert undefended[1].hits > undefended[2].hits
    assert {row.hits for row in rows if row.defence == "blank"} == {0}
    assert rows.to_dataframe()["hits"].tolist() == [row.hits for row in rows]


def test_attack_is_white_box_only_on_its_surrogate(model, photos):
    other_model = replace(model, name="other", weights="other")
    rows = get_attack_rows(measure({"mine": FGSM()}, [model, other_model], photos[0][None]))
    assert [(row.run, row.model, row.setting) for row in rows] == [
        ("mine", "tiny", "white-box"),
        ("mine", "other", "transfer"),
    ]


def test_batches_are_released_as_they_are_scored(model, run, photos):
    references = []

    def generate_batches():
        for _ in range(8):
            assert sum(reference() is not None for reference in references) <= 3
            batch = photos[0][None].clone()
            references.append(weakref.ref(batch.untyped_storage()))
            yield batch

    assert measure([run, FGSM()], [model], generate_batches(), defences=["bits"])[0].n == 8


def test_unreadable_file_is_named_and_skipped(model, run, image_folder, tmp_path):
    directory = shutil.copytree(image_folder, tmp_path / "photos")
    (directory / "bee" / "broken.jpg").write_text("not an image")
    expected = [replace(row, skipped=1) for row in measure(run, [model], image_folder)]
    with pytest.warns(UserWarning, match=r"broken\.jpg"):
        assert measure(run, [model], directory) == expected


def test_perturbations_of_two_shapes_count_each_image_once(model, run, image_folder):
    rows = measure([run, Perturbation.create_noise((32, 32), 10)], [model], image_folder)
    assert [row.n for row in rows] == [12, 12, 12]


def test_targeted_success_is_the_target_class(model, photos):
    attack, noise = measure(craft_target(photos[1], photos[2], [model], TargetAttack(eps=32)), [model])
    assert (attack.metric, attack.hits, noise.hits) == ("targeted", 1, 0)


def test_images_already_of_the_target_class_are_counted_apart(model, photos):
    run = craft_target(photos[1], photos[2], [model], PGD(eps=1, steps=1))
    rows = measure(run, [model], torch.stack([photos[2], photos[2], *photos[:2]]))
    assert [(row.hits, row.n, row.already) for row in rows] == [(0, 2, 2)] * 2


def test_sweep_classifies_each_distinct_image_once(model, run, photos):
    counted_model = model.clone_sharing_weights()
    batch_sizes = []
    counted_model.network.register_forward_hook(lambda _, inputs, __: batch_sizes.append(len(inputs[0])))
    entries = [PerturbationUnderTest.from_run(name, run) for name in "ab"]
    config = EvaluationConfig(entries=entries, eps=(0, 4))
    evaluator = Evaluator(config, ModelCache.from_models([counted_model]), TensorDataset(torch.stack(photos[:3])))
    get_last_item(evaluator.iterate_events())
    assert sum(batch_sizes) == 3 * (1 + 2 + 2 * 2)  # clean, noise at two budgets, two runs at two budgets
    assert [row.hits for row in evaluator.get_rows() if row.eps == 0] == [0, 0, 0]


def test_rows_cover_the_same_images_after_any_event(model, run, photos):
    config = EvaluationConfig(entries=[PerturbationUnderTest.from_run("run", run)], defences=["bits"])
    evaluator = Evaluator(config, ModelCache.from_models([model]), TensorDataset(torch.stack(photos[:5]), 2))
    sizes = {frozenset(row.n for row in evaluator.get_rows()) for _ in evaluator.iterate_events()}
    assert sizes == {frozenset(), frozenset([2]), frozenset([4]), frozenset([5])}


@pytest.mark.parametrize("paper_wording", [False, True])
def test_judge_rates_count_affirmed_targets_and_denied_sources(model, photos, paper_wording):
    run = craft_target(photos[1], photos[2], [model], TargetAttack(eps=32))
    cache = ModelCache.from_models([model])
    cache.get_vlm = lambda name: FakeVLM(model, name)
    config = EvaluationConfig(
        entries=[PerturbationUnderTest.from_run("run", run)], judges=["smolvlm", "blip"], paper_wording=paper_wording
    )
    evaluator = Evaluator(config, cache, TensorDataset(photos[1][None]), use_own_sources=True)
    get_last_item(evaluator.iterate_events())
    hits = {(row.model, row.perturbation, row.metric): row.hits for row in evaluator.get_rows() if row.model != "tiny"}
    assert hits == {
        (judge, kind, metric): int(kind == "attack")
        for judge in config.judges
        for kind in ("clean", "attack", "noise")
        for metric in ("source denied", "target affirmed")
    }


def test_only_full_access_on_the_same_weights_is_white_box(model, run, photos):
    half_access_run = craft_universal(model, UniversalAttack(steps=4, access=0.5, recipe="paper"))
    rows = measure({"whole": run, "half": half_access_run}, [model], torch.stack(photos[:3]))
    assert [(row.run, row.method, row.setting, row.white_box) for row in rows] == [
        ("whole", "IntriUAP+ (ours), 20 steps", "white-box", True),
        ("half", "IntriUAP, 4 steps", "semi-white-box, 3 of 7 layers", False),
        ("", "Random noise", "", False),
    ]
    with pytest.warns(UserWarning, match="run is stale"):
        assert measure(run, [replace(model, weights="retrained")], photos[0])[0].setting == "transfer"


@pytest.mark.parametrize(("change", "note"), [({"stop_after": 1}, "stopped early"), ({"rescale": 2}, "rescaled from")])
def test_stopped_or_rescaled_run_is_repeated_as_such(model, photos, change, note):
    runs = [craft_target(photos[1], photos[3], [model], PGD(eps=32, **settings)) for settings in ({}, change)]
    whole, changed = get_attack_rows(measure(runs, [model], photos[1]))
    assert (whole.hits, changed.hits) == (1, 0)
    assert note in changed.method


def test_per_image_runs_are_pooled_only_with_the_same_attack(model, photos):
    attacks = {
        "a": PGD(steps=2),
        "b": PGD(steps=2, seed=1),
        "c": TargetAttack(steps=2),
        "d": PGD(steps=2, stop_after=1),
    }
    runs = {
        name: craft_target(photos[0], photos[index], [model], attack)
        for index, (name, attack) in enumerate(attacks.items(), 1)
    }
    rows = get_attack_rows(measure(runs, [model]))
    assert [(row.run, row.n) for row in rows] == [("a and 1 more", 2), ("c", 1), ("d", 1)]


def test_targets_depend_on_the_seed_and_index_but_not_on_batching(model, image_folder):
    sampler = TargetSampler(DirectoryDataset(image_folder, DistributedContext(model.device)), model)
    classes = sampler.group_classes(None)[""]
    images, drawn = sampler.draw_targets(classes, range(40), [0] * 40, seed=0)
    assert set(drawn) == {1, 2, 3, 4, 5}
    assert torch.equal(sampler.draw_targets(classes, [7], [0], seed=0)[0][0], images[7])
    assert sampler.draw_targets(classes, range(40), [0] * 40, seed=1)[1] != drawn
    assert any(torch.equal(images[0], load_photo(path)) for path in (image_folder / LABELS[drawn[0]]).iterdir())


def test_generator_is_scored_on_known_and_unknown_classes_apart(image_folder, monkeypatch):
    network = TinyNet()
    network.load_state_dict(load_file(FIXTURES / "generator_v2_extractor.safetensors"))
    extractor = Classifier.from_module(network, labels=LABELS)
    checkpoint_path = FIXTURES / "generator_v2.safetensors"
    known_classes = set(load_checkpoint(checkpoint_path).metadata.known_classes)
    calls = []

    def record_call(*arguments, **options):
        calls.append(set(options["target_classes"]))
        return Attack.__call__(*arguments, **options)

    monkeypatch.setattr(TargetAttack, "__call__", record_call)
    rows = measure(
        TargetAttack(steps=0), [extractor], image_folder / "bee", targets=image_folder, generator=str(checkpoint_path)
    )
    assert [call <= known_classes for call in calls] == [True, False]
    assert not calls[1] & known_classes
    known, unknown = get_attack_rows(rows)
    assert (known.target_classes, unknown.target_classes) == ("known", "unknown")
    assert (known.method, known.metric, known.n + known.already) == ("GAKer-guided (ours)", "targeted", 2)


def test_targeted_attack_is_scored_against_each_images_own_target(model, image_folder):
    attack, noise = measure(PGD(eps=32, steps=10), [model], image_folder, targets=image_folder)
    assert attack.metric == "targeted"
    assert attack.hits >= 8
    assert noise.hits <= 2


@given(hwc=st.booleans(), batch=st.booleans(), dtype=st.sampled_from(["int8", "int64", "float16", "float32", ">f8"]))
def test_imported_perturbation_reads_the_same_in_any_layout(tmp_path_factory, hwc, batch, dtype):
    expected = Perturbation.create_noise((8, 12), 10)
    path = tmp_path_factory.mktemp("npy") / "p.npy"
    values = expected.values.numpy().transpose((1, 2, 0) if hwc else (0, 1, 2)) / (1 if "int" in dtype else 255)
    np.save(path, (values[None] if batch else values).astype(dtype))
    assert torch.equal(read_perturbation(path).values, expected.values)
    assert read_perturbation(path).eps == 10


@pytest.mark.parametrize(
    "array",
    [
        np.full((3, 8, 8), 10.0),
        np.ones((3, 8, 3), int),
        np.ones((2, 3, 8, 8), int),
        np.ones((3, 8, 8), "uint8"),
        np.full((3, 8, 8), np.nan),
        np.array([{}]),
    ],
)
def test_ambiguous_imported_perturbation_is_refused(tmp_path, array):
    np.save(tmp_path / "p.npy", array)
    with pytest.raises(FoolscopeError, match=r"p\.npy"):
        read_perturbation(tmp_path / "p.npy")
