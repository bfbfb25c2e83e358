"""Random draws keep their distribution in every target, and `verify` gives both sides the same."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from scipy import stats

import moco_nb as mn
from tests.onnx_import.models import parse
from tests.support import RUN, assert_close, onnx_runner, op_names, sample, tflite_runner
from tests.tensorflow.checks import assert_function_converts, v1_graph

N = 4000
TARGETS = "tflite", "onnx"
RUNNERS = {"tflite": tflite_runner, "onnx": onnx_runner}
ZEROS = np.zeros(N, np.float32)
WEIGHTS = [0.1, 0.0, 0.6, 0.3]
CHOICE = stats.rv_discrete(values=(range(4), WEIGHTS))


def from_tensorflow(function):
    def shifted(x):
        return x + tf.cast(function(tf.shape(x)), tf.float32)

    return mn.load(tf.function(shifted, input_signature=[tf.TensorSpec([None])], autograph=False))


def from_onnx(body):
    return mn.load(
        parse(f"g (float[{N}] x) => (float[{N}] y) {{ {body} c = Cast<to=1>(n) y = Add(x, c) }}")
    )


def from_torch(function):
    class Shifted(torch.nn.Module):
        def forward(self, x):
            return x + function(x).float()

    return mn.load(Shifted(), example=(torch.zeros(N),))


def logits():
    return tf.math.log([WEIGHTS])


CASES = {
    "tf uniform": (from_tensorflow, lambda s: tf.random.uniform(s, -1, 3), stats.uniform(-1, 4)),
    "tf normal": (from_tensorflow, lambda s: tf.random.normal(s, 2, 3), stats.norm(2, 3)),
    "tf truncated": (from_tensorflow, tf.random.truncated_normal, stats.truncnorm(-2, 2)),
    "tf integers": (
        from_tensorflow, lambda s: tf.random.uniform(s, -2, 5, "int32"), stats.randint(-2, 5),
    ),
    "tf categorical": (from_tensorflow, lambda s: tf.random.categorical(logits(), s[0])[0], CHOICE),
    "onnx normal": (from_onnx, "n = RandomNormalLike<mean=2.0, scale=3.0>(x)", stats.norm(2, 3)),
    "onnx uniform": (
        from_onnx, f"n = RandomUniform<low=-1.0, high=3.0, shape=[{N}]>()", stats.uniform(-1, 4),
    ),
    "onnx bernoulli": (
        from_onnx, "k = Constant<value_float=0.2>() p = Add(x, k) n = Bernoulli(p)",
        stats.bernoulli(0.2),
    ),
    "randn_like": (from_torch, torch.randn_like, stats.norm()),
    "rand": (from_torch, lambda x: torch.rand(N), stats.uniform()),
    "randint": (from_torch, lambda x: torch.randint(-2, 5, (N,)), stats.randint(-2, 5)),
    "normal": (from_torch, lambda x: torch.normal(x + 2, 3.0), stats.norm(2, 3)),
    "normal_": (from_torch, lambda x: x.clone().normal_(2, 3), stats.norm(2, 3)),
    "uniform_": (from_torch, lambda x: x.clone().uniform_(-1, 3), stats.uniform(-1, 4)),
    "bernoulli": (from_torch, lambda x: torch.bernoulli(x * 0 + 0.2), stats.bernoulli(0.2)),
    "exponential_": (from_torch, lambda x: x.clone().exponential_(2), stats.expon(0, 0.5)),
    "geometric_": (from_torch, lambda x: x.clone().geometric_(0.3), stats.geom(0.3)),
    "log_normal_": (from_torch, lambda x: x.clone().log_normal_(0, 0.5), stats.lognorm(0.5)),
    "cauchy_": (from_torch, lambda x: x.clone().cauchy_(1, 2), stats.cauchy(1, 2)),
    "multinomial": (from_torch, lambda x: torch.tensor(WEIGHTS).multinomial(N, True), CHOICE),
    "multinomial, no repeats": (
        from_torch, lambda x: (x[:, None] + torch.tensor(WEIGHTS)).multinomial(2)[:, 0], CHOICE,
    ),
}  # fmt: skip


def distance(numbers, distribution):
    """The Kolmogorov-Smirnov statistic. By chance it passes 0.05 once in 200 million tries."""
    points = np.unique(numbers)
    shares = np.searchsorted(np.sort(numbers), points, "right") / len(numbers)
    return np.abs(shares - distribution.cdf(points)).max()


@pytest.mark.parametrize("name", CASES)
def test_distribution(name):
    load, how, distribution = CASES[name]
    graph = load(how)
    through_tflite = bytes(mn.convert(graph))
    for source, to in ((graph, "tflite"), (graph, "onnx"), (through_tflite, "onnx")):
        run = RUNNERS[to](bytes(mn.convert(source, to=to)))
        (first,), (second,) = run([ZEROS]), run([ZEROS])
        assert distance(first, distribution) < 0.05
        assert (first != second).mean() > 0.2


@pytest.mark.parametrize("to", TARGETS)
def test_a_shuffle_is_a_permutation(to):
    shuffled = from_tensorflow(lambda s: tf.random.shuffle(tf.range(s[0])))
    for graph in shuffled, from_torch(lambda x: torch.randperm(N)):
        (order,) = RUN[to](bytes(mn.convert(graph, to=to)), [ZEROS])
        assert sorted(order) == list(range(N))
        assert abs(np.corrcoef(order, range(N))[0, 1]) < 0.1


@pytest.mark.parametrize("to", TARGETS)
def test_equal_nodes_draw_apart(to):
    graph = from_onnx("a = RandomNormalLike(x) b = RandomNormalLike(x) n = Sub(a, b)")
    (y,) = RUN[to](bytes(mn.convert(graph, to=to)), [ZEROS])
    assert distance(y, stats.norm(0, 2**0.5)) < 0.05


@pytest.mark.parametrize("to", TARGETS)
def test_seeds_are_kept(to):
    graph = from_tensorflow(lambda s: tf.random.normal(s, seed=1) - tf.random.normal(s, seed=2))
    first, again = (RUN[to](bytes(mn.convert(graph, to=to)), [ZEROS])[0] for _ in range(2))
    assert (first == again).all()
    assert distance(first, stats.norm(0, 2**0.5)) < 0.05


@pytest.mark.parametrize("seed_dtype", ["int32", "int64"])
def test_a_stateless_draw_is_exact(seed_dtype):
    def draws(seed):
        uniform, normal = tf.random.stateless_uniform, tf.random.stateless_normal
        return uniform([3, 5], seed), normal([7], seed), uniform([6], seed, -3, 1000, tf.int32)

    seeds = [[np.array(pair, seed_dtype)] for pair in ([1, 2], [-5, 2**31 - 1])]
    assert_function_converts(draws, [tf.TensorSpec([2], seed_dtype)], *seeds)


def test_a_constant_seed_gives_constants():
    graph = assert_function_converts(
        lambda x: x + keras.random.normal([5], seed=3), [tf.TensorSpec([5])], [sample([5])]
    )
    assert op_names(mn.convert(graph).graph) == ["ADD"]


class Sampling(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.generator = keras.random.SeedGenerator(1)

    def call(self, mean):
        return mean + keras.random.normal(keras.ops.shape(mean), seed=self.generator)


def autoencoder():
    keras.utils.set_random_seed(0)
    layers = keras.layers
    return keras.Sequential([keras.Input([6]), layers.Dense(2), Sampling(), layers.Dense(6)])


def with_generator():
    module = tf.Module()
    module.generator = tf.random.Generator.from_seed(1)
    module.f = tf.function(
        lambda x: x + module.generator.normal([6]), input_signature=[tf.TensorSpec([None, 6])]
    )
    return module


@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize("make", [autoencoder, with_generator])
def test_a_generator_needs_no_state(make, to):
    result = mn.convert(make(), to=to)
    assert (len(result.graph.inputs), len(result.graph.outputs)) == (1, 1)
    run = RUNNERS[to](bytes(result))
    assert (run([sample([2, 6])])[0] != run([sample([2, 6])])[0]).all()


def exported(folder):
    autoencoder().export(folder, verbose=False)
    return folder


def of_length_from_data():
    return parse("""g (float[n] x) => (float[m] y) {
        a = RandomNormalLike(x) s = Add(x, a) z = Constant<value_float=0.0>() k = Greater(s, z)
        kept = Compress(s, k) b = RandomUniformLike(kept) y = Mul(kept, b) }""")


SOURCES = {
    "Keras": lambda folder: autoencoder(),
    "TensorFlow": exported,
    "TensorFlow's generator": lambda folder: with_generator(),
    "onnxruntime": lambda folder: of_length_from_data(),
    "PyTorch": lambda folder: from_torch(lambda x: torch.randn(N) * x.clone().uniform_(1, 2)),
    "LiteRT": lambda folder: bytes(mn.convert(of_length_from_data())),
}


@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize("runtime", SOURCES)
def test_verify_feeds_the_same_draws(runtime, to, tmp_path):
    source = SOURCES[runtime](tmp_path)
    result = mn.convert(source, to=to)
    report = result.verify()
    assert (report.verdict, report.reference) == ("match", runtime.partition("'")[0])
    assert any("random draws" in note for note in report.notes)


def test_verify_sees_a_fault_behind_a_draw():
    models = (from_onnx(f"a = RandomNormalLike(x) n = {op}(a)") for op in ("Tanh", "Sigmoid"))
    first, second = (bytes(mn.convert(model, to="onnx")) for model in models)
    assert mn.compare(first, bytes(mn.convert(first))).verdict == "match"
    assert mn.compare(first, bytes(mn.convert(second))).verdict == "differs"


@pytest.mark.parametrize("to", TARGETS)
def test_each_turn_of_a_loop_draws_anew(to):
    def walk(x):
        step = lambda i, x: (i + 1, x + tf.random.normal(tf.shape(x), seed=1))  # noqa: E731
        return tf.while_loop(lambda i, x: i < 4, step, (0, x))[1]

    result = mn.convert(tf.function(walk, input_signature=[tf.TensorSpec([N])]), to=to)
    assert distance(RUN[to](bytes(result), [ZEROS])[0], stats.norm(0, 2)) < 0.05
    assert result.verify().verdict == "match"


def test_calibration_sees_the_whole_range_of_a_small_draw():
    graph = mn.load(
        parse("g (float[1, 1] x) => (float[1, 1] y) { n = RandomNormalLike(x) y = Add(x, n) }")
    )
    samples = sample([200, 1], low=-0.1, high=0.1)
    run = tflite_runner(bytes(mn.convert(graph, quantize="int8", calibration=samples)))
    drawn = np.ravel([run([np.zeros((1, 1), np.float32)]) for _ in range(N)])
    assert distance(drawn, stats.norm()) < 0.06


DROPOUTS = {
    "named": lambda x: tf.nn.dropout(x, 0.5),
    "renamed": lambda x: tf.nn.dropout(x, 0.5, name="thin"),
    "stateless": lambda x: tf.nn.experimental.stateless_dropout(x, 0.5, [1, 2]),
    "Keras": lambda x: keras.layers.Dropout(0.5, name="thin")(x, training=True),
}


@pytest.mark.parametrize("name", DROPOUTS)
def test_dropout_in_training_mode_is_refused(name):
    graph, _, _ = v1_graph(DROPOUTS[name], [tf.TensorSpec([4])])
    with pytest.raises(mn.Unsupported, match="dropout layer in training mode"):
        mn.convert(graph.as_graph_def(), outputs="y0")


def test_a_mask_that_is_no_dropout_converts():
    graph = from_tensorflow(lambda s: tf.random.uniform(s) >= 0.8)
    assert_close([RUN["onnx"](bytes(mn.convert(graph, to="onnx")), [ZEROS])[0].mean()], [0.2], 0.3)


@pytest.mark.parametrize("how", [{"to": "circle"}, {"device": "micro"}])
def test_a_runtime_with_no_generator_refuses(how):
    with pytest.raises(mn.Unsupported, match="no kernel that draws random numbers"):
        mn.convert(from_onnx("n = RandomNormalLike(x)"), **how)
