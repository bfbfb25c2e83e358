"""Writes nested dicts as a flatbuffer, front to back, with weights left as chunks at its end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate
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
    scalars: list[tuple[str, dict[str, int] | None]]
    """The name of each scalar field in stored order, with its enum if it has one."""
    references: list[tuple[int, Field]]
    """The other fields, each with its byte offset. `struct` leaves gaps for them."""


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
        values = [enum[table[field]] if enum else table[field] for field, enum in layout.scalars]
        out += bytes(-(len(out) + 4) % layout.alignment)
        start = len(out)
        out += layout.struct.pack(start - layout.vtable, *values)
        for offset, field in layout.references:
            kind = table[f"{field.name}_type"] if field.kind == "union" else field.kind
            self._refer(start + offset, kind, table[field.name])
        return start

    def _refer(self, reference: int, kind: str, value: Any) -> None:
        """Writes the value, and stores its offset at the position `reference`."""
        if kind == "[uint8]":
            self.byte_vectors.append((reference, value))
            return
        if kind == "string":
            start, text = len(self.out), value.encode(errors="replace")
            self.out += _UINT32.pack(len(text)) + text + bytes(4 - len(text) % 4)
        elif kind[0] == "[":
            start = self._vector(kind[1:-1], value)
        else:
            start = self.table(kind, value)
        _UINT32.pack_into(self.out, reference, start - reference)

    def _vector(self, kind: str, items: Sequence[Any]) -> int:
        out, count, code = self.out, len(items), STRUCT_CODES.get(kind)
        out += bytes(-(len(out) + 4) % calcsize(code or "I"))
        start = len(out)
        out += pack(f"<I{count}{code}", count, *items) if code else pack(f"<I{4 * count}x", count)
        out += bytes(-len(out) % 4)
        for index, item in enumerate(() if code else items, 1):
            self._refer(start + 4 * index, kind, item)
        return start

    def _layout(self, name: str, table: Table) -> _Layout:
        """Writes the vtable. Wider fields come first, so that all of them are aligned."""
        fields = [self.schema.fields(name)[key] for key in table]
        fields.sort(key=lambda field: -calcsize(STRUCT_CODES.get(field.kind, "I")))
        offsets = [0] * max([field.slot + 1 for field in fields], default=0)
        codes = ["i", *[STRUCT_CODES.get(field.kind, "4x") for field in fields]]
        for field, offset in zip(fields, accumulate(map(calcsize, codes))):
            offsets[field.slot] = offset
        packed = "<" + "".join(codes)
        struct, vtable = Struct(packed + "x" * (-calcsize(packed) % 4)), len(self.out)
        self.out += pack(f"<{len(offsets) + 2}H", 4 + 2 * len(offsets), struct.size, *offsets)
        self.out += bytes(-len(self.out) % 4)
        enums = self.schema.enums
        scalars = [(f.name, enums.get(f.enum or "")) for f in fields if f.kind in STRUCT_CODES]
        references = [(offsets[f.slot], f) for f in fields if f.kind not in STRUCT_CODES]
        return _Layout(vtable, struct, max(map(calcsize, codes)), scalars, references)
