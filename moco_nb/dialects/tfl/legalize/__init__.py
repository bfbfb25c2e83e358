"""From Canonical to TFLite's built-in operators, within what each LiteRT kernel can do."""

from __future__ import annotations

from moco_nb.dialects.tfl.legalize import (  # noqa: F401  (each registers its rules)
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
from moco_nb.dialects.tfl.legalize.boundary import choose_placeholder_sizes, separate_outputs
from moco_nb.dialects.tfl.legalize.custom import custom_operators
from moco_nb.dialects.tfl.legalize.floats import narrow_floats
from moco_nb.dialects.tfl.legalize.fusion import fuse_operators
from moco_nb.dialects.tfl.legalize.kernels import legalize
from moco_nb.dialects.tfl.legalize.quantization import expand_constants
from moco_nb.options import Options
from moco_nb.rewrite import Pass

__all__ = ["custom_operators", "passes"]


def passes(options: Options) -> list[Pass]:
    """Nodes that are not Canonical pass through, so a target may put its own passes first."""
    return [
        custom_operators(options.custom_ops),
        choose_placeholder_sizes,
        narrow_floats,
        legalize,
        fuse_operators,
        expand_constants,
        separate_outputs,
    ]
