import pytest
import torch
from timm.layers import Conv2dSame, StdConv2d
from torch import nn

from foolscope.attacks.intriuap import singular
from foolscope.models.layers import Layer
from foolscope.utils.paths import get_cache_directory


def create_batch_norm():
    norm = nn.BatchNorm2d(3).eval()
    norm.weight.data = torch.tensor([1.0, -3.0, 2.0])
    norm.running_var = torch.tensor([1.0, 2.0, 4.0])
    return norm


LAYER_CASES = {
    "same padding": (lambda: nn.Conv2d(3, 5, 3, padding=1), (1, 3, 14, 14)),
    "no padding": (lambda: nn.Conv2d(2, 4, (3, 5)), (1, 2, 9, 12)),
    "reflect padding": (lambda: nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"), (1, 2, 10, 10)),
    "padding in forward": (lambda: Conv2dSame(2, 4, 5, 2), (1, 2, 6, 6)),
    "weight standardization": (lambda: StdConv2d(2, 4, 3), (1, 2, 10, 10)),
    "pointwise weight standardization": (lambda: StdConv2d(6, 4, 1), (1, 6, 5, 5)),
    "stride": (lambda: nn.Conv2d(3, 6, 7, 2, 3), (1, 3, 16, 16)),
    "groups": (lambda: nn.Conv2d(4, 6, 3, padding=1, groups=2), (1, 4, 10, 10)),
    "depthwise": (lambda: nn.Conv2d(4, 4, 3, 2, 1, groups=4), (1, 4, 12, 12)),
    "dilation": (lambda: nn.Conv2d(2, 3, 3, padding=2, dilation=2), (1, 2, 12, 12)),
    "pointwise": (lambda: nn.Conv2d(6, 4, 1, 2), (1, 6, 7, 7)),
    "disjoint patches": (lambda: nn.Conv2d(3, 8, 4, 4), (1, 3, 12, 12)),
    "kernel of input size": (lambda: nn.Conv2d(3, 8, 5), (1, 3, 5, 5)),
    "fully connected": (lambda: nn.Linear(60, 40), (1, 60)),
    "token-wise": (lambda: nn.Linear(8, 12), (1, 5, 8)),
    "batch norm": (create_batch_norm, (1, 3, 4, 4)),
}


@pytest.mark.parametrize("name", LAYER_CASES)
def test_top_singular_pair_matches_dense_svd(name):
    torch.manual_seed(0)
    create_module, input_shape = LAYER_CASES[name]
    module = create_module().requires_grad_(False)
    basis = torch.eye(torch.Size(input_shape).numel()).view(-1, *input_shape[1:])
    matrix = (module(basis) - module(torch.zeros(input_shape))).flatten(1).T
    pair = singular.get_top_singular_pair(Layer(name, module, input_shape, input_shape))
    assert pair.vector.shape == input_shape
    assert pair.vector.norm() == pytest.approx(1, abs=1e-4)
    assert (matrix @ pair.vector.flatten()).norm() == pytest.approx(pair.value, rel=1e-3)
    assert pair.value >= 0.99 * torch.linalg.matrix_norm(matrix, 2)


def test_cache_is_keyed_by_weights_and_recovers_from_corruption(monkeypatch, tmp_path):
    monkeypatch.setenv("FOOLSCOPE_CACHE", str(tmp_path))
    layer = Layer("", nn.Linear(6, 6).requires_grad_(False), (1, 6), (1, 6))
    expected = singular.get_top_singular_pair(layer).value
    with monkeypatch.context() as patch:
        patch.setattr(singular, "compute_top_singular_pair", None)
        assert singular.get_top_singular_pair(layer).value == expected
    next((get_cache_directory() / "singular").iterdir()).write_bytes(b"truncated")
    assert singular.get_top_singular_pair(layer).value == expected
    layer.module.weight.mul_(2)
    assert singular.get_top_singular_pair(layer).value == pytest.approx(2 * expected, rel=1e-4)
