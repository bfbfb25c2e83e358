"""From a GraphDef and what is known about it to the graph that the user selected."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from moco_nb.dialects.tf.lower.state import VARIABLES
from moco_nb.errors import MocoError, UsageError, suggestion
from moco_nb.formats.tensorflow.signatures import attr_value
from moco_nb.formats.tensorflow.tensors import Payload
from moco_nb.importers.selection import inferred_types
from moco_nb.importers.tensorflow.build import PLACEHOLDERS, GraphBuilder, Weights
from moco_nb.importers.tensorflow.definitions import Tensor, parse_tensor, tensor_name
from moco_nb.importers.tensorflow.outputs import default_outputs
from moco_nb.importers.tensorflow.scopes import Library, Scope
from moco_nb.importers.tensorflow.state import Variable, with_explicit_state
from moco_nb.ir import Graph, TensorType, Value
from moco_nb.ir.empty import EMPTY
from moco_nb.ir.names import bare
from moco_nb.ir.provenance import Provenance, Selection

_ONE_USEFUL_OUTPUT = ("FusedBatchNorm", "Merge", "RefMerge")


class Program(NamedTuple):
    """A GraphDef with what its container adds: a signature, and the values of its variables."""

    graph_def: Any
    payload: Payload
    provenance: Provenance
    inputs: Mapping[str, tuple[str, TensorType]] = EMPTY
    """A signature's inputs: for each public name, the tensor and its type."""
    outputs: Mapping[str, str] | None = None
    weights: Weights = EMPTY
    effects: tuple[str, ...] = ()
    """Nodes that run although no output needs them."""
    name: str = ""
    assigned_elsewhere: Collection[str] = ()
    """The variables that the model's other signatures update."""


def to_graph(program: Program, selection: Selection) -> Graph:
    """Builds only the nodes that the selection needs, so that the rest may be unreadable."""
    scope = Scope(program.graph_def.node, Library(program.graph_def, program.payload))
    inputs = _inputs(program, scope, selection)
    parameters = [scope.feed(tensor, value.type) for tensor, value in inputs.items()]
    outputs = _outputs(program, scope, selection)
    results = [scope.tensor(tensor, name) for name, tensor in outputs.items()]
    hinted = [_find(program, scope, name) for name in selection.hints]
    kept = [tensor[0] for tensor in hinted if tensor and tensor not in inputs]
    body = scope.body(parameters, results, [*program.effects, *kept])

    builder = GraphBuilder(scope.protos, program.weights)
    values = builder.run(body, list(inputs.values()))
    placeholders = {value.name: value for value in builder.placeholders}
    if program.outputs is None and selection.outputs is None:
        placeholders = _unused_placeholders(scope, inputs, placeholders) | placeholders
    in_file_order = [placeholders[name] for name in scope.protos if name in placeholders]
    graph = Graph(
        [*inputs.values(), *in_file_order],
        builder.nodes,
        values,
        outputs,
        name=program.name,
        dialect="tf",
        provenance=program.provenance,
    )
    fed = [_find(program, scope, name) for name in selection.inputs or ()]
    nodes = {value: value.name for value in builder.variables} | {
        inputs[tensor]: tensor[0]
        for tensor in filter(None, fed)
        if tensor[0] in program.weights or scope.protos[tensor[0]].op in VARIABLES
    }
    variables = {
        value: Variable(
            node,
            scope.header(node).attrs.get("shape"),
            program.weights.get(node),
            node in program.assigned_elsewhere,
        )
        for value, node in nodes.items()
    }
    return with_explicit_state(graph, variables, selection)


def _find(program: Program, scope: Scope, name: str) -> Tensor | None:
    """The tensor that a user's name means, or None if it may show once functions are inlined."""
    public = {**(program.outputs or {}), **{key: t for key, (t, _) in program.inputs.items()}}
    tensor = public.get(name) or public.get(bare(name)) or name
    node, index = parse_tensor(tensor)
    if node in scope.protos:
        if not scope.has_output(node, index):
            raise UsageError(f"There is no tensor named {name!r}: {node!r} has no such output.")
        return node, index
    if not scope.library.protos:
        known = [*public, *scope.protos]
        raise UsageError(f"There is no tensor named {name!r}.{suggestion(node, known)}")
    return None


