"""Custom operators: nodes whose kernel the application will register with the runtime."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.errors import Unsupported
from moco_nb.ir import Constant, Graph, Node, Sym, TensorType, Value
from moco_nb.rewrite import GraphPass, Log

_UNREAD = TensorType("float32")
"""For an output that has no type and that nothing reads."""


def custom_operators(
    names: Collection[str], writes_stubs: bool = True, kernels: Collection[str] = ()
) -> GraphPass:
    """The pass that makes custom operators of the ops or nodes in `names`, and of hinted ones.

    A stub is a function that the source marks as a custom operator. Without `writes_stubs`, it
    must be among the names too. A custom operator that is among the runtime's `kernels` stays one.
    """

    def run(graph: Graph, log: Log) -> Graph:
        others = [node for node in graph.nodes if node.regions or not node.op.is_canonical]
        new = {node: made for node in others if (made := rewritten(node, graph, log)) is not node}
        return graph.replace(nodes=[new.get(node, node) for node in graph.nodes]) if new else graph

    def rewritten(node: Node, graph: Graph, log: Log) -> Node:
        attrs = node.attrs
        code = attrs.get("custom_code", attrs.get("_tflite_op"))
        has_kernel = (code in kernels or code in names) and not all(v.const for v in node.outputs)
        if not has_kernel and not (writes_stubs and _is_stub(node, graph)):
            if node.regions:
                return node if node.lowered else node.map_regions(lambda region: run(region, log))
            if not _is_custom(node, graph, names):
                return node
        code = code or node.op.name
        if "custom_code" not in attrs:
            attrs = {"custom_code": code, "custom_options": _flexbuffer(attrs)}
        log.notes.append(f"{code} is a custom operator: the runtime needs a kernel for it.")
        outputs = tuple([v if v.type.dtype else Value(_UNREAD, v.name) for v in node.outputs])
        return Node(tfl["CUSTOM"], node.inputs, outputs, attrs, (), node.name, node.origin)

    return GraphPass("custom_operators", "Makes custom operators of chosen and hinted ops.", run)


def _is_stub(node: Node, graph: Graph) -> bool:
    """Whether the source says that the node stands for a custom operator, and nothing lowers it."""
    is_marked = "_tflite_op" in node.attrs and any(map(graph.use_counts.get, node.outputs))
    return is_marked and any(part.blocker for part in node.lowered or ())


def _is_custom(node: Node, graph: Graph, names: Collection[str]) -> bool:
    is_chosen = node.op.name in names or node.name in names
    if not (node.blocker or (is_chosen and node.lowered)) or node.op.dialect == "moco":
        return False
    if "state_inputs" in node.attrs:  # Only `keep_operators` can put its state back inside.
        return False
    used = [value for value in node.outputs if graph.use_counts[value]]
    if not used or not all(value.type.dtype and not value.const for value in used):
        return False
    is_hinted = node.op.lowering is None and all(value.basis == "hint" for value in used)
    return is_chosen or is_hinted or "custom_code" in node.attrs


def _flexbuffer(attrs: Mapping[str, Any]) -> bytes:
    from flatbuffers import flexbuffers

    public = {key: _plain(value) for key, value in attrs.items() if not key.startswith("_")}
    return bytes(flexbuffers.Dumps(public))


def _plain(value: Any) -> Any:
    """An attribute as the Python data that a flexbuffer can hold."""
    match value:
        case bool() | int() | float() | str() | bytes() | None:
            return value
        case Sym():
            return -1
        case Value():
            return _plain(value.array)
        case Constant():
            return _plain(value.numpy())
        case np.ndarray() | np.generic():
            return value.tolist()
        case list() | tuple():
            return list(map(_plain, value))
    raise Unsupported(f"A custom operator cannot hold the attribute {value!r}.")
