"""ONE's schemes, per-tensor weights, int16 for chosen layers, and a dtype for each end."""

import numpy as np
import pytest

import moco_nb as mn
from moco_nb import examples
from moco_nb.canonical import interpreter
from tests.quantize.networks import Net, between, draws, float_kernels, network, quantized, snr
from tests.support import RUN, run_tflite, sample

IMAGES, LABELS = (part[:200] for part in examples.digits_samples())
CALIBRATION = examples.digits_calibration()[:32]


def digits(to="tflite", **keywords):
    return mn.convert(examples.digits(), to, calibration=CALIBRATION, **keywords)


def layers(result):
    """The data, the weights and the bias of each layer, as the file has them."""
    nodes = mn.load(bytes(result)).nodes
    return [n.inputs for n in nodes if n.op.name.endswith(("CONV_2D", "FULLY_CONNECTED"))]


@pytest.mark.parametrize(
    ("to", "mode", "granularity", "wide"),
    [
        ("tflite", "uint8", None, None),
        ("tflite", "int8", "tensor", None),
        ("tflite", "int16x8", "tensor", None),
        ("tflite", "int8", None, "block/*"),
        ("tflite", "uint8", None, "block/*"),
        ("circle", "uint8", "tensor", None),
        ("circle", "uint8", "channel", None),
        ("circle", "int8", "tensor", None),
        ("onnx", "uint8", None, None),
        ("onnx", "int16", "tensor", None),
        ("onnx", "int8", "tensor", "block/*"),
    ],
)
def test_the_digits_are_read_in_the_real_runtime(to, mode, granularity, wide):
    if to == "circle":
        pytest.importorskip("onert")
    result = digits(to, quantize=mode, granularity=granularity, keep_int16=wide, batch=8)
    scores = np.concatenate([RUN[to](bytes(result), [x])[0] for x in np.split(IMAGES, 25)])
    assert np.mean(scores.argmax(axis=1) == LABELS) >= 0.985
    # XNNPACK averages only floats, and is faster at it than LiteRT's integer kernel.
    assert to == "onnx" or float_kernels(result) in ([], ["AVERAGE_POOL_2D"] * (to == "tflite"))


@pytest.mark.parametrize("granularity", ["tensor", "channel"])
@pytest.mark.parametrize(
    ("mode", "bias", "softmax"), [("uint8", "int32", 255), ("int16", "int64", 32767)]
)
def test_the_rules_of_one_quantize(mode, bias, softmax, granularity):
    result = digits("circle", device="npu", quantize=mode, granularity=granularity, io_dtype=mode)
    for x, weights, offsets in layers(result):
        grid, channels = weights.type.quantization, offsets.shape[0]
        assert (x.dtype, weights.dtype, offsets.dtype) == (mode, mode, bias)
        assert grid.scales.size == (channels if granularity == "channel" else 1)
        assert grid.axis is None or weights.shape[grid.axis] == channels
        assert grid.zero_points.any() == (mode == "uint8")
        assert np.abs(weights.array.astype(int) - grid.zero_point).max() > np.iinfo(mode).max / 3
        wanted = grid.scales * x.type.quantization.scale
        np.testing.assert_allclose(offsets.type.quantization.scales, wanted, rtol=1e-6)
    assert result.graph.outputs[0].type.quantization == mn.Quantization(1 / softmax)
    assert {v.dtype for node in result.graph.nodes for v in node.outputs} == {mode}
    assert result.verify(IMAGES[:16])


@pytest.mark.parametrize(
    ("keywords", "way_out"),
    [
        ({"quantize": "int16"}, "to='circle' with device='npu'"),
        ({"quantize": "uint8", "granularity": "channel"}, "granularity='tensor'"),
        ({"quantize": "uint8", "granularity": "channel", "to": "onnx"}, "granularity='tensor'"),
        ({"quantize": "uint8", "device": "micro"}, "quantize='int8'"),
        ({"quantize": "int16", "to": "circle"}, "device='npu'"),
        ({"quantize": "int16x8", "keep_int16": "*"}, "needs quantize='int8' or 'uint8'"),
        ({"quantize": "int8", "keep_int16": "conv3/*"}, "no node matches"),
        ({"quantize": "int8", "io_dtype": ["int8"]}, "a pair"),
        ({"quantize": "int8", "io_dtype": np.float16}, "is not one of"),
    ],
)
def test_what_cannot_run_is_refused(keywords, way_out):
    with pytest.raises(mn.UsageError, match=way_out):
        digits(**keywords)


def with_outlier():
    """A large offset, which two layers add alike, leaves a small difference."""
    b = Net()
    x = b.input("x", "float32", [4, 8])
    b.name = b.origin = "coarse"
    first, second = (b.dense(x, b.weights(8, 8), b.bias(8) + 300.0) for _ in range(2))
    y = b.reshape(first - second, [4, 2, 4])
    b.name = b.origin = "last"
    return b.graph({"y": b.linear(y)})


