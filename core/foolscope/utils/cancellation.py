"""Cancelling a torch computation between two of its layers."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch


class ComputationCancelled(BaseException):
    """Not an `Exception`, like asyncio's, so that no handler of model errors reports it as a failure."""


def cancel_when(is_cancelled: Callable[[], object]) -> AbstractContextManager[None]:
    """Raise `ComputationCancelled` in this thread's forward or backward pass, once `is_cancelled()` is true.

    It is polled whenever autograd saves or reads a tensor, so a pass without gradients runs to its end.
    """

    def poll_cancellation(tensor: torch.Tensor) -> torch.Tensor:
        if is_cancelled():
            raise ComputationCancelled
        return tensor.detach()  # a saved output that kept its `grad_fn` would form a reference cycle

    return torch.autograd.graph.saved_tensors_hooks(poll_cancellation, poll_cancellation)
