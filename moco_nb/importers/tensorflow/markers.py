"""Functions marked as implementing an op. Most compute it; a stub leaves that to a converter."""

from __future__ import annotations

from typing import Any

from moco_nb.dialects.tf.lower.stubs import DETECTION, STUB
from moco_nb.formats.tensorflow.signatures import attr_value
from moco_nb.formats.tensorflow.tensors import Payload
from moco_nb.importers.tensorflow.definitions import Body, Tensor

MARKERS = ("_implements", "api_implements")
_FUSABLE = "tfl_fusable_op"
_LIBRARIES = ("addons:", "tftext:")
"""Prefixes of the ops that TFLite's converter replaces by rules of its own."""
_PASSING_ON = ("Identity", "IdentityN", "StopGradient", "Snapshot", "Cast", "Reshape")
_READING_SHAPES = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")


def stub_of(function: Any, body: Body, payload: Payload) -> tuple[str, dict[str, Any]] | None:
    """The op and attributes of a call of this FunctionDef, or None if its body is to be inlined."""
    marker = next((function.attr[key] for key in MARKERS if key in function.attr), None)
    if marker is None:
        return None
    name = marker.func.name or marker.s.decode(errors="replace")
    attrs = {key: attr_value(given, payload) for key, given in sorted(marker.func.attr.items())}
    is_fusable, is_from_library = attrs.pop(_FUSABLE, False), name.startswith(_LIBRARIES)
    if name == DETECTION:
        return DETECTION, {**attrs, "_tflite_op": name}
    if not _is_stub(body, is_replaced_by_tflite=is_fusable or is_from_library):
        return None
    custom = {"_tflite_op": name} if is_fusable and not is_from_library else {}
    return STUB, {**attrs, **custom, "_implements": name}


def _is_stub(body: Body, is_replaced_by_tflite: bool) -> bool:
    """Whether the body only stands in for an op, and does not compute it.

    Any body that ignores the values of all its arguments is a stub. One that TFLite would replace
    is also a stub if it only passes them on, or has no use at all for one of them.
    """
    arguments: set[Tensor] = set(body.parameters)
    used, is_computing = set(body.results), False
    for step in body.steps:
        used.update(step.inputs)
        if step.op in _PASSING_ON:
            data = enumerate(step.inputs[: len(step.types)])
            arguments.update((step.name, i) for i, tensor in data if tensor in arguments)
        elif step.op not in _READING_SHAPES and not arguments.isdisjoint(step.inputs):
            is_computing = True
    if is_replaced_by_tflite:
        return not is_computing or not used.issuperset(body.parameters)
    return bool(body.parameters) and not is_computing and arguments.isdisjoint(body.results)
