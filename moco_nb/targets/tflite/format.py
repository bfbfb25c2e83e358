"""TFLite files of built-in operators, and the passes that lead to them."""

from __future__ import annotations

from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.formats.flatbuffer_schema import schema
from moco_nb.targets.profile import Format
from moco_nb.targets.tflite import custom_operators, passes
from moco_nb.targets.tflite.verbatim import keep_operators
from moco_nb.targets.tflite.writer import write_model

TFLITE = Format(
    "tflite",
    (tfl,),
    has_signatures=True,
    has_quantized_tensors=True,
    passes_before_lowering=lambda _, o: [custom_operators(o.custom_ops), keep_operators(o)],
    passes=lambda _, options: passes(options),
    write=lambda model, name: {name: write_model(model, schema("tflite"))},
)
