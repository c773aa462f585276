"""IntriUAP+ (ours): data-free like the paper's method, and likewise limited to the visible layers.

It optimizes a small tile on synthetic backgrounds of increasing contrast, and repeats it over the image.
Where Eq. 5 follows each layer's top singular direction, the "activation" objective maximizes one deep visible
layer's activations in all directions. With full access, the "logit" objective maximizes one class's logit.
"""

import math
import random
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from foolscope.attacks.intriuap.priors import generate_backgrounds, generate_bandpass_noise
from foolscope.attacks.intriuap.schedules import Schedule, Stage
from foolscope.attacks.optim.adam import BoundedAdam
from foolscope.attacks.optim.augmentation import apply_affine
from foolscope.data.images import Shape
from foolscope.models.classifier import Classifier
from foolscope.models.features import compute_cosine_distance
from foolscope.models.gradients import compute_log_odds, create_soft_relu_swap, normalize_l2, swap_modules
from foolscope.models.layers import ActivationHooks, Layer
from foolscope.perturbation import Perturbation
from foolscope.utils.devices import mixed_precision
from foolscope.utils.progress import ProgressEvent

TensorFunction = Callable[[torch.Tensor], torch.Tensor]

CURVE_TITLE = "How far the deepest visible layer turns"
_CURVE_POINT_COUNT = 20
_ADAM_BETAS = (0.8, 0.99)
_INITIAL_AMPLITUDE = 0.2  # in units of ε


@dataclass(frozen=True)
class _HalvingRound:
    candidate_count: int
    step_count: int


_HALVING_ROUNDS = (_HalvingRound(20, 8), _HalvingRound(6, 12), _HalvingRound(2, 16))
# Successive halving only ranks the classes, so it uses a high learning rate and low-contrast backgrounds.
_HALVING_LEARNING_RATE = 0.3
_HALVING_CONTRAST = (0.05, 0.35)
_HALVING_NON_TARGET_WEIGHT = 0.25
_MAX_UNTILED_CANDIDATES = 6  # a whole image takes five times the memory of a tile


def craft_tile(
    model: Classifier, layers: Sequence[Layer], *, eps: int, schedule: Schedule, rng: torch.Generator
) -> Iterator[ProgressEvent]:
    """Optimize a periodic universal perturbation, and yield it after each step.

    Args:
        model: The victim classifier.
        layers: The visible prefix of `model.layers`. Later layers are never run.
        eps: The L∞ bound, in 0-255 units.
        schedule: The stages to run, from `choose_schedule`.
        rng: A CPU generator, the only source of randomness.
    """
    first_stage = schedule.stages[0]
    tile_size = first_stage.tile_size
    affine_rng = random.Random(rng.initial_seed())
    tile = torch.empty(1, 3, tile_size, tile_size).uniform_(-_INITIAL_AMPLITUDE, _INITIAL_AMPLITUDE, generator=rng)
    tile = tile.to(model.device)  # in units of ε
    yield ProgressEvent("Starting", 0, 1)
    fused_model = model.fuse_batch_norms(layers).cast_weights(layers)
    class_index = torch.tensor([schedule.class_index or 0], device=model.device)
    if first_stage.objective == "logit" and schedule.class_index is None:
        surrogate = _clone_with_soft_relu(fused_model, layers)
        tile, class_index = yield from _select_class_by_halving(surrogate, tile_size, eps, rng)

    completed_steps = 0
    total_steps = sum(stage.step_count for stage in schedule.stages)
    metric_interval = math.ceil(total_steps / _CURVE_POINT_COUNT)
    compute_metric = _create_cosine_metric(
        fused_model.clone_sharing_weights(), layers, model.convolutional, tile_size, eps
    )
    for stage in schedule.stages:
        surrogate = _clone_with_soft_relu(fused_model, layers, stage.gate_width)
        if stage.objective == "logit":
            objective = partial(_compute_class_score, surrogate, class_index, stage.non_target_weight)
        else:
            extract = _create_activation_extractor(surrogate, layers[: schedule.layer_count], model.convolutional)
            objective = partial(_compute_activation_score, extract)
        tile = _repeat_tiles(tile.detach(), (stage.tile_size, stage.tile_size)).clone().requires_grad_()
        optimizer = BoundedAdam(tile, _ADAM_BETAS)
        for step in range(stage.step_count):
            contrast = stage.get_contrast(step)
            backgrounds = generate_backgrounds(stage.batch_size, stage.tile_size, contrast, rng, model.device)
            images = _add_tiles(backgrounds, _augment_tile(tile, stage, rng, affine_rng), eps)
            _take_ascent_step(objective, images, optimizer, stage.get_learning_rate(step))
            metric_is_due = completed_steps % metric_interval == 0 or completed_steps + 1 == total_steps
            completed_steps += 1
            metric = compute_metric(tile) if metric_is_due else None
            yield ProgressEvent("Crafting", completed_steps, total_steps, metric, _to_perturbation(tile, model, eps))


