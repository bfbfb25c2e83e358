"""Each family of op, in each mode, in the real runtimes."""

import numpy as np
import pytest

from moco_nb.canonical import interpreter
from moco_nb.quantize import weight_only
from tests.quantize.networks import (
    between,
    decibels,
    draws,
    float_kernels,
    network,
    quantized,
    snr,
)

SEQUENCE = ["batch", 6, 16]


def excite(b, x):
    return b.mul(x, b.sigmoid(b.layer(b.reduce_mean(x, [1, 2], True), kernel=(1, 1))))


def attention(b, x, mask=None):
    scores = b.matmul(b.linear(x), b.linear(x), transpose_y=True)
    scores = scores if mask is None else b.add(scores, mask)
    return b.matmul(b.softmax(scores), b.linear(x))


def channels_first(b, x):
    x = b.relu(b.conv(x, b.weights(8, 6, 3, 3), b.bias(8), padding="same", channels_last=False))
    x = b.avg_pool(x, (8, 4), channels_last=False)
    return b.linear(b.reshape(x, [-1, 8]))


def recurrent(b, x):
    x, zeros = b.transpose(b.linear(x, 32), (1, 0, 2)), b.const(np.zeros((2, 16), "float32"))
    return b.linear(b.lstm(x, zeros, zeros, b.weights(64, 32), b.weights(64, 16), b.bias(64))[0])


def loop(b, x):
    weights = b.weights(64, 64)

    def body(b, i, h):
        return [b.add(i, 1), b.tanh(b.dense(h, weights))]

    state = [b.const(0), b.linear(x, 64)]
    return b.linear(b.while_loop(lambda b, i, h: b.less(i, 3), body, state)[1])


def sized_by_floats(b, x):
    x = b.layer(x)
    size = b.cast(b.mul(b.cast(b.slice_axis(b.shape(x), 0, 1, 3), "float32"), 1.5), "int32")
    return b.layer(b.resize(x, size, "nearest", "asymmetric"))


INNER = {
    "relu": lambda b, x: b.relu(x),
    "relu6": lambda b, x: b.clip(b.mul(x, 3.0), 0, 6),
    "depthwise": lambda b, x: b.clip(b.layer(b.relu(x), 16, groups=8, strides=(2, 2)), 0, 6),
    "grouped": lambda b, x: b.layer(b.relu(x), groups=2, dilations=(2, 1)),
    "padded": lambda b, x: b.layer(x, padding=[(2, 0), (0, 3)]),
    "transposed": lambda b, x: b.relu(
        b.layer(x, transposed=True, strides=(2, 2), padding=[(0, 1), (0, 1)])
    ),
    "residual": lambda b, x: b.relu(b.add(x, b.layer(b.relu(x)))),
    "concat": lambda b, x: b.concat([b.relu(x), b.sigmoid(x), b.layer(x)], 3),
    "concat_rows": lambda b, x: b.concat([b.layer(x), b.layer(x)], 1),
    "pools": lambda b, x: b.avg_pool(b.max_pool(b.relu(x), (2, 2)), (3, 3), padding="same"),
    "resize": lambda b, x: b.resize(x, [9, 12], "linear", "half_pixel"),
    "excite": excite,
    "swish": lambda b, x: b.mul(x, b.sigmoid(x)),
    "prelu": lambda b, x: b.prelu(x, b.bias(8)),
    "curves": lambda b, x: b.add(b.hard_swish(x), b.tanh(b.leaky_relu(x, 0.2))),
    "gelu": lambda b, x: b.gelu(x),
    "split": lambda b, x: b.sub(*b.split(x, 3, 2)),
    "maximum": lambda b, x: b.maximum(x, b.layer(x)),
    "moves": lambda b, x: b.depth_to_space(b.pad(x, [(0, 0), (1, 0), (0, 2), (0, 0)]), 2),
    "constants": lambda b, x: b.sub(b.div(b.neg(b.abs(x)), 3.0), b.weights(6, 8, 8)),
}
ALL_INTEGER = {name: network(between(body)) for name, body in INNER.items()} | {
    "flatten": network(lambda b, x: b.linear(b.reshape(b.relu(b.layer(x)), [-1, 384]))),
    "channels_first": network(channels_first),
    "conv1d": network(lambda b, x: b.linear(b.relu(b.layer(x, 32, kernel=(3,)))), SEQUENCE),
    "embedding": network(lambda b, x: b.linear(b.gather(b.weights(40, 32), x)), [2, 5], "int32"),
    "lstm": network(recurrent, [2, 6, 16]),
    "loop": network(loop, [2, 16]),
}
PARTLY_FLOAT = {
    "attention": network(attention, SEQUENCE),
    "layer_norm": network(
        lambda b, x: b.layer_norm(b.linear(x, 64), b.add(b.bias(64), 1.0), b.bias(64), [-1], 1e-5),
        SEQUENCE,
    ),
    "open_image": network(sized_by_floats, [1, "height", "width", 4]),
    "sine": network(between(lambda b, x: b.sin(x))),
    "mask": network(lambda b, x: attention(b, x, np.triu(np.full((6, 6), -1e9, "f"), 1)), SEQUENCE),
    "infinite_mask": network(
        lambda b, x: attention(b, x, np.triu(np.full((6, 6), -np.inf, "f"), 1)), SEQUENCE
    ),
    "log_of_exp": network(between(lambda b, x: b.log(b.add(b.exp(b.mul(x, 5.0)), 0.5)))),
    "fraction": network(lambda b, x: b.linear(b.floor_mod(b.mul(x, 90.3), 1.0)), SEQUENCE),
}
NETWORKS = ALL_INTEGER | PARTLY_FLOAT
LEAST_SNR = {"float16": 60, "dynamic": 30, "int8": 26, "int16x8": 38}


@pytest.mark.parametrize("to", ["tflite", "onnx"])
@pytest.mark.parametrize("mode", LEAST_SNR)
@pytest.mark.parametrize("name", NETWORKS)
def test_a_file_runs_with_little_noise(name, mode, to, monkeypatch):
    small = weight_only.FORMATS["int8"]._replace(fewest_elements=64)
    monkeypatch.setitem(weight_only.FORMATS, "int8", small)
    graph = NETWORKS[name]
    result = quantized(graph, mode, to)
    assert snr(result, graph, 2) > LEAST_SNR[mode]
    assert (result.graph.input_names, result.graph.output_names) == (("x",), ("y",))
    if (mode, to) == ("int8", "tflite"):
        assert bool(float_kernels(result)) == (name in PARTLY_FLOAT)
        assert any("Left in float" in note for note in result.notes) == (name in PARTLY_FLOAT)


@pytest.mark.parametrize("name", ALL_INTEGER)
def test_equalisation_leaves_the_float_function_as_it_was(name):
    graph = ALL_INTEGER[name]
    (record,) = [r for r in quantized(graph).history.records if r.name == "equalize_channels"]
    for x in draws(graph, 2, seed=1):
        assert decibels(interpreter.run(record.after, [x]), interpreter.run(graph, [x])) > 100
    if name in ("relu", "depthwise", "residual", "concat_rows", "pools", "resize", "flatten"):
        assert record.after.calibration.channel_gains


@pytest.mark.parametrize(("mode", "share"), [("float16", 0.55), ("dynamic", 0.3), ("int8", 0.32)])
@pytest.mark.parametrize("to", ["tflite", "onnx"])
def test_weights_shrink(mode, share, to):
    graph = network(lambda b, x: b.linear(b.relu(b.linear(x, 128)), 128), ["batch", 256])
    assert quantized(graph, mode, to).nbytes < share * 4 * 128 * (256 + 128)
