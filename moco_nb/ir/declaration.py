"""What a Canonical op declares: its operands, attributes, dtypes and traits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, Literal, NamedTuple, TypeAlias

from moco_nb.errors import InvalidCall, InvalidModel, Unsupported, suggestion
from moco_nb.ir.dtypes import OPAQUE


class Trait(Enum):
    """A property of an op that passes rely on. The value says what it means."""

    ELEMENTWISE = "Each result depends on one element of each operand, and operands broadcast."
    COMMUTATIVE = "Its two operands can be swapped."
    COMPARISON = "It compares two operands, and gives bool."
    MONOTONIC = "It is monotonic in each operand, between the turning points -1 and 0."
    CLAMP = "It limits its operand to a fixed range."
    ROUNDING = "It rounds to a whole number."
    WHOLE_DIVISION = "It gives a whole quotient or a remainder, so it has jumps."
    ORDERING = "It depends on which of its elements are larger."
    RESHAPE = "It keeps its first operand's elements, in their order."
    MOVES = "Each result is a copy of an element of its first operand, chosen by position."
    MERGES = "Each result is a copy of an element of one of several operands."
    REDUCTION = "It combines the elements along `axes`, which go away unless `keepdims` is set."
    WEIGHTED = "It is a layer with the operands x, weights (output channels first) and bias."
    SPATIAL = "It works on images, whose layout `channels_last` gives."
    DATA_DEPENDENT_SHAPE = "The shape of a result depends on the values of its data."
    RANDOM = "It gives new numbers on every call, so no two nodes of it are the same."

    __hash__ = object.__hash__  # Enum's own is written in Python, and shows in start-up time.


Kind: TypeAlias = Literal["any", "ordered", "number", "real", "float", "integer", "bits", "bool"]
"""A set of dtypes. "number" and "float" include the complex dtypes."""
_FLOATS, _INTEGERS = ("float", "bfloat", "complex"), ("int", "uint")
_KINDS: dict[str, tuple[tuple[str, ...], str]] = {
    "any": (("",), "anything"),
    "ordered": ((*_FLOATS, *_INTEGERS, "bool"), "a number or bool"),
    "number": (_FLOATS + _INTEGERS, "a number"),
    "real": (("float", "bfloat", *_INTEGERS), "a real number"),
    "float": (_FLOATS, "a float"),
    "integer": (_INTEGERS, "an integer"),
    "bits": ((*_INTEGERS, "bool"), "an integer or bool"),
    "bool": (("bool",), "bool"),
}
"""For each kind, how the names of its dtypes begin, and what a message calls it."""


class Parameter(NamedTuple):
    """One operand of an op."""

    name: str
    kind: str
    is_data: bool
    """The data operands of a node all have one dtype."""
    is_optional: bool


class Declaration:
    """An op's operands and attributes, from text such as this:

        Pad(x, pads: integer, fill?, *, mode: constant|reflect|symmetric)

    An operand with no kind of its own is data, of the op's `dtypes`. One with `?` may be None, and
    a last one with `*` stands for one or more, or with `?` any number. The attributes follow it or
    a lone `*`. A node has every attribute, and its `axis` is never negative.
    """

    def __init__(self, text: str, dtypes: Kind = "any") -> None:
        self.text, self.dtypes = text, dtypes
        self.name, _, listed = text.removesuffix(")").partition("(")
        parts = [part.partition(": ")[::2] for part in listed.split(", ")]
        end = next((i + 1 for i, (name, _) in enumerate(parts) if "*" in name), len(parts))
        self.operands = [
            Parameter(name.strip("*?"), kind or dtypes, not kind, "?" in name)
            for name, kind in parts[:end]
            if name != "*"
        ]
        self.is_variadic = len(self.operands) == end and "*" in listed
        self.attributes = dict(parts[end:]).keys()
        self._choices = [(name, choices.split("|")) for name, choices in parts[end:] if choices]

    def check(self, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> None:
        """Raises InvalidCall if a node has the wrong form, and InvalidModel for wrong types."""
        operands = self.operands
        if len(inputs) != len(operands):
            operands = self._repeated_operands(len(inputs))
        shared = None
        for value, (name, kind, is_data, is_optional) in zip(inputs, operands):
            if value is None and is_optional:
                continue
            try:
                dtype = value.type.dtype
            except AttributeError:
                given = "absent" if value is None else f"of type {type(value).__name__}"
                raise InvalidCall(f"{self.name}'s {name} is {given}, but must be a value") from None
            if dtype is None or (is_data and dtype == shared):
                continue
            if not dtype.startswith(_KINDS[kind][0]):
                # Frameworks allow more ops on these than we do, so such a model is not invalid.
                error = Unsupported if dtype in OPAQUE or "complex" in dtype else InvalidModel
                raise error(f"{self.name}'s {name} is {dtype}, but must be {_KINDS[kind][1]}")
            if is_data and shared:
                raise InvalidModel(f"its operands are {shared} and {dtype}, but must be alike")
            shared = dtype if is_data else shared
        if attrs or self.attributes:
            self._check_attributes(attrs, inputs[0].type.shape)

    def _repeated_operands(self, count: int) -> list[Parameter]:
        operands = self.operands
        fewest = len(operands) - (self.is_variadic and operands[-1].is_optional)
        if self.is_variadic and count >= fewest:
            return operands + operands[-1:] * (count - len(operands))
        wanted = f"{'at least ' * self.is_variadic}{fewest} operand{'s' * (fewest > 1)}"
        names = ", ".join(p.name + " or None" * p.is_optional for p in operands)
        raise InvalidCall(f"{self.name} takes {wanted} ({names}), but has {count}")

    def _check_attributes(self, attrs: Mapping[str, Any], shape: Sequence[object] | None) -> None:
        if attrs.keys() != self.attributes:
            for name in attrs.keys() - self.attributes:
                nearest = suggestion(name, list(self.attributes))
                raise InvalidCall(f"{self.name} has no attribute {name!r}.{nearest}")
            missing = ", ".join(name for name in self.attributes if name not in attrs)
            raise InvalidCall(f"{self.name} needs a value for {missing}")
        for name, choices in self._choices:
            if attrs[name] not in choices:
                listed = ", ".join(choices)
                raise InvalidModel(f"its {name} is {attrs[name]!r}, not one of {listed}")
        if "axis" in attrs and shape is not None and not 0 <= attrs["axis"] < len(shape):
            raise InvalidModel(f"axis {attrs['axis']} does not exist at rank {len(shape)}")

    def data_dtype(self, *inputs: Any, **attrs: Any) -> Any:
        """The dtype of a node's data operands, or None if none of theirs is known."""
        for value, (_, _, is_data, _) in zip(inputs, self.operands):
            if is_data and value and (dtype := value.type.dtype):
                return dtype
        return None
