"""One visitor's server-side state."""

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextvars import Context
from dataclasses import dataclass, field, is_dataclass
from functools import cached_property
from typing import Literal

import torch

from foolscope.attacks.gaker.video import VideoState
from foolscope.runs.recorder import Progress
from foolscope.runs.schema import RunMetadata
from foolscope.ui.attack_tab import AttackTab, AttackTabState
from foolscope.ui.backend import Job
from foolscope.ui.evaluation_tab import EvaluationTabState

Tab = Literal["universal", "target", "camera", "stress", "how"]
TaskStatus = Literal["created", "loading", "queued", "running", "finished"]
LossReason = Literal["restart", "idle", "memory"]


@dataclass(eq=False)
class Task:
    """A job that a visitor submitted, and its execution state."""

    tab: Tab
    job: Job
    finish: Callable[["Task"], None]
    """Stores the outcome in the session. Called once, under the session's lock."""
    status: TaskStatus = "created"
    """A task stays "created" until the page calls `job.endpoint` through Gradio's queue."""
    progress: Progress | None = None
    error: str = ""
    stop_reason: str = ""
    """Once set, the job ends, and `progress` is its result."""
    started_at: float = 0
    context: Context = field(default_factory=Context)
    """The context variables of the queued request, from which ZeroGPU reads the visitor's token."""


@dataclass(frozen=True, eq=False)
class CameraStream:
    """The generator's progress on a visitor's camera frames."""

    key: Hashable
    """Changes with the attack's settings and with the frames' shape."""
    record: RunMetadata
    """Of the first frame's run."""
    state: VideoState


@dataclass(eq=False)
class Session:
    """Read and modified only under `lock`."""

    tab: Tab = "universal"
    sections: dict[Tab, str] = field(default_factory=dict)
    """The open section of each tab, which is also the presenter's slide."""
    task: Task | None = None
    notice: str = ""
    """The error message of the last action."""
    lost: bool = False
    """The visitor had work that the server no longer holds. Nothing else is shown until they acknowledge it."""
    lost_reason: LossReason = "restart"
    has_work: bool = False
    presenting: bool = False
    camera: AttackTab = "universal"
    camera_stream: CameraStream | None = None
    """Guarded by the camera's own lock, not by `lock`."""
    on_cpu: bool = False
    """Whether the visitor chose the CPU over a metered GPU."""
    quota_exceeded: bool = False
    seen_at: float = field(default_factory=time.monotonic)
    action_ids: deque[str] = field(default_factory=lambda: deque(maxlen=32))
    """The most recent actions, so that one resent after a network failure is applied once."""
    exports: dict[str, tuple[str, Callable[[], bytes]]] = field(default_factory=dict)
    """The file name and encoder of each export that is not yet downloaded, by the id of its action."""
    tensor_sizes: dict[int, int] = field(default_factory=dict)
    """The result of the last `measure_tensors`. Replaced, never mutated, so it can be read without the lock."""
    revision: int = 0
    """Incremented whenever background work changes what the page shows."""
    listeners: set[Callable[[], object]] = field(default_factory=set)
    lock: threading.RLock = field(default_factory=threading.RLock)
    _attack_tabs: dict[AttackTab, AttackTabState] = field(default_factory=dict)

    def get_attack_tab(self, tab: AttackTab) -> AttackTabState:
        """Return the state of `tab`, which opens on a stored example."""
        if tab not in self._attack_tabs:
            self._attack_tabs[tab] = AttackTabState.from_example(tab)
        return self._attack_tabs[tab]

    @property
    def attack_tabs(self) -> list[AttackTabState]:
        """The attack tabs that have been opened, the shown one first."""
        return sorted(self._attack_tabs.values(), key=lambda state: state.tab != self.tab)

    @cached_property
    def evaluation_tab(self) -> EvaluationTabState:
        return EvaluationTabState()

    def get_running_task(self, tab: Tab) -> Task | None:
        """Return the unfinished task, if it was started from `tab`."""
        return self.task if self.task and self.task.tab == tab else None

    def notify_listeners(self) -> None:
        """Signal that the page is out of date. Safe to call from any thread, without the lock."""
        self.revision += 1
        for listener in self.listeners.copy():
            listener()

    def measure_tensors(self) -> int:
        """Update `tensor_sizes` (bytes by tensor identity) and return their sum: nearly all the session's memory."""
        tabs = [*self._attack_tabs.values(), vars(self).get("evaluation_tab")]
        self.tensor_sizes = {id(tensor): tensor.nbytes for tensor in _find_tensors(tabs, set())}
        return sum(self.tensor_sizes.values())


def _find_tensors(value: object, visited: set[int]) -> Iterator[torch.Tensor]:
    """Yield the tensors that are reachable from `value` through dataclasses, dicts, lists and tuples."""
    if id(value) in visited:
        return
    visited.add(id(value))
    if isinstance(value, torch.Tensor):
        yield value
    elif is_dataclass(value):
        yield from _find_tensors(getattr(value, "__dict__", None), visited)
    elif isinstance(value, dict | list | tuple):
        for child in list(value.values() if isinstance(value, dict) else value):
            yield from _find_tensors(child, visited)
