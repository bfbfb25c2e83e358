import numpy as np
import pytest
import tensorflow as tf

from tests.tf_ops.table import Fed, apply, check, each, fed, ints, row

X, Y = fed(2, 3), fed(3, seed=1)
POSITIVE, UNIT = fed(2, 3, low=0.1), fed(2, 3, low=-0.99, high=0.99)
SIGNED, DIVISORS = Fed([7, -7, 7, -7, 6, 0]), Fed([2, 2, -2, -2, -3, 5])
WITH_ZEROS, ODD = Fed([0.0, 0.0, 2.0, -1.0]), Fed([np.inf, -np.inf, np.nan, 1.0])
FLAGS = fed(2, 3, dtype="bool")
CUBE = fed(2, 3, 4)


def ulps_moved(x, towards):
    return tf.bitcast(tf.math.nextafter(x, towards), tf.int32)


ELEMENTWISE = [
    row(each("Abs Neg Sign Square Ceil Floor Exp Expm1 Sin Cos Tan Sinh Cosh Tanh"), X),
    row(each("Atan Asinh Erf Erfc Sigmoid Softplus Softsign Relu Elu Selu Reciprocal Inv"), X),
    row(each("Log Log1p Sqrt Rsqrt"), POSITIVE),
    row(each("Asin Acos Atanh"), UNIT),
    row("Acosh", fed(4, low=1, high=9)),
    row("Erfc", fed(4, low=4, high=5)),
    row("Relu6", fed(9, low=-9, high=9)),
    row("LeakyRelu", X, alpha=1.5),
    row(each("Round Rint"), Fed([0.5, 1.5, 2.5, -0.5, -1.5, 0.3])),
    row(each("Abs Neg Sign Square Round Invert PopulationCount"), SIGNED),
    row(each("IsNan IsInf IsFinite"), ODD),
    row(each("Add AddV2 Sub Mul Div RealDiv Maximum Minimum SquaredDifference Atan2"), X, Y),
    row(each("FloorDiv FloorMod Mod TruncateMod TruncateDiv"), X, Y),
    row(each("Div FloorDiv FloorMod Mod TruncateMod TruncateDiv"), SIGNED, DIVISORS),
    row(each("FloorDiv FloorMod TruncateDiv"), Fed(SIGNED.array, "int64"), np.int64(-2)),
    row(each("Equal NotEqual Less LessEqual Greater GreaterEqual"), ints(2, 3), ints(3)),
    row(each("BitwiseAnd BitwiseOr BitwiseXor"), SIGNED, DIVISORS),
    row(each("LeftShift RightShift"), SIGNED, Fed([1, 2, 40, -1, 0, 31])),
    row(each("LogicalAnd LogicalOr"), FLAGS, fed(3, dtype="bool")),
    row("LogicalNot", FLAGS),
    row("Pow", POSITIVE, Y),
    row("Pow", SIGNED, 3),
    row(each("DivNoNan MulNoNan"), Fed([0.0, np.inf, 3.0, 1.0]), WITH_ZEROS),
    row(each("Xdivy Xlogy Xlog1py"), WITH_ZEROS, Fed([0.0, -1.0, 3.0, 0.5])),
    row("AddN", (X, POSITIVE, UNIT)),
    row("BiasAdd", CUBE, fed(4)),
    row("BiasAdd", CUBE, Y, data_format="NCHW"),
    row("ClipByValue", X, Fed(-1.0), 0.5),
    row("ApproximateEqual", X, POSITIVE),
    row("Equal", X, fed(4), incompatible_shape_error=False),
    row("Select", Fed([True, False]), X, POSITIVE),
    row("Select", FLAGS, X, POSITIVE),
    row("SelectV2", Fed([True, False, True]), X, 0.5),
    row("Cross", X, POSITIVE),
    row("ToBool", Fed(-0.5)),
    row(ulps_moved, Fed([1.0, 1.0, -2.0, -2.0, 0.0, 0.0, 5.0]), Fed([9.0, 0, 9, -9, 1, -1, 5])),
    row(each("ReluGrad Relu6Grad LeakyReluGrad EluGrad SeluGrad"), X, fed(2, 3, high=9)),
    row(each("SoftplusGrad SoftsignGrad SigmoidGrad TanhGrad SqrtGrad RsqrtGrad InvGrad"), X, UNIT),
    row("BiasAddGrad", CUBE, data_format="NCHW"),
    row("BroadcastGradientArgs", Fed([2, 1, 1, 3]), Fed([4, 1, 1]), sized=False),
    row("BroadcastGradientArgs", [2, 1], [2, 1]),
    row(each("Tanh Exp Softmax Lgamma Softsign"), fed(2, 3, dtype="float64")),
    row(
        each("Add Mul Maximum"), fed(3, dtype="float16"), fed(2, 3, dtype="float16"), tolerance=1e-3
    ),
    *[row("Cast", X, DstT=dtype) for dtype in ("int32", "int64", "bool", "float64")],
    row("Cast", FLAGS, DstT="float32"),
    row("Bitcast", X, type="int32"),
    row("Bitcast", SIGNED, type="uint8"),
]

