"""One-operator models, as files that LiteRT can judge."""

from typing import NamedTuple

import numpy as np

import moco_nb as mn
import moco_nb.dialects.tfl.lower
from moco_nb.dialects.circle import circle
from moco_nb.dialects.tfl import tfl
from moco_nb.formats.files import joined
from moco_nb.formats.flatbuffer_schema import schema
from moco_nb.ir import Value
from moco_nb.targets.tflite.writer import write_model
from tests.support import sample


class Fed(NamedTuple):
    """A graph input, with the array to feed it."""

    array: np.ndarray
    quantization: mn.Quantization | None = None


def fed(*shape, dtype="float32", low=-3, high=3, seed=0):
    return Fed(sample(shape, dtype, low, high, seed))


def given(data, dtype="int32"):
    return Fed(np.array(data, dtype))


def weights(*shape, seed=1):
    return sample(shape, low=-1, high=1, seed=seed)


def grid(scale, zero=0):
    return mn.Quantization((float(np.float32(scale)),), (zero,))


def quantized(dtype, scale, zero=0):
    return mn.TensorType(dtype, None, grid(scale, zero))


def fed_quantized(type_, *shape, seed=0):
    limits = np.iinfo(type_.dtype)
    return Fed(sample(shape, type_.dtype, limits.min, limits.max, seed), type_.quantization)


def int8_weights(*shape, axis=None, seed=2):
    count = 1 if axis is None else shape[axis]
    scales = tuple(np.linspace(0.002, 0.004, count, dtype=np.float32).tolist())
    array = sample(shape, "int8", -127, 127, seed)
    return Value.constant(array, "", mn.Quantization(scales, (0,) * count, axis))


def integer_bias(x, w, count, dtype="int32"):
    scales = np.float32(x.quantization.scale) * np.float32(w.type.quantization.scales)
    axis = 0 if len(scales) > 1 else None
    quantization = mn.Quantization(tuple(scales.tolist()), (0,) * len(scales), axis)
    return Value.constant(sample([count], dtype, -3000, 3000), "", quantization)


def file_of(graph, format="tflite"):
    return joined(write_model(mn.Model.of(graph), schema(format)))


class Case:
    def __init__(self, op, *operands, out=(None,), **attrs):
        self.op, self.operands, self.attrs = op, operands, attrs
        self.out = out if isinstance(out, tuple) else (out,)

    @property
    def feeds(self):
        return [x.array for x in self.operands if isinstance(x, Fed)]

    def graph(self):
        b = mn.Builder()
        inputs = [
            b.input(f"x{i}", mn.TensorType(x.array.dtype, x.array.shape, x.quantization))
            if isinstance(x, Fed)
            else x
            if x is None
            else b.const(x)
            for i, x in enumerate(self.operands)
        ]
        types = tuple(t if isinstance(t, mn.TensorType) else mn.TensorType(t) for t in self.out)
        dialect = tfl if self.op in schema("tflite").enums["BuiltinOperator"] else circle
        outputs = b.emit(dialect[self.op], inputs, self.attrs, (), types)
        return b.graph({f"y{i}": value for i, value in enumerate(outputs)})

    def file(self, format="tflite"):
        return file_of(self.graph(), format)


X, IMAGE, TWO, THREE = fed(2, 3, 4), fed(2, 7, 6, 4), (None, None), (None,) * 3
POSITIVE, OTHER = fed(2, 3, 4, low=0.1), fed(3, 1, seed=1)
INTS, DIVISORS = fed(2, 5, dtype="int32", low=-20, high=20), given([3, -3, 7, -1, 2])
FLAGS, MORE_FLAGS = fed(2, 3, dtype="bool"), fed(3, dtype="bool", seed=4)
STRIDES = {"stride_h": 2, "stride_w": 1}
ACTIVATED = {"fused_activation_function": "RELU_N1_TO_1"}
POOL = {"filter_height": 3, "filter_width": 2, **STRIDES}
CORNERS = sample([12, 2], low=0, high=2)
BOXES = Fed(np.concatenate([CORNERS, CORNERS + 1.5], 1)), fed(12, low=0, high=1, seed=5)


def lstm_weights(features, units, seed=0, *, coupled=False, peepholes=False, projected=0):
    def gates(first_seed, *shape):
        return [
            None if coupled and not gate else weights(*shape, seed=seed + first_seed + gate)
            for gate in range(4)
        ]

    looks = [gates(30, units)[gate] if peepholes else None for gate in (0, 1, 3)]
    projection = [weights(projected, units), weights(projected)] if projected else [None, None]
    inner = [*gates(0, units, features), *gates(10, units, projected or units)]
    return [*inner, *looks, *gates(20, units), *projection]


