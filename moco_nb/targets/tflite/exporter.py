"""TFLite files, of built-in operators."""

from __future__ import annotations

from moco_nb.formats.files import Files
from moco_nb.formats.flatbuffer_schema import schema
from moco_nb.ir import Model
from moco_nb.options import Options
from moco_nb.rewrite import Pass
from moco_nb.targets.tflite import custom_operators
from moco_nb.targets.tflite import passes as legalizing_passes
from moco_nb.targets.tflite.verbatim import keep_operators
from moco_nb.targets.tflite.writer import write_model

CHANNELS_LAST = True
DIALECTS = ("tfl",)
KEEPS_SIGNATURES = True


def before_lowering(options: Options) -> list[Pass]:
    return [custom_operators(options.custom_ops), keep_operators(options)]


def passes(options: Options) -> list[Pass]:
    return legalizing_passes(options)


def export(model: Model, file_name: str) -> Files:
    return {file_name: write_model(model, schema("tflite"))}
