"""Values, nodes and graphs. None of them changes once it is part of a graph.

A value does not point at its producer, so stages and passes share whatever they leave alone.
Constants are values that need no node and belong to no graph. Regions are closed: apart from
constants, all that they use arrives through their inputs.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from functools import cached_property
from itertools import chain
from operator import attrgetter
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from moco_nb.displays import Drawable
from moco_nb.errors import InvalidModel, MocoError, NotConstant, UnknownType, UsageError, suggestion
from moco_nb.ir.arithmetic import Arithmetic
from moco_nb.ir.constant import Array, Constant
from moco_nb.ir.dims import Dim, Shape, is_static
from moco_nb.ir.empty import EMPTY
from moco_nb.ir.names import spellings
from moco_nb.ir.op import Op
from moco_nb.ir.provenance import Provenance
from moco_nb.ir.types import UNKNOWN, Quantization, TensorType

Origin: TypeAlias = "str | tuple[Origin, ...]"
"""Source names, nested so that merging two origins takes constant time."""
Basis: TypeAlias = Literal["declared", "inferred", "hint"]
"""Where a value's type comes from."""
Role: TypeAlias = Literal[
    "noise floor", "decides size", "exact product", "hybrid", "recurrence", "LSTM layer",
    "keeps NaN",
]  # fmt: skip
"""A purpose that a node's op does not show, and that later passes need to know.

An Add with the first role keeps a spectrum from exact zeros, and is dropped where a zero would do
no harm. A node with the second computes a size or an index in float64, and is never narrowed.
The third ends a product of integers that is taken a few bits at a time. The fourth marks a layer
that is to have a hybrid kernel, whatever the scheme.
The next two mark a recurrent layer that is to be quantised: as a loop, or as one fused kernel.
A Where with the last gives a reduction the NaN in its operand, and is dropped after a layer.
"""
_Item = TypeVar("_Item")


def source_names(origin: Origin) -> list[str]:
    """The distinct names in an origin, in order."""
    names: dict[str, None] = {}
    seen, pending = set(), [origin]
    while pending:
        part = pending.pop()
        if isinstance(part, str):
            names[part] = None
        elif id(part) not in seen:
            seen.add(id(part))
            pending.extend(reversed(part))
    return [name for name in names if name]


class Value(Arithmetic):
    """A tensor. Its properties raise UnknownType or NotConstant where the answer is not known."""

    __slots__ = ("basis", "elements", "name", "origin", "type")

    def __init__(
        self,
        type: TensorType = UNKNOWN,
        name: str = "",
        const: Constant | None = None,
        basis: Basis = "declared",
    ) -> None:
        self.type, self.name, self.basis = type, name, basis
        self.const: Constant | None = const
        self.elements: Array | None = None
        """For shape arithmetic: an object array of Dim, with None for each unknown element."""
        self.origin: Origin = name if const else ()
        """The source nodes that a constant was computed from."""

    @staticmethod
    def constant(
        data: Array | Constant, name: str = "", quantization: Quantization | None = None
    ) -> Value:
        """A constant value that holds the data without copying it."""
        const = data if isinstance(data, Constant) else Constant.of(data)
        return Value(TensorType.of(const.dtype, const.shape, quantization), name, const)

    def __repr__(self) -> str:
        return f"<Value {self.name!r}: {self.type}>"

    @property
    def _label(self) -> str:
        return repr(self.name) if self.name else "an operand"

    @property
    def dtype(self) -> str:
        """The element type's name, such as "float32"."""
        if self.type.dtype is None:
            raise UnknownType(f"the dtype of {self._label} is not known")
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        """The sizes, each a number or, in a dynamic shape, a symbol."""
        if self.type.shape is None:
            raise UnknownType(f"the shape of {self._label} is not known")
        return self.type.shape

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def is_static(self) -> bool:
        """Whether every size is a number. It never raises."""
        return self.type.shape is not None and is_static(self.type.shape)

    @property
    def static_shape(self) -> tuple[int, ...]:
        """The sizes, which must all be numbers."""
        return tuple(map(self.static_dim, range(self.rank)))

    def static_dim(self, axis: int) -> int:
        """The size on one axis, which must be a number."""
        if not isinstance(dim := self.shape[axis], int):
            raise UnknownType(f"the size on axis {axis} of {self._label} is not known")
        return dim

    @property
    def array(self) -> Array:
        """A constant's data, read-only. A lazy constant is computed anew on each access."""
        if self.const is None:
            raise NotConstant(f"{self._label} must be a constant")
        return self.const.numpy()

    @property
    def ints(self) -> list[int]:
        """A constant's elements as a flat list of integers."""
        return [int(element) for element in self._numbers().ravel().tolist()]

    @property
    def item(self) -> Any:
        """The only element of a constant, as a Python number."""
        if (array := self._numbers()).size != 1:
            raise InvalidModel(f"{self._label} is {self.type}, not a single number")
        return array.item()

    def _numbers(self) -> Array:
        if self.type.dtype == "string":
            raise InvalidModel(f"{self._label} holds text, not numbers")
        return self.array


