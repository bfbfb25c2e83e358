"""The CPU execution provider of onnxruntime 1.32.0."""

from __future__ import annotations

import math

from moco_nb.canonical import ops
from moco_nb.ir import Node
from moco_nb.ir.dtypes import SUB_BYTE
from moco_nb.targets.integer_kernels import (
    BYTES,
    EVERY_WIDTH,
    IGNORES_SCALE,
    LOG_PROBABILITY,
    SELECTS,
    SIGNED_UNIT_INTERVAL,
    TFLITE_LAYERS,
    UNIT_INTERVAL,
    IntegerKernel,
    IntegerKernels,
    layer_forms,
)
from moco_nb.targets.low_bit import BlockKernel, LowBitKernels
from moco_nb.targets.onnx.format import ONNX
from moco_nb.targets.profile import Kernel, Profile, kernel_table, workarounds

_SINGLE = frozenset({"float16", "float32"})
"""Where it has only a float32 kernel, onnxruntime widens float16 by itself."""
_REAL = _SINGLE | {"float64"}
_COMMON = _REAL | {"int32", "int64"}
_BYTES = frozenset(BYTES)
_WIDE = _COMMON | {"uint32", "uint64"}
_NUMBERS = _WIDE | _BYTES | {"int16", "uint16"}
_ANY = _NUMBERS | {"bool", "string", "bfloat16"}

_KERNELS = {
    # Arithmetic and logic
    "Add Sub Mul Div Mod Abs Sign Less LessOrEqual Greater GreaterOrEqual": Kernel(_NUMBERS),
    "Equal": Kernel(_NUMBERS | {"bool", "string"}),
    "Max Min Clip": Kernel(_WIDE | _BYTES),
    "Neg": Kernel(_COMMON | {"int8", "int16"}),
    "Pow": Kernel(_COMMON),
    "Where": Kernel(_COMMON | {"uint8", "string"}),
    "And Or Not Xor": Kernel(frozenset({"bool"})),
    "BitwiseAnd BitwiseOr BitwiseXor": Kernel(_NUMBERS - _REAL),
    "BitShift": Kernel(frozenset({"uint8", "uint32", "uint64"})),
    "Exp Log Sqrt Sin Cos Floor Ceil Round Sum": Kernel(_REAL),
    "Erf Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh": Kernel(_SINGLE),
    "IsNaN IsInf": Kernel(_REAL - {"float16"}),
    # Layers
    "Relu Tanh Sigmoid Softmax LogSoftmax": Kernel(_REAL),
    "LeakyRelu PRelu Elu Softplus HardSigmoid HardSwish Gelu": Kernel(_SINGLE),
    "Conv ConvTranspose Gemm LSTM GRU LRN NonMaxSuppression": Kernel(_SINGLE),
    "BatchNormalization InstanceNormalization LayerNormalization RMSNormalization": Kernel(_SINGLE),
    "MatMul": Kernel(_WIDE),
    "MaxPool": Kernel(_REAL | _BYTES, max_rank=5),
    "AveragePool Resize": Kernel(_SINGLE, max_rank=5),
    "GlobalAveragePool GlobalMaxPool DepthToSpace SpaceToDepth": Kernel(_SINGLE),
    # Reductions and searches
    "ReduceSum ReduceProd ReduceMean CumSum": Kernel(_COMMON),
    "ReduceMax ReduceMin ArgMax ArgMin TopK": Kernel(_COMMON | _BYTES),
    "RandomUniform RandomUniformLike RandomNormal RandomNormalLike": Kernel(_SINGLE),
    # Data movement
    "Reshape Squeeze Unsqueeze Transpose Concat Split Slice Expand Shape": Kernel(_ANY),
    "Gather GatherND GatherElements NonZero Cast BitCast If Loop": Kernel(_ANY),
    "Pad": Kernel(_WIDE | _BYTES | {"bool"}),
    "Tile": Kernel(_ANY - {"bfloat16"}),
    "ScatterND": Kernel(_ANY - {"bfloat16", "float16"}),
    "Range": Kernel(_COMMON - {"float16"}),
    "QuantizeLinear": Kernel(_SINGLE),
    "DynamicQuantizeLinear": Kernel(frozenset({"float32"})),
    "MatMulInteger ConvInteger": Kernel(_BYTES),
    "DequantizeLinear": Kernel(_BYTES | SUB_BYTE | {"int16", "uint16", "int32"}),
    "com.microsoft.MatMulNBits": Kernel(_SINGLE),
    "com.microsoft.GatherBlockQuantized": Kernel(frozenset({"int4", "uint4", "uint8"})),
}

_MOVING = """Concat DepthToSpace Expand Flatten Gather ReduceMax ReduceMin Reshape Slice Split
    Squeeze Tile Transpose Unsqueeze"""
