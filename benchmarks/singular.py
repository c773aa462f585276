"""Accuracy of each layer's top singular value against ARPACK, and the cost of computing all of them.

python benchmarks/singular.py [MODEL] [--quick]

It needs `pip install scipy`.
"""

import argparse
import math

import numpy as np
import torch
from common import measure_pass_seconds, time_call
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import nn

from foolscope import load_classifier
from foolscope.attacks.intriuap.singular import compute_top_singular_pair

QUICK_LAYER_STRIDE = 6


def compute_reference_value(module: nn.Conv2d | nn.Linear, input_shape: tuple[int, ...]) -> float:
    """Return the square root of ARPACK's top eigenvalue of WᵀW, from a random initial vector."""
    zero_bias = {} if module.bias is None else {"bias": torch.zeros_like(module.bias)}

    def apply_gram_operator(flat_vector: np.ndarray) -> np.ndarray:
        vector = torch.from_numpy(flat_vector).float().view(input_shape).requires_grad_()
        output = torch.func.functional_call(module, zero_bias, vector)
        return torch.autograd.grad(output, vector, output)[0].flatten().numpy()

    size = math.prod(input_shape)
    operator = LinearOperator((size, size), apply_gram_operator, dtype=np.float32)
    return math.sqrt(eigsh(operator, 1, tol=1e-2, return_eigenvectors=False)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="vgg16")
    parser.add_argument("--quick", action="store_true", help=f"compare one layer in {QUICK_LAYER_STRIDE}")
    arguments = parser.parse_args()
    model = load_classifier(arguments.model, "cpu")
    layers = [(layer, layer.module) for layer in model.layers if isinstance(layer.module, nn.Conv2d | nn.Linear)]
    # Timed before any reference, since ARPACK's threads keep spinning after it returns.
    values, seconds = time_call(
        lambda: [compute_top_singular_pair(module, layer.input_shape).value for layer, module in layers]
    )
    pass_count = seconds / measure_pass_seconds(model)
    ratios = []
    for index in range(0, len(layers), QUICK_LAYER_STRIDE if arguments.quick else 1):
        layer, module = layers[index]
        ratios.append(values[index] / compute_reference_value(module, layer.input_shape))
        print(f"{layer.name}: {values[index]:.3f}, {ratios[-1]:.2%} of the reference")
    print(f"Minimum {min(ratios):.2%}; {seconds:.1f} s, {pass_count:.1f} passes")


if __name__ == "__main__":
    main()
