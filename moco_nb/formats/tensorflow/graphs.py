"""Tells a GraphDef, a MetaGraphDef and a SavedModel apart, in binary or text, and parses them."""

from __future__ import annotations

import re
from typing import Any

from moco_nb.errors import InvalidModel
from moco_nb.formats.tensorflow import SCHEMA
from moco_nb.formats.tensorflow.tensors import Payload
from moco_nb.formats.wire import Detached, Route, delimited_fields

_NODE: Route = {5: {2: {8: {4: None}}}}  # attr, its value, tensor, tensor_content
_GRAPH: Route = {1: _NODE, 2: {1: {3: _NODE}}}  # node; library, function, node_def
_ROUTES: dict[str, Route] = {
    "GraphDef": _GRAPH,
    "MetaGraphDef": {2: _GRAPH},
    "SavedModel": {2: {2: _GRAPH}},
}
_TEXT_START = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s|#[^\n]*+)*+([a-z_]+)\s*[{:<]")
_FIRST_TEXT_FIELDS = {
    **dict.fromkeys([b"node", b"library", b"versions", b"version"], "GraphDef"),
    **dict.fromkeys([b"meta_info_def", b"graph_def"], "MetaGraphDef"),
    **dict.fromkeys([b"saved_model_schema_version", b"meta_graphs"], "SavedModel"),
}


def parse(data: memoryview) -> tuple[str, Any, Payload]:
    """The kind of message, the message, and the function that finds its weights' bytes."""
    start = _TEXT_START.match(data)
    if start and (kind := _FIRST_TEXT_FIELDS.get(start[1])):
        return kind, SCHEMA.parse_text(kind, data, partial=kind != "GraphDef"), bytes
    kind = _binary_kind(data)
    detached = Detached(data, _ROUTES[kind])
    return kind, SCHEMA.parse(kind, detached.message), detached.payload


def _binary_kind(data: memoryview) -> str:
    """Field 1 is a SavedModel's version, a GraphDef's nodes, or a MetaGraphDef's one header."""
    if not data:
        raise InvalidModel("it is empty")
    if data[0] == 0x08:
        return "SavedModel"
    fields = delimited_fields(data)
    first, second = next(fields, None), next(fields, None)
    if first and second and (first[0], second[0]) == (1, 2):
        # A node has the name of an op where a header has a list of ops, or nothing.
        node = data[first[2] : first[3]]
        ops = [node[start:end] for number, _, start, end in delimited_fields(node) if number == 2]
        return "GraphDef" if ops and re.fullmatch(rb"[\w>]+", ops[0]) else "MetaGraphDef"
    return "GraphDef"
