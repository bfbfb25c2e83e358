"""If and Loop. Their regions are in the ONNX dialect by the time that these rules run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from moco_nb.canonical import ops
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.ir import Graph, Node, TensorType, Value
from moco_nb.rewrite import Replacement
from moco_nb.targets.onnx.site import Site, writes


@writes(ops.If)
def branch(t: Site, condition: Value, *arguments: Value) -> Replacement:
    return t.become("If", condition, *arguments, captures=len(arguments))


def _copy(region: Graph, arguments: Sequence[Value]) -> tuple[list[Node], Value]:
    """The nodes of a loop's condition on these arguments, and its result."""
    new: dict[Any, Value] = dict(zip(region.inputs, arguments, strict=True))
    nodes = []
    for node in region.nodes:
        new |= {value: Value(value.type, basis="inferred") for value in node.outputs}
        inputs, outputs = (
            tuple(new.get(v, v) for v in side) for side in (node.inputs, node.outputs)
        )
        nodes.append(node.replace(inputs=inputs, outputs=outputs))
    return nodes, new.get(region.outputs[0], region.outputs[0])


@writes(ops.While)
def loop(t: Site, *inputs: Value) -> Replacement:
    """A Loop tests its condition once before it starts, and again at the end of each pass."""
    (condition, body), count = t.match.node.regions, len(t.match.node.outputs)
    before, starts = _copy(condition, inputs)
    after, continues = _copy(condition, [*body.outputs, *body.inputs[count:]])
    counters = Value(TensorType("int64", []), "iteration"), Value(TensorType("bool", []), "running")
    step = Graph(
        [*counters, *body.inputs], [*body.nodes, *after], [continues, *body.outputs], dialect="onnx"
    )
    t.b.nodes += before
    attrs = {"captures": len(inputs) - count, "opset": t.opset}
    types = [value.type for value in t.match.node.outputs]
    return t.b.emit_typed(onnx["Loop"], [None, starts, *inputs], attrs, types, (step,))
