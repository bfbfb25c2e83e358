"""Prepares a quantised graph, still in Canonical, for onnxruntime's integer kernels."""

from __future__ import annotations

from collections import Counter

import numpy as np

from moco_nb.canonical import ops
from moco_nb.ir import Constant, Graph, Node, Quantization, Value
from moco_nb.rewrite import GraphPass, Log, Match, Replacement, RulePass
from moco_nb.targets.saturation import can_saturate, is_depthwise

unsigned_activations = RulePass(
    "unsigned_activations",
    "Holds 8-bit activations as uint8, the only form that onnxruntime fuses on every processor.",
)


def _raised(quantization: Quantization) -> Quantization:
    return quantization.replace(zero_points=quantization.zero_points + 128)


def _raised_constant(signed: Value) -> Value:
    """Flipping the top bit of an int8 gives the uint8 that is 128 higher."""
    const = signed.const
    assert const
    flipped = Constant(
        "uint8",
        const.shape,
        lambda: np.asarray(const.numpy().view(np.uint8) ^ 128),
        const.steps + 1,
    )
    raised = Value.constant(flipped, signed.name)
    raised.origin = signed.origin
    return raised


@unsigned_activations.rule(ops.Dequantize)
def raise_activation(m: Match) -> Replacement:
    """The same grid, 128 steps higher. A graph output keeps a Quantize of its own."""
    rounding = m.producer(0, ops.Quantize)
    if rounding is None or rounding.output.dtype != "int8":
        return None
    raised = m.b.quantize(rounding.inputs[0], "uint8", _raised(rounding.attrs["quantization"]))
    raised.name = rounding.output.name if m.uses(rounding.output) == 1 else ""
    return m.b.dequantize(raised, _raised(m.attrs["quantization"]))


@unsigned_activations.rule(ops.Dequantize)
def move_real_numbers(m: Match) -> Replacement:
    """Puts a reshape between a pair of its own, so that the tensors on both sides can be raised."""
    move = m.sole_producer(0, ops.Reshape, ops.Squeeze, ops.Unsqueeze, ops.Transpose)
    grid = m.attrs["quantization"]
    if not move or move.output.dtype != "int8" or grid.axis is not None:
        return None
    source = move.inputs[0]
    real = m.b.dequantize(source, grid)
    real = real if m.producer(source, ops.Quantize) else _rounded(m, real, grid)
    return _rounded(m, m.b.apply(move.op, real, *move.inputs[1:], **move.attrs), grid)


def _rounded(m: Match, x: Value, grid: Quantization) -> Value:
    return m.b.dequantize(m.b.quantize(x, "uint8", _raised(grid)))


@unsigned_activations.rule(ops.Dequantize)
def raise_input(m: Match) -> Replacement:
    (x,), grid = m.inputs, m.attrs["quantization"]
    if x.const or x.dtype != "int8" or m.output not in m.graph.producers:
        return None
    return _rounded(m, m.b.dequantize(x, grid), grid)


@unsigned_activations.rule(ops.Quantize)
def raise_output(m: Match) -> Replacement:
    if m.output.dtype != "int8" or m.output not in m.graph.outputs or m.producer(0, ops.Dequantize):
        return None
    grid = m.attrs["quantization"]
    return m.b.quantize(_rounded(m, m.inputs[0], grid), "int8", grid)


@unsigned_activations.rule(ops.Add, ops.Mul, ops.Concat)
def raise_constants(m: Match) -> Replacement:
    """These kernels take all their operands in one dtype."""
    stored = [m.producer(value, ops.Dequantize) for value in m.inputs]
    if not any(node and node.inputs[0].dtype == "uint8" for node in stored):
        return None
    operands = list(m.inputs)
    for i, node in enumerate(stored):
        if node and node.inputs[0].const and node.inputs[0].dtype == "int8":
            steps = _raised_constant(node.inputs[0])
            operands[i] = m.b.dequantize(steps, _raised(node.attrs["quantization"]))
    return None if operands == list(m.inputs) else m.b.emit(m.node.op, operands, m.attrs)


def _raise_weights(graph: Graph, log: Log) -> Graph:
    if ops.Dequantize not in graph.ops:
        return graph
    uses: Counter[Constant] = Counter()
    has_byte_activations = False
    for part in (graph, *(region for node in graph.walk() for region in node.regions)):
        for node in part.nodes:
            if node.op is ops.Dequantize and (const := node.inputs[0].const):
                uses[const] += part.use_counts[node.output]
            elif node.op is ops.Dequantize:
                has_byte_activations |= node.inputs[0].dtype in ("int8", "uint8")
    rules = RulePass("unsigned_weights", "")
    raised: dict[Constant, Value] = {}

    @rules.rule(ops.Dequantize)
    def raise_weights(m: Match) -> Replacement:
        (weights,) = m.inputs
        if not weights.const or weights.dtype != "int8":
            return None
        # With session.x64quantprecision=1, onnxruntime cannot load int8 weights that are shared.
        is_shared = uses[weights.const] > 1
        if not is_shared and (not has_byte_activations or _is_read_exactly(m)):
            return None
        unsigned = raised.setdefault(weights.const, _raised_constant(weights))
        return m.b.dequantize(unsigned, _raised(m.attrs["quantization"]))

    return rules.run(graph, log)


def _is_read_exactly(m: Match) -> bool:
    """Whether these int8 constants are the weights of a layer whose kernel cannot saturate."""
    readers = m.graph.consumers.get(m.output, ())
    return bool(readers) and all(
        reader.inputs[1:2] == (m.output,) and _multiplies_exactly(reader, m.inputs[0])
        for reader in readers
    )


def _multiplies_exactly(layer: Node, weights: Value) -> bool:
    if layer.op is ops.Conv:
        outputs, inputs, *_ = weights.static_shape
        if is_depthwise(outputs, inputs, layer.attrs["groups"]):
            return True
        return not can_saturate(np.moveaxis(weights.array, 1, -1).reshape(outputs, -1))
    if layer.op is ops.Dense:
        return not can_saturate(weights.array)
    # onnxruntime has no integer kernel for a transposed convolution.
    return layer.op is ops.TransposedConv


unsigned_weights = GraphPass(
    "unsigned_weights",
    "Holds as uint8 the weights whose int8 products would saturate on x86 without VNNI.",
    _raise_weights,
)
