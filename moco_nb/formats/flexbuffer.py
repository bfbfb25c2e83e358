"""Reads the options of TFLite's custom operators, most of which are flexbuffers."""

from __future__ import annotations

import struct
from typing import Any

from flatbuffers import flexbuffers

from moco_nb.errors import MALFORMED, InvalidModel

_DAMAGE = (*MALFORMED, TypeError, KeyError, AssertionError, RecursionError, struct.error)
"""What the library raises on bytes that are not a flexbuffer."""


def options_of(data: bytes) -> dict[str, Any]:
    """A map of numbers, texts and lists of numbers. Any other entry is left out."""
    try:
        root = flexbuffers.GetRoot(data).AsMap if data else None
        entries = {key.AsKey: root[key.AsKey] for key in root.Keys} if root else {}
        plain = {key: _plain(entry) for key, entry in entries.items()}
    except _DAMAGE:
        raise InvalidModel("its options are damaged") from None
    return {key: value for key, value in plain.items() if value is not None}


def _plain(entry: Any, is_item: bool = False) -> Any:
    if entry.IsMap or entry.IsBlob:
        return None
    if entry.IsString or entry.IsBool or entry.IsNumeric or entry.IsNull:
        return entry.Value
    items = entry.AsVector if entry.IsVector else entry.AsTypedVector
    return None if is_item else tuple([_plain(item, True) for item in items])


def flex_op(data: bytes) -> tuple[str, dict[str, Any]]:
    """The name and the attributes of the TensorFlow op in a Flex operator's options."""
    from moco_nb.formats.tensorflow import SCHEMA
    from moco_nb.formats.tensorflow.signatures import attributes_of, signature_of

    try:
        message = bytes(flexbuffers.GetRoot(data).AsVector[1].AsStringBytes)
    except _DAMAGE:
        raise InvalidModel("its options are damaged") from None
    node = SCHEMA.parse("NodeDef", message)
    return node.op, attributes_of(node.attr, signature_of(node.op), bytes)
