"""What dynamic-range quantisation protects without samples, going by the weights alone."""

import tracemalloc

import numpy as np
import pytest

import moco_nb as mn
from moco_nb.canonical import interpreter, ops
from tests.quantize.networks import decibels, draws, network, quantized, snr

TARGETS = ["tflite", "circle", "onnx"]
TOKENS, WIDTH = [1, 8, 256], 256
PLAIN = {"skip_passes": ["balance_channels", "correct_biases"]}


def gains(b):
    return b.const(np.where(np.arange(WIDTH) % 100 == 7, 30, 1).astype("float32"))


def reading(b, x, outputs=64):
    """A layer whose weights are small where its inputs are large."""
    return b.dense(x, b.const(b.weights(outputs, WIDTH).array / gains(b).array))


def layer_norm(b, x):
    return b.layer_norm(x, gains(b), b.bias(WIDTH), [-1], 1e-5)


def rms_norm_in_parts(b, x):
    y = x * b.rsqrt(b.reduce_mean(x * x, [-1], True) + 1e-5) * gains(b)
    return reading(b, y) * reading(b, y)


def post_norm(b, x):
    y = layer_norm(b, x)
    return reading(b, y, WIDTH) + b.tanh(y)


def offset_stem(b, x):
    """A batch norm has left a few channels far from zero, and the next biases take that away."""
    offsets = np.where(np.arange(32) % 12 == 3, 20, 0.5).astype("float32")
    stem = b.relu(
        b.conv(x, b.const(b.rng.normal(0, 0.15, (32, 3, 3, 4)), "float32"), b.const(offsets))
    )
    weights = b.weights(96, 1, 1, 32).array
    inner = b.relu(b.conv(stem, b.const(weights), b.const(-weights[:, 0, 0] @ offsets)))
    weights = b.weights(48, 1, 1, 128).array
    bias = b.const(-weights[:, 0, 0, 96:] @ offsets)
    return b.conv(b.concat([inner, stem], -1), b.const(weights), bias)


def dense_block(b, x):
    """Batch norms even out the parts of a concatenation, but their scales move into the weights."""
    x, sizes = b.layer(x, 32), np.ones(32)
    for _ in range(2):
        x, sizes = (
            b.concat([x, b.layer(x / b.const(sizes, "float32"), 16) * 12.0], -1),
            [*sizes, *[12] * 16],
        )
    normal = x * b.const(1 / np.array(sizes), "float32") + b.bias(64)
    return b.layer(b.relu(normal), 64, (1, 1))


def tied_head(b, tokens):
    """As in GPT-2, every row has the same weights on the largest channels of the last norm."""
    table = b.rng.normal(0, 0.1, (600, WIDTH)).astype("float32")
    table[:, gains(b).array > 1] = b.rng.normal(-0.3, 0.002, (600, 3))
    table = b.const(table)
    return b.log_softmax(b.dense(layer_norm(b, b.gather(table, tokens)), table))


FRAGILE = {
    "layer norm": network(lambda b, x: reading(b, layer_norm(b, x)), TOKENS),
    "rms norm in parts": network(rms_norm_in_parts, TOKENS),
    "a norm that a residual reads too": network(post_norm, TOKENS),
    "offsets": network(offset_stem, [1, 10, 10, 4]),
    "dense block": network(dense_block, [1, 10, 10, 4]),
    "tied head": network(tied_head, [1, 8], "int32"),
}


def after(result, name):
    return next(record.after for record in result.history.records if record.name == name)


@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize("kind", FRAGILE)
def test_outlier_channels_are_tamed_exactly_and_at_no_cost_in_size(kind, to):
    graph = FRAGILE[kind]
    plain, result = quantized(graph, "dynamic", to, **PLAIN), quantized(graph, "dynamic", to)
    # A dense block is fragile only for a target that moves its norms' scales into the weights.
    is_sound = kind == "dense block" and ops.Mul in result.stages["laid out"].ops
    assert snr(result, graph) >= snr(plain, graph) + (0 if is_sound else 6)
    assert result.nbytes < plain.nbytes + 5000
    (x,) = draws(graph, 1, seed=3)
    exact = interpreter.run(after(result, "balance_channels"), [x])[0]
    assert decibels(exact, interpreter.run(graph, [x])[0]) > 90


@pytest.mark.parametrize("kind", FRAGILE)
def test_the_layers_stay_hybrid_and_inner_tensors_can_be_verified(kind):
    result = quantized(FRAGILE[kind], "dynamic")
    layers = [n for n in result.graph.nodes if n.op.name in ("CONV_2D", "FULLY_CONNECTED")]
    assert {node.inputs[1].dtype for node in layers} == {"int8"}
    report = result.verify(draws(FRAGILE[kind], 4, seed=2), per_node=True)
    assert report and report.table().snr.min() > 20


