"""TFLite files of built-in operators, and the passes that lead to them."""

from __future__ import annotations

from moco_nb.dialects.tfl.dialect import tfl
from moco_nb.formats.flatbuffer_schema import schema
from moco_nb.ir import Graph
from moco_nb.options import Options
from moco_nb.passes.narrowing import has_float64
from moco_nb.rewrite import Log, Pass
from moco_nb.rewrite.passes import graph_pass
from moco_nb.targets.legalizer import Legalizer, common_rules
from moco_nb.targets.profile import Format, Profile
from moco_nb.targets.tflite import (
    aliasing,
    arithmetic,
    control,
    draws,
    movement,
    quantization,
    spatial,
    special_values,
)
from moco_nb.targets.tflite.custom import custom_operators
from moco_nb.targets.tflite.floats import widen_floats
from moco_nb.targets.tflite.fusion import fuse_operators, merge_shape_arithmetic
from moco_nb.targets.tflite.low_bit import low_bit_weights
from moco_nb.targets.tflite.placeholders import choose_placeholder_sizes
from moco_nb.targets.tflite.quantized import integer_kernels, pad_as_reals
from moco_nb.targets.tflite.verbatim import keep_operators
from moco_nb.targets.tflite.writer import write_model

_MODULES = arithmetic, spatial, movement, control, quantization, draws
RULES = special_values.rules, common_rules, *[module.rules for module in _MODULES]
"""An op's rules are tried in this order."""
_expand_constants = quantization.expanding_rules.as_pass(
    "expand_constants", "Widens the constants that no kernel takes as they are."
)


def _keep_float64_exact(profile: Profile, options: Options) -> Pass:
    @graph_pass("Computes float64 exactly in other dtypes, or refuses it.")
    def keep_float64_exact(graph: Graph, _: Log) -> Graph:
        if not has_float64(graph):
            return graph
        from moco_nb.targets.tflite.float64 import in_other_dtypes  # Few models need it.

        return in_other_dtypes(graph, profile, options)

    return keep_float64_exact


def passes_before_lowering(profile: Profile, options: Options) -> list[Pass]:
    """Custom operators stay as they are, and so may others if the runtime has them all."""
    custom = custom_operators(
        options.custom_ops, profile.has_every_operator, profile.custom_kernels
    )
    return [custom, keep_operators(profile, options)]


def legalizing_passes(profile: Profile, options: Options) -> list[Pass]:
    """The passes that TFLite and Circle share."""
    description = f"Turns each op into {profile.format.title}'s operators."
    return [
        custom_operators(options.custom_ops),
        choose_placeholder_sizes,
        _keep_float64_exact(profile, options),
        widen_floats,
        pad_as_reals,
        low_bit_weights(profile, options),
        Legalizer("legalize", description, [*profile.rewrites.rules, *RULES], profile, options),
        fuse_operators,
        merge_shape_arithmetic,
        integer_kernels(profile.integer_for(options), hybrid=options.scheme.is_hybrid),
        _expand_constants(profile, options),
        aliasing.protect_shared_memory(profile, options),
        aliasing.separate_outputs(profile),
    ]


TFLITE = Format(
    "TFLite",
    (tfl,),
    has_signatures=True,
    has_quantized_tensors=True,
    index_dtype="int32",
    passes_before_lowering=passes_before_lowering,
    passes=legalizing_passes,
    write=lambda model, name: {name: write_model(model, schema("tflite"))},
)
