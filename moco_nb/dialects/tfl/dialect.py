"""TFLite's operators, named as in its schema.

Inputs are in the file's order. Attributes are the fields of the operator's options, with enums as
their names and tensor types as dtypes. Subgraphs are regions. A custom operator is "CUSTOM", with
the attributes `custom_code` and `custom_options`.
"""

from __future__ import annotations

from moco_nb.formats.flatbuffer_schema import schema
from moco_nb.ir import Dialect
from moco_nb.ir.op import Attrs

_HARMLESS = {
    # This is the oldest kernel that can run the op, or a composite's own version.
    "version",
    # These choose how an integer kernel rounds on the way to a result that is computed in float.
    "asymmetric_quantize_inputs", "pot_scale_int16", "quantized_bias_type", "intermediates",
    # These restate the operands' number, dtype or rank.
    "values_count", "num", "num_splits", "in_data_type", "diagonal_recurrent_tensors",
    # This only makes the op fail on indices that are not valid.
    "validate_indices",
    # These describe a composite, whose subgraph computes the same by definition.
    "name", "composite_attributes", "composite_attributes_format",
    # These say which states are written in place. Their values are operands all the same.
    "variable_inputs", "state_inputs",
    # These are raw bytes, and only the author of a custom op's lowering can tell what they say.
    "custom_options",
}  # fmt: skip


def is_harmless(op_name: str, attribute: str, attrs: Attrs) -> bool:
    """An option that is empty or at its default is harmless too."""
    if attribute in _HARMLESS or (value := attrs[attribute]) in (None, b"", ()):
        return True
    tables = schema("circle" if op_name not in schema("tflite").options else "tflite")
    field = op_name in tables.options and tables.fields(tables.options[op_name]).get(attribute)
    if not field:
        return False
    return bool(field.default == (tables.enums[field.enum].get(value) if field.enum else value))


tfl = Dialect("tfl", is_harmless)
