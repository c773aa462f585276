"""The top right singular vector of a linear layer, as an operator at its real input size.

No matrix is built. A convolution starts from the plane wave that its kernel amplifies most, which
is exact except at the borders; Lanczos iteration on WᵀW then refines it.
"""

import hashlib
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import nn

from foolscope.models.layers import Layer, clone_module
from foolscope.utils.paths import get_cache_directory, write_atomically

Operator = Callable[[torch.Tensor], torch.Tensor]

_CACHE_VERSION = 3
_FREQUENCY_COUNT = 8  # along each axis
_POWER_STEP_COUNT = 11
_POWER_MOMENTUM = 0.2
_MIN_LANCZOS_STEPS = 12
_LANCZOS_TOLERANCE = 1e-4


@dataclass(frozen=True)
class SingularPair:
    """`vector` has unit L2 norm and the layer's input shape; `value` is ‖W v‖."""

    value: float
    vector: torch.Tensor


def get_top_singular_pair(layer: Layer) -> SingularPair:
    """Return the top singular value and right singular vector of `layer`, on the layer's device.

    Results are cached on disk, keyed by the layer's weights and `layer.input_shape`.
    """
    if isinstance(layer.module, nn.BatchNorm1d | nn.BatchNorm2d):
        return _compute_batch_norm_pair(layer.module, layer.input_shape)
    module = cast(nn.Conv2d | nn.Linear, layer.module)
    digest = hashlib.sha256(f"{_CACHE_VERSION} {module} {layer.input_shape}".encode())
    digest.update(module.weight.detach().cpu().contiguous().numpy().data)
    path = get_cache_directory() / "singular" / f"{digest.hexdigest()}.safetensors"
    try:
        tensors = load_file(path)
    except (OSError, SafetensorError):
        pair = compute_top_singular_pair(module, layer.input_shape)
        tensors = {"value": torch.tensor(pair.value), "vector": pair.vector.cpu().contiguous()}
        with suppress(OSError):  # a read-only or full cache only costs time
            write_atomically(path, save(tensors))
    return SingularPair(float(tensors["value"]), tensors["vector"].to(module.weight.device))


def compute_top_singular_pair(module: nn.Conv2d | nn.Linear, input_shape: tuple[int, ...]) -> SingularPair:
    """Compute the top singular pair of `module` without its bias, for inputs of `input_shape` (batch size 1)."""
    rng = torch.Generator().manual_seed(0)
    if isinstance(module, nn.Linear):
        return _compute_matrix_pair(module.weight, input_shape, rng)
    if _has_disjoint_patches(module, input_shape):
        return _compute_patch_pair(module, input_shape, rng)
    convolution = cast(nn.Conv2d, clone_module(module))
    convolution.bias = None

    def apply_gram_operator(vector: torch.Tensor) -> torch.Tensor:
        with torch.enable_grad():
            vector = vector.contiguous(memory_format=torch.channels_last).detach().requires_grad_()
            output = convolution(vector)
            return torch.autograd.grad(output, vector, output)[0]

    initial_vector = _compute_plane_wave(convolution, input_shape, rng)
    return _run_lanczos(apply_gram_operator, initial_vector, _get_min_lanczos_steps(module, input_shape))


def _get_min_lanczos_steps(module: nn.Conv2d, input_shape: tuple[int, ...]) -> int:
    """The plane wave's border error grows as the feature map shrinks, while each step gets cheaper."""
    side = min(input_shape[2:])
    if side >= 56:
        return 2
    return 5 if side >= 14 * module.stride[0] else _MIN_LANCZOS_STEPS


def _has_disjoint_patches(module: nn.Conv2d, input_shape: tuple[int, ...]) -> bool:
    if type(module) is not nn.Conv2d:  # a subclass may pad its input or transform its weight in forward()
        return False
    axes = zip(module.kernel_size, module.stride, input_shape[2:], strict=True)
    disjoint = all(kernel <= stride or kernel == side for kernel, stride, side in axes)
    return disjoint and module.groups == 1 and module.padding == (0, 0) and module.dilation == (1, 1)


