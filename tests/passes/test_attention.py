"""Attention as exporters write it: with a NaN guard, repeated heads and split scales."""

import math

import numpy as np
import pytest

import moco_nb as mn
from moco_nb import ops
from tests.passes.support import graph_of, reasons
from tests.support import RUN, assert_close, assert_converts, op_names, partitions, sample

TARGETS = pytest.mark.parametrize("to", ["tflite", "onnx"])
LOWEST = float(np.finfo("float32").min)
QUERY, KEY = [2, 3, 4, 8], [2, 3, 5, 8]
SEEN = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [1, 1, 1, 1, 1], [0, 0, 0, 0, 1]], bool)


def guarded(mask=None, dtype="float32", layers=1):
    """`mask(b)` gives the additive mask, from inputs of its own."""
    b = mn.Builder()
    query, key, value = (b.input(n, dtype, s) for n, s in zip("qkv", (QUERY, KEY, KEY)))
    added = mask and mask(b)
    for _ in range(layers):
        scores = b.matmul(query, key, transpose_y=True)
        weights = b.softmax(b.add(scores, added) if mask else scores)
        query = b.matmul(b.where(b.is_nan(weights), 0, weights), value)
    return b.graph(query)


def operands():
    return [sample(shape, low=-1, high=1, seed=i) for i, shape in enumerate((QUERY, KEY, KEY))]


def chosen(*numbers):
    return lambda b: b.where(b.input("seen", "bool", [4, 5]), *map(b.const, numbers))


@TARGETS
@pytest.mark.parametrize(
    ("mask", "feeds"),
    [
        (None, []),
        (chosen(0.0, LOWEST), [SEEN]),
        (chosen(0.0, -math.inf), [SEEN]),
        (chosen(-math.inf, 0.0), [~SEEN]),
        (lambda b: b.const(np.where(SEEN, 0, -np.inf).astype("float32")), []),
    ],
    ids=["none", "finite", "infinite", "inverted", "constant"],
)
def test_no_guard_is_left_between_the_layers(to, mask, feeds):
    result = assert_converts(guarded(mask, layers=3), to, operands() + feeds)
    assert ops.IsNan not in result.stages["simplified"].ops
    if to == "tflite":
        assert partitions(bytes(result))[0] == 1


@TARGETS
@pytest.mark.parametrize("spoiler", [-np.inf, np.inf, np.nan])
def test_a_row_that_any_mask_spoils_gives_zeros(to, spoiler):
    graph = guarded(lambda b: b.input("mask", "float32", [4, 5]))
    mask = np.where(SEEN, sample([4, 5]), -np.inf).astype("float32")
    mask[1, 2] = spoiler
    result = assert_converts(graph, to, [*operands(), mask])
    (got,) = RUN[to](bytes(result), [*operands(), mask])
    assert not got[:, :, 1].any()
    assert got[:, :, [0, 2, 3]].all()
    assert ops.IsNan not in result.stages["simplified"].ops


def test_the_guard_stays_where_two_masks_can_overflow():
    def twice(b, query, key, mask):
        hidden = b.where(b.less(mask, 0), LOWEST, b.const(0.0))
        weights = b.softmax(b.add(b.add(b.matmul(query, key, transpose_y=True), hidden), hidden))
        return b.where(b.is_nan(weights), 0, weights)

    result = mn.convert(graph_of(twice, QUERY, KEY, [4, 5]), "onnx")
    assert "IsNaN" in op_names(result.graph)
    assert "its softmax may be NaN for other reasons than one mask" in reasons(result)


def test_the_guard_stays_after_a_softmax_of_an_input():
    def alone(b, x):
        return b.where(b.is_nan(weights := b.softmax(x)), 0, weights)

    feed = np.array([[0, 1, 2], [-np.inf] * 3], "float32")
    assert_converts(graph_of(alone, [2, 3]), "onnx", [feed])


def as_pytorch(b, x):
    batch, groups, length, size = b.dims(x)
    copies = b.broadcast_to(b.unsqueeze(x, [2]), [batch, groups, 3, length, size])
    return b.reshape(copies, [batch, groups * 3, length, size])


