"""Progress events of long-running generators, and helpers that consume them."""

import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass

import torch

from foolscope.metadata import AttackMetadata
from foolscope.perturbation import Perturbation

DEFAULT_INTERVAL_SECONDS = 0.25


@dataclass(frozen=True)
class ProgressEvent:
    """A detached snapshot after step `done` of `total`. Tensors stay on the device, so it costs no host sync."""

    phase: str
    done: int
    total: int
    score: torch.Tensor | float | None = None
    perturbation: Perturbation | None = None
    """None until the attack has updated it: a random initialization is not a result."""
    metadata: AttackMetadata | None = None
    alignment: torch.Tensor | None = None
    """Each visible layer's term of IntriUAP's Eq. 5."""


class Throttle:
    """Passes the first and last event of each phase, and one event in every `interval_seconds` between them."""

    def __init__(self, interval_seconds: float = DEFAULT_INTERVAL_SECONDS) -> None:
        self._interval_seconds = interval_seconds
        self._last_phase = ""
        self._last_time = -math.inf

    def should_emit(self, event: ProgressEvent) -> bool:
        """Return whether `event` passes. If it does, the interval restarts."""
        now = time.monotonic()
        is_phase_boundary = event.phase != self._last_phase or event.done == event.total
        if not is_phase_boundary and now - self._last_time < self._interval_seconds:
            return False
        self._last_phase = event.phase
        self._last_time = now
        return True


def throttle_events(
    events: Iterable[ProgressEvent], interval_seconds: float = DEFAULT_INTERVAL_SECONDS
) -> Iterator[ProgressEvent]:
    """Return the `events` that pass a `Throttle`."""
    return filter(Throttle(interval_seconds).should_emit, events)


def get_last_item[T](items: Iterable[T]) -> T:
    """Exhaust `items`, which must not be empty, in constant memory, and return the last one."""
    (item,) = deque(items, maxlen=1)
    return item


def get_return_value[T](
    generator: Generator[ProgressEvent, None, T], consume: Callable[[Iterator[ProgressEvent]], object] = get_last_item
) -> T | None:
    """Pass the events of `generator` to `consume`; return its return value, or None if `consume` stopped early."""
    return_values = []

    def forward_events() -> Iterator[ProgressEvent]:
        return_values.append((yield from generator))

    consume(forward_events())
    return return_values[0] if return_values else None
