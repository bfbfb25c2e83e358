"""The TensorFlow dialect. Importing it registers each op's lowering to Canonical."""

from moco_nb.dialects.tf import (  # noqa: F401
    convolution,
    elementwise,
    indexing,
    normalization,
    pooling,
    reductions,
    shapes,
    slicing,
)
from moco_nb.dialects.tf.dialect import tf

__all__ = ["tf"]
