"""The back end for OpenAI-compatible servers, such as llama.cpp, Ollama and vLLM."""

import math
import os
import re
from collections.abc import Sequence
from typing import Annotated, Any

import httpx2
from pydantic import BaseModel, Field, ValidationError

from foolscope.data.images import UInt8Image, encode_data_url, encode_png
from foolscope.errors import FoolscopeError, require
from foolscope.vlm.base import MAX_NEW_TOKENS, VisionLanguageModel
from foolscope.vlm.sources import API_KEY_VARIABLE, ServedModel

_CONNECT_TIMEOUT_SECONDS = 5
_REPLY_TIMEOUT_SECONDS = 120  # the first request may load the model
_YES_NO_TOKEN_LIMIT = 4  # allows for markup before the first word, as in "**Yes"
_TOP_LOGPROB_COUNT = 20  # the largest value that vLLM and Ollama accept
_MIN_YES_NO_PROBABILITY = 0.01  # below this the model is refusing, and the ratio of yes to no is noise
_MAX_QUOTED_CHARACTERS = 160
_WORD = re.compile(r"[^\W_]+")


class _TokenLogprob(BaseModel):
    token: str
    logprob: float | None = None
    top_logprobs: list["_TokenLogprob"] | None = None


class _Logprobs(BaseModel):
    content: list[_TokenLogprob] | None = None


class _Message(BaseModel):
    content: str | None = None
    refusal: str | None = None


class _Choice(BaseModel):
    message: _Message
    logprobs: _Logprobs | None = None

    @property
    def text(self) -> str:
        return (self.message.content or self.message.refusal or "").strip()


class _Completion(BaseModel):
    choices: Annotated[list[_Choice], Field(min_length=1)]


class ServedVLM(VisionLanguageModel):
    """Sends the whole image, as a lossless PNG, to `/chat/completions`.

    Error messages reach visitors of the page, so they name the model and never the address or the key.
    """

    def __init__(self, served: ServedModel, timeout: float = _REPLY_TIMEOUT_SECONDS) -> None:
        """Open no connection yet. `timeout` is the time in seconds to wait for each reply."""
        super().__init__(served.name, weights=served.name)
        self._served = served
        self._timeout = timeout
        self._api_key = os.environ.get(API_KEY_VARIABLE, "").strip()
        require(self._api_key.isascii() and self._api_key.isprintable(), f"{API_KEY_VARIABLE} must be printable ASCII.")

    def _compute_p_yes(self, image: UInt8Image, questions: Sequence[str]) -> list[float]:
        options = {"max_tokens": _YES_NO_TOKEN_LIMIT, "logprobs": True, "top_logprobs": _TOP_LOGPROB_COUNT}
        return [self._parse_p_yes(choice) for choice in self._request_completions(image, questions, options)]

    def _generate_text(self, image: UInt8Image, prompt: str) -> str:
        (choice,) = self._request_completions(image, [prompt], {"max_tokens": MAX_NEW_TOKENS})
        require(choice.text, f"{self.name}: replied with no text. A reasoning model needs its thinking switched off.")
        return choice.text

    def _parse_p_yes(self, choice: _Choice) -> float:
        p_yes = _compute_p_yes_from_logprobs(choice.logprobs)
        if p_yes is not None:
            return p_yes
        word = _get_first_word(choice.text)
        require(word in ("yes", "no"), f"{self.name}: replied {self._redact_text(choice.text)!r}, not yes or no.")
        self.has_probabilities = False
        return float(word == "yes")

    def _request_completions(self, image: UInt8Image, prompts: Sequence[str], options: dict[str, Any]) -> list[_Choice]:
        image_part = {"type": "image_url", "image_url": {"url": encode_data_url(encode_png(image))}}
        headers = {"Authorization": f"Bearer {self._api_key}"} if self._api_key else {}
        timeout = httpx2.Timeout(self._timeout, connect=_CONNECT_TIMEOUT_SECONDS)
        choices = []
        # With trust_env, a proxy from the environment would receive the images and the key of a local server.
        with httpx2.Client(base_url=self._served.base_url, headers=headers, timeout=timeout, trust_env=False) as client:
            for prompt in prompts:
                message = {"role": "user", "content": [image_part, {"type": "text", "text": prompt}]}
                body = {"model": self._served.model, "messages": [message], "temperature": 0, **options}
                choices.append(self._post_request(client, body))
        return choices

    def _post_request(self, client: httpx2.Client, body: dict[str, Any]) -> _Choice:
        try:
            response = client.post("chat/completions", json=body)
        except httpx2.ReadTimeout as error:
            raise FoolscopeError(f"{self.name}: timed out; no reply within {self._timeout:g} s.") from error
        except httpx2.HTTPError as error:
            cause = self._redact_text(str(error)) or type(error).__name__
            raise FoolscopeError(f"{self.name}: the connection failed ({cause}). Is the server running?") from error
        status = f"{self.name}: the server returned HTTP {response.status_code}"
        require(response.status_code not in (401, 403), f"{status}. Set {API_KEY_VARIABLE} to its key.")
        if not response.is_success:
            raise FoolscopeError(f"{status}: {self._redact_text(response.text)}")
        try:
            return _Completion.model_validate_json(response.content).choices[0]
        except ValidationError as error:
            raise FoolscopeError(f"{status}, but not a chat completion. Does the URL end in /v1?") from error

    def _redact_text(self, text: str) -> str:
        """Shorten text from the server to one line without the key, the host or the model's path."""
        text = text.replace(self._served.model, self.name)
        url = httpx2.URL(self._served.base_url)
        for secret in filter(None, (self._api_key, url.netloc.decode(), url.host)):
            text = text.replace(secret, "…")
        return " ".join(text.split())[:_MAX_QUOTED_CHARACTERS]


def _get_first_word(text: str) -> str:
    match = _WORD.search(text)
    return match[0].casefold() if match else ""


def _compute_p_yes_from_logprobs(logprobs: _Logprobs | None) -> float | None:
    """Sum the spellings of each answer at the first word, and normalize. None if neither is a likely candidate."""
    tokens = (logprobs and logprobs.content) or []
    first_word = next((token for token in tokens if _get_first_word(token.token)), None)
    totals = {"yes": 0.0, "no": 0.0}
    for candidate in (first_word and first_word.top_logprobs) or []:
        answer = candidate.token.strip(" \n\t▁Ġ").casefold()  # some servers leave the tokenizer's space marker in
        if answer in totals and candidate.logprob is not None:
            totals[answer] += math.exp(min(candidate.logprob, 0))
    total = sum(totals.values())
    return totals["yes"] / total if total >= _MIN_YES_NO_PROBABILITY else None
