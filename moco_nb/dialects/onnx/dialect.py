"""The ONNX dialect.

An op is named by its op_type, after "domain." outside the default domain. Attributes are plain
Python, and `opset` is the model's version of the op's domain. A subgraph is a closed region, in
the order then, else for If. The outer values that a node's regions use are the node's last
`captures` inputs, and the last inputs of each region.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from moco_nb.errors import counted
from moco_nb.formats.onnx import NEWEST_OPSET
from moco_nb.ir import Dialect
from moco_nb.ir.op import Attrs

_HARMLESS = {
    # The reader and the importer add these, for the lowerings that need them.
    "opset", "captures", "only_branch",
    # This was a hint for reusing memory.
    "consumed_inputs",
}  # fmt: skip


def schema_of(op_name: str, attrs: Attrs) -> Any:
    """The onnx package's schema for a node, or None. That package is slow to import."""
    from onnx import defs

    (domain, _, op_type), opset = op_name.rpartition("."), attrs.get("opset", NEWEST_OPSET)
    is_defined = 0 < opset < 2**31 and defs.has(op_type, opset, domain)
    return defs.get_schema(op_type, opset, domain) if is_defined else None


def _is_harmless(op_name: str, attribute: str, attrs: Attrs) -> bool:
    """An empty list or a default is harmless too, and so is a tool's own, which starts with __."""
    value = attrs[attribute]
    if attribute in _HARMLESS or attribute.startswith("__") or (type(value) is tuple and not value):
        return True
    from onnx import helper

    schema = schema_of(op_name, attrs)
    if not (declared := schema and schema.attributes.get(attribute)):
        return False
    is_simple = isinstance(value, int | float | str)
    return is_simple and declared.default_value == helper.make_attribute(attribute, value)


def _find_fault(op_name: str, inputs: Sequence[Any], attrs: Attrs) -> str | None:
    """How a node breaks its schema, if it does."""
    if not (schema := schema_of(op_name, attrs)):
        return None
    count = len(inputs) - attrs.get("captures", 0)
    if not schema.min_input <= count <= schema.max_input:
        return f"it cannot have {counted(count, 'input')}"
    for value, formal in zip(inputs, schema.inputs):
        if value is None and formal.option != formal.option.Optional:
            return f"it lacks its input {formal.name}"
    for name, attribute in schema.attributes.items():
        if attribute.required and name not in attrs and attribute.type != attribute.type.GRAPH:
            return f"it lacks the attribute {name}"
    return None


onnx = Dialect("onnx", _is_harmless, _find_fault)
