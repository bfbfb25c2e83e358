"""The custom operators that LiteRT has kernels for, and Flex ops, which are TensorFlow's."""

from __future__ import annotations

from typing import Any

import numpy as np

from moco_nb.canonical import Builder, require
from moco_nb.canonical.lowerings.detection import DETECTION, detections
from moco_nb.canonical.lowerings.operands import Types, Values
from moco_nb.canonical.lowerings.warps import dense_image_warp
from moco_nb.dialects.tf import lower, tf  # noqa: F401  (registers the lowerings)
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.dialects.tfl.lower.operands import computes, real_operands
from moco_nb.errors import Unsupported
from moco_nb.formats.flexbuffer import flex_op, options_of
from moco_nb.formats.tensorflow.signatures import signature_of
from moco_nb.ir import Value
from moco_nb.ir.lowering import Lowering

_LONGEST_DIRECT_HADAMARD = 128

computes("DenseImageWarp")(dense_image_warp)


@tfl.op(DETECTION)
def detection(b: Builder, *inputs: Value, custom_options: bytes = b"") -> Values:
    require(len(inputs) == 3 and all(inputs), "it needs boxes, scores and anchors")
    options = Lowering(detections).arguments(options_of(custom_options))
    return detections(b, *(real_operands(b, x)[0] for x in inputs), **options)


@tfl.op("AudioSpectrogram", "Mfcc", "MaxPoolWithArgmax")
def as_tensorflow(b: Builder, *inputs: Value, op_name: str, custom_options: bytes = b"") -> Any:
    signature, options = signature_of(op_name), options_of(custom_options)
    assert signature
    attrs = signature.defaults | {key: options[key] for key in options.keys() & signature.kinds}
    if op_name == "Mfcc":  # LiteRT reads these as integers.
        attrs |= {key: int(value) for key, value in attrs.items() if key.endswith("limit")}
    return tf[op_name].lower(
        b, inputs, attrs | {"Targmax": "int32"} if "Pool" in op_name else attrs
    )


@tfl.op("Flex")
def flex(b: Builder, *inputs: Value, custom_options: bytes = b"", output_types: Types) -> Any:
    """Variables and functions are not in the operator, but elsewhere in TensorFlow's runtime."""
    name, attrs = flex_op(custom_options)
    dtypes = {type_.dtype for type_ in (*[x.type for x in inputs if x], *output_types)}
    signature = signature_of(name)
    has_function = signature and any("func" in kind for kind in signature.kinds.values())
    if not tf[name].lowering or name in tf.typed_only or has_function or "resource" in dtypes:
        raise Unsupported(f"it is a Flex op, and TensorFlow's {name} cannot be lowered here")
    if "variant" in dtypes:
        raise Unsupported("it is a Flex op on a list that an op with no lowering uses too")
    return tf[name].lower(b, inputs, attrs, regions=(), output_types=output_types)


@computes("NumericVerify")
def numeric_verify(b: Builder, rounded: Value, exact: Value) -> Value:
    """The quantisation debugger's op gives the error of a quantised tensor."""
    return rounded - exact


@computes("aeq.hadamard_rotation")
def hadamard_rotation(b: Builder, x: Value, *, custom_options: bytes = b"") -> Value:
    """An orthonormal Walsh-Hadamard transform of each block of the last axis.

    A long one is a Kronecker product of shorter ones, so that its matrices stay small.
    """
    options = options_of(custom_options)
    size, signs = options.get("hadamard_size", 0), options.get("random_binary_vector", ())
    require(size > 0 and size & (size - 1) == 0, "its size is not a power of 2")
    if any(sign != 1 for sign in signs):
        raise Unsupported("it flips signs, which releases of LiteRT treat differently")
    y, left = x, size
    while left > 1:
        part = min(left, _LONGEST_DIRECT_HADAMARD)
        shared_bits = np.bitwise_count(np.arange(part)[:, None] & np.arange(part))
        matrix = b.const((-1.0) ** shared_bits / part**0.5, "float32")
        y = b.transpose(b.dense(b.reshape(y, [-1, size // part, part]), matrix), (0, 2, 1))
        left //= part
    return b.reshape(y, b.shape(x))


@computes("odml.scaled_dot_product_attention")
def attention(b: Builder, *inputs: Value, custom_options: bytes = b"") -> Value:
    """The query, key and value are [batch, length, heads, size]."""
    options = options_of(custom_options)
    require(len(inputs) in (3, 4) and all(inputs[:3]), "it needs a query, a key and a value")
    parts, mask = [b.move_axis(x, 1, 2) for x in inputs[:3]], (*inputs, None)[3]
    how = {"scale": options.get("scale"), "soft_cap": options.get("logit_cap", 0)}
    return b.move_axis(b.attention(parts[0], parts[1], parts[2], mask, **how), 2, 1)
