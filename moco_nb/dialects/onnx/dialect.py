"""The ONNX dialect.

An op is named by its op_type, after "domain." outside the default domain. Attributes are plain
Python, and `opset` is the model's version of the op's domain. A subgraph is a closed region, in
the order then, else for If. The outer values that a node's regions use are the node's last
`captures` inputs, and the last inputs of each region.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from moco_nb.formats.onnx import NEWEST_OPSET
from moco_nb.ir import Dialect
from moco_nb.ir.op import Attrs

_HARMLESS = {
    # The reader adds these, for the lowerings that need them.
    "opset", "captures",
    # This was a hint for reusing memory.
    "consumed_inputs",
}  # fmt: skip
_HARMLESS_IN = {
    # This allows operands of different shapes, and changes nothing where they are valid without it.
    "Add And Div Equal Gemm Greater Less Mul Or Pow Sub Xor": "broadcast",
    # These restate the shapes of the weights, and runtimes fail if they do not agree.
    "Conv ConvInteger ConvTranspose DeformConv QLinearConv com.microsoft.FusedConv": "kernel_shape",
    "RNN GRU LSTM BatchNormalization": "hidden_size spatial",
    # These restate the type of the tensors that will be put in.
    "Optional SequenceEmpty": "type dtype",
    # This makes an output optional. The node's own outputs say whether it is there.
    "RNN GRU LSTM": "output_sequence",
    # This only sets how finely the statistics are rounded. Ours are in float32 at least.
    "GroupNormalization RMSNormalization SimplifiedLayerNormalization": "stash_type",
    # This applies only to float8_e8m0, a cast to which is refused.
    "Cast CastLike": "round_mode",
    # Training mode is refused, so the seed is never used.
    "Dropout": "seed",
    # Where this is 0 the order is unspecified, so sorting will do.
    "TopK": "sorted",
}


def schema_of(op_name: str, attrs: Attrs) -> Any:
    """The onnx package's schema for a node, or None. That package is slow to import."""
    from onnx import defs

    (domain, _, op_type), opset = op_name.rpartition("."), attrs.get("opset", NEWEST_OPSET)
    is_defined = 0 < opset < 2**31 and defs.has(op_type, opset, domain)
    return defs.get_schema(op_type, opset, domain) if is_defined else None


def _is_harmless(op_name: str, attribute: str, attrs: Attrs) -> bool:
    """An attribute at its default is harmless too, and so is a tool's own, which starts with __."""
    if attribute in _HARMLESS or attribute.startswith("__"):
        return True
    from onnx import helper

    schema, value = schema_of(op_name, attrs), attrs[attribute]
    if not schema or attribute not in schema.attributes or not isinstance(value, int | float | str):
        return False
    return bool(
        schema.attributes[attribute].default_value == helper.make_attribute(attribute, value)
    )


def _find_fault(op_name: str, inputs: Sequence[Any], attrs: Attrs) -> str | None:
    """How a node breaks its schema, if it does."""
    if not (schema := schema_of(op_name, attrs)):
        return None
    if (
        not schema.min_input
        <= (count := len(inputs) - attrs.get("captures", 0))
        <= schema.max_input
    ):
        return f"it cannot have {count} inputs"
    for value, formal in zip(inputs, schema.inputs):
        if value is None and formal.option != formal.option.Optional:
            return f"it lacks its input {formal.name}"
    for name, attribute in schema.attributes.items():
        if attribute.required and name not in attrs and attribute.type != attribute.type.GRAPH:
            return f"it lacks the attribute {name}"
    return None


onnx = Dialect("onnx", _is_harmless, _find_fault)
for _ops, _attributes in _HARMLESS_IN.items():
    for _op in _ops.split():
        onnx[_op].harmless.update(_attributes.split())
