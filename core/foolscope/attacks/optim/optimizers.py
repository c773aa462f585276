"""Update rules for a batch of perturbations. All of them stay within ±ε."""

from dataclasses import dataclass

import torch

from foolscope.attacks.optim.adam import BoundedAdam
from foolscope.attacks.optim.filters import apply_gaussian_blur
from foolscope.attacks.optim.loop import PerturbationOptimizer
from foolscope.attacks.optim.parameterization import PerturbationParameterization
from foolscope.models.gradients import normalize_l2, normalize_rms

_ADAM_BETAS = (0.7, 0.99)
_TEXTURE_CONTRAST = 6 / 255  # the local standard deviation from which a region counts as fully textured


class ProjectedAdam(PerturbationOptimizer):
    """Adam, projected to the ε-ball. The learning rate, in units of ε, decays to a fifth over the last 40% of steps."""

    def __init__(self, start: torch.Tensor, learning_rate: float) -> None:
        super().__init__(start)
        self._learning_rate = learning_rate
        self._adam = BoundedAdam(self.normalized_delta, _ADAM_BETAS)

    def step(self, gradient: torch.Tensor, margins: torch.Tensor, exact: bool, progress: float) -> None:
        self._adam.step(gradient, self._learning_rate * min(1, 2.2 - 2 * progress))


@dataclass(frozen=True, kw_only=True)
class DDNConfig:
    """The hyperparameters of `DDNOptimizer`. A pair decays geometrically from its first value to its second."""

    initial_rms: float
    """Of the perturbation, in levels out of 255."""
    target_margin: float
    """The logit margin that the norm is adjusted to hold."""
    min_margin: float
    """The logit margin that a result must have on the final image."""
    step_size: tuple[float, float]
    """Relative to the perturbation's norm."""
    norm_rate: tuple[float, float]
    """The largest relative change of the norm in one step."""
    flat_weight: float
    """Of a flat region such as sky, relative to a textured one. The perturbation there scales with its square."""
    chroma_weight: float = 1
    """Relative to luminance, which JPEG preserves best."""
    momentum: float = 0.5


class DDNOptimizer(PerturbationOptimizer):
    """Decoupled direction and norm: each image's norm shrinks while its attack succeeds, and grows while it fails.

    After Rony et al., CVPR 2019. Ours weights the norm by local contrast, so that texture masks the perturbation.
    """

    def __init__(self, parameterization: PerturbationParameterization, config: DDNConfig) -> None:
        source = parameterization.source
        super().__init__(torch.zeros_like(source))
        self._config = config
        self._parameterization = parameterization
        luminance = source.mean(1, keepdim=True)
        contrast = apply_gaussian_blur((luminance - apply_gaussian_blur(luminance, 1.5)).square(), 2).sqrt()
        texture = (contrast / _TEXTURE_CONTRAST).clamp(max=1)
        self._spatial_weights = config.flat_weight + (1 - config.flat_weight) * texture
        self._rms = source.new_full((len(source),), min(1, config.initial_rms / max(parameterization.eps, 1)))
        self._direction = torch.zeros_like(source)
        self._momentum = torch.zeros_like(source)
        self._best_delta = torch.zeros_like(source)
        self._best_energy = torch.full_like(self._rms, torch.inf)

    def step(self, gradient: torch.Tensor, margins: torch.Tensor, exact: bool, progress: float) -> None:
        config = self._config
        if exact:
            self._update_best(margins >= config.min_margin)
        norm_rate = torch.full_like(self._rms, _interpolate_geometrically(config.norm_rate, progress))
        if progress == 1:  # past the planned steps, an image without a result grows at the initial rate
            norm_rate = norm_rate.where(self._has_result, config.norm_rate[0])
        growth = (norm_rate * ((config.target_margin - margins) / 2).tanh()).exp()
        has_started = self._direction.flatten(1).any(1)
        self._rms = (self._rms * growth).clamp(max=1).where(has_started, self._rms)

        step_size = _interpolate_geometrically(config.step_size, progress)
        self._momentum = config.momentum * self._momentum + normalize_l2(self._apply_weights(gradient))
        self._direction = normalize_l2(self._direction - step_size * normalize_l2(self._momentum))
        scaled_direction = self._rms.view(-1, 1, 1, 1) * normalize_rms(self._apply_weights(self._direction))
        self.normalized_delta = scaled_direction.clamp(-1, 1)

    def _apply_weights(self, values: torch.Tensor) -> torch.Tensor:
        return values.mean(1, keepdim=True).lerp(values, self._config.chroma_weight) * self._spatial_weights

    def _update_best(self, is_successful: torch.Tensor) -> None:
        energy = self._parameterization.quantize_delta(self.normalized_delta).float().square().sum((1, 2, 3))
        is_better = is_successful & (energy <= self._best_energy)
        self._best_energy = energy.where(is_better, self._best_energy)
        self._best_delta = self.normalized_delta.where(is_better.view(-1, 1, 1, 1), self._best_delta)

    @property
    def _has_result(self) -> torch.Tensor:
        return self._best_energy.isfinite()

    @property
    def result(self) -> torch.Tensor:
        return self._best_delta.where(self._has_result.view(-1, 1, 1, 1), self.normalized_delta)

    @property
    def needs_more_steps(self) -> bool:
        return not self._has_result.all()


def _interpolate_geometrically(endpoints: tuple[float, float], progress: float) -> float:
    start, end = endpoints
    return start * (end / start) ** progress