def zeros(*shape):
    return np.zeros(shape, np.float32)


def lstm_case(
    x, batch=2, norms=False, projected=0, attrs=(), op="UNIDIRECTIONAL_SEQUENCE_LSTM", **kind
):
    operands = lstm_weights(4, 5, projected=projected, **kind)
    coefficients = [weights(5, seed=40 + gate) if norms else None for gate in range(4)]
    states = zeros(batch, projected or 5), zeros(batch, 5)
    attrs = {"fused_activation_function": "TANH", "variable_inputs": (18, 19), **dict(attrs)}
    return Case(op, x, *operands, *states, *coefficients, **attrs)


def rnn_weights(seed=0):
    return [weights(5, 4, seed=seed), weights(5, 5, seed=seed + 1), weights(5), zeros(2, 5)]


FLOAT_CASES = [
    *[
        Case(op, X)
        for op in [
            "ABS",
            "CEIL",
            "COS",
            "ELU",
            "EXP",
            "FLOOR",
            "HARD_SWISH",
            "LOGISTIC",
            "LOG_SOFTMAX",
            "NEG",
            "RELU",
            "RELU6",
            "RELU_0_TO_1",
            "RELU_N1_TO_1",
            "ROUND",
            "SIGN",
            "SIN",
            "SQUARE",
            "TANH",
            "L2_NORMALIZATION",
            "GELU",
        ]
    ],
    *[Case(op, POSITIVE) for op in ("LOG", "SQRT", "RSQRT")],
    *[
        Case(op, X, OTHER)
        for op in [
            "MAXIMUM",
            "MINIMUM",
            "SQUARED_DIFFERENCE",
            "PRELU",
            "FLOOR_DIV",
            "FLOOR_MOD",
            "LESS",
            "LESS_EQUAL",
            "GREATER",
            "GREATER_EQUAL",
        ]
    ],
    *[Case(op, X, OTHER, **ACTIVATED) for op in ("ADD", "SUB", "MUL", "DIV")],
    *[
        Case(op, INTS, DIVISORS)
        for op in [
            "ADD",
            "SUB",
            "MUL",
            "DIV",
            "FLOOR_DIV",
            "FLOOR_MOD",
            "EQUAL",
            "NOT_EQUAL",
            "BITWISE_XOR",
            "RIGHT_SHIFT",
            "MAXIMUM",
            "MINIMUM",
        ]
    ],
    *[Case(op, FLAGS, MORE_FLAGS) for op in ("LOGICAL_AND", "LOGICAL_OR")],
    Case("LOGICAL_NOT", FLAGS),
    Case("POW", POSITIVE, OTHER),
    Case("ATAN2", X, fed(2, 3, 4, seed=1)),
    Case("ADD_N", X, POSITIVE, X),
    Case("GELU", X, approximate=True),
    Case("LEAKY_RELU", X, alpha=0.3),
    Case("SOFTMAX", X, beta=0.5),
    Case("LOCAL_RESPONSE_NORMALIZATION", IMAGE, radius=1, bias=1.5, alpha=0.2, beta=0.75),
    Case("FAKE_QUANT", X, min=-1.1, max=2.0, num_bits=4, narrow_range=False),
    *[
        Case(op, X, [-1, 0], keep_dims=keep)
        for op in ("MEAN", "SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN")
        for keep in (False, True)
    ],
    *[Case(op, FLAGS, [0]) for op in ("REDUCE_ANY", "REDUCE_ALL")],
    Case("ARG_MAX", X, -2, out="int64", output_type="int64"),
    Case("ARG_MIN", X, [0], out="int32", output_type="int32"),
    Case("CUMSUM", X, 1, exclusive=True, reverse=True),
    Case("CUMSUM", X, given(-2)),
    Case("MEAN", X, given([-1, 0])),
    Case("REDUCE_MAX", X, given([1]), keep_dims=True),
    Case("CAST", X, out="int32"),
    Case("CAST", INTS, out="bool"),
    Case("BITCAST", X, out="int32"),
    Case("CONV_2D", IMAGE, weights(5, 3, 2, 4), weights(5), **STRIDES, **ACTIVATED),
    Case("CONV_2D", IMAGE, weights(6, 2, 2, 2), weights(6), padding="VALID", **STRIDES),
    Case(
        "CONV_2D",
        IMAGE,
        weights(5, 3, 2, 4),
        weights(5),
        stride_h=1,
        stride_w=1,
        dilation_h_factor=2,
    ),
    Case(
        "DEPTHWISE_CONV_2D", IMAGE, weights(1, 3, 2, 8), weights(8), depth_multiplier=2, **STRIDES
    ),
    Case(
        "DEPTHWISE_CONV_2D",
        IMAGE,
        weights(1, 3, 2, 4),
        weights(4),
        depth_multiplier=1,
        stride_h=1,
        stride_w=1,
        dilation_w_factor=2,
    ),
    Case("CONV_3D", fed(1, 4, 5, 6, 2), weights(2, 3, 1, 2, 3), weights(3), stride_d=2, **STRIDES),
    *[
        Case(
            "TRANSPOSE_CONV",
            [2, height, width, 3],
            weights(3, 3, 2, 4),
            IMAGE,
            weights(3),
            padding=padding,
            **STRIDES,
        )
        for height, width, padding in ((14, 6, "SAME"), (13, 6, "SAME"), (16, 7, "VALID"))
    ],
    Case(
        "CONV_3D_TRANSPOSE",
        [1, 8, 9, 6, 3],
        weights(2, 3, 1, 3, 2),
        fed(1, 4, 5, 6, 2),
        stride_d=2,
        **STRIDES,
    ),
    Case("FULLY_CONNECTED", X, weights(5, 12), weights(5), **ACTIVATED),
    Case("FULLY_CONNECTED", X, weights(5, 4), None, keep_num_dims=True),
    Case("BATCH_MATMUL", X, fed(1, 5, 3), adj_x=True, adj_y=True),
    Case("BATCH_MATMUL", X, fed(2, 4, 5)),
    *[Case(op, IMAGE, **POOL) for op in ("MAX_POOL_2D", "AVERAGE_POOL_2D", "L2_POOL_2D")],
    *[
        Case(op, IMAGE, [10, 4], **how)
        for op in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
        for how in ({}, {"align_corners": True}, {"half_pixel_centers": True})
    ],
    Case("RESHAPE", X, [4, -1]),
    Case("RESHAPE", X, new_shape=(6, 4)),
    Case("SQUEEZE", fed(1, 3, 1)),
    Case("SQUEEZE", fed(1, 3, 1), squeeze_dims=(-1,)),
    Case("EXPAND_DIMS", X, -2),
    Case("EXPAND_DIMS", X, given(-2)),
    *(
        Case("TRANSPOSE_CONV", given(shape), weights(3, 3, 2, 4), IMAGE, weights(3), **how)
        for shape, how in (
            ([2, 13, 6, 3], {"padding": "SAME", **STRIDES}),
            ([2, 16, 7, 3], {"padding": "VALID", **STRIDES}),
        )
    ),
    Case("TRANSPOSE", X, [2, 0, 1]),
    Case("TRANSPOSE", fed(2, 3, 2, 4, 5), [4, 2, 0, 3, 1]),
    Case("BROADCAST_TO", OTHER, [2, 3, 5]),
    Case("BROADCAST_ARGS", given([3, 1]), given([2, 1, 5])),
    Case("FILL", [2, 3], fed()),
    Case("TILE", X, [2, 1, 3]),
    Case("REVERSE_V2", X, [1]),
    Case("REVERSE_SEQUENCE", X, given([3, 2]), seq_dim=2, batch_dim=0),
    Case("CONCATENATION", X, fed(2, 1, 4), axis=-2),
    Case("PACK", X, POSITIVE, values_count=2, axis=-1),
    Case("UNPACK", X, out=THREE, num=3, axis=1),
    Case("SPLIT", -1, X, out=TWO, num_splits=2),
    Case("SPLIT_V", X, [1, -1], 2, out=TWO, num_splits=2),
    Case("SLICE", X, [1, 0, 1], [1, -1, 2]),
    Case("SLICE", X, given([1, 0, 1]), [1, -1, 2]),
    Case("STRIDED_SLICE", X, [1, 0, -1], [2, 0, 0], [1, 2, -2], end_mask=2, shrink_axis_mask=1),
    Case("STRIDED_SLICE", X, [0, 0, 1], [0, 0, 3], [1, 1, 1], ellipsis_mask=1, new_axis_mask=2),
    Case("STRIDED_SLICE", X, [1, 1, 1], [1, 2, 2], [1, 1, 1], offset=True),
    Case("PAD", X, [[0, 1], [2, 0], [1, 1]]),
    Case("PADV2", X, [[0, 1], [2, 0], [1, 1]], 1.5),
    *[Case("MIRROR_PAD", X, [[0, 1], [2, 0], [1, 3]], mode=m) for m in ("REFLECT", "SYMMETRIC")],
    Case("DILATE", X, [1, 3, 2], 0.5),
    Case("DEPTH_TO_SPACE", IMAGE, block_size=2),
    Case("SPACE_TO_DEPTH", fed(1, 4, 6, 3), block_size=2),
    Case("SPACE_TO_BATCH_ND", IMAGE, [2, 3], [[1, 0], [1, 2]]),
    Case("BATCH_TO_SPACE_ND", IMAGE, [2, 1], [[1, 2], [0, 1]]),
    Case("GATHER", X, given([[2, 0], [1, 1]]), axis=-1),
    Case("GATHER", X, given([[2, 0], [1, 1]]), axis=1, batch_dims=1),
    Case("GATHER_ND", X, given([[1, 2], [0, 1]])),
    Case("EMBEDDING_LOOKUP", given([3, 0, 3]), weights(5, 4)),
    Case("SCATTER_ND", given([[1], [3], [1]]), fed(3, 2), [5, 2]),
    Case("SPARSE_TO_DENSE", given([[0, 1], [2, 0]]), [3, 2], fed(2), 0.5),
    Case("DYNAMIC_UPDATE_SLICE", X, fed(1, 2, 2), given([1, 5, -1])),
    Case("SELECT", given([True, False], "bool"), X, POSITIVE),
    Case("SELECT_V2", fed(4, dtype="bool"), X, OTHER),
    Case("WHERE", FLAGS),
    Case("ONE_HOT", given([[0, 3], [-1, 2]]), 3, 2.0, -1.0, axis=1),
    Case("TOPK_V2", X, 2, out=TWO),
    Case("UNIQUE", given([4, 1, 4, -2, 1]), out=TWO),
    Case("RANGE", given(7), given(-3), -2),
    Case("MATRIX_DIAG", X),
    Case("MATRIX_SET_DIAG", X, fed(2, 3)),
    Case("BUCKETIZE", X, boundaries=(-1.0, 0.5, 2.0)),
    Case("SEGMENT_SUM", fed(4, 2), [0, 0, 1, 2]),
    *[
        Case(f"UNSORTED_SEGMENT_{kind}", fed(5, 2), given([2, 0, -1, 2, 1]), 3)
        for kind in ("SUM", "PROD", "MAX", "MIN")
    ],
    Case("NON_MAX_SUPPRESSION_V4", *BOXES, 10, 0.3, 0.2, out=TWO),
    Case("NON_MAX_SUPPRESSION_V5", *BOXES, 10, 0.3, 0.2, 0.0, out=THREE),
    lstm_case(X),
    lstm_case(fed(3, 2, 4), attrs={"time_major": True, "cell_clip": 0.4}),
    lstm_case(X, coupled=True, peepholes=True, attrs={"fused_activation_function": "RELU"}),
    lstm_case(X, norms=True, projected=3, attrs={"proj_clip": 0.5}),
    lstm_case(X, coupled=True, peepholes=True, projected=3, attrs={"cell_clip": 0.3}),
    *[
        Case(
            "BIDIRECTIONAL_SEQUENCE_LSTM",
            x,
            *lstm_weights(4, 5),
            *lstm_weights(4, 5, 50),
            *[zeros(2, 5) for _ in range(4)],
            *[None] * 9,
            out=out,
            merge_outputs=out != TWO,
            time_major=out != TWO,
            fused_activation_function="TANH",
            variable_inputs=(35, 36, 37, 38),
        )
        for x, out in ((fed(3, 2, 4), None), (X, TWO))
    ],
    Case("UNIDIRECTIONAL_SEQUENCE_RNN", X, *rnn_weights(), variable_inputs=(4,), **ACTIVATED),
    Case(
        "BIDIRECTIONAL_SEQUENCE_RNN",
        X,
        *rnn_weights(),
        *rnn_weights(7),
        fed(2, 3, 6),
        weights(5, 6, seed=8),
        weights(5, 6, seed=9),
        out=TWO,
        fused_activation_function="TANH",
        variable_inputs=(4, 8),
    ),
]

