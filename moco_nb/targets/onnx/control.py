"""If and Loop. Their regions are in the ONNX dialect by the time that these rules run."""

from __future__ import annotations

from collections.abc import Sequence

from moco_nb.canonical import ops
from moco_nb.ir import Graph, Node, TensorType, Value
from moco_nb.rewrite import Replacement
from moco_nb.targets.legalizer import Rules, TargetMatch

rules = Rules()


@rules.rule(ops.If)
def branch(m: TargetMatch) -> Replacement:
    """The branches' arguments become captures of the enclosing graph's tensors."""
    return m.write("If", *m.inputs, captures=len(m.inputs) - 1)


def _applied(region: Graph, arguments: Sequence[Value]) -> tuple[list[Node], Value]:
    """The nodes of a loop's condition on these arguments, and its result."""
    new, nodes = dict(zip(region.inputs, arguments, strict=True)), []
    for node in region.nodes:
        outputs = tuple([Value(value.type, basis="inferred") for value in node.outputs])
        new.update(zip(node.outputs, outputs))
        nodes.append(node.with_inputs(new).replace(outputs=outputs))
    return nodes, new.get(region.outputs[0], region.outputs[0])


@rules.rule(ops.While)
def loop(m: TargetMatch) -> Replacement:
    """A Loop tests its condition once before it starts, and again at the end of each pass."""
    (condition, body), count = m.node.regions, len(m.node.outputs)
    before, starts = _applied(condition, m.inputs)
    after, continues = _applied(condition, [*body.outputs, *body.inputs[count:]])
    counters = Value(TensorType("int64", []), "iteration"), Value(TensorType("bool", []), "running")
    inputs, outputs = [*counters, *body.inputs], [continues, *body.outputs]
    step = Graph(inputs, [*body.nodes, *after], outputs, dialect="onnx")
    m.b.nodes += before
    types, captures = [value.type for value in m.node.outputs], len(m.inputs) - count
    return m.emit_all("Loop", types, None, starts, *m.inputs, regions=(step,), captures=captures)
