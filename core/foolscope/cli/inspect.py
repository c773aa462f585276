"""`foolscope classify` and `foolscope figure`. Their imports are deferred, so that `--help` does not load torch."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, get_args

import typer

from foolscope.cli.console import MODEL_HELP, Device, Json, print_json
from foolscope.constants import Slide, Theme
from foolscope.errors import require
from foolscope.models.registry import MODELS
from foolscope.utils.paths import reserve_output_path, write_atomically

if TYPE_CHECKING:
    from foolscope.explain import View
    from foolscope.models.classifier import Classifier
    from foolscope.runs.schema import Run

_FIGURE_SUFFIXES = ("png", "pdf", "svg", "gif", "html")


def classify(
    images: list[Path],
    model: Annotated[str, typer.Option(help=MODEL_HELP)] = "resnet50",
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Print a model's top five for each photo."""
    from foolscope.data.images import read_megapixels

    for path in images:
        read_megapixels(path)  # reports an unreadable file before the model loads
    from foolscope.models.factory import load_classifier

    classifier = load_classifier(model, device)
    predictions_by_path = {str(path): classifier.predict(classifier.load_image(path))[0] for path in images}
    if as_json:
        print_json(
            {
                name: [prediction.model_dump() | {"model": classifier.name} for prediction in predictions]
                for name, predictions in predictions_by_path.items()
            }
        )
        return
    for name, predictions in predictions_by_path.items():
        print(f"{name} ({classifier.title})")
        for prediction in predictions:
            print(f"  {prediction.probability:6.1%}  {prediction.label}")


def figure(
    run: Annotated[Path, typer.Argument(help="A run's directory or ZIP.")],
    out: Annotated[
        Path, typer.Option(help="A .png, .pdf or .svg slide, a .gif of the pattern forming, or an .html handout.")
    ],
    theme: Theme = "light",
    photo: Annotated[Path | None, typer.Option(help="For a universal run. Default: its own, or a sample.")] = None,
    slide: Annotated[Slide | None, typer.Option(help="Which slide. Default: equation.")] = None,
    all_slides: Annotated[bool, typer.Option("--all", help="Every slide that it has data for, as one PDF.")] = False,
    explain: Annotated[bool, typer.Option("--explain", help="With --all: also compute the explaining slides.")] = False,
    beside: Annotated[Path | None, typer.Option(help="A second run, to show side by side.")] = None,
    loss: Annotated[bool, typer.Option("--loss", help="The same as --slide curve.")] = False,
    defence: Annotated[str | None, typer.Option(help="For the defence slide, such as jpeg30 or gaussian2.")] = None,
    judge: Annotated[str | None, typer.Option(help="A vision-language model to ask after the defence.")] = None,
    model: Annotated[str | None, typer.Option(help="Where the run's own classifier is, if it is not built in.")] = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Draw a run as a 16:9 slide, a deck or a handout."""
    suffix = out.suffix.lower().removeprefix(".")
    require(suffix in _FIGURE_SUFFIXES, f"{out}: must end in .png, .pdf, .svg, .gif or .html.")
    require(suffix == "pdf" or not all_slides, f"{out}: --all writes one file, which must end in .pdf.")
    require(all_slides or not explain, "--explain adds slides to --all; for one view, give --slide.")
    require(not (beside and suffix in ("gif", "html")), f"--beside needs a .png, .pdf or .svg; got {out}.")
    slide = slide or ("curve" if loss else "defence" if defence else "equation")
    with reserve_output_path(out):
        from foolscope.explain import explain_run, list_views
        from foolscope.reporting.export import export_deck, export_slide
        from foolscope.reporting.handout import render_handout
        from foolscope.runs.io import open_run
        from foolscope.transforms import resolve_defence
        from foolscope.vlm.factory import load_judge

        if defence:
            resolve_defence(defence)  # reports an invalid name before a model loads
        runs = [open_run(path) for path in filter(None, [run, beside])]
        loaders = [cache(partial(_load_run_classifier, each, model, device)) for each in runs]
        if suffix != "gif" and (slide != "curve" or all_slides or beside or suffix == "html"):
            needs_gallery = all_slides or slide == "gallery"
            runs = [_score_run(*pair, photo, needs_gallery) for pair in zip(runs, loaders, strict=True)]
        views: list[View] = []
        if explain or suffix == "html":
            views = list_views(runs[0])
        elif suffix != "gif" and (slide == "defence" or not beside):
            views = _list_slide_views(runs[0], slide, model)
        require(
            "defence" in views or not judge, "--judge asks about the defended images, so it needs the defence slide."
        )
        defence = defence or next((str(name) for each in runs if (name := each.record.settings.get("defence"))), None)
        vlm = load_judge(judge, device) if judge else None
        explanations = explain_run(runs[0], loaders[0](), views, defence, vlm) if views else None
        beside_run = runs[1] if beside else None
        if suffix == "html":
            data = render_handout(runs[0], explanations)
        elif all_slides:
            data = export_deck(runs[0], theme, beside_run, explanations)
        else:
            beside_views = None
            if beside_run and slide == "defence":
                beside_views = explain_run(beside_run, loaders[1](), views, defence, vlm)
            data = export_slide(runs[0], suffix, theme, slide, beside_run, explanations, beside_views)
        write_atomically(out, data)
    if as_json:
        print_json({"out": str(out)})
    else:
        print(f"Saved {out}")


def _list_slide_views(run: "Run", slide: Slide, model: str | None) -> list["View"]:
    """Return the views to compute for `slide`. Without its custom model, a run's stored layer shifts are drawn."""
    from foolscope.explain import View

    if slide == "layers" and run.record.layer_moves and not model and run.record.model not in MODELS:
        return []
    return [view for view in get_args(View) if view == slide]


def _load_run_classifier(run: "Run", model: str | None, device: str) -> "Classifier":
    """Load the run's first classifier. A name that comes from run.json never imports code."""
    from foolscope.models.factory import load_classifier

    record = run.record
    classifier = load_classifier(model or record.model, device, allow_code=model is not None)
    require(
        classifier.weights == record.models[record.model],
        f"{model or record.model}: its weights are not those of {record.model}, which the run was crafted on.",
    )
    return replace(classifier, name=record.model) if classifier.name != record.model else classifier


def _score_run(run: "Run", load_model: Callable[[], "Classifier"], photo: Path | None, needs_gallery: bool) -> "Run":
    """Apply a universal run to `photo`, or to a sample if it has no image, and score what is missing."""
    from foolscope.data.samples import DEFAULT_SAMPLE, SAMPLE_DIRECTORY
    from foolscope.runs.scoring import add_distortion_metrics, add_predictions, add_sample_predictions, replace_source

    is_universal = run.record.attack.universal
    require(is_universal or not photo, f"--photo {photo} needs a universal run; a per-photo run has its own photo.")
    if photo or run.source is None:
        classifier = load_model()
        run = replace_source(run, classifier.load_image(photo or SAMPLE_DIRECTORY / f"{DEFAULT_SAMPLE}.png"))
        run = add_distortion_metrics(add_predictions(run, [classifier]), classifier)
    elif not run.record.top("adversarial"):
        run = add_predictions(run, [load_model()])
    if needs_gallery and is_universal and not run.record.gallery:
        run = add_sample_predictions(run, load_model())
    return run
