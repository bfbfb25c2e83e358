"""SavedModels, and MetaGraphDefs beside their checkpoints."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from moco_nb.errors import InvalidModel, Unsupported, UsageError
from moco_nb.formats.tensorflow.tensors import Payload, dtype_of, shape_of
from moco_nb.importers.tensorflow.checkpoints import checkpoint_beside
from moco_nb.importers.tensorflow.definitions import parse_tensor
from moco_nb.importers.tensorflow.effects import assigned_variables
from moco_nb.importers.tensorflow.program import Program
from moco_nb.importers.tensorflow.scopes import CALLS, Library, Scope
from moco_nb.importers.tensorflow.weights import ReadFile, init_ops, saved_weights
from moco_nb.ir import TensorType
from moco_nb.ir.model import DEFAULT_SIGNATURE, no_such_signature
from moco_nb.ir.provenance import Provenance, Selection


def from_saved_model(
    saved_model: Any, payload: Payload, folder: Path | None, read: ReadFile, selection: Selection
) -> Program:
    """The selected signature, with the variables that are saved in `folder`."""
    meta_graph = _tagged(saved_model.meta_graphs, selection.tags)
    provenance = Provenance("saved_model", tags=tuple(meta_graph.meta_info_def.tags))
    prefix = folder and folder / "variables" / "variables"
    return _program(meta_graph, payload, prefix, read, selection, provenance)


def from_meta_graph(
    meta_graph: Any, payload: Payload, path: Path | None, read: ReadFile, selection: Selection
) -> Program:
    """The selected signature, with the variables of the checkpoint beside `path`."""
    prefix, notes = checkpoint_beside(path) if path else (None, [])
    provenance = Provenance("meta_graph", checkpoint=prefix)
    program = _program(meta_graph, payload, prefix, read, selection, provenance)
    notes = [*program.provenance.notes, *(notes if program.weights else ())]
    return program._replace(provenance=program.provenance._replace(notes=tuple(notes)))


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
    if asked is not None and asked != "*":
        if asked not in keys:
            raise no_such_signature(asked, keys)
        return asked
    if DEFAULT_SIGNATURE in keys:
        return DEFAULT_SIGNATURE
    if len(keys) == 1 or (keys and asked):
        return keys[0]
    if keys and selection.outputs is None:
        raise UsageError(
            f"Choose among {keys} with signature= (--signature), or take all with '*'."
        )
    return None


def _program(
    meta_graph: Any,
    payload: Payload,
    prefix: Path | None,
    read: ReadFile,
    selection: Selection,
    provenance: Provenance,
) -> Program:
    keys = sorted(key for key in meta_graph.signature_def if not key.startswith("__saved_model"))
    key = _signature_key(keys, selection)
    scope = Scope(meta_graph.graph_def.node, Library(meta_graph.graph_def, payload))
    weights, notes = saved_weights(meta_graph, scope, prefix, read)
    provenance = provenance._replace(signature=key, signatures=tuple(keys), notes=tuple(notes))
    program = Program(meta_graph.graph_def, payload, provenance, weights=weights)
    if key is None:
        if meta_graph.HasField("object_graph_def") and selection.outputs is None:
            raise UsageError(
                "The SavedModel has no signature. Save it again with signatures=, or pass one of "
                "the functions that tf.saved_model.load gives."
            )
        return program
    signature = meta_graph.signature_def[key]
    inputs, outputs = sorted(signature.inputs.items()), sorted(signature.outputs.items())
    for name, info in (*inputs, *outputs):
        if not info.name:
            raise Unsupported(f"The signature's {name!r} is a sparse or ragged tensor.")
    if weights and len(keys) > 1:
        others = _other_entry_points(meta_graph, scope, keys, key)
        program = program._replace(assigned_elsewhere=assigned_variables(scope, others))
    return program._replace(
        inputs={name: (info.name, _type_of(info)) for name, info in inputs},
        outputs={name: info.name for name, info in outputs},
    )


def _other_entry_points(meta_graph: Any, scope: Scope, keys: list[str], chosen: str) -> list[str]:
    """The nodes that the other signatures run."""
    nodes = {
        key: {parse_tensor(info.name)[0] for info in meta_graph.signature_def[key].outputs.values()}
        for key in keys
    }
    others = {node for key in keys if key != chosen for node in nodes[key]}
    if meta_graph.HasField("object_graph_def"):
        # A TF2 signature is one call, which nothing names if the signature has no outputs.
        loading = scope.body([], [], [parse_tensor(op)[0] for op in init_ops(meta_graph)])
        saver = meta_graph.saver_def.save_tensor_name, meta_graph.saver_def.restore_op_name
        calls = {name for name, proto in scope.protos.items() if proto.op in CALLS}
        calls -= {*(step.name for step in loading.steps), *(parse_tensor(op)[0] for op in saver)}
        others |= calls - nodes[chosen]
    return sorted(others & scope.protos.keys())


def _type_of(info: Any) -> TensorType:
    shape = shape_of(info.tensor_shape) if info.HasField("tensor_shape") else None
    return TensorType(dtype_of(info.dtype), shape)
