"""Matrix products, solvers and factorisations.

Where a factor's sign is free, it is the one that TensorFlow gives.
"""

from __future__ import annotations

import numpy as np

from moco_nb.canonical import Builder, require
from moco_nb.canonical.lowerings import linear
from moco_nb.canonical.lowerings.control import repeat
from moco_nb.canonical.lowerings.linear import diagonal, identity_matrix, line, stacked, unstacked
from moco_nb.canonical.lowerings.operands import Types, Values, arange, diagonal_offsets
from moco_nb.dialects.tf.dialect import tf
from moco_nb.errors import Unsupported
from moco_nb.ir import Value

_MOST_SWEEPS = 40
_LARGEST_JACOBI = 512
_SMALLEST_DIVIDED_SVD = 16
"""From this many columns TensorFlow divides and conquers, which gives vectors of other signs."""


tf.op("MatrixDeterminant", "BatchMatrixDeterminant")(linear.determinant)


tf.op("Einsum", "XlaEinsum")(lambda b, *operands, equation: b.einsum(equation, operands))


@tf.op("MatMul")
def matmul(b: Builder, x: Value, y: Value, *, transpose_a: bool, transpose_b: bool) -> Value:
    require(x.rank == y.rank == 2, "its operands must be matrices")
    return b.matmul(x, y, transpose_a, transpose_b)


@tf.op("SparseMatMul")
def sparse_matmul(b: Builder, x: Value, y: Value, *, transpose_a: bool, transpose_b: bool) -> Value:
    return b.matmul(b.cast(x, "float32"), b.cast(y, "float32"), transpose_a, transpose_b)


@tf.op("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def batch_matmul(
    b: Builder, x: Value, y: Value, *, adj_x: bool, adj_y: bool, output_types: Types
) -> Value:
    dtype = output_types[0].dtype or x.dtype
    return b.matmul(b.cast(x, dtype), b.cast(y, dtype), adj_x, adj_y)


def _transposed(b: Builder, x: Value, wanted: bool = True) -> Value:
    return b.move_axis(x, -1, -2) if wanted else x


def _is_upper(b: Builder, x: Value) -> Value:
    return b.greater(diagonal_offsets(b, *b.dims(x)[-2:]), 0)


def _identities(b: Builder, x: Value, axis: int) -> Value:
    """An identity for each of the stacked matrices, as wide as they are on this axis."""
    size = b.dim(x, axis)
    return b.broadcast_to(identity_matrix(b, size, size, x.dtype), [b.dim(x, 0), size, size])


@tf.op("LogMatrixDeterminant")
def log_determinant(b: Builder, x: Value) -> list[Value]:
    factors, _, sign = linear.lu(b, stacked(b, x))
    pivots = diagonal(b, factors)
    sign = sign * b.reduce_prod(b.sign(pivots), [1])
    return [unstacked(b, y, x) for y in (sign, b.reduce_sum(b.log(abs(pivots)), [1]))]


@tf.op("Lu")
def lu(b: Builder, x: Value, *, output_idx_type: str) -> list[Value]:
    factors, order, _ = linear.lu(b, stacked(b, x))
    return [unstacked(b, factors, x), b.cast(unstacked(b, order, x), output_idx_type)]


@tf.op("Cholesky", "BatchCholesky")
def cholesky(b: Builder, x: Value) -> Value:
    y = b.reshape(linear.cholesky(b, stacked(b, x)), b.shape(stacked(b, x)))
    is_definite = b.reduce_all(b.greater(diagonal(b, y), 0), [1], True)
    is_kept = b.logical_or(b.unsqueeze(is_definite, [2]), _is_upper(b, y))
    return unstacked(b, b.where(is_kept, y, np.nan), x)


@tf.op("MatrixInverse", "BatchMatrixInverse")
def inverse(b: Builder, x: Value, *, adjoint: bool) -> Value:
    matrices = _transposed(b, stacked(b, x), adjoint)
    return unstacked(b, linear.solve(b, matrices, _identities(b, matrices, 1)), x)


@tf.op("MatrixSolve", "BatchMatrixSolve")
def solve(b: Builder, x: Value, rhs: Value, *, adjoint: bool) -> Value:
    matrices = _transposed(b, stacked(b, x), adjoint)
    return unstacked(b, linear.solve(b, matrices, stacked(b, rhs)), rhs)


@tf.op("MatrixTriangularSolve", "BatchMatrixTriangularSolve")
def triangular_solve(b: Builder, x: Value, rhs: Value, *, lower: bool, adjoint: bool) -> Value:
    if x.shape[:-2] != rhs.shape[:-2]:
        batch = b.dims(b.add(*(b.reduce_sum(y, [-2, -1]) for y in (x, rhs))))
        x, rhs = (b.broadcast_to(y, [*batch, *b.dims(y)[-2:]]) for y in (x, rhs))
    matrices = _transposed(b, stacked(b, x), adjoint)
    solved = linear.solve_triangular(b, matrices, stacked(b, rhs), lower != adjoint)
    return unstacked(b, solved, rhs)


