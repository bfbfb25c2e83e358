"""The forms that keep a model inside XNNPACK, and away from its slow kernels."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import moco_nb as mn
from moco_nb.canonical import END
from moco_nb.targets.xnnpack.depthwise import centred_parts
from tests.passes.support import graph_of, weights
from tests.quantize.networks import between, float_kernels, network, quantized, snr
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


LARGE_IMAGE = [2, 21, 20, 12]
PADS = [(0, 0), (1, 3), (2, 0), (0, 0)]
CLIFFS = {
    "depth multiplier": (
        lambda b, x: b.conv(x, weights(b, 24, 3, 3, 1), groups=12),
        {"CONCATENATION": 1},
    ),
    "large pool": (
        lambda b, x: b.max_pool(x, (9, 7), strides=(1, 1), padding="same"),
        {"MAX_POOL_2D": 2},
    ),
    "narrow pad": (lambda b, x: b.pad(x, PADS), {"RESHAPE": 2, "PAD": 1}),
    "reflection": (lambda b, x: b.pad(x, PADS, mode="reflect"), {"MIRROR_PAD": 0}),
    "symmetry": (lambda b, x: b.pad(x, PADS, mode="symmetric"), {"MIRROR_PAD": 0}),
    "softplus": (lambda b, x: b.softplus(x * 10.0), {"SELECT_V2": 0}),
}


@pytest.mark.parametrize("name", CLIFFS)
@pytest.mark.parametrize("batch", [2, "n"])
def test_a_slow_kernel_gives_way_to_an_exact_faster_form(name, batch):
    body, counts = CLIFFS[name]
    graph = graph_of(
        lambda b, x: body(b, b.conv(x, weights(b, 12, 1, 1, 12))), [batch, *LARGE_IMAGE[1:]]
    )
    result = assert_converts(graph, "tflite")
    assert {name: op_names(result.graph).count(name) for name in counts} == counts
    assert partitions(bytes(result)) == (1, [])


@pytest.mark.parametrize("padding", ["same", [(3, 3), (3, 3)], [(0, 0), (0, 0)]], ids=str)
@pytest.mark.parametrize("width", [40, 41])
@pytest.mark.parametrize("mode", ["dynamic", "int8"])
def test_the_stride_of_a_quantised_stem_becomes_channels(mode, width, padding):
    graph = network(
        lambda b, x: b.layer(x, 16, (7, 7), 1, padding, strides=(2, 2)), [2, 37, width, 3]
    )
    result = quantized(graph, mode)
    (layer,) = [node for node in result.graph.nodes if node.op.name == "CONV_2D"]
    assert layer.inputs[1].shape == (16, 7, 4, 6) and snr(result, graph) > 33


def test_large_attention_takes_a_few_heads_at_a_time():
    def attend(b, q, k, v, mask):
        return b.matmul(b.softmax(b.matmul(q, k, transpose_y=True) + mask), v)

    shapes = [1, 6, 610, 8], [1, 6, 600, 8], [1, 6, 600, 4], [1, 1, 610, 600]
    result = assert_converts(graph_of(attend, *shapes), "tflite")
    assert op_names(result.graph).count("SOFTMAX") == 6
    assert partitions(bytes(result)) == (1, [])


@pytest.mark.parametrize("fill", [-np.inf, np.finfo("float32").min, -3.0])
def test_a_mask_is_added_to_the_scores_and_not_selected_from_them(fill):
    def attend(b, q, k):
        is_seen = b.logical_or(b.greater(b.reduce_max(k, [0, 2]), 1.0), b.const(np.arange(7) < 1))
        return b.softmax(b.where(is_seen, b.matmul(q, k, transpose_y=True), float(fill)))

    result = assert_converts(graph_of(attend, [2, 5, 4], [2, 7, 4]), "tflite")
    selected = [node.output.shape for node in result.graph.nodes if "SELECT" in node.op.name]
    assert set(selected) == {(7,)}


def test_a_selection_that_hides_nan_stays():
    def body(b, x):
        roots = b.matmul(b.sqrt(x), weights(b, 3, 5))
        return b.where(b.greater(b.reduce_min(x, [1], True), 0.0), roots, 0.0)

    assert_converts(graph_of(body, [2, 3]), "tflite", [np.float32([[1, 2, 3], [1, -2, 3]])])


def test_dynamic_makes_hybrid_kernels_only_where_they_pay():
    def body(b, x):
        x = b.layer(b.layer(b.layer(x, 128), 128, groups=128), 128, (1, 1))
        return b.layer(x, 16, (1, 1))

    graph = network(body, [1, 12, 12, 4])
    result = quantized(graph, "dynamic")
    stored = [node.inputs[1] for node in result.graph.nodes if "CONV" in node.op.name]
    assert [value.dtype for value in stored] == ["int8", "float32", "int8", "float32"]
    assert {result.graph.producers[value].inputs[0].dtype for value in stored[1::2]} == {"float16"}
    assert snr(result, graph) > 33 and partitions(bytes(result)) == (1, [])


@pytest.mark.parametrize(("io_dtype", "in_float"), [(None, ["HARD_SWISH"]), ("int8", [])])
def test_a_slow_integer_kernel_is_kept_only_in_a_wholly_integer_file(io_dtype, in_float):
    graph = network(between(lambda b, x: b.hard_swish(x)), [1, 24, 24, 4])
    assert float_kernels(quantized(graph, io_dtype=io_dtype)) == in_float


def test_a_pool_of_one_pixel_becomes_the_stride_of_the_next_layer():
    def body(b, x):
        return b.conv(b.max_pool(x, (1, 1), strides=(2, 3)), weights(b, 4, 1, 1, 12))

    assert op_names(assert_converts(graph_of(body, IMAGE), "tflite").graph) == ["CONV_2D"]


def test_a_norm_with_ones_and_zeros_costs_what_one_without_does():
    def neutral(b, x):
        return b.layer_norm(x, b.fill([12], 1, "float32"), b.fill([12], 0, "float32"), [-1], 1e-5)

    bare = mn.convert(graph_of(lambda b, x: b.layer_norm(x, None, None, [-1], 1e-5), IMAGE))
    result = assert_converts(graph_of(neutral, IMAGE), "tflite")
    assert op_names(result.graph) == op_names(bare.graph)


@pytest.mark.parametrize("groups", [17, 1088])
def test_a_wide_dynamic_layer_with_groups_stays_inside(groups):
    graph = network(lambda b, x: b.layer(x, 1088, groups=groups), [1, 3, 3, 1088])
    result = quantized(graph, "dynamic")
    assert partitions(bytes(result)) == (1, []) and snr(result, graph, 1) > 35
