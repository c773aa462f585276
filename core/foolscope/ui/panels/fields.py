"""View models of form controls. Each carries the `data-do` action and the name that `actions.py` handles."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from foolscope.data.images import MAX_MEGABYTES
from foolscope.ui.evaluation_tab import MAX_PHOTOS
from foolscope.ui.panels.components import Option, Pending
from foolscope.vlm.prompts import MAX_CHARACTERS


@dataclass(frozen=True)
class Choice:
    kind: ClassVar[str] = "choice"
    title: str
    name: str
    options: list[Option]
    style: Literal["segments", "radios", "checkboxes", "menu"] = "segments"
    action: str = "set"


@dataclass(frozen=True)
class Toggle:
    kind: ClassVar[str] = "toggle"
    title: str
    name: str
    is_checked: bool
    action: str = "set"


@dataclass(frozen=True)
class TextField:
    kind: ClassVar[str] = "text"
    max_length: ClassVar[int] = MAX_CHARACTERS
    title: str
    name: str
    value: str
    placeholder: str = ""
    action: str = "set"
    completions: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Slider:
    kind: ClassVar[str] = "slider"
    title: str
    name: str
    value: int
    minimum: int
    maximum: int
    step: int = 1


@dataclass(frozen=True)
class Button:
    title: str
    action: str
    name: str = ""
    value: str = ""


@dataclass(frozen=True)
class Note:
    kind: ClassVar[str] = "note"
    text: str
    buttons: list[Button] = field(default_factory=list)
    is_warning: bool = False


@dataclass(frozen=True)
class FileInput:
    max_files: ClassVar[int] = MAX_PHOTOS
    title: str
    action: str
    name: str = ""
    max_megabytes: int = MAX_MEGABYTES
    is_multiple: bool = False


@dataclass(frozen=True)
class PhotoPicker:
    kind: ClassVar[str] = "picker"
    title: str
    upload: FileInput
    thumbnail_url: str
    """Empty if there is no image."""
    samples: list[Option]
    note: str = ""
    pending: Pending | None = None


@dataclass(frozen=True)
class PhotoSet:
    kind: ClassVar[str] = "photo_set"
    title: str
    upload: FileInput
    can_clear: bool
    skipped: list[str]


@dataclass(frozen=True)
class LayerBar:
    is_visible: bool
    height_percent: int


@dataclass(frozen=True)
class LayerStrip:
    kind: ClassVar[str] = "strip"
    bars: list[LayerBar]
    text: str
    shows_alignment: bool


type FormField = Choice | Toggle | TextField | Slider | Note | PhotoPicker | PhotoSet | LayerStrip
