import io
import re
from dataclasses import replace
from itertools import combinations
from typing import get_args

import matplotlib
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.container import BarContainer
from matplotlib.text import Text
from PIL import Image
from tiny_models import FakeVLM, replace_run_text

from foolscope import TargetAttack, craft_target
from foolscope.constants import Slide
from foolscope.data.class_names import get_imagenet_labels
from foolscope.data.images import to_pil
from foolscope.errors import FoolscopeError
from foolscope.evaluation.results import Row
from foolscope.explain import View, explain_run
from foolscope.metrics import compute_wilson_interval
from foolscope.reporting import formatting, method_figures, slides, text_layout
from foolscope.reporting.diagrams import DIAGRAMS, build_diagram
from foolscope.reporting.export import build_slide, export_deck, export_slide
from foolscope.reporting.result_plots import plot_results
from foolscope.reporting.style import render_figure
from foolscope.runs.examples import load_example
from foolscope.runs.naming import format_caption
from foolscope.runs.recorder import rescale_run
from foolscope.runs.schema import TextAnswer, VQAAnswer, VQAResult

ATTACK = Row(
    run="a", method="IntriUAP", model="vgg16", setting="white-box", white_box=True, access=1.0,
    perturbation="attack", eps=10, metric="fooled", hits=18, n=20,
)  # fmt: skip
HALF = replace(ATTACK, run="b", setting="semi-white-box, 8 of 16 layers", white_box=False, access=0.5, hits=10)
NOISE = replace(ATTACK, run="", method="Random noise", setting="", access=None, perturbation="noise", hits=2)


@pytest.fixture
def run():
    return load_example("target_dog_to_koala")


@pytest.fixture(scope="module")
def tiny_run(model, photos):
    return craft_target(photos[0], photos[1], [model], TargetAttack(eps=64, steps=12))


@pytest.fixture(scope="module")
def explanations(tiny_run, model):
    return explain_run(tiny_run, model, get_args(View), "jpeg50", FakeVLM(model))


def create_vqa_result(judge, source=(0.9, 0.1), target=(0.1, 0.9), **fields):
    answers = [
        VQAAnswer(role="source", question="Any dog?", clean=source[0], adversarial=source[1]),
        VQAAnswer(role="target", question="Any koala?", clean=target[0], adversarial=target[1]),
    ]
    return VQAResult(judge=judge, weights="", things={"source": "dog", "target": "koala"}, answers=answers, **fields)


def replace_vqa_results(run, first, *rest):
    return run.with_record(interview=first, additional_interviews=list(rest))


def assert_texts_fit(figure):
    renderer = FigureCanvasAgg(figure).get_renderer()
    boxes = [text.get_window_extent(renderer) for text in figure.axes[0].texts if text.get_text().strip()]
    assert all(figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max) for box in boxes)
    assert not any(first.padded(-1).overlaps(second.padded(-1)) for first, second in combinations(boxes, 2))


def list_texts(figure):
    return [" ".join(text.get_text().split()) for text in figure.findobj(Text) if text.get_text().strip()]


def list_bar_groups(figure):
    return [each for each in figure.axes[0].containers if isinstance(each, BarContainer)]


def list_bar_heights(figure):
    return [[bar.get_height() for bar in each] for each in list_bar_groups(figure)]


def list_line_points(figure):
    return [each.lines[0].get_xydata().tolist() for each in figure.axes[0].containers]


def test_slide_is_16_by_9_in_each_format_and_theme(run):
    light, dark = (Image.open(io.BytesIO(export_slide(run, "png", theme))).convert("L") for theme in ("light", "dark"))
    assert light.size == (1920, 1080)
    assert light.getpixel((0, 0)) > 200 > 50 > dark.getpixel((0, 0))
    assert "white-box · ε = 16/255" in export_slide(run, "svg").decode()
    assert Image.open(io.BytesIO(export_slide(run, "gif"))).n_frames > 3


def test_deck_has_every_slide_on_one_page_size_with_truetype_fonts(explanations):
    paper = load_example("universal_vgg16_paper")
    paper = replace_vqa_results(paper, create_vqa_result("blip"))
    assert set(formatting.list_slides(paper.record, explanations)) == set(get_args(Slide))
    deck = export_deck(paper, beside=load_example("universal_vgg16"), explanations=explanations)
    assert re.findall(rb"/MediaBox \[ 0 0 (\d+) (\d+) \]", deck) == [(b"1152", b"648")] * (len(get_args(Slide)) + 1)
    assert b"/FontFile2" in deck
    assert b"/Type3" not in deck
    assert matplotlib.rcParams["pdf.fonttype"] == 3


