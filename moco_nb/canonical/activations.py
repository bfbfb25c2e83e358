"""Moved to `functions`."""

from moco_nb.canonical.functions import GELU_CUBIC, GELU_TANH_SCALE
from moco_nb.canonical.functions import Functions as Activations

__all__ = ["GELU_CUBIC", "GELU_TANH_SCALE", "Activations"]
