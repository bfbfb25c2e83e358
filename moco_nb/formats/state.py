"""How a file that we write says which inputs and outputs are state: JSON, in its metadata."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import NamedTuple

from moco_nb.errors import InvalidModel

KEY = "moco_nb.state"
"""The name of the metadata entry. The names of entries that hold first values start with it."""


class StateRecord(NamedTuple):
    input: str
    output: str
    shape: list[int] | None
    """The shape of the first value, or None if there is none."""
    first: str | None
    """The metadata entry or the initializer that holds the first value, or None for zeros."""
    signature: str | None = None


def encode(records: Iterable[StateRecord]) -> str:
    return json.dumps([record._asdict() for record in records])


def decode(text: str | bytes) -> list[StateRecord]:
    try:
        records = [StateRecord(**fields) for fields in json.loads(text)]
        if not all(map(_is_valid, records)):
            raise ValueError
    except (ValueError, TypeError, RecursionError):
        raise InvalidModel(f"The model's metadata entry {KEY!r} is damaged.") from None
    return records


def _is_valid(record: StateRecord) -> bool:
    names = record.input, record.output, record.first or "", record.signature or ""
    sizes = record.shape or ()
    return all(type(name) is str for name in names) and all(
        type(n) is int and n >= 0 for n in sizes
    )
