"""The four kinds of graph that an IR most often has to be rebuilt for."""

import numpy as np

import moco_nb as mn
from moco_nb.canonical import interpreter
from moco_nb.ir.dims import plain_shape
from moco_nb.ir.verifier import verify_graph
from tests.support import assert_close, sample


def test_nchw_residual_block():
    b = mn.Builder()
    x = b.input("x", "float32", [2, 3, 5, 7])
    weights = np.zeros((3, 3, 3, 3), "float32")
    weights[:, :, 1, 1] = 2 * np.eye(3)
    y = b.conv(x, b.const(weights), padding="same", channels_last=False)
    graph = b.graph({"y": b.relu(b.add(x, y))})
    verify_graph(graph)
    assert graph.outputs[0].shape == (2, 3, 5, 7)
    data = sample(x.shape)
    assert_close(interpreter.run(graph, [data]), [np.maximum(3 * data, 0)])


def test_open_sequence_length_survives_shape_arithmetic():
    b = mn.Builder()
    x = b.input("x", "float32", ["batch", "length", 12])
    batch, length, _ = b.dims(x)
    heads = b.reshape(x, [batch, length, 3, -1])
    rows = b.reshape(heads, [-1, 4])
    joined = b.concat([x, x], 1)
    assert plain_shape(heads.shape) == ("batch", "length", 3, 4)
    assert plain_shape(rows.shape) == ("3*batch*length", 4)
    assert plain_shape(joined.shape) == ("batch", "2*length", 12)
    assert interpreter.run(b.graph(rows), [sample([2, 5, 12])])[0].shape == (30, 4)


def test_while_region_captures_outer_values_and_opens_growing_sizes():
    b = mn.Builder()
    x, count = b.input("x", "float32", [1, 2]), b.input("count", "int32", [])
    _, rows = b.while_loop(
        lambda b, i, rows: b.less(i, count),
        lambda b, i, rows: [b.add(i, 1), b.concat([rows, b.mul(x, b.cast(i, "float32"))], 0)],
        [b.const(2), x],
    )
    graph = mn.infer(b.graph({"rows": rows}))
    verify_graph(graph)
    assert plain_shape(graph.outputs[0].shape) == (None, 2)
    got = interpreter.run(graph, [np.array([[1, -2]], "float32"), np.array(4, "int32")])
    assert got[0].tolist() == [[1, -2], [2, -4], [3, -6]]


def test_per_channel_quantization_follows_a_transpose():
    b = mn.Builder()
    per_channel = mn.Quantization((0.5, 2.0), (0, 1), axis=0)
    moved = b.transpose(b.input("q", mn.TensorType("int8", [2, 3], per_channel)), (1, 0))
    assert moved.type.quantization.axis == 1
    got = interpreter.run(b.graph(b.dequantize(moved)), [np.array([[1, 2, 3], [4, 5, 6]], "int8")])
    assert got[0].tolist() == [[0.5, 6], [1, 8], [1.5, 10]]
