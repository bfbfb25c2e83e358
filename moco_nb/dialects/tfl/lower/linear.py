"""Matrix products."""

from __future__ import annotations

from typing import Any

from moco_nb.canonical import Builder, require
from moco_nb.canonical.lowerings.operands import Types, flat
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.dialects.tfl.lower.operands import computes, on_reals, weighted_operands
from moco_nb.errors import Unsupported
from moco_nb.ir import Value, forwards

_dense = on_reals(lambda b, *operands: b.dense(*operands), weighted_operands)


def _unshuffled(weights: Value) -> Value:
    """Undoes SHUFFLED4x16INT8: blocks of 4 rows and 16 columns, with each top bit flipped."""
    rows, columns = weights.static_shape
    require(weights.dtype == "uint8" and not (rows % 4 or columns % 16), "it cannot be shuffled so")
    blocks = (weights.array ^ 0x80).reshape(rows // 4, columns // 16, 4, 16)
    matrix = blocks.swapaxes(1, 2).reshape(rows, columns)
    return Value.constant(matrix, weights.name, weights.type.quantization)


@tfl.op("FULLY_CONNECTED")
@forwards(_dense)
def fully_connected(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    weights_format: str = "DEFAULT",
    keep_num_dims: bool = False,
    **attrs: Any,
) -> Any:
    if weights_format != "DEFAULT":
        y = fully_connected(b, x, _unshuffled(weights), bias, keep_num_dims=keep_num_dims, **attrs)
        return [y, b.identity(x)]  # The second output is the kernel's scratch space, shaped as x.
    is_matrix = x.type.shape is not None and x.shape[1:] == weights.shape[1:]
    if not keep_num_dims and not is_matrix:
        x = b.reshape(x, [-1, b.dim(weights, 1)])
    return _dense(b, x, weights, bias and flat(b, bias), **attrs)


@computes("BATCH_MATMUL")
def batch_matmul(
    b: Builder, x: Value, y: Value, *, adj_x: bool = False, adj_y: bool = False, output_types: Types
) -> Value:
    if output_types[0].dtype == "int32" and x.dtype == "float32":
        raise Unsupported("it gives the unscaled sums of quantised operands")
    dtype = "int32" if x.dtype == "int8" else x.dtype
    return b.matmul(b.cast(x, dtype), b.cast(y, dtype), adj_x, adj_y)
