"""From Canonical to TFLite's built-in operators, within what each LiteRT kernel can do."""

from __future__ import annotations

from moco_nb.options import Options
from moco_nb.rewrite import Pass
from moco_nb.targets.tflite import (  # noqa: F401  (each registers its rules)
    control,
    convolution,
    elementwise,
    indexing,
    integers,
    linear,
    movement,
    pooling,
    reductions,
    slicing,
)
from moco_nb.targets.tflite.aliasing import protect_shared_memory
from moco_nb.targets.tflite.custom import custom_operators
from moco_nb.targets.tflite.float64 import keep_float64_exact
from moco_nb.targets.tflite.floats import widen_floats
from moco_nb.targets.tflite.fusion import fuse_operators, merge_shape_arithmetic
from moco_nb.targets.tflite.kernels import legalize
from moco_nb.targets.tflite.outputs import separate_outputs
from moco_nb.targets.tflite.placeholders import choose_placeholder_sizes
from moco_nb.targets.tflite.quantization import expand_constants
from moco_nb.targets.tflite.quantized import LITERT, Kernels, integer_kernels, pad_as_reals

__all__ = ["custom_operators", "passes"]


def passes(options: Options, rules: Pass = legalize, kernels: Kernels = LITERT) -> list[Pass]:
    """A runtime with other kernels than LiteRT's brings its own `rules` and `kernels`."""
    return [
        custom_operators(options.custom_ops),
        choose_placeholder_sizes,
        keep_float64_exact,
        widen_floats,
        pad_as_reals,
        rules,
        fuse_operators,
        merge_shape_arithmetic,
        integer_kernels(kernels, hybrid=options.quantize == "dynamic"),
        expand_constants,
        protect_shared_memory,
        separate_outputs,
    ]
