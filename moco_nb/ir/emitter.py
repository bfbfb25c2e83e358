"""Adds nodes to a graph under construction, inferring their types as it goes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from itertools import chain
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np

from moco_nb.errors import InvalidCall, InvalidModel, LimitExceeded, Unsupported, UsageError
from moco_nb.ir.arithmetic import hand_builders, running_builder
from moco_nb.ir.constant import Array
from moco_nb.ir.dims import Dim
from moco_nb.ir.dtypes import numpy_dtype
from moco_nb.ir.empty import EMPTY
from moco_nb.ir.graph import Graph, Node, Origin, Value
from moco_nb.ir.inference import Inputs, infer_outputs
from moco_nb.ir.names import UniqueNames
from moco_nb.ir.op import OPS, Attrs, Op
from moco_nb.ir.types import UNKNOWN, TensorType

Operand: TypeAlias = "Value | Array | np.generic | float | Sequence[Any]"
"""A value, or data for a constant."""

Types: TypeAlias = Iterable[TensorType]
Regions: TypeAlias = tuple[Graph, ...]
StateAxis: TypeAlias = tuple[int, int | None]
"""A position in a loop's state, and an axis of that tensor, or None for its rank."""

_Built = TypeVar("_Built")
_PYTHON_DTYPES = {"f": "float32", "i": "int32"}


class RegionsSeen(NamedTuple):
    """What tracing the source's regions has shown. Without it, nesting would cost 2**depth."""

    changing_axes: dict[Graph, set[StateAxis]]
    """For each loop body, the sizes of its state that it does not give back."""
    trials: dict[Hashable, tuple[list[Dim], list[TensorType]]]
    """For a region and its arguments' types: their anonymous sizes, and the results' types."""


