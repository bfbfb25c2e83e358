"""Each row: a graph, its input's shape, and the ops that the passes must leave."""

import math

import numpy as np
import pytest

from moco_nb import Quantization, TensorType, Unsupported, convert, ops
from tests.passes.support import graph_of, optimised, weights
from tests.support import assert_converts, op_names, sample

IMAGE, ROWS = [2, 7, 6, 3], [2, 5, 4]


def conv(b, x, channels=4, **attrs):
    return b.conv(x, weights(b, channels, 3, 3, x.shape[-1]), **attrs)


def batch_norm(b, x, low=0.5):
    n = x.shape[-1]
    positive = weights(b, n, low=0.5, high=2)
    return b.batch_norm(x, weights(b, n, low=low), weights(b, n), positive, positive, 1e-3)


def used_twice(b, x):
    y = conv(b, x)
    return [b.mul(y, weights(b, 4)), y]


def dilated(b, x):
    blocks = b.space_to_batch(x, [2, 2], b.const([[2, 3], [2, 2]]))
    return b.batch_to_space(conv(b, blocks), [2, 2], b.const([[0, 1], [0, 0]]))


def dilated_1d(b, x):
    blocks = b.unsqueeze(b.space_to_batch(x, [2], b.const([[4, 1]])), [1])
    y = b.squeeze(b.conv(blocks, weights(b, 3, 1, 3, 4)), [1])
    return b.batch_to_space(y, [2], b.const([[0, 1]]))


def mean(b, x):
    return b.reduce_mean(x, [-1], True)


def torch_layer_norm(b, x):
    centred = b.sub(x, mean(b, x))
    y = b.div(centred, b.sqrt(b.add(mean(b, b.pow(centred, 2)), 1e-5)))
    return b.add(b.mul(y, weights(b, 4)), weights(b, 4))


def tf_layer_norm(b, x):
    spread = b.rsqrt(b.add(mean(b, b.squared_difference(x, mean(b, x))), 1e-3))
    factor = b.mul(spread, weights(b, 4))
    return b.add(b.mul(x, factor), b.sub(weights(b, 4), b.mul(mean(b, x), factor)))


def keras_layer_norm(b, x):
    centred = b.sub(x, mean(b, x))
    variance = b.maximum(b.sub(mean(b, b.square(centred)), b.square(mean(b, centred))), 0)
    factor = b.mul(b.rsqrt(b.add(variance, 1e-3)), weights(b, 4))
    return b.add(b.mul(b.sub(x, mean(b, x)), factor), weights(b, 4))


def mixed_axes_norm(b, x):
    centred = b.sub(x, mean(b, x))
    return b.mul(centred, b.rsqrt(b.add(b.reduce_mean(b.square(centred), [1], True), 1e-3)))


def tanh_gelu(b, x):
    inner = b.mul(b.add(x, b.mul(b.pow(x, 3), 0.044715)), math.sqrt(2 / math.pi))
    return b.mul(b.mul(x, 0.5), b.add(b.tanh(inner), 1))


def erf_gelu(b, x, root=2**0.5):
    return b.mul(b.mul(x, b.add(b.erf(b.div(x, root)), 1)), 0.5)


def softmax(b, x):
    powers = b.exp(b.sub(x, b.reduce_max(x, [-1], True)))
    return b.div(powers, b.reduce_sum(powers, [-1], True))


def attention_scores(b, x):
    queries = b.transpose(b.reshape(b.matmul(x, weights(b, 4, 6)), [2, 5, 2, 3]), (0, 2, 1, 3))
    return b.mul(b.matmul(queries, weights(b, 2, 3, 5)), 0.25)


def tensordot(b, x):
    y = b.matmul(b.reshape(x, [10, 4]), weights(b, 4, 3))
    return b.add(b.reshape(y, [2, 5, 3]), weights(b, 3))


def quantised_matrix(b, x):
    scales = Quantization((0.1, 0.2, 0.3), (0, 0, 0), axis=1)
    return b.matmul(x, b.dequantize(b.const(sample([4, 3], "int8")), scales))


def open_reshape(b, x):
    y = b.matmul(x, weights(b, 4, 6))
    return b.add(b.reshape(y, [*b.dims(y)[:2], 2, 3]), weights(b, 2, 3))


def dropout(b, x, keep):
    draw = b.clip(b.refused("it is random", TensorType("float32", [])), 0, 1 - 2**-23)
    return b.tanh(b.mul(x, b.floor(b.add(keep, b.broadcast_to(draw, b.shape(x))))))


def test_dropout_goes_only_when_it_keeps_everything():
    assert op_names(convert(graph_of(lambda b, x: dropout(b, x, 1), ["n", 3])).graph) == ["TANH"]
    with pytest.raises(Unsupported, match="it is random"):
        convert(graph_of(lambda b, x: dropout(b, x, 0.9), ["n", 3]))


def pointwise(b, x, channels, **attrs):
    return b.conv(x, weights(b, channels, 1, 1, x.shape[-1]), weights(b, channels), **attrs)


