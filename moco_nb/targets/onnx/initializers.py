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
_LONGEST_STEP = 255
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
        """Stores the elements that are not zero, each with one byte for the step to its place."""
        flat = const.numpy().ravel()
        is_stored = flat.view(f"u{flat.itemsize}") != 0
        is_stored[::_LONGEST_STEP] = True
        places = np.flatnonzero(is_stored)
        if len(places) * (flat.itemsize + 1) > flat.nbytes - _LEAST_SAVING:
            return
        short_steps = np.diff(places, prepend=0).astype(np.uint8)
        steps = self._add("Cast", "int64", places.shape, short_steps, to=DTYPE_CODES["int64"])
        indices = self._add("CumSum", "int64", places.shape, steps, np.array(0, np.int64))
        zero, size = np.zeros((), flat.dtype), np.array(flat.shape, np.int64)
        zeros = self._add("Expand", const.dtype, flat.shape, zero, size)
        dense = self._add("ScatterElements", const.dtype, flat.shape, zeros, indices, flat[places])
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
