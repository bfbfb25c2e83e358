"""Finds the variables that a model updates, and makes them explicit inputs and outputs."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from moco_nb.canonical import infer
from moco_nb.dialects.tf.lower.control import LOOPS, forwarded
from moco_nb.dialects.tf.lower.state import VARIABLES
from moco_nb.errors import Unsupported
from moco_nb.importers.selection import select
from moco_nb.importers.tensorflow.build import GraphBuilder, Weights
from moco_nb.importers.tensorflow.dataflow import Definition, parse_tensor
from moco_nb.importers.tensorflow.scopes import Scope
from moco_nb.ir import Array, Graph, Node, TensorType, Value
from moco_nb.ir.empty import EMPTY
from moco_nb.ir.names import UniqueNames
from moco_nb.ir.provenance import Selection
from moco_nb.ir.state import State, with_state

_UPDATES = re.compile(
    r"Assign(Add|Sub)?(VariableOp)?|(Resource)?StridedSliceAssign|(Resource)?CountUpTo"
    r"|(Resource)?(Scatter(Nd)?(Update|Add|Sub|Mul|Div|Max|Min)|(Sparse)?Apply[A-Z]\w+)"
)


class Variable(NamedTuple):
    """A value that lasts from one call to the next."""

    node: Definition
    read: Callable[[], Array] | None
    """Gives the saved value, if there is one."""
    is_assigned_elsewhere: bool


class _SsaForm:
    """A `graph` whose updates are plain dataflow: each read takes its variable's latest value."""

    def __init__(self, graph: Graph, variable_of: dict[Value, Value]) -> None:
        """`variable_of` maps handles to variables. Each variable starts at its last handle."""
        self.variable_of = variable_of
        self.current = {variable: value for value, variable in variable_of.items()}
        self.updated: dict[Value, Value] = {}
        """The last value of each variable that the graph updates."""
        nodes = [self._visit(node) for node in graph.nodes]
        self.graph = graph.replace(nodes=nodes, outputs=map(self._now, graph.outputs))

    def _now(self, value: Value) -> Value:
        """The latest value of the variable that this value refers to, if it refers to one."""
        return self.current[self.variable_of[value]] if value in self.variable_of else value

    def _visit(self, node: Node) -> Node:
        name, inputs = node.op.name, node.inputs
        for alias, source in forwarded(node):
            if source in self.variable_of:
                self.variable_of[alias] = self.variable_of[source]
        node = node.replace(inputs=tuple(map(self._now, inputs)))
        if node.regions:
            arguments = enumerate(inputs if name in LOOPS else inputs[1:])
            passed = {i: self.variable_of[x] for i, x in arguments if x in self.variable_of}
            inners = [_SsaForm(r, {r.inputs[i]: passed[i] for i in passed}) for r in node.regions]
            return self._loop(node, passed, *inners) if name in LOOPS else self._if(node, inners)
        if _UPDATES.fullmatch(name) and inputs:
            if (variable := self.variable_of.get(inputs[0])) is None:
                raise Unsupported(f"Node {node.name!r} updates a variable chosen at run time.")
            node.outputs = node.outputs or (Value(name=node.name),)
            self.variable_of[node.output] = variable
            self.current[variable] = self.updated[variable] = node.output
        return node

    def _if(self, node: Node, inners: list[_SsaForm]) -> Node:
        """Each variable that any branch updates becomes an extra output of all of them."""
        extra = {v: Value(name=f"{node.name}/{v.name}") for inner in inners for v in inner.updated}
        self.current |= extra
        self.updated |= extra
        regions = []
        for inner in inners:
            results = [*inner.graph.outputs, *map(inner.current.get, extra)]
            regions.append(inner.graph.replace(outputs=results, output_names=None))
        return node.replace(regions=tuple(regions), outputs=(*node.outputs, *extra.values()))

    def _loop(self, node: Node, passed: dict[int, Value], test: _SsaForm, body: _SsaForm) -> Node:
        """Each variable that the body updates is carried where its handle was."""
        if test.updated:
            raise Unsupported(f"The condition of the loop {node.name!r} updates a variable.")
        results = list(body.graph.outputs)
        for i, variable in passed.items():
            if body.variable_of.get(node.regions[1].outputs[i]) is variable:
                self.variable_of[node.outputs[i]] = variable
                if variable in body.updated:
                    self.current[variable] = self.updated[variable] = node.outputs[i]
                else:
                    results[i] = body.graph.inputs[i]
            elif variable in body.updated or list(passed.values()).count(variable) > 1:
                raise Unsupported(f"The loop {node.name!r} both replaces and shares a variable.")
        return node.replace(regions=(test.graph, body.graph.replace(outputs=results)))


def _update_targets(graph: Graph) -> set[Value]:
    """The variables that the graph updates, with each alias by which an update reaches one."""
    found: set[Value] = set()
    for node in reversed(graph.nodes):
        name = node.op.name
        if _UPDATES.fullmatch(name):
            found.update(node.inputs[:1])
        elif node.regions:
            skipped = name not in LOOPS
            for region in node.regions:
                inner = _update_targets(region)
                found.update(x for x, p in zip(node.inputs[skipped:], region.inputs) if p in inner)
        aliases = zip(node.outputs, node.inputs) if name in LOOPS else forwarded(node)
        found.update([source for alias, source in aliases if alias in found])
    return found


