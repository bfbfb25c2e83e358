"""Operator fusion on TFL ops, where one operator has an option for what the next one does."""

from __future__ import annotations

from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.ir import Node, Op
from moco_nb.rewrite import Match, Replacement, RulePass
from moco_nb.rewrite.passes import merging_duplicates
from moco_nb.targets.tflite.movement import VIEWS
from moco_nb.targets.tflite.operands import ints


def _operators(names: str) -> set[Op]:
    return {tfl[name] for name in names.split()}


fuse_operators = RulePass("fuse_operators", "Folds activations and reshapes into other operators.")

_ON_SIZES = _operators("""SHAPE SLICE STRIDED_SLICE RESHAPE CAST BITCAST PACK CONCATENATION ADD SUB
    MUL FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM RANGE FILL""")
"""The operators that legalization repeats, as each rule reads dynamic sizes for itself."""
_ACTIVATION = "fused_activation_function"

_MOVES = (*VIEWS, tfl["DEPTH_TO_SPACE"], tfl["SLICE"], tfl["STRIDED_SLICE"])
_HOSTS = _operators("""CONV_2D DEPTHWISE_CONV_2D CONV_3D TRANSPOSE_CONV FULLY_CONNECTED ADD SUB MUL
    DIV AVERAGE_POOL_2D MAX_POOL_2D""")

merge_shape_arithmetic = merging_duplicates("merge_shape_arithmetic", _ON_SIZES.__contains__)


@fuse_operators.rule(tfl["RELU"], tfl["RELU6"], tfl["RELU_N1_TO_1"])
def fuse_activation(m: Match) -> Replacement:
    """Looks through operators that only move elements, as those after a 1-D convolution do."""
    x, moves = m.inputs[0], list[Node]()
    while move := m.sole_producer(x, *_MOVES):
        x, moves = move.inputs[0], [move, *moves]
    if (host := m.fusable_producer(x)) and host.op not in _HOSTS:
        return m.fail(f"{host.op.name} has no option for a fused activation")
    if not host or host.output.dtype != "float32":
        return None
    if host.attrs.get(_ACTIVATION, "NONE") != "NONE":
        return m.fail(f"{host.op.name} has a fused activation already")
    m.b.name = host.name
    fused = m.b.redo(host, **{_ACTIVATION: m.node.op.name})
    for move in moves:
        m.b.name = move.name
        fused = m.b.redo(move, fused)
    return fused


@fuse_operators.rule(*_operators("LOGISTIC TANH LEAKY_RELU PRELU ELU GELU HARD_SWISH"))
@fuse_operators.rule(tfl["MAXIMUM"], tfl["MINIMUM"])
def unfused_activation(m: Match) -> Replacement:
    """Changes nothing. It says why an activation after a layer stays an operator of its own."""
    reason = "an operator can absorb only RELU, RELU6 and RELU_N1_TO_1"
    return m.fail(reason) if m.producer(0, *_HOSTS) else None


@fuse_operators.rule(*VIEWS)
def merge_views(m: Match) -> Replacement:
    """Of two changes of shape in a row, the first is not needed."""
    if not (inner := m.producer(0, *VIEWS)):
        return None
    if (source := inner.inputs[0]).type == m.output.type and source.type.shape is not None:
        return [source]
    return m.redo(source) if m.node.op is tfl["RESHAPE"] else None


@fuse_operators.rule(tfl["TRANSPOSE"])
def transpose_stored_weights(m: Match) -> Replacement:
    """Transposes the stored weights, so that a kernel reads them straight from DEQUANTIZE."""
    source = m.producer(0, tfl["DEQUANTIZE"])
    if not source or not source.inputs[0].const or not m.inputs[1].const:
        return None
    stored = m.b.transpose(source.inputs[0], m.inputs[1].ints)
    stored.name = stored.name or source.inputs[0].name
    return m.become(source.op, stored)


@fuse_operators.rule(tfl["RESHAPE"])
def pick_element(m: Match) -> Replacement:
    """One element of a vector, such as a size of a shape, is a slice that drops its axis."""
    cut = m.sole_producer(0, tfl["SLICE"])
    if not cut or m.output.type.shape != () or cut.inputs[0].rank != 1:
        return None
    x, begin, _ = cut.inputs
    end, step = ints(m.b, [begin.item + 1]), ints(m.b, [1])
    return m.become(tfl["STRIDED_SLICE"], x, begin, end, step, shrink_axis_mask=1)
