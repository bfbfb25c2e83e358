"""Copies the outputs that cannot stay the tensors they are. No rewrite may follow this."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from functools import partial
from typing import Any

from moco_nb.canonical import Builder
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.ir import Dim, Graph, Node, TensorType, Value, dims
from moco_nb.ir.dims import fixed_sizes
from moco_nb.rewrite import GraphPass, Log
from moco_nb.targets.profile import Profile
from moco_nb.targets.tflite.operands import ints, is_empty

Copy = Callable[[Builder, Value], Value]

_SIZED_BY_DATA = {tfl[name] for name in ("IF", "WHILE", "WHERE", "RANGE", "TOPK_V2")}


def _emit(b: Builder, operator: str, type_: TensorType, *inputs: Value, **attrs: Any) -> Value:
    return b.emit_typed(tfl[operator], inputs, attrs, [type_])[0]


def copy_when_run(profile: Profile, b: Builder, x: Value) -> Value:
    """LiteRT runs a RESHAPE of known data while it prepares the graph, but never a CAST."""
    if x.type.dtype == "uint64":
        return _emit(b, "BITCAST", x.type, x)
    if x.type.dtype and profile.writes("CAST", x.dtype):
        return _emit(b, "CAST", x.type, x, in_data_type=x.dtype, out_data_type=x.dtype)
    return _copy_by_reshape(b, x)


def _shape_of(b: Builder, x: Value) -> Value:
    rank = dims.unknown() if x.type.shape is None else x.rank
    return _emit(b, "SHAPE", TensorType.of("int32", (rank,)), x, out_type="int32")


def _copy_by_reshape(b: Builder, x: Value) -> Value:
    target = fixed_sizes(x.type.shape)
    return _emit(b, "RESHAPE", x.type, x, _shape_of(b, x) if target is None else ints(b, target))


def _shared_outputs(graph: Graph, copy: Copy) -> dict[int, Copy]:
    """Plans a copy of each output that is an input, a constant or an earlier output."""
    seen, shared = set(graph.inputs), {}
    for index, value in enumerate(graph.outputs):
        if value.const or value in seen:
            shared[index] = copy
        seen.add(value)
    return shared


def _outputs_among(graph: Graph, values: Container[Value], copy: Copy) -> dict[int, Copy]:
    return {index: copy for index, value in enumerate(graph.outputs) if value in values}


def _with_copies(graph: Graph, copies: dict[int, Copy]) -> Graph:
    """Carries out a plan, which says by each output's position how to copy it."""
    b, outputs = Builder(), list(graph.outputs)
    for index, copy in sorted(copies.items()):
        b.name = b.origin = graph.output_names[index]
        outputs[index] = copy(b, outputs[index])
        outputs[index].name = b.name
    return graph.replace(nodes=(*graph.nodes, *b.nodes), outputs=outputs) if copies else graph


def _keeps_dynamic_sizes(node: Node) -> bool:
    """Whether a node only hands on its operands' dynamic sizes, so that any value will do."""

    def dynamic_sizes(value: Value) -> set[Dim]:
        shape = (dims.unknown(),) if value.type.shape is None else value.shape
        return {size for size in shape if not isinstance(size, int)}

    operands = [dynamic_sizes(value) for value in node.inputs if value and not value.is_static]
    return all(sizes == dynamic_sizes(result) for sizes in operands for result in node.outputs)


def _resized_by(node: Node) -> Iterable[Value]:
    """The outputs that have a dynamic size which no operand has."""
    given = {dim for value in node.inputs if value for dim in value.type.shape or ()}
    return (v for v in node.outputs if not dims.is_static(set(v.type.shape or ()) - given))


def separate_outputs(profile: Profile) -> GraphPass:
    """The pass that gives each output of the graph and of its regions a tensor of its own."""
    late_copy = partial(copy_when_run, profile)

    def branch(graph: Graph) -> Graph:
        early: set[Value] = set()
        for node in graph.nodes if profile.wants("copy_early_branch_outputs") else ():
            if node.op is tfl["SHAPE"] or all(v.const or v in early for v in node.inputs if v):
                early.update(node.outputs)
        copies = _shared_outputs(graph, late_copy) | _outputs_among(graph, early, late_copy)
        return _with_copies(graph, copies)

    def prepared_when_taken(graph: Graph, name: str) -> Graph:
        """LiteRT prepares nothing past an operator whose result's size depends on data, until that
        has run. So the branch starts with a tiny WHERE, whose result nothing reads."""
        if all(map(_keeps_dynamic_sizes, graph.nodes)):
            return graph
        b = Builder(name)
        flag = late_copy(b, b.const([True]))
        _emit(b, "WHERE", TensorType.of("int64", (dims.unknown(), 1)), flag)
        return graph.replace(nodes=(*b.nodes, *graph.nodes))

    def copy_with_late_shape(b: Builder, x: Value) -> Value:
        return _emit(b, "RESHAPE", x.type, x, late_copy(b, _shape_of(b, x)))

    def loop_body(graph: Graph) -> Graph:
        copies = _shared_outputs(graph, late_copy)
        for index, (before, after) in enumerate(zip(graph.inputs, graph.outputs)):
            old, new = before.type.shape, after.type.shape
            may_resize = old is None or new is None or old[:1] != new[:1]
            if before is after:
                del copies[index]
            elif may_resize and profile.wants("resize_loop_state_late"):
                copies[index] = copy_with_late_shape
        return _with_copies(graph, copies)

    def with_separate_regions(node: Node) -> Node:
        if node.op is tfl["WHILE"]:
            return node.replace(regions=(branch(node.regions[0]), loop_body(node.regions[1])))
        if node.op is tfl["IF"]:
            node = node.map_regions(branch)
            if profile.wants("prepare_branch_when_taken"):
                return node.map_regions(lambda region: prepared_when_taken(region, node.name))
        return node

    def run(graph: Graph, _: Log) -> Graph:
        copies = _shared_outputs(graph, _copy_by_reshape)
        if profile.wants("copy_empty_outputs"):
            resized = (v for n in graph.nodes if n.op in _SIZED_BY_DATA for v in _resized_by(n))
            may_be_empty = {*filter(is_empty, graph.outputs), *resized}
            copies |= _outputs_among(graph, may_be_empty, late_copy)
        if tfl["IF"] in graph.ops or tfl["WHILE"] in graph.ops:
            graph = graph.map_nodes(with_separate_regions)
        return _with_copies(graph, copies)

    return GraphPass("separate_outputs", "Gives each output a tensor of its own.", run)


copy_read_outputs = GraphPass(
    "copy_read_outputs",
    "Copies each output that an operator reads, since the runtime would then reuse its memory.",
    lambda graph, _: _with_copies(graph, _outputs_among(graph, graph.consumers, _copy_by_reshape)),
)
