"""Every attack, the trainer, a vision-language model and the audit, briefly, on one device."""

import copy
import warnings
from functools import partial
from unittest.mock import patch

import torch
from tiny_models import LABELS, TinyNet, create_tiny_vlm

from foolscope import (
    FGSM,
    PGD,
    Classifier,
    TargetAttack,
    UniversalAttack,
    audit,
    craft_target,
    craft_universal,
    measure,
)
from foolscope.attacks.gaker.guided import GuidedArchitecture
from foolscope.attacks.gaker.one_pass import OnePassArchitecture
from foolscope.attacks.gaker.patch_unet import PatchUNetArchitecture
from foolscope.data.samples import load_full_size_sample, load_samples
from foolscope.runs.scoring import add_distortion_metrics, add_sample_predictions, replace_source
from foolscope.training.config import PRESETS, TrainingConfig
from foolscope.training.trainer import train_generator
from foolscope.utils.progress import get_last_item
from foolscope.vlm.transformers import TransformersVLM

ARCHITECTURES = {
    "guided": GuidedArchitecture(channels=8),
    "paper": OnePassArchitecture(channels=8),
    "plus": PatchUNetArchitecture(widths=(8, 8, 8), embedding=8),
}


def exercise_everything(device, image_directory, output_directory):
    torch.manual_seed(0)
    network = TinyNet()
    cpu_model = Classifier.from_module(network, labels=LABELS, name="tiny", size=64)
    model = Classifier("tiny", copy.deepcopy(network).to(device), cpu_model.labels, cpu_model.weights, cpu_model.shape)
    source = load_full_size_sample("bee")
    target = load_samples()["crab"]

    for settings in ({}, {"recipe": "paper"}, {"access": 0.5}, {"aim": "transfer"}, {"target": "crab"}):
        run = craft_universal(model, UniversalAttack(steps=3, **settings))
    run = add_sample_predictions(add_distortion_metrics(replace_source(run, source), model), model)
    assert run.record.gallery == add_sample_predictions(run, cpu_model).record.gallery
    expected_rows = measure(run, [cpu_model], image_directory, defences=["all"])
    assert measure(run, [model], image_directory, defences=["all"]) == expected_rows

    for preset, architecture in ARCHITECTURES.items():
        recipe = PRESETS[preset].model_copy(update={"architecture": architecture, "samples": 4, "batch": 2, "known": 3})
        config = TrainingConfig(
            folder=image_directory, sources=image_directory, extractor="tiny", preset=preset, recipe=recipe
        )
        get_last_item(train_generator(config, model, output_directory / preset))
        craft_target(source, target, [model], TargetAttack(steps=2), generator=str(output_directory / preset))

    language_model, processor = create_tiny_vlm("llava")
    judge = TransformersVLM("tiny judge", language_model.to(device), processor, "random")
    assert 0 < judge.p_yes(source, ["Is there any dog?"])[0] < 1
    judge.describe(source)
    attacks = [FGSM(), PGD(steps=2), *(TargetAttack(aim=aim, steps=3) for aim in ("invisible", "shareable"))]
    runs = [craft_target(source, target, [model], attack) for attack in attacks]
    runs.append(craft_target(source, target, [model], TargetAttack(steps=2), judge=judge))
    for run in runs:
        assert run.record.top("adversarial")[0].label == cpu_model.predict(run.pictures["adversarial"])[0][0].label

    images = target[None].to(device) / 255
    assert PGD(steps=2)(model.network, images).device == images.device

    with (
        patch("foolscope.evaluation.audit.auditor.UniversalAttack", partial(UniversalAttack, steps=2)),
        warnings.catch_warnings(action="ignore"),
    ):
        assert audit(model, image_directory, [8]).worst.n == 12
