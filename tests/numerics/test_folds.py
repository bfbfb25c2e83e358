"""Constants fold into weights only where the weights can hold them."""

import numpy as np
import pytest

import moco_nb as mn
from moco_nb.canonical import interpreter
from moco_nb.ir.dtypes import numpy_dtype
from tests.numerics.support import assert_like_onnxruntime, onnx_model, results
from tests.support import op_names, sample

MATRIX = sample([16, 8], low=-1, high=1)
ONE_TINY, ONE_HUGE = np.array([1e-6] + [1] * 7), np.array([6e4] + [1] * 15)


def dense(b, x, size):
    return b.matmul(x, b.const(MATRIX.astype(float) * size, x.dtype))


def conv(b, x, size):
    weights = b.const(MATRIX.T.reshape(8, 1, 1, 16).astype(float) * size, x.dtype)
    return b.conv(b.reshape(x, [1, 2, 3, 16]), weights)


# Each row has the dtype, the size of the inputs, and the graph.
SCALED = {
    "underflow before": ("float16", 3e4, lambda b, x: dense(b, b.div(x, 3e4), 0.01)),
    "underflow after": ("float16", 3e4, lambda b, x: b.mul(dense(b, x, 0.01), 1e-4)),
    "overflow before": ("float16", 1e-3, lambda b, x: dense(b, b.mul(x, 1e3), 200)),
    "overflow after": ("float16", 1e-3, lambda b, x: b.div(conv(b, x, 200), 1e-3)),
    "chain": ("float16", 3e4, lambda b, x: dense(b, b.mul(b.div(b.div(x, 99), 99), 0.01), 1)),
    "one input channel": ("float16", ONE_HUGE, lambda b, x: dense(b, b.div(x, ONE_HUGE), 0.01)),
    "one output channel": ("float16", 4e3, lambda b, x: b.mul(dense(b, x, 1), ONE_TINY)),
    "past a transpose": (
        "float16", 3e4, lambda b, x: b.div(b.transpose(dense(b, x, 0.01), (1, 0)), 9e3)),
    "underflow after a convolution": ("float16", 3e4, lambda b, x: b.mul(conv(b, x, 0.01), 1e-4)),
    "float32 underflow": ("float32", 1e30, lambda b, x: dense(b, b.mul(x, 1e-30), 1e-14)),
    "float32 overflow": ("float32", 1e-30, lambda b, x: b.mul(conv(b, x, 1e12), 1e30)),
    "float32 chain": (
        "float32", 1e36, lambda b, x: dense(b, b.div(b.div(b.div(x, 1e12), 1e12), 1e12), 1e-8)),
    "bfloat16": ("bfloat16", 1e30, lambda b, x: b.div(dense(b, x, 1e-14), 1e30)),
}  # fmt: skip
TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 1e-5}


def graph_in(dtype, function, narrow=None):
    """`narrow` is the dtype in between. The ends have `dtype`."""
    b = mn.Builder()
    x = b.cast(b.input("x", dtype, [6, 16]), narrow or dtype)
    return b.graph({"y": b.cast(function(b, x), dtype)})


def assert_each_channel_close(graph, x, tolerance, **keywords):
    (want,) = interpreter.run(graph, [x])
    assert np.isfinite(want).all()
    peaks = np.abs(want).reshape(-1, want.shape[-1]).max(0)
    for runtime, got in results(graph, [x], ("tflite", "onnx"), **keywords):
        assert (np.abs(got - want) / peaks).max() < tolerance, runtime


@pytest.mark.parametrize("name", SCALED)
def test_a_scale_that_the_weights_cannot_hold(name):
    dtype, size, function = SCALED[name]
    x = (sample([6, 16], low=-1, high=1) * size).astype(numpy_dtype(dtype)).astype("float32")
    assert_each_channel_close(graph_in("float32", function, dtype), x, TOLERANCES[dtype])


@pytest.mark.parametrize("name", ["one input channel", "one output channel", "underflow before"])
def test_weights_that_will_be_stored_as_float16(name):
    _, size, function = SCALED[name]
    x = (sample([6, 16], low=-1, high=1) * size).astype("float32")
    assert_each_channel_close(graph_in("float32", function), x, 2e-3, quantize="float16")


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_ordinary_scales_still_fold(dtype):
    graph = graph_in(dtype, lambda b, x: b.mul(dense(b, b.div(x, 255), 1), 0.5))
    assert op_names(mn.convert(graph).stages["simplified"]) == ["Dense"]


def test_a_dead_channel_does_not_stop_a_fold():
    dead = np.array([1e-36] + [1] * 7)
    graph = graph_in("float32", lambda b, x: b.mul(dense(b, x, dead), dead))
    assert op_names(mn.convert(graph).graph) == ["FULLY_CONNECTED"]


def test_a_large_scale_does_not_move_ahead_of_a_float16_product():
    def scores(b, x):
        return b.mul(b.matmul(dense(b, x, 1), dense(b, x, 1e-3), transpose_y=True), 900)

    assert op_names(mn.convert(graph_in("float16", scores)).stages["simplified"])[-1] == "Mul"


def test_biases_whose_sum_overflows():
    graph = graph_in(
        "float32", lambda b, x: b.add(b.add(dense(b, x, abs(MATRIX) / MATRIX), 4e4), 4e4), "float16"
    )
    assert_each_channel_close(graph, np.full([6, 16], -4000, "float32"), 4e-3)


@pytest.mark.parametrize(("mean", "deviation"), [(1000, 2), (0, 2e4), (0, 1e-5)])
def test_batch_norm_of_float16_with_float32_statistics(mean, deviation):
    inputs = {"x": (mean + deviation * sample([4, 2, 3])).astype("float16")}
    vectors = {
        "scale": 0.1 if deviation > 1 else 1,
        "offset": 0,
        "mean": mean,
        "variance": deviation**2,
    }
    model = onnx_model(
        "y = BatchNormalization<epsilon=1e-12>(x, scale, offset, mean, variance)",
        inputs,
        **{name: np.full(2, number, "float32") for name, number in vectors.items()},
    )
    assert_like_onnxruntime(model, inputs, rtol=2e-3, atol=1e-4)


def test_gemm_of_float16_with_a_small_alpha():
    inputs = {"x": (sample([6, 16]) * 1e4).astype("float16")}
    model = onnx_model("y = Gemm<alpha=1e-8>(x, w)", inputs, w=(MATRIX * 1e3).astype("float16"))
    assert_like_onnxruntime(model, inputs, rtol=2e-3, atol=1e-4)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32"])
def test_integers_wrap_at_each_step(dtype):
    def chain(b, x):
        step = np.iinfo(dtype).max // 3
        return b.trunc_div(b.add(b.mul(b.trunc_div(b.mul(x, step), 7), 7), step), step // 9)

    graph, x = graph_in("int32", chain, dtype), sample([6, 16], "int32", 0, 100)
    for runtime, got in results(graph, [x]):
        np.testing.assert_array_equal(got, interpreter.run(graph, [x])[0], runtime)
