"""What a subgraph's inputs and outputs need in a file."""

from __future__ import annotations

from collections.abc import Iterator

from moco_nb.canonical import Builder
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.dialects.tfl.legalize.kernels import emit, ints
from moco_nb.dialects.tfl.legalize.movement import fixed_target
from moco_nb.errors import MocoError
from moco_nb.ir import Dim, Graph, Sym, TensorType, Value, dims
from moco_nb.rewrite import GraphPass, Log

_LIKELY_SIZES = (2, 4, 8, 16, 32, 64, 128, 224, 256, 512, 3, 6, 12, 28, 96, 299, 1024, 16384)


def with_own_outputs(graph: Graph) -> Graph:
    """Copies each output that is an input, a constant or another output into its own tensor."""
    b, shared, outputs = Builder(), set(graph.inputs), []
    for value, name in zip(graph.outputs, graph.output_names):
        if value.const or value in shared:
            b.name = b.origin = name
            value = _copy(b, value)
            value.name = name
        shared.add(value)
        outputs.append(value)
    return graph.replace(nodes=(*graph.nodes, *b.nodes), outputs=outputs) if b.nodes else graph


def _copy(b: Builder, x: Value) -> Value:
    if (target := fixed_target(x.type.shape)) is not None:
        sizes, attrs = ints(b, target), {"new_shape": tuple(target)}
    else:
        rank = dims.unknown() if x.type.shape is None else x.rank
        sizes, attrs = emit(b, "SHAPE", x, dtype="int32", shape=(rank,), out_type="int32"), {}
    return b.emit_typed(tfl["RESHAPE"], [x, sizes], attrs, [x.type])[0]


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
    except MocoError:
        return None
    sizes = dict(chosen)
    for node, twin in zip(graph.nodes, trial.nodes):
        for value, other in zip(node.outputs, twin.outputs):
            for dim, size in zip(value.type.shape or (), other.type.shape or ()):
                if isinstance(dim, Sym) and isinstance(size, int):
                    sizes[dim] = size
    return None if 0 in sizes.values() else sizes


separate_outputs = GraphPass(
    "separate_outputs",
    "Gives each output a tensor of its own, to carry its name.",
    lambda graph, _: with_own_outputs(graph),
)
choose_placeholder_sizes = GraphPass(
    "choose_placeholder_sizes",
    "Finds small values of the open sizes at which every op can run.",
    _choose_placeholder_sizes,
)
