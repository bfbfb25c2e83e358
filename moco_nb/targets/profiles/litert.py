"""LiteRT on a CPU, with and without its XNNPACK delegate."""

from __future__ import annotations

from moco_nb.ir.dtypes import FLOATS, INTEGERS
from moco_nb.targets.profile import Constraint, Kernel, Profile, kernel_table, workarounds
from moco_nb.targets.tflite.format import TFLITE
from moco_nb.targets.tflite.quantized.kernels import LITERT

_FLOAT, _INT32, _BOOL = frozenset({"float32"}), frozenset({"int32"}), frozenset({"bool"})
_NUMBERS_32 = _FLOAT | _INT32
_NUMBERS = _NUMBERS_32 | {"int64"}
"""Arithmetic kernels read narrower integers as quantised, so those are not listed for them."""
_MOVABLE = _NUMBERS | {"int8", "uint8"}
_CASTABLE = (FLOATS | INTEGERS | {"bool", "complex64"}) - {
    "int2",
    "uint2",
    "int4",
    "uint4",
    "uint64",
}
_ANY = _CASTABLE | {"uint64", "complex128", "string"}
_XNNPACK_RANK = 6
"""Past it, XNNPACK takes some operators and then fails, so that the model cannot be loaded."""

# REVERSE_V2 crashes if a dynamic size turns out to be zero.
_STATIC_SHAPE = Constraint("a static shape", lambda m: m.inputs[0].is_static)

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
    "TILE": Kernel(_MOVABLE | {"bool", "string"}),
    "REVERSE_V2": Kernel(_MOVABLE | {"bool", "int16"}, max_rank=8, constraints=(_STATIC_SHAPE,)),
    "DEPTH_TO_SPACE SPACE_TO_DEPTH SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND": Kernel(_MOVABLE),
    "GATHER GATHER_ND": Kernel(_MOVABLE | {"bool", "int16", "string"}),
    "DYNAMIC_UPDATE_SLICE": Kernel(_NUMBERS | _BOOL, max_rank=8),
    # The float side of quantisation
    "QUANTIZE": Kernel(_FLOAT),
    "DEQUANTIZE": Kernel(frozenset({"float16"})),
}

PROFILE = Profile(
    "LiteRT",
    "2.4.1",
    TFLITE,
    channels_last=True,
    has_every_operator=True,
    kernels=kernel_table(_KERNELS),
    integer=LITERT,
    fast_forms={
        "lift_to_two_dimensions": "It has no 1-D kernels, and reshapes between layers cancel.",
        "scale_before_relu": "It has no batch normalisation kernel.",
        "small_power": "POW is slow, and XNNPACK does not take it.",
        "subpixel_convolution": "XNNPACK runs it 2 to 3 times as fast as TRANSPOSE_CONV.",
    },
    workarounds=workarounds(
        "LiteRT 2.4.1",
        reciprocal_root_of_zero="XNNPACK's RSQRT is NaN at zero.",
        sigmoid_of_huge_number="XNNPACK's LOGISTIC is NaN from about 4e26.",
        infinity_for_test="Outside XNNPACK, arithmetic gives the largest float32 for an infinity.",
        softmax_of_masked_row="A row of -inf that was so limited has no NaN in its softmax.",
        nan_for_test="EXP, MAXIMUM and MINIMUM can give a number for NaN.",
        strided_empty_slice="XNNPACK takes a slice's end of 0 for the end of the axis.",
        clamp_empty_range="RANGE fails where it would be empty, unless it ends where it starts.",
        copy_before_overwriting="The memory planner misses the readers of a reshaped tensor.",
        copy_before_squaring="XNNPACK repacks a product's right operand, even if it is the left.",
        prepare_branch_when_taken="IF prepares both branches, at sizes that may suit only one.",
        copy_early_branch_outputs="IF loses the outputs that follow from shapes alone.",
        resize_loop_state_late="WHILE overlooks a first size that goes from 0 to 1 or back.",
        copy_empty_outputs="The Python interface cannot read an empty tensor that once had memory.",
    ),
)
