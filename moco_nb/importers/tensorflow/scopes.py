"""Reads and validates the NodeDefs of a graph or function, but only those that are needed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from moco_nb.dialects.tf.lower.state import is_handle
from moco_nb.dialects.tf.lower.stubs import DETECTION
from moco_nb.errors import InvalidModel, Unsupported, suggestion
from moco_nb.formats.tensorflow.signatures import MOST_OUTPUTS, Signature, attr_value, signature_of
from moco_nb.formats.tensorflow.tensors import Payload
from moco_nb.importers.tensorflow.dataflow import structure
from moco_nb.importers.tensorflow.definitions import (
    Body,
    Definition,
    Tensor,
    check_nesting,
    ordered,
    parse_tensor,
)
from moco_nb.importers.tensorflow.markers import stub_of
from moco_nb.ir import TensorType
from moco_nb.ir.types import UNKNOWN

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_BODY_ATTRS = {
    **dict.fromkeys(CALLS, ("f",)),
    **dict.fromkeys(("If", "StatelessIf"), ("then_branch", "else_branch")),
    **dict.fromkeys(("Case", "StatelessCase"), ("branches",)),
    **dict.fromkeys(("While", "StatelessWhile"), ("cond", "body")),
}
_LAST_VERSION_WITHOUT_SCALAR_PLACEHOLDERS = 21


def _declared(dtype: str | None, argument: str = "") -> TensorType:
    """A variable, list or TensorArray becomes the tensor that it holds, whose type is inferred."""
    return UNKNOWN if dtype is None or is_handle(dtype, argument) else TensorType.of(dtype, None)


class Library:
    """A GraphDef's functions, each read when it is first called."""

    def __init__(self, graph_def: Any, payload: Payload) -> None:
        self.protos = {proto.signature.name: proto for proto in graph_def.library.function}
        self.payload, self.producer = payload, graph_def.versions.producer
        self._bodies: dict[str, Body] = {}
        self._reading: list[str] = []

    def body(self, name: str) -> Body:
        """The function of this name."""
        if name not in self._bodies:
            if name not in self.protos:
                raise InvalidModel(f"The model calls the function {name!r}, which it lacks.")
            if name in self._reading:
                raise Unsupported(f"the function {name!r} calls itself")
            self._reading.append(name)
            check_nesting(len(self._reading))
            try:
                self._bodies[name] = self._read(name, self.protos[name])
            finally:
                self._reading.pop()
        return self._bodies[name]

    def _read(self, name: str, proto: Any) -> Body:
        signature, scope = Signature(proto.signature), Scope(proto.node_def, self)
        parameters = [scope.feed((a.name, 0), _declared(a.dtype)) for a in signature.inputs]
        if any(output.name not in proto.ret for output in signature.outputs):
            raise InvalidModel(f"The function {name!r} does not return all its outputs.")
        results = [scope.tensor(proto.ret[output.name], name) for output in signature.outputs]
        effects = sorted(proto.control_ret.values())
        return scope.body(parameters, results, effects, name)


