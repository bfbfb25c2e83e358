"""Copies the outputs that cannot stay the tensors they are. No rewrite may follow this."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable

from moco_nb.canonical import Builder
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.ir import Dim, Graph, Node, Value, dims
from moco_nb.ir.dims import fixed_sizes
from moco_nb.rewrite import GraphPass, Log
from moco_nb.targets.tflite.kernels import CASTABLE, emit, ints, is_empty

Copy = Callable[[Builder, Value], Value]

_CONTROL = tfl["IF"], tfl["WHILE"]
_SIZED_BY_DATA = {*_CONTROL, tfl["WHERE"], tfl["RANGE"], tfl["TOPK_V2"]}


def copy_when_run(b: Builder, x: Value) -> Value:
    """LiteRT runs a RESHAPE of known data while it prepares the graph, but never a CAST."""
    if x.type.dtype == "uint64":
        return b.emit_typed(tfl["BITCAST"], [x], {}, [x.type])[0]
    if x.type.dtype not in CASTABLE:
        return _copy_by_reshape(b, x)
    options = {"in_data_type": x.dtype, "out_data_type": x.dtype}
    return b.emit_typed(tfl["CAST"], [x], options, [x.type])[0]


def _shape_of(b: Builder, x: Value) -> Value:
    rank = dims.unknown() if x.type.shape is None else x.rank
    return emit(b, "SHAPE", x, dtype="int32", shape=(rank,), out_type="int32")


def _copy_by_reshape(b: Builder, x: Value) -> Value:
    target = fixed_sizes(x.type.shape)
    sizes = _shape_of(b, x) if target is None else ints(b, target)
    return b.emit_typed(tfl["RESHAPE"], [x, sizes], {}, [x.type])[0]


def _copy_with_late_shape(b: Builder, x: Value) -> Value:
    return b.emit_typed(tfl["RESHAPE"], [x, copy_when_run(b, _shape_of(b, x))], {}, [x.type])[0]


def _shared_outputs(graph: Graph, copy: Copy) -> dict[int, Copy]:
    """Those that are an input, a constant or an earlier output."""
    seen, shared = set(graph.inputs), {}
    for index, value in enumerate(graph.outputs):
        if value.const or value in seen:
            shared[index] = copy
        seen.add(value)
    return shared


def _among(graph: Graph, values: Container[Value], copy: Copy = copy_when_run) -> dict[int, Copy]:
    return {index: copy for index, value in enumerate(graph.outputs) if value in values}


def _with_copies(graph: Graph, copies: dict[int, Copy]) -> Graph:
    b, outputs = Builder(), list(graph.outputs)
    for index, copy in sorted(copies.items()):
        b.name = b.origin = graph.output_names[index]
        outputs[index] = copy(b, outputs[index])
        outputs[index].name = b.name
    return graph.replace(nodes=(*graph.nodes, *b.nodes), outputs=outputs) if copies else graph


def with_copied_outputs(graph: Graph, values: Container[Value]) -> Graph:
    """Copies those of the graph's outputs that are among `values`."""
    return _with_copies(graph, _among(graph, values, _copy_by_reshape))


def _with_separate_regions(graph: Graph) -> Graph:
    def separated(node: Node) -> Node:
        finders = (_of_branch, _of_branch if node.op is tfl["IF"] else _of_body)
        regions = map(_with_separate_regions, node.regions)
        copied = [_with_copies(region, find(region)) for region, find in zip(regions, finders)]
        if node.op is tfl["IF"]:
            copied = [_prepared_when_taken(branch, node.name) for branch in copied]
        return node.replace(regions=tuple(copied))

    if graph.ops.isdisjoint(_CONTROL):
        return graph
    return graph.replace(nodes=[separated(n) if n.op in _CONTROL else n for n in graph.nodes])


def _prepared_when_taken(branch: Graph, name: str) -> Graph:
    """IF prepares both branches, though the open sizes may be valid only in the one that is taken.

    LiteRT prepares nothing past an operator whose result's size depends on data, until that has
    run. So the branch starts with a tiny WHERE, whose result nothing reads.
    """
    if all(map(_keeps_open_sizes, branch.nodes)):
        return branch
    b = Builder(name)
    flag = copy_when_run(b, b.const([True]))
    emit(b, "WHERE", flag, dtype="int64", shape=(dims.unknown(), 1))
    return branch.replace(nodes=(*b.nodes, *branch.nodes))


def _keeps_open_sizes(node: Node) -> bool:
    """Whether a node only hands its operands' open sizes on, so that any value of them will do."""

    def open_sizes(value: Value) -> set[Dim]:
        shape = (dims.unknown(),) if value.type.shape is None else value.shape
        return {size for size in shape if not isinstance(size, int)}

    operands = [open_sizes(value) for value in node.inputs if value and not value.is_static]
    return all(sizes == open_sizes(result) for sizes in operands for result in node.outputs)


def _of_branch(branch: Graph) -> dict[int, Copy]:
    """IF redirects its outputs as it runs, too late for any that follow from shapes alone."""
    early: set[Value] = set()
    for node in branch.nodes:
        if node.op is tfl["SHAPE"] or all(v.const or v in early for v in node.inputs if v):
            early.update(node.outputs)
    return _shared_outputs(branch, copy_when_run) | _among(branch, early)


def _of_body(body: Graph) -> dict[int, Copy]:
    """WHILE overlooks a first size that goes from 0 to 1 or back, unless its body is dynamic."""
    copies = _shared_outputs(body, copy_when_run)
    for index, (before, after) in enumerate(zip(body.inputs, body.outputs)):
        old, new = before.type.shape, after.type.shape
        if before is after:
            del copies[index]
        elif old is None or new is None or old[:1] != new[:1]:
            copies[index] = _copy_with_late_shape
    return copies


def _resized_by(node: Node) -> Iterable[Value]:
    given = {dim for value in node.inputs if value for dim in value.type.shape or ()}
    return (v for v in node.outputs if not dims.is_static(set(v.type.shape or ()) - given))


def _separate_outputs(graph: Graph, log: Log) -> Graph:
    # LiteRT's Python interface cannot read an empty tensor that has ever had memory.
    may_be_empty = set(filter(is_empty, graph.outputs))
    may_be_empty.update(
        v for node in graph.nodes if node.op in _SIZED_BY_DATA for v in _resized_by(node)
    )
    copies = _shared_outputs(graph, _copy_by_reshape) | _among(graph, may_be_empty)
    return _with_copies(_with_separate_regions(graph), copies)


separate_outputs = GraphPass(
    "separate_outputs", "Gives each output a tensor of its own.", _separate_outputs
)
