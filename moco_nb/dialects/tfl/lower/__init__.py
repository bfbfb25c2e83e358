"""What each TFLite op means in Canonical. Importing this package registers the lowerings."""

from moco_nb.dialects.tfl.lower import (  # noqa: F401, I001
    activations, boxes, control, convolution, elementwise, indexing, linear, movement,
    normalization, pooling, quantization, recurrent, reductions, resize, slicing, tensorflow,
)  # fmt: skip
