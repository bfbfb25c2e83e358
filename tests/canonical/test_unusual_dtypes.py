"""Ops that frameworks mostly use on floats mean what numpy does for bool, integers and text."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from onnxruntime import InferenceSession

import moco_nb as mn

FLAGS = np.array([[True, False, False], [True, False, True], [False, False, False]])
INTS = np.int32([[7, -7, 1], [-1, 0, 9], [2, 3, -8]])
CASES = {
    "add": (FLAGS, lambda b, x: x + FLAGS.T, FLAGS | FLAGS.T),
    "mul": (FLAGS, lambda b, x: x * FLAGS.T, FLAGS & FLAGS.T),
    "matmul": (FLAGS, lambda b, x: x @ x, FLAGS @ FLAGS),
    "sum": (FLAGS, lambda b, x: b.reduce_sum(x, [0]), FLAGS.any(0)),
    "cumsum": (FLAGS, lambda b, x: b.cumsum(x, 0), FLAGS.cumsum(0) > 0),
    "max_pool": (FLAGS[None], lambda b, x: b.max_pool(x, [2]), [FLAGS[1:] | FLAGS[:-1]]),
    "avg_pool": (
        np.int8([[[100], [120], [-127]]]),
        lambda b, x: b.avg_pool(x, [2]),
        [[[110], [-3]]],
    ),
    "div": (INTS, lambda b, x: b.div(x, 2), np.trunc(INTS / 2)),
}


@pytest.mark.parametrize("name", CASES)
def test_the_runtimes_and_constant_folding_agree_with_numpy(name):
    x, function, want = CASES[name]
    b = mn.Builder()
    np.testing.assert_array_equal(b.build(function, b.const(x)).array, want)
    graph = b.graph({"y": function(b, b.input("x", x.dtype, x.shape))})
    (got,) = InferenceSession(bytes(mn.convert(graph, "onnx"))).run(None, {"x": x})
    np.testing.assert_array_equal(got, want)
    interpreter = Interpreter(model_content=bytes(mn.convert(graph, "tflite")))
    np.testing.assert_array_equal(interpreter.get_signature_runner()(x=x)["y"], want)


def test_text_is_joined_and_padded():
    b = mn.Builder()
    words = b.const(np.array([b"a", b"b"], object))
    assert b.add(words, words).array.tolist() == [b"aa", b"bb"]
    assert b.pad(words, [(1, 0)]).array.tolist() == [b"", b"a", b"b"]
    assert b.pad(words, [(0, 1)], b.const(b"-", "string")).array.tolist() == [b"a", b"b", b"-"]


def test_a_number_that_its_dtype_cannot_hold_is_refused():
    b = mn.Builder()
    with pytest.raises(mn.InvalidModel, match="does not fit"):
        b.add(b.input("x", "int8", [2]), 300)


def test_a_gather_with_an_empty_batch_is_folded():
    b = mn.Builder()
    y = b.gather(b.const(np.zeros((0, 3))), np.zeros((0, 2), np.int32), 1, 1)
    assert y.array.shape == (0, 2)


def test_complex_numbers_have_no_floor():
    b = mn.Builder()
    with pytest.raises(mn.Unsupported, match="complex64, but must be a real number"):
        b.floor(b.const(np.complex64([1j])))
