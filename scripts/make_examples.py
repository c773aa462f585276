"""Remake what ships in checkpoints/, except the generators and the prototypes.

    python scripts/make_examples.py PHOTOS [PATTERN ...] [--rescore]

Each universal run's rates are measured on PHOTOS. A pattern such as "target_*" selects examples. An any-target run's
rates come from `benchmarks/target.py`'s newest rows for its case, so run that first, with both judges.
"""

import argparse
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import cache, partial
from itertools import product
from pathlib import Path

import torch
from safetensors.torch import save

from foolscope import Perturbation, Run, TargetAttack, UniversalAttack, craft_target, craft_universal, load_photo
from foolscope.attacks.intriuap.singular import get_top_singular_pair
from foolscope.constants import DEFAULT_SURROGATES
from foolscope.criteria import is_adversarial, is_affirmative, is_eligible
from foolscope.data.class_names import get_imagenet_labels
from foolscope.data.files import list_image_files
from foolscope.data.images import encode_data_url, encode_png
from foolscope.data.samples import load_full_size_sample, load_samples
from foolscope.evaluation.config import EvaluationConfig, PerturbationUnderTest
from foolscope.evaluation.datasets import TensorDataset
from foolscope.evaluation.evaluator import Evaluator
from foolscope.models.encoders import load_encoder
from foolscope.models.registry import MODELS
from foolscope.models.screening import compute_screened_logits
from foolscope.models.zero_shot import create_text_embedder
from foolscope.runs.examples import load_example
from foolscope.runs.io import encode_run_zip
from foolscope.runs.model_cache import ModelCache
from foolscope.runs.schema import BenchmarkResult, VQABenchmark
from foolscope.runs.scoring import add_distortion_metrics, add_predictions, add_sample_predictions, replace_source
from foolscope.runs.vqa import add_vqa_results
from foolscope.ui.attack_tab import OPENING_EXAMPLES, OTHER_MODELS
from foolscope.ui.evaluation_tab import STORED_STRESS, SWEEP_EPS
from foolscope.utils.devices import choose_device, mixed_precision
from foolscope.utils.paths import CHECKPOINTS, write_atomically
from foolscope.utils.progress import get_last_item
from foolscope.vlm.nouns import Label, get_plain_noun
from foolscope.vlm.prompts import build_questions

JUDGES = ("smolvlm", "blip")
UNIVERSAL_SAMPLE = "rocket"  # the one sample on which the opening pattern changes an answer of SmolVLM
VQA_IMAGE_STRIDE = 10  # the judges are slow, so they see every tenth image of PHOTOS
TARGET_RESULTS = Path(__file__).parents[1] / "benchmarks/results/target.jsonl"
models = ModelCache(choose_device())


@dataclass(frozen=True)
class TargetExample:
    attack: TargetAttack
    surrogates: tuple[str, ...] = ("resnet50",)
    generator: str | None = None
    benchmark_case: str = ""
    source: str = "dog"
    target: str = "koala"


@cache
def load_benchmark_images() -> torch.Tensor:
    return torch.stack([load_photo(path) for path in list_image_files(arguments.photos)])


@cache
def classify_noisy_images(victim: str, eps: int) -> torch.Tensor:
    model = models.get_classifier(victim)
    noisy_images = Perturbation.create_noise(model.shape, eps).apply(load_benchmark_images())
    return compute_screened_logits(model, noisy_images).argmax(1)


def measure_fooling(run: Run) -> BenchmarkResult:
    victim = run.record.model
    target = run.record.attack.target.class_id if run.record.attack.target else None
    clean = classify_noisy_images(victim, 0)
    adversarial_images = run.perturbation.apply(load_benchmark_images())
    attacked = compute_screened_logits(models.get_classifier(victim), adversarial_images).argmax(1)
    return BenchmarkResult(
        hits=int(is_adversarial(attacked, clean, target).sum()),
        noise_hits=int(is_adversarial(classify_noisy_images(victim, run.record.eps), clean, target).sum()),
        n=int(is_eligible(clean, target).sum()),
    )


def measure_denials(run: Run, judge_name: str) -> VQABenchmark:
    """Count how often the judge denies the class that the victim sees in the clean image."""
    judge = models.get_vlm(judge_name)
    images = load_benchmark_images()[::VQA_IMAGE_STRIDE]
    hits = clean_hits = 0
    for image, (top, *_) in zip(images, models.get_classifier(run.record.model).predict(images), strict=True):
        questions = build_questions(get_plain_noun(Label(top.label, top.class_id)))
        clean_hits += not is_affirmative(judge.p_yes(image, questions)[0])
        hits += not is_affirmative(judge.p_yes(run.perturbation.apply(image), questions)[0])
    return VQABenchmark(judge=judge_name, hits=hits, clean_hits=clean_hits, n=len(images))


def read_affirmations(case: str, judge_name: str) -> VQABenchmark:
    """Read the benchmark's counts on the full-size samples, which are what the page attacks."""
    column = f"{judge_name} affirms"
    rows = [json.loads(line) for line in TARGET_RESULTS.read_text("utf-8").splitlines()]
    rows = [row for row in rows if row["sources"] == "samples" and column in row["outcomes"]]
    attacked = {row["pair"]: row["outcomes"][column] for row in rows if row["case"] == case}
    clean = {row["pair"]: row["outcomes"][column] for row in rows if row["case"] == "clean"}
    clean_hits = sum(clean[pair] for pair in attacked)
    return VQABenchmark(judge=judge_name, hits=sum(attacked.values()), clean_hits=clean_hits, n=len(attacked))