class Emitter:
    """The part of a builder that is the same for every op."""

    def __init__(
        self, name: str = "", origin: Origin = (), seen: RegionsSeen | None = None
    ) -> None:
        self.inputs: list[Value] = []
        self.nodes: list[Node] = []
        self.name, self.origin = name, origin or name
        """The name and the origin that the nodes emitted next are given."""
        self._typed_regions: dict[Graph, Graph] = {}
        self.regions_seen = seen or RegionsSeen({}, {})

    def child(self) -> Self:
        """An empty builder for a lowering or a region, which shares `regions_seen`."""
        return type(self)(self.name, self.origin, self.regions_seen)

    def build(self, function: Callable[..., _Built], /, *args: Any, **keywords: Any) -> _Built:
        """Calls `function(self, ...)`. While it runs, the operators of values emit here."""
        outer = running_builder.set(lambda: self)
        try:
            return function(self, *args, **keywords)
        finally:
            running_builder.reset(outer)

    def defines(self, value: Value) -> bool:
        """Whether the value is one of this builder's inputs, or the output of one of its nodes."""
        return value in self.inputs or any(value in node.outputs for node in reversed(self.nodes))

    def input(self, name: str, dtype: Any = None, shape: Iterable[Any] | None = None) -> Value:
        """A graph input. `dtype` may be a whole TensorType."""
        type_ = dtype if isinstance(dtype, TensorType) else TensorType(dtype, shape)
        self.inputs.append(Value(type_, name))
        hand_builders.add(self)
        return self.inputs[-1]

    def const(self, data: Operand, dtype: str | None = None) -> Value:
        """A value as it is, or data as a constant. Python numbers are float32 or int32."""
        if isinstance(data, Value):
            return data
        if data is None:  # numpy would take it for NaN.
            raise InvalidCall("None cannot be an operand here")
        if dtype is None and not isinstance(data, np.ndarray | np.generic):
            dtype = _PYTHON_DTYPES.get(np.asarray(data).dtype.kind)
        if dtype == "string" and isinstance(data, int) and not data:
            data = b""  # As in TensorFlow, the zero of strings is the empty one.
        try:
            return Value.constant(np.asarray(data, numpy_dtype(dtype) if dtype else None))
        except OverflowError as error:
            raise InvalidModel(f"a number does not fit its dtype ({error})") from None

    def apply(self, op: Op, *inputs: Value | None, **attrs: Any) -> Value:
        """Emits a node that has one output."""
        return self.emit(op, inputs, attrs)[0]

    def identity(self, x: Value) -> Value:
        """`x` itself, as a value that can have a name of its own."""
        return self.apply(OPS["canonical"]["Identity"], x)

    def emit(
        self,
        op: Op,
        inputs: Inputs,
        attrs: Attrs = EMPTY,
        regions: Regions = (),
        declared: tuple[TensorType, ...] = (UNKNOWN,),
    ) -> tuple[Value, ...]:
        """Emits a node of any dialect. Outside Canonical, `declared` has a type for each output."""
        node = Node(op, tuple(inputs), (), attrs, regions, self.name, self.origin)
        if op.declaration:
            op.declaration.check(node.inputs, attrs)
            rule_attrs = {**attrs, "regions": regions} if regions else attrs
            node.outputs = infer_outputs(op, node.inputs, rule_attrs, self.origin)
        else:
            self._lower(node, declared)
        self.nodes.append(node)
        return node.outputs

    def emit_typed(
        self, op: Op, inputs: Inputs, attrs: Attrs, types: Types, regions: Regions = ()
    ) -> tuple[Value, ...]:
        """Emits a node whose output types the caller knows, with no inference or folding."""
        outputs = tuple([Value(type_, "", None, "inferred") for type_ in types])
        self.nodes.append(Node(op, tuple(inputs), outputs, attrs, regions, self.name, self.origin))
        return outputs

    def _lower(self, node: Node, declared: tuple[TensorType, ...]) -> None:
        """Gives a framework's node its outputs, and its Canonical nodes or else a blocker."""
        node.declared = declared
        inner, context = self.child(), {"regions": node.regions, "output_types": declared}
        try:
            results = node.op.lower(inner, node.inputs, node.attrs, **context)
            node.outputs = inner._own(results, declared)
            node.lowered = tuple(flattened(inner.nodes))
        except (Unsupported, InvalidModel) as error:
            node.blocker = copy(error)  # A traceback would keep the model alive.
            node.blocker.__cause__ = error.__cause__
        except MemoryError:
            complaint = f"Node {self.name!r} ({node.op.name}) is too large for memory."
            raise LimitExceeded(complaint) from None
        if node.blocker:
            node.outputs = tuple([Value(type_) for type_ in declared])
        if regions := node.regions:
            node.regions = tuple(inner._typed_regions.get(region, region) for region in regions)

    def _own(self, results: Any, declared: tuple[TensorType, ...]) -> tuple[Value, ...]:
        """A lowering's results as distinct new values, which can take the source's names."""
        results = [results] if isinstance(results, Value) else list(results)
        fresh = {value for node in self.nodes for value in node.outputs}
        outputs = []
        for index, type_ in enumerate(declared):
            value = results[index] if index < len(results) else None
            if value is None:
                value = self.refused(f"its output {index} is not supported", type_)
            elif value not in fresh:
                value = self.identity(value)
            fresh.discard(value)
            if type_ is not UNKNOWN:
                value.type = value.type.merge(type_)
            outputs.append(value)
        return tuple(outputs)

    def refused(self, reason: str, type_: TensorType = UNKNOWN, way_out: str = "") -> Value:
        """A value that cannot be computed. It blocks a conversion only if an output needs it."""
        (value,) = self.emit_typed(Op("moco", "Refused"), (), EMPTY, [type_])
        self.nodes[-1].blocker = Unsupported(reason, way_out)
        return value

    def replay(self, graph: Graph, inputs: Sequence[Value]) -> Graph:
        """`graph` with these inputs in place of its own, and every type inferred afresh."""
        new: dict[Value | None, Value] = dict(zip(graph.inputs, inputs, strict=True))
        nodes = list(self.child().replay_nodes(graph, new))
        results = [new.get(value, value) for value in graph.outputs]
        return graph.replace(inputs=inputs, nodes=nodes, outputs=results)

    def replay_nodes(self, graph: Graph, new: dict[Value | None, Value]) -> Iterator[Node]:
        """Emits the nodes of `graph` one at a time. `new` maps its inputs, and gains the rest."""
        name, origin, hints = self.name, self.origin, graph.hints
        for node in graph.nodes:
            self.name, self.origin = node.name or name, node.origin or origin
            outputs = self.copy(node, [new.get(value, value) for value in node.inputs])
            for old, value in zip(node.outputs, outputs, strict=True):
                value.name, new[old] = old.name, value
                if hints and old.name in hints:
                    apply_hint(value, hints[old.name])
            yield self.nodes[-1]

    def copy(self, node: Node, inputs: Inputs) -> tuple[Value, ...]:
        """Emits the op of `node` on other inputs."""
        declared = node.declared or tuple([value.type for value in node.outputs])
        outputs = self.emit(node.op, inputs, node.attrs, node.regions, declared)
        self.nodes[-1].note, self.nodes[-1].role = node.note, node.role
        if node.op.dialect == "moco":
            self.nodes[-1].blocker = node.blocker
        return outputs

    def redo(self, node: Node, *first_inputs: Value | None, **changes: Any) -> Value:
        """Emits a node again, with its first inputs and some attributes changed.

        A target's op has no shape rule, so it keeps its output types.
        """
        inputs = (*first_inputs, *node.inputs[len(first_inputs) :])
        attrs = {**node.attrs, **changes} if changes else node.attrs
        if node.op.is_canonical:
            return self.emit(node.op, inputs, attrs)[0]
        types = [value.type for value in node.outputs]
        return self.emit_typed(node.op, inputs, attrs, types, node.regions)[0]

    def inline(self, graph: Graph, arguments: Sequence[Value]) -> list[Value]:
        """Emits the nodes of `graph`, of any dialect, on these arguments."""
        inputs = list(arguments)
        for i, parameter in enumerate(graph.inputs):
            if inputs[i].type.dtype != "variant":  # A new value would forget a list's items.
                inputs[i] = self.identity(inputs[i])
                inputs[i].name = parameter.name
        typed = self._typed_regions[graph] = self.replay(graph, inputs)
        self.nodes.extend(typed.nodes)
        return list(typed.outputs)

    def graph(
        self, outputs: Value | Sequence[Value] | Mapping[str, Value], name: str = ""
    ) -> Graph:
        """The finished graph. A mapping names the outputs."""
        if isinstance(outputs, Value):
            outputs = [outputs]
        if isinstance(outputs, Mapping):
            for output_name, value in outputs.items():
                value.name = value.name or output_name
        unique = UniqueNames(v.name for v in chain(self.inputs, *[n.outputs for n in self.nodes]))
        for node in self.nodes:
            for value in node.outputs:
                value.name = value.name or unique.claim(node.op.name.lower())
            if not node.name and node.outputs:
                node.name = node.origin = node.output.name
        if not isinstance(outputs, Mapping):
            outputs = {v.name or unique.claim("output"): v for v in outputs}
        dialect = next((n.op.dialect for n in self.nodes if not n.op.is_canonical), "canonical")
        return Graph(self.inputs, self.nodes, outputs.values(), outputs, name=name, dialect=dialect)


def flattened(nodes: Iterable[Node]) -> Iterator[Node]:
    """Each node as its Canonical nodes, where it has them."""
    for node in nodes:
        if node.lowered is None:
            yield node
        else:
            yield from node.lowered


def apply_hint(value: Value, hint: TensorType) -> None:
    """Adds what a user's annotation says to the type of a value."""
    try:
        merged = value.type.merge(hint)
    except InvalidModel as error:
        raise UsageError(f"The hint for {value.name!r} is wrong: {error}.") from None
    if merged.knowledge > value.type.knowledge:
        value.type, value.basis = merged, "hint"
