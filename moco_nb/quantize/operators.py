"""The kinds of op that the quantiser tells apart, and its view of a runtime's integer kernels."""

from __future__ import annotations

from collections.abc import Mapping

from moco_nb.canonical import Trait, ops, ops_with
from moco_nb.ir import Graph, Node, Op, Quantization, Value
from moco_nb.schemes import Scheme
from moco_nb.targets.integer_kernels import IntegerKernels

WEIGHTED, CLAMPS = ops_with(Trait.WEIGHTED), ops_with(Trait.CLAMP)
MOVES = ops_with(Trait.MOVES) - {ops.GatherElements} | {ops.Pad}
"""The data movement that targets can do on integers."""
SELECTS = MOVES | {ops.MaxPool, ops.ReduceMax, ops.ReduceMin}
"""Each output element is one of the first input's, so the output keeps the input's scale."""
JOINS = frozenset({ops.Concat, ops.Maximum, ops.Minimum})
"""Each output element is one of some input's, so all the inputs take the output's scale."""
NO_ARITHMETIC = SELECTS | JOINS | CLAMPS
"""These only pass elements on, so they are quantised whatever kernels a runtime has."""
ARITHMETIC = frozenset({ops.Add, ops.Sub, ops.Mul})
_ONE_DATA_INPUT = SELECTS | WEIGHTED | {ops.Resize}


class IntegerTarget:
    """What one runtime's integer kernels can do and what they demand, under one scheme."""

    def __init__(self, scheme: Scheme, kernels: IntegerKernels) -> None:
        assert scheme.activations
        self.scheme, self.kernels, self.dtype = scheme, kernels, scheme.activations
        self._by_op = kernels.by_canonical_op(self.dtype)

    def has_kernel(self, node: Node) -> bool:
        """Whether the node can run on integers, given a range for each of its tensors."""
        if node.op is ops.FakeQuant:
            low, high = node.attrs["levels"]
            is_per_tensor = node.attrs["quantization"].axis is None
            return self.dtype == "int8" and high - low < 256 and is_per_tensor
        if (node.op in WEIGHTED and not has_weights(node)) or has_fill(node):
            return False
        return node.op in self._by_op or node.op in NO_ARITHMETIC

    def keeps_scale(self, op: Op) -> bool:
        """Whether the output must have the first input's scale and zero point."""
        return op in SELECTS or (op in self._by_op and self._by_op[op].keeps_scale)

    def is_light(self, op: Op) -> bool:
        """Whether the kernel does so little arithmetic that integers hardly make it faster."""
        is_product = op in WEIGHTED or op is ops.MatMul
        return op in self._by_op and not is_product and not self.keeps_scale(op)

    def fixed_output(self, op: Op) -> Quantization | None:
        """The scale and zero point that the kernel's output must have, if it demands any."""
        return self._by_op[op].fixed_output.get(self.dtype) if op in self._by_op else None


def is_real(value: Value | None) -> bool:
    """Whether the value could be quantised: it is float32, and of known rank."""
    return value is not None and value.type.dtype == "float32" and value.type.shape is not None


def is_matrix(value: Value | None) -> bool:
    """Whether the value is a float32 constant with several axes, as weights are."""
    return bool(value and value.const and is_real(value) and value.rank > 1)


def has_weights(node: Node) -> bool:
    """Whether the node is a layer whose weights and bias are constants that are not empty."""
    return node.op in WEIGHTED and all(v.const and v.const.size for v in node.inputs[1:] if v)


def has_fill(node: Node) -> bool:
    """Whether the node pads with something other than zero."""
    return node.op is ops.Pad and any(node.inputs[2:])


def is_table_lookup(node: Node) -> bool:
    """Whether the node gathers from a constant, as an embedding does."""
    return node.op in (ops.Gather, ops.GatherND) and bool(node.inputs[0].const)


def data_inputs(node: Node) -> tuple[Value, ...]:
    """The operands that a kernel reads at the activations' precision."""
    return node.inputs[:1] if node.op in _ONE_DATA_INPUT else node.inputs


def reading(node: Node, replacements: Mapping[Value, Value]) -> Node:
    """The node with some of its inputs replaced."""
    inputs = tuple([replacements.get(value, value) for value in node.inputs])
    return node if inputs == node.inputs else node.replace(inputs=inputs)


def sole_reader(graph: Graph, value: Value) -> Node | None:
    """The one node that sees the elements of a value, unless the value is an output too."""
    readers = graph.consumers.get(value, ())
    if len(readers) != graph.use_counts[value]:
        return None
    readers = [node for node in readers if node.op is not ops.ShapeOf]
    return readers[0] if len(readers) == 1 else None


def fused_activation(graph: Graph, node: Node, kernels: IntegerKernels) -> Node | None:
    """The clamp that the node's kernel applies before it rounds."""
    if graph.use_counts[node.output] != 1 or not (node.op in WEIGHTED or node.op in ARITHMETIC):
        return None
    if not (reader := sole_reader(graph, node.output)) or reader.op not in CLAMPS:
        return None
    limits = reader.attrs.get("low", 0), reader.attrs.get("high", float("inf"))
    return reader if limits in kernels.fused_clamps else None
