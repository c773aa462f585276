"""Device selection, numeric precision and gradient mode."""

import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

import torch

from foolscope.errors import FoolscopeError, get_first_line

_MIN_BFLOAT16_CAPABILITY = 8  # Ampere
_OMP_PAUSE_SOFT = 1


def choose_device(name: str = "auto") -> torch.device:
    """Return the device `name`, after running a kernel on it. "auto" is a usable accelerator, or else the CPU."""
    if name == "auto":
        with suppress(FoolscopeError):  # the installed torch may have no kernels for this GPU
            return choose_device(str(torch.accelerator.current_accelerator(check_available=True) or "cpu"))
        return torch.device("cpu")
    try:
        return torch.ones(1, device=name).add(1).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise FoolscopeError(f"Device {name!r} cannot be used: {get_first_line(error)}") from error


def describe_device(device: torch.device) -> str:
    """Return the GPU's model, or the number of CPU threads, for reporting with a timing."""
    if device.type == "cuda":
        return f"CUDA, {torch.cuda.get_device_name(device)}"
    if device.type == "cpu":
        thread_count = torch.get_num_threads()
        return "CPU, 1 thread" if thread_count == 1 else f"CPU, {thread_count} threads"
    return device.type.upper()


def supports_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has bfloat16 instructions. Emulated, as on a T4, it is far slower than float32.

    Setting the environment variable FOOLSCOPE_FLOAT32 makes this False everywhere.
    """
    if os.environ.get("FOOLSCOPE_FLOAT32"):
        return False
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= _MIN_BFLOAT16_CAPABILITY
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def mixed_precision(device: torch.device, enabled: bool = True) -> AbstractContextManager[object]:
    """Autocast to bfloat16 if `enabled` and `device` supports it; otherwise disable any enclosing autocast.

    For gradients only: a reported prediction is computed under `exact_precision`.
    """
    if enabled and supports_bfloat16(device):
        return torch.autocast(device.type, torch.bfloat16)
    return torch.autocast(device.type, enabled=False) if torch.is_autocast_enabled(device.type) else nullcontext()


class _TF32Override:
    """Disables cuDNN's TF32 convolutions, a process-wide setting, until the last thread that entered has left."""

    def __init__(self) -> None:
        self._settings = torch.backends.cudnn.conv  # type: ignore[attr-defined]
        self._lock = threading.Lock()
        self._entry_count = 0
        self._saved_precision = ""

    def __enter__(self) -> None:
        with self._lock:
            if not self._entry_count:
                self._saved_precision = self._settings.fp32_precision
                self._settings.fp32_precision = "ieee"
            self._entry_count += 1

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if not self._entry_count:
                self._settings.fp32_precision = self._saved_precision


_tf32_override = _TF32Override()


@contextmanager
def exact_precision(device: torch.device) -> Iterator[None]:
    """Compute in IEEE float32 on `device`: no autocast, not even an enclosing one, and no TF32 convolutions."""
    with _tf32_override if device.type == "cuda" else nullcontext(), mixed_precision(device, enabled=False):
        yield


@contextmanager
def enable_gradients() -> Iterator[None]:
    """Override an enclosing `torch.no_grad` or `torch.inference_mode`."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def release_openmp_threads() -> None:
    """End the OpenMP thread team that torch keeps for this thread; its next operation starts a new one.

    While a second thread holds a team, even an idle one, GNU OpenMP puts all workers to sleep between operations,
    and an attack takes 1.5 times as long.
    """
    if sys.platform == "linux" and (pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)):
        pause(_OMP_PAUSE_SOFT)


def release_free_memory() -> None:
    """Return freed heap memory to the system. glibc otherwise keeps the peak of each thread's arena."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
