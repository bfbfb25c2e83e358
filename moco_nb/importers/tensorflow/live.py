"""tf.function, concrete functions and tf.Module, through the TensorFlow that made them."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import tensorflow as tf

from moco_nb.canonical.lowerings.tables import table_constant
from moco_nb.errors import MocoError, Unsupported, UsageError
from moco_nb.formats.tensorflow import graphs
from moco_nb.importers.tensorflow import Program, tables
from moco_nb.importers.tensorflow.reusable import for_inference
from moco_nb.importers.tensorflow.scopes import MARKERS, Library, Scope
from moco_nb.importers.tensorflow.state import assigned_variables
from moco_nb.ir import Array, TensorType
from moco_nb.ir.dims import plain_shape
from moco_nb.ir.model import DEFAULT_SIGNATURE, no_such_signature
from moco_nb.ir.names import UniqueNames, bare
from moco_nb.ir.provenance import Provenance, Selection

_KEY_DTYPES = "int64", "int32", "string"


class Traced:
    """A concrete function, with the names of its flat inputs and outputs."""

    def __init__(
        self, function: Any, inputs: Mapping[str, int], outputs: Mapping[str, int], name: str = ""
    ) -> None:
        self.function, self.name = function, name
        self.inputs, self.outputs = inputs, outputs
        """In the model's own order, each with its position among the function's."""
        unique = UniqueNames([*inputs, *(op.name for op in function.graph.get_operations())])
        self.provenance = Provenance(key=DEFAULT_SIGNATURE)
        self.siblings: list[Any] = []
        """The other concrete functions of its module, which may update the same variables."""
        self.variables = {unique.claim(bare(v.name)): v for v in function.variables}
        self.values = {name: variable.read_value() for name, variable in self.variables.items()}
        """What each variable held when traced. TensorFlow copies one only when it is written to."""

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """Runs it in TensorFlow, leaving its variables as they were.

        A variable that is fed by name starts at that value, and gives the output "<name>_next".
        """
        state = {name: v for name, v in self.variables.items() if name in feeds}
        before = {name: variable.numpy() for name, variable in state.items()}
        try:
            for name, variable in state.items():
                variable.assign(feeds[name])
            structure, names = self.function.structured_input_signature, self.inputs
            tensors = (tf.constant(feeds[name]) for name in sorted(names, key=names.__getitem__))
            filled = [next(tensors) if _is_dense(s) else s for s in tf.nest.flatten(structure)]
            args, kwargs = tf.nest.pack_sequence_as(structure, filled)
            results = [r for r in tf.nest.flatten(self.function(*args, **kwargs)) if r is not None]
            outputs = {name: results[position] for name, position in self.outputs.items()}
            outputs |= {f"{name}_next": variable for name, variable in state.items()}
            return {name: np.array(value.numpy()) for name, value in outputs.items()}
        finally:
            for name, variable in state.items():
                variable.assign(before[name])

    def program(self, format_name: str) -> Program:
        """The function as a GraphDef, in which what it captured are nodes with saved values."""
        graph = self.function.graph
        graph_def, weights, renamed = graph.as_graph_def(), dict[str, Any](), {}
        by_handle = {id(variable.handle): name for name, variable in self.variables.items()}
        unreadable, is_fixed = set(), tables.are_fixed(Library(graph_def, bytes))
        for captured, placeholder in zip(self.function.captured_inputs, graph.internal_captures):
            if name := by_handle.get(id(captured)):
                renamed[placeholder.op.name] = name
                weights[name] = partial(np.asarray, self.values[name])
            elif captured.dtype == tf.resource and is_fixed and (table := _table(captured)):
                weights[placeholder.op.name] = partial(table_constant, *table)
            elif captured.dtype in (tf.resource, tf.variant):
                unreadable.add(placeholder.op.name)
            else:
                weights[placeholder.op.name] = captured.numpy
        for node in graph_def.node:
            node.op = "CapturedResource" if node.name in unreadable else node.op
            node.name = renamed.get(node.name, node.name)
            if node.name in self.variables:
                node.attr["shape"].shape.CopyFrom(self.variables[node.name].shape.as_proto())
            node.input[:] = [renamed.get(text, text) for text in node.input]
        _, message, payload = graphs.parse(memoryview(graph_def.SerializeToString()))
        sharing = [f for f in self.siblings if by_handle.keys() & map(id, f.captured_inputs)]
        assigned = {handle for f in sharing for handle in Traced(f, {}, {})._assigned()}
        return Program(
            Library(message, payload),
            self.provenance._replace(format=format_name),
            {name: _described(graph.inputs[position]) for name, position in self.inputs.items()},
            {name: graph.outputs[position].name for name, position in self.outputs.items()},
            weights,
            tuple(op.name for op in graph.control_outputs),
            self.name,
            {name for handle, name in by_handle.items() if handle in assigned},
        )

    def _assigned(self) -> set[int]:
        """The ids of the handles of the variables that it updates."""
        program = self.program("function")
        ops = [*program.effects, *(tensor.name for tensor in self.function.graph.outputs)]
        names = assigned_variables(Scope(program.library), ops)
        return {id(variable.handle) for name, variable in self.variables.items() if name in names}


def _table(handle: Any) -> list[Array] | None:
    """The keys and the values of a lookup table, or None for another resource.

    A handle does not tell the dtypes, and exporting with wrong ones aborts the process. So they are
    found by looking up no keys, which checks the dtypes first and then the default's shape.
    """
    for keys, values in product(_KEY_DTYPES, (*_KEY_DTYPES, "float32", "float64", "bool")):
        empty, default = tf.zeros([0], keys), tf.zeros([], values)
        try:
            tf.raw_ops.LookupTableFindV2(table_handle=handle, keys=empty, default_value=default)
        except tf.errors.OpError as error:
            if "Expected shape" not in error.message:
                continue
        entries = tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=keys, Tvalues=values)
        return [each.numpy() for each in entries]
    return None


def _described(tensor: Any) -> tuple[str, TensorType]:
    shape = None if tensor.shape.rank is None else tensor.shape.as_list()
    return tensor.name, TensorType(tensor.dtype.name, shape)


def specs_of(selection: Selection) -> dict[str, Any]:
    """What to trace with, where only the user knows: float32 unless a TensorType says otherwise."""
    specs = {}
    for name, type_ in (selection.inputs or {}).items():
        shape = plain_shape(type_.shape)
        sizes = shape and [size if isinstance(size, int) else None for size in shape]
        specs[name] = tf.TensorSpec(sizes, type_.dtype or "float32", name)
    return specs


def concrete_function(function: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return function.get_concrete_function(*args, **kwargs)
    except MocoError:
        raise
    except Exception as error:  # The model's own code may raise anything.
        reason = " ".join(str(error).split())[:400] or type(error).__name__
        raise UsageError(
            f"TensorFlow cannot trace the model ({reason}). If it lacks input shapes, "
            "give them as in inputs={'x': SIZES}, with None for an open size."
        ) from error


def _paths(structure: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """The leaves in the order in which they were written, where tf.nest would sort dicts."""
    if not tf.nest.is_nested(structure):
        yield path, structure
        return
    keys = getattr(structure, "_fields", range(len(structure)))
    for key, part in structure.items() if isinstance(structure, Mapping) else zip(keys, structure):
        yield from _paths(part, (*path, key))


def named_positions(structure: Any, unnamed: Sequence[str] = ()) -> dict[str, int]:
    """A name for each leaf, with its place in `tf.nest.flatten`: its keys, or one of `unnamed`."""
    leaves = tf.nest.flatten(structure)
    count = iter(range(len(leaves)))
    places = [None if leaf is None else next(count) for leaf in leaves]
    unique, named = UniqueNames(), {}
    for path, place in _paths(tf.nest.pack_sequence_as(structure, places)):
        if place is not None:
            default = unnamed[place] if place < len(unnamed) else f"output_{place}"
            has_key = any(isinstance(key, str) for key in path)
            named[unique.claim("_".join(map(str, path)) if has_key else default)] = place
    return named


def _methods(module: Any) -> dict[str, Any]:
    """Its tf.functions. They are looked for in a way that runs none of its properties."""
    members = ((n, vars(module).get(n, getattr(type(module), n, None))) for n in dir(module))
    return {n: getattr(module, n) for n, each in members if hasattr(each, "get_concrete_function")}


def _signatures(module: Any) -> dict[str, Any]:
    """Its signatures, or else the functions that could be: those whose arguments are declared."""
    return dict(getattr(module, "signatures", {})) or {
        name: method
        for name, method in _methods(module).items()
        if method.input_signature is not None or not inspect.signature(method).parameters
    }


def _function_of(module: Any, asked: str | None) -> tuple[str, Any]:
    """The name and the function of the signature or method that is asked for."""
    functions = dict(getattr(module, "signatures", {}))
    functions |= {} if asked in functions else _methods(module)
    if asked not in (None, "*", *functions):
        raise no_such_signature(asked, sorted(functions))
    fallbacks = functions if len(functions) == 1 else _signatures(module) if asked == "*" else ()
    for name in (asked, DEFAULT_SIGNATURE, "__call__", *fallbacks):
        if name is not None and name in functions:
            return name, functions[name]
    if callable(module):
        return "__call__", tf.function(module.__call__)
    if not functions:
        raise UsageError(f"Cannot load a {type(module).__name__}: it has no tf.function.")
    raise UsageError(f"Choose among {sorted(functions)} with signature=, or take all with '*'.")


def _concrete(function: Any, selection: Selection) -> Any:
    if isinstance(function, tf.types.experimental.ConcreteFunction):
        return function
    restored = getattr(function, "concrete_functions", None)  # It cannot be traced anew.
    if function.input_signature is not None:
        return concrete_function(function)
    specs = specs_of(selection)
    traces = restored or function._list_all_concrete_functions()
    has_shapes = any(spec.shape.rank is not None for spec in specs.values())
    if traces and (restored or not has_shapes):
        return for_inference([_facts(function, trace) for trace in traces], selection)
    if specs.keys() <= set(function.function_spec.arg_names):
        return concrete_function(function, **specs)
    return concrete_function(function, *specs.values())


def _facts(function: Any, trace: Any) -> tuple[Any, bool, list[TensorType]]:
    """A trace, whether its argument `training` is True, and the types of its inputs."""
    args, keywords = trace.structured_input_signature
    named = dict(zip(function.function_spec.arg_names, args)) | keywords
    specs = filter(_is_dense, tf.nest.flatten([args, keywords]))
    return trace, named.get("training") is True, [_described(spec)[1] for spec in specs]


def _called(function: Any) -> Any:
    """A function that only calls this one, since a marker is seen where its function is called."""
    args, kwargs = function.structured_input_signature
    caller = tf.function(lambda *args, **kwargs: function(*args, **kwargs), autograph=False)
    return concrete_function(caller, *args, **kwargs)


def trace(live: Any, selection: Selection) -> Traced:
    """From a tf.function, a concrete function, or a module that has one."""
    is_function = hasattr(live, "get_concrete_function") or hasattr(live, "captured_inputs")
    key, function = (None, live) if is_function else _function_of(live, selection.signature)
    function = _concrete(function, selection)
    if not function._attrs.keys().isdisjoint(MARKERS):
        function = _called(function)
    parts = tf.nest.flatten([function.structured_input_signature, function.structured_outputs])
    composite = tf.TypeSpec | tf.__internal__.CompositeTensor
    if any(isinstance(part, composite) and not _is_dense(part) for part in parts):
        raise Unsupported("The function takes or gives a sparse or ragged tensor.")
    placeholders = function.inputs[: len(function.inputs) - len(function.captured_inputs)]
    specs = [s for s in tf.nest.flatten(function.structured_input_signature) if _is_dense(s)]
    unique, pairs = UniqueNames(), enumerate(zip(specs, placeholders))
    inputs = {unique.claim(spec.name or x.op.name): i for i, (spec, x) in pairs}
    traced = Traced(function, inputs, named_positions(function.structured_outputs))
    if not is_function:
        signatures = _signatures(live)
        traced.provenance = traced.provenance._replace(signature=key, signatures=tuple(signatures))
        for other in signatures.values() if function.variables else ():
            with suppress(UsageError):  # What cannot be traced cannot run either.
                if (sibling := _concrete(other, Selection())) is not function:
                    traced.siblings.append(sibling)
    return traced


def _is_dense(part: Any) -> bool:
    return isinstance(part, tf.TensorSpec | tf.Tensor)
