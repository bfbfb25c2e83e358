"""What each TFLite op means in Canonical. Importing this package registers the lowerings."""

from moco_nb.dialects.tfl.lower import (  # noqa: F401, I001
    control, elementwise, images, indexing, linear, movement, quantization, recurrent, reductions,
    tensorflow, windows,
)  # fmt: skip
