"""A SavedModel with no signature, as TensorFlow Hub has them: its traced `__call__` is the model.

The object graph says what each trace takes, gives and captures. From that, the nodes that a
signature would have had are added to the GraphDef.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from moco_nb.errors import InvalidModel, Unsupported, UsageError
from moco_nb.formats.tensorflow.tensors import dtype_of, shape_of
from moco_nb.ir import TensorType
from moco_nb.ir.model import no_such_signature
from moco_nb.ir.names import UniqueNames
from moco_nb.ir.provenance import Selection

CALL = "__call__"
_Path = tuple[str | int, ...]


def functions_of(objects: Any) -> dict[str, Any]:
    """The traced functions of the object that was saved, by name."""
    children = objects.nodes[0].children if objects.nodes else ()
    found = {child.local_name: _object(objects, child.node_id) for child in children}
    return {name: each.function for name, each in found.items() if each.function.concrete_functions}


def _object(objects: Any, number: int) -> Any:
    if not 0 <= number < len(objects.nodes):
        raise InvalidModel(f"The SavedModel refers to its object {number}, which it lacks.")
    return objects.nodes[number]


def chosen_key(keys: Sequence[str], asked: str | None) -> str:
    """The name of the function to convert."""
    if asked not in (None, "*", *keys):
        raise no_such_signature(asked, list(keys))
    if not keys:
        raise UsageError(
            "The SavedModel has no signature, and no function that was traced. Save it again with "
            "signatures=."
        )
    for key in (asked, CALL, keys[0] if asked or len(keys) == 1 else None):
        if key and key in keys:
            return key
    raise UsageError(f"Choose among {list(keys)} with signature= (--signature).")


def for_inference(
    traces: Sequence[tuple[Any, bool, list[TensorType]]], selection: Selection
) -> Any:
    """Picks a function's trace. Each comes with whether it trains, and the types of its inputs."""
    asked = list((selection.inputs or {}).values())

    def fits(types: list[TensorType]) -> bool:
        try:
            return len([own.merge(other) for own, other in zip(types, asked)]) == len(asked)
        except InvalidModel:
            return False

    usable = [each for each in traces if not each[1]] or traces
    fitting = [each for each in usable if fits(each[2])] or usable
    if len(fitting) == 1:
        return fitting[0][0]
    listed = " and ".join(str(types) for *_, types in fitting)
    raise UsageError(
        f"The function was traced for {listed}. Choose by giving the shapes with inputs= "
        "(--input), or pass the concrete function that you want."
    )


def _leaves(value: Any, path: _Path = ()) -> Iterator[tuple[_Path, Any]]:
    """The parts of a StructuredValue, in the order of `tf.nest.flatten`."""
    kind = value.WhichOneof("kind")
    parts: Any = getattr(value, kind) if kind else None
    if kind in ("list_value", "tuple_value"):
        parts = enumerate(parts.values)
    elif kind == "dict_value":
        parts = sorted(parts.fields.items(), key=lambda field: field[0])
    elif kind == "named_tuple_value":
        parts = [(field.key, field.value) for field in parts.values]
    elif kind == "type_spec_value":
        raise Unsupported("The function takes or gives a sparse or ragged tensor.")
    else:
        yield path, value
        return
    for key, part in parts:
        yield from _leaves(part, (*path, key))


def _specs(structure: Any) -> list[tuple[_Path, Any]]:
    leaves = _leaves(structure)
    return [(path, x.tensor_spec_value) for path, x in leaves if x.HasField("tensor_spec_value")]


def _trains(function: Any, trace: Any) -> bool:
    """Whether its argument `training` is True, be that given by position or by name."""
    spec = function.function_spec
    names = [x.string_value for path, x in _leaves(spec.fullargspec) if path[:1] == ("args",)]
    names = names[spec.is_method :]
    places = [(1, "training")] + [(0, i) for i, name in enumerate(names) if name == "training"]
    return any(
        x.bool_value for at, x in _leaves(trace.canonicalized_input_signature) if at in places
    )


def add_signature(
    meta_graph: Any, key: str, selection: Selection, nodes: Mapping[int, str]
) -> None:
    """Adds a signature that calls the function. `nodes` has the node of each variable and table."""
    objects, graph = meta_graph.object_graph_def, meta_graph.graph_def
    function, candidates = functions_of(objects)[key], []
    for name in function.concrete_functions:
        specs = _specs((trace := objects.concrete_functions[name]).canonicalized_input_signature)
        types = [TensorType(dtype_of(spec.dtype), shape_of(spec.shape)) for _, spec in specs]
        candidates.append((name, _trains(function, trace), types))
    trace = objects.concrete_functions[name := for_inference(candidates, selection)]
    signature, unique = meta_graph.signature_def[key], UniqueNames(node.name for node in graph.node)
    call = graph.node.add(name=unique.claim(key.strip("_")), op=name)
    keys = UniqueNames()
    for position, (_, spec) in enumerate(_specs(trace.canonicalized_input_signature)):
        info = signature.inputs[own := keys.claim(spec.name or f"input_{position}")]
        node = graph.node.add(name=unique.claim(own), op="Placeholder")
        node.attr["dtype"].type = info.dtype = spec.dtype
        for shape in (node.attr["shape"].shape, info.tensor_shape):
            shape.CopyFrom(spec.shape)
        info.name = node.name
        call.input.append(node.name)
    for number in trace.bound_inputs:
        if not (source := nodes.get(number) or _object(objects, number).constant.operation):
            raise Unsupported(
                f"The function {key!r} uses a resource that is not a variable. Pass the object "
                "that tf.saved_model.load gives, or save it again with signatures=."
            )
        call.input.append(source)
    for position, (path, _) in enumerate(_specs(trace.output_signature)):
        has_key = any(isinstance(part, str) for part in path)
        own = keys.claim("_".join(map(str, path)) if has_key else f"output_{position}")
        signature.outputs[own].name = f"{call.name}:{position}"
