import csv
import io
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foolscope.evaluation.results import EvaluationTable, Row
from foolscope.metrics import compute_wilson_interval
from foolscope.reporting.result_plots import plot_results

ATTACK = Row(
    run="a", method="IntriUAP", surrogate="vgg16", seed=0, model="vgg16", setting="white-box", white_box=True,
    perturbation="attack", eps=10, metric="fooled", hits=80, n=100,
)  # fmt: skip
TRANSFER = replace(ATTACK, model="resnet50", setting="transfer", white_box=False, hits=40)
NOISE = replace(
    ATTACK, run="", method="Random noise", surrogate="", seed=None, setting="", white_box=False,
    perturbation="noise", hits=10,
)  # fmt: skip


def test_interval_matches_newcombes_example():
    assert compute_wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)


@given(st.integers(1, 50_000).flatmap(lambda n: st.tuples(st.integers(0, n), st.just(n))))
def test_interval_contains_the_rate(counts):
    hits, n = counts
    low, high = compute_wilson_interval(hits, n)
    assert 0 <= low <= hits / n <= high <= 1


def test_row_reads_results_that_lack_newer_fields():
    values = ATTACK.as_dict()
    del values["seed"], values["surrogate"], values["target_classes"]
    assert Row.from_dict(values) == replace(ATTACK, seed=None, surrogate="")


def test_table_is_a_list_that_omits_uninformative_columns():
    table = EvaluationTable([ATTACK, NOISE])
    assert table == [ATTACK, NOISE]
    assert str(table).splitlines()[0].split("  ")[0] == "Method"
    assert table.format_cells()[:2] == [
        ["Method", "Model", "ε", "Result", "Rate (95% interval)"],
        ["IntriUAP", "VGG-16, white-box", "10", "80 of 100 fooled", "80.0% (71–87)"],
    ]


def test_user_text_stays_text_in_every_format():
    text = r'=A1,"x" <b>|\input{y}_%'
    table = EvaluationTable([replace(ATTACK, method=text)])
    assert next(csv.DictReader(io.StringIO(table.to_csv())))["method"] == f"'{text}"
    assert "&lt;b&gt;" in table._repr_html_()
    assert r'=A1,"x" \<b\>\|\\input{y}\_%' in table.to_markdown()
    assert r'=A1,"x" $<$b$>$$|$\textbackslash{}input\{y\}\_\%' in table.to_latex()


def test_summary_averages_seeds_without_adding_their_images():
    second_seed = [replace(row, run="b", seed=1, hits=row.hits + 10) for row in (ATTACK, TRANSFER)]
    summary = EvaluationTable([NOISE, ATTACK, TRANSFER, *second_seed]).summarize()
    assert summary.format_cells() == [
        ["Surrogate", "Method", "ε", "Metric", "n", "Seeds", "VGG-16", "ResNet-50"],
        ["VGG-16", "IntriUAP", "10", "fooled", "100", "0, 1", "85.0* ± 7.1 (76.7–90.7)", "45.0 ± 7.1 (35.6–54.8)"],
        ["", "Random noise", "10", "fooled", "100", "", "10.0 (5.5–17.4)", ""],
    ]
    assert summary.to_latex().isascii()


def test_summary_keeps_runs_with_one_seed_and_target_groups_apart():
    rows = [ATTACK, replace(ATTACK, run="b"), *(replace(ATTACK, target_classes=name) for name in ("unknown", "known"))]
    lines = [(line.run, line.condition.target_classes) for line in EvaluationTable(rows).summarize()]
    assert lines == [("a", ""), ("b", ""), ("", "known"), ("", "unknown")]


def test_sweep_has_a_panel_for_each_model_and_one_legend():
    rows = [ATTACK, TRANSFER, NOISE, replace(NOISE, model="resnet50")]
    swept = [replace(row, eps=4, swept=row.perturbation == "attack", hits=row.hits // 2) for row in rows]
    figure = plot_results([*rows, *swept])["eps"]
    assert [axes.containers[0].lines[0].get_ydata().tolist() for axes in figure.axes] == [[0.4, 0.8], [0.2, 0.4]]
    (legend,) = filter(None, (axes.get_legend() for axes in figure.axes))
    assert [text.get_text() for text in legend.get_texts()] == ["Attack", "Random noise"]


def test_plot_draws_the_mean_of_seeds():
    (axes,) = plot_results([ATTACK, replace(ATTACK, run="b", seed=1, hits=91), NOISE])["transfer"].axes
    assert [bar.get_height() for bar in axes.patches] == pytest.approx([0.855, 0.1])
