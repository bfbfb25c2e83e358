"""Turns int8 tensors into uint8 where onnxruntime's integer kernels need that.

All but the last pass work on a quantised graph that is still in Canonical.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

import numpy as np

from moco_nb.canonical import ops
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.ir import Array, Graph, Node, Quantization, Value
from moco_nb.ir.integer_signs import constant_with_other_sign, shifted
from moco_nb.rewrite import Log, Match, Replacement, RulePass
from moco_nb.rewrite.passes import graph_pass
from moco_nb.targets.integer_kernels import BYTES
from moco_nb.targets.integer_limits import LARGEST_PAIR_SUM, is_depthwise, pairs

unsigned_activations = RulePass(
    "unsigned_activations",
    "Holds 8-bit activations as uint8, the only form that onnxruntime fuses on every processor.",
)


def _through_uint8(m: Match, real: Value, signed: Quantization) -> Value:
    """Rounds to the same real numbers as these int8 parameters do, by way of uint8."""
    return m.b.dequantize(m.b.quantize(real, "uint8", shifted(signed, "uint8")))


def _from_uint8(m: Match, integers: Value, dequantize: Node) -> Value:
    """What this Dequantize of int8 gives, from the same integers as uint8."""
    return m.b.dequantize(integers, shifted(dequantize.attrs["quantization"], "uint8"))


@unsigned_activations.rule(ops.Dequantize)
def unsigned_activation(m: Match) -> Replacement:
    """Changes the dtype of a QDQ pair. A graph output keeps a Quantize of its own."""
    rounding = m.producer(0, ops.Quantize)
    if rounding is None or rounding.output.dtype != "int8":
        return None
    quantization = shifted(rounding.attrs["quantization"], "uint8")
    unsigned = m.b.quantize(rounding.inputs[0], "uint8", quantization)
    unsigned.name = rounding.output.name if m.uses(rounding.output) == 1 else ""
    return _from_uint8(m, unsigned, m.node)


@unsigned_activations.rule(ops.Dequantize)
def move_real_numbers(m: Match) -> Replacement:
    """Puts a reshape of integers between QDQ pairs, so that both its sides can become uint8."""
    move = m.sole_producer(0, ops.Reshape, ops.Squeeze, ops.Unsqueeze, ops.Transpose)
    quantization = m.attrs["quantization"]
    if not move or move.output.dtype != "int8" or quantization.axis is not None:
        return None
    real = m.b.dequantize(move.inputs[0], quantization)
    if not m.producer(move.inputs[0], ops.Quantize):
        real = _through_uint8(m, real, quantization)
    return _through_uint8(m, m.b.redo(move, real), quantization)


@unsigned_activations.rule(ops.Dequantize)
def unsigned_input(m: Match) -> Replacement:
    """Adds a uint8 pair after any other int8 tensor, such as a graph input, but only once."""
    (x,), quantization = m.inputs, m.attrs["quantization"]
    if x.const or x.dtype != "int8" or m.output not in m.graph.producers:
        return None
    return _through_uint8(m, m.b.dequantize(x, quantization), quantization)


@unsigned_activations.rule(ops.Quantize)
def unsigned_output(m: Match) -> Replacement:
    """Adds a uint8 pair before an int8 graph output, so that the op which makes it can fuse."""
    if m.output.dtype != "int8" or m.output not in m.graph.outputs or m.producer(0, ops.Dequantize):
        return None
    return m.redo(_through_uint8(m, m.inputs[0], m.attrs["quantization"]))


@unsigned_activations.rule(ops.Add, ops.Mul, ops.Concat)
def unsigned_constants(m: Match) -> Replacement:
    """These kernels take all their operands in one dtype."""
    stored = [m.producer(value, ops.Dequantize) for value in m.inputs]
    if not any(node and node.inputs[0].dtype == "uint8" for node in stored):
        return None
    operands = list(m.inputs)
    for i, node in enumerate(stored):
        if node and node.inputs[0].const and node.inputs[0].dtype == "int8":
            operands[i] = _from_uint8(m, constant_with_other_sign(node.inputs[0]), node)
    return None if operands == list(m.inputs) else m.redo(*operands)


@graph_pass("Holds as uint8 the weights whose int8 products would saturate on x86 without VNNI.")
def unsigned_weights(graph: Graph, log: Log) -> Graph:
    """All users of the same weights get the same dtype, so that they are stored once."""
    if ops.Dequantize not in graph.ops:
        return graph
    key, has_byte_activations = log.weights.pool.key, False
    readers: dict[Hashable, list[tuple[Node, Node | None]]] = {}
    for part in (graph, *(region for node in graph.walk() for region in node.regions)):
        for node in (node for node in part.nodes if node.op is ops.Dequantize):
            (x,), y = node.inputs, node.output
            has_byte_activations |= not x.const and x.dtype in BYTES
            if x.const and x.dtype == "int8":
                own = [*part.consumers.get(y, ()), *[None] * (y in part.outputs)]
                readers.setdefault(key(x.const), []).extend((node, reader) for reader in own)

    def needs_uint8(uses: list[tuple[Node, Node | None]]) -> bool:
        """Shared int8 weights are worth `separate_shared_weights` only for the integer kernels."""
        if not has_byte_activations or len(dict(uses)) < len(uses):
            return len(uses) > 1
        return not all(_multiplies_exactly(*use) for use in uses)

    chosen = {weights for weights, uses in readers.items() if needs_uint8(uses)}
    rules = RulePass("unsigned_weights", "")

    @rules.rule(ops.Dequantize)
    def unsigned_weight(m: Match) -> Replacement:
        """The lookup of a tied embedding follows its layer, so that the table is stored once."""
        lookup = m.producer(0, ops.Gather)
        weights = (lookup or m.node).inputs[0]
        if not weights.const or key(weights.const) not in chosen:
            return None
        unsigned = constant_with_other_sign(weights)
        return _from_uint8(m, m.b.redo(lookup, unsigned) if lookup else unsigned, m.node)

    return rules.run(graph, log)


def _multiplies_exactly(dequantize: Node, layer: Node | None) -> bool:
    """Whether these int8 constants are the weights of a layer whose kernel cannot saturate."""
    if not layer or layer.inputs[1:2] != dequantize.outputs:
        return False
    if layer.op not in (ops.Conv, ops.Dense):
        return layer.op is ops.TransposedConv  # onnxruntime has no integer kernel for it.
    outputs, inputs, *_ = (weights := dequantize.inputs[0].array).shape
    if layer.op is ops.Conv and is_depthwise(outputs, inputs, layer.attrs["groups"]):
        return True
    return not may_saturate(np.moveaxis(weights, 1, -1).reshape(outputs, -1))


def may_saturate(rows: Array) -> bool:
    """Whether the products of two neighbours among these int8 weights can exceed 16 bits."""
    return bool(np.abs(np.add(*pairs(rows), dtype=np.int16)).max(initial=0) > LARGEST_PAIR_SUM)


@graph_pass("Lets layers share int8 weights in the file, though onnxruntime needs a copy for each.")
def separate_shared_weights(graph: Graph, log: Log) -> Graph:
    """Runs on ONNX operators."""
    rules, earlier = RulePass("separate_shared_weights", ""), Counter[Hashable]()

    @rules.rule(onnx["DequantizeLinear"])
    def whole_slice(m: Match) -> Replacement:
        """With session.x64quantprecision=1, onnxruntime cannot load int8 weights that are shared.

        It folds each of these slices into weights of their own, since their ends differ.
        """
        weights, *parameters = m.inputs
        if not weights.const or weights.dtype != "int8" or not weights.rank:
            return None
        earlier[key := log.weights.pool.key(weights.const)] += 1
        if earlier[key] == 1:
            return None
        start, end = (m.b.const([n], "int64") for n in (0, weights.shape[0] + earlier[key]))
        (own,) = m.b.emit_typed(onnx["Slice"], [weights, start, end], {}, [weights.type])
        return m.become(m.node.op, own, *parameters, **m.attrs)

    return rules.run(graph, log)
