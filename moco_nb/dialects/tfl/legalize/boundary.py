"""What a subgraph's inputs and outputs need in a file."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterator

from moco_nb.canonical import Builder, ops
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.dialects.tfl.legalize.kernels import CASTABLE, emit, ints, is_empty
from moco_nb.dialects.tfl.legalize.movement import fixed_target
from moco_nb.dialects.tfl.legalize.slicing import mirrors_twice
from moco_nb.errors import MocoError
from moco_nb.ir import Dim, Graph, Node, Sym, TensorType, Value, dims
from moco_nb.ir.emitter import MALFORMED
from moco_nb.rewrite import GraphPass, Log

Copy = Callable[[Builder, Value], Value]

_LIKELY_SIZES = (2, 4, 8, 16, 32, 64, 128, 224, 256, 512, 3, 6, 12, 28, 96, 299, 1024, 16384)


def with_own_outputs(graph: Graph, copy: Copy, also: Collection[Value] = ()) -> Graph:
    """Copies each output that is an input, a constant, another output or among `also`."""
    b, shared, outputs = Builder(), {*graph.inputs, *also}, []
    for value, name in zip(graph.outputs, graph.output_names):
        if value.const or value in shared:
            b.name = b.origin = name
            value = copy(b, value)
            value.name = name
        shared.add(value)
        outputs.append(value)
    return graph.replace(nodes=(*graph.nodes, *b.nodes), outputs=outputs) if b.nodes else graph


def shape_of(b: Builder, x: Value) -> Value:
    rank = dims.unknown() if x.type.shape is None else x.rank
    return emit(b, "SHAPE", x, dtype="int32", shape=(rank,), out_type="int32")


def copy_when_run(b: Builder, x: Value) -> Value:
    """LiteRT runs a RESHAPE of known data while it prepares the graph, but never a CAST."""
    if x.type.dtype == "uint64":
        return b.emit_typed(tfl["BITCAST"], [x], {}, [x.type])[0]
    if x.type.dtype not in CASTABLE:
        return copy_by_reshape(b, x)
    options = {"in_data_type": x.dtype, "out_data_type": x.dtype}
    return b.emit_typed(tfl["CAST"], [x], options, [x.type])[0]


def copy_by_reshape(b: Builder, x: Value) -> Value:
    target = fixed_target(x.type.shape)
    sizes = shape_of(b, x) if target is None else ints(b, target)
    return b.emit_typed(tfl["RESHAPE"], [x, sizes], {}, [x.type])[0]


def _separate_outputs(graph: Graph, log: Log) -> Graph:
    """LiteRT's Python interface cannot read an empty tensor that has ever had memory."""
    may_be_empty = {v for v in graph.outputs if is_empty(v)}
    may_be_empty.update(v for node in graph.nodes if node.regions for v in _resized_by(node))

    def copy(b: Builder, x: Value) -> Value:
        return (copy_when_run if x in may_be_empty else copy_by_reshape)(b, x)

    return with_own_outputs(graph, copy, may_be_empty)


def _resized_by(node: Node) -> list[Value]:
    given = {dim for value in node.inputs for dim in value.type.shape or ()}
    return [v for v in node.outputs if not dims.is_static(set(v.type.shape or ()) - given)]


def _choose_placeholder_sizes(graph: Graph, log: Log) -> Graph:
    """The runtime prepares every operator at the sizes in the file, before any is resized."""
    open_sizes = {d for value in graph.inputs for d in value.type.shape or () if isinstance(d, Sym)}
    for chosen in _candidates(graph, open_sizes) if open_sizes else ():
        if (sizes := _resulting_sizes(graph, chosen)) is not None:
            if set(sizes.values()) == {1}:
                break
            return graph.replace(metadata={**graph.metadata, "placeholder_sizes": sizes})
    return graph


def _candidates(graph: Graph, open_sizes: set[Sym]) -> Iterator[dict[Dim, int]]:
    batches = {value.shape[0] for value in graph.inputs if value.type.shape}
    yield dict.fromkeys(open_sizes, 1)
    for kept_at_one in (batches, set()):
        for size in _LIKELY_SIZES if open_sizes - kept_at_one else ():
            yield {dim: 1 if dim in kept_at_one else size for dim in open_sizes}


def _resulting_sizes(graph: Graph, chosen: dict[Dim, int]) -> dict[Dim, int] | None:
    """Every open size that follows from the inputs', or None if the graph cannot run at them."""

    def fixed(type_: TensorType) -> TensorType:
        shape = type_.shape and tuple([chosen.get(dim, dim) for dim in type_.shape])
        return TensorType.of(type_.dtype, shape, type_.quantization)

    try:
        trial = Builder().replay(graph, [Value(fixed(value.type)) for value in graph.inputs])
    except (MocoError, *MALFORMED):
        return None
    sizes = dict(chosen)
    for node, twin in zip(graph.nodes, trial.nodes):
        if _needs_more_room(twin):
            return None
        for value, other in zip(node.outputs, twin.outputs):
            for dim, size in zip(value.type.shape or (), other.type.shape or ()):
                if isinstance(dim, Sym) and isinstance(size, int):
                    sizes[dim] = size
    return None if 0 in sizes.values() else sizes


def _needs_more_room(node: Node) -> bool:
    """What a kernel checks as it is prepared, and inference does not."""
    if node.op not in (ops.Pad, ops.UpdateSlice, ops.TopK):
        return False
    x, second = node.inputs[:2]
    if not (x.is_static and second.is_static and node.output.is_static):
        return False
    if node.op is ops.Pad:
        return bool(second.const) and mirrors_twice(x, second, node.attrs["mode"])
    inner = second if node.op is ops.UpdateSlice else node.output
    return any(map(operator.gt, inner.static_shape, x.static_shape))


separate_outputs = GraphPass(
    "separate_outputs",
    "Gives each output a tensor of its own, to carry its name.",
    _separate_outputs,
)
choose_placeholder_sizes = GraphPass(
    "choose_placeholder_sizes",
    "Finds small values of the open sizes at which every op can run.",
    _choose_placeholder_sizes,
)