SHAPES, POINTS = Fed([0.2, 0.5, 1, 3, 9, 20, 2, 2, -1]), Fed([0.1, 4, 0.5, 3, 12, 15, 0, -1, 1])
SPECIAL = [
    row(each("Lgamma Digamma"), Fed([0.01, 0.5, 1, 1.5, 2, 7.9, 8.1, 30, -0.5, -3.3, -2, 0])),
    row("Lgamma", Fed([1e10, 1e30])),
    row(each("Igamma Igammac"), SHAPES, POINTS),
    row("Betainc", SHAPES, fed(9, low=0.1, high=9), Fed([0.1, 0.9, 0.5, 0.3, 0.7, 0.8, 0, 1, 0.5])),
    row("Zeta", Fed([1.5, 2, 3, 9, 1, 0.5, 2, 3]), Fed([1, 0.5, 20, 1.1, 2, 2, -2.5, -2])),
    row("Polygamma", Fed([0.0, 1, 2, 3, 0.5]), Fed([0.7, 0.5, 2, 1.1, 1])),
    row(each("Igamma Igammac"), *(fed(40, seed=i, dtype="float64", low=0.1) for i in (0, 1))),
    row("Betainc", *(fed(40, seed=i, dtype="float64", low=0.01, high=1) for i in range(3))),
    row("Erfinv", Fed([-0.999, -0.6, -1e-6, 0, 0.3, 0.9, 1, -1])),
    row("Ndtri", Fed([1e-20, 1e-4, 0.2, 0.5, 0.7, 0.999, 0, 1])),
    row(each("BesselI0e BesselI1e"), Fed([0, -0.5, 3, -20, 49, -51, 400])),
    row(each("BesselI0 BesselI1"), X),
]