def _compute_batch_norm_pair(norm: nn.BatchNorm1d | nn.BatchNorm2d, input_shape: tuple[int, ...]) -> SingularPair:
    """The matrix is diagonal, so every vector within the channel of largest gain is a top singular vector.

    This returns the spatially constant one, which is invariant to pooling and translation. A layer without running
    statistics is treated as having unit variance.
    """
    variance = torch.ones(norm.num_features) if norm.running_var is None else norm.running_var
    gains = (variance + norm.eps).rsqrt()
    if norm.affine:
        gains = gains.to(norm.weight.device) * norm.weight.abs()
    vector = torch.zeros(input_shape, device=gains.device)
    vector[:, gains.argmax()] = 1
    return SingularPair(float(gains.max()), vector / vector.norm())


def _compute_matrix_pair(matrix: torch.Tensor, input_shape: tuple[int, ...], rng: torch.Generator) -> SingularPair:
    """`matrix` acts on the last axis. The returned vector is constant along all other axes."""
    initial_vector = torch.randn(matrix.shape[1], generator=rng).to(matrix.device)
    pair = _run_lanczos(lambda vector: (matrix @ vector) @ matrix, initial_vector, _MIN_LANCZOS_STEPS)
    vector = pair.vector.expand(input_shape)
    return SingularPair(pair.value, vector / vector.norm())


def _compute_patch_pair(module: nn.Conv2d, input_shape: tuple[int, ...], rng: torch.Generator) -> SingularPair:
    """Where patches do not overlap, as in a 1×1 convolution, one matrix acts on each patch independently."""
    matrix = module.weight.flatten(1)
    pair = _compute_matrix_pair(matrix, (matrix.shape[1],), rng)
    patch_layout: dict[str, Any] = {"kernel_size": module.kernel_size, "stride": module.stride}
    height, width = input_shape[2:]
    patch_count = F.unfold(torch.zeros(1, 1, height, width), **patch_layout).shape[-1]
    vector = F.fold(pair.vector.view(1, -1, 1).expand(-1, -1, patch_count), (height, width), **patch_layout)
    return SingularPair(pair.value, vector / vector.norm())


def _run_lanczos(apply_gram_operator: Operator, initial_vector: torch.Tensor, min_steps: int) -> SingularPair:
    """Return the top Ritz pair of WᵀW, after `min_steps` to 4 × `min_steps` steps, once the value has converged."""
    max_steps = 4 * min_steps
    basis = initial_vector.new_empty(max_steps, initial_vector.numel())
    projected_operator = torch.zeros(max_steps, max_steps, dtype=torch.float64)
    residual = initial_vector.flatten()
    value = 0.0
    for size in range(1, max_steps + 1):
        basis[size - 1] = residual / residual.norm()
        residual = apply_gram_operator(basis[size - 1].view(initial_vector.shape)).flatten()
        for _ in range(2):  # one Gram-Schmidt pass loses orthogonality in float32
            coefficients = (basis[:size] * residual).sum(1)
            projected_operator[size - 1, :size] += coefficients.cpu()
            residual = residual - coefficients @ basis[:size]
        eigenvalues, eigenvectors = torch.linalg.eigh(projected_operator[:size, :size])
        previous_value = value
        value = math.sqrt(max(float(eigenvalues[-1]), 0))
        subspace_is_invariant = float(residual.norm()) <= _LANCZOS_TOLERANCE * value**2
        if subspace_is_invariant or (size >= min_steps and value - previous_value <= _LANCZOS_TOLERANCE * value):
            break
    vector = eigenvectors[:, -1].float().to(basis.device) @ basis[:size]
    return SingularPair(value, (vector / vector.norm()).view(initial_vector.shape))


