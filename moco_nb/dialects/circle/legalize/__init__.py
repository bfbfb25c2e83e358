"""From Canonical to Circle: TFLite's legalization, kept within the kernels of ONE's runtime."""

from __future__ import annotations

from moco_nb.dialects.circle.legalize.decompositions import legalize
from moco_nb.dialects.circle.legalize.instance_norm import fuse_instance_norm
from moco_nb.dialects.circle.legalize.kernels import (
    INTEGER_KERNELS,
    declares_open_outputs,
    report_missing_kernels,
)
from moco_nb.dialects.circle.legalize.operators import (
    copy_read_outputs,
    fit_operators,
    widen_float16,
)
from moco_nb.dialects.tfl import legalize as tflite
from moco_nb.options import Options
from moco_nb.rewrite import Pass

__all__ = ["declares_open_outputs", "passes"]


def passes(options: Options) -> list[Pass]:
    return [
        fuse_instance_norm,
        *tflite.passes(options, legalize, INTEGER_KERNELS),
        *([] if options.quantize == "float16" else [widen_float16]),
        fit_operators,
        copy_read_outputs,
        report_missing_kernels,
    ]
