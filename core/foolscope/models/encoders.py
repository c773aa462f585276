"""Loading the transformers encoders behind the embedding classifiers."""

import logging
from functools import partial
from typing import Any

from transformers import AutoModel

from foolscope.models.registry import ModelSpec
from foolscope.utils.hub import hide_loading_bars, load_cached_first


def load_encoder(spec: ModelSpec) -> Any:
    """Load the transformers model of `spec`, which has no head. An image-text model has both its towers."""
    hide_loading_bars()
    # transformers first builds SigLIP's default configuration, and warns of that one's token ids.
    logging.getLogger("transformers.configuration_utils").setLevel(logging.ERROR)
    # On about 200 tokens, a CPU's fused attention takes 2.5 times as long as plain matrix products.
    options: dict[str, Any] = {"revision": spec.revision or "main", "attn_implementation": "eager"}
    return load_cached_first(partial(AutoModel.from_pretrained, spec.source, **options)).eval()
