"""Which integer kernels there are, and what they ask of their scales."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from moco_nb.ir import Quantization, TensorType
from moco_nb.ir.dtypes import value_range

EVERY = ("int8", "uint8", "int16")
BYTES = ("int8", "uint8")
SIGNED = ("int8", "int16")

SELECTING = {
    "BATCH_TO_SPACE_ND": EVERY,
    "BROADCAST_TO": EVERY,
    "CONCATENATION": EVERY,
    "DEPTH_TO_SPACE": BYTES,
    "EXPAND_DIMS": EVERY,
    "GATHER": EVERY,
    "GATHER_ND": EVERY,
    "MAXIMUM": EVERY,
    "MAX_POOL_2D": EVERY,
    "MINIMUM": EVERY,
    "MIRROR_PAD": EVERY,
    "PACK": EVERY,
    "PAD": EVERY,
    "PADV2": EVERY,
    "REDUCE_MAX": EVERY,
    "REDUCE_MIN": EVERY,
    "RESHAPE": EVERY,
    "RESIZE_NEAREST_NEIGHBOR": EVERY,
    "REVERSE_V2": EVERY,
    "SELECT_V2": EVERY,
    "SLICE": EVERY,
    "SPACE_TO_BATCH_ND": EVERY,
    "SPACE_TO_DEPTH": BYTES,
    "SPLIT": EVERY,
    "SPLIT_V": EVERY,
    "SQUEEZE": EVERY,
    "STRIDED_SLICE": EVERY,
    "TILE": BYTES,
    "TRANSPOSE": EVERY,
    "UNPACK": EVERY,
}
"""Each output element is one of the input elements, so rounding before or after is the same."""
COMPUTING = {
    "ABS": SIGNED,
    "ADD": EVERY,
    "AVERAGE_POOL_2D": EVERY,
    "BATCH_MATMUL": SIGNED,
    "CONV_2D": EVERY,
    "DEPTHWISE_CONV_2D": EVERY,
    "ELU": ("int8",),
    "EXP": ("int8",),
    "FULLY_CONNECTED": EVERY,
    "GELU": BYTES,
    "HARD_SWISH": BYTES,
    "L2_NORMALIZATION": BYTES,
    "LEAKY_RELU": EVERY,
    "LOG": ("int8",),
    "LOGISTIC": EVERY,
    "LOG_SOFTMAX": BYTES,
    "MEAN": EVERY,
    "MUL": EVERY,
    "PRELU": BYTES,
    "RELU": EVERY,
    "RELU6": EVERY,
    "RELU_0_TO_1": BYTES,
    "RELU_N1_TO_1": BYTES,
    "RESIZE_BILINEAR": EVERY,
    "RSQRT": ("int8",),
    "SOFTMAX": EVERY,
    "SQUARED_DIFFERENCE": ("int8",),
    "SUB": EVERY,
    "SUM": EVERY,
    "TANH": EVERY,
    "TRANSPOSE_CONV": EVERY,
}
"""The int16 kernels of EXP, GELU, LOG, PRELU and RSQRT are too inexact to be listed."""
SCALE_BLIND = {"ARG_MAX": BYTES, "ARG_MIN": BYTES, "SHAPE": EVERY}
"""These give the same for the stored integers as for the real numbers."""


class Kernels(NamedTuple):
    """What one runtime has."""

    dtypes: Mapping[str, Sequence[str]]
    requantizes: Sequence[Sequence[str]]
    """The types that QUANTIZE goes from and to."""
    hybrid: Sequence[str]
    """The ops that take int8 weights with float data."""

    def has(self, op_name: str, dtype: str) -> bool:
        return dtype in self.dtypes.get(op_name, ())


class Weighted(NamedTuple):
    """The positions of a layer's operands, and its weights' axis of output channels."""

    data: int = 0
    weights: int = 1
    bias: int = 2
    axis: int = 0


WEIGHTED = {
    "CONV_2D": Weighted(),
    "DEPTHWISE_CONV_2D": Weighted(axis=3),
    "FULLY_CONNECTED": Weighted(),
    "TRANSPOSE_CONV": Weighted(data=2, bias=3),
}
LITERT = Kernels(
    SELECTING | COMPUTING | SCALE_BLIND,
    [
        *[(source, target) for source in BYTES for target in BYTES],
        *[("int16", target) for target in ("int8", "int16", "int32")],
    ],
    ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "BATCH_MATMUL"),
)

_PROBABILITY = {"int8": (2**-8, -128), "uint8": (2**-8, 0), "int16": (2**-15, 0)}
_UNIT = {"int8": (2**-7, 0), "uint8": (2**-7, 128), "int16": (2**-15, 0)}
_FIXED_OUTPUTS = {
    "SOFTMAX": _PROBABILITY,
    "LOGISTIC": _PROBABILITY,
    "TANH": _UNIT,
    "L2_NORMALIZATION": _UNIT,
    "LOG_SOFTMAX": {"int8": (2**-4, 127), "uint8": (2**-4, 255)},
}
_NEVER_RESCALE = "AVERAGE_POOL_2D", "RESIZE_BILINEAR"
_SMALLEST_MULTIPLIER, _LARGEST_MULTIPLIER = 2**-31, 256
"""LiteRT takes a smaller multiplier to be zero, and XNNPACK refuses a larger one."""
_FINEST_TANH_INPUT = 2**-15
"""The int16 kernel first rounds its input to steps of 1 / 12288."""


def is_activation(type_: TensorType) -> bool:
    """Whether the kernels take this type for anything but weights."""
    quantization = type_.quantization
    if quantization is None or quantization.axis is not None or quantization.scale <= 0:
        return False
    return type_.dtype in BYTES or (type_.dtype == "int16" and not quantization.zero_point)


def takes_scales(
    op_name: str, dtype: str, inputs: Sequence[Quantization], output: Quantization
) -> bool:
    scale, largest = output.scale, max(q.scale for q in inputs)
    if (op_name, dtype) == ("TANH", "int16") and largest < _FINEST_TANH_INPUT:
        return False
    if op_name in _FIXED_OUTPUTS:
        fixed_scale, zero_point = _FIXED_OUTPUTS[op_name][dtype]
        return scale == fixed_scale and output.zero_point == zero_point
    if op_name in _NEVER_RESCALE:
        return inputs[0] == output
    if op_name == "BATCH_MATMUL":
        return takes_multipliers([math.prod(q.scale for q in inputs)], dtype, output)
    if op_name == "HARD_SWISH":
        return largest < 128 * scale
    if op_name in ("ADD", "SUB", "MUL") and dtype in BYTES:
        # The result wraps around in 16 bits before it is clamped to 8.
        sizes = [_largest_magnitude(q, dtype) for q in inputs]
        return (math.prod(sizes) if op_name == "MUL" else sum(sizes)) < (2**15 - 256) * scale
    # These kernels abort unless their last multiplier is below one.
    if op_name in ("ADD", "SUB"):
        return 2 * largest < math.ldexp(scale, 15)
    return op_name != "SQUARED_DIFFERENCE" or (2 * largest) ** 2 < math.ldexp(scale, 14)


def takes_multipliers(
    accumulator_scales: Sequence[float], dtype: str, output: Quantization
) -> bool:
    """Whether a kernel can bring sums of products on these scales to the output's scale.

    An 8-bit kernel's sums have 32 bits, so a multiplier that is taken as zero loses under a step.
    """
    finest, coarsest = (end(accumulator_scales) / output.scale for end in (min, max))
    return coarsest < _LARGEST_MULTIPLIER and (dtype in BYTES or finest >= _SMALLEST_MULTIPLIER)


def _largest_magnitude(quantization: Quantization, dtype: str) -> float:
    scale, zero_point = quantization.scale, quantization.zero_point
    return max(abs(end - zero_point) for end in value_range(dtype)) * scale
