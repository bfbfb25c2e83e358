import numpy as np
import pytest
import tensorflow as tf

from tests.tf_ops.table import Fed, check, each, fed, ints, row

X, CUBE, OPEN = fed(4, 3), fed(2, 3, 4), fed(-2, -3, 4)
IMAGE = fed(2, 4, 6, 4)


def asserted(x):
    with tf.control_dependencies([tf.debugging.assert_less(x, 9.0)]):
        return -x


SHAPES = [
    row(each("Identity StopGradient Snapshot DeepCopy PreventGradient"), X),
    row(each("Shape Size Rank ZerosLike OnesLike"), OPEN),
    row("CheckNumerics", X, message="finite"),
    row(asserted, X),
    row("IdentityN", (X, ints(2))),
    row("EnsureShape", OPEN, shape=[2, None, 4]),
    row("ShapeN", (OPEN, fed(-2)), out_type="int64"),
    row("BroadcastArgs", Fed([2, 1, 3]), Fed([4, 1])),
    row("ConcatOffset", 1, (Fed([2, 3]), Fed([2, 5]))),
    row("DataFormatDimMap", Fed([1, -1])),
    row("DataFormatVecPermute", Fed([1, 2, 3, 4])),
    row("Fill", Fed([2, 3]), Fed(1.5), sized=False),
    row("Range", Fed(9), Fed(-2), Fed(-3), sized=False),
    row("Range", 0.5, Fed(3.0), 0.75, sized=False),
    row("LinSpace", Fed(1.0), Fed(-2.0), 5),
    row("Reshape", OPEN, [-1, 2]),
    row("Reshape", CUBE, Fed([4, -1]), sized=False),
    row("ExpandDims", X, -1),
    row("ExpandDims", X, Fed(1), sized=False),
    row("Squeeze", fed(1, 3, 1)),
    row("Squeeze", fed(1, -3, 1), squeeze_dims=[-1]),
    row("BroadcastTo", fed(3, 1), [2, 3, 4]),
    row("Tile", X, Fed([2, 3]), sized=False),
    row("Transpose", CUBE, [2, 0, 1]),
    row("Transpose", CUBE, Fed([2, 0, 1]), sized=False),
    row("ConcatV2", (X, fed(4, -2)), -1),
    row("Concat", Fed(1), (X, fed(4, 3, seed=1)), sized=False),
    row("ConcatV2", (X, fed(4, 2)), Fed(1), sized=False),
    row("Pack", (X, fed(4, 3, seed=1)), axis=-2),
    row("Unpack", OPEN, num=3, axis=1),
    row("Split", -1, CUBE, num_split=2),
    row("Split", 0, fed(-6, 2), num_split=3),
    row("Split", Fed(2), CUBE, num_split=2, sized=False),
    row("SplitV", CUBE, [1, -1, 1], 2, num_split=3),
    row("SplitV", OPEN, Fed([-1, 1]), 1, num_split=2),
    row("Pad", X, [[1, 0], [2, 3]]),
    row("PadV2", X, Fed([[1, 0], [2, 3]]), Fed(7.0), sized=False),
    *[row("MirrorPad", X, [[1, 2], [2, 0]], mode=mode) for mode in ("REFLECT", "SYMMETRIC")],
    row("Reverse", CUBE, [True, False, True]),
    row("ReverseV2", CUBE, [-1, 0]),
    row("ReverseV2", CUBE, Fed([-2])),
    row("ReverseSequence", CUBE, Fed([3, 0, 1, 2]), seq_dim=1, batch_dim=2),
    row("Roll", CUBE, [1, -5, 1], [1, -1, 1]),
    row("Roll", OPEN, Fed(-1), Fed(1)),
    row(each("DepthToSpace SpaceToDepth"), IMAGE, block_size=2),
    row("SpaceToBatchND", fed(2, 5, 3), [3], [[1, 0]]),
    row("SpaceToBatchND", fed(-1, -4, -5, 2), [2, 3], Fed([[0, 0], [1, 0]])),
    row("BatchToSpaceND", fed(6, 2, 3, 2), [2, 3], [[1, 0], [0, 2]]),
    row("SpaceToBatch", IMAGE, [[1, 1], [0, 2]], block_size=2),
    row("BatchToSpace", fed(4, 2, 3, 1), [[1, 0], [0, 2]], block_size=2),
]

SLICES = [
    row("Slice", OPEN, [1, 0, 1], [1, -1, 2]),
    row("Slice", CUBE, Fed([1, 0, 1]), [1, 2, 2]),
    row("Slice", CUBE, Fed([1, 0, 1]), Fed([1, -1, 2]), sized=False),
    *[
        row(lambda x, key=key: x[key], x)
        for x in (CUBE, OPEN)
        for key in (
            np.s_[-1],
            np.s_[:, 1:-1, ::2],
            np.s_[..., None, -2],
            np.s_[None, 0, ::-1, None, 3:0:-2],
            np.s_[-9:9, :-9:-1],
        )
    ],
    row(lambda x, i: x[:, i, i:], CUBE, Fed(-1), sized=False),
    row(lambda x, i: x[:, ::i, 3:0:i], CUBE, Fed(-2), sized=False),
    row(lambda x, i: x[1:, 1::i], CUBE, Fed(2), sized=False),
    row(
        "StridedSlice",
        X,
        Fed([1], "int64"),
        Fed([2**63 - 1] * 1, "int64"),
        np.int64([1]),
        sized=False,
    ),
    row("TensorStridedSliceUpdate", X, [0, 1], [4, 2], [2, 1], fed(2), shrink_axis_mask=2),
    row("StridedSlice", X, [-1], [0], [1], begin_mask=1, shrink_axis_mask=1),
    row("StridedSliceGrad", [4, 3], [3], [0], [-2], fed(2, 3)),
]

