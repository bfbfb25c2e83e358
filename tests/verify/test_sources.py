"""The source runs as it was converted, whatever has happened to it since."""

import pickle
import shutil

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf

import moco_nb as mn
from moco_nb import examples
from tests.support import sample
from tests.tensorflow.test_shared_variables import Amplifier
from tests.tensorflow.test_stubs import DETECTION, HEADS, OPTIONS, calling, marked
from tests.tflite_import import files
from tests.tflite_import.test_state import FUSED
from tests.verify.models import as_file, one_op

v1 = tf.compat.v1


def assert_matches(result, runtime, **keywords):
    report = result.verify(**keywords)
    assert (report.verdict, report.reference, report.notes) == ("match", runtime, [])


def save_onnx(folder, seed, location="weights/data"):
    model = onnx.load(examples.digits_onnx())
    weights = next(t for t in model.graph.initializer if t.name == "dense/weights")
    weights.CopyFrom(onnx.numpy_helper.from_array(sample([192, 10], seed=seed) / 9, weights.name))
    (folder / location).parent.mkdir(parents=True, exist_ok=True)
    (folder / location).unlink(missing_ok=True)
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location=location)
    return folder / "model.onnx"


def network(seed):
    keras.utils.set_random_seed(seed)
    layers = keras.layers
    return keras.Sequential([keras.Input([5]), layers.Dense(4, "tanh"), layers.Dense(3)])


def save_module(folder, seed):
    module = tf.Module()
    module.w = tf.Variable(sample([5, 3], seed=seed))
    module.f = tf.function(lambda x: tf.tanh(x @ module.w), input_signature=[tf.TensorSpec([2, 5])])
    tf.saved_model.save(module, folder, module.f)
    return folder


def save_checkpoint(folder, seed):
    with tf.Graph().as_default(), v1.Session() as session:
        w = v1.Variable(sample([5, 3], seed=seed), name="w")
        tf.tanh(v1.placeholder("float32", [2, 5], "x") @ w, "y")
        session.run(w.initializer)
        v1.train.Saver().save(session, str(folder / "model"))
    return folder / "model.meta"


def save_keras(folder, seed, name="model.keras", **keywords):
    shutil.rmtree(folder / name, ignore_errors=True)
    network(seed).save(folder / name, **keywords)
    return folder / name


@pytest.mark.parametrize(
    ("save", "runtime"),
    [
        (save_onnx, "onnxruntime"),
        (save_module, "TensorFlow"),
        (lambda *given: save_module(*given) / "saved_model.pb", "TensorFlow"),
        (save_checkpoint, "TensorFlow"),
        (save_keras, "Keras"),
        (lambda *given: save_keras(*given, "unzipped", zipped=False), "Keras"),
    ],
    ids=["onnx", "saved_model", "saved_model.pb", "checkpoint", "keras", "keras-folder"],
)
def test_files_may_be_overwritten_or_deleted(save, runtime, tmp_path, monkeypatch):
    folder = tmp_path / "model"
    folder.mkdir()
    monkeypatch.chdir(tmp_path)
    result = mn.convert(save(folder, 0).relative_to(tmp_path), to="onnx")
    monkeypatch.chdir(tmp_path.parent)
    assert mn.compare(save(folder, 1), result).verdict == "differs"
    assert_matches(result, runtime)
    shutil.rmtree(folder)
    assert_matches(result, runtime, per_node=True)


def test_a_download_caches_links_are_run_in_onnxruntime(tmp_path):
    path = save_onnx(tmp_path / "snapshots" / "main", 0, "model.onnx_data")
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(sorted(path.parent.iterdir())):
        file.rename(tmp_path / "blobs" / str(number))
        file.symlink_to(f"../../blobs/{number}")
    assert_matches(mn.convert(path), "onnxruntime", per_node=True)


def test_a_data_files_name_cannot_lead_out_of_the_copy(tmp_path, monkeypatch):
    path = save_onnx(tmp_path / "models" / "digits", 0, "data")
    model = onnx.load(path, load_external_data=False)
    for entry in (entry for t in model.graph.initializer for entry in t.external_data):
        if entry.key == "location":
            entry.value = "../../models/digits/data"
    path.write_bytes(model.SerializeToString())
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    report = mn.convert(path).verify()
    assert report.ok and not report.is_import_checked
    assert not list(scratch.iterdir())


@pytest.mark.parametrize("is_function", [False, True])
def test_a_live_model_may_be_trained_further(is_function):
    model = network(0)
    function = tf.function(lambda x: model(x), input_signature=[tf.TensorSpec([None, 5])])
    result = mn.convert(function if is_function else model, to="onnx")
    model.set_weights(trained := network(1).get_weights())
    model.layers[0].activation = keras.activations.relu
    assert_matches(result, "TensorFlow" if is_function else "Keras", per_node=True)
    assert all(map(np.array_equal, model.get_weights(), trained))


