"""Branches and loops. Their regions are legalized before they are."""

from __future__ import annotations

from moco_nb.canonical import Builder, ops
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.ir import Graph, Value
from moco_nb.ir.constant import unbroadcast
from moco_nb.rewrite import Match, Replacement
from moco_nb.targets.tflite.kernels import NUMBERS, emit, ints, legalize

_LARGE_BLANK = 2**10


@legalize.rule(ops.If)
def branch(m: Match) -> Replacement:
    return m.become(tfl["IF"], *m.inputs)


@legalize.rule(ops.While)
def loop(m: Match) -> Replacement:
    """WHILE has no invariants, so the body passes them on as state."""
    b, (condition, body), count = m.b, m.node.regions, len(m.node.outputs)
    kept = [i for i in range(len(m.inputs)) if i >= count or not _is_unread_record(m, i)]
    condition = Graph([condition.inputs[i] for i in kept], condition.nodes, condition.outputs)
    state = [(body.outputs if i < count else body.inputs)[i] for i in kept]
    body = Graph([body.inputs[i] for i in kept], body.nodes, state).pruned()
    inputs = [_filled_when_run(b, m.inputs[i]) for i in kept]
    types = [(m.node.outputs if i < count else m.inputs)[i].type for i in kept]
    results = dict(zip(kept, b.emit_typed(tfl["WHILE"], inputs, {}, types, (condition, body))))
    return [results.get(i, unused) for i, unused in enumerate(m.node.outputs)]


def _is_unread_record(m: Match, index: int) -> bool:
    """Such as every step's output, of a recurrent layer whose last state alone is used.

    WHILE copies all of its state at each step, which for a long record is most of the time.
    """
    condition, body = m.node.regions
    before, after = body.inputs[index], body.outputs[index]
    if m.uses(m.node.outputs[index]) or condition.use_counts[condition.inputs[index]]:
        return False
    writer = body.producers.get(after)
    is_private = body.use_counts[before] == body.use_counts[after] == 1
    return bool(is_private and writer and before in writer.inputs and len(writer.outputs) == 1)


def _filled_when_run(b: Builder, x: Value) -> Value:
    """A large blank to be written over need not be stored in the file."""
    if not x.const or x.const.steps or x.const.size < _LARGE_BLANK or x.dtype not in NUMBERS:
        return x
    if unbroadcast(x.array).size > 1:
        return x
    operands = ints(b, x.shape), b.const(x.array.flat[0])
    return emit(b, "FILL", *operands, dtype=x.dtype, shape=x.shape)