class Scope:
    """The symbol table of one graph or function. Nodes may come in any order."""

    def __init__(self, protos: Iterable[Any], library: Library) -> None:
        self.library = library
        self.protos: dict[str, Any] = {}
        for proto in protos:
            if self.protos.setdefault(proto.name, proto) is not proto:
                raise InvalidModel(f"Two nodes are named {proto.name!r}.")
        self._headers: dict[str, Definition] = {}
        self._output_starts: dict[str, dict[str, int]] = {}
        self._fed: dict[Tensor, Definition] = {}

    def feed(self, tensor: Tensor, type_: TensorType) -> Tensor:
        """Makes the tensor a parameter, so that what computes it is not needed."""
        name = "{}:{}".format(*tensor)
        self._fed[tensor] = Definition(name, "Placeholder", [type_])
        return name, 0

    def tensor(self, text: str, user: str) -> Tensor:
        """Resolves "node", "node:1" or, as functions have it, "node:output:1"."""
        name, index = parse_tensor(text)
        argument = ""
        if name not in self.protos and ":" in name:
            name, _, argument = name.rpartition(":")
        if (name, index) not in self._fed or argument:
            self._require(name, user)
            self.header(name)
        if argument:
            starts = self._output_starts[name]
            if argument not in starts and signature_of(self.protos[name].op):
                raise InvalidModel(f"Node {user!r} reads {text!r}, which is not an output.")
            index += starts.setdefault(argument, len(starts))
        if fed := self._fed.get((name, index)):
            return fed.name, 0
        if not self.has_output(name, index):
            raise InvalidModel(f"Node {user!r} reads {text!r}, but {name!r} has no such output.")
        return name, index

    def has_output(self, name: str, index: int) -> bool:
        """An unknown op has whichever outputs are asked of it."""
        header = self.header(name)
        if index >= len(header.types) and index < MOST_OUTPUTS and self._is_unknown(header):
            header.types += [UNKNOWN] * (index + 1 - len(header.types))
        return index < len(header.types)

    def _is_unknown(self, header: Definition) -> bool:
        return signature_of(header.op) is None and header.op not in self.library.protos

    def _require(self, name: str, user: str) -> None:
        if name not in self.protos:
            raise InvalidModel(
                f"Node {user!r} has the input {name!r}, which is not in the graph."
                + suggestion(name, list(self.protos))
            )

    def header(self, name: str) -> Definition:
        """A node's op, attributes and output types, without its inputs."""
        if name not in self._headers:
            proto = self.protos[name]
            try:
                self._headers[name] = self._read_header(proto)
            except InvalidModel as error:
                raise InvalidModel(f"Node {name!r} ({proto.op}) is not valid: {error}.") from None
        return self._headers[name]

    def _read_header(self, proto: Any) -> Definition:
        name, op, library = proto.name, proto.op, self.library
        function = library.protos.get(op)
        signature = signature_of(op) if function is None else Signature(function.signature)
        self._output_starts[name] = starts = {}
        try:
            attrs = self._attrs(proto.attr, signature)
        except Unsupported as reason:
            return Definition(name, "_Refused", [UNKNOWN], attrs={"reason": str(reason)})
        if op == DETECTION and signature is None:
            return Definition(name, op, [UNKNOWN] * 4, attrs={**attrs, "_tflite_op": op})
        if signature is None:
            return Definition(name, op, [UNKNOWN], attrs=attrs)
        signature.check(attrs, sum([text[:1] != "^" for text in proto.input]))
        types: list[TensorType] = []
        for output in signature.outputs:
            starts[output.name] = len(types)
            types += [_declared(dtype, output.name) for dtype in output.dtypes(attrs)]
        if op in ("Placeholder", "PlaceholderV2", "PlaceholderWithDefault"):
            is_old = library.producer <= _LAST_VERSION_WITHOUT_SCALAR_PLACEHOLDERS
            is_shapeless = op == "Placeholder" and is_old and attrs["shape"] == ()
            types = [TensorType(attrs["dtype"], None if is_shapeless else attrs["shape"])]
        if function is not None:
            op, attrs = CALLS[0], {"f": op}
        return Definition(name, op, types, attrs=attrs)

    def _attrs(self, protos: Mapping[str, Any], signature: Signature | None) -> dict[str, Any]:
        attrs, kinds = (dict(signature.defaults), signature.kinds) if signature else ({}, {})
        for key in sorted(protos):
            if key[:1] != "_":
                try:
                    attrs[key] = attr_value(protos[key], self.library.payload, kinds.get(key))
                except InvalidModel as error:
                    raise InvalidModel(f"its attribute {key} is wrong, as {error}") from None
        return attrs

    def _wire(self, name: str) -> Definition:
        """The node's whole definition: its header, its inputs and the functions that it calls."""
        header = self.header(name)
        definition = Definition(name, header.op, (), attrs=header.attrs)
        definition.types = header.types  # The list is shared, since an unknown op's grows.
        for text in self.protos[name].input:
            if text[:1] != "^":
                definition.inputs.append(self.tensor(text, name))
            elif fed := self._fed.get((text[1:], 0)):
                definition.controls.append(fed.name)
            else:
                self._require(text[1:], name)
                definition.controls.append(text[1:])
        if header.op in _BODY_ATTRS:
            self._attach_bodies(definition)
        return definition

    def _attach_bodies(self, definition: Definition) -> None:
        called = [definition.attrs[key] for key in _BODY_ATTRS[definition.op]]
        names = called[0] if isinstance(called[0], tuple) else called
        try:
            definition.bodies = [self.library.body(name) for name in names]
        except Unsupported as reason:
            definition.op, definition.attrs = "_Refused", {"reason": str(reason)}
            return
        is_loop = definition.op.endswith("While")
        arguments = len(definition.inputs) - definition.op.endswith(("If", "Case"))
        wanted = [(arguments, len(definition.types))] * len(names)
        if is_loop:
            wanted[0] = arguments, 1
        if not names or wanted != [(len(b.parameters), len(b.results)) for b in definition.bodies]:
            raise InvalidModel(f"Node {definition.name!r} does not fit the functions it calls.")
        function, body = self.library.protos[names[0]], definition.bodies[0]
        if definition.op in CALLS and (stub := stub_of(function, body, self.library.payload)):
            definition.op, definition.attrs = stub

    def body(
        self,
        parameters: list[Tensor],
        results: list[Tensor],
        effects: list[str],
        function: str = "",
    ) -> Body:
        """All that the results and the nodes named in `effects` need, with structured control."""
        for name in effects:
            self._require(name, function)
        fed = {definition.name: definition for definition in self._fed.values()}
        found, roots = dict(fed), [*(name for name, _ in results), *effects]
        pending = list(roots)
        while pending:
            if (name := pending.pop()) not in found:
                found[name] = self._wire(name)
                pending += found[name].predecessors
        definitions = fed | {name: found[name] for name in self.protos if name in found}
        structure(definitions)
        return Body(parameters, ordered(definitions, roots, fed), results, function)
