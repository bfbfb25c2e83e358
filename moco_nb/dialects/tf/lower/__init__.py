"""What each TensorFlow op means in Canonical.

Importing this package registers the families that most models use. The others, likeliest first,
are imported when an op is looked up and has no lowering yet.
"""

from moco_nb.dialects.tf.dialect import tf  # noqa: I001
from moco_nb.dialects.tf.lower import (  # noqa: F401
    complex, control, elementwise, indexing, linear, movement, reductions, sequences, state, stubs,
    windows,
)  # fmt: skip

_RARE = """resize fused images quantization recurrent draws sparse signal diagonals special
    gradients tables addons uneven_lists"""
tf.rare_modules = [f"{__name__}.{family}" for family in _RARE.split()]
