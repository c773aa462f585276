"""View models that several panels share. `templates/parts.html` draws them."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, cast

from foolscope.constants import Theme
from foolscope.data.images import UInt8Image, get_image_shape
from foolscope.metadata import Prediction
from foolscope.perturbation import Perturbation
from foolscope.reporting.display_images import get_crop_fractions
from foolscope.ui import display
from foolscope.ui.attack_tab import AttackTab, AttackTabState
from foolscope.ui.backend import InferenceBackend
from foolscope.ui.computations import Computation
from foolscope.ui.run_view import Origin, RunView
from foolscope.ui.sections import Section, get_open_section
from foolscope.ui.session import Session, Task

ORIGIN_TITLES = {Origin.STORED: "Stored example", Origin.CRAFTED: "Your run", Origin.OPENED: "Opened from a file"}
START_VERBS = {"universal": "Craft", "target": "Run", "stress": "Test"}


@dataclass(frozen=True)
class PanelContext:
    """The inputs of every panel's builder."""

    session: Session
    backend: InferenceBackend
    theme: Theme
    jobs_ahead: int

    @cached_property
    def section(self) -> Section:
        return get_open_section(self.session)

    @property
    def task(self) -> Task | None:
        """The job of the shown tab."""
        return self.session.get_running_task(self.session.tab)

    @property
    def is_attack_tab(self) -> bool:
        return self.session.tab in ("universal", "target")

    @property
    def state(self) -> AttackTabState:
        """Valid if `is_attack_tab`."""
        return self.session.get_attack_tab(cast(AttackTab, self.session.tab))

    @property
    def view(self) -> RunView | None:
        """None while the tab's job runs, so that nothing of an earlier run is drawn beside it."""
        return self.state.view if self.is_attack_tab and not self.task else None


@dataclass(frozen=True)
class Heading:
    text: str
    chip: str = ""
    caption: str = ""


@dataclass(frozen=True)
class Picture:
    url: str
    """Empty for a placeholder."""
    alt: str
    aspect_ratio: float
    """Width over height."""
    crop: tuple[float, float] | None = None
    """The height and width of the model's input region, as fractions of the image's."""
    caption: str = ""
    role: str = ""
    """The palette colour of the caption."""


@dataclass(frozen=True)
class Pending:
    """A result that is being computed, or that failed with `error`."""

    text: str
    error: str = ""


@dataclass(frozen=True)
class Option:
    value: str
    title: str
    is_selected: bool = False
    hint: str = ""


@dataclass(frozen=True)
class Cell:
    """What one model said about one image."""

    text: str
    role: str = ""
    probability: float | None = None
    note: str = ""


@dataclass(frozen=True)
class EndpointCell:
    """A cell that the browser fills, by calling `endpoint` with the visitor's file."""

    id: str
    """Changes with `arguments`, so that a redraw discards the previous result."""
    endpoint: str
    arguments: str
    """Those after the file, as a JSON list."""


@dataclass(frozen=True)
class VerdictRow:
    """One label or question, with a cell for the clean image and then one for each adversarial image."""

    kind: Literal["label", "sentence", "answer", "text"]
    caption: str
    cells: Sequence[Cell | EndpointCell | Pending | None]
    note: str = ""


def create_options(items: Iterable[tuple[str, str]], selected: Collection[str]) -> list[Option]:
    """Return an option for each (value, title) in `items`; `selected` holds values."""
    return [Option(value, title, value in selected) for value, title in items]


def create_picture(
    image: UInt8Image, alt: str, *, caption: str = "", role: str = "", url: str | None = None,
    outline: Perturbation | None = None,
) -> Picture:  # fmt: skip
    """Return a picture with the proportions of `image` that shows `url`, by default `image` itself.

    With `outline`, the region that this perturbation covers is outlined.
    """
    height, width = get_image_shape(image)
    crop = get_crop_fractions(outline, (height, width)) if outline else None
    return Picture(display.get_image_url(image) if url is None else url, alt, width / height, crop, caption, role)


def create_pending(computation: Computation[Any], text: str) -> Pending:
    return Pending(text, computation.error)


def create_label_cell(prediction: Prediction, role: str, note: str = "") -> Cell:
    return Cell(prediction.label, role, prediction.probability, note)
