"""One diagram of each method, illustrated with a run's own images and results. No model is needed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch

from foolscope.constants import Theme
from foolscope.data.images import UInt8Image
from foolscope.errors import require
from foolscope.models.registry import get_model_title
from foolscope.reporting import formatting
from foolscope.reporting.slide_builder import CONTENT_WIDTH, MARGIN, Box, SlideBuilder
from foolscope.reporting.vqa_table import group_answers
from foolscope.runs.naming import format_caption, get_target_name
from foolscope.runs.schema import ImageRole, Run
from foolscope.transforms import CHANNELS

_ARROW_LENGTH = 0.7
_DETAIL_SIDE = 64  # pixels of a pattern that its close-up shows


@dataclass(frozen=True, eq=False)
class _Node:
    """A stage of a method: an image, or text in a box, with a title above and a note below."""

    title: str
    content: UInt8Image | str
    note: str = ""
    role: str = "muted"


@dataclass(frozen=True)
class _Diagram:
    headline: str
    origin: str
    """Which parts are a paper's, and which are ours."""
    nodes: Sequence[_Node]
    feedback: tuple[int, int, str] | None = None
    """An arrow back from one node's index to another's, and its label."""


def _create_image_node(run: Run, role: ImageRole, title: str) -> _Node:
    """Return the run's image `role`, noted with the classifier's label if it has one."""
    record = run.record
    predictions = record.top(role)
    if not (predictions and record.top("source")):
        return _Node(title, run.picture(role))
    colour = "target" if role == "target" else formatting.get_attack_status(record, role).role
    return _Node(title, run.picture(role), f"“{predictions[0].label}”", colour)


def _create_pattern_node(run: Run) -> _Node:
    return _Node("The pattern", run.perturbation.picture(), f"amplified ×{run.perturbation.amplification}")


def _create_intriuap_diagram(run: Run) -> _Diagram:
    layers = _Node("Each layer", "has one input that it amplifies most: its top singular vector", "from weights alone")
    return _Diagram(
        "IntriUAP: one pattern for every photo, from the weights alone",
        "The paper's method",
        [layers, _create_pattern_node(run), _create_image_node(run, "adversarial", "Added to any photo")],
        (1, 0, "Adjust the pattern until its effect lines up with every layer's vector"),
    )


def _create_intriuap_plus_diagram(run: Run) -> _Diagram:
    detail = run.perturbation.picture()[:, :_DETAIL_SIDE, :_DETAIL_SIDE]
    nodes = [
        _Node("A texture", detail, f"close up, ×{run.perturbation.amplification}"),
        _Node("Added to", "synthetic backgrounds", "no real photo"),
        _Node("Drives", "one deep layer, or one class"),
        _create_image_node(run, "adversarial", "On any photo"),
    ]
    return _Diagram(
        "IntriUAP+: a texture that outweighs the photo",
        "Ours. It uses no singular vectors",
        nodes,
        (2, 0, "Adjust the texture along the gradient"),
    )


def _create_gaker_diagram(run: Run) -> _Diagram:
    target = _Node("Any target", get_target_name(run.record) or "a photo", role="target")
    if run.target is not None:
        target = _create_image_node(run, "target", "Any target")
    nodes = [
        target,
        _Node("Classifier", "gives the target's features", "frozen"),
        _Node("Generator", "redraws the source within ±ε", "one forward pass"),
        _create_image_node(run, "adversarial", "Adversarial"),
    ]
    return _Diagram(
        "GAKer: one generator for any target",
        "The paper's method",
        nodes,
        (3, 2, "In training: bring its features close to the target's"),
    )


def _create_guided_diagram(run: Run) -> _Diagram:
    generated = _Node("A first result", "after a few rounds")
    if run.generated:
        generated = _create_image_node(run, "generator", "A first result")
    nodes = [
        _create_image_node(run, "source", "Photo"),
        _Node("Generator", "also reads the classifier's gradient"),
        generated,
        _create_image_node(run, "adversarial", "After refinement"),
    ]
    return _Diagram(
        "The guided variant: generate, then refine on random views",
        "Ours: the gradient input, the rounds and the refinement",
        nodes,
        (2, 1, "Each round costs a backward pass"),
    )


def _create_vlm_diagram(run: Run) -> _Diagram:
    nodes = [_Node("Adversarial", run.picture("adversarial"))]
    rows_by_question = group_answers(run.record.vqa_results[:1])
    if rows_by_question:
        question, (row, *_) = max(rows_by_question.items(), key=lambda item: item[1][0].status.role == "target")
        threat_model = str(run.record.get_threat_model(run.record.vqa_results[0].judge))
        nodes.append(_Node(row.judge_title, question, threat_model))
        nodes.append(_Node("Answer", row.adversarial, f"clean photo: {row.clean}", row.status.role))
    else:
        nodes.append(_Node("A second model", "reads the picture and a question"))
        nodes.append(_Node("Answer", "Yes or No", "not yet asked"))
    return _Diagram(
        "A vision-language model is asked what it sees",
        "The yes/no test is the GAKer paper's. The models, sentences and clean control are ours",
        nodes,
    )


