"""float16 and dynamic-range quantisation with samples: the damage table and min_snr=."""

import numpy as np
import pytest

import moco_nb as mn
from moco_nb.canonical import interpreter
from moco_nb.cli import main
from moco_nb.measures import Noise
from tests.quantize.networks import Net, draws, network, quantized, snr
from tests.support import RUN

TARGETS = ["tflite", "circle", "onnx"]
TOKENS = [2, 6, 72]


def recurrent(kind):
    def body(b, x):
        gates, first = 4 if kind == "lstm" else 3, b.const(np.full((6, 32), 0.3, "float32"))
        weights = b.weights(32 * gates, 72), b.weights(32 * gates, 32), b.bias(32 * gates)
        if kind == "lstm":
            return b.lstm(x, first, first, *weights)[0]
        return b.gru(x, first, *weights, b.bias(96), reset_after=True)[0]

    return body


def loop(b, x):
    weights = b.weights(72, 72)

    def step(b, count, h):
        return [count + 1, b.tanh(b.dense(h, weights))]

    return b.while_loop(lambda b, count, h: b.less(count, 3), step, [b.const(0, "int32"), x])[1]


KERNELS = {
    "matrix": (lambda b, x: b.linear(x, 40), [6, 72]),
    "tokens": (lambda b, x: b.linear(x, 40), TOKENS),
    "open batch": (lambda b, x: b.linear(x, 40), ["batch", 6, 72]),
    "convolution": (lambda b, x: b.layer(x, 16), [2, 6, 6, 16]),
    "pointwise": (lambda b, x: b.layer(x, 96, (1, 1)), [2, 6, 6, 32]),
    "strided pointwise": (lambda b, x: b.layer(x, 96, (1, 1), strides=(2, 2)), [2, 6, 6, 32]),
    "narrow pointwise": (lambda b, x: b.layer(x, 64, (1, 1)), [2, 6, 6, 32]),
    "one-dimensional": (lambda b, x: b.layer(x, 32, (3,)), [2, 9, 16]),
    "depthwise": (lambda b, x: b.layer(x, 128, groups=128), [2, 5, 5, 128]),
    "grouped": (lambda b, x: b.layer(x, 32, groups=2), [2, 5, 5, 16]),
    "batched product": (lambda b, x: b.matmul(x, b.weights(2, 72, 24)), TOKENS),
    "lstm": (recurrent("lstm"), TOKENS),
    "gru": (recurrent("gru"), TOKENS),
    "loop": (loop, TOKENS),
    "one step": (recurrent("lstm"), [1, 6, 72]),
}


def spiky(graph, count=8, seed=1):
    """Heavy tails make the rounding of the inputs far noisier than that of the weights."""
    rng = np.random.default_rng(seed)
    return [
        (x * rng.lognormal(0, 1.2, x.shape)).astype("float32") for x in draws(graph, count, seed)
    ]


def in_runtime(result, graph, samples):
    """The ratio of the file in its own runtime, measured as damage() does."""
    noise = Noise(by_sample=True)
    for x in samples:
        (want,), (got,) = interpreter.run(graph, [x]), RUN[result.options.to](bytes(result), [x])
        noise.add(want, got, (-1,))
    return noise.snr


def chain(b, x, depth=6, weak=(1, 4), huge=4):
    """Residual layers, of which the weak ones have a huge weight on a channel that is zero."""
    for index in range(depth):
        weights = b.weights(72, 73).array * 0.3
        weights[:, -1] = huge * (index in weak)
        x = x + b.dense(b.pad(b.tanh(x), [(0, 0), (0, 0), (0, 1)]), b.const(weights))
    return x


def float_layers(result):
    nodes = [node for node in result.stages["quantized"].nodes if node.op.name == "Dense"]
    return [index for index, node in enumerate(nodes) if node.inputs[1].const]


