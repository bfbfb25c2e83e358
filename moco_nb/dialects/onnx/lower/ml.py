"""The ops of ai.onnx.ml for scikit-learn's linear models, networks and preprocessing."""

from __future__ import annotations

from typing import Any

import numpy as np

from moco_nb.canonical import Builder, require
from moco_nb.canonical.lowerings.operands import Ints
from moco_nb.canonical.lowerings.tables import look_up
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.dialects.onnx.lower.operands import one_of
from moco_nb.dialects.onnx.lower.reductions import lp_normalization
from moco_nb.errors import Unsupported
from moco_nb.ir import Array, Value

Floats = tuple[float, ...]
Texts = tuple[str, ...]
_DTYPES = {"float": "float32", "int64": "int64", "string": "string"}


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
    return b.at_rank(b.gather(x, b.reshape(indices, [-1]), -1), 2)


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
    return _scores(b, x, coefficients, intercepts, targets)


def _scores(b: Builder, x: Value, coefficients: Floats, intercepts: Floats, count: int) -> Value:
    weights = b.reshape(b.const(coefficients), [count, -1])
    bias = b.const(intercepts) if len(intercepts) == count else None
    return b.dense(b.at_rank(b.cast(x, "float32"), 2), weights, bias)


def _array(items: Any, kind: str) -> Array:
    """The items of an attribute, of the kind "float", "int64" or "string"."""
    if kind == "string":
        return np.array([text.encode() for text in items], object)
    return np.array(items, _DTYPES[kind])


# `multi_class` says only how the model was trained.
@onnx.op("ai.onnx.ml.LinearClassifier", harmless=["multi_class"])
def linear_classifier(
    b: Builder,
    x: Value,
    *,
    coefficients: Floats,
    intercepts: Floats,
    classlabels_ints: Ints = (),
    classlabels_strings: Texts = (),
    post_transform: str = "NONE",
) -> list[Value]:
    """Gives labels and scores. One score for two classes is that of the second."""
    kind = "string" if classlabels_strings else "int64"
    labels = _array(classlabels_strings or classlabels_ints, kind)
    scores = _scores(b, x, coefficients, intercepts, len(intercepts))
    if len(intercepts) == 1 and len(labels) == 2:
        if post_transform not in ("NONE", "LOGISTIC"):
            raise Unsupported(f"it has one score for two classes, and then {post_transform}")
        best = b.cast(b.greater(b.squeeze(scores, [1]), 0), "int32")
        second = b.sigmoid(scores) if post_transform == "LOGISTIC" else scores
        return [b.gather(b.const(labels), best), b.concat([1 - second, second], 1)]
    require(len(labels) == len(intercepts), "it does not have one score for each class")
    best = b.gather(b.const(labels), b.argmax(scores, 1))
    transforms: dict[str, Any] = {"NONE": b.identity, "SOFTMAX": b.softmax, "LOGISTIC": b.sigmoid}
    if post_transform not in transforms:
        raise Unsupported(f"its post_transform is {post_transform}")
    return [best, transforms[post_transform](scores)]


@onnx.op("ai.onnx.ml.ZipMap", harmless=["classlabels_int64s", "classlabels_strings"])
def zip_map(b: Builder, scores: Value) -> Value:
    """No target has maps, so the scores stay a matrix. The importer's note names its columns."""
    return b.at_rank(scores, 2)


@onnx.op("ai.onnx.ml.LabelEncoder")
def label_encoder(
    b: Builder,
    x: Value,
    *,
    keys_int64s: Ints = (),
    keys_strings: Texts = (),
    values_floats: Floats = (),
    values_int64s: Ints = (),
    values_strings: Texts = (),
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Value:
    keys = _array(keys_strings or keys_int64s, "string" if keys_strings else "int64")
    kind = "float" if values_floats else "string" if values_strings else "int64"
    default = {"float": default_float, "string": default_string, "int64": default_int64}[kind]
    values = _array([*values_floats, *values_int64s, *values_strings, default], kind)
    return look_up(b, keys, values[:-1], x, b.const(values[-1:]))


@onnx.op("ai.onnx.ml.OneHotEncoder", harmless=["zeros"])  # Without it, a new category is an error.
def one_hot_encoder(
    b: Builder, x: Value, *, cats_int64s: Ints = (), cats_strings: Texts = ()
) -> Value:
    categories = _array(cats_strings or cats_int64s, "string" if cats_strings else "int64")
    x = x if cats_strings else b.cast(x, "int64")
    return b.cast(b.equal(b.unsqueeze(x, [-1]), b.const(categories)), "float32")
