"""Keeps LiteRT from overwriting a tensor that is still to be read.

Its planner lets a reshape share its input's memory, and some operators write over an input that
nothing else reads. It counts the readers of that input and of the memory's first owner, but not
those of the tensors between the two.
"""

from __future__ import annotations

from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.ir import Node, Value
from moco_nb.rewrite import Match, Replacement
from moco_nb.targets.legalizer import Rules, TargetMatch
from moco_nb.targets.tflite.movement import VIEWS
from moco_nb.targets.tflite.outputs import copy_when_run

rules = Rules()
_SHARERS = (*VIEWS, tfl["BITCAST"])
_OVERWRITTEN_INPUTS = {
    **{tfl[name]: 2 for name in ("ADD", "SUB", "MUL", "DIV")},
    **{tfl[name]: 1 for name in ("SOFTMAX", "DYNAMIC_UPDATE_SLICE")},
}
"""How many of its first inputs each may write over."""


@rules.optional(*_OVERWRITTEN_INPUTS)
def copy_before_overwriting(m: TargetMatch) -> Replacement:
    """Copies an operand whose memory has readers that the planner does not count."""
    at_risk = [value for value in _overwritable(m, m.node) if _has_unseen_readers(m, value)]
    if not at_risk:
        return None
    return m.redo(*[_duplicate(m, v) if v in at_risk else v for v in m.inputs])


@rules.optional(tfl["BATCH_MATMUL"])
def copy_before_squaring(m: TargetMatch) -> Replacement:
    """Copies the right operand of a product of a tensor with itself."""
    x, y = m.inputs
    if x is not y or m.attrs.get("adj_y"):
        return None
    return m.redo(x, _duplicate(m, y))


def _overwritable(m: Match, node: Node) -> list[Value]:
    """The operands over which the planner may let this node write its result."""
    size = node.output.type.size
    return [
        value
        for value in node.inputs[: _OVERWRITTEN_INPUTS.get(node.op, 0)]
        if m.sole_producer(value) and (size is None or value.type.size == size != 1)
    ]


def _has_unseen_readers(m: Match, value: Value) -> bool:
    while view := m.sole_producer(value, *_SHARERS):
        value = view.inputs[0]
    if m.uses(value) == 1 or not (maker := m.producer(value)):
        return False
    return bool(m.producer(maker.inputs[0]) if maker.op in _SHARERS else _overwritable(m, maker))


def _duplicate(m: TargetMatch, x: Value) -> Value:
    if x.dtype == "float32" or x.type.quantization:  # Unlike CAST, this stays in XNNPACK.
        return m.emit_all("MAXIMUM", [x.type], x, x)[0]
    return copy_when_run(m.profile, m.b, x)
