"""The base of the classifiers that compare a vision transformer's embedding with one embedding for each class."""

import torch
import torch.nn.functional as F
from torch import nn


class EmbeddingClassifier(nn.Module):
    """Its logits are `scale` times the cosines between an image's embedding and the unit rows of `embeddings`."""

    patch_tap = "patches"
    """The module whose input is the map of patch tokens."""

    def __init__(self, embeddings: torch.Tensor, scale: float) -> None:
        super().__init__()
        self.patches = nn.Identity()
        self.scale = scale
        self.head = create_head(scale * embeddings.float())

    def encode_images(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the embeddings, (N, D), and the tokens, (N, L, C), of which any class token comes first."""
        raise NotImplementedError

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        embeddings, tokens = self.encode_images(images)
        side = int(tokens.shape[1] ** 0.5)
        self.patches(tokens[:, -(side**2) :].mT.unflatten(2, (side, side)))
        return self.head(F.normalize(embeddings))


def create_head(weight: torch.Tensor) -> nn.Linear:
    """Return a frozen linear layer with `weight`, (classes, D), and no bias."""
    head = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    head.weight = nn.Parameter(weight, requires_grad=False)
    return head
