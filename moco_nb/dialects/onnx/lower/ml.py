"""The numeric ops of ai.onnx.ml, which scikit-learn pipelines put around a network."""

from __future__ import annotations

import numpy as np

from moco_nb.canonical import Builder
from moco_nb.canonical.lowerings.operands import Ints
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.dialects.onnx.lower.operands import one_of
from moco_nb.dialects.onnx.lower.reductions import lp_normalization
from moco_nb.errors import Unsupported
from moco_nb.ir import Value

Floats = tuple[float, ...]


@onnx.op("ai.onnx.ml.Scaler")
def scaler(b: Builder, x: Value, *, offset: Floats, scale: Floats) -> Value:
    return (b.cast(x, "float32") - offset) * scale


@onnx.op("ai.onnx.ml.Binarizer")
def binarizer(b: Builder, x: Value, *, threshold: float = 0.0) -> Value:
    return b.cast(b.greater(b.cast(x, "float32"), threshold), x.dtype)


@onnx.op("ai.onnx.ml.Normalizer")
def normalizer(b: Builder, x: Value, *, norm: str = "MAX") -> Value:
    one_of("norm", norm, "MAX", "L1", "L2")
    x = b.cast(x, "float32")
    if norm != "MAX":
        return lp_normalization(b, x, p=int(norm[1]))
    size = b.reduce_max(x, [-1], True)
    return x / b.where(b.equal(size, 0), 1, size)


@onnx.op("ai.onnx.ml.ArrayFeatureExtractor")
def array_feature_extractor(b: Builder, x: Value, indices: Value) -> Value:
    return b.gather(b.at_rank(x, 2), b.reshape(indices, [-1]), -1)


@onnx.op("ai.onnx.ml.Imputer")
def imputer(
    b: Builder,
    x: Value,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    replaced = replaced_value_float if imputed_value_floats else replaced_value_int64
    is_missing = b.is_nan(x) if np.isnan(replaced) else b.equal(x, replaced)
    return b.where(is_missing, imputed_value_floats or imputed_value_int64s, x)


@onnx.op("ai.onnx.ml.LinearRegressor")
def linear_regressor(
    b: Builder,
    x: Value,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Value:
    if post_transform != "NONE":
        raise Unsupported(f"its post_transform is {post_transform}")
    weights = b.reshape(b.const(coefficients), [targets, -1])
    bias = b.const(intercepts) if len(intercepts) == targets else None
    return b.dense(b.at_rank(b.cast(x, "float32"), 2), weights, bias)
