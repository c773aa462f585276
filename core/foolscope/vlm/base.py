"""The interface that every vision-language back end implements."""

import hashlib
import re
import threading
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from foolscope.data.images import UInt8Image, get_image_shape, require_uint8_image, resize_to_fill
from foolscope.errors import require
from foolscope.models.registry import get_model_title
from foolscope.vlm.prompts import DESCRIBE

MAX_NEW_TOKENS = 40
_MAX_CACHED_IMAGES = 64
_MAX_REPLY_CHARACTERS = 300
_MAX_INPUT_SIDE = 512
SENTENCE_END = re.compile(r"(?<=[a-z0-9)][.!?])(?<!\b(?:St|Mr|Dr)\.)\s")


@dataclass
class _CachedReplies:
    """One image's results, by prompt."""

    probabilities: dict[str, float] = field(default_factory=dict)
    texts: dict[str, str] = field(default_factory=dict)


class VisionLanguageModel(ABC):
    """A model that answers questions about an image. Thread-safe; each (image, question) is computed once.

    A back end implements `_compute_p_yes` and `_generate_text`.

    Attributes:
        name: The name stored in runs and results. It holds no address and no local path.
        weights: The identifier of the weights, under the same restriction.
        has_probabilities: False once the model has replied with text alone. `p_yes` then returns 0 or 1.
    """

    has_probabilities = True

    def __init__(self, name: str, weights: str) -> None:
        self.name = name
        self.weights = weights
        self._replies: OrderedDict[bytes, _CachedReplies] = OrderedDict()
        self._lock = threading.Lock()

    @property
    def title(self) -> str:
        """The display name."""
        return get_model_title(self.name)

    def p_yes(self, image: UInt8Image, questions: Sequence[str]) -> list[float]:
        """Return P(yes) / (P(yes) + P(no)) at the first word of each answer.

        Args:
            image: A uint8 tensor of shape (3, H, W).
            questions: Yes/no questions.
        """
        require(not isinstance(questions, str), f"questions must be a list of strings; got the string {questions!r}.")
        with self._lock:
            probabilities = self._get_cached_replies(image).probabilities
            missing = [question for question in dict.fromkeys(questions) if question not in probabilities]
            if missing:
                probabilities.update(zip(missing, self._compute_p_yes(image, missing), strict=True))
            return [probabilities[question] for question in questions]

    def generate_answer(self, image: UInt8Image, question: str) -> str:
        """Return the first sentence of the greedily decoded answer.

        Args:
            image: A uint8 tensor of shape (3, H, W).
            question: Any question or instruction.
        """
        with self._lock:
            texts = self._get_cached_replies(image).texts
            if question not in texts:
                reply = " ".join(self._generate_text(image, question).split())
                texts[question] = SENTENCE_END.split(reply)[0][:_MAX_REPLY_CHARACTERS]
            return texts[question]

    def describe(self, image: UInt8Image) -> str:
        """Return one short sentence about `image`, a uint8 tensor of shape (3, H, W)."""
        return self.generate_answer(image, DESCRIBE)

    @abstractmethod
    def _compute_p_yes(self, image: UInt8Image, questions: Sequence[str]) -> list[float]:
        """Return one probability for each question. Called with the lock held."""

    @abstractmethod
    def _generate_text(self, image: UInt8Image, prompt: str) -> str:
        """Decode at most `MAX_NEW_TOKENS` tokens greedily. Called with the lock held."""

    def _get_cached_replies(self, image: UInt8Image) -> _CachedReplies:
        key = compute_image_digest(image)
        self._replies[key] = self._replies.pop(key, _CachedReplies())
        if len(self._replies) > _MAX_CACHED_IMAGES:
            self._replies.popitem(last=False)
        return self._replies[key]


def compute_image_digest(image: UInt8Image) -> bytes:
    """Return a cache key for the shape and values of `image`, a uint8 tensor of shape (3, H, W)."""
    require_uint8_image(image)
    require(image.dim() == 3, f"image must have shape (3, H, W); got {tuple(image.shape)}.")
    digest = hashlib.sha256(repr(get_image_shape(image)).encode())
    digest.update(image.cpu().contiguous().numpy().data)
    return digest.digest()


def crop_to_square(image: UInt8Image) -> UInt8Image:
    """Return the central square, which classifiers read and attacks perturb, at most 512 pixels wide."""
    side = min(*get_image_shape(image), _MAX_INPUT_SIDE)
    return resize_to_fill(image, (side, side))
