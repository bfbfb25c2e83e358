"""Complex inputs and outputs, which no ONNX runtime takes. They are real, as for ONNX's own DFT."""

from __future__ import annotations

from moco_nb.canonical import Builder
from moco_nb.canonical.lowerings.complex import PART
from moco_nb.errors import listed
from moco_nb.ir import Graph, TensorType, Value
from moco_nb.passes.cleanup import remove_dead_nodes, remove_identities
from moco_nb.rewrite import Log
from moco_nb.rewrite.passes import graph_pass, in_turn


@graph_pass("Gives complex inputs and outputs a last axis for their two parts.")
def split_complex_ports(graph: Graph, log: Log) -> Graph:
    ports = zip((*graph.input_names, *graph.output_names), (*graph.inputs, *graph.outputs))
    if not (names := [repr(name) for name, value in ports if value.type.dtype in PART]):
        return graph
    log.notes.append(
        "ONNX runtimes have no complex tensors, so a last axis of 2 holds the real and the "
        f"imaginary part of {listed(names)}."
    )
    before, after, inputs, joined = Builder(), Builder(), [], {}
    for x in graph.inputs:
        inputs.append(x)
        if x.type.dtype in PART:
            inputs[-1] = Value(TensorType.of(PART[x.dtype], (*x.shape, 2)), x.name)
            joined[x] = before.bitcast(inputs[-1], x.dtype)
    ends = [joined.get(y, y) for y in graph.outputs]
    outputs = [after.bitcast(y, PART[y.dtype]) if y.type.dtype in PART else y for y in ends]
    parts = [node for node in after.nodes if not node.output.const]
    nodes = [*before.nodes, *(node.with_inputs(joined) for node in graph.nodes), *parts]
    return graph.replace(inputs=inputs, nodes=nodes, outputs=outputs)


real_ports = in_turn(split_complex_ports, remove_identities, remove_dead_nodes)
