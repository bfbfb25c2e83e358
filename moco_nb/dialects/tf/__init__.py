"""The TensorFlow dialect. Importing it registers each op's lowering to Canonical."""

from moco_nb.dialects.tf import (  # noqa: F401
    control,
    convolution,
    elementwise,
    fake_quant,
    fused,
    indexing,
    lists,
    normalization,
    ordering,
    pooling,
    random,
    recurrent,
    reductions,
    segments,
    shapes,
    slicing,
    sparse,
    state,
)
from moco_nb.dialects.tf.dialect import tf

__all__ = ["tf"]