@pytest.mark.parametrize("kind", FRAGILE)
def test_samples_balance_as_well(kind):
    graph = FRAGILE[kind]
    result = quantized(graph, "dynamic", calibration=draws(graph, 16, seed=1))
    assert snr(result, graph) > snr(quantized(graph, "dynamic", **PLAIN), graph) + 6


def test_both_sides_of_a_product_do_not_take_the_same_gain():
    def body(b, x):
        return reading(b, b.relu(b.linear(x, WIDTH)) * b.linear(x, WIDTH) * gains(b))

    graph = network(body, TOKENS)
    result = quantized(graph, "dynamic", calibration=(samples := draws(graph, 8, seed=1)))
    exact = interpreter.run(after(result, "balance_channels"), samples[:1])[0]
    assert result.graph.calibration.channel_gains
    assert decibels(exact, interpreter.run(graph, samples[:1])[0]) > 90


def test_after_a_relu_the_errors_of_each_row_cancel():
    graph = network(
        lambda b, x: b.dense(b.relu(b.tanh(x) * b.sigmoid(x) + 3.0), b.weights(256, WIDTH)), TOKENS
    )
    plain = quantized(graph, "dynamic", "circle", **PLAIN)
    assert snr(quantized(graph, "dynamic", "circle"), graph) > snr(plain, graph) + 5


def test_an_even_model_is_left_alone():
    def body(b, x):
        ones = b.const(b.rng.uniform(0.8, 1.2, WIDTH), "float32")
        return b.linear(b.tanh(b.linear(b.layer_norm(x, ones, b.bias(WIDTH), [-1], 1e-5), 64)), 64)

    graph = network(body, TOKENS)
    assert bytes(quantized(graph, "dynamic")) == bytes(quantized(graph, "dynamic", **PLAIN))


def test_weights_that_were_trained_on_a_grid_keep_their_integers():
    steps = np.random.default_rng(0).integers(-127, 128, (64, WIDTH))
    steps[:, 0] = 127
    graph = network(
        lambda b, x: b.dense(layer_norm(b, x), b.const(steps / 1000, "float32")), TOKENS
    )
    (layer,) = (
        n for n in quantized(graph, "dynamic").graph.nodes if n.op.name == "FULLY_CONNECTED"
    )
    assert np.array_equal(layer.inputs[1].array, steps)


@pytest.mark.parametrize("has_norm", [True, False])
def test_shared_weights_are_rescaled_for_all_their_users_or_for_none(has_norm):
    weights = np.random.default_rng(0).normal(size=(64, WIDTH)).astype("float32")

    def signature(before):
        return network(lambda b, x: b.dense(before(b, x), b.const(weights)), TOKENS)

    other = signature(lambda b, x: layer_norm(b, x * x) if has_norm else b.tanh(x))
    graphs = {"first": signature(layer_norm), "second": other}
    result = mn.convert(graphs, quantize="dynamic")
    assert result.nbytes < 2 * weights.size and result.verify()
    assert bool(result.graph.calibration.channel_gains) == has_norm


@pytest.mark.parametrize("to", ["tflite", "onnx"])
def test_each_row_of_an_uneven_table_has_its_own_scale(to):
    table = np.random.default_rng(0).normal(size=(200, 64)).astype("float32")
    table[-1] *= 40
    graph = network(lambda b, x: b.gather(b.const(table), x), [1, 8], "int32")
    result = quantized(graph, "dynamic", to)
    assert snr(result, graph) > 40 and result.nbytes < 0.3 * table.nbytes


@pytest.mark.parametrize("order", ["C", "F"])
def test_rounding_runs_no_model_and_copies_no_weights(order, monkeypatch):
    weights = np.random.default_rng(0).normal(size=(1500, 1000)).astype("float32", order)
    graph = network(lambda b, x: b.dense(x, b.const(weights)), [1, 1000])
    quantized(FRAGILE["offsets"], "dynamic")  # Imports would count as memory.
    monkeypatch.setattr(interpreter, "run", None)
    quantized(FRAGILE["offsets"], "dynamic")
    tracemalloc.start()
    result = quantized(graph, "dynamic")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.7 * weights.nbytes
    scales = np.abs(weights).max(axis=1, keepdims=True) / 127
    assert np.array_equal(result.graph.nodes[0].inputs[1].array, np.rint(weights / scales))
