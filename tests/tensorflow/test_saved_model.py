import random
import shutil

import numpy as np
import pytest
import tensorflow as tf

import moco_nb as mn
from moco_nb.formats.tensorflow.checkpoint import Checkpoint
from tests.support import sample
from tests.tensorflow.checks import assert_runs_like, v1

X, Z = sample([2, 3]), sample([2, 3], seed=1)


class Model(tf.Module):
    def __init__(self):
        self.kernel = tf.Variable(sample([3, 4], seed=2), name="kernel")
        self.table = tf.Variable(sample([5, 4], seed=3), name="table")

    @tf.function
    def layer(self, x):
        with tf.name_scope("layer"):
            return tf.tanh(x @ self.kernel)

    @tf.function(input_signature=[tf.TensorSpec([None, 3], name=name) for name in ("z", "Image")])
    def serve(self, z, image):
        return {"scores": self.layer(image) - self.layer(z), "rows": tf.gather(self.table, [4, 1])}

    @tf.function(input_signature=[tf.TensorSpec([None, 3])])
    def embed(self, x):
        return self.layer(x)


@pytest.fixture(scope="module")
def model():
    return Model()


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("a saved model")
    tf.saved_model.save(model, folder, {"serving_default": model.serve, "embed": model.embed})
    return folder


@pytest.mark.parametrize("file", ["", "saved_model.pb"])
def test_the_default_signature_keeps_its_keys_and_open_batch(model, saved, file):
    want = model.serve(Z, X)
    graph = assert_runs_like(saved / file, [([X, Z], [want["rows"], want["scores"]])])
    assert (graph.input_names, graph.output_names) == (("Image", "z"), ("rows", "scores"))
    assert str(graph.inputs[0].type) == "float32[batch, 3]"
    assert graph.provenance.signature == "serving_default"


def test_another_signature_and_a_cut_inside_a_function(model, saved):
    assert_runs_like(saved, [([X], [model.embed(X)])], signature="embed")
    product = [X @ model.kernel.numpy()]
    assert_runs_like(saved, [([X], product)], signature="embed", outputs=["layer/matmul:0"])


def test_live_objects_keep_their_own_order(model, saved):
    want = model.serve(Z, X)
    graph = assert_runs_like(model.serve, [([Z, X], [want["scores"], want["rows"]])])
    assert (graph.input_names, graph.output_names) == (("z", "Image"), ("scores", "rows"))
    assert_runs_like(model, [([X], [model.embed(X)])], signature="embed")
    assert_runs_like(tf.saved_model.load(saved), [([X], [model.embed(X)])], signature="embed")
    scale = tf.constant(sample([200, 3]))
    function = tf.function(lambda x: x[:1] * scale)
    assert_runs_like(function, [([X], [function(X)])], inputs={"x": [None, 3]})


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"signature": "embedd"}, "Did you mean 'embed'"),
        ({"tags": "train"}, r"tags=.*\['serve'\]"),
        ({"outputs": ["scorse"]}, "Did you mean 'scores'"),
        ({"inputs": {"Image": [1, 7], "z": [1, 3]}}, "contradicts"),
    ],
)
def test_a_wrong_selection_says_what_there_is(saved, keywords, message):
    with pytest.raises(mn.MocoError, match=message):
        mn.load(saved, **keywords)


def test_a_signature_key_may_be_written_as_a_tensor(saved):
    graph = mn.load(saved, signature="embed", inputs={"x:0": [1, 3]}, outputs=["output_0:0"])
    assert graph.outputs[0].shape == (1, 4)


def test_a_part_of_a_saved_model_says_what_to_load(saved):
    with pytest.raises(mn.MocoError, match="checkpoint's index"):
        mn.load(saved / INDEX)
    with pytest.raises(mn.MocoError, match="load it by its path"):
        mn.load((saved / "saved_model.pb").read_bytes())


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


