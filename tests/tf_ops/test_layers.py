import numpy as np
import pytest
import tensorflow as tf

import moco_nb as mn
from tests.tf_ops.table import Fed, apply, build, check, data, each, fed, row

IMAGE, OPEN, VOLUME = fed(2, 7, 6, 4), fed(-2, -7, -6, 4), fed(1, 5, 4, 6, 2)
SINGLE = fed(1, 7, 6, 4)  # TensorFlow's FusedPadConv2D repeats the first image of a small batch.
KERNEL, ONES = data(3, 2, 4, 6), [1, 1, 1, 1]
SAME = {"strides": [1, 2, 3, 1], "padding": "SAME"}
VALID = {"strides": [1, 2, 1, 1], "padding": "VALID"}
EXPLICIT = VALID | {"padding": "EXPLICIT", "explicit_paddings": [0, 0, 2, 1, 0, 1, 0, 0]}
DILATED = {"strides": ONES, "padding": "SAME", "dilations": [1, 2, 3, 1]}
CUBIC = {"strides": [1, 2, 1, 2, 1], "padding": "SAME"}
STATISTICS = data(4), data(4, high=2), data(4, high=1), data(4, low=0.1)


def deconv(x, weights, sizes, **attrs):
    return apply("Conv2DBackpropInput", sizes, weights, x, **attrs)


def doubling_deconv(x, **attrs):
    n, h, w, _ = tf.unstack(tf.shape(x))
    return deconv(x, KERNEL, tf.stack([n, h * 2, w * 3, 4]), **attrs)


CONVOLUTIONS = [
    *[row("Conv2D", IMAGE, KERNEL, **form) for form in (SAME, VALID, EXPLICIT, DILATED)],
    row("Conv2D", OPEN, KERNEL, **SAME),
    row("Conv2D", IMAGE, fed(3, 2, 2, 6), **SAME),
    row("Conv", fed(2, 2, 5, 6, 4), KERNEL, batch_dims=2, **SAME),
    row("Conv3D", VOLUME, data(2, 3, 2, 2, 3), **CUBIC),
    row("DepthwiseConv2dNative", OPEN, data(3, 2, 4, 2), strides=[1, 2, 2, 1], padding="SAME"),
    row("DepthwiseConv2dNative", IMAGE, fed(3, 2, 4, 1), strides=ONES, padding="VALID"),
    row(deconv, fed(2, 4, 2, 6), KERNEL, [2, 7, 6, 4], **SAME),
    row(deconv, fed(2, 4, 2, 6), KERNEL, [8, 4], **SAME),
    row(deconv, fed(2, 3, 5, 6), KERNEL, [2, 8, 6, 4], **VALID),
    row(deconv, fed(2, 4, 6, 6), KERNEL, [2, 7, 6, 4], **EXPLICIT),
    row(deconv, fed(2, 4, 2, 6), KERNEL, Fed([2, 7, 5, 4]), **SAME, sized=False),
    row(deconv, fed(2, 4, 6, 6), KERNEL, Fed([2, 7, 6, 4]), **EXPLICIT, sized=False),
    row("SparseMatMul", fed(3, 4), fed(2, 4), transpose_b=True),
    row("BatchMatMulV3", *(Fed(x.array * 40, "int8") for x in (IMAGE, fed(4, 3))), Tout="int32"),
    row(doubling_deconv, fed(-2, -3, -2, 6), **SAME),
    row("Conv3DBackpropInputV2", [1, 9, 4, 12, 3], data(3, 2, 2, 3, 2), VOLUME, **CUBIC),
    row(
        "DepthwiseConv2dNativeBackpropInput",
        [2, 13, 12, 2],
        data(3, 2, 2, 2),
        IMAGE,
        strides=[1, 2, 2, 1],
        padding="SAME",
    ),
    row("MatMul", fed(-3, 4), data(2, 4), transpose_b=True),
    row("MatMul", fed(4, 3), fed(4, 2), transpose_a=True),
    row("BatchMatMulV2", fed(2, 1, 4, 3), fed(3, 2, 4), adj_x=True, adj_y=True),
    row("Einsum", (fed(-2, -3, 4), data(4, 2, 5)), equation="abc,cde->abde"),
    row("Einsum", (fed(2, 3, 4), fed(2, 5, 4)), equation="...ij,...kj->...ki"),
    row("Einsum", (fed(3, 3, 2),), equation="iij->j"),
    row("_FusedMatMul", fed(3, 4), data(4, 2), (data(2),), fused_ops=["BiasAdd", "Relu"]),
    row(
        "FusedPadConv2D", SINGLE, [[0, 0], [1, 2], [2, 1], [0, 0]], KERNEL, mode="REFLECT", **VALID
    ),
    row("FusedResizeAndPadConv2D", SINGLE, [9, 8], [[0, 0]] * 4, KERNEL, mode="SYMMETRIC", **VALID),
    row(
        "_FusedConv2D",
        IMAGE,
        data(3, 2, 4, 4),
        STATISTICS,
        (),
        num_args=4,
        fused_ops=["FusedBatchNorm", "Elu"],
        **SAME,
    ),
]


