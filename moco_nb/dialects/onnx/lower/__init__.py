"""What each ONNX op means in Canonical. Importing this package registers the lowerings."""

from moco_nb.dialects.onnx.lower import (  # noqa: F401, I001
    control, elementwise, images, indexing, library, linear, microsoft, ml, movement, quantization,
    recurrent, reductions, resize, sequences, signal, windows,
)  # fmt: skip