DATA, INDEX = "variables/variables.data-00000-of-00001", "variables/variables.index"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: shutil.rmtree(folder / "variables"), "variables are missing"),
        (lambda folder: (folder / DATA).unlink(), "data-00000-of-00001 is missing"),
        (lambda folder: (folder / DATA).write_bytes(b"short"), "cut short"),
        (lambda folder: flip(folder / DATA, 5), "checksum is wrong"),
        (lambda folder: flip(folder / INDEX, 20), "index is cut short or damaged"),
        (lambda folder: (folder / "saved_model.pb").unlink(), "no saved_model.pb"),
    ],
)
def test_a_damaged_saved_model_is_refused(saved, tmp_path, damage, message):
    folder = shutil.copytree(saved, tmp_path / "copy")
    damage(folder)
    with pytest.raises(mn.MocoError, match=message):
        mn.load(folder)


@pytest.mark.parametrize("file", ["saved_model.pb", INDEX])
def test_mutated_files_give_a_graph_or_a_moco_error(saved, tmp_path, file, monkeypatch):
    monkeypatch.setattr("moco_nb.formats.tensorflow.checkpoint._checksum", lambda _: Anything())
    folder = shutil.copytree(saved, tmp_path / "copy")
    original, rng, refused = (saved / file).read_bytes(), random.Random(0), 0
    for _ in range(150):
        data = bytearray(original)
        data[rng.randrange(len(data))] = rng.randrange(128)
        (folder / file).write_bytes(data)
        try:
            mn.load(folder)
        except mn.MocoError:
            refused += 1
    assert 0 < refused < 150


class Anything:
    """A checksum that always passes, so that mutations reach the code behind it."""

    def __ne__(self, other):
        return False


def test_a_checkpoint_of_many_blocks_and_dtypes(tmp_path):
    dtypes = ["float32", "float64", "float16", "int64", "uint8", "bool"]
    tensors = {f"{i:04}{'n' * 500}": sample([i % 3, 2], dtypes[i % 6], 0) for i in range(600)}
    prefix = tmp_path / "many"
    tf.raw_ops.SaveV2(
        prefix=str(prefix),
        tensor_names=list(tensors),
        shape_and_slices=[""] * len(tensors),
        tensors=list(tensors.values()),
    )
    checkpoint = Checkpoint(prefix)
    for name, array in tensors.items():
        np.testing.assert_array_equal(checkpoint.read(name.encode()), array, strict=True)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A TF1 training graph, as a checkpoint and a SavedModel of two graphs, with a trial."""
    folder = tmp_path_factory.mktemp("trained")
    with tf.Graph().as_default(), v1.Session() as session:
        x, labels = v1.placeholder(tf.float32, [None, 3], "x"), v1.placeholder(tf.float32, None)
        parts = v1.fixed_size_partitioner(3, axis=1)
        wide = v1.get_variable("wide", [3, 200], partitioner=parts, use_resource=False)
        bias = v1.get_variable("bias", [200], use_resource=True)
        shift = v1.Variable(tf.fill([200], 0.5), False, [v1.GraphKeys.LOCAL_VARIABLES])
        y = tf.tanh(x @ tf.convert_to_tensor(wide) + bias + shift, "y")
        step = v1.train.AdamOptimizer().minimize(tf.reduce_sum(y * labels, name="loss"))
        session.run([v1.global_variables_initializer(), shift.initializer])
        session.run(step, {x: X, labels: 1})
        v1.train.Saver({"renamed": bias, "wide": wide}).save(session, str(folder / "model"), 7)
        builder = v1.saved_model.Builder(str(folder / "saved"))
        signature = {"predict": v1.saved_model.predict_signature_def({"in": x}, {"out": y})}
        builder.add_meta_graph_and_variables(session, ["train"])
        builder.add_meta_graph(["serve"], signature, main_op=shift.initializer)
        builder.save(as_text=True)
        return folder, [([X], [session.run(y, {x: X})])]


def test_a_tf1_saved_model_with_tags_partitions_and_an_init_op(trained):
    folder, trials = trained
    graph = assert_runs_like(folder / "saved", trials)
    assert (graph.input_names, graph.output_names) == (("in",), ("out",))
    assert mn.load(folder / "saved", tags="train").output_names == ("loss",)


def test_a_meta_graph_reads_the_checkpoint_beside_it(trained):
    folder, trials = trained
    with pytest.raises(mn.MocoError, match="holds no value for this variable"):
        mn.convert(folder / "model-7.meta", outputs=["y"])
    assert_runs_like(folder / "model-7.meta", trials, outputs=["y"], constants={"Variable": 0.5})
