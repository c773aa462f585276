"""The back end for BLIP-VQA, an encoder-decoder that shares no weights with any surrogate."""

from collections.abc import Sequence
from typing import Any

import torch

from foolscope.data.images import UInt8Image, to_pil
from foolscope.utils.devices import mixed_precision
from foolscope.vlm.base import MAX_NEW_TOKENS, VisionLanguageModel, compute_image_digest, crop_to_square

_DESCRIBE = "What is this a picture of?"  # BLIP-VQA follows no instructions, and answers in a few words


class BlipVLM(VisionLanguageModel):
    """Encodes an image once for consecutive questions about it."""

    def __init__(self, name: str, model: Any, processor: Any, weights: str) -> None:
        super().__init__(name, weights)
        self.model = model.eval().requires_grad_(False)
        self.processor = processor
        self._yes_no_ids = processor.tokenizer.convert_tokens_to_ids(["yes", "no"])
        self._image_embeddings: dict[bytes, torch.Tensor] = {}

    def describe(self, image: UInt8Image) -> str:
        """Return a few words that name what `image`, a uint8 tensor of shape (3, H, W), shows."""
        return self.generate_answer(image, _DESCRIBE)

    @torch.no_grad()
    def _compute_p_yes(self, image: UInt8Image, questions: Sequence[str]) -> list[float]:
        logits = [
            self.model.text_decoder(**self._create_decoder_inputs(image, question)).logits[0, -1, self._yes_no_ids]
            for question in questions
        ]
        return torch.stack(logits).float().softmax(1)[:, 0].tolist()

    @torch.no_grad()
    def _generate_text(self, image: UInt8Image, prompt: str) -> str:
        config = self.model.config.text_config
        token_ids = self.model.text_decoder.generate(
            **self._create_decoder_inputs(image, prompt),
            eos_token_id=config.sep_token_id,
            pad_token_id=config.pad_token_id,
            max_new_tokens=MAX_NEW_TOKENS,
            do_sample=False,
        )
        return self.processor.tokenizer.decode(token_ids[0, 1:], skip_special_tokens=True)

    def _create_decoder_inputs(self, image: UInt8Image, question: str) -> dict[str, torch.Tensor]:
        device = self.model.device
        input_ids = self.processor.tokenizer(question, split_special_tokens=True, return_tensors="pt").input_ids
        image_embeddings = self._encode_image(image)
        with mixed_precision(device):
            output = self.model.text_encoder(input_ids=input_ids.to(device), encoder_hidden_states=image_embeddings)
        return {
            "input_ids": torch.tensor([[self.model.decoder_start_token_id]], device=device),
            "encoder_hidden_states": output.last_hidden_state.to(self.model.dtype),
        }

    def _encode_image(self, image: UInt8Image) -> torch.Tensor:
        key = compute_image_digest(image)
        if key not in self._image_embeddings:
            inputs = self.processor.image_processor(to_pil(crop_to_square(image)), return_tensors="pt")
            pixel_values = inputs.pixel_values.to(self.model.device, self.model.dtype)
            with mixed_precision(self.model.device):
                self._image_embeddings = {key: self.model.vision_model(pixel_values).last_hidden_state}
        return self._image_embeddings[key]