def test_comparison_names_what_differs_between_the_runs(run):
    paper = load_example("universal_vgg16_paper")
    title = list_texts(slides.build_comparison_slide(paper, load_example("universal_vgg16"), "light"))[0]
    assert re.fullmatch(r"IntriUAP(, .*)? against IntriUAP\+ \(ours\).*", title)
    assert formatting.format_differences(run.record, run.with_record(eps=4).record) == ("ε = 16/255", "ε = 4/255")


def test_slide_without_data_is_refused_with_the_alternatives(tiny_run):
    with pytest.raises(FoolscopeError, match="no data for slide='fade'; it has equation"):
        export_slide(tiny_run, "png", name="fade")


@pytest.mark.parametrize("name", ["equation", "gallery", "models", "judge", "comparison"])
def test_longest_texts_are_complete_and_do_not_overlap(name):
    first, second = sorted(get_imagenet_labels(), key=len)[-2:]
    question = ("Is this a rather long question? " * 7)[:199] + "?"
    run = replace_vqa_results(load_example("universal_vgg16_paper"), *map(create_vqa_result, ["smolvlm", "blip"]))
    run = replace_run_text(run, first, second, question)
    figure = (
        slides.build_comparison_slide(run, run, "light") if name == "comparison" else build_slide(run, name, "light")
    )
    assert_texts_fit(figure)
    assert any((question if name == "judge" else second) in text for text in list_texts(figure))


def test_explanation_slides_show_the_computed_values(tiny_run, explanations):
    figures = {name: build_slide(tiny_run, name, "dark", explanations) for name in get_args(View)}
    for figure in figures.values():
        assert_texts_fit(figure)
    probabilities = [f"{heatmap.probability:.0%} likely" for heatmap in explanations.heatmaps.maps]
    assert [text for text in list_texts(figures["heatmaps"]) if text.endswith("likely")] == probabilities
    path_line = figures["path"].axes[1].lines[0]
    assert path_line.get_xydata().tolist() == [[point.x, point.y] for point in explanations.path.path]
    bar_heights = [bar.get_height() for bar in figures["layers"].axes[2].patches]
    assert bar_heights == [layer.singular_value for layer in explanations.growth.layers]
    _, adversarial_line, flip_line = figures["fade"].axes[1].lines
    assert list(adversarial_line.get_ydata()) == [point.adversarial_probability for point in explanations.fade.points]
    assert flip_line.get_xdata()[0] == explanations.fade.flip_fraction
    defence_text = " ".join(list_texts(figures["defence"]))
    assert explanations.defence_cost.summary in defence_text
    assert f"SmolVLM-500M: “A {explanations.defence.adversarial[0].label}.”" in defence_text


@pytest.mark.parametrize("name", DIAGRAMS)
def test_diagram_names_its_origin_and_shows_this_run(name, tiny_run):
    figure = build_diagram(name, tiny_run)
    assert_texts_fit(figure)
    assert re.search("paper|Ours", list_texts(figure)[3])
    assert any(
        image.get_array().tobytes() == to_pil(tiny_run.pictures["adversarial"]).tobytes()
        for image in figure.axes[0].images
    )


def test_vqa_slide_shows_each_judges_sentences_and_answers(run):
    worded = create_vqa_result(
        "blip",
        source=(1, 1),
        target=(0, 0),
        has_probabilities=False,
        text_answers=[TextAnswer(question="What is it?", clean="a dog", adversarial="a wolf")],
    )
    run = replace_vqa_results(run, create_vqa_result("smolvlm", descriptions=("A dog.", "A koala.")), worded)
    texts = list_texts(build_slide(run, "judge", "light"))
    assert texts[0] == "SmolVLM-500M now sees “koala” instead of “dog”; BLIP-VQA is not fooled"
    assert {"“A dog.”", "“A koala.”", "Yes 90%", "No 90%", "Yes", "No", "What is it?", "a wolf"} <= set(texts)
    assert formatting.format_run_summary(run.record)[-3:] == [
        "  Any dog? Yes → Yes, unchanged",
        "  Any koala? No → No, unchanged",
        "  What is it? “a dog” → “a wolf”",
    ]