def store_run(name: str, run: Run) -> None:
    run = add_predictions(run, map(models.get_classifier, OTHER_MODELS))
    for judge_name in JUDGES:
        run = add_vqa_results(run, models.get_vlm(judge_name))
    write_atomically(CHECKPOINTS / "runs" / f"{name}.zip", encode_run_zip(run))


def make_universal_example(victim: str, attack: UniversalAttack, name: str) -> None:
    model = models.get_classifier(victim)
    if arguments.rescore:
        run = load_example(name)
    else:
        run = craft_universal(model, attack)
        run = add_sample_predictions(run, model).with_record(measured=measure_fooling(run))
    run = add_predictions(replace_source(run, load_samples()[UNIVERSAL_SAMPLE]), [model])
    run = add_distortion_metrics(run, model)
    if name in OPENING_EXAMPLES.values():
        run = run.with_record(vqa_benchmarks=[measure_denials(run, judge_name) for judge_name in JUDGES])
    store_run(name, run if attack.access == 1 else replace(run, frames=()))  # frames would double its size


def make_target_example(example: TargetExample, name: str) -> None:
    source = load_full_size_sample(example.source)
    surrogates = [models.get_classifier(surrogate) for surrogate in example.surrogates]
    run = craft_target(source, load_samples()[example.target], surrogates, example.attack, generator=example.generator)
    if example.benchmark_case:
        run = run.with_record(vqa_benchmarks=[read_affirmations(example.benchmark_case, judge) for judge in JUDGES])
    store_run(name, replace(run, frames=run.frames[::2]))


def make_stress_report(_name: str) -> None:
    """The page's stored stress test, which is `foolscope evaluate --defence all --sweep-eps ...` on the samples."""
    config = EvaluationConfig(
        entries=[PerturbationUnderTest.from_run("Stored run", load_example(STORED_STRESS))],
        models=OTHER_MODELS[1:3],
        defences=["all"],
        eps=SWEEP_EPS,
    )
    evaluator = Evaluator(config, models, TensorDataset(torch.stack(list(load_samples().values()))))
    get_last_item(evaluator.iterate_events())
    rows = [row.as_dict() for row in evaluator.get_rows()]
    write_atomically(CHECKPOINTS / "stress.json", json.dumps(rows, indent=1).encode())


def make_prompt_embeddings(_name: str) -> None:
    spec = MODELS["siglip_b_16"]
    with mixed_precision(torch.device("cpu")):
        embeddings = create_text_embedder(load_encoder(spec), spec)(get_imagenet_labels())
    write_atomically(CHECKPOINTS / "prompts" / f"{spec.revision}.safetensors", save({"embeddings": embeddings.half()}))


def make_singular_vectors(_name: str, side: int = 14) -> None:
    layers = []
    for layer in models.get_classifier("vgg16").layers:
        pair = get_top_singular_pair(layer)
        vector = pair.vector[0].cpu()
        if layer.spatial:
            channels = vector.flatten(1).norm(dim=1).topk(3).indices.sort().values
            start = (vector.shape[-1] - side) // 2
            patch = vector[channels, start : start + side, start : start + side]
        else:
            patch = vector.flatten()[: side**2].view(side, side).expand(3, -1, -1)
        png = encode_png((128 + 127 * patch / patch.abs().max()).to(torch.uint8))
        layers.append({"kind": layer.kind, "value": round(pair.value, 3), "picture": encode_data_url(png)})
    write_atomically(CHECKPOINTS / "singular_vgg16.json", json.dumps(layers, indent=1).encode())


def list_examples() -> dict[str, Callable[[str], None]]:
    """Map each example's name to the function that makes it, in order of dependency."""
    universal = {
        "universal_vgg16_random": ("vgg16", UniversalAttack(recipe="paper", directions="random")),
        "universal_vgg16_transfer": ("vgg16", UniversalAttack(aim="transfer")),
        "universal_resnet50_toaster": ("resnet50", UniversalAttack(target="toaster", eps=16)),
    }
    recipes = {"": UniversalAttack(), "_paper": UniversalAttack(recipe="paper")}
    accesses = {"": 1.0, "_75": 0.75, "_50": 0.5, "_25": 0.25}
    for victim, recipe, access in product(OTHER_MODELS[:3], recipes, accesses):
        universal[f"universal_{victim}{recipe}{access}"] = victim, replace(recipes[recipe], access=accesses[access])
    targeted = {
        "target_dog_to_koala": TargetExample(TargetAttack(), DEFAULT_SURROGATES, benchmark_case="default"),
        "target_dog_to_koala_resnet50": TargetExample(TargetAttack(), benchmark_case="resnet50"),
        "target_dog_to_koala_invisible": TargetExample(TargetAttack(aim="invisible")),
        "target_dog_to_koala_shareable": TargetExample(TargetAttack(aim="shareable")),
        "target_coffee_to_jaguar": TargetExample(
            TargetAttack(), DEFAULT_SURROGATES, benchmark_case="default", source="coffee", target="jaguar"
        ),
    }
    return {
        "prompts": make_prompt_embeddings,
        "singular": make_singular_vectors,
        **{name: partial(make_universal_example, *settings) for name, settings in universal.items()},
        **{name: partial(make_target_example, example) for name, example in targeted.items()},
        "stress": make_stress_report,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--rescore", action="store_true", help="keep universal perturbations and their fooling rates")
    arguments = parser.parse_args()
    for example_name, make_example in list_examples().items():
        if any(fnmatch(example_name, pattern) for pattern in arguments.patterns):
            print(example_name, flush=True)
            make_example(example_name)
