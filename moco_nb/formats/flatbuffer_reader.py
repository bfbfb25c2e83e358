"""Reads a flatbuffer by its schema's tables, checking every offset and length before use."""

from __future__ import annotations

from struct import Struct
from typing import Any

import numpy as np

from moco_nb.errors import InvalidModel
from moco_nb.formats.flatbuffer_schema import STRUCT_CODES, Schema

_SCALARS = {kind: Struct(f"<{code}") for kind, code in STRUCT_CODES.items()}
_MOST_READS_PER_BYTE = 32


def damaged(complaint: str) -> InvalidModel:
    return InvalidModel(f"The file is damaged or cut short: {complaint}.")


class Flatbuffer:
    """A file's bytes, read lazily from its `root` table."""

    def __init__(self, data: memoryview, schema: Schema) -> None:
        self.data, self.schema = data, schema
        # Offsets may share their target, so a small file could describe an enormous tree.
        self._allowance = _MOST_READS_PER_BYTE * len(data)

    def root(self, table: str) -> Table:
        return Table(self, table, self.follow(0))

    def view(self, start: int, size: int) -> memoryview:
        if start < 0 or start + size > len(self.data):
            raise self._outside(start, size)
        return self.data[start : start + size]

    def scalar(self, kind: str, position: int) -> Any:
        layout = _SCALARS[kind]
        if not 0 <= position <= len(self.data) - layout.size:
            raise self._outside(position, layout.size)
        return layout.unpack_from(self.data, position)[0]

    def _outside(self, start: int, size: int) -> InvalidModel:
        return damaged(f"{size} bytes at offset {start} lie outside its {len(self.data)} bytes")

    def follow(self, position: int) -> int:
        """The position that the offset stored at `position` points to."""
        return position + int(self.scalar("uint32", position))

    def content(self, position: int, item_size: int) -> memoryview:
        """The bytes of the vector or string that starts here."""
        return self.view(position + 4, self.scalar("uint32", position) * item_size)

    def spend(self, size: int) -> None:
        """Counts bytes that were copied out, and refuses a file that makes us copy too many."""
        self._allowance -= size
        if self._allowance < 0:
            raise damaged("its tables refer to the same data over and over")

    def item(self, kind: str, position: int) -> Any:
        """The string, vector or table that starts here."""
        if kind == "[uint8]":
            return self.content(position, 1)
        if kind == "string":
            self.spend(len(text := self.content(position, 1)))
            return str(text, "utf-8", "replace")
        if not kind.startswith("["):
            return Table(self, kind, position)
        element = kind[1:-1]
        content = self.content(position, _SCALARS.get(element, _SCALARS["uint32"]).size)
        self.spend(len(content))
        if element in _SCALARS:
            return tuple(np.frombuffer(content, element).tolist())
        starts = range(position + 4, position + 4 + len(content), 4)
        return tuple([self.item(element, self.follow(start)) for start in starts])


class Table:
    """One table of a flatbuffer, whose fields are read by name.

    `table[field]` is a number, an enum's name, a string, a memoryview of bytes, a tuple, a Table,
    or None for an absent table. An absent vector or string is empty, and an enum's number that the
    schema does not know stays a number.
    """

    __slots__ = ("_buffer", "_offsets", "_position", "fields")

    def __init__(self, buffer: Flatbuffer, name: str, position: int) -> None:
        self._buffer, self._position, self.fields = buffer, position, buffer.schema.fields(name)
        vtable = position - buffer.scalar("int32", position)
        count = min(max(buffer.scalar("uint16", vtable) - 4, 0) // 2, 64)
        self._offsets = buffer.view(vtable + 4, 2 * count).cast("H")

    def __getitem__(self, name: str) -> Any:
        field, buffer = self.fields[name], self._buffer
        offset = self._offsets[field.slot] if field.slot < len(self._offsets) else 0
        position, kind = self._position + offset, field.kind
        if kind in _SCALARS:
            number = buffer.scalar(kind, position) if offset else field.default
            return buffer.schema.names(field.enum).get(number, number) if field.enum else number
        if kind == "union":
            kind = self[f"{name}_type"]
            if kind == "NONE" or not isinstance(kind, str):
                return None
        if offset:
            return buffer.item(kind, buffer.follow(position))
        return {"string": "", "[uint8]": b""}.get(kind, () if kind.startswith("[") else None)

    def get(self, name: str) -> Any:
        """Reads a field that only some schemas have, and gives None in the others."""
        return self[name] if name in self.fields else None

    def element(self, name: str, index: int) -> Table:
        """One table of a vector, without reading the others. The index must be known to fit."""
        start = self._buffer.follow(self.position_of(name) + 4 + 4 * index)
        return Table(self._buffer, self.fields[name].kind[1:-1], start)

    def position_of(self, name: str) -> int:
        """Where in the file the vector, string or table of a field that is present starts."""
        return self._buffer.follow(self._position + self._offsets[self.fields[name].slot])

    def as_dict(self) -> dict[str, Any]:
        """The table and all that it refers to, in the form that the writer takes."""
        return {name: _plain(value) for name in self.fields if (value := self[name]) is not None}


def _plain(value: Any) -> Any:
    if isinstance(value, tuple) and value and isinstance(value[0], Table):
        return list(map(_plain, value))
    return value.as_dict() if isinstance(value, Table) else value
