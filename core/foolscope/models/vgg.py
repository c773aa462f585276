"""timm's VGG, with fully connected layers that are stored as such."""

from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import nn


class _MatmulAdaptiveAvgPool(nn.Module):
    """`AdaptiveAvgPool2d(7)` as two matrices, since MPS refuses it on a tile's smaller map."""

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        if maps.shape[2:] == (7, 7):
            return maps
        row_pooling, column_pooling = (F.adaptive_avg_pool1d(torch.eye(side), 7).to(maps) for side in maps.shape[2:])
        return row_pooling.T @ maps @ column_pooling


def with_dense_head(network: nn.Module) -> nn.Module:
    """Replace the convolutions in a timm VGG's head, which copy 400 MB at each call, by Linear layers, in place."""
    if isinstance(network, timm.models.VGG):
        head: Any = network.pre_logits
        layers: list[nn.Module] = [_MatmulAdaptiveAvgPool(), nn.Flatten()]
        for convolution in (head.fc1, head.fc2):
            weight = convolution.weight.detach().flatten(1)
            linear = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
            linear.weight = nn.Parameter(weight)
            linear.bias = convolution.bias
            layers += [linear, nn.ReLU()]
        network.set_submodule("pre_logits", nn.Sequential(*layers, nn.Unflatten(1, (-1, 1, 1))))
    return network
