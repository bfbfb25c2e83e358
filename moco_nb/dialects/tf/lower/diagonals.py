"""Ops that read, write or mask the diagonals of matrices."""

from __future__ import annotations

from typing import Any

from moco_nb.canonical import Builder, Size
from moco_nb.canonical.lowerings.elementwise import is_between
from moco_nb.canonical.lowerings.linear import diagonal
from moco_nb.canonical.lowerings.operands import arange, diagonal_offsets, flat
from moco_nb.dialects.tf.dialect import tf
from moco_nb.ir import Value


def _last_two_merged(b: Builder, x: Value) -> Value:
    *batch, rows, columns = b.dims(x)
    return b.reshape(x, [*batch, rows * columns])


def _band(k: Value | None) -> tuple[int, int]:
    """The offsets of the lowest and the highest diagonal."""
    return (k.ints[0], k.ints[-1]) if k else (0, 0)


def _length(b: Builder, rows: Size, columns: Size, offset: Size) -> Value:
    """The number of elements on the diagonal at this offset."""
    return b.minimum(rows + b.minimum(offset, 0), columns - b.maximum(offset, 0))


def _indent(
    b: Builder, rows: Size, columns: Size, offsets: Value, width: Size, align: str
) -> Value:
    """How far a short diagonal is from the start of its row in the packed form."""
    above, below = (int(side == "RIGHT") for side in align.split("_"))
    is_right = b.where(b.greater(offsets, 0), above, below)
    return (width - _length(b, rows, columns, offsets)) * is_right


@tf.op("MatrixSetDiag", "MatrixSetDiagV2", "MatrixSetDiagV3", "BatchMatrixSetDiag")
def matrix_set_diag(
    b: Builder, x: Value, packed: Value, k: Value | None = None, *, align: str = "LEFT_LEFT"
) -> Value:
    (low, high), (*_, rows, columns), width = _band(k), b.dims(x), b.dim(packed, -1)
    row, column = b.unsqueeze(arange(b, rows), [1]), arange(b, columns)
    if low == high == 0 and x.shape[-2] == x.shape[-1]:
        return b.where(b.equal(row, column), b.unsqueeze(packed, [-1]), x)
    offsets = column - row
    is_set = is_between(b, offsets, low, high)
    places = b.minimum(row, column) + _indent(b, rows, columns, offsets, width, align)
    places = b.where(is_set, (high - offsets) * width + places, 0)
    values = packed if low == high else _last_two_merged(b, packed)
    return b.where(is_set, b.gather(values, places, -1), x)


@tf.op("MatrixDiag", "MatrixDiagV2", "MatrixDiagV3", "BatchMatrixDiag")
def matrix_diag(b: Builder, packed: Value, *rest: Any, align: str = "LEFT_LEFT") -> Value:
    k, rows, columns, fill = rest or (None, -1, -1, None)
    (low, high), (*batch, width) = _band(k), b.dims(packed)
    rows, columns = b.size(rows), b.size(columns)
    fewest_rows, fewest_columns = width - min(high, 0), width + max(low, 0)
    if rows == columns == -1:
        rows = columns = b.maximum(fewest_rows, fewest_columns)
    else:
        rows, columns = b.maximum(rows, fewest_rows), b.maximum(columns, fewest_columns)
    shape = [*(batch if low == high else batch[:-1]), rows, columns]
    return matrix_set_diag(b, b.fill(shape, fill or 0, packed.dtype), packed, k, align=align)


tf.op("Diag")(lambda b, x: b.reshape(matrix_diag(b, flat(b, x)), b.dims(x) * 2))


@tf.op("MatrixDiagPart", "MatrixDiagPartV2", "MatrixDiagPartV3", "BatchMatrixDiagPart")
def matrix_diag_part(b: Builder, x: Value, *rest: Value, align: str = "LEFT_LEFT") -> Value:
    k, fill = rest or (None, None)
    (low, high), (*_, rows, columns) = _band(k), b.dims(x)
    if low == high == 0:
        return diagonal(b, x)
    width = _length(b, rows, columns, min(max(low, 0), high))
    offsets = b.const(high) if low == high else b.unsqueeze(b.range(high, low - 1, -1), [1])
    steps = arange(b, width) - _indent(b, rows, columns, offsets, width, align)
    is_real = is_between(b, steps, 0, _length(b, rows, columns, offsets) - 1)
    row = steps - b.minimum(offsets, 0)
    places = b.where(is_real, row * (columns + 1) + offsets, 0)
    return b.where(is_real, b.gather(_last_two_merged(b, x), places, -1), fill or 0)


@tf.op("DiagPart")
def diag_part(b: Builder, x: Value) -> Value:
    sizes = b.dims(x)[: x.rank // 2]
    return b.reshape(diagonal(b, b.reshape(x, [b.product(sizes)] * 2)), sizes)


@tf.op("MatrixBandPart", "BatchMatrixBandPart")
def matrix_band_part(b: Builder, x: Value, below: Value, above: Value) -> Value:
    offsets = diagonal_offsets(b, b.dim(x, -2), b.dim(x, -1))
    sides = (-offsets, b.size(below)), (offsets, b.size(above))
    is_near = (b.logical_or(b.less(most, 0), b.less_equal(away, most)) for away, most in sides)
    return b.where(b.logical_and(*is_near), x, 0)