@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_the_damage_is_what_the_runtime_gives(kernel, to):
    graph = network(*KERNELS[kernel])
    samples = spiky(graph)
    result = quantized(graph, "dynamic", to, calibration=samples)
    said = result.damage().iloc[-1].snr
    is_float16 = to == "tflite" and kernel in ("narrow pointwise", "depthwise", "grouped")
    assert 70 < said < 80 if is_float16 else 25 < said < 60
    assert said == pytest.approx(in_runtime(result, graph, samples), abs=0.2)


@pytest.mark.parametrize(
    ("mode", "goal", "to"),
    [*(("dynamic", 42, to) for to in TARGETS), ("float16", 90, "tflite"), ("float16", 90, "onnx")],
)
def test_a_min_snr_that_is_said_to_be_met_is_met_in_the_runtime(mode, goal, to):
    graph = network(chain, TOKENS)
    samples = draws(graph, 8, seed=1)
    plain = quantized(graph, mode, to, calibration=samples)
    result = quantized(graph, mode, to, calibration=samples, min_snr=goal)
    assert in_runtime(plain, graph, samples) < goal <= in_runtime(result, graph, samples)
    assert any(f"min_snr={goal}" in note for note in result.notes)
    assert 0 < len(float_layers(result)) < 6
    if mode == "dynamic":
        assert float_layers(result) == [1, 4]


def test_a_small_layer_stays_float_rather_than_a_large_table_that_is_a_little_noisier():
    def body(b, x):
        table = b.const(b.rng.standard_t(2, size=(2000, 64)), "float32")
        return b.dense(b.gather(table, x), b.const(b.rng.normal(size=(64, 64)), "float32"))

    graph = network(body, [1, 16], "int32")
    samples = draws(graph, 8, seed=1)
    plain = quantized(graph, "dynamic", calibration=samples)
    table, layer = plain.damage().itertuples()
    result = quantized(graph, "dynamic", calibration=samples, min_snr=layer.snr + 0.5)
    assert table.own_snr < layer.own_snr
    assert float_layers(result) == [0] and result.nbytes < 1.2 * plain.nbytes


def test_the_table_and_the_trace_name_the_weak_layers():
    graph = network(chain, TOKENS)
    samples = draws(graph, 8, seed=1)
    layers = quantized(graph, "dynamic", calibration=samples).damage().query("op == 'Dense'")
    assert sorted(np.argsort(layers.own_snr.to_numpy())[:2]) == [1, 4]
    assert layers.own_snr.iloc[5] > layers.snr.iloc[5] + 6
    result = quantized(graph, "dynamic", calibration=samples, min_snr=42)
    reasons = " ".join(result.trace(layers.node.iloc[1]).reason.dropna())
    assert "It stays float. Quantising it alone leaves" in reasons


def test_a_goal_that_needs_every_layer_in_float_gives_one_note():
    graph = network(chain, TOKENS)
    result = quantized(graph, "dynamic", calibration=draws(graph, 4, seed=1), min_snr=200)
    (note,) = result.notes
    assert len(float_layers(result)) == 6 and "min_snr=200 needs that" in note


def test_a_ruined_output_is_announced():
    def body(b, x):
        weights = b.weights(72, 73).array.copy()
        weights[:, -1] = 300
        return b.dense(b.pad(x, [(0, 0), (0, 0), (0, 1)]), b.const(weights))

    graph = network(body, TOKENS)
    with pytest.warns(RuntimeWarning, match="try min_snr= or keep_float="):
        result = quantized(graph, "dynamic", calibration=draws(graph, 4, seed=1))
    assert snr(result, graph) < 10 and any("Quantising leaves" in note for note in result.notes)


@pytest.mark.parametrize("mode", ["dynamic", "float16"])
def test_verify_runs_the_samples(mode):
    graph = network(lambda b, x: chain(b, x, weak=()), TOKENS)
    report = quantized(graph, mode, calibration=draws(graph, 4, seed=1)).verify(per_node=True)
    assert report and "calibration sample" in str(report)


