"""CLIP and SigLIP as classifiers: the image tower, with one prompt's embedding as each row of a linear head."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import nn
from transformers import PreTrainedTokenizerFast

from foolscope.data.class_names import get_imagenet_labels
from foolscope.models.classifier import compute_weights_hash
from foolscope.models.embedding import EmbeddingClassifier, create_head
from foolscope.models.encoders import load_encoder
from foolscope.models.layers import clone_module
from foolscope.models.registry import ModelSpec
from foolscope.utils.hub import download_file
from foolscope.utils.paths import CHECKPOINTS, get_cache_directory, write_atomically

PROMPT = "a photo of a {}."
_PHRASE_CACHE_SIZE = 256

TextEmbedder = Callable[[Sequence[str]], torch.Tensor]


class ZeroShotClassifier(EmbeddingClassifier):
    """The image tower of `model`, with one class for each row of `embeddings`. `embed` encodes further phrases."""

    def __init__(self, model: Any, embed: TextEmbedder, embeddings: torch.Tensor) -> None:
        super().__init__(embeddings, float(model.logit_scale.detach().exp()))
        self.vision = model.vision_model
        self.projection = getattr(model, "visual_projection", nn.Identity())
        self._embed_phrase = lru_cache(_PHRASE_CACHE_SIZE)(lambda phrase: embed([phrase]))

    def encode_images(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        output = self.vision(pixel_values=images)
        return self.projection(output.pooler_output), output.last_hidden_state

    def with_phrase(self, phrase: str) -> nn.Module:
        """Return a copy with `phrase` as one more class."""
        extended: Any = clone_module(self)
        row = self.scale * self._embed_phrase(phrase).to(self.head.weight)
        extended.head = create_head(torch.cat([self.head.weight, row]))
        return extended


def create_text_embedder(model: Any, spec: ModelSpec) -> TextEmbedder:
    """Return a function from phrases to unit embeddings, (N, D). It keeps the text tower of `model` on the CPU."""
    tower = model.text_model
    projection = getattr(model, "text_projection", nn.Identity())
    length = tower.config.max_position_embeddings  # SigLIP was trained with every text padded to this

    @cache
    def load_tokenizer() -> Any:
        pad_token = "</s>" if model.config.model_type == "siglip" else "<|endoftext|>"
        return PreTrainedTokenizerFast(
            tokenizer_file=str(download_file(spec.source, "tokenizer.json", spec.revision)), pad_token=pad_token
        )

    def embed_phrases(phrases: Sequence[str]) -> torch.Tensor:
        prompts = [PROMPT.format(phrase) for phrase in phrases]
        ids = load_tokenizer()(
            prompts, padding="max_length", truncation=True, max_length=length, return_tensors="pt"
        ).input_ids
        with torch.no_grad():
            return F.normalize(torch.cat([projection(tower(input_ids=batch).pooler_output) for batch in ids.split(32)]))

    return embed_phrases


def load_zero_shot(spec: ModelSpec) -> ZeroShotClassifier:
    """Load `spec` as an ImageNet classifier."""
    model = load_encoder(spec)
    embed = create_text_embedder(model, spec)
    if spec.revision:  # a pinned model's embeddings ship with the package
        embeddings = load_file(CHECKPOINTS / "prompts" / f"{spec.revision}.safetensors")["embeddings"]
    else:
        embeddings = load_cached_embeddings(model.text_model, embed)
    return ZeroShotClassifier(model, embed, embeddings)


def load_cached_embeddings(text_tower: nn.Module, embed: TextEmbedder) -> torch.Tensor:
    """Return the embeddings of ImageNet's labels, (1000, D). They take minutes on a CPU, so they are cached on disk."""
    digest = compute_weights_hash(text_tower).removeprefix("sha256:")
    path = get_cache_directory() / "prompts" / f"{digest}.safetensors"
    with suppress(OSError, SafetensorError):
        return load_file(path)["embeddings"]
    embeddings = embed(get_imagenet_labels())
    with suppress(OSError):
        write_atomically(path, save({"embeddings": embeddings}))
    return embeddings
