"""Writes nested dicts as a flatbuffer, front to back, with weights left as chunks at its end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from struct import Struct, calcsize, pack
from typing import Any, NamedTuple, TypeAlias

from moco_nb.formats.files import Chunk, chunk_size
from moco_nb.formats.flatbuffer_schema import STRUCT_CODES, Field, Schema

Table: TypeAlias = Mapping[str, Any]
"""Fields by name: enums as their names, tables as dicts, and a vector of bytes as a Chunk."""

ALIGNMENT = 16
_UINT32 = Struct("<I")


class _Layout(NamedTuple):
    """How a table with one set of fields is stored."""

    vtable: int
    struct: Struct
    alignment: int
    fields: list[tuple[str, dict[str, int] | None]]
    """The name of each field in stored order, with its enum if it has one."""
    references: list[tuple[int, int, Field]]
    """The index and byte offset of each field that is not a scalar."""


def serialize(schema: Schema, root: str, table: Table) -> list[Chunk]:
    """The flatbuffer of a `root` table. Its vectors of bytes come last, and are not copied."""
    writer = _Writer(schema)
    out = writer.out
    _UINT32.pack_into(out, 0, writer.table(root, table))
    chunks: list[Chunk] = [out]
    end = len(out)
    for reference, chunk in writer.byte_vectors:
        gap, size = -(end + 4) % ALIGNMENT, chunk_size(chunk)
        _UINT32.pack_into(out, reference, end + gap - reference)
        chunks += bytes(gap) + _UINT32.pack(size), chunk
        end += gap + 4 + size
    return [*chunks, bytes(-end % ALIGNMENT)]


class _Writer:
    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.out = bytearray(bytes(4) + schema.identifier)
        self.byte_vectors: list[tuple[int, Chunk]] = []
        """The vectors that are still to be placed, each with the position that must point at it."""
        self._layouts: dict[tuple[str, ...], _Layout] = {}

    def table(self, name: str, table: Table) -> int:
        """Writes a table and all that it refers to, and gives its position."""
        key, out = (name, *table), self.out
        layout = self._layouts.get(key) or self._layouts.setdefault(key, self._layout(name, table))
        values = [enum[table[field]] if enum else table[field] for field, enum in layout.fields]
        for index, _, _ in layout.references:
            values[index] = 0
        out += bytes(-(len(out) + 4) % layout.alignment)
        start = len(out)
        out += layout.struct.pack(start - layout.vtable, *values)
        for _, offset, field in layout.references:
            kind = table[f"{field.name}_type"] if field.kind == "union" else field.kind
            self._refer(start + offset, kind, table[field.name])
        return start

    def _refer(self, reference: int, kind: str, value: Any) -> None:
        """Writes the value, and stores its offset at the position `reference`."""
        if kind == "[uint8]":
            self.byte_vectors.append((reference, value))
            return
        if kind == "string":
            start = self._string(value)
        elif kind[0] == "[":
            start = self._vector(kind[1:-1], value)
        else:
            start = self.table(kind, value)
        _UINT32.pack_into(self.out, reference, start - reference)

    def _string(self, text: str) -> int:
        start, data = len(self.out), text.encode(errors="replace")
        self.out += _UINT32.pack(len(data)) + data + bytes(4 - len(data) % 4)
        return start

    def _vector(self, kind: str, items: Sequence[Any]) -> int:
        out, count = self.out, len(items)
        if code := STRUCT_CODES.get(kind):
            out += bytes(-(len(out) + 4) % calcsize(code))
            start = len(out)
            out += pack(f"<I{count}{code}", count, *items)
            out += bytes(-len(out) % 4)
            return start
        start = len(out)
        out += _UINT32.pack(count) + bytes(4 * count)
        for index, item in enumerate(items, 1):
            self._refer(start + 4 * index, kind, item)
        return start

    def _layout(self, name: str, table: Table) -> _Layout:
        """Writes the vtable. Wider fields come first, so that all of them are aligned."""
        fields = [self.schema.fields(name)[key] for key in table]
        fields.sort(key=lambda field: -calcsize(STRUCT_CODES.get(field.kind, "I")))
        offsets = [0] * max([field.slot + 1 for field in fields], default=0)
        codes, references = "<i", []
        for index, field in enumerate(fields):
            offsets[field.slot] = calcsize(codes)
            codes += STRUCT_CODES.get(field.kind, "I")
            if field.kind not in STRUCT_CODES:
                references.append((index, offsets[field.slot], field))
        struct, vtable = Struct(codes + "x" * (-calcsize(codes) % 4)), len(self.out)
        self.out += pack(f"<{len(offsets) + 2}H", 4 + 2 * len(offsets), struct.size, *offsets)
        self.out += bytes(-len(self.out) % 4)
        enums = [(f.name, self.schema.enums[f.enum] if f.enum else None) for f in fields]
        return _Layout(vtable, struct, max(4, calcsize(codes[2:3])), enums, references)
