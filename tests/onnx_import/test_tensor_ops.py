"""Each row runs with fixed and with open sizes, in both targets, against onnxruntime."""

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

from tests.onnx_import.models import Fed, assert_row, fed, label, real, restart_seeds, row, x

restart_seeds()
BIG = 2**63 - 1
INTS = x(3, 4, dtype="int32", low=-9, high=9)
DIVISORS = fed([2, -3, 4, -5], "int32")
FLAGS = x(3, 4, dtype="bool")
UNARY = "Abs Asinh Atan Ceil Cos Cosh Erf Exp Floor HardSwish Mish Neg Reciprocal Relu Round Selu"
REDUCTIONS = ["L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]

ELEMENTWISE = [
    *[row(op, x(3, 4)) for op in [*UNARY.split(), "Sigmoid", "Sign", "Softplus", "Softsign"]],
    *[row(op, x(2, 3, 4), real(3, 1)) for op in ("Add", "Div", "Less", "GreaterOrEqual", "PRelu")],
    *[row(op, x(2, 3), x(3), real(2, 1)) for op in ("Sum", "Max", "Min", "Mean")],
    *[row(op, x(3, 4), alpha=0.7) for op in ("Celu", "Elu", "LeakyRelu", "ThresholdedRelu")],
    row("Celu", x(3, 4), alpha=-2.0),
    row("HardSigmoid", x(3, 4), alpha=0.3, beta=0.4),
    row("Gelu", x(3, 4), approximate="tanh"),
    row("Shrink", x(3, 4), bias=0.3, lambd=1.0),
    row("Swish", x(3, 4), alpha=0.5, v=24),
    row("Div", INTS, DIVISORS),
    row("Mod", INTS, DIVISORS),
    row("Mod", INTS, DIVISORS, fmod=1),
    row("Mod", x(3, 4), -1.25, fmod=1),
    row("Pow", x(3, 4), 3),
    row("Pow", INTS, 2.0),
    row("Pow", fed([1, -1, -1, 2, -3], "int32"), fed([-2, -3, -2, -1, 3], "int32")),
    row("BitwiseNot", INTS),
    row("BitwiseNot", x(5, dtype="uint8", low=0, high=255)),
    row("BitShift", fed([200, 7, 9], "uint8"), fed([1, 7, 3], "uint8"), direction="LEFT"),
    row("Xor", FLAGS, x(4, dtype="bool")),
    row("Where", FLAGS, x(4), 1.5),
    row("IsInf", fed([np.inf, -np.inf, 1.0, np.nan]), detect_positive=0),
    row("Clip", x(3, 4), min=-1.0, v=7),
    row("Clip", x(3, 4), None, 0.5),
    row("Clip", x(3, 4), 1.0, -1.0),
    row("Clip", x(3, 4), fed(-0.5), fed(1.5)),
    row("Clip", INTS, np.int32(-2), np.int32(3)),
    row("Cast", x(3, 4), to=TensorProto.INT64),
    row("CastLike", INTS, np.bool_(True)),
    row("Dropout", x(3, 4), 0.5, False, outputs=2),
    row("Dropout", x(3, 4), ratio=0.5, v=7),
]
SHAPES = [
    row("Shape", x(2, 3, 4), start=-2),
    row("Shape", x(2, 3, 4), start=-9, end=-1),
    row("Size", x(2, 3, 4)),
    row("ConstantOfShape", fed([2, 3]), value=numpy_helper.from_array(np.int32([7]))),
    row("Range", fed(10), fed(-3), fed(-4)),
    row("Range", 0.5, fed(3.2), 0.75),
    row("EyeLike", x(3, 5), k=1, dtype=TensorProto.INT32),
    row("Trilu", x(2, 3, 4), fed(-1)),
    row("Trilu", INTS, 1, upper=0),
    row("Reshape", x(2, 3, 4), [0, -1, 2]),
    row("Reshape", x(2, 3, 4), fed([-1, 0, 2, 2])),
    *[row("Flatten", x(2, 3, 4), axis=axis) for axis in (0, -1, 3)],
    row("Squeeze", Fed(real(1, 3, 1))),
    row("Squeeze", x(1, 3, 1), axes=[-1], v=11),
    row("Squeeze", x(2, 1, 3, 1), fed([-1, 1])),
    row("Unsqueeze", x(2, 3), axes=[3, 0], v=7),
    row("Unsqueeze", x(2, 3), fed([-1, 1])),
    row("Transpose", x(2, 3, 4)),
    row("Concat", x(2, 3), real(2, 0), x(2, 5), axis=-1),
    row("Expand", x(3, 1), [2, 1, 4]),
    row("Expand", x(3, 1, 2), fed([4, 1])),
    row("Expand", x(3, 1), fed([2, 1, 4])),
    row("Tile", x(2, 3), fed([2, 3])),
    *[row("DepthToSpace", x(2, 12, 2, 3), blocksize=2, mode=mode) for mode in ("DCR", "CRD")],
    row("SpaceToDepth", x(2, 3, 4, 6), blocksize=2),
    row("Slice", x(5, 6), starts=[1, -4], ends=[BIG, -1], v=9),
    row("Slice", x(5, 6), [-1], [-BIG], [-1], [-2]),
    row("Slice", x(5, 6), [-99, 99], [-BIG, 1], [0, 1], [-1, -3]),
    row("Slice", x(5, 6), fed([1]), fed([BIG]), [1]),
    row("Slice", x(5, 6), fed([99, 1]), fed([-BIG, BIG]), fed([-1, 0]), fed([-2, 3])),
    row("Slice", x(5, 6), [3], fed([BIG]), [0], fed([-1])),
    row("DynamicSlice", x(5, 6), fed([1]), fed([-1]), [1], v=9),
    row("Split", x(2, 6), axis=1, outputs=3, v=13),
    row("Split", x(2, 7), axis=-1, num_outputs=3, outputs=3),
    row("Split", x(5, 2), split=[2, 3], outputs=2, v=11),
    row("Split", x(5, 2), fed([1, 4]), outputs=2),
    row("Pad", x(2, 3), pads=[0, 1, 2, 3], value=1.5, v=7),
    row("Pad", x(4, 5), [-1, 2, 1, -2], fed(2.5)),
    row("Pad", x(4, 5), fed([2, -1]), None, fed([-1])),
    *[
        row("Pad", x(4, 5), pads, mode=mode)
        for mode in ("reflect", "edge", "wrap")
        for pads in ([1, 0, 1, 1], [2, 3, 0, 2], [0, -1, 0, 2], fed([1, 2, 2, 0]))
    ],
]
INDEXING = [
    row("Gather", x(4, 5), [[-1, 0], [2, -5]], axis=-1),
    row("Gather", x(4, 5), fed(-2)),
    row("GatherElements", x(3, 4), fed([[-1, 0], [2, -4]]), axis=1),
    row("GatherND", x(3, 4, 2), fed([[-1, 0], [2, -4]])),
    row("GatherND", x(2, 4, 3, 2), fed([[[-1, 0]], [[2, -2]]]), batch_dims=1),
    row("ScatterND", x(4, 3), fed([[-1], [1]]), x(2, 3)),
    row("Scatter", x(3, 4), fed([[1, 0, 2]]), x(1, 3), v=9),
    *[
        row("ScatterElements", x(2, 4), fed([[-1, 3], [0, 2]]), x(2, 2), axis=1, reduction=how)
        for how in ("add", "mul", "max", "min")
    ],
    row("TensorScatter", x(2, 2, 5, 3), x(2, 2, 2, 3), fed([4, 1]), mode="circular", v=24),
    row("OneHot", fed([[0, -1], [7, -9]]), 4, [-1.0, 2.0], axis=1),
    row("NonZero", INTS),
    row("NonZero", fed(2.0)),
    row("Compress", x(3, 4), fed([False, True, True]), axis=1),
    row("Compress", x(3, 4), fed([True, False, False, True, True])),
    row("TopK", x(5, 3), k=2, axis=0, outputs=2, v=9),
    row("TopK", INTS, fed([3]), largest=0, outputs=2),
    row("ReverseSequence", x(4, 3, 2), fed([4, 1, 2])),
    *[row("Unique", x(3, 4, dtype="int64"), sorted=flag, outputs=4) for flag in (0, 1)],
    row("Unique", fed([[1.0, 0, 1, 1], [2, 5, 2, -1]]), axis=1, outputs=4),
]
REDUCING = [
    *[row(f"Reduce{op}", x(2, 3, 4), axes=[0, -1], keepdims=0, v=11) for op in REDUCTIONS],
    *[row(f"Reduce{op}", x(2, 3, 4), fed([-1, 0]), keepdims=0) for op in REDUCTIONS],
    row("ReduceLogSum", x(2, 3, low=1)),
    row("ReduceLogSumExp", x(2, 3, low=200, high=300), [1]),
    row("ReduceSum", x(2, 3), noop_with_empty_axes=1),
    row("ReduceL2", fed([[300, 400], [600, 800]], "float16"), [1]),
    row("ReduceMax", FLAGS, [0]),
    row("ReduceMean", INTS, [1]),
    row("ArgMax", fed([[1.0, 3, 3], [2, 2, 0]]), axis=-1, select_last_index=1),
    row("ArgMin", x(3, 4), keepdims=0),
    row("CumSum", x(2, 3, 4), fed(-2), exclusive=1, reverse=1),
    row("CumProd", x(2, 5), 1, v=26),
    row("MatMul", x(4), x(2, 4, 3)),
    row("Gemm", x(4, 2), real(3, 4), real(2, 1), transA=1, transB=1, alpha=0.5, beta=2.0),
    row("Gemm", x(2, 4), real(4, 3), real(3)),
    row("Einsum", x(2, 3, 4), x(2, 5, 4), equation="...ij,...kj->...ki"),
    row("Det", x(2, 3, 3, opens=[0])),
    row("DFT", x(2, 6, 1, opens=[0, 1]), onesided=1, v=17),
    row("DFT", x(2, 3, 5, 2, opens=[0, 1]), 8, inverse=1),
    row("STFT", x(2, 40, 1, opens=[0, 1]), 4, real(16)),
    row("MelWeightMatrix", 8, 64, 8000, 20.0, 3800.0),
    row("HannWindow", fed(9), periodic=0),
    row("ai.onnx.ml.Scaler", x(2, 3), offset=[1.0, 2.0, 3.0], scale=[0.5, 2.0, -1.0]),
    row("ai.onnx.ml.Binarizer", x(2, 3), threshold=0.5),
    *[row("ai.onnx.ml.Normalizer", x(4, 3), norm=norm) for norm in ("MAX", "L1", "L2")],
    row("ai.onnx.ml.ArrayFeatureExtractor", x(5), fed([3, 0])),
    row("ai.onnx.ml.Imputer", fed([[0.0, 2.0], [1.0, 0.0]]), imputed_value_floats=[5.0, 6.0]),
    row("ai.onnx.ml.LinearRegressor", x(4, 2), coefficients=[1.0, -2.0], intercepts=[0.5]),
]


@pytest.mark.parametrize("case", [*ELEMENTWISE, *SHAPES, *INDEXING, *REDUCING], ids=label)
def test_matches_onnxruntime(case):
    assert_row(case)
