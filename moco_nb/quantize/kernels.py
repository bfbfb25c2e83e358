"""Which ops have integer kernels, and what each kernel demands of its scales."""

from __future__ import annotations

from collections.abc import Iterator

from moco_nb.canonical import ops
from moco_nb.ir import Graph, Node, Quantization, Value
from moco_nb.ir.dtypes import INTEGERS

WEIGHTED = frozenset({ops.Conv, ops.TransposedConv, ops.Dense})
CLAMPS = frozenset({ops.Relu, ops.Clip})
RESHAPES = frozenset({ops.Reshape, ops.Squeeze, ops.Unsqueeze, ops.Identity})
MOVES = RESHAPES | {
    ops.Transpose, ops.Slice, ops.Split, ops.Gather, ops.GatherND, ops.Pad, ops.Tile, ops.Reverse,
    ops.BroadcastTo, ops.DepthToSpace, ops.SpaceToDepth, ops.SpaceToBatch, ops.BatchToSpace,
}  # fmt: skip
SELECTS = MOVES | {ops.MaxPool, ops.ReduceMax, ops.ReduceMin}
"""Each output element is one of the first input's."""
KEEPS_GRID = SELECTS | {ops.AvgPool, ops.Resize}
JOINS = frozenset({ops.Concat, ops.Maximum, ops.Minimum})
"""All their inputs take the output's scale."""
ARITHMETIC = frozenset({ops.Add, ops.Sub, ops.Mul})
CURVES = frozenset({
    ops.Sigmoid, ops.Tanh, ops.LeakyRelu, ops.PRelu, ops.HardSwish, ops.Gelu, ops.Elu, ops.Exp,
})  # fmt: skip
_LIGHT = ARITHMETIC | CURVES | {
    ops.SquaredDifference, ops.ReduceMean, ops.ReduceSum, ops.Abs, ops.Rsqrt, ops.Softmax,
}  # fmt: skip
_OTHERS = {ops.MatMul, ops.LogSoftmax, ops.FakeQuant}
_STEPS = (ops.Floor, ops.Ceil, ops.Round, ops.FloorDiv, ops.FloorMod, ops.TruncDiv, ops.TruncMod)
_INTEGER = WEIGHTED | CLAMPS | KEEPS_GRID | JOINS | _LIGHT | _OTHERS

_UNIT = Quantization(1 / 256, -128)
FIXED_GRIDS = {
    "int8": {
        ops.Sigmoid: _UNIT,
        ops.Softmax: _UNIT,
        ops.Tanh: Quantization(1 / 128, 0),
        ops.LogSoftmax: Quantization(16 / 256, 127),
    },
    "int16": dict.fromkeys((ops.Sigmoid, ops.Softmax, ops.Tanh), Quantization(2**-15, 0)),
}
_FUSED_LIMITS = ((0, 6), (-1, 1), (0, float("inf")))


def is_real(value: Value | None) -> bool:
    return value is not None and value.type.dtype == "float32" and value.type.shape is not None


def has_weights(node: Node) -> bool:
    return node.op in WEIGHTED and all(v.const for v in node.inputs[1:] if v)


def data_inputs(node: Node) -> tuple[Value, ...]:
    """The operands that a kernel reads at the activations' precision."""
    return node.inputs[:1] if node.op in KEEPS_GRID or node.op in WEIGHTED else node.inputs


def integer_nodes(graph: Graph, dtype: str) -> Iterator[Node]:
    """The nodes that could run on integers, last first.

    Light arithmetic that only float kernels read, as in log(1 + exp(x)), gains nothing by it.
    """
    exact = exact_nodes(graph)
    floating: set[Node] = set()
    for node in reversed(graph.nodes):
        if not all(map(is_real, node.outputs)):
            continue
        readers = graph.consumers.get(node.output, ())
        is_wasted = node.op in _LIGHT and graph.use_counts[node.output] == len(readers)
        if not _has_kernel(node, dtype) or (is_wasted and floating.issuperset(readers)):
            floating.add(node)
        elif node not in exact and all(map(is_real, data_inputs(node))):
            yield node


def exact_nodes(graph: Graph) -> set[Node]:
    """The arithmetic on sizes and coordinates, where a small error would become a whole step."""
    exact: set[Node] = set()
    sizes: set[Value] = set()
    for node in graph.nodes:
        if node.op is ops.ShapeOf or all(v.const or v in sizes for v in node.inputs if v):
            exact.add(node)
            sizes.update(node.outputs)
    steps = {node for node in graph.nodes if _makes_whole(node)} - exact
    source_ops = {node.name for node in steps if node.op is not ops.Cast}
    before_steps: set[Value] = set()
    for node in reversed(graph.nodes):
        if node.op.family in ("convolution", "linear"):
            continue
        if node in steps or not before_steps.isdisjoint(node.outputs):
            exact.add(node)
            before_steps.update(filter(is_real, node.inputs))
        elif node.name in source_ops:
            exact.add(node)
    return exact


def _makes_whole(node: Node) -> bool:
    is_step = node.op in _STEPS or (node.op is ops.Cast and node.output.dtype in INTEGERS)
    return is_step and is_real(node.inputs[0])


def _has_kernel(node: Node, dtype: str) -> bool:
    if node.op in WEIGHTED:
        return has_weights(node) and 0 not in node.inputs[1].shape
    if node.op is ops.Pad:
        return not any(node.inputs[2:])
    if node.op is ops.FakeQuant:
        low, high = node.attrs["levels"]
        return dtype == "int8" and high - low < 256 and node.attrs["quantization"].axis is None
    if node.op is ops.LogSoftmax:
        return dtype == "int8"
    return node.op in _INTEGER


def sole_reader(graph: Graph, value: Value) -> Node | None:
    """The one node that sees the elements of a value, unless the value is an output too."""
    readers = graph.consumers.get(value, ())
    if len(readers) != graph.use_counts[value]:
        return None
    readers = [node for node in readers if node.op is not ops.ShapeOf]
    return readers[0] if len(readers) == 1 else None


def fused_activation(graph: Graph, node: Node) -> Node | None:
    """The clamp that the node's kernel applies before it rounds."""
    if graph.use_counts[node.output] != 1 or not (node.op in WEIGHTED or node.op in ARITHMETIC):
        return None
    reader = sole_reader(graph, node.output)
    if reader and reader.op is ops.Clip:
        return reader if (reader.attrs["low"], reader.attrs["high"]) in _FUSED_LIMITS else None
    return reader if reader and reader.op is ops.Relu else None
