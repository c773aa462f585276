"""Our recipe for training a one-pass generator in minutes: images, augmentation and losses all stay on the device."""

import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from foolscope.attacks.gaker.patch_unet import PatchUNetGenerator, TargetLayout
from foolscope.data.loader import load_image_batches
from foolscope.errors import require
from foolscope.models.classifier import Classifier
from foolscope.models.features import FeatureExtractor, FeatureOutput, compute_cosine_distance
from foolscope.models.gradients import compute_log_odds, create_soft_relu_swap, normalize_l2
from foolscope.training import augmentation
from foolscope.training.config import OnePassLoss, TrainingConfig
from foolscope.training.dataset import TargetSplit
from foolscope.utils.devices import mixed_precision
from foolscope.utils.distributed import DistributedContext

MAX_SOURCE_IMAGES = 20_000  # 4 GB on the device
_STORED_SCALE = 8 / 7  # images are kept larger than the generator's input, to crop from
_NON_TARGET_WEIGHT = 0.6
_VIEW_TILT = 0.12


def _compile_on_cuda[F: Callable](function: F, device: torch.device) -> F:
    """Compiling doubles a GPU's throughput; on a CPU it would need a C++ compiler."""
    return torch.compile(function, dynamic=False, disable=device.type != "cuda")  # type: ignore[return-value]


class _Surrogate:
    """A frozen model in the loss, with sigmoid gates in the backward pass of its ReLUs."""

    def __init__(self, model: Classifier) -> None:
        self.model = model
        extractor = FeatureExtractor(model, create_soft_relu_swap(model.layers))
        extractor.read(torch.zeros(3, *model.shape, dtype=torch.uint8))  # builds its caches before tracing
        self._extract = _compile_on_cuda(extractor.__call__, model.device)

    def __call__(self, images: torch.Tensor) -> FeatureOutput:
        with mixed_precision(images.device):
            return self._extract(images if self.model.takes_crops else self.model.resize_input(images))


class OnePassObjective:
    """Computes each step's gradients for a `PatchUNetGenerator`.

    Args:
        generator: The generator to train.
        models: The extractor, then any teachers.
        config: Its recipe must have `one_pass_loss`.
        sources: The paths of the images to perturb.
        targets: The images of the known classes.
        distributed: Each process takes an equal part of the batch.
    """

    def __init__(
        self,
        generator: PatchUNetGenerator,
        models: Sequence[Classifier],
        config: TrainingConfig,
        sources: Sequence[Path],
        targets: TargetSplit,
        distributed: DistributedContext,
    ) -> None:
        self.config = config
        self.weights = config.recipe.one_pass_loss or OnePassLoss()
        self.distributed = distributed
        self.size = generator.architecture.image_size
        self.reads_layout = generator.accepts_class
        self.surrogates = [_Surrogate(model) for model in models]
        self.head = models[0].layers[-1].module
        is_known = [index in targets.known for index in range(len(models[0].labels))]
        self.known_mask = torch.tensor(is_known).to(distributed.device)
        self.generate = _compile_on_cuda(generator, distributed.device)
        self.augment_sources = _compile_on_cuda(augmentation.augment_sources, distributed.device)
        self.augment_targets = _compile_on_cuda(augmentation.augment_targets, distributed.device)
        self.source_images = self._load_images(sources[:MAX_SOURCE_IMAGES])
        self.target_images = self._load_images([path for paths in targets.known.values() for path in paths])

    def _load_images(self, paths: Sequence[Path]) -> torch.Tensor:
        side = round(self.size * _STORED_SCALE)
        device = self.distributed.device
        batches = [images for _, images in load_image_batches(paths, (side, side), 256, device, lambda _: None)]
        require(batches, f"{paths[0].parent}: none of its images can be read.")
        return torch.cat(batches).to(device)

    def iterate_steps(self, steps: range) -> Iterator[Iterator[torch.Tensor]]:
        """For each step, yield its one loss, at which the generator's parameters hold gradients."""
        device = self.distributed.device
        for step in steps:
            seed = random.Random(f"{self.config.seed} {step} {self.distributed.rank}").getrandbits(63)
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                torch.manual_seed(seed)
                loss = self._backpropagate()
            yield iter([loss])

    def _sample_images(self, images: torch.Tensor) -> torch.Tensor:
        count = self.config.recipe.batch // self.distributed.size
        return images[torch.randint(len(images), (count,), device=images.device)]

    def _backpropagate(self) -> torch.Tensor:
        weights = self.weights
        with torch.no_grad():
            sources = self.augment_sources(self._sample_images(self.source_images), self.size)
            targets = self.augment_targets(self._sample_images(self.target_images), self.size)
            output = self.surrogates[0](targets)
            features = augmentation.mix_features(output.features, weights.mix_probability, weights.feature_noise)
            logits = self.head(features)
            classes = logits.argmax(1)
            image_mask = 1 - augmentation.sample_mask(sources, self.config.recipe.class_only)
            views = augmentation.sample_affine_matrices(sources, weights.zoom, _VIEW_TILT, weights.view_probability)
            layout = None
            expected_outputs = [FeatureOutput(features, logits, None)]
            if self.reads_layout and output.parts is not None:
                layout = TargetLayout(classes, targets, output.parts, image_mask)
                viewed_targets = augmentation.warp_images(targets, views, self.size)
                expected_outputs = [surrogate(viewed_targets) for surrogate in self.surrogates]

        with mixed_precision(sources.device):
            perturbation = self.generate(sources, features, layout)
        adversarial = (sources + perturbation * (self.config.eps / 255)).clamp(0, 1)
        viewed = augmentation.warp_images(adversarial, views, self.size)
        gradient = torch.zeros_like(viewed)
        distances = []
        for index, (surrogate, expected) in enumerate(zip(self.surrogates, expected_outputs, strict=True)):
            images = viewed.detach().requires_grad_()
            actual = surrogate(images)
            distances.append(compute_cosine_distance(actual.features, expected.features))
            loss = distances[-1] + self._compute_extra_losses(actual, expected, classes, image_mask)
            # Normalizing gives easy and hard pairs, and each model, the same weight whatever their loss's scale.
            direction = normalize_l2(torch.autograd.grad(loss.sum(), images)[0]).nan_to_num()
            gradient += direction * (weights.teacher_weight if index else 1)
        viewed.backward(gradient / len(gradient))
        return distances[0].detach().mean()

    def _compute_extra_losses(
        self, actual: FeatureOutput, expected: FeatureOutput, classes: torch.Tensor, image_mask: torch.Tensor
    ) -> torch.Tensor:
        """Our terms beside GAKer's Eq. 4, for each row. Centering removes what all images have in common."""
        weights = self.weights
        loss = _compute_centered_distance(actual.features, expected.features, (0,))
        loss = loss + weights.logit_weight * _compute_centered_distance(actual.logits, expected.logits, (0,))
        # An augmented target may read as an unknown class, whose label must not reach the loss.
        log_odds = compute_log_odds(actual.logits, classes, _NON_TARGET_WEIGHT) * self.known_mask[classes]
        loss = loss - weights.class_weight * log_odds
        if actual.parts is None or expected.parts is None:
            return loss
        layout_distance = _compute_centered_distance(actual.parts, expected.parts, (2, 3))
        return loss + weights.layout_weight * image_mask * layout_distance


def _compute_centered_distance(actual: torch.Tensor, expected: torch.Tensor, axes: tuple[int, ...]) -> torch.Tensor:
    mean = expected.float().mean(axes, keepdim=True)
    return compute_cosine_distance((actual - mean).flatten(1), (expected - mean).flatten(1))
