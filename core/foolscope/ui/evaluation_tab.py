"""One visitor's state on the Stress test tab."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Literal

from foolscope.constants import Theme
from foolscope.data.images import UInt8Image
from foolscope.errors import require
from foolscope.evaluation.audit.findings import Findings
from foolscope.evaluation.results import Row
from foolscope.reporting.palette import PALETTES, Palette
from foolscope.runs.examples import load_example
from foolscope.runs.naming import format_caption
from foolscope.ui.run_view import Origin
from foolscope.utils.paths import CHECKPOINTS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Subject = Literal["universal", "target", "audit"]

MAX_PHOTOS = 100
SWEEP_EPS = (4, 8, 16)
SWEEP_ACCESS = (0.25, 0.5, 0.75, 1.0)
AUDIT_EPS = (1, 2, 4, 8, 16)
EXTRAS = ("eps", "access", "judge")
STORED_STRESS = "universal_resnet50"


@dataclass(frozen=True)
class EvaluationSelection:
    """The values of the tab's controls. Field names are the controls' names."""

    subject: Subject = "universal"
    model: frozenset[str] = frozenset({"resnet50", "densenet121"})
    """The transfer models."""
    defence: frozenset[str] = frozenset()
    extra: frozenset[str] = frozenset()
    """A subset of `EXTRAS`."""
    audited: str = "resnet50"
    strength: frozenset[str] = frozenset({"2", "8"})
    """The audit's values of ε."""


@dataclass(frozen=True, eq=False)
class EvaluationReport:
    """A finished test, with the inputs that it had, since the controls may have changed."""

    result: list[Row] | Findings
    origin: Origin
    caption: str
    selection: EvaluationSelection = field(default_factory=EvaluationSelection)
    photo_names: tuple[str, ...] = ()

    def get_plot_factories(self) -> dict[str, Callable[[Theme], "Figure"]]:
        """Return, by name, a function that draws each plot that the result supports."""
        # Importing matplotlib slows start-up.
        from foolscope.reporting import audit_report, plots, result_plots

        if isinstance(self.result, Findings):
            return {
                "accuracy": partial(audit_report.plot_accuracy_curve, self.result),
                "attacks": partial(plots.plot_audit, self.result),
            }

        def plot_rows(factory: Callable[[Palette], "Figure"], theme: Theme) -> "Figure":
            return factory(PALETTES[theme])

        factories = result_plots.get_plot_factories(self.result)
        return {name: partial(plot_rows, factory) for name, factory in factories.items()}


@cache
def load_example_report() -> EvaluationReport:
    """Return the stored stress test that the tab opens on."""
    rows = [Row.from_dict(row) for row in json.loads((CHECKPOINTS / "stress.json").read_text("utf-8"))]
    caption = f"{format_caption(load_example(STORED_STRESS).record)} · the sample photos"
    return EvaluationReport(rows, Origin.STORED, caption)


@dataclass(eq=False)
class EvaluationTabState:
    selection: EvaluationSelection = field(default_factory=EvaluationSelection)
    photos: dict[str, UInt8Image] = field(default_factory=dict)
    """The visitor's own, by name. If empty, the samples are used."""
    skipped: list[str] = field(default_factory=list)
    """For each upload that could not be used, its name and the cause."""
    report: EvaluationReport = field(default_factory=load_example_report)
    status: str = ""

    @property
    def is_stale(self) -> bool:
        """Whether the controls or photos have changed since the shown report."""
        return self.selection != self.report.selection or tuple(self.photos) != self.report.photo_names

    def set_control(self, name: str, value: str) -> None:
        """Set the field `name` of the selection, or toggle `value` in it if it is a set."""
        current = getattr(self.selection, name)
        updated: Any = current ^ {value} if isinstance(current, frozenset) else value
        self.selection = replace(self.selection, **{name: updated})
        self.status = ""

    def add_photo(self, name: str, image: UInt8Image) -> None:
        """Add `image` to the earlier uploads, with a suffix if `name` is taken."""
        require(len(self.photos) < MAX_PHOTOS, f"At most {MAX_PHOTOS} photos are used.")
        unique_name = f"{name} ({len(self.photos) + 1})" if name in self.photos else name
        self.photos[unique_name] = image

    def add_skipped(self, message: str) -> None:
        require(len(self.skipped) < MAX_PHOTOS, f"{MAX_PHOTOS} files could not be read. Choose photos.")
        self.skipped.append(message)
