import sys
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import moco_nb as mn
from moco_nb.importers import open_source
from moco_nb.importers.keras import trace
from moco_nb.ir.provenance import Selection
from tests.support import assert_close, sample
from tests.tensorflow.checks import assert_runs_like, simplified_ops

both = pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras3", "keras2"])


def randomised(model):
    model.set_weights(
        [
            sample(w.shape, low=0.1, high=1, seed=i) * (-1) ** i
            for i, w in enumerate(model.get_weights())
        ]
    )
    return model


def two_headed(k):
    z, a = k.Input([3], name="z"), k.Input([2], name="a")
    joined = k.layers.Dropout(0.5)(k.layers.Concatenate()([z, a]))
    head = k.layers.Dense(4, "tanh", name="head")(joined)
    return randomised(k.Model([z, a], [head, k.layers.Add(name="add")([head, head])]))


@both
@pytest.mark.parametrize("suffix", [None, ".keras", ".h5"])
def test_names_order_scopes_and_open_batch_are_kept(k, suffix, tmp_path):
    source = model = two_headed(k)
    if suffix:
        model.save(tmp_path / f"model{suffix}")
        source = (tmp_path / f"model{suffix}").rename(tmp_path / "misnamed.pb")
    batches = [[sample([n, 3]), sample([n, 2])] for n in (1, 3)]
    graph = assert_runs_like(source, [(xs, model(xs)) for xs in batches])
    assert (graph.input_names, graph.output_names) == (("z", "a"), ("head", "add"))
    assert "head/MatMul" in [node.name for node in graph.nodes]


@both
def test_dicts_name_the_inputs_and_outputs(k):
    z, a = k.Input([3], name="z"), k.Input([3], name="a")
    model = k.Model({"z": z, "a": a}, {"less": k.layers.Subtract()([z, a]), "double": z * 2})
    feeds = {"z": sample([2, 3]), "a": sample([2, 3], seed=1)}
    want = {"less": feeds["z"] - feeds["a"], "double": feeds["z"] * 2}
    graph = mn.load(model)
    trial = [feeds[name] for name in graph.input_names], [want[name] for name in graph.output_names]
    assert_runs_like(graph, [trial])
    got = trace(open_source(model), Selection()).run(feeds)
    assert_close([got[name] for name in want], want.values())


RECURRENT = {
    "LSTM": (lambda layers: layers.LSTM(4, return_sequences=True, return_state=True), {"LSTM"}),
    "both ways": (lambda layers: layers.Bidirectional(layers.LSTM(2, implementation=1)), {"LSTM"}),
    "GRU": (lambda layers: layers.GRU(4, go_backwards=True, dropout=0.5), {"GRU"}),
    "old GRU": (lambda layers: layers.GRU(4, reset_after=False, return_sequences=True), {"GRU"}),
    "relu GRU": (lambda layers: layers.GRU(4, activation="relu"), {"While"}),
}


@both
@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent_layers_at_any_batch_and_length(k, name):
    layer, expected = RECURRENT[name]
    x = k.Input([None, 3])
    model = randomised(k.Model(x, layer(k.layers)(x)))
    inputs = [sample(shape, low=-1, high=1) for shape in ([2, 5, 3], [3, 1, 3])]
    graph = assert_runs_like(model, [([x], tf.nest.flatten(model(x))) for x in inputs])
    assert {"LSTM", "GRU", "While"} & set(simplified_ops(graph)) == expected


@both
def test_masked_steps_are_skipped(k):
    layers = [k.layers.Embedding(5, 3, mask_zero=True), k.layers.LSTM(2)]
    model = randomised(k.Sequential([k.Input([4], dtype="int32"), *layers]))
    x = np.int32([[1, 4, 0, 0], [2, 0, 3, 1]])
    assert_runs_like(model, [([x], [model(x)])])


def test_a_subclassed_model_needs_its_input_shapes():
    class Net(keras.Model):
        def call(self, x):
            return tf.tanh(x)

    with pytest.raises(mn.MocoError, match="inputs="):
        mn.load(Net())
    x = sample([2, 3])
    assert_runs_like(Net(), [([x], [np.tanh(x)])], inputs={"x": [None, 3]})


@both
@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_a_lambda_runs_only_when_trusted(k, suffix, tmp_path):
    path = tmp_path / f"model{suffix}"
    k.Sequential([k.Input([3]), k.layers.Lambda(lambda x: x * 2, name="twice")]).save(path)
    with pytest.raises(mn.MocoError, match=r"Lambda layer 'twice'.*trusted=True"):
        mn.load(path)
    x = sample([2, 3])
    assert_runs_like(path, [([x], [x * 2])], trusted=True)


def archive(path, **members):
    with zipfile.ZipFile(path, "w") as file:
        for name, text in members.items():
            file.writestr(f"{name}.json", text)
    return path


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('{"module": "antigravity", "class_name": "fly"}', "module 'antigravity'"),
        ('{"class_name": "TFOpLambda", "config": {"function": "io.write_file"}}', "carries code"),
        ('{"class_name": "Mine", "config": {}}', "custom layers"),
        ('{"module": "builtins", "class_name": "function", "config": "eval"}', "function 'eval'"),
        ("{", "cannot load"),
    ],
)
def test_a_file_that_keras_should_not_load_is_refused(config, message, tmp_path):
    path = archive(tmp_path / "m.keras", config=config, metadata='{"keras_version": "2.15"}')
    with pytest.raises(mn.MocoError, match=message):
        mn.load(path)


def test_other_archives_and_bare_weights_are_told_apart(tmp_path):
    with pytest.raises(mn.MocoError, match="not a Keras model"):
        mn.load(archive(tmp_path / "m.pt", data=""))
    two_headed(keras).save_weights(tmp_path / "m.weights.h5")
    with pytest.raises(mn.MocoError, match="weights but no model"):
        mn.load(tmp_path / "m.weights.h5")


def test_without_the_extra_the_message_gives_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "keras", None)
    path = archive(tmp_path / "m.keras", config="{}", metadata='{"keras_version": "3.0"}')
    with pytest.raises(mn.MocoError, match=r'pip install "moco_nb\[tensorflow\]"'):
        mn.load(path)
