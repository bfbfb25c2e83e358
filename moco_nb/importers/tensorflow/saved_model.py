"""SavedModels, and MetaGraphDefs beside their checkpoints.

Which saved tensor each variable takes is found by reading the graph's own restore op.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from moco_nb.dialects.tf.lower.state import VARIABLES
from moco_nb.errors import InvalidModel, Unsupported, UsageError
from moco_nb.formats.tensorflow import SCHEMA
from moco_nb.formats.tensorflow.checkpoint import Checkpoint
from moco_nb.formats.tensorflow.tensors import Payload, dtype_of, shape_of
from moco_nb.importers.tensorflow import Program, reusable, tables
from moco_nb.importers.tensorflow.dataflow import parse_tensor
from moco_nb.importers.tensorflow.scopes import CALLS, Library, Scope
from moco_nb.importers.tensorflow.state import (
    assigned_variables,
    change_any,
    computed_from,
    graph_of,
    loaded_value,
    origin_of,
)
from moco_nb.ir import Array, Graph, TensorType, Value
from moco_nb.ir.model import DEFAULT_SIGNATURE, no_such_signature
from moco_nb.ir.provenance import Provenance, Selection

_CHECKPOINT_FILE = re.compile(r"(.+)\.(index|data-\d+-of-\d+)")
_STEP = re.compile(r"-(\d+)$")
_LISTED = re.compile(rb'model_checkpoint_paths?: *"(?:[^"]*[/\\])?([^"]*)"')
"""A line of the file "checkpoint", in which a saver lists what it wrote, the latest first."""
ReadFile = Callable[[Path], memoryview]

_OBJECT_GRAPH = b"_CHECKPOINTABLE_OBJECT_GRAPH"
_INIT_SIGNATURE = "__saved_model_init_op"
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")
_REDRAWN = (
    "On loading, TensorFlow overwrites some of this model's variables with new random values. "
    "The conversion has their saved values."
)


def saved_program(
    message: Any, payload: Payload, path: Path | None, read: ReadFile, selection: Selection
) -> Program:
    """The selected signature of the SavedModel or MetaGraphDef at `path`, with its variables."""
    if is_saved_model := hasattr(message, "meta_graphs"):
        meta_graph = _tagged(message.meta_graphs, selection.tags)
        prefix = path and path.parent / "variables" / "variables"
        provenance = Provenance("saved_model", tags=tuple(meta_graph.meta_info_def.tags))
    else:
        meta_graph, prefix = message, path and path.with_name(_checkpoint_beside(path))
        provenance = Provenance("meta_graph", checkpoint=prefix)
    keys = sorted(key for key in meta_graph.signature_def if not key.startswith("__saved_model"))
    asked, scope = selection.signature, Scope(Library(meta_graph.graph_def, payload))
    has_only_functions = not keys and meta_graph.HasField("object_graph_def")
    key = None if has_only_functions else _signature_key(keys, selection)
    loading = _Loading(meta_graph, scope, prefix, read)
    weights, notes = loading.weights, loading.notes
    if has_only_functions:
        key = reusable.chosen_key([*reusable.functions_of(meta_graph.object_graph_def)], asked)
        reusable.add_signature(meta_graph, key, selection, loading.nodes_of_objects())
        keys, scope = [key], Scope(scope.library)
    if weights and path and prefix and not is_saved_model and prefix.name != path.stem:
        only = f"the only checkpoint beside {path.name!r}"
        notes.append(f"The variables are from {prefix.name!r}, {only}.")
    provenance = provenance._replace(signature=key, signatures=tuple(keys), notes=tuple(notes))
    name = path.parent.name if path and is_saved_model else ""
    program = Program(scope.library, provenance, weights=weights, name=name)
    if key is None:
        return program
    signature = meta_graph.signature_def[key]
    inputs, outputs = sorted(signature.inputs.items()), sorted(signature.outputs.items())
    for name, info in (*inputs, *outputs):
        if not info.name:
            raise Unsupported(f"The signature's {name!r} is a sparse or ragged tensor.")
    others = _other_entry_points(meta_graph, scope, keys, key) if weights and keys[1:] else []
    return program._replace(
        inputs={name: (info.name, _type_of(info)) for name, info in inputs},
        outputs={name: info.name for name, info in outputs},
        assigned_elsewhere=assigned_variables(scope, others) if others else (),
        others_change_any=partial(change_any, scope, others, weights),
    )


def _tagged(meta_graphs: Sequence[Any], tags: tuple[str, ...] | None) -> Any:
    if not meta_graphs:
        raise InvalidModel("The SavedModel holds no graph.")
    if tags is None and len(meta_graphs) == 1:
        return meta_graphs[0]
    for meta_graph in meta_graphs:
        if set(meta_graph.meta_info_def.tags) == set(tags or ["serve"]):
            return meta_graph
    choices = " or ".join(str(sorted(graph.meta_info_def.tags)) for graph in meta_graphs)
    raise UsageError(f"Choose the SavedModel's graph with tags= (--tags): {choices}.")


def _signature_key(keys: list[str], selection: Selection) -> str | None:
    asked = selection.signature
    if asked not in (None, "*", *keys):
        raise no_such_signature(asked, keys)
    if asked in keys or DEFAULT_SIGNATURE in keys:
        return asked if asked in keys else DEFAULT_SIGNATURE
    if len(keys) == 1 or (keys and asked):
        return keys[0]
    if keys and selection.outputs is None:
        raise UsageError(
            f"Choose among {keys} with signature= (--signature), or take all with '*'."
        )
    return None


def _other_entry_points(meta_graph: Any, scope: Scope, keys: list[str], chosen: str) -> list[str]:
    """The nodes that the other signatures run."""
    outputs = {key: meta_graph.signature_def[key].outputs.values() for key in keys}
    nodes = {key: {parse_tensor(info.name)[0] for info in outputs[key]} for key in keys}
    others = {node for key in keys if key != chosen for node in nodes[key]}
    if meta_graph.HasField("object_graph_def"):
        # A TF2 signature is one call, which nothing names if the signature has no outputs.
        loading = scope.body([], [], [parse_tensor(op)[0] for op in _init_ops(meta_graph)])
        saver = meta_graph.saver_def.save_tensor_name, meta_graph.saver_def.restore_op_name
        calls = {name for name, proto in scope.protos.items() if proto.op in CALLS}
        calls -= {*(step.name for step in loading.steps), *(parse_tensor(op)[0] for op in saver)}
        others |= calls - nodes[chosen]
    return sorted(others & scope.protos.keys())


def _type_of(info: Any) -> TensorType:
    shape = shape_of(info.tensor_shape) if info.HasField("tensor_shape") else None
    return TensorType(dtype_of(info.dtype), shape)


def _checkpoint_beside(meta: Path) -> str:
    """The name of the checkpoint that a .meta file takes its variables from, usually its own.

    Another name is taken only where nothing in the folder suggests that it is another step's.
    """
    own, files = meta.stem, [path.name for path in meta.parent.glob("*")]
    found = {match[1] for match in map(_CHECKPOINT_FILE.fullmatch, files) if match}
    other = found.pop() if len(found) == 1 else own
    is_taken = other == own or f"{other}.meta" in files or _is_another_step(meta.parent, own, other)
    return own if is_taken else other


def _is_another_step(folder: Path, own: str, other: str) -> bool:
    """A number at the end of `own` is no step if `other` goes on from it, as after a date."""
    step = _STEP.search(own)
    if step and not (other.endswith(step[0]) or other.startswith((f"{own}.", f"{own}-"))):
        return True
    listing = folder / "checkpoint"
    saved = _LISTED.findall(listing.read_bytes()) if listing.is_file() else []
    names = [name.decode(errors="replace") for name in saved]
    return own in names or (other in names and other != names[0])


class _Loading:
    """What loading a model does: it restores from a checkpoint, and then runs its initialisers."""

    def __init__(self, meta_graph: Any, scope: Scope, prefix: Path | None, read: ReadFile) -> None:
        self._prefix, self._read = prefix, read
        self.weights: dict[str, Callable[[], Any]] = {}
        """The variables and the tables after loading, by node."""
        self.notes: list[str] = []
        self._restored: dict[bytes, str] = {}
        """For each key of the checkpoint, the node of its variable."""
        variables = [name for name, proto in scope.protos.items() if proto.op in VARIABLES]
        has_tables = tables.has_fixed_tables(scope.library)
        if not variables and not has_tables:
            return
        graphs = [graph_of(scope, [op]) for op in _init_ops(meta_graph)]
        if restore_op := meta_graph.saver_def.restore_op_name:
            self._restore_variables(restoring := graph_of(scope, [restore_op]))
        else:
            restoring = Graph((), (), ())
            self.weights = {name: partial(self._saved, name.encode()) for name in variables}
        for graph in graphs:
            self._initialise(graph)
        for graph in (restoring, *(graphs or [tables.filling_graph(scope)])) if has_tables else ():
            self.weights |= tables.filled_by(graph, self._content)

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        if (prefix := self._prefix) is None:
            raise InvalidModel("The model's variables are in other files, so load it by its path.")
        if not Path(f"{prefix}.index").is_file():
            raise InvalidModel(
                f"The model's variables are missing: there is no {prefix}.index. To use a "
                f"checkpoint of another name, rename its files to start with {prefix.name!r}."
            )
        return Checkpoint(prefix, self._read)

    def _saved(self, key: bytes, part: bytes = b"") -> Array:
        return _part_of(self._checkpoint.read(key), part)

    def _restore_variables(self, graph: Graph) -> None:
        for name, value in _assignments(graph):
            if entry := _entry_of(graph, value):
                self.weights[name], self._restored[entry[0]] = partial(self._saved, *entry), name

    def _initialise(self, graph: Graph) -> None:
        random = computed_from(graph, ("Random", "Truncated"))
        for name, value in _assignments(graph):
            if value in random and name in self.weights:
                self.notes = [_REDRAWN]
            else:
                self.weights[name] = partial(loaded_value, name, value, graph)

    def _content(self, name: str, value: Value, graph: Graph) -> Array:
        entry = _entry_of(graph, origin_of(graph, value))
        return self._saved(*entry) if entry else loaded_value(name, value, graph)

    def nodes_of_objects(self) -> dict[int, str]:
        """The node of each variable, by its number in the object graph."""
        if not self._restored:
            return {}
        objects = SCHEMA.parse("TrackableObjectGraph", self._saved(_OBJECT_GRAPH).item()).nodes
        keys = ((i, a.checkpoint_key.encode()) for i, x in enumerate(objects) for a in x.attributes)
        return {number: self._restored[key] for number, key in keys if key in self._restored}


def _entry_of(graph: Graph, value: Value) -> list[bytes] | None:
    """The key and the slice in the checkpoint that a value is restored from, if it is."""
    if not (node := graph.producers.get(value)) or node.op.name != "RestoreV2":
        return None
    return [_text(x, node.outputs.index(value)) for x in node.inputs[1:]]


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


def _init_ops(meta_graph: Any) -> list[str]:
    """What TensorFlow runs on loading, after the restore op."""
    if _INIT_SIGNATURE in meta_graph.signature_def:
        return [info.name for info in meta_graph.signature_def[_INIT_SIGNATURE].outputs.values()]
    collections = meta_graph.collection_def
    found = [collections[key].node_list.value for key in _INIT_COLLECTIONS if key in collections]
    return list(found[0]) if found else []


def _assignments(graph: Graph) -> Iterator[tuple[str, Value]]:
    """Each variable that the graph assigns, by name, with the value."""
    for node in graph.nodes:
        if node.op.name in ("Assign", "AssignVariableOp"):
            variable, value = (origin_of(graph, x) for x in node.inputs)
            yield variable.name, value
