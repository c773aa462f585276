"""The back end for transformers' image-text-to-text chat models, such as SmolVLM, LLaVA and Qwen-VL."""

import copy
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any

import torch
import torch.nn.functional as F

from foolscope.data.images import UInt8Image, to_pil
from foolscope.errors import FoolscopeError
from foolscope.utils.devices import exact_precision
from foolscope.vlm.base import MAX_NEW_TOKENS, SENTENCE_END, VisionLanguageModel, compute_image_digest, crop_to_square

_MAX_CACHED_PREFIXES = 8
_QUESTION_BATCH_SIZE = 16
_QUESTION_PLACEHOLDER = "\ue000"  # a private-use character, to find the question's position in the chat template


@dataclass(frozen=True)
class _PrefixCache:
    """The key-value cache of an image and of the prompt up to the question."""

    cache: Any
    position_offset: int = 0
    """The position id of the next token, minus the cache's length."""


class TransformersVLM(VisionLanguageModel):
    """Encodes each image once. All questions about it share that prefix, and run as one batch."""

    def __init__(self, name: str, model: Any, processor: Any, weights: str) -> None:
        super().__init__(name, weights)
        self.model = model.eval().requires_grad_(False)
        self.processor = processor
        if hasattr(processor.image_processor, "do_image_splitting"):
            processor.image_processor.do_image_splitting = False  # tiling costs 17 encoder passes instead of one
        content = [{"type": "image"}, {"type": "text", "text": _QUESTION_PLACEHOLDER}]
        prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        self._prompt_prefix, self._prompt_suffix = prompt.split(_QUESTION_PLACEHOLDER)
        self._yes_token_ids = self._find_token_ids("yes")
        self._no_token_ids = self._find_token_ids("no")
        self._prefixes: OrderedDict[bytes, _PrefixCache] = OrderedDict()

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return self.model.device

    def preprocess_image(self, image: UInt8Image) -> Any:
        """Return the model's inputs for `image`, uint8 of shape (3, H, W), and the prompt up to the question."""
        bos_token = self.processor.tokenizer.bos_token
        inputs = self.processor(
            images=[to_pil(crop_to_square(image))],
            text=self._prompt_prefix.rstrip(" "),
            add_special_tokens=not (bos_token and self._prompt_prefix.startswith(bos_token)),
            return_tensors="pt",
        )
        return inputs.to(self.device, self.model.dtype)

    def compute_log_odds(
        self, input_ids: torch.Tensor, image_features: torch.Tensor, questions: Sequence[str]
    ) -> torch.Tensor:
        """Return the log-odds of yes, of shape (len(questions),), differentiable in `image_features`.

        Args:
            input_ids: The ids from `preprocess_image`, of shape (1, L).
            image_features: The vision encoder's output: one embedding for each image token in `input_ids`.
            questions: Yes/no questions.
        """
        embeddings = self.model.get_input_embeddings()(input_ids)
        image_mask = (input_ids == self.model.config.image_token_id)[..., None]
        embeddings = embeddings.masked_scatter(image_mask, image_features.to(embeddings.dtype))
        cache = self.model.get_decoder()(inputs_embeds=embeddings, use_cache=True).cache
        return self._score_questions(_PrefixCache(cache), questions)

    @torch.no_grad()
    def _compute_p_yes(self, image: UInt8Image, questions: Sequence[str]) -> list[float]:
        log_odds = [
            self._score_questions(self._copy_prefix(image), batch) for batch in batched(questions, _QUESTION_BATCH_SIZE)
        ]
        return torch.cat(log_odds).sigmoid().tolist()

    @torch.no_grad()
    def _generate_text(self, image: UInt8Image, prompt: str) -> str:
        tokenizer = self.processor.tokenizer
        configured_stop_ids = torch.tensor(self.model.generation_config.eos_token_id or []).view(-1).tolist()
        stop_ids = {tokenizer.eos_token_id, *configured_stop_ids}
        prefix = self._copy_prefix(image)
        next_input_ids = self._encode_question(prompt)
        answer_ids: list[int] = []
        for _ in range(MAX_NEW_TOKENS):
            hidden_state = self._run_decoder(prefix, [next_input_ids])
            token_id = int(self.model.get_output_embeddings()(hidden_state).argmax())
            if token_id in stop_ids:
                break
            answer_ids.append(token_id)
            if SENTENCE_END.search(tokenizer.decode(answer_ids)):
                break
            next_input_ids = [token_id]
        return tokenizer.decode(answer_ids, skip_special_tokens=True)

    def _score_questions(self, prefix: _PrefixCache, questions: Sequence[str]) -> torch.Tensor:
        """Return the log-odds of yes against no, each summed over its spellings. Consumes `prefix`."""
        prefix.cache.batch_repeat_interleave(len(questions))
        hidden_states = self._run_decoder(prefix, [self._encode_question(question) for question in questions])
        yes_logits = self._compute_logits(hidden_states, self._yes_token_ids)
        no_logits = self._compute_logits(hidden_states, self._no_token_ids)
        return yes_logits.logsumexp(1) - no_logits.logsumexp(1)

    def _compute_logits(self, hidden_states: torch.Tensor, token_ids: list[int]) -> torch.Tensor:
        """Only for `token_ids`, and in float32: a logit near 20 has a resolution of 0.125 in bfloat16."""
        head = self.model.get_output_embeddings()
        bias = None if head.bias is None else head.bias[token_ids].float()
        with exact_precision(self.device):
            return F.linear(hidden_states.float(), head.weight[token_ids].float(), bias)

    def _find_token_ids(self, word: str) -> list[int]:
        spellings = [space + cased for space in ("", " ") for cased in (word, word.title(), word.upper())]
        tokenizer = self.processor.tokenizer
        encodings = [tokenizer.encode(spelling, add_special_tokens=False) for spelling in spellings]
        return sorted({ids[0] for ids in encodings if len(ids) == 1 and tokenizer.decode(ids).strip().lower() == word})

    def _encode_question(self, question: str) -> list[int]:
        tokenizer = self.processor.tokenizer
        for special_token in {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()}:
            question = question.replace(special_token, " ".join(special_token))  # a user's "<image>" stays text
        # Tokenized after the prefix, since some tokenizers mark the start of a text.
        prefix_length = len(tokenizer.encode(self._prompt_prefix.rstrip(" "), add_special_tokens=False))
        prompt = self._prompt_prefix + question + self._prompt_suffix
        return tokenizer.encode(prompt, add_special_tokens=False)[prefix_length:]

    def _copy_prefix(self, image: UInt8Image) -> _PrefixCache:
        key = compute_image_digest(image)
        if key not in self._prefixes:
            self._prefixes[key] = self._compute_prefix(image)
        self._prefixes.move_to_end(key)
        if len(self._prefixes) > _MAX_CACHED_PREFIXES:
            self._prefixes.popitem(last=False)
        return copy.deepcopy(self._prefixes[key])

    def _compute_prefix(self, image: UInt8Image) -> _PrefixCache:
        cache = self.model(**self.preprocess_image(image), use_cache=True, logits_to_keep=1).cache
        # Qwen-VL gives image tokens positions on a grid, so the text resumes at an offset.
        position_offset = getattr(self.model.model, "rope_deltas", None)
        return _PrefixCache(cache, 0 if position_offset is None else int(position_offset))

    def _run_decoder(self, prefix: _PrefixCache, rows: list[list[int]]) -> torch.Tensor:
        """Append `rows` of token ids to `prefix`, and return each row's last hidden state.

        Padding comes last, where causal attention ignores it.
        """
        width = max(map(len, rows))
        input_ids = torch.tensor([row + row[-1:] * (width - len(row)) for row in rows], device=self.device)
        start = prefix.cache.get_seq_length() + prefix.position_offset
        position_ids = torch.arange(start, start + width, device=self.device).expand(len(rows), -1)
        output = self.model.get_decoder()(
            input_ids=input_ids, position_ids=position_ids, cache=prefix.cache, use_cache=True
        )
        return output.last_hidden_state[range(len(rows)), [len(row) - 1 for row in rows]]


def require_differentiable(judge: VisionLanguageModel) -> TransformersVLM:
    """Return `judge` if an attack can take gradients through it, and raise FoolscopeError otherwise."""
    if not isinstance(judge, TransformersVLM):
        raise FoolscopeError(f"{judge.title}: can be asked, but cannot be a surrogate. Use smolvlm or llava.")
    return judge
