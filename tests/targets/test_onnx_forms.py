"""The forms in which onnxruntime is exact and fast."""

import numpy as np
import onnx
import onnxruntime
import pytest

import moco_nb as mn
from moco_nb.canonical import interpreter
from tests.support import assert_converts, op_names, sample


def optimised_ops(result, folder):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "fused.onnx"), 3
    onnxruntime.InferenceSession(bytes(result), options)
    return [node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node]


@pytest.mark.parametrize("has_scale", [True, False])
@pytest.mark.parametrize("opset", [13, 18, 23])
def test_rms_norm_runs_as_one_kernel(opset, has_scale, tmp_path):
    b = mn.Builder()
    x, scale = b.input("x", "float32", ["batch", 5, 16]), b.const(sample([16], seed=1))
    graph = b.graph({"y": b.rms_norm(x, scale if has_scale else None, [-1], 1e-5)})
    (fused,) = optimised_ops(assert_converts(graph, "onnx", opset=opset), tmp_path)
    assert fused in ("RMSNormalization", "SimplifiedLayerNormalization")


@pytest.mark.parametrize(("axes", "scale"), [([1], [16]), ([2], [5, 16]), ([1, 2], [16])])
def test_other_rms_norms_are_decomposed(axes, scale):
    b = mn.Builder()
    x = b.input("x", "float32", [2, 5, 16])
    graph = b.graph({"y": b.rms_norm(x, b.const(sample(scale, seed=1)), axes, 1e-5)})
    assert "RMSNormalization" not in op_names(assert_converts(graph, "onnx", opset=23).graph)


@pytest.mark.parametrize("to", ["onnx", "tflite"])
@pytest.mark.parametrize(
    "function",
    [
        lambda b, x: b.reduce_max(x, [1]),
        lambda b, x: b.reduce_min(x, [1]),
        lambda b, x: b.argmax(x, 1),
        lambda b, x: b.top_k(x, 3)[0],
    ],
)
def test_uint64_is_ordered_past_the_range_of_int64(function, to):
    x = np.array(
        [[2**64 - 1, 2**64 - 2, 3, 2**63], [2**63 - 1, 2**63 + 1, 2**31, 2**53 + 1]], np.uint64
    )
    b = mn.Builder()
    assert_converts(b.graph({"y": function(b, b.input("x", "uint64", x.shape))}), to, [x])


@pytest.mark.parametrize("shape", [[4, 8], [2, 4, 8]])
@pytest.mark.parametrize("axis", [0, 1])
def test_scales_stay_on_their_axis_of_a_square_matrix(shape, axis):
    b, activations = mn.Builder(), mn.Quantization(1 / 32, 128)

    def rounded(x):
        return b.dequantize(b.quantize(x, "uint8", activations))

    scales = mn.Quantization(np.geomspace(1e-3, 1e-1, 8), 0, axis)
    weights = b.dequantize(b.const(sample([8, 8], "int8", -4, 4)), scales)
    graph = b.graph({"y": rounded(b.dense(rounded(b.input("x", "float32", shape)), weights))})
    x = sample(shape)
    got = onnxruntime.InferenceSession(bytes(mn.convert(graph, "onnx"))).run(None, {"x": x})[0]
    assert np.abs(got - interpreter.run(graph, [x])[0]).max() <= 1 / 32


@pytest.mark.parametrize("dtypes", [("float64", "float32"), ("float32", "float64")])
def test_suppression_does_not_round_float64_boxes_or_scores(dtypes):
    b = mn.Builder()
    boxes, scores = b.input("boxes", dtypes[0], [3, 4]), b.input("scores", dtypes[1], [3])
    with pytest.raises(mn.Unsupported, match="NonMaxSuppression in float64"):
        mn.convert(b.graph(b.non_max_suppression(boxes, scores, 2, 0.5, 0.0)), "onnx")