_UNFUSED = (
    ops.Abs, ops.Elu, ops.Exp, ops.Gelu, ops.HardSwish, ops.PRelu, ops.ReduceSum, ops.Rsqrt,
    ops.SquaredDifference, ops.Sub, ops.TransposedConv,
)  # fmt: skip


def _is_nearest(resize: Node, _: str) -> bool:
    return bool(resize.attrs.get("mode", "nearest") == "nearest")


# The fixed outputs are those of TFLite, so that a file can be converted onwards.
_INTEGER_KERNELS = {
    _MOVING: IntegerKernel(EVERY_WIDTH, role=SELECTS),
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
    "Resize": IntegerKernel(BYTES, (ops.Resize,), keeps_scale=True, is_accurate=_is_nearest),
    "Shape": IntegerKernel(EVERY_WIDTH, role=IGNORES_SCALE),
    "Sigmoid": IntegerKernel(BYTES, (ops.Sigmoid,), fixed_output=UNIT_INTERVAL),
    "Softmax": IntegerKernel(BYTES, (ops.Softmax,), fixed_output=UNIT_INTERVAL),
    "Tanh": IntegerKernel((), (ops.Tanh,), fixed_output=SIGNED_UNIT_INTERVAL),
    **{op.name: IntegerKernel((), (op,)) for op in _UNFUSED},
}
_FEW_ROWS, _LONG_ROW = 16, 384


def _hybrid_pays(layer: Node) -> bool:
    """On many short rows, MatMulNBits is 2 to 4 times as slow as a float product."""
    if layer.op not in (ops.Dense, ops.MatMul) or not (shape := layer.inputs[0].type.shape):
        return True
    *rows, width = shape
    count = math.prod(n if isinstance(n, int) else _FEW_ROWS for n in rows)
    return count < _FEW_ROWS or not isinstance(width, int) or width >= _LONG_ROW


_INTEGER = IntegerKernels(
    kernel_table(_INTEGER_KERNELS),
    faster_than_float=BYTES,
    hybrid_pays=_hybrid_pays,
    is_qdq=True,
    saturates_weight_pairs=True,
    # QLinearConv fails on weights whose channels have different zero points.
    layers=TFLITE_LAYERS | layer_forms("int16", "int16"),
)

_BLOCKS = ("uint2", "uint4", "uint8"), (16, 32, 64, 128, 256)
_LOW_BIT = LowBitKernels(
    dense=BlockKernel("com.microsoft.MatMulNBits", *_BLOCKS, pads_rows=True),
    lookup=BlockKernel("com.microsoft.GatherBlockQuantized", *_BLOCKS),
)

PROFILE = Profile(
    "onnxruntime",
    "onnxruntime",
    ONNX,
    channels_last=False,
    has_every_operator=True,
    kernels=kernel_table(_KERNELS),
    integer=_INTEGER,
    low_bit=_LOW_BIT,
    fast_forms={
        "explicit_padding": "Its convolutions pad by any amounts at no cost.",
        "zeros_around_rectified_input": "Its pools pad by any amounts at no cost.",
        "batch_normalization": "It stays in the blocked layout, which a Mul and an Add leave.",
        "global_pool": "It stays in the blocked layout, which a reduction leaves.",
        "hard_sigmoid": "It replaces three kernels, and a convolution can absorb it.",
        "scaled_hard_sigmoid": "It replaces three kernels, and a convolution can absorb it.",
        "rms_normalization": "Its fused kernel is about twice as fast as the parts.",
        "dynamic_quantization": "It fuses DynamicQuantizeLinear into an integer product.",
        "sum_before_norm": "SkipLayerNormalization is far slower than the two ops that it fuses.",
        "widen_weights_once": "It folds a Cast and a Mul, but runs a DequantizeLinear every time.",
        "pick_one": "A Gather is one kernel, where a Slice and a Squeeze are two.",
    },
    workarounds=workarounds(
        "onnxruntime 1.32.0",
        scale_kept_from_weights="It folds a Mul into a Conv even if the weights cannot hold it.",
        keep_data_exact="It rounds data to int8 as it fuses a DequantizeLinear into a MatMul.",
        keep_scales_on_their_axis="A fused product takes any vector of scales to be by column.",
        softplus_of_float16="It expands float16 Softplus to log(exp(x) + 1), which overflows.",
        empty_result_as_constant="It drops an Expand from a size of 1 to 0.",
        count_float_range="Its Range counts in float64 and adds up the steps.",
        resize_after_transpose="It moves a Transpose past a linear Resize, which then fails.",
    )
    | workarounds(None, remainder_by_division="Mod with fmod=1 may round int64 through a double."),
)
