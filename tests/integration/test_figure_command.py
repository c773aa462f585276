import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

from foolscope import TargetAttack, UniversalAttack, craft_target, craft_universal, open_run, save_run
from foolscope.explain import compute_fade_curve
from foolscope.utils.paths import reserve_output_path

pytest_plugins = ["cli_fixtures"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, model, photos):
    directory = tmp_path_factory.mktemp("runs")
    save_run(craft_universal(model, UniversalAttack(steps=3)), directory / "universal")
    for name, defence in (("plain", None), ("defended", "gaussian2")):
        attack = TargetAttack(eps=64, steps=12, defence=defence)
        save_run(craft_target(photos[0], photos[1], [model], attack), directory / name)
    return directory


def read_svg_text(path):
    return " ".join(re.findall(r"<!-- (.*?) -->", Path(path).read_text("utf-8")))


def test_universal_run_is_drawn_on_a_sample_or_a_given_photo(run_cli, cli_models, runs, image_folder):
    assert run_cli("figure", runs / "universal", "--out", "a.png", "--theme", "dark", "--json") == {"out": "a.png"}
    assert Image.open("a.png").size == (1920, 1080)
    assert Image.open("a.png").convert("L").getpixel((0, 0)) < 50
    run_cli("figure", runs / "universal", "--photo", image_folder / "crab" / "crab0.png", "--out", "b.svg")
    assert "“crab”" in read_svg_text("b.svg")


@pytest.mark.parametrize(
    ("run", "options", "expected"),
    [
        ("plain", ["--slide", "heatmaps"], "Evidence for “bee”"),
        ("plain", ["--slide", "path"], "of 32 dimensions"),
        ("plain", ["--defence", "median5"], "After Median 5×5"),
        ("plain", ["--loss"], "while crafting"),
        ("defended", ["--slide", "defence"], "After Blur σ 2"),
        ("universal", ["--slide", "layers"], "Random noise of the same size"),
        ("universal", ["--slide", "layers", "--model", "tiny"], "Top singular"),
        ("universal", ["--slide", "gallery"], "One pattern on tiny"),
    ],
)
def test_option_selects_its_slide(run, options, expected, run_cli, cli_models, runs):
    run_cli("figure", runs / run, *options, "--out", "slide.svg")
    assert expected in read_svg_text("slide.svg")


def test_two_runs_are_compared_after_the_defence_that_one_was_crafted_through(run_cli, cli_models, runs):
    run_cli("figure", runs / "plain", "--beside", runs / "defended", "--slide", "defence", "--out", "pair.svg")
    assert "Two attacks after Blur σ 2" in read_svg_text("pair.svg")


def test_deck_needs_a_model_only_to_explain(run_cli, cli_models, runs):
    run_cli("figure", runs / "plain", "--all", "--explain", "--out", "long.pdf")
    cli_models.clear()
    run_cli("figure", runs / "plain", "--all", "--out", "short.pdf")
    assert [Path(name).read_bytes().count(b"/MediaBox") for name in ("short.pdf", "long.pdf")] == [2, 6]


def test_html_suffix_writes_the_handout(run_cli, cli_models, runs, model):
    run_cli("figure", runs / "plain", "--out", "handout.html")
    assert compute_fade_curve(open_run(runs / "plain"), model).summary in Path("handout.html").read_text("utf-8")


def test_explaining_needs_the_weights_of_the_run(run_cli, cli_models, runs, model):
    cli_models["moved.json"] = replace(model, name="moved")
    cli_models["tiny"] = replace(model, weights="retrained")
    run_cli("figure", runs / "plain", "--slide", "fade", "--out", "a.svg", exit_code=1)
    assert "weights are not those" in run_cli.stderr
    run_cli("figure", runs / "plain", "--slide", "fade", "--model", "moved.json", "--out", "a.svg")
    assert "flips at" in read_svg_text("a.svg")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--out", "a.doc"], "must end in"),
        (["--all", "--out", "a.png"], "must end in .pdf"),
        (["--explain", "--out", "a.pdf"], "--explain adds slides to --all"),
        (["--defence", "jpeg0", "--out", "a.png"], "from 1 to 100"),
        (["--slide", "gallery", "--out", "a.png"], "no data for slide='gallery'"),
        (["--judge", "blip", "--out", "a.png"], "needs the defence slide"),
        (["--photo", "b.png", "--out", "a.png"], "needs a universal run"),
    ],
)
def test_invalid_options_are_refused_and_leave_no_file(options, expected, run_cli, runs):
    run_cli("figure", runs / "plain", *options, exit_code=1)
    assert expected in run_cli.stderr
    assert not list(Path().iterdir())


def test_output_that_another_command_reserved_is_refused(run_cli, runs, tmp_path):
    with ThreadPoolExecutor(1) as executor, ExitStack() as stack:
        reservation = reserve_output_path(tmp_path / "a.png")
        executor.submit(reservation.__enter__).result()
        stack.callback(lambda: executor.submit(reservation.__exit__, None, None, None).result())
        run_cli("figure", runs / "plain", "--out", "a.png", exit_code=1)
    assert "a.png" in run_cli.stderr
    assert not Path("a.png").exists()


def test_classify_names_its_model_and_agrees_with_the_run(run_cli, cli_models, runs):
    path = runs / "plain" / "adversarial.png"
    assert run_cli("classify", path, "--model", "tiny").startswith(f"{path} (tiny)\n")
    expected = [
        prediction.model_dump() | {"model": "tiny"} for prediction in open_run(runs / "plain").record.top("adversarial")
    ]
    assert run_cli("classify", path, "--model", "tiny", "--json") == {str(path): expected}
