"""Writes a plan out as float ops between Dequantize and Quantize."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from moco_nb.canonical import Builder, ops
from moco_nb.errors import Unsupported
from moco_nb.ir import Graph, Node, Quantization, TensorType, Value
from moco_nb.quantize import kernels
from moco_nb.quantize.grids import (
    LARGEST,
    grid_for,
    nearest,
    stored,
    symmetric_grid,
)
from moco_nb.quantize.layers import Layer
from moco_nb.quantize.plan import Plan, reading
from moco_nb.quantize.rounding import rounded_weights

_BIASES = {"int8": ("int32", 2**30), "int16": ("int64", 2**40)}
"""The dtype, and a size that leaves room for the sum of products."""
_WIDEST_RATIO = 128
"""Of an input's step to the output's. Kernels refuse much more."""
_NARROWEST_RATIO = 2**-30
"""Of an accumulator's step to the output's. Kernels take much less as zero, and lose the bias."""


class Assembly(NamedTuple):
    graph: Graph
    rounded: dict[Value, Value]
    """For each tensor of the float graph that is now held as integers, its dequantised value."""
    left: list[Node]
    """The nodes that compute in float."""


def assemble(plan: Plan, graph: Graph, integer: Collection[Value]) -> Assembly:
    """Quantises the nodes whose first outputs are in `integer`, as far as their ranges allow.

    The inputs and outputs stay float, though with `io_dtype` they are rounded as they will be.
    """
    return _Assembler(plan, graph, integer).run()


def with_integer_ends(graph: Graph, dtype: str) -> Graph:
    """An assembled graph without its first Quantize and last Dequantize nodes."""
    b, inputs, outputs = Builder(), list(graph.inputs), list(graph.outputs)
    replaced = {}
    for index, value in enumerate(graph.inputs):
        if kernels.is_real(value):
            b.name = b.origin = value.name
            (first,) = graph.consumers[value]
            inner = first.output.type
            given = Value(TensorType.of(dtype, value.shape, _as(dtype, first)), value.name)
            inputs[index] = replaced[first.output] = given
            if dtype != inner.dtype:
                replaced[first.output] = b.apply(first.op, b.dequantize(given), **first.attrs)
    for node in graph.nodes:
        if node.output not in replaced:
            b.nodes.append(reading(node, replaced))
    for index, value in enumerate(graph.outputs):
        if kernels.is_real(value):
            last = graph.producers[value]
            b.name, b.origin = last.name, last.origin
            held = replaced.get(last.inputs[0], last.inputs[0])
            outputs[index] = (
                held if held.dtype == dtype else b.quantize(value, dtype, _as(dtype, last))
            )
    return graph.replace(inputs=inputs, nodes=b.nodes, outputs=outputs).pruned()


def _as(dtype: str, node: Node) -> Quantization:
    """The grid of a Quantize or Dequantize, for the dtype of the inputs and outputs."""
    grid: Quantization = node.attrs["quantization"]
    return grid.replace(zero_points=(grid.zero_point + (128 if dtype == "uint8" else 0),))


class _Assembler:
    def __init__(self, plan: Plan, graph: Graph, integer: Collection[Value]) -> None:
        self._plan, self._graph, self._integer = plan, graph, integer
        self._b = Builder()
        self._rounded: dict[Value, Value] = {}
        self._grids: dict[Value, Quantization] = {}
        """Of the keys of `_rounded`."""
        self._states = {v: plan.state_grids.get(v.name) for v in graph.inputs}
        self._copies: dict[tuple[Value, Quantization], Value] = {}

    def run(self) -> Assembly:
        graph, b, left = self._graph, self._b, []
        for value in graph.inputs:
            self._at_boundary(value, value.name)
        for node in graph.nodes:
            if node.output in self._rounded:
                continue
            b.name, b.origin = node.name, node.origin
            if node.output not in self._integer or not self._quantize(node):
                b.nodes.append(reading(node, self._rounded))
                left.append(node)
        # A state goes first, so that another output of the same tensor need not round it again.
        named = list(zip(graph.output_names, graph.outputs))
        ends = {
            name: self._at_boundary(value, name)
            for name, value in sorted(named, key=lambda end: end[0] not in self._plan.state_grids)
        }
        outputs = [ends[name] for name in graph.output_names]
        return Assembly(graph.replace(nodes=b.nodes, outputs=outputs), self._rounded, left)

    def _at_boundary(self, value: Value, name: str) -> Value:
        """An input or an output, rounded if `io_dtype` will make it an integer."""
        self._b.name = self._b.origin = name
        io_dtype = self._plan.options.io_dtype
        if not io_dtype or not kernels.is_real(value):
            return self._rounded.get(value, value)
        if not (grid := self._plan.state_grids.get(name) or self._grid(value)):
            raise Unsupported(
                f"io_dtype={io_dtype!r} needs a finite range for {name!r}, and none is known. "
                "Give calibration= samples that show one, or leave io_dtype= out."
            )
        rounded = self._read(value, grid)
        if value not in self._rounded:
            self._rounded[value], self._grids[value] = rounded, grid
        return rounded

    def _grid(self, value: Value) -> Quantization | None:
        """The grid that a value is on, or would be put on."""
        if not value.const:
            return self._grids.get(value) or self._states.get(value) or self._plan.grid(value)
        low, high = float(value.array.min(initial=0)), float(value.array.max(initial=0))
        return grid_for(low, high, self._plan.dtype) if high - low < LARGEST else None

    def _round(self, real: Value, grid: Quantization, name: str) -> Value:
        integers = self._b.quantize(real, self._plan.dtype, grid)
        if integers.const:
            self._b.nodes.pop()
        rounded = self._b.dequantize(integers)
        if name:
            integers.name, rounded.name = f"{name}/{self._plan.dtype}", f"{name}/rounded"
        return rounded

    def _read(self, value: Value, grid: Quantization) -> Value:
        """The value on this grid, quantised or requantised if it is not there yet."""
        if self._grids.get(value) == grid:
            return self._rounded[value]
        if (value, grid) not in self._copies:
            self._copies[value, grid] = self._round(
                self._rounded.get(value, value), grid, value.name
            )
        return self._copies[value, grid]

    def _quantize(self, node: Node) -> bool:
        """Emits the node's integer form, if it has one that is sound."""
        data = kernels.data_inputs(node)
        if node.op is ops.FakeQuant:
            return self._learned(node)
        only_moves = node.op in kernels.MOVES or node.op is ops.Concat
        is_table = node.op in (ops.Gather, ops.GatherND) and data[0].const
        if only_moves and not is_table and not any(value in self._rounded for value in data):
            return False
        last = kernels.fused_activation(self._graph, node)
        last = last if last and last.output in self._integer else node
        grids = [grid for value in data if (grid := self._grid(value))]
        fixed = kernels.FIXED_GRIDS[self._plan.dtype].get(node.op)
        result = fixed or self._plan.grid(last.output)
        if node.op in kernels.KEEPS_GRID or (node.op in kernels.CLAMPS and not result):
            result = grids[0] if grids else None
        if result and node.op in kernels.JOINS:
            grids = [result] * len(data)
        if not result or len(grids) < len(data) or _is_lopsided(node, grids, result):
            return False
        inputs = [*map(self._read, data, grids), *node.inputs[len(data) :]]
        if node.op in kernels.WEIGHTED:
            inputs[1:], finest = self._weights_and_bias(node, grids[0].scale, result.scale)
            result = result.replace(scales=(max(result.scale, finest),))
        self._b.nodes.append(node.replace(inputs=tuple(inputs)))
        if last is not node:
            self._b.nodes.append(last)
        for value in last.outputs:
            self._rounded[value] = self._round(value, result, value.name or f"{last.name}/result")
            self._grids[value] = result
        return True

    def _learned(self, node: Node) -> bool:
        grid = self._plan.grid(node.output)
        assert grid
        real = self._read(node.inputs[0], grid)
        first, last = node.attrs["levels"]
        if last - first < 255:
            low, high = ((n - 128 - grid.zero_point) * grid.scale for n in (0, last - first))
            real = self._round(self._b.clip(real, low, high), grid, node.output.name)
        self._rounded[node.output], self._grids[node.output] = real, grid
        return True

    def _weights_and_bias(
        self, node: Node, input_scale: float, output_scale: float
    ) -> tuple[list[Value], float]:
        """Also the finest step that the output can have."""
        layer, (matrices, scales) = Layer(node), rounded_weights(self._plan, node)
        dtype, largest = _BIASES[self._plan.dtype]
        bias = self._plan.biases.get(node.output, layer.bias())
        bias = bias - self._plan.drifts.get(node.output, 0)
        finest_step = np.maximum(np.abs(bias) / largest, output_scale * _NARROWEST_RATIO)
        needed = (finest_step / input_scale).reshape(scales.shape)
        if (too_fine := needed > scales).any():
            scales = np.maximum(scales, needed)
            matrices = np.where(too_fine, nearest(layer.matrices(), scales), matrices)
        bias_scales = scales.ravel() * np.float32(input_scale)
        whole = np.rint(bias / bias_scales.astype(np.float64)).astype(dtype)
        _, weights, old_bias = node.inputs
        constants = (
            stored(weights, layer.weights_from(matrices), symmetric_grid(scales)),
            stored(old_bias or Value(), whole, symmetric_grid(bias_scales)),
        )
        return list(map(self._b.dequantize, constants)), float(bias_scales.max() / _WIDEST_RATIO)


def _is_lopsided(node: Node, grids: list[Quantization], result: Quantization) -> bool:
    """Whether one step of an operand swamps the result, as when a mask is added to scores."""
    scales = [grid.scale for grid in grids]
    step = float(np.prod(scales)) if node.op is ops.Mul else max(scales)
    return node.op in kernels.ARITHMETIC and step > _WIDEST_RATIO * result.scale