def input_gradient(x, op, *operands, **attrs):
    y = apply(op, x, *operands, **attrs)[0]
    return tf.gradients(y, x, y)


WINDOW = [1, 3, 2, 1]
POOLS = [
    *[row(each("MaxPool AvgPool"), x, ksize=WINDOW, **SAME) for x in (IMAGE, OPEN)],
    row(each("MaxPool AvgPool"), IMAGE, ksize=WINDOW, **VALID),
    row("MaxPool", IMAGE, ksize=WINDOW, **EXPLICIT),
    row("MaxPool", IMAGE, ksize=[1, 1, 1, 2], strides=[1, 1, 1, 2], padding="VALID"),
    row("MaxPoolV2", IMAGE, WINDOW, [1, 2, 2, 1], padding="SAME"),
    row(each("MaxPool3D AvgPool3D"), VOLUME, ksize=[1, 2, 3, 2, 1], **CUBIC),
    row("MaxPoolWithArgmax", Fed(IMAGE.array.round()), ksize=WINDOW, **SAME),
    row("MaxPoolWithArgmax", OPEN, ksize=WINDOW, include_batch_in_index=True, **VALID),
    row("Dilation2D", IMAGE, fed(3, 2, 4), rates=[1, 1, 2, 1], **SAME),
    row("ExtractImagePatches", OPEN, ksizes=WINDOW, rates=[1, 2, 1, 1], **SAME),
    row("ExtractVolumePatches", VOLUME, ksizes=[1, 2, 1, 2, 1], **CUBIC),
    row(
        "ExtractImagePatches",
        fed(1, 6, 9, 2),
        ksizes=[1, 3, 3, 1],
        strides=[1, 3, 3, 1],
        rates=ONES,
        padding="SAME",
    ),
    row(input_gradient, IMAGE, "MaxPool", ksize=WINDOW, **SAME),
    row(input_gradient, IMAGE, "MaxPoolWithArgmax", ksize=WINDOW, **VALID),
    row(input_gradient, IMAGE, "MaxPoolV2", WINDOW, [1, 2, 2, 1], padding="SAME"),
    row(input_gradient, OPEN, "AvgPool", ksize=WINDOW, **SAME),
    row(input_gradient, VOLUME, "AvgPool3D", ksize=[1, 2, 3, 2, 1], **CUBIC),
    row("LRN", IMAGE, depth_radius=1, bias=2.0, alpha=0.3, beta=0.7),
    row("FusedBatchNorm", IMAGE, *STATISTICS, is_training=False, keep=[0, 1, 2]),
    row("FusedBatchNormV3", OPEN, *STATISTICS, exponential_avg_factor=0.3, keep=range(5)),
    row("FusedBatchNormV2", fed(2, 4, 3, 5), *STATISTICS, data_format="NCHW", keep=range(3)),
]

STATE = fed(2, 3), fed(2, 3, seed=1)
LSTM = *STATE, data(7, 12, low=-1, high=1), data(3), data(3, high=2), data(3, high=1), data(12)
CELLS = [
    row("LSTMBlockCell", fed(2, 4), *LSTM, use_peephole=True, cell_clip=0.8, forget_bias=2.0),
    row("LSTMBlockCell", fed(2, 4), *LSTM, cell_clip=-1.0),
    row("BlockLSTM", np.int64(5), fed(5, 2, 4), *LSTM, use_peephole=True, cell_clip=0.8),
    row("BlockLSTMV2", Fed(3, "int64"), fed(-5, 2, 4), *LSTM, keep=[1, 6]),
    row("BlockLSTM", np.int64(5), fed(5, 2, 4), *LSTM, cell_clip=-1.0, forget_bias=0.5),
    row("GRUBlockCell", fed(2, 4), STATE[0], data(7, 6), data(7, 3), data(6), data(3)),
]


@pytest.mark.parametrize("case", CONVOLUTIONS + POOLS + CELLS)
def test_matches_tensorflow(case):
    check(case)


