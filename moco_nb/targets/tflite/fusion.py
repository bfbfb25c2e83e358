"""Operator fusion on TFL ops, where one operator has an option for what the next one does."""

from __future__ import annotations

from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.ir import Node, Value
from moco_nb.rewrite import Match, Replacement, RulePass
from moco_nb.rewrite.duplicates import merging_duplicates
from moco_nb.targets.tflite.movement import VIEWS
from moco_nb.targets.tflite.operands import ints

fuse_operators = RulePass("fuse_operators", "Folds activations and reshapes into other operators.")

_ON_SIZES = {
    *("SHAPE", "SLICE", "STRIDED_SLICE", "RESHAPE", "CAST", "BITCAST", "PACK", "CONCATENATION"),
    *("ADD", "SUB", "MUL", "FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM", "RANGE", "FILL"),
}
"""The operators that legalization repeats, as each rule reads the open sizes for itself."""
_ACTIVATION = "fused_activation_function"
_MOVES = (*VIEWS, tfl["DEPTH_TO_SPACE"], tfl["SLICE"], tfl["STRIDED_SLICE"])
_HOSTS = [
    tfl[name]
    for name in (
        *("CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D", "TRANSPOSE_CONV", "FULLY_CONNECTED"),
        *("ADD", "SUB", "MUL", "DIV", "AVERAGE_POOL_2D", "MAX_POOL_2D"),
    )
]

merge_shape_arithmetic = merging_duplicates(
    "merge_shape_arithmetic", lambda op: op.dialect == tfl.name and op.name in _ON_SIZES
)


def _copy(m: Match, node: Node, *inputs: Value, **changes: object) -> Value:
    """Under the name of `node`, which does the work."""
    m.b.name = node.name
    return m.b.emit_typed(node.op, inputs, {**node.attrs, **changes}, [node.output.type])[0]


@fuse_operators.rule(tfl["RELU"], tfl["RELU6"], tfl["RELU_N1_TO_1"])
def fuse_activation(m: Match) -> Replacement:
    """Through operators that only move elements too, such as those that end a 1-D convolution."""
    x, moves = m.inputs[0], list[Node]()
    while move := m.sole_producer(x, *_MOVES):
        x, moves = move.inputs[0], [move, *moves]
    host = m.sole_producer(x, *_HOSTS)
    if not host or host.attrs.get(_ACTIVATION, "NONE") != "NONE" or host.output.dtype != "float32":
        return None
    fused = _copy(m, host, *host.inputs, **{_ACTIVATION: m.node.op.name})
    for move in moves:
        fused = _copy(m, move, fused, *move.inputs[1:])
    return fused


@fuse_operators.rule(*VIEWS)
def merge_views(m: Match) -> Replacement:
    if not (inner := m.producer(0, *VIEWS)):
        return None
    source: Value = inner.inputs[0]
    if source.type == m.output.type and source.type.shape is not None:
        return source
    if m.node.op is tfl["RESHAPE"]:
        return m.become(m.node.op, source, *m.inputs[1:], **m.attrs)
    return None


@fuse_operators.rule(tfl["TRANSPOSE"])
def transpose_stored_weights(m: Match) -> Replacement:
    """So that a depthwise or 3-D kernel's weights still come straight from DEQUANTIZE."""
    source = m.producer(0, tfl["DEQUANTIZE"])
    if not source or not source.inputs[0].const or not m.inputs[1].const:
        return None
    stored = m.b.transpose(source.inputs[0], m.inputs[1].ints)
    stored.name = stored.name or source.inputs[0].name
    return m.become(source.op, stored)


@fuse_operators.rule(tfl["RESHAPE"])
def pick_element(m: Match) -> Replacement:
    """One size out of a shape: a slice that drops its axis."""
    cut = m.sole_producer(0, tfl["SLICE"])
    if not cut or m.output.type.shape != () or cut.inputs[0].rank != 1:
        return None
    x, begin, _ = cut.inputs
    end, step = ints(m.b, [begin.item + 1]), ints(m.b, [1])
    return m.become(tfl["STRIDED_SLICE"], x, begin, end, step, shrink_axis_mask=1)
