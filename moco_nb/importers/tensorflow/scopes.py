"""Reads and validates the NodeDefs of a graph or function, but only those that are needed."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import Any

from moco_nb.canonical.lowerings.detection import DETECTION
from moco_nb.dialects.tf.lower.state import is_handle
from moco_nb.dialects.tf.lower.stubs import STUB
from moco_nb.errors import InvalidModel, Unsupported, suggestion
from moco_nb.formats.tensorflow.signatures import (
    MOST_OUTPUTS,
    Signature,
    attr_value,
    attributes_of,
    signature_of,
)
from moco_nb.formats.tensorflow.tensors import Payload
from moco_nb.importers import check_nesting
from moco_nb.importers.tensorflow import dataflow
from moco_nb.importers.tensorflow.dataflow import Body, Definition, Tensor, parse_tensor
from moco_nb.ir import TensorType
from moco_nb.ir.graph import reachable
from moco_nb.ir.types import UNKNOWN

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_BODY_ATTRS = {
    **dict.fromkeys(CALLS, ("f",)),
    **dict.fromkeys(("If", "StatelessIf"), ("then_branch", "else_branch")),
    **dict.fromkeys(("Case", "StatelessCase"), ("branches",)),
    **dict.fromkeys(("While", "StatelessWhile"), ("cond", "body")),
}
_LAST_WITHOUT_SCALAR_PLACEHOLDERS = 21
"""Up to this GraphDef version, a Placeholder's empty shape stands for an unknown one."""
MARKERS = ("_implements", "api_implements")
_FUSABLE = "tfl_fusable_op"
_LIBRARIES = ("addons:", "tftext:")
"""Prefixes of the ops that TFLite's converter replaces by rules of its own."""
_ONE_OF_A_KIND = ("Const", "VarHandleOp", "Placeholder")
_PASSING_ON = ("Identity", "IdentityN", "StopGradient", "Snapshot", "Cast", "Reshape")
_READING_SHAPES = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")


def _declared(dtype: str | None, argument: str = "") -> TensorType:
    """A variable, list or TensorArray becomes the tensor that it holds, whose type is inferred."""
    return UNKNOWN if dtype is None or is_handle(dtype, argument) else TensorType.of(dtype, None)


class Library:
    """A GraphDef's nodes, and its functions, each of which is read when it is first called."""

    def __init__(self, graph_def: Any, payload: Payload) -> None:
        self.protos = {proto.signature.name: proto for proto in graph_def.library.function}
        self.graph_def, self.payload = graph_def, payload
        self.headers: dict[tuple[bytes, int], tuple[Definition, dict[str, int]]] = {}
        """By `_likeness`, the header of a node that was read, and where its outputs start."""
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
        signature, scope = Signature(proto.signature), Scope(self, proto.node_def)
        parameters = [scope.feed((a.name, 0), _declared(a.dtype)) for a in signature.inputs]
        if any(output.name not in proto.ret for output in signature.outputs):
            raise InvalidModel(f"The function {name!r} does not return all its outputs.")
        results = [scope.tensor(proto.ret[output.name], name) for output in signature.outputs]
        effects = sorted(proto.control_ret.values())
        return scope.body(parameters, results, effects, name)


