"""The layout of a model's inputs and outputs, and the reasons for the transposes that remain."""

from __future__ import annotations

from collections.abc import Iterator

from moco_nb.canonical import Builder, ops
from moco_nb.canonical.windows import to_channels_first, to_channels_last
from moco_nb.ir import Graph, Node, Value
from moco_nb.ir.graph import IoPerms
from moco_nb.passes.layout.choice import SPATIAL, data_inputs
from moco_nb.passes.movement import inverse
from moco_nb.rewrite import Decision, Log
from moco_nb.rewrite.passes import graph_pass

_MOST_FOLLOWED = 32


def _channel_axes(graph: Graph) -> dict[Value, int]:
    """The channel axis of each image: a rank-4 value that an axis map joins to a spatial op."""
    layers = [(n, 3 if n.attrs["channels_last"] else 1) for n in graph.nodes if n.op in SPATIAL]
    pending = [(value, axis) for node, axis in layers for value in (node.inputs[0], node.output)]
    found: dict[Value, int] = {}
    for value, axis in pending:
        if value not in found and not value.const and len(value.type.shape or ()) == 4:
            found[value] = axis
            for node in filter(None, [graph.producers.get(value), *graph.consumers.get(value, ())]):
                pending += _joined(node, value, axis)
    return found


def _joined(node: Node, value: Value, axis: int) -> Iterator[tuple[Value, int]]:
    """The node's other images, each with its channel axis, given that of `value`."""
    if node.op is ops.Transpose:
        perm = node.attrs["perm"]
        is_output = value is node.output
        yield (node.inputs[0], perm[axis]) if is_output else (node.output, perm.index(axis))
    elif data := data_inputs(node):
        yield from ((other, axis) for other in (*data, *node.outputs))


def change_io_layout(graph: Graph, log: Log, channels_last: bool) -> Graph:
    """Transposes the inputs and outputs that are images in the other layout."""
    axes, b = _channel_axes(graph), Builder("io_layout")
    input_axes = {value.name: axes.get(value) for value in graph.inputs}
    output_axes = {name: axes.get(value) for name, value in zip(graph.output_names, graph.outputs)}
    for name, after in graph.state.items():
        # One is fed to the other, so both change or neither does.
        input_axes[name] = output_axes[after] = input_axes[name] or output_axes[after]
    unwanted = 1 if channels_last else 3
    perm = to_channels_last(4) if channels_last else to_channels_first(4)
    input_perms = {name: perm for name, axis in input_axes.items() if axis == unwanted}
    output_perms = {name: perm for name, axis in output_axes.items() if axis == unwanted}
    inputs = [
        Value(Builder().transpose(old, perm).type, old.name) if old.name in input_perms else old
        for old in graph.inputs
    ]
    pairs = zip(graph.inputs, inputs)
    restored = {old: b.transpose(new, inverse(perm)) for old, new in pairs if new is not old}
    b.nodes += [node.with_inputs(restored) for node in graph.nodes]
    outputs = [restored.get(value, value) for value in graph.outputs]
    for i, name in enumerate(graph.output_names):
        outputs[i] = b.transpose(outputs[i], perm) if name in output_perms else outputs[i]
    names = ", ".join(map(repr, [*input_perms, *output_perms]))
    layout = "NHWC" if channels_last else "NCHW"
    log.notes.append(f"Now {layout}: {names}." if names else f"No image had to become {layout}.")
    first = {n: x.transpose(perm) if n in input_perms else x for n, x in graph.first_state.items()}
    graph = graph.replace(io_perms=IoPerms(input_perms, output_perms), first_state=first)
    return graph.replace(inputs=inputs, nodes=b.nodes, outputs=outputs)


def _fixed_neighbour(graph: Graph, transpose: Node, forwards: bool) -> Value | Node:
    """The nearest graph input or output, or op with a fixed axis order, on one side."""
    value = transpose.output if forwards else transpose.inputs[0]
    for _ in range(_MOST_FOLLOWED):
        consumers = graph.consumers.get(value, ())
        node = next(iter(consumers), None) if forwards else graph.producers.get(value)
        if not node or (forwards and graph.use_counts[value] > len(consumers)):
            return value
        if not (data := data_inputs(node)):
            return node
        value = node.output if forwards else next((v for v in data if not v.const), value)
    return node or value


def _reason(graph: Graph, transpose: Node) -> str:
    sides = [_fixed_neighbour(graph, transpose, forwards) for forwards in (False, True)]
    before, after = (
        f"{word if isinstance(side, Value) else side.op.name} {side.name!r}"
        for word, side in zip(("input", "output"), sides)
    )
    is_at_end = any(isinstance(side, Value) for side in sides)
    is_spatial = any(isinstance(side, Node) and side.op in SPATIAL for side in sides)
    reason = f"{before} and {after} order their axes differently"
    is_avoidable = is_at_end and is_spatial and transpose.output.rank == 4
    return f"{reason}; io_layout= can change that" if is_avoidable else reason


@graph_pass("Notes on each remaining transpose why it is there.")
def explain_transposes(graph: Graph, log: Log) -> Graph:
    return _explained(graph, log)


def _explained(graph: Graph, log: Log) -> Graph:
    def explained(node: Node) -> Node:
        if node.op is not ops.Transpose:
            return node.map_regions(lambda region: _explained(region, log))
        node = node.replace(note=_reason(graph, node))
        log.decisions.append(Decision("explain_transposes", node, node.note, is_declined=True))
        return node

    return graph.replace(nodes=map(explained, graph.nodes)) if ops.Transpose in graph.ops else graph
