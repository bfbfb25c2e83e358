"""Equal sizes everywhere, so that a mistaken axis leaves every shape valid."""

import pytest

from moco_nb.canonical import interpreter
from tests.passes.support import graph_of, optimised, weights
from tests.support import assert_close, assert_converts, op_names, sample

CUBE = [2, 4, 4, 4]


def conv(b, x, channels=4):
    kernel = weights(b, channels, x.shape[1], 3, 3)
    return b.conv(x, kernel, padding="same", channels_last=False)


def busy_block(b, x):
    y = b.prelu(conv(b, b.sub(x, weights(b, 4, 1, 1))), weights(b, 4, 1, 1))
    gate = b.sigmoid(b.reduce_mean(y, [2, 3], True))
    left, right = b.split(b.mul(y, gate), 1, [1, 3])
    y = b.concat([right, b.reverse(left, [2])], 1)
    y = b.slice_axis(b.pad(y, [(0, 0), (0, 0), (1, 0), (0, 0)], mode="reflect"), 2, 0, 4)
    y = b.gather(b.add(y, weights(b, 4)), [3, 1, 0, 2], 1)
    return b.softmax(b.add(conv(b, b.layer_norm(y, None, None, [2, 3], 1e-3)), x), 1)


def classifier(b, x):
    return b.matmul(b.reshape(b.relu(conv(b, x)), [-1, 64]), weights(b, 64, 5))


def channel_shuffle(b, x):
    groups = b.transpose(b.reshape(conv(b, x, 6), [2, 2, 3, 4, 4]), (0, 2, 1, 3, 4))
    return conv(b, b.reshape(groups, [2, 6, 4, 4]))


CASES = {
    "chain": (lambda b, x: conv(b, b.relu(conv(b, x))), 2),
    "busy block": (busy_block, 2),
    "flatten and dense": (classifier, 1),
    "global mean": (lambda b, x: b.reduce_mean(conv(b, x), [2, 3]), 1),
    "labels": (lambda b, x: b.argmax(conv(b, x), 1), 1),
    "detector head": (lambda b, x: b.reshape(b.transpose(conv(b, x), (0, 2, 3, 1)), [2, -1, 2]), 1),
    "channel shuffle": (channel_shuffle, 3),
    "pixel shuffle": (lambda b, x: conv(b, b.depth_to_space(conv(b, x), 2, False)), 2),
}


@pytest.mark.parametrize("name", CASES)
def test_transposes_left(name):
    function, count = CASES[name]
    graph = graph_of(function, CUBE)
    laid_out = optimised(graph)
    transposes = [node for node in laid_out.nodes if node.op.name == "Transpose"]
    assert len(transposes) == count
    assert all(node.note for node in transposes)
    assert_converts(graph, "tflite")


@pytest.mark.parametrize("name", ["chain", "busy block"])
def test_io_layout_leaves_no_transpose_and_can_be_undone(name):
    graph, x = graph_of(CASES[name][0], CUBE), sample(CUBE)
    (want,) = interpreter.run(graph, [x])
    nhwc = optimised(graph, io_layout="nhwc")
    assert "Transpose" not in op_names(nhwc)
    assert_close(interpreter.run(nhwc, [x.transpose(0, 2, 3, 1)]), [want.transpose(0, 2, 3, 1)])
    nchw = optimised(nhwc, channels_last=False, io_layout="nchw")
    assert "Transpose" not in op_names(nchw)
    assert_close(interpreter.run(nchw, [x]), [want])


def test_io_layout_leaves_alone_what_has_it_already():
    graph = optimised(graph_of(CASES["chain"][0], [1, 3, 5, 7]), io_layout="nchw")
    assert (graph.inputs[0].shape, graph.outputs[0].shape) == ((1, 3, 5, 7), (1, 4, 5, 7))


def test_transpose_at_an_input_says_how_to_lose_it():
    first = optimised(graph_of(classifier, CUBE)).nodes[0]
    assert "input 'x0'" in first.note
    assert "io_layout=" in first.note
