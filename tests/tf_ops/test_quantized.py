import numpy as np
import pytest
import tensorflow as tf

import moco_nb as mn
from tests.support import assert_close, run_tflite, sample
from tests.tf_ops.table import Fed, apply, check, data, fed, row

X, IMAGE = fed(20, 3), fed(1, 5, 4, 3)
LOWS, HIGHS = [-1.0, 0.0, -2.5], [2.0, 0.0, -0.5]

FAKE = [
    row("FakeQuantWithMinMaxArgs", X, min=-1.1, max=2.0),
    row("FakeQuantWithMinMaxArgs", X, min=0.4, max=2.0, num_bits=3, narrow_range=True),
    row("FakeQuantWithMinMaxVars", X, -2.0, 0.7, num_bits=16),
    row("FakeQuantWithMinMaxVars", X, Fed(-2.0), Fed(0.7), num_bits=2),
    row("FakeQuantWithMinMaxVars", X, 0.0, 0.0),
    row("FakeQuantWithMinMaxVarsPerChannel", X, LOWS, [2.0, 1.0, -0.5], num_bits=4),
    row("FakeQuantWithMinMaxVarsPerChannel", X, Fed(LOWS), Fed(HIGHS), narrow_range=True),
    row("QuantizeAndDequantizeV2", X, 0.0, 0.0, num_bits=4),
    row("QuantizeAndDequantizeV2", X, -1.0, 2.0, range_given=True, round_mode="HALF_UP"),
    row("QuantizeAndDequantizeV3", X, Fed(0.0), Fed(2.0), 3, signed_input=False),
    row("QuantizeAndDequantizeV4", X, LOWS, HIGHS, axis=1, narrow_range=True),
]


def quantized(x, low=-2.0, high=3.1, **attrs):
    """oneDNN's kernel agrees with TensorFlow's own only where zero is on the grid."""
    return apply("QuantizeV2", x, low, high, **{"T": tf.quint8, "mode": "MIN_FIRST"} | attrs)


def round_trip(x, low, high, *, T, **attrs):
    stored = quantized(x, low, high, T=T, **attrs)
    return [*stored, *apply("Dequantize", *stored, **attrs)]


def unary(x, op, **attrs):
    return apply(op, *quantized(x, -2.0, 8.2), **attrs)


def binary(x, y, op, **attrs):
    (x, *x_range), (y, *y_range) = quantized(x), quantized(y, -3.0, 2.1)
    return apply(op, x, y, *x_range, *y_range, **attrs)


def shrunk(x, y, op, **attrs):
    return apply("QuantizeDownAndShrinkRange", *binary(x, y, op, **attrs), out_type=tf.quint8)


def requantized(x, y):
    return apply("Requantize", *binary(x, y, "QuantizedMatMul"), -9.0, 7.0, out_type=tf.quint8)


def concatenated(x, y):
    return apply("QuantizedConcat", 0, *zip(quantized(x), quantized(y, -3.0, 2.1)))


def reshaped(x):
    levels, *limits = quantized(x)
    return apply("QuantizedReshape", levels, [-1, 6], *limits)


def uniform(x, scales, zeros, axis):
    limits = {"quantization_min_val": -100, "quantization_max_val": 127, "quantization_axis": axis}
    (stored,) = apply("UniformQuantize", x, scales, zeros, Tout=tf.qint8, **limits)
    return [stored, *apply("UniformDequantize", stored, scales, zeros, Tout=tf.float32, **limits)]


POOL = {"ksize": [1, 3, 2, 1], "strides": [1, 2, 1, 1], "padding": "SAME"}
INTEGER = [
    *[
        row(round_trip, X, Fed(-2.0), Fed(3.1 if dtype == tf.quint8 else 2.5), T=dtype, mode=mode)
        for mode in ("MIN_COMBINED", "MIN_FIRST", "SCALED")
        for dtype in (tf.quint8, tf.qint8)
    ],
    row(round_trip, X, LOWS, HIGHS, T=tf.qint8, mode="SCALED", axis=1, narrow_range=True),
    row(unary, fed(30, high=9), "QuantizedRelu"),
    row(unary, fed(30, high=9), "QuantizedRelu6"),
    row(unary, IMAGE, "QuantizedMaxPool", **POOL),
    row(binary, IMAGE, data(3, 2, 3, 4), "QuantizedConv2D", strides=[1, 2, 2, 1], padding="SAME"),
    row(binary, fed(2, 3000, low=1), fed(3, 3000, high=-1), "QuantizedMatMul", transpose_b=True),
    row(binary, X, fed(3), "QuantizedMul"),
    row(shrunk, X, fed(3), "QuantizedAdd"),
    row(binary, X, data(3), "QuantizedAdd"),
    row(binary, X, fed(3), "QuantizedBiasAdd", out_type=tf.qint32),
    row(requantized, X, data(3, 4)),
    row(reshaped, X),
    row(concatenated, X, fed(9, 3)),
    row(uniform, X, [0.02, 0.03, 0.1], [3, -20, 0], 1),
]


@pytest.mark.parametrize("case", FAKE + INTEGER)
def test_matches_tensorflow(case):
    check(case)


def test_average_pool_truncates():
    """As TensorFlow's own kernel does. Where oneDNN replaces it, that one rounds."""

    def truncated(x, _, **window):
        levels, *limits = quantized(x, -2.0, 8.2)
        (means,) = apply("AvgPool", tf.cast(tf.bitcast(levels, tf.uint8), tf.float64), **window)
        return [tf.cast(means + 1e-9, tf.uint8), *limits]

    check(*row(unary, IMAGE, "QuantizedAvgPool", **POOL).values, truncated)


def test_a_range_that_is_upside_down_at_run_time_clamps_as_in_tensorflow():
    feeds = [sample((4, 5)), np.array(2, "float32"), np.array(-1, "float32")]
    function = tf.function(
        lambda x, low, high: tf.quantization.fake_quant_with_min_max_vars(x, low, high)
    )
    concrete = function.get_concrete_function(
        *map(tf.TensorSpec.from_tensor, map(tf.constant, feeds))
    )
    assert_close(
        run_tflite(bytes(mn.convert(concrete)), feeds), [concrete(*map(tf.constant, feeds))]
    )
