"""A variable that one signature assigns and another reads is state in both."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import moco_nb as mn
from moco_nb.cli import main
from tests.support import RUN, assert_close, sample
from tests.tensorflow.checks import v1

PAIR = tf.TensorSpec([2], name="x")


class Amplifier(tf.Module):
    def __init__(self):
        self.gain = tf.Variable([1.5, 2.5], name="gain")
        self.offset = tf.Variable([10.0, 20.0], name="offset")
        self.is_on = tf.Variable(1.0, name="is_on")

    @tf.function(input_signature=[PAIR])
    def __call__(self, x):
        return {"y": (x * self.gain + self.offset) * self.is_on}

    @tf.function(input_signature=[tf.TensorSpec([2], name="gain")])
    def set_gain(self, gain):
        if gain[0] > 0:
            self.gain.assign(gain)
        return {"now": self.gain + 0}

    @tf.function
    def mute(self):
        self.is_on.assign(0.0)
        return {}

    @tf.function(input_signature=[tf.TensorSpec([], tf.string, name="path")])
    def restore(self, path):
        saved = tf.raw_ops.Restore(file_pattern=path, tensor_name="offset", dt=tf.float32)
        self.offset.assign(tf.reshape(saved, [2]))
        return {"path": path}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    module, folder = Amplifier(), tmp_path_factory.mktemp("amplifier")
    signatures = {key: getattr(module, key) for key in ("set_gain", "restore")}
    signatures |= {"serving_default": module.__call__, "mute": module.mute.get_concrete_function()}
    tf.saved_model.save(module, folder, signatures)
    return {"module": module, "saved": folder, "loaded": tf.saved_model.load(folder)}


@pytest.mark.parametrize("kind", ["module", "saved", "loaded"])
def test_what_one_signature_sets_reaches_another(sources, kind):
    reader = mn.load(bytes(file := mn.convert(sources[kind], to="onnx")))
    first, x = reader.first_state, np.float32([1, -1])
    assert {name: value.tolist() for name, value in first.items()} == {
        "gain": [1.5, 2.5],
        "is_on": 1,
    }
    setter = mn.convert(sources[kind], signature="set_gain")
    assert setter.graph.input_names == ("gain", "gain_1")
    _, gain = RUN["tflite"](bytes(setter), [np.float32([3, 4]), first["gain"]])
    feed = {"x": x, "gain": gain, "is_on": np.array(first["is_on"])}
    y, *after = RUN["onnx"](bytes(file), [feed[name] for name in reader.input_names])
    assert_close([y, *after], [np.float32([13, 16]), *map(feed.get, reader.input_names[1:])])


@pytest.mark.parametrize("kind", ["module", "saved"])
def test_shared_variables_can_be_frozen(sources, kind):
    frozen = mn.convert(sources[kind], state="frozen")
    assert (frozen.graph.input_names, frozen.graph.output_names) == (("x",), ("y",))
    assert_close(RUN["tflite"](bytes(frozen), [np.float32([1, -1])]), [np.float32([11.5, 17.5])])
    assert mn.load(sources[kind], constants={"gain": 2}).state == {"is_on": "is_on_next"}


def test_only_what_a_tf1_signature_trains_is_state(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder("float32", [2], "x")
        w, b = v1.Variable([1.0, 2.0], name="w"), v1.Variable(3.0, name="b")
        y = x * w + b
        with tf.control_dependencies([v1.train.AdamOptimizer().minimize(y, var_list=[w])]):
            loss = tf.reduce_sum(y)
        session.run(initialiser := v1.global_variables_initializer())
        signatures = {
            key: v1.saved_model.predict_signature_def({"x": x}, {"y": output})
            for key, output in (("serving_default", y), ("train", loss))
        }
        saver = v1.saved_model.Builder(str(tmp_path / "model"))
        saver.add_meta_graph_and_variables(session, ["serve"], signatures, main_op=initialiser)
        saver.save()
    assert mn.load(tmp_path / "model").state == {"w": "w_next"}


@pytest.mark.parametrize("to", ["onnx", "tflite", "circle"])
def test_the_command_line_writes_the_first_values(sources, tmp_path, to):
    assert main(["convert", str(sources["saved"]), "-o", str(tmp_path / f"model.{to}")]) == 0
    metadata = mn.load(tmp_path / f"model.{to}").metadata
    assert metadata["state"] == {"gain": "gain_next", "is_on": "is_on_next"}
    assert metadata["first_state"]["gain"].tolist() == [1.5, 2.5]


def stream(file, to, frames):
    graph = mn.load(file)
    state = [np.array(graph.first_state[name]) for name in graph.input_names[1:]]
    for x in frames:
        y, *state = RUN[to](file, [x, *state])
        yield y


@pytest.mark.parametrize("to", ["onnx", "tflite"])
def test_a_variable_whose_size_is_open_may_grow(to):
    seen = tf.Variable([5.0], shape=[None], name="seen")

    @tf.function(input_signature=[PAIR])
    def remember(x):
        return tf.reduce_mean(seen.assign(tf.concat([seen, x], 0)))

    file, frames = bytes(mn.convert(remember, to=to)), [sample([2], seed=seed) for seed in range(3)]
    assert_close(stream(file, to, frames), list(map(remember, frames)))
    with pytest.raises(mn.UsageError, match=r"'seen' starts with the shape \[7\]"):
        mn.load(remember, inputs={"x": [2], "seen": [3]})


@pytest.mark.parametrize("to", ["onnx", "tflite"])
def test_a_stateful_keras_model_streams_from_where_it_was(to):
    keras.utils.set_random_seed(0)
    layers = [
        kind(3, stateful=True, return_sequences=True)
        for kind in (keras.layers.LSTM, keras.layers.GRU)
    ]
    model = keras.Sequential([keras.Input([4, 2], batch_size=2), *layers])
    frames = [sample([2, 4, 2], seed=seed) for seed in range(3)]
    model(frames[2])
    assert_close(stream(bytes(mn.convert(model, to=to)), to, frames), list(map(model, frames)))


@pytest.mark.parametrize("to", ["onnx", "tflite"])
def test_io_layout_moves_the_axes_of_a_state_and_its_first_value_alike(to):
    last, kernel = tf.Variable(sample([1, 3, 3, 3], seed=9), name="last"), sample([1, 1, 3, 3])

    @tf.function(input_signature=[tf.TensorSpec([27], name="x")])
    def step(x):
        y = tf.reshape(tf.nn.conv2d(last, kernel, 1, "SAME"), [27])
        last.assign(tf.reshape(x, [1, 3, 3, 3]))
        return y

    file = bytes(mn.convert(step, to=to, io_layout="nchw"))
    frames = [sample([27], seed=seed) for seed in range(3)]
    assert_close(stream(file, to, frames), list(map(step, frames)))