def _augment_tile(tile: torch.Tensor, stage: Stage, rng: torch.Generator, affine_rng: random.Random) -> torch.Tensor:
    """Roll `tile` randomly; with `stage.affine`, return one random affine transform of it for each background."""
    offsets = torch.randint(stage.tile_size, (2,), generator=rng) * stage.shift_stride
    rolled_tile = tile.roll(offsets.tolist(), (2, 3))
    if stage.affine is None:
        return rolled_tile
    repeat_count = 3  # so that a zoomed-out or rotated sampling grid stays within the pattern
    pattern = rolled_tile.repeat(1, 1, repeat_count, repeat_count)
    matrices = [stage.affine.sample_matrix(affine_rng) / repeat_count for _ in range(stage.batch_size)]
    return torch.cat([apply_affine(matrix, pattern, (stage.tile_size, stage.tile_size)) for matrix in matrices])


def _clone_with_soft_relu(model: Classifier, layers: Sequence[Layer], gate_width: float = 1) -> Classifier:
    clone = model.clone_sharing_weights()
    swap_modules(clone.network, create_soft_relu_swap(layers, gate_width))
    return clone


def _repeat_tiles(tiles: torch.Tensor, shape: Shape) -> torch.Tensor:
    repeat_count = math.ceil(max(shape) / tiles.shape[-1])
    return tiles.repeat(1, 1, repeat_count, repeat_count)[..., : shape[0], : shape[1]]


def _add_tiles(backgrounds: torch.Tensor, tiles: torch.Tensor, eps: int) -> torch.Tensor:
    """Broadcast one tile over many backgrounds, or many tiles over one. `tiles` is in units of ε."""
    return (backgrounds + tiles * (eps / 255)).clamp(0, 1)


def _to_perturbation(tile: torch.Tensor, model: Classifier, eps: int) -> Perturbation:
    return Perturbation.from_unit(_repeat_tiles(tile.detach(), model.shape), eps)


def _compute_cropped_logits(model: Classifier, images: torch.Tensor) -> torch.Tensor:
    """A square tile can exceed a non-square `model.shape` along one axis."""
    return model.forward_without_resize(images[..., : model.shape[0], : model.shape[1]])


def _take_ascent_step(
    objective: TensorFunction, images: torch.Tensor, optimizer: BoundedAdam, learning_rate: float
) -> torch.Tensor:
    """Update the tiles that `images` was computed from, and return each image's score before the update."""
    with mixed_precision(images.device):
        scores = objective(images).float()
    image_gradients = torch.autograd.grad(-scores.sum(), images)[0]
    # Normalizing per image gives every background the same weight.
    tile_gradient = torch.autograd.grad(images, optimizer.normalized_delta, normalize_l2(image_gradients))[0]
    optimizer.step(tile_gradient, learning_rate)
    return scores.detach()


def _compute_class_score(
    model: Classifier, class_indices: torch.Tensor, non_target_weight: float, images: torch.Tensor
) -> torch.Tensor:
    logits = _compute_cropped_logits(model, images)
    return compute_log_odds(logits, class_indices.expand(len(images)), non_target_weight)


def _create_activation_extractor(model: Classifier, layers: Sequence[Layer], convolutional: bool) -> TensorFunction:
    """Return a function from images to relu(Wₖ xₖ) of the last feature map in `layers`, averaged over positions."""
    spatial_layers = [layer for layer in layers if layer.spatial] if convolutional else []
    layer = (spatial_layers or layers)[-1]
    hooks = ActivationHooks(partial(_compute_cropped_logits, model), model.network, [layer.name], outputs=True)

    def extract_activations(images: torch.Tensor) -> torch.Tensor:
        activations = hooks(images)[0].relu()
        return activations.mean((2, 3)) if spatial_layers else activations.flatten(1)

    return extract_activations


