"""What each ONNX op means in Canonical. Importing this package registers the lowerings."""

from moco_nb.dialects.onnx.lower import (  # noqa: F401
    activations,
    control,
    convolution,
    elementwise,
    indexing,
    library,
    linear,
    microsoft,
    ml,
    movement,
    normalization,
    pooling,
    quantization,
    recurrent,
    reductions,
    resize,
    sampling,
    sequences,
    signal,
    slicing,
)
