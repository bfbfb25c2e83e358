"""LiteRT 2.4.1 on a CPU, with and without its XNNPACK delegate."""

from __future__ import annotations

from itertools import product

from moco_nb.canonical import ops
from moco_nb.canonical.lowerings.detection import DETECTION
from moco_nb.ir.dtypes import FLOATS, INTEGERS, SUB_BYTE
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
from moco_nb.targets.low_bit import BlockKernel, LowBitKernels
from moco_nb.targets.profile import Kernel, Profile, kernel_table, workarounds
from moco_nb.targets.tflite.format import TFLITE
from moco_nb.targets.xnnpack import costs
from moco_nb.targets.xnnpack.passes import FAST_FORMS, REWRITES

_FLOAT, _INT32, _BOOL = frozenset({"float32"}), frozenset({"int32"}), frozenset({"bool"})
_NUMBERS_32 = _FLOAT | _INT32
_NUMBERS = _NUMBERS_32 | {"int64"}
"""Arithmetic kernels read narrower integers as quantised, so those are not listed for them."""
_MOVABLE = _NUMBERS.union(BYTES)
_CASTABLE = (FLOATS | INTEGERS | {"bool", "complex64"}) - SUB_BYTE - {"uint64"}
_ANY = _CASTABLE | {"uint64", "complex128", "string"}
_XNNPACK_RANK = 6
"""Past it, XNNPACK takes some operators and then fails, so that the model cannot be loaded."""

# REVERSE_V2 crashes if a dynamic size turns out to be zero.
_STATIC_SHAPE = {"a static shape": lambda m: m.inputs[0].is_static}

_KERNELS = {
    # Arithmetic and logic
    "ADD SUB MUL MAXIMUM MINIMUM": Kernel(_NUMBERS, max_broadcast_rank=5),
    "DIV": Kernel(_NUMBERS_32, max_broadcast_rank=5),
    "POW": Kernel(_NUMBERS_32, max_broadcast_rank=4),
    "SQUARED_DIFFERENCE": Kernel(_FLOAT, max_broadcast_rank=4),
    # For floats, FLOOR_DIV stops the model at a zero divisor.
    "FLOOR_DIV BITWISE_XOR RIGHT_SHIFT": Kernel(_INT32, max_broadcast_rank=4),
    "FLOOR_MOD LESS LESS_EQUAL GREATER GREATER_EQUAL": Kernel(_NUMBERS, max_broadcast_rank=4),
    "EQUAL NOT_EQUAL": Kernel(_NUMBERS | {"bool", "string"}, max_broadcast_rank=4),
    "SELECT_V2": Kernel(_NUMBERS | _BOOL, max_broadcast_rank=4),
    "LOGICAL_AND LOGICAL_OR LOGICAL_NOT": Kernel(_BOOL, max_broadcast_rank=4),
    "NEG": Kernel(_NUMBERS),
    "SIGN": Kernel(_NUMBERS_32),
    "ABS SQUARE FLOOR CEIL ROUND EXP LOG SQRT RSQRT SIN COS": Kernel(_FLOAT),
    "ATAN2": Kernel(_FLOAT | {"float64"}),
    # Layers
    "RELU RELU6 RELU_N1_TO_1 LEAKY_RELU ELU GELU HARD_SWISH LOGISTIC TANH": Kernel(_FLOAT),
    "PRELU": Kernel(_FLOAT, max_rank=4),
    "CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV CONV_3D CONV_3D_TRANSPOSE": Kernel(_FLOAT),
    "MAX_POOL_2D AVERAGE_POOL_2D RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR": Kernel(_FLOAT),
    "LOCAL_RESPONSE_NORMALIZATION NON_MAX_SUPPRESSION_V4": Kernel(_FLOAT),
    "FULLY_CONNECTED SOFTMAX LOG_SOFTMAX MEAN": Kernel(_FLOAT, _XNNPACK_RANK),
    "BATCH_MATMUL": Kernel(_FLOAT, max_rank=5),
    # Reductions and searches
    "SUM REDUCE_PROD REDUCE_MAX REDUCE_MIN": Kernel(_NUMBERS, _XNNPACK_RANK),
    "REDUCE_ANY REDUCE_ALL": Kernel(_BOOL, _XNNPACK_RANK),
    "ARG_MAX ARG_MIN": Kernel(_NUMBERS_32),
    "UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN UNSORTED_SEGMENT_PROD": Kernel(_NUMBERS_32),
    "CUMSUM TOPK_V2 SCATTER_ND RANGE": Kernel(_NUMBERS),
    "RANDOM_UNIFORM RANDOM_STANDARD_NORMAL": Kernel(_FLOAT),
    # Data movement
    "RESHAPE EXPAND_DIMS SHAPE BITCAST WHERE IF WHILE": Kernel(_ANY),
    "SQUEEZE": Kernel(_ANY, max_rank=8),
    "CAST": Kernel(_CASTABLE),
    "TRANSPOSE": Kernel(_MOVABLE | {"bool", "int16"}, max_rank=5),
    "CONCATENATION": Kernel(_MOVABLE | {"bool", "int16"}, _XNNPACK_RANK),
    "SPLIT SPLIT_V": Kernel(_MOVABLE | {"int16"}, _XNNPACK_RANK),
    "PACK": Kernel(_NUMBERS, _XNNPACK_RANK),
    "UNPACK": Kernel(_NUMBERS_32, _XNNPACK_RANK),
    "SLICE STRIDED_SLICE": Kernel(_MOVABLE | {"bool", "int16", "string"}, max_rank=5),
    "PAD PADV2 MIRROR_PAD": Kernel(_MOVABLE, max_rank=5),
    "FILL": Kernel(_NUMBERS | _BOOL),
    "BROADCAST_TO": Kernel(_MOVABLE | {"bool", "int16"}, max_rank=8),
    "EMBEDDING_LOOKUP": Kernel(_INT32),
    "TILE": Kernel(_MOVABLE | {"bool", "string"}),
    "REVERSE_V2": Kernel(_MOVABLE | {"bool", "int16"}, max_rank=8, constraints=_STATIC_SHAPE),
    "DEPTH_TO_SPACE SPACE_TO_DEPTH SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND": Kernel(_MOVABLE),
    "GATHER GATHER_ND": Kernel(_MOVABLE | {"bool", "int16", "string"}),
    "DYNAMIC_UPDATE_SLICE": Kernel(_NUMBERS | {"bool", "int8", "int16"}, max_rank=8),
    "QUANTIZE DEQUANTIZE": Kernel(frozenset({"float32", "float16", "int8", "uint8", "int16"})),
}

