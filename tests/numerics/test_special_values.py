"""Ops and idioms on zeros, infinities, NaN and huge numbers, against the source's runtime."""

import itertools

import numpy as np
import pytest

import moco_nb as mn
from tests.numerics.support import (
    INF,
    LARGEST,
    assert_keeps_finite,
    assert_like_onnxruntime,
    floats,
    onnx_model,
)
from tests.passes.support import graph_of, weights
from tests.support import op_names, sample


def signed(*sizes):
    return floats(*sizes, *(-float(size) for size in sizes), np.nan)


NUMBERS = signed(0, 1e-30, 1e-8, 1e-4, 0.3, 1, 2.5, 10, 20, 80, 100, 1e4, 1e15, 1e20, INF)
LEFT, RIGHT = floats(*itertools.product(signed(0, 1e-25, 0.5, 1, 3, 1e10, INF), repeat=2)).T.copy()
ROWS = floats(
    [0, 0, 0, 0], [1, 1, 1, 1], [-INF] * 4, [1, -INF, 2, -INF], [-1e9] * 4, [1, -1e9, 2, -1e9],
    [100, -100, 90, 0], [1e-10, 0, 0, 0], [4096, 4097, 4098, 4100],
)  # fmt: skip
CONSTANTS = {"zero": 0.0, "two": 2.0, "half": 0.5, "minus_half": -0.5, "axes": [1]}
CONSTANTS |= {"most": LARGEST, "least": -LARGEST, "inf": INF}

UNARY = """Acos Acosh Asin Asinh Atan Atanh Celu Cosh Elu Erf Exp Gelu HardSigmoid HardSwish
    LeakyRelu Log Mish Reciprocal Selu Shrink Sigmoid Sinh Softplus Softsign Sqrt Tanh"""
ON_ROWS = "Softmax LogSoftmax LpNormalization MeanVarianceNormalization<axes=[1]>"
REDUCTIONS = "ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceProd"
IDIOMS = {
    "limit to finite": "y = Clip(x, least, most)",
    "absent limit": "log = Log(x) low = Clip(log, , zero) y = Mul(low, x)",
    "power of minus a half": "power = Pow(x, minus_half) y = Min(power, two)",
    "sigmoid of an exponential": "power = Exp(x) y = Sigmoid(power)",
    "infinite quotient": "t = Div(x, z) bad = IsInf(t) y = Where(bad, two, t)",
    "scaled quotient": "q = Div(x, z) t = Mul(q, half) bad = IsInf(t) y = Where(bad, two, t)",
    "finite quotient": "t = Div(x, z) s = Abs(t) good = Less(s, inf) y = Where(good, t, two)",
    "isolated vertex": "r = Sqrt(x) t = Reciprocal(r) bad = IsInf(t) y = Where(bad, zero, t)",
    "zero times infinity": "q = Div(two, x) t = Mul(q, x) bad = IsNaN(t) y = Where(bad, half, t)",
    "missing and clipped": "t = Clip(x, half, two) bad = IsNaN(t) y = Where(bad, zero, t)",
    "missing exponent": "t = Exp(x) good = Equal(t, t) y = Where(good, t, two)",
    "tangent of a quotient": "t = Div(x, z) y = Atan(t)",
}


def check(body, **inputs):
    tolerances = {"rtol": 4e-3, "atol": 1e-3} if inputs["x"].dtype == "float16" else {"atol": 2e-6}
    assert_like_onnxruntime(onnx_model(body, inputs, 22, **CONSTANTS), inputs, **tolerances)


@pytest.mark.parametrize("op", UNARY.split())
def test_function(op):
    check(f"y = {op}(x)", x=NUMBERS)


@pytest.mark.parametrize("op", ["Asinh", "Elu", "Gelu", "HardSwish", "Mish", "Softplus"])
def test_function_of_float16(op):
    check(f"y = {op}(x)", x=NUMBERS[np.abs(NUMBERS) <= 1e4].astype("float16"))


def test_float16_to_a_power_that_it_cannot_hold():
    check("y = Pow(x, z)", x=np.array([-1, 1.001], "float16"), z=np.array([2049, 3001]))


@pytest.mark.parametrize("op", ["Div", "Pow", "Max", "Min", "Mod<fmod=1>"])
def test_function_of_two(op):
    check(f"y = {op}(x, z)", x=LEFT, z=RIGHT)


