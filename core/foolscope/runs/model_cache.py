"""Loaded models, kept for reuse within a memory budget."""

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch

from foolscope.attacks.gaker.checkpoint import GeneratorCheckpoint, load_generator
from foolscope.errors import require
from foolscope.models.classifier import Classifier
from foolscope.vlm.base import VisionLanguageModel
from foolscope.vlm.factory import load_judge

BUDGET_BYTES = 1.8e9  # for classifiers only; judges are fixed at launch and never evicted

type _Key = tuple[str, ...]


class _Entry(NamedTuple):
    model: Any
    byte_count: int = 0
    """The size that counts toward the budget. An entry of size 0 is never evicted."""


class ModelCache:
    """A thread-safe LRU cache. Each model loads once, and a load blocks only the callers that need that model."""

    def __init__(self, device: torch.device, budget: float = BUDGET_BYTES) -> None:
        """Models load on `device`. Classifiers are evicted while their parameters exceed `budget` bytes."""
        self.device = device
        self._budget = budget
        self._entries: OrderedDict[_Key, _Entry] = OrderedDict()
        self._loading_locks: defaultdict[_Key, threading.Lock] = defaultdict(threading.Lock)
        self._lock = threading.Lock()

    @classmethod
    def from_models(cls, models: Sequence[Classifier]) -> Self:
        """Create a cache that serves `models` under their own names, which must be distinct."""
        cache = cls(models[0].device)
        cache._entries.update({("classifier", model.name): _Entry(model) for model in models})
        require(
            len(cache._entries) == len({*models}),
            f"Two of these models have one name: {[model.name for model in models]}. Give each a name of its own.",
        )
        return cache

    def get_classifier(self, name: str) -> Classifier:
        """Return the classifier that `load_classifier(name)` gives."""
        from foolscope.models.factory import load_classifier  # timm takes seconds to import

        return self._get_or_load(("classifier", name), lambda: load_classifier(name, self.device))

    def get_generator(self, name: str, source: str | None = None) -> GeneratorCheckpoint | None:
        """Return the generator at `source`, or the default one, for the classifier `name`."""
        key = ("generator", name, source or "")
        return self._get_or_load(key, lambda: load_generator(self.get_classifier(name), source))

    def get_vlm(self, name: str, *, download: bool = True) -> VisionLanguageModel:
        """Return the vision-language model that `load_judge(name)` gives."""
        return self._get_or_load(("judge", name), lambda: load_judge(name, self.device, download=download))

    def _get_or_load[T](self, key: _Key, load: Callable[[], T]) -> T:
        with self._lock:
            loading_lock = self._loading_locks[key]
        with loading_lock:
            with self._lock:
                if key in self._entries:
                    self._entries.move_to_end(key)
                    return self._entries[key].model
            model = load()  # outside `_lock`, since it may download for minutes
            with self._lock:
                self._entries[key] = _Entry(model, _count_evictable_bytes(model))
                self._evict_over_budget(newest_key=key)
            return model

    def _evict_over_budget(self, newest_key: _Key) -> None:
        evictable_keys = [key for key, entry in self._entries.items() if entry.byte_count and key != newest_key]
        while evictable_keys and sum(entry.byte_count for entry in self._entries.values()) > self._budget:
            del self._entries[evictable_keys.pop(0)]


def _count_evictable_bytes(model: object) -> int:
    return sum(parameter.nbytes for parameter in model.network.parameters()) if isinstance(model, Classifier) else 0