def graph_of(scope: Scope, ops: Iterable[str], weights: Weights = EMPTY) -> Graph:
    """The nodes that running these ops or tensors runs. Only the `weights` given have values."""
    builder = GraphBuilder(scope.protos, weights)
    builder.run(scope.body([], [], [parse_tensor(op)[0] for op in ops]), [])
    return Graph(builder.placeholders, builder.nodes, ())


def computed_from(graph: Graph, op_prefixes: tuple[str, ...]) -> set[Value]:
    """The values that depend on an op whose name starts with one of these."""
    found: set[Value] = set()
    for node in graph.nodes:
        if node.op.name.startswith(op_prefixes) or not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def assigned_variables(scope: Scope, ops: Iterable[str]) -> set[str]:
    """The nodes of the variables that these ops update, other than from a checkpoint."""
    graph = graph_of(scope, ops)
    restored = computed_from(graph, ("Restore",))
    others = [node for node in graph.nodes if node.regions or restored.isdisjoint(node.inputs[1:])]
    return {value.name for value in _update_targets(graph.replace(nodes=others))}


def with_explicit_state(
    graph: Graph,
    variables: Mapping[Value, Variable],
    selection: Selection,
    others_change_any: Callable[[], bool],
) -> Graph:
    """Makes state of each variable that this graph updates, or reads while another updates it.

    Keras on JAX has every signature assign its variables the values that they had. So where this
    one changes nothing, `others_change_any` is asked.
    """
    shared = [value for value, variable in variables.items() if variable.is_assigned_elsewhere]
    if not shared and not any(_UPDATES.fullmatch(op.name) for op in graph.ops):
        return graph
    producers = graph.producers
    targets = *_update_targets(graph), *shared
    roots = {v: v for v in targets if v not in producers or producers[v].op.name in VARIABLES}
    ssa = _SsaForm(graph, dict(roots))
    pure, last = ssa.graph, ssa.updated
    # Keras 3 advances its dropout seeds even for inference, where nothing reads them.
    read = pure.pruned().use_counts
    updated = [v for v in last if v in variables and (v in read or "seed_generator" not in v.name)]
    if updated and _never_change(pure, {v: last[v] for v in updated}, selection):
        shared = shared if shared and others_change_any() else []
        updated = [value for value in updated if value in shared]
    lasting = dict.fromkeys([*updated, *(value for value in shared if value in read)])
    if not lasting:
        return pure
    unique = UniqueNames(graph.input_names)
    inputs = {
        v: Value(_changing_type(v, variables[v].node), unique.claim(v.name)) if v.const else v
        for v in lasting
    }
    ssa, states = _SsaForm(graph, roots | {start: v for v, start in inputs.items()}), []
    for value, start in inputs.items():
        saved = variables[value].read
        states.append(State(start, ssa.current[value], np.asarray(saved()) if saved else None))
    nodes = {start.name: variables[value].node.name for value, start in inputs.items()}
    return with_state(ssa.graph.with_provenance(variable_nodes=nodes), states)


def change_any(scope: Scope, ops: Iterable[str], weights: Weights) -> bool:
    """Whether running these ops may give a variable another value than its saved one."""
    graph = graph_of(scope, ops, weights)
    ssa = _SsaForm(graph, {v: v for v in _update_targets(graph) if v not in graph.producers})
    return not (ssa.updated and _never_change(ssa.graph, ssa.updated, Selection()))


def _changing_type(first: Value, node: Definition) -> TensorType:
    """The first value's type, with each size open that the variable does not declare."""
    declared = [None] * first.rank if node.attrs.get("shape") is None else node.attrs["shape"]
    if len(declared) != first.rank:  # The oldest graphs declare every variable a scalar.
        return first.type
    return TensorType(first.dtype, [size if isinstance(size, int) else None for size in declared])


def _never_change(graph: Graph, last: dict[Value, Value], selection: Selection) -> bool:
    """True where the updates are all in branches that constants rule out, such as training's."""
    if not all(variable.const for variable in last):
        return False
    names = [f"next {i}" for i in range(len(last))]
    outputs = [*last.values(), *graph.outputs]
    trial = graph.replace(outputs=outputs, output_names=[*names, *graph.output_names])
    results = infer(select(trial, selection._replace(outputs=tuple(names), hints={}))).outputs
    return all(y.const and np.array_equal(x.array, y.array) for x, y in zip(last, results))


def origin_of(graph: Graph, value: Value) -> Value:
    """The value that this one is a copy of, through any Identity nodes."""
    while (node := graph.producers.get(value)) and node.op.name == "Identity":
        value = node.inputs[0]
    return value


def loaded_value(name: str, value: Value, graph: Graph) -> Array:
    """Computes a value that the model gives a variable or a table when it is loaded."""
    (result,) = infer(graph.replace(outputs=[value], output_names=[name]).pruned()).outputs
    if not result.const:
        raise Unsupported(f"The content of {name!r} is computed when the model is loaded.")
    return result.array
