"""Variables that a model updates become explicit inputs and outputs."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from moco_nb.canonical import infer
from moco_nb.dialects.tf.lower.control import LOOPS, forwarded
from moco_nb.dialects.tf.lower.state import VARIABLES
from moco_nb.errors import Unsupported
from moco_nb.importers.selection import select
from moco_nb.ir import Array, Graph, Node, Shape, TensorType, Value
from moco_nb.ir.names import UniqueNames
from moco_nb.ir.provenance import Selection
from moco_nb.ir.state import State, with_state

_UPDATES = re.compile(
    r"Assign(Add|Sub)?(VariableOp)?|(Resource)?StridedSliceAssign|(Resource)?CountUpTo"
    r"|(Resource)?(Scatter(Nd)?(Update|Add|Sub|Mul|Div|Max|Min)|(Sparse)?Apply[A-Z]\w+)"
)


class Variable(NamedTuple):
    """A value that lasts from one call to the next."""

    node: str
    shape: Shape | None
    """As declared. A size that is open may change with an update."""
    read: Callable[[], Array] | None
    """Gives the saved value, if there is one."""
    is_assigned_elsewhere: bool


class _UpdatesToDataflow:
    """Puts variables in SSA form: it walks the nodes, and gives each read the latest value."""

    def __init__(self, variable_of: dict[Value, Value], current: dict[Value, Value]) -> None:
        self.variable_of, self.current = variable_of, current
        self.updated: dict[Value, None] = {}

    def now(self, value: Value) -> Value:
        """The latest value of the variable that this value refers to, if it refers to one."""
        return self.current[self.variable_of[value]] if value in self.variable_of else value

    def run(self, graph: Graph) -> Graph:
        nodes = [self._visit(node) for node in graph.nodes]
        return graph.replace(nodes=nodes, outputs=map(self.now, graph.outputs))

    def _set(self, variable: Value, value: Value) -> None:
        self.current[variable], self.updated[variable] = value, None

    def _visit(self, node: Node) -> Node:
        name, inputs = node.op.name, node.inputs
        for alias, source in forwarded(node):
            if source in self.variable_of:
                self.variable_of[alias] = self.variable_of[source]
        node = node.replace(inputs=tuple(map(self.now, inputs)))
        if node.regions:
            return self._visit_regions(node, inputs if name in LOOPS else inputs[1:])
        if _UPDATES.fullmatch(name) and inputs:
            if (variable := self.variable_of.get(inputs[0])) is None:
                raise Unsupported(f"Node {node.name!r} updates a variable chosen at run time.")
            node.outputs = node.outputs or (Value(name=node.name),)
            self.variable_of[node.output] = variable
            self._set(variable, node.output)
        return node

    def _visit_regions(self, node: Node, arguments: tuple[Value, ...]) -> Node:
        passed = {i: self.variable_of[x] for i, x in enumerate(arguments) if x in self.variable_of}
        inners = [
            _UpdatesToDataflow(
                {region.inputs[i]: variable for i, variable in passed.items()},
                {variable: region.inputs[i] for i, variable in passed.items()},
            )
            for region in node.regions
        ]
        regions = [inner.run(region) for inner, region in zip(inners, node.regions)]
        updated = list({variable: None for inner in inners for variable in inner.updated})
        if node.op.name in LOOPS:
            return self._finish_loop(node, passed, inners, regions)
        extra = [Value(name=f"{node.name}/{variable.name}") for variable in updated]
        for variable, value in zip(updated, extra):
            self._set(variable, value)
        regions = [
            region.replace(
                outputs=[*region.outputs, *map(inner.current.get, updated)], output_names=None
            )
            for inner, region in zip(inners, regions)
        ]
        return node.replace(regions=tuple(regions), outputs=(*node.outputs, *extra))

    def _finish_loop(
        self,
        node: Node,
        passed: dict[int, Value],
        inners: list[_UpdatesToDataflow],
        regions: list[Graph],
    ) -> Node:
        if inners[0].updated:
            raise Unsupported(f"The condition of the loop {node.name!r} updates a variable.")
        body, before = inners[1], node.regions[1].outputs
        results = list(regions[1].outputs)
        for i, variable in passed.items():
            if body.variable_of.get(before[i]) is variable:
                self.variable_of[node.outputs[i]] = variable
                if variable in body.updated:
                    self._set(variable, node.outputs[i])
                else:
                    results[i] = regions[1].inputs[i]
            elif variable in body.updated or list(passed.values()).count(variable) > 1:
                raise Unsupported(f"The loop {node.name!r} both replaces and shares a variable.")
        return node.replace(regions=(regions[0], regions[1].replace(outputs=results)))


def _as_dataflow(
    graph: Graph, first_values: dict[Value, Value]
) -> tuple[Graph, dict[Value, Value]]:
    """The graph with its updates as plain dataflow, and the last value of each updated variable."""
    walk = _UpdatesToDataflow({variable: variable for variable in first_values}, dict(first_values))
    pure = walk.run(graph)
    return pure, {variable: walk.current[variable] for variable in walk.updated}


def update_targets(graph: Graph) -> set[Value]:
    """The variables that the graph updates, with each alias by which an update reaches one."""
    found: set[Value] = set()
    for node in reversed(graph.nodes):
        name = node.op.name
        if _UPDATES.fullmatch(name):
            found.update(node.inputs[:1])
        elif node.regions:
            skipped = name not in LOOPS
            for region in node.regions:
                inner = update_targets(region)
                found.update(x for x, p in zip(node.inputs[skipped:], region.inputs) if p in inner)
        aliases = zip(node.outputs, node.inputs) if name in LOOPS else forwarded(node)
        found.update([source for alias, source in aliases if alias in found])
    return found


def with_explicit_state(
    graph: Graph, variables: Mapping[Value, Variable], selection: Selection
) -> Graph:
    """Makes state of each variable that this graph updates, or reads while another updates it."""
    shared = [value for value, variable in variables.items() if variable.is_assigned_elsewhere]
    if not shared and not any(_UPDATES.fullmatch(op.name) for op in graph.ops):
        return graph
    producers = graph.producers
    roots = {
        value: value
        for value in (*update_targets(graph), *shared)
        if value not in producers or producers[value].op.name in VARIABLES
    }
    pure, last = _as_dataflow(graph, roots)
    # Keras 3 advances its dropout seeds even for inference, where nothing reads them.
    read = pure.pruned().use_counts
    updated = [v for v in last if v in variables and (v in read or "seed_generator" not in v.name)]
    if updated and _never_change(pure, {v: last[v] for v in updated}, selection):
        updated = [value for value in updated if value in shared]
    lasting = dict.fromkeys([*updated, *(value for value in shared if value in read)])
    if not lasting:
        return pure
    unique = UniqueNames(graph.input_names)
    inputs = {
        v: Value(_changing_type(v, variables[v]), unique.claim(v.name)) if v.const else v
        for v in lasting
    }
    pure, last = _as_dataflow(graph, roots | inputs)
    states = []
    for value, start in inputs.items():
        saved = variables[value].read
        states.append(State(start, last.get(value, start), np.asarray(saved()) if saved else None))
    nodes = {start.name: variables[value].node for value, start in inputs.items()}
    return with_state(pure.with_provenance(variable_nodes=nodes), states)


def _changing_type(first: Value, variable: Variable) -> TensorType:
    """The first value's type, with each size open that the variable does not declare."""
    declared = [None] * first.rank if variable.shape is None else variable.shape
    if len(declared) != first.rank:  # The oldest graphs declare every variable a scalar.
        return first.type
    return TensorType(first.dtype, [size if isinstance(size, int) else None for size in declared])


def _never_change(graph: Graph, last: dict[Value, Value], selection: Selection) -> bool:
    """True where the updates are all in branches that constants rule out, such as training's."""
    if not all(variable.const for variable in last):
        return False
    names = [f"next {i}" for i in range(len(last))]
    trial = graph.replace(
        outputs=[*last.values(), *graph.outputs], output_names=[*names, *graph.output_names]
    )
    results = infer(select(trial, selection._replace(outputs=tuple(names), hints={}))).outputs
    return all(
        result.const and np.array_equal(result.array, variable.array)
        for variable, result in zip(last, results)
    )
