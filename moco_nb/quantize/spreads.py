"""Holds in int16 a variance, or any sum of magnitudes, whose values differ too much for 8 bits.

A row that is 16 times quieter than the loudest has a variance of under one 8-bit step. Its
reciprocal root would then be wrong by any factor, and so would the whole row. A logarithm or a
square root is steep near zero too.
"""

from __future__ import annotations

import numpy as np

from moco_nb.canonical import interpreter, ops
from moco_nb.ir import Graph, Node
from moco_nb.ir.graph import reachable
from moco_nb.quantize.norms import SUMS, applies_factor, centres, is_square
from moco_nb.quantize.operators import ARITHMETIC, CLAMPS, MOVES, NO_ARITHMETIC, data_inputs
from moco_nb.quantize.plan import Decisions, Plan
from moco_nb.targets.integer_limits import MOST_TERMS

_WIDEST_RATIO = 16
"""Of the largest variance to the least. Past it, the least has too few 8-bit steps."""
_MOST_NOISE = 4
"""How many times the noise of its own rounding a curve may get from that of its operand."""
_HEADROOM = 2
_QUIETEST = 2**-12
"""A row with less than this share of the largest variance is within a step of the 8-bit input."""


def widen_variances(plan: Plan, decisions: Decisions) -> Plan:
    """Only a device's Curve can take the root of an int16 variance."""
    graph, wide, ranges = plan.graph, set(plan.wide), dict(plan.ranges)
    kernels = plan.target.at("int16")
    for root in (node for node in graph.nodes if node.op is ops.Curve):
        seen = plan.tensors.get(root.inputs[0])
        if not seen or root.output in wide:
            continue
        ends = np.array([seen.limits[1] * _QUIETEST, seen.limits[1]], np.float32)
        quiet, loud = np.abs(interpreter.run_node(root, [ends])[0])
        products = _products(graph, root) if 0 < loud < quiet else [root]
        is_spread = seen.limits[0] * _WIDEST_RATIO < seen.limits[1]
        nodes = _statistics(graph, root) if is_spread else []
        if not nodes and seen.limits[0] >= 0 and (magnitudes := _magnitudes(plan, root)):
            is_factor = (
                is_spread and loud * _MOST_NOISE < quiet and any(map(applies_factor, products))
            )
            nodes = magnitudes if is_factor or _is_steep(plan, root, magnitudes) else []
        each = [*nodes, *products]
        if not nodes or not all(plan.is_integer(n) and kernels.has_kernel(n) for n in each):
            continue
        for y in (node.output for node in nodes if node.output in plan.tensors):
            low, high = plan.tensors[y].limits
            ranges[y] = low * _HEADROOM, high * _HEADROOM
        # A row of zeros has a huge factor, which would leave no steps for the others.
        if loud < quiet and (factors := plan.tensors.get(root.output)):
            live = np.abs(factors.rows).max(where=np.abs(factors.rows) < quiet, initial=0)
            needed = min(quiet, max(live * _HEADROOM, loud * _QUIETEST**-0.5))
            share = min(_HEADROOM, float(needed / factors.magnitudes.max()))
            for y in (node.output for node in products if not applies_factor(node)):
                if y in plan.tensors:
                    low, high = plan.tensors[y].limits
                    ranges[plan.owner(y)] = low * share, high * share
        wide.update(node.output for node in each)
        decisions[root.output] = "It computes in int16, as its operand spans too much for 8 bits."
    return plan._replace(wide=wide, ranges=ranges)


def _statistics(graph: Graph, root: Node) -> list[Node]:
    """The nodes from the squares to the variance that `root` reads, or none if it reads none."""
    size = root.output.type.size

    def earlier(node: Node) -> list[Node]:
        makers = filter(None, map(graph.producers.get, data_inputs(node)))
        if node.output.type.size != size:
            return [maker for maker in makers if is_square(node) and centres(graph, maker)]
        if node.op in SUMS:
            return list(filter(is_square, makers))
        return [maker for maker in makers if maker.op in (*SUMS, *ARITHMETIC, *NO_ARITHMETIC)]

    nodes = [node for node in reachable([root], earlier) if node is not root]
    has_squares = any(is_square(node) and node.output.type.size != size for node in nodes)
    return nodes if size and has_squares and all(map(_fits_int32, nodes)) else []


def _fits_int32(node: Node) -> bool:
    """Whether the kernel's accumulator holds what the node sums, in int16."""
    terms, sums = node.inputs[0].type.size, node.output.type.size
    return node.op not in SUMS or bool(terms and sums and terms <= sums * MOST_TERMS["int16"])


def _is_steep(plan: Plan, root: Node, before: list[Node]) -> bool:
    """Whether 8 bits for the nodes before a curve would cost far more than 8 for its result."""
    x, result = plan.tensors[root.inputs[0]], plan.quantization(root.output)
    if not result or not (given := plan.quantization(root.inputs[0])):
        return False
    step = given.scale
    for node in before:  # A sum gathers the errors of its terms.
        terms, sums = node.inputs[0].type.size, node.output.type.size
        if node.op is ops.ReduceSum and terms and sums:
            own = plan.quantization(node.inputs[0])
            step = max(step, own.scale * (terms / sums) ** 0.5) if own else step
    rounded = np.rint(x.rows / np.float32(step)) * np.float32(step)
    exact, got = (interpreter.run_node(root, [rows])[0] for rows in (x.rows, rounded))
    with np.errstate(all="ignore"):
        return not np.square((got - exact) / result.scale).mean() < _MOST_NOISE**2 / 12


def _magnitudes(plan: Plan, root: Node) -> list[Node]:
    """The light arithmetic before `root` whose results are never negative, such as squares."""

    def is_magnitude(node: Node) -> bool:
        is_light = node.op in (*SUMS, *ARITHMETIC, *NO_ARITHMETIC, ops.Curve, ops.Abs)
        # A clamp of signed numbers is most often the activation of a layer.
        seen = plan.tensors.get(node.inputs[0] if node.op in CLAMPS else node.output)
        return bool(is_light and seen and seen.limits[0] >= 0 and _fits_int32(node))

    def earlier(node: Node) -> list[Node]:
        makers = filter(None, map(plan.graph.producers.get, data_inputs(node)))
        return list(filter(is_magnitude, makers))

    nodes = [node for node in reachable([root], earlier) if node is not root]
    return nodes if any(node.op not in NO_ARITHMETIC for node in nodes) else []


def _products(graph: Graph, root: Node) -> list[Node]:
    """The root, the nodes that move it or scale it by constants, and those that then apply it."""

    def later(node: Node) -> list[Node]:
        readers = () if applies_factor(node) else graph.consumers.get(node.output, ())
        return [reader for reader in readers if reader.op is ops.Mul or reader.op in MOVES]

    return list(reachable([root], later))