def test_a_message_may_be_changed():
    model = onnx.load(examples.digits_onnx())
    with tf.Graph().as_default() as graph:
        tf.tanh(v1.placeholder("float32", [2, 5], "x"), "y")
    graph_def = graph.as_graph_def()
    results = mn.convert(model), mn.convert(graph_def)
    model.graph.node[-1].op_type = graph_def.node[-1].op = "Sigmoid"
    assert_matches(results[0], "onnxruntime")
    assert_matches(results[1], "TensorFlow")


def test_a_pickled_graph_keeps_its_files_but_no_live_model(tmp_path):
    graphs = mn.load(save_onnx(tmp_path, 0)), mn.load(network(0))
    from_file, from_live = (mn.convert(pickle.loads(pickle.dumps(graph))) for graph in graphs)
    shutil.rmtree(tmp_path)
    assert_matches(from_file, "onnxruntime")
    report = from_live.verify()
    assert report.ok and not report.is_import_checked


STATEFUL = [bytes(files.variable(accumulates=True)), *(case.file() for case in FUSED[:3])]


@pytest.mark.parametrize("to", ["onnx", "tflite", "circle"])
@pytest.mark.parametrize("source", STATEFUL, ids=["variable", "LSTM", "RNN", "SVDF"])
def test_state_inside_a_file_runs_in_litert(source, to):
    result = mn.convert(source, to=to)
    for report in (result.verify(), mn.compare(source, bytes(result)), mn.compare(result, source)):
        assert report.ok
    assert result.verify().reference == "LiteRT"


@pytest.mark.parametrize("source", STATEFUL, ids=["variable", "LSTM", "RNN", "SVDF"])
def test_a_state_that_the_import_loses_is_found(source):
    graph = mn.load(source)
    count = len(graph.state)
    stuck = graph.replace(outputs=[*graph.outputs[:-count], *graph.inputs[-count:]])
    report = mn.convert(stuck, to="onnx").verify()
    assert (report.reference, report.outputs[0].verdict) == ("LiteRT", "differs")


@pytest.mark.parametrize("source", STATEFUL, ids=["variable", "LSTM", "RNN", "SVDF"])
def test_a_frozen_state_starts_afresh_in_litert(source):
    assert_matches(mn.convert(source, to="onnx", state="frozen"), "LiteRT")


def test_a_source_whose_arrays_no_runtime_takes_is_interpreted():
    source = as_file(one_op(lambda b, x: b.cast(x, "float32"), [4], dtype="bfloat16"))
    report = mn.convert(source, to="onnx").verify()
    assert report.ok and not report.is_import_checked


def test_a_saved_models_variable_goes_from_call_to_call_in_tensorflow(tmp_path):
    module = tf.Module()
    module.total = tf.Variable([1.0, 2.0], name="total")
    spec = [tf.TensorSpec([2], name="x")]
    module.f = tf.function(lambda x: module.total.assign_add(x) * 2, input_signature=spec)
    tf.saved_model.save(module, tmp_path, module.f)
    graph = mn.load(tmp_path)
    assert_matches(mn.convert(graph, to="onnx"), "TensorFlow")
    assert_matches(mn.convert(tmp_path, to="onnx", state="frozen"), "TensorFlow")
    stuck = graph.replace(outputs=[graph.outputs[0], graph.inputs[1]])
    assert mn.convert(stuck, to="onnx").verify().outputs[0].verdict == "differs"


def test_a_variable_that_only_another_function_assigns_matches(tmp_path):
    module = Amplifier()
    tf.saved_model.save(
        module, tmp_path, {"serving_default": module.__call__, "set": module.set_gain}
    )
    for source in (module, tmp_path):
        result = mn.convert(source, to="onnx")
        assert result.graph.state
        assert_matches(result, "TensorFlow")


def test_a_stub_for_a_tflite_op_is_no_reference():
    stub = marked(DETECTION, lambda *_: [tf.constant(0.0) for _ in range(4)], **OPTIONS)
    anchors = sample([20, 4], low=0.1, high=0.6)
    detect = tf.function(
        lambda boxes, scores: stub(boxes, scores, tf.constant(anchors)), input_signature=HEADS
    )
    report = mn.convert(detect, to="tflite").verify()
    assert (report.verdict, report.is_import_checked) == ("match", False)
    assert "is a stub" in str(report)
    unknown = marked("Blend", lambda x, y: tf.zeros([2, 3]), tfl_fusable_op=True)
    assert not mn.convert(calling(unknown)).verify().ok
