"""Circle files, for Samsung's ONE compiler and its runtime, onert."""

from __future__ import annotations

from moco_nb.formats.files import Files
from moco_nb.formats.flatbuffer_schema import schema
from moco_nb.ir import Model
from moco_nb.options import Options
from moco_nb.rewrite import Pass
from moco_nb.targets.circle import declares_open_outputs
from moco_nb.targets.circle import passes as legalizing_passes
from moco_nb.targets.tflite import custom_operators
from moco_nb.targets.tflite.verbatim import keep_operators
from moco_nb.targets.tflite.writer import write_model

CHANNELS_LAST = True
DIALECTS = ("tfl", "circle")
KEEPS_SIGNATURES = True


def before_lowering(options: Options) -> list[Pass]:
    return [
        custom_operators(options.custom_ops, writes_stubs=False),
        keep_operators(options, has_every_kernel=False),
    ]


def passes(options: Options) -> list[Pass]:
    return legalizing_passes(options)


def export(model: Model, file_name: str) -> Files:
    return {file_name: write_model(model, schema("circle"), declares_open_outputs(model.graph))}
