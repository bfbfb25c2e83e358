"""The TensorFlow dialect: `dialect` holds its ops, and `lower` takes them to Canonical."""

from moco_nb.dialects.tf.dialect import tf as tf
