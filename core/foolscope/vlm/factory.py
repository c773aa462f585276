"""Loading a vision-language model with the back end that fits its source."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import torch

from foolscope.models.registry import JUDGES, JudgeSpec
from foolscope.utils.devices import choose_device, supports_bfloat16
from foolscope.utils.hub import hide_loading_bars, load_cached_first, wrap_download_errors
from foolscope.vlm.base import VisionLanguageModel
from foolscope.vlm.blip import BlipVLM
from foolscope.vlm.http import ServedVLM
from foolscope.vlm.sources import get_judge_name, parse_served_model
from foolscope.vlm.transformers import TransformersVLM

_LARGE_PARAMETER_COUNT = 1.5e9


def load_judge(name: str, device: torch.device | str = "auto", *, download: bool = True) -> VisionLanguageModel:
    """Load a vision-language model. Code in its repository is never run.

    Args:
        name: "smolvlm", "blip", "llava", "qwen-vl", a Hub id, a directory, or `http://HOST:PORT/v1#MODEL` for an
            OpenAI-compatible server, whose key is read from FOOLSCOPE_JUDGE_API_KEY.
        device: A torch device, or "auto". A served model ignores it.
        download: If False, fail instead of downloading.
    """
    if served := parse_served_model(name):
        return ServedVLM(served)
    spec = JUDGES.get(name) or JudgeSpec(name, name)
    stored_name = get_judge_name(name)
    load = partial(_load_pretrained, stored_name, spec, choose_device(str(device)))
    with wrap_download_errors(stored_name):
        return load_cached_first(load) if download else load(local_files_only=True)


def choose_dtype(device: torch.device, parameter_count: int) -> torch.dtype:
    """Return the dtype for a chat model's weights: half precision if it is fast on `device`, or the model is large."""
    if supports_bfloat16(device):
        return torch.bfloat16
    if parameter_count < _LARGE_PARAMETER_COUNT or os.environ.get("FOOLSCOPE_FLOAT32"):
        return torch.float32
    return torch.bfloat16 if device.type == "cpu" else torch.float16


def _load_pretrained(
    name: str, spec: JudgeSpec, device: torch.device, *, local_files_only: bool
) -> VisionLanguageModel:
    import transformers  # takes seconds, and a served model does not need it

    hide_loading_bars()
    revision = spec.revision or "main"
    weights = name if Path(spec.source).is_dir() else f"{spec.source}@{revision}"
    options: dict[str, Any] = {"revision": revision, "trust_remote_code": False, "local_files_only": local_files_only}
    config = transformers.AutoConfig.from_pretrained(spec.source, **options)
    processor = transformers.AutoProcessor.from_pretrained(spec.source, **options)
    # Without its files, transformers builds a tokenizer of special tokens alone, and every answer would be the same.
    if processor.tokenizer.get_vocab().keys() <= set(processor.tokenizer.all_special_tokens):
        raise FileNotFoundError("Its tokenizer files are missing.")
    model: Any
    if config.model_type == "blip":
        model = transformers.BlipForQuestionAnswering.from_pretrained(spec.source, dtype=torch.float32, **options)
        return BlipVLM(name, model.to(device), processor, weights)

    with torch.device("meta"):
        empty_model = transformers.AutoModelForImageTextToText.from_config(config, dtype=None, trust_remote_code=False)
    parameter_count = empty_model.num_parameters()
    dtype = choose_dtype(device, parameter_count)
    # `from_pretrained` sets the default dtype of every thread while it runs. So a model that fits in memory is
    # loaded in float32 and cast afterwards, and a job that runs meanwhile is not affected.
    loading_dtype = torch.float32 if parameter_count < _LARGE_PARAMETER_COUNT else dtype
    model = transformers.AutoModelForImageTextToText.from_pretrained(spec.source, dtype=loading_dtype, **options)
    if dtype != loading_dtype:
        for parameter in model.parameters():  # not the buffers: rotary frequencies need float32
            parameter.data = parameter.data.to(dtype)
    return TransformersVLM(name, model.to(device), processor, weights)
