"""The sections of each tab. One is shown at a time, and each is a slide while presenting."""

from dataclasses import dataclass

from foolscope.data.samples import load_samples
from foolscope.runs.examples import list_benchmarked_examples
from foolscope.ui.attack_tab import AttackTabState
from foolscope.ui.evaluation_tab import EvaluationReport
from foolscope.ui.session import Session


@dataclass(frozen=True)
class Section:
    name: str
    title: str
    panel: str
    """The panel that draws it."""
    group: str = ""
    """A caption that the strip shows before the first section that has it."""
    is_slide: bool = True


_WHY = "Why?"
_WHAT_STOPS_IT = "What stops it?"
_PLOT_TITLES = {
    "transfer": "By model",
    "defences": "By defence",
    "eps": "By strength",
    "access": "By access",
    "judge": "Vision-language model",
    "accuracy": "By strength",
    "attacks": "By attack",
}
_LESSONS = (
    Section("intriuap", "IntriUAP", "how"),
    Section("intriuap_plus", "IntriUAP+", "how"),
    Section("gaker", "GAKer", "how"),
    Section("guided", "GAKer-guided", "how"),
    Section("vlm", "Vision-language models", "how"),
    Section("defences", "Defences", "how"),
    Section("singular", "Singular vectors", "how", "Evidence"),
    Section("control", "Controls", "how", "Evidence"),
    Section("access", "Access", "how", "Evidence"),
)


def list_sections(session: Session) -> list[Section]:
    """Return the sections of the session's current tab, or only the slides while presenting. Never empty."""
    if session.tab == "camera":
        sections = [Section("camera", "Camera", "camera")]
    elif session.tab == "how":
        sections = list(_LESSONS)
    elif session.tab == "stress":
        sections = _list_report_sections(session.evaluation_tab.report)
    else:
        sections = _list_attack_sections(session.get_attack_tab(session.tab))
    if session.get_running_task(session.tab):
        return sections[:1]
    return [section for section in sections if section.is_slide or not session.presenting]


def get_open_section(session: Session) -> Section:
    """Return the section that the visitor opened on the current tab, or the first if that one is unavailable."""
    sections = list_sections(session)
    return next((section for section in sections if section.name == session.sections.get(session.tab)), sections[0])


def _list_attack_sections(state: AttackTabState) -> list[Section]:
    def create_section(name: str, title: str, group: str = "") -> Section:
        return Section(name, title, name, group)

    sections = [create_section("equation", "Result")]
    if not state.view:
        return sections
    is_universal = state.tab == "universal"
    if is_universal:
        sections.append(create_section("gallery", f"{len(load_samples())} photos"))
    sections += [create_section("models", "Other models"), create_section("judge", "Ask")]
    if state.comparison:
        sections.append(create_section("comparison", "Side by side"))
    sections.append(Section("details", "Details", "details", is_slide=False))
    sections.append(create_section("heatmaps", "Heat maps", _WHY))
    sections.append(create_section("layers", "Layers", _WHY) if is_universal else create_section("path", "Path", _WHY))
    if is_universal and list_benchmarked_examples(state.view.run.record.model):
        sections.append(create_section("access", "Access", _WHY))
    sections.append(create_section("fade", "Fade", _WHY))
    sections.append(create_section("defence", "Defences", _WHAT_STOPS_IT))
    return [*sections, Section("copy", "Your copy", "copy", _WHAT_STOPS_IT, is_slide=False)]


def _list_report_sections(report: EvaluationReport) -> list[Section]:
    names = report.get_plot_factories()
    plots = [Section(name, _PLOT_TITLES.get(name, name.capitalize()), "report") for name in names]
    return [*plots, Section("table", "Table", "report", is_slide=False)]