class Rejection(NamedTuple):
    """Why a device does not take a node of the final graph."""

    reason: str
    """A clause, such as "Ethos-U has no CUMSUM"."""
    way_out: str = ""
    """A sentence that says what the user can do, if it is more than cutting the graph."""
    is_fatal: bool = False
    """Whether the conversion is refused. Otherwise the node runs on the CPU beside the device."""


class Node:
    """One use of an op. An absent optional input is None."""

    def __init__(
        self,
        op: Op,
        inputs: tuple[Any, ...],
        outputs: tuple[Value, ...],
        attrs: Mapping[str, Any] = EMPTY,
        regions: tuple[Graph, ...] = (),
        name: str = "",
        origin: Origin = (),
        declared: tuple[TensorType, ...] | None = None,
        lowered: tuple[Node, ...] | None = None,
        blocker: MocoError | None = None,
        note: str = "",
        role: Role | None = None,
        cpu_fallback: Rejection | None = None,
    ) -> None:
        self.op, self.outputs, self.attrs, self.regions = op, outputs, attrs, regions
        self.inputs = inputs
        """Each is a Value or None; the op says which may be None."""
        self.name, self.origin = name, origin or name
        self.declared = declared
        """The output types that the file states, once inference has replaced them in `outputs`."""
        self.lowered = lowered
        """The Canonical nodes that compute the same outputs, found by inference."""
        self.blocker = blocker
        """Why the node cannot be converted."""
        self.note = note
        """A text that tells users why the node is there. No pass reads it."""
        self.role = role
        """Like the note, it is inherited by the nodes that replace this one."""
        self.cpu_fallback = cpu_fallback
        """In a final graph for a GPU or an NPU, why the node runs on the CPU instead."""

    __slots__ = tuple(name for name in __init__.__annotations__ if name != "return")
    _fields = attrgetter(*__slots__)

    def replace(self, **changes: Any) -> Node:
        """A node that differs from this one in these fields. It shares the output values."""
        node = Node(*self._fields(self))
        for field, value in changes.items():
            setattr(node, field, value)
        return node

    def with_inputs(self, new: Mapping[Value, Value]) -> Node:
        """The node, reading the value that `new` has for each input. Gives this node if none."""
        if new.keys().isdisjoint(self.inputs):
            return self
        return self.replace(inputs=tuple([new.get(value, value) for value in self.inputs]))

    def map_regions(self, change: Callable[[Graph], Graph]) -> Node:
        """Applies `change` to each region. Gives this node if none changes."""
        if not self.regions or (regions := tuple(map(change, self.regions))) == self.regions:
            return self
        return self.replace(regions=regions)

    @property
    def output(self) -> Value:
        """The first output."""
        return self.outputs[0]

    @property
    def sources(self) -> list[str]:
        """The names of the source nodes that this node was made from."""
        return source_names(self.origin)

    def __repr__(self) -> str:
        return f"<Node {self.name!r}: {self.op}>"


class IoPerms(NamedTuple):
    """By name, how `io_layout=` has transposed inputs and outputs from the source's layout."""

    inputs: Mapping[str, tuple[int, ...]] = EMPTY
    outputs: Mapping[str, tuple[int, ...]] = EMPTY


class Calibration(NamedTuple):
    """What post-training quantisation found, for `damage` and `verify`. Tensors go by name."""

    samples: Sequence[list[Array]] = ()
    """The first few samples, each with an array for each input."""
    damage: Sequence[Any] | None = None
    """The rows of `Result.damage`, if there were samples. They may be measured only when read."""
    clipped_ranges: Mapping[str, tuple[float, float]] = EMPTY
    """The ranges of the tensors that are clipped on purpose."""
    channel_gains: Mapping[str, Array] = EMPTY
    """The factors by which cross-layer equalization has scaled each tensor's channels."""
    float_reasons: Mapping[str, str] | None = None
    """By node name, why the quantiser left a node in float. None if it quantised no activations."""


