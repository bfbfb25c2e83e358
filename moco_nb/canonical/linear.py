"""Matrix products."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from moco_nb.canonical.movement import Movement
from moco_nb.canonical.registry import define, require, require_shape, shape_at_rank
from moco_nb.ir import Array, Shape, Value, dims
from moco_nb.ir.declaration import Trait

if TYPE_CHECKING:
    from moco_nb.canonical import Builder


def _matmul_shape(x: Value, y: Value, *, transpose_x: bool, transpose_y: bool) -> Shape:
    require(x.rank >= 2 and y.rank >= 2, "a matrix product needs operands of rank 2 or more")
    rows, inner = x.shape[-2:][:: -1 if transpose_x else 1]
    other, columns = y.shape[-2:][:: -1 if transpose_y else 1]
    dims.unify(inner, other)
    return (*dims.broadcast(x.shape[:-2], y.shape[:-2]), rows, columns)


def _matmul(x: Array, y: Array, *, transpose_x: bool, transpose_y: bool) -> Any:
    return (x.mT if transpose_x else x) @ (y.mT if transpose_y else y)


def _dense_shape(x: Value, weights: Value, bias: Value | None) -> Shape:
    units, inner = shape_at_rank(weights, 2)
    require_shape(bias, (units,), "bias")
    require(x.rank, "a dense layer cannot take a scalar")
    dims.unify(x.shape[-1], inner)
    return (*x.shape[:-1], units)


def _dense(x: Array, weights: Array, bias: Array | None) -> Any:
    return x @ weights.T if bias is None else x @ weights.T + bias


def _decompose_dense(b: Builder, x: Value, weights: Value, bias: Value | None) -> Value:
    y = b.matmul(x, b.transpose(weights, (1, 0)))
    return y + bias if bias else y


MatMul = define(
    "MatMul(x, y, *, transpose_x, transpose_y)",
    "The matrix product over the last two axes. The leading axes broadcast.",
    "linear",
    "number",
    shape=_matmul_shape,
    evaluate=_matmul,
)
Dense = define(
    "Dense(x, weights, bias?)",
    "A fully connected layer, x @ weights.T + bias, with weights [units, inputs] and bias [units].",
    "linear",
    "number",
    traits={Trait.WEIGHTED},
    shape=_dense_shape,
    evaluate=_dense,
    decompose=_decompose_dense,
)


class Linear(Movement):
    def matmul(
        self, x: Value, y: Value, transpose_x: bool = False, transpose_y: bool = False
    ) -> Value:
        """The matrix product. As in numpy, either operand may be a vector."""
        if x.rank == 1:
            product = self.matmul(self.unsqueeze(x, [0]), y, False, transpose_y)
            return self.squeeze(product, [-1 if y.rank == 1 else -2])
        if y.rank == 1:
            return self.squeeze(self.matmul(x, self.unsqueeze(y, [1]), transpose_x), [-1])
        flags = {"transpose_x": bool(transpose_x), "transpose_y": bool(transpose_y)}
        return self.apply(MatMul, x, y, **flags)

    def dense(self, x: Value, weights: Value, bias: Value | None = None) -> Value:
        """A fully connected layer: x @ weights.T + bias."""
        return self.apply(Dense, x, weights, bias)
