"""Cuts an imported graph to the inputs and outputs that the user asked for."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from moco_nb.canonical import infer
from moco_nb.errors import InvalidModel, UsageError
from moco_nb.ir import Graph, TensorType, Value, dims
from moco_nb.ir.dtypes import FLOATS, numpy_dtype
from moco_nb.ir.graph import needed
from moco_nb.ir.text import UniqueNames
from moco_nb.ir.types import UNKNOWN
from moco_nb.options import Selection


def _with_state(graph: Graph, selection: Selection) -> Selection:
    """Variables that the model updates stay inputs and outputs, unless they are given a value."""
    cut = set(map(graph.value, selection.cuts))
    fixed = set(map(graph.value, selection.constants))
    inputs, outputs = selection.inputs, selection.outputs
    for input_name, output_name in graph.metadata.get("state", {}).items():
        if input_name not in graph.input_names or graph.value(input_name) in fixed:
            continue
        if inputs is not None and graph.value(input_name) not in cut:
            inputs = {**inputs, input_name: UNKNOWN}
        if outputs is not None and output_name not in outputs:
            outputs = (*outputs, output_name)
    return selection._replace(inputs=inputs, outputs=outputs)


def select(graph: Graph, selection: Selection) -> Graph:
    selection = _with_state(graph, selection)
    inputs = {graph.value(name): type_ for name, type_ in (selection.inputs or {}).items()}
    constants = {graph.value(name): data for name, data in selection.constants.items()}
    if len(inputs) + len(constants.keys() - inputs.keys()) < len(selection.cuts):
        raise UsageError("A tensor is named more than once in inputs= and constants=.")
    known = _known_at_cuts(graph, [*inputs, *constants])
    for old, asked in inputs.items():
        if asked.shape is not None and known[old] is not old:  # the cut-off part sets no size
            known[old].type = TensorType.of(known[old].type.dtype, None, old.type.quantization)
    new = {old: _input(known[old], type_) for old, type_ in inputs.items()}
    new |= {old: _constant(known[old], data) for old, data in constants.items()}

    outputs, output_names = graph.outputs, graph.output_names
    if selection.outputs is not None:
        exposed = dict(zip(output_names, outputs))
        outputs = tuple(exposed.get(name) or graph.value(name) for name in selection.outputs)
        output_names = tuple(
            name if name in exposed or not value.name else _plainest(name, value)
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
        before = Graph(graph.inputs, graph.nodes, inner).pruned()
        known |= {old: Value(new.type, old.name) for old, new in zip(inner, infer(before).outputs)}
    return known


def _plainest(name: str, value: Value) -> str:
    return value.name if value.name.removesuffix(":0") == name.removesuffix(":0") else name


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
        stem = re.sub(r"\W+", "_", value.name.removesuffix(":0"))
        shape = [
            dim if dims.knowledge(dim) else unique.claim(f"{stem}_dim{axis}" if axis else "batch")
            for axis, dim in enumerate(value.shape)
        ]
        value.type = TensorType(value.type.dtype, shape, value.type.quantization)
