"""Algorithm 1 of the IntriUAP paper, with the details that its authors give in their supplement and code."""

from collections.abc import Generator, Iterator, Sequence

import torch

from foolscope.attacks.intriuap.priors import generate_prior
from foolscope.attacks.intriuap.singular import get_top_singular_pair
from foolscope.attacks.optim.adam import BoundedAdam
from foolscope.constants import Directions, Effort, Prior
from foolscope.models.classifier import Classifier
from foolscope.models.layers import ActivationHooks, Layer
from foolscope.perturbation import Perturbation
from foolscope.utils.devices import mixed_precision
from foolscope.utils.progress import ProgressEvent

CURVE_TITLE = "Alignment, Eq. 5"
# "best" is the authors' 1,000 epochs of one step for each of two priors.
STEP_COUNTS: dict[Effort, int] = {"live": 112, "best": 2000}
# The authors use two range priors. With only two noise images, ξ overfits them.
_PRIOR_COUNTS: dict[Prior, int] = {"range": 2, "gaussian": 32, "uniform": 32}
# In units of ε: the authors' 0.8 (VGG) and 0.5 (ResNet), in [0, 1] pixels, at their ε of 10.
_LEARNING_RATE = 0.8 * 255 / 10
_BATCH_NORM_LEARNING_RATE = 0.5 * 255 / 10
_DECAY_FACTOR = 0.7
_DECAY_INTERVAL = 100
_MIN_DECAY_COUNT = 10  # shortens the interval in runs of under 1,000 steps
_ACTIVATION_WEIGHT = 10  # of the authors' term for ResNets, relative to Eq. 5


def maximize_alignment(
    model: Classifier,
    layers: Sequence[Layer],
    *,
    eps: int,
    step_count: int,
    prior: Prior,
    directions: Directions,
    rng: torch.Generator,
) -> Iterator[ProgressEvent]:
    """Maximize Σₖ |⟨δₖ, vₖ⟩| (Eq. 5) with Adam and step decay, and yield the perturbation ξ after each step.

    δₖ is the change that ξ causes in layer k's input. On a ResNet, Σ log ‖xₖ‖ over the inputs of its residual blocks
    is maximized too.

    Args:
        model: The victim classifier.
        layers: The visible prefix of `model.layers`. Later layers are never run.
        eps: The L∞ bound on ξ, in 0-255 units.
        step_count: The number of Adam steps, each on one prior image.
        prior: The distribution of the images that ξ is added to.
        directions: Whether vₖ is layer k's top right singular vector or a random unit vector.
        rng: A CPU generator, the only source of randomness.
    """
    normalized_delta = torch.empty(1, 3, *model.shape).uniform_(-1, 1, generator=rng).to(model.device)  # ξ / ε
    vectors = yield from _compute_directions(layers, directions, model.device, rng)
    surrogate = model.cast_weights(layers)
    get_layer_inputs = ActivationHooks(surrogate, surrogate.network, [layer.name for layer in layers])

    def compute_loss_terms(image: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | int]:
        """Return ⟨xₖ, vₖ⟩ for each layer, and Σ log ‖xₖ‖ over the residual blocks."""
        with mixed_precision(model.device):
            layer_inputs = get_layer_inputs(image)
        projections = torch.stack([(x * v).sum() for x, v in zip(layer_inputs, vectors, strict=True)])
        block_inputs = [x for x, layer in zip(layer_inputs, layers, strict=True) if layer.opens_block]
        return projections, sum(x.float().norm().clamp_min(1e-12).log() for x in block_inputs)

    prior_images = generate_prior(prior, _PRIOR_COUNTS[prior], model.shape, rng).to(model.device).split(1)
    # ⟨δₖ, vₖ⟩ = ⟨xₖ + δₖ, vₖ⟩ − ⟨xₖ, vₖ⟩, and the second term is constant.
    clean_projections = [compute_loss_terms(image)[0] for image in prior_images]
    optimizer = BoundedAdam(normalized_delta.requires_grad_())
    has_batch_norm = any(layer.kind == "batch norm" for layer in layers)
    initial_learning_rate = _BATCH_NORM_LEARNING_RATE if has_batch_norm else _LEARNING_RATE
    decay_interval = min(_DECAY_INTERVAL, max(1, step_count // _MIN_DECAY_COUNT))
    for step in range(step_count):
        prior_index = step % len(prior_images)
        image = (prior_images[prior_index] + normalized_delta * (eps / 255)).clamp(0, 1)
        projections, log_activation = compute_loss_terms(image)
        alignment = (projections - clean_projections[prior_index]).abs()
        loss = -alignment.sum() - _ACTIVATION_WEIGHT * log_activation
        learning_rate = initial_learning_rate * _DECAY_FACTOR ** (step // decay_interval)
        optimizer.step(torch.autograd.grad(loss, normalized_delta)[0], learning_rate)
        alignment = alignment.detach()
        perturbation = Perturbation.from_unit(normalized_delta, eps)
        yield ProgressEvent("Crafting", step + 1, step_count, alignment.sum(), perturbation, alignment=alignment)


def _compute_directions(
    layers: Sequence[Layer], directions: Directions, device: torch.device, rng: torch.Generator
) -> Generator[ProgressEvent, None, list[torch.Tensor]]:
    """Return each layer's unit vector vₖ, in the memory format of that layer's input."""
    vectors: list[torch.Tensor] = []
    for layer in layers:
        yield ProgressEvent("Singular vectors", len(vectors), len(layers))
        if directions == "singular":
            vector = get_top_singular_pair(layer).vector
        else:
            vector = torch.randn(layer.input_shape, generator=rng)
        vector = (vector / vector.norm()).to(device)
        vectors.append(vector.contiguous(memory_format=torch.channels_last) if vector.dim() == 4 else vector)
    return vectors
