"""At wide, large and awkward sizes, each runtime is about as good as `damage()` says."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import moco_nb as mn
from moco_nb.canonical import interpreter
from tests.quantize.networks import decibels, float_kernels
from tests.support import run_circle, run_onnx, sample

BOTH, INT8, INT16 = ("int8", "int16x8"), ("int8",), ("int16x8",)
ENOUGH_DB = 60
"""Beyond this, the noise of int8 weights hides whatever a kernel adds."""


def in_litert(model, inputs, resolver):
    runtime = Interpreter(model_content=model, experimental_op_resolver_type=resolver)
    for detail, array in zip(runtime.get_input_details(), inputs, strict=True):
        runtime.resize_tensor_input(detail["index"], array.shape)
    runtime.allocate_tensors()
    for detail, array in zip(runtime.get_input_details(), inputs):
        runtime.set_tensor(detail["index"], array)
    runtime.invoke()
    return runtime.get_tensor(runtime.get_output_details()[0]["index"])


def in_every_runtime(result, inputs):
    model = bytes(result)
    if result.options.to != "tflite":
        return {"onnx": run_onnx, "circle": run_circle}[result.options.to](model, inputs)
    resolvers = "AUTO", "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "BUILTIN_REF"
    return [in_litert(model, inputs, OpResolverType[name]) for name in resolvers]


def after_rounding(body, shape):
    """The maximum of an input and its copy puts `body` on integers without adding noise."""
    b = mn.Builder()
    x = b.maximum(b.input("x", "float32", shape), b.input("copy", "float32", shape))
    return b.graph({"y": body(b, x)})


def resize(size, mode, coordinates):
    return lambda b, x: b.resize(x, [size, size], mode, coordinates)


def doubled(b, x):
    return b.resize(x, [b.mul(b.dim(x, 1), 2), b.mul(b.dim(x, 2), 2)], "linear", "half_pixel")


def softmax(b, x):
    y = b.softmax(x)
    return b.maximum(y, b.reverse(y, [1]))


def positive_layer(b, x):
    return b.dense(x, b.const(sample([4, x.shape[-1]], low=0.9, high=1)))


def dead_channels(kind, size, bias):
    """Folding a batch norm leaves channels whose weights are tiny beside their bias."""
    shape = {"dense": [8, 8], "depthwise": [8, 3, 3, 1]}.get(kind, [8, 3, 3, 8])

    def body(b, x):
        weights = sample(shape, low=-0.3, high=0.3)
        weights[2], weights[5] = weights[2] * size, 0
        operands = x, b.const(weights), b.const(np.full(8, bias, "float32"))
        if kind == "dense":
            return b.dense(*operands)
        return b.conv(*operands, groups=8 // shape[-1], transposed=kind == "transposed")

    return body


CURVES = {
    "sigmoid": lambda b, x: b.sigmoid(x),
    "tanh": lambda b, x: b.tanh(x),
    "leaky_relu": lambda b, x: b.leaky_relu(x, 0.01),
    "hard_swish": lambda b, x: b.hard_swish(x),
    "gelu": lambda b, x: b.gelu(x),
    "elu": lambda b, x: b.elu(x),
    "square": lambda b, x: b.mul(x, x),
    "difference": lambda b, x: b.sub(x, b.reverse(x, [1])),
    "layer_norm": lambda b, x: b.layer_norm(x, None, None, [-1], 1e-5),
}
CASES = {
    "bilinear x3": (resize(96, "linear", "half_pixel"), [1, 32, 32, 2], (-1, 1), BOTH),
    "bilinear corners": (resize(64, "linear", "align_corners"), [1, 32, 32, 2], (-1, 1), BOTH),
    "bilinear down": (resize(37, "linear", "asymmetric"), [1, 100, 100, 1], (-1, 1), BOTH),
    "bilinear open": (resize(90, "linear", "half_pixel"), [1, "h", "w", 2], (-1, 1), BOTH),
    "nearest": (resize(299, "nearest", "asymmetric"), [1, 300, 300, 1], (-1, 1), INT8),
    "softmax 10": (softmax, [64, 10], (-30, 30), BOTH),
    "softmax 100": (softmax, [16, 100], (-30, 30), BOTH),
    "softmax 5000": (softmax, [4, 5000], (-900, 30), BOTH),
    "softmax open": (softmax, [16, "w"], (-90, 30), INT16),
    "log softmax": (lambda b, x: b.log_softmax(x), [2, 20000], (-0.1, 0.1), INT8),
    "mean": (lambda b, x: b.reduce_mean(x, [1, 2]), [1, 300, 300, 2], (0.9, 1), INT16),
    "sum": (lambda b, x: b.reduce_sum(x, [1]), [2, 90000], (0.9, 1), INT16),
    "gram": (lambda b, x: b.matmul(x, x, transpose_y=True), [1, 2, 90000], (0.9, 1), BOTH),
    "wide dense": (positive_layer, [2, 90000], (0.9, 1), BOTH),
    "narrow tanh": (CURVES["tanh"], [16, 64], (-0.01, 0.01), INT16),
    **{f"{name} wide": (body, [16, 64], (-90, 90), BOTH) for name, body in CURVES.items()},
    **{
        f"dead {kind} {size}": (dead_channels(kind, size, bias), [1, 6, 6, 8], (-3, 3), BOTH)
        for kind in ("dense", "conv", "depthwise", "transposed")
        for size, bias in ((1e-4, 1.5), (1e-12, 0.02))
    },
}


@pytest.mark.filterwarnings("ignore:Quantising")
@pytest.mark.parametrize(
    ("name", "mode"), [(name, mode) for name, case in CASES.items() for mode in case[-1]]
)
def test_the_runtimes_are_as_good_as_ideal_rounding(name, mode):
    body, shape, (low, high), _ = CASES[name]
    graph = after_rounding(body, shape)
    inputs = [sample([n if isinstance(n, int) else 70 for n in shape], low=low, high=high)] * 2
    (want,) = interpreter.run(graph, inputs)
    in_onert = name.startswith("dead") and mode == "int8"
    for to in ("tflite", "onnx", *["circle"] * in_onert):
        result = mn.convert(graph, to=to, quantize=mode, calibration=[inputs])
        ideal = decibels(interpreter.run(result.stages["quantized"], inputs)[0], want)
        assert ideal > 20
        for got in in_every_runtime(result, inputs):
            assert decibels(got, want) > min(ideal, ENOUGH_DB) - 3


@pytest.mark.parametrize("mode", BOTH)
@pytest.mark.parametrize(
    ("body", "shape"),
    [
        (resize(64, "linear", "half_pixel"), [1, 16, 16, 2]),
        (resize(65, "linear", "align_corners"), [1, 17, 17, 2]),
        (resize(48, "nearest", "asymmetric"), [1, 16, 16, 2]),
        (doubled, [1, "h", "w", 2]),
        (softmax, [8, 10]),
    ],
)
def test_sizes_at_which_a_kernel_is_exact_keep_it(body, shape, mode):
    inputs = [sample([n if isinstance(n, int) else 9 for n in shape])] * 2
    result = mn.convert(after_rounding(body, shape), quantize=mode, calibration=[inputs])
    assert not float_kernels(result)


def rounded(b, x, scale):
    return b.dequantize(b.quantize(x, "int8", mn.Quantization((scale,), (0,))))


@pytest.mark.parametrize(
    ("body", "scale"),
    [
        (lambda b, x, y: b.mul(x, y), 1e-4),
        (lambda b, x, y: b.add(x, y), 1e-5),
        (lambda b, x, y: b.hard_swish(x), 1e-4),
        (lambda b, x, y: b.dense(x, rounded(b, b.const(sample([8, 64])), 0.025)), 1e-6),
    ],
    ids=["mul", "add", "hard_swish", "dense"],
)
def test_a_result_far_beyond_its_grid_saturates(body, scale):
    b = mn.Builder()
    x, y = (rounded(b, b.input(name, "float32", [16, 64]), 0.025) for name in "xy")
    graph = b.graph({"z": rounded(b, body(b, x, y), scale)})
    inputs = [sample([16, 64], seed=seed) for seed in (1, 2)]
    result, (want,) = mn.convert(graph), interpreter.run(graph, inputs)
    for got in in_every_runtime(result, inputs):
        np.testing.assert_allclose(got, want, rtol=0, atol=2.5 * scale)


def test_a_large_int16_average_does_not_overflow():
    b, grid = mn.Builder(), mn.Quantization((1 / 32767,), (0,))
    x = b.dequantize(b.quantize(b.input("x", "float32", [1, 300, 300, 2]), "int16", grid))
    y = b.dequantize(b.quantize(b.avg_pool(x, (300, 300)), "int16", grid))
    image = sample([1, 300, 300, 2], low=0.9, high=1)
    for got in in_every_runtime(mn.convert(b.graph({"y": y})), [image]):
        assert decibels(got, image.mean(axis=(1, 2), keepdims=True, dtype=float)) > ENOUGH_DB


@pytest.mark.filterwarnings("ignore:Quantising")
def test_a_tflite_bias_of_64_bits_survives_in_onnx():
    graph = after_rounding(dead_channels("conv", 1e-4, 1.5), [1, 6, 6, 8])
    inputs = [sample([1, 6, 6, 8])] * 2
    source = mn.convert(graph, quantize="int16x8", calibration=[inputs])
    (got,) = run_onnx(bytes(mn.convert(bytes(source), to="onnx")), inputs)
    assert decibels(got, in_every_runtime(source, inputs)[0]) > 80
