"""Circle files, for Samsung's ONE compiler and its runtime, and the passes that lead to them."""

from __future__ import annotations

from moco_nb.dialects.circle.dialect import circle
from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.formats.files import Files
from moco_nb.formats.flatbuffer_schema import schema
from moco_nb.ir import Model
from moco_nb.options import Options
from moco_nb.rewrite import Pass
from moco_nb.targets.circle import aliasing, normalization, operators
from moco_nb.targets.circle.dynamic_shapes import declares_dynamic_outputs
from moco_nb.targets.legalizer import Legalizer, TargetPass
from moco_nb.targets.profile import Profile
from moco_nb.targets.tflite.format import RULES, TFLITE
from moco_nb.targets.tflite.outputs import copy_read_outputs
from moco_nb.targets.tflite.writer import write_model


def _passes(profile: Profile, options: Options) -> list[Pass]:
    widens = profile.wants("widen_float16") and options.scheme.weights != "float16"
    rules = operators.rules, operators.borrowing_rules(profile), *RULES
    return [
        normalization.fuse_instance_norm,
        TargetPass("fuse_rms_norm", "Writes RMS_NORM.", [normalization.rules], profile, options),
        *TFLITE.passes(profile, options),
        *[operators.widen_float16] * widens,
        Legalizer("fit_operators", "Keeps to the forms that can run.", rules, profile, options),
        *[copy_read_outputs] * profile.wants("copy_read_outputs"),
        TargetPass(
            "copy_shared_operands",
            "Copies the operands of branches and loops whose memory would be reused too early.",
            [aliasing.rules],
            profile,
            options,
        ),
    ]


def _write(model: Model, file_name: str) -> Files:
    return {file_name: write_model(model, schema("circle"), declares_dynamic_outputs)}


CIRCLE = TFLITE._replace(title="Circle", dialects=(tfl, circle), passes=_passes, write=_write)