@pytest.mark.parametrize("to", ["tflite", "onnx"])
@pytest.mark.parametrize("pattern", [["coarse"], ["*", "!last"]])
@pytest.mark.filterwarnings("ignore:Quantising")
def test_int16_saves_the_layers_that_it_is_given(to, pattern):
    graph = with_outlier()
    result = quantized(graph, to=to, keep_int16=pattern)
    assert snr(result, graph) > max(25, snr(quantized(graph, to=to), graph) + 10)
    if to == "tflite":
        assert [x.dtype for x, *_ in layers(result)] == ["int16", "int16", "int8"]
        assert [n.op.name for n in result.graph.nodes].count("DEQUANTIZE") == 1


@pytest.mark.parametrize("mode", ["int8", "uint8"])
def test_shared_weights_are_stored_once_whatever_the_widths(mode):
    b = Net()
    y, weights = b.input("x", "float32", [2, 40]), b.weights(40, 40)
    for b.name in ("first", "second"):
        b.origin = b.name
        y = b.relu(b.dense(y, weights, b.bias(40)))
    graph = b.graph({"y": y})
    calibration = np.random.default_rng(1).uniform(-2, 3, (48, 40))
    result = quantized(graph, mode, keep_int16="first", calibration=calibration)
    stored = {weights.array.tobytes() for _, weights, _ in layers(result)}
    assert len(stored) == 1 and snr(result, graph) > 28 and not float_kernels(result)


def test_one_scale_is_widened_for_a_bias_that_would_not_fit():
    def body(b, x):
        return b.dense(
            x,
            b.const(b.weights(8, 8).array * 1e-9),
            b.const(np.linspace(-2, 2, 8, dtype="float32")),
        )

    graph = network(between(body))
    for mode in ("int8", "uint8"):
        result = quantized(graph, mode, granularity="tensor")
        assert all(weights.type.quantization.axis is None for _, weights, _ in layers(result))
        assert not float_kernels(result) and snr(result, graph) > 25


class TensorFlowDType:
    """All that is read of one."""

    name = "uint8"


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        (np.int8, ("int8", "int8")),
        (np.dtype("uint8"), ("uint8", "uint8")),
        ((TensorFlowDType(), np.float32), ("uint8", "float32")),
        ([None, "INT8"], ("float32", "int8")),
        (("int16", "uint8"), ("int16", "uint8")),
    ],
)
@pytest.mark.parametrize("mode", ["int8", "uint8", "int16x8"])
def test_each_end_has_its_own_dtype(given, wanted, mode):
    model = bytes(digits(quantize=mode, io_dtype=given))
    (x,), (y,) = (graph := mn.load(model)).inputs, graph.outputs
    assert (x.dtype, y.dtype) == wanted
    images = IMAGES
    if grid := x.type.quantization:
        limits = np.iinfo(x.dtype)
        images = (np.rint(IMAGES / grid.scale) + grid.zero_point).clip(limits.min, limits.max)
    assert np.mean(run_tflite(model, [images])[0].argmax(axis=1) == LABELS) >= 0.985


@pytest.mark.parametrize("ends", [("uint8", "float32"), ("float32", "int8"), ("int16", "int8")])
def test_a_state_keeps_the_dtype_of_the_inputs(ends):
    b = Net()
    x, h = b.input("x", "float32", [1, 8]), b.input("h", "float32", [1, 8])
    after = b.tanh(b.linear(x) + b.linear(h))
    graph = mn.load(b.graph({"y": after, "h_next": after}), feedback={"h": "h_next"})
    frames = np.random.default_rng(0).normal(size=(40, 1, 8))
    result = mn.convert(graph, quantize="int8", calibration=frames, io_dtype=ends)
    (_, state), (y, following) = result.graph.inputs, result.graph.outputs
    assert (state.dtype, y.dtype) == ends and following.type == state.type
    assert result.verify()


@pytest.mark.parametrize(("zero", "levels"), [(0, (-127, 127)), (90, (1, 255)), (3, (0, 15))])
def test_uint8_keeps_what_training_learned(zero, levels):
    def trained(b, x):
        x = b.fake_quant(x, mn.Quantization(0.02, 100), (0, 255))
        weights = b.fake_quant(b.weights(8, 3, 3, 4), mn.Quantization(0.004, zero), levels)
        return b.fake_quant(b.conv(x, weights), mn.Quantization(0.0131, 120), (0, 255))

    graph = network(trained)
    result = mn.convert(graph, quantize="uint8")
    (x,) = draws(graph, 1, seed=2)
    (got,), (want,) = run_tflite(bytes(result), [x]), interpreter.run(graph, [x])
    assert not float_kernels(result)
    assert want.std() > 0.1 and np.isclose(got, want, atol=1e-5).mean() > 0.97


def test_one_scale_for_a_layer_that_reads_across_the_channels_before_it():
    b = Net()
    hidden = b.relu(b.linear(b.input("x", "float32", [5, 6]), 8))
    graph = b.graph({"y": b.linear(b.transpose(hidden, [1, 0]), 3)})
    samples = [sample([5, 6], seed=n) for n in range(16)]
    assert mn.convert(graph, quantize="uint8", calibration=samples).verify().ok
