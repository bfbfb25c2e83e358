"""The forms that keep onnxruntime away from its slow kernels, as its own optimiser shows."""

import onnx
import onnxruntime
import pytest

from tests.quantize.networks import network, quantized, snr
from tests.support import assert_converts


def kernels(result, folder):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "run.onnx"), 3
    onnxruntime.InferenceSession(bytes(result), options)
    return {node.op_type for node in onnx.load(folder / "run.onnx").graph.node}


def test_a_residual_sum_is_not_fused_into_its_norm(tmp_path):
    def body(b, x):
        return b.layer_norm(x + b.linear(x, 8), b.bias(8), b.bias(8), [-1], 1e-5)

    found = kernels(assert_converts(network(body, [2, 5, 8]), "onnx"), tmp_path)
    assert "LayerNormalization" in found and "SkipLayerNormalization" not in found


LAYERS = {
    "convolution": (lambda b, x: b.layer(x, 16), [1, 6, 6, 16]),
    "depthwise": (lambda b, x: b.layer(x, 128, groups=128), [1, 5, 5, 128]),
    "matrix": (lambda b, x: b.linear(x, 40), [6, 72]),
    "many short rows": (lambda b, x: b.linear(x, 40), [1, 50, 72]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_float_layer_widens_its_int8_weights_as_the_file_loads(name, tmp_path):
    graph = network(*LAYERS[name])
    result = quantized(graph, "dynamic", "onnx")
    assert kernels(result, tmp_path).isdisjoint({"DequantizeLinear", "Cast", "MatMulNBits"})
    assert any(value.dtype == "int8" for value in result.graph.constants)
    assert snr(result, graph) > 35


@pytest.mark.parametrize("shape", [[1, 6, 72], [1, 50, 384]], ids=str)
def test_few_or_long_rows_take_the_integer_product(shape, tmp_path):
    result = quantized(network(lambda b, x: b.linear(x, 40), shape), "dynamic", "onnx")
    assert "MatMulNBits" in kernels(result, tmp_path)
