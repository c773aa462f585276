"""ONNX models load and are audited without gradients. onnxruntime is optional, so these tests may be skipped."""

import json

import pytest
import torch
from pattern_data import create_images

from foolscope import FoolscopeError, load_classifier
from foolscope.evaluation.audit.api import audit

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
IMAGES, _ = create_images(5)
WEIGHTS = torch.randn(3072, 4, generator=torch.Generator().manual_seed(0)) / 10


def save_linear_model(path, input_shape):
    helper = onnx.helper
    nodes = [
        helper.make_node("Flatten", ["images"], ["flat"]),
        helper.make_node("MatMul", ["flat", "weights"], ["scores"]),
        helper.make_node("Softmax", ["scores"], ["probabilities"]),
    ]
    graph = helper.make_graph(
        nodes,
        "linear",
        [helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, input_shape)],
        [helper.make_tensor_value_info("probabilities", onnx.TensorProto.FLOAT, [input_shape[0], 4])],
        [onnx.numpy_helper.from_array(WEIGHTS.numpy(), "weights")],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path


@pytest.mark.parametrize("input_shape", [("batch", 3, 32, 32), (1, 3, 32, 32), (2, 32, 32, 3)])
def test_layout_batch_size_and_normalization_are_honoured(tmp_path, input_shape):
    save_linear_model(tmp_path / "model.onnx", input_shape)
    (tmp_path / "model.json").write_text(json.dumps({"weights": "model.onnx", "mean": 0.5, "std": 0.25}))
    inputs = (IMAGES - 0.5) / 0.25
    inputs = inputs.permute(0, 2, 3, 1) if input_shape[-1] == 3 else inputs
    actual = load_classifier(tmp_path / "model.json", "cpu")(IMAGES).softmax(1)
    torch.testing.assert_close(actual, (inputs.flatten(1) @ WEIGHTS).softmax(1), atol=1e-4, rtol=1e-3)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_black_box_audit_breaks_linear_model(tmp_path):
    model = load_classifier(save_linear_model(tmp_path / "model.onnx", ("batch", 3, 32, 32)), "cpu")
    findings = audit(model, (IMAGES, (IMAGES.flatten(1) @ WEIGHTS).argmax(1)), [8])
    assert (findings.rows[0].correct, findings.worst.correct, findings.status) == (5, 0, "conclusive")


def test_damaged_file_is_refused_by_name(tmp_path):
    (tmp_path / "model.onnx").write_text("no model")
    with pytest.raises(FoolscopeError, match=r"model\.onnx: not a readable ONNX model"):
        load_classifier(tmp_path / "model.onnx", "cpu")
