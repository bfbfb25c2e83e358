"""The integer kernels of LiteRT and onnxruntime."""

from __future__ import annotations

from moco_nb.canonical import ops
from moco_nb.targets import integer_limits as limits
from moco_nb.targets.integer_kernels import (
    BYTES,
    EVERY_WIDTH,
    IGNORES_SCALE,
    LOG_PROBABILITY,
    SELECTS,
    SIGNED_UNIT_INTERVAL,
    UNIT_INTERVAL,
    IntegerKernel,
    IntegerKernels,
)

_INT8, _SIGNED = ("int8",), ("int8", "int16")
_SELECTING = """BATCH_TO_SPACE_ND BROADCAST_TO CONCATENATION EXPAND_DIMS GATHER GATHER_ND MAXIMUM
    MAX_POOL_2D MINIMUM MIRROR_PAD PACK PAD PADV2 REDUCE_MAX REDUCE_MIN RESHAPE REVERSE_V2 SELECT_V2
    SLICE SPACE_TO_BATCH_ND SPLIT SPLIT_V SQUEEZE STRIDED_SLICE TRANSPOSE UNPACK"""
_LAYER = IntegerKernel(EVERY_WIDTH, takes_scales=limits.accumulator_scales)
# The int16 kernels of EXP, GELU, LOG, PRELU and RSQRT are too inexact to be listed.
_LITERT_OPERATORS = {
    **dict.fromkeys(_SELECTING.split(), IntegerKernel(EVERY_WIDTH, role=SELECTS)),
    **dict.fromkeys(
        ("DEPTH_TO_SPACE", "SPACE_TO_DEPTH", "TILE"), IntegerKernel(BYTES, role=SELECTS)
    ),
    **dict.fromkeys(("ARG_MAX", "ARG_MIN"), IntegerKernel(BYTES, role=IGNORES_SCALE)),
    **dict.fromkeys(("DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV"), _LAYER),
    **dict.fromkeys(("RELU", "RELU6"), IntegerKernel(EVERY_WIDTH)),
    **dict.fromkeys(("RELU_0_TO_1", "RELU_N1_TO_1"), IntegerKernel(BYTES)),
    "ABS": IntegerKernel(_SIGNED, (ops.Abs,)),
    "ADD": IntegerKernel(EVERY_WIDTH, (ops.Add,), takes_scales=limits.add_scales),
    "AVERAGE_POOL_2D": IntegerKernel(
        EVERY_WIDTH, (ops.AvgPool,), keeps_scale=True, is_accurate=limits.average_pool_sizes
    ),
    "BATCH_MATMUL": IntegerKernel(
        _SIGNED,
        (ops.MatMul,),
        takes_scales=limits.accumulator_scales,
        is_accurate=limits.matmul_sizes,
    ),
    # A runtime that lacks the other layers' kernels computes them as convolutions.
    "CONV_2D": _LAYER._replace(computes=(ops.Conv, ops.Dense, ops.TransposedConv)),
    "ELU": IntegerKernel(_INT8, (ops.Elu,)),
    "EXP": IntegerKernel(_INT8, (ops.Exp,)),
    "GELU": IntegerKernel(BYTES, (ops.Gelu,)),
    "HARD_SWISH": IntegerKernel(BYTES, (ops.HardSwish,), takes_scales=limits.hard_swish_scales),
    "L2_NORMALIZATION": IntegerKernel(BYTES, fixed_output=SIGNED_UNIT_INTERVAL),
    "LEAKY_RELU": IntegerKernel(EVERY_WIDTH, (ops.LeakyRelu,)),
    "LOG": IntegerKernel(_INT8),
    "LOGISTIC": IntegerKernel(EVERY_WIDTH, (ops.Sigmoid,), fixed_output=UNIT_INTERVAL),
    "LOG_SOFTMAX": IntegerKernel(
        BYTES, (ops.LogSoftmax,), fixed_output=LOG_PROBABILITY, is_accurate=limits.softmax_sizes
    ),
    "MEAN": IntegerKernel(EVERY_WIDTH, (ops.ReduceMean,), is_accurate=limits.reduction_sizes),
    "MUL": IntegerKernel(EVERY_WIDTH, (ops.Mul,), takes_scales=limits.mul_scales),
    "PRELU": IntegerKernel(BYTES, (ops.PRelu,)),
    "RESIZE_BILINEAR": IntegerKernel(
        EVERY_WIDTH, (ops.Resize,), keeps_scale=True, is_accurate=limits.bilinear_sizes
    ),
    "RESIZE_NEAREST_NEIGHBOR": IntegerKernel(
        EVERY_WIDTH, role=SELECTS, is_accurate=limits.nearest_sizes
    ),
    "RSQRT": IntegerKernel(_INT8, (ops.Rsqrt,)),
    "SHAPE": IntegerKernel(EVERY_WIDTH, role=IGNORES_SCALE),
    "SOFTMAX": IntegerKernel(
        EVERY_WIDTH, (ops.Softmax,), fixed_output=UNIT_INTERVAL, is_accurate=limits.softmax_sizes
    ),
    "SQUARED_DIFFERENCE": IntegerKernel(
        _INT8, (ops.SquaredDifference,), takes_scales=limits.squared_difference_scales
    ),
    "SUB": IntegerKernel(EVERY_WIDTH, (ops.Sub,), takes_scales=limits.add_scales),
    "SUM": IntegerKernel(EVERY_WIDTH, (ops.ReduceSum,), is_accurate=limits.reduction_sizes),
    "TANH": IntegerKernel(
        EVERY_WIDTH, (ops.Tanh,), fixed_output=SIGNED_UNIT_INTERVAL, takes_scales=limits.tanh_scales
    ),
}
LITERT_INTEGER = IntegerKernels(
    _LITERT_OPERATORS,
    requantizes=[
        *[(source, target) for source in BYTES for target in BYTES],
        *[("int16", target) for target in ("int8", "int16", "int32")],
    ],
    hybrid=("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "BATCH_MATMUL"),
)

_MOVING = """Concat DepthToSpace Expand Flatten Gather ReduceMax ReduceMin Reshape Slice Split Squeeze
    Tile Transpose Unsqueeze"""
_UNFUSED = (
    ops.Abs, ops.Elu, ops.Exp, ops.Gelu, ops.HardSwish, ops.PRelu, ops.ReduceSum, ops.Rsqrt,
    ops.SquaredDifference, ops.Sub, ops.TransposedConv,
)  # fmt: skip
# The fixed outputs are those of TFLite, so that a file can be converted onwards.
_ONNXRUNTIME_OPERATORS = {
    **dict.fromkeys(_MOVING.split(), IntegerKernel(EVERY_WIDTH, role=SELECTS)),
    "Add": IntegerKernel(BYTES, (ops.Add,)),
    "AveragePool": IntegerKernel(BYTES, (ops.AvgPool,), keeps_scale=True),
    "Conv": IntegerKernel(BYTES, (ops.Conv,)),
    "Gemm": IntegerKernel(BYTES, (ops.Dense,)),
    "GlobalAveragePool": IntegerKernel(BYTES, (ops.ReduceMean,)),
    "LeakyRelu": IntegerKernel(BYTES, (ops.LeakyRelu,)),
    "LogSoftmax": IntegerKernel((), (ops.LogSoftmax,), fixed_output=LOG_PROBABILITY),
    "MatMul": IntegerKernel(BYTES, (ops.MatMul,)),
    "MaxPool": IntegerKernel(BYTES),
    "Mul": IntegerKernel(BYTES, (ops.Mul,)),
    "Resize": IntegerKernel(
        BYTES,
        (ops.Resize,),
        keeps_scale=True,
        is_accurate=lambda node, _: node.attrs.get("mode", "nearest") == "nearest",
    ),
    "Shape": IntegerKernel(EVERY_WIDTH, role=IGNORES_SCALE),
    "Sigmoid": IntegerKernel(BYTES, (ops.Sigmoid,), fixed_output=UNIT_INTERVAL),
    "Softmax": IntegerKernel(BYTES, (ops.Softmax,), fixed_output=UNIT_INTERVAL),
    "Tanh": IntegerKernel((), (ops.Tanh,), fixed_output=SIGNED_UNIT_INTERVAL),
    **{op.name: IntegerKernel((), (op,)) for op in _UNFUSED},
}
ONNXRUNTIME_INTEGER = IntegerKernels(
    _ONNXRUNTIME_OPERATORS, is_qdq=True, saturates_weight_pairs=True
)
