"""Narrows float64 to float32, except where a rounding error would change a size or an index."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

from moco_nb.canonical import Trait, ops, ops_with
from moco_nb.ir import Graph, Node, Value
from moco_nb.ir.dtypes import float_limits
from moco_nb.ir.graph import reachable
from moco_nb.passes.matching import is_float
from moco_nb.rewrite import Log, Match, Replacement, RulePass
from moco_nb.rewrite.passes import graph_pass

TAKE_ANY_FLOAT = {ops.Bitcast, ops.Dequantize, ops.If, ops.While}
_STEP_FUNCTIONS = {*ops_with(Trait.ROUNDING), *ops_with(Trait.WHOLE_DIVISION), ops.Sign, ops.Range}
"""These, and all ops that give an integer or a bool, can turn a rounding error into a whole 1."""


def is_float64(value: Value | None) -> bool:
    """Whether the operand is present and float64."""
    return value is not None and value.type.dtype == "float64"


def has_float64(graph: Graph) -> bool:
    """Whether any value that is used is float64, in regions too."""
    if "float64" in {value.type.dtype for value in graph.use_counts if value}:
        return True
    return any(has_float64(r) for node in graph.nodes if node.regions for r in node.regions)


def computed_in_float32(
    m: Match, narrow: Callable[[Value], Value], widen: Callable[[Value, str], Value]
) -> list[Value]:
    """The matched op on what `narrow` makes of its operands, with its results widened again."""
    results = m.b.emit(m.node.op, [value and narrow(value) for value in m.inputs], m.attrs)
    dtypes = [old.dtype for old in m.node.outputs]
    return [new if new.dtype == dtype else widen(new, dtype) for new, dtype in zip(results, dtypes)]


class Dependence(NamedTuple):
    """Which of a graph's values depend on data, and which decide sizes."""

    on_data: set[Value]
    """The values that depend on an input's elements, and not just on its sizes."""
    deciding: set[Value]
    """The floats computed from sizes alone that lead to a size or an index, and those results."""


def dependence(graph: Graph) -> Dependence:
    """Follows the flow of data and of sizes through the graph and its regions."""
    nodes, sizes = list(graph.walk()), set[Value]()
    readers, arithmetic, float_sources = (defaultdict[Value, list[Value]](list) for _ in range(3))
    for node in nodes:
        if node.op is ops.ShapeOf:
            sizes.add(node.output)
            continue
        for source, result in _flows(node):
            readers[source].append(result)
            if is_float(source):
                float_sources[result].append(source)
            # A size that only shapes a float tensor does not flow into its elements.
            if node.op.family != "shape" or is_float(source) or not is_float(result):
                arithmetic[source].append(result)
    on_data = reachable(graph.inputs, readers.__getitem__).keys()
    from_sizes = reachable(sizes, arithmetic.__getitem__).keys() - on_data
    results = ((node, value) for node in nodes for value in node.outputs if value in from_sizes)
    decisions = [v for node, v in results if node.op in _STEP_FUNCTIONS or not is_float(v)]
    return Dependence(set(on_data), set(reachable(decisions, float_sources.__getitem__)))


def _flows(node: Node) -> Iterator[tuple[Value, Value]]:
    """Pairs of a value and one that is computed from it, into and out of regions too."""
    if node.op is ops.If:
        for branch in node.regions:
            yield from chain(zip(node.inputs[1:], branch.inputs), zip(branch.outputs, node.outputs))
    elif node.op is ops.While:
        for region in node.regions:
            yield from zip(node.inputs, region.inputs)
            yield from zip(node.regions[1].outputs, region.inputs)
        yield from zip(node.regions[1].inputs, node.outputs)
    elif node.outputs:  # The first output stands for all, so that a wide node takes few pairs.
        yield from ((value, node.output) for value in node.inputs if value)
        for other in node.outputs[1:]:
            yield from ((node.output, other), (other, node.output))


@graph_pass("Marks the float64 that decides a size or an index.")
def note_float64_sizes(graph: Graph, log: Log) -> Graph:
    deciding = dependence(graph).deciding

    def noted(node: Node) -> Node:
        decides = any(map(is_float64, node.inputs)) and not deciding.isdisjoint(node.outputs)
        if node.regions or not decides:
            return node
        note = "stays float64, as it decides a size or an index"
        return node.replace(note=note, role="decides size")

    return graph.map_nodes(noted)


narrow_float64 = RulePass(
    "narrow_float64", "Computes float64 in float32, unless it decides a size."
)


@narrow_float64.rule()
def float64_in_float32(m: Match) -> Replacement:
    """Puts a float64 op between casts, and drops the casts that meet."""
    node = m.node
    stays = not node.op.is_canonical or node.op in TAKE_ANY_FLOAT or node.role == "decides size"
    if stays or not any(map(is_float64, node.inputs)):
        return None

    def narrow(value: Value) -> Value:
        if not is_float64(value):
            return value
        if value.const and value.const.size == 1 and math.isfinite(value.item):
            # A huge number that stands for "no limit" or masks a score must stay finite.
            largest = float_limits("float32").largest
            value = m.b.clip(value, -largest, largest)
        cast = m.producer(value, ops.Cast)
        return m.b.cast(cast.inputs[0] if cast else value, "float32")

    if node.op is ops.Cast:
        cast = m.producer(0, ops.Cast)
        is_detour = cast and "float32" in (cast.inputs[0].dtype, m.output.dtype)
        return m.b.cast(narrow(m.inputs[0]), m.output.dtype) if is_detour else None
    m.note("float64 is computed in float32, as quantize= allows.")
    return computed_in_float32(m, narrow, m.b.cast)
