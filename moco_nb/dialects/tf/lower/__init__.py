"""What each TensorFlow op means in Canonical. Importing this package registers the lowerings."""

from moco_nb.dialects.tf.lower import (  # noqa: F401, I001
    activations, boxes, colour, complex, control, convolution, diagonals, elementwise, fused,
    gradients, indexing, linear, movement, normalization, pooling, quantization, recurrent,
    reductions, resize, sampling, segments, sequences, signal, slicing, sparse, special, state,
    stubs,
)  # fmt: skip
