"""Cuts an imported graph to the inputs and outputs that the user asked for."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from moco_nb.canonical import infer
from moco_nb.errors import InvalidModel, UsageError
from moco_nb.ir import Array, Graph, TensorType, Value, dims
from moco_nb.ir.dtypes import FLOATS, numpy_dtype
from moco_nb.ir.graph import needed
from moco_nb.ir.names import UniqueNames, bare
from moco_nb.ir.provenance import Selection
from moco_nb.ir.state import without_state
from moco_nb.ir.types import UNKNOWN


def select(graph: Graph, selection: Selection) -> Graph:
    """The part of the graph between the selection's inputs and outputs.

    State stays an input and an output, unless it is given a value or is cut off.
    """
    if selection.cuts or selection.outputs:
        graph = graph.with_provenance(companions=())
    pairs = graph.state
    if not pairs:
        return _cut(graph, selection)
    states = {value: pairs[value.name] for value in graph.inputs if value.name in pairs}
    kept = _states_to_keep(graph, states, selection)
    inputs, outputs = selection.inputs, selection.outputs
    if inputs is not None:
        named = set(map(graph.value, inputs))
        inputs = {**inputs, **{state.name: UNKNOWN for state in kept if state not in named}}
    if outputs is not None:
        outputs = (*outputs, *(states[state] for state in kept if states[state] not in outputs))
    constants = {name: _filled(graph, name, data) for name, data in selection.constants.items()}
    dropped = {state.name for state in states.keys() - kept}
    remaining = without_state(graph, dropped)
    if outputs is None:
        graph = graph.replace(outputs=remaining.outputs, output_names=remaining.output_names)
    selection = selection._replace(inputs=inputs, outputs=outputs, constants=constants)
    part = _cut(graph.replace(state=remaining.state, first_state=remaining.first_state), selection)
    part = part.replace(inputs=[value for value in part.inputs if value.name not in dropped])
    return part.replace(first_state=_fitted_first_values(part))


def _fitted_first_values(graph: Graph) -> dict[str, Array]:
    """Each first value in the shape that `inputs=` may have given its state."""
    fitted = dict(graph.first_state)
    for state in graph.inputs:
        if (first := fitted.get(state.name)) is not None and state.type.shape is not None:
            sizes = [d if isinstance(d, int) else n for d, n in zip(state.shape, first.shape)]
            try:
                fitted[state.name] = np.broadcast_to(first, sizes)
            except ValueError:
                raise UsageError(
                    f"The state {state.name!r} starts with the shape {list(first.shape)}, which "
                    f"contradicts the {dims.shape_text(state.shape)} given for it."
                ) from None
    return fitted


def _states_to_keep(graph: Graph, states: dict[Value, str], selection: Selection) -> list[Value]:
    """The states that `constants=` does not fix and, if the graph is cut, that the part reads."""
    fixed = set(map(graph.value, selection.constants))
    free = [state for state in states if state not in fixed]
    cuts, exposed = set(map(graph.value, selection.cuts)), _outputs_by_name(graph)
    next_names = set(states.values())
    own = [name for name in graph.output_names if name not in next_names]
    pending = [exposed.get(name) or graph.value(name) for name in selection.outputs or own]
    if cuts <= set(graph.inputs) and set(pending) <= set(graph.outputs):
        return free
    pending += cuts.intersection(free)
    read = set()
    while pending:
        if (value := pending.pop()) not in read:
            read.add(value)
            if value in states and value not in fixed:
                pending.append(exposed[states[value]])
            elif value in graph.producers and value not in cuts:
                pending += filter(None, graph.producers[value].inputs)
    return [state for state in free if state in read]


def _filled(graph: Graph, name: str, data: Any) -> Any:
    """One number fills a whole state, even one whose batch is open."""
    first = graph.first_state.get(graph.value(name).name)
    return np.full(first.shape, data) if first is not None and np.isscalar(data) else data


def _outputs_by_name(graph: Graph) -> dict[str, Value]:
    return dict(zip(graph.output_names, graph.outputs))


def _cut(graph: Graph, selection: Selection) -> Graph:
    inputs = {graph.value(name): type_ for name, type_ in (selection.inputs or {}).items()}
    constants = {graph.value(name): data for name, data in selection.constants.items()}
    if len(inputs) + len(constants.keys() - inputs.keys()) < len(selection.cuts):
        raise UsageError("A tensor is named more than once in inputs= and constants=.")
    known = _known_at_cuts(graph, [*inputs, *constants])
    for old, asked in inputs.items():
        if asked.shape is not None and known[old] is not old:  # The cut-off part sets no size.
            known[old].type = TensorType.of(known[old].type.dtype, None, old.type.quantization)
    new = {old: _input(known[old], type_) for old, type_ in inputs.items()}
    new |= {old: _constant(known[old], data) for old, data in constants.items()}

    outputs, output_names = graph.outputs, graph.output_names
    if selection.outputs is not None:
        exposed = _outputs_by_name(graph)
        outputs = tuple(exposed.get(name) or graph.value(name) for name in selection.outputs)
        output_names = tuple(
            name if name in exposed or not value.name else _own_spelling(name, value)
            for name, value in zip(selection.outputs, outputs)
        )
    if not outputs:
        raise UsageError("The model has no outputs. Name them with outputs=[...] (--output).")
    if len(set(output_names)) < len(output_names):
        raise UsageError("An output is named more than once.")

    nodes = [
        node
        if new.keys().isdisjoint(node.inputs)
        else node.replace(inputs=tuple(new.get(value, value) for value in node.inputs))
        for node in graph.nodes
    ]
    outputs = tuple(new.get(value, value) for value in outputs)
    nodes = needed(nodes, outputs)
    used = {*outputs, *(value for node in nodes for value in node.inputs)}
    keeps_unused = selection.inputs is None and selection.outputs is None
    others = [v for v in graph.inputs if v not in new and (keeps_unused or v in used)]
    if selection.inputs is not None and others:
        raise UsageError(
            f"The outputs also depend on {', '.join(repr(value.name) for value in others)}. Add "
            "each to inputs= (--input), or give it a value with constants= (--const)."
        )
    selected = graph.replace(
        inputs=[*(new[old] for old in inputs), *others],
        nodes=nodes,
        outputs=outputs,
        output_names=output_names,
    )
    _name_open_dims(selected.inputs)
    return selected.annotate(selection.hints) if selection.hints else selected


def _known_at_cuts(graph: Graph, cuts: list[Value]) -> dict[Value, Value]:
    """Each cut value, with the type that the nodes before it give it where the file states none."""
    known = {value: value for value in cuts}
    if inner := [value for value in cuts if value in graph.producers]:
        known |= {old: Value(t, old.name) for old, t in zip(inner, inferred_types(graph, inner))}
    return known


def inferred_types(graph: Graph, values: Sequence[Value]) -> list[TensorType]:
    """The types of these values in a graph that is still untyped, from the nodes that they need."""
    return [v.type for v in infer(Graph(graph.inputs, graph.nodes, values).pruned()).outputs]


def _own_spelling(name: str, value: Value) -> str:
    """The tensor's own name, where the user's differs from it only by ":0"."""
    return value.name if bare(value.name) == bare(name) else name


def _input(old: Value, asked: TensorType) -> Value:
    """A fixed size may be opened, as for a batch saved as 1, but not changed to another number."""
    declared = old.type
    if asked.shape is not None and declared.shape is not None:  # noqa: SIM102
        if len(asked.shape) == len(declared.shape):
            sizes = (
                a if isinstance(a, dims.Sym) else d for a, d in zip(asked.shape, declared.shape)
            )
            declared = TensorType.of(declared.dtype, tuple(sizes), declared.quantization)
    try:
        return Value(asked.merge(declared), old.name)
    except InvalidModel:
        raise UsageError(
            f"The input {old.name!r} is {old.type} in the model, which contradicts the "
            f"{dims.shape_text(asked.shape) if asked.dtype is None else asked} given for it."
        ) from None


def _constant(old: Value, data: Any) -> Value:
    """The user's data in the tensor's type. Integers must fit, and a flat list fills the shape."""
    try:
        given = np.array(data)
        array = given.astype(numpy_dtype(old.type.dtype)) if old.type.dtype else given
        if old.type.dtype not in FLOATS and not np.array_equal(array, given):
            raise ValueError
        if old.is_static and array.shape != old.shape:
            is_flat = array.ndim == 1 and array.size == old.type.size
            array = (
                array.reshape(old.static_shape)
                if is_flat
                else np.broadcast_to(array, old.static_shape)
            )
        value = Value.constant(array, old.name, old.type.quantization)
        old.type.merge(value.type)
    except (ValueError, TypeError, OverflowError, InvalidModel):
        raise UsageError(f"The constant given for {old.name!r} is not a {old.type}.") from None
    return value


def _name_open_dims(inputs: Iterable[Value]) -> None:
    """Open sizes of different inputs get different names, as nothing says that they are equal."""
    shaped = [value for value in inputs if value.type.shape]
    unique = UniqueNames(str(dim) for value in shaped for dim in value.shape)
    for value in shaped:
        stem = re.sub(r"\W+", "_", bare(value.name))
        shape = [
            dim if dims.knowledge(dim) else unique.claim(f"{stem}_dim{axis}" if axis else "batch")
            for axis, dim in enumerate(value.shape)
        ]
        value.type = TensorType(value.type.dtype, shape, value.type.quantization)
