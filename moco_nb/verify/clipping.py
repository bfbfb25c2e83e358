"""Runs a quantised model as if its tensors did not saturate.

Random inputs drive inner tensors past the ranges that real samples calibrated. The error that
comes of this says nothing about the model.
"""

from __future__ import annotations

import math

import numpy as np

from moco_nb.canonical import ops
from moco_nb.ir import Array, Quantization, TensorType, Value
from moco_nb.ir.dtypes import value_range
from moco_nb.ir.emitter import flattened
from moco_nb.verify.models import Feed, Model

_MEANT_CEILINGS = 1, 6
"""A range that ends at one of these may stand for an activation, as one that starts at 0 does."""


class Unsaturated:
    """The model in the interpreter, with each quantised tensor widened to 32 bits."""

    def __init__(self, model: Model) -> None:
        graph, wide, nodes = model.graph, dict[Value, Value](), []
        self._limits: dict[Value, tuple[float, float]] = {}
        for node in flattened(graph.nodes):
            if all(value.const for value in node.outputs):
                continue
            attrs, is_moved = node.attrs, any(value in wide for value in node.inputs)
            if node.op is ops.Quantize:
                attrs = {**attrs, "dtype": "int32"}
            for value in node.outputs if is_moved or node.op is ops.Quantize else ():
                if value.type.dtype in ("int8", "uint8", "int16"):
                    wide[value] = Value(TensorType.of("int32", value.type.shape), value.name)
            if node.op is ops.Quantize and node.output in wide:
                self._limits[wide[node.output]] = _meant_limits(node.output, attrs["quantization"])
            inputs, outputs = (
                tuple(wide.get(v, v) for v in vs) for vs in (node.inputs, node.outputs)
            )
            nodes.append(node.replace(inputs=inputs, outputs=outputs, attrs=attrs))
        self.can_saturate = bool(self._limits)
        self._model = Model(
            graph.replace(nodes=nodes, outputs=[wide.get(v, v) for v in graph.outputs])
        )

    def outputs(self, feed: Feed) -> list[Array]:
        def limit(value: Value, array: Array) -> Array | None:
            limits = self._limits.get(value)
            return np.clip(array, *limits).astype(array.dtype) if limits else None

        return self._model.interpret(feed, limit)


def _meant_limits(value: Value, grid: Quantization) -> tuple[float, float]:
    """The integers at which saturation does the work of an activation, or else infinities."""
    (low, high), zero_point = value_range(value.dtype), grid.zero_points[0]
    ceiling = (high - zero_point) * grid.scales[0]
    is_meant = any(math.isclose(ceiling, meant, rel_tol=0.01) for meant in _MEANT_CEILINGS)
    return low if zero_point == low else -math.inf, high if is_meant else math.inf
