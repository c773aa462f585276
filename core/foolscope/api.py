"""Thin entry points for Python callers: recording a `Run`, and saving an audit's report."""

from collections.abc import Sequence
from pathlib import Path

import torch

from foolscope.attacks.any_target import TargetAttack
from foolscope.attacks.arguments import describe_value
from foolscope.attacks.base import Attack, AttackInputs, Target
from foolscope.attacks.universal import UniversalAttack
from foolscope.data.images import UInt8Image
from foolscope.errors import require
from foolscope.evaluation.audit.findings import Findings
from foolscope.models.classifier import Classifier
from foolscope.runs.recorder import run_attack
from foolscope.runs.schema import Run
from foolscope.runs.scoring import add_distortion_metrics
from foolscope.utils.paths import validate_output_path, write_directory
from foolscope.vlm.base import VisionLanguageModel


def craft_universal(model: Classifier, attack: UniversalAttack | None = None) -> Run:
    """Craft one perturbation, without any image, that fools `model` on most images.

    Args:
        model: The victim.
        attack: The settings; by default, `UniversalAttack()`.

    Example:
        >>> run = craft_universal(load_classifier("vgg16"), UniversalAttack(recipe="paper"))
        >>> adversarial = run.perturbation.apply(load_photo("dog.jpg"))
    """
    attack = attack or UniversalAttack()
    _require_classifier("model", model)
    require(
        isinstance(attack, Attack) and attack.needs == "nothing", f"attack must be a UniversalAttack; got {attack!r}."
    )
    return run_attack(attack, AttackInputs([model]))


def craft_target(
    source: UInt8Image,
    target: UInt8Image | str | None,
    surrogates: Sequence[Classifier],
    attack: Attack | None = None,
    *,
    name: str = "",
    generator: str | None = None,
    judge: VisionLanguageModel | None = None,
) -> Run:
    """Attack one image, and record the result. For a float batch, call the attack itself.

    Args:
        source: uint8, (3, H, W), of any size, as `load_photo` gives. The result has the same size.
        target: An image in that format; a class name; any phrase, if a surrogate reads text; or None for an
            untargeted baseline.
        surrogates: The models whose gradients the attack uses.
        attack: A `TargetAttack` (the default), `PGD`, `FGSM` or your own subclass of `Attack`.
        name: Your own name for a target image, to target and to ask about.
        generator: A checkpoint, a Hub id or "none". By default, the one that ships for these surrogates.
        judge: A vision-language model to use as a further surrogate.

    Example:
        >>> model = load_classifier("resnet50")
        >>> run = craft_target(load_photo("dog.jpg", size="full"), "toaster", [model], TargetAttack(aim="invisible"))
        >>> run.record.top("adversarial")[0].label, run.record.visibility.psnr
    """
    attack = attack or TargetAttack()
    require(
        isinstance(attack, Attack) and attack.needs != "nothing",
        f"attack must be a per-image attack, such as TargetAttack() or PGD(); got {attack!r}.",
    )
    require(
        isinstance(surrogates, Sequence) and not isinstance(surrogates, str) and surrogates,
        f"surrogates must be a list of at least one Classifier; got {describe_value(surrogates)}.",
    )
    for surrogate in surrogates:
        _require_classifier("Each of surrogates", surrogate)
    _require_single_image("source", source)
    checkpoint = attack.load_generator(surrogates, generator)
    run = run_attack(attack, AttackInputs(surrogates, source, _create_target(target, name), checkpoint, judge))
    return add_distortion_metrics(run, next(model for model in surrogates if model.name == run.record.model))


def _create_target(target: UInt8Image | str | None, name: str) -> Target | None:
    if target is None or isinstance(target, str):
        require(not name, f"name={name!r} labels a target image; got target={target!r}.")
        return None if target is None else Target(name=target)
    _require_single_image("target", target)
    return Target(target, name, name_is_caption=True)


def _require_classifier(name: str, model: object) -> None:
    require(
        isinstance(model, Classifier),
        f"{name} must be a Classifier, from load_classifier or Classifier.from_module; got {type(model).__name__}.",
    )


def _require_single_image(name: str, image: object) -> None:
    require(
        isinstance(image, torch.Tensor) and image.dtype == torch.uint8 and image.dim() == 3 and len(image) == 3,
        f"{name} must be a uint8 tensor of shape (3, H, W), as load_photo gives; got {describe_value(image)}.",
    )


def save_report(findings: Findings, folder: Path | str) -> None:
    """Write the report.html, results.csv and results.json of an audit's `findings` to the new directory `folder`."""
    from foolscope.reporting.audit_report import export_audit  # matplotlib is slow to import

    validate_output_path(Path(folder))
    write_directory(Path(folder), export_audit(findings, "foolscope.audit(), from Python"))