def _create_defences_diagram(run: Run) -> _Diagram:
    record = run.record
    jpeg = CHANNELS["jpeg"]
    defended = _Node(f"After {jpeg.title}", jpeg.apply(run.picture("adversarial")), "real 8-bit pixels")
    classifier = _Node(get_model_title(record.model), "reads the defended picture")
    if result := record.survival.get("jpeg"):
        status = formatting.get_label_status(record, result.clean.label, result.adversarial.label)
        classifier = _Node(classifier.title, f"“{result.adversarial.label}”", status.text, status.role)
    return _Diagram(
        "A defence changes the picture; an attacker can plan for that",
        "BPDA and EOT are standard methods, and in neither paper. This attack with them is ours",
        [_create_image_node(run, "adversarial", "Adversarial"), defended, classifier],
        (2, 0, "To attack through it, send the gradient back through a smooth copy"),
    )


DIAGRAMS: dict[str, Callable[[Run], _Diagram]] = {
    "intriuap": _create_intriuap_diagram,
    "intriuap_plus": _create_intriuap_plus_diagram,
    "gaker": _create_gaker_diagram,
    "guided": _create_guided_diagram,
    "vlm": _create_vlm_diagram,
    "defences": _create_defences_diagram,
}


def build_diagram(name: str, run: Run, theme: Theme = "light") -> Figure:
    """Return the diagram `name`, a key of `DIAGRAMS`, as a 16:9 slide. `run` needs a source image."""
    require(name in DIAGRAMS, f"name must be one of {', '.join(DIAGRAMS)}; got {name!r}.")
    diagram = DIAGRAMS[name](run)
    slide = SlideBuilder(diagram.headline, f"Pictures and labels from this run: {format_caption(run.record)}", theme)
    slide.draw_text(Box(MARGIN, 0.95, CONTENT_WIDTH, 0.6), diagram.origin, 25, "muted")
    columns = Box(MARGIN, 2.45, CONTENT_WIDTH, 3.3).split_columns(len(diagram.nodes), _ARROW_LENGTH)
    for column, node in zip(columns, diagram.nodes, strict=True):
        _draw_node(slide, column, node)
    for column in columns[:-1]:
        start = (column.x + column.width + 0.05, column.y + column.height / 2)
        _draw_arrow(slide, start, (start[0] + _ARROW_LENGTH - 0.1, start[1]))
    if diagram.feedback:
        start_index, end_index, label = diagram.feedback
        start_x, end_x = (columns[index].x + columns[index].width / 2 for index in (start_index, end_index))
        slide.axes.plot([start_x, start_x, end_x], [6.7, 7.3, 7.3], color=slide.palette.foreground, linewidth=4)
        _draw_arrow(slide, (end_x, 7.33), (end_x, 6.65))
        centre = (start_x + end_x) / 2
        half_width = min(centre - MARGIN, MARGIN + CONTENT_WIDTH - centre)
        slide.draw_text(Box(centre - half_width, 7.4, 2 * half_width, 1), label, 26, align="center")
    return slide.figure


def _draw_node(slide: SlideBuilder, box: Box, node: _Node) -> None:
    slide.draw_text(box.place_above(0.7), node.title, 27, bold=True, align="center")
    note_role = "muted" if isinstance(node.content, str) else node.role
    slide.draw_text(box.place_below(0.85, 0.03), node.note, 25, note_role, bold=note_role != "muted", align="center")
    if isinstance(node.content, str):
        inner = box.scale_sides(0.88, 0.88)
        palette = slide.palette
        slide.axes.add_patch(
            FancyBboxPatch(inner[:2], *inner[2:], boxstyle="round,pad=0.17", lw=2, fc=palette.card, ec=palette.muted)
        )
        is_result = node.role != "muted"
        slide.draw_text(
            inner, node.content, 28, node.role if is_result else "foreground", bold=is_result, align="center"
        )
    else:
        slide.draw_image(box, node.content)


def _draw_arrow(slide: SlideBuilder, start: tuple[float, float], end: tuple[float, float]) -> None:
    slide.axes.add_patch(
        FancyArrowPatch(start, end, arrowstyle="-|>", mutation_scale=32, linewidth=4, color=slide.palette.foreground)
    )
