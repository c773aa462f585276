"""Attacking a camera's frames. No frame is written to disk."""

import base64
import io
import threading
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from PIL import Image

from foolscope.attacks.any_target import TargetAttack
from foolscope.attacks.base import Attack, AttackInputs
from foolscope.attacks.gaker.video import VideoState
from foolscope.data.images import UInt8Image, encode_data_url, encode_png, from_pil, get_image_shape
from foolscope.errors import FoolscopeError, require
from foolscope.models.screening import compute_screened_logits
from foolscope.reporting.formatting import get_label_status
from foolscope.runs.recorder import run_attack
from foolscope.runs.request import AttackRequest
from foolscope.ui.backend import InferenceBackend
from foolscope.ui.session import CameraStream, Session

MAX_FRAME_SIDE = 512
_LOCK_TIMEOUT_SECONDS = 1
_inference_lock = threading.Lock()


def decode_frame(data_url: str) -> UInt8Image:
    """Decode a JPEG or PNG data URL of at most `MAX_FRAME_SIDE` pixels a side."""
    try:
        with Image.open(io.BytesIO(base64.b64decode(data_url.partition(",")[2])), formats=["JPEG", "PNG"]) as image:
            require(max(image.size) <= MAX_FRAME_SIDE, f"That frame is too large: the limit is {MAX_FRAME_SIDE} px.")
            return from_pil(image.convert("RGB"))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise FoolscopeError("That frame could not be read.") from error


def create_generator_request(request: AttackRequest) -> AttackRequest:
    """Return the request that runs only the generator of `request`, on its first model."""
    attack = TargetAttack(eps=request.attack.eps, steps=0)
    return AttackRequest(attack, request.models[:1], request.source, request.target, request.generator)


def attack_frame(backend: InferenceBackend, session: Session, data_url: str) -> dict[str, Any]:
    """Attack one frame with the session's universal pattern or generator, and label it before and after.

    Returns:
        The adversarial `image` as a PNG data URL, the two `labels` and the `outcome`; or an empty dict if the frame
        was dropped because other visitors' frames kept the server busy.
    """
    frame = decode_frame(data_url)
    with session.lock:
        tab = session.get_attack_tab(session.camera)
        request = tab.request
        run = tab.view.run if tab.view and tab.tab == "universal" else None
        stream_key = (tab.revision, get_image_shape(frame))
    if run:
        request = AttackRequest(request.attack, [run.record.model])  # the controls may have moved on to another model
    else:
        require(tab.tab == "target", "The Universal tab shows no pattern yet. Craft one first.")
        require(request.target, "The Any target tab has no target. Choose one first.")
        request = replace(create_generator_request(request), source=frame)
    inputs = backend.load_inputs(request)  # before the lock, so that a download delays nobody else
    if not _inference_lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS):
        return {}
    try:
        if run:
            record = run.record
            perturbation = run.perturbation
        else:
            stream = backend.call_with_autograd(
                partial(_advance_stream, session.camera_stream, stream_key, request.attack, inputs)
            )
            session.camera_stream = stream
            record = stream.record
            perturbation = stream.state.perturbation
        adversarial = perturbation.apply(frame)
        model = inputs.models[0].with_text_class(record.attack.target_name)
        logits = compute_screened_logits(model, torch.stack([frame, adversarial]))
    finally:
        _inference_lock.release()
    before, after = (top[0] for top in model.rank_classes(logits))
    return {
        "image": encode_data_url(encode_png(adversarial)),
        "labels": [f"{prediction.label} {prediction.probability:.0%}" for prediction in (before, after)],
        "outcome": get_label_status(record, before.label, after.label)._asdict(),
    }


def _advance_stream(stream: CameraStream | None, key: Hashable, attack: Attack, inputs: AttackInputs) -> CameraStream:
    """Attack the frame `inputs.source`: as the next one of `stream` if its `key` is equal, or else as the first."""
    model = inputs.models[0]
    if inputs.generator is None or inputs.source is None:
        raise FoolscopeError(f"{model.title} has no generator. Choose another surrogate.")
    if stream and stream.key == key:
        return replace(stream, state=stream.state.attack_frame(inputs.generator.generator, model, inputs.source))
    run = run_attack(attack, inputs)
    return CameraStream(key, run.record, VideoState.from_first_frame(inputs, run.perturbation))
