"""What each TFLite op means in Canonical.

Importing this package registers the families that most models use. The others, likeliest first,
are imported when an op is looked up and has no lowering yet.
"""

from moco_nb.dialects.tfl.dialect import tfl  # noqa: I001
from moco_nb.dialects.tfl.lower import (  # noqa: F401
    control, elementwise, indexing, linear, movement, quantization, recurrent, reductions, windows,
)  # fmt: skip

_RARE = "images tensorflow draws stablehlo custom mediapipe tables"
tfl.rare_modules = [f"{__name__}.{family}" for family in _RARE.split()]