@pytest.mark.parametrize("op", ON_ROWS.split() + REDUCTIONS.split())
def test_function_of_rows(op):
    check(f"y = {op}(x, axes)" if op in REDUCTIONS else f"y = {op}(x)", x=ROWS)


@pytest.mark.parametrize("name", IDIOMS)
def test_idiom(name):
    body = IDIOMS[name]
    check(body, **({"x": LEFT, "z": RIGHT} if "z)" in body else {"x": NUMBERS}))


@pytest.mark.parametrize("fill", [-INF, -LARGEST, -1e30, -1e9])
@pytest.mark.parametrize(
    "body",
    [
        "masked = Where(keep, x, fill) y = Sigmoid(masked)",
        "bias = Where(keep, zero, fill) scores = Add(x, bias) shares = Softmax(scores)"
        " empty = IsNaN(shares) y = Where(empty, zero, shares)",
    ],
)
def test_mask_with_an_empty_row(body, fill):
    inputs = {"x": sample([4, 4]), "keep": np.tri(4, k=-1, dtype=bool)}
    assert_like_onnxruntime(onnx_model(body, inputs, zero=0.0, fill=fill), inputs)


def test_finite_layers_gain_no_guards():
    def network(b, x):
        y = b.clip(b.matmul(x, weights(b, 4, 4)), 0, LARGEST)
        y = b.sigmoid(b.div(b.add(y, b.tanh(y)), 3))
        return b.is_inf(y)

    names = op_names(mn.convert(graph_of(network, [2, 4])).graph)
    assert names == ["FULLY_CONNECTED", "TANH", "ADD", "DIV", "LOGISTIC", "ABS", "EQUAL"]


TENSORFLOW = {
    "atan2": lambda tf, x, z: tf.atan2(x, z),
    "divide_no_nan": lambda tf, x, z: tf.math.divide_no_nan(x, z),
    "xlogy": lambda tf, x, z: tf.math.xlogy(x, z),
    "log1p and expm1": lambda tf, x, z: tf.stack([tf.math.log1p(x), tf.math.expm1(z)]),
    "complex quotient": lambda tf, x, z: tf.math.real(tf.complex(z, x) / tf.complex(x, z)),
    "finite quotient": lambda tf, x, z: tf.where(tf.math.is_finite(x / z), x / z, 7.0),
    "infinite root": lambda tf, x, z: tf.where(tf.math.is_inf(tf.math.rsqrt(x)), 7.0, z),
}


def assert_like_tensorflow(function, *inputs, **keywords):
    tf = pytest.importorskip("tensorflow")
    traced = tf.function(lambda *operands: function(tf, *operands), autograph=False)
    source = traced.get_concrete_function(*[tf.TensorSpec(x.shape) for x in inputs])
    assert_keeps_finite(source, inputs, function(tf, *map(tf.constant, inputs)), **keywords)


@pytest.mark.parametrize("name", TENSORFLOW)
def test_tensorflow_function(name):
    is_used = np.isfinite(LEFT) & np.isfinite(RIGHT) if name == "complex quotient" else ...
    assert_like_tensorflow(TENSORFLOW[name], LEFT[is_used], RIGHT[is_used])


def test_batch_norm_of_numbers_far_from_zero():
    def normalise(tf, x):
        statistics = {"mean": [1e5, 1e5], "variance": [1.0, 3.0], "is_training": False}
        return tf.compat.v1.nn.fused_batch_norm(x, [1.0, 0.7], [0.0, 1.0], **statistics)[0]

    assert_like_tensorflow(normalise, sample([4, 1, 1, 2]) + 1e5)


@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.parametrize(("low", "high"), [(1.5, 2.5), (-1, 1), (0, 6)])
def test_ties_of_fake_quantisation_with_a_computed_range(low, high, shape):
    def rounded(tf, *operands):
        name = "fake_quant_with_min_max_vars" + "_per_channel" * len(shape)
        return getattr(tf.quantization, name)(*operands)

    x = np.arange(-8, 56, dtype="float32")[:, None] / 8
    ends = (np.full(shape, end, "float32") for end in (low, high))
    assert_like_tensorflow(rounded, x, *ends, targets=("tflite", "onnx"))
