"""One run as a visitor sees it: on one source image, at one ε, with the results computed for it so far."""

import uuid
from collections.abc import Hashable
from dataclasses import asdict, dataclass, field, replace
from enum import Enum, auto
from functools import cache
from typing import Any

from foolscope.data.images import are_images_equal
from foolscope.errors import require
from foolscope.runs.examples import list_example_paths, load_example
from foolscope.runs.recorder import rescale_run
from foolscope.runs.request import AttackRequest
from foolscope.runs.schema import QuestionSubject, Run
from foolscope.runs.scoring import replace_source

ONE_PASS_GENERATOR = "one-pass"
TUNING_SETTINGS = ("seed", "effort", "steps", "rounds")
"""Settings that tune the next run. Changing one leaves the shown run in place and marks it stale."""


class Origin(Enum):
    STORED = auto()
    CRAFTED = auto()
    OPENED = auto()


@dataclass(frozen=True)
class VQAOptions:
    """What the visitor changed about the questions. Hashable, since it is part of a computation's key."""

    subjects: tuple[tuple[QuestionSubject, str], ...] = ()
    """Only the subjects that the visitor typed."""
    question: str = ""
    paper_wording: bool = False


@dataclass(eq=False)
class ResultStore:
    """Results and error messages of computations, each under the computation that produced it."""

    results: dict[Hashable, Any] = field(default_factory=dict)
    errors: dict[Hashable, str] = field(default_factory=dict)


@dataclass(eq=False)
class RunView(ResultStore):
    """The source image and ε of a view are immutable: another image or ε is another view.

    A slow result is therefore always stored on the view that it describes, whether or not that is still shown.
    """

    run: Run = field(kw_only=True)
    origin: Origin = field(kw_only=True)
    request: AttackRequest = field(kw_only=True)
    """The values of the controls while this view is shown."""
    parent: "RunView | None" = None
    """The view that this one was rescaled from, or moved from to another source image."""
    key: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Names the crafted run in menus: an example's name, or a random id. Shared with derived views."""
    answered_options: dict[str, VQAOptions] = field(default_factory=dict)
    """By judge name, the options of its answers in `run`; absent for the defaults."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @classmethod
    def from_run(cls, run: Run, origin: Origin) -> "RunView":
        """Create the view of a run that was read from a file."""
        record = run.record
        request = AttackRequest.from_run(run)
        require(
            record.attack.universal == (request.attack.needs == "nothing"),
            f"Invalid run.json: attack.universal={record.attack.universal} "
            f"does not match attack.kind={record.attack.kind!r}.",
        )
        attack = replace(request.attack, eps=record.eps, stop_after=None, rescale=None)
        if origin is Origin.STORED:
            attack = replace(attack, effort="live")  # the start button must answer in seconds
        is_one_pass = request.generator == ONE_PASS_GENERATOR and attack.steps == 0
        generator = ONE_PASS_GENERATOR if is_one_pass else None
        return cls(run=run, origin=origin, request=replace(request, attack=attack, generator=generator))

    @property
    def root(self) -> "RunView":
        return self.parent or self

    @property
    def is_classified(self) -> bool:
        """Whether the first classifier has labelled the adversarial image."""
        return self.run.record.top("adversarial") is not None

    def can_show(self, request: AttackRequest) -> bool:
        """Return whether this run is the result of `request`, up to tuning, rescaling and a universal run's image."""
        root = self.root
        record = root.run.record
        is_rescalable = root.request.attack.rescalable and record.rescaled_from is None
        return _has_same_config(root.request, request) and (is_rescalable or request.attack.eps == record.eps)

    def derive_view(self, request: AttackRequest) -> "RunView":
        """Return this run at the ε and on the source image of `request`, for which `can_show` is true."""
        eps = request.attack.eps
        for view in (self, self.root):
            if view.run.record.eps == eps and are_images_equal(view.run.source, request.source):
                return view
        run = self.run if eps == self.run.record.eps else rescale_run(self.root.run, eps)
        if request.source is not None and not are_images_equal(run.source, request.source):
            run = replace_source(run, request.source)
        derived_request = replace(self.request, attack=replace(self.request.attack, eps=eps), source=request.source)
        return RunView(run=run, origin=self.origin, request=derived_request, parent=self.root, key=self.key)

    def has_same_tuning(self, request: AttackRequest) -> bool:
        """Return whether `request` has this run's values for all of `TUNING_SETTINGS`."""
        own, other = asdict(self.request.attack), asdict(request.attack)
        return all(own.get(name) == other.get(name) for name in TUNING_SETTINGS)


def _get_config(request: AttackRequest) -> tuple[object, ...]:
    settings = {name: value for name, value in asdict(request.attack).items() if name not in (*TUNING_SETTINGS, "eps")}
    target_name = request.target.name if request.target else None
    return request.attack.kind, settings, list(request.models), request.judge, request.generator, target_name


def _has_same_config(first: AttackRequest, second: AttackRequest) -> bool:
    if _get_config(first) != _get_config(second):
        return False
    if first.attack.needs == "nothing":
        return True
    target_images = [request.target.photo if request.target else None for request in (first, second)]
    return are_images_equal(first.source, second.source) and are_images_equal(*target_images)


@cache
def get_shared_example_view(name: str) -> RunView:
    """Return the view of a stored example that all visitors share. It is read-only: show `load_example_view`'s copy."""
    return replace(RunView.from_run(load_example(name), Origin.STORED), key=name)


def load_example_view(name: str) -> RunView:
    """Return a visitor's own view of the stored example `name`, to which results may be added."""
    shared = get_shared_example_view(name)
    return RunView(run=shared.run, origin=shared.origin, request=shared.request, key=name)


def list_example_names(*, universal: bool) -> list[str]:
    """Return the names of the stored universal runs, or of the stored per-image runs."""
    return [name for name in list_example_paths() if load_example(name).record.attack.universal == universal]
