"""Attributes that few models set, but that change the result, judged by the real runtimes."""

import numpy as np
import pytest
import tensorflow as tf

import moco_nb as mn
from tests.onnx_import import models
from tests.onnx_import.models import image, real, row
from tests.support import RUN, assert_close, run_onnx
from tests.tf_ops import table

models.restart_seeds()


@pytest.mark.parametrize("across_channels", [0, 1])
@pytest.mark.parametrize("normalize_variance", [0, 1])
def test_the_experimental_mean_variance_normalization(across_channels, normalize_variance):
    how = {"across_channels": across_channels, "normalize_variance": normalize_variance}
    models.assert_row(row("MeanVarianceNormalization", image(2, 3, 4, 5), v=7, **how))


X, STATISTICS = image(2, 3, 4, 5), [real(3), real(3), real(3), real(3, low=1)]
OLD_AND_NEW = [
    (
        row("BatchNormalization", X, *STATISTICS, v=6, is_test=0),
        row("BatchNormalization", X, *STATISTICS, v=15, training_mode=1, outputs=3),
    ),
    (
        row("BatchNormalization", X, *STATISTICS, v=6, is_test=1),
        row("BatchNormalization", X, *STATISTICS, v=15),
    ),
    (
        row("Pad", X, v=1, paddings=[0, 0, 1, 2, 0, 1, 0, 3]),
        row("Pad", X, [0, 0, 1, 2, 0, 1, 0, 3]),
    ),
    (
        row("Upsample", X, v=1, height_scale=2.0, width_scale=3.0),
        row("Upsample", X, v=7, scales=[1.0, 1.0, 2.0, 3.0]),
    ),
    (row("Dropout", X, v=6, is_test=0, ratio=0.0), row("Identity", X)),
]


@pytest.mark.parametrize(("old", "new"), OLD_AND_NEW, ids=models.label)
def test_an_opset_that_onnxruntime_lacks_matches_its_successor(old, new):
    want = run_onnx(new.model().SerializeToString(), new.feeds)[:1]
    for to in ("onnx", "tflite"):
        converted = mn.convert(old.model().SerializeToString(), to=to)
        assert_close(RUN[to](bytes(converted), old.feeds), want, 2e-5)


def test_an_old_dropout_in_training_mode_is_refused():
    with pytest.raises(mn.Unsupported, match="at random"):
        mn.convert(row("Dropout", X, v=6, is_test=0).model().SerializeToString())


def unwritten_list(x):
    items = tf.raw_ops.TensorListReserve(element_shape=-1, num_elements=2, element_dtype=x.dtype)
    leading = tf.constant([], tf.int64)
    joined = tf.raw_ops.TensorListConcatV2(
        input_handle=items, element_shape=[2, 3], leading_dims=leading, element_dtype=x.dtype
    )
    return tf.concat([joined.tensor, x], 0)


def empty_list(x):
    items = tf.raw_ops.TensorListReserve(element_shape=-1, num_elements=0, element_dtype=x.dtype)
    joined = tf.raw_ops.TensorListConcat(
        input_handle=items, element_dtype=x.dtype, element_shape=[None, 3]
    )
    return tf.concat([joined.tensor, x], 0)


def empty_array(x):
    handle, flow = tf.raw_ops.TensorArrayV3(size=0, dtype=x.dtype)
    joined = tf.raw_ops.TensorArrayConcatV3(
        handle=handle, flow_in=flow, dtype=x.dtype, element_shape_except0=[3]
    )
    return tf.concat([joined.value, x], 0)


@pytest.mark.parametrize(
    "case", [table.row(f, table.fed(2, 3)) for f in (unwritten_list, empty_list, empty_array)]
)
def test_a_list_with_no_items_has_the_shape_that_its_concat_declares(case):
    table.check(case, reference=case[0])


def test_a_variable_ignores_bad_indices_when_asked_to():
    total = tf.Variable([1.0, 2.0, 3.0])

    @tf.function(input_signature=[tf.TensorSpec([4, 1], tf.int32), tf.TensorSpec([4])])
    def add(indices, updates):
        tf.raw_ops.ResourceScatterNdAdd(
            ref=total.handle, indices=indices, updates=updates, bad_indices_policy="IGNORE"
        )
        return total * 2

    feeds = [np.int32([[0], [3], [-1], [2]]), np.float32([10, 20, 30, 40])]
    results = {to: mn.convert(add, to=to) for to in ("onnx", "tflite")}
    want = add(*feeds).numpy()
    for to, result in results.items():
        got = RUN[to](bytes(result), [*feeds, *result.graph.first_state.values()])
        assert_close(got[:1], [want])
