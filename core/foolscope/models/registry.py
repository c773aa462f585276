"""The built-in classifiers. A new model is one row. Imports no torch."""

import re
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import PureWindowsPath
from typing import Literal

Rgb = tuple[float, float, float]

IMAGENET_MEAN: Rgb = (0.485, 0.456, 0.406)
IMAGENET_STD: Rgb = (0.229, 0.224, 0.225)
_HALF: Rgb = (0.5, 0.5, 0.5)


@dataclass(frozen=True)
class ModelSpec:
    """`source` is a Hub repository, or torchvision's name for weights whose hash it checks."""

    title: str
    library: Literal["timm", "torchvision", "transformers", "zero-shot", "prototype"]
    source: str
    revision: str | None = None
    size: int = 224
    mean: Rgb = IMAGENET_MEAN
    std: Rgb = IMAGENET_STD
    licence: str = "BSD-3-Clause"

    @property
    def weights(self) -> str:
        return f"{self.source}@{self.revision}" if self.revision else self.source


# fmt: off
MODELS = {
    "vgg16": ModelSpec("VGG-16", "timm", "timm/vgg16.tv_in1k", "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f"),
    "resnet50": ModelSpec(
        "ResNet-50", "timm", "timm/resnet50.tv_in1k", "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa"),
    "densenet121": ModelSpec(
        "DenseNet-121", "timm", "timm/densenet121.tv_in1k", "f0d0f2698a02cb133b09d48396db6e1e46fe9f3b"),
    "alexnet": ModelSpec("AlexNet", "torchvision", "AlexNet_Weights.IMAGENET1K_V1"),
    # torchvision converts ImageNet statistics to these inside its GoogLeNet.
    "googlenet": ModelSpec("GoogLeNet", "torchvision", "GoogLeNet_Weights.IMAGENET1K_V1", mean=_HALF, std=_HALF),
    "vgg19": ModelSpec("VGG-19", "timm", "timm/vgg19.tv_in1k"),
    "resnet152": ModelSpec("ResNet-152", "timm", "timm/resnet152.tv_in1k"),
    "inception_v3": ModelSpec(
        "Inception-v3", "timm", "timm/inception_v3.tv_in1k", "393d84cc85c467d8fbc0dc81a65c04e87a32572c",
        299, _HALF, _HALF, "Apache-2.0"),
    "vit_b_16": ModelSpec(
        "ViT-B/16", "transformers", "google/vit-base-patch16-224", "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3",
        224, _HALF, _HALF, "Apache-2.0"),
    "deit_b_16": ModelSpec(
        "DeiT-B/16", "timm", "timm/deit_base_patch16_224.fb_in1k", "b78cc5532a69df6bcad9c3a8d76653fd20b31ac6",
        licence="Apache-2.0"),
    "clip_b_32": ModelSpec(
        "CLIP ViT-B/32", "zero-shot", "openai/clip-vit-base-patch32", None,
        224, (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711), "MIT"),
    "siglip_b_16": ModelSpec(
        "SigLIP-B/16", "zero-shot", "google/siglip-base-patch16-224", "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
        224, _HALF, _HALF, "Apache-2.0"),
    "dinov2_s_14": ModelSpec(
        "DINOv2-S/14", "prototype", "facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056",
        168, licence="Apache-2.0"),
    "inception_v3_adv": ModelSpec(
        "Inception-v3 adv", "timm", "timm/inception_v3.tf_adv_in1k", None, 299, _HALF, _HALF, "Apache-2.0"),
    "inception_resnet_v2_ens": ModelSpec(
        "IncRes-v2 ens", "timm", "timm/inception_resnet_v2.tf_ens_adv_in1k", None,
        299, _HALF, _HALF, "Apache-2.0"),
}
# fmt: on

DEFAULT_MODELS = ("vgg16", "resnet50", "densenet121", "vit_b_16", "siglip_b_16", "dinov2_s_14")
"""The models that the page uses unless a visitor chooses others."""

MODEL_FILE_SUFFIXES = (".json", ".onnx")


@dataclass(frozen=True)
class JudgeSpec:
    title: str
    source: str
    revision: str | None = None


JUDGES = {
    "smolvlm": JudgeSpec(
        "SmolVLM-500M", "HuggingFaceTB/SmolVLM-500M-Instruct", "753c1752602b5e739af7a7fa6947a635051897a3"
    ),
    "blip": JudgeSpec("BLIP-VQA", "Salesforce/blip-vqa-base", "787b3d35d57e49572baabd22884b3d5a05acf072"),
    "llava": JudgeSpec("LLaVA-1.5-7B", "llava-hf/llava-1.5-7b-hf"),
    "qwen-vl": JudgeSpec("Qwen2.5-VL-3B", "Qwen/Qwen2.5-VL-3B-Instruct"),
}


def list_models(pattern: str = "*") -> list[str]:
    """Return the names of the built-in classifiers that match the glob `pattern`, such as "resnet*"."""
    return [name for name in MODELS if fnmatch(name, pattern)]


def is_code_reference(name: str) -> bool:
    """Return whether loading `name` would import code: "package.module:factory" or "directory/file.py:factory"."""
    return re.fullmatch(r"([\w.]+|.+\.py):\w+", name) is not None


def get_public_model_name(name: str) -> str:
    """Return the form of `name` to store in shared files: it holds no local directory and is no code reference."""
    if is_code_reference(name):
        module_name, _, attribute = name.rpartition(":")
        return f"{PureWindowsPath(module_name).name.removesuffix('.py')}.{attribute}"
    return PureWindowsPath(name).name if name.lower().endswith(MODEL_FILE_SUFFIXES) else name


def get_model_title(name: str) -> str:
    """Return the display title of a built-in model, or `get_public_model_name(name)`."""
    spec = MODELS.get(name) or JUDGES.get(name)
    return spec.title if spec else get_public_model_name(name)
