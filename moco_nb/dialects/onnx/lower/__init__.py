"""What each ONNX op means in Canonical. Importing this package registers the lowerings."""

from moco_nb.dialects.onnx.lower import (  # noqa: F401, I001
    activations, boxes, control, convolution, elementwise, indexing, library, linear, microsoft, ml,
    movement, normalization, pooling, quantization, recurrent, reductions, resize, sampling,
    sequences, signal, slicing,
)  # fmt: skip
