"""The figure of each section of How it works."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from foolscope.constants import Theme
from foolscope.runs.examples import load_example
from foolscope.runs.schema import Run
from foolscope.ui.attack_tab import OPENING_EXAMPLES, AttackTab
from foolscope.ui.session import Session

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_UNIVERSAL_LESSONS = ("intriuap", "intriuap_plus")


@dataclass(frozen=True)
class LessonFigure:
    create: Callable[[Theme], "Figure"]
    run: Run
    """The run that a diagram shows. The other figures are of the stored runs, and do not depend on it."""
    is_diagram: bool = False


def find_lesson_figure(session: Session, name: str) -> LessonFigure:
    """Return the figure of the section `name`. A diagram shows the run of its method's tab, or else a stored one."""
    from foolscope.reporting import diagrams, method_figures  # importing matplotlib slows start-up

    if name not in diagrams.DIAGRAMS:
        return LessonFigure(method_figures.METHOD_FIGURES[name], load_example(OPENING_EXAMPLES["universal"]))
    tab: AttackTab = "universal" if name in _UNIVERSAL_LESSONS else "target"
    view = session.get_attack_tab(tab).view
    run = view.run if view and view.is_classified else load_example(OPENING_EXAMPLES[tab])
    return LessonFigure(partial(diagrams.build_diagram, name, run), run, is_diagram=True)
