"""Branches and loops. Their regions are legalized before they are."""

from __future__ import annotations

from moco_nb.canonical import ops
from moco_nb.ir import Graph, Value
from moco_nb.ir.constant import unbroadcast
from moco_nb.rewrite import Match, Replacement
from moco_nb.targets.legalizer import Rules, TargetMatch
from moco_nb.targets.tflite.operands import ints

rules = Rules()
_LARGE_BLANK = 2**10


@rules.rule(ops.If)
def branch(m: TargetMatch) -> Replacement:
    """IF takes the condition and then the branches' arguments, as Canonical does."""
    return m.write("IF", *m.inputs)


@rules.rule(ops.While)
def loop(m: TargetMatch) -> Replacement:
    """WHILE has no invariants, so the body passes them on as state."""
    (condition, body), count = m.node.regions, len(m.node.outputs)
    kept = [i for i in range(len(m.inputs)) if i >= count or not _is_unread_record(m, i)]
    condition = Graph([condition.inputs[i] for i in kept], condition.nodes, condition.outputs)
    state = [(body.outputs if i < count else body.inputs)[i] for i in kept]
    body = Graph([body.inputs[i] for i in kept], body.nodes, state).pruned()
    inputs = [_filled_when_run(m, m.inputs[i]) for i in kept]
    types = [(m.node.outputs if i < count else m.inputs)[i].type for i in kept]
    results = dict(zip(kept, m.emit_all("WHILE", types, *inputs, regions=(condition, body))))
    return [results.get(i, unused) for i, unused in enumerate(m.node.outputs)]


def _is_unread_record(m: Match, index: int) -> bool:
    """Whether a part of the state is written at each step, but never read.

    An example is the output sequence of a recurrent layer whose last state alone is used. WHILE
    copies all of its state at each step, which for a long sequence takes most of the time.
    """
    condition, body = m.node.regions
    before, after = body.inputs[index], body.outputs[index]
    if m.uses(m.node.outputs[index]) or condition.use_counts[condition.inputs[index]]:
        return False
    writer = body.producers.get(after)
    is_private = body.use_counts[before] == body.use_counts[after] == 1
    return bool(is_private and writer and before in writer.inputs and len(writer.outputs) == 1)


def _filled_when_run(m: TargetMatch, x: Value) -> Value:
    """A large constant of one repeated element is made at run time, to keep the file small."""
    if not x.const or x.const.steps or x.const.size < _LARGE_BLANK or unbroadcast(x.array).size > 1:
        return x
    sizes, element = ints(m.b, x.shape), m.b.const(x.array.flat[0])
    if m.profile.has_kernel("FILL", x.dtype):
        return m.emit("FILL", x.dtype, x.shape, sizes, element)
    if m.profile.has_kernel("BROADCAST_TO", x.dtype) and not x.type.quantization:
        return m.emit("BROADCAST_TO", x.dtype, x.shape, m.b.reshape(element, [1]), sizes)
    return x