INT8, INT8_OUT = quantized("int8", 0.02, -7), quantized("int8", 0.05, 11)
UINT8, UINT8_OUT = quantized("uint8", 0.02, 120), quantized("uint8", 0.05, 130)
INT16, INT16_OUT = quantized("int16", 1e-4), quantized("int16", 3e-4)
UINT8_WEIGHTS = Value.constant(sample([5, 3, 2, 4], "uint8", 0, 255), "", grid(0.003, 140))


def layer_cases(x, y, bias_dtype):
    image = fed_quantized(x, 2, 7, 6, 4)

    def with_bias(*shape, axis):
        w = int8_weights(*shape, axis=axis)
        return w, integer_bias(x, w, shape[axis or 0], bias_dtype)

    w, bias = with_bias(3, 3, 2, 4, axis=0)
    return [
        Case("CONV_2D", image, *with_bias(5, 3, 2, 4, axis=0), out=y, **STRIDES, **ACTIVATED),
        Case(
            "DEPTHWISE_CONV_2D",
            image,
            *with_bias(1, 3, 2, 8, axis=3),
            out=y,
            depth_multiplier=2,
            **STRIDES,
        ),
        Case("FULLY_CONNECTED", image, *with_bias(5, 24, axis=None), out=y),
        Case("FULLY_CONNECTED", image, *with_bias(5, 4, axis=0), out=y, keep_num_dims=True),
        Case("TRANSPOSE_CONV", [2, 14, 6, 3], w, image, bias, out=y, **STRIDES),
    ]