@tf.op("MatrixSolveLs", "BatchMatrixSolveLs")
def least_squares(b: Builder, x: Value, rhs: Value, ridge: Value, *, fast: bool) -> Value:
    matrices, targets = stacked(b, x), stacked(b, rhs)
    rows, columns = x.static_dim(-2), x.static_dim(-1)
    if not fast:
        s, u, v = _svd(b, matrices, False)
        cutoff = b.reduce_max(s, [1], True) * (np.finfo(s.dtype).eps * min(rows, columns))
        scales = b.unsqueeze(b.where(b.greater(s, cutoff), 1 / s, 0), [2])
        return unstacked(b, b.matmul(v, b.matmul(u, targets, True) * scales), rhs)
    is_tall = rows >= columns
    gram = b.matmul(matrices, matrices, is_tall, not is_tall)
    gram = gram + _identities(b, gram, 1) * b.cast(ridge, gram.dtype)
    if is_tall:
        return unstacked(b, linear.solve(b, gram, b.matmul(matrices, targets, True)), rhs)
    return unstacked(b, b.matmul(matrices, linear.solve(b, gram, targets), True), rhs)


def _dense_tridiagonal(b: Builder, above: Value, middle: Value, below: Value) -> Value:
    """Each operand is [..., 1, n], with an entry for each row."""
    size = b.dim(middle, -1)
    offsets, y = diagonal_offsets(b, size, size), b.const(0, middle.dtype)
    for offset, entries in ((1, above), (0, middle), (-1, below)):
        y = b.where(b.equal(offsets, offset), _transposed(b, entries), y)
    return y


@tf.op("TridiagonalSolve")
def tridiagonal_solve(b: Builder, diagonals: Value, rhs: Value) -> Value:
    return solve(b, _dense_tridiagonal(b, *b.split(diagonals, -2, 3)), rhs, adjoint=False)


@tf.op("TridiagonalMatMul")
def tridiagonal_matmul(b: Builder, above: Value, middle: Value, below: Value, rhs: Value) -> Value:
    return b.matmul(_dense_tridiagonal(b, above, middle, below), rhs)


def _householder(b: Builder, x: Value, pivoting: bool) -> Values:
    """QR decomposition by Householder reflections: Q, R and the permutation P of X P = Q R."""
    _, height, width = b.dims(x)
    rows = b.unsqueeze(arange(b, height), [1])

    def reflect(b: Builder, k: Value, q: Value, r: Value, p: Value) -> list[Value]:
        if pivoting:
            norms = b.reduce_sum(b.square(b.where(b.less(rows, k), 0, r)), [1])
            best = b.argmax(b.where(b.less(arange(b, width), k), -1, norms), 1)
            r, p = (b.gather(y, linear.swap_order(b, width, k, best), 2, 1) for y in (r, p))
        column = line(b, r, k, 2)
        head, tail = line(b, column, k, 1), b.where(b.greater(rows, k), column, 0)
        rest = b.reduce_sum(b.square(tail), [1], True)
        norm = b.sqrt(b.square(head) + rest)
        lead = head + b.where(b.less(head, 0), -norm, norm)
        v = b.where(b.equal(rows, k), lead, tail)
        w = b.where(b.greater(rest, 0), v / (abs(lead) * norm), 0)
        q = q - b.matmul(q, v) * _transposed(b, w)
        return [q, r - w * b.matmul(v, r, True), p]

    start = [_identities(b, x, 1), x, _identities(b, x, 2)]
    last = repeat(b, b.minimum(height, width), reflect, start)
    q, r, p = (b.reshape(new, b.shape(old)) for new, old in zip(last, start))
    return q, b.where(b.greater(rows, arange(b, width)), 0, r), p


@tf.op("Qr")
def qr(b: Builder, x: Value, *, full_matrices: bool) -> list[Value]:
    q, r, _ = _householder(b, stacked(b, x), pivoting=False)
    if not full_matrices:
        rank = b.minimum(*b.dims(r)[1:])
        q, r = b.slice_axis(q, 2, 0, rank), b.slice_axis(r, 1, 0, rank)
    return [unstacked(b, q, x), unstacked(b, r, x)]


def _rotations(b: Builder, block: Value) -> Values:
    """The L and R for which L' B R is diagonal, for each 2 x 2 block B."""

    def entries(block: Value) -> Values:
        return b.split(b.reshape(block, [-1, 4]), 1, 4)

    def rotation(cotangent: Value, is_needed: Value) -> Value:
        sin = b.where(is_needed, b.rsqrt(b.square(cotangent) + 1), 0)
        cos = b.where(b.greater(sin, 0), cotangent * sin, 1)
        return b.reshape(b.concat([cos, sin, -sin, cos], 1), [-1, 2, 2])

    first, upper, lower, last = entries(block)
    skew = lower - upper
    symmetrising = rotation((first + last) / skew, b.not_equal(skew, 0))
    first, upper, _, last = entries(b.matmul(symmetrising, block))
    tau = (first - last) / (abs(upper) * 2)
    size = abs(tau) + b.sqrt(b.square(tau) + 1)
    turn = rotation(size, b.not_equal(upper, 0))
    is_backwards = b.unsqueeze(b.equal(b.greater(tau, 0), b.greater(upper, 0)), [2])
    right = b.where(is_backwards, _transposed(b, turn), turn)
    return b.matmul(symmetrising, right, True), right