class Scope:
    """The symbol table of one graph or function. Nodes may come in any order."""

    def __init__(self, library: Library, protos: Iterable[Any] | None = None) -> None:
        """Without the `protos` of a function, it has the GraphDef's own nodes."""
        self.library = library
        self.protos: dict[str, Any] = {}
        for proto in library.graph_def.node if protos is None else protos:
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
        is_node = ":" not in text and text in self.protos and (text, 0) not in self._fed
        if is_node and self.header(text).types:  # This is by far the most usual case.
            return text, 0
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
        if len(header.types) <= index < MOST_OUTPUTS and signature_of(header.op) is None:
            header.types += [UNKNOWN] * (index + 1 - len(header.types))
        return index < len(header.types)

    def _require(self, name: str, user: str) -> None:
        if name not in self.protos:
            complaint = f"Node {user!r} has the input {name!r}, which is not in the graph."
            raise InvalidModel(complaint + suggestion(name, list(self.protos)))

    def header(self, name: str) -> Definition:
        """A node's op, attributes and output types, without its inputs."""
        if name not in self._headers:
            proto, known = self.protos[name], self.library.headers
            if (key := _likeness(proto)) in known:
                like, self._output_starts[name] = known[key]
                self._headers[name] = Definition(name, like.op, like.types, like.attrs)
                return self._headers[name]
            try:
                self._headers[name] = self._read_header(proto)
            except InvalidModel as error:
                raise InvalidModel(f"Node {name!r} ({proto.op}) is not valid: {error}.") from None
            if key:
                known[key] = self._headers[name], self._output_starts[name]
        return self._headers[name]

    def _read_header(self, proto: Any) -> Definition:
        name, op, library = proto.name, proto.op, self.library
        function = library.protos.get(op)
        signature = signature_of(op) if function is None else Signature(function.signature)
        self._output_starts[name] = starts = {}
        try:
            attrs = attributes_of(proto.attr, signature, library.payload)
        except Unsupported as reason:
            return Definition(name, "_Refused", [UNKNOWN], {"reason": str(reason)})
        if op == DETECTION and signature is None:
            return Definition(name, op, [UNKNOWN] * 4, {**attrs, "_tflite_op": op})
        if signature is None:
            return Definition(name, op, [UNKNOWN], attrs)
        signature.check(attrs, sum([text[:1] != "^" for text in proto.input]))
        types: list[TensorType] = []
        for output in signature.outputs:
            starts[output.name] = len(types)
            types += [_declared(dtype, output.name) for dtype in output.dtypes(attrs)]
        if op in ("Placeholder", "PlaceholderV2", "PlaceholderWithDefault"):
            is_old = library.graph_def.versions.producer <= _LAST_WITHOUT_SCALAR_PLACEHOLDERS
            is_shapeless = op == "Placeholder" and is_old and attrs["shape"] == ()
            types = [TensorType(attrs["dtype"], None if is_shapeless else attrs["shape"])]
        if function is not None:
            op, attrs = CALLS[0], {"f": op}
        return Definition(name, op, types, attrs)

    def _wire(self, name: str) -> Definition:
        """The node's whole definition: its header, its inputs and the functions that it calls."""
        header = self.header(name)
        # The list of types is shared, since an unknown op's grows.
        definition = Definition(name, header.op, header.types, header.attrs)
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
        arguments = len(definition.inputs) - definition.op.endswith(("If", "Case"))
        wanted = [(arguments, len(definition.types))] * len(names)
        if definition.op.endswith("While"):
            wanted[0] = arguments, 1
        if not names or wanted != [(len(b.parameters), len(b.results)) for b in definition.bodies]:
            raise InvalidModel(f"Node {definition.name!r} does not fit the functions it calls.")
        function, body = self.library.protos[names[0]], definition.bodies[0]
        if definition.op in CALLS and (stub := _stub_of(function, body, self.library.payload)):
            definition.op, definition.attrs = stub

    def body(
        self, parameters: list[Tensor], results: list[Tensor], effects: list[str], name: str = ""
    ) -> Body:
        """All that the results and the nodes named in `effects` need, with structured control."""
        for effect in effects:
            self._require(effect, name)
        fed = {definition.name: definition for definition in self._fed.values()}
        wire, roots = cache(self._wire), [*(node for node, _ in results), *effects]
        found = reachable(roots, lambda node: () if node in fed else wire(node).predecessors)
        definitions = fed | {node: wire(node) for node in self.protos if node in found}
        dataflow.structure(definitions)
        return Body(parameters, dataflow.ordered(definitions, roots, fed), results, name)


def _likeness(proto: Any) -> tuple[bytes, int] | None:
    """What nodes have in common if they differ only in names. Most of a model's nodes do.

    Constants are too seldom alike, and the outputs of an unknown op are found node by node.
    """
    if proto.op in _ONE_OF_A_KIND or signature_of(proto.op) is None:
        return None
    rest = type(proto)()
    rest.CopyFrom(proto)
    rest.name = ""
    rest.ClearField("input")
    return rest.SerializeToString(), len([text for text in proto.input if text[:1] != "^"])


def _stub_of(function: Any, body: Body, payload: Payload) -> tuple[str, dict[str, Any]] | None:
    """The op and attributes of a call of this FunctionDef, or None if its body is to be inlined.

    A function may be marked as implementing an op. Most compute it, but a stub leaves that to us.
    """
    marker = next((function.attr[key] for key in MARKERS if key in function.attr), None)
    if marker is None:
        return None
    name = marker.func.name or marker.s.decode(errors="replace")
    attrs = {key: attr_value(given, payload) for key, given in sorted(marker.func.attr.items())}
    is_fusable, is_from_library = attrs.pop(_FUSABLE, False), name.startswith(_LIBRARIES)
    if name == DETECTION:
        return DETECTION, {**attrs, "_tflite_op": name}
    if not _is_stub(body, is_replaced_by_tflite=is_fusable or is_from_library):
        return None
    custom = {"_tflite_op": name} if is_fusable and not is_from_library else {}
    return STUB, {**attrs, **custom, "_implements": name}


def _is_stub(body: Body, is_replaced_by_tflite: bool) -> bool:
    """Whether the body only stands in for an op, and does not compute it.

    Any body that ignores the values of all its arguments is a stub. One that TFLite would replace
    is also a stub if it only passes them on, or has no use at all for one of them.
    """
    arguments: set[Tensor] = set(body.parameters)
    used, is_computing = set(body.results), False
    for step in body.steps:
        used.update(step.inputs)
        if step.op in _PASSING_ON:
            data = enumerate(step.inputs[: len(step.types)])
            arguments.update((step.name, i) for i, tensor in data if tensor in arguments)
        elif step.op not in _READING_SHAPES and not arguments.isdisjoint(step.inputs):
            is_computing = True
    if is_replaced_by_tflite:
        return not is_computing or not used.issuperset(body.parameters)
    return bool(body.parameters) and not is_computing and arguments.isdisjoint(body.results)
