"""Float ops between Dequantize and Quantize become integer kernels that give the same results."""

import numpy as np
import pytest

import moco_nb as mn
from moco_nb.canonical import interpreter
from tests.support import op_names, run_circle, run_tflite, sample
from tests.tflite_import.cases import grid, int8_weights, weights

STEP = 0.03


def kernel(b, *shape):
    return b.dequantize(int8_weights(*shape, axis=0))


def padded_conv(b, x, _):
    y = b.conv(x, kernel(b, 5, 3, 3, 4), b.const(weights(5)), padding=[(2, 0), (1, 3)])
    return b.relu(y)


def conv_1d(b, x, _):
    return b.clip(b.conv(b.reshape(x, [2, 24, 4]), kernel(b, 8, 3, 1), groups=4), 0, 6)


def channels_first(b, x, _):
    return b.conv(x, kernel(b, 3, 4, 2, 2), b.const(weights(3)), channels_last=False)


LAYERS = {
    "padded conv": (padded_conv, "PAD CONV_2D"),
    "depthwise 1-D conv": (conv_1d, "DEPTHWISE_CONV_2D"),
    "channels first": (channels_first, "CONV_2D"),
    "grouped conv": (lambda b, x, _: b.conv(x, kernel(b, 6, 2, 2, 2), groups=2), "CONV_2D"),
    "transposed conv": (
        lambda b, x, _: b.conv(x, kernel(b, 3, 2, 3, 4), strides=(2, 2), transposed=True),
        "TRANSPOSE_CONV",
    ),
    "dilated transposed conv": (
        lambda b, x, _: b.conv(x, kernel(b, 3, 2, 3, 4), dilations=(2, 1), transposed=True),
        "CONV_2D",
    ),
    "dense": (lambda b, x, _: b.relu(b.dense(x, kernel(b, 5, 4))), "FULLY_CONNECTED"),
}
OTHERS = {
    "add": (lambda b, x, y: b.relu(b.add(x, y)), "ADD"),
    "sub": (lambda b, x, y: b.sub(x, y), "SUB"),
    "mul": (lambda b, x, y: b.mul(x, y), "MUL"),
    "matmul": (lambda b, x, y: b.relu(b.matmul(x, y, transpose_y=True)), "BATCH_MATMUL"),
    "squared difference": (lambda b, x, y: b.squared_difference(x, y), "SQUARED_DIFFERENCE"),
    "concat of two scales": (lambda b, x, y: b.concat([x, y], 1), "CONCATENATION"),
    "maximum of two scales": (lambda b, x, y: b.maximum(x, y), "MAXIMUM"),
    "padded max pool": (
        lambda b, x, _: b.max_pool(x, (3, 3), padding=[(2, 0), (0, 1)]),
        "MAX_POOL_2D",
    ),
    "mean": (lambda b, x, _: b.reduce_mean(x, [1, 2]), "MEAN"),
    "sum": (lambda b, x, _: b.reduce_sum(x, [3]), "SUM"),
    "largest": (lambda b, x, _: b.reduce_max(x, [1]), "REDUCE_MAX"),
    "abs": (lambda b, x, _: b.abs(x), "ABS"),
    "exp": (lambda b, x, _: b.exp(x), "EXP"),
    "elu": (lambda b, x, _: b.elu(x), "ELU"),
    "gelu": (lambda b, x, _: b.gelu(x), "GELU"),
    "hard swish": (lambda b, x, _: b.hard_swish(x), "HARD_SWISH"),
    "prelu": (lambda b, x, y: b.prelu(x, y), "PRELU"),
    "clip": (lambda b, x, _: b.clip(x, -1, 1), "RELU_N1_TO_1"),
    "slice": (lambda b, x, _: b.slice_axis(x, 2, 1, 5), "SLICE"),
    "strided slice": (lambda b, x, _: b.slice_axis(x, 2, 0, 5, 2), "STRIDED_SLICE"),
    "split": (lambda b, x, _: b.split(x, 3, [1, 3])[1], ""),
    "gather": (lambda b, x, _: b.gather(x, [3, 0, 0], 1), "GATHER"),
    "gather nd": (lambda b, x, _: b.gather_nd(x, b.const([[1, 2], [0, 3]])), "GATHER_ND"),
    "tile": (lambda b, x, _: b.tile(x, [1, 2, 1, 1]), "TILE"),
    "broadcast": (lambda b, x, _: b.broadcast_to(x, [3, 2, 4, 6, 4]), "BROADCAST_TO"),
    "reverse": (lambda b, x, _: b.reverse(x, [2]), "REVERSE_V2"),
    "stack": (lambda b, x, y: b.stack([x, y], 1), ""),
    "where": (lambda b, x, y: b.where(sample([4], "bool"), x, y), "SELECT_V2"),
    "depth to space": (lambda b, x, _: b.depth_to_space(x, 2), "DEPTH_TO_SPACE"),
    "space to depth": (lambda b, x, _: b.space_to_depth(x, 2), "SPACE_TO_DEPTH"),
}


