"""The operands and attributes that several families of ops share."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from moco_nb.canonical import Builder, require
from moco_nb.errors import Unsupported
from moco_nb.formats.onnx import DTYPES
from moco_nb.ir import Value


def dtype_of(code: int) -> str:
    """The dtype that ONNX gives this number."""
    require(code in DTYPES, f"{code} is not an element type")
    return DTYPES[code]


def one_of(name: str, given: str, *choices: str) -> None:
    """Checks an attribute that names a choice."""
    require(given in choices, f"its {name} is {given!r}, not one of {', '.join(choices)}")


def unless_empty(x: Value | None) -> Value | None:
    """Treats an empty tensor as absent, which is what older exporters mean by it."""
    return None if x is None or x.type.size == 0 else x


def optional(b: Builder, inputs: Sequence[Any], *defaults: Any, dtype: str = "int64") -> list[Any]:
    """Reads a node's optional inputs, for each of which there is a default.

    A default is None, or a constant's data: often the attribute that older opsets have instead.
    """
    require(len(inputs) <= len(defaults), "it has too many inputs")
    pairs = zip_longest(inputs, defaults)
    return [x or (None if default is None else b.const(default, dtype)) for x, default in pairs]


def flat_around(b: Builder, x: Value, axis: int) -> Value:
    """Reshapes to a matrix whose columns are the axes from `axis` on."""
    sizes = b.dims(x)
    return b.reshape(x, [b.product(sizes[:axis]), b.product(sizes[axis:])])


def refuse(**features: object) -> None:
    """Raises Unsupported, with its name, for the first feature that is used."""
    for name, is_used in features.items():
        if is_used:
            raise Unsupported(f"its {name} is not supported")


def plus(x: Value, bias: Value | None) -> Value:
    """Adds a bias that may be absent."""
    return x + bias if bias else x