def in_channels_last(op, image_index=0):
    """What an NCHW op gives, from the NHWC kernel, which is the only one on some CPUs."""

    def reference(*operands, data_format, **attrs):
        operands = list(operands)
        operands[image_index] = tf.transpose(operands[image_index], [0, 2, 3, 1])
        if image_index:
            operands[0] = np.take(operands[0], [0, 2, 3, 1])
        for key in attrs.keys() & {"strides", "ksize", "dilations", "explicit_paddings"}:
            attrs[key] = np.reshape(attrs[key], (4, -1))[[0, 2, 3, 1]].ravel().tolist()
        return tf.transpose(apply(op, *operands, **attrs)[0], [0, 3, 1, 2])

    return reference


PLANES = fed(2, 4, 8, 6)
NCHW = {"data_format": "NCHW", "strides": [1, 1, 2, 2], "padding": "SAME"}
PADDED = NCHW | {"padding": "EXPLICIT", "explicit_paddings": [0, 0, 0, 0, 2, 1, 0, 1]}


@pytest.mark.parametrize(
    "case",
    [
        row("Conv2D", PLANES, KERNEL, **PADDED),
        row("DepthwiseConv2dNative", PLANES, data(3, 2, 4, 2), **NCHW),
        row("Conv2DBackpropInput", [2, 3, 15, 12], data(3, 2, 3, 4), PLANES, **NCHW),
        row("MaxPool", PLANES, ksize=[1, 1, 3, 2], **NCHW),
        row("AvgPool", PLANES, ksize=[1, 1, 3, 2], **NCHW),
        row("DepthToSpace", PLANES, block_size=2, data_format="NCHW"),
        row("SpaceToDepth", PLANES, block_size=2, data_format="NCHW"),
    ],
)
def test_channels_first(case):
    check(case, in_channels_last(case[0], 2 * ("Backprop" in case[0])))


def test_grouped_transposed_convolution():
    def by_groups(sizes, weights, x, **attrs):
        pairs = zip(tf.split(x, 2, 3), np.split(weights, 2, 3))
        return tf.concat([deconv(*pair, [2, 7, 6, 4], **attrs)[0] for pair in pairs], 3)

    case = row("Conv2DBackpropInput", [2, 7, 6, 8], KERNEL, fed(2, 4, 2, 6), **SAME)
    check(*case.values, by_groups)


def test_dilated_transposed_convolution():
    """TensorFlow has a kernel for it only on processors where it uses oneDNN."""

    def with_spread_kernel(x, weights, sizes, *, dilations, **attrs):
        spread = np.zeros((5, 4, 4, 6), weights.dtype)
        spread[:: dilations[1], :: dilations[2]] = weights
        return deconv(x, spread, sizes, **attrs)

    case = row(deconv, fed(2, 7, 6, 6), KERNEL, [2, 7, 6, 4], **DILATED)
    check(*case.values, with_spread_kernel)


def unfused_depthwise(x, weights, biases, *, fused_ops, **attrs):
    return tf.nn.relu6(apply("DepthwiseConv2dNative", x, weights, **attrs)[0] + biases[0])


def unfused_batch_norm(*operands, activation_mode, **attrs):
    return tf.nn.relu(apply("FusedBatchNormV3", *operands[:5], **attrs)[0] + operands[5][0])


def sliced(x, *_):
    return x[:, 4:7, :2]


def overwritten(x, update, _):
    return tf.concat([x[:, :4], update], 1)


@pytest.mark.parametrize(
    ("case", "reference"),
    [
        (
            row(
                "_FusedDepthwiseConv2dNative",
                IMAGE,
                data(3, 2, 4, 1),
                (data(4),),
                fused_ops=["BiasAdd", "Relu6"],
                strides=ONES,
                padding="SAME",
            ),
            unfused_depthwise,
        ),
        (
            row(
                "_FusedBatchNormEx",
                IMAGE,
                *STATISTICS,
                (fed(2, 7, 6, 4, seed=1),),
                activation_mode="Relu",
                is_training=False,
                keep=[0],
            ),
            unfused_batch_norm,
        ),
        (
            row("Conv2DBackpropInputV2", IMAGE, KERNEL, fed(2, 4, 2, 6), **SAME),
            lambda like, weights, x, **attrs: deconv(x, weights, like.shape, **attrs),
        ),
        (row("XlaDynamicSlice", IMAGE, Fed([0, 6, -1, 0]), [2, 3, 2, 4]), sliced),
        (row("XlaDynamicUpdateSlice", IMAGE, fed(2, 3, 6, 4), Fed([0, 6, -1, 0])), overwritten),
    ],
)
def test_ops_without_a_plain_cpu_kernel(case, reference):
    check(*case.values, reference)