def _compute_plane_wave(convolution: nn.Conv2d, input_shape: tuple[int, ...], rng: torch.Generator) -> torch.Tensor:
    """Apply the transposed `convolution` to the output wave of largest gain, under a sine window."""
    frequency, amplitudes = _find_peak_frequency(convolution, rng)
    zero_input = torch.zeros(input_shape, device=convolution.weight.device, requires_grad=True)
    with torch.enable_grad():
        output = convolution(zero_input)
    rows, columns = (torch.arange(side) for side in output.shape[2:])
    phase = frequency[0] * rows[:, None] + frequency[1] * columns
    window = torch.outer(*(torch.sin(math.pi * (axis + 1) / (len(axis) + 1)) for axis in (rows, columns)))
    wave = amplitudes.view(-1, 1, 1) * torch.polar(window, phase)
    # At frequency 0 or π, either component can be zero.
    component = max(wave.real, wave.imag, key=lambda values: float(values.norm()))
    vector = torch.autograd.grad(output, zero_input, component[None].to(output))[0]
    noise = torch.randn(input_shape, generator=rng).to(vector)  # avoids 0/0 for an all-zero kernel
    return vector / vector.norm().clamp_min(1e-30) + 1e-3 * noise / noise.norm()


def _find_peak_frequency(convolution: nn.Conv2d, rng: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the output frequency (2,) of largest gain and its complex amplitude in each output channel.

    With stride s, an output wave of frequency ω depends on s² input waves; concatenating their channel
    matrices gives the operator at ω. Power iteration runs on all frequencies of a grid at once.
    """
    weight = convolution.weight
    group_count = convolution.groups
    taps = weight.flatten(2).unflatten(0, (group_count, -1)).permute(0, 3, 1, 2).contiguous()  # group, tap, out, in
    axes = zip(convolution.kernel_size, convolution.dilation, strict=True)
    offsets = torch.cartesian_prod(*(torch.arange(size) * dilation for size, dilation in axes)).float()
    stride = torch.tensor(convolution.stride)
    grid = torch.arange(_FREQUENCY_COUNT) * (2 * math.pi / _FREQUENCY_COUNT)
    # A real kernel has equal gains at ω and −ω, so half the plane is enough.
    frequencies = torch.cartesian_prod(grid[: _FREQUENCY_COUNT // 2 + 1], grid)
    phases = torch.polar(torch.ones(()), frequencies @ (offsets / stride).floor().T).T  # tap, frequency
    same_coset = (offsets % stride)[:, None].eq((offsets % stride)[None]).all(-1)  # taps that read the same pixels
    tap_coupling = (same_coset[:, :, None] * phases[:, None] * phases[None].conj()).to(weight.device)

    waves = torch.randn(group_count, 1, taps.shape[2], len(frequencies), dtype=torch.cfloat, generator=rng)
    waves = waves.to(weight.device)
    previous_waves = torch.zeros_like(waves)
    for _ in range(_POWER_STEP_COUNT):
        norms = waves.norm(dim=2, keepdim=True).clamp_min(1e-30)
        waves = waves / norms
        inputs = torch.einsum("stf,gtif->gsif", tap_coupling, _multiply_real_by_complex(taps.mT, waves))
        outputs = _multiply_real_by_complex(taps, inputs).sum(1, keepdim=True)
        gains = outputs.norm(dim=2, keepdim=True)
        # Without momentum, power iteration converges too slowly to separate frequencies of similar gain.
        momentum = _POWER_MOMENTUM * gains**2 * previous_waves / norms
        previous_waves = waves
        waves = outputs - momentum
    group_index, frequency_index = divmod(int(gains.argmax()), len(frequencies))
    amplitudes = torch.zeros(group_count, taps.shape[2], dtype=torch.cfloat)
    amplitudes[group_index] = waves[group_index, 0, :, frequency_index].cpu()
    return frequencies[frequency_index], amplitudes.flatten()


def _multiply_real_by_complex(matrix: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
    product = matrix @ torch.view_as_real(vectors.contiguous()).flatten(-2)
    return torch.view_as_complex(product.unflatten(-1, (-1, 2)))
