"""Protobuf's wire format, to keep weights out of the library, which would copy each twice."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import TypeAlias

from moco_nb.errors import InvalidModel

Route: TypeAlias = Mapping[int, "Route | None"]
"""The field numbers that lead to weights; None marks the bytes field itself. It may be cyclic."""

_SMALLEST_DETACHED = 4096
_DEEPEST = 100
_FIXED_WIDTHS = {1: 8, 5: 4}


def varint(number: int) -> bytes:
    """A number in base 128, lowest digits first."""
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def field_header(number: int, length: int) -> bytes:
    """What precedes the payload of a length-delimited field."""
    return varint(number << 3 | 2) + varint(length)


def read_varint(data: memoryview, at: int) -> tuple[int, int]:
    """The number at this position, and the position after it. Damage raises IndexError."""
    number = 0
    for shift in range(0, 70, 7):
        byte = data[at]
        at += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, at
    raise IndexError


def delimited_fields(data: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """For each length-delimited field: its number, its start, its payload's start and its end."""
    at, size = 0, len(data)
    try:
        while at < size:
            start = at
            # Most tags and lengths are one byte, and a model has many thousands of them.
            tag, at = (data[at], at + 1) if data[at] < 0x80 else read_varint(data, at)
            if tag & 7 == 0:
                _, at = read_varint(data, at)
            elif tag & 7 == 2:
                length, payload = (data[at], at + 1) if data[at] < 0x80 else read_varint(data, at)
                if (at := payload + length) <= size:
                    yield tag >> 3, start, payload, at
            else:
                at += _FIXED_WIDTHS[tag & 7]
    except LookupError:
        raise InvalidModel("it is cut short or damaged") from None
    if at > size:
        raise InvalidModel("it is cut short or damaged")


class Detached:
    """A serialised message, with its large bytes fields swapped for short tokens."""

    def __init__(self, data: memoryview, route: Route) -> None:
        self._prefix = os.urandom(16)
        self._payloads: dict[bytes, memoryview] = {}
        self.message = self._detach(data, route, 0)

    def payload(self, field: bytes) -> bytes | memoryview:
        """The real content of a bytes field of the parsed message."""
        return self._payloads.get(field, field) if field.startswith(self._prefix) else field

    def _detach(self, data: memoryview, route: Route, depth: int) -> bytes:
        """The message without its large bytes fields, which go into `_payloads`."""
        if depth > _DEEPEST:
            raise InvalidModel("its messages are nested too deeply")
        parts: list[bytes | memoryview] = []
        copied = 0
        for number, start, payload, end in delimited_fields(data):
            if end - payload < _SMALLEST_DETACHED or number not in route:
                continue
            if (inner := route[number]) is not None:
                content = self._detach(data[payload:end], inner, depth + 1)
            else:
                content = self._prefix + varint(len(self._payloads))
                self._payloads[content] = data[payload:end]
            parts += data[copied:start], field_header(number, len(content)), content
            copied = end
        return b"".join([*parts, data[copied:]])