PLACES, REPEATED = Fed([[3, 1], [0, 2]]), Fed([[1], [3], [1]])
SORTED, UNSORTED = Fed([0, 0, 3, 3]), Fed([2, -1, 0, 2])
SPARSE = Fed([[0, 1], [2, 0], [2, 2]], "int64"), fed(3), np.int64([4, 3])


def ragged(values, lengths):
    rows = tf.RaggedTensor.from_row_lengths(values, lengths, validate=False)
    return [rows.to_tensor(9.0), rows.to_tensor(shape=[4, 2])]


INDEXING = [
    row("Gather", X, PLACES),
    row("GatherV2", CUBE, Fed(2, "int64"), -1),
    row("GatherV2", CUBE, PLACES, 2, batch_dims=1),
    row("GatherV2", CUBE, Fed([1, 0, 1]), Fed(1), sized=False),
    row("GatherNd", X, PLACES),
    row("GatherNd", X, Fed([[1], [7], [-1]]), bad_indices_policy="IGNORE"),
    row("ScatterNd", REPEATED, fed(3, 2), [5, 2]),
    row("ScatterNd", Fed([[1], [7]]), fed(2), [3], bad_indices_policy="IGNORE"),
    row("TensorScatterUpdate", X, PLACES, fed(2)),
    row(each("TensorScatterAdd TensorScatterSub"), X, REPEATED, fed(3, 3)),
    row(each("TensorScatterMax TensorScatterMin"), X, REPEATED, fed(3, 3)),
    row("InplaceUpdate", X, Fed([2]), fed(1, 3)),
    row("InplaceSub", X, Fed([2, 2]), fed(2, 3)),
    row("Empty", Fed([2, 3]), dtype="int32", init=True, sized=False),
    row("OneHot", Fed([[0, -1], [5, 2]]), 3, Fed(2.0), -1.0, axis=1),
    row("OneHot", Fed([1, 0], "uint8"), Fed(3), 1, 0, sized=False),
    row("Where", ints(3, 4, low=-1, high=1), sized=False),
    row("InvertPermutation", Fed([2, 0, 3, 1])),
    row("UnravelIndex", Fed([22, 41, 0]), [7, 6]),
    row("DynamicPartition", X, Fed([2, 0, 2, 2]), num_partitions=3, sized=False),
    row("DynamicStitch", ([0, 2], [[1, 0]]), (fed(2, 3), fed(1, 2, 3))),
    row("ParallelDynamicStitch", (Fed([0, 2]), Fed(1)), (fed(2, 3), fed(3)), sized=False),
    row(each("SegmentSum SegmentProd SegmentMax SegmentMin SegmentMean"), X, SORTED, sized=False),
    row(each("SegmentMean SegmentMax"), ints(4, low=-9), [0, 0, 2, 2]),
    row(each("UnsortedSegmentSum UnsortedSegmentProd"), X, UNSORTED, 4),
    row(each("UnsortedSegmentMax UnsortedSegmentMin"), X, Fed([1, -1, 0, 1]), 2),
    row(each("UnsortedSegmentMax UnsortedSegmentMin"), X, UNSORTED, 4),
    row("UnsortedSegmentMax", ints(2, 2, 3), PLACES, Fed(5), sized=False),
    row(each("SparseSegmentSum SparseSegmentSqrtN"), X, Fed([1, 3, 0, 0]), SORTED, sized=False),
    row("SparseSegmentMeanWithNumSegments", X, Fed([1, 3, 0, 0]), SORTED, 5),
    row("Bincount", ints(9, low=0, high=5), 4, np.zeros(0, "int32")),
    row("DenseBincount", ints(2, 9, low=0, high=5), 4, fed(2, 9)),
    row("DenseBincount", ints(9, low=0), 6, np.zeros(0, "float32"), binary_output=True),
    row("HistogramFixedWidth", fed(30), [-2.0, 2.5], 5),
    row("SparseToDense", SPARSE[0], SPARSE[2], SPARSE[1], -1.0),
    row("SparseTensorDenseAdd", *SPARSE, X),
    row("SparseTensorDenseMatMul", *SPARSE, fed(2, 4), adjoint_a=True, adjoint_b=True),
    row("SparseReshape", SPARSE[0], SPARSE[2], np.int64([2, -1])),
    row("SparseFillEmptyRows", *SPARSE, 5.0, sized=False),
    row("SparseReorder", Fed([[2, 0], [0, 1], [1, 2]], "int64"), *SPARSE[1:]),
    row(each("SparseDenseCwiseAdd SparseDenseCwiseMul SparseDenseCwiseDiv"), *SPARSE, fed(4, 1)),
    row("SparseReduceSum", *SPARSE, [-1]),
    row(
        "RaggedGather",
        (Fed([0, 3, 3, 5]),),
        fed(5),
        Fed([2, 1, 0]),
        OUTPUT_RAGGED_RANK=1,
        sized=False,
    ),
    row("RaggedRange", Fed([2, 5, 8]), Fed([7, 5, 11]), 2, sized=False),
    row(ragged, fed(5), Fed([3, 0, 2], "int64"), sized=False),
]


@pytest.mark.parametrize("case", SHAPES + SLICES + INDEXING)
def test_matches_tensorflow(case):
    check(case)


@pytest.mark.parametrize("kind", ["Sum", "Prod"])
def test_segments_with_a_count_match_their_unsorted_kin(kind):
    case = row(f"Segment{kind}V2", X, SORTED, 5)
    check(*case.values, each(f"UnsortedSegment{kind}"))
