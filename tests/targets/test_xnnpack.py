"""The forms that keep a model inside XNNPACK, and away from its slow kernels."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import moco_nb as mn
from moco_nb.canonical import END
from moco_nb.targets.xnnpack.depthwise import centred_parts
from tests.passes.support import graph_of, weights
from tests.support import assert_converts, op_names, partitions

IMAGE = [2, 11, 10, 12]


def depthwise(kernel, **geometry):
    return lambda b, x: b.relu(
        b.conv(x, weights(b, 12, *kernel, 1), weights(b, 12), groups=12, **geometry)
    )


def taps_of(result):
    layers = [node for node in result.graph.nodes if node.op.name == "DEPTHWISE_CONV_2D"]
    return [node.inputs[1].shape[1] * node.inputs[1].shape[2] for node in layers]


@given(st.sampled_from([9, 25]), st.integers(1, 33), st.integers(1, 33))
@settings(max_examples=60, derandomize=True, deadline=None)
def test_the_parts_of_a_kernel_have_each_tap_once_and_share_its_centre(most, rows, columns):
    counts = np.zeros((rows, columns), int)
    for down, across in centred_parts(most, range(rows), range(columns)):
        counts[np.ix_(down, across)] += 1
        assert len(down) * len(across) <= most
        assert (down[0] + down[-1], across[0] + across[-1]) == (rows - 1, columns - 1)
    assert (counts == 1).all()


@pytest.mark.parametrize("kernel", [(7, 7), (9, 9), (6, 5), (1, 31), (13, 3)])
@pytest.mark.parametrize(
    "geometry",
    [
        {"padding": "same"},
        {"padding": "same", "strides": (2, 2)},
        {"padding": "same", "dilations": (2, 1)},
        {"padding": [(12, 0), (30, 1)], "strides": (3, 1)},
    ],
    ids=str,
)
@pytest.mark.parametrize("shape", [IMAGE, ["n", 8, 9, 12]], ids=str)
def test_a_large_depthwise_kernel_is_split(kernel, geometry, shape):
    result = assert_converts(graph_of(depthwise(kernel, **geometry), shape), "tflite")
    assert max(taps_of(result)) <= 25
    assert sum(taps_of(result)) == kernel[0] * kernel[1]
    assert partitions(bytes(result)) == (1, [])


@pytest.mark.parametrize("strides", [(1, 1), (2, 2)])
@pytest.mark.parametrize("size", [1, 2, 7, 8])
def test_a_split_kernel_is_right_at_dynamic_sizes(strides, size):
    graph = graph_of(depthwise((7, 7), padding="same", strides=strides), [1, "h", "w", 12])
    feed = np.random.default_rng(0).normal(size=(1, size, size + 3, 12)).astype("float32")
    assert len(taps_of(assert_converts(graph, "tflite", [feed]))) == 3


def test_a_split_kernel_with_same_padding_copies_nothing():
    result = mn.convert(graph_of(depthwise((7, 7), padding="same"), IMAGE))
    assert set(op_names(result.graph)) == {"DEPTHWISE_CONV_2D", "ADD"}


@pytest.mark.parametrize("keywords", [{"device": "gpu"}, {"skip_passes": "tune_for_xnnpack"}])
def test_other_runtimes_keep_the_kernel_whole(keywords):
    graph = graph_of(depthwise((7, 7), padding="same"), IMAGE)
    assert taps_of(mn.convert(graph, **keywords)) == [49]


MOVES = {
    "concat of 6": lambda b, x: b.concat([x, b.relu(x), x, b.neg(x), b.abs(x), x], 3),
    "concat of 23": lambda b, x: b.concat([b.add(x, float(n)) for n in range(23)], 1),
    "uneven split": lambda b, x: b.concat(b.split(x, 3, [5, 7])[::-1], 3),
    "split in 6": lambda b, x: b.concat(b.split(x, 3, 6)[::-2], 3),
    "stack": lambda b, x: b.reduce_max(b.stack([x, b.neg(x)], 1), [1]),
    "unstack": lambda b, x: b.stack([b.mul(*b.unstack(b.slice_axis(x, 1, 0, 2), 1))], 1),
    "pool of a pixel": lambda b, x: b.max_pool(x, (1, 1), strides=(2, 2)),
    "average of a pixel": lambda b, x: b.avg_pool(x, (1, 1), strides=(3, 2), padding="same"),
    "odd rows": lambda b, x: b.slice(x, [0, 1, 0, 0], [END] * 4, [1, 2, 1, 1]),
    "steps and crops": lambda b, x: b.slice(x, [0, 2, -7, 3], [END, -1, END, 9], [1, 4, 3, 1]),
    "last of three": lambda b, x: b.slice(x, [0, 10, 9, 0], [END] * 4, [1, 3, 2, 1]),
    "one row": lambda b, x: b.unsqueeze(b.gather(x, 3, 1), [1]),
    "some rows": lambda b, x: b.gather(x, [3, 4, 5], 1),
    "tile": lambda b, x: b.tile(x, [1, 2, 1, 7]),
    "log softmax": lambda b, x: b.log_softmax(x),
}


@pytest.mark.parametrize("name", MOVES)
@pytest.mark.parametrize("batch", [2, "n"])
def test_a_move_between_layers_stays_inside(name, batch):
    def between(b, x):
        moved = MOVES[name](b, b.conv(x, weights(b, 12, 1, 1, 12)))
        return b.conv(b.tanh(moved), weights(b, 4, 1, 1, moved.shape[-1]))

    result = assert_converts(graph_of(between, [batch, *IMAGE[1:]]), "tflite")
    assert partitions(bytes(result)) == (1, [])
