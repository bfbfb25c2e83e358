"""What an op declares is checked by the builder and the verifier, and is true of the op."""

import inspect
import pydoc

import numpy as np
import pytest

import moco_nb as mn
from moco_nb import ops
from moco_nb.canonical import CANONICAL, Trait, interpreter, ops_with
from moco_nb.canonical.cost import multiply_adds
from moco_nb.ir import Graph, Node, Value
from moco_nb.ir.verifier import verify_graph
from tests.canonical.cases import CASES
from tests.support import sample


def value(*shape, dtype="float32"):
    return Value(mn.TensorType(dtype, shape))


X, INTS = value(2, 3), value(2, 3, dtype="int32")
WINDOW = {"strides": (1,), "dilations": (1,), "padding": ((0, 0),), "channels_last": True}
CONV = {**WINDOW, "groups": 1}
ATTEND = {"scale": 1.0, "soft_cap": 0.0, "causal": "no"}
QUERY = value(1, 4, 3, 2)
WRONG_NODES = [
    (ops.Add, [X, X, X], {}, r"Add takes 2 operands \(x, y\), but has 3"),
    (ops.Relu, [], {}, r"Relu takes 1 operand \(x\), but has 0"),
    (ops.Concat, [], {"axis": 0}, "at least 1 operand"),
    (ops.Dense, [X, value(4, 3)], {}, "bias or None"),
    (ops.Dense, [X, None, None], {}, "weights is absent"),
    (ops.Softmax, [X], {}, "Softmax needs a value for axis"),
    (ops.Softmax, [X], {"axis": 1, "axes": 1}, "no attribute 'axes'. Did you mean 'axis'"),
    (ops.Relu, [X], {"alpha": 1}, "no attribute 'alpha'"),
    (ops.Softmax, [X], {"axis": 2}, "axis 2 does not exist"),
    (ops.If, [value(dtype="bool")], {}, "needs 2 regions"),
    (ops.Exp, [INTS], {}, "x is int32, but must be a float"),
    (ops.And, [X, X], {}, "x is float32, but must be bool"),
    (ops.Gather, [X, X], {"axis": 0, "batch_dims": 0}, "indices is float32, but must be an int"),
    (ops.Add, [X, INTS], {}, "float32 and int32, but must be alike"),
    (ops.Concat, [X, X, INTS], {"axis": 0}, "must be alike"),
    (ops.Pad, [X, value(2, 2, dtype="int32"), None], {"mode": "wrap"}, "mode is 'wrap', not one"),
    (ops.Dense, [X, value(4, 3), value(3)], {}, r"bias is float32\[3\], .* shape \[4\]"),
    (ops.Conv, [value(1, 5, 3), value(4, 2, 3), value(1)], CONV, r"bias .* shape \[4\]"),
    (ops.TransposedConv, [value(1, 5, 3), value(4, 2, 3), value(4, 1)], CONV, "bias"),
    (ops.RMSNorm, [X, value(2)], {"axes": (1,), "epsilon": 0.1}, "does not broadcast"),
    (ops.Attention, [QUERY, *[value(1, 3, 5, 2)] * 2, None], ATTEND, "4 heads cannot share 3"),
    (ops.Attention, [QUERY, QUERY, QUERY, value(3, 4)], ATTEND, "does not broadcast"),
]


@pytest.mark.parametrize(("op", "inputs", "attrs", "message"), WRONG_NODES)
def test_the_builder_and_the_verifier_refuse_a_wrong_node(op, inputs, attrs, message):
    with pytest.raises(mn.MocoError, match=message):
        mn.Builder().emit(op, inputs, attrs)
    node = Node(op, tuple(inputs), (Value(),), attrs)
    with pytest.raises(mn.InvalidModel, match=message):
        verify_graph(Graph(dict.fromkeys(filter(None, inputs)), [node], node.outputs))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: b.add(X, X, X), "Add takes 2 operands"),
        (lambda b: b.add(X, None), "None cannot be an operand"),
        (lambda b: b.gelu(X, aproximate=True), "Did you mean 'approximate'"),
        (lambda b: b.apply(ops.Add, X, 1), "y is of type int, but must be a value"),
        (lambda b: b.conv(X, X, stride=[2]), r"Builder.conv\(\) got .* Did you mean 'strides'"),
        (lambda b: b.max_pool(X, [2], stride=[2]), "Did you mean 'strides'"),
        (lambda b: b.reshape(X), r"Builder.reshape\(\) missing .* It takes x, shape"),
        (lambda b: b.reduce_sum(X, keep_dims=True), "Did you mean 'keepdims'"),
    ],
)
def test_a_wrong_call_is_not_called_an_invalid_model(call, message):
    with pytest.raises(mn.UsageError, match=message):
        call(mn.Builder())


def test_a_type_error_inside_a_method_stays_what_it_is():
    with pytest.raises(TypeError) as caught:
        mn.Builder().transpose(X, 1)
    assert type(caught.value) is TypeError


