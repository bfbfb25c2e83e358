"""Gives every spatial op the target's layout, with as few transposes as can be.

Spatial ops are first put between transposes. Ops that work in any axis order then form groups,
each group takes its cheapest order, and the transposes that meet cancel.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from moco_nb.canonical import ops
from moco_nb.canonical.windows import to_channels_first, to_channels_last
from moco_nb.ir import Value
from moco_nb.passes.layout.boundary import change_io_layout
from moco_nb.passes.layout.choice import SPATIAL, axis_map, choose_orders, kept_axes, output_perm
from moco_nb.passes.movement import Perm, compose, inverse, merge_transposes
from moco_nb.rewrite import GraphPass, Match, Pass, Replacement, RulePass

assign_layout = RulePass(
    "assign_layout",
    "Gives each group of other ops the axis order that is cheapest.",
    lambda graph: ops.Transpose in graph.ops,
)


def layout_passes(channels_last: bool, io_layout: str | None) -> list[Pass]:
    """The passes for a target with this layout, and for the user's `io_layout=`."""
    passes: list[Pass] = [adopt_layout(channels_last), merge_transposes, assign_layout]
    if io_layout:
        change = partial(change_io_layout, channels_last=io_layout == "nhwc")
        passes.insert(0, GraphPass("io_layout", "Lays out image inputs and outputs.", change))
    return [*passes, merge_transposes]


def _moved(m: Match, value: Value, perm: Perm) -> Value:
    """An operand, transposed. A scalar broadcasts in any order, so it stays as it is."""
    if value.const and value.const.size == 1 and value.rank < len(perm):
        return value
    moved = m.b.transpose(m.b.at_rank(value, len(perm)), perm)
    if moved.const:
        moved.name = value.name
    return moved


def _moved_back(m: Match, results: tuple[Value, ...], perm: Perm) -> list[Value]:
    """The results in their old order. They keep their names, by which `verify` finds them."""
    for result, old in zip(results, m.node.outputs):
        result.name = old.name
    return [m.b.transpose(result, inverse(perm)) for result in results]


def adopt_layout(channels_last: bool) -> RulePass:
    """The pass that gives every spatial op this layout."""
    adopt = RulePass("adopt_layout", "Gives spatial ops the target's layout, between transposes.")

    @adopt.rule(*SPATIAL)
    def change_layout(m: Match) -> Replacement:
        if m.attrs["channels_last"] == channels_last:
            return None
        perm = (to_channels_last if channels_last else to_channels_first)(m.output.rank)
        images = m.inputs[: 2 if m.node.op.family == "convolution" else 1]
        moved = [_moved(m, value, perm) for value in images]
        return _moved_back(m, (m.redo(*moved, channels_last=channels_last),), perm)

    return adopt


def _permuted_attrs(m: Match, perm: Perm) -> dict[str, Any]:
    attrs = dict(m.attrs)
    if "axis" in attrs:
        attrs["axis"] = perm.index(attrs["axis"])
    if "axes" in attrs:
        attrs["axes"] = tuple(sorted(map(perm.index, attrs["axes"])))
    if "steps" in attrs:
        attrs["steps"] = compose(attrs["steps"], perm)
    if quantization := attrs.get("quantization"):
        attrs["quantization"] = quantization.transposed(perm)
    return attrs


@assign_layout.rule()
def reorder_axes(m: Match) -> Replacement:
    """Puts a node between transposes, in the order that was chosen for its group."""
    perm = m.cached(choose_orders, m.graph).get(m.output) if m.node.outputs else None
    if not perm or not (mapping := axis_map(m.node)):
        return None
    inputs = [value and _moved(m, value, perm) for value in m.inputs[: mapping.data]]
    inputs += m.inputs[len(inputs) :]
    for i in mapping.per_axis:
        inputs[i] = m.b.gather(inputs[i], perm)
    results = m.b.emit(m.node.op, inputs, _permuted_attrs(m, perm))
    if m.node.op is ops.ShapeOf:
        return m.b.gather(results[0], inverse(perm))
    return _moved_back(m, results, output_perm(perm, kept_axes(m.node, len(perm))))
