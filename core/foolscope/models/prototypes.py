"""DINOv2 as a classifier: the encoder, with one image's embedding as each row of a linear head."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from foolscope.models.embedding import EmbeddingClassifier
from foolscope.models.encoders import load_encoder
from foolscope.models.registry import ModelSpec
from foolscope.utils.paths import CHECKPOINTS

_LOGIT_SCALE = 20


class PrototypeClassifier(EmbeddingClassifier):
    """Classifies by the cosine between the class token of `encoder` and each row of `prototypes`."""

    def __init__(self, encoder: Any, prototypes: torch.Tensor) -> None:
        super().__init__(prototypes, _LOGIT_SCALE)
        self.encoder = encoder

    def encode_images(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        output = self.encoder(pixel_values=images)
        return output.pooler_output, output.last_hidden_state


def get_prototypes_path(spec: ModelSpec) -> Path:
    """Return the shipped file of unit embeddings, one for each ImageNet class, for the weights of `spec`."""
    return CHECKPOINTS / "prototypes" / f"{spec.revision}.safetensors"


def load_prototype_classifier(spec: ModelSpec) -> PrototypeClassifier:
    """Load `spec` as an ImageNet classifier."""
    return PrototypeClassifier(load_encoder(spec), load_file(get_prototypes_path(spec))["embeddings"])