def quantized_cases(x, y, probability, unit):
    image, other = fed_quantized(x, 2, 4, 6, 4), fed_quantized(y, 6, 1, seed=1)
    pads = [[0, 0], [1, 2], [0, 1], [1, 0]]
    return [
        *[Case(op, image, other, out=y) for op in ("ADD", "SUB", "MUL")],
        *[Case(op, image, out=y) for op in ("RELU", "RELU6")],
        Case("LEAKY_RELU", image, out=y, alpha=0.25),
        Case("SOFTMAX", image, out=probability, beta=1.0),
        Case("LOGISTIC", image, out=probability),
        Case("TANH", image, out=unit),
        Case("MEAN", image, [1, 2], out=y, keep_dims=True),
        *[Case(op, image, out=x, **POOL) for op in ("MAX_POOL_2D", "AVERAGE_POOL_2D")],
        Case("RESIZE_NEAREST_NEIGHBOR", image, [8, 9], out=x),
        Case("PAD", image, pads, out=x),
        Case("MIRROR_PAD", image, pads, out=x),
        Case("SPACE_TO_BATCH_ND", image, [2, 3], [[1, 1], [1, 2]], out=x),
        Case("TRANSPOSE", image, [0, 3, 1, 2], out=x),
        Case("CONCATENATION", image, image, out=x, axis=3),
        Case("SPLIT", 3, image, out=(x, x), num_splits=2),
        Case("QUANTIZE", X, out=x),
        Case("QUANTIZE", image, out=y),
        Case("DEQUANTIZE", image),
    ]