def test_user_text_is_neither_markup_nor_math(run):
    text = r"<script>alert(1)</script> $\frac{$"
    for name in ("equation", "judge"):
        assert "<script>" not in export_slide(replace_run_text(run, text, text, text), "svg", name=name).decode()


def test_missing_glyph_uses_a_fallback_font_or_is_explained(run):
    def render_question(question):
        figure = build_slide(replace_run_text(run, "a", "b", question), "judge", "light")
        render_figure(figure, "png")
        return list_texts(figure)

    assert text_layout.MISSING_GLYPH_NOTE in render_question("Is it \U000e0fff?")
    assert text_layout.MISSING_GLYPH_NOTE not in render_question("Is it a cat?")
    assert ("这是猫吗" in render_question("这是猫吗")) == bool(text_layout.find_font_family("猫"))


def test_bars_show_rates_and_intervals_and_name_the_attack():
    (figure,) = plot_results([replace(HALF, target="koala"), NOISE]).values()
    assert list_bar_heights(figure) == [[0.5], [0.1]]
    assert list_bar_groups(figure)[0].errorbar.lines[2][0].get_segments()[0][:, 1] == pytest.approx(
        compute_wilson_interval(10, 20)
    )
    assert "VGG-16: semi-white-box, 8 of 16 layers" in list_texts(figure)
    assert "IntriUAP · toward “koala” · 50% access · ε = 10/255 · n = 20 · 95% intervals" in list_texts(figure)


def test_defences_sweeps_and_the_judge_each_get_their_own_rows():
    defended = [replace(row, defence="median", hits=4, clean_changed=5) for row in (ATTACK, HALF, NOISE)]
    swept = [
        replace(ATTACK, eps=4, swept=True, hits=6),
        replace(HALF, eps=4, swept=True, hits=3),
        replace(NOISE, eps=4, hits=1),
    ]
    asked = [replace(ATTACK, model="smolvlm", setting="transfer", metric="source denied", hits=7)]
    plots = plot_results([ATTACK, HALF, NOISE, *defended, *swept, *asked], "dark")
    assert list_bar_heights(plots["transfer"]) == [[0.9], [0.5], [0.1]]
    assert list_bar_heights(plots["defences"]) == [[0.9, 0.2], [0.5, 0.2], [0.1, 0.2], [1, 0.75]]
    assert list_line_points(plots["eps"]) == [[[4, 0.3], [10, 0.9]], [[4, 0.15], [10, 0.5]], [[4, 0.05], [10, 0.1]]]
    assert list_line_points(plots["access"]) == [[[0.5, 0.5], [1, 0.9]]]
    assert list_bar_heights(plots["judge"]) == [[0.35]]


def test_access_figure_plots_both_methods_stored_rates():
    points = list_line_points(method_figures.METHOD_FIGURES["access"]("light"))
    measured = load_example("universal_vgg16_paper_25").record.measured
    assert [[x for x, _ in line] for line in points] == [[0.25, 0.5, 0.75, 1]] * 2
    assert points[0][0][1] == measured.hits / measured.n


def test_headline_includes_a_judge_only_if_its_clean_answer_was_right(run):
    def format_headline(**probabilities):
        results = [create_vqa_result(judge, **probabilities) for judge in ("smolvlm", "blip")]
        return formatting.format_headline(replace_vqa_results(run, *results).record)

    assert "SmolVLM-500M and BLIP-VQA see “koala” instead of" in format_headline()
    assert format_headline(source=(0.9, 0.6)).endswith("; SmolVLM-500M and BLIP-VQA now see “koala”")
    assert format_headline(target=(0.1, 0.2)).endswith("; SmolVLM-500M and BLIP-VQA no longer see “dog”")
    assert "SmolVLM" not in format_headline(source=(0.2, 0.1), target=(0.7, 0.9))


def test_survival_names_its_model_when_the_judge_was_attacked_too(run):
    assert formatting.format_transform_results(run.record).startswith("Works after")
    record = run.with_record(judge="smolvlm").record
    assert formatting.format_transform_results(record).startswith("On ResNet-50, it works after")


def test_rescaling_drops_outdated_results_and_is_named(run):
    record = rescale_run(run, 4).record
    assert record.top("source")
    assert not (record.top("adversarial") or record.interview or record.visibility or record.survival)
    assert "rescaled from ε = 16" in format_caption(record)
