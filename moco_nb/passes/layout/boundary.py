"""The layout of a model's inputs and outputs, and the reasons for the transposes that remain."""

from __future__ import annotations

from collections.abc import Iterator

from moco_nb.canonical import Builder, ops
from moco_nb.canonical.windows import to_channels_first, to_channels_last
from moco_nb.ir import Graph, Node, Value
from moco_nb.ir.graph import IoPerms
from moco_nb.passes.layout.axes import SPATIAL, axis_map, data_inputs
from moco_nb.passes.movement import Perm, inverse
from moco_nb.rewrite import GraphPass, Log


def _channel_axes(graph: Graph) -> dict[Value, int]:
    """The channel axis of each image: a rank-4 value that an axis map joins to a spatial op."""
    pending = [
        (value, 3 if node.attrs["channels_last"] else 1)
        for node in graph.nodes
        if node.op in SPATIAL
        for value in (node.inputs[0], node.output)
    ]
    found: dict[Value, int] = {}
    for value, axis in pending:
        if value not in found and not value.const and len(value.type.shape or ()) == 4:
            found[value] = axis
            for node in filter(None, [graph.producers.get(value), *graph.consumers.get(value, ())]):
                pending += _joined(node, value, axis)
    return found


def _joined(node: Node, value: Value, axis: int) -> Iterator[tuple[Value, int]]:
    if node.op is ops.Transpose:
        perm = node.attrs["perm"]
        yield (
            (node.inputs[0], perm[axis])
            if value is node.output
            else (node.output, perm.index(axis))
        )
    elif node.op.is_canonical and (mapping := axis_map(node)):
        yield from ((other, axis) for other in (*data_inputs(node, mapping), *node.outputs))


def change_io_layout(graph: Graph, log: Log, channels_last: bool) -> Graph:
    axes, b = _channel_axes(graph), Builder("io_layout")
    input_axes = {value.name: axes.get(value) for value in graph.inputs}
    output_axes = {name: axes.get(value) for name, value in zip(graph.output_names, graph.outputs)}
    for name, after in graph.state.items():
        # One is fed to the other, so both change or neither does.
        input_axes[name] = output_axes[after] = input_axes[name] or output_axes[after]
    unwanted = 1 if channels_last else 3
    perm = to_channels_last(4) if channels_last else to_channels_first(4)
    input_perms, output_perms = dict[str, Perm](), dict[str, Perm]()
    restored: dict[Value, Value] = {}
    for value in graph.inputs:
        if input_axes[value.name] == unwanted:
            input_perms[value.name] = perm
            moved = b.input(value.name, Builder().transpose(value, perm).type)
            restored[value] = b.transpose(moved, inverse(perm))
        else:
            b.inputs.append(value)
    b.nodes += [
        node.replace(inputs=tuple(restored.get(v, v) for v in node.inputs)) for node in graph.nodes
    ]
    outputs = [restored.get(value, value) for value in graph.outputs]
    for i, name in enumerate(graph.output_names):
        if output_axes[name] == unwanted:
            output_perms[name] = perm
            outputs[i] = b.transpose(outputs[i], perm)
    names = ", ".join(map(repr, [*input_perms, *output_perms]))
    layout = "NHWC" if channels_last else "NCHW"
    log.notes.append(f"Now {layout}: {names}." if names else f"No image had to become {layout}.")
    first_state = {
        name: first.transpose(perm) if name in input_perms else first
        for name, first in graph.first_state.items()
    }
    return graph.replace(
        inputs=b.inputs,
        nodes=b.nodes,
        outputs=outputs,
        io_perms=IoPerms(input_perms, output_perms),
        first_state=first_state,
    )


def _reason(graph: Graph, node: Node, ends: set[Value]) -> str:
    def past_free_ops(value: Value, forwards: bool) -> Value | Node:
        """The end of the graph, or the op with a fixed axis order, that is nearest on one side."""
        for _ in range(32):
            if value in ends and (forwards or value not in graph.producers):
                return value
            nearest = (
                graph.consumers.get(value, [node])[0]
                if forwards
                else graph.producers.get(value, node)
            )
            if not nearest.op.is_canonical or not (mapping := axis_map(nearest)):
                return nearest
            data = [v for v in data_inputs(nearest, mapping) if not v.const] or [value]
            value = nearest.output if forwards else data[0]
        return nearest

    sides = past_free_ops(node.inputs[0], False), past_free_ops(node.output, True)
    before, after = (
        f"{word} {side.name!r}" if isinstance(side, Value) else f"{side.op.name} {side.name!r}"
        for word, side in zip(("input", "output"), sides)
    )
    is_at_end = any(isinstance(side, Value) for side in sides)
    is_spatial = any(isinstance(side, Node) and side.op in SPATIAL for side in sides)
    advice = (
        "; io_layout= can change that" if is_at_end and is_spatial and node.output.rank == 4 else ""
    )
    return f"{before} and {after} order their axes differently{advice}"


def _explain_transposes(graph: Graph, log: Log) -> Graph:
    if ops.Transpose not in graph.ops:
        return graph
    ends = {*graph.inputs, *graph.outputs}

    def explained(node: Node) -> Node:
        if node.regions:
            return node.replace(regions=tuple(_explain_transposes(r, log) for r in node.regions))
        return node.replace(note=_reason(graph, node, ends)) if node.op is ops.Transpose else node

    return graph.replace(nodes=map(explained, graph.nodes))


explain_transposes = GraphPass(
    "explain_transposes", "Notes on each remaining transpose why it is there.", _explain_transposes
)