REDUCE = each("Sum Mean Prod Max Min EuclideanNorm")
REDUCTIONS = [
    row(REDUCE, CUBE, [0, -1]),
    row(REDUCE, fed(-2, -3, 4), 1, keep_dims=True),
    row(REDUCE, CUBE, np.zeros(0, "int32")),
    row(each("Sum Mean Max Min"), ints(3, 4, low=-9), [1]),
    row("Sum", CUBE, Fed([2, -3]), sized=False),
    row("Mean", ints(2, 3, 4, low=-9), Fed([0, 1]), keep_dims=True, sized=False),
    row(each("Any All"), FLAGS, 0),
    row("L2Loss", X),
    row(each("ArgMax ArgMin"), ints(4, 9), -1),
    row("ArgMax", CUBE, Fed(1), output_type="int32", sized=False),
    row(each("Cumsum Cumprod CumulativeLogsumexp"), fed(2, 5), 1),
    row(each("Cumsum Cumprod"), fed(-5, 2), 0, exclusive=True, reverse=True),
    row("Cumsum", CUBE, Fed(-2)),
    row("TopKV2", ints(2, 9), 4),
    row("TopKV2", CUBE, Fed(2), sized=False),
    row("NthElement", CUBE, 1),
    row("NthElement", CUBE, Fed(1), reverse=True),
    row("InTopKV2", Fed([[1, 1, 0.0], [3, 2, 1], [0, np.inf, 9], [1, 2, 3]]), Fed([1, 2, 2, 7]), 1),
    row("InTopK", X, Fed([2, 0]), k=2),
    row("UniqueV2", ints(9), np.zeros(0, "int32"), sized=False),
    row("UniqueWithCounts", ints(20), sized=False),
    row("Unique", Fed([2.5, -1, 2.5, 0], open_axes=[0]), out_idx="int64"),
    row("UniqueWithCountsV2", ints(2, 9, low=0, high=1), [1], sized=False),
    row("ListDiff", ints(9), Fed([0, 2]), sized=False),
    row(each("LowerBound UpperBound"), Fed([[-2, 0, 0, 3]]), ints(1, 9)),
    row("Bucketize", Fed([[-2.0, 0], [1, 5]]), boundaries=[-1.0, 0.0, 2.0]),
    row(each("Softmax LogSoftmax"), CUBE),
    row("CTCGreedyDecoder", fed(9, 2, 3), Fed([9, 5]), merge_repeated=True, sized=False),
    row(each("Sum Prod Max"), fed(2, 0), 1),
    row("SoftmaxCrossEntropyWithLogits", X, POSITIVE),
    row("SparseSoftmaxCrossEntropyWithLogits", X, Fed([2, 0], "int64")),
]


def on_complex(function):
    def real_parts(x, y, *rest):
        z = function(tf.complex(x, y), *rest)
        return [tf.math.real(z), tf.math.imag(z)] if z.dtype.is_complex else z

    real_parts.__name__ = function.__name__
    return real_parts


def arithmetic(z):
    w = tf.transpose(tf.concat([z, tf.math.conj(z)[:, ::-1]], 0))
    return tf.matmul(w, tf.exp(w) / (w * w + 1j), adjoint_a=True) - tf.reduce_sum(tf.math.log(z))


def spectrogram(x):
    return tf.abs(tf.signal.stft(x, 16, 8))


def real_fft(x, name, lengths):
    (z,) = apply(name, x, lengths)
    return [tf.math.real(z), tf.math.imag(z)]


def mfcc(audio, rate):
    power = apply("AudioSpectrogram", audio, window_size=100, stride=60, magnitude_squared=True)
    return apply("Mfcc", *power, rate, filterbank_channel_count=20, lower_frequency_limit=130.0)


OTHER = fed(2, 3, 4, seed=1)
SIGNAL = [
    *[
        row(on_complex(function), CUBE, OTHER)
        for function in (tf.abs, tf.math.angle, tf.signal.fft, tf.signal.ifft2d, tf.signal.fft3d)
    ],
    row(on_complex(tf.linalg.adjoint), CUBE, OTHER),
    row(on_complex(tf.signal.irfft3d), CUBE, OTHER, [2, 3, 6]),
    row(real_fft, CUBE, "RFFT3D", [2, 2, 4]),
    row(on_complex(arithmetic), X, UNIT),
    row(on_complex(tf.signal.irfft), CUBE, OTHER, [7]),
    row(on_complex(tf.signal.irfft2d), CUBE, OTHER, [2, 6]),
    row(real_fft, fed(-2, 9), "RFFT", [8]),
    row(real_fft, fed(2, 1200), "RFFT", [1200]),
    row(real_fft, fed(9), "RFFT", Fed([6]), sized=False),
    row(real_fft, CUBE, "RFFT2D", [2, 4]),
    row(spectrogram, fed(2, 50)),
    row(tf.signal.dct, fed(2, 6)),
    row("AudioSpectrogram", fed(-70, 2), window_size=20, stride=9),
    row(mfcc, fed(400, 1), 16000),
    row(mfcc, fed(400, 1), Fed(11025)),
]


@pytest.mark.parametrize("case", ELEMENTWISE + SPECIAL + REDUCTIONS + SIGNAL)
def test_matches_tensorflow(case):
    check(case)
