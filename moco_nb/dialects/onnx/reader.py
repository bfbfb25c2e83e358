"""Turns ONNX's messages into untyped graphs, for models and for the bodies of composite ops."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from moco_nb import limits
from moco_nb.dialects.onnx.dialect import onnx
from moco_nb.errors import InvalidModel, LimitExceeded, Unsupported
from moco_nb.formats.onnx import ATTRIBUTE_TYPES, DTYPES
from moco_nb.formats.onnx.tensors import Tensors
from moco_nb.ir import Constant, Graph, Node, TensorType, Value, dims
from moco_nb.ir.empty import EMPTY
from moco_nb.ir.names import UniqueNames
from moco_nb.ir.order import in_order
from moco_nb.ir.types import UNKNOWN

_FLOAT, _INT, _STRING, _TENSOR, _GRAPH, _FLOATS, _INTS, _STRINGS, _TENSORS = range(1, 10)
_SPARSE_TENSOR, _TYPE = 11, 13
_RESERVED_ATTRS = ("captures", "only_branch", "op_name", "output_types", "regions")
# Exporters write these labels for sizes that need not be equal.
_NOT_NAMES = frozenset({"", "?", "*", "-1", "none", "null", "unk", "unknown", "dynamic"})
_KNOWN_DOMAINS = ("", "ai.onnx.ml", "com.microsoft")
_GEOMETRY = ("dilations", "kernel_shape", "output_padding", "output_shape", "pads", "strides")
_LARGEST_SIZE = 2**31 - 2
_CONSTANT_DTYPES = {"value_float": "float32", "value_int": "int64", "value_string": "object"}


def text(field: str | bytes) -> str:
    """A string field as text. Protobuf gives bytes for one that is not UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="backslashreplace")


def opsets_of(proto: Any) -> dict[str, int]:
    """The opset version of each domain that a model or a function imports."""
    return {_domain(entry.domain): entry.version for entry in proto.opset_import}


def _domain(name: str) -> str:
    return "" if name in ("", "ai.onnx") else text(name)


def _tensor_type(proto: Any, labels: set[str] | None = None) -> TensorType:
    """Reads a TypeProto. `labels` are the names of the dynamic sizes so far, if they are known.

    Runtimes do not check that sizes with one label are equal, and exporters reuse labels freely.
    So a later use of a label is a size of its own, which only looks like the first.
    """
    kind = proto.WhichOneof("value")
    if kind != "tensor_type":
        return TensorType.of("variant", None) if kind else UNKNOWN
    tensor = proto.tensor_type
    shape = None
    if tensor.HasField("shape"):
        sizes = list(map(_dim, tensor.shape.dim[: limits.RANK + 1]))
        # One label for several axes of one shape is a placeholder, and not worth showing.
        sizes = [None if isinstance(n, str) and n in sizes[:i] else n for i, n in enumerate(sizes)]
        shape = [
            dims.unknown(n) if isinstance(n, str) and (labels is None or n in labels) else n
            for n in sizes
        ]
        if labels is not None:
            labels.update(n for n in sizes if isinstance(n, str))
    return TensorType.of(DTYPES.get(tensor.elem_type), TensorType(None, shape).shape)


def _dim(dim: Any) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if 0 <= dim.dim_value <= _LARGEST_SIZE else None
    name = text(dim.dim_param)
    return None if name.lower() in _NOT_NAMES else name


class _Frame(NamedTuple):
    """What the nodes of the model, or of one call of a function, share."""

    opsets: Mapping[str, int]
    attrs: Mapping[str, Any] = EMPTY
    prefix: str | None = ""
    """Put before every name. None leaves nodes and values without names."""
    depth: int = 0

    def label(self, name: str | bytes) -> str:
        return "" if self.prefix is None or not name else self.prefix + text(name)

    def deeper(self) -> _Frame:
        if self.depth >= limits.NESTING:
            raise LimitExceeded(f"Subgraphs and calls are nested more than {limits.NESTING} deep.")
        return self._replace(depth=self.depth + 1)


class _Scope:
    """The tensors of one graph by name. A tensor from an outer graph becomes an extra input."""

    def __init__(self, outer: _Scope | None = None, infos: Iterable[Any] = ()) -> None:
        self.outer = outer
        self.infos = {info.name: info.type for info in infos}
        self.values: dict[str, Value | None] = {"": None}
        self.captured: dict[Value, Value] = {}

    def define(self, name: str, value: Value) -> Value:
        if name and self.values.setdefault(name, value) is not value:
            raise InvalidModel(f"the tensor {name!r} is defined twice")
        return value

    def find(self, name: str, user: str) -> Value | None:
        if name in self.values:
            return self.values[name]
        if self.outer is None:
            raise InvalidModel(f"{user} needs the tensor {name!r}, which nothing defines")
        outer = self.outer.find(name, user)
        if outer and outer not in self.captured:
            self.captured[outer] = Value(outer.type, outer.name)
        return outer and self.captured[outer]

    def results(self, names: Iterable[str]) -> list[Value]:
        values = [self.find(name, "an output") for name in names]
        if None in values:
            raise InvalidModel("an output has no name")
        return list(filter(None, values))


