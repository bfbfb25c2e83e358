"""What each ATen op means in Canonical.

Importing this package registers the families that most models use. The others, likeliest first,
are imported when an op is looked up and has no lowering yet.
"""

from moco_nb.dialects.aten.dialect import aten  # noqa: I001
from moco_nb.dialects.aten.lower import (  # noqa: F401
    activations, creation, elementwise, indexing, linear, movement, normalization, numbers,
    reductions, windows,
)  # fmt: skip

_RARE = """resize views scatters control recurrent ordering adaptive arrangements quantization
    statistics fourier complex losses special matrices gradients draws"""
aten.rare_modules = [f"{__name__}.{family}" for family in _RARE.split()]