def test_a_function_declares_its_op():
    pad = "Pad(x, pads: integer, fill?, *, mode: constant|reflect|symmetric)"
    assert ops.Pad.declaration.text == pad and ops.Pad.description.startswith("Extends each")
    assert ops.Concat.declaration.text == "Concat(*parts, axis)"
    assert ops.Attention.declaration.text.startswith("Attention(query, key, value, mask?: any, *")


def test_help_shows_each_op_and_each_builder_method():
    text = pydoc.render_doc(ops.Conv, renderer=pydoc.plaintext)
    assert "Conv(x, weights, bias?, *, strides" in text and "spatial, weighted" in text
    b = mn.Builder()
    assert "add(x, y, /)" in pydoc.render_doc(b.add, renderer=pydoc.plaintext)
    assert str(inspect.signature(b.elu)) == "(x, /, *, alpha=1.0)"
    assert "strides: 'Sequence[int] | None' = None" in str(inspect.signature(b.conv))
    assert {getattr(ops, name) for name in dir(ops)} == set(CANONICAL.values())
    assert [
        name for name in dir(mn.Builder) if name[0] != "_" and not getattr(b, name).__doc__
    ] == []


@pytest.fixture(scope="module")
def runs():
    """For each op, nodes from the cases, with the arrays that each reads and gives."""
    found = {}
    for case in CASES:
        graph, arrays = case.graph(), {}
        interpreter.run(graph, case.samples(), arrays.__setitem__)
        for node in graph.nodes:
            read = lambda v: v and (v.array if v.const else arrays[v])  # noqa: B023, E731
            run = node, list(map(read, node.inputs)), read(node.output)
            found.setdefault(node.op, []).append(run)
    return found


def runs_with(trait, runs):
    return [run for op in ops_with(trait) for run in runs[op]]


def test_commutative_ops_commute(runs):
    for node, arrays, result in runs_with(Trait.COMMUTATIVE, runs):
        np.testing.assert_array_equal(interpreter.run_node(node, arrays[::-1])[0], result)


def test_elementwise_ops_follow_their_elements(runs):
    for node, arrays, result in runs_with(Trait.ELEMENTWISE, runs):
        backwards = [array.ravel()[::-1] for array in np.broadcast_arrays(*arrays)]
        (got,) = interpreter.run_node(node, backwards)
        np.testing.assert_allclose(got[::-1].astype(float), result.ravel().astype(float), 1e-6)


def test_ops_that_move_elements_make_no_new_ones(runs):
    for node, arrays, result in runs_with(Trait.MOVES, runs):
        assert np.isin(result, arrays[0]).all(), node
    for _, arrays, result in runs_with(Trait.RESHAPE, runs):
        np.testing.assert_array_equal(result.ravel(), arrays[0].ravel())


def test_spatial_and_weighted_ops_have_what_the_passes_read():
    spatial = {op for op in CANONICAL.values() if "channels_last" in op.declaration.attributes}
    assert ops_with(Trait.SPATIAL) == spatial
    for op in ops_with(Trait.WEIGHTED):
        assert [operand.name for operand in op.declaration.operands] == ["x", "weights", "bias"]


@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize(("causal", "diagonal"), [("no", 9), ("top_left", 0), ("bottom_right", 2)])
def test_attention_computes_its_formula(groups, causal, diagonal):
    shapes = (2, 4, 3, 6), (2, groups, 5, 6), (2, groups, 5, 7), (4, 1, 5)
    q, k, v, mask = arrays = [sample(shape, seed=i) for i, shape in enumerate(shapes)]
    b = mn.Builder()
    inputs = [b.input(f"x{i}", "float32", shape) for i, shape in enumerate(shapes)]
    graph = b.graph(b.attention(*inputs, causal=causal, soft_cap=2))
    k, v = np.repeat(k, 4 // groups, 1), np.repeat(v, 4 // groups, 1)
    weights = np.exp(2 * np.tanh(q @ k.mT / 6**0.5 / 2) + mask) * np.tri(3, 5, diagonal)
    want = weights / weights.sum(-1, keepdims=True) @ v
    np.testing.assert_allclose(interpreter.run(graph, arrays)[0], want, atol=1e-5)
    assert multiply_adds(graph.nodes[0]) == 2 * 4 * 3 * 5 * (6 + 7)


def test_rms_norm_computes_its_formula():
    b, x, scale = mn.Builder(), sample([2, 3, 4]), sample([3, 1], seed=1)
    graph = b.graph(b.rms_norm(b.input("x", "float32", x.shape), b.const(scale), [1], 0.5))
    want = x / np.sqrt((x * x).mean(1, keepdims=True) + 0.5) * scale
    np.testing.assert_allclose(interpreter.run(graph, [x])[0], want, 1e-5)


def test_a_float16_composite_is_evaluated_without_overflow():
    b, x = mn.Builder(), np.float16([[3000, -4000]])
    y = b.rms_norm(b.const(x), None, [1], 0)
    assert y.dtype == "float16"
    np.testing.assert_allclose(y.array, np.float32([[3, -4]]) / 12.5**0.5, 1e-3)
