"""Tables, uneven lists, models with no signature, complex ports and training."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from ai_edge_litert.interpreter import Interpreter

import moco_nb as mn
from tests.support import assert_close, run_onnx, sample
from tests.tensorflow.checks import (
    assert_function_converts,
    assert_runs_like,
    assert_v1_converts,
    v1,
)

VOCABULARY = [5, -9, 100, 2**40, *range(1000, 9000, 97)]
ASKED = np.array([[5, 7, 100, 2**40], [-9, 1097, 1098, 0]])


@pytest.mark.parametrize("library", [keras, tf_keras])
@pytest.mark.parametrize("how", [{}, {"num_oov_indices": 3}, {"output_mode": "multi_hot"}])
def test_integer_lookup(library, how, tmp_path):
    lookup = library.layers.IntegerLookup(vocabulary=VOCABULARY, **how)
    model = library.Sequential([library.Input([4], dtype="int64"), lookup])
    model.export(str(tmp_path))
    for source in model, tmp_path:
        graph = assert_runs_like(source, [([ASKED], [model(ASKED)])])
    report = mn.convert(graph).verify(ASKED)
    assert (report.verdict, report.reference) == ("match", "TensorFlow")


def test_a_table_in_a_graphdef_and_in_a_loop():
    with tf.Graph().as_default() as graph:
        entries = tf.lookup.KeyValueTensorInitializer([3, 1, 2], [1, 2, 7])
        table = tf.lookup.StaticHashTable(entries, -1)
        x = v1.placeholder(tf.int32, [None], "x")
        _, y = tf.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, table.lookup(x)), (0, x))
        tf.identity(y, "y")
    trials = [([np.int32([3, 1, 2, 9])], [np.int32([2, 7, -1, -1])])]
    loaded = assert_runs_like(graph.as_graph_def(), trials, outputs="y")
    report = mn.convert(loaded).verify()
    assert (report.verdict, report.reference) == ("match", "TensorFlow")


def mutable(inserts):
    module, spec = tf.Module(), [tf.TensorSpec([None], tf.int64)]
    module.table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, [0.0, -1.0])
    module.table.insert(np.int64([4, 2]), [[1.0, 2.0], [3.0, 4.0]])

    def find(x):
        if inserts:
            module.table.insert(x[:1], [[5.0, 6.0]])
        return module.table.lookup(x)

    module.find = tf.function(find, input_signature=spec, autograph=False)
    return module


def test_a_table_from_a_checkpoint_unless_it_changes(tmp_path):
    x = np.int64([2, 3, 4])
    tf.saved_model.save(module := mutable(inserts=False), tmp_path)
    for source in module, tmp_path:
        assert_runs_like(source, [([x], [module.find(x)])])
    tf.saved_model.save(module := mutable(inserts=True), tmp_path)
    for source in module, tmp_path:
        with pytest.raises(mn.Unsupported, match="table"):
            mn.convert(source)


def collecting(order, is_guarded=False, reads=False):
    def collect(levels):
        def step(i, found):
            rows = tf.boolean_mask(levels[i], levels[i][:, 0] > 0)
            if is_guarded:
                write = lambda: found.write(order(i), rows)  # noqa: E731
                return i + 1, tf.cond(levels[i, 0, 1] > -9, write, lambda: found)
            return i + 1, found.write(order(i), rows)

        found = tf.TensorArray(
            tf.float32, size=0, dynamic_size=True, infer_shape=False, element_shape=[None, 4]
        )
        found = tf.while_loop(lambda i, _: i < 3, step, (0, found))[1]
        return (found.concat(), found.read(0)) if reads else found.concat()

    return collect


LEVELS = [[sample([3, 8, 4])], [-np.abs(sample([3, 8, 4]))], [sample([3, 2, 4], seed=3)]]
LEVEL_SPECS = [tf.TensorSpec([3, None, 4])]


@pytest.mark.parametrize("is_guarded", [False, True])
@pytest.mark.parametrize("order", [lambda i: i, lambda i: 2 - i, lambda i: i // 2])
def test_uneven_items_are_joined_in_the_order_of_their_places(order, is_guarded):
    assert_function_converts(collecting(order, is_guarded), LEVEL_SPECS, *LEVELS)


def test_uneven_items_in_dataflow():
    assert_v1_converts(collecting(lambda i: 2 - i), LEVEL_SPECS, *LEVELS)


def test_uneven_items_that_are_read_too_are_refused():
    function = tf.function(collecting(lambda i: i, reads=True), input_signature=LEVEL_SPECS)
    with pytest.raises(mn.Unsupported, match="may differ in shape"):
        mn.convert(function)


class Reusable(tf.Module):
    def __init__(self):
        self.layers = [tf.Variable(sample([4, 4], seed=seed), name="w") for seed in (1, 2)]
        self.shift = tf.constant(sample([200]))

    @tf.function
    def __call__(self, x, training=False):
        y = x @ self.layers[1] @ self.layers[0]
        return {"b": y * (0 if training else 1), "a": y[..., :1] + self.shift}


def saved_with_traces(folder, *shapes):
    module = Reusable()
    for shape in shapes:
        for training in (True, False):
            module.__call__.get_concrete_function(tf.TensorSpec(shape), training)
    tf.saved_model.save(module, folder)
    return module


def test_a_traced_call_stands_for_a_signature(tmp_path):
    module, x = saved_with_traces(tmp_path, [None, 4]), sample([2, 4])
    for source in tf.saved_model.load(tmp_path), tmp_path:
        graph = assert_runs_like(source, [([x], tf.nest.flatten(module(x)))], outputs=["a", "b"])
    assert graph.input_names == ("x",)
    report = mn.convert(tmp_path).verify()
    assert (report.verdict, report.reference) == ("match", "TensorFlow")


def test_shapes_choose_among_traces(tmp_path):
    module, x = saved_with_traces(tmp_path, [None, 4], [None, 3, 4]), sample([2, 3, 4])
    with pytest.raises(mn.UsageError, match=r"was traced for .* inputs="):
        mn.load(tmp_path)
    assert_runs_like(tmp_path, [([x], tf.nest.flatten(module(x)))], inputs={"x": [2, 3, 4]})


def test_complex_ports_are_pairs_in_onnx():
    def function(z):
        return tf.signal.irfft(z), tf.transpose(z)[1:] * 2j, z

    source = tf.function(function, input_signature=[tf.TensorSpec([None, 9], tf.complex64)])
    result, pairs = mn.convert(source, to="onnx"), sample([2, 9, 2])
    signal, *spectra = run_onnx(bytes(result), [pairs])
    got = [signal, *(x[..., 0] + 1j * x[..., 1] for x in spectra)]
    assert_close(got, source(pairs.view(np.complex64)[..., 0]))
    assert "last axis of 2" in result.notes[0]
    assert result.verify().verdict == "match"


IMAGES, VOLUMES = sample([2, 7, 6, 4]), sample([2, 4, 5, 4, 2])
LAYERS = {
    "strided": (lambda x, w: tf.nn.conv2d(x, w, [2, 3], "SAME"), IMAGES, [3, 2, 4, 5]),
    "dilated": (lambda x, w: tf.nn.conv2d(x, w, 1, "VALID", dilations=2), IMAGES, [3, 2, 4, 5]),
    "depthwise": (
        lambda x, w: tf.nn.depthwise_conv2d(x, w, [1, 2, 2, 1], "SAME"),
        IMAGES,
        [3, 3, 4, 2],
    ),
    "transposed": (
        lambda x, w: tf.nn.conv2d_transpose(x, w, [tf.shape(x)[0], 14, 12, 3], 2),
        IMAGES,
        [3, 3, 3, 4],
    ),
    "volume": (lambda x, w: tf.nn.conv3d(x, w, [1, 2, 1, 1, 1], "SAME"), VOLUMES, [2, 3, 2, 2, 3]),
    "batch norm": (lambda x, w: v1.nn.fused_batch_norm(x, w, w * 2)[0], IMAGES, [4]),
    "frozen norm": (
        lambda x, w: v1.nn.fused_batch_norm(x, w, w, [1.0] * 4, [2.0] * 4, is_training=False)[0],
        IMAGES,
        [4],
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_gradient(name):
    layer, x, shape = LAYERS[name]

    def gradients(x, w):
        return tf.gradients(tf.sin(layer(x, w) / 9), [w, x] if "norm" in name else [w])

    specs = [tf.TensorSpec([None, *x.shape[1:]]), tf.TensorSpec(shape)]
    assert_function_converts(gradients, specs, [x, sample(shape, seed=1)])


def test_training_changes_what_inference_gives():
    keras.utils.set_random_seed(0)
    layers, module = keras.layers, tf.Module()
    stack = [layers.Conv2D(3, 3, activation="relu"), layers.MaxPool2D(), layers.Flatten()]
    model = keras.Sequential([keras.Input([7, 6, 4]), *stack, layers.Dense(2)])
    optimizer, spec = keras.optimizers.Adam(0.01), [tf.TensorSpec(IMAGES.shape, name="x")]
    optimizer.build(model.trainable_variables)

    def train(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits([0, 1], model(x)))
        optimizer.apply(tape.gradient(loss, model.trainable_variables))
        return {"loss": loss}

    module.train = tf.function(train, input_signature=spec)
    module.infer = tf.function(lambda x: {"y": model(x)}, input_signature=spec)
    lite = Interpreter(model_content=bytes(mn.convert(module, signature="*", state="variables")))
    runners = {key: lite.get_signature_runner(key) for key in ("train", "infer")}
    for key in ("infer", "train", "train", "infer"):
        want = getattr(module, key)(IMAGES).values()
        assert_close(list(runners[key](x=IMAGES).values()), list(want), 1e-4)
