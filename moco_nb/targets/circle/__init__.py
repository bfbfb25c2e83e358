"""From Canonical to Circle: TFLite's legalization, kept within the kernels of ONE's runtime."""

from __future__ import annotations

from moco_nb.options import Options
from moco_nb.rewrite import Pass
from moco_nb.targets import tflite
from moco_nb.targets.circle.decompositions import legalize
from moco_nb.targets.circle.instance_norm import fuse_instance_norm
from moco_nb.targets.circle.kernels import (
    INTEGER_KERNELS,
    declares_open_outputs,
    report_missing_kernels,
)
from moco_nb.targets.circle.operators import (
    copy_read_outputs,
    fit_operators,
    widen_float16,
)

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