def test_samples_improve_the_rounding():
    """The channels of the layer's input go together, and lie far from zero."""
    graph = network(lambda b, x: b.linear(b.tile(x, [1, 1, 16]) + 6.0, 48), [2, 16, 8])
    plain = snr(quantized(graph, "dynamic", "circle"), graph)
    samples = draws(graph, 16, seed=1)

    def without(*names):
        return snr(
            quantized(graph, "dynamic", "circle", calibration=samples, skip_passes=names), graph
        )

    assert without("compensate_rounding", "correct_biases") == pytest.approx(plain, abs=0.1)
    assert plain + 6 < without("compensate_rounding") < without() - 3


def test_min_snr_holds_for_every_signature_and_their_weights_stay_shared():
    graphs = {"long": network(chain, [1, 12, 72]), "short": network(chain, [1, 3, 72])}
    samples = {key: draws(graph, 6, seed=1) for key, graph in graphs.items()}
    result = mn.convert(graphs, quantize="dynamic", calibration=samples, min_snr=42)
    assert result.damage().groupby("signature").snr.last().min() >= 42
    assert [float_layers(each) for each in result.signatures.values()] == [[1, 4]] * 2
    alone = quantized(graphs["long"], "dynamic", calibration=samples["long"], min_snr=42)
    assert result.nbytes < 1.3 * alone.nbytes


def test_samples_without_the_state_are_calls_in_a_row():
    b = Net()
    x, h = (b.input(name, "float32", [1, 48]) for name in "xh")
    after = b.tanh(b.linear(x, 48) + b.linear(h, 48))
    graph = b.graph({"y": b.linear(after, 32), "h_next": after})
    samples = [{"x": x} for x in np.random.default_rng(0).normal(size=(6, 1, 48))]
    result = mn.convert(graph, quantize="dynamic", calibration=samples, feedback={"h": "h_next"})
    first, second = result.graph.calibration.samples[:2]
    assert not first[1].any() and np.allclose(
        second[1], interpreter.run(graph, first)[1], atol=1e-6
    )
    assert result.damage().snr.min() > 30


def test_the_command_line_takes_samples_and_a_goal(tmp_path):
    graph = network(chain, TOKENS)
    source, target, data = (tmp_path / name for name in ("m.onnx", "m.tflite", "x.npy"))
    mn.convert(graph, to="onnx").save(source)
    np.save(data, samples := draws(graph, 8, seed=1))
    options = ["--quantize", "dynamic", "--calibration", str(data), "--min-snr", "42"]
    assert not main(["convert", str(source), "-o", str(target), *options])
    got = [RUN["tflite"](target.read_bytes(), [x])[0] for x in samples]
    want = np.array([interpreter.run(graph, [x])[0] for x in samples])
    assert 10 * np.log10(want.var() / np.mean((got - want) ** 2)) >= 42


@pytest.mark.parametrize("mode", ["int8", "dynamic"])
def test_the_search_costs_at_most_ten_plain_conversions_however_deep_the_model(mode, monkeypatch):
    weak = 17, 58, 103
    graph = network(lambda b, x: chain(b, x, 120, weak, 40), [1, 4, 72])
    samples, runs, run = draws(graph, 4, seed=1), [], interpreter.run_node
    monkeypatch.setattr(
        interpreter, "run_node", lambda *given: runs.append(given[0].op.name) or run(*given)
    )
    quantized(graph, "int8", calibration=samples)
    plain = runs.count("Dense")
    names = [node.name for node in graph.nodes if node.op.name == "Dense"]
    kept = quantized(graph, mode, calibration=samples, keep_float=[names[i] for i in weak])
    goal = kept.damage().iloc[-1].snr - 1
    runs.clear()
    result = quantized(graph, mode, calibration=samples, min_snr=goal)
    assert runs.count("Dense") <= 10 * plain and result.damage().iloc[-1].snr >= goal
    assert 0 < len(float_layers(result)) <= 4