_INT8, _SIGNED = ("int8",), ("int8", "int16")
_SELECTING = """BATCH_TO_SPACE_ND BROADCAST_TO CONCATENATION EXPAND_DIMS GATHER GATHER_ND MAXIMUM
    MAX_POOL_2D MINIMUM MIRROR_PAD PACK PAD PADV2 REDUCE_MAX REDUCE_MIN RESHAPE REVERSE_V2 SELECT_V2
    SLICE SPACE_TO_BATCH_ND SPLIT SPLIT_V SQUEEZE STRIDED_SLICE TRANSPOSE UNPACK"""
_SELECTION = IntegerKernel(EVERY_WIDTH, role=SELECTS)
_LAYER = IntegerKernel(EVERY_WIDTH, takes_scales=limits.accumulator_scales)
# The int16 kernels of EXP, GELU, LOG, PRELU and RSQRT are too inexact to be listed.
_INTEGER_KERNELS = {
    _SELECTING: _SELECTION,
    "DEPTH_TO_SPACE SPACE_TO_DEPTH TILE": IntegerKernel(BYTES, role=SELECTS),
    "ARG_MAX ARG_MIN": IntegerKernel(BYTES, role=IGNORES_SCALE),
    "DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV": _LAYER,
    "RELU RELU6": IntegerKernel(EVERY_WIDTH),
    "RELU_0_TO_1 RELU_N1_TO_1": IntegerKernel(BYTES),
    "ABS": IntegerKernel(_SIGNED, (ops.Abs,)),
    "ADD": IntegerKernel(EVERY_WIDTH, (ops.Add,), takes_scales=limits.add_scales),
    "AVERAGE_POOL_2D": IntegerKernel(
        EVERY_WIDTH, (ops.AvgPool,), keeps_scale=True, is_accurate=limits.average_pool_sizes
    ),
    "BATCH_MATMUL": IntegerKernel(
        _SIGNED, (ops.MatMul,), takes_scales=_LAYER.takes_scales, is_accurate=limits.matmul_sizes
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
    "RESIZE_NEAREST_NEIGHBOR": _SELECTION._replace(is_accurate=limits.nearest_sizes),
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
_INTEGER = IntegerKernels(
    kernel_table(_INTEGER_KERNELS),
    requantizes=[*product(BYTES, EVERY_WIDTH), *product(["int16"], ["int8", "int16", "int32"])],
    faster_than_float=BYTES,  # XNNPACK has no int16.
    hybrid=("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "BATCH_MATMUL"),
    hybrid_pays=costs.hybrid_pays,
    is_slow_in_bytes=costs.is_slow_in_bytes,
)

_LOW_BIT = LowBitKernels(
    # XNNPACK takes these sizes and only positive scales. Without it, the kernel needs 4 rows.
    dense=BlockKernel(
        "FULLY_CONNECTED", ("int4",), range(32, 1025, 32), min_rows=4, needs_positive_scales=True
    ),
    lookup=BlockKernel("EMBEDDING_LOOKUP", ("int4", "int2"), range(4, 1025, 4)),
    # Other combinations fail to load or, like an int16 DEPTHWISE_CONV_2D, give garbage.
    sub_byte={
        ("DEQUANTIZE", "float32"): ("int4", "uint4", "int2"),
        ("EMBEDDING_LOOKUP", "float32"): ("int4", "int2"),
        **{("FULLY_CONNECTED", data): ("int4", "int2") for data in ("float32", "int8", "int16")},
        **{("CONV_2D", data): ("int4",) for data in ("float32", "int8", "int16")},
        ("DEPTHWISE_CONV_2D", "int8"): ("int4",),
    },
    # XNNPACK leaves such a FULLY_CONNECTED to a kernel that is 4 times slower than BATCH_MATMUL.
    delegates_computed_weights=False,
)

PROFILE = Profile(
    "LiteRT",
    "ai_edge_litert",
    TFLITE,
    channels_last=True,
    has_every_operator=True,
    custom_kernels=(
        DETECTION,
        "AudioSpectrogram",
        "Mfcc",
        "NumericVerify",
        "aeq.hadamard_rotation",
    ),
    keeps_memory=lambda node: True,
    kernels=kernel_table(_KERNELS),
    integer=_INTEGER,
    low_bit=_LOW_BIT,
    fast_forms={
        "lift_to_two_dimensions": "It has no 1-D kernels, and reshapes between layers cancel.",
        "scale_before_relu": "It has no batch normalisation kernel.",
        "integer_recurrence": "Its WHILE carries integers, and it has int16 kernels for a cell.",
        "small_power": "POW is slow, and XNNPACK does not take it.",
        **FAST_FORMS,
    },
    rewrites=REWRITES,
    workarounds=workarounds(
        "LiteRT 2.4.1",
        reciprocal_root_of_zero="XNNPACK's RSQRT is NaN at zero.",
        tangent_near_pole="XNNPACK's COS has an absolute error of 4e-8, even beside its zeros.",
        sigmoid_of_huge_number="XNNPACK's LOGISTIC is NaN from about 4e26.",
        infinity_for_test="Outside XNNPACK, arithmetic gives the largest float32 for an infinity.",
        softmax_of_masked_row="A row of -inf that was so limited has no NaN in its softmax.",
        nan_for_test="EXP, MAXIMUM and MINIMUM can give a number for NaN.",
        strided_empty_slice="XNNPACK takes a slice's end of 0 for the end of the axis.",
        clamp_empty_range="RANGE fails where it would be empty, unless it ends where it starts.",
        copy_before_overwriting="The memory planner misses the readers of a reshaped tensor.",
        copy_before_squaring="XNNPACK repacks a product's right operand, even if it is the left.",
        prepare_branch_when_taken="IF prepares both branches, at sizes that may suit only one.",
        resize_loop_state_late="WHILE overlooks a first size that goes from 0 to 1 or back.",
        copy_empty_outputs="The Python interface cannot read an empty tensor that once had memory.",
    )
    | workarounds(None, copy_early_branch_outputs="IF may lose outputs that follow from shapes."),
)