def _compute_activation_score(extract_activations: TensorFunction, images: torch.Tensor) -> torch.Tensor:
    return (extract_activations(images).norm(dim=1) + 1e-6).log()


def _create_cosine_metric(
    model: Classifier, layers: Sequence[Layer], convolutional: bool, tile_size: int, eps: int
) -> TensorFunction:
    """Return a function from a tile to the cosine distance between clean and perturbed activations.

    It uses two fixed backgrounds, because the training objective falls whenever the contrast increases.
    """
    hidden_layers = layers if convolutional else layers[:-1] or layers  # never the logits
    extract_activations = _create_activation_extractor(model, hidden_layers, convolutional)
    backgrounds = generate_backgrounds(2, tile_size, 1, torch.Generator().manual_seed(0), model.device)

    def compute_activations(images: torch.Tensor) -> torch.Tensor:
        with torch.no_grad(), mixed_precision(model.device):
            return extract_activations(images).float()

    clean_activations = compute_activations(backgrounds)

    def compute_metric(tile: torch.Tensor) -> torch.Tensor:
        images = _add_tiles(backgrounds, _repeat_tiles(tile.detach(), (tile_size, tile_size)), eps)
        return compute_cosine_distance(compute_activations(images), clean_activations).mean()

    return compute_metric


def _rank_classes_on_noise(model: Classifier, tile_size: int, rng: torch.Generator) -> torch.Tensor:
    """Return class indices by decreasing mean logit on backgrounds with band-pass noise of amplitude 10 / 255."""
    backgrounds = generate_backgrounds(16, tile_size, 0.4, rng, model.device)
    noise = generate_bandpass_noise(len(backgrounds), tile_size, rng).to(model.device)
    with mixed_precision(model.device):
        logits = _compute_cropped_logits(model, _add_tiles(backgrounds, noise, eps=10))
    return logits.float().mean(0).argsort(descending=True)


def _select_class_by_halving(
    model: Classifier, tile_size: int, eps: int, rng: torch.Generator
) -> Generator[ProgressEvent, None, tuple[torch.Tensor, torch.Tensor]]:
    """Find by successive halving the class whose logit a tile raises most; return that tile and the class index."""
    class_indices = _rank_classes_on_noise(model, tile_size, rng)[: _HALVING_ROUNDS[0].candidate_count]
    if tile_size >= max(model.shape):
        class_indices = class_indices[:_MAX_UNTILED_CANDIDATES]
    tiles = torch.zeros(len(class_indices), 3, tile_size, tile_size, device=model.device)
    completed_steps = 0
    total_steps = sum(halving_round.step_count for halving_round in _HALVING_ROUNDS)
    initial_contrast, final_contrast = _HALVING_CONTRAST
    for halving_round in _HALVING_ROUNDS:
        class_indices = class_indices[: halving_round.candidate_count]
        tiles = tiles[: halving_round.candidate_count].detach().clone().requires_grad_()
        optimizer = BoundedAdam(tiles, _ADAM_BETAS)
        objective = partial(_compute_class_score, model, class_indices, _HALVING_NON_TARGET_WEIGHT)
        score_ema = torch.zeros(len(class_indices), device=model.device)
        for _ in range(halving_round.step_count):
            contrast = initial_contrast + (final_contrast - initial_contrast) * completed_steps / total_steps
            images = _add_tiles(generate_backgrounds(1, tile_size, contrast, rng, model.device), tiles, eps)
            score_ema = score_ema / 2 + _take_ascent_step(objective, images, optimizer, _HALVING_LEARNING_RATE)
            completed_steps += 1
            perturbation = _to_perturbation(tiles[score_ema.argmax()[None]], model, eps)
            yield ProgressEvent("Choosing a class", completed_steps, total_steps, None, perturbation)
        ranking = score_ema.argsort(descending=True)
        class_indices = class_indices[ranking]
        tiles = tiles[ranking]
    return tiles[:1], class_indices[:1]