class Graph(Drawable):
    """Nodes in an order in which they can run: one signature of a model, or a region."""

    def __init__(
        self,
        inputs: Iterable[Value],
        nodes: Iterable[Node],
        outputs: Iterable[Value],
        output_names: Iterable[str] | None = None,
        *,
        name: str = "",
        dialect: str = "canonical",
        hints: Mapping[str, TensorType] = EMPTY,
        provenance: Provenance = Provenance(),
        state: Mapping[str, str] = EMPTY,
        first_state: Mapping[str, Array] = EMPTY,
        io_perms: IoPerms | None = None,
        calibration: Calibration = Calibration(),
        placeholder_sizes: Mapping[Dim, int] = EMPTY,
        opset: int | None = None,
    ) -> None:
        self.inputs, self.nodes, self.outputs = tuple(inputs), tuple(nodes), tuple(outputs)
        self.output_names = tuple(output_names or (value.name for value in self.outputs))
        self.name, self.dialect, self.hints = name, dialect, hints
        self.provenance, self.io_perms, self.calibration = provenance, io_perms, calibration
        self.state = state
        """For each input that is state, the name of the output that holds its next value."""
        self.first_state = first_state
        """For each input that is state, the array to feed on the first call."""
        self.placeholder_sizes = placeholder_sizes
        """What a TFLite file states for each dynamic size, so that the model can be allocated."""
        self.opset = opset
        """The ONNX opset that the graph was legalized for."""

    def replace(self, **changes: Any) -> Graph:
        """A graph that differs from this one in these keywords of the constructor."""
        return Graph(**self._fields() | changes)

    def with_provenance(self, **changes: Any) -> Graph:
        """A graph that differs from this one in these fields of its provenance."""
        return self.replace(provenance=self.provenance._replace(**changes))

    def map_nodes(self, change: Callable[[Node], Node]) -> Graph:
        """Applies `change` to every node, regions first. Gives this graph if nothing changes."""
        nodes = tuple([change(n.map_regions(lambda r: r.map_nodes(change))) for n in self.nodes])
        return self if nodes == self.nodes else self.replace(nodes=nodes)

    def map_regions(self, change: Callable[[Graph], Graph]) -> Graph:
        """Applies `change` to the regions of this graph's nodes. Gives it back if none changes."""
        nodes = tuple([node.map_regions(change) if node.regions else node for node in self.nodes])
        return self if nodes == self.nodes else self.replace(nodes=nodes)

    def _fields(self) -> dict[str, Any]:
        return {field: getattr(self, field) for field in _GRAPH_FIELDS}

    @property
    def metadata(self) -> dict[str, Mapping[str, Any]]:
        """What an application needs to call the graph: its "state" and "first_state"."""
        return {"state": self.state, "first_state": self.first_state}

    @property
    def interface(self) -> list[list[tuple[object, ...]]]:
        """The name, dtype and quantisation of each input and each output, in order."""
        sides = zip(self.input_names, self.inputs), zip(self.output_names, self.outputs)
        return [[(name, v.type.dtype, v.type.quantization) for name, v in side] for side in sides]

    def __deepcopy__(self, memo: dict[int, Any]) -> Graph:
        """The copy has its own nodes and values. It shares ops and the read-only weights."""
        memo.update({id(origin): origin for origin in _origins_inside_out(self)})
        return Graph(**deepcopy(self._fields(), memo))

    def __getstate__(self) -> tuple[list[Origin], dict[str, Any]]:
        """Lists the origins first, innermost first, so that pickle need not recurse into them."""
        return _origins_inside_out(self), self._fields()

    def __setstate__(self, state: tuple[list[Origin], dict[str, Any]]) -> None:
        vars(self).update(state[1])

    @property
    def input_names(self) -> tuple[str, ...]:
        """The names of the inputs, in order."""
        return tuple(value.name for value in self.inputs)

    @cached_property
    def ops(self) -> frozenset[Op]:
        """The ops in use, in regions too."""
        inner = [region.ops for node in self.nodes if node.regions for region in node.regions]
        return frozenset([node.op for node in self.nodes]).union(*inner)

    @cached_property
    def producers(self) -> dict[Value, Node]:
        """For each value that a node outside the regions gives, that node."""
        return {value: node for node in self.nodes for value in node.outputs}

    @cached_property
    def consumers(self) -> dict[Value, list[Node]]:
        """For each value that nodes read, those nodes, once for each operand."""
        consumers: dict[Value, list[Node]] = {}
        for node in self.nodes:
            for value in filter(None, node.inputs):
                consumers.setdefault(value, []).append(node)
        return consumers

    @cached_property
    def use_counts(self) -> Counter[Value]:
        """For each value, how many operands and graph outputs it is."""
        return Counter(chain(self.outputs, *[node.inputs for node in self.nodes]))

    @cached_property
    def constants(self) -> tuple[Value, ...]:
        """The constants that no node here produces, in order of first use."""
        used = dict.fromkeys(chain(*[node.inputs for node in self.nodes], self.outputs))
        defined = {*self.inputs, *self.producers}
        return tuple(value for value in used if value and value.const and value not in defined)

    @cached_property
    def values(self) -> dict[str, Value]:
        """The named values, outside regions."""
        named = {v.name: v for v in chain(self.constants, self.producers, self.inputs) if v.name}
        return dict(zip(self.output_names, self.outputs)) | named

    def value(self, name: str) -> Value:
        """The value of this name, where "x" and "x:0" are the same, or this node's first output."""
        for spelling in spellings(name):
            if spelling in self.values:
                return self.values[spelling]
        for node in self.nodes:
            if node.name == name and node.outputs:
                return node.output
        raise UsageError(f"There is no tensor named {name!r}.{suggestion(name, list(self.values))}")

    def walk(self) -> Iterator[Node]:
        """Yields every node, each followed by the nodes in its regions."""
        for node in self.nodes:
            yield node
            for region in node.regions:
                yield from region.walk()

    def pruned(self) -> Graph:
        """The graph without the nodes that no output depends on. Regions are left as they are."""
        nodes = needed(self.nodes, self.outputs)
        return self if len(nodes) == len(self.nodes) else self.replace(nodes=nodes)

    def annotate(self, hints: Mapping[str, TensorType]) -> Graph:
        """The graph with type annotations on the named values, which `moco_nb.infer` honours."""
        for name, hint in hints.items():
            if not isinstance(hint, TensorType):
                raise UsageError(f"The hint for {name!r} must be a moco_nb.TensorType.")
        resolved = {self.value(name).name: hint for name, hint in hints.items()}
        return self.replace(hints={**self.hints, **resolved})

    def __str__(self) -> str:
        from moco_nb.ir.text import graph_text

        return graph_text(self)


