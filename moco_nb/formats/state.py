"""The JSON, in a converted file's metadata, that says which inputs and outputs are state."""

from __future__ import annotations

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from moco_nb.errors import InvalidModel

KEY = "moco_nb.state"
"""The name of the metadata entry. The names of entries that hold first values start with it."""


class StateRecord(NamedTuple):
    """One state: the input that takes it, and the output that gives its next value."""

    input: str
    output: str
    shape: list[int] | None
    """The shape of the first value, or None if there is none."""
    first: str | None
    """The metadata entry or the initializer that holds the first value, or None for zeros."""
    signature: str | None = None


def encode(records: Iterable[StateRecord]) -> str:
    """The text of the metadata entry."""
    return json.dumps([record._asdict() for record in records])


def decode(text: str | bytes) -> list[StateRecord]:
    """The records in a metadata entry. Raises InvalidModel if it is damaged."""
    with suppress(ValueError, TypeError, RecursionError):
        records = [StateRecord(**fields) for fields in json.loads(text)]
        if all(map(_is_valid, records)):
            return records
    raise InvalidModel(f"The model's metadata entry {KEY!r} is damaged.")


def _is_valid(record: StateRecord) -> bool:
    names = record.input, record.output, record.first or "", record.signature or ""
    has_sizes = all(type(size) is int and size >= 0 for size in record.shape or ())
    return has_sizes and all(type(name) is str for name in names)
