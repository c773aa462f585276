"""A learned backward pass through the frozen extractor (ours).

The forward pass is unchanged. In the backward pass, each ReLU's channels have learned gates, so the extractor's own
weights serve as a large pretrained decoder that a few thousand samples can tune.
"""

from functools import partial
from typing import Any

import torch
from torch import nn

from foolscope.models.classifier import Classifier
from foolscope.models.features import FeatureExtractor, FeatureOutput
from foolscope.models.gradients import get_gate_sharpness

GATE_PARAMETERS = 4
"""For each channel: the gate's sharpness and shift, a gain, and a preference for one sign."""
_SOFTNESS = 1.25
_PARAMETER_SCALES = (1.0, 2.0, 0.5, 0.3)  # scale each parameter so that one learning rate suits all


class _GateState:
    """What the ReLUs of one extractor share. They are indexed by call order, since one module may serve many layers."""

    def __init__(self, sharpness: float) -> None:
        self.sharpness = sharpness
        self.widths: list[int] = []
        self.gates: tuple[torch.Tensor, ...] | None = None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, state: _GateState) -> torch.Tensor:
        ctx.save_for_backward(values)
        ctx.state = state
        ctx.index = len(state.widths) - 1
        return values.relu()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        values = ctx.saved_tensors[0].detach()
        state = ctx.state
        if state.gates is None:
            return grad * (values * state.sharpness).sigmoid_(), None
        gate = state.gates[ctx.index].to(values.dtype)
        sharpness, shift, gain, bias = gate.view(GATE_PARAMETERS, -1, *[1] * (values.dim() - 2))
        return torch.addcmul(grad * gain, grad.abs(), bias) * torch.addcmul(shift, values, sharpness).sigmoid(), None


class _GatedReLU(nn.Module):
    def __init__(self, state: _GateState) -> None:
        super().__init__()
        self.state = state

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        self.state.widths.append(values.shape[1])
        return _Gate.apply(values, self.state) if values.requires_grad else values.relu()


class _Adjoint(torch.autograd.Function):
    """A frozen convolution, or its transpose; each is the other's backward pass.

    Training the gates differentiates a backward pass, and torch's own would also find every weight's gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, maps: torch.Tensor, conv: nn.Conv2d, bias: torch.Tensor | None, output_shape: torch.Size | None
    ) -> torch.Tensor:
        ctx.conv = conv
        ctx.input_shape = None if output_shape else maps.shape
        maps = maps.to(conv.weight.dtype)
        layout: tuple[Any, Any, Any] = conv.stride, conv.padding, conv.dilation
        if output_shape is None:
            return torch.conv2d(maps, conv.weight, None if bias is None else bias.to(maps.dtype), *layout, conv.groups)
        template = torch.empty(output_shape, dtype=maps.dtype, device=maps.device, memory_format=torch.channels_last)
        only_input = (True, False, False)
        backward = torch.ops.aten.convolution_backward
        return backward(maps, template, conv.weight, None, *layout, False, (0, 0), conv.groups, only_input)[0]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return _Adjoint.apply(grad, ctx.conv, None, ctx.input_shape), None, None, None


class _FrozenConv(nn.Module):
    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        return _Adjoint.apply(maps, self.conv, self.conv.bias, None)


def _swap_module(state: _GateState, module: nn.Module) -> nn.Module:
    if type(module) is nn.Conv2d and module.padding_mode == "zeros" and not isinstance(module.padding, str):
        return _FrozenConv(module)
    return _GatedReLU(state) if type(module) is nn.ReLU else module


class GatedExtractor(FeatureExtractor):
    """Its ordinary backward pass has fixed soft gates; `learned_gradient` has learned ones."""

    def __init__(self, model: Classifier) -> None:
        state = self._state = _GateState(get_gate_sharpness(model.layers) / _SOFTNESS)
        super().__init__(model, partial(_swap_module, state))

    def __call__(self, images: torch.Tensor) -> FeatureOutput:
        self._state.widths = []
        return super().__call__(images)

    @property
    def widths(self) -> tuple[int, ...]:
        """The channels of each ReLU in the last pass."""
        return tuple(self._state.widths)

    def compute_learned_gradient(self, loss: torch.Tensor, delta: torch.Tensor, gates: torch.Tensor) -> torch.Tensor:
        """`gates` has a column for each channel in `widths`. All zeros give the ordinary backward pass."""
        sharpness, shift, gain, bias = gates * gates.new_tensor(_PARAMETER_SCALES)[:, None]
        table = torch.stack([self._state.sharpness * sharpness.exp(), shift, gain.exp(), bias])
        self._state.gates = table.split(list(self.widths), 1) if self.widths else ()
        try:
            return torch.autograd.grad(loss, delta, create_graph=gates.requires_grad)[0]
        finally:
            self._state.gates = None