_GRAPH_FIELDS = [name for name in Graph.__init__.__annotations__ if name != "return"]


def _origins_inside_out(graph: Graph) -> list[Origin]:
    """The nested origins of the nodes and values outside regions, each after its own parts."""
    nodes = [part for node in graph.nodes for part in (node, *(node.lowered or ()))]
    values = chain(graph.outputs, *[(*node.inputs, *node.outputs) for node in nodes])
    pending = [(holder.origin, False) for holder in chain(nodes, values) if holder]
    seen, listed = set(), list[Origin]()
    while pending:
        origin, has_parts_listed = pending.pop()
        if has_parts_listed:
            listed.append(origin)
        elif isinstance(origin, tuple) and id(origin) not in seen:
            seen.add(id(origin))
            pending += [(origin, True), *[(part, False) for part in origin]]
    return listed


def needed(nodes: Sequence[Node], outputs: Iterable[Value]) -> list[Node]:
    """The nodes that the outputs depend on, in their order."""
    live, kept = set(outputs), []
    for node in reversed(nodes):
        if not live.isdisjoint(node.outputs):
            live.update(node.inputs)
            kept.append(node)
    return kept[::-1]


def reachable(
    roots: Iterable[_Item], neighbours: Callable[[_Item], Iterable[_Item]]
) -> dict[_Item, None]:
    """The roots and all that `neighbours` leads to from them, as an ordered set."""
    found, pending = dict[_Item, None](), list(roots)
    while pending:
        if (item := pending.pop()) not in found:
            found[item] = None
            pending += neighbours(item)
    return found
