import runpy
from pathlib import Path

import pytest

from moco_nb.formats.flatbuffer_schema import Field, schema

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "make_flatbuffer_schemas.py"))


@pytest.mark.parametrize("name", ["tflite", "circle"])
def test_the_distilled_schema_is_current(name):
    stored = (SCRIPT["FOLDER"] / f"{name}_schema.json").read_text()
    assert stored == SCRIPT["text"](SCRIPT["describe"](name))


@pytest.mark.parametrize("name", ["tflite", "circle"])
def test_fields_have_slots_kinds_defaults_and_enums(name):
    fields = schema(name).fields(schema(name).options["CONV_2D"])
    assert fields["padding"] == Field("padding", 0, "int8", 0, "Padding")
    assert fields["dilation_h_factor"] == Field("dilation_h_factor", 5, "int32", 1, None)
    assert schema(name).names("TensorType")[9] == "int8"