def _inputs(program: Program, scope: Scope, selection: Selection) -> dict[Tensor, Value]:
    """The tensors that are fed: the signature's inputs, and those at which the user cuts."""
    inputs = {}
    for key, (_, type_) in program.inputs.items():
        if (tensor := _find(program, scope, key)) is None:
            raise UsageError(f"The signature's input {key!r} is not in the graph.")
        inputs[tensor] = Value(type_, key)
    for name in selection.cuts:
        if tensor := _find(program, scope, name):
            if tensor not in inputs:
                inputs[tensor] = Value(_declared_type(program, scope, tensor), tensor_name(*tensor))
            if bare(name) != bare(inputs[tensor].name):
                inputs[tensor].name = bare(name)
    for name, asked in (selection.inputs or {}).items():
        tensor = _find(program, scope, name)
        if tensor and asked.shape is None and scope.protos[tensor[0]].input:
            with suppress(MocoError):  # The part that is cut off may be invalid.
                inputs[tensor].type = inputs[tensor].type.merge(_inferred_type(program, tensor))
    return inputs


def _inferred_type(program: Program, tensor: Tensor) -> TensorType:
    """The type that the part of the graph before a cut gives, less the names of open sizes."""
    before = to_graph(program, Selection(outputs=(tensor_name(*tensor),)))
    (type_,) = inferred_types(before, before.outputs[:1])
    return TensorType(
        type_.dtype, type_.shape and [d if isinstance(d, int) else None for d in type_.shape]
    )


def _declared_type(program: Program, scope: Scope, tensor: Tensor) -> TensorType:
    """What the file says of a tensor that is to be fed."""
    header, index = scope.header(tensor[0]), tensor[1]
    if header.op == "Const":
        return TensorType.of(header.attrs["value"].dtype, header.attrs["value"].shape)
    if header.name in program.weights and header.op in PLACEHOLDERS:
        saved = np.asarray(program.weights[header.name]())
        return TensorType(saved.dtype, header.attrs["shape"] or [None] * saved.ndim)
    declared = header.types[index]
    if header.op in VARIABLES:
        return TensorType(header.attrs["dtype"], header.attrs["shape"])
    attrs = scope.protos[header.name].attr
    for key in ("output_shapes", "_output_shapes"):
        if declared.shape is None and key in attrs and index < len(attrs[key].list.shape):
            return TensorType(declared.dtype, attr_value(attrs[key], bytes, "list(shape)")[index])
    return declared


def _outputs(program: Program, scope: Scope, selection: Selection) -> dict[str, str]:
    """The tensors to compute, by the names that the selection will look for."""
    public = program.outputs or {}
    outputs, is_complete = {}, selection.outputs is not None
    for name in selection.outputs or ():
        if (key := name if name in public else bare(name)) in public:
            outputs[key] = public[key]
        elif tensor := _find(program, scope, name):
            outputs[tensor_name(*tensor)] = tensor_name(*tensor)
        else:
            is_complete = False
    if is_complete:
        return outputs
    if program.outputs is not None:
        return outputs | dict(public)
    fed = filter(None, [_find(program, scope, name) for name in selection.inputs or ()])
    for node in (sinks := default_outputs(scope.protos, [node for node, _ in fed])):
        header = scope.header(node)
        count = 1 if header.op.startswith(_ONE_USEFUL_OUTPUT) else len(header.types)
        outputs |= {tensor_name(node, i): tensor_name(node, i) for i in range(count)}
    if not sinks:
        scope.body([], [], list(scope.protos))  # This raises if a cycle is the cause.
    return outputs


def _unused_placeholders(
    scope: Scope, inputs: Mapping[Tensor, Value], used: Mapping[str, Value]
) -> dict[str, Value]:
    """The inputs that nothing reads at all. Those that only training reads are left out."""
    spare = [
        name
        for name, proto in scope.protos.items()
        if proto.op in PLACEHOLDERS and name not in used and (name, 0) not in inputs
    ]
    protos = scope.protos.values() if spare else ()
    read = {parse_tensor(text)[0] for proto in protos for text in proto.input}
    return {name: Value(scope.header(name).types[0], name) for name in spare if name not in read}
