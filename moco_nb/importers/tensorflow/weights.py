"""Which saved tensor each variable takes, found by reading the graph's own restore op."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

from moco_nb.canonical import infer
from moco_nb.dialects.tf.lower.state import VARIABLES
from moco_nb.errors import InvalidModel, Unsupported
from moco_nb.formats.tensorflow.checkpoint import Checkpoint
from moco_nb.importers.tensorflow.build import Weights
from moco_nb.importers.tensorflow.effects import computed_from, graph_of
from moco_nb.importers.tensorflow.scopes import Scope
from moco_nb.ir import Array, Graph, Value

ReadFile = Callable[[Path], memoryview]

_INIT_SIGNATURE = "__saved_model_init_op"
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")
_REDRAWN = (
    "On loading, TensorFlow overwrites some of this model's variables with new random values. "
    "The conversion has their saved values."
)


def saved_weights(
    meta_graph: Any, scope: Scope, prefix: Path | None, read: ReadFile
) -> tuple[Weights, list[str]]:
    """The variables' values after loading, and any notes on them."""
    variables = [name for name, proto in scope.protos.items() if proto.op in VARIABLES]
    if not variables:
        return {}, []

    @cache
    def checkpoint() -> Checkpoint:
        if prefix is None:
            raise InvalidModel("The model's variables are in other files, so load it by its path.")
        if not Path(f"{prefix}.index").is_file():
            raise InvalidModel(
                f"The model's variables are missing: there is no {prefix}.index. To use a "
                f"checkpoint of another name, rename its files to start with {prefix.name!r}."
            )
        return Checkpoint(prefix, read)

    def restore(key: bytes, part: bytes = b"") -> Array:
        return _part_of(checkpoint().read(key), part)

    weights: dict[str, Callable[[], Array]] = {}
    if restore_op := meta_graph.saver_def.restore_op_name:
        graph = graph_of(scope, [restore_op])
        for name, value in _assignments(graph):
            if (node := graph.producers.get(value)) and node.op.name == "RestoreV2":
                index = node.outputs.index(value)
                weights[name] = partial(restore, *(_text(x, index) for x in node.inputs[1:]))
    else:
        weights = {name: partial(restore, name.encode()) for name in variables}
    notes = []
    for graph in [graph_of(scope, [op]) for op in init_ops(meta_graph)]:
        random = computed_from(graph, ("Random", "Truncated"))
        for name, value in _assignments(graph):
            if value in random and name in weights:
                notes = [_REDRAWN]
            else:
                weights[name] = partial(_initial_value, name, value, graph)
    return weights, notes


def _text(strings: Value, index: int) -> bytes:
    if not strings.const or strings.dtype != "string" or index >= strings.const.size:
        raise InvalidModel("The model's restore op does not name what it restores.")
    return bytes(strings.array.flat[index])


def _part_of(whole: Array, spec: bytes) -> Array:
    """A partitioned variable's part is written "8 4 0,4:-": the shape, then a start and length."""
    if not spec:
        return whole
    try:
        extents = [extent.partition(b",") for extent in spec.split()[-1].split(b":")]
        place = [slice(int(at), int(at) + int(n)) if n else slice(None) for at, _, n in extents]
        return whole[tuple(place)]
    except (ValueError, IndexError):
        raise InvalidModel(f"The model restores the slice {spec!r}, which is not valid.") from None


def init_ops(meta_graph: Any) -> list[str]:
    """What TensorFlow runs on loading, after the restore op."""
    if _INIT_SIGNATURE in meta_graph.signature_def:
        return [info.name for info in meta_graph.signature_def[_INIT_SIGNATURE].outputs.values()]
    collections = meta_graph.collection_def
    found = [collections[key].node_list.value for key in _INIT_COLLECTIONS if key in collections]
    return list(found[0]) if found else []


def _initial_value(name: str, value: Value, graph: Graph) -> Array:
    (result,) = infer(graph.replace(outputs=[value], output_names=[name]).pruned()).outputs
    if not result.const:
        raise Unsupported(f"The variable {name!r} is computed when the model is loaded.")
    return result.array


def _assignments(graph: Graph) -> Iterator[tuple[str, Value]]:
    """Each variable that the graph assigns, by name, with the value."""

    def source(value: Value) -> Value:
        while (node := graph.producers.get(value)) and node.op.name == "Identity":
            value = node.inputs[0]
        return value

    for node in graph.nodes:
        if node.op.name in ("Assign", "AssignVariableOp"):
            variable, value = map(source, node.inputs)
            yield variable.name, value
