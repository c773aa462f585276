"""Several views of one run, as slides and the handout take them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

from foolscope.data.images import are_images_equal
from foolscope.errors import require
from foolscope.explain.defence import DefenceCost, DefenceResult, apply_defence, measure_defence_cost
from foolscope.explain.fade import FadeCurve, compute_fade_curve
from foolscope.explain.feature_path import FeaturePath, compute_feature_path
from foolscope.explain.heatmaps import Heatmaps, compute_heatmaps
from foolscope.explain.layer_growth import LayerGrowth, compute_layer_growth
from foolscope.models.classifier import Classifier
from foolscope.runs.schema import Run, VQAResult
from foolscope.runs.vqa import ask_about_images, get_default_subjects
from foolscope.transforms import DefenceSpec
from foolscope.vlm.base import VisionLanguageModel

View = Literal["heatmaps", "path", "layers", "fade", "defence"]

DEFAULT_DEFENCE = "jpeg75"


@dataclass(frozen=True, eq=False)
class Explanations:
    """The views that have been computed for a run; the others are None."""

    heatmaps: Heatmaps | None = None
    path: FeaturePath | None = None
    growth: LayerGrowth | None = None
    fade: FadeCurve | None = None
    defence: DefenceResult | None = None
    defence_cost: DefenceCost | None = None
    defence_answers: VQAResult | None = None
    """A vision-language model's answers about the two defended images."""


def list_views(run: Run) -> list[View]:
    """Return the views that suit `run`: "layers" for a universal run, "path" for a per-image one that moved."""
    if run.source is None:
        return []
    if run.record.attack.universal:
        return ["heatmaps", "layers", "fade", "defence"]
    if run.perturbation.largest == 0 or are_images_equal(run.source, run.target):
        return ["heatmaps", "fade", "defence"]
    return ["heatmaps", "path", "fade", "defence"]


def explain_run(
    run: Run,
    model: Classifier,
    views: Iterable[View] | None = None,
    defence: DefenceSpec | None = None,
    judge: VisionLanguageModel | None = None,
) -> Explanations:
    """Compute several views of a run.

    Args:
        run: A run with a source image.
        model: Usually the run's first model.
        views: Default: `list_views(run)`.
        defence: For the "defence" view. Default: the one that the run was crafted through, or else "jpeg75".
        judge: A vision-language model to ask about the defended images.
    """
    selected = set(list_views(run) if views is None else views)
    allowed = get_args(View)
    require(selected <= set(allowed), f"views must be among {', '.join(allowed)}; got {sorted(selected)}.")
    if defence is None:
        defence = str(run.record.settings.get("defence") or DEFAULT_DEFENCE)
    defended = apply_defence(run, model, defence) if "defence" in selected else None
    answers = None
    if defended and judge:
        subjects = run.record.interview.things if run.record.interview else get_default_subjects(run.record)
        answers = ask_about_images(judge, defended.clean_image, defended.adversarial_image, subjects)
    return Explanations(
        heatmaps=compute_heatmaps(run, model) if "heatmaps" in selected else None,
        path=compute_feature_path(run, model) if "path" in selected else None,
        growth=compute_layer_growth(run, model) if "layers" in selected else None,
        fade=compute_fade_curve(run, model) if "fade" in selected else None,
        defence=defended,
        defence_cost=measure_defence_cost(model, defence) if defended else None,
        defence_answers=answers,
    )
