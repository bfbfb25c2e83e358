"""Prepares a quantised graph, still in Canonical, for onnxruntime's integer kernels."""

from __future__ import annotations

from moco_nb.canonical import ops
from moco_nb.ir import Quantization, Value
from moco_nb.rewrite import Match, Replacement, RulePass

unsigned_activations = RulePass(
    "unsigned_activations",
    "Holds 8-bit activations as uint8, the only form that onnxruntime fuses on every processor.",
)


def _raised(quantization: Quantization) -> Quantization:
    return quantization._replace(zero_points=tuple(n + 128 for n in quantization.zero_points))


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
            steps = m.b.cast(m.b.add(m.b.cast(node.inputs[0], "int16"), 128), "uint8")
            operands[i] = m.b.dequantize(steps, _raised(node.attrs["quantization"]))
    return None if operands == list(m.inputs) else m.b.emit(m.node.op, operands, m.attrs)
