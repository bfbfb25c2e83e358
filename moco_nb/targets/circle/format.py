"""Circle files, for Samsung's ONE compiler and its runtime, onert."""

from __future__ import annotations

from moco_nb.dialects.circle.dialect import circle
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.formats.flatbuffer_schema import schema
from moco_nb.targets.circle import declares_open_outputs, passes
from moco_nb.targets.profile import Format
from moco_nb.targets.tflite import custom_operators
from moco_nb.targets.tflite.verbatim import keep_operators
from moco_nb.targets.tflite.writer import write_model

CIRCLE = Format(
    "circle",
    (tfl, circle),
    has_signatures=True,
    has_quantized_tensors=True,
    passes_before_lowering=lambda _, options: [
        custom_operators(options.custom_ops, writes_stubs=False),
        keep_operators(options, has_every_kernel=False),
    ],
    passes=lambda _, options: passes(options),
    write=lambda model, name: {
        name: write_model(model, schema("circle"), declares_open_outputs(model.graph))
    },
)
