"""From a GraphDef, a MetaGraphDef, a SavedModel or a live function to the selected graph."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moco_nb.dialects.tf.lower.state import VARIABLES
from moco_nb.errors import InvalidModel, MocoError, UsageError, suggestion
from moco_nb.formats.tensorflow import graphs
from moco_nb.formats.tensorflow.signatures import attr_value
from moco_nb.importers import read_file
from moco_nb.importers.selection import inferred_types
from moco_nb.importers.tensorflow import tables
from moco_nb.importers.tensorflow.build import PLACEHOLDERS, GraphBuilder, Weights
from moco_nb.importers.tensorflow.dataflow import Tensor, parse_tensor, tensor_name
from moco_nb.importers.tensorflow.draws import with_draws_told_apart
from moco_nb.importers.tensorflow.lists import with_concatenations_noted
from moco_nb.importers.tensorflow.scopes import Library, Scope
from moco_nb.importers.tensorflow.state import Variable, loaded_value, with_explicit_state
from moco_nb.ir import Graph, TensorType, Value
from moco_nb.ir.empty import EMPTY
from moco_nb.ir.graph import reachable
from moco_nb.ir.names import bare
from moco_nb.ir.provenance import Provenance, Selection, Source

_ONE_USEFUL_OUTPUT = ("FusedBatchNorm", "Merge", "RefMerge")
_HOUSEKEEPING_OPS = re.compile(
    r"NoOp|Assert|ControlTrigger|Print(V2)?|Save(V2|Slices)?|Restore(V2|Slice)?|MergeV2Checkpoints"
    r"|ShardedFile\w+|Assign\w*|(Resource)?(Sparse)?Apply\w+|\w*Summary\w*|VarIsInitializedOp"
    r"|IsVariableInitialized|InitializeTable\w*|LookupTableImport\w*|MakeIterator|Queue(En|Cl)\w+"
    r"|IteratorToStringHandle|TensorArrayClose\w*"
)
_HOUSEKEEPING_SCOPES = re.compile(
    r"(^|/)(gradients|gradient_tape|save|report_uninitialized_\w+)(_\d+)?/|^saver_filename$"
)
_INPUT_OPS = (*PLACEHOLDERS, "IteratorGetNext")


def read(source: Source, selection: Selection) -> Graph:
    return to_graph(_program(source, selection), selection)


def _program(source: Source, selection: Selection) -> Program:
    data, path, read = source.data, source.path, partial(read_file, source)
    if data is None and path:
        path = _saved_model_file(path)
        data = read(path)
    if data is None:
        from moco_nb.importers.tensorflow.live import trace

        traced = trace(source.live, selection)
        source.traces[traced.provenance.signature] = traced
        return traced.program("function")
    try:
        kind, message, payload = graphs.parse(data)
    except InvalidModel as error:
        raise InvalidModel(f"{path or source.label} is not a readable model: {error}.") from None
    if kind != "GraphDef":
        from moco_nb.importers.tensorflow.saved_model import saved_program

        return saved_program(message, payload, path, read, selection)
    if not message.node:
        raise InvalidModel(f"{source.label} is not a model: it has no nodes.")
    if selection.signature not in (None, "*") or selection.tags:
        raise UsageError("A GraphDef has no signatures or tags; use inputs= and outputs=.")
    program = Program(Library(message, payload), Provenance("graphdef"))
    if not tables.has_fixed_tables(program.library):
        return program
    filling = tables.filling_graph(Scope(program.library))
    return program._replace(weights=tables.filled_by(filling, loaded_value))


def _saved_model_file(folder: Path) -> Path:
    for name in ("saved_model.pb", "saved_model.pbtxt"):
        if (folder / name).is_file():
            return folder / name
    nearby = [*folder.glob("*/saved_model.pb"), *folder.glob("*.meta"), *folder.glob("*.pb")]
    advice = f" Did you mean {max(nearby)}?" if nearby else ""
    raise UsageError(f"{folder} is not a SavedModel: it has no saved_model.pb.{advice}")


class Program(NamedTuple):
    """A GraphDef with what its container adds: a signature, and the values of its variables."""

    library: Library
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
    others_change_any: Callable[[], bool] = lambda: True
    """Whether any of those updates may be to another value than the variable has."""


def to_graph(program: Program, selection: Selection) -> Graph:
    """Builds only the nodes that the selection needs, so that the rest may be unreadable."""
    scope = Scope(program.library)
    inputs = _inputs(program, scope, selection)
    parameters = [scope.feed(tensor, value.type) for tensor, value in inputs.items()]
    fed = list(filter(None, [_find(program, scope, name) for name in selection.inputs or ()]))
    outputs = _outputs(program, scope, selection, [node for node, _ in fed])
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
    graph = Graph([*inputs.values(), *in_file_order], builder.nodes, values, outputs, dialect="tf")
    graph = graph.replace(name=program.name, provenance=program.provenance)
    graph = with_draws_told_apart(graph, [*builder.variables, *inputs.values()])
    graph = with_concatenations_noted(graph)

    def variable(node: str) -> Variable:
        is_shared = node in program.assigned_elsewhere
        return Variable(scope.header(node), program.weights.get(node), is_shared)

    variables = {value: variable(value.name) for value in builder.variables}
    for node, index in fed:
        if node in program.weights or scope.protos[node].op in VARIABLES:
            variables[inputs[node, index]] = variable(node)
    return with_explicit_state(graph, variables, selection, program.others_change_any)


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
            value, asked = inputs[tensor], (selection.inputs or {}).get(name)
            if bare(name) != bare(value.name):
                value.name = bare(name)
            if asked and asked.shape is None and scope.protos[tensor[0]].input:
                with suppress(MocoError):  # The part that is cut off may be invalid.
                    value.type = value.type.merge(_inferred_type(program, tensor))
    return inputs


def _inferred_type(program: Program, tensor: Tensor) -> TensorType:
    """The type that the part of the graph before a cut gives, less the names of open sizes."""
    before = to_graph(program, Selection(outputs=(tensor_name(*tensor),)))
    (type_,) = inferred_types(before, before.outputs[:1])
    sizes = type_.shape and [size if isinstance(size, int) else None for size in type_.shape]
    return TensorType(type_.dtype, sizes)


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


def _outputs(
    program: Program, scope: Scope, selection: Selection, fed: list[str]
) -> dict[str, str]:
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
    if is_complete or program.outputs is not None:
        return outputs if is_complete else outputs | dict(public)
    for node in (sinks := _default_outputs(scope.protos, fed)):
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
    placeholders = (name for name, proto in scope.protos.items() if proto.op in PLACEHOLDERS)
    spare = [name for name in placeholders if name not in used and (name, 0) not in inputs]
    protos = scope.protos.values() if spare else ()
    read = {parse_tensor(text)[0] for proto in protos for text in proto.input}
    return {name: Value(scope.header(name).types[0], name) for name in spare if name not in read}


def _default_outputs(protos: Mapping[str, Any], fed: Collection[str]) -> list[str]:
    """The nodes that nothing consumes, less savers, initialisers, summaries and training ops."""
    consumers, awaited = defaultdict[str, list[str]](list), set()
    for name, proto in protos.items():
        for text in proto.input:
            if text[:1] == "^":
                awaited.add(text[1:])
            else:
                consumers[parse_tensor(text)[0]].append(name)
    ops = {name: proto.op for name, proto in protos.items()}
    housekeeping_ops = set(filter(_HOUSEKEEPING_OPS.fullmatch, set(ops.values())))
    scoped = reachable(filter(_HOUSEKEEPING_SCOPES.search, ops), consumers.__getitem__)
    housekeeping = {name for name in ops if name in scoped or ops[name] in housekeeping_ops}
    # A summary or a gradient reads the model's results without being part of it.
    observers = {n for n in housekeeping if ops[n] not in housekeeping_ops or "Summary" in ops[n]}
    unread = (name for name in ops if name not in housekeeping and observers >= {*consumers[name]})
    sinks = [name for name in unread if name not in awaited or consumers[name]]
    inputs = fed or [name for name in ops if ops[name] in _INPUT_OPS]
    computed = reachable(inputs, consumers.__getitem__)
    # TF1's cond leaves an unread Identity on each side of its Switch, which it calls a pivot.
    switches = [name for name in ops if ops[name] in ("Switch", "RefSwitch")]
    pivots = {name for switch in switches for name in consumers[switch] if ops[name] == "Identity"}
    # Each kind of unlikely output is dropped, unless nothing else would be left.
    sinks = [n for n in sinks if n not in pivots and ops[n] not in ("Switch", *_INPUT_OPS)] or sinks
    sinks = [name for name in sinks if name in computed] or sinks
    return [name for name in sinks if ops[name] != "Exit"] or sinks
