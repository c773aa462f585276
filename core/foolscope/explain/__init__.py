"""Why an attack works and what stops it. Each view is one call on a run and a classifier, and returns CPU data."""

from foolscope.explain.defence import DefenceCost, DefenceResult, apply_defence, measure_defence_cost
from foolscope.explain.fade import FadeCurve, FadePoint, compute_fade_curve, fade_image
from foolscope.explain.feature_path import FeaturePath, FeaturePoint, compute_feature_path
from foolscope.explain.heatmaps import Heatmap, Heatmaps, compute_heatmaps
from foolscope.explain.layer_growth import LayerGrowth, LayerShift, compute_layer_growth
from foolscope.explain.views import Explanations, View, explain_run, list_views

__all__ = [
    "DefenceCost",
    "DefenceResult",
    "Explanations",
    "FadeCurve",
    "FadePoint",
    "FeaturePath",
    "FeaturePoint",
    "Heatmap",
    "Heatmaps",
    "LayerGrowth",
    "LayerShift",
    "View",
    "apply_defence",
    "compute_fade_curve",
    "compute_feature_path",
    "compute_heatmaps",
    "compute_layer_growth",
    "explain_run",
    "fade_image",
    "list_views",
    "measure_defence_cost",
]
