"""Small transformers with outlier channels and a massive token, in the real runtimes."""

from collections import Counter
from functools import cache, partial

import numpy as np
import onnx
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter

import moco_nb as mn
from moco_nb.canonical import interpreter
from tests.quantize.networks import between, decibels, draws, float_kernels, network, quantized
from tests.support import RUN, op_names

WIDTH, TOKENS, HEADS, WORDS = 64, 12, 2, 40
OUTLIERS = np.where(np.arange(WIDTH) % 31 == 3, 30, 1).astype("float32")
WHOLLY_INTEGER = {"skip_passes": ["keep_streams_float"]}


def dense(b, x, outputs, reads=1, writes=1):
    weights = b.rng.normal(0, x.shape[-1] ** -0.5, (outputs, x.shape[-1])) * reads * writes
    return b.dense(x, b.const(weights.astype("float32")), b.bias(outputs))


def layer_norm(b, x, gain):
    return b.layer_norm(x, b.const(gain), b.bias(WIDTH), [-1], 1e-5)


def rms_norm(b, x, gain):
    return b.rms_norm(x, b.const(gain), [-1], 1e-5)


def divided_by_root(b, x, gain):
    return x / b.sqrt(b.reduce_mean(b.pow(x, 2.0), [-1], True) + 1e-5) * b.const(gain)


def by_moments(b, x, gain):
    """Flax takes the variance as the mean square less the squared mean."""
    mean = b.reduce_mean(x, [-1], True)
    variance = b.reduce_mean(x * x, [-1], True) - mean * mean
    return (x - mean) * b.rsqrt(variance + 1e-5) * b.const(gain) + b.bias(WIDTH)


def by_length(b, x, gain):
    return x * b.rsqrt(b.reduce_sum(x * x, [-1], True) + 1e-5) * b.const(gain * 8)


NORMS = layer_norm, rms_norm, divided_by_root, by_moments, by_length


