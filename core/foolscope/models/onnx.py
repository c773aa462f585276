"""ONNX models, run on the CPU by onnxruntime, which is an optional dependency."""

import hashlib
from pathlib import Path

import torch

from foolscope.data.images import Shape
from foolscope.errors import FoolscopeError, get_first_line, require
from foolscope.models.adapters import FunctionModule

_DTYPES = {"tensor(float)": torch.float32, "tensor(float16)": torch.float16, "tensor(double)": torch.float64}


def load_onnx_network(path: Path) -> tuple[FunctionModule, Shape | None, str]:
    """Return the model at `path` as a module that takes NCHW, its input shape if static, and a hash of the file.

    The graph must have one float input, NCHW or NHWC. Its scores are the output named "logits", or else the first.
    """
    require(path.is_file(), f"{path}: no such file.")
    try:
        import onnxruntime  # type: ignore[import-not-found, import-untyped, unused-ignore]
    except ImportError as error:
        raise FoolscopeError(f"{path}: ONNX models need onnxruntime: pip install 'foolscope[onnx]'.") from error
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # errors are raised, so they need not be printed too
    try:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's exceptions share no base class
        raise FoolscopeError(f"{path}: not a readable ONNX model ({get_first_line(error)[:200]}).") from error

    inputs = session.get_inputs()
    signature = ", ".join(f"{each.type} {each.shape}" for each in inputs)
    require(
        len(inputs) == 1 and len(inputs[0].shape) == 4 and inputs[0].type in _DTYPES,
        f"{path}: must have one float input of 4 dimensions; got {signature}. Wrap it in a function.",
    )
    (image_input,) = inputs
    batch_size, *sizes = [size if isinstance(size, int) and size > 0 else None for size in image_input.shape]
    channels_last = sizes[0] not in (1, 3) and sizes[2] in (1, 3)
    height, width = sizes[:2] if channels_last else sizes[1:]
    output_names = [output.name for output in session.get_outputs()]
    output_name = "logits" if "logits" in output_names else output_names[0]

    def run_session(images: torch.Tensor) -> object:
        images = images.permute(0, 2, 3, 1) if channels_last else images
        array = images.detach().to("cpu", _DTYPES[image_input.type]).contiguous().numpy()
        return session.run([output_name], {image_input.name: array})

    with path.open("rb") as file:
        weights = f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
    return FunctionModule(run_session, "cpu", batch_size), (height, width) if height and width else None, weights
