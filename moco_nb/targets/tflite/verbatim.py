"""Keeps a source's TFL ops as they are, where a trip through Canonical would lose something."""

from __future__ import annotations

from collections.abc import Callable

from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.errors import Unsupported
from moco_nb.formats.flatbuffer_schema import schema
from moco_nb.ir import Graph, Node, Value
from moco_nb.ir.dtypes import SUB_BYTE
from moco_nb.ir.names import bare
from moco_nb.ir.state import without_state
from moco_nb.options import Options
from moco_nb.rewrite import GraphPass, Log, Pass
from moco_nb.targets.profile import Profile
from moco_nb.targets.tflite.writer import sparse_operand

_MOST_PARTS = 4
"""A kernel that takes more Canonical ops than this to express is faster left whole."""
_BETTER_LOWERED = "CUSTOM", "STABLEHLO_", "REDUCE_WINDOW"
"""Few runtimes have kernels for these, and no delegate has."""
_STATES = {"LSTM", "RNN", "SVDF"}


def keep_operators(profile: Profile, options: Options) -> Pass:
    """The pass that takes the lowering off each node that is to stay a TFL op.

    Custom ops that have no lowering always stay. If the options ask for no change, so do the
    stateful ones that the runtime takes. LiteRT on a CPU keeps the quantised and fused ones too,
    so that their results are exact. A device could not, as its rules are for Canonical ops.
    """
    has_every_kernel = profile.has_every_operator
    is_unchanged = not (options.scheme.weights or options.io_layout)
    keeps_kernels = is_unchanged and has_every_kernel and options.device == "cpu"

    def must_stay(node: Node) -> bool:
        is_runnable = has_every_kernel or node.op.name == "CUSTOM"
        return is_runnable and isinstance(node.blocker, Unsupported)

    def keeps_state(node: Node) -> bool:
        is_wanted = is_unchanged and options.state != "explicit"
        return (is_wanted and profile.keeps_memory(node)) or must_stay(node)

    def is_kept(node: Node) -> bool:
        if not _is_writable(node):
            return False
        if node.blocker:
            return must_stay(node)
        if node.op.name.startswith(_BETTER_LOWERED) and "variable_inputs" not in node.attrs:
            return False
        return "variable_inputs" in node.attrs or (keeps_kernels and _is_special_kernel(node))

    def run(graph: Graph, _: Log) -> Graph:
        if not any(op.dialect == tfl.name for op in graph.ops):
            return graph
        graph = _with_state_inside(graph, keeps_state)
        return _keeping(_keeping_sparse(graph) if keeps_kernels else graph, is_kept)

    return GraphPass("keep_operators", "Leaves quantised, fused and custom ops as they are.", run)


def _is_writable(node: Node) -> bool:
    """Whether the node is still one whole operator of the file.

    Those on resources depend on operators that were dropped, and explicit state adds outputs.
    """
    if node.op.dialect != tfl.name or node.regions or all(v.const for v in node.outputs):
        return False
    if node.op.name not in schema("tflite").enums["BuiltinOperator"]:
        return False
    if "state_inputs" in node.attrs or node.op.name.rpartition("_")[2] in _STATES:
        return "variable_inputs" in node.attrs
    dtypes = {value.type.dtype for value in (*node.inputs, *node.outputs) if value}
    return "resource" not in dtypes and node.op.name != "READ_VARIABLE"


def _with_state_inside(graph: Graph, is_kept: Callable[[Node], bool]) -> Graph:
    """Gives back to each kept op the state that is its alone, unless `inputs=` asked for it."""
    if not (pairs := graph.state):
        return graph
    asked = {bare(name) for name in graph.provenance.selection.cuts}
    outputs = dict(zip(graph.output_names, graph.outputs))
    owned = {
        state: outputs[pairs[state.name]]
        for state in graph.inputs
        if state.name in graph.provenance.runtime_state and bare(state.name) not in asked
    }

    def is_private(state: Value, updated: Value) -> bool:
        uses = graph.use_counts
        return owned.get(state) is updated and uses[state] == uses[updated] == 1

    nodes, hidden = [], []
    for node in graph.nodes:
        attrs = dict(node.attrs)
        positions = attrs["variable_inputs"] = attrs.pop("state_inputs", ())
        states, own = [node.inputs[i] for i in positions], len(node.outputs) - len(positions)
        if states and is_kept(node) and all(map(is_private, states, node.outputs[own:])):
            first = {state: _first_value(graph, state) for state in states}
            inputs = node.with_inputs(first).inputs
            node = Node(node.op, inputs, node.outputs[:own], attrs, (), node.name, node.origin)
            hidden += [state.name for state in states]
        nodes.append(node)
    return without_state(graph.replace(nodes=nodes), hidden) if hidden else graph


def _first_value(graph: Graph, state: Value) -> Value:
    first = graph.first_state[state.name]
    return Value.constant(first, state.name, state.type.quantization)


def _is_special_kernel(node: Node) -> bool:
    """Whether the operator is quantised, complex or fused, so that its parts would be worse."""
    types = [value.type for value in (*node.inputs, *node.outputs) if value]
    if node.op.name == "DEQUANTIZE" and types[0].dtype in SUB_BYTE:
        return False  # In Canonical it can join the lookup or the layer that reads it.
    if any(type_.is_blockwise for type_ in types):
        return False  # It gets the same kernel again, if that takes its blocks.
    if any(type_.quantization or str(type_.dtype).startswith("complex") for type_ in types):
        return True
    computed = [part for part in node.lowered or () if not part.output.const]
    return len(computed) > _MOST_PARTS and node.output.elements is None


def _keeping_sparse(graph: Graph) -> Graph:
    """XNNPACK runs a network with sparse kernels only if its weights come from DENSIFY."""
    unfolded: dict[Value, Value] = {}
    nodes = []
    for node in graph.nodes:
        if sparse_operand(node) and node.op.name == "DENSIFY":
            if all(map(_is_writable, graph.consumers.get(node.output, [node]))):
                dense = unfolded[node.output] = Value(node.output.type, node.output.name)
                node = node.replace(outputs=(dense,), lowered=None)
        elif _is_writable(node) and (sparse_operand(node) or unfolded.keys() & node.inputs):
            node = node.with_inputs(unfolded).replace(lowered=None)
        nodes.append(node)
    return graph if tuple(nodes) == graph.nodes else graph.replace(nodes=nodes)


def _keeping(graph: Graph, is_kept: Callable[[Node], bool]) -> Graph:
    """Keeps nodes. In regions only those that have no lowering are still TFL ops."""

    def kept(node: Node) -> Node:
        if is_kept(node):
            return node.replace(lowered=None, blocker=None)
        if node.lowered and any(part.regions or part.blocker for part in node.lowered):
            return node.replace(lowered=tuple(map(kept, node.lowered)))
        if node.regions and node.op.is_canonical:
            return node.map_regions(lambda region: _keeping(region, is_kept))
        return node

    nodes = tuple(map(kept, graph.nodes))
    return graph if nodes == graph.nodes else graph.replace(nodes=nodes)