class Reader:
    """Reads graphs, inlining local functions and turning Constant nodes into plain constants.

    The types that a file declares for inner tensors and outputs are often stale, and runtimes
    ignore them. So they are kept only where nothing else can tell: after an op that has no
    lowering, and on the tensors in `cuts`.
    """

    def __init__(
        self, tensors: Tensors, functions: Iterable[Any] = (), cuts: Collection[str] = ()
    ) -> None:
        self._tensors, self._cuts = tensors, cuts
        self._functions = {(_domain(f.domain), f.name, f.overload): f for f in functions}
        self._sizes: dict[int, int] = {}
        self._node_names = UniqueNames()

    def model(self, proto: Any, opsets: Mapping[str, int]) -> Graph:
        """Reads a model's main graph."""
        frame = _Frame(opsets)
        size = self._size(proto.node, frame) if self._functions else len(proto.node)
        if size > limits.NODES:
            raise LimitExceeded(f"The model has {size:,} nodes; the limit is {limits.NODES:,}.")
        return self._graph(proto, frame, None)[0]

    def body(
        self, function: Any, given: Sequence[bool], count: int, attrs: Mapping[str, Any]
    ) -> Graph:
        """Reads a function as a graph without names, whose inputs are the arguments given."""
        arguments = [Value() if is_given else None for is_given in given]
        outputs = [Value() for _ in range(count)]
        nodes = self._call(function, arguments, outputs, _Frame({}, attrs, None))
        return Graph(filter(None, arguments), nodes, outputs, dialect="onnx")

    def _callee(self, node: Any) -> Any:
        return self._functions.get((_domain(node.domain), node.op_type, node.overload))

    def _size(self, nodes: Any, frame: _Frame) -> int:
        """How many nodes inlining would give, found without doing it."""
        size = len(nodes)
        for node in nodes:
            if (function := self._callee(node)) is not None:
                if id(function) not in self._sizes:
                    self._sizes[id(function)] = self._size(function.node, frame.deeper())
                size += self._sizes[id(function)]
            for attr in node.attribute:
                if attr.type == _GRAPH:
                    size += self._size(attr.g.node, frame.deeper())
        return size

    def _graph(self, proto: Any, frame: _Frame, outer: _Scope | None) -> tuple[Graph, _Scope]:
        scope = _Scope(outer, [*proto.value_info, *proto.output])
        weights: dict[str, Any] = {t.name: self._tensors.constant(t) for t in proto.initializer}
        weights |= {t.values.name: self._tensors.sparse(t) for t in proto.sparse_initializer}
        for name, data in weights.items():
            scope.define(name, Value.constant(data, frame.label(name)))
        labels = None if outer else set[str]()
        inputs = [
            scope.define(info.name, Value(_tensor_type(info.type, labels), frame.label(info.name)))
            for info in proto.input
            if info.name not in weights
        ]
        nodes = in_order(self._nodes(proto.node, frame, scope, {}))
        outputs = scope.results(info.name for info in proto.output)
        return Graph(inputs, nodes, outputs, name=text(proto.name), dialect="onnx"), scope

    def _nodes(
        self, protos: Any, frame: _Frame, scope: _Scope, results: dict[str, Value]
    ) -> list[Node]:
        """Defines every output before it looks up any input, so the order of nodes is free.

        `results` has values to use for outputs of these names; those used are taken out.
        """
        pending = []
        for proto in protos:
            domain, op_type, names = _domain(proto.domain), text(proto.op_type), list(proto.output)
            while names and not names[-1]:
                names.pop()
            if not names:
                continue
            attrs = self._attrs(proto.attribute, frame)
            if op_type == "Constant" and not domain:
                data = _constant(names[0], attrs)
                scope.define(names[0], Value.constant(data, frame.label(names[0])))
                continue
            op = onnx[f"{domain}.{op_type}" if domain else op_type]
            function = self._callee(proto) if self._functions else None
            if op.lowering and function is None and domain in _KNOWN_DOMAINS:
                _check_attributes(proto)
            outputs = []
            for name in names:
                value = results.pop(name, None) or Value(UNKNOWN, frame.label(name))
                is_opaque = op.lowering is None and function is None
                if (is_opaque or value.name in self._cuts) and name in scope.infos:
                    value.type = _tensor_type(scope.infos[name])
                outputs.append(scope.define(name, value))
            if "opset" in attrs:
                attrs["own_opset"] = attrs["opset"]
            attrs["opset"] = frame.opsets.get(domain, 1)
            pending.append((proto, op, attrs, function, outputs))

        nodes = []
        for proto, op, attrs, function, outputs in pending:
            name = frame.label(proto.name) or next((v.name for v in outputs if v.name), "")
            name = name and self._node_names.claim(name)
            user = f"node {name!r}"
            inputs = [scope.find(tensor, user) for tensor in proto.input]
            while inputs and inputs[-1] is None:
                inputs.pop()
            subgraphs = {a.name: a.g for a in proto.attribute if a.type == _GRAPH}
            if function is not None:
                if subgraphs:
                    raise Unsupported(f"The {user} passes a subgraph to a local function.")
                inner = frame.deeper()._replace(attrs=attrs, prefix=f"{name}/")
                nodes += self._call(function, inputs, outputs, inner)
                continue
            regions: tuple[Graph, ...] = ()
            if subgraphs:
                regions, captures = self._regions(subgraphs, frame.deeper(), scope)
                inputs += captures
                attrs["captures"] = len(captures)
            nodes.append(Node(op, tuple(inputs), tuple(outputs), attrs, regions, name))
        return nodes

    def _regions(
        self, subgraphs: dict[str, Any], frame: _Frame, outer: _Scope
    ) -> tuple[tuple[Graph, ...], list[Value]]:
        """Reads a node's subgraphs, and gives them all the same captured values as extra inputs."""
        order = sorted(subgraphs, key=lambda name: name != "then_branch")
        read = [self._graph(subgraphs[name], frame, outer) for name in order]
        captures = list({value: None for _, scope in read for value in scope.captured})
        regions = []
        for graph, scope in read:
            extra = [scope.captured.get(v) or Value(v.type, v.name) for v in captures]
            regions.append(graph.replace(inputs=[*graph.inputs, *extra]))
        return tuple(regions), captures

    def _call(
        self, function: Any, arguments: list[Value | None], outputs: list[Value], frame: _Frame
    ) -> list[Node]:
        """Inlines a function, whose results become the values `outputs`."""
        if len(arguments) > len(function.input) or len(outputs) > len(function.output):
            raise InvalidModel(f"a call of {function.name!r} has too many inputs or outputs")
        frame = frame._replace(
            opsets={**frame.opsets, **opsets_of(function)},
            attrs={**self._attrs(function.attribute_proto, frame), **frame.attrs},
        )
        scope = _Scope(None, function.value_info)
        scope.values |= dict.fromkeys(function.input) | dict(zip(function.input, arguments))
        nodes = self._nodes(function.node, frame, scope, dict(zip(function.output, outputs)))
        for result, value in zip(scope.results(function.output[: len(outputs)]), outputs):
            if result is not value:
                nodes.append(Node(onnx["Identity"], (result,), (value,), name=value.name))
        return nodes

    def _attrs(self, protos: Any, frame: _Frame) -> dict[str, Any]:
        attrs = {}
        for attr in protos:
            reference = attr.ref_attr_name
            value = frame.attrs.get(reference) if reference else self.attribute(attr)
            if value is not None and attr.name not in _RESERVED_ATTRS:
                attrs[text(attr.name)] = value
        return attrs

    def attribute(self, attr: Any) -> Any:
        """An attribute's value in plain Python, or None for a subgraph."""
        kind = attr.type
        if kind in (_INT, _FLOAT):
            return attr.i if kind == _INT else attr.f
        if kind in (_INTS, _FLOATS):
            return tuple(attr.ints if kind == _INTS else attr.floats)
        if kind in (_STRING, _STRINGS):
            return text(attr.s) if kind == _STRING else tuple(map(text, attr.strings))
        if kind == _TENSOR:
            return self._tensors.dense(attr.t)
        if kind == _TENSORS:
            return tuple(map(self._tensors.dense, attr.tensors))
        if kind == _SPARSE_TENSOR:
            return self._tensors.sparse(attr.sparse_tensor)
        if not kind:
            raise InvalidModel(f"the attribute {attr.name!r} has no type")
        return _tensor_type(attr.tp) if kind == _TYPE else None


def _check_attributes(node: Any) -> None:
    """Refuses attributes of a type that no standard op gives them, and absurd window sizes."""
    for attr in node.attribute:
        is_mistyped = attr.type not in ATTRIBUTE_TYPES.get(attr.name, (attr.type,))
        is_huge = attr.name in _GEOMETRY and any(abs(n) > _LARGEST_SIZE for n in attr.ints)
        if is_mistyped or is_huge:
            where = f"{node.op_type} node {node.name or node.output[0]!r}"
            raise InvalidModel(f"the attribute {attr.name!r} of the {where} is not valid")


def _constant(name: str, attrs: dict[str, Any]) -> Any:
    for key, value in attrs.items():
        if isinstance(value, np.ndarray | Constant):
            return value
        if dtype := _CONSTANT_DTYPES.get(key.removesuffix("s")):
            try:
                return np.array(value, dtype)
            except (ValueError, TypeError, OverflowError):
                break
    raise InvalidModel(f"the Constant {name!r} has no valid value")
