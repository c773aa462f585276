"""One visitor's state on one attack tab."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from foolscope.attacks.base import Target
from foolscope.constants import DEFAULT_SURROGATES
from foolscope.data.images import UInt8Image, are_images_equal
from foolscope.errors import FoolscopeError, require
from foolscope.runs.request import AttackRequest
from foolscope.runs.schema import Run
from foolscope.ui.run_view import (
    ONE_PASS_GENERATOR,
    Origin,
    ResultStore,
    RunView,
    VQAOptions,
    get_shared_example_view,
    list_example_names,
    load_example_view,
)
from foolscope.ui.settings import get_method, is_transfer_attack, replace_method, replace_setting

AttackTab = Literal["universal", "target"]

HISTORY_LENGTH = 6
OTHER_MODELS = ("vgg16", "resnet50", "densenet121", "vit_b_16")
DEFAULT_DEFENCE = ("jpeg", 50.0)
OPENING_EXAMPLES: dict[AttackTab, str] = {"universal": "universal_vgg16_paper", "target": "target_dog_to_koala"}


@dataclass(eq=False)
class AttackTabState:
    """`request` is what the controls hold and the start button runs; `view` is the finished run of that request.

    Only `set_request` chooses `view`, so the two cannot disagree. `view` is None if there is no such run yet.
    """

    tab: AttackTab
    request: AttackRequest
    view: RunView | None = None
    history: list[RunView] = field(default_factory=list)
    """The visitor's own runs, newest first."""
    comparison: RunView | None = None
    """The run that is shown beside `view`."""
    other_models: tuple[str, ...] = OTHER_MODELS
    vqa_options: VQAOptions = field(default_factory=VQAOptions)
    judge: str | None = None
    """The vision-language model whose answers are shown; None until the visitor chooses one or asks a question."""
    defence: tuple[str, float] = DEFAULT_DEFENCE
    """The key in `DEFENCE_TYPES` and the level that the Defences section applies."""
    accepted_phrase: str = ""
    """A target name that the visitor confirmed although it is not a class."""
    target_results: ResultStore = field(default_factory=ResultStore)
    """For the current target image."""
    has_chosen_source: bool = False
    source_note: str = ""
    status: str = ""
    revision: int = 0
    """Incremented by every `set_request`."""
    _last_target_image: UInt8Image | None = None
    _transfer_models: Sequence[str] = DEFAULT_SURROGATES

    @classmethod
    def from_example(cls, tab: AttackTab) -> "AttackTabState":
        """Create the state that a new visitor finds on `tab`."""
        view = load_example_view(OPENING_EXAMPLES[tab])
        state = cls(tab, view.request)
        state.open_view(view)
        return state

    @property
    def is_stale(self) -> bool:
        """Whether a tuning setting has changed since the shown run was crafted."""
        return self.view is not None and not self.view.has_same_tuning(self.request)

    @property
    def defence_name(self) -> str:
        key, level = self.defence
        return f"{key}{level:g}"

    def set_request(self, request: AttackRequest) -> None:
        """Set the controls to `request`, and show the run that matches it best."""
        previous = self.request
        is_same_source = are_images_equal(request.source, previous.source)
        is_same_image = are_images_equal(_get_target_image(request), _get_target_image(previous))
        if not is_same_source:
            self.source_note = ""
        if not is_same_image:
            self.target_results = ResultStore()
        if not (is_same_source and is_same_image and get_target_text(request) == get_target_text(previous)):
            self.vqa_options = replace(self.vqa_options, subjects=())
        if (target_image := _get_target_image(request)) is not None:
            self._last_target_image = target_image
        self.request = request
        self.revision += 1
        self.status = ""
        self.view = self._find_best_view(request)
        if self.comparison:
            self.set_comparison(self.comparison)

    def _find_best_view(self, request: AttackRequest) -> RunView | None:
        """Prefer a run crafted at this very ε, then the visitor's own, then the nearest ε, then the same tuning."""
        own_views = [*filter(None, [self.view]), *self.history]
        examples = map(get_shared_example_view, list_example_names(universal=self.tab == "universal"))
        candidates = [(view, False) for view in own_views] + [(view, True) for view in examples]

        def rank_candidate(candidate: tuple[RunView, bool]) -> tuple[bool, bool, int, bool]:
            view, is_shared = candidate
            distance = abs(view.root.run.record.eps - request.attack.eps)
            return distance > 0, is_shared, distance, not view.has_same_tuning(request)

        matches = [(view, is_shared) for view, is_shared in candidates if view.can_show(request)]
        if not matches:
            return None
        view, is_shared = min(matches, key=rank_candidate)
        return (load_example_view(view.key) if is_shared else view).derive_view(request)

    def set_comparison(self, view: RunView | None) -> None:
        """Show `view` beside the current run. A universal run is applied to the current source image."""
        if view and self.tab == "universal":
            view = view.derive_view(replace(view.request, source=self.request.source))
        self.comparison = view

    def open_view(self, view: RunView, *, keep_source: bool = True) -> None:
        """Show `view` and load its settings into the controls.

        With `keep_source`, a universal run is applied to the source image that the visitor chose, if any.
        """
        request = view.request
        self.has_chosen_source = self.has_chosen_source and keep_source and self.tab == "universal"
        if request.source is None or self.has_chosen_source:
            request = replace(request, source=self.request.source)
        self.view = view
        self.accepted_phrase = get_target_text(request)
        self.set_request(request)
        self.vqa_options = next(iter(view.answered_options.values()), VQAOptions())

    def add_to_history(self, view: RunView) -> None:
        self.history = [view, *self.history][:HISTORY_LENGTH]

    def find_view(self, key: str) -> RunView:
        """Return the visitor's run or the stored example whose `RunView.key` is `key`."""
        if view := next((view for view in self.history if view.key == key), None):
            return view
        require(key in list_example_names(universal=self.tab == "universal"), "That run is no longer kept.")
        return load_example_view(key)

    def finish_run(self, run: Run | None, request: AttackRequest, *, error: str, stop_reason: str) -> None:
        """Store the result of the job that ran `request`. `run` is None if the job ended before its first step."""
        if run is None:
            self.status = "That did not work." if error else f"{stop_reason} before there was a result."
            return
        self.view = RunView(run=replace(run, source=request.source), origin=Origin.CRAFTED, request=request)
        self.add_to_history(self.view)
        self.set_request(self.request)
        is_complete = run.record.complete
        self.status = "Done." if is_complete else f"{stop_reason or 'Cut short'}; the partial result is kept."

    def set_source(self, image: UInt8Image, note: str = "") -> None:
        """Set the source image. `note` is shown beside it for as long as it stays."""
        self.set_request(replace(self.request, source=image))
        self.has_chosen_source = True
        self.source_note = note

    def set_target_image(self, image: UInt8Image) -> None:
        """Make `image` the whole target, in place of any name."""
        require(self.tab == "target", "A universal pattern takes no target photo.")
        self.set_request(replace(self.request, target=Target(image)))

    def set_target_name(self, name: str) -> None:
        """Make `name` the whole target. On the Any target tab, an empty name restores the last target image."""
        if self.tab == "universal":
            self.set_request(replace_setting(self.request, "target", name))
        elif not name:
            self.set_request(replace(self.request, target=self._get_image_target()))
        elif get_method(self.request) == ONE_PASS_GENERATOR:
            raise FoolscopeError("The paper's generator takes a target photo, not a name.")
        else:
            self.set_request(replace(self.request, target=Target(name=name)))

    def toggle_target(self) -> None:
        """Switch a baseline attack between targeted and untargeted."""
        require(self.request.attack.needs == "source", "This method needs a target.")
        self.set_request(replace(self.request, target=None if self.request.target else self._get_image_target()))

    def set_method(self, method: str) -> None:
        """Choose an item of `settings.list_methods`, with a target and surrogates that it accepts."""
        require(self.tab == "target", f"tab must be 'target' to choose a method; got {self.tab!r}.")
        request = replace_method(self.request, method)
        lacks_target = request.attack.needs != "source" and not request.target
        if lacks_target or method == ONE_PASS_GENERATOR:
            request = replace(request, target=self._get_image_target())
        self._switch_algorithm(request)

    def set_aim(self, aim: str) -> None:
        """Choose the attack's aim, with the surrogates that suit it."""
        self._switch_algorithm(replace_setting(self.request, "aim", aim))

    def _switch_algorithm(self, request: AttackRequest) -> None:
        """The default ensemble serves transfer only. Other algorithms start on one model, as on the command line."""
        if is_transfer_attack(self.request):
            self._transfer_models = self.request.models
            if not is_transfer_attack(request) and tuple(request.models) == DEFAULT_SURROGATES:
                request = replace(request, models=request.models[:1])
        elif is_transfer_attack(request):
            request = replace(request, models=self._transfer_models)
        self.set_request(request)

    def remove_defence(self) -> None:
        """Take the defence out of the attack, returning to the compared run if that is of the same two images."""
        other = self.comparison
        self.set_request(replace_setting(self.request, "defence", ""))
        if other and other.can_show(replace(other.request, source=self.request.source, target=self.request.target)):
            self.comparison = None
            self.open_view(other)

    def _get_image_target(self) -> Target:
        require(self._last_target_image is not None, "The target needs a name or a photo.")
        return Target(self._last_target_image)


def _get_target_image(request: AttackRequest) -> UInt8Image | None:
    return request.target.photo if request.target else None


def get_target_text(request: AttackRequest) -> str:
    """Return the name that is the whole target of `request`; empty if the target is an image, or there is none."""
    if request.target:
        return request.target.name if request.target.photo is None else ""
    return getattr(request.attack, "target", None) or ""
