"""Keeps LiteRT from overwriting a tensor that is still to be read.

Its planner lets a reshape share its input's memory, and some operators write over an input that
nothing else reads. It counts the readers of that input and of the memory's first owner, but not
those of the tensors between the two.
"""

from __future__ import annotations

from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.ir import Node, Value
from moco_nb.rewrite import Match, Replacement, RulePass
from moco_nb.targets.tflite.movement import VIEWS
from moco_nb.targets.tflite.outputs import copy_when_run

protect_shared_memory = RulePass(
    "protect_shared_memory", "Copies a tensor that LiteRT would overwrite too early."
)

_SHARERS = (*VIEWS, tfl["BITCAST"])
_OVERWRITTEN_INPUTS = {
    **{tfl[name]: 2 for name in ("ADD", "SUB", "MUL", "DIV")},
    **{tfl[name]: 1 for name in ("SOFTMAX", "DYNAMIC_UPDATE_SLICE")},
}
"""How many of its first inputs each may write over."""


@protect_shared_memory.rule(*_OVERWRITTEN_INPUTS)
def copy_before_overwriting(m: Match) -> Replacement:
    at_risk = [value for value in _overwritable(m, m.node) if _has_unseen_readers(m, value)]
    if not at_risk:
        return None
    return m.become(m.node.op, *[_copy(m, v) if v in at_risk else v for v in m.inputs], **m.attrs)


@protect_shared_memory.rule(tfl["BATCH_MATMUL"])
def copy_before_squaring(m: Match) -> Replacement:
    """XNNPACK lays out the right operand afresh where it is made, though it be the left one too."""
    x, y = m.inputs
    if x is not y or m.attrs.get("adj_y"):
        return None
    return m.become(m.node.op, x, _copy(m, y), **m.attrs)


def _overwritable(m: Match, node: Node) -> list[Value]:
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


def _copy(m: Match, x: Value) -> Value:
    if x.dtype == "float32" or x.type.quantization:  # unlike CAST, this stays in XNNPACK
        return m.b.emit_typed(tfl["MAXIMUM"], [x, x], {}, [x.type])[0]
    return copy_when_run(m.b, x)
