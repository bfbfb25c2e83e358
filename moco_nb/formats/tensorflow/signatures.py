"""What each TensorFlow op takes and gives, and its attributes as plain Python."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from moco_nb.errors import InvalidModel
from moco_nb.formats.tensorflow import SCHEMA
from moco_nb.formats.tensorflow.tensors import Payload, constant_of, dtype_of, shape_of

MOST_OUTPUTS = 2**16
_KINDS = {"s": "string", "i": "int", "f": "float", "b": "bool"}
"""The kind of attribute in each field of an AttrValue, where the two are not named alike."""
_DECODERS: dict[str, Callable[[Any], Any]] = {
    "s": lambda text: text.decode(errors="surrogateescape"),
    "type": dtype_of,
    "shape": shape_of,
    "func": lambda function: function.name,
}


def attr_value(proto: Any, payload: Payload, wanted: str | None = None) -> Any:
    """An AttrValue in plain Python. `wanted` is its declared kind, such as "list(int)"."""
    field = proto.WhichOneof("value")
    if field not in ("list", None):
        kind, value = _KINDS.get(field, field), _element(field, getattr(proto, field), payload)
    elif filled := proto.list.ListFields():
        field, elements = filled[0][0].name, filled[0][1]
        kind = f"list({_KINDS.get(field, field)})"
        value = tuple([_element(field, element, payload) for element in elements])
    else:
        kind, value = "list", ()  # An empty list suits every kind of list.
    if wanted and not wanted.startswith(kind):
        raise InvalidModel(f"it must be of the kind {wanted}")
    return value


def _element(field: str, proto: Any, payload: Payload) -> Any:
    if field == "tensor":
        return constant_of(proto, payload)
    return _DECODERS[field](proto) if field in _DECODERS else proto


class Argument(NamedTuple):
    """An input or output, which may be a list of tensors."""

    name: str
    dtype: str | None
    dtype_attr: str
    count_attr: str
    dtypes_attr: str

    def dtypes(self, attrs: Mapping[str, Any]) -> list[str | None]:
        """The dtype of each tensor that it stands for in a node with these attributes."""
        if self.dtypes_attr:
            return list(attrs.get(self.dtypes_attr, ()))
        count = attrs.get(self.count_attr, 1)
        if not isinstance(count, int) or not 0 <= count <= MOST_OUTPUTS:
            raise InvalidModel(f"its attribute {self.count_attr} is {count}")
        return [self.dtype or attrs.get(self.dtype_attr)] * count


def _arguments(protos: Iterable[Any]) -> list[Argument]:
    return [
        Argument(p.name, dtype_of(p.type), p.type_attr, p.number_attr, p.type_list_attr)
        for p in protos
    ]


class Signature:
    """The inputs, outputs and attributes that the OpDef of an op or a function declares."""

    def __init__(self, proto: Any) -> None:
        self.inputs, self.outputs = _arguments(proto.input_arg), _arguments(proto.output_arg)
        self.kinds: dict[str, str] = {attr.name: attr.type for attr in proto.attr}
        self.defaults, self.choices = (
            {a.name: attr_value(getattr(a, field), bytes) for a in proto.attr if a.HasField(field)}
            for field in ("default_value", "allowed_values")
        )
        # Graphs written by hand leave out the dtypes that their inputs imply.
        implied = {argument.dtype_attr for argument in self.inputs}
        self.required = self.kinds.keys() - implied

    def check(self, attrs: Mapping[str, Any], input_count: int) -> None:
        """Raises InvalidModel if a node with these attributes and inputs breaks the declaration."""
        if missing := self.required - attrs.keys():
            raise InvalidModel(f"it lacks the attribute {min(missing)}")
        for name, choices in self.choices.items():
            if self.kinds[name] == "string" and attrs[name] not in choices:
                listed = ", ".join(map(str, choices))
                raise InvalidModel(f"its {name} is {attrs[name]!r}, not one of {listed}")
        wanted = sum([len(argument.dtypes(attrs)) for argument in self.inputs])
        if input_count != wanted:
            names = ", ".join(argument.name for argument in self.inputs)
            noun = "input" if wanted == 1 else "inputs"
            raise InvalidModel(f"it takes {wanted} {noun} ({names}) but has {input_count}")


@cache
def _op_defs() -> Any:
    """They are sorted by name."""
    return SCHEMA.parse("OpList", Path(__file__).with_name("ops.binpb").read_bytes()).op


@cache
def signature_of(op: str) -> Signature | None:
    """The op's declaration, or None if TensorFlow has no such op."""
    at = bisect_left(protos := _op_defs(), op, key=attrgetter("name"))
    return Signature(protos[at]) if at < len(protos) and protos[at].name == op else None


def attributes_of(
    protos: Mapping[str, Any], signature: Signature | None, payload: Payload
) -> dict[str, Any]:
    """A NodeDef's public attributes, with the defaults of those that it leaves out."""
    attrs, kinds = (dict(signature.defaults), signature.kinds) if signature else ({}, {})
    for key in sorted(protos):
        if key[:1] != "_":
            try:
                attrs[key] = attr_value(protos[key], payload, kinds.get(key))
            except InvalidModel as error:
                raise InvalidModel(f"its attribute {key} is wrong, as {error}") from None
    return attrs