def downsampling_block(b, x, is_output=False):
    y = b.relu(b.add(x, pointwise(b, b.relu(conv(b, x, padding="same")), 3)))
    return [
        pointwise(b, y, 4, strides=[2, 2]),
        pointwise(b, y, 5, strides=[2, 2]),
        *[y] * is_output,
    ]


CASES = {
    "duplicate chains": (
        lambda b, x: b.add(b.sin(b.exp(b.tanh(x))), b.sin(b.exp(b.tanh(x)))),
        ROWS, "Tanh Exp Sin Add"),
    "pool first": (
        lambda b, x: b.avg_pool(pointwise(b, x, 4), [3, 3], strides=[2, 2], padding="same"),
        IMAGE, "AvgPool Conv"),
    "pool last": (
        lambda b, x: pointwise(b, b.avg_pool(x, [3, 3], padding="same"), 1), IMAGE, "Conv AvgPool"),
    "unread pixels": (
        downsampling_block, [2, 7, 5, 3], "Conv Relu Conv MaxPool Add Relu Conv Conv"),
    "pixels that an output reads": (
        lambda b, x: downsampling_block(b, x, True), IMAGE, "Conv Relu Conv Add Relu Conv Conv"),
    "two projections": (
        lambda b, x: b.add(pointwise(b, x, 6), pointwise(b, b.tanh(x), 6)),
        IMAGE, "Tanh Concat Conv"),
    "idle broadcast": (
        lambda b, x: b.mul(x, b.broadcast_to(mean(b, x), ROWS)), ROWS, "ReduceMean Mul"),
    "late broadcast": (lambda b, x: b.exp(b.broadcast_to(x, [3, *ROWS])), ROWS, "Exp BroadcastTo"),
    "part of a concat": (lambda b, x: b.slice_axis(b.concat([x, b.exp(x)], 1), 1, -5), ROWS, "Exp"),
    "across a concat": (
        lambda b, x: b.slice_axis(b.concat([x, b.exp(x)], 1), 1, 1, 6), ROWS, "Exp Concat Slice"),
    "constants": (lambda b, x: b.add(x, b.exp(weights(b, 4))), ROWS, "Add"),
    "neutral": (lambda b, x: b.tanh(b.add(b.mul(b.identity(x), 1), 0)), ROWS, "Tanh"),
    "widening zeros": (lambda b, x: b.add(x, np.zeros([3, 1, 1, 1])), ROWS, "Add"),
    "zero minus x": (lambda b, x: b.sub(0, x), ROWS, "Sub"),
    "reversing slice": (lambda b, x: b.slice_axis(x, 1, -1, -99, -1), ROWS, "Slice"),
    "narrowing cast": (lambda b, x: b.cast(b.cast(x, "int32"), "float32"), ROWS, "Cast Cast"),
    "duplicates": (lambda b, x: b.add(b.mul(x, 3), b.mul(x, 3)), ROWS, "Mul Add"),
    "not duplicates": (lambda b, x: b.add(b.mul(x, 3), b.mul(x, 4)), ROWS, "Mul Mul Add"),
    "batch norm": (lambda b, x: b.relu(batch_norm(b, conv(b, x))), IMAGE, "Conv Relu"),
    "deconv": (lambda b, x: batch_norm(b, conv(b, x, transposed=True)), IMAGE, "TransposedConv"),
    "used twice": (used_twice, IMAGE, "Conv Mul"),
    "spatial scale": (lambda b, x: b.mul(conv(b, x), weights(b, 4, 1)), IMAGE, "Conv Mul"),
    "scaled input": (lambda b, x: conv(b, b.div(x, [2, 3, 4]), padding="same"), IMAGE, "Conv"),
    "shifted input": (lambda b, x: conv(b, b.add(x, 2), padding="same"), IMAGE, "Add Conv"),
    "widening scale": (
        lambda b, x: b.matmul(b.mul(x, weights(b, 4)), weights(b, 4, 2)), [3, 1], "Mul Dense"),
    "pre-activation": (lambda b, x: conv(b, b.relu(batch_norm(b, x))), IMAGE, "Add Relu Conv"),
    "negative pre-activation": (
        lambda b, x: conv(b, b.relu(b.add(b.mul(x, [1, -2, 3]), 1))), IMAGE, "Mul Add Relu Conv"),
    "pixel shuffle bias": (
        lambda b, x: b.add(b.depth_to_space(conv(b, x, 8), 2), weights(b, 2)),
        IMAGE, "Conv DepthToSpace"),
    "padding": (
        lambda b, x: conv(b, b.pad(x, [(0, 0), (0, 1), (2, 1), (0, 0)]), strides=[2, 1]),
        IMAGE, "Conv"),
    "padding with ones": (
        lambda b, x: conv(b, b.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], 1)), IMAGE, "Pad Conv"),
    "cropped deconv": (
        lambda b, x: b.slice_axis(conv(b, x, transposed=True, strides=[2, 2]), 1, 1, -2),
        IMAGE, "TransposedConv"),
    "dilation": (dilated, IMAGE, "Conv"),
    "dilation in 1-D": (dilated_1d, ROWS, "Unsqueeze Conv Squeeze"),
    "reshapes": (lambda b, x: b.reshape(b.unsqueeze(x, [0]), [8, 5]), ROWS, "Reshape"),
    "kept axes": (lambda b, x: b.reshape(b.reduce_max(x, [1]), [2, 1, 4]), ROWS, "ReduceMax"),
    "transposes": (
        lambda b, x: b.transpose(b.transpose(x, (1, 2, 0)), (0, 2, 1)), ROWS, "Transpose"),
    "concats": (lambda b, x: b.concat([b.concat([x, x], 1), x], 1), ROWS, "Concat"),
    "crossed concats": (lambda b, x: b.concat([b.concat([x, x], 1)] * 2, 0), ROWS, "Concat Concat"),
    "tensordot": (tensordot, ROWS, "Dense"),
    "attention scale": (attention_scores, ROWS, "Dense Reshape Transpose MatMul"),
    "quantised matrix": (quantised_matrix, ROWS, "Dequantize Dense"),
    "open reshape": (open_reshape, ["n", "t", 4], "Shape Gather Concat Dense Reshape"),
    "rsqrt": (lambda b, x: b.div(1, b.sqrt(b.abs(x))), ROWS, "Abs Rsqrt"),
    "squared difference": (lambda b, x: b.pow(b.sub(x, 2), 2), ROWS, "SquaredDifference"),
    "relu6": (lambda b, x: b.minimum(b.maximum(x, 0), 2), ROWS, "Clip"),
    "leaky relu": (lambda b, x: b.maximum(b.mul(x, 0.1), x), ROWS, "LeakyRelu"),
    "steep maximum": (lambda b, x: b.maximum(b.mul(x, 2), x), ROWS, "Mul Maximum"),
    "prelu": (
        lambda b, x: b.add(b.relu(x), b.mul(b.mul(weights(b, 4), b.sub(x, b.abs(x))), 0.5)),
        ROWS, "PRelu"),
    "keras prelu": (
        lambda b, x: b.add(b.relu(x), b.mul(weights(b, 4), b.relu(b.neg(x)))), ROWS, "PRelu"),
    "hard swish": (
        lambda b, x: b.mul(x, b.div(b.clip(b.add(x, 3), 0, 6), 6)), ROWS, "HardSwish"),
    "gelu": (erf_gelu, ROWS, "Gelu"),
    "nearly gelu": (lambda b, x: erf_gelu(b, x, 1.42), ROWS, "Div Erf Add Mul Mul"),
    "erfc gelu": (
        lambda b, x: b.mul(b.mul(0.5, x), b.erfc(b.mul(b.neg(x), 0.5**0.5))), ROWS, "Gelu"),
    "tanh gelu": (tanh_gelu, ROWS, "Gelu"),
    "torch layer norm": (torch_layer_norm, ROWS, "LayerNorm"),
    "tf layer norm": (tf_layer_norm, ROWS, "LayerNorm"),
    "keras layer norm": (keras_layer_norm, ROWS, "LayerNorm"),
    "mixed axes": (mixed_axes_norm, ROWS, "ReduceMean Sub Square ReduceMean Add Rsqrt Mul"),
    "softmax": (softmax, ROWS, "Softmax"),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_ops_left(name):
    function, shape, left = CASES[name]
    assert op_names(optimised(graph_of(function, shape))) == left.split()