QUANTIZED_CASES = [
    *layer_cases(INT8, INT8_OUT, "int32"),
    *layer_cases(INT16, INT16_OUT, "int64"),
    *quantized_cases(INT8, INT8_OUT, quantized("int8", 2**-8, -128), quantized("int8", 2**-7)),
    *quantized_cases(UINT8, UINT8_OUT, quantized("uint8", 2**-8), quantized("uint8", 2**-7, 128)),
    *quantized_cases(INT16, INT16_OUT, *[quantized("int16", 2**-15)] * 2),
    Case(
        "CONV_2D",
        fed_quantized(UINT8, 2, 7, 6, 4),
        UINT8_WEIGHTS,
        integer_bias(UINT8, UINT8_WEIGHTS, 5),
        out=UINT8_OUT,
        **STRIDES,
    ),
    Case(
        "CONCATENATION", fed_quantized(UINT8, 2, 3), fed_quantized(UINT8_OUT, 1, 3), out=UINT8_OUT
    ),
]

HYBRID_CASES = [
    Case("FULLY_CONNECTED", X, int8_weights(5, 4), weights(5), asymmetric_quantize_inputs=True),
    Case("CONV_2D", IMAGE, int8_weights(5, 3, 2, 4, axis=0), weights(5), **STRIDES),
    Case(
        "DEPTHWISE_CONV_2D",
        IMAGE,
        int8_weights(1, 3, 2, 4, axis=3),
        weights(4),
        depth_multiplier=1,
        **STRIDES,
    ),
    *[
        Case("EMBEDDING_LOOKUP", given([3, 0, 3]), int8_weights(5, 4, axis=axis), out="float32")
        for axis in (None, 0)
    ],
]


def case_id(case):
    first = next(x for x in case.operands if isinstance(x, Fed))
    return f"{case.op}-{first.array.dtype}"
