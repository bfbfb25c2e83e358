import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import moco_nb as mn
from moco_nb.ir import Graph, Node, Value, dims
from moco_nb.ir.verifier import verify_graph

N, M = dims.named("n"), dims.named("m")


def test_symbols_cancel_and_print():
    assert (N + 3) - N == 3
    assert (6 * N * M) // (2 * M) == 3 * N
    assert str((N + 1) // 2) == "(n+1)//2"
    assert dims.unknown() != dims.unknown()


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.integers(0, 9), st.integers(0, 5), st.integers(0, 12), st.integers(1, 3))
def test_open_slice_length_is_right_at_every_size(size, begin, end, step):
    b = mn.Builder()
    (length,) = b.slice_axis(b.input("x", "float32", ["n"]), 0, begin, end, step).shape
    if dims.knowledge(length):
        assert eval(str(length), {"n": size}) == len(range(size)[begin:end:step])


def test_two_open_sizes_broadcast_to_neither():
    (size,) = dims.broadcast((N,), (M,))
    assert size not in (N, M)
    assert dims.broadcast((dims.minimum(N, 512),), (N,)) == (N,)
    assert dims.broadcast((N, 1), (4, M)) == (4, M)


def test_shapes_as_people_write_them():
    type_ = mn.TensorType(np.float32, (np.int64(2), -1, None, "batch"))
    assert (type_.dtype, dims.plain_shape(type_.shape)) == ("float32", (2, None, None, "batch"))


@pytest.mark.parametrize(
    "parts", [("flot32",), (None, [1.5]), (None, "1,2"), (None, [-2]), (None, 3)]
)
def test_mistaken_types_are_usage_errors(parts):
    with pytest.raises(mn.UsageError):
        mn.TensorType(*parts)


def test_hint_fills_in_a_type_once_and_may_not_contradict():
    b = mn.Builder()
    graph = b.graph({"y": b.relu(b.input("x"))})
    assert graph.outputs[0].type.dtype is None
    typed = mn.infer(graph.annotate({"y": mn.TensorType("int64", [2])}))
    assert (typed.outputs[0].type, typed.outputs[0].basis) == (mn.TensorType("int64", [2]), "hint")
    assert str(mn.infer(typed)) == str(typed)
    with pytest.raises(mn.UsageError, match="contradicts"):
        mn.infer(typed.annotate({"x": mn.TensorType("float32")}))


def test_text_form():
    b = mn.Builder()
    graph = b.graph({"y": b.softmax(b.add(b.input("x\x1b", "float32", ["n", 2]), [1, 2]))}, "demo")
    assert str(graph).splitlines() == [
        "graph demo(%x\\x1b: float32[n, 2]):",
        "  %add: float32[n, 2] = Add(%x\\x1b, [1.0, 2.0])",
        "  %y: float32[n, 2] = Softmax(%add, axis=1)",
        "  return %y",
    ]


def test_verifier_finds_each_kind_of_fault():
    x, y = Value(mn.TensorType("float32", [2]), "x"), Value(mn.TensorType("float32", [2]), "y")
    relu, wide = Node(mn.ops.Relu, (x,), (y,)), Value(mn.TensorType("float32", [3]))
    verify_graph(Graph([x], [relu], [y]))
    for graph, complaint in [
        (Graph([], [relu], [y]), "before it is defined"),
        (Graph([x], [relu, relu], [y]), "a second time"),
        (Graph([x], [relu.replace(outputs=(wide,))], [wide]), "contradicts"),
    ]:
        with pytest.raises(mn.InvalidModel, match=complaint):
            verify_graph(graph)


def test_large_folded_constants_are_recipes_and_huge_ones_stay_ops():
    b = mn.Builder()
    scaled = b.mul(b.const(np.ones((100, 100), "float32")), 2)
    assert scaled.const.steps == 1
    assert scaled.array[3, 4] == 2
    assert b.fill([2**20, 2**20], 1.0).const is None


@pytest.mark.parametrize("name", ["erf", "erfc"])
def test_error_functions_fold_large_constants_to_float32s_precision(name):
    x = np.linspace(-6, 6, 5001, dtype="float32")
    want = list(map(getattr(math, name), x.tolist()))
    np.testing.assert_allclose(getattr(mn.Builder(), name)(x).array, want, rtol=5e-7)
