"""Constants that a file stores without their zeros."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from moco_nb.ir import Array, Constant, Node

_READERS = "DENSIFY", "FULLY_CONNECTED"


class SparseConstant(Constant):
    """Dense to whatever reads it, but it remembers how it was stored."""

    __slots__ = ("sparsity", "values")

    def __init__(
        self,
        shape: tuple[int, ...],
        densify: Callable[[], Array],
        values: Array,
        sparsity: Mapping[str, Any],
    ) -> None:
        self.values, self.sparsity = Constant.of(values), sparsity
        super().__init__(self.values.dtype, shape, densify)


def sparse_operand(node: Node) -> SparseConstant | None:
    """The constant that this operator's kernel reads in its sparse form."""
    if node.op.name not in _READERS:
        return None
    consts = (value.const for value in node.inputs if value)
    return next((const for const in consts if isinstance(const, SparseConstant)), None)
