"""What each ONNX op means in Canonical.

Importing this package registers the families that most models use. The others, likeliest first,
are imported when an op is looked up and has no lowering yet.
"""

from moco_nb.dialects.onnx.dialect import onnx  # noqa: I001
from moco_nb.dialects.onnx.lower import (  # noqa: F401
    control, elementwise, indexing, linear, movement, reductions, sequences, windows,
)  # fmt: skip

_RARE = "resize quantization recurrent images library microsoft signal ml draws"
onnx.rare_modules = [f"{__name__}.{family}" for family in _RARE.split()]
