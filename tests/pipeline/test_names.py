"""Every output keeps its name, whatever tensor it is and whatever else has a similar name."""

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import moco_nb as mn
from tests.support import RUN, assert_close
from tests.tflite_import.files import File, make

each_target = pytest.mark.parametrize("to", ["tflite", "onnx", "circle"])
X, TABLE = np.float32([1, -2]), np.float32([7, 8])
WANTED = {"a": -X, "b": -X, "same": X, "table": TABLE, "table_again": TABLE}


def tflite_source(listed):
    """The subgraph lists each tensor `listed` times."""
    f = File()
    x, y, table = f.input("t0", [2]), f.tensor("t1", [2]), f.constant("t2", TABLE)
    f.operator("NEG", [x], [y])
    f.current.outputs = [y] * listed + [x] + [table] * listed
    f.signature("serving_default", ["x"], [])
    f.model.signatureDefs[0].outputs = [
        make("TensorMap", name=name, tensorIndex=index)
        for name, index in zip(WANTED, [y, y, x, table, table])
    ]
    return bytes(f)


@tf.function(input_signature=[tf.TensorSpec([2], name="x")], autograph=False)
def function(x):
    y, table = -x, tf.constant(TABLE)
    return dict(zip(WANTED, [y, y, x, table, table]))


def saved_model(folder):
    tf.saved_model.save(tf.Module(), folder, function)
    return folder


def built():
    b = mn.Builder()
    x = b.input("x", "float32", [2])
    y, table = b.neg(x), b.const(TABLE)
    return b.graph(dict(zip(WANTED, [y, y, x, table, table])))


SOURCES = {
    "tflite": lambda _: tflite_source(2),
    "tflite, listed once": lambda _: tflite_source(1),
    "function": lambda _: function,
    "saved_model": saved_model,
    "built": lambda _: built(),
    "onnx": lambda _: bytes(mn.convert(built(), to="onnx")),
}


def run_by_name(file, to, **feed):
    if to == "tflite":
        return Interpreter(model_content=file).get_signature_runner()(**feed)
    if to == "onnx":
        names = [output.name for output in onnxruntime.InferenceSession(file).get_outputs()]
    else:
        names = mn.load(file).output_names
    return dict(zip(names, RUN[to](file, feed.values()), strict=True))


@each_target
@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_outputs_that_share_a_tensor_or_are_an_input_or_a_constant(source, to, tmp_path):
    got = run_by_name(bytes(mn.convert(source(tmp_path), to=to)), to, x=X)
    assert got.keys() == WANTED.keys()
    assert_close(map(got.get, WANTED), WANTED.values())


@each_target
def test_names_that_differ_only_by_the_index_stay_apart(to):
    b = mn.Builder()
    x, other = b.input("x", "float32", [2]), b.input("x:0", "float32", [2])
    graph = b.graph({"y": b.sub(x, other), "y:0": b.mul(x, other), "z:0": b.abs(x)})
    got = run_by_name(bytes(mn.convert(graph, to=to)), to, **{"x": X, "x:0": TABLE})
    assert_close([got["y"], got["y:0"], got["z:0"]], [X - TABLE, X * TABLE, abs(X)])


@pytest.mark.parametrize(("to", "name"), [("tflite", ""), ("circle", ""), ("onnx", "output")])
def test_an_output_with_no_name_gets_one_only_in_onnx(to, name):
    f = File()
    f.operator("NEG", [f.input("x", [2])], [f.output("", [2])])
    assert_close([run_by_name(bytes(mn.convert(bytes(f), to=to)), to, x=X)[name]], [-X])


@each_target
def test_the_next_value_of_a_state_takes_no_other_outputs_name(to):
    total = tf.Variable(TABLE, name="total")

    @tf.function(input_signature=[tf.TensorSpec([2], name="x")], autograph=False)
    def step(x):
        return {"total_next": total.assign_add(x) * 2}

    file = bytes(mn.convert(step, to=to))
    got, after = run_by_name(file, to, x=X, total=TABLE), mn.load(file).state["total"]
    assert_close([got["total_next"], got[after]], [(TABLE + X) * 2, TABLE + X])