def between_quantizers(function, dtype):
    zero = {"int8": 1, "uint8": 129, "int16": 0}[dtype]
    b = mn.Builder()

    def rounded(x, scale, shift):
        return b.dequantize(b.quantize(x, dtype, grid(scale, zero and zero + shift)))

    x, y = (b.input(name, "float32", [2, 4, 6, 4]) for name in "xy")
    return b.graph(
        {"z": rounded(function(b, rounded(x, 0.025, -9), rounded(y, 0.04, 6)), STEP, -20)}
    )


def checked(graph, to, run):
    inputs = [sample(value.shape, seed=seed) for seed, value in enumerate(graph.inputs)]
    result = mn.convert(graph, to=to)
    ((got,), (want,)) = run(bytes(result), inputs), interpreter.run(graph, inputs)
    assert len(np.unique(want)) > 3
    np.testing.assert_allclose(got, want, rtol=0, atol=STEP * 1.01)
    return result


def float_ops(result):
    edges = ("QUANTIZE", "DEQUANTIZE")
    return [
        n.op.name
        for n in result.graph.nodes
        if n.output.dtype == "float32" and n.op.name not in edges
    ]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
@pytest.mark.parametrize("name", [*LAYERS, *OTHERS])
def test_in_litert(name, dtype):
    function, expected = (LAYERS | OTHERS)[name]
    result = checked(between_quantizers(function, dtype), "tflite", run_tflite)
    assert set(expected.split()) <= set(op_names(result.graph))
    if dtype == "int8" or name in LAYERS:
        assert not float_ops(result)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("name", [*LAYERS, *OTHERS])
def test_in_onert(name, dtype):
    result = checked(between_quantizers((LAYERS | OTHERS)[name][0], dtype), "circle", run_circle)
    assert not {"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"} & set(float_ops(result))


@pytest.mark.parametrize(("to", "run"), [("tflite", run_tflite), ("circle", run_circle)])
@pytest.mark.parametrize("coordinates", ["asymmetric", "half_pixel", "align_corners"])
def test_bilinear_resize_on_one_scale(to, run, coordinates):
    b = mn.Builder()

    def rounded(x):
        return b.dequantize(b.quantize(x, "int8", grid(STEP, 23)))

    x = rounded(b.input("x", "float32", [1, 4, 6, 3]))
    checked(b.graph({"y": rounded(b.resize(x, [8, 12], "linear", coordinates))}), to, run)


@pytest.mark.parametrize(
    "function",
    [
        lambda b, x, _: b.sigmoid(x),
        lambda b, x, _: b.avg_pool(x, (2, 2)),
        lambda b, x, _: b.mul(x, 0.7),
        lambda b, x, _: b.dense(x, kernel(b, 5, 4), b.const(np.float32([1e9, 0, 1, 0, -1]))),
    ],
    ids=["other than the fixed scale", "rescaling pool", "float operand", "overflowing bias"],
)
def test_what_no_kernel_computes_exactly_stays_float(function):
    assert len(float_ops(checked(between_quantizers(function, "int8"), "tflite", run_tflite))) == 1


def test_a_fused_activation_leaves_one_operator():
    def layer(b, x, _):
        return b.relu(b.conv(x, kernel(b, 5, 3, 3, 4)))

    result = mn.convert(between_quantizers(layer, "int8"))
    assert op_names(result.graph) == ["QUANTIZE", "CONV_2D", "DEQUANTIZE"]


@pytest.mark.parametrize(("to", "run"), [("tflite", run_tflite), ("circle", run_circle)])
@pytest.mark.parametrize(("mode", "stored"), [(None, "float32"), ("dynamic", "int8")])
def test_weights_alone_make_hybrid_kernels_only_when_asked(to, run, mode, stored):
    b = mn.Builder()
    x = b.tanh(b.conv(b.input("x", "float32", [2, 6, 7, 4]), kernel(b, 128, 2, 2, 4)))
    x = b.tanh(b.conv(x, kernel(b, 128, 3, 4, 1), groups=128))
    graph, inputs = b.graph({"y": b.dense(x, kernel(b, 48, 128))}), [sample([2, 6, 7, 4])]
    result = mn.convert(graph, to=to, quantize=mode)
    layers = [node for node in result.graph.nodes if len(node.inputs) == 3]
    hybrid = stored if to == "tflite" else "float32"
    assert [node.inputs[1].dtype for node in layers] == [hybrid, "float32", hybrid]
    assert sum(value.dtype in ("int8", "float16") for value in result.graph.constants) == 3
    (want,) = interpreter.run(graph, inputs)
    tolerance = (0.03 if mode else 1e-5) * np.abs(want).max()
    np.testing.assert_allclose(run(bytes(result), inputs)[0], want, rtol=0, atol=tolerance)
