"""TFLite files of built-in operators, and the passes that lead to them."""

from __future__ import annotations

from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.formats.flatbuffer_schema import schema
from moco_nb.ir import Graph
from moco_nb.options import Options
from moco_nb.passes.narrowing import has_float64
from moco_nb.rewrite import GraphPass, Log, Pass
from moco_nb.targets import trivial
from moco_nb.targets.legalizer import Legalizer, TargetPass
from moco_nb.targets.profile import Format, Profile
from moco_nb.targets.tflite import (
    aliasing,
    any_op,
    control,
    convolution,
    elementwise,
    indexing,
    integers,
    linear,
    movement,
    pooling,
    quantization,
    reductions,
    slicing,
    special_values,
)
from moco_nb.targets.tflite.custom import custom_operators
from moco_nb.targets.tflite.floats import widen_floats
from moco_nb.targets.tflite.fusion import fuse_operators, merge_shape_arithmetic
from moco_nb.targets.tflite.low_bit import low_bit_weights
from moco_nb.targets.tflite.outputs import separate_outputs
from moco_nb.targets.tflite.placeholders import choose_placeholder_sizes
from moco_nb.targets.tflite.quantized import integer_kernels, pad_as_reals
from moco_nb.targets.tflite.verbatim import keep_operators
from moco_nb.targets.tflite.writer import write_model

RULES = (
    any_op.rules,
    trivial.rules,
    special_values.rules,
    elementwise.rules,
    integers.rules,
    convolution.rules,
    pooling.rules,
    linear.rules,
    reductions.rules,
    movement.rules,
    slicing.rules,
    indexing.rules,
    control.rules,
    quantization.rules,
)
"""An op's rules are tried in this order."""


def _keep_float64_exact(graph: Graph, _: Log) -> Graph:
    if not has_float64(graph):
        return graph
    from moco_nb.targets.tflite.float64 import in_other_dtypes  # Few models need it.

    return in_other_dtypes(graph)


def passes_before_lowering(profile: Profile, options: Options) -> list[Pass]:
    """Custom operators stay as they are, and so may others if the runtime has them all."""
    return [
        custom_operators(options.custom_ops, writes_stubs=profile.has_every_operator),
        keep_operators(options, profile.has_every_operator),
    ]


def legalizing_passes(profile: Profile, options: Options) -> list[Pass]:
    """The passes that TFLite and Circle share."""
    title = profile.format.title
    return [
        custom_operators(options.custom_ops),
        choose_placeholder_sizes,
        GraphPass(
            "keep_float64_exact",
            "Computes float64 exactly in other dtypes, or refuses it.",
            _keep_float64_exact,
        ),
        widen_floats,
        pad_as_reals,
        low_bit_weights(profile, options),
        Legalizer("legalize", f"Turns each op into {title}'s operators.", RULES, profile, options),
        fuse_operators,
        merge_shape_arithmetic,
        integer_kernels(profile.integer, hybrid=options.scheme.is_hybrid),
        TargetPass(
            "expand_constants",
            "Widens the constants that no kernel takes as they are.",
            [quantization.expanding_rules],
            profile,
            options,
        ),
        TargetPass(
            "protect_shared_memory",
            "Copies a tensor that the runtime would overwrite too early.",
            [aliasing.rules],
            profile,
            options,
        ),
        separate_outputs(profile),
    ]


TFLITE = Format(
    "TFLite",
    (tfl,),
    has_signatures=True,
    has_quantized_tensors=True,
    passes_before_lowering=passes_before_lowering,
    passes=legalizing_passes,
    write=lambda model, name: {name: write_model(model, schema("tflite"))},
)
