"""Transforms that an image undergoes before a model receives it: defences and posting channels."""

from foolscope.transforms.base import ImageTransform
from foolscope.transforms.operations import POSTED_QUALITY, POSTED_SIDE, apply_jpeg
from foolscope.transforms.registry import (
    CHANNELS,
    DEFENCE_TYPES,
    DEFENCES,
    NO_DEFENCE,
    DefenceSpec,
    DefenceType,
    get_defence_title,
    resolve_defence,
    resolve_defences,
)

__all__ = [
    "CHANNELS",
    "DEFENCES",
    "DEFENCE_TYPES",
    "NO_DEFENCE",
    "POSTED_QUALITY",
    "POSTED_SIDE",
    "DefenceSpec",
    "DefenceType",
    "ImageTransform",
    "apply_jpeg",
    "get_defence_title",
    "resolve_defence",
    "resolve_defences",
]
