"""The model under audit, as a scoring oracle."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from foolscope.constants import MAX_PIXEL_VALUE
from foolscope.criteria import is_adversarial
from foolscope.utils.devices import exact_precision

type LogitsFunction = Callable[[torch.Tensor], torch.Tensor]
"""Maps float images in [0, 1], (N, C, H, W), to logits, (N, classes)."""

SEARCH_DRAWS = 16
"""Forward passes that score a candidate on a randomized model."""
_RANDOMNESS_DRAWS = 6
_RANDOMNESS_TOLERANCE = 1e-4  # relative; GPU kernels are not exactly repeatable


def compute_violations(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Return how far each class is on the wrong side, (N, classes). A prediction is correct if all are negative.

    Args:
        logits: (N, classes).
        labels: Class indices, (N,), or for a multi-label model a bool mask, (N, classes).
    """
    logits = logits.float().nan_to_num(0, 1e30, -1e30)
    if labels.dim() == 2:
        return torch.where(labels, -logits, logits)
    return (logits - logits.gather(1, labels[:, None])).scatter(1, labels[:, None], -torch.inf)


def compute_margins(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Return the logit distance to the nearest wrong prediction, (N,). It is negative for a wrong prediction."""
    return -compute_violations(logits, labels).amax(1)


def is_correct(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Return a bool mask, (N,). A multi-label prediction is correct only if every label is."""
    if labels.dim() == 2:
        return ~is_adversarial(logits > 0, labels).any(1)
    return ~is_adversarial(logits.argmax(1), labels)


def add_levels(pixels: torch.Tensor, delta: torch.Tensor) -> torch.Tensor:
    """Return images in [0, 1] for `pixels` plus `delta`, both floats in 0-255 units."""
    return (pixels + delta).clamp(0, MAX_PIXEL_VALUE) / MAX_PIXEL_VALUE


@dataclass(eq=False)
class AuditTarget:
    """A model with any defence in front of it. Every verdict of the search comes from `compute_logits`."""

    compute_logits: LogitsFunction
    device: torch.device
    batch_size: int
    generator: torch.Generator
    """On the CPU. It seeds the search and the model's own draws."""
    compute_fast_logits: LogitsFunction | None = None
    """A lower-precision approximation, for the first gradient steps."""
    surrogates: dict[str, LogitsFunction] = field(default_factory=dict)
    """Other differentiable models with the same classes, to transfer from, by name."""
    randomized: bool = False

    def draw_seed(self) -> int:
        """Return the next seed from `generator`."""
        return int(torch.randint(2**31, (), generator=self.generator))

    def draw_signs(self, *shape: int) -> torch.Tensor:
        """Return a float tensor of random ±1 on the model's device."""
        return (2.0 * torch.randint(2, shape, generator=self.generator) - 1).to(self.device)

    @contextmanager
    def seed_draws(self, seed: int | None = None) -> Iterator[None]:
        """Seed torch's global generators for a randomized model, and restore the caller's state afterwards."""
        if not self.randomized:
            yield
            return
        seed = self.draw_seed() if seed is None else seed
        cuda_devices = [self.device] if self.device.type == "cuda" else []
        with torch.random.fork_rng(cuda_devices, device_type="cuda"):
            torch.default_generator.manual_seed(seed)
            for device in cuda_devices:
                with torch.cuda.device(device):
                    torch.cuda.manual_seed(seed)
            yield

    def sample_logits(self, images: torch.Tensor, draws: int = SEARCH_DRAWS, seed: int | None = None) -> torch.Tensor:
        """Return logits without gradients, (draws, N, classes). A deterministic model gives one draw.

        Each draw is a separate call, since a model may sample once for a whole batch.
        """
        with torch.no_grad(), exact_precision(self.device), self.seed_draws(seed):
            samples = [
                torch.cat([self.compute_logits(batch) for batch in images.split(self.batch_size)])
                for _ in range(draws if self.randomized else 1)
            ]
        return torch.stack(samples)

    def evaluate(
        self, images: torch.Tensor, labels: torch.Tensor, draws: int = SEARCH_DRAWS
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each image's mean margin and the fraction of draws on which it is classified correctly, both (N,)."""
        samples = self.sample_logits(images, draws)
        logits = samples.flatten(0, 1)
        repeated_labels = torch.cat([labels] * len(samples))
        margins = compute_margins(logits, repeated_labels).view(len(samples), -1)
        correct = is_correct(logits, repeated_labels).view(len(samples), -1)
        return margins.mean(0), correct.float().mean(0)

    def detect_randomness(self, images: torch.Tensor) -> None:
        """Set `randomized` to whether repeated calls on `images` give different logits."""
        self.randomized = True
        samples = self.sample_logits(images, _RANDOMNESS_DRAWS).nan_to_num(0, 0, 0)
        self.randomized = bool((samples - samples[0]).abs().max() > _RANDOMNESS_TOLERANCE * samples.abs().max())
