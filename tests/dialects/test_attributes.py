"""Each attribute in each format's schemas is read, refused, or listed as harmless."""

import onnx.defs
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

import moco_nb as mn
from moco_nb.formats.flatbuffer_schema import schema
from moco_nb.formats.tensorflow.signatures import signature_of

LABELS = "classes_strings keys_floats keys_tensor values_tensor default_tensor"
REFUSED = {
    "tf": {("TridiagonalSolve", "perturb_singular"), ("_FusedConv2D", "filter_format")},
    "onnx": {
        ("Range", "stash_type"),
        ("com.microsoft.FusedGemm", "activation_gamma"),
        *[("ai.onnx.ml.LabelEncoder", name) for name in LABELS.split()],
    },
    "tfl": {("FULLY_CONNECTED", "quant_spec")},
    "circle": set(),
}
"""No lowering reads these, so a node that sets one is refused."""
OPAQUE = {"CUSTOM", "_Stub"}
"""These hand all of their attributes to a custom kernel, or to a user's lowering."""
UNUSUAL = "no default has this value"


def tf_attributes():
    tf = mn.dialect("tf")
    for name in (*tf.supported(), *tf.typed_only):
        signature = signature_of(name)
        yield from ((name, attribute) for attribute in (signature.kinds if signature else ()))


def onnx_attributes():
    """Those of every opset, and of the ops and older versions that only onnxruntime defines."""
    for one in (*onnx.defs.get_all_schemas_with_history(), *get_all_operator_schema()):
        name = f"{one.domain}.{one.name}".removeprefix(".")
        for key, attribute in one.attributes.items():
            if attribute.type.name != "GRAPH":  # The reader makes regions of these.
                yield name, "own_opset" if key == "opset" else key


def flatbuffer_attributes():
    spellings = {"adjoint_lhs": "adj_x", "adjoint_rhs": "adj_y"}
    for tables in map(schema, ("tflite", "circle")):
        for name, table in tables.options.items():
            fields = [field for field in tables.fields(table) if "subgraph" not in field]
            yield from ((name, spellings.get(field, field)) for field in fields)


ATTRIBUTES = {
    "tf": tf_attributes,
    "onnx": onnx_attributes,
    "tfl": flatbuffer_attributes,
    "circle": flatbuffer_attributes,
}


def refuses(op, attribute):
    """Whether a node is refused for this attribute. Its made-up inputs may fail in other ways."""
    b = mn.Builder()
    inputs = [b.input("x", "float32", [1, 1, 1, 1])] * 3
    context = {"regions": (), "output_types": (mn.TensorType(),)}
    try:
        op.lower(b, inputs, {attribute: UNUSUAL}, **context)
    except Exception as error:
        return isinstance(error, mn.Unsupported) and f"attribute {attribute!r}" in str(error)
    return False


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_only_the_listed_attributes_are_left_unread(name):
    dialect = mn.dialect(name)
    pairs = {(op, attribute) for op, attribute in ATTRIBUTES[name]() if dialect[op].lowering}
    assert len(pairs) > 3
    assert {pair for pair in pairs if refuses(dialect[pair[0]], pair[1])} == REFUSED[name]


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_no_lowering_swallows_an_unknown_attribute(name):
    dialect = mn.dialect(name)
    names = {*dialect.supported(), *dialect.typed_only} - OPAQUE
    ours = [n for n in names if dialect[n].lowering.function.__module__.startswith("moco_nb.")]
    assert sorted(n for n in ours if not refuses(dialect[n], "unheard_of")) == []


@pytest.mark.parametrize(
    ("name", "op", "attribute", "default", "other"),
    [
        ("tf", "TridiagonalSolve", "perturb_singular", False, True),
        ("onnx", "Range", "stash_type", 1, 10),
        ("onnx", "Elu", "alpha", 1.0, 0.5),
        ("onnx", "Pad", "mode", "constant", "edge"),
        ("tfl", "FULLY_CONNECTED", "quant_spec", b"", b"x"),
        ("tfl", "CONV_2D", "padding", "SAME", "VALID"),
        ("circle", "ROPE", "mode", "GPT_NEOX", "GPT_J"),
    ],
)
def test_an_unread_attribute_is_harmless_only_at_its_default(name, op, attribute, default, other):
    is_harmless = mn.dialect(name).is_harmless
    assert is_harmless(op, attribute, {attribute: default})
    assert not is_harmless(op, attribute, {attribute: other})
