"""Run by test_devices.py: everything on a stand-in device that holds real values and, like CUDA, refuses to mix.

Registering a device cannot be undone and uses a private part of torch, hence a process of its own.
"""

import contextlib
import sys
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("standin")
DEVICE, aten = torch.device("standin", 0), torch.ops.aten
INDEXING = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}


class FakeDeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        tensor.held = values
        return tensor

    def __tensor_flatten__(self):
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return FakeDeviceTensor(inner["held"])

    def __repr__(self):
        return f"FakeDeviceTensor{tuple(self.shape)}"

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return compute(operator, args, dict(kwargs or {}))


def compute(operator, args, kwargs):
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    wrappers = {id(each.held): each for each in tensors if isinstance(each, FakeDeviceTensor)}
    may_mix = operator is aten.copy_.default or (operator in INDEXING and isinstance(args[0], FakeDeviceTensor))
    if wrappers and not may_mix and any(each.dim() and not isinstance(each, FakeDeviceTensor) for each in tensors):
        raise RuntimeError(f"two devices in {operator}")
    remote = kwargs["device"].type == DEVICE.type if kwargs.get("device") is not None else bool(wrappers)
    if remote and kwargs.get("device") is not None:
        assert kwargs.get("generator") is None, "a CPU generator cannot fill a tensor on a device"
        kwargs["device"] = torch.device("cpu")
    plain_args, plain_kwargs = tree_map_only(FakeDeviceTensor, lambda each: each.held, (args, kwargs))
    result = operator(*plain_args, **plain_kwargs)
    if operator is aten.copy_.default:
        return args[0]
    return (
        tree_map_only(
            torch.Tensor, lambda each: wrappers[id(each)] if id(each) in wrappers else FakeDeviceTensor(each), result
        )
        if remote
        else result
    )


class Dispatch(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return compute(operator, args, dict(kwargs or {}))


class Constructors(TorchFunctionMode):
    """These build a tensor from Python values below the dispatcher."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is torch.tensor and torch.device(kwargs.get("device") or "cpu").type == DEVICE.type:
            return function(*args, **kwargs | {"device": None}).to(DEVICE)
        if function is torch.Tensor.new_tensor and isinstance(args[0], FakeDeviceTensor):
            return torch.tensor(args[1], dtype=args[0].dtype).to(DEVICE)
        if function is torch.Tensor.__getitem__ and isinstance(args[0], FakeDeviceTensor):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            args = args[0], tuple(torch.tensor(list(i)) if isinstance(i, list | range) else i for i in indices)
        if (
            function is torch.Tensor.__setitem__
            and isinstance(args[0], FakeDeviceTensor)
            and isinstance(args[2], int | float)
        ):
            args = *args[:2], torch.tensor(args[2], dtype=args[0].dtype)
        return function(*args, **kwargs)


def main(photos, out):
    from exercises import exercise_everything

    with Constructors(), Dispatch(), torch.autograd.set_multithreading_enabled(False):
        with contextlib.suppress(RuntimeError):
            torch.ones(2, device=DEVICE) + torch.ones(2)
            sys.exit("The stand-in does not refuse mixed devices.")
        exercise_everything(DEVICE, Path(photos), Path(out))


if __name__ == "__main__":
    main(*sys.argv[1:])
