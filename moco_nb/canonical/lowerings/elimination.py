"""Gaussian elimination and its kin, as loops over stacks of matrices of rank 3."""

from __future__ import annotations

from collections.abc import Sequence

from moco_nb.canonical import Builder, Size
from moco_nb.canonical.lowerings.control import repeat
from moco_nb.canonical.lowerings.operands import arange, merge_leading, widened
from moco_nb.ir import Value


def stacked(b: Builder, x: Value) -> Value:
    """With one batch axis."""
    return merge_leading(b, widened(b, x), x.rank - 2)


def unstacked(b: Builder, y: Value, like: Value) -> Value:
    """With the batch axes of the matrices `like`, and their dtype unless `y` holds indices."""
    y = b.reshape(y, [*b.dims(like)[:-2], *b.dims(y)[1:]])
    return y if y.dtype == "int32" else b.cast(y, like.dtype)


def identity_matrix(b: Builder, rows: Size, columns: Size, dtype: str) -> Value:
    return b.cast(b.one_hot(arange(b, rows), columns), dtype)


def diagonal(b: Builder, x: Value) -> Value:
    *batch, rows, columns = b.dims(x)
    places = arange(b, b.minimum(rows, columns)) * (columns + 1)
    return b.gather(b.reshape(x, [*batch, rows * columns]), places, -1)


def line(b: Builder, x: Value, position: Value, axis: int) -> Value:
    """One row or column, at the same rank."""
    return b.gather(x, b.unsqueeze(position, [0]), axis)


def swap_order(b: Builder, count: Size, first: Value, others: Value) -> Value:
    """For each matrix, the permutation that swaps `first` with its entry in `others`."""
    places, others = arange(b, count), b.unsqueeze(others, [1])
    return b.where(b.equal(places, first), others, b.where(b.equal(places, others), first, places))


def lu(b: Builder, x: Value) -> Sequence[Value]:
    """With partial pivoting: both factors in one matrix, the order of rows, and its sign."""
    batch, size, _ = b.dims(x)
    columns = arange(b, size)
    rows = b.unsqueeze(columns, [1])

    def eliminate(b: Builder, k: Value, x: Value, order: Value, sign: Value) -> list[Value]:
        best = b.argmax(b.where(b.less(columns, k), -1, abs(b.gather(x, k, 2))), 1)
        swap = swap_order(b, size, k, best)
        x = b.gather(x, swap, 1, 1)
        row = line(b, x, k, 1)
        pivot, is_below = line(b, row, k, 2), b.greater(rows, k)
        divisor = b.where(b.equal(pivot, 0), 1, pivot)
        factors = b.where(is_below, line(b, x, k, 2) / divisor, 0)
        x = x - factors * b.where(b.greater(columns, k), row, 0)
        x = b.where(b.logical_and(is_below, b.equal(columns, k)), factors, x)
        return [x, b.gather(order, swap, 1, 1), b.where(b.equal(best, k), sign, -sign)]

    start = [x, b.broadcast_to(columns, [batch, size]), b.fill([batch], 1, x.dtype)]
    return repeat(b, size, eliminate, start)


def determinant(b: Builder, x: Value) -> Value:
    """Of matrices with any batch axes."""
    factors, _, sign = lu(b, stacked(b, x))
    return unstacked(b, b.reduce_prod(diagonal(b, factors), [1]) * sign, x)


def solve_triangular(
    b: Builder, matrix: Value, rhs: Value, lower: bool, unit_diagonal: bool = False
) -> Value:
    """Reads only the named triangle."""
    size = b.dim(matrix, 1)
    rows = b.unsqueeze(arange(b, size), [1])

    def substitute(b: Builder, i: Value, y: Value) -> list[Value]:
        k = i if lower else size - 1 - i
        column, solved = line(b, matrix, k, 2), line(b, y, k, 1)
        solved = solved if unit_diagonal else solved / line(b, column, k, 1)
        is_pending = (b.greater if lower else b.less)(rows, k)
        y = b.where(is_pending, y - column * solved, y)
        return [b.where(b.equal(rows, k), solved, y)]

    return b.reshape(repeat(b, size, substitute, [rhs])[0], b.shape(rhs))


def solve(b: Builder, matrix: Value, rhs: Value) -> Value:
    factors, order, _ = lu(b, matrix)
    halfway = solve_triangular(b, factors, b.gather(rhs, order, 1, 1), True, unit_diagonal=True)
    return solve_triangular(b, factors, halfway, False)


def cholesky(b: Builder, x: Value) -> Value:
    """Reads only the lower triangle."""
    columns = arange(b, b.dim(x, 1))
    rows = b.unsqueeze(columns, [1])

    def eliminate(b: Builder, k: Value, x: Value) -> list[Value]:
        column = line(b, x, k, 2)
        column = b.where(b.less(rows, k), 0, column / b.sqrt(line(b, column, k, 1)))
        rest = x - column * b.transpose(column, (0, 2, 1))
        return [b.where(b.equal(columns, k), column, b.where(b.less(columns, k), x, rest))]

    return repeat(b, b.dim(x, 1), eliminate, [x])[0]
