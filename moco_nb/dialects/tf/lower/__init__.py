"""What each TensorFlow op means in Canonical. Importing this package registers the lowerings."""

from moco_nb.dialects.tf.lower import (  # noqa: F401, I001
    complex, control, diagonals, elementwise, fused, gradients, images, indexing, linear, movement,
    quantization, recurrent, reductions, resize, sequences, signal, sparse, special, state, stubs,
    windows,
)  # fmt: skip
