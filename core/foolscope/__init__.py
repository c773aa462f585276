"""Adversarial attacks on image models. The names here are the Python API; each is imported on first use."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

# MPS lacks some gradients, such as grid_sample's. torch reads this variable as it is imported.
os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")

_NAMES_BY_MODULE = {
    "api": ("craft_target", "craft_universal", "save_report"),
    "attacks.any_target": ("TargetAttack",),
    "attacks.audit.attack": ("AuditAttack",),
    "attacks.base": ("Attack",),
    "attacks.pgd": ("FGSM", "PGD"),
    "attacks.universal": ("UniversalAttack",),
    "data.images": ("load_photo",),
    "errors": ("FoolscopeError",),
    "evaluation.api": ("measure",),
    "evaluation.audit.api": ("audit",),
    "evaluation.audit.findings": ("Findings",),
    "evaluation.results": ("EvaluationTable", "Row"),
    "explain": (
        "apply_defence",
        "compute_fade_curve",
        "compute_feature_path",
        "compute_heatmaps",
        "compute_layer_growth",
        "explain_run",
        "measure_defence_cost",
    ),
    "models.classifier": ("Classifier",),
    "models.factory": ("load_classifier",),
    "models.registry": ("list_models",),
    "perturbation": ("Perturbation",),
    "runs.io": ("open_run", "save_run"),
    "runs.schema": ("Run",),
    "vlm.factory": ("load_judge",),
}
_MODULES_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULES_BY_NAME)

    def __getattr__(name: str) -> object:
        if name not in _MODULES_BY_NAME:
            raise AttributeError(f"module 'foolscope' has no attribute {name!r}")
        return getattr(import_module(f"foolscope.{_MODULES_BY_NAME[name]}"), name)

    def __dir__() -> list[str]:
        return __all__

else:
    from foolscope.api import craft_target as craft_target
    from foolscope.api import craft_universal as craft_universal
    from foolscope.api import save_report as save_report
    from foolscope.attacks.any_target import TargetAttack as TargetAttack
    from foolscope.attacks.audit.attack import AuditAttack as AuditAttack
    from foolscope.attacks.base import Attack as Attack
    from foolscope.attacks.pgd import FGSM as FGSM
    from foolscope.attacks.pgd import PGD as PGD
    from foolscope.attacks.universal import UniversalAttack as UniversalAttack
    from foolscope.data.images import load_photo as load_photo
    from foolscope.errors import FoolscopeError as FoolscopeError
    from foolscope.evaluation.api import measure as measure
    from foolscope.evaluation.audit.api import audit as audit
    from foolscope.evaluation.audit.findings import Findings as Findings
    from foolscope.evaluation.results import EvaluationTable as EvaluationTable
    from foolscope.evaluation.results import Row as Row
    from foolscope.explain import apply_defence as apply_defence
    from foolscope.explain import compute_fade_curve as compute_fade_curve
    from foolscope.explain import compute_feature_path as compute_feature_path
    from foolscope.explain import compute_heatmaps as compute_heatmaps
    from foolscope.explain import compute_layer_growth as compute_layer_growth
    from foolscope.explain import explain_run as explain_run
    from foolscope.explain import measure_defence_cost as measure_defence_cost
    from foolscope.models.classifier import Classifier as Classifier
    from foolscope.models.factory import load_classifier as load_classifier
    from foolscope.models.registry import list_models as list_models
    from foolscope.perturbation import Perturbation as Perturbation
    from foolscope.runs.io import open_run as open_run
    from foolscope.runs.io import save_run as save_run
    from foolscope.runs.schema import Run as Run
    from foolscope.vlm.factory import load_judge as load_judge
