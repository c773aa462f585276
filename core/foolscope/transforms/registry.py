"""Defences and posting channels by name."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch

from foolscope.data.images import UInt8Image
from foolscope.errors import FoolscopeError, require
from foolscope.transforms import approximations, operations
from foolscope.transforms.base import BatchFunction, BuiltinTransform, CallableTransform, ImageTransform
from foolscope.transforms.operations import POSTED_QUALITY, TransformOptions

type DefenceSpec = str | BatchFunction | ImageTransform
"""A name with an optional strength ("median", "jpeg30"), or a function on a float NCHW batch in [0, 1]."""

_NAME_PATTERN = re.compile(r"([a-z]+)([0-9]{1,6}(?:\.[0-9]{1,6})?)?")


@dataclass(frozen=True, kw_only=True)
class DefenceType:
    """A defence whose strength is not yet chosen."""

    title: str
    parameter: str
    """What the strength measures."""
    title_format: str
    operation: Callable[[UInt8Image, TransformOptions], UInt8Image]
    approximation: Callable[[torch.Tensor, float], torch.Tensor] | None = None
    """For BPDA's backward pass; None is the identity."""
    default: float
    levels: tuple[float, ...]
    """Suggested strengths, from mildest to strongest."""
    limits: tuple[float, float]
    step: int | None = None
    """If set, a strength is the lower limit plus a multiple of it."""

    def create_transform(self, name: str, strength: float) -> ImageTransform:
        """Return the defence at `strength`, which must be within `limits`."""
        low, high = self.limits
        steps = f", in steps of {self.step}" if self.step else ""
        require(
            low <= strength <= high and not (self.step and (strength - low) % self.step),
            f"defence {name!r}: the {self.parameter} must be from {low:g} to {high:g}{steps}; got {strength:g}.",
        )
        return BuiltinTransform(name, self.title_format.format(strength), self.operation, strength, self.approximation)


DEFENCE_TYPES = {
    "jpeg": DefenceType(
        title="JPEG",
        parameter="quality",
        title_format="JPEG {0:g}",
        operation=operations.compress_jpeg,
        approximation=approximations.approximate_jpeg,
        default=75,
        levels=(95, 90, 75, 60, 50, 40, 30, 20, 15, 10, 5),
        limits=(1, 100),
        step=1,
    ),
    "gaussian": DefenceType(
        title="Blur",
        parameter="standard deviation in pixels",
        title_format="Blur σ {0:g}",
        operation=operations.blur_gaussian,
        approximation=approximations.approximate_blur,
        default=1,
        levels=(0.5, 0.75, 1, 1.5, 2, 2.5, 3, 4, 6, 8),
        limits=(0.1, 32),
    ),
    "resize": DefenceType(
        title="Resize",
        parameter="size in percent",
        title_format="Resize {0:g}%",
        operation=operations.resize_and_restore,
        approximation=approximations.approximate_resize,
        default=50,
        levels=(90, 75, 60, 50, 40, 33, 25, 20, 15, 10),
        limits=(1, 100),
    ),
    "bits": DefenceType(
        title="Bit depth",
        parameter="number of bits",
        title_format="Bit depth {0:g}",
        operation=operations.reduce_bit_depth,
        default=4,
        levels=(7, 6, 5, 4, 3, 2, 1),
        limits=(1, 8),
        step=1,
    ),
    "median": DefenceType(
        title="Median",
        parameter="window side in pixels",
        title_format="Median {0:g}×{0:g}",
        operation=operations.apply_median_filter,
        approximation=approximations.approximate_median,
        default=3,
        levels=(3, 5, 7, 9, 11),
        limits=(3, 15),
        step=2,
    ),
    "noise": DefenceType(
        title="Noise",
        parameter="standard deviation out of 255",
        title_format="Noise σ {0:g}",
        operation=operations.add_gaussian_noise,
        default=16,
        levels=(2, 4, 8, 12, 16, 24, 32, 48, 64),
        limits=(0.1, 255),
    ),
    "bilateral": DefenceType(
        title="Bilateral",
        parameter="range standard deviation out of 255",
        title_format="Bilateral σ {0:g}",
        operation=operations.apply_bilateral_filter,
        approximation=approximations.approximate_bilateral,
        default=40,
        levels=(10, 20, 30, 40, 60, 80, 120),
        limits=(1, 255),
    ),
}

NO_DEFENCE = ImageTransform("none", "None")


def resolve_defence(spec: DefenceSpec) -> ImageTransform:
    """Return the transform for `spec`: "none", a key of `DEFENCE_TYPES` with an optional strength, or a callable."""
    if isinstance(spec, ImageTransform):
        return spec
    if callable(spec):
        name = getattr(spec, "__name__", type(spec).__name__).replace("<lambda>", "custom")
        return CallableTransform(name, name, spec)
    if spec == NO_DEFENCE.name:
        return NO_DEFENCE
    match = _NAME_PATTERN.fullmatch(spec) if isinstance(spec, str) else None
    if not match or match[1] not in DEFENCE_TYPES:
        raise FoolscopeError(
            f"{spec}: unknown defence. Use {', '.join(DEFENCE_TYPES)} or none, "
            "with an optional strength, as in jpeg30 or gaussian1.5."
        )
    defence_type = DEFENCE_TYPES[match[1]]
    return defence_type.create_transform(spec, float(match[2] or defence_type.default))


DEFENCES = {
    name: resolve_defence(name) for name in ("none", "jpeg75", "jpeg50", "gaussian", "median", "bilateral", "resize")
}
"""What the name "all" selects: JPEG and the four smoothing filters, at their usual strengths."""

CHANNELS: dict[str, ImageTransform] = {
    "jpeg": resolve_defence(f"jpeg{POSTED_QUALITY}"),
    "resize": BuiltinTransform("screen", "resizing", operations.resize_for_screen),
    "crop": BuiltinTransform("crop", "the stock crop", operations.crop_to_input),
    "posted": BuiltinTransform("posted", "posting", operations.simulate_posting),
}
"""What happens to a shared image, by its key in run.json's `survival`."""


def resolve_defences(specs: Iterable[DefenceSpec] | DefenceSpec) -> list[ImageTransform]:
    """Return the transforms for `specs`, after "none", which is their baseline.

    "all" expands to `DEFENCES`. A repeated spec counts once, and a callable whose name is taken gets a numeric suffix.
    """
    if isinstance(specs, str | ImageTransform) or callable(specs):
        specs = [specs]
    expanded: list[DefenceSpec] = [NO_DEFENCE.name]
    for spec in specs:
        for item in DEFENCES if spec == "all" else [spec]:
            if item not in expanded:
                expanded.append(item)
    transforms: dict[str, ImageTransform] = {}
    for transform in map(resolve_defence, expanded):
        if isinstance(transform, CallableTransform):
            name = transform.name
            suffix = 1
            while name in transforms or get_defence_title(name) != name:
                suffix += 1
                name = f"{transform.name}_{suffix}"
            transform = replace(transform, name=name, title=name)
        transforms.setdefault(transform.name, transform)
    return list(transforms.values())


def get_defence_title(name: str) -> str:
    """Return the display title for the defence `name` in a result; a callable's name is its own title."""
    try:
        return resolve_defence(name).title
    except FoolscopeError:
        return name
