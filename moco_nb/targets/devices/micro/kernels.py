"""The operators of TFLite Micro's reference kernels, and what each takes.

A dtype in which a kernel runs but gives wrong results is left out.
"""

from __future__ import annotations

from moco_nb.targets.integer_kernels import IntegerKernels
from moco_nb.targets.profile import Kernel, kernel_table
from moco_nb.targets.profiles.litert import PROFILE as LITERT

MOST_JOINED = 10
"""How many inputs a CONCATENATION takes."""
_SIGNAL = """Delay Energy FftAutoScale FilterBank FilterBankLog FilterBankSpectralSubtraction
    FilterBankSquareRoot Framer Irfft OverlapAdd PCAN Rfft Stacker Window"""
CUSTOM_OPERATORS = {
    "BasicClassifier": "BasicClassifier",
    "TFLite_Detection_PostProcess": "DetectionPostprocess",
    **{f"Signal{name}": name for name in _SIGNAL.split()},
}
"""The custom operators that it has kernels for, each with its name in the op resolver."""

_FLOAT, _BOOL = frozenset({"float32"}), frozenset({"bool"})
_NUMBERS = _FLOAT | {"int32"}
_FLOAT_OR_BYTE = _FLOAT | {"int8"}
_MOVABLE = _NUMBERS | {"int8", "int16"}
_COPIED = _MOVABLE | _BOOL | {"int64", "uint8"}
_ANY = _COPIED | {"uint16", "uint32", "uint64", "float16", "float64"}

# Its shapes hold at most six axes.
_KERNELS = {
    # Arithmetic and logic
    "ADD SUB MUL DIV SQUARED_DIFFERENCE": Kernel(_NUMBERS, 6, 5),
    "MAXIMUM MINIMUM": Kernel(_MOVABLE | {"int64"}, 6, 5),
    "FLOOR_MOD": Kernel(_FLOAT, 6, 4),
    "LESS LESS_EQUAL GREATER GREATER_EQUAL": Kernel(_NUMBERS | {"int64"}, 6, 4),
    "EQUAL NOT_EQUAL": Kernel(_NUMBERS | _BOOL | {"int64"}, 6, 4),
    "LOGICAL_AND LOGICAL_OR LOGICAL_NOT": Kernel(_BOOL, 6, 4),
    "SELECT_V2": Kernel(_FLOAT | {"int8", "int16"}, 5),
    "ABS NEG SQUARE FLOOR CEIL ROUND EXP LOG SQRT RSQRT SIN COS": Kernel(_FLOAT, 6),
    # Layers
    "RELU RELU6 LEAKY_RELU ELU HARD_SWISH LOGISTIC TANH SOFTMAX LOG_SOFTMAX": Kernel(_FLOAT, 6),
    "PRELU L2_NORMALIZATION": Kernel(_FLOAT, 4),
    "CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV AVERAGE_POOL_2D MAX_POOL_2D": Kernel(_FLOAT),
    "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR UNIDIRECTIONAL_SEQUENCE_LSTM SVDF": Kernel(_FLOAT),
    "FULLY_CONNECTED": Kernel(_FLOAT, 6),
    "BATCH_MATMUL": Kernel(_FLOAT, 5),
    # Reductions keep their counters in arrays of a fixed size.
    "SUM MEAN REDUCE_MAX REDUCE_MIN": Kernel(_FLOAT, 5),
    "REDUCE_ALL": Kernel(_BOOL, 5),
    "ARG_MAX ARG_MIN": Kernel(_FLOAT_OR_BYTE, 6),
    "CUMSUM": Kernel(_FLOAT, 6),
    # Data movement
    "RESHAPE SHAPE IF WHILE": Kernel(_ANY),
    "CAST": Kernel(_MOVABLE | _BOOL | {"uint32", "uint8"}, 6),  # uint8 is rewritten last.
    "TRANSPOSE": Kernel(_FLOAT | {"int8", "int16"}, 5),
    "CONCATENATION": Kernel(_COPIED - {"uint8"}, 6),
    "PACK": Kernel(_MOVABLE | {"int64"}, 6),
    "SPLIT SPLIT_V UNPACK DYNAMIC_UPDATE_SLICE": Kernel(_MOVABLE, 6),
    "SLICE": Kernel(_MOVABLE | _BOOL, 5),
    "STRIDED_SLICE": Kernel(_MOVABLE | _BOOL, 4),
    "PAD PADV2": Kernel(_MOVABLE, 5),
    "FILL": Kernel(_NUMBERS | {"int8"}, 6),
    "BROADCAST_TO": Kernel(_COPIED, 5),
    "REVERSE_V2": Kernel(_COPIED, 6),
    "MIRROR_PAD GATHER GATHER_ND": Kernel(_FLOAT_OR_BYTE, 6),
    "DEPTH_TO_SPACE SPACE_TO_DEPTH SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND": Kernel(_FLOAT_OR_BYTE),
    "QUANTIZE DEQUANTIZE": Kernel(_FLOAT | {"int8", "uint8", "int16"}, 6),
}
KERNELS = kernel_table(_KERNELS)

_IN_INT16 = """ABS ADD AVERAGE_POOL_2D BATCH_MATMUL BROADCAST_TO CONCATENATION CONV_2D
    DEPTHWISE_CONV_2D DYNAMIC_UPDATE_SLICE FULLY_CONNECTED LEAKY_RELU LOGISTIC MAXIMUM MAX_POOL_2D
    MEAN MINIMUM MUL PACK PAD PADV2 RELU RELU6 RESHAPE RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SELECT_V2
    SHAPE SLICE SOFTMAX SPLIT SPLIT_V STRIDED_SLICE SUB SUM TANH TRANSPOSE TRANSPOSE_CONV UNPACK
    UNIDIRECTIONAL_SEQUENCE_LSTM"""
_IN_INT8 = f"""{_IN_INT16} ARG_MAX ARG_MIN BATCH_TO_SPACE_ND DEPTH_TO_SPACE ELU EQUAL GATHER
    GATHER_ND GREATER GREATER_EQUAL HARD_SWISH L2_NORMALIZATION LESS LESS_EQUAL LOG_SOFTMAX
    MIRROR_PAD NOT_EQUAL PRELU REDUCE_MAX REDUCE_MIN RESIZE_BILINEAR RSQRT SPACE_TO_BATCH_ND
    SPACE_TO_DEPTH SQUARED_DIFFERENCE SVDF"""
QUANTIZED = {"int8": frozenset(_IN_INT8.split()), "int16": frozenset(_IN_INT16.split())}
"""By dtype, the operators that take quantised data."""


def _integer_kernels() -> IntegerKernels:
    """Its integer kernels descend from LiteRT's, so they have the same limits on scales."""
    own = LITERT.integer.restricted(lambda operator, dtype: operator in QUANTIZED.get(dtype, ()))
    operators = {name: kernel for name, kernel in own.operators.items() if kernel.dtypes}
    operators["RELU6"] = operators["RELU6"]._replace(keeps_scale=True)  # It only clamps.
    operators["RESIZE_NEAREST_NEIGHBOR"] = operators["RESIZE_NEAREST_NEIGHBOR"]._replace(
        is_accurate=None  # It finds positions in float for every dtype.
    )
    signed = [(old, new) for old in ("int8", "int16") for new in ("int8", "int16", "int32")]
    requantizes = [*signed, ("int8", "uint8"), ("uint8", "int8")]
    return own.without_costs()._replace(
        operators=operators, requantizes=requantizes, hybrid=(), faster_than_float=()
    )


INTEGER = _integer_kernels()