def as_keras(b, x):
    x = b.transpose(x, (0, 2, 1, 3))
    batch, length, groups, size = b.dims(x)
    copies = b.tile(b.unsqueeze(x, [3]), [1, 1, 1, 3, 1])
    return b.transpose(b.reshape(copies, [batch, length, groups * 3, size]), (0, 2, 1, 3))


def in_turn(b, x):
    """Heads 0, 2 and 4 share a key, so no rewrite for adjacent heads may apply."""
    batch, groups, length, size = b.dims(x)
    copies = b.broadcast_to(b.unsqueeze(x, [1]), [batch, 3, groups, length, size])
    return b.reshape(copies, [batch, groups * 3, length, size])


@TARGETS
@pytest.mark.parametrize("repeat", [as_pytorch, as_keras, in_turn])
@pytest.mark.parametrize(("batch", "length"), [(2, 5), (1, 5), (2, "t"), ("n", "t")])
def test_shared_heads_are_not_copied(to, repeat, batch, length):
    def attention(b, query, key, value):
        keys = b.mul(b.transpose(repeat(b, key), (0, 1, 3, 2)), 0.5)
        return b.matmul(b.softmax(b.matmul(b.mul(query, 0.5), keys)), repeat(b, value))

    cache = [batch, 2, length, 8]
    result = assert_converts(graph_of(attention, [batch, 6, 4, 8], cache, cache), to)
    left = result.stages["simplified"].ops
    assert left.isdisjoint([ops.BroadcastTo, ops.Tile]) == (repeat is not in_turn)


@TARGETS
def test_a_cache_of_keys_is_not_scaled(to):
    def scores(b, query, key):
        return b.matmul(b.mul(query, 0.35), b.mul(key, 0.35), transpose_y=True)

    graph = assert_converts(graph_of(scores, QUERY, KEY), to).stages["simplified"]
    assert op_names(graph) == ["Mul", "MatMul"]
    assert graph.nodes[1].inputs[1] is graph.inputs[1]


@TARGETS
def test_dynamic_sizes_come_from_the_inputs_and_a_swap_needs_no_reshape(to):
    def swapped(b, past, new):
        keys = b.relu(b.concat([past, new], 2))
        batch, heads, length, size = b.dims(keys)
        stack = b.transpose(b.reshape(keys, [-1, length, size]), (0, 2, 1))
        return [b.reshape(stack, [batch, heads, size, length]), b.fill([length * batch], 1.0)]

    graph = graph_of(swapped, ["n", 2, "past", 4], ["n", 2, "new", 4])
    feeds = [sample([2, 2, 5, 4]), sample([2, 2, 3, 4], seed=1)]
    simplified = assert_converts(graph, to, feeds).stages["simplified"]
    measured = {node.inputs[0] for node in simplified.nodes if node.op is ops.ShapeOf}
    assert measured <= set(simplified.inputs)
    assert not any(n.op is ops.Reshape and n.output.dtype == "float32" for n in simplified.nodes)


@pytest.mark.parametrize("approximate", [False, True])
def test_gelu_is_found_with_constants_of_float16(approximate):
    b = mn.Builder()
    x = b.input("x", "float16", [4, 16])
    if approximate:
        curve = b.tanh(b.mul(b.add(x, b.mul(b.pow(x, 3), 0.044715)), math.sqrt(2 / math.pi)))
    else:
        curve = b.erf(b.div(x, math.sqrt(2)))
    graph = b.graph(b.mul(b.mul(x, b.add(curve, 1)), 0.5))
    result, feed = mn.convert(graph), sample([4, 16], "float16")
    assert op_names(result.graph) == ["CAST", "GELU", "CAST"]
    exact = feed / 2.0 * (1 + np.vectorize(math.erf)(feed / math.sqrt(2)))
    assert_close(RUN["tflite"](bytes(result), [feed]), [exact], 1e-3)


def test_a_float16_table_is_not_cast_on_each_run():
    b = mn.Builder()
    table = b.const(sample([40_000, 32], "float16"))
    graph = b.graph(b.cast(b.gather(table, b.input("ids", "int32", ["n"])), "float32"))
    result = assert_converts(graph, "tflite", [np.array([0, 39_999, 7], "int32")])
    assert op_names(result.graph) == ["DEQUANTIZE", "GATHER"]
    assert result.nbytes < 1.01 * table.const.nbytes
