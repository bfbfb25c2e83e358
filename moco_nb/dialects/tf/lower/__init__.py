"""The TensorFlow dialect. Importing it registers each op's lowering to Canonical."""

from moco_nb.dialects.tf.dialect import tf
from moco_nb.dialects.tf.lower import (  # noqa: F401
    boxes,
    colour,
    complex,
    control,
    convolution,
    diagonals,
    elementwise,
    fake_quant,
    fused,
    gradients,
    indexing,
    linear_algebra,
    lists,
    normalization,
    ordering,
    pooling,
    quantized,
    random,
    recurrent,
    reductions,
    resize,
    segments,
    shapes,
    signal,
    slicing,
    sparse,
    special,
    state,
    stubs,
)

__all__ = ["tf"]
