"""Adding classifier predictions and distortion metrics to a run, all computed on its 8-bit images."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch

from foolscope.data.images import Shape, UInt8Image, resize_to_fill, to_float_batch
from foolscope.data.samples import load_samples
from foolscope.metadata import Prediction
from foolscope.metrics import compute_linf_distance, compute_psnr, compute_ssim
from foolscope.models.classifier import Classifier
from foolscope.models.layers import ActivationHooks
from foolscope.perturbation import Perturbation
from foolscope.runs.schema import (
    ActivationShift,
    DistortionMetrics,
    ImageRole,
    Run,
    SamplePrediction,
    TopKPrediction,
    TransformResult,
)
from foolscope.transforms import CHANNELS

EMPTY_IMAGE_RESULTS: dict[str, Any] = {
    "verdicts": [],
    "visibility": None,
    "survival": {},
    "layer_moves": [],
    "interview": None,
    "additional_interviews": [],
}
"""The empty value of each `RunMetadata` field that is valid for one source image only."""

# A model's labels for the samples, by the ε of random noise (0 is clean), are the same for every run.
_baseline_labels: WeakKeyDictionary[Classifier, dict[int, list[str]]] = WeakKeyDictionary()


def _predict_individually(model: Classifier, images: Iterable[UInt8Image]) -> list[list[Prediction]]:
    # Batch size 1, as in `classify`: a larger batch may round differently, and minimum-norm margins are thin.
    return [model.predict(image)[0] for image in images]


def add_predictions(run: Run, models: Iterable[Classifier]) -> Run:
    """Return `run` with the missing top-5 predictions of `models`.

    The run's first model classifies all of its images; other models, the source and the adversarial image.
    """
    record = run.record
    verdicts = list(record.verdicts)

    @cache  # a large image is resized once for all models
    def get_resized_image(role: ImageRole, shape: Shape) -> UInt8Image:
        return resize_to_fill(run.picture(role), shape)

    for model in models:
        scored_roles = {verdict.picture for verdict in verdicts if verdict.model == model.name}
        missing_roles = [
            role
            for role in run.picture_names
            if role not in scored_roles and (model.name == record.model or role in ("source", "adversarial"))
        ]
        predictions = _predict_individually(
            model.with_text_class(record.attack.target_name),
            (get_resized_image(role, model.shape) for role in missing_roles),
        )
        verdicts += [
            TopKPrediction(model=model.name, picture=role, top=top)
            for role, top in zip(missing_roles, predictions, strict=True)
        ]
    return run.with_record(verdicts=verdicts)


def refresh_predictions(run: Run, models: Sequence[Classifier]) -> Run:
    """Return `run` with the predictions of `models` computed afresh, since run.json does not record their weights."""
    names = {model.name for model in models}
    verdicts = [verdict for verdict in run.record.verdicts if verdict.model not in names]
    return add_predictions(run.with_record(verdicts=verdicts), models)


def replace_source(run: Run, image: UInt8Image) -> Run:
    """Return a universal `run` on another uint8 `image`, (3, H, W), without the results for its previous one."""
    return replace(run, source=image).with_record(**EMPTY_IMAGE_RESULTS)


def add_distortion_metrics(run: Run, model: Classifier) -> Run:
    """Return `run` with its L∞ distance, PSNR and SSIM, and with `model`'s labels after each posting channel.

    A universal run also gets the relative shift of each layer's input. A run without a source is returned unchanged.
    """
    if run.source is None:
        return run
    images = run.source, run.perturbation.apply(run.source)
    distortion = DistortionMetrics(
        largest=compute_linf_distance(*images), psnr=compute_psnr(*images), ssim=compute_ssim(*images)
    )
    extended_model = model.with_text_class(run.record.attack.target_name)
    channel_results = {}
    for name, channel in CHANNELS.items():
        transformed_images = (channel.apply(image, model.shape) for image in images)
        clean, adversarial = _predict_individually(extended_model, transformed_images)
        channel_results[name] = TransformResult(clean=clean[0], adversarial=adversarial[0])
    shifts = compute_activation_shifts(model, run.source, run.perturbation) if run.record.attack.universal else []
    return run.with_record(visibility=distortion, survival=channel_results, layer_moves=shifts)


def compute_activation_shifts(
    model: Classifier, image: UInt8Image, perturbation: Perturbation
) -> list[ActivationShift]:
    """Return ‖δ‖ / ‖x‖ at the input of each of `model.layers` on one uint8 `image`, beside noise of equal size."""
    images = image, perturbation.apply(image), perturbation.shuffle_values().apply(image)
    batch = to_float_batch(torch.stack([resize_to_fill(variant, model.shape) for variant in images]), model.device)
    clone = model.clone_sharing_weights()
    hooks = ActivationHooks(clone, clone.network, [layer.name for layer in model.layers])
    with torch.no_grad():
        activations = [layer_input.reshape(len(images), -1) for layer_input in hooks(batch)]
    shifts = torch.stack([(rows[1:] - rows[0]).norm(dim=1) / rows[0].norm().clamp_min(1e-6) for rows in activations])
    return [ActivationShift(attack=round(attack, 4), noise=round(noise, 4)) for attack, noise in shifts.tolist()]


def reuse_baselines(model: Classifier, stored_run: Run) -> None:
    """Cache the samples' clean and noisy labels from `stored_run`, if it was scored on `model`'s weights."""
    record = stored_run.record
    has_same_samples = [prediction.sample for prediction in record.gallery] == list(load_samples())
    if record.models[record.model] == model.weights and has_same_samples:
        labels_by_eps = {
            0: [prediction.clean for prediction in record.gallery],
            record.eps: [prediction.noisy for prediction in record.gallery],
        }
        _baseline_labels.setdefault(model, labels_by_eps)


def add_sample_predictions(run: Run, model: Classifier) -> Run:
    """Return a universal `run` with `model`'s label for each sample image: clean, perturbed, and with random noise."""
    images = torch.stack(list(load_samples().values()))
    extended_model = model.with_text_class(run.record.attack.target_name)

    def predict_labels(perturbation: Perturbation) -> list[str]:
        indices = extended_model.compute_logits(perturbation.apply(images)).argmax(1)
        return [extended_model.labels[index] for index in indices.tolist()]

    baselines = _baseline_labels.setdefault(extended_model, {})
    for eps in {0, run.record.eps} - baselines.keys():
        baselines[eps] = predict_labels(Perturbation.create_noise(model.shape, eps))
    rows = zip(load_samples(), baselines[0], predict_labels(run.perturbation), baselines[run.record.eps], strict=True)
    gallery = [
        SamplePrediction(sample=sample, clean=clean, attacked=attacked, noisy=noisy)
        for sample, clean, attacked, noisy in rows
    ]
    return run.with_record(gallery=gallery)