def _jacobi(b: Builder, x: Value) -> Values:
    """The SVD of stacked square matrices, by two-sided Jacobi rotations."""
    if (size := x.static_dim(1)) > _LARGEST_JACOBI:
        raise Unsupported(f"matrices of more than {_LARGEST_JACOBI} rows and columns are too large")
    count, precision = size * (size - 1) // 2, 2 * float(np.finfo(x.dtype).eps)
    pairs, unit = np.stack(np.tril_indices(size, -1), 1), identity_matrix(b, size, size, x.dtype)
    scale = b.reduce_max(abs(x), [1, 2], True)
    scale = b.where(b.equal(scale, 0), 1, scale)

    def is_large(b: Builder, w: Value) -> Value:
        limit = b.reduce_max(abs(w * unit), [1, 2], True) * precision
        return b.greater(abs(w * (1 - unit)), limit)

    def rotate(b: Builder, i: Value, w: Value, u: Value, v: Value) -> list[Value]:
        plane = b.gather(unit, b.gather(b.const(pairs, "int32"), i))

        def block_of(w: Value) -> Value:
            return b.matmul(b.matmul(plane, w), plane, False, True)

        flags = block_of(b.cast(is_large(b, w), w.dtype))
        is_needed = b.greater(b.reduce_max(flags, [1, 2], True), 0)
        left, right = (
            b.matmul(b.where(is_needed, turn - np.eye(2), 0), plane)
            for turn in _rotations(b, block_of(w))
        )

        def turned(y: Value, change: Value) -> Value:
            return y + b.matmul(b.matmul(y, plane, False, True), change)

        w = _transposed(b, turned(_transposed(b, turned(w, right)), left))
        return [w, turned(u, left), turned(v, right)]

    def goes_on(b: Builder, sweeps: Value, w: Value, *_: Value) -> Value:
        return b.logical_and(b.less(sweeps, _MOST_SWEEPS), b.reduce_any(is_large(b, w)))

    def sweep(b: Builder, sweeps: Value, *state: Value) -> list[Value]:
        return [sweeps + 1, *repeat(b, count, rotate, state)]

    start = [x / scale, _identities(b, x, 1), _identities(b, x, 1)]
    state = b.while_loop(goes_on, sweep, [b.const(0), *start])[1:] if count else start
    w, u, v = (b.reshape(y, b.shape(x)) for y in state)
    signed = diagonal(b, w * scale)
    values, order = b.top_k(abs(signed), size)
    u = b.where(b.unsqueeze(b.less(signed, 0), [1]), -u, u)
    return values, b.gather(u, order, 2, 1), b.gather(v, order, 2, 1)


def _svd(b: Builder, x: Value, full: bool) -> Values:
    rows, columns = x.static_dim(1), x.static_dim(2)
    if rows == columns:
        return _jacobi(b, x)
    is_wide, rank = rows < columns, min(rows, columns)
    q, r, p = _householder(b, _transposed(b, x, is_wide), pivoting=True)
    values, *vectors = _jacobi(b, _transposed(b, b.slice_axis(r, 1, 0, rank), is_wide))
    long, short = vectors[:: -1 if is_wide else 1]
    used, spare = b.split(q, 2, [rank, abs(rows - columns)])
    long = b.concat([b.matmul(used, long), *[spare] * full], 2)
    return values, *(long, b.matmul(p, short))[:: -1 if is_wide else 1]


@tf.op("Svd", "BatchSvd")
def svd(b: Builder, x: Value, *, compute_uv: bool, full_matrices: bool) -> list[Value]:
    values, *vectors = (unstacked(b, y, x) for y in _svd(b, stacked(b, x), full_matrices))
    if compute_uv and x.static_dim(-1) >= _SMALLEST_DIVIDED_SVD:
        reason = "singular vectors of this size would differ from TensorFlow's in their signs"
        vectors = [b.refused(reason, y.type) for y in vectors]
    return [values, *vectors] if compute_uv else [values, *[b.const([], x.dtype)] * 2]


@tf.op("SelfAdjointEigV2", "BatchSelfAdjointEigV2")
def eigenvalues(b: Builder, x: Value, *, compute_v: bool) -> list[Value]:
    """Shifted to be positive, the eigenvalues are singular values. Reads the lower triangle."""
    matrices = stacked(b, x)
    matrices = b.where(_is_upper(b, x), _transposed(b, matrices), matrices)
    shift = b.reduce_max(b.reduce_sum(abs(matrices), [2]), [1], True)
    lift = _identities(b, matrices, 1) * b.unsqueeze(shift, [2])
    values = unstacked(b, shift - _jacobi(b, lift - matrices)[0], x)
    reason = "eigenvectors would differ from TensorFlow's in their signs"
    return [values, b.refused(reason, x.type) if compute_v else b.const([], x.dtype)]
