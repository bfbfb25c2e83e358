"""Runs a quantised model with its own weights, but without clipping its activations.

Random inputs drive inner tensors past the ranges that real samples calibrated. The error that
comes of this says nothing about the model, and would hide what is wrong with it.
"""

from __future__ import annotations

import math

import numpy as np

from moco_nb.canonical import ops
from moco_nb.canonical.quantization import parameters
from moco_nb.ir import Array, Node, TensorType, Value
from moco_nb.ir.dtypes import value_range
from moco_nb.verify.models import Feed, Model

_MOVES = "shape", "indexing", "quantization"
_MEANT_CEILINGS = 1, 6
"""A range that ends at one of these may stand for an activation, as one that starts at 0 does."""


class Unsaturated:
    """The model in the interpreter, with floats where it has quantised activations."""

    def __init__(self, model: Model, rounds: bool) -> None:
        """Unless it `rounds`, activations are exact, and only the weights' error is left."""
        self._rounds = rounds
        graph, widened, nodes = model.canonical, dict[Value, Value](), []
        self._quantizers: dict[Value, Node] = {}
        self._fed = set(graph.inputs)
        """The inputs and their parts, whose ranges stand for no activation."""
        for node in graph.nodes:
            if node.op is ops.Quantize or any(value in widened for value in node.inputs):
                for value in node.outputs:
                    if value.type.dtype in ("int8", "uint8", "int16", "uint16"):
                        widened[value] = Value(TensorType.of("float32", value.type.shape))
            inputs = tuple(widened.get(value, value) for value in node.inputs)
            outputs = tuple(widened.get(value, value) for value in node.outputs)
            nodes.append(node.replace(inputs=inputs, outputs=outputs))
            if node.op.family in _MOVES and inputs[0] in self._fed:
                self._fed.update(outputs)
            if node.op is ops.Quantize and node.output in widened:
                self._quantizers[outputs[0]] = nodes[-1]
        outputs = tuple(widened.get(value, value) for value in graph.outputs)
        self._model = Model(graph.replace(nodes=nodes, outputs=outputs))
        self._outputs = graph.outputs

    def outputs(self, feed: Feed) -> list[Array]:
        """As real numbers."""
        operands = {node.inputs[0] for node in self._quantizers.values()}
        arrays: dict[Value, Array] = {}

        def observe(value: Value, array: Array) -> Array | None:
            if value in operands:
                arrays[value] = array
            if not (node := self._quantizers.get(value)):
                return None
            steps = _in_steps(arrays[node.inputs[0]], node, may_activate=value not in self._fed)
            return np.rint(steps) if self._rounds else steps

        return list(map(_dequantized, self._model.interpret(feed, observe), self._outputs))


def _in_steps(array: Array, quantizer: Node, may_activate: bool) -> Array:
    """What a Quantize node gives before rounding. It clips only where that is an activation."""
    grid, (low, high) = quantizer.attrs["quantization"], value_range(quantizer.attrs["dtype"])
    ceiling = (high - grid.zero_point) * grid.scale
    is_meant = any(math.isclose(ceiling, meant, rel_tol=0.01) for meant in _MEANT_CEILINGS)
    scales, zero_points = parameters(grid, array.ndim)
    least = low if may_activate and grid.zero_point == low else -math.inf
    most = high if may_activate and is_meant else math.inf
    return np.asarray(np.clip(array / scales + zero_points, least, most), np.float32)


def _dequantized(steps: Array, value: Value) -> Array:
    if not (grid := value.type.quantization):
        return steps
    scales, zero_points = parameters(grid, steps.ndim)
    return np.asarray((steps.astype(np.float32) - zero_points) * scales, np.float32)
