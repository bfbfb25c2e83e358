"""The TFLite and Circle schemas as tables, distilled by scripts/make_flatbuffer_schemas.py."""

from __future__ import annotations

import json
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

STRUCT_CODES = {
    "bool": "?",
    "int8": "b",
    "uint8": "B",
    "int16": "h",
    "uint16": "H",
    "int32": "i",
    "uint32": "I",
    "int64": "q",
    "uint64": "Q",
    "float32": "f",
    "float64": "d",
}
"""The `struct` code of each kind of scalar."""


class Field(NamedTuple):
    """One field of a table. `slot` is its index in the table's vtable."""

    name: str
    slot: int
    kind: str
    """A scalar kind, "string", a table's name, or one of those in brackets for a vector.

    For "union", the field `{name}_type` names the table.
    """
    default: Any
    """The value of an absent field. For an enum it is the number."""
    enum: str | None


class Schema:
    """The tables, enums and operators of one format."""

    def __init__(self, name: str, description: dict[str, Any]) -> None:
        self.name = name
        self.identifier: bytes = description["identifier"].encode()
        self.options: dict[str, str] = description["options"]
        """The options table of each operator that has one."""
        self.enums: dict[str, dict[str, int]] = description["enums"]
        """Each enum's numbers by name. The names of "TensorType" are dtypes."""
        self.enums["TensorType"] = {k.lower(): n for k, n in self.enums["TensorType"].items()}
        tables, enums = description["tables"], self.enums
        self.fields = cache(lambda table: {row[0]: Field(*row) for row in tables[table]})
        """Gives a table's fields by name."""
        self.names = cache(lambda enum: {number: name for name, number in enums[enum].items()})
        """Gives an enum's names by number."""


@cache
def schema(name: str) -> Schema:
    """The schema of "tflite" or "circle"."""
    return Schema(name, json.loads(Path(__file__).with_name(f"{name}_schema.json").read_bytes()))