@pytest.mark.parametrize("to", ["tflite", "onnx"])
@pytest.mark.parametrize("name", CASES)
def test_real_runtimes_agree(name, to):
    function, shape, _ = CASES[name]
    assert_converts(graph_of(function, shape), to)


def scaled_by_rms(b, x):
    return b.mul(weights(b, 4), b.div(x, b.sqrt(b.add(mean(b, b.pow(x, 2)), 1e-5))))


RMS_CASES = {
    "divided": (scaled_by_rms, ["RMSNorm"]),
    "multiplied": (lambda b, x: b.mul(b.rsqrt(b.add(mean(b, b.mul(x, x)), 1e-6)), x), ["RMSNorm"]),
    "centred": (torch_layer_norm, ["LayerNorm"]),
    "of another tensor": (
        lambda b, x: b.mul(x, b.rsqrt(b.add(mean(b, b.square(b.tanh(x))), 1e-6))),
        ["Tanh", "Square", "ReduceMean", "Add", "Rsqrt", "Mul"],
    ),
}


@pytest.mark.parametrize("name", RMS_CASES)
def test_rms_norm_is_found_for_a_target_that_keeps_it(name):
    function, left = RMS_CASES[name]
    assert op_names(optimised(graph_of(function, ROWS), kept_whole=[ops.RMSNorm])) == left


def test_composites_that_the_target_lacks_are_optimised_in_parts():
    def function(b, x):
        return b.dense(b.rms_norm(x, weights(b, 4), [-1], 1e-5), weights(b, 3, 4))

    left = op_names(optimised(graph_of(function, ROWS)))
    assert left == ["Square", "ReduceMean", "Add", "Rsqrt", "Mul", "Dense"]