def attention(b, x):
    def heads():
        y = b.reshape(dense(b, x, WIDTH, 1 / OUTLIERS), [1, -1, HEADS, WIDTH // HEADS])
        return b.transpose(y, (0, 2, 1, 3))

    scores = b.matmul(heads(), heads(), transpose_y=True) * 0.2
    if isinstance(x.shape[1], int):
        scores = scores + b.const(np.triu(np.full((TOKENS, TOKENS), -1e4, "float32"), 1))
    mixed = b.transpose(b.matmul(b.softmax(scores), heads()), (0, 2, 1, 3))
    return dense(b, b.reshape(mixed, [1, -1, WIDTH]), WIDTH)


def feed_forward(b, x, activation="gelu"):
    return dense(b, getattr(b, activation)(dense(b, x, 2 * WIDTH, 1 / OUTLIERS)), WIDTH)


def embedded(b, ids):
    """Word 0 has a massive activation, as a transformer's first token does."""
    table = b.rng.normal(size=(WORDS, WIDTH)).astype("float32")
    table[0, 7] = 300
    return b.gather(b.const(table), ids)


@cache
def pre_norm(norm=layer_norm, tokens=TOKENS, activation="gelu", classes=0):
    def body(b, ids):
        x = embedded(b, ids)
        for block in (attention, partial(feed_forward, activation=activation)) * 2:
            x = x + block(b, norm(b, x, OUTLIERS))
        y = dense(b, norm(b, x, OUTLIERS), classes or WIDTH, 1 / OUTLIERS)
        return b.softmax(y) if classes else y

    return network(body, [1, tokens], "int32")


@cache
def post_norm():
    """The norm's result joins the residual sum, so its gain cannot carry the smoothing."""

    def body(b, ids):
        x = layer_norm(b, embedded(b, ids), OUTLIERS)
        return dense(b, x * b.const(1 / OUTLIERS) + feed_forward(b, x), WIDTH)

    return network(body, [1, TOKENS], "int32")


@cache
def massive_result():
    """The layer's data and result are massive for one word only, in every channel."""

    def body(b, ids):
        table = b.rng.normal(size=(WORDS, WIDTH)).astype("float32")
        table[0] *= 200
        y = dense(b, b.gather(b.const(table), ids) + b.bias(WIDTH) * b.const(OUTLIERS), WIDTH)
        return layer_norm(b, y, np.ones(WIDTH, "float32"))

    return network(body, [1, TOKENS], "int32")


def sentences(count, seed):
    ids = np.random.default_rng(seed).integers(1, WORDS, (count, 1, TOKENS), "int32")
    ids[..., 0] = 0
    return list(ids)


def convert(graph, mode="int8", **keywords):
    return quantized(graph, mode, calibration=sentences(24, 1), **keywords)


def snr(result, graph, fresh=None):
    fresh = fresh or sentences(4, 2)
    got = [RUN[result.options.to](bytes(result), [x])[0] for x in fresh]
    return decibels(got, [interpreter.run(graph, [x])[0] for x in fresh])


def layers(result):
    """How many dense layers have each dtype of data and of weights."""
    nodes = [node for node in result.graph.nodes if node.op.name == "FULLY_CONNECTED"]
    return Counter((node.inputs[0].dtype, node.inputs[1].dtype) for node in nodes)


def partitions(result):
    lite = Interpreter(model_content=bytes(result))
    lite.allocate_tensors()
    return sum(op["op_name"] == "DELEGATE" for op in lite._get_ops_details())


@pytest.mark.parametrize("to", ["tflite", "onnx", "circle"])
@pytest.mark.parametrize("norm", NORMS)
def test_every_form_of_norm_survives_outliers(norm, to):
    graph = pre_norm(norm)
    assert snr(convert(graph, to=to), graph) > 25


def test_without_the_float_stream_the_file_is_wholly_integer_and_far_noisier():
    graph = network(lambda b, x: layer_norm(b, embedded(b, x), OUTLIERS), [1, TOKENS], "int32")
    result = convert(graph, **WHOLLY_INTEGER)
    assert not float_kernels(result)
    assert snr(result, graph) < snr(convert(graph), graph) - 20


def test_open_sizes_hold_for_other_lengths():
    graph = pre_norm(tokens="length")
    assert snr(convert(graph), graph, [x[:, :7] for x in sentences(4, 2)]) > 25


@pytest.mark.parametrize("activation", ["gelu", "relu"])
def test_the_layers_are_integer_in_one_partition(activation):
    result = convert(pre_norm(activation=activation))
    assert layers(result) == {("int8", "int8"): 13}
    assert partitions(result) == 1
    rounded = (node.inputs[0] for node in result.graph.nodes if node.op.name == "QUANTIZE")
    assert "DEQUANTIZE" not in {result.graph.producers[x].op.name for x in rounded}


def test_a_gelu_that_needs_no_smoothing_stays_in_the_partition():
    def body(b, x):
        hidden = b.gelu(dense(b, layer_norm(b, x, np.ones(WIDTH, "float32")), WIDTH))
        return x + dense(b, hidden, WIDTH)

    result = quantized(network(body, [1, TOKENS, WIDTH]))
    assert layers(result) == {("int8", "int8"): 2}
    assert partitions(result) == 1


def test_onnxruntime_fuses_every_layer_and_the_notes_agree(tmp_path):
    result, options = convert(pre_norm(), to="onnx"), onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession(bytes(result), options)
    fused = Counter(node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node)
    assert fused["QGemm"] + fused["MatMulIntegerToFloat"] == 13
    assert not any("no exact integer kernel" in note for note in result.notes)


@pytest.mark.parametrize("graph", [pre_norm, post_norm])
def test_smoothing_moves_outlier_channels_into_the_weights(graph):
    skipped = ["choose_kernels"]
    smoothed = convert(graph(), skip_passes=skipped)
    plain = convert(graph(), skip_passes=[*skipped, "equalize_channels"])
    assert snr(smoothed, graph()) > snr(plain, graph()) + 6


def test_a_norm_carries_the_factors_at_no_cost():
    graph = pre_norm(activation="relu")
    smoothed, plain = convert(graph), convert(graph, skip_passes=["equalize_channels"])
    assert op_names(smoothed.graph).count("MUL") == op_names(plain.graph).count("MUL")


def test_a_layer_with_a_massive_token_is_hybrid_and_the_notes_say_so():
    graph = massive_result()
    result = convert(graph)
    assert layers(result) == {("float32", "int8"): 1}
    assert any("hybrid kernels" in note and "1 FULLY_CONNECTED" in note for note in result.notes)
    assert snr(result, graph) > 30 > snr(convert(graph, skip_passes=["choose_kernels"]), graph) + 15
    assert result.verify()


def test_damage_counts_the_rounding_that_a_hybrid_kernel_does():
    def body(b, x):
        weights = b.const(np.eye(WIDTH, dtype="float32"))  # These are rounded without error.
        return layer_norm(b, b.dense(x, weights), np.ones(WIDTH, "float32"))

    graph = network(body, [1, TOKENS, WIDTH])
    samples = np.random.default_rng(0).normal(size=(8, 1, TOKENS, WIDTH)).astype("float32")
    samples[:, :, 0] *= 200
    result = quantized(graph, calibration=list(samples))
    assert layers(result) == {("float32", "int8"): 1}
    real = snr(result, graph, list(samples))
    assert result.damage()["snr"].iloc[-1] == pytest.approx(real, abs=2)


@pytest.mark.parametrize("to", ["onnx", "circle"])
def test_without_a_hybrid_kernel_only_its_weights_are_rounded(to):
    result = convert(massive_result(), to=to)
    assert any("only the weights are rounded" in note for note in result.notes)


def test_min_snr_can_leave_a_hybrid_layer_and_a_table_in_float():
    result = convert(massive_result(), min_snr=70)
    assert layers(result) == {("float32", "float32"): 1}
    assert snr(result, massive_result()) > 70


def test_a_classifiers_softmax_stays_integer():
    result = convert(pre_norm(classes=10))
    dtypes = [node.output.dtype for node in result.graph.nodes if node.op.name == "SOFTMAX"]
    assert dtypes == ["float32", "float32", "int8"]


def test_keep_int16_overrides_the_float_stream():
    result = convert(pre_norm(), keep_int16="*")
    assert layers(result) == {("int16", "int8"): 13}
    assert "int16" in {node.output.dtype for node in result.graph.nodes if node.op.name == "MEAN"}


def test_int16x8_keeps_its_activations_and_warns_of_its_speed():
    graph = pre_norm()
    result = convert(graph, "int16x8")
    dtypes = Counter((node.op.name, node.output.dtype) for node in result.graph.nodes)
    assert layers(result) == {("int16", "int8"): 13}
    assert dtypes["ADD", "int16"] == dtypes["BATCH_MATMUL", "int16"] == 4
    assert snr(result, graph) > 30
    assert any("slower than float" in note for note in result.notes)


@pytest.mark.parametrize("keywords", [{"mode": "int16x8", "device": "micro"}, {"mode": "int8"}])
def test_no_other_file_is_called_slow(keywords):
    result = quantized(network(between(lambda b, x: b.relu(x))), **keywords)
    assert not any("slower than float" in note for note in result.notes)


@pytest.mark.parametrize(
    "keywords", [{"device": "micro"}, {"device": "npu"}, {"device": "npu", "to": "circle"}]
)
def test_devices_stay_integer_and_gain_from_smoothing(keywords):
    graph = network(
        lambda b, x: dense(b, layer_norm(b, dense(b, x, WIDTH), OUTLIERS), WIDTH, 1 / OUTLIERS),
        [1, TOKENS, WIDTH],
    )
    smoothed = quantized(graph, **keywords)
    plain = quantized(graph, skip_passes=["equalize_channels"], **keywords)
    assert not float_kernels(smoothed)
    assert smoothed.damage()["snr"].iloc[-1] > plain.damage()["snr"].iloc[-1] + 6
    if "to" not in keywords:
        fresh = draws(graph, 4, 2)
        assert snr(smoothed, graph, fresh) > snr(plain, graph, fresh) + 6


def test_norms_between_convolutions_stay_in_one_partition():
    def body(b, x):
        x = b.layer(x, WIDTH)
        for _ in range(2):
            x = x + feed_forward(b, layer_norm(b, b.layer(x, WIDTH, groups=WIDTH), OUTLIERS))
        return x

    graph = network(body, [1, 6, 8, 4])
    result = quantized(graph)
    fresh = draws(graph, 4, 2)
    assert snr(result, graph, fresh) > snr(quantized(graph, **WHOLLY_INTEGER), graph, fresh)
    assert partitions(result) == 1


def test_an_embeddings_final_scaling_does_not_make_a_transformer():
    def body(b, x):
        y = b.linear(b.reduce_mean(b.relu(b.layer(x)), [1, 2]))
        return y * b.rsqrt(b.reduce_sum(y * y, [-1], True))

    graph = network(body)
    assert bytes(quantized(graph)) == bytes(quantized(graph, **WHOLLY_INTEGER))


def test_signatures_that_share_weights_share_their_smoothing():
    graphs = {"long": pre_norm(), "open": pre_norm(tokens="length")}
    samples = {key: sentences(24, 1) for key in graphs}
    result = mn.convert(graphs, quantize="int8", calibration=samples)
    lite, (ids,) = Interpreter(model_content=bytes(result)), sentences(1, 2)
    for key, graph in graphs.items():
        got = lite.get_signature_runner(key)(x=ids)["y"]
        assert decibels(got, interpreter.run(graph, [ids])[0]) > 25
