"""The TensorFlow dialect. Importing it registers each op's lowering to Canonical."""

from moco_nb.dialects.tf.dialect import tf

__all__ = ["tf"]