def by_cudnn_equations(x, h, c, params, lengths=None, *, rnn_mode, direction="unidirectional"):
    ways, gates = 1 + (direction == "bidirectional"), {"lstm": 4, "gru": 3}.get(rnn_mode, 1)
    count, _, units = h.shape
    widths = [n for i in range(count) for n in (x.shape[2] if i < ways else ways * units, units)]
    parts = np.split(params, np.cumsum([gates * units * n for n in widths + [1] * 2 * count]))
    last, sequences = [], []
    for i in range(count):
        w, r = (parts[2 * i + j].reshape(gates * units, -1).T for j in (0, 1))
        w_bias, r_bias = parts[2 * (count + i) :][:2]
        state, cell, outputs = h[i], c[i], {}
        for t in range(x.shape[0])[:: -1 if i % ways else 1]:
            seen, kept = (tf.split(y, gates, 1) for y in (x[t] @ w + w_bias, state @ r + r_bias))
            total, new_cell = [p + q for p, q in zip(seen, kept)], cell
            if rnn_mode == "lstm":
                new_cell = tf.sigmoid(total[1]) * cell + tf.sigmoid(total[0]) * tf.tanh(total[2])
                new = tf.sigmoid(total[3]) * tf.tanh(new_cell)
            elif rnn_mode == "gru":
                update = tf.sigmoid(total[1])
                new = (1 - update) * tf.tanh(
                    seen[2] + tf.sigmoid(total[0]) * kept[2]
                ) + update * state
            else:
                new = tf.nn.relu(total[0])
            live = True if lengths is None else (t < lengths)[:, None]
            state, cell = tf.where(live, new, state), tf.where(live, new_cell, cell)
            outputs[t] = tf.where(live, new, 0)
        last.append((state, cell))
        sequences.append(tf.stack([outputs[t] for t in sorted(outputs)]))
        x = tf.concat(sequences[-ways:], 2) if i % ways == ways - 1 else x
    return [x, *map(tf.stack, zip(*last))][: 2 + (rnn_mode == "lstm")]


def cudnn(op, layers, size, *lengths, **attrs):
    states = fed(layers, 2, 3), fed(layers, 2, 3, seed=1)
    keep = range(2 + (attrs["rnn_mode"] == "lstm"))
    params = data(size, low=-1, high=1)
    return row(op, fed(3, 2, 4), *states, params, *lengths, keep=keep, **attrs)


@pytest.mark.parametrize(
    "case",
    [
        cudnn("CudnnRNN", 4, 480, rnn_mode="lstm", direction="bidirectional"),
        cudnn("CudnnRNNV2", 2, 153, rnn_mode="gru"),
        cudnn("CudnnRNNV3", 2, 162, Fed([3, 1]), rnn_mode="gru", direction="bidirectional"),
        cudnn("CudnnRNN", 1, 27, rnn_mode="rnn_relu"),
        cudnn("CudnnRNNV3", 2, 216, Fed([1, 3]), rnn_mode="lstm", direction="bidirectional"),
    ],
)
def test_cudnn_layers(case):
    check(case, by_cudnn_equations)


def dropout(x, rate):
    return x / (1 - rate) * tf.cast(tf.random.uniform(tf.shape(x)) >= rate, x.dtype)


def old_dropout(x, rate):
    return x / (1 - rate) * tf.floor(tf.constant(1 - rate) + tf.random.uniform(tf.shape(x)))


@pytest.mark.parametrize("form", [dropout, old_dropout])
def test_dropout_that_keeps_everything_disappears(form):
    check(*row(form, fed(-2, 3), 0.0).values)


@pytest.mark.parametrize(
    ("op", "operands", "attrs", "reason"),
    [
        (dropout, [IMAGE, 0.5], {}, "RandomUniform.*dropout layer in training mode"),
        (old_dropout, [IMAGE, 0.5], {}, "RandomUniform.*dropout layer in training mode"),
        ("Cast", [IMAGE], {"DstT": "float16", "Truncate": True}, "truncates the mantissa"),
        ("RFFT", [IMAGE, [2**31 - 1]], {}, "too large a table"),
        ("Squeeze", [OPEN], {}, "open sizes decide its rank"),
        ("SelfAdjointEigV2", [fed(3, 3)], {}, "eigenvectors"),
        ("SpaceToBatchND", [IMAGE, Fed([1, 2]), [[0, 0]] * 2], {}, "must be a constant"),
    ],
)
def test_what_cannot_be_exact_is_refused_but_keeps_its_dtype(op, operands, attrs, reason):
    with tf.Graph().as_default() as source:
        outputs, _ = build(op, operands, attrs)
    graph = mn.load(source.as_graph_def(), outputs=[tensor.name for tensor in outputs])
    assert [value.dtype for value in graph.outputs] == [tensor.dtype.name for tensor in outputs]
    with pytest.raises(mn.MocoError, match=reason):
        mn.convert(graph, to="onnx")
