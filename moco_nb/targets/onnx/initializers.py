"""Nodes that make a large constant from less data: a tied weight's transpose, or a sparse weight.

onnxruntime folds them as it loads the file, so they cost nothing when the model runs.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.formats.onnx import DTYPE_CODES
from moco_nb.formats.packing import sparse_form
from moco_nb.ir import Array, Constant, Graph, Node, TensorType, Value
from moco_nb.ir.constant import squeezed
from moco_nb.ir.sharing import ConstantPool

_LEAST_SAVING = 1024
"""The bytes that a constant must save to be worth the nodes that make it."""
_DTYPES = "float16", "float32", "float64", "int8", "uint8", "int16", "uint16", "int32", "int64"


class SmallerForms:
    """Finds the smaller forms of one file's constants."""

    def __init__(self, graph: Graph, pool: ConstantPool) -> None:
        self._pool = pool
        self._earlier: dict[Constant, Constant] = {}
        self._nodes: list[Node] = []
        # Only a sparse source pays for counting the zeros in every weight.
        values = (value for node in graph.walk() for value in node.inputs if value)
        self._is_sparse = any(_has_sparse_source(value.const) for value in values)

    def nodes_for(self, const: Constant) -> list[Node]:
        """Nodes whose last output is the constant, or none if it is best stored as it is."""
        self._nodes = []
        if const.dtype in _DTYPES and const.nbytes > _LEAST_SAVING:
            earlier = self._earlier.setdefault(self._pool.weight_key(const), const)
            if earlier is not const and (perm := self._pool.permutation(earlier, const)):
                self._transpose(Value.constant(earlier), perm, const.shape)
            elif self._is_sparse:
                self._scatter(const)
        return self._nodes

    def _transpose(self, x: Value, perm: tuple[int, ...], shape: tuple[int, ...]) -> None:
        if list(perm) != sorted(perm):
            x = self._reshape(x, squeezed(x.static_shape))
            x = self._add("Transpose", x.dtype, tuple([x.shape[i] for i in perm]), x, perm=perm)
        self._reshape(x, shape)

    def _scatter(self, const: Constant) -> None:
        """Stores the elements that are not zero, and a mask with one bit for each element."""
        flat = const.numpy().ravel()
        is_stored = flat.view(f"u{flat.itemsize}") != 0
        mask, values = np.packbits(is_stored), flat[is_stored][None]
        if not values.size or mask.nbytes + values.nbytes > flat.nbytes - _LEAST_SAVING:
            return
        bits_of_byte = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], 1).astype(bool)
        rows = self._add("Cast", "int32", mask.shape, mask, to=DTYPE_CODES["int32"])
        bits = self._add("Gather", "bool", (mask.size, 8), bits_of_byte, rows)
        places = self._add("NonZero", "int64", values.shape, self._reshape(bits, (mask.size * 8,)))
        zero, row = np.zeros((), flat.dtype), (1, flat.size)
        zeros = self._add("Expand", const.dtype, row, zero, np.array(row, np.int64))
        dense = self._add("ScatterElements", const.dtype, row, zeros, places, values, axis=1)
        self._reshape(dense, const.shape)

    def _reshape(self, x: Value, shape: tuple[int, ...]) -> Value:
        if x.shape == shape:
            return x
        return self._add("Reshape", x.dtype, shape, x, np.array(shape, np.int64))

    def _add(
        self, op: str, dtype: str, shape: tuple[Any, ...], *operands: Value | Array, **attrs: Any
    ) -> Value:
        inputs = tuple([x if isinstance(x, Value) else Value.constant(x) for x in operands])
        output = Value(TensorType.of(dtype, shape))
        self._nodes.append(Node(onnx[op], inputs, (output,), attrs, name="constant"))
        return output


def _has_sparse_source(const: object) -> bool:
    if not isinstance(const, Constant) or not const.computation:
        return False
    return bool(sparse_form(const)) or any(map(_has_sparse_source, const.computation.arguments))
